"""Importance sampling of the drops in which vehicles pass close, which decide mean interference.

Positions are cheap, so many further drops are screened by distance alone, and those with a close
pass join the test drops. The balance heuristic of multiple importance sampling weights both kinds.
"""

import functools
import threading
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.core.files import get_file_stamp
from v2xlab.core.jit import compile_program, map_in_threads
from v2xlab.core.random import SplitRng
from v2xlab.core.reductions import sum_leading_axis
from v2xlab.envs.base import Environment
from v2xlab.envs.drop import RngStreamId
from v2xlab.envs.factory import make_environment
from v2xlab.envs.links import Roles, locate_path_ends
from v2xlab.mobility.road import Positions

# Received power stops rising at about this distance, and falls as its fourth power beyond it.
_NEAR_M = 7.0
_MIN_EXPOSURE = 1e-20
_STEP_M = 4.0
_MAX_STEPS = 200
_TRACE_SPEED_MPS = 20.0
# Below 1, so that a policy's rare errors at middle distances are sampled too.
_SAMPLING_EXPONENT = 0.75
# Candidates for each test drop: as many as fit this number of array elements, within these limits.
_WORK_PER_DROP = 100_000
_MIN_RATIO, _MAX_RATIO = 8, 2000
_MAX_ADDED_DROPS, _MAX_CANDIDATES = 10_000, 4_000_000
_MIN_EFFECTIVE_SIZE = 100
_CACHE_LOCK = threading.Lock()


@dataclass(frozen=True)
class ClosePassSample:
    added_index: NDArray
    """The drops to simulate beside the test drops."""
    weights: NDArray
    """By drop index. It is empty if every weight is 1."""
    covers_tail: bool
    """Whether there are enough close passes to bound a mean of interference."""

    def get_weights(self, drop_index: NDArray) -> NDArray:
        return self.weights[drop_index] if len(self.weights) else np.ones(len(drop_index))


UNWEIGHTED = ClosePassSample(np.empty(0, np.uint32), np.empty(0), covers_tail=False)
"""The test drops alone."""


def sample_close_passes(scenario: Scenario, root: SplitRng, drop_count: int) -> ClosePassSample:
    """Choose about `drop_count` drops to add. The choice is the same for every policy."""
    if not _MIN_EFFECTIVE_SIZE <= drop_count < _MAX_CANDIDATES:
        return replace(UNWEIGHTED, covers_tail=drop_count >= _MAX_CANDIDATES)
    generator = tuple(int(leaf) for leaf in jax.tree.leaves(root))
    file_stamps = tuple(map(get_file_stamp, scenario.files.values()))
    with _CACHE_LOCK:  # The jobs of one experiment need the same sample at the same time.
        cached = _get_cache_entry(scenario.model_dump_json(), file_stamps, generator, drop_count)
        if not cached:
            cached.append(_select_drops(scenario, root, drop_count))
    return cached[0]


@functools.lru_cache(maxsize=8)
def _get_cache_entry(*key: object) -> list[ClosePassSample]:
    return []


def _select_drops(scenario: Scenario, root: SplitRng, drop_count: int) -> ClosePassSample:
    exposure = _measure_exposure(scenario, root, drop_count)
    score, candidate_count = exposure**_SAMPLING_EXPONENT, len(exposure) - drop_count
    target_count, scale = min(drop_count, _MAX_ADDED_DROPS), 1 / score.max()
    for _ in range(12):  # Probabilities saturate at 1, so their sum is not linear in the scale.
        probability = np.minimum(scale * score, 1)
        scale *= target_count / (candidate_count * probability.mean())
    rng = np.random.default_rng([int(root.low), int(root.high)])
    is_selected = rng.random(len(score), np.float32) < probability
    is_selected[:drop_count] = True
    weights = 1 / (1 + probability * (candidate_count / drop_count))
    contribution = (weights * exposure)[is_selected].astype(float)
    effective_size = contribution.sum() ** 2 / (contribution**2).sum()
    added_index = np.flatnonzero(is_selected)[drop_count:].astype(np.uint32)
    return ClosePassSample(added_index, weights, bool(effective_size >= _MIN_EFFECTIVE_SIZE))


