"""Periodic broadcast: every vehicle sends one packet in each period, to all vehicles in range.

Few vehicles transmit in one slot, so a slot loops over them, and vectors run along the receivers.
For that reason a batch holds one drop.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from v2xlab.channel.gains import Paths
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import reduce_over_indices
from v2xlab.core.units import from_db
from v2xlab.envs.base import Environment, EnvState
from v2xlab.envs.drop import Drop, RngStreamId, build_channel
from v2xlab.envs.links import locate_path_ends
from v2xlab.envs.metrics import MetricGroup
from v2xlab.envs.sidelink.metrics import INTER_RECEPTION_TIME, RECEPTION_RATIO, ReceptionMetrics
from v2xlab.envs.sidelink.state import BroadcastSlot, BroadcastState, MacState, PeriodGeometry
from v2xlab.envs.spec import EnvSpec
from v2xlab.envs.views import MeasurementNoise, PartialView
from v2xlab.phy.sinr import Allocation, can_decode_control, compute_spectral_efficiency


@jax.tree_util.register_dataclass
class BroadcastEnvironment(Environment):
    """An episode is all the periods of one drop. A period's rewards sum to about its PRR."""

    @staticmethod
    def build_spec(scenario: Scenario) -> EnvSpec:
        return EnvSpec(
            agent_name="vehicle",
            period_slots=scenario.slots,
            period_count=scenario.broadcast.warm_up_periods + scenario.broadcast.periods,
            terminates=False,
            views=("partial",),
            capabilities=frozenset({"single_slot_packets"}),
            is_sensing_half_duplex=scenario.vehicle.duplex == "half",
            max_batch_size=1,
            default_drop_count=20,  # One drop holds thousands of packets.
            headline_metrics=(RECEPTION_RATIO, INTER_RECEPTION_TIME),
            table_metrics=(RECEPTION_RATIO, INTER_RECEPTION_TIME),
            size_setting="mobility.vehicles",
            limitation="requires traffic.mode = 'unicast'; got 'broadcast'.",
        )

    @staticmethod
    def _build_task_metrics(scenario: Scenario, spec: EnvSpec) -> list[MetricGroup]:
        return [ReceptionMetrics(scenario, spec)]

    @property
    def links(self) -> int:
        return self.vehicle_count

    def _build_view(self, state: BroadcastState, view: ViewName, is_exact: bool) -> PartialView:
        mac, period_slots = state.mac, self.spec.period_slots
        level_db = "off" if is_exact else self.scenario.feedback.reading_noise_db
        noise = MeasurementNoise(level_db, state.noise_rng.fold(state.slot))
        return PartialView(
            *noise.apply_to_sensing(mac.sensed_lin[..., None], mac.reserved_lin[..., None]),
            load=jnp.float32(self.active(state)),
            time_left=1 - ((state.slot + mac.phase_slots) % period_slots / period_slots)[:, None],
            payload_bits=self._get_packet_bits(state)[:, None],
            levels_mw=self.levels_mw,
            neighbours=jnp.zeros((0, self.links, 1), jnp.int32),
        )

    def active(self, state: BroadcastState) -> Bool[Array, "link drop"]:
        return (state.mac.has_packet & state.is_present)[:, None]

    def begin_period(self, state: BroadcastState) -> BroadcastState:
        drop = self.advance_drops(state.drop)
        return dataclasses.replace(
            state,
            drop=drop,
            geometry=self._compute_geometry(drop),
            is_present=self.road.get_presence_mask(drop.fleet)[:, 0],
            noise_rng=drop.get_rng(RngStreamId.READING_NOISE),
        )

    def _init_task_state(self, common: EnvState) -> BroadcastState:
        drop, period_slots = common.drop, self.spec.period_slots
        cycle_slots = period_slots * len(self.scenario.broadcast.packet_bytes)
        phase_slots = drop.get_rng(RngStreamId.TRAFFIC).integer(jnp.arange(self.links), cycle_slots)
        zeros = jnp.zeros((self.scenario.spectrum.bands, self.links))
        return BroadcastState(
            **vars(common),
            # `begin_period` fills it, so that the channel is compiled once.
            geometry=jax.tree.map(jnp.zeros_like, jax.eval_shape(self._compute_geometry, drop)),
            is_present=self.road.get_presence_mask(drop.fleet)[:, 0],
            noise_rng=drop.get_rng(RngStreamId.READING_NOISE),
            mac=MacState(phase_slots, phase_slots % period_slots == 0, 1 + zeros, zeros),
        )

    def _compute_geometry(self, drop: Drop) -> PeriodGeometry:
        scenario, road = self.scenario, self.road
        channel = build_channel(scenario, road, drop)
        if channel.fading == "correlated":  # A path is read once, and each period has new rays.
            channel = dataclasses.replace(channel, fading="independent")
        is_present = road.get_presence_mask(drop.fleet)
        is_pair = is_present[:, None] & is_present & ~jnp.eye(self.links, dtype=bool)[..., None]
        ends = locate_path_ends(road.get_positions_m(drop.fleet), drop.roles)
        distance_m = jnp.where(is_pair, road.compute_distance_m(*ends), jnp.inf)
        pair_count = jnp.float32((distance_m < scenario.broadcast.range_m).sum(axis=(0, 1)))
        if scenario.plugins.v2v_loss:  # Its NaN would otherwise look like lost packets.
            has_nan = jnp.isnan(channel.link_to_link.gain_lin).any()
            pair_count = jnp.where(has_nan, jnp.nan, pair_count)
        return PeriodGeometry(channel, distance_m, pair_count)

    def _simulate_task_slot(self, state: BroadcastState, sent: Allocation) -> tuple:
        """A packet is sent whole in the first slot in which its vehicle uses any power."""
        scenario, mac, active = self.scenario, state.mac, self.active(state)
        transmits = sent.power_mw[:, 0] > 0
        total_lin, strongest_lin, strongest = self._sum_received_power(state, sent)

        is_blocked = transmits & self.spec.is_sensing_half_duplex
        # Total minus own is safe here: interference that rounding hides is too weak to matter.
        interference_lin = 1 + (total_lin - strongest_lin)
        gap_lin = from_db(scenario.broadcast.shannon_gap_db)
        se = compute_spectral_efficiency(strongest_lin, gap_lin * interference_lin)
        packet_bits = self._get_packet_bits(state)[strongest]
        decodes = ~is_blocked & (scenario.bits_per_se * se >= packet_bits)
        reserved_lin = mac.reserved_lin
        if sent.reserves is not None:
            decodes_control = ~is_blocked & can_decode_control(strongest_lin, interference_lin)
            is_reserved = decodes_control & sent.reserves[strongest, 0]
            reserved_lin = jnp.where(is_reserved, strongest_lin, 0.0)

        has_new_packet = (state.slot + 1 + mac.phase_slots) % self.spec.period_slots == 0
        is_pending = active[:, 0] & ~transmits
        sensed_lin = jnp.where(is_blocked, mac.sensed_lin, 1 + total_lin)
        mac = MacState(mac.phase_slots, has_new_packet | is_pending, sensed_lin, reserved_lin)
        distance_m, pair_count = state.geometry.distance_m, state.geometry.pair_count
        is_in_range = distance_m[strongest, jnp.arange(self.links), 0] < scenario.broadcast.range_m
        receptions = jnp.zeros(self.links).at[strongest].add(decodes & is_in_range)
        reward = receptions.sum() / jnp.maximum(pair_count, 1)
        record = BroadcastSlot(
            **self._get_record_fields(state, sent, reward),
            is_warm_up=state.slot < scenario.broadcast.warm_up_periods * self.spec.period_slots,
            interference_penalty=jnp.zeros(1),
            expired=(is_pending & has_new_packet)[:, None],
            decoded_from=jnp.where(decodes, strongest, -1)[..., None],
            receptions=receptions[:, None],
            pair_count=pair_count,
            distance_m=distance_m,
        )
        return dataclasses.replace(state, slot=state.slot + 1, mac=mac), record

    def _summarise_slot(self, record: BroadcastSlot) -> dict[str, Array]:
        return {"receptions": record.receptions}

    def _sum_received_power(self, state: BroadcastState, sent: Allocation) -> tuple[Array, ...]:
        """Return the total power, the strongest signal and its transmitter, `[band, vehicle]`."""
        channel, slot = state.geometry.channel, state.slot
        paths, band, power_mw = channel.link_to_link, sent.band[:, 0], sent.power_mw[:, 0]
        rng = CounterRng(channel.rng.low[0], channel.rng.high[0])
        channel = dataclasses.replace(channel, rng=rng)

        def add_transmitter(tx: Array, sums: tuple[Array, Array, Array]) -> tuple:
            total_lin, strongest_lin, strongest = sums
            own_paths = Paths(paths.gain_lin[tx, :, 0], paths.key[tx, :, 0], slot, slot)
            received_lin = power_mw[tx] * channel.compute_gain_lin(own_paths, slot, band[tx])
            is_on_band = jnp.arange(len(strongest))[:, None] == band[tx]
            received_lin = jnp.where(is_on_band & state.is_present, received_lin, 0.0)
            strongest = jnp.where(received_lin > strongest_lin, tx, strongest)
            return total_lin + received_lin, jnp.maximum(strongest_lin, received_lin), strongest

        zeros = jnp.zeros((self.scenario.spectrum.bands, self.links))
        return reduce_over_indices(power_mw > 0, add_transmitter, (zeros, zeros, jnp.int32(zeros)))

    def _get_packet_bits(self, state: BroadcastState) -> Float[Array, " vehicle"]:
        packet_bytes = jnp.asarray(self.scenario.broadcast.packet_bytes)
        packet_index = (state.slot + state.mac.phase_slots) // self.spec.period_slots
        return 8 * packet_bytes[packet_index % len(packet_bytes)]
