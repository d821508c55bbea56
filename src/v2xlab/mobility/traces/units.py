"""The units of a trace's times and positions, and how each was determined."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.layouts import FRAME_NAMES, LATITUDE_NAMES, LONGITUDE_NAMES, STEP_NAMES
from v2xlab.mobility.traces.rows import RowBuffer
from v2xlab.mobility.traces.schema import METRES_PER_UNIT, SECONDS_PER_UNIT, Schema, parse_name
from v2xlab.mobility.traces.trace import UtmProjection

Origin = Literal["setting", "file", "layout", "default"]
"""What determined a unit. `layout` and `default` are assumptions."""

# Unix times from 1973 to 5138 have one of these magnitudes.
_MIN_EPOCH_BY_UNIT = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e8}
_MAX_DEG_PER_S, _MAX_EXTENT_DEG = 0.003, 10.0


@dataclass(frozen=True)
class TimeUnit:
    """The unit of the time column."""

    scale_s: float
    """The number of seconds in one unit."""
    origin: Origin
    """What determined the unit."""
    counter: Literal["frames", "steps"] | None = None
    """What the time column counts, if it is named as a counter and its rate is unknown."""


@dataclass(frozen=True)
class PositionUnit:
    """The units of the position columns."""

    names: tuple[str, str]
    """The units of x and y."""
    origin: Origin
    """What determined the units."""
    projection: UtmProjection | None = None
    """The projection to metres, if the positions are in degrees."""
    is_swappable: bool = False
    """Whether the positions are degrees that would also be valid with x as the latitude."""

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(self.names))

    def convert_to_metres(self, position: NDArray) -> NDArray:
        """Convert `position`, shaped [2, row], which may be overwritten."""
        if self.projection:
            return self.projection(position)
        position *= [[METRES_PER_UNIT[name]] for name in self.names]
        return position


def get_column_unit(schema: Schema, role: str) -> tuple[str | None, Origin]:
    """Return the unit that the column's name gives, or else the layout's."""
    stem, unit = parse_name(schema.get_name(role), role)
    if role in ("x", "y") and _get_geographic_axis(stem):
        return "deg", "file"
    if unit:
        return unit, "file"
    return (unit, "layout") if (unit := schema.layout.units.get(stem)) else (None, "default")


def resolve_time_unit(rows: RowBuffer, steps: NDArray) -> TimeUnit:
    """Return the unit of the time column. `steps` are the file's distinct times, sorted."""
    schema, setting = rows.schema, rows.settings.time_unit
    if rows.time_format != "number":
        return TimeUnit(1.0, "file")
    if setting != "auto":
        scale_s = SECONDS_PER_UNIT[setting] if isinstance(setting, str) else setting
        return TimeUnit(scale_s, "setting")
    if schema.layout.has_fixed_units:
        return TimeUnit(1.0, "file")
    unit, origin = get_column_unit(schema, "time")
    if unit:
        return TimeUnit(SECONDS_PER_UNIT[unit], origin)
    for unit, min_epoch in _MIN_EPOCH_BY_UNIT.items():
        if steps[0] > min_epoch:
            return TimeUnit(SECONDS_PER_UNIT[unit], "file")
    stem, _ = parse_name(schema.get_name("time"), "time")
    is_frame = stem in FRAME_NAMES.split() or stem.endswith("frame")
    if not (is_frame or stem in STEP_NAMES.split()) or (steps % 1).any():
        return TimeUnit(1.0, "default")
    if schema.layout.frame_s:
        return TimeUnit(schema.layout.frame_s, "layout")
    return TimeUnit(1.0, "default", "frames" if is_frame else "steps")


def resolve_position_unit(rows: RowBuffer, position: NDArray, high_speed: float) -> PositionUnit:
    """Return the units of x and y, and check that they are consistent with the values.

    Args:
        rows: The buffer, for its settings and schema.
        position: The positions in the file's unit, `[2, row]`.
        high_speed: The result of `compute_high_speed`, in the file's unit per second.
    """
    names, origin = _get_declared_units(rows)
    max_x, max_y = np.abs(position).max(axis=1)
    is_in_range, extent = max(max_x, max_y) <= 360, np.ptp(position, axis=1).max()
    # A car moves about 0.0001 degrees per second, and a town spans less than 1 degree.
    is_like_degrees = is_in_range and (
        0 < extent < 1 or (0 < high_speed <= _MAX_DEG_PER_S and extent <= _MAX_EXTENT_DEG)
    )
    if names is None:
        names, origin = (("deg", "deg"), "file") if is_like_degrees else (("m", "m"), origin)
    elif is_like_degrees and names[0] in ("m", "ft"):
        raise InputError(
            f"{rows.path} is declared in {names[0]}, but its extent is then only "
            f"{extent:.3g} {names[0]}. These look like degrees: set trace.unit=deg."
        )
    if "deg" not in names:
        return PositionUnit(names, origin)
    if names[0] != names[1]:
        raise InputError(f"{rows.path} has x in {names[0]} and y in {names[1]}. Check its columns.")
    x_stem, _ = parse_name(rows.schema.get_name("x"), "x")
    if not is_in_range or max_y > 90 or _get_geographic_axis(x_stem) == "latitude":
        hint = "If they are not degrees, set trace.unit."
        if is_in_range and max_x <= 90:
            hint = "Swap them with trace.x_column and trace.y_column."
        raise InputError(
            f"{rows.path} is not longitude in x and latitude in y: x reaches {max_x:g} and y "
            f"{max_y:g}. {hint}"
        )
    return PositionUnit(names, origin, UtmProjection.from_degrees(position), bool(max_x <= 90))


def _get_declared_units(rows: RowBuffer) -> tuple[tuple[str, str] | None, Origin]:
    if (setting := rows.settings.unit) != "auto":
        return (setting, setting), "setting"
    columns = [get_column_unit(rows.schema, role) for role in ("x", "y")]
    for origin in ("file", "layout"):
        # A unit that only one of the two columns gives applies to both.
        if units := [unit for unit, source in columns if unit and source == origin]:
            return (units[0], units[-1]), origin
    return None, "file" if rows.schema.layout.has_fixed_units else "default"


def _get_geographic_axis(stem: str) -> str | None:
    for axis, names in (("longitude", LONGITUDE_NAMES), ("latitude", LATITUDE_NAMES)):
        if stem in names.split() or stem.endswith(axis):
            return axis
    return None
