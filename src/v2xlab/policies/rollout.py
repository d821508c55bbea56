"""The loop that runs a `Policy` in an `Environment` and accumulates its metrics."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from v2xlab.core.errors import InputError
from v2xlab.envs.base import Environment
from v2xlab.envs.drop import Drop
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Policy

Trajectory = TypeVar("Trajectory")


class RolloutStep(NamedTuple):
    """One slot of a rollout, as `select` receives it."""

    state: Any
    """The environment's state at the start of the slot."""
    view: Any
    """The policy's observation."""
    memory: Any
    """The policy's state after its decision."""
    record: Any
    """The slot's `SlotRecord`, without the fields that only metrics and rewards receive."""


class EpisodeMetrics(NamedTuple):
    """The results of one episode."""

    outputs: dict[str, Any]
    """What each metric's `compute` returned, by name. Means in decibels are still linear."""
    is_invalid: Bool[Array, " drop"]
    """Whether the policy ever chose a band or a power that is out of range."""

    def compute_values(self) -> dict[str, Float[Array, " drop"]]:
        """Return one value per drop for each mean, proportion and ratio."""

        def pool(values: Any) -> Array:
            return values.reshape(-1, values.shape[-1]).mean(axis=0)

        return {
            name: pool(x[0]) / jnp.maximum(pool(x[1]), 1e-30) if type(x) is tuple else pool(x)
            for name, x in self.outputs.items()
            if type(x) is tuple or eqx.is_array(x)
        }


def rollout_episode(
    env: Environment,
    policy: Policy,
    drop: Drop,
    select: Callable[[RolloutStep], Trajectory] | None = None,
    *,
    keeps_last_period_only: bool = False,
) -> tuple[EpisodeMetrics, Trajectory]:
    """Run one episode. It is pure, so it can be compiled.

    Args:
        env: The environment.
        policy: The policy. Its state lasts for the whole episode.
        drop: A batch of drops from `env.create_drops`.
        select: Returns the pytree to store for one slot.
        keeps_last_period_only: Whether to store only the slots of the last period.

    Returns:
        The metrics, and the results of `select` stacked along a new first axis of slots.
    """
    metrics, start = env.build_metrics(env.scenario, env.spec), env.init_state(drop)
    shape = env.active(start).shape

    def run_slot(carry: tuple, _: None) -> tuple[tuple, Any]:
        state, memory, metric_states, is_invalid = carry
        view = env.observe(state, policy.view)
        memory, allocation = policy(memory, view, state.policy_rng.fold(state.slot))
        require_shapes(policy, allocation, shape)
        next_state, record = env.simulate_slot(state, allocation)
        metric_states = [x.update(s, record) for x, s in zip(metrics, metric_states, strict=True)]
        step = RolloutStep(state, view, memory, record.strip_context())
        is_invalid |= env.is_invalid(allocation)
        return (next_state, memory, metric_states, is_invalid), select(step) if select else None

    def run_period(carry: tuple, _: None = None) -> tuple[tuple, Any]:
        carry = env.begin_period(carry[0]), *carry[1:]
        return jax.lax.scan(run_slot, carry, length=env.spec.period_slots)

    memory = policy.initial_memory(env.observe(start, policy.view))
    carry: tuple = start, memory, [x.init(*shape) for x in metrics], jnp.zeros(shape, bool)
    if env.spec.period_count == 1:
        carry, trajectory = run_period(carry)
    elif keeps_last_period_only:
        trajectory = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_period, carry)[1])
        carry, trajectory = jax.lax.fori_loop(
            0, env.spec.period_count, lambda _, x: run_period(x[0]), (carry, trajectory)
        )
    else:
        carry, trajectory = jax.lax.scan(run_period, carry, length=env.spec.period_count)
        trajectory = jax.tree.map(lambda x: x.reshape(env.slots, *x.shape[2:]), trajectory)
    *_, metric_states, is_invalid = carry
    outputs: dict[str, Any] = {}
    for metric, state in zip(metrics, metric_states, strict=True):
        outputs |= metric.compute(state)
    return EpisodeMetrics(outputs, is_invalid.any(axis=0)), trajectory


def require_shapes(policy: Policy, allocation: Allocation, shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `allocation` has integer bands and powers of this `shape`."""
    band, power_mw = allocation.band, allocation.power_mw
    if not band.shape == power_mw.shape == shape or not jnp.issubdtype(band.dtype, jnp.integer):
        raise InputError(
            f"{type(policy).__name__} must return integer bands and powers, both shaped "
            f"[link, drop] = {shape}, not {band.dtype} {band.shape} and {power_mw.shape}."
        )
