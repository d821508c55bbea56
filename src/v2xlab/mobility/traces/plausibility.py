"""The plausibility check that every parsed trace must pass, in any format."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from v2xlab.core.errors import InputError
from v2xlab.mobility.traces import motion
from v2xlab.mobility.traces.columns import is_automatic
from v2xlab.mobility.traces.motion import Sample, SpeedComparison
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.schema import METRES_PER_UNIT, MPS_PER_UNIT
from v2xlab.mobility.traces.trace import Trace
from v2xlab.mobility.traces.units import PositionUnit, TimeUnit, get_column_unit

MAX_EXTENT_M = 200_000
_MIN_SPEED_MPS, _MAX_SPEED_MPS = 0.1, 150.0
# At 10 Hz or more, no road vehicle covers 5 m in a step.
_MIN_TYPICAL_SPEED_MPS, _MAX_TYPICAL_SPEED_MPS = 5.0, 70.0
_MAX_IDS_PER_ROW = 0.9
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")
_MAX_SMOOTH_ROUGHNESS, _MIN_SUSPECT_ROUGHNESS, _MIN_RANDOM_ROUGHNESS = 0.3, 0.1, 0.8
_MAX_SMOOTH_STEP_S = 10.0
# The first factor separates 25 Hz from 30 Hz. Sparse positions cut corners and miss stops.
_DENSE_TOLERANCE, _UNKNOWN_UNIT_TOLERANCE, _SPARSE_TOLERANCE = 1.15, 1.3, 3.0
_MAX_DENSE_STEP_S = 2.0
_COMMON_RATES_HZ = (2, 5, 10, 15, 20, 25, 30, 50, 60, 100, 1000)


@dataclass(frozen=True)
class ParseResult:
    """A trace, and the data needed to check that it was interpreted correctly."""

    trace: Trace
    """The result in SI units."""
    rows: RowBuffer
    """The reader's buffer, for its settings and schema."""
    time_unit: TimeUnit
    """The unit of the file's times."""
    unit: PositionUnit
    """The units of the file's positions."""
    sample: Sample
    """The first rows, with their speeds."""

    @property
    def is_unit_assumed(self) -> bool:
        """Whether neither the settings nor the file determine one of the units."""
        return bool({self.time_unit.origin, self.unit.origin} & {"layout", "default"})


def check_plausibility(result: ParseResult) -> list[str]:
    """Raise `InputError` if `result` is implausible or ambiguous, and return its notes."""
    trace = result.trace
    _check_tracks(result)
    if not (extent_m := np.ptp(trace.corners_m, axis=0).max()) <= MAX_EXTENT_M:
        raise InputError(
            f"{trace.path} spans {extent_m / 1000:,.0f} km; the limit is {MAX_EXTENT_M // 1000}. "
            "Exclude outliers with trace.area."
        )
    _check_time_and_id_order(result)
    notes = _check_axis_order(result)
    p90_mps = motion.compute_high_speed(trace.vehicle, trace.time_ms, trace.position_m)
    comparison = motion.compare_speeds(result.sample)
    _check_counter(result, p90_mps, comparison)
    notes += _check_speed_column(result, comparison) if comparison else []
    _check_speed_range(result, p90_mps)
    return notes + _describe_assumed_units(result)


def _check_tracks(result: ParseResult) -> None:
    trace, schema = result.trace, result.rows.schema
    # Ids are in the order of their first rows, and a spreadsheet's sums come last.
    if trace.ids[-1].lower() in _TOTAL_LABELS and trace.vehicle[-1] not in trace.vehicle[-2:-1]:
        raise InputError(f"{trace.path} ends with a row of sums, '{trace.ids[-1]}'. Remove it.")
    if len(trace.ids) < _MAX_IDS_PER_ROW * len(trace.vehicle):
        return
    single_count = int((np.bincount(trace.vehicle) == 1).sum())
    message = (
        f"A vehicle needs at least two positions, but {single_count:,} of the {len(trace.ids):,} "
        f"ids in {trace.path} have one. A snapshot cannot serve as a trace."
    )
    if schema.indices:
        names = ", ".join(filter(None, schema.names))
        message += (
            f" If column {schema.get_name('id') or schema.indices['id'] + 1} does not identify the "
            f"vehicles, set trace.id_column{f'; the columns are {names:.300}' if names else ''}."
        )
    raise InputError(message)


