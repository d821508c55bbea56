"""Sensing-based semi-persistent scheduling (SPS): LTE Mode 4 and NR Mode 2.

Resource selection follows TS 36.213 clause 14.1.1.6 (LTE) and TS 38.214 clause 8.1.4 (NR). The
reselection counter and the keep probability follow TS 38.321 clause 5.22.1. A resource is one band
in one slot of the reservation interval, and the selection window is the whole interval. There are
no priorities or retransmissions, and therefore no pre-emption or re-evaluation.
"""

import enum
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import argmax, make_index_column, max_leading_axis
from v2xlab.core.units import from_db, to_db
from v2xlab.envs.factory import get_env_spec
from v2xlab.envs.views import PartialView
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Decision, Policy

_SENSING_WINDOW_MS, _MAX_SENSING_PERIODS = 1000, 50
_THRESHOLD_STEP_DB = 3.0
_SUBCARRIER_HZ = 15e3
_RESERVATION_BITS = 4
_UNMONITORED = jnp.inf
_TIE_BREAK_STREAM, _CANDIDATE_STREAM = 0, 1  # Within one link's selection.


class _Stream(enum.IntEnum):
    SELECTION = 0
    COUNTER = 1
    KEEP = 2
    FIRST_COUNTER = 3


class SpsState(NamedTuple):
    slot: Int[Array, ""]
    rssi_lin: Float[Array, "period*interval band link drop"]
    """A ring buffer of the power sensed in the sensing window. It is 0 in unmonitored slots."""
    rsrp_lin: Float[Array, "interval band link drop"]
    """The reservations decoded in the last interval. It is infinite in unmonitored slots."""
    resource: Int[Array, "link drop"]
    """`slot * bands + band`, with the slot counted within the interval."""
    reselection_counter: Int[Array, "link drop"]
    """The remaining transmissions on the resource. At 0 the link has none."""


