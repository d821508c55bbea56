"""Spectrum sharing: each V2V link chooses a band and a power in every slot (AMARL Section 2)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from v2xlab.channel.gains import Paths
from v2xlab.config.scenario import VIEW_NAMES, Scenario, ViewName
from v2xlab.core.reductions import make_index_column, sum_leading_axis
from v2xlab.core.units import from_db
from v2xlab.envs.base import Environment, EnvState, silence_inactive
from v2xlab.envs.drop import RngStreamId, advance_slot, build_channel
from v2xlab.envs.links import find_neighbours, locate_vehicles
from v2xlab.envs.metrics import MetricGroup
from v2xlab.envs.spec import EnvSpec
from v2xlab.envs.spectrum_sharing.metrics import LinkMetrics, PriorityMetrics
from v2xlab.envs.spectrum_sharing.rewards import (
    compute_interference_cost,
    compute_rate_reward,
    compute_remaining_bits,
)
from v2xlab.envs.spectrum_sharing.state import PlayedSlot, SpectrumSharingState
from v2xlab.envs.views import FullView, LocalView, MeasurementNoise, PartialView
from v2xlab.phy.sinr import (
    Allocation,
    LinkBudget,
    compute_link_budget,
    compute_reservation_power_lin,
    find_half_duplex_blocked,
)


@jax.tree_util.register_dataclass
class SpectrumSharingEnvironment(Environment):
    """An episode is one deadline, and its agents are the V2V links."""

    @staticmethod
    def build_spec(scenario: Scenario) -> EnvSpec:
        has_payload = scenario.traffic.has_payload
        v2v_metric = "delivery_probability" if has_payload else "v2v_sum_rate_mbps"
        headline_metrics = "v2i_sum_rate_mbps", v2v_metric
        return EnvSpec(
            agent_name="link",
            period_slots=scenario.slots,
            period_count=1,
            terminates=has_payload,
            views=VIEW_NAMES,
            capabilities=frozenset({"link_budget"}),
            is_sensing_half_duplex=False,
            max_batch_size=None,
            default_drop_count=1000,
            headline_metrics=headline_metrics,
            table_metrics=(*headline_metrics, *["delivery_time_ms"] * has_payload, "objective"),
            size_setting="links.count",
            limitation="requires traffic.mode = 'broadcast'; got 'unicast'.",
        )

    @staticmethod
    def _build_task_metrics(scenario: Scenario, spec: EnvSpec) -> list[MetricGroup]:
        metrics: list[MetricGroup] = [LinkMetrics(scenario, spec)]
        return [*metrics, PriorityMetrics(scenario, spec)] if scenario.priority else metrics

    @property
    def links(self) -> int:
        return self.scenario.links.count

    def _build_view(
        self, state: SpectrumSharingState, view: ViewName, is_exact: bool
    ) -> PartialView:
        scenario, csi_slot = self.scenario, state.slot
        sensed_lin, reserved_lin = state.sensed_lin, state.reserved_lin
        if state.delayed_csi is not None and not is_exact:
            sensed_lin, reserved_lin = state.delayed_csi[csi_slot % len(state.delayed_csi)]
            csi_slot -= len(state.delayed_csi)
        noise = MeasurementNoise(
            "off" if is_exact else scenario.feedback.reading_noise_db,
            state.drop.get_rng(RngStreamId.READING_NOISE).fold(csi_slot),
        )
        sensed_lin, reserved_lin = noise.apply_to_sensing(sensed_lin, reserved_lin)
        payload_bits, load_bits = jnp.asarray(scenario.traffic.payload_bits), state.load_bits
        has_payload = scenario.traffic.has_payload
        fields: dict[str, Any] = {
            "sensed_lin": sensed_lin,
            "reserved_lin": reserved_lin,
            "load": load_bits / payload_bits if has_payload else jnp.ones_like(load_bits),
            "time_left": 1 - state.slot / self.slots,
            "payload_bits": payload_bits,
            "levels_mw": self.levels_mw,
            "neighbours": state.neighbours,
        }
        if view == "partial":
            return PartialView(**fields)

        channel, band = state.channel, make_index_column(len(state.sensed_lin))
        link_band, uplink_mw = band[:, None], from_db(scenario.power.v2i_dbm)

        def add_noise(gain_lin: Array, paths: Paths, band: Array) -> Array:
            # Indexed by path, so that a gain has one error in all the fields that hold it.
            return noise.apply(gain_lin, paths.key + band.astype(jnp.uint32))

        def measure_gain_lin(paths: Paths, band: Array) -> Array:
            return add_noise(channel.compute_gain_lin(paths, csi_slot, band), paths, band)

        road, fleet, roles = self.road, state.drop.fleet, state.drop.roles
        positions_m = road.get_positions_m(fleet)[:2]
        station_m = road.get_station_m(fleet).reshape(2, 1, -1)
        fields |= {
            "tx_m": locate_vehicles(positions_m, roles.tx) - station_m,
            "rx_m": locate_vehicles(positions_m, roles.rx) - station_m,
            "own_gain_lin": measure_gain_lin(channel.own_paths, link_band),
            "bs_gain_lin": measure_gain_lin(channel.link_to_bs, link_band),
            "uplink_lin": uplink_mw * measure_gain_lin(channel.uplink_to_link, link_band),
            "incoming_gain_lin": measure_gain_lin(channel.link_to_link, link_band[:, None]),
            "sent_by_receiver": state.sent_by_receiver,
            "slow_bs_gain_lin": channel.link_to_bs.gain_lin,
            "slow_incoming_gain_lin": channel.link_to_link.gain_lin,
        }
        if view == "local":
            return LocalView(**fields)
        uplink_gain_lin = channel.compute_uplink_gain_lin(csi_slot)
        return FullView(
            **fields,
            v2i_signal_lin=uplink_mw * add_noise(uplink_gain_lin, channel.uplink_to_bs, band),
            silences=state.sent_by_receiver & scenario.has_half_duplex_conflicts,
            slow_gains=channel.slow_gains,
            uplink_mw=uplink_mw,
        )

    def active(self, state: SpectrumSharingState) -> Bool[Array, "link drop"]:
        return state.load_bits > 0

    def _init_task_state(self, common: EnvState) -> SpectrumSharingState:
        scenario, roles = self.scenario, common.drop.roles
        channel = build_channel(scenario, self.road, common.drop)
        sent_by_receiver = roles.tx[:, None] == roles.rx
        coupling_lin = jnp.where(sent_by_receiver, jnp.inf, channel.link_to_link.gain_lin)
        state = SpectrumSharingState(
            **vars(common),
            channel=channel,
            sent_by_receiver=sent_by_receiver,
            neighbours=find_neighbours(coupling_lin, scenario.messages.neighbours),
            load_bits=jnp.full(roles.tx.shape, scenario.traffic.payload_bits, "float32"),
            sensed_lin=jnp.zeros(()),
            reserved_lin=jnp.zeros((len(roles.uplink), *roles.tx.shape)),
            delayed_csi=None,
        )
        # Before the first slot, only the uplinks were transmitting.
        silence = Allocation(jnp.zeros_like(roles.tx), jnp.zeros(roles.tx.shape))
        slot = state.slot - (not self._measures_current_fading)
        sensed_lin = self._compute_budget(state, slot, silence).sensed_lin
        state = dataclasses.replace(state, sensed_lin=sensed_lin)
        if not (delay_slots := scenario.feedback.delay_slots):
            return state

        def measure_csi(slot: Array) -> Array:
            sensed_lin = self._compute_budget(state, slot, silence).sensed_lin
            return jnp.stack([sensed_lin, state.reserved_lin])

        delayed_csi = jax.lax.map(measure_csi, slot + jnp.arange(-delay_slots, 0))
        return dataclasses.replace(state, delayed_csi=delayed_csi)

    def _simulate_task_slot(self, state: SpectrumSharingState, sent: Allocation) -> tuple:
        scenario, active = self.scenario, self.active(state)
        budget = self._compute_budget(state, state.slot, sent)
        v2i_sum_se = sum_leading_axis(budget.v2i_se)
        rate_reward = compute_rate_reward(
            scenario, v2i_sum_se=v2i_sum_se, v2v_se=budget.v2v_se, load_bits=state.load_bits
        )
        elapsed_s = state.slot * (scenario.traffic.slot_ms / 1000)
        penalty = compute_interference_cost(scenario, budget.v2v_interference_lin, active)
        reward = rate_reward - scenario.reward.time_weight * elapsed_s - penalty
        record = PlayedSlot(
            **self._get_record_fields(state, sent, reward),
            is_warm_up=jnp.bool_(False),
            interference_penalty=jnp.broadcast_to(penalty, reward.shape),
            budget=budget,
            load_bits=state.load_bits,
            left_bits=compute_remaining_bits(scenario, state.load_bits, budget.v2v_se),
            time_left=1 - (state.slot + 1) / self.slots,
            v2v_rate_mbps=scenario.spectrum.bandwidth_mhz * budget.v2v_se,
            v2i_rate_mbps=scenario.spectrum.bandwidth_mhz * budget.v2i_se,
        )
        return self._advance_state(state, record), record

    def _advance_state(self, state: SpectrumSharingState, record: PlayedSlot) -> EnvState:
        scenario, sent, budget = self.scenario, record.sent, record.budget
        after = dataclasses.replace(state, slot=state.slot + 1, load_bits=record.left_bits)
        if scenario.mobility.moves == "every-slot":
            drop = advance_slot(scenario, self.road, state.slot, state.drop)
            channel = build_channel(scenario, self.road, drop)
            after = dataclasses.replace(after, drop=drop, channel=channel)

        sensing = budget
        if self._measures_current_fading:
            continuing = silence_inactive(sent, self.active(after))
            sensing = self._compute_budget(after, after.slot, continuing)
        # A receiver that was transmitting keeps its previous measurement.
        sensed_lin = jnp.where(sensing.deaf, state.sensed_lin, sensing.sensed_lin)
        after = dataclasses.replace(after, sensed_lin=sensed_lin)
        if sent.reserves is not None:
            gains = state.channel.compute_gains(state.slot, sent.band)
            reserved_lin = compute_reservation_power_lin(gains, sent, budget.sensed_lin)
            after = dataclasses.replace(after, reserved_lin=jnp.where(budget.deaf, 0, reserved_lin))
        if state.delayed_csi is not None:
            csi = jnp.stack([state.sensed_lin, state.reserved_lin])
            delayed_csi = state.delayed_csi.at[state.slot % len(state.delayed_csi)].set(csi)
            after = dataclasses.replace(after, delayed_csi=delayed_csi)
        return after

    def _summarise_slot(self, record: PlayedSlot) -> dict[str, Array]:
        v2i_sum_rate_mbps = sum_leading_axis(record.v2i_rate_mbps)
        return {"v2i_sum_rate_mbps": v2i_sum_rate_mbps, "v2v_rate_mbps": record.v2v_rate_mbps}

    def _compute_budget(self, state: Any, slot: Array, sent: Allocation) -> LinkBudget:
        is_blocked = jnp.zeros(sent.band.shape, bool)
        if self.scenario.has_half_duplex_conflicts:
            is_blocked = find_half_duplex_blocked(state.sent_by_receiver, sent.power_mw)
        gains = state.channel.compute_gains(slot, sent.band)
        return compute_link_budget(gains, sent, from_db(self.scenario.power.v2i_dbm), is_blocked)

    @property
    def _measures_current_fading(self) -> bool:
        return self.scenario.vehicle.sensing == "current-fading"
