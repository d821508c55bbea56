"""`v2xnet-bs`: links feed back a few values, and the base station maximises a learned score.

The network scores a joint action as a sum over links plus an interaction term for each band.
Training fits that score to the environment's reward for many joint actions of the same slot.
"""

import dataclasses
import enum
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from pydantic import Field

from v2xlab.algorithms.base import Logs
from v2xlab.algorithms.features import FeedbackStream, list_received_powers_lin, standardise_powers
from v2xlab.algorithms.joint_score import INTERACTION_TERM_COUNT, JointScore
from v2xlab.algorithms.on_policy import OnPolicyAlgorithm
from v2xlab.algorithms.settings import EntropySettings
from v2xlab.algorithms.v2xnet.reward_weights import RewardWeights
from v2xlab.channel.gains import Gains
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import (
    argmax,
    make_index_column,
    sum_leading_axis,
    take_along_leading_axis,
)
from v2xlab.core.registry import plugin
from v2xlab.envs.base import Environment
from v2xlab.envs.drop import advance_to_random_time
from v2xlab.envs.features import add_input_noise
from v2xlab.envs.spectrum_sharing import rewards
from v2xlab.envs.traced import to_traced
from v2xlab.envs.views import FullView, LocalView
from v2xlab.networks.layers import MLP, DeepSetLayer, Linear, quantise_uniformly
from v2xlab.phy.sinr import Allocation, compute_link_budget, find_half_duplex_blocked
from v2xlab.policies.base import BITS_PER_VALUE, Policy, count_choice_bits, decode_actions

_LAYER_COUNT = 3
_REGRET_SCALE = 10.0
# With a finite payload, the probability that a link of a training slot has already delivered.
_DELIVERED_PROBABILITY = 0.3

PerLink = Float[Array, "feature link batch"]
NoisyInputs = tuple[PerLink, PerLink]
"""Each link's observation, and the factors by which noise scales its feedback."""


class _Stream(enum.IntEnum):
    INPUT_NOISE = 0
    CANDIDATES = 1
    TRAINING = 2**31 - 1
    """The parent of the other two. It differs from every `RngStreamId`."""
    CANDIDATE_ACTIONS = 0
    """A child of `CANDIDATES`."""


class StationSettings(EntropySettings):
    """The settings of `v2xnet-bs`."""

    feedback_values: int = Field(3, ge=1, le=256)
    """Values that each link feeds back in a slot."""
    width: int = Field(64, ge=2, le=1024)
    """Width of the network's hidden vectors."""
    candidates: int = Field(256, ge=2, le=16_384)
    """Joint actions that training scores in each slot: all, or this many near the policy's."""

    memory_settings = ("parallel_episodes", "batch_size", "candidates")


class SideInformation(eqx.Module):
    """The constants that the vehicles and the base station both know without signalling."""

    features: Float[Array, "feature link 1"]
    """Each link's priority, and the band with its index, whose uplink its vehicle may send."""
    bits: int | str = eqx.field(static=True)

    def __init__(self, scenario: Scenario) -> None:
        one_hot = jnp.arange(scenario.links.count) == make_index_column(scenario.spectrum.bands)
        priority = jnp.stack(RewardWeights.from_scenario(scenario).compute_features()[1:])
        self.features = jnp.concatenate([one_hot[..., None], priority])
        self.bits = scenario.feedback.bits

    def append_to(self, values: PerLink) -> PerLink:
        """Return `values`, followed by these features."""
        shape = (*self.features.shape[:2], values.shape[-1])
        return jnp.concatenate([values, jnp.broadcast_to(self.features, shape)])


class StationNetwork(eqx.Module):
    """All links share the encoder, and the decoder is equivariant, so it fits any link count."""

    encoder: MLP
    embed: Linear
    layers: list[DeepSetLayer]
    head: Linear

    def encode(self, side: SideInformation, observation: PerLink) -> PerLink:
        """Return each link's feedback. This is the vehicles' part."""
        feedback = jnp.tanh(self.encoder(side.append_to(observation)))
        return feedback if isinstance(side.bits, str) else quantise_uniformly(feedback, side.bits)

    def decode(self, side: SideInformation, feedback: PerLink) -> JointScore:
        """Return the score of joint actions. This is the base station's part."""
        hidden = jax.nn.relu(self.embed(side.append_to(3 * feedback)))
        for layer in self.layers:
            hidden = layer(hidden)
        shape = (1 + INTERACTION_TERM_COUNT, -1, len(side.features) - 2, *hidden.shape[1:])
        terms = self.head(hidden).reshape(shape)
        # With this scale, one link's effect on a band's squared sum is the same at any link count.
        return JointScore(3 * terms[0], terms[1:] * (2 / math.sqrt(hidden.shape[1])))

    def __call__(self, side: SideInformation, inputs: NoisyInputs) -> JointScore:
        observation, factors = inputs
        return self.decode(side, self.encode(side, observation) * factors)


