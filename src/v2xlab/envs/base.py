"""The `Environment` protocol: pure functions over a batch of drops, which is the last axis."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.errors import InputError
from v2xlab.core.forking import require_own_backend
from v2xlab.core.random import CounterRng, FixedLayoutKey, SplitRng
from v2xlab.envs.actions import to_allocation
from v2xlab.envs.drop import Drop, RngStreamId, advance_episode, create_drop
from v2xlab.envs.features import Inputs, compute_features, compute_noisy_features
from v2xlab.envs.metrics import MetricGroup, PluginMetric
from v2xlab.envs.records import SlotRecord
from v2xlab.envs.rewards import apply_reward_plugin, init_reward_state
from v2xlab.envs.spec import EnvSpec
from v2xlab.envs.views import PartialView
from v2xlab.mobility.grid import Grid
from v2xlab.mobility.road import Road
from v2xlab.mobility.trace_road import Recording, TraceRoad
from v2xlab.phy.sinr import Allocation, compute_power_levels_mw

_POWER_TOLERANCE = 1.001


class EnvState(eqx.Module):
    """The fields that the state of every task has."""

    drop: Drop
    """The vehicles, their roles and their shadowing."""
    slot: Int[Array, ""]
    """The index of the coming slot in its episode."""
    policy_rng: CounterRng
    """For a policy's own draws. It is independent of the channel and fixed for the episode."""
    reward_state: Any
    """The state of a `Reward` plugin, or None."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transition:
    """The result of `Environment.step`. As a sequence, it has its first six fields."""

    observation: Inputs
    """The features for the coming slot, `[link, feature, drop]`."""
    reward: Float[Array, " drop"]
    """The team reward. It is NaN if an action was out of range."""
    active: Bool[Array, "link drop"]
    """Whether each agent has data to send in the coming slot, so that its action matters."""
    terminated: Bool[Array, ""]
    """Whether a payload's deadline has ended the episode."""
    truncated: Bool[Array, ""]
    """Whether the episode has ended although its traffic would continue."""
    info: dict[str, Array]
    """A few results of the slot in physical units, each `[drop]` or `[link, drop]`."""
    individual_rewards: Float[Array, "link drop"] | None = None
    """The result of a reward plugin that rewards each agent, or None. Read `agent_rewards`."""
    record: Any = None
    """With `step(..., with_record=True)`: the `SlotRecord`, without the fields that only metrics
    and reward plugins receive."""

    @property
    def agent_rewards(self) -> Float[Array, "link drop"]:
        """The reward of each agent. It is `reward`, unless a reward plugin rewards each agent."""
        if self.individual_rewards is None:
            return jnp.broadcast_to(self.reward[..., None, :], self.active.shape)
        return self.individual_rewards

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, field.name) for field in dataclasses.fields(self)[:6])

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]


