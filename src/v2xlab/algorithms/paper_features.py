"""The observations and training defaults that the priority paper shares with its baselines.

Their public code maps a loss of L dB to (L - 80) / 60, and an interference of I dBm to
(-I - 60) / 60. These functions give the same values for the paper's radios. Input noise is relative
to those values, so they keep the published scale, and networks standardise them afterwards.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from v2xlab.core.reductions import PerBand, sum_leading_axis
from v2xlab.core.units import to_db
from v2xlab.envs.features import Inputs

SHARED_DEFAULTS = {
    "episodes": 5000,
    "parallel_episodes": 50,
    "huber_delta": 1.8,
    "reward_scale": 6.0,
    "target_period": 10,
    "weight_averaging": 0.998,
    "replay_episodes": 1000,
    "final_epsilon": 0.01,
    "anneal_share": 0.4,
}
"""The `train.*` defaults that are the same for `priority-dqn`, `c-decision` and `gnn-rl`."""


class _Scale(NamedTuple):
    """Levels are in dB above the noise power; gains are per milliwatt."""

    zero_db: float
    """The level that the published scale maps to 0."""
    typical_db: float
    drop_std_db: float
    band_std_db: float


_SCALES = {
    "v2v_gain": _Scale(31.0, 0.0, 20.0, 6.0),
    "bs_gain": _Scale(40.0, 5.0, 15.0, 6.0),
    "interference": _Scale(54.0, 20.0, 20.0, 15.0),
}
_RANGE_DB = 60.0
# Half duplex makes some gains exactly 0.
_MIN_GAIN_LIN = 1e-12


def to_paper_scale(kind: str, values_lin: Array) -> Array:
    """Return `values_lin` on the published scale of `v2v_gain`, `bs_gain` or `interference`."""
    return (_SCALES[kind].zero_db - to_db(jnp.maximum(values_lin, _MIN_GAIN_LIN))) / _RANGE_DB


def stack_observation(per_band: tuple[PerBand, ...], power_mw: Array) -> Inputs:
    """Return each link's scaled values on every band, followed by its transmit power."""
    power = jnp.full((1, *per_band[0].shape[1:]), to_db(power_mw) / 10)
    return jnp.concatenate([*per_band, power]).swapaxes(0, 1)


def standardise_observation(kinds: tuple[str, ...], observation: Inputs) -> Inputs:
    """Apply a fixed affine map, which a network's first layer could absorb, to an observation.

    The differences between bands determine the best action, but are far smaller than those between
    drops. The map scales both to order one.
    """
    parts, groups = [], jnp.split(observation[:, :-1], len(kinds), axis=1)
    for kind, values in zip(kinds, groups, strict=True):
        scale = _SCALES[kind]
        level_db = scale.zero_db - _RANGE_DB * values
        mean_db = sum_leading_axis(level_db.swapaxes(0, 1))[:, None] / values.shape[1]
        drop_term = (mean_db - scale.typical_db) / scale.drop_std_db
        parts.append(drop_term + (level_db - mean_db) / scale.band_std_db)
    return jnp.concatenate([*parts, observation[:, -1:] - 1], axis=1)
