"""Meta-training over tasks that differ in payload and speed, and adaptation to one scenario."""

import enum
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from v2xlab.algorithms.base import Evaluator, Logs, require_memory
from v2xlab.algorithms.meta.policy import (
    Decision,
    HybridNetwork,
    MetaPolicy,
    Transitions,
    count_features,
)
from v2xlab.algorithms.meta.settings import MetaSettings
from v2xlab.algorithms.on_policy import OnPolicyAlgorithm, scale_payload
from v2xlab.config.scenario import Scenario
from v2xlab.core.jit import compile_program
from v2xlab.core.random import CounterRng, Split
from v2xlab.core.registry import plugin
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import make_environment
from v2xlab.envs.traced import to_traced
from v2xlab.policies.base import Policy
from v2xlab.policies.rollout import RolloutStep, rollout_episode

_MOMENT_STEP_SIZE = 0.002


class _Stream(enum.IntEnum):
    SPEED_FACTOR = 0
    PAYLOAD_FACTOR = 1
    TASK = 2**31 - 1
    """The parent of the other two. It differs from every `RngStreamId` and every drop index."""


class _Trajectory(NamedTuple):
    decision: Decision
    """With the slot as the first axis."""
    reward: Float[Array, "slot #link drop"]

    def sample(self, drop: Array, key: PRNGKeyArray) -> Transitions:
        """Return a random slot of each drop in `drop[..., sample]`, with all its links."""
        (state, band, power), (slots, links, _) = self.decision, self.decision.band.shape
        slot = jnp.repeat(jax.random.randint(key, drop.shape, 0, slots), links, axis=-1)
        link, drop = jnp.arange(slot.shape[-1]) % links, jnp.repeat(drop, links, axis=-1)
        return Transitions(
            state=state[slot, :, link, drop].swapaxes(-1, -2),
            band=band[slot, link, drop],
            power=power[slot, link, drop],
            reward=self.reward[slot, link % self.reward.shape[1], drop],
            next_state=state[jnp.minimum(slot + 1, slots - 1), :, link, drop].swapaxes(-1, -2),
            is_last=slot == slots - 1,
        )


class MetaWeights(NamedTuple):
    """What a run of `meta-rl` stores. Adaptation needs all of it."""

    networks: HybridNetwork
    target: HybridNetwork
    reward_moments: Float[Array, " 3"]
    """Moving averages of 1, the reward and its square."""

    def update_moments(self, batch: Transitions) -> "MetaWeights":
        """Return the weights with the rewards of `batch` included in `reward_moments`."""
        moments = jnp.stack([1.0, batch.reward.mean(), (batch.reward**2).mean()])
        moments = optax.incremental_update(moments, self.reward_moments, _MOMENT_STEP_SIZE)
        return self._replace(reward_moments=moments)

    def standardise_rewards(self, batch: Transitions) -> Transitions:
        """Return `batch` with its rewards scaled to mean 0 and variance 1 by `reward_moments`."""
        weight, total, squares = jax.lax.stop_gradient(self.reward_moments)
        mean = total / weight
        std = jnp.sqrt(jnp.maximum(squares / weight - mean**2, 1e-6 * mean**2 + 1e-12))
        return batch._replace(reward=(batch.reward - mean) / std)


