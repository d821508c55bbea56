"""Blockage by other vehicles: the NLOSv state of TR 37.885, clause 6.2.

The standard calls the additional loss log-normal, which is interpreted here as Gaussian in dB.
ns-3 instead draws the value in dB from a log-normal distribution.
"""

import jax.numpy as jnp
from jax import Array

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng

_CAR_HEIGHT_M, _TRUCK_HEIGHT_M = 1.6, 3.0
_STATE_STREAM, _BLOCKER_STREAM, _LOSS_STREAM = range(3)


def compute_los_probability(model: str, distance_m: Array) -> Array:
    """Return the probability that a path along one street is LOS and not NLOSv.

    Args:
        model: `nr-urban` or `nr-highway`.
        distance_m: The 2-D distance between the vehicles.
    """
    if model == "nr-urban":
        return jnp.minimum(1.05 * jnp.exp(-0.0114 * distance_m), 1.0)
    near = jnp.minimum(2.1013e-6 * distance_m**2 - 0.002 * distance_m + 1.0193, 1.0)
    return jnp.where(distance_m <= 475, near, jnp.maximum(0.54 - 0.001 * (distance_m - 475), 0.0))


def compute_blockage_db(
    scenario: Scenario, distance_m: Array, rng: CounterRng, pair: Array
) -> Array:
    """Compute the additional NLOSv loss of each path.

    The random draws of a pair are fixed for the drop, so its state changes only with its distance.

    Args:
        scenario: The settings.
        distance_m: The 2-D length of each path, `[..., drop]`.
        rng: The blockage stream of each drop.
        pair: The `compute_pair_index` of each path.

    Returns:
        The loss in dB. It is 0 for LOS paths, and where the antennas are above the blocker.
    """
    channel, antenna_m = scenario.v2v_channel, scenario.vehicle.antenna_height_m
    los_probability = compute_los_probability(channel.model, distance_m)
    is_blocked = rng.fold(_STATE_STREAM).uniform(pair) >= los_probability
    is_truck = rng.fold(_BLOCKER_STREAM).uniform(pair) < channel.truck_share
    blocker_m = jnp.where(is_truck, _TRUCK_HEIGHT_M, _CAR_HEIGHT_M)
    # The margin absorbs rounding: an antenna at the blocker's height is neither above nor below.
    is_above, is_below = antenna_m > blocker_m + 1e-3, antenna_m < blocker_m - 1e-3
    excess_db = jnp.maximum(15 * jnp.log10(distance_m) - 41, 0.0)
    mean_db, std_db = jnp.where(is_below, 9.0, 5.0) + excess_db, jnp.where(is_below, 4.5, 4.0)
    loss_db = jnp.maximum(mean_db + std_db * rng.fold(_LOSS_STREAM).normal(pair), 0.0)
    return jnp.where(is_blocked & ~is_above, loss_db, 0.0)
