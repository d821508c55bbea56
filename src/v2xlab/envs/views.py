"""The observation ("view") that a policy receives in each slot, at three levels of CSI.

Each level extends the previous one. In `partial` and `local`, index `link` holds what that link
knows, so a policy that reads across links exchanges messages and must count their bits. A field
that a JAX policy does not read is never computed.
"""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from v2xlab.channel.gains import Gains
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import sum_leading_axis
from v2xlab.core.units import from_db
from v2xlab.phy.sinr import compute_spectral_efficiency

_MIN_FACTOR = 1e-6
_REAL_STREAM, _IMAGINARY_STREAM = 0, 1


class PartialView(eqx.Module):
    """The `partial` observation: sensed interference, remaining payload and time, and no CSI.

    The drop is the last axis. Under broadcast, a link is a vehicle. Received powers are linear,
    in units of one band's noise power. `feedback.delay_slots` and `feedback.input_noise_db` apply
    to the measured powers, and to the instantaneous gains of the wider levels.
    """

    sensed_lin: Float[Array, "band link drop"]
    """The noise plus interference (RSSI without the link's own signal) that each receiver measured
    on each band in the previous slot, in units of the noise power, `[band, link, drop]`. A
    half-duplex receiver that was transmitting keeps its earlier measurement."""
    reserved_lin: Float[Array, "band link drop"]
    """The received power (RSRP) of the reservation that each receiver decoded on each band in the
    previous slot, in units of the noise power, `[band, link, drop]`. It is 0 if there was none,
    and always unless the policy sets `Allocation.reserves`."""
    load: Float[Array, "link drop"]
    """The remaining payload as a fraction of `payload_bits`, from 1 to 0, `[link, drop]`. It stays
    1 for an unlimited payload. Under broadcast it is 1 while a packet is queued, and else 0."""
    time_left: Float[Array, "..."]
    """The remaining fraction of the deadline, including the coming slot. It is a scalar, or
    `[link, drop]` under broadcast, where each packet has its own deadline."""
    payload_bits: Float[Array, "..."]
    """The size of the whole payload in bits, or infinity if it is unlimited. It is a scalar, or
    `[link, drop]` under broadcast, where it is the size of the current packet."""
    levels_mw: Float[Array, " level"]
    """The transmit power levels in mW, highest first, `[level]`. A level that is `off` is 0."""
    neighbours: Int[Array, "neighbour link drop"]
    """The indices of the links whose messages each link receives, in ascending order,
    `[neighbour, link, drop]`. They are fixed for the episode. Under broadcast there are none."""


class LocalView(PartialView):
    """The `local` observation: also the CSI of the paths to a link's receiver and from it.

    Gains are linear power gains, in noise powers per mW, and include the antenna gains and the
    noise figure. A transmit power in mW times a gain is therefore an SNR.
    """

    own_gain_lin: Float[Array, "band link drop"]
    """The instantaneous gain from each link's transmitter to its receiver, in noise powers per mW,
    `[band, link, drop]`."""
    bs_gain_lin: Float[Array, "band link drop"]
    """The instantaneous gain from each link's transmitter to the base station, in noise powers per
    mW, `[band, link, drop]`."""
    uplink_lin: Float[Array, "band link drop"]
    """The interference from each band's V2I uplink at each link's receiver, in units of the noise
    power, `[band, link, drop]`."""
    incoming_gain_lin: Float[Array, "band tx link drop"]
    """The instantaneous gain from every link's transmitter `tx` to each link's receiver, in noise
    powers per mW, `[band, tx, link, drop]`. Its diagonal is `own_gain_lin`."""
    sent_by_receiver: Bool[Array, "tx link drop"]
    """Whether the transmitter of link `tx` is the vehicle that receives on link `link`,
    `[tx, link, drop]`."""
    slow_bs_gain_lin: Float[Array, "link drop"]
    """The large-scale gain (path loss and shadowing, without fast fading) from each link's
    transmitter to the base station, in noise powers per mW, `[link, drop]`."""
    slow_incoming_gain_lin: Float[Array, "tx link drop"]
    """The large-scale gain from every link's transmitter `tx` to each link's receiver, in noise
    powers per mW, `[tx, link, drop]`."""
    tx_m: Float[Array, "2 link drop"]
    """The x and y of each transmitter relative to the base station, in m, `[2, link, drop]`."""
    rx_m: Float[Array, "2 link drop"]
    """The x and y of each receiver relative to the base station, in m, `[2, link, drop]`."""

    @property
    def clear_se(self) -> Float[Array, "band link drop"]:
        """The spectral efficiency at full power if only the uplink interferes, in bit/s/Hz,
        `[band, link, drop]`."""
        signal_lin = self.levels_mw[0] * self.own_gain_lin
        return compute_spectral_efficiency(signal_lin, 1 + self.uplink_lin)

    @property
    def from_others_lin(self) -> Float[Array, "band link drop"]:
        """The sum of the gains from all other links' transmitters, in noise powers per mW,
        `[band, link, drop]`."""
        is_other = ~jnp.eye(len(self.load), dtype=bool)[..., None]
        return sum_leading_axis((is_other * self.incoming_gain_lin).swapaxes(0, 1))


