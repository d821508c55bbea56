"""Deep Q-learning for any `QNetwork` (AMARL's Algorithm 1 and Eq. 23-27)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from v2xlab.algorithms.base import Algorithm, Logs, TrainStep, trace_training
from v2xlab.algorithms.q_network import QNetwork, QPolicy
from v2xlab.algorithms.replay import Batch, Episodes, ReplayBuffer
from v2xlab.algorithms.settings import DQNSettings
from v2xlab.config.scenario import Scenario
from v2xlab.core.reductions import argmax, take_along_leading_axis
from v2xlab.envs.base import Environment
from v2xlab.envs.drop import Drop
from v2xlab.envs.views import make_dummy_view
from v2xlab.policies.heuristics import Random
from v2xlab.policies.rollout import EpisodeMetrics, RolloutStep, rollout_episode

_CALIBRATION_DROP_COUNT = 64
_MICROBATCH_SIZE = 500


class Learner(eqx.Module):
    """The networks and the optimiser: the part of DQN that is independent of the environment."""

    network: QNetwork
    target: QNetwork
    optimiser_state: Any
    update_count: Int[Array, ""]
    average: QNetwork | None
    """The moving average of `network`, if `train.weight_averaging` is set."""

    @staticmethod
    def create(settings: DQNSettings, network: QNetwork) -> "Learner":
        """Return the learner before its first update."""
        optimiser_state = _make_optimiser(settings).init(network)
        average = network if settings.weight_averaging else None
        return Learner(network, network, optimiser_state, jnp.zeros((), jnp.int32), average)

    def update(self, settings: DQNSettings, batch: Batch) -> tuple["Learner", Float[Array, ""]]:
        """Return the learner after one gradient step (Eq. 24-27), and the agents' mean loss."""
        compute_gradient = functools.partial(self._compute_gradient, settings)
        loss, gradient = _average_microbatches(compute_gradient, batch)
        updates, optimiser_state = _make_optimiser(settings).update(gradient, self.optimiser_state)
        network = optax.apply_updates(self.network, updates).update_statistics(batch.inputs)
        update_count, average = self.update_count + 1, self.average
        if average is not None:
            # An unweighted mean at first, so that the initial weights do not bias the average.
            step_size = jnp.maximum(1 - settings.weight_averaging, 1 / update_count)
            average = optax.incremental_update(network, average, step_size)
        target = optax.periodic_update(network, self.target, update_count, settings.target_period)
        return Learner(network, target, optimiser_state, update_count, average), loss

    def _compute_gradient(self, settings: DQNSettings, batch: Batch) -> tuple[Array, QNetwork]:
        next_values = self.target(batch.next_inputs).swapaxes(0, 1)
        ranking = self.network(batch.next_inputs).swapaxes(0, 1) if settings.double else next_values
        best = take_along_leading_axis(next_values, argmax(ranking))
        bootstrap = jnp.where(batch.is_last, 0.0, self.target.team_value(best, batch.next_inputs))
        td_target = batch.reward + settings.discount * bootstrap

        def compute_loss(network: QNetwork) -> Array:
            values = network(batch.inputs)
            is_taken = batch.action[:, None] == jnp.arange(values.shape[1])[:, None]
            taken_values = jnp.where(is_taken, values, 0.0).sum(axis=1)
            td_error = td_target - network.team_value(taken_values, batch.inputs)
            if settings.huber_delta == "off":
                return 0.5 * (td_error**2).mean(axis=1).sum()
            return optax.huber_loss(td_error, delta=settings.huber_delta).mean(axis=1).sum()

        loss, gradient = jax.value_and_grad(compute_loss)(self.network)
        return loss / len(td_target), gradient


class DQNState(NamedTuple):
    """The training state of `DQN`. It needs no PRNG key, because draws are indexed by episode."""

    learner: Learner
    replay: ReplayBuffer
    drop: Drop
    """The drops of the next round."""
    reward_mean: Float[Array, ""]
    reward_std: Float[Array, ""]
    """The moments of the reward under the random policy, by which rewards are standardised."""


