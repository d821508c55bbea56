"""The positions of the base stations on a trace."""

import numpy as np
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.mobility.traces.trace import Trace

_MAX_DISTANCE_M = 5000.0
_MAX_STATIONS_PER_AXIS = 100


def locate_stations_m(trace: Trace, scenario: Scenario) -> NDArray:
    """Return the base stations in the trace's coordinates, `[station, 2]`.

    They are `trace.stations_deg` or `base_station.position_m`. By default they form a rectangular
    lattice over the trace, with a spacing of about two `links.cell_radius_m`.
    """
    (low_m, high_m), degrees = trace.corners_m, scenario.trace.stations_deg
    if degrees and not trace.projection:
        raise InputError(
            f"trace.stations_deg requires a trace in degrees, but {trace.path} is in {trace.unit}. "
            "Use base_station.position_m."
        )
    if not (configured := degrees or scenario.base_station.sites_m):
        counts = np.rint((high_m - low_m) / (2 * scenario.links.cell_radius_m))
        fractions = ((np.arange(n) + 0.5) / n for n in np.clip(counts, 1, _MAX_STATIONS_PER_AXIS))
        return low_m + (high_m - low_m) * np.stack(np.meshgrid(*fractions), axis=-1).reshape(-1, 2)
    stations_m = np.array(configured)
    if degrees and trace.projection:
        stations_m = trace.projection(stations_m.T).T
    is_near = np.hypot(*(stations_m - np.clip(stations_m, low_m, high_m)).T) <= _MAX_DISTANCE_M
    if not is_near.all():
        hint = " Give [longitude, latitude] in trace.stations_deg." * bool(trace.projection)
        raise InputError(
            f"The base station at {list(configured[is_near.argmin()])} is over "
            f"{_MAX_DISTANCE_M / 1000:g} km from {trace.path.name}, whose x is {low_m[0]:.0f} to "
            f"{high_m[0]:.0f} m and whose y is {low_m[1]:.0f} to {high_m[1]:.0f} m.{hint}"
        )
    return stations_m


def find_nearest_station_m(stations_m: NDArray, position_m: NDArray) -> NDArray:
    """Return the row of `stations_m`, `[station, 2]`, that is nearest to `position_m`, `[2]`."""
    return stations_m[np.hypot(*(stations_m - position_m).T).argmin()]
