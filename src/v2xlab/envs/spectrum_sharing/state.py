"""The state of a spectrum-sharing episode, and the record of one of its slots."""

from jax import Array
from jaxtyping import Bool, Float, Int

from v2xlab.channel.gains import Channel
from v2xlab.envs.base import EnvState
from v2xlab.envs.records import SlotRecord
from v2xlab.phy.sinr import LinkBudget


class SpectrumSharingState(EnvState):
    """The state of `SpectrumSharingEnvironment`. The views document the fields that they share."""

    channel: Channel
    sent_by_receiver: Bool[Array, "tx rx drop"]
    neighbours: Int[Array, "neighbour link drop"]
    load_bits: Float[Array, "link drop"]
    sensed_lin: Float[Array, "band link drop"]
    reserved_lin: Float[Array, "band link drop"]
    delayed_csi: Float[Array, "age 2 band link drop"] | None
    """With `feedback.delay_slots`: a ring buffer of earlier `sensed_lin` and `reserved_lin`."""


class PlayedSlot(SlotRecord):
    """The record of one spectrum-sharing slot."""

    budget: LinkBudget
    """The signal, interference and spectral efficiency of every link and uplink."""
    load_bits: Float[Array, "link drop"]
    """The remaining payload at the start of the slot, in bits. An unlimited one is infinite."""
    left_bits: Float[Array, "link drop"]
    """The remaining payload at the end of the slot, in bits."""
    time_left: Float[Array, ""]
    """The fraction of the deadline that remains at the end of the slot."""
    v2v_rate_mbps: Float[Array, "link drop"]
    """The Shannon rate of each link, in Mbps. It is zero for a link that is silent."""
    v2i_rate_mbps: Float[Array, "band drop"]
    """The Shannon rate of each uplink, in Mbps."""