@plugin("algorithm", "meta-rl")
class MetaRl(OnPolicyAlgorithm):
    """A deep Q-network for the band and DDPG for the power, meta-trained over payloads and speeds
    and adapted to each evaluation scenario (Yuan et al., 2021)."""

    settings: MetaSettings
    settings_class = MetaSettings
    defaults: ClassVar = {
        "episodes": 48_000,
        "parallel_episodes": 64,
        "batch_size": 32,
        "validate_every": 12_000,
    }
    inherited_settings = ("hidden", "payload_factors")
    required_capability = "link_budget"
    required_view = "local"
    unsupported_plugins = ("view",)
    keeps_last_checkpoint = True

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> MetaWeights:
        bands = scenario.spectrum.bands
        feature_count = count_features(bands, scenario.links.count)
        networks = HybridNetwork(feature_count, bands, self.settings.hidden, key)
        return MetaWeights(networks, networks, jnp.zeros(3))

    def make_policy(self, network: MetaWeights, scenario: Scenario) -> MetaPolicy:
        feedback = to_traced(scenario.feedback)
        return MetaPolicy(network.networks, feedback, self.settings.test_epsilon)

    def describe_requirements(self, scenario: Scenario) -> str:
        return f"{scenario.links.count} links and {scenario.spectrum.bands} bands"

    def collect_batches(
        self, env: Environment, network: MetaWeights, rng: CounterRng, key: PRNGKeyArray
    ) -> tuple[Logs, Any]:
        """A batch holds the support `[task, step, ...]`, and the query `[task, ...]`."""
        settings = self.settings
        task_size, batch_count = settings.round_episodes // settings.tasks, settings.inner_steps + 1
        task_rng = jax.tree.map(lambda x: jnp.repeat(x[::task_size], task_size), rng)
        env = self._randomise_tasks(env, task_rng.fold(_Stream.TASK))
        logs, trajectory = self._collect_trajectory(env, network, rng)
        drop_key, slot_key = jax.random.split(key)
        shape = (settings.updates_per_round, settings.tasks, batch_count, settings.batch_size)
        # The support comes from the first half of a task's drops, and the query from the second.
        is_query = jnp.arange(batch_count)[:, None] == batch_count - 1
        first = task_size * jnp.arange(settings.tasks)[:, None, None] + is_query * (task_size // 2)
        drop = first + jax.random.randint(drop_key, shape, 0, task_size // 2)
        batches = trajectory.sample(drop, slot_key)
        support = jax.tree.map(lambda x: x[:, :, :-1], batches)
        return logs, (support, jax.tree.map(lambda x: x[:, :, -1], batches))

    def compute_loss(self, network: MetaWeights, batch: Any, progress: Array) -> Float[Array, ""]:
        updated = network.update_moments(batch[1])

        def compute_task_loss(task: tuple[Transitions, Transitions]) -> Array:
            support, query = map(updated.standardise_rewards, task)
            return network.networks.compute_meta_loss(network.target, support, query, self.settings)

        return jax.vmap(compute_task_loss)(batch).mean()

    def finish_update(self, network: MetaWeights, batch: Any) -> MetaWeights:
        step_size = self.settings.target_rate
        target = optax.incremental_update(network.networks, network.target, step_size)
        return network.update_moments(batch[1])._replace(target=target)

    def prepare_evaluation(
        self, network: MetaWeights, evaluator: Evaluator, seed: int
    ) -> tuple[Policy, list[str]]:
        """Adapt the networks on episodes of the scenario, from the adaptation split."""
        root = CounterRng.from_seed(seed, Split.ADAPTATION)
        env = make_environment(evaluator.scenario, Split.ADAPTATION, root)
        drop_indices = jnp.arange(self.settings.adaptation_episodes)
        program = compile_program(MetaRl._adapt, self, env, network, drop_indices)
        setting_names = ["train.adaptation_steps", "train.adaptation_episodes"]
        require_memory(program.memory_bytes, setting_names)
        return evaluator.make_policy(program.run(drop_indices)), []

    def _adapt(self, env: Environment, weights: MetaWeights, drop_indices: Array) -> MetaWeights:
        settings, key = self.settings, jax.random.key(env.root.bits(_Stream.TASK), impl="rbg")
        _, trajectory = self._collect_trajectory(env, weights, env.root.fold(drop_indices))
        shape = (settings.adaptation_steps, settings.tasks * settings.batch_size)
        samples = trajectory.sample(jnp.resize(drop_indices, shape), key)
        batches = weights.standardise_rewards(samples)
        return weights._replace(networks=weights.networks.adapt(weights.target, batches, settings))

    def _collect_trajectory(
        self, env: Environment, weights: MetaWeights, rng: CounterRng
    ) -> tuple[Logs, _Trajectory]:
        def select(step: RolloutStep) -> _Trajectory:
            return _Trajectory(step.memory, step.record.agent_rewards)

        exploration = self.settings.epsilon, self.settings.power_noise
        policy = MetaPolicy(weights.networks, env.scenario.feedback, *exploration)
        metrics, trajectory = rollout_episode(env, policy, env.create_drops(rng), select)
        return metrics.compute_values(), trajectory

    def _randomise_tasks(self, env: Environment, rng: CounterRng) -> Environment:
        factor = rng.log_uniform(_Stream.SPEED_FACTOR, *self.settings.speed_factors)
        speed_mps = tuple(x * factor for x in env.scenario.mobility.speed_mps)
        env = eqx.tree_at(lambda x: x.scenario.mobility.speed_mps, env, speed_mps)
        if not env.scenario.traffic.has_payload:
            return env
        factor = rng.log_uniform(_Stream.PAYLOAD_FACTOR, *self.settings.payload_factors)
        return scale_payload(env, factor)
