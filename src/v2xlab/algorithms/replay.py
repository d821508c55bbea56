"""The replay buffer. It holds whole episodes, so that no observation is stored twice."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray


class Episodes(NamedTuple):
    """Trajectories. `reward` has an agent axis only if each agent learns from its own reward."""

    inputs: Float[Array, "episode slot link feature"]
    action: Int[Array, "episode slot agent"]
    reward: Float[Array, "episode slot *agent"]


class Batch(NamedTuple):
    """Sampled transitions, with the batch as the last axis."""

    inputs: Float[Array, "link feature batch"]
    action: Int[Array, "agent batch"]
    reward: Float[Array, "*agent batch"]
    next_inputs: Float[Array, "link feature batch"]
    is_last: Bool[Array, " batch"]
    """Whether the slot ended its episode, in which case `next_inputs` must be ignored."""


class ReplayBuffer(eqx.Module):
    """A ring buffer of episodes."""

    stored: Episodes
    added_count: Int[Array, ""]

    @staticmethod
    def create(layout: Episodes, capacity: int) -> "ReplayBuffer":
        """Return an empty buffer for `capacity` episodes with the shapes of those in `layout`."""
        stored = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape[1:]), x.dtype), layout)
        return ReplayBuffer(stored, jnp.zeros((), jnp.int32))

    def add(self, episodes: Episodes, count: Array | int) -> "ReplayBuffer":
        """Return the buffer with the first `count` of `episodes` in place of the oldest."""
        index, capacity = jnp.arange(len(episodes.reward)), len(self.stored.reward)
        rows = jnp.where(index < count, (self.added_count + index) % capacity, capacity)
        stored = jax.tree.map(
            lambda old, new: old.at[rows].set(new, mode="drop"), self.stored, episodes
        )
        return ReplayBuffer(stored, self.added_count + count)

    def sample(self, key: PRNGKeyArray, size: int) -> Batch:
        """Return `size` transitions, sampled uniformly with replacement."""
        capacity, slots = self.stored.reward.shape[:2]
        index = jax.random.randint(key, (size,), 0, jnp.minimum(self.added_count, capacity) * slots)
        episode, slot = divmod(index, slots)
        next_inputs = self.stored.inputs[episode, jnp.minimum(slot + 1, slots - 1)]
        fields = (*(x[episode, slot] for x in self.stored), next_inputs, slot == slots - 1)
        return Batch(*(jnp.moveaxis(x, 0, -1) for x in fields))
