"""The first test drop, simulated again slot by slot for the report's map and slot player."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from v2xlab.core.jit import jit_filtered
from v2xlab.core.random import CounterRng, Split
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import make_environment
from v2xlab.evaluation.results import Evaluation
from v2xlab.mobility.scenes import load_scenes
from v2xlab.policies.base import Policy
from v2xlab.policies.numpy_policy import bind_python_policy
from v2xlab.policies.rollout import RolloutStep, rollout_episode
from v2xlab.reporting.player import Replay

_MAX_FRAMES = 200
# Vehicles without a radio role are limited, because the page stores each position in each frame.
_MAX_MOVING_VEHICLES, _MAX_STATIC_VEHICLES = 200, 2000


def replay_first_drop(evaluation: Evaluation, name: str) -> Replay:
    """Return evenly spaced slots of the scheme `name`, with positions in the map's coordinates."""
    scenario, policy = evaluation.scenario, evaluation.policies[name]
    env = make_environment(scenario, root=CounterRng.from_seed(evaluation.seed, Split.TEST))
    with bind_python_policy(policy):
        start_m, station_m, roles, trajectory = jax.device_get(_simulate_drop(env, policy))
    slots = np.unique(np.linspace(0, scenario.slots - 1, _MAX_FRAMES).round().astype(int))
    positions_m, records = jax.tree.map(lambda x: x[slots], trajectory)
    origin_m = (
        load_scenes(scenario, Split.TEST).origin_m if scenario.mobility.trace else np.zeros(2)
    )
    start_m, station_m, positions_m = (x + origin_m for x in (start_m, station_m, positions_m))
    return Replay(start_m, station_m, roles, slots, positions_m, records)


@jit_filtered
def _simulate_drop(env: Environment, policy: Policy) -> tuple:
    drop, road = env.create_drops(env.root.fold(jnp.arange(1))), env.road
    roles = jax.tree.map(lambda x: x[..., 0], drop.roles)
    is_moving = env.scenario.mobility.moves == "every-slot"
    other_count = min(
        env.vehicle_count, _MAX_MOVING_VEHICLES if is_moving else _MAX_STATIC_VEHICLES
    )
    shown = jnp.concatenate([roles.tx, roles.rx, roles.uplink, jnp.arange(other_count)])

    def get_positions_m(fleet: Any) -> Array:
        positions_m = road.get_positions_m(fleet)[:2]
        return jnp.where(road.get_presence_mask(fleet), positions_m, jnp.nan)[..., 0].T

    def select(step: RolloutStep) -> tuple:
        return get_positions_m(step.state.drop.fleet)[shown], step.record

    _, trajectory = rollout_episode(env, policy, drop, select, keeps_last_period_only=True)
    return get_positions_m(drop.fleet), road.get_station_m(drop.fleet).ravel(), roles, trajectory
