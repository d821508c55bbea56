"""Statistics of the motion in a trace, for the plausibility check."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MAX_STEP_COUNT = 200_000
_HIGH_SPEED_QUANTILE = 0.9
# Distances are measured over this interval, so that position noise does not add to them.
_BASELINE_S = 2.0


class Sample(NamedTuple):
    """The first rows of a trace."""

    vehicle: NDArray
    """The vehicle index, `[row]`."""
    time_s: NDArray
    """The time since the first position, `[row]`."""
    position_m: NDArray
    """x and y, `[2, row]`."""
    speed: NDArray
    """The speed column in its own unit, or NaN, `[row]`."""

    def sort_by_track(self) -> "Sample":
        """Return the rows sorted by vehicle and then by time."""
        order = np.lexsort((self.time_s, self.vehicle))
        return Sample(*(column[..., order] for column in self))


class SpeedComparison(NamedTuple):
    """The agreement between the positions and the speed column."""

    ratio: float
    """The speed derived from the positions in m/s, divided by the speed column."""
    step_s: float
    """The median time step."""
    unchanged_fraction: float
    """The fraction of the steps with a non-zero speed in which the position does not change."""


def compute_high_speed(vehicle: NDArray, time_ms: NDArray, position: NDArray) -> float:
    """Return the 90th percentile of the speed in position units per second, or 0 if none moves."""
    changes = _find_position_changes(vehicle, position)
    stride = 1 + len(changes) // _MAX_STEP_COUNT
    start, end = changes[:-1:stride], changes[1::stride]
    is_step = vehicle[start] == vehicle[end]
    start, end = start[is_step], end[is_step]
    distance = np.hypot(*(position[:, end] - position[:, start]))
    speed = 1000 * distance / (time_ms[end] - time_ms[start])
    return float(np.quantile(speed, _HIGH_SPEED_QUANTILE, method="higher")) if len(speed) else 0.0


def compute_roughness(sample: Sample) -> float:
    """Return the median relative change of velocity between successive steps.

    It is near 0 for driving and about 0.9 for unrelated positions. It is infinite if no track has
    two steps.
    """
    vehicle, time_s, position_m, _ = sample.sort_by_track()
    changes = _find_position_changes(vehicle, position_m)
    vehicle, velocity = vehicle[changes], np.diff(position_m[:, changes]) / np.diff(time_s[changes])
    speed = np.hypot(*velocity)
    change = np.hypot(*np.diff(velocity)) / (speed[1:] + speed[:-1])
    change = change[(vehicle[2:] == vehicle[:-2]) & np.isfinite(change)]
    return float(np.median(change)) if len(change) else np.inf


def compare_speeds(sample: Sample) -> SpeedComparison | None:
    """Compare the distances driven with the integral of the speed column, if it has values."""
    is_known = np.isfinite(sample.speed) & (sample.speed >= 0)  # Loggers write -1 for no value.
    vehicle, time_s, position_m, speed = Sample(*(x[..., is_known] for x in sample)).sort_by_track()
    duration_s = np.diff(time_s)
    is_step = (np.diff(vehicle) == 0) & (duration_s > 0)
    if not is_step.any():
        return None
    step_s = float(np.median(duration_s[is_step]))
    is_step &= duration_s <= 3 * step_s
    integral = np.where(is_step, duration_s * (speed[1:] + speed[:-1]) / 2, 0)
    if not integral.any():
        return None
    is_unchanged = np.hypot(*np.diff(position_m)) == 0

    # A track is a run of steps. Its end points and every few rows between them are compared.
    track = np.append(0, np.cumsum(~is_step & ((duration_s != 0) | (np.diff(vehicle) != 0))))
    is_compared = np.arange(len(track)) % max(1, round(min(_BASELINE_S / step_s, 100))) == 0
    is_compared |= (np.diff(track, prepend=-1) > 0) | (np.diff(track, append=-1) != 0)
    compared_track = track[is_compared]
    chord_m = np.hypot(*np.diff(position_m[:, is_compared])) * (np.diff(compared_track) == 0)
    actual_m, expected = np.bincount(compared_track[1:], chord_m), np.bincount(track[1:], integral)
    # Weighted by distance, so that parked vehicles do not count. The median ignores teleports.
    weights = expected[expected > 0]
    ratios = actual_m[expected > 0] / weights
    order = np.argsort(ratios)
    median_index = np.cumsum(weights[order]).searchsorted(weights.sum() / 2)
    ratio = float(ratios[order][min(median_index, len(order) - 1)])
    return SpeedComparison(ratio, step_s, float(is_unchanged[integral > 0].mean()))


def _find_position_changes(vehicle: NDArray, position: NDArray) -> NDArray:
    """Return the rows at which a vehicle reaches a new position.

    Some sources repeat a position until their next update, and then jump.
    """
    is_change = np.ones(len(vehicle), bool)
    is_change[1:] = (vehicle[1:] != vehicle[:-1]) | (position[:, 1:] != position[:, :-1]).any(0)
    return np.flatnonzero(is_change)