class DQN(Algorithm):
    """Deep Q-learning with replay and a target network.

    A subclass defines `init_network`, which returns a `QNetwork`. If a reward plugin gives a reward
    for each link and `QNetwork.team_value` has a row for each link, then each agent learns from its
    own reward. Otherwise all learn from the mean.
    """

    settings: DQNSettings
    settings_class = DQNSettings
    inherited_settings: ClassVar[tuple[str, ...]] = ("hidden",)
    required_capability = "link_budget"

    def init_state(self, env: Environment, network: QNetwork, key: PRNGKeyArray) -> DQNState:
        settings = self.settings
        drop = env.create_drops(env.root.fold(jnp.arange(_CALIBRATION_DROP_COUNT)))
        _, layout = eqx.filter_eval_shape(self._collect_episodes, env, network, drop, 1.0, 0.0)

        def select_reward(step: RolloutStep) -> Array:
            reward = step.record.agent_rewards if layout.reward.ndim == 3 else step.record.reward
            # Without the priority penalty, whose heavy tail would set the scale.
            return reward + step.record.interference_penalty

        _, reward = rollout_episode(env, Random(), drop, select_reward)
        return DQNState(
            learner=Learner.create(settings, network),
            replay=ReplayBuffer.create(layout, min(settings.replay_episodes, settings.episodes)),
            drop=env.create_drops(env.root.fold(jnp.arange(settings.round_episodes))),
            reward_mean=reward.mean(),
            reward_std=jnp.where(reward.std() > 0, reward.std(), 1.0),
        )

    def train_step(self, env: Environment, state: DQNState, step: TrainStep) -> tuple[Any, Logs]:
        settings, episode = self.settings, step.drop_indices
        annealed = jnp.minimum(episode / (settings.anneal_share * settings.episodes), 1.0)
        epsilon = 1 + (settings.final_epsilon - 1) * annealed
        metrics, episodes = self._collect_episodes(
            env, state.learner.network, state.drop, epsilon, episode / settings.episodes
        )
        reward = (episodes.reward - state.reward_mean) * (settings.reward_scale / state.reward_std)
        replay = state.replay.add(episodes._replace(reward=reward), step.episode_count)

        def update_once(learner: Learner, key: PRNGKeyArray) -> tuple[Learner, Array]:
            return learner.update(settings, replay.sample(key, settings.batch_size))

        def update_for_episode(index: Array, carry: tuple[Learner, Array]) -> tuple[Learner, Array]:
            key = jax.random.fold_in(step.run_key, step.first_episode + index)
            keys = jax.random.split(key, settings.updates_per_episode)
            learner, losses = jax.lax.scan(update_once, carry[0], keys)
            return learner, carry[1].at[index].set(losses.mean())

        carry = state.learner, jnp.zeros(len(episode))
        learner, loss = jax.lax.fori_loop(0, step.episode_count, update_for_episode, carry)
        drop = self._compute_next_drop(env, state.drop, replay.added_count)
        logs = {"epsilon": epsilon, "loss": loss} | metrics.compute_values()
        return state._replace(learner=learner, replay=replay, drop=drop), logs

    def make_policy(self, network: QNetwork, scenario: Scenario) -> QPolicy:
        return network.policy(scenario, scenario.view)

    def get_network(self, state: DQNState) -> QNetwork:
        return state.learner.network if state.learner.average is None else state.learner.average

    def _collect_episodes(
        self, env: Environment, network: QNetwork, drop: Drop, epsilon: Any, progress: Any
    ) -> tuple[EpisodeMetrics, Episodes]:
        def select(step: RolloutStep) -> Episodes:
            inputs, rewards = step.memory.inputs, step.record.agent_rewards
            is_per_agent = len(rewards) > 1 and len(rewards) == len(
                jax.eval_shape(_compute_greedy_values, network, inputs)
            )
            reward = rewards if is_per_agent else step.record.reward
            return Episodes(inputs, step.memory.action, reward)

        policy = self.make_policy(network, env.scenario)
        policy = dataclasses.replace(policy, epsilon=epsilon, progress=progress)
        metrics, trajectory = rollout_episode(env, policy, drop, select)
        return metrics, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), trajectory)

    def _compute_next_drop(self, env: Environment, drop: Drop, episode_count: Array) -> Drop:
        size, interval = self.settings.round_episodes, self.settings.validate_every
        # A round ends early at a checkpoint.
        checkpoint_count, remainder = divmod(episode_count, interval)
        round_count = checkpoint_count * -(-interval // size) - (-remainder // size)
        period = env.scenario.mobility.episodes_per_drop
        drop_round, age = divmod(round_count, period)

        def create_drops() -> Drop:
            return env.create_drops(env.root.fold(drop_round * size + jnp.arange(size)))

        if period == 1:  # The mobility model takes seconds to compile.
            return create_drops()
        return jax.lax.cond(age == 0, create_drops, lambda: env.advance_drops(drop))


@functools.cache
def wrap_q_network(network_class: Any) -> type[DQN]:
    """Return the algorithm that trains a `QNetwork` class that a user has registered."""

    class PluginDQN(DQN):
        description = getattr(network_class, "description", "DQN with a Q-network from a plugin.")
        defaults: ClassVar = getattr(network_class, "defaults", {})

        def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> QNetwork:
            return network_class(scenario, self.settings, key)

    trace_training.register(PluginDQN, _trace_q_network)
    return PluginDQN


def _trace_q_network(algorithm: DQN, env: Environment, key: PRNGKeyArray) -> Any:
    """Only the network is the user's code, and it traces much faster than a whole step."""
    network, fraction = algorithm.init_network(env.scenario, key), jax.random.uniform(key, (1,))
    policy = algorithm.make_policy(network, env.scenario)
    policy = dataclasses.replace(policy, epsilon=fraction, progress=fraction)
    view, rng = make_dummy_view(env.scenario, policy.view), env.root.fold(jnp.arange(1))
    memory, allocation = policy(policy.initial_memory(view), view, rng)
    gradient = jax.grad(lambda x: _compute_greedy_values(x, memory.inputs).sum())(network)
    values = _compute_greedy_values(network, memory.inputs)
    return memory, allocation, values, gradient, network.update_statistics(memory.inputs)


def _compute_greedy_values(network: QNetwork, inputs: Array) -> Float[Array, "agent batch"]:
    return network.team_value(network(inputs).max(axis=1), inputs)


def _average_microbatches(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """Split a large batch into equal parts, whose activations fit the processor's cache."""
    size = len(batch.is_last)
    count = max((n for n in range(1, size // _MICROBATCH_SIZE + 1) if size % n == 0), default=1)
    if count == 1:
        return function(batch)
    microbatches = jax.tree.map(lambda x: jnp.stack(jnp.split(x, count, axis=-1)), batch)
    zeros = optax.tree.zeros_like(jax.eval_shape(function, batch))

    def accumulate(mean: Any, microbatch: Batch) -> tuple[Any, None]:
        return optax.tree.add_scale(mean, 1 / count, function(microbatch)), None

    return jax.lax.scan(accumulate, zeros, microbatches)[0]


def _make_optimiser(settings: DQNSettings) -> optax.GradientTransformation:
    rate, decay, epsilon = settings.learning_rate, settings.rms_decay, settings.rms_epsilon
    if settings.optimiser == "adam":
        return optax.adam(rate, b1=settings.momentum, b2=decay, eps=0.0, eps_root=epsilon)
    return optax.rmsprop(rate, decay=decay, eps=epsilon, momentum=settings.momentum)
