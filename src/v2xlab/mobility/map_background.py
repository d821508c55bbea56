"""The background of a map: a grid's streets, or a trace's roads and buildings."""

from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.mobility.traces.loading import load_trace
from v2xlab.mobility.traces.polygons import load_outlines

_BAND_COLOURS = ("#0072B2", "#E69F00", "#CC79A7", "#56B4E9", "#882255", "#999933", "#332288")
STREET_COLOUR, BUILDING_COLOUR = "#dcdcdc", "#f0e2cc"
_ROAD_RESOLUTION = 2000
_MAX_TRUE_SCALE_ASPECT = 5.0


@dataclass(frozen=True)
class MapBackground:
    """The static shapes of a map, in metres."""

    corners_m: NDArray
    """The extent, as `[[west, south], [east, north]]`."""
    period_m: NDArray
    """The wrap-around period along x and y, or 0 if that axis does not wrap."""
    streets_m: list[NDArray]
    """A polygon `[corner, 2]` for each street of a grid."""
    driven_m: NDArray
    """`[2, point]`: the recorded positions, which stand for a trace's roads."""
    buildings_m: list[NDArray]
    """A polygon `[corner, 2]` for each building of a trace."""

    @staticmethod
    def from_scenario(scenario: Scenario) -> "MapBackground":
        road = scenario.mobility
        if road.trace:
            trace = load_trace(road.trace, scenario.trace)
            outlines = load_outlines(trace, scenario.trace) if scenario.trace.buildings else []
            return MapBackground(
                trace.corners_m,
                np.zeros(2),
                [],
                trace.downsample_positions_m(_ROAD_RESOLUTION),
                outlines,
            )
        half_m, (width_m, height_m) = road.street_width_m / 2, road.size_m
        columns, rows = (0, 1) if road.has_one_street else np.add(road.blocks, 1)
        xs_m, ys_m = np.arange(columns) * road.block_m[0], np.arange(rows) * road.block_m[1]
        streets = [_make_rectangle(x - half_m, 0, x + half_m, height_m) for x in xs_m]
        streets += [_make_rectangle(0, y - half_m, width_m, y + half_m) for y in ys_m]
        corners_m = np.array([np.min(streets, axis=(0, 1)), np.max(streets, axis=(0, 1))])
        return MapBackground(
            corners_m, np.multiply(road.size_m, road.wraps), streets, np.zeros((2, 0)), []
        )

    def draw(self, axes: Axes, road_width: float = 2.0, colour: str = STREET_COLOUR) -> None:
        """Draw the shapes, rasterised if they are many. `road_width` is in typographic points."""
        for shapes, fill in ((self.streets_m, colour), (self.buildings_m, BUILDING_COLOUR)):
            polygons = PolyCollection(shapes, facecolors=fill, rasterized=len(shapes) > 200)
            axes.add_collection(polygons, autolim=False)
        if self.driven_m.size:
            axes.plot(*self.driven_m, "o", c=colour, ms=road_width, mew=0, rasterized=True)

    def find_nearest_image_m(self, position_m: NDArray, origin_m: NDArray) -> NDArray:
        """Return the periodic image of `position_m` nearest `origin_m`. Both are `[..., 2]`."""
        wrap_count = np.round(
            (position_m - origin_m) / np.where(self.period_m, self.period_m, np.inf)
        )
        return position_m - self.period_m * wrap_count


def compute_corners_m(points_m: NDArray, shape: NDArray) -> NDArray:
    """Return `[[west, south], [east, north]]` of a panel that shows `points_m`, `[point, 2]`.

    `shape` is the panel's relative width and height. Both axes have the same scale, unless the
    points would then fill only a thin strip, as on a highway.
    """
    low_m, high_m = points_m.min(axis=0), points_m.max(axis=0)
    min_scale = (0.56 * (high_m - low_m) + 10) / shape
    scale = (
        1.2 * min_scale
        if min_scale.max() > _MAX_TRUE_SCALE_ASPECT * min_scale.min()
        else min_scale.max()
    )
    half_m = shape * np.minimum(scale, min_scale.max())
    return (low_m + high_m) / 2 + np.array([-half_m, half_m])


def set_map_limits(axes: Axes, points_m: NDArray, shape: NDArray) -> None:
    """Give `axes` the shape and limits of `compute_corners_m`, and label it in metres."""
    axes.grid(False)
    x_limits, y_limits = compute_corners_m(points_m, shape).T
    axes.set(xlim=x_limits, ylim=y_limits, xlabel="x (m)", ylabel="y (m)")
    axes.set_box_aspect(shape[1] / shape[0])
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.locator_params(axis="x", nbins=4 if shape[0] < 2 * shape[1] else 8)


def is_wide(points_m: NDArray) -> bool:
    width_m, height_m = np.ptp(points_m, axis=0)
    return bool(width_m > 2.5 * height_m)


def _make_rectangle(west: float, south: float, east: float, north: float) -> NDArray:
    return np.array([[west, south], [east, south], [east, north], [west, north]])


def get_band_colours(band_count: int) -> list[str]:
    if band_count <= len(_BAND_COLOURS):
        return list(_BAND_COLOURS[:band_count])
    return [to_hex(tuple(x)) for x in colormaps["turbo"](np.linspace(0, 1, band_count))]
