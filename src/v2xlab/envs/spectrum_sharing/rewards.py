"""The built-in team reward. Spectral efficiencies (`se`) are in bit/s/Hz.

Apart from the time cost it is a sum over links and uplinks, so a search can sum it band by band.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from v2xlab.config.scenario import Scenario
from v2xlab.core.reductions import sum_leading_axis
from v2xlab.core.units import from_db
from v2xlab.phy.sinr import compute_noise_dbm

PerLink = Float[Array, "link ..."]


def compute_remaining_bits(scenario: Scenario, load_bits: Array, v2v_se: Array) -> Array:
    """Return what remains of `load_bits` after one slot at the spectral efficiency `v2v_se`."""
    return jnp.maximum(load_bits - v2v_se * scenario.bits_per_se, 0.0)


def compute_rate_reward(
    scenario: Scenario,
    *,
    v2i_sum_se: Array,
    v2v_se: PerLink,
    load_bits: PerLink,
    mask: Bool[Array, "link ..."] | bool = True,
) -> Array:
    """Return the rate terms of the reward, over the links in `mask`.

    `amarl` (AMARL Eq. 13 and 14) and `sum-rate` are weighted sums of spectral efficiencies. `liang`
    (Liang, Ye and Li, 2019) weights their means, divided by 10. A link that has delivered its
    payload counts as `reward.done_se`. `load_bits` is the payload at the start of the slot.
    """
    reward, is_liang = scenario.reward, scenario.reward.name == "liang"
    remaining_bits = compute_remaining_bits(scenario, load_bits, v2v_se) if is_liang else load_bits
    link_terms = jnp.where(mask, jnp.where(remaining_bits <= 0, reward.done_se, v2v_se), 0.0)
    v2i, v2v = v2i_sum_se, sum_leading_axis(link_terms)
    for members in scenario.priority.values():
        v2v += (members.rate_weight - 1) * _sum_links(link_terms, members.links)
    if is_liang:
        v2i, v2v = v2i / (10 * scenario.spectrum.bands), v2v / (10 * len(v2v_se))
    return reward.v2i_weight * v2i + reward.v2v_weight * v2v


def compute_interference_cost(
    scenario: Scenario, interference_lin: PerLink, mask: Bool[Array, "link ..."]
) -> Array | float:
    """Return the last term of the priority paper's Eq. 10, over the priority links in `mask`."""
    interference_mw = jnp.where(mask, interference_lin, 0.0) * from_db(compute_noise_dbm(scenario))
    return sum(
        members.interference_weight * _sum_links(interference_mw, members.links)
        for members in scenario.priority.values()
    )


class RewardCoefficients(NamedTuple):
    """The reward per bit/s/Hz, and the penalty per noise power of interference, over `unit`."""

    v2i: Float[Array, ""]
    v2v: Float[Array, "link 1"]
    interference: Float[Array, "link 1"]
    unit: Float[Array, ""]
    """The larger of the V2I weight and the smallest V2V weight."""

    @staticmethod
    @eqx.filter_jit
    def from_scenario(scenario: Scenario) -> "RewardCoefficients":
        ones = jnp.ones((scenario.links.count, 1))

        def compute_reward(v2i_se: Array, v2v_se: Array, interference_lin: Array) -> Array:
            reward = compute_rate_reward(
                scenario, v2i_sum_se=v2i_se, v2v_se=v2v_se, load_bits=jnp.inf * ones
            )
            return (reward - compute_interference_cost(scenario, interference_lin, ones > 0))[0]

        # The reward is linear in all three arguments, so its gradients are its weights.
        v2i, v2v, interference = jax.grad(compute_reward, (0, 1, 2))(jnp.ones(()), ones, ones)
        unit = jnp.maximum(jnp.maximum(v2i, v2v.min()), 1e-9)
        return RewardCoefficients(v2i / unit, v2v / unit, -interference / unit, unit)


def _sum_links(values: PerLink, links: tuple[int, ...]) -> Array:
    return sum_leading_axis(jnp.stack([values[link] for link in links]))