# Not an `eqx.Module`, whose bound methods `jax.jit` cannot hash.
@dataclasses.dataclass(frozen=True, eq=False)
class Environment(abc.ABC):
    """A task on one scenario. Its methods are pure, for `jax.jit` and `jax.lax.scan`.

    All drops of a batch advance together. Sizes are static, and physical values are traced.
    """

    scenario: Scenario
    """The settings, with floats as arrays."""
    root: SplitRng
    """The generator of the drops that `reset` indexes."""
    recording: Recording | None  # The vehicles' trajectories, if the scenario has a trace.
    population: Int[Array, ""] | None  # The vehicles that exist, if `vehicle_count` has padding.
    vehicle_count: int = dataclasses.field(metadata={"static": True})
    """The length of the vehicle axis."""
    spec: EnvSpec = dataclasses.field(metadata={"static": True})
    """The static properties of the task."""

    # The API reference lists the members that have a docstring. The others are internal.
    @staticmethod
    @abc.abstractmethod
    def build_spec(scenario: Scenario) -> EnvSpec: ...

    @staticmethod
    @abc.abstractmethod
    def _build_task_metrics(scenario: Scenario, spec: EnvSpec) -> list[MetricGroup]: ...

    @classmethod
    def build_metrics(cls, scenario: Scenario, spec: EnvSpec) -> list[MetricGroup]:
        plugins = (PluginMetric(name, scenario, spec) for name in scenario.plugins.metric)
        return [*cls._build_task_metrics(scenario, spec), *plugins]

    @property
    @abc.abstractmethod
    def links(self) -> int:
        """The number of agents."""

    @property
    def action_count(self) -> int:
        """The number of actions of one agent. They are numbered `level * bands + band`."""
        return self.scenario.action_count

    @property
    def slots(self) -> int:
        """The number of steps in an episode."""
        return self.spec.period_slots * self.spec.period_count

    @property
    def levels_mw(self) -> Float[Array, " level"]:
        """The transmit power levels, highest first."""
        return compute_power_levels_mw(self.scenario)

    @property
    def road(self) -> Road:
        if self.recording:
            return TraceRoad(self.scenario, self.recording)
        return Grid(self.scenario, self.population)

    def reset(self, drops: ArrayLike) -> tuple[Any, Inputs]:
        """Start an episode.

        Args:
            drops: The indices of the drops, `[drop]`. With the seed, they fix every random draw.

        Returns:
            The state, and the observation `[link, feature, drop]`.
        """
        require_own_backend()
        return self._begin_episode(self.create_drops(self.root.fold(jnp.atleast_1d(drops))))

    def next_episode(self, start: Any) -> tuple[Any, Inputs]:
        """Like `reset`, for the vehicles and roles of the first state `start`, one deadline later.

        Under broadcast, every period begins by moving the vehicles, so it is two deadlines later.
        """
        require_own_backend()
        return self._begin_episode(self.advance_drops(start.drop))

    def step(
        self, state: Any, actions: ArrayLike | Allocation, *, with_record: bool = False
    ) -> tuple[Any, Transition]:
        """Simulate one slot. It never resets.

        Args:
            state: The state from `reset` or from the previous step.
            actions: Integers `[link, drop]`, numbered `level * bands + band`, or an `Allocation`.
            with_record: Whether to fill `Transition.record`. Under `jax.jit` it must be static.

        Returns:
            The next state and the `Transition`.
        """
        require_own_backend()
        allocation = self._decode_actions(actions, self.active(state).shape)
        state, record = self.simulate_slot(state, allocation)
        if self.spec.period_count > 1:
            is_period_over = state.slot % self.spec.period_slots == 0
            state = jax.lax.cond(is_period_over, self.begin_period, lambda x: x, state)
        is_invalid, is_over = self.is_invalid(allocation).any(axis=0), state.slot >= self.slots
        rewards = jnp.where(is_invalid, jnp.nan, record.agent_rewards)
        return state, Transition(
            observation=self.observation(state),
            reward=jnp.where(is_invalid, jnp.nan, record.reward),
            active=self.active(state),
            terminated=is_over & self.spec.terminates,
            truncated=is_over & (not self.spec.terminates),
            info=self._summarise_slot(record),
            individual_rewards=rewards if len(rewards) > 1 else None,
            record=record.strip_context() if with_record else None,
        )

    def observe(self, state: Any, view: ViewName, *, is_exact: bool = False) -> PartialView:
        """Return the observation at the level `view`, in physical units.

        Args:
            state: The state before the slot that is to be decided.
            view: One of `spec.views`.
            is_exact: Whether to omit the CSI delay and the measurement noise, as for a critic.
        """
        if view not in self.spec.views:
            raise InputError(f"view must be one of {self.spec.views} in this task, not {view!r}.")
        return self._build_view(state, view, is_exact)

    def view(self, state: Any) -> PartialView:
        """Return the observation at the scenario's level, as a `Policy` receives it."""
        return self.observe(state, self.scenario.view)

    @abc.abstractmethod
    def active(self, state: Any) -> Bool[Array, "link drop"]:
        """Return whether each agent has data to send in the coming slot."""

    def observation(self, state: Any) -> Inputs:
        """Return the features of `view(state)`, shaped `[link, feature, drop]`."""
        plugin, noise_db = self.scenario.plugins.view, self.scenario.feedback.feature_noise_db
        rng = state.policy_rng.fold(state.slot)
        return compute_noisy_features(self.view(state), plugin, noise_db, rng)

    def global_state(self, state: Any) -> Float[Array, "value drop"]:
        """Return all agents' exact features at the widest level, for a centralised critic."""
        features = compute_features(self.observe(state, self.spec.views[-1], is_exact=True))
        return features.reshape(-1, features.shape[-1])

    @eqx.filter_jit  # So that policies share one trace.
    def create_drops(self, rng: CounterRng) -> Drop:
        """Return one new drop for each key in `rng`, which is `root.fold(indices)`."""
        if isinstance(rng, FixedLayoutKey):
            layout = self.create_drops(rng.layout)
            return dataclasses.replace(layout, root=CounterRng(rng.low, rng.high))
        return create_drop(self.scenario, self.road, self.vehicle_count, rng)

    def advance_drops(self, drop: Drop) -> Drop:
        return advance_episode(self.scenario, self.road, self.spec.period_slots, drop)

    @eqx.filter_jit
    def init_state(self, drop: Drop) -> Any:
        # `begin_period` must precede the first slot.
        drop_count, limit = len(drop.root.low), self.spec.max_batch_size
        if limit and drop_count > limit:
            raise InputError(f"This scenario simulates {limit} drop at a time; got {drop_count}.")
        name = self.scenario.plugins.reward
        reward_state = init_reward_state(name, self.links, drop_count) if name else None
        common = EnvState(drop, jnp.int32(0), drop.get_rng(RngStreamId.POLICY), reward_state)
        return self._init_task_state(common)

    def begin_period(self, state: Any) -> Any:
        # It updates whatever is constant within a period. `step` calls it under a condition, and a
        # rollout calls it in an outer loop, which is faster.
        return state

    def simulate_slot(self, state: Any, allocation: Allocation) -> tuple[Any, Any]:
        # The part of `step` that a rollout needs. It returns the next state and the `SlotRecord`.
        sent = silence_inactive(allocation, self.active(state))
        next_state, record = self._simulate_task_slot(state, sent)
        if name := self.scenario.plugins.reward:
            reward_state, record = apply_reward_plugin(name, state.reward_state, record)
            next_state = dataclasses.replace(next_state, reward_state=reward_state)
        return next_state, record

    def is_invalid(self, allocation: Allocation) -> Bool[Array, "link drop"]:
        band, power_mw = allocation.band, allocation.power_mw
        is_band = (band >= 0) & (band < self.scenario.spectrum.bands)
        return ~(is_band & (power_mw >= 0) & (power_mw <= _POWER_TOLERANCE * self.levels_mw[0]))

    @abc.abstractmethod
    def _build_view(self, state: Any, view: ViewName, is_exact: bool) -> PartialView: ...

    @abc.abstractmethod
    def _init_task_state(self, common: EnvState) -> EnvState: ...

    @abc.abstractmethod
    def _simulate_task_slot(self, state: Any, sent: Allocation) -> tuple[Any, SlotRecord]: ...

    @abc.abstractmethod
    def _summarise_slot(self, record: Any) -> dict[str, Array]:
        """Return `Transition.info`."""

    def _get_record_fields(self, state: Any, sent: Allocation, reward: Array) -> dict[str, Any]:
        """Return the fields of `SlotRecord` that all tasks fill in the same way."""
        fields = {"slot": state.slot, "active": self.active(state), "scenario": self.scenario}
        rewards = {"standard": reward, "reward": reward, "agent_rewards": reward[None]}
        return fields | rewards | {"sent": sent}

    def _begin_episode(self, drop: Drop) -> tuple[Any, Inputs]:
        state = self.begin_period(self.init_state(drop))
        return state, self.observation(state)

    def _decode_actions(self, actions: ArrayLike | Allocation, shape: tuple) -> Allocation:
        values = jnp.asarray(actions.band if isinstance(actions, Allocation) else actions)
        if values.shape != shape or not jnp.issubdtype(values.dtype, jnp.integer):
            raise InputError(
                f"Actions must be integers shaped [link, drop] = {shape}, not {values.dtype} "
                f"{values.shape}."
            )
        if isinstance(actions, Allocation):
            return actions
        allocation = to_allocation(values, self.scenario.spectrum.bands, self.levels_mw)
        is_valid = (values >= 0) & (values < self.action_count)
        return Allocation(allocation.band, jnp.where(is_valid, allocation.power_mw, jnp.nan))


def silence_inactive(allocation: Allocation, active: Bool[Array, "link drop"]) -> Allocation:
    """Return `allocation` with zero power for the agents that have no data to send."""
    return dataclasses.replace(allocation, power_mw=jnp.where(active, allocation.power_mw, 0.0))
