"""The statistics that a link keeps of its own observations, and the network inputs from them.

No function here reads across links. Levels are in bels (10 dB) above the noise, at full power.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from v2xlab.core.reductions import (
    PerBand,
    PerLink,
    make_index_column,
    max_leading_axis,
    sum_leading_axis,
)
from v2xlab.envs.views import LocalView, PartialView
from v2xlab.phy.sinr import Allocation, compute_spectral_efficiency

BAND_FEATURE_COUNTS = {"partial": 10, "local": 19}
LINK_FEATURE_COUNTS = {"partial": 10, "local": 14}
# The minimum step sizes of the exponential moving averages (EMAs), which start as plain means.
_FAST_STEP_SIZE, _SLOW_STEP_SIZE = 0.35, 0.04
# An unlimited payload is represented as this many bit/s/Hz.
_MAX_LOAD_SE = 2000.0
_RELATIVE_TOLERANCE = 2.0**-22


class SlotConstants(NamedTuple):
    """The system constants that every link knows."""

    slot_count: Float[Array, ""]
    bits_per_se: Float[Array, ""]
    """The bits that one slot carries at 1 bit/s/Hz."""

    def compute_load_se(self, view: PartialView) -> PerLink:
        """Return the remaining payload, as the rate in bit/s/Hz that delivers it in one slot."""
        return view.load * jnp.minimum(view.payload_bits / self.bits_per_se, _MAX_LOAD_SE)


class History(eqx.Module):
    """Each link's running statistics over the episode."""

    sensed_fast_ema: PerBand
    sensed_slow_ema: PerBand
    sensed_min: PerBand
    power: PerBand
    """The power sent in the last slot, as a fraction of the highest level."""
    band_usage_ema: PerBand
    signal_residual: PerBand
    """The signal level minus `signal` when the link last used the band. It decays."""
    signal: PerLink
    """The mean level of the link's own signal, inferred from the rates that it achieved."""
    sample_count: PerLink
    """The number of slots that contributed to `signal`."""
    load_se: PerLink
    last_se: PerLink
    rate_ema_se: PerLink
    best_se: PerLink
    """In the local view, a slow EMA of the best band's rate under uplink interference alone."""

    @staticmethod
    def create(view: PartialView) -> "History":
        """Return the history before the first slot."""
        per_band, per_link = jnp.zeros(view.sensed_lin.shape), jnp.zeros(view.load.shape)
        return History(per_band, per_band, per_band + jnp.inf, *[per_band] * 3, *[per_link] * 6)

    def record_view(self, view: PartialView, constants: SlotConstants) -> "History":
        """Return the history with this slot's observation included."""
        sensed, load_se = to_bels(view.sensed_lin), constants.compute_load_se(view)
        step_size = 1 / (1 + (1 - view.time_left) * constants.slot_count)
        fast, slow = (jnp.maximum(step_size, x) for x in (_FAST_STEP_SIZE, _SLOW_STEP_SIZE))
        sent_se, is_used = self.load_se - load_se, self.power > 0
        # A fused multiply-add in that difference leaves a rounding error where nothing was sent.
        last_se = jnp.where(sent_se > _RELATIVE_TOLERANCE * load_se, sent_se, 0.0)
        interference_lin = sum_leading_axis(jnp.where(is_used, view.sensed_lin / self.power, 0.0))
        signal = to_bels(jnp.expm1(math.log(2) * last_se) * interference_lin)
        has_sample = last_se > 0
        sample_count = self.sample_count + has_sample
        step_size = jnp.where(has_sample, jnp.maximum(1 / sample_count, _SLOW_STEP_SIZE), 0.0)
        mean_signal = self.signal + step_size * (signal - self.signal)
        residual = jnp.where(is_used & has_sample, signal - mean_signal, 0.5 * self.signal_residual)
        best_se = self.best_se
        if isinstance(view, LocalView):
            best_se += slow * (max_leading_axis(view.clear_se) - best_se)
        return dataclasses.replace(
            self,
            sensed_fast_ema=self.sensed_fast_ema + fast * (sensed - self.sensed_fast_ema),
            sensed_slow_ema=self.sensed_slow_ema + slow * (sensed - self.sensed_slow_ema),
            sensed_min=jnp.minimum(self.sensed_min, sensed),
            signal_residual=residual,
            signal=mean_signal,
            sample_count=sample_count,
            load_se=load_se,
            last_se=last_se,
            rate_ema_se=self.rate_ema_se + 0.15 * (last_se - self.rate_ema_se),
            best_se=best_se,
        )

    def record_allocation(self, sent: Allocation, view: PartialView) -> "History":
        """Return the history with this slot's decision included."""
        is_on_band = make_index_column(len(self.power))[:, None] == sent.band
        # The lowest power level of some scenarios is effectively silence.
        fraction = sent.power_mw / view.levels_mw[0]
        power = jnp.where(is_on_band & (fraction > 1e-6), fraction, 0.0)
        usage = self.band_usage_ema + 0.2 * ((power > 0) - self.band_usage_ema)
        return dataclasses.replace(self, power=power, band_usage_ema=usage)

    def compute_features(self, view: PartialView, constants: SlotConstants) -> tuple[list, list]:
        """Return the features `[band, link, drop]` of each band, and `[link, drop]` of the link."""
        sensed, fast, slow = to_bels(view.sensed_lin), self.sensed_fast_ema, self.sensed_slow_ema
        slots_left, has_signal = view.time_left * constants.slot_count, self.sample_count > 0
        required_se = self.load_se / slots_left
        sinr_lin = jnp.exp((self.signal - fast) * math.log(10))
        expected_se = compute_spectral_efficiency(sinr_lin, jnp.ones(()))
        per_band = [
            (sensed - _average_bands(slow)) / 2,
            sensed - fast,
            fast - slow,
            jnp.tanh((slow + max_leading_axis(-slow)) / 2) * 2 - 1,
            (slow - self.sensed_min) / 2,
            jnp.sqrt(self.power) + (self.power > 0),
            2 * self.band_usage_ema,
            self.signal_residual,
            jnp.where(has_signal, (self.signal - fast) / 2, 0.0),
            jnp.where(has_signal, _compute_contrast(expected_se, required_se), 0.0),
        ]
        per_link = [
            (_average_bands(slow) - 4) / 2,
            jnp.log1p(self.load_se) - 3,
            jnp.log(required_se + 0.02) / 1.5,
            2 * view.time_left - 1,
            2 / jnp.sqrt(slots_left),
            2 / (1 + constants.slot_count - slots_left),
            jnp.where(has_signal, (self.signal - 4) / 2, 0.0),
            2 / (1 + self.sample_count),
            jnp.log1p(self.last_se),
            _compute_contrast(self.rate_ema_se, required_se),
        ]
        if isinstance(view, LocalView):
            power_mw, clear_se = view.levels_mw[0], view.clear_se
            own, at_station = (to_bels(power_mw * x) for x in (view.own_gain_lin, view.bs_gain_lin))
            uplink = to_bels(1 + view.uplink_lin)
            per_band += [
                (own - uplink) / 2,
                (own - sensed) / 2,
                own - _average_bands(own),
                to_bels(view.own_gain_lin / (view.from_others_lin + 1 / power_mw)) / 1.5,
                1.5 * (at_station - _average_bands(at_station)),
                jnp.tanh(sensed - uplink),
                jnp.tanh((clear_se - self.best_se) / 3) * 2,
                jnp.tanh((clear_se - max_leading_axis(clear_se)) / 3) * 2 + 1,
                _compute_contrast(clear_se, self.load_se),
            ]
            per_link += [
                (_average_bands(own) - 4) / 2,
                _average_bands(at_station) - 2,
                jnp.log1p(self.best_se) - 1.5,
                _compute_contrast(self.best_se, required_se),
            ]
        return per_band, per_link


def to_bels(power_lin: Array) -> Array:
    """Return the base-10 logarithm of a power ratio, clipped below at -40 dB."""
    return jnp.log10(jnp.maximum(power_lin, 1e-4))


def _average_bands(values: PerBand) -> PerLink:
    return sum_leading_axis(values) / len(values)


def _compute_contrast(first: Array, second: Array) -> Array:
    """Approximate the logarithm of `first / second` by a function that is bounded by 2."""
    return 2 * (first - second) / (first + second + 1e-6)
