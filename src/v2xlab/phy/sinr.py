"""The link budget of one slot: interference, SINR and spectral efficiency.

Equation numbers are those of the AMARL paper (Ding et al., Mathematics 10(19), 3415, 2022).
Gains are in noise powers per mW and include the antenna gains and the noise figure. The noise is
therefore exactly 1, and received powers stay well inside the range of float32.
"""

import math

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from v2xlab.channel.gains import Gains
from v2xlab.config.scenario import Scenario
from v2xlab.core.reductions import (
    sum_by_group,
    sum_leading_axis,
    sum_mapped_rows,
    take_along_leading_axis,
)
from v2xlab.core.units import from_db, to_db

_RESOURCE_BLOCK_MHZ = 0.18


class Allocation(eqx.Module):
    """The band and the transmit power of every V2V link in one slot."""

    band: Int[Array, "link drop"]
    """The index of each link's band, from 0 to `spectrum.bands - 1`, `[link, drop]`."""
    power_mw: Float[Array, "link drop"]
    """The transmit power in mW, `[link, drop]`. A link with 0 does not transmit."""
    reserves: Bool[Array, "link drop"] | None = None
    """Whether each transmission announces a reservation, as in `sps`; boolean, `[link, drop]`.

    None means that the policy makes no reservations.
    """


class LinkBudget(eqx.Module):
    """The received powers and spectral efficiencies of one slot.

    Powers are linear, in units of the noise power of one band. Interference includes the noise, so
    an SINR is a signal divided by its interference.
    """

    v2v_signal_lin: Float[Array, "link drop"]
    """The signal power at each V2V receiver, in noise powers, `[link, drop]`."""
    sensed_lin: Float[Array, "band link drop"]
    """Each V2V receiver's interference on every band, in noise powers, `[band, link, drop]`."""
    v2v_interference_lin: Float[Array, "link drop"]
    """`sensed_lin` on each link's band, even if it is silent, in noise powers, `[link, drop]`."""
    deaf: Bool[Array, "link drop"]
    """Whether each receiver is half-duplex blocked, as it transmits; boolean, `[link, drop]`."""
    v2v_se: Float[Array, "link drop"]
    """The V2V spectral efficiency in bit/s/Hz, `[link, drop]`. It is 0 where `deaf` is true."""
    v2i_signal_lin: Float[Array, "band drop"]
    """The signal power of each uplink at the base station, in noise powers, `[band, drop]`."""
    v2i_interference_lin: Float[Array, "band drop"]
    """The interference at the base station, in noise powers, `[band, drop]`."""
    v2i_se: Float[Array, "band drop"]
    """The spectral efficiency of each uplink in bit/s/Hz, `[band, drop]`."""


def compute_noise_dbm(scenario: Scenario) -> Array:
    """Return the thermal noise power in one band, without the noise figure."""
    return scenario.spectrum.noise_dbm_per_hz + to_db(scenario.spectrum.bandwidth_mhz) + 60


def compute_power_levels_mw(scenario: Scenario) -> Float[Array, " level"]:
    """Return the V2V transmit power levels, highest first."""
    power = scenario.power
    backoff_db = [jnp.inf if isinstance(step, str) else step for step in power.v2v_backoff_db]
    return from_db(power.v2v_max_dbm - jnp.asarray(backoff_db))


def compute_v2v_gain_lin(scenario: Scenario, loss_db: Array, is_same_vehicle: Array) -> Array:
    """Convert V2V losses to gains in noise powers per mW.

    Args:
        scenario: The settings.
        loss_db: The loss of each path, in any shape.
        is_same_vehicle: Whether both ends are one vehicle. Under half duplex such a path has gain
            0, because the receiver is off during a transmission.
    """
    radio, noise_dbm = scenario.vehicle, compute_noise_dbm(scenario)
    gain_db = 2 * radio.antenna_gain_dbi - radio.noise_figure_db - noise_dbm - loss_db
    return jnp.where(is_same_vehicle & (radio.duplex == "half"), 0.0, from_db(gain_db))


def compute_v2i_gain_lin(scenario: Scenario, loss_db: Array) -> Array:
    """Convert losses to the base station, in any shape, to gains in noise powers per mW."""
    station = scenario.base_station
    antennas_db = scenario.vehicle.antenna_gain_dbi + station.antenna_gain_dbi
    return from_db(antennas_db - station.noise_figure_db - compute_noise_dbm(scenario) - loss_db)


