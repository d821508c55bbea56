"""The policy of `v2xnet`: each link's state and network, and the control channel between links."""

import enum
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from v2xlab.algorithms.ppo import sample_actions
from v2xlab.algorithms.v2xnet.features import History, SlotConstants, to_bels
from v2xlab.algorithms.v2xnet.network import Actor, Inputs, compute_power_basis, gather_neighbours
from v2xlab.algorithms.v2xnet.reward_weights import RewardWeights
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import argmax, make_index_column, take_along_leading_axis
from v2xlab.envs.features import add_input_noise
from v2xlab.envs.views import LocalView, PartialView
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Policy, decode_actions


class _Stream(enum.IntEnum):
    EXPLORATION = 0
    MESSAGE_LOSS = 1
    INPUT_NOISE = 2


class ControlChannel(eqx.Module):
    """The loss and delay of messages. The drop axis has length 1 unless training varies them."""

    loss_probability: Float[Array, " drop"]
    delay_slots: Int[Array, " drop"]
    max_delay_slots: int = eqx.field(static=True)


class PolicyState(NamedTuple):
    """What the links carry from slot to slot."""

    history: History
    messages: Float[Array, "age round value band link drop"]
    """The messages of the last slots, newest first."""
    has_sent: Bool[Array, "age link drop"]
    """Which links sent those messages."""
    inputs: Inputs | None = None
    logits: Float[Array, "action link drop"] | None = None
    """The last decision, which only training records."""


class V2XNetPolicy(Policy):
    """All links run `actor`, and exchange its messages over `channel`."""

    actor: Actor
    constants: SlotConstants
    reward_weights: RewardWeights
    channel: ControlChannel
    feature_noise_db: float | str
    view: ViewName = "partial"
    explores: bool = False

    @staticmethod
    def create(actor: Actor, scenario: Scenario, slot_count: int) -> "V2XNetPolicy":
        """Return the greedy policy for a traced `scenario` with episodes of `slot_count` slots."""
        constants = SlotConstants(jnp.float32(slot_count), jnp.float32(scenario.bits_per_se))
        loss_probability, delay = scenario.messages.loss_probability, scenario.messages.delay_slots
        channel = ControlChannel(jnp.full(1, loss_probability), jnp.full(1, delay), delay)
        weights = RewardWeights.from_scenario(scenario)
        noise_db = scenario.feedback.feature_noise_db
        return V2XNetPolicy(actor, constants, weights, channel, noise_db, scenario.view)

    def with_miss_penalty(self, penalty: float) -> "V2XNetPolicy":
        """Return the policy at `penalty`. A higher one trades V2I rate for delivery probability."""
        value = jnp.full(1, penalty, jnp.float32)
        return eqx.tree_at(lambda x: x.reward_weights.miss_penalty, self, value)

    def initial_memory(self, view: PartialView) -> PolicyState:
        age_count, rounds = max(self.channel.max_delay_slots, 1), self.actor.rounds
        value_count = len(rounds[0].message_encoder.bias)
        shape = (age_count, len(rounds), value_count, *view.sensed_lin.shape)
        has_sent = jnp.zeros((age_count, *view.load.shape), bool)
        state = PolicyState(History.create(view), jnp.zeros(shape), has_sent)
        if self.explores:
            return self.make_zero_memory(state, view)._replace(history=state.history)
        return state

    def __call__(
        self, memory: PolicyState, view: PartialView, noise: CounterRng
    ) -> tuple[PolicyState, Allocation]:
        history = memory.history.record_view(view, self.constants)
        inputs = self._compute_inputs(memory._replace(history=history), view, noise)
        (logits, messages), rng = self.actor(inputs), noise.fold(_Stream.EXPLORATION)
        action = sample_actions(logits, rng) if self.explores else argmax(logits)
        allocation = decode_actions(action, view)
        return PolicyState(
            history.record_allocation(allocation, view),
            jnp.concatenate([messages[None], memory.messages[:-1]]),
            jnp.concatenate([view.load[None] > 0, memory.has_sent[:-1]]),
            *((inputs, logits) if self.explores else ()),
        ), allocation

    def _compute_inputs(self, state: PolicyState, view: PartialView, noise: CounterRng) -> Inputs:
        (bands, links, drops), neighbours = view.sensed_lin.shape, view.neighbours
        per_band, per_link = state.history.compute_features(view, self.constants)

        def stack_rows(rows: list[Array], *shape: int) -> Array:
            return jnp.stack([jnp.broadcast_to(row, shape) for row in rows])

        # The per-link features hold the load and the time, so they get no noise.
        exact, rng = stack_rows(per_band, bands, links, drops), noise.fold(_Stream.INPUT_NOISE)
        noisy = add_input_noise(exact.reshape(-1, links, drops), self.feature_noise_db, rng)

        is_delayed, age = self.channel.delay_slots > 0, self.channel.delay_slots - 1
        # A link that has delivered its payload sends no message.
        had_sent = take_along_leading_axis(state.has_sent, age)
        has_sent = jnp.where(is_delayed, had_sent, view.load > 0)
        pair = make_index_column(len(neighbours))[:, None] * links + make_index_column(links)
        is_kept = noise.fold(_Stream.MESSAGE_LOSS).uniform(pair) >= self.channel.loss_probability
        paths = jnp.zeros((len(neighbours), 0, bands, links, drops))
        if isinstance(view, LocalView):
            incoming_lin = view.incoming_gain_lin.swapaxes(0, 1)
            gain_lin = take_along_leading_axis(incoming_lin, neighbours[:, None])
            floor_lin = (1 + view.uplink_lin) / view.levels_mw[0]
            is_receiver = take_along_leading_axis(view.sent_by_receiver, neighbours)[:, None]
            over_floor = jnp.clip(to_bels(gain_lin / floor_lin), -2, 4) / 1.5
            over_own = jnp.clip(to_bels(gain_lin / view.own_gain_lin), -4, 2) / 1.5
            paths = jnp.stack(jnp.broadcast_arrays(over_floor, over_own, is_receiver), axis=1)
        basis = compute_power_basis(view.levels_mw)
        return Inputs(
            per_band=noisy.reshape(exact.shape),
            per_link=stack_rows(per_link + self.reward_weights.compute_features(), links, drops),
            neighbours=neighbours,
            is_received=gather_neighbours(has_sent, neighbours) & is_kept,
            paths=paths,
            is_delayed=jnp.broadcast_to(is_delayed, (drops,)),
            delayed_messages=take_along_leading_axis(state.messages, age),
            power_basis=jnp.broadcast_to(basis[..., None], (*basis.shape, drops)),
        )

    def signalling_bits(self, scenario: Scenario) -> float:
        """Count every link's broadcasts, as if no link delivered its payload and fell silent."""
        links = scenario.links.count
        bits_per_band = sum(len(x.message_encoder.bias) * x.bits for x in self.actor.rounds)
        has_neighbours = min(scenario.messages.neighbours, links - 1) > 0
        return has_neighbours * links * scenario.spectrum.bands * bits_per_band

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        hidden_size = scenario.spectrum.bands * len(self.actor.band_input.bias)
        return super().estimate_values_per_drop(scenario) + 2 * scenario.links.count * hidden_size