class StationPolicy(Policy):
    """It implements `SplitInferencePolicy`."""

    network: StationNetwork
    side: SideInformation
    feedback: Feedback
    view = "local"

    def __call__(self, memory: None, view: LocalView, noise: CounterRng) -> tuple[None, Allocation]:
        score = self.network(self.side, self.compute_inputs(view, noise))
        return None, decode_actions(score.search(), view)

    def compute_inputs(self, view: LocalView, noise: CounterRng) -> NoisyInputs:
        """Return the network's inputs under the scenario's input noise and feedback noise."""
        ones = jnp.ones((len(self.network.encoder.layers[-1].bias), *view.load.shape))
        rng, noise_db = noise.fold(FeedbackStream.FEATURES), self.feedback.feature_noise_db
        return (
            add_input_noise(_observe_view(view), noise_db, rng, jnp.s_[-2:]),
            add_input_noise(ones, self.feedback.noise_db, noise.fold(FeedbackStream.FEEDBACK)),
        )

    def encode_feedback(self, view: LocalView) -> Float[Array, "link value drop"]:
        return self.network.encode(self.side, _observe_view(view)).swapaxes(0, 1)

    def select_actions_from_feedback(
        self, feedback: Float[Array, "link value drop"]
    ) -> Int[Array, "link drop"]:
        return self.network.decode(self.side, feedback.swapaxes(0, 1)).search()

    def signalling_bits(self, scenario: Scenario) -> float:
        """Each link sends its feedback, and receives its band and power level."""
        bits = BITS_PER_VALUE if isinstance(self.feedback.bits, str) else self.feedback.bits
        feedback_bits = len(self.network.encoder.layers[-1].bias) * bits
        return scenario.links.count * (feedback_bits + count_choice_bits(scenario.action_count))

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        width = len(self.network.embed.bias)
        return super().estimate_values_per_drop(scenario) + 2 * scenario.links.count * width


