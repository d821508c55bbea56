"""The centralised critic of `v2xnet`, and the counterfactual value of every action of every link.

The critic estimates the probability that a link misses its deadline, and the cost to the uplinks
and to the other links of sending its remaining payload. Only training uses it.

With the other links' actions held fixed, an action's effect on this slot's rates is computed
exactly, and the critic values the remaining payloads. One slot therefore gives an advantage for all
of a link's actions, and not only for the sampled one.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from v2xlab.algorithms.v2xnet.features import History, to_bels
from v2xlab.algorithms.v2xnet.policy import V2XNetPolicy
from v2xlab.core.reductions import (
    PerLink,
    make_index_column,
    max_leading_axis,
    sum_leading_axis,
    sum_other_rows,
    take_along_leading_axis,
)
from v2xlab.envs.base import Environment
from v2xlab.envs.views import FullView
from v2xlab.networks.layers import MLP
from v2xlab.phy.sinr import Allocation, compute_spectral_efficiency
from v2xlab.policies.rollout import RolloutStep

_CONTEXT_FEATURE_COUNT = 17
_TYPICAL_COST = 20.0
_KNOT_COUNT = 3

PerAction = Float[Array, "level band link drop"]
BandMask = Bool[Array, "band link drop"]


class Critic(eqx.Module):
    """A function of `compute_context`, and of the remaining payload in bit/s/Hz after a slot."""

    layers: MLP

    def __init__(self, width: int, key: PRNGKeyArray) -> None:
        self.layers = MLP((_CONTEXT_FEATURE_COUNT + 4, width, width, 2), key)

    def __call__(self, context: Array, load_se: Float[Array, "... link drop"]) -> Array:
        """Return the logit of a miss and the logarithm of the cost, stacked on a new first axis."""
        log_slots_left, log_rate = context[:2]
        log_load = jnp.log(load_se + 0.1)
        # The logarithm of the required rate divided by the typical rate.
        demand = log_load - log_slots_left - log_rate
        own = (log_load - 3, demand, 2 * jnp.tanh(2 * demand + 1), jnp.tanh(log_load - log_rate))
        rows = jnp.broadcast_arrays(*own, log_slots_left - 3, *context[1:])
        logit, log_cost = self.layers(jnp.stack(rows))
        return jnp.stack([3 * logit + 2 * demand - 1, log_cost + 0.5 * (log_load - 3)])

    def predict(self, context: Array, load_se: Array) -> tuple[Array, Array]:
        """Return the probability of a miss, and the cost."""
        logit, log_cost = self(context, load_se)
        return jax.nn.sigmoid(logit), _to_cost(log_cost)

    def compute_loss(self, context: Array, load_se: PerLink, target: Array, mask: Array) -> Array:
        """Return a loss that is least at the mean of `target`, and is relative for large costs."""
        (logit, log_cost), (missed, cost) = self(context, load_se), target
        detached = jax.lax.stop_gradient(log_cost)
        predicted = _to_cost(detached)
        error = jnp.maximum((predicted - cost) / (predicted + _TYPICAL_COST / 3), -10)
        loss = 5 * optax.sigmoid_binary_cross_entropy(logit, missed)
        loss += jnp.abs(error) + error * (log_cost - detached)
        return jnp.where(mask, loss, 0.0).mean()


def compute_context(
    view: FullView, history: History, policy: V2XNetPolicy, best_se: PerLink, clear_se: PerLink
) -> Float[Array, "feature link drop"]:
    """Return the critic's features of each link's channel quality and contention.

    Without them, the critic would take a large remaining payload as evidence of a poor channel.
    `best_se` is the best band's rate in this slot, and `clear_se` is that without V2V interference.
    """
    gains, power_mw, link = view.slow_gains, view.levels_mw[0], jnp.arange(len(best_se))
    own_lin = power_mw * gains.link_to_link[link, link]
    floor_lin = 1 + view.uplink_mw * gains.uplink_to_link
    floor_se = compute_spectral_efficiency(own_lin, floor_lin)
    typical_lin = jnp.exp(history.sensed_slow_ema * jnp.log(10.0))
    typical_se = compute_spectral_efficiency(own_lin, typical_lin)
    min_floor_lin, bands = -max_leading_axis(-floor_lin), len(floor_lin)
    # [other, link, drop]: from 0 to 1, how strongly each link interferes with each other link.
    is_other = (link[:, None] != link)[..., None]
    coupling_lin = jnp.where(view.silences, jnp.inf, power_mw * gains.link_to_link)
    conflict = is_other * (1 - 1 / (1 + jnp.sqrt(coupling_lin / min_floor_lin) / 3))
    slots_left = view.time_left * policy.constants.slot_count - 0.5
    max_typical_se = max_leading_axis(typical_se) + 0.1
    duty_cycle = jnp.minimum(history.load_se / (slots_left * max_typical_se), 1.0)
    rows = [
        jnp.log(slots_left),
        jnp.log(max_typical_se),
        jnp.log(sum_leading_axis(typical_se) / bands + 0.1),
        jnp.log(max_leading_axis(floor_se) + 0.1) - 1,
        jnp.log(sum_leading_axis(floor_se) / bands + 0.1),
        jnp.log1p(best_se) - 1,
        jnp.log1p(clear_se) - 1,
        (to_bels(own_lin) - 4) / 2,
        to_bels(power_mw * gains.link_to_bs) - 2,
        to_bels(view.uplink_mw * sum_leading_axis(gains.uplink_to_bs) / bands) - 3,
        jnp.log1p(sum_leading_axis(conflict * (view.load > 0)[:, None]) * 4 / bands),
        jnp.log1p(sum_leading_axis(conflict * duty_cycle[:, None]) * 8 / bands),
        jnp.log1p(sum_leading_axis(conflict.swapaxes(0, 1) * duty_cycle[:, None]) * 8 / bands),
        jnp.log1p(sum_leading_axis(duty_cycle) * 4 / bands),
        *policy.reward_weights.compute_features(),
    ]
    return jnp.stack([jnp.broadcast_to(row, best_se.shape) for row in rows])


def _to_cost(log_cost: Array) -> Array:
    return _TYPICAL_COST * jnp.exp(jnp.minimum(log_cost, 10))


class CounterfactualValues(NamedTuple):
    """The training data of one slot, for the actor and for the critic."""

    action_value: Float[Array, "action link drop"]
    context: Float[Array, "feature link drop"]
    load_se: PerLink
    """The remaining payload after the slot."""
    incurred: Float[Array, "2 link drop"]
    """Whether the link missed its deadline in this slot, and its cost in this slot."""
    expected: Float[Array, "2 link drop"]
    """The critic's estimate of the same two values, summed over the following slots."""


