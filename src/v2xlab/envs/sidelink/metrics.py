"""Packet reception ratio and inter-reception time by distance (TR 37.885, clause 6.1.6)."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.config.sidelink import DISTANCE_BIN_WIDTH_M
from v2xlab.core.reductions import reduce_over_indices
from v2xlab.envs.metrics import MetricGroup, MetricSpec
from v2xlab.envs.sidelink.state import BroadcastSlot

RECEPTION_RATIO, INTER_RECEPTION_TIME = "packet_reception_ratio", "inter_reception_time_ms"
_NEVER = -1


class _ReceptionCounts(NamedTuple):
    period_sums: Float[Array, "bin 4"]
    """Receptions, receivers in range, slots between receptions, and the number of those gaps."""
    episode_sums: Float[Array, "bin 4"]
    """It grows once per period, because float32 would round away the count of one slot."""
    last_reception_slot: Int[Array, "tx rx"]
    """It is `_NEVER` if the pair was out of range at its last reception."""


class ReceptionMetrics(MetricGroup):
    """A packet counts when it is sent or expires, for the receivers that are then in range."""

    def list_specs(self) -> dict[str, MetricSpec]:
        range_m, slot_ms = self.scenario.broadcast.range_m, self.scenario.traffic.slot_ms
        edges_m = (*range(0, range_m, DISTANCE_BIN_WIDTH_M), range_m)
        return {
            RECEPTION_RATIO: MetricSpec(
                "Packet reception ratio",
                estimator="proportion",
                higher_is_better=True,
                distance_edges_m=edges_m,
            ),
            INTER_RECEPTION_TIME: MetricSpec(
                "Inter-reception time",
                "ms",
                "ratio",
                (slot_ms, math.inf),
                higher_is_better=False,
                digits=1,
                distance_edges_m=edges_m,
            ),
        }

    def init(self, agent_count: int, drop_count: int) -> _ReceptionCounts:
        zeros = jnp.zeros((self.scenario.broadcast.distance_bin_count, 4))
        return _ReceptionCounts(zeros, zeros, jnp.full((agent_count, agent_count), _NEVER))

    def update(self, state: _ReceptionCounts, record: BroadcastSlot) -> _ReceptionCounts:
        settings, slot = self.scenario.broadcast, record.slot

        def add_packet(tx: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, last_reception_slot = counts
            distance_m, previous_slot = record.distance_m[tx, :, 0], last_reception_slot[tx]
            is_in_range = distance_m < settings.range_m
            bin_index = jnp.where(
                is_in_range,
                jnp.int32(distance_m / DISTANCE_BIN_WIDTH_M),
                settings.distance_bin_count,
            )
            is_decoded = record.decoded_from[record.sent.band[tx, 0], :, 0] == tx
            ends_gap = is_decoded & (previous_slot != _NEVER)
            gap_slots = ends_gap * (slot - previous_slot)
            terms = jnp.stack([is_decoded, jnp.ones_like(gap_slots), gap_slots, ends_gap], axis=1)
            latest_slot = jnp.where(is_decoded, jnp.where(is_in_range, slot, _NEVER), previous_slot)
            sums = sums.at[bin_index].add(jnp.float32(terms), mode="drop")
            return sums, last_reception_slot.at[tx].set(latest_slot)

        is_counted = ((record.sent.power_mw > 0) | record.expired)[:, 0]
        sums, last_reception_slot = reduce_over_indices(
            is_counted, add_packet, (state.period_sums, state.last_reception_slot)
        )
        ends_period = (slot + 1) % self.env_spec.period_slots == 0
        episode_sums = state.episode_sums + jnp.where(ends_period & ~record.is_warm_up, sums, 0.0)
        if self.scenario.plugins.v2v_loss:
            episode_sums = jnp.where(jnp.isnan(record.pair_count), jnp.nan, episode_sums)
        period_sums = jnp.where(ends_period, 0.0, sums)
        return _ReceptionCounts(period_sums, episode_sums, last_reception_slot)

    def compute(self, state: _ReceptionCounts) -> dict[str, Any]:
        receptions, receivers, gap_slots, gap_counts = state.episode_sums.T[..., None]
        return {
            RECEPTION_RATIO: (receptions, receivers),
            INTER_RECEPTION_TIME: (gap_slots * self.scenario.traffic.slot_ms, gap_counts),
        }