def compute_uplink_backoff_db(scenario: Scenario, loss_db: Array) -> Array:
    """Compute the open-loop power control of TS 36.213, clause 5.1.1.1.

    The transmit power is `min(P_max, P_0 + 10 lg M + alpha PL)`, for `M` resource blocks and the
    coupling loss `PL`. The standard's transport-format and closed-loop terms are omitted, and `M`
    is the bandwidth divided by 180 kHz, without rounding.

    Args:
        scenario: The settings.
        loss_db: The loss from each uplink to the base station, without antenna gains.

    Returns:
        The reduction below `power.v2i_dbm` in dB. It is 0 if `power.v2i_control` is `fixed`.
    """
    power, station = scenario.power, scenario.base_station
    if power.v2i_control == "fixed":
        return jnp.zeros_like(loss_db)
    coupling_db = loss_db - scenario.vehicle.antenna_gain_dbi - station.antenna_gain_dbi
    blocks_db = to_db(scenario.spectrum.bandwidth_mhz / _RESOURCE_BLOCK_MHZ)
    open_loop_dbm = power.v2i_target_dbm + blocks_db + power.v2i_compensation * coupling_db
    return jnp.maximum(power.v2i_dbm - open_loop_dbm, 0.0)


def can_decode_control(signal_lin: Array, interference_lin: Array) -> Array:
    """Return whether the SINR reaches 0 dB, which is this model's control-channel threshold."""
    return signal_lin >= interference_lin


def compute_reservation_power_lin(
    gains: Gains, allocation: Allocation, sensed_lin: Array
) -> Float[Array, "band link drop"]:
    """Compute the received power of the reservations that each V2V receiver decodes.

    Args:
        gains: The gains on the bands of `allocation`.
        allocation: The transmissions. Its `reserves` must not be None.
        sensed_lin: The `LinkBudget.sensed_lin` of the slot.

    Returns:
        The power on each band in noise powers, or 0 where no reservation is decoded.
    """
    band, reserves = allocation.band, jnp.asarray(allocation.reserves)
    is_interferer = ~jnp.eye(len(band), dtype=bool)[..., None]
    received_lin = jnp.where(is_interferer, allocation.power_mw[:, None] * gains.link_to_link, 0.0)
    interference_lin = take_along_leading_axis(sensed_lin, band[:, None]) - received_lin
    is_decoded = reserves[:, None] & can_decode_control(received_lin, interference_lin)
    return sum_by_group(jnp.where(is_decoded, received_lin, 0.0), band, len(sensed_lin))


def compute_spectral_efficiency(signal_lin: Array, interference_lin: Array) -> Array:
    """Return the Shannon capacity `log2(1 + SINR)` in bit/s/Hz (Eq. 4 and 5, per Hz)."""
    return jnp.log1p(signal_lin / interference_lin) * (1 / math.log(2))


def find_half_duplex_blocked(
    silences: Bool[Array, "tx rx drop"], power_mw: Float[Array, "tx drop"]
) -> Bool[Array, "rx drop"]:
    """Return whether each receiver is blocked by a transmission from its own vehicle.

    Args:
        silences: Whether each transmitter and each receiver are the same half-duplex radio.
        power_mw: The power of each transmitter.
    """
    return sum_mapped_rows(jnp.multiply, silences, power_mw) > 0


def compute_link_budget(
    gains: Gains, allocation: Allocation, uplink_mw: Array, is_blocked: Array
) -> LinkBudget:
    """Compute the V2I SINR (Eq. 1), V2V SINR (Eq. 2 and 3) and capacities (Eq. 4 and 5).

    Leakage between bands is not modelled. Half-duplex blocking is an addition to these equations.

    Args:
        gains: The gains on the bands of `allocation`.
        allocation: The band and the power of each V2V link.
        uplink_mw: The transmit power of the uplinks. Any power control is part of `gains`.
        is_blocked: Whether each V2V receiver is half-duplex blocked, `[link, drop]`.
    """
    band, power_mw = allocation.band, allocation.power_mw
    link, band_count = jnp.arange(len(band)), len(gains.uplink_to_bs)
    is_interferer = (link[:, None] != link)[..., None]
    # Indexing the diagonal would prevent XLA from vectorising the operations fused with it.
    signal_lin = power_mw * sum_leading_axis(jnp.where(is_interferer, 0.0, gains.link_to_link))
    # Subtracting the signal from the total would lose weak interferers in float32.
    received_lin = jnp.where(is_interferer, power_mw[:, None] * gains.link_to_link, 0.0)
    from_links_lin = sum_by_group(received_lin, band, band_count)
    sensed_lin = 1 + uplink_mw * gains.uplink_to_link + from_links_lin
    interference_lin = take_along_leading_axis(sensed_lin, band)
    v2v_se = compute_spectral_efficiency(signal_lin, interference_lin)
    v2i_interference_lin = 1 + sum_by_group(power_mw * gains.link_to_bs, band, band_count)
    v2i_signal_lin = uplink_mw * gains.uplink_to_bs
    return LinkBudget(
        v2v_signal_lin=signal_lin,
        sensed_lin=sensed_lin,
        v2v_interference_lin=interference_lin,
        deaf=is_blocked,
        v2v_se=jnp.where(is_blocked, 0.0, v2v_se),
        v2i_signal_lin=v2i_signal_lin,
        v2i_interference_lin=v2i_interference_lin,
        v2i_se=compute_spectral_efficiency(v2i_signal_lin, v2i_interference_lin),
    )