def compute_counterfactual_values(
    env: Environment, critic: Critic, policy: V2XNetPolicy, step: RolloutStep
) -> CounterfactualValues:
    """Return the values for one slot of a rollout of `policy`, under its reward weights."""
    budget, sent, weights = step.record.budget, step.record.sent, policy.reward_weights
    view = env.observe(step.state, "full", is_exact=True)
    assert isinstance(view, FullView)
    load_se, levels_mw = policy.constants.compute_load_se(view), view.levels_mw[:, None, None, None]
    own_se = compute_spectral_efficiency(levels_mw * view.own_gain_lin, budget.sensed_lin)
    own_se = jnp.where(budget.deaf, 0.0, own_se)

    # The critic is evaluated at a few rates that the link might get in this slot.
    clear_se = max_leading_axis(view.clear_se)
    spacing_se = (jnp.minimum(clear_se, load_se) + 1e-6) / (_KNOT_COUNT - 1)
    knot_load_se = jnp.maximum(load_se - spacing_se * make_index_column(_KNOT_COUNT)[:, None], 0.0)
    best_se = max_leading_axis(own_se[0])
    context = compute_context(view, step.memory.history, policy, best_se, clear_se)
    is_last = step.state.slot == env.slots - 1
    miss, cost = critic.predict(context, knot_load_se)
    miss, cost = jnp.where(is_last, 1.0, miss), jnp.where(is_last, 0.0, cost)
    # Payload that will be delivered still earns its rate reward.
    future_value = weights.rate * knot_load_se * (1 - miss) - cost
    future_value -= weights.miss_penalty * weights.class_weight * env.slots * miss
    future_value *= env.scenario.traffic.has_payload

    def interpolate(knots: Array, rate_se: Array) -> Array:
        position = rate_se / spacing_se
        increments = (
            (knots[n + 1] - knots[n]) * jnp.clip(position - n, 0, 1) for n in range(_KNOT_COUNT - 1)
        )
        return jnp.where(rate_se >= load_se, 0.0, knots[0] + sum(increments))

    def compute_link_value(rate_se: Array, interference_lin: Array) -> Array:
        value = weights.rate * rate_se + interpolate(future_value, rate_se)
        value -= weights.compute_interference_cost(interference_lin)
        return jnp.where(load_se > 0, value, 0.0)

    on_band = make_index_column(len(budget.v2i_se))[:, None] == sent.band
    externality = _compute_v2v_externality(env, step, view, on_band, compute_link_value)
    externality += weights.v2i * _compute_v2i_loss_se(view, sent, on_band)
    is_taken = (levels_mw == sent.power_mw) & on_band
    caused = sum_leading_axis(sum_leading_axis(jnp.where(is_taken, externality, 0.0)))
    slot_cost = jnp.where(load_se > 0, weights.delay_penalty + jnp.maximum(caused, 0.0), 0.0)
    next_load_se = jnp.maximum(load_se - budget.v2v_se, 0.0)
    action_value = compute_link_value(own_se, budget.sensed_lin) - externality
    return CounterfactualValues(
        action_value=action_value.reshape(-1, *load_se.shape),
        context=context,
        load_se=next_load_se,
        incurred=jnp.stack([is_last & (next_load_se > 0), slot_cost]),
        expected=interpolate(jnp.stack([miss * ~is_last, cost], axis=1), budget.v2v_se),
    )


