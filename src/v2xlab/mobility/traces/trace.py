"""The in-memory representation of a trace."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class UtmProjection:
    """A UTM zone on WGS 84. SUMO projects networks likewise, so its metres and degrees agree."""

    zone: int
    is_south: bool

    @staticmethod
    def from_degrees(degrees: NDArray) -> "UtmProjection":
        """Return the zone of the median of the longitudes and latitudes `degrees`, `[2, point]`."""
        longitude, latitude = np.median(degrees, axis=1)
        return UtmProjection(int((longitude + 180) % 360 // 6) + 1, bool(latitude < 0))

    def __call__(self, degrees: NDArray) -> NDArray:
        """Project longitudes and latitudes to eastings and northings in metres, `[2, point]`."""
        from pyproj import Proj  # Slow to import, and most traces are in metres.

        projection = Proj(proj="utm", zone=self.zone, south=self.is_south, ellps="WGS84")
        return np.array(projection(*degrees))

    def __str__(self) -> str:
        return f"UTM zone {self.zone}{'S' if self.is_south else 'N'}"


@dataclass(frozen=True, eq=False)
class Trace:
    """The positions of vehicles, one in each row, sorted by vehicle and then by time."""

    path: Path
    """The source file."""
    ids: list[str]
    """The id of each vehicle, in order of first appearance."""
    vehicle: NDArray[np.int32]
    """The index in `ids` of each row's vehicle, `[row]`."""
    time_ms: NDArray[np.int32]
    """The time since `start_s` in milliseconds, `[row]`."""
    position_m: NDArray[np.float64]
    """x and y in metres, `[2, row]`."""
    start_s: float
    """The time of the first position, in seconds."""
    steps_s: NDArray[np.float64]
    """The distinct times in the file, with or without vehicles, in seconds, `[step]`."""
    unit: str
    """The unit of the file's own coordinates."""
    projection: UtmProjection | None
    """The projection to metres, if the file is in degrees."""
    person_rows: int
    """The number of excluded rows of pedestrians and other non-vehicles."""
    is_truncated: bool
    """Whether the file ends in the middle of a record."""
    notes: list[str]
    """The assumptions that the reader made, and its warnings."""

    @functools.cached_property
    def corners_m(self) -> NDArray:
        """The bounding box, `[[west, south], [east, north]]`."""
        return np.array([self.position_m.min(axis=1), self.position_m.max(axis=1)])

    @functools.cached_property
    def step_s(self) -> float:
        """The median time between two consecutive positions of a vehicle."""
        steps_ms = np.diff(self.time_ms)[self.vehicle[1:] == self.vehicle[:-1]]
        return round(float(np.median(steps_ms))) / 1000

    def downsample_positions_m(self, cell_count: int) -> NDArray:
        """Downsample the positions to one in each visited cell of a square grid.

        Args:
            cell_count: The number of cells along the longer side of the bounding box.

        Returns:
            The positions in metres, `[2, point]`.
        """
        cell_m = max(np.ptp(self.corners_m, axis=0).max() / cell_count, 1e-3)
        column, row = ((self.position_m - self.corners_m[0, :, None]) / cell_m).astype(np.int32)
        indices = np.full((cell_count + 1, cell_count + 1), -1, np.int32)
        indices[column, row] = np.arange(len(row), dtype=np.int32)
        return self.position_m[:, indices[indices >= 0]]

    def format_interval(self, start_ms: int, end_ms: int) -> str:
        """Return two values of `time_ms` as text on the file's clock, such as `60 to 75 s`."""
        return f"{self.start_s + start_ms / 1000:.10g} to {self.start_s + end_ms / 1000:.10g} s"
