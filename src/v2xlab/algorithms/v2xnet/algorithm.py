"""Training `v2xnet`, with payloads, miss penalties, priorities and message faults randomised."""

import dataclasses
import enum
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from v2xlab.algorithms.base import Evaluator, Logs, ReportTables
from v2xlab.algorithms.on_policy import scale_payload
from v2xlab.algorithms.ppo import PPO, PolicyTargets
from v2xlab.algorithms.v2xnet import goal
from v2xlab.algorithms.v2xnet.critic import Critic, compute_counterfactual_values
from v2xlab.algorithms.v2xnet.network import Actor
from v2xlab.algorithms.v2xnet.policy import ControlChannel, V2XNetPolicy
from v2xlab.algorithms.v2xnet.reward_weights import HIGH_MISS_PENALTY, MISS_PENALTY_RANGE
from v2xlab.algorithms.v2xnet.settings import MAX_TRAINING_DELAY_SLOTS, V2XNetSettings
from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng, Split, SplitRng
from v2xlab.core.reductions import make_index_column, sum_leading_axis
from v2xlab.core.registry import plugin
from v2xlab.envs.base import Environment
from v2xlab.envs.drop import RngStreamId
from v2xlab.envs.traced import to_traced_scenario
from v2xlab.policies.base import Policy
from v2xlab.policies.rollout import RolloutStep, rollout_episode

_TYPICAL_ADVANTAGE_STD = 3.0
_CALIBRATION_LINK_COUNT = 8000
_MIN_CALIBRATION_DROPS = 32
_MAX_FRONTIER_DROPS = 1000


class _Draw(enum.IntEnum):
    """The indices of a drop's draws in `RngStreamId.TRAINING`."""

    PAYLOAD_FACTOR = 0
    IS_HIGH_PENALTY = 1
    MISS_PENALTY = 2
    HAS_PRIORITY = 3
    PRIORITY_LINKS = 4
    PRIORITY_KIND = 5
    CLASS_WEIGHT = 6
    INTERFERENCE_PENALTY = 7
    IS_IMPAIRED = 8
    IMPAIRMENT_KIND = 9
    DELAY_SLOTS = 10
    LOSS_PROBABILITY = 11


class V2XNetWeights(NamedTuple):
    """The actor that each link runs, and the centralised critic, which only training uses."""

    actor: Actor
    critic: Critic