class Sps(Policy):
    """Each link selects a resource by sensing, and reserves it for a random number of periods."""

    interval_slots: int
    sensing_window_periods: int
    """The intervals over which LTE averages the RSSI to rank candidates. It is 0 for NR."""
    min_candidate_count: int
    min_counter: int
    """The reselection counter is uniform from this value to three times this value."""
    max_first_counter: int
    """If it is not 0, it bounds the counter drawn in slot 0. Links that select in the same slot
    cannot sense each other, so they must reselect soon and at different times."""
    delay_slots: int
    is_half_duplex: bool
    keep_probability: Float[Array, ""]
    threshold_lin: Float[Array, ""]
    """The initial RSRP threshold, in units of the noise power."""

    @classmethod
    def from_scenario(cls, scenario: Scenario, mode: str | None = None) -> Self:
        """Return the scheduler in `mode`, which is `lte` or `nr` and defaults to `sps.mode`."""
        settings, traffic = scenario.sps, scenario.traffic
        spec, interval = get_env_spec(scenario), settings.interval_slots
        has_packets = "single_slot_packets" in spec.capabilities
        if isinstance(interval, str):
            interval = spec.period_slots if has_packets else 1
        interval_ms, resource_count = interval * traffic.slot_ms, interval * scenario.spectrum.bands
        # The sensing history starts anew in each episode.
        window_ms = min(_SENSING_WINDOW_MS, spec.period_count * traffic.deadline_ms)
        window_periods = min(math.ceil(window_ms / interval_ms), _MAX_SENSING_PERIODS)
        noise_dbm = scenario.spectrum.noise_dbm_per_hz + 10 * math.log10(_SUBCARRIER_HZ)
        threshold_db = settings.threshold_dbm - noise_dbm - scenario.vehicle.noise_figure_db
        return cls(
            interval_slots=interval,
            sensing_window_periods=window_periods if (mode or settings.mode) == "lte" else 0,
            min_candidate_count=math.ceil(settings.candidate_share * resource_count - 1e-9),
            min_counter=5 * math.ceil(100 / max(20, interval_ms)),
            max_first_counter=0 if has_packets else settings.first_uses,
            delay_slots=scenario.feedback.delay_slots,
            is_half_duplex=spec.is_sensing_half_duplex,
            keep_probability=jnp.float32(settings.keep_probability),
            threshold_lin=from_db(threshold_db),
        )

    def initial_memory(self, view: PartialView) -> SpsState:
        # The first measurement stands in for the slots of the first interval until they are sensed.
        window_slot = jnp.arange(self.sensing_window_periods * self.interval_slots)
        rssi_lin = (window_slot < self.interval_slots)[:, None, None, None] * view.sensed_lin
        rsrp_lin = jnp.zeros((self.interval_slots, *view.sensed_lin.shape))
        zeros = jnp.zeros(view.load.shape, jnp.int32)
        return SpsState(jnp.int32(0), rssi_lin, rsrp_lin, zeros, zeros)

    def __call__(self, memory: SpsState, view: PartialView, noise: CounterRng) -> Decision:
        band_count, link_count, _ = view.sensed_lin.shape
        state, link = self._record_sensing(memory, view), make_index_column(link_count)
        must_select = (view.load > 0) & (state.reselection_counter == 0)
        resource = self._reselect_resources(state, must_select, noise.fold(_Stream.SELECTION))
        counter_offset = noise.fold(_Stream.COUNTER).integer(link, 2 * self.min_counter + 1)
        new_counter = self.min_counter + counter_offset
        counter = jnp.where(must_select, new_counter, state.reselection_counter)
        if self.max_first_counter:
            first = 1 + noise.fold(_Stream.FIRST_COUNTER).integer(link, self.max_first_counter)
            counter = jnp.where(state.slot == 0, first, counter)

        interval_slot, rsrp_lin = state.slot % self.interval_slots, state.rsrp_lin
        transmits = (view.load > 0) & (resource // band_count == interval_slot)
        counter -= transmits
        keeps = noise.fold(_Stream.KEEP).uniform(link) < self.keep_probability
        counter = jnp.where(transmits & (counter == 0) & keeps, new_counter, counter)
        if self.is_half_duplex:
            rsrp_lin = rsrp_lin.at[interval_slot].set(jnp.where(transmits, _UNMONITORED, 0.0))
        state = SpsState(state.slot + 1, state.rssi_lin, rsrp_lin, resource, counter)
        power_mw = jnp.where(transmits, view.levels_mw[0], 0.0)
        return state, Allocation(resource % band_count, power_mw, reserves=counter > 0)

    def signalling_bits(self, scenario: Scenario) -> float:
        """Count the resource reservation field of each transmission's control information."""
        return scenario.links.count * _RESERVATION_BITS / self.interval_slots

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        history_slots = (self.sensing_window_periods + 1) * self.interval_slots
        return history_slots * scenario.links.count * scenario.spectrum.bands // 4

    def select_resource(
        self,
        rsrp_lin: Float[Array, "resource drop"],
        rssi_lin: Float[Array, "period resource drop"],
        rng: CounterRng,
    ) -> Int[Array, " drop"]:
        """Return one link's new resource, drawn uniformly from its candidates."""
        # The RSRP threshold rises in steps until enough candidates remain.
        required_lin = _find_kth_smallest(rsrp_lin, self.min_candidate_count)
        excess_db = to_db(jnp.maximum(required_lin / self.threshold_lin, 1.0))
        raise_db = _THRESHOLD_STEP_DB * jnp.ceil(excess_db / _THRESHOLD_STEP_DB)
        is_candidate = rsrp_lin <= jnp.maximum(self.threshold_lin * from_db(raise_db), required_lin)
        resource = make_index_column(len(is_candidate))
        if self.sensing_window_periods:  # LTE keeps the candidates with the lowest mean RSSI.
            mean_lin = rssi_lin.sum(axis=0) / jnp.maximum((rssi_lin > 0).sum(axis=0), 1)
            # Resources that hold only noise are equal, and must not be ranked by their index.
            mean_lin *= 1 + 1e-3 * rng.fold(_TIE_BREAK_STREAM).uniform(resource)
            mean_lin = jnp.where(is_candidate, mean_lin, jnp.inf)
            is_candidate &= mean_lin <= _find_kth_smallest(mean_lin, self.min_candidate_count)
        return argmax(jnp.where(is_candidate, rng.fold(_CANDIDATE_STREAM).uniform(resource), -1.0))

    def _record_sensing(self, state: SpsState, view: PartialView) -> SpsState:
        sensed_slot, rssi_lin = state.slot - 1 - self.delay_slots, state.rssi_lin
        interval_slot = sensed_slot % self.interval_slots
        is_unmonitored = jnp.isinf(state.rsrp_lin[interval_slot])
        decoded_lin = jnp.where(is_unmonitored, _UNMONITORED, view.reserved_lin)
        rsrp_lin = state.rsrp_lin.at[interval_slot].set(decoded_lin)
        if self.sensing_window_periods:
            sensed_lin = jnp.where(is_unmonitored, 0.0, view.sensed_lin)
            rssi_lin = rssi_lin.at[sensed_slot % len(rssi_lin)].set(sensed_lin)
        return state._replace(rssi_lin=rssi_lin, rsrp_lin=rsrp_lin)

    def _reselect_resources(self, state: SpsState, must_select: Array, rng: CounterRng) -> Array:
        """Few links select in one slot, so this loops over them, one per drop at a time."""
        link, drop = make_index_column(len(must_select)), jnp.arange(must_select.shape[1])
        shape = -1, math.prod(state.rsrp_lin.shape[:2]), len(drop)
        histories = state.rsrp_lin, state.rssi_lin if len(state.rssi_lin) else state.rsrp_lin

        def select_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            is_pending, resource = carry
            current = argmax(is_pending.astype(jnp.int32))
            rsrp_lin, rssi_lin = (x[:, :, current, drop].reshape(shape) for x in histories)
            selected = self.select_resource(rsrp_lin[0], rssi_lin, rng.fold(current))
            is_current = is_pending & (link == current)
            return is_pending & ~is_current, jnp.where(is_current, selected, resource)

        carry = must_select, state.resource
        return jax.lax.while_loop(lambda x: x[0].any(), select_next, carry)[1]


def _find_kth_smallest(values: Float[Array, "row drop"], rank: int) -> Float[Array, " drop"]:
    """`rank` starts at 1."""
    return -(max_leading_axis(-values) if rank == 1 else jax.lax.top_k(-values.T, rank)[0][:, -1])