@plugin("algorithm", "v2xnet-bs")
class V2XNetStation(OnPolicyAlgorithm):
    """Links feed back a few learned values, and the base station searches a learned score of their
    joint bands and powers, for any number of links."""

    settings: StationSettings
    settings_class = StationSettings
    defaults: ClassVar = {
        "episodes": 2_048_000,
        "parallel_episodes": 4096,
        "learning_rate": 5e-3,
        "batch_size": 128,
        "validate_every": 512_000,
        "validation_drops": 16,
        "temperature": (0.5, 0.03),
    }
    inherited_settings = ("width", "feedback_values")
    required_capability = "link_budget"
    required_view = "local"
    unsupported_plugins = ("view", "reward")
    keeps_last_checkpoint = True  # A few validation drops cannot rank rare close passes.
    pretrained_presets = ("paper-priority",)

    @classmethod
    def is_pretrained_default_for(cls, scenario: Scenario) -> bool:
        """Its observation has no deadline, so it is not a baseline for a finite payload."""
        return super().is_pretrained_default_for(scenario) and not scenario.traffic.has_payload

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> StationNetwork:
        keys, bands = jax.random.split(key, 3 + _LAYER_COUNT), scenario.spectrum.bands
        width, value_count = self.settings.width, self.settings.feedback_values
        side_count, observation_count = bands + 2, 4 * (bands + 1) + bands + 2
        return StationNetwork(
            encoder=MLP((observation_count + side_count, width, width, value_count), keys[0], 0.3),
            embed=Linear(value_count + side_count, width, keys[1], 3.0),
            layers=[DeepSetLayer(width, layer_key) for layer_key in keys[3:]],
            head=Linear(width, (1 + INTERACTION_TERM_COUNT) * scenario.action_count, keys[2], 0.05),
        )

    def make_policy(self, network: StationNetwork, scenario: Scenario) -> StationPolicy:
        return StationPolicy(network, SideInformation(scenario), to_traced(scenario.feedback))

    def describe_requirements(self, scenario: Scenario) -> str:
        level_count = len(scenario.power.v2v_backoff_db)
        return f"{scenario.spectrum.bands} bands and {level_count} power levels"

    def collect_batches(
        self, env: Environment, network: StationNetwork, rng: CounterRng, key: PRNGKeyArray
    ) -> tuple[Logs, Any]:
        """Sample one slot of each drop, because a decision does not affect later slots."""
        policy = self.make_policy(network, env.scenario)
        size = min(self.settings.batch_size, len(rng.low))
        stacked = jax.tree.map(lambda x: x[: len(x) // size * size].reshape(-1, size), rng)
        reward, batches = jax.lax.map(lambda x: self._collect_batch(env, policy, x), stacked)
        side, inputs, actions, _ = jax.tree.map(lambda x: x[0], batches)
        greedy = argmax(network(side, inputs)(actions))
        return {"objective": take_along_leading_axis(reward[0], greedy)}, batches

    def compute_loss(self, network: StationNetwork, batch: Any, progress: Array) -> Array:
        """Return the expected regret of a softmax over the candidates, minus an entropy bonus."""
        side, inputs, actions, regret = batch
        log_probability = jax.nn.log_softmax(network(side, inputs)(actions), axis=0)
        cost = regret + self.settings.compute_entropy_coefficient(progress) * log_probability
        return (jnp.exp(log_probability) * cost).sum(0).mean()

    def _collect_batch(self, env: Environment, policy: StationPolicy, rng: CounterRng) -> Any:
        scenario = env.scenario
        state = env.init_state(advance_to_random_time(scenario, env.road, env.create_drops(rng)))
        rng = rng.fold(_Stream.TRAINING)
        if scenario.traffic.has_payload:
            is_active = rng.uniform(make_index_column(env.links)) > _DELIVERED_PROBABILITY
            state = dataclasses.replace(state, load_bits=state.load_bits * is_active)
        exact = reported = env.observe(state, "full")
        if scenario.feedback.delay_slots or not isinstance(scenario.feedback.reading_noise_db, str):
            exact = env.observe(state, "full", is_exact=True)
        assert isinstance(exact, FullView) and isinstance(reported, FullView)
        inputs = policy.compute_inputs(reported, rng.fold(_Stream.INPUT_NOISE))
        actions = self._sample_candidates(env, policy, inputs, rng.fold(_Stream.CANDIDATES))
        reward = jax.vmap(lambda action: _compute_reward(scenario, exact, action))(actions)
        reward_unit = rewards.RewardCoefficients.from_scenario(scenario).unit
        regret = (reward.max(axis=0) - reward) / reward_unit
        # Logarithmic once large, or one close pass would outweigh many batches.
        regret = _REGRET_SCALE * jnp.log1p(regret / _REGRET_SCALE)
        return reward, (policy.side, inputs, actions, regret)

    def _sample_candidates(
        self, env: Environment, policy: StationPolicy, inputs: NoisyInputs, rng: CounterRng
    ) -> Int[Array, "candidate link #batch"]:
        links, action_count, count = env.links, env.action_count, self.settings.candidates
        if action_count**links <= count:
            return jnp.asarray(np.indices([action_count] * links).reshape(links, -1).T[..., None])
        index = jnp.arange(count * links).reshape(count, links, 1)
        # The first is the policy's own action. The others resample about one to three links.
        mean_changes = jnp.linspace(1, 3, count).at[0].set(0)[:, None, None]
        random_action = rng.fold(_Stream.CANDIDATE_ACTIONS).integer(index, action_count)
        greedy_action = policy.network(policy.side, inputs).search()
        return jnp.where(rng.uniform(index) * links < mean_changes, random_action, greedy_action)


def _observe_view(view: LocalView) -> PerLink:
    receiver_transmits = view.sent_by_receiver.any(axis=0)
    rows = [*standardise_powers(list_received_powers_lin(view)[1:]), jnp.log1p(view.clear_se)]
    return jnp.concatenate([*rows, jnp.stack([view.load > 0, receiver_transmits])])


def _compute_reward(scenario: Scenario, view: FullView, action: Int[Array, "link batch"]) -> Array:
    allocation, active = decode_actions(action, view), view.load > 0
    sent = Allocation(jnp.broadcast_to(allocation.band, active.shape), allocation.power_mw * active)
    gains = Gains(
        link_to_link=take_along_leading_axis(view.incoming_gain_lin, allocation.band[:, None]),
        link_to_bs=take_along_leading_axis(view.bs_gain_lin, allocation.band),
        uplink_to_link=view.uplink_lin,
        uplink_to_bs=view.v2i_signal_lin,
    )
    is_blocked = find_half_duplex_blocked(view.silences, sent.power_mw)
    budget = compute_link_budget(gains, sent, jnp.ones(()), is_blocked)
    reward = rewards.compute_rate_reward(
        scenario,
        v2i_sum_se=sum_leading_axis(budget.v2i_se),
        v2v_se=budget.v2v_se,
        load_bits=jnp.where(active, jnp.inf, 0.0),
    )
    return reward - rewards.compute_interference_cost(scenario, budget.v2v_interference_lin, active)