@plugin("algorithm", "v2xnet")
class V2XNet(PPO):
    """Every link runs the same attention network and exchanges a few quantised bits with its
    neighbours; it is trained by PPO with counterfactual advantages, for any number of links."""

    settings: V2XNetSettings
    settings_class = V2XNetSettings
    defaults: ClassVar = {
        "episodes": 60_000,
        "parallel_episodes": 48,
        "learning_rate": 4e-3,
        "batch_size": 112,
        "validate_every": 12_000,
        "validation_drops": 640,
        "updates_per_round": 6,
        "temperature": (1.0, 0.05),
        "clip": 1.0,
    }
    fine_tuning_defaults: ClassVar = {"episodes": 24_000, "temperature": (0.5, 0.05)}
    inherited_settings = (
        "width",
        "heads",
        "attention",
        "payload_factors",
        "message_values",
        "message_bits",
        "message_rounds",
    )
    required_capability = "link_budget"
    widest_view = "local"
    unsupported_plugins = ("view", "reward")
    keeps_last_checkpoint = True  # A few validation drops cannot rank rare misses.
    pretrained_presets = ("urban", "paper-amarl", "paper-liang", "paper-priority", "highway-games")

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> V2XNetWeights:
        actor_key, critic_key = jax.random.split(key)
        actor = Actor(self.settings, scenario.view, actor_key)
        return V2XNetWeights(actor, Critic(self.settings.width, critic_key))

    def make_policy(self, network: V2XNetWeights, scenario: Scenario) -> V2XNetPolicy:
        return V2XNetPolicy.create(network.actor, to_traced_scenario(scenario), scenario.slots)

    def describe_requirements(self, scenario: Scenario) -> str:
        return scenario.objective_description

    def collect_batches(
        self, env: Environment, network: V2XNetWeights, rng: CounterRng, key: PRNGKeyArray
    ) -> tuple[Logs, Any]:
        drop = env.create_drops(rng)
        policy = V2XNetPolicy.create(network.actor, env.scenario, env.slots)
        env, policy = self._randomise_drops(env, policy, drop.get_rng(RngStreamId.TRAINING))

        def select(step: RolloutStep) -> Any:
            values = compute_counterfactual_values(env, network.critic, policy, step)
            log_probability = jax.nn.log_softmax(step.memory.logits, axis=0)
            probability = jnp.exp(log_probability)
            advantage = values.action_value - sum_leading_axis(probability * values.action_value)
            targets = PolicyTargets(log_probability, probability * advantage, step.view.load > 0)
            std = jnp.sqrt(sum_leading_axis(advantage**2) / len(advantage))
            return step.memory.inputs, targets, std, values

        metrics, (inputs, targets, std, values) = rollout_episode(env, policy, drop, select)
        # Reward weights differ a hundredfold between drops, but one entropy coefficient serves all.
        scale = 1 + std.mean(axis=(0, 1), where=targets.active) / _TYPICAL_ADVANTAGE_STD
        targets = targets._replace(advantage=targets.advantage / scale)
        value_target = self.compute_future_returns(values.incurred, values.expected, 1.0)
        continues = (values.load_se > 0).at[-1].set(False)
        samples = (inputs, targets, (values.context, values.load_se, value_target, continues))
        batches = self.sample_minibatches(samples, targets.active.sum(axis=1), key)
        return metrics.compute_values(), batches

    def compute_loss(self, network: V2XNetWeights, batch: Any, progress: Array) -> Array:
        inputs, targets, critic_batch = batch
        actor_loss = self.compute_policy_loss(network.actor(inputs)[0], targets, progress)
        return actor_loss + network.critic.compute_loss(*critic_batch)

    def prepare_evaluation(
        self, network: V2XNetWeights, evaluator: Evaluator, seed: int
    ) -> tuple[Policy, list[str]]:
        """For a numeric `goal.delivery`, search for the miss penalty on validation drops."""
        scenario, target = evaluator.scenario, evaluator.scenario.goal.delivery
        policy: Any = evaluator.make_policy(network)
        if not scenario.has_delivery_goal or isinstance(target, str):
            return policy, []
        root = CounterRng.from_seed(0, Split.VALIDATION)
        drop_count = max(_CALIBRATION_LINK_COUNT // scenario.links.count, _MIN_CALIBRATION_DROPS)
        measure = _bind_measurement(policy, evaluator, root, drop_count)
        penalty, delivery = goal.search_miss_penalty(measure, target)
        failure = "is out of reach" if delivery.high < target else "is in doubt"
        return policy.with_miss_penalty(penalty), [
            f"The goal of delivering {target:g} {'is met' if delivery.low >= target else failure}: "
            f"{delivery.mean:.4f} [{delivery.low:.4f}, {delivery.high:.4f}] on {drop_count:,} "
            "validation drops."
        ]

    def build_report_tables(
        self, network: Any, evaluator: Evaluator, root: SplitRng, drop_count: int, name: str
    ) -> ReportTables:
        """Return the trade-off of V2I rate against delivery. `price` is the miss penalty."""
        if not evaluator.scenario.has_delivery_goal:
            return {}
        policy, drop_count = evaluator.make_policy(network), min(drop_count, _MAX_FRONTIER_DROPS)
        points = goal.sample_frontier(_bind_measurement(policy, evaluator, root, drop_count))
        rows = [
            {"price": penalty, "metric": metric, **dataclasses.asdict(estimate), "policy": name}
            for penalty, estimates in points.items()
            for metric, estimate in estimates.items()
        ]
        return {"frontier": rows}

    def _randomise_drops(
        self, env: Environment, policy: V2XNetPolicy, rng: CounterRng
    ) -> tuple[Environment, V2XNetPolicy]:
        settings, weights, channel = self.settings, policy.reward_weights, policy.channel
        uniform, log_uniform = rng.uniform, rng.log_uniform
        if env.scenario.has_delivery_goal:
            env = scale_payload(env, log_uniform(_Draw.PAYLOAD_FACTOR, *settings.payload_factors))
            penalty = log_uniform(_Draw.MISS_PENALTY, *MISS_PENALTY_RANGE)
            penalty = jnp.where(uniform(_Draw.IS_HIGH_PENALTY) < 0.5, HIGH_MISS_PENALTY, penalty)
            weights = dataclasses.replace(weights, miss_penalty=penalty)

        has_priority = rng.fold(_Draw.PRIORITY_LINKS).uniform(make_index_column(env.links)) < 0.3
        has_priority &= uniform(_Draw.HAS_PRIORITY) < settings.priority_share
        kind = uniform(_Draw.PRIORITY_KIND)
        weight = jnp.where(has_priority & (kind < 0.6), log_uniform(_Draw.CLASS_WEIGHT, 1, 10), 1.0)
        penalty = log_uniform(_Draw.INTERFERENCE_PENALTY, 1e-6, 1e-2)
        penalty = jnp.where(has_priority & (kind > 0.3), penalty, 0.0)
        weights = dataclasses.replace(
            weights,
            rate=weights.rate * weight,
            delay_penalty=weights.delay_penalty * weight,
            class_weight=weights.class_weight * weight,
            interference_penalty=weights.interference_penalty + penalty,
        )

        is_impaired = uniform(_Draw.IS_IMPAIRED) < settings.impaired_share
        kind, loss_probability = uniform(_Draw.IMPAIRMENT_KIND), uniform(_Draw.LOSS_PROBABILITY)
        delay_slots = 1 + rng.integer(_Draw.DELAY_SLOTS, MAX_TRAINING_DELAY_SLOTS)
        channel = ControlChannel(
            jnp.where(is_impaired & (kind < 0.6), loss_probability, channel.loss_probability),
            jnp.where(is_impaired & (kind > 0.4), delay_slots, channel.delay_slots),
            max(channel.max_delay_slots, MAX_TRAINING_DELAY_SLOTS),
        )
        policy = dataclasses.replace(policy, reward_weights=weights, channel=channel, explores=True)
        return env, policy


def _bind_measurement(policy: Any, evaluator: Evaluator, *drops: Any) -> goal.Measure:
    return lambda penalties: evaluator.measure([*map(policy.with_miss_penalty, penalties)], *drops)