def _check_time_and_id_order(result: ParseResult) -> None:
    """Check the assumed order of numeric ids and times. Only the correct order is smooth."""
    rows, sample = result.rows, result.sample
    is_assumed = rows.schema.is_order_assumed and is_automatic(rows.settings, "time", "id")
    if not is_assumed or rows.time_format != "number":
        return
    roughness = motion.compute_roughness(sample)
    ids = pd.to_numeric(pd.Series(rows.list_ids()[: sample.vehicle.max() + 1]), errors="coerce")
    if ids.notna().all():
        swapped = sample._replace(vehicle=sample.time_s, time_s=ids.to_numpy(float)[sample.vehicle])
        max_roughness = min(_MAX_SMOOTH_ROUGHNESS, roughness / 2)
        if roughness > _MIN_SUSPECT_ROUGHNESS and motion.compute_roughness(swapped) < max_roughness:
            raise InputError(
                f"The trajectories in {rows.path} are smooth only if column 1 is the id and column "
                "2 the time. If so, set trace.id_column=1 and trace.time_column=2."
            )
    if _MIN_RANDOM_ROUGHNESS < roughness < math.inf and result.trace.step_s <= _MAX_SMOOTH_STEP_S:
        raise InputError(f"The positions in {rows.path} do not form smooth trajectories.")


def _check_axis_order(result: ParseResult) -> list[str]:
    rows, schema = result.rows, result.rows.schema
    is_unnamed = schema.is_order_assumed or (
        "x" in schema.indices and schema.get_point_axis("x") is not None
    )
    if not (is_unnamed and result.unit.is_swappable and is_automatic(rows.settings, "x", "y")):
        return []
    first, second = schema.indices["x"] + 1, schema.indices["y"] + 1
    latitude_first = f"set trace.x_column={second} and trace.y_column={first}"
    if schema.is_order_assumed:
        raise InputError(
            f"Columns {first} and {second} of {rows.path} are degrees, and their order is "
            f"ambiguous. If longitude comes first, set trace.x_column={first} and "
            f"trace.y_column={second}. If latitude comes first, {latitude_first}."
        )
    return [f"WKT points are read longitude first. If latitude comes first, {latitude_first}."]


def _check_counter(result: ParseResult, p90_mps: float, comparison: SpeedComparison | None) -> None:
    """Accept a frame or step counter as seconds only if the motion supports that."""
    counter = result.time_unit.counter
    if counter is None or (comparison and _is_close(comparison.ratio, 1, _DENSE_TOLERANCE)):
        return
    if counter == "steps" and p90_mps >= _MIN_TYPICAL_SPEED_MPS:
        return
    raise InputError(
        f"The time column {result.rows.schema.get_name('time')} of {result.rows.path} counts "
        f"{counter}, and the file does not give their rate. Set trace.time_unit to the seconds "
        f"between two {counter}.{_suggest_unit(result, comparison)}"
    )


def _check_speed_column(result: ParseResult, comparison: SpeedComparison) -> list[str]:
    schema = result.rows.schema
    is_piecewise_constant = comparison.unchanged_fraction > 0.5
    if is_piecewise_constant and schema.layout.has_fixed_units:
        return [
            f"In {comparison.unchanged_fraction:.0%} of the steps of a moving vehicle its position "
            "does not change, so positions lag and jump. With sumo --mesosim, add "
            "--meso-interpolate-pos."
        ]
    speed_unit = _get_speed_unit(result)
    tolerance = _DENSE_TOLERANCE
    if comparison.step_s > _MAX_DENSE_STEP_S or is_piecewise_constant:
        tolerance = _SPARSE_TOLERANCE
    elif not speed_unit and schema.speed_role == "speed":
        tolerance = _UNKNOWN_UNIT_TOLERANCE
    scales = [MPS_PER_UNIT[speed_unit]] if speed_unit else MPS_PER_UNIT.values()
    if any(_is_close(comparison.ratio, scale, tolerance) for scale in scales):
        return []
    assumed_unit = speed_unit or "m/s"
    finding = (
        f"give {comparison.ratio / MPS_PER_UNIT[assumed_unit]:.3g} times the speed in its column "
        f"{schema.get_name(schema.speed_role)}, taken in {assumed_unit}."
    )
    if not result.is_unit_assumed:
        return [f"The positions of the trace {finding}"]
    raise InputError(
        f"With {_describe_units(result)}, the positions of {result.rows.path} {finding} Set "
        f"trace.unit and trace.time_unit to the file's units.{_suggest_unit(result, comparison)}"
    )


