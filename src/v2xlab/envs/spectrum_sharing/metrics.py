"""The metrics of spectrum sharing: those of all links, and those of each priority group."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from v2xlab.config.priority import COMMON
from v2xlab.core.reductions import sum_leading_axis
from v2xlab.core.units import from_db, to_db
from v2xlab.envs.metrics import BinIndices, Histogram, MetricGroup, MetricSpec
from v2xlab.envs.spectrum_sharing.state import PlayedSlot
from v2xlab.phy.sinr import compute_noise_dbm

Sums = dict[str, Array]
_DELIVERY = MetricSpec("Delivery probability", estimator="proportion", higher_is_better=True)
_PERCENTILES = (50, 90, 99)
# Interference is counted in these bins above the noise power, for its quantiles.
_BIN_COUNT, _BIN_DB = 320, 0.5


def _make_rate_spec(label: str, **fields: Any) -> MetricSpec:
    return MetricSpec(label, "Mbps", "mean", (0.0, math.inf), True, digits=2, **fields)


class LinkMetrics(MetricGroup):
    def list_specs(self) -> dict[str, MetricSpec]:
        scenario, traffic = self.scenario, self.scenario.traffic
        specs = {
            "v2i_sum_rate_mbps": _make_rate_spec("V2I sum rate"),
            "v2v_sum_rate_mbps": _make_rate_spec("V2V sum rate"),
        }
        if traffic.has_payload:
            time_range_ms = traffic.slot_ms, traffic.deadline_ms
            specs |= {
                "delivery_probability": _DELIVERY,
                "delivery_time_ms": MetricSpec(
                    "Delivery time", "ms", "mean", time_range_ms, False, digits=1
                ),
                # Its last bin counts the links that miss the deadline.
                "delivery_slot": MetricSpec("Delivery slot", estimator="counts", is_reported=False),
            }
        power_range_mw = 0.0, 10 ** (scenario.power.v2v_max_dbm / 10)
        return specs | {
            "v2v_power_mw": MetricSpec("Mean V2V power", "mW", "mean", power_range_mw, digits=1),
            "objective": MetricSpec(
                "Reward per slot",
                higher_is_better=True,
                digits=2,
                tail="lower" if scenario.has_interference_penalty else None,
            ),
        }

    def init(self, agent_count: int, drop_count: int) -> Sums:
        sums = dict.fromkeys(("v2i_se", "v2v_se", "reward", "power_mw"), jnp.zeros(drop_count))
        return sums | {"pending_slots": jnp.zeros((agent_count, drop_count))}

    def update(self, state: Sums, record: PlayedSlot) -> Sums:
        terms = {
            "v2i_se": sum_leading_axis(record.budget.v2i_se),
            "v2v_se": sum_leading_axis(record.budget.v2v_se),
            "reward": record.reward,
            "power_mw": sum_leading_axis(record.sent.power_mw),
            "pending_slots": record.left_bits > 0,
        }
        return jax.tree.map(jnp.add, state, terms)

    def compute(self, state: Sums) -> dict[str, Any]:
        scenario, slot_count = self.scenario, self.env_spec.period_slots
        link_count, pending_slots = scenario.links.count, state["pending_slots"]
        mbps_per_se = scenario.spectrum.bandwidth_mhz / slot_count
        outputs: dict[str, Any] = {
            "v2i_sum_rate_mbps": state["v2i_se"] * mbps_per_se,
            "v2v_sum_rate_mbps": state["v2v_se"] * mbps_per_se,
            "v2v_power_mw": state["power_mw"] / (link_count * slot_count),
            "objective": state["reward"] / slot_count,
        }
        if scenario.traffic.has_payload:
            delivered_count = sum_leading_axis(jnp.float32(pending_slots < slot_count))
            used_slots = sum_leading_axis(jnp.minimum(pending_slots + 1, slot_count))
            outputs |= {
                "delivery_probability": delivered_count / link_count,
                "delivery_time_ms": used_slots * scenario.traffic.slot_ms / link_count,
                "delivery_slot": BinIndices(jnp.int32(pending_slots), slot_count + 1),
            }
        return outputs


class PriorityMetrics(MetricGroup):
    """The metrics of each group of links. Interference is averaged over a link's active slots."""

    def list_specs(self) -> dict[str, MetricSpec]:
        scenario, groups = self.scenario, self.scenario.link_groups
        noise_dbm = float(compute_noise_dbm(scenario))

        def make_level_spec(label: str, estimator: Any, **fields: Any) -> MetricSpec:
            return MetricSpec(label, "dBm", estimator, (noise_dbm, math.inf), False, 1, **fields)

        specs = {}
        for group in groups:
            title = group.capitalize()
            specs[f"{group}_interference_dbm"] = make_level_spec(
                f"{title} interference", "mean", is_db=True, tail="upper"
            )
            specs[f"{group}_rate_mbps"] = _make_rate_spec(f"{title} rate per link")
            if scenario.traffic.has_payload:
                label = f"{title} delivery probability"
                specs[f"{group}_delivery_probability"] = dataclasses.replace(_DELIVERY, label=label)
        for name in scenario.priority:
            specs[f"{name}_over_limit_probability"] = MetricSpec(
                f"{name.capitalize()} time over the limit",
                estimator="proportion",
                higher_is_better=False,
                digits=4,
                tail="upper",
            )
        for group in groups:
            for percent in _PERCENTILES:
                specs[f"{group}_interference_p{percent}_dbm"] = make_level_spec(
                    f"{group.capitalize()} interference, {percent}th percentile",
                    "quantile",
                    quantile=percent / 100,
                    histogram_range=(noise_dbm, noise_dbm + _BIN_COUNT * _BIN_DB),
                    bin_count=_BIN_COUNT,
                    sources=(f"{group}_interference",),
                )
            if COMMON in groups and group != COMMON:
                specs[f"{group}_interference_gap_db"] = MetricSpec(
                    f"{group.capitalize()} interference below common",
                    "dB",
                    "difference",
                    higher_is_better=True,
                    digits=1,
                    sources=(f"{COMMON}_interference_dbm", f"{group}_interference_dbm"),
                )
        return specs | {
            "v2i_rate_mbps": _make_rate_spec("V2I rate", is_reported=False),
            "v2v_rate_mbps": _make_rate_spec("V2V rate", is_reported=False),
        }

    def init(self, agent_count: int, drop_count: int) -> Sums:
        names = ("active_slots", "v2v_se", "interference_lin", "over_limit_slots", "pending_slots")
        return dict.fromkeys(names, jnp.zeros((agent_count, drop_count))) | {
            "v2i_se": jnp.zeros((self.scenario.spectrum.bands, drop_count)),
            "histogram": jnp.zeros((agent_count, drop_count, _BIN_COUNT)),
        }

    def update(self, state: Sums, record: PlayedSlot) -> Sums:
        active, interference_lin = record.active, record.budget.v2v_interference_lin
        interference_db = to_db(interference_lin)
        limits_db = self._compute_limits_dbm() - compute_noise_dbm(self.scenario)
        terms = {
            "active_slots": active,
            "v2v_se": record.budget.v2v_se,
            "v2i_se": record.budget.v2i_se,
            "interference_lin": jnp.where(active, interference_lin, 0.0),
            "over_limit_slots": active & (interference_db > limits_db),
            "pending_slots": record.left_bits > 0,
        }
        bin_index = jnp.clip(interference_db / _BIN_DB, 0, _BIN_COUNT - 1).astype(jnp.int32)
        increment = jax.vmap(jax.vmap(lambda counts, index, weight: counts.at[index].add(weight)))
        histogram = increment(state["histogram"], bin_index, jnp.float32(active))
        return {name: state[name] + term for name, term in terms.items()} | {"histogram": histogram}

    def compute(self, state: Sums) -> dict[str, Any]:
        scenario, slot_count = self.scenario, self.env_spec.period_slots
        mbps_per_se = scenario.spectrum.bandwidth_mhz / slot_count
        active_slots, noise_mw = state["active_slots"], from_db(compute_noise_dbm(scenario))
        per_link = {
            "interference_dbm": state["interference_lin"] / active_slots * noise_mw,
            "rate_mbps": state["v2v_se"] * mbps_per_se,
        }
        if scenario.traffic.has_payload:
            per_link["delivery_probability"] = jnp.float32(state["pending_slots"] < slot_count)
        outputs: dict[str, Any] = {
            "v2i_rate_mbps": state["v2i_se"] * mbps_per_se,
            "v2v_rate_mbps": per_link["rate_mbps"],
        }
        fractions = state["histogram"] / active_slots[..., None]
        for group, links in scenario.link_groups.items():
            outputs |= {f"{group}_{name}": _average_links(x, links) for name, x in per_link.items()}
            counts = jnp.pad(_average_links(fractions, links).T, ((1, 0), (0, 0)))
            outputs[f"{group}_interference"] = Histogram(counts, jnp.ones(counts.shape[1]))
            if group in scenario.priority:
                over_limit = _average_links(state["over_limit_slots"] / active_slots, links)
                outputs[f"{group}_over_limit_probability"] = over_limit
        return outputs

    def _compute_limits_dbm(self) -> Float[Array, "link 1"]:
        limits_dbm = jnp.full((self.scenario.links.count, 1), jnp.inf)
        for members in self.scenario.priority.values():
            limits_dbm = limits_dbm.at[jnp.array(members.links)].set(members.max_interference_dbm)
        return limits_dbm


def _average_links(values: Float[Array, "link ..."], links: tuple[int, ...]) -> Array:
    return values[jnp.array(links)].mean(axis=0)
