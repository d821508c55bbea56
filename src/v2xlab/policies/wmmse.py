"""WMMSE (Shi et al., 2011): continuous powers at a local optimum of the weighted sum rate."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import PerBand, argmax, sum_mapped_rows, take_along_leading_axis
from v2xlab.envs.spectrum_sharing.rewards import RewardCoefficients
from v2xlab.envs.views import FullView
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import BITS_PER_VALUE, Decision, Policy, count_central_bits

_PRUNING_ITERATIONS, _FINAL_ITERATIONS = 3, 30


class Wmmse(Policy):
    """Weighted minimum mean square error power control, with the uplinks at fixed power.

    WMMSE is defined on one band, and a link may use only one. So each link starts on all bands,
    and after every few iterations drops the half on which its SINR at full power is lowest.
    """

    weights: RewardCoefficients
    view = "full"

    def __call__(self, memory: None, view: FullView, noise: CounterRng) -> Decision:
        max_mw, band_count = view.levels_mw[0] * (view.load > 0), len(view.own_gain_lin)
        is_allowed = jnp.ones(view.own_gain_lin.shape, bool)
        while band_count > 1:
            limit_mw = is_allowed * max_mw / band_count
            power_mw = self.optimise_powers_mw(view, limit_mw, _PRUNING_ITERATIONS)
            sinr_per_mw = view.own_gain_lin / _compute_interference_lin(view, power_mw)
            order = jnp.argsort(-jnp.where(is_allowed, sinr_per_mw, -1.0), axis=0)
            band_count = math.ceil(band_count / 2)
            is_allowed = jnp.argsort(order, axis=0) < band_count
        band = argmax(is_allowed)
        power_mw = self.optimise_powers_mw(view, is_allowed * max_mw, _FINAL_ITERATIONS)
        return None, Allocation(band, take_along_leading_axis(power_mw, band))

    def optimise_powers_mw(self, view: FullView, max_mw: PerBand, iteration_count: int) -> PerBand:
        """Run WMMSE on each band separately, from the power limits `max_mw[band, link, drop]`."""

        def update_powers(_: Array, power_mw: PerBand) -> PerBand:
            weights, v2i_lin = self.weights, view.v2i_signal_lin
            interference_lin = _compute_interference_lin(view, power_mw)
            signal_lin = power_mw * view.own_gain_lin
            at_bs_lin = 1 + sum_mapped_rows(jnp.multiply, *_swap_axes(power_mw, view.bs_gain_lin))
            # A receiver's MSE weight times its squared filter is its SINR over its total power.
            price = weights.v2v * signal_lin / interference_lin / (signal_lin + interference_lin)
            v2i_price = v2i_lin / at_bs_lin / (v2i_lin + at_bs_lin)
            cost = weights.v2i * v2i_price[:, None] * view.bs_gain_lin + sum_mapped_rows(
                lambda gain_lin, rx_price: gain_lin * rx_price[:, None],
                jnp.moveaxis(view.incoming_gain_lin, 2, 0),
                price.swapaxes(0, 1),
            )
            factor = weights.v2v * view.own_gain_lin / interference_lin / jnp.maximum(cost, 1e-30)
            return jnp.minimum(power_mw * jnp.minimum(factor, 1e9) ** 2, max_mw)

        return jax.lax.fori_loop(0, iteration_count, update_powers, max_mw)

    def signalling_bits(self, scenario: Scenario) -> float:
        """Each link also receives its continuous power."""
        count, band_count = scenario.links.count, scenario.spectrum.bands
        return count_central_bits(scenario, count + 1, band_count) + count * BITS_PER_VALUE


def _compute_interference_lin(view: FullView, power_mw: PerBand) -> PerBand:
    is_other = ~jnp.eye(len(view.load), dtype=bool)[..., None]
    by_link = _swap_axes(power_mw, is_other * view.incoming_gain_lin)
    return 1 + view.uplink_lin + sum_mapped_rows(lambda mw, gain: mw[:, None] * gain, *by_link)


def _swap_axes(*arrays: Array) -> list[Array]:
    return [array.swapaxes(0, 1) for array in arrays]