def _compute_v2v_externality(
    env: Environment,
    step: RolloutStep,
    view: FullView,
    on_band: BandMask,
    compute_link_value: Callable[[Array, Array], Array],
) -> PerAction:
    """Return the value that the other links lose by each action, relative to silence.

    The arrays here are `[interferer, victim, drop]`, on the victim's band.
    """
    channel, sent, links = step.state.channel, step.record.sent, env.links
    levels_mw = view.levels_mw[:, None, None, None]
    is_other = ~jnp.eye(links, dtype=bool)[..., None]
    gain_lin = channel.compute_gain_lin(channel.link_to_link, step.state.slot, sent.band[None])
    gain_lin *= is_other
    is_same_band = sent.band[:, None] == sent.band
    arriving_lin = jnp.where(is_same_band, sent.power_mw[:, None] * gain_lin, 0.0)
    uplink_lin = take_along_leading_axis(view.uplink_lin, sent.band)
    floor_lin = 1 + uplink_lin + sum_other_rows(arriving_lin)
    signal_lin = step.record.budget.v2v_signal_lin
    if env.scenario.has_half_duplex_conflicts:
        signal_lin *= sum_other_rows(view.silences * sent.power_mw[:, None]) == 0
    baseline, interfered = (
        compute_link_value(compute_spectral_efficiency(signal_lin, x), x)
        for x in (floor_lin, floor_lin + levels_mw * gain_lin)
    )
    loss = jnp.where(view.silences, 0.0, baseline - interfered)

    # A loop, because XLA would recompute a fused sum for each of its consumers.
    def add_victim(victim: Array, total: PerAction) -> PerAction:
        return total + jnp.where(on_band[:, victim, None], loss[:, None, :, victim], 0.0)

    total = jax.lax.fori_loop(0, links, add_victim, jnp.zeros((len(levels_mw), *on_band.shape)))
    if env.scenario.has_half_duplex_conflicts:
        blocked_value = compute_link_value(0 * baseline, floor_lin)
        half_duplex_loss = jnp.where(view.silences, baseline - blocked_value, 0.0)
        total += (levels_mw > 0) * sum_leading_axis(half_duplex_loss.swapaxes(0, 1))
    return total


def _compute_v2i_loss_se(view: FullView, sent: Allocation, on_band: BandMask) -> PerAction:
    at_station_lin = jnp.where(on_band, sent.power_mw * view.bs_gain_lin, 0.0)
    floor_lin = 1 + sum_other_rows(at_station_lin.swapaxes(0, 1)).swapaxes(0, 1)
    baseline_se, interfered_se = (
        compute_spectral_efficiency(view.v2i_signal_lin[:, None], x)
        for x in (floor_lin, floor_lin + view.levels_mw[:, None, None, None] * view.bs_gain_lin)
    )
    return baseline_se - interfered_se
