"""A trace's summary and map in the terminal."""

import numpy as np

from v2xlab.mobility.traces.summary import TraceSummary

_COLUMN_COUNT, _ROW_COUNT = 76, 24
# A Braille character has 2 x 4 dots. These are their bits, from the top left.
_DOT_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def print_trace(summary: TraceSummary) -> None:
    (west, south), (east, north) = summary.corners_m
    units = {"m": "metres", "ft": "feet", "deg": f"degrees, projected to {summary.projection}"}
    fields = {
        "Vehicles": f"{summary.vehicles:,}, at most {summary.most_at_once:,} at once",
        "Positions": f"{summary.rows:,}, in {units.get(summary.unit, summary.unit)}",
        "Time": f"{summary.first_time_s:.13g} to {summary.last_time_s:.13g} s, "
        f"a position every {summary.step_s:g} s",
        "Extent": "{:,.0f} x {:,.0f} m: ".format(*summary.extent_m)
        + f"x from {west:.0f} to {east:.0f}, y from {south:.0f} to {north:.0f}",
        "Omitted": summary.person_rows
        and f"{summary.person_rows:,} positions of pedestrians and other non-vehicles",
        "Base stations": f"{len(summary.stations_m):,}",
        "Buildings": summary.buildings and f"{summary.buildings:,}",
    } | {
        name.capitalize(): f"{x.from_s:.13g} to {x.to_s:.13g} s, up to {x.most_at_once:,} vehicles"
        for name, x in summary.stretches.items()
    }
    print(*(f"{name:<15}{text}" for name, text in fields.items() if text), *summary.notes, sep="\n")
    print(f"\n{_draw_braille_map(summary)}")


def _draw_braille_map(summary: TraceSummary) -> str:
    """Return the recorded positions as lines of Braille characters, true to scale."""
    trace = summary.data
    position_m = trace.downsample_positions_m(8 * _COLUMN_COUNT)
    size_m = np.ptp(trace.corners_m, axis=0)
    dot_m = max(size_m[0] / (2 * _COLUMN_COUNT - 1), size_m[1] / (4 * _ROW_COUNT - 1), 1e-3)
    x = ((position_m[0] - trace.corners_m[0, 0]) / dot_m).round().astype(int)
    y = ((trace.corners_m[1, 1] - position_m[1]) / dot_m).round().astype(int)
    characters = np.zeros((y.max() // 4 + 1, x.max() // 2 + 1), int)
    np.bitwise_or.at(characters, (y // 4, x // 2), _DOT_BITS[y % 4, x % 2])
    lines = ("".join(chr(0x2800 + bits) if bits else " " for bits in row) for row in characters)
    return "\n".join(line.rstrip() for line in lines)
