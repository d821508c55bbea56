"""A policy that makes the simulator do all the work of the public simulator's observation."""

import jax.numpy as jnp
from jax import Array

from v2xlab import Allocation, Policy
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import sum_leading_axis
from v2xlab.envs.features import compute_features
from v2xlab.envs.views import LocalView


class AllFades(Policy):
    """Its band depends on every (transmitter, receiver, band) fade, in dB, so none is skipped."""

    view = "local"

    def __call__(self, memory: None, view: LocalView, noise: CounterRng) -> tuple[None, Allocation]:
        checksum: Array = sum_leading_axis(compute_features(view).swapaxes(0, 1))
        band = (100 * checksum).astype(jnp.int32) % len(view.sensed_lin)
        return None, Allocation(band, jnp.full(band.shape, view.levels_mw[0]))
