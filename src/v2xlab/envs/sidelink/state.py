"""The state of a broadcast episode, and the record of one of its slots."""

from typing import ClassVar

import equinox as eqx
from jax import Array
from jaxtyping import Bool, Float, Int

from v2xlab.channel.gains import Channel
from v2xlab.core.random import CounterRng
from v2xlab.envs.base import EnvState
from v2xlab.envs.records import SlotRecord


class PeriodGeometry(eqx.Module):
    """The channel and the distances, which are constant within a period."""

    channel: Channel
    distance_m: Float[Array, "tx rx drop"]
    pair_count: Float[Array, " drop"]


class MacState(eqx.Module):
    """The packet queue and the last measurements of every vehicle."""

    phase_slots: Int[Array, " vehicle"]
    """The lead of each vehicle's packets over the periods, within its cycle of packet sizes."""
    has_packet: Bool[Array, " vehicle"]
    sensed_lin: Float[Array, "band vehicle"]
    reserved_lin: Float[Array, "band vehicle"]


class BroadcastState(EnvState):
    """The state of `BroadcastEnvironment`."""

    geometry: PeriodGeometry
    is_present: Bool[Array, " vehicle"]
    noise_rng: CounterRng
    mac: MacState


class BroadcastSlot(SlotRecord):
    """The record of one broadcast slot. Every vehicle is an agent."""

    expired: Bool[Array, "vehicle drop"]
    """Whether each vehicle's packet reached its deadline without being sent."""
    decoded_from: Int[Array, "band vehicle drop"]
    """The transmitter that each vehicle decoded on each band, or -1."""
    receptions: Float[Array, "vehicle drop"]
    """The number of receivers within `broadcast.range_m` that decoded each transmitter."""
    pair_count: Float[Array, " drop"]
    """The number of ordered pairs within range. It is NaN if a path-loss plugin returned NaN."""
    distance_m: Float[Array, "tx rx drop"]
    """The distance of each pair. It is infinite on the diagonal and for absent vehicles. Only
    metrics and reward plugins receive it."""

    _CONTEXT_FIELDS: ClassVar[tuple[str, ...]] = ("scenario", "distance_m")
