"""Centralised local search for the sum rate of each slot."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import (
    argmax,
    make_index_column,
    sum_mapped_rows,
    take_along_leading_axis,
)
from v2xlab.envs.actions import to_allocation
from v2xlab.envs.spectrum_sharing.rewards import RewardCoefficients
from v2xlab.envs.views import FullView
from v2xlab.phy.sinr import Allocation, compute_spectral_efficiency, find_half_duplex_blocked
from v2xlab.policies.base import Decision, Policy, count_central_bits


class SumRateSearch(Policy):
    """A search among the scenario's power levels and silence, for the active links."""

    level_count: int
    """The number of power levels that are not `off`."""
    view = "full"

    def signalling_bits(self, scenario: Scenario) -> float:
        choice_count = scenario.spectrum.bands * self.level_count + 1
        return count_central_bits(scenario, scenario.links.count + 1, choice_count)


class BestResponse(SumRateSearch):
    """Best-response dynamics: from silence, each link in turn maximises the sum rate.

    It stops at a local optimum, or after `max_sweeps`. One sweep costs O(links³).
    """

    v2i_weight: Float[Array, ""] | None = None
    """The weight of the V2I rates in the sum. With None, the sum has only the V2V rates."""
    max_sweeps: int = 10

    @classmethod
    def make_greedy(cls, scenario: Scenario) -> Self:
        """Return a greedy search with one pass of local search, for the reward's rate weights."""
        weights = RewardCoefficients.from_scenario(scenario)
        v2i_weight = weights.v2i / jnp.maximum(weights.v2v.min(), 1e-6)
        return cls(scenario.power.transmit_level_count, v2i_weight, max_sweeps=2)

    def __call__(self, memory: None, view: FullView, noise: CounterRng) -> Decision:
        def run_sweep(carry: tuple) -> tuple:
            count, _, (before, _) = carry
            after, tuned_gain_lin = jax.lax.fori_loop(
                0, len(view.load), lambda i, x: self._update_link(view, i, *x), carry[2]
            )
            has_changed = (after.band != before.band) | (after.power_mw != before.power_mw)
            return count + 1, has_changed.any(), (after, tuned_gain_lin)

        silence = Allocation(jnp.zeros(view.load.shape, jnp.int32), jnp.zeros(view.load.shape))
        carry = (0, (view.load > 0).any(), (silence, view.incoming_gain_lin[0]))
        carry = jax.lax.while_loop(lambda x: x[1] & (x[0] < self.max_sweeps), run_sweep, carry)
        return None, carry[2][0]

    def _update_link(
        self, view: FullView, index: Array, allocation: Allocation, tuned_gain_lin: Array
    ) -> tuple[Allocation, Array]:
        """Give link `index` its best action. `tuned_gain_lin[tx, rx]` is on the band of `rx`."""
        band_count, link_count, drop_count = view.sensed_lin.shape
        link, all_bands = make_index_column(link_count), make_index_column(band_count)
        band, power_mw = allocation.band, jnp.where(link == index, 0.0, allocation.power_mw)
        levels_mw = view.levels_mw[: self.level_count]

        def compute_cochannel_lin(tx: Array, tx_band: Array, tx_mw: Array, gain: Array) -> Array:
            return jnp.where((band == tx_band) & (link != tx), tx_mw * gain, 0.0)

        def sum_by_band(gain_lin: Float[Array, "band tx drop"]) -> Array:
            def compute_term(tx_band: Array, tx_mw: Array, tx_gain_lin: Array) -> Array:
                return jnp.where(all_bands == tx_band, tx_mw * tx_gain_lin, 0.0)

            return sum_mapped_rows(compute_term, band, power_mw, gain_lin.swapaxes(0, 1))

        def compute_loss_se(rx_band: Array, blocks: Array, old_se: Array, new_se: Array) -> Array:
            cochannel_se = jnp.where(all_bands == rx_band, (old_se - new_se)[:, None], 0.0)
            return jnp.where(blocks, old_se, cochannel_se)

        # The other links' spectral efficiencies, without this link and with it at each level.
        is_blocked = find_half_duplex_blocked(view.silences, power_mw)
        own_gain_lin = take_along_leading_axis(view.own_gain_lin, band)
        signal_lin = jnp.where(is_blocked, 0.0, power_mw * own_gain_lin)
        others_lin = 1 + take_along_leading_axis(view.uplink_lin, band)
        others_lin += sum_mapped_rows(compute_cochannel_lin, link, band, power_mw, tuned_gain_lin)
        old_se = compute_spectral_efficiency(signal_lin, others_lin)[:, None]
        added_lin = levels_mw[:, None] * tuned_gain_lin[index, :, None]
        new_se = compute_spectral_efficiency(signal_lin[:, None], others_lin[:, None] + added_lin)

        # The change of the sum for each of this link's actions, `[level, band, drop]`.
        incoming_lin, level_mw = view.incoming_gain_lin[:, :, index], levels_mw[:, None, None]
        sensed_lin = 1 + view.uplink_lin[:, index] + sum_by_band(incoming_lin)
        change_se = compute_spectral_efficiency(level_mw * view.own_gain_lin[:, index], sensed_lin)
        change_se -= sum_mapped_rows(compute_loss_se, band, view.silences[index], old_se, new_se)
        if self.v2i_weight is not None:
            old_lin = 1 + sum_by_band(view.bs_gain_lin)
            new_lin = old_lin + level_mw * view.bs_gain_lin[:, index]
            old_se = compute_spectral_efficiency(view.v2i_signal_lin, old_lin)
            new_se = compute_spectral_efficiency(view.v2i_signal_lin, new_lin)
            change_se -= self.v2i_weight * (old_se - new_se)

        change_se = change_se.reshape(-1, drop_count)
        action = argmax(change_se)
        best = to_allocation(action, band_count, levels_mw)
        improves = take_along_leading_axis(change_se, action) > 0
        transmits = improves & (view.load[index] > 0) & ~is_blocked[index]
        band = band.at[index].set(jnp.where(transmits, best.band, band[index]))
        power_mw = power_mw.at[index].set(jnp.where(transmits, best.power_mw, 0.0))
        tuned_lin = take_along_leading_axis(incoming_lin, band[index])
        return Allocation(band, power_mw), tuned_gain_lin.at[:, index].set(tuned_lin)
