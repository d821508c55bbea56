"""Searches over `v2xnet`'s miss penalty: for a delivery goal, and along its trade-off curve."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from v2xlab.algorithms.v2xnet.reward_weights import MISS_PENALTY_RANGE

Measure = Callable[[Sequence[float]], list[dict[str, Any]]]
"""From miss penalties to the `Estimate`s, by metric, of the policy at each."""

_GOAL_GRID_SIZE = 8
_FRONTIER_GRID_SIZE = 4
# Each refinement measures two penalties, which occupies two cores.
_REFINEMENT_COUNT = 3
_DELIVERY, _V2I_RATE = "delivery_probability", "v2i_sum_rate_mbps"


def search_miss_penalty(measure: Measure, goal: float) -> tuple[float, Any]:
    """Return about the lowest penalty whose whole interval reaches `goal`, and its delivery.

    If no penalty reaches the goal, it is the one with the highest delivery probability.
    """
    delivery: dict[float, Any] = {}
    penalties = np.geomspace(*MISS_PENALTY_RANGE, _GOAL_GRID_SIZE).tolist()
    for _ in range(1 + _REFINEMENT_COUNT):
        delivery |= zip(penalties, (x[_DELIVERY] for x in measure(penalties)), strict=True)
        # Under congestion, the highest penalty need not give the highest delivery probability.
        best = max(delivery, key=lambda x: delivery[x].mean)
        penalty = min((x for x in delivery if delivery[x].low >= goal), default=best)
        if delivery[penalty].low < goal or penalty == min(delivery):
            break
        penalties = np.geomspace(max(x for x in delivery if x < penalty), penalty, 4)[1:3].tolist()
    return penalty, delivery[penalty]


def sample_frontier(measure: Measure) -> dict[float, dict[str, Any]]:
    """Return the metrics at increasing penalties, which are densest where the curve bends."""
    points: dict[float, dict[str, Any]] = {}
    penalties = np.geomspace(*MISS_PENALTY_RANGE, _FRONTIER_GRID_SIZE).tolist()
    for _ in range(1 + _REFINEMENT_COUNT):
        points = dict(sorted([*points.items(), *zip(penalties, measure(penalties), strict=True)]))
        curve = np.array([[x[_V2I_RATE].mean, x[_DELIVERY].mean] for x in points.values()])
        index, grid = np.argsort(-_score_segments(curve))[:2], np.array(list(points))
        penalties = np.sqrt(grid[index] * grid[index + 1]).tolist()
    return points


def _score_segments(curve: np.ndarray) -> np.ndarray:
    """Return each segment's length in the unit square, weighted by the turns at its ends."""
    segment = np.diff(curve / np.maximum(np.ptp(curve, axis=0), 1e-12), axis=0) @ [1, 1j]
    turn_rad = np.pad(abs(np.angle(segment[1:] * segment[:-1].conj())), 1)
    return abs(segment) * (1 + np.minimum(turn_rad[:-1] + turn_rad[1:], np.pi / 2))
