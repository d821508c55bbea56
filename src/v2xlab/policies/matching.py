"""SOLEN (Sun et al., IEEE TVT, 2016): at most one link per band, by the Hungarian method."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float
from optax.assignment import hungarian_algorithm

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import PerBand, argmax, make_index_column, take_along_leading_axis
from v2xlab.envs.views import FullView
from v2xlab.phy.outage import compute_sinr_threshold_lin
from v2xlab.phy.sinr import Allocation, compute_spectral_efficiency
from v2xlab.policies.base import (
    BITS_PER_VALUE,
    Decision,
    Policy,
    count_central_bits,
    count_choice_bits,
)

# In bit/s/Hz. Each dominates the smaller terms, and still leaves them enough float32 digits.
_SHORTFALL_COST, _INACTIVE_COST = 200.0, 500.0


class Solen(Policy):
    """The variant that the C-Decision code compares with, and the priority paper presumably too.

    It uses instantaneous CSI and full power, and maximises a weighted sum rate.
    """

    v2i_fraction: Float[Array, ""]
    """The V2I weight divided by the sum of the V2I and V2V weights."""
    view = "full"

    @classmethod
    def from_scenario(cls, scenario: Scenario) -> Self:
        v2i, v2v = scenario.reward.v2i_weight, scenario.reward.v2v_weight
        return cls(jnp.asarray(v2i / (v2i + v2v or 1)))

    def __call__(self, memory: None, view: FullView, noise: CounterRng) -> Decision:
        power_mw = jnp.full(view.own_gain_lin.shape, view.levels_mw[0])
        v2i_se = _compute_v2i_change_se(view.v2i_signal_lin, power_mw * view.bs_gain_lin)
        utility = self.v2i_fraction * v2i_se + (1 - self.v2i_fraction) * view.clear_se
        return None, _match_links(utility, power_mw, view)

    def signalling_bits(self, scenario: Scenario) -> float:
        return count_central_bits(scenario, 2, _count_choices(scenario))


class SolenOriginal(Policy):
    """On large-scale CSI, it maximises the V2I rate subject to an SINR threshold for each link.

    A link uses the lowest power that meets the threshold. The uplinks' powers are fixed.
    """

    threshold_lin: Float[Array, ""]
    """The large-scale SINR at which the outage probability is `traffic.outage_target`."""
    view = "full"

    @classmethod
    def from_scenario(cls, scenario: Scenario) -> Self:
        traffic = scenario.traffic
        symbols = scenario.spectrum.bandwidth_mhz * traffic.deadline_ms * 1000
        mean_se = traffic.payload_bits / symbols if traffic.has_payload else traffic.required_se
        threshold_lin = compute_sinr_threshold_lin(mean_se, scenario.slots, traffic.outage_target)
        return cls(jnp.asarray(threshold_lin))

    def __call__(self, memory: None, view: FullView, noise: CounterRng) -> Decision:
        gains, max_mw, link = view.slow_gains, view.levels_mw[0], jnp.arange(len(view.load))
        interference_lin = 1 + view.uplink_mw * gains.uplink_to_link
        required_mw = self.threshold_lin * interference_lin / gains.link_to_link[link, link]
        v2i_signal_lin = view.uplink_mw * gains.uplink_to_bs
        utility = _compute_v2i_change_se(v2i_signal_lin, max_mw * gains.link_to_bs)
        utility -= _SHORTFALL_COST * jnp.maximum(1 - max_mw / required_mw, 0.0)
        return None, _match_links(utility, jnp.minimum(required_mw, max_mw), view)

    def signalling_bits(self, scenario: Scenario) -> float:
        """Large-scale gains are reported, and a power is returned, only when they change."""
        update_rate = 1 if scenario.mobility.moves == "every-slot" else 1 / scenario.slots
        report_bits = update_rate * ((scenario.spectrum.bands + 2) * BITS_PER_VALUE)
        return scenario.links.count * (report_bits + count_choice_bits(_count_choices(scenario)))


def _count_choices(scenario: Scenario) -> int:
    return scenario.spectrum.bands + (scenario.links.count > scenario.spectrum.bands)


def _compute_v2i_change_se(signal_lin: Float[Array, "band drop"], added_lin: Array) -> Array:
    """Return the change of an uplink's spectral efficiency under the interference `added_lin`."""
    baseline_se = compute_spectral_efficiency(signal_lin[:, None], jnp.ones(()))
    return compute_spectral_efficiency(signal_lin[:, None], 1 + added_lin) - baseline_se


def _match_links(utility: PerBand, power_mw: PerBand, view: FullView) -> Allocation:
    """With more links than bands, the unmatched links are silent."""
    cost = jnp.where(view.load > 0, -utility, _INACTIVE_COST)
    pair_band, pair_link = jax.vmap(hungarian_algorithm, in_axes=-1, out_axes=-1)(cost)
    is_in_pair = pair_link[:, None] == make_index_column(len(view.load))
    band = take_along_leading_axis(pair_band, argmax(is_in_pair))
    power_mw = jnp.where(is_in_pair.any(axis=0), take_along_leading_axis(power_mw, band), 0.0)
    return Allocation(band, power_mw)
