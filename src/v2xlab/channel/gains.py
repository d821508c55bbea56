"""The channel of one episode, which can be sampled at any slot and band."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, UInt32

from v2xlab.channel.fading import sample_correlated_fading, sample_independent_fading
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import make_index_column

_BAND_BITS = 8


class Gains(eqx.Module):
    """The linear power gains of one slot, on the bands that the transmitters use.

    The unit is noise powers per mW: a gain times a transmit power in mW is an SNR. Gains include
    both antenna gains and the receiver's noise figure. V2I uplink `m` transmits on band `m`.
    """

    link_to_link: Float[Array, "tx rx drop"]
    """From each V2V transmitter to each V2V receiver, in noise powers per mW, `[tx, rx, drop]`."""
    link_to_bs: Float[Array, "link drop"]
    """From each V2V transmitter to the base station, in noise powers per mW, `[link, drop]`."""
    uplink_to_link: Float[Array, "band rx drop"]
    """From each uplink to each V2V receiver, in noise powers per mW, `[band, rx, drop]`."""
    uplink_to_bs: Float[Array, "band drop"]
    """From each uplink to the base station, in noise powers per mW, `[band, drop]`."""


class Paths(eqx.Module):
    """Propagation paths. The fields broadcast to one shape, whose last axis is the drop."""

    gain_lin: Float[Array, "... drop"]
    """The large-scale gain, which excludes fast fading, in noise powers per mW."""
    key: UInt32[Array, "... drop"]
    """The fading key. Paths between the same two antennas have equal keys and equal fading."""
    tx_cycles: Float[Array, "... drop"]
    """The transmitter's normalised Doppler shift: its displacement in wavelengths per slot."""
    rx_cycles: Float[Array, "... drop"]
    """The receiver's normalised Doppler shift, in wavelengths per slot."""


class Channel(eqx.Module):
    """All paths of a batch of drops, with their fading process."""

    link_to_link: Paths
    """From V2V transmitters to V2V receivers, `[tx, rx, drop]`."""
    link_to_bs: Paths
    """From V2V transmitters to the base station, `[link, drop]`."""
    uplink_to_link: Paths
    """From uplinks to V2V receivers, `[band, rx, drop]`."""
    uplink_to_bs: Paths
    """From uplinks to the base station, `[band, drop]`."""
    rng: CounterRng
    """The RNG of the fast fading."""
    fading: str = eqx.field(static=True)
    """The value of `fading.model`."""
    uplink_signal_fades: bool = eqx.field(static=True)
    """Whether fast fading applies to `uplink_to_bs`."""

    def compute_gain_lin(self, paths: Paths, slot: Array, band: Array) -> Array:
        """Return the gains of `paths` with fast fading, in noise powers per mW.

        Args:
            paths: The paths to sample.
            slot: The index of the slot in its episode.
            band: The band indices, which broadcast against `paths`.
        """
        if self.fading == "independent":
            key = paths.key ^ self.rng.bits(slot << _BAND_BITS | band)
            fading = sample_independent_fading(key)
        elif self.fading == "correlated":
            key = paths.key ^ self.rng.bits(band)
            fading = sample_correlated_fading(key, slot * paths.tx_cycles, slot * paths.rx_cycles)
        else:
            fading = jnp.ones(band.shape)
        return paths.gain_lin * fading

    def compute_gains(self, slot: Array, band: Int[Array, "link drop"]) -> Gains:
        """Return the gains in `slot` when each V2V link transmits on its `band`.

        This samples about `links² + links x bands` fading values, and not `links² x bands`.
        """
        all_bands = make_index_column(len(self.uplink_to_bs.gain_lin))
        return Gains(
            link_to_link=self.compute_gain_lin(self.link_to_link, slot, band[:, None]),
            link_to_bs=self.compute_gain_lin(self.link_to_bs, slot, band),
            uplink_to_link=self.compute_gain_lin(self.uplink_to_link, slot, all_bands[:, None]),
            uplink_to_bs=self.compute_uplink_gain_lin(slot),
        )

    def compute_uplink_gain_lin(self, slot: Array) -> Float[Array, "band drop"]:
        """Return the gain from each uplink to the base station in `slot`, as in `Gains`."""
        paths = self.uplink_to_bs
        if not self.uplink_signal_fades:
            return paths.gain_lin
        return self.compute_gain_lin(paths, slot, make_index_column(len(paths.gain_lin)))

    @property
    def slow_gains(self) -> Gains:
        """The large-scale gains, which exclude fast fading and are equal on all bands."""
        groups = (self.link_to_link, self.link_to_bs, self.uplink_to_link, self.uplink_to_bs)
        return Gains(*(paths.gain_lin for paths in groups))

    @property
    def own_paths(self) -> Paths:
        """The direct paths, from each V2V transmitter to its own receiver, `[link, drop]`."""
        paths = self.link_to_link
        shape, link = paths.gain_lin.shape, jnp.arange(len(paths.gain_lin))
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape)[link, link], paths)