def _check_speed_range(result: ParseResult, p90_mps: float) -> None:
    settings, time_unit = result.rows.settings, result.time_unit
    is_confirmed = "auto" not in (settings.unit, settings.time_unit)
    if is_confirmed or not p90_mps or _MIN_SPEED_MPS <= p90_mps <= _MAX_SPEED_MPS:
        return
    # A step of a few units is a counter; no trace is sampled every few milliseconds.
    can_be_ms = (
        time_unit.origin == "default"
        and result.trace.step_s >= 10
        and 1 <= 1000 * p90_mps <= _MAX_TYPICAL_SPEED_MPS
    )
    raise InputError(
        f"With {_describe_units(result)}, the 90th-percentile speed in {result.rows.path} is "
        f"{p90_mps:.3g} m/s. Check the columns, and set trace.unit and trace.time_unit to the "
        f"file's units.{' If the times are milliseconds, set trace.time_unit=ms.' * can_be_ms}"
    )


def _get_speed_unit(result: ParseResult) -> str | None:
    schema = result.rows.schema
    if schema.layout.has_fixed_units:
        return "m/s"
    unit, origin = get_column_unit(schema, schema.speed_role)
    # A copy of a data set whose positions were converted may have converted speeds too.
    return None if origin == "layout" and result.unit.origin in ("setting", "file") else unit


def _suggest_unit(result: ParseResult, comparison: SpeedComparison | None) -> str:
    """Return a sentence with a common unit that reconciles positions and speeds, if one does."""
    schema, unit = result.rows.schema, _get_speed_unit(result)
    # A velocity vector is per second, whereas a speed is as often in km/h.
    if comparison is None or not (unit or schema.speed_role == "velocity_x"):
        return ""
    ratio = comparison.ratio / MPS_PER_UNIT[unit or "m/s"]
    ratios = {}
    if result.time_unit.origin != "file":
        scale_s = result.time_unit.scale_s
        ratios = {f"trace.time_unit={1 / x:.5g}": 1 / x / scale_s for x in _COMMON_RATES_HZ}
    if result.unit.origin in ("layout", "default") and not result.time_unit.counter:
        scale_m = METRES_PER_UNIT[result.unit.names[0]]
        ratios |= {f"trace.unit={name}": scale_m / METRES_PER_UNIT[name] for name in ("m", "ft")}
    settings = [name for name, expected in ratios.items() if _is_close(ratio, expected, 1.03)]
    if len(settings) != 1:
        return ""
    return f" The column {schema.get_name(schema.speed_role)} agrees with {settings[0]}."


def _describe_assumed_units(result: ParseResult) -> list[str]:
    if not result.is_unit_assumed:
        return []
    layout = result.rows.schema.layout
    origin = f"The trace has the columns of {layout.name}, and" if layout.name else "The trace"
    note = (
        f"{origin} is read with {_describe_units(result)}. To change that, set trace.unit or "
        f"trace.time_unit. {layout.caveat}"
    )
    return [note.strip()]


def _describe_units(result: ParseResult) -> str:
    scale_s = result.time_unit.scale_s
    time_unit = {1.0: "s", 1e-3: "ms"}.get(scale_s, f"units of {scale_s:g} s")
    return f"positions in {result.unit} and times in {time_unit}"


def _is_close(actual: float, expected: float, factor: float) -> bool:
    return expected / factor <= actual <= expected * factor
