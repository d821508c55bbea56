"""Settings of the roads and the vehicles' mobility: a grid, a freeway or a recorded trace."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from v2xlab.config.section import Section

MAX_VEHICLES = 10_000

_BlockCount = Annotated[int, Field(ge=1, le=50)]
_BlockLength = Annotated[float, Field(ge=50, le=2000)]
_Coordinate = Annotated[float, Field(ge=-1e5, le=1e5)]
_Density = Annotated[float, Field(ge=1, le=5000)]
_Speed = Annotated[float, Field(ge=0, le=70)]
_Column = str | Annotated[int, Field(ge=1)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Degrees = tuple[Annotated[float, Field(ge=-180, le=360)], Annotated[float, Field(ge=-90, le=90)]]


class Mobility(Section):
    """The road layout, and the placement and motion of vehicles."""

    trace: str = ""
    """The path of a mobility trace. Its recorded positions replace the generated roads and
    vehicles."""
    blocks: tuple[_BlockCount, _BlockCount] = (3, 3)
    """The number of blocks of the Manhattan grid along x and y."""
    block_m: tuple[_BlockLength, _BlockLength] = (250.0, 433.0)
    """The distance between intersections along x and y, in metres."""
    lanes: int = Field(2, ge=1, le=6)
    """The number of lanes in each direction."""
    lane_width_m: float = Field(3.5, ge=1, le=6)
    """The width of a lane, in metres."""
    sidewalk_m: float = Field(3.0, ge=0, le=20)
    """The width of each sidewalk, in metres. The LOS test counts it as part of the street."""
    wrap_around: bool = True
    """Whether positions and distances wrap around at the edges of the map. Otherwise vehicles turn
    at the edges."""
    drop: Literal["poisson", "one-per-heading", "cluster", "freeway"] = "poisson"
    """How vehicles are placed. `poisson` is uniform over all lanes, and `one-per-heading` places
    groups of four. `freeway` fills the street at y = 0, and `cluster` fills one segment of it."""
    cluster_per_km: tuple[_Density, ...] = Field((123.0,), min_length=1, max_length=32)
    """The densities of a `cluster`, in vehicles per kilometre of street. Each drop samples one."""
    cluster_at_m: tuple[_Coordinate, ...] = Field((375.0,), min_length=1, max_length=32)
    """The x coordinates of the centre of a `cluster`, in metres. Each drop samples one."""
    vehicles: Annotated[int, Field(ge=2, le=MAX_VEHICLES)] | Literal["auto"] = "auto"
    """The number of vehicles. `auto` derives it from the headway in `poisson` and `freeway` drops,
    and is otherwise the number that the links require."""
    headway_s: float = Field(2.5, ge=0.1, le=1000)
    """The mean time headway between vehicles in a lane, in seconds."""
    speed_mps: tuple[_Speed, _Speed] = (16.667, 16.667)
    """The minimum and the maximum speed, in metres per second (60 km/h is 16.667)."""
    straight_probability: float = Field(0.5, ge=0, le=1)
    """The probability of going straight at an intersection. Left and right turns are equally
    likely."""
    episodes_per_drop: int = Field(1, ge=1, le=1_000_000)
    """The number of episodes in each drop. Between two episodes, vehicles move for
    `traffic.deadline_ms`."""
    moves: Literal["between-episodes", "every-slot"] = "between-episodes"
    """Positions and shadowing are updated `between-episodes` or in `every-slot`. With `every-slot`,
    episodes are contiguous in time."""

    @property
    def size_m(self) -> tuple[float, float]:
        """The extent of the map along x and y."""
        return self.blocks[0] * self.block_m[0], self.blocks[1] * self.block_m[1]

    @property
    def has_one_street(self) -> bool:
        """Whether all vehicles are placed on the street at y = 0."""
        return self.drop in ("cluster", "freeway")

    @property
    def wraps(self) -> tuple[bool, bool]:
        """Whether the map wraps around along x and along y."""
        return self.wrap_around, self.wrap_around and self.drop != "freeway"

    @property
    def has_density_based_count(self) -> bool:
        """Whether the number of vehicles follows from the headway."""
        return self.vehicles == "auto" and self.drop in ("poisson", "freeway")

    @property
    def street_width_m(self) -> float:
        """The width of a street, with both directions and both sidewalks."""
        return 2 * (self.lanes * self.lane_width_m + self.sidewalk_m)


class TraceSettings(Section):
    """How the file `mobility.trace` is parsed and used."""

    time_column: _Column = "auto"
    """The name or the one-based index of the time column in a tabular trace."""
    id_column: _Column = "auto"
    """The name or the one-based index of the vehicle ID column."""
    x_column: _Column = "auto"
    """The name or the one-based index of the x or longitude column."""
    y_column: _Column = "auto"
    """The name or the one-based index of the y or latitude column."""
    unit: Literal["auto", "m", "ft", "deg"] = "auto"
    """The unit of x and y: `m`, `ft` or `deg`. `auto` infers it from the column names and the
    layout, and distinguishes degrees from metres."""
    time_unit: Literal["auto", "s", "ms"] | Annotated[float, Field(gt=0, le=3600)] = "auto"
    """The unit of time: `s`, `ms`, or a duration in seconds, such as 0.04 for frames at 25 Hz."""
    window: tuple[float, float] | Literal["all"] = "all"
    """The time window [start, end] to read, in the file's time unit. For clock times, it is in
    seconds."""
    area: tuple[float, float, float, float] | Literal["all"] = "all"
    """The bounding box [west, south, east, north] to read, in the file's coordinates."""
    max_gap_s: Annotated[float, Field(gt=0, le=86_400)] | Literal["auto"] = "auto"
    """The maximum time between two samples of a vehicle, in seconds. During a longer gap it is
    absent. `auto` is 10 s, or three time steps if that is longer."""
    split: tuple[_Fraction, _Fraction, _Fraction] = (0.6, 0.15, 0.25)
    """The fractions of the trace's duration that form the training, validation and test splits, in
    that order."""
    buildings: str = ""
    """The path of a SUMO polygon file. Its buildings determine which paths are LOS."""
    building_types: tuple[str, ...] = ("building",)
    """The prefixes of the polygon types that are buildings. Polygons without a type are included,
    and roofs are excluded."""
    stations_deg: tuple[_Degrees, ...] = Field((), max_length=1000)
    """The base station positions for a trace in degrees, as [[longitude, latitude], ...]."""

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        window, area = self.window, self.area
        if not math.isclose(sum(self.split), 1):
            raise ValueError(f"trace.split must add up to 1; got {list(self.split)}.")
        if window != "all" and window[0] >= window[1]:
            raise ValueError(f"trace.window must be [start, end]; got {list(window)}.")
        if area != "all" and (area[0] >= area[2] or area[1] >= area[3]):
            raise ValueError(f"trace.area must be [west, south, east, north]; got {list(area)}.")
        return self
