"""IPPO (de Witt et al., 2020) and MAPPO (Yu et al., 2022), on one actor for all links."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from pydantic import Field

from v2xlab.algorithms.base import Logs
from v2xlab.algorithms.features import PolicyStream, compute_team_inputs, count_team_inputs
from v2xlab.algorithms.ppo import PPO, PolicyTargets, sample_actions
from v2xlab.algorithms.settings import PPOSettings, Widths
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import argmax, make_index_column
from v2xlab.core.registry import plugin
from v2xlab.envs.base import Environment
from v2xlab.envs.features import Inputs
from v2xlab.envs.spectrum_sharing.rewards import compute_rate_reward
from v2xlab.envs.traced import to_traced
from v2xlab.envs.views import PartialView
from v2xlab.networks.layers import MLP
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Policy, decode_actions
from v2xlab.policies.rollout import RolloutStep, rollout_episode

_TYPICAL_SE = 5.0


class TeamSettings(PPOSettings):
    """The settings of `ippo` and `mappo`."""

    hidden: Widths = Field((64, 64), max_length=8)
    """Widths of the hidden layers of the actor and of the critic."""
    discount: float = Field(0.9, ge=0, le=1)
    """Discount factor per slot."""


class ActorCritic(NamedTuple):
    """The weights that all links share."""

    actor: MLP
    critic: MLP


class _Decision(NamedTuple):
    inputs: Inputs
    logits: Float[Array, "action link drop"]
    action: Int[Array, "link drop"]


class TeamPolicy(Policy):
    """Its state is the last decision, which training records."""

    actor: MLP
    feedback: Feedback
    view_plugin: str
    view: ViewName = "partial"
    explores: bool = False

    def initial_memory(self, view: PartialView) -> _Decision:
        return self.make_zero_memory(None, view)

    def __call__(self, memory: Any, view: PartialView, noise: CounterRng) -> tuple[Any, Allocation]:
        rng, noise_db = noise.fold(PolicyStream.INPUT_NOISE), self.feedback.feature_noise_db
        inputs = compute_team_inputs(view, self.view_plugin, noise_db, rng)
        logits, rng = self.actor(inputs.swapaxes(0, 1)), noise.fold(PolicyStream.EXPLORATION)
        action = sample_actions(logits, rng) if self.explores else argmax(logits)
        return _Decision(inputs, logits, action), decode_actions(action, view)

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        return super().estimate_values_per_drop(scenario) + 64 * scenario.links.count


@plugin("algorithm", "ippo")
class IPPO(PPO):
    """Independent PPO: all links share an actor and a critic, and both use only the link's own
    observation (de Witt et al., 2020)."""

    settings_class = TeamSettings
    defaults: ClassVar = {
        "episodes": 160_000,
        "parallel_episodes": 160,
        "learning_rate": 3e-3,
        "batch_size": 400,
        "validate_every": 16_000,
        "validation_drops": 640,
        "trace_decay": 0.3,
        "temperature": (0.08, 0.005),
    }
    inherited_settings = ("hidden",)
    required_capability = "link_budget"
    default_for = "score"
    has_central_critic: ClassVar[bool] = False

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> ActorCritic:
        (actor_key, critic_key), width = jax.random.split(key), count_team_inputs(scenario)
        critic_width = width * (scenario.links.count if self.has_central_critic else 1)
        return ActorCritic(
            MLP((width, *self.settings.hidden, scenario.action_count), actor_key),
            MLP((critic_width, *self.settings.hidden, 1), critic_key),
        )

    def make_policy(self, network: ActorCritic, scenario: Scenario) -> TeamPolicy:
        feedback = to_traced(scenario.feedback)
        return TeamPolicy(network.actor, feedback, scenario.plugins.view, scenario.view)

    def compute_values(self, network: ActorCritic, inputs: Inputs, reward_count: int) -> Array:
        """Return the critic's values `[link, batch]`, or `[1, batch]` for a central team value.

        With one reward for each link, a central critic receives that link's observation first.
        """
        if self.has_central_critic:
            rotations = jnp.stack([jnp.roll(inputs, -link, 0) for link in range(reward_count)])
            inputs = rotations.reshape(reward_count, -1, inputs.shape[-1])
        return network.critic(inputs.swapaxes(0, 1))[0]

    def collect_batches(
        self, env: Environment, network: ActorCritic, rng: CounterRng, key: PRNGKeyArray
    ) -> tuple[Logs, Any]:
        scenario, discount = env.scenario, self.settings.discount
        policy = dataclasses.replace(self.make_policy(network, scenario), explores=True)

        def select(step: RolloutStep) -> tuple[_Decision, Array, Array, Array]:
            reward = step.record.agent_rewards
            value = self.compute_values(network, step.memory.inputs, len(reward))
            return step.memory, value, reward, step.view.load > 0

        metrics, trajectory = rollout_episode(env, policy, env.create_drops(rng), select)
        decision, value, reward, active = trajectory
        reward = _standardise_rewards(scenario, reward) * max(1 - discount, 0.2)
        next_value = jnp.concatenate([value[1:], jnp.zeros_like(value[:1])])
        value_target = reward + discount * self.compute_future_returns(reward, next_value, discount)
        advantage = jnp.broadcast_to(value_target - value, active.shape)
        advantage -= advantage.mean(where=active)
        advantage /= advantage.std(where=active) + 1e-8
        is_taken = decision.action[:, None] == make_index_column(scenario.action_count)[:, None]
        log_probability = jax.nn.log_softmax(decision.logits, 1)
        targets = PolicyTargets(log_probability, is_taken * advantage[:, None], active)
        # The critic also needs a few samples of the slots after the last delivery.
        weights = jnp.where(active.any(axis=1), 1.0, 0.05)
        samples = decision.inputs, targets, value_target
        return metrics.compute_values(), self.sample_minibatches(samples, weights, key)

    def compute_loss(self, network: ActorCritic, batch: Any, progress: Array) -> Array:
        inputs, targets, value_target = batch
        logits = network.actor(inputs.swapaxes(0, 1))
        value_error = self.compute_values(network, inputs, len(value_target)) - value_target
        return self.compute_policy_loss(logits, targets, progress) + (value_error**2).mean()


@plugin("algorithm", "mappo")
class MAPPO(IPPO):
    """Multi-agent PPO: all links share an actor, and a centralised critic uses every link's
    observation in training (Yu et al., 2022)."""

    has_central_critic = True


def _standardise_rewards(scenario: Scenario, reward: Array) -> Array:
    if scenario.plugins.reward:  # Its scale is known only from samples.
        return (reward - reward.mean()) / (reward.std() + 1e-12)
    # The reward of a slot in which all links have delivered or, without a payload, have good rates.
    ones = jnp.ones((scenario.links.count, 1))
    typical_reward = compute_rate_reward(
        scenario,
        v2i_sum_se=jnp.asarray(_TYPICAL_SE * scenario.spectrum.bands),
        v2v_se=_TYPICAL_SE * ones,
        load_bits=ones * (0.0 if scenario.traffic.has_payload else jnp.inf),
    )
    return reward / jnp.maximum(typical_reward, 1e-6) - 1
