"""Summary statistics of a trace."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np
import pandas as pd

from v2xlab.config.scenario import Scenario
from v2xlab.mobility.traces.building_raster import rasterize_buildings
from v2xlab.mobility.traces.loading import load_trace
from v2xlab.mobility.traces.polygons import load_outlines
from v2xlab.mobility.traces.segments import TIME_SPLITS, get_time_split_ms
from v2xlab.mobility.traces.stations import locate_stations_m
from v2xlab.mobility.traces.trace import Trace


@dataclass(frozen=True)
class TimeSplitSummary:
    """The training, validation or test interval of a trace."""

    from_s: float
    """The start time in seconds, on the file's clock."""
    to_s: float
    """The end time in seconds, on the file's clock."""
    most_at_once: int
    """The maximum number of simultaneous vehicles in the interval."""


@dataclass(frozen=True)
class TraceSummary:
    """The contents of a trace, and how a scenario would use it. `v2xlab.trace` returns it."""

    vehicles: int
    """The number of distinct vehicles."""
    rows: int
    """The number of vehicle positions, without duplicates."""
    step_s: float
    """The median time between two consecutive positions of a vehicle, in seconds."""
    extent_m: list[float]
    """The size of the bounding box in metres, `[width, height]`."""
    corners_m: list[list[float]]
    """The bounding box in metres, `[[west, south], [east, north]]`."""
    unit: str
    """The unit of the file's own coordinates, such as `m`, `ft` or `deg`."""
    projection: str | None
    """The projection from degrees to metres, such as `UTM zone 33N`, or None."""
    time_steps: int
    """The number of distinct times, with or without vehicles."""
    first_time_s: float
    """The first time step in seconds, on the file's clock."""
    last_time_s: float
    """The last complete time step in seconds, on the file's clock."""
    most_at_once: int
    """The maximum number of simultaneous vehicles."""
    person_rows: int
    """The number of excluded positions of pedestrians and other non-vehicles."""
    truncated: bool
    """Whether the file ends in the middle of a record. It is read to its last complete step."""
    stretches: dict[str, TimeSplitSummary]
    """The time splits `training`, `validation` and `test`, as `trace.split` defines them."""
    stations_m: list[list[float]]
    """x and y of each base station in metres, `[station, 2]`."""
    buildings: int
    """The number of building footprints read from `trace.buildings`."""
    notes: list[str]
    """The assumptions that the reader made, and its warnings."""
    data: Trace = field(repr=False)
    """The parsed positions. `table` returns them as a DataFrame."""

    def to_dict(self) -> dict[str, Any]:
        """Return all fields except `data` as JSON-serialisable values, as `--json` prints them."""
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        return values | {"stretches": {name: asdict(x) for name, x in self.stretches.items()}}

    def table(self) -> pd.DataFrame:
        """Return one row for each position, with the columns `time_s`, `id`, `x_m` and `y_m`."""
        trace, (x_m, y_m) = self.data, self.data.position_m
        time_s = trace.start_s + trace.time_ms / 1000
        ids = pd.Categorical.from_codes(trace.vehicle, pd.Index(trace.ids))
        return pd.DataFrame({"time_s": time_s, "id": ids, "x_m": x_m, "y_m": y_m})


def count_vehicles_over_time(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """Return the times in ms at which the vehicle count changes, and the count from each time."""
    first = np.flatnonzero(np.diff(trace.vehicle, prepend=-1))
    entry_ms, exit_ms = (np.sort(trace.time_ms[row]) for row in (first, np.roll(first, -1) - 1))
    times_ms = np.union1d(entry_ms, exit_ms[exit_ms < exit_ms[-1]] + 1)
    return times_ms, entry_ms.searchsorted(times_ms, "right") - exit_ms.searchsorted(times_ms)


def summarise_trace(scenario: Scenario) -> TraceSummary:
    """Load `scenario.mobility.trace` and its buildings, and return their summary."""
    trace, settings = load_trace(scenario.mobility.trace, scenario.trace), scenario.trace
    outlines_m = load_outlines(trace, settings) if settings.buildings else []
    building_notes = rasterize_buildings(trace, settings, outlines_m)[1] if outlines_m else []
    times_ms, counts = count_vehicles_over_time(trace)

    def summarise_split(name: str) -> TimeSplitSummary:
        bounds_ms = get_time_split_ms(trace, settings, name)
        first, last = times_ms.searchsorted(bounds_ms, "right")
        from_s, to_s = (round(trace.start_s + time_ms / 1000, 3) for time_ms in bounds_ms)
        return TimeSplitSummary(from_s, to_s, int(counts[first - 1 : last].max()))

    return TraceSummary(
        vehicles=len(trace.ids),
        rows=len(trace.vehicle),
        step_s=trace.step_s,
        extent_m=np.ptp(trace.corners_m, axis=0).round(2).tolist(),
        corners_m=trace.corners_m.round(2).tolist(),
        unit=trace.unit,
        projection=str(trace.projection) if trace.projection else None,
        time_steps=len(trace.steps_s),
        first_time_s=round(float(trace.steps_s[0]), 3),
        last_time_s=round(float(trace.steps_s[-1]), 3),
        most_at_once=int(counts.max()),
        person_rows=trace.person_rows,
        truncated=trace.is_truncated,
        stretches={name: summarise_split(name) for name in TIME_SPLITS},
        stations_m=locate_stations_m(trace, scenario).round(2).tolist(),
        buildings=len(outlines_m),
        notes=[*building_notes, *trace.notes],
        data=trace,
    )