def _measure_exposure(scenario: Scenario, root: SplitRng, drop_count: int) -> NDArray:
    """Return the exposure of the test drops and of the candidates that follow them."""
    env = make_environment(scenario, root.split, root)
    road, link_count, duration_s = scenario.mobility, scenario.links.count, scenario.drop_duration_s
    if road.moves != "every-slot":  # Vehicles do not move during the last episode.
        duration_s -= scenario.traffic.deadline_ms / 1000
    travel_m = duration_s * (_TRACE_SPEED_MPS if road.trace else road.speed_mps[1])
    step_count = min(int(travel_m / _STEP_M), _MAX_STEPS)
    link_weights = np.zeros((link_count, 1), np.float32)
    for members in scenario.link_groups.values():
        link_weights[list(members)] += 1 / len(members)

    size = env.vehicle_count + link_count * (link_count + scenario.spectrum.bands)
    work = env.vehicle_count * link_count + size * (1 + step_count)
    ratio = int(np.clip(_WORK_PER_DROP / work, _MIN_RATIO, _MAX_RATIO))
    total_count = min(ratio * drop_count, _MAX_CANDIDATES)
    batch_size = int(np.clip(2**17 / size, 1, 4000))
    motion = None
    if step_count:
        motion = np.int32(step_count), np.float32(duration_s * _STEP_M / travel_m)
    arguments = env, link_weights, motion, batch_size, np.uint32(0)
    run = compile_program(_compute_exposure, *arguments).run
    starts = np.arange(0, total_count, batch_size, dtype=np.uint32)
    return np.concatenate(list(map_in_threads(lambda x: np.asarray(run(x)), starts)))[:total_count]


def _compute_exposure(
    env: Environment,
    link_weights: Float[Array, "link 1"],
    motion: tuple[Array, Array] | None,
    batch_size: int,
    first_index: Array,
) -> Float[Array, " drop"]:
    """Return a proxy of the interference that a drop's links could meet, from distances alone.

    `motion` is the number of steps to drive and the duration of each, in seconds.
    """
    drop = env.create_drops(env.root.fold(first_index + jnp.arange(batch_size, dtype=jnp.uint32)))
    road, roles = env.road, drop.roles

    def sum_pairs(positions_m: Positions, roles: Roles) -> Array:
        transmitters, ends = roles.transmitters, locate_path_ends(positions_m, roles)
        is_own_link = jnp.eye(len(transmitters), len(roles.rx), dtype=bool)[..., None]
        weights = link_weights * ~(is_own_link | (transmitters[:, None] == roles.rx))
        distance_m = jnp.maximum(road.compute_distance_m(*ends), _NEAR_M)
        exposure = weights * (_NEAR_M / distance_m) ** 4
        return sum_leading_axis(sum_leading_axis(exposure)) + _MIN_EXPOSURE

    if motion is None:
        # The branch, which is always taken, keeps XLA from computing the positions again for
        # each pair of vehicles. That is 13 times slower.
        operands = road.get_positions_m(drop.fleet), roles
        is_valid = first_index < _MAX_CANDIDATES
        return jax.lax.cond(is_valid, sum_pairs, lambda *_: jnp.zeros(batch_size), *operands)
    step_count, step_s = motion

    def add_step(step: Array, carry: tuple) -> tuple:
        fleet, exposure = carry
        # A vehicle's next turn is fixed in advance, so coarse steps follow the episode's route.
        moved = road.advance_fleet(fleet, step_s, drop.get_rng(RngStreamId.DRIVING).fold(step))
        return moved, exposure + sum_pairs(road.get_positions_m(fleet), roles)

    return jax.lax.fori_loop(0, step_count + 1, add_step, (drop.fleet, jnp.zeros(batch_size)))[1]
