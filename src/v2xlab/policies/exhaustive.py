"""Exhaustive searches over one slot, by dynamic programming over subsets of links.

Bands do not interact. So the search finds each band's best powers for every subset of links, and
then the best partition of the links among the bands. A *plan* gives each link one option on one
band: option 0 is to be absent from it, and the others are power levels. A subset is a bit mask
whose highest bit is link 0.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import (
    argmax,
    make_index_column,
    sum_leading_axis,
    sum_mapped_rows,
    take_along_leading_axis,
)
from v2xlab.envs.spectrum_sharing.rewards import compute_interference_cost, compute_rate_reward
from v2xlab.envs.views import FullView
from v2xlab.phy.sinr import Allocation, compute_spectral_efficiency, find_half_duplex_blocked
from v2xlab.policies.base import Decision, Policy
from v2xlab.policies.local_search import SumRateSearch

_MAX_TERM_COUNT = 1_000_000


class BruteForce(SumRateSearch):
    """The maximum V2V sum rate of each slot: the "brute force" baseline of the AMARL paper."""

    def check(self, scenario: Scenario) -> None:
        _validate_search_size("brute-force", scenario, self.level_count + 1)

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        return _count_search_values(scenario, self.level_count + 1)

    def __call__(self, memory: None, view: FullView, noise: CounterRng) -> Decision:
        link_count = len(view.load)
        plan_mw = jnp.append(0.0, view.levels_mw)[_list_plans(link_count, self.level_count + 1)]

        def compute_sum_se(gain_lin: Array, uplink_lin: Array) -> Array:
            received_lin = _compute_received_lin(plan_mw, gain_lin, uplink_lin)
            return sum_leading_axis(compute_spectral_efficiency(*received_lin))

        per_band = view.incoming_gain_lin, view.uplink_lin
        partitions = _solve_partitions(compute_sum_se, per_band, link_count)
        # A link whose receiver is blocked only interferes, so no optimal subset contains one.
        transmits = _list_plans(link_count, 2)[..., None] == 1
        is_blocked = find_half_duplex_blocked(view.silences[:, :, None], jnp.float32(transmits))
        is_useless = transmits & (is_blocked | (view.load[:, None] <= 0))
        is_excluded = sum_leading_axis(is_useless.astype(jnp.int32)) > 0
        subset = argmax(jnp.where(is_excluded, -jnp.inf, partitions.score))
        return None, partitions.build_allocation(subset, plan_mw)


class Optimum(Policy):
    """The maximum built-in reward of each slot, over the scenario's bands and power levels."""

    scenario: Scenario
    view = "full"

    def check(self, scenario: Scenario) -> None:
        if name := scenario.plugins.reward:
            raise InputError(
                f"optimum supports only the built-in rewards; got plugins.reward = '{name}'."
            )
        repeat_count = 2**scenario.links.count if scenario.has_half_duplex_conflicts else 1
        _validate_search_size("optimum", scenario, self._option_count, repeat_count)

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        return _count_search_values(scenario, self._option_count)

    def __call__(self, memory: None, view: FullView, noise: CounterRng) -> Decision:
        if not self.scenario.has_half_duplex_conflicts:
            return None, self._search(view, None)[1]
        # Half-duplex blocking couples the bands, so each set of transmitters is searched in turn.
        transmitter_sets = _list_plans(len(view.load), 2).T == 1
        reward, allocations = jax.lax.map(lambda x: self._search(view, x), transmitter_sets)
        return None, jax.tree.map(lambda x: take_along_leading_axis(x, argmax(reward)), allocations)

    @property
    def _option_count(self) -> int:
        """`off` differs from absence, because the link's receiver is still tuned to the band."""
        return 1 + len(self.scenario.power.v2v_backoff_db)

    def _search(self, view: FullView, transmits: Bool[Array, " link"] | None) -> tuple:
        """Return the best reward and its allocation, with exactly `transmits` if it is given."""
        link_count, drop_count = view.load.shape
        option = _list_plans(link_count, self._option_count)
        plan_mw = jnp.append(0.0, view.levels_mw)[option]
        is_on_band, active = jnp.asarray(option > 0)[:, None], view.load > 0
        load_bits = (view.load * view.payload_bits)[..., None]
        is_blocked: Any = False
        is_allowed: Any = True
        if transmits is not None:
            is_blocked = find_half_duplex_blocked(view.silences, transmits[:, None] * view.load)
            is_blocked = is_blocked[..., None]
            is_allowed = ((option == 0) | ((plan_mw > 0) == transmits[:, None])).all(axis=0)

        def compute_reward(gain_lin: Array, uplink_lin: Array, bs_lin: Array, v2i: Array) -> Array:
            received_lin = _compute_received_lin(plan_mw, gain_lin * active[:, None], uplink_lin)
            bs_lin = (bs_lin * active)[..., None]
            at_bs_lin = 1 + sum_mapped_rows(jnp.multiply, plan_mw[:, None], bs_lin)
            reward = compute_rate_reward(
                self.scenario,
                v2i_sum_se=compute_spectral_efficiency(v2i[:, None], at_bs_lin),
                v2v_se=jnp.where(is_blocked, 0.0, compute_spectral_efficiency(*received_lin)),
                load_bits=load_bits,
                mask=is_on_band,
            )
            is_penalised = is_on_band & active[..., None]
            penalty = compute_interference_cost(self.scenario, received_lin[1], is_penalised)
            return jnp.where(is_allowed, reward - penalty, -jnp.inf)

        per_band = view.incoming_gain_lin, view.uplink_lin, view.bs_gain_lin, view.v2i_signal_lin
        partitions = _solve_partitions(compute_reward, per_band, link_count)
        all_links = jnp.full(drop_count, 2**link_count - 1)
        return partitions.score[-1], partitions.build_allocation(all_links, plan_mw)


