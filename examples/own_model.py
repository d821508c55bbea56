"""Your own rewards, observation and path loss. They are compiled, so they use jax.numpy.

    v2xlab evaluate random best-sinr --plugin examples/own_model.py --set plugins.v2v_loss=two_ray
    v2xlab train amarl --plugin examples/own_model.py --out runs/fair \\
        --set plugins.reward=fair --set plugins.view=coarse
"""

import jax.numpy as jnp
from jax import Array

import v2xlab


@v2xlab.plugin("reward")
def fair(slot: v2xlab.PlayedSlot) -> Array:
    """Proportional fairness among the uplinks, less a cost for each link with data left."""
    return jnp.log1p(slot.budget.v2i_se).sum(axis=0) - (slot.left_bits > 0).sum(axis=0)


@v2xlab.plugin("reward", "sticky")
class StickyReward(v2xlab.Reward):
    """A reward for each link: its spectral efficiency, less 1 whenever it changes its band."""

    def init(self, agent_count: int, drop_count: int) -> Array:
        return jnp.full((agent_count, drop_count), -1)  # The previous band: none yet.

    def update(self, state: Array, record: v2xlab.PlayedSlot) -> tuple[Array, Array]:
        has_switched = record.active & (state >= 0) & (record.sent.band != state)
        return record.sent.band, record.budget.v2v_se - has_switched  # [link, drop]


@v2xlab.plugin("view")
def coarse(view: v2xlab.PartialView) -> Array:
    """Interference in steps of 10 dB, and the remaining payload, as [link, feature, drop]."""
    steps = jnp.round(jnp.log10(view.sensed_lin))  # [band, link, drop]
    return jnp.concatenate([(steps - 3) / 2, view.load[None]]).swapaxes(0, 1)


@v2xlab.plugin("v2v_loss")
def two_ray(path: v2xlab.V2VPath) -> Array:
    """With LOS, the higher of the free-space and two-ray losses. Otherwise the built-in loss."""
    radio, spectrum = path.scenario.vehicle, path.scenario.spectrum
    free_db = 32.45 + 20 * jnp.log10(path.distance_m * spectrum.carrier_ghz)
    two_ray_db = 40 * jnp.log10(path.distance_m / radio.antenna_height_m)
    return jnp.where(path.in_sight, jnp.maximum(free_db, two_ray_db), path.standard_db)
