"""Reward plugins: functions or classes with state, for the team or for each agent."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from v2xlab.core.errors import InputError
from v2xlab.core.registry import find_plugin, trace_plugin
from v2xlab.envs.metrics import match_state


class Reward(abc.ABC):
    """A reward with state. JAX compiles its methods, so they use `jax.numpy`.

    Register a subclass with `@v2xlab.plugin("reward")`, or an instance with
    `v2xlab.plugin("reward", name)(instance)`. The setting `plugins.reward` then selects it.
    A subclass is instantiated anew for each call, so `init` cannot leave attributes for `update`.
    """

    @abc.abstractmethod
    def init(self, agent_count: int, drop_count: int) -> Any:
        """Return the state at the start of an episode, as a pytree of arrays."""

    @abc.abstractmethod
    def update(self, state: Any, record: Any) -> tuple[Any, Array]:
        """Compute the reward of one slot.

        Args:
            state: The result of `init` or of the previous `update`.
            record: The slot's `SlotRecord`: a `PlayedSlot` or a `BroadcastSlot`.

        Returns:
            The next state, with the same shapes and dtypes, and the reward: `[drop]` for the team,
            or `[link, drop]` for each agent. The team reward is then the mean over the agents.
        """


def init_reward_state(name: str, agent_count: int, drop_count: int) -> Any:
    """Return the initial state of the reward plugin `name`, or None if it is a function."""
    with trace_plugin("reward", name):
        reward = _load_reward(name)
        state = reward.init(agent_count, drop_count) if isinstance(reward, Reward) else None
        return jax.tree.map(jnp.asarray, state)


def apply_reward_plugin(name: str, state: Any, record: Any) -> tuple[Any, Any]:
    """Return the plugin's next state, and the `SlotRecord` `record` with the plugin's rewards."""
    subject = f"The reward plugin '{name}'"
    with trace_plugin("reward", name):
        reward = _load_reward(name)
        has_state = isinstance(reward, Reward)
        result = reward.update(state, record) if has_state else (None, reward(record))
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError(f"{subject} must return the pair (state, reward) from update.")
        values = None if result[1] is None else jnp.asarray(result[1], jnp.float32)
    team_shape, agent_shape = record.standard.shape, record.active.shape
    if values is None or values.shape not in (team_shape, agent_shape):
        raise InputError(
            f"{subject} must return {team_shape} for the team or {agent_shape} for each agent, "
            f"not {getattr(values, 'shape', None)}."
        )
    return match_state(subject, state, result[0]), dataclasses.replace(
        record,
        reward=values if values.ndim == 1 else values.mean(axis=0),
        agent_rewards=jnp.atleast_2d(values),
        interference_penalty=jnp.zeros(team_shape),
    )


def _load_reward(name: str) -> Any:
    """Return the plugin as a function or as an instance of `Reward`."""
    code = find_plugin("reward", name)
    if isinstance(code, type) and (not issubclass(code, Reward) or code.__abstractmethods__):
        raise InputError(
            f"The reward plugin '{name}' is a class, so it must extend v2xlab.Reward and define "
            "init and update."
        )
    return code() if isinstance(code, type) else code