class FullView(LocalView):
    """The `full` observation: global CSI, as a centralised scheduler has it."""

    v2i_signal_lin: Float[Array, "band drop"]
    """The received power of each band's V2I uplink at the base station, in units of the noise
    power, `[band, drop]`."""
    silences: Bool[Array, "tx link drop"]
    """Whether a transmission on link `tx` blocks the half-duplex receiver of link `link`,
    `[tx, link, drop]`. It is `sent_by_receiver` under half duplex, and otherwise false."""
    slow_gains: Gains
    """The large-scale gains of all paths, in noise powers per mW: `link_to_link` is
    `[tx, link, drop]`, `link_to_bs` is `[link, drop]`, `uplink_to_link` is `[band, link, drop]`,
    and `uplink_to_bs` is `[band, drop]`."""
    uplink_mw: Float[Array, ""]
    """The maximum uplink transmit power in mW, a scalar. The backoff of uplink power control is
    included in the uplinks' gains."""


def make_dummy_view(scenario: Scenario, view: ViewName, drops: int = 1) -> PartialView:
    """Return a spectrum-sharing observation of `drops` drops with placeholder values."""
    link_count, band_count = scenario.links.count, scenario.spectrum.bands

    def make_ones(*shape: int, dtype: Any = jnp.float32) -> Array:
        return jnp.ones((*shape, drops), dtype)

    per_link, per_pair = make_ones(link_count), make_ones(link_count, link_count)
    per_band, scalar, no_pairs = make_ones(band_count, link_count), jnp.ones(()), per_pair < 0
    levels_mw = jnp.ones(len(scenario.power.v2v_backoff_db))
    neighbours = make_ones(min(scenario.messages.neighbours, link_count - 1), link_count, dtype=int)
    fields: list[Any] = [per_band, per_band, per_link, scalar, scalar, levels_mw, neighbours]
    if view == "partial":
        return PartialView(*fields)
    incoming_lin, xy_m = make_ones(band_count, link_count, link_count), make_ones(2, link_count)
    fields += [per_band, per_band, per_band, incoming_lin, no_pairs, per_link, per_pair, xy_m, xy_m]
    if view == "local":
        return LocalView(*fields)
    per_uplink = make_ones(band_count)
    fields += [per_uplink, no_pairs, Gains(per_pair, per_link, per_band, per_uplink), scalar]
    return FullView(*fields)


class MeasurementNoise(eqx.Module):
    """The error of one slot's measurements. It is the same for every policy."""

    level_db: float | str
    """Power of the error relative to that of the measured value, in dB, or `off`."""
    rng: CounterRng

    def apply(self, power_lin: Array, index: Array) -> Array:
        """Return `power_lin` with a complex Gaussian error on its amplitude.

        The result is scaled to keep its mean. Values with equal `index` get the same error.
        """
        if isinstance(self.level_db, str):
            return power_lin
        relative_std = from_db(self.level_db / 2)
        part_std = relative_std * math.sqrt(0.5)
        real = part_std * self.rng.fold(_REAL_STREAM).normal(index)
        imaginary = part_std * self.rng.fold(_IMAGINARY_STREAM).normal(index)
        factor = ((1 + real) ** 2 + imaginary**2) / (1 + relative_std**2)
        return power_lin * jnp.maximum(factor, _MIN_FACTOR)

    def apply_to_sensing(self, sensed_lin: Array, reserved_lin: Array) -> tuple[Array, Array]:
        """Return the noisy interference and reservation powers, both `[band, link, drop]`."""
        band_count, link_count, _ = sensed_lin.shape
        index = jnp.arange(2 * band_count * link_count).reshape(2, band_count, link_count, 1)
        return self.apply(sensed_lin, index[0]), self.apply(reserved_lin, index[1])
