"""The time splits of a trace, and its trajectories as straight segments between positions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from v2xlab.config.roads import TraceSettings
from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.trace import Trace

TIME_SPLITS = ("training", "validation", "test")
_MIN_JUMP_M, _MIN_JUMP_MPS = 20.0, 100.0
_HEADING_HALF_WINDOW_M = 10.0


class Segments(NamedTuple):
    """Constant-velocity segments. Those of a track, an unbroken trajectory, are consecutive."""

    start_ms: NDArray
    """The start time since `Trace.start_s`, `[segment]`."""
    end_ms: NDArray
    """The end time since `Trace.start_s`, `[segment]`."""
    start_m: NDArray
    """The start position relative to the trace's south-west corner, `[2, segment]`."""
    velocity_mps: NDArray
    """The velocity, `[2, segment]`."""
    heading: NDArray
    """The unit vector along the road, or zero for a vehicle that never moves, `[2, segment]`."""
    is_last: NDArray
    """Whether each segment is the last of its track, `[segment]`."""


def get_time_split_ms(trace: Trace, settings: TraceSettings, split_name: str) -> tuple[int, int]:
    """Return the start and the end, since `trace.start_s`, of one of the `TIME_SPLITS`."""
    edges_ms = np.cumsum([0, *settings.split]) * trace.time_ms.max()
    index = TIME_SPLITS.index(split_name)
    return round(edges_ms[index]), round(edges_ms[index + 1])


def build_segments(trace: Trace, settings: TraceSettings, start_ms: int, end_ms: int) -> Segments:
    """Return the segments that overlap the interval from `start_ms` to `end_ms`.

    A gap longer than `settings.max_gap_s`, or a jump such as a SUMO teleport, ends a track.
    """
    time_ms, gap_s = trace.time_ms, settings.max_gap_s
    max_gap_ms = 1000 * (max(10.0, 3 * trace.step_s) if isinstance(gap_s, str) else gap_s)
    is_continuous = (trace.vehicle[1:] == trace.vehicle[:-1]) & (np.diff(time_ms) <= max_gap_ms)
    row = np.flatnonzero(is_continuous & (time_ms[1:] > start_ms) & (time_ms[:-1] < end_ms))
    duration_s = (time_ms[row + 1] - time_ms[row]) / 1000
    delta_m = trace.position_m[:, row + 1] - trace.position_m[:, row]
    is_valid = np.hypot(*delta_m) <= np.maximum(_MIN_JUMP_M, _MIN_JUMP_MPS * duration_s)
    row, duration_s, delta_m = row[is_valid], duration_s[is_valid], delta_m[:, is_valid]
    if not len(row):
        raise InputError(
            f"No vehicle of {trace.path} has two positions at most {max_gap_ms / 1000:g} s apart "
            f"in {trace.format_interval(start_ms, end_ms)}. Check trace.split and trace.max_gap_s."
        )
    is_last = np.append(np.diff(row) > 1, True)
    return Segments(
        start_ms=time_ms[row],
        end_ms=time_ms[row + 1],
        start_m=(trace.position_m[:, row] - trace.corners_m[0, :, None]).astype(np.float32),
        velocity_mps=(delta_m / duration_s).astype(np.float32),
        heading=_estimate_headings(delta_m, is_last),
        is_last=is_last,
    )


def _estimate_headings(delta_m: NDArray, is_last: NDArray) -> NDArray:
    """Return the direction of a chord around each segment, which smooths stops and lane changes."""
    arc_m = np.append(0, np.cumsum(np.hypot(*delta_m)))
    bounds = np.append(0, 1 + np.flatnonzero(is_last))
    middle_m, counts = (arc_m[1:] + arc_m[:-1]) / 2, np.diff(bounds)
    behind_m = np.maximum(middle_m - _HEADING_HALF_WINDOW_M, np.repeat(arc_m[bounds[:-1]], counts))
    ahead_m = np.minimum(middle_m + _HEADING_HALF_WINDOW_M, np.repeat(arc_m[bounds[1:]], counts))
    paths_m = (np.append(0, np.cumsum(component_m)) for component_m in delta_m)
    chords_m = [np.interp(ahead_m, arc_m, x) - np.interp(behind_m, arc_m, x) for x in paths_m]
    chord_m = np.array(chords_m, np.float32)
    length_m = np.hypot(*chord_m)
    return np.where(length_m > 0.5, chord_m / np.maximum(length_m, 0.5), 0).astype(np.float32)
