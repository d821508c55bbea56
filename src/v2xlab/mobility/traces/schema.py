"""The roles of a table's columns, and the units in their names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from v2xlab.mobility.traces.layouts import Layout

SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
METRES_PER_UNIT = {"m": 1.0, "ft": 0.3048, "km": 1e3, "cm": 1e-2, "mm": 1e-3}
MPS_PER_UNIT = {"m/s": 1.0, "km/h": 1 / 3.6, "mph": 0.44704, "ft/s": 0.3048, "kn": 1852 / 3600}

SPEED_ROLES = ("speed", "velocity_x", "velocity_y")

# Each unit is followed by its other spellings in column names.
_TIME_SPELLINGS = (
    "s sec secs seconds",
    "ms msec millis milliseconds",
    "us usec micros microseconds",
    "ns nsec nanos nanoseconds",
    "min minutes",
    "h hours",
)
_LENGTH_SPELLINGS = ("m metres meters", "ft feet", "km", "cm", "mm", "deg degrees")
_SPEED_SPELLINGS = ("m/s mps", "km/h kph kmph", "mph", "ft/s ftps", "kn knots")
_SPELLINGS_BY_ROLE: dict[str, tuple[str, ...]] = {"time": _TIME_SPELLINGS}
_SPELLINGS_BY_ROLE |= dict.fromkeys(("x", "y"), _LENGTH_SPELLINGS)
_SPELLINGS_BY_ROLE |= dict.fromkeys(SPEED_ROLES, _SPEED_SPELLINGS)
_UNITS_BY_ROLE = {
    role: {name.replace("/", ""): text.split()[0] for text in spellings for name in text.split()}
    for role, spellings in _SPELLINGS_BY_ROLE.items()
}
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class Schema:
    """The columns of a table. A WKT point counts as two columns, in `names` and in `indices`."""

    layout: Layout
    """The recognised data set or exporter."""
    names: tuple[str, ...] = ()
    """The column names, which are empty strings if there is no header."""
    indices: Mapping[str, int] = field(default_factory=dict)
    """Column indices by role."""
    point_index: int | None = None
    """The first column of the WKT point."""
    is_order_assumed: bool = False
    """Whether neither a header nor a layout gives the order of the columns."""

    def get_name(self, role: str) -> str:
        """Return the name of the role's column, or the role itself if it has none."""
        return self.names[self.indices[role]] if role in self.indices else role

    def get_cell_index(self, role: str) -> int:
        """Return the index in the file, where a WKT point is one cell."""
        index = self.indices[role]
        return index - (self.point_index is not None and index > self.point_index)

    def get_point_axis(self, role: str) -> int | None:
        """Return 0 or 1 if the role is a coordinate of the WKT point."""
        if self.point_index is None or self.get_cell_index(role) != self.point_index:
            return None
        return self.indices[role] - self.point_index

    @property
    def speed_role(self) -> str:
        """The role whose column name gives the unit of speed."""
        return "velocity_x" if "velocity_x" in self.indices else "speed"


def normalize_name(name: str) -> str:
    """Return the letters and digits of `name` in lower case."""
    return "".join(_WORD.findall(name.lower()))


def parse_name(name: str, role: str) -> tuple[str, str | None]:
    """Return the normalized name and its unit: `Speed (km/h)` gives `speed` and `km/h`."""
    words, units = _WORD.findall(name.lower()), _UNITS_BY_ROLE.get(role, {})
    for word_count in (2, 1):
        if len(words) > word_count and (unit := units.get("".join(words[-word_count:]))):
            return "".join(words[:-word_count]), unit
    return "".join(words), None
