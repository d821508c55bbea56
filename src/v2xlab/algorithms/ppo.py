"""Proximal policy optimisation (Schulman et al., 2017) over discrete actions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from v2xlab.algorithms.on_policy import OnPolicyAlgorithm
from v2xlab.algorithms.settings import PPOSettings
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import argmax

PerAction = Float[Array, "action link batch"]


class PolicyTargets(NamedTuple):
    """Behaviour log-probabilities, advantages and the active mask for the PPO loss."""

    log_probability: PerAction
    """Of each action, under the policy that collected the data."""
    advantage: PerAction
    """Times the action's weight: one-hot for a sampled action, or its probability if the advantage
    of every action is known."""
    active: Bool[Array, "link batch"]
    """Whether the agent's action had any effect."""


class PPO(OnPolicyAlgorithm):
    """An on-policy algorithm with PPO's clipped loss, lambda-returns and minibatch sampling.

    A subclass builds its `collect_batches` and `compute_loss` from these methods.
    """

    settings_class = PPOSettings

    def compute_policy_loss(self, logits: PerAction, targets: PolicyTargets, progress: Any) -> Any:
        """Return the clipped surrogate loss (Eq. 7) minus the entropy bonus, as a scalar."""
        clip, advantage = self.settings.clip, targets.advantage
        log_probability = jax.nn.log_softmax(logits, axis=0)
        ratio = jnp.exp(jnp.minimum(log_probability - targets.log_probability, 10))
        surrogate = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
        entropy = -jnp.exp(log_probability) * log_probability
        objective = surrogate + self.settings.compute_entropy_coefficient(progress) * entropy
        return -jnp.where(targets.active, objective, 0.0).sum(axis=0).mean()

    def compute_future_returns(self, reward: Array, next_value: Array, discount: float) -> Array:
        """Return, for each slot, the lambda-return from the following slot onward.

        Args:
            reward: The rewards, `[slot, ...]`.
            next_value: The critic's estimate of the return after each slot, `[slot, ...]`.
            discount: The discount factor per slot.
        """

        def step_back(future: Array, slot: tuple[Array, Array]) -> tuple[Array, Array]:
            reward, value = slot
            bootstrap = value + self.settings.trace_decay * (future - value)
            return reward + discount * bootstrap, future

        final = jnp.zeros_like(next_value[0])
        return jax.lax.scan(step_back, final, (reward, next_value), reverse=True)[1]

    def sample_minibatches(
        self, samples: Any, weights: Float[Array, "slot drop"], key: PRNGKeyArray
    ) -> Any:
        """Return minibatches `[update, ..., batch]` from a pytree of arrays `[slot, ..., drop]`.

        Each pair of a slot and a drop is sampled in proportion to its entry in `weights`.
        """
        shape = (self.settings.updates_per_round, self.settings.batch_size)
        index = jax.random.choice(key, weights.size, shape, p=weights.ravel().astype(jnp.float32))
        slot, drop = divmod(index, weights.shape[1])
        return jax.tree.map(lambda x: jnp.moveaxis(x[slot, ..., drop], 1, -1), samples)


def sample_actions(logits: PerAction, rng: CounterRng) -> Int[Array, "link batch"]:
    """Sample from the softmax of `logits` over the first axis, by the Gumbel-max method."""
    action_count, link_count, _ = logits.shape
    index = jnp.arange(action_count * link_count).reshape(action_count, link_count, 1)
    return argmax(logits - jnp.log(-jnp.log(rng.uniform(index))))