class _Partitions(NamedTuple):
    """The tables of the dynamic program."""

    score: Float[Array, "subset drop"]
    """The best score with exactly these links on the bands."""
    band_subset: Int[Array, "band subset drop"]
    """The links on this band, in the best partition of the subset among the bands up to it."""
    plan: Int[Array, "band subset drop"]
    """The band's best plan for exactly these links."""

    def build_allocation(self, subset: Int[Array, " drop"], plan_mw: Array) -> Allocation:
        """Backtrack from `subset`. `plan_mw` is `[link, plan]`."""
        link_bit = 1 << make_index_column(len(plan_mw))[::-1]

        def pop_band(remaining: Array, tables: tuple[Array, Array]) -> tuple[Array, Any]:
            links = take_along_leading_axis(tables[0], remaining)
            plan = take_along_leading_axis(tables[1], links)
            return remaining ^ links, (links & link_bit > 0, plan)

        tables = self.band_subset, self.plan
        _, (is_on_band, plan) = jax.lax.scan(pop_band, subset, tables, reverse=True)
        return Allocation(argmax(is_on_band), sum_leading_axis(plan_mw[:, plan].swapaxes(0, 1)))


def _solve_partitions(
    score_plans: Callable[..., Float[Array, "drop plan"]], per_band: tuple, link_count: int
) -> _Partitions:
    subset = np.arange(2**link_count)
    part = subset[:, None]
    is_contained = (part & subset == part)[..., None]

    def add_band(score: Array, band_inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
        band_score, plan = _find_best_plans(score_plans(*band_inputs).T, link_count)
        total = jnp.where(is_contained, band_score[:, None] + score[part ^ subset], -jnp.inf)
        band_subset = argmax(total)
        return take_along_leading_axis(total, band_subset), (band_subset, plan)

    initial_score = jnp.where(part == 0, jnp.zeros(per_band[0].shape[-1]), -jnp.inf)
    score, tables = jax.lax.scan(add_band, initial_score, per_band)
    return _Partitions(score, *tables)


def _list_plans(link_count: int, option_count: int) -> Int[NDArray, "link plan"]:
    return np.indices([option_count] * link_count).reshape(link_count, -1)


def _compute_received_lin(plan_mw: Array, gain_lin: Array, uplink_lin: Array) -> tuple:
    """Return the signal, and the noise plus interference, on one band, `[link, drop, plan]`.

    The inputs are `[link, plan]`, `[tx, link, drop]` and `[link, drop]`. Plans come last so that
    XLA vectorises over them.
    """
    is_own = jnp.eye(len(plan_mw), dtype=bool)[..., None]
    signal_lin, others_lin = (
        jnp.einsum("trd,tp->rdp", jnp.where(mask, gain_lin, 0.0), plan_mw, precision="highest")
        for mask in (is_own, ~is_own)
    )
    return signal_lin, 1 + uplink_lin[..., None] + others_lin


def _find_best_plans(score: Float[Array, "plan drop"], link_count: int) -> tuple[Array, Array]:
    """Return the best score and its plan for exactly each subset of links, `[subset, drop]`."""
    option_count, drop_count = round(len(score) ** (1 / link_count)), score.shape[-1]
    plan = jnp.broadcast_to(make_index_column(len(score)), score.shape)
    for link in range(link_count):
        # Reduce this link's options to two: absent, and its best level.
        shape = 2**link, option_count, -1, drop_count
        score, plan = (x.reshape(shape).swapaxes(0, 1) for x in (score, plan))
        level = argmax(score[1:])
        score, plan = (
            jnp.stack([x[0], take_along_leading_axis(x[1:], level)], axis=1) for x in (score, plan)
        )
    return score.reshape(-1, drop_count), plan.reshape(-1, drop_count)


def _count_search_values(scenario: Scenario, option_count: int) -> int:
    return scenario.spectrum.bands * option_count**scenario.links.count + 4**scenario.links.count


def _validate_search_size(name: str, scenario: Scenario, options: int, repeats: int = 1) -> None:
    link_count, band_count = scenario.links.count, scenario.spectrum.bands
    term_count = repeats * band_count * (link_count * options**link_count + 4**link_count)
    if term_count > _MAX_TERM_COUNT:
        raise InputError(
            f"{name} would evaluate about 10^{math.log10(term_count):.1f} terms per slot for "
            f"{link_count} links on {band_count} bands; its limit is {_MAX_TERM_COUNT:,}. "
            "Use best-response or solen, which run at any size."
        )
