"""The stateful core of the PettingZoo and Gymnasium wrappers, with NumPy arrays in and out."""

import functools
import json
import secrets
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.config.section import flatten_table, validate_section
from v2xlab.core.errors import InputError, require_range
from v2xlab.core.files import get_file_stamp
from v2xlab.core.fingerprints import scope_traces
from v2xlab.core.forking import require_own_backend
from v2xlab.core.jit import disable_async_dispatch, run_on_cpu
from v2xlab.core.random import Split
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import SplitName, get_env_spec, make_agent_environment, parse_split
from v2xlab.envs.plugin_digests import Digests, refresh_plugins
from v2xlab.envs.wrappers.compiled import CompiledEnvironment, Leaves

RENDER_MODES = ["rgb_array", "ansi"]
# No float32 power gives a built-in feature beyond the first bound.
_FEATURE_BOUND, _PLUGIN_FEATURE_BOUND = 25.0, 1e30
_MAX_VALUE_COUNT = 2**26
_DEVICE_ATTRIBUTES = ("_initial", "_constant", "_variable")

StepOutput = tuple[NDArray, NDArray]
"""A new observation `[drop, link, feature]`, and read-only results `[row, link, drop]`. The rows
are the active mask, the team reward, the entries of `EnvironmentSizes.info_per_link` and, unless
the reward is shared, the agents' rewards. After a reset, all but the first are zero."""


class EnvironmentSizes(NamedTuple):
    """The sizes from which a wrapper builds its spaces."""

    link_count: int
    vehicle_count: int
    slot_count: int
    feature_count: int
    state_size: int
    is_reward_shared: bool
    info_per_link: dict[str, bool]
    """The sorted keys of a step's info, and whether each link has its own value."""


class Stepper:
    """`num_envs` drops of a scenario that advance together. Each reset starts their next episodes.

    Construction and unpickling do not initialise JAX's backend, so the process can still fork.
    """

    def __init__(
        self, scenario: Scenario, split: SplitName, num_envs: int, render_mode: str | None
    ) -> None:
        disable_async_dispatch()
        if render_mode not in (None, *RENDER_MODES):
            raise InputError(f"render_mode must be one of {RENDER_MODES}, not {render_mode!r}.")
        self.scenario, self.spec, self._split = scenario, get_env_spec(scenario), parse_split(split)
        self._plugin_names = [name for _, name in scenario.plugins.selected]
        # A plugin's fingerprint would initialise the backend, so with one the sizes are not cached.
        key = _CacheKey.from_scenario(scenario, self._split, dict.fromkeys(self._plugin_names))
        self.sizes = sizes = _infer_sizes(key)
        values_per_drop = sizes.link_count**2 * scenario.spectrum.bands + sizes.vehicle_count
        max_count = self.spec.max_batch_size or max(_MAX_VALUE_COUNT // values_per_drop, 1)
        require_range("On this scenario, num_envs", num_envs, 1, max_count)
        is_bounded = not scenario.plugins.view and scenario.feedback.input_noise_db == "off"
        self.feature_bound = _FEATURE_BOUND if is_bounded else _PLUGIN_FEATURE_BOUND

        self._num_envs, self._render_mode, self._seed = num_envs, render_mode, secrets.randbits(64)
        self._compiled: CompiledEnvironment | None = None
        self._initial: Leaves = []
        self._constant: Leaves = []
        self._variable: Leaves = []
        self._episode_count, self._remaining_slots = 0, 0

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with NumPy arrays. `_load_compiled` restores what it omits."""
        arrays = {name: jax.device_get(getattr(self, name)) for name in _DEVICE_ATTRIBUTES}
        return vars(self) | arrays | {"_compiled": None, "_source": []}

    def __deepcopy__(self, memo: dict) -> Self:
        # No attribute is modified in place, so copies share the arrays and the compiled functions.
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def get_done_flags(self) -> tuple[bool, bool]:
        """Return whether the episode has terminated, and whether it was truncated."""
        is_over, terminates = not self._remaining_slots, self.spec.terminates
        return is_over and terminates, is_over and not terminates

    def reset(self, seed: int | None) -> StepOutput:
        compiled = self._get_compiled()
        if seed is not None:
            if not isinstance(seed, int | np.integer) or seed < 0:
                raise InputError(f"seed must be one non-negative integer, not {seed!r}.")
            self._seed, self._episode_count = int(seed), 0
            self._source = compiled.build_source(self._seed, self._split)
        batch, episode = divmod(self._episode_count, self.scenario.mobility.episodes_per_drop)
        first_drop = np.uint32(batch * self._num_envs % 2**32)
        self._initial, self._constant, self._variable, table = compiled.begin_episode(
            self._source, first_drop, self._initial if episode else None
        )
        self._episode_count, self._remaining_slots = self._episode_count + 1, self.sizes.slot_count
        self._last_step: tuple[NDArray, NDArray] | None = None
        """The last actions, and the results that preceded them."""
        return self._split_table(table)

    def step(self, actions: NDArray) -> StepOutput:
        """Simulate one slot. `actions` must be int32 `[drop, link]`, and in range."""
        if not self._remaining_slots:
            raise InputError("Call reset() first: the episode is over, or has not begun.")
        *variable, table = self._get_compiled().step(actions, *self._constant, *self._variable)
        last_step = actions, self._results
        output = self._split_table(table)
        self._variable, self._last_step = variable, last_step
        self._remaining_slots -= 1
        return output

    def global_state(self) -> NDArray:
        """Return `Environment.global_state`, shaped `[drop, value]`."""
        return np.asarray(self._get_compiled().global_state(*self._get_leaves())).T.copy()

    @run_on_cpu
    def render(self) -> list[Any] | None:
        """Return one frame for each drop, or None if there is no render mode."""
        if self._render_mode is None:
            return None
        from v2xlab.envs.wrappers.rendering import render_frames  # Matplotlib is slow to import.

        env, state = self._get_compiled().restore_state(*self._get_leaves())
        last_step = self._last_step and (self._last_step[0], self._last_step[1][0].T > 0)
        return render_frames(self._render_mode, self.scenario, self._split, env, state, last_step)

    def _get_compiled(self) -> CompiledEnvironment:
        require_own_backend()
        return self._compiled or self._load_compiled()

    @run_on_cpu
    def _load_compiled(self) -> CompiledEnvironment:
        key = _CacheKey.from_scenario(self.scenario, self._split, refresh_plugins(self.scenario))
        compiled = _compile_environment(key, self._num_envs)
        self._source = compiled.build_source(self._seed, self._split)
        for name in _DEVICE_ATTRIBUTES:
            setattr(self, name, jax.device_put(getattr(self, name)))
        self._compiled = compiled
        return compiled

    def _split_table(self, device_table: Array) -> StepOutput:
        table, feature_count = np.asarray(device_table), self.sizes.feature_count
        if self._plugin_names and not np.isfinite(table).all():
            names = ", ".join(self._plugin_names)
            raise InputError(f"One of these plugins has returned NaN or infinity: {names}.")
        self._results = table[feature_count:]
        return table[:feature_count].T.copy(), self._results

    def _get_leaves(self) -> tuple[Leaves, Leaves]:
        if not self._initial:
            raise InputError("Call reset() first.")
        return self._initial, self._variable


class _CacheKey(NamedTuple):
    """Identifies equal environments, of which RL libraries construct many."""

    settings_json: str
    split: Split
    plugins: tuple
    file_stamps: tuple

    @classmethod
    def from_scenario(cls, scenario: Scenario, split: Split, digests: Digests) -> Self:
        plugins = tuple(digest or object() for digest in digests.values())
        file_stamps = tuple(map(get_file_stamp, scenario.files.values()))
        return cls(scenario.model_dump_json(), split, plugins, file_stamps)

    def parse_scenario(self) -> Scenario:
        return validate_section(Scenario, flatten_table(json.loads(self.settings_json)))


@functools.lru_cache(maxsize=16)
def _infer_sizes(key: _CacheKey) -> EnvironmentSizes:
    """Trace one reset and one step, which also validates the scenario's plugins.

    Abstract evaluation leaves JAX's backend uninitialised. Gymnasium's `AsyncVectorEnv` builds one
    environment to read its spaces, and then forks its workers.
    """
    scenario = key.parse_scenario()
    # The context of `run_on_cpu`, so that the later compilation reuses this tracing.
    with jax.enable_x64(False), jax.default_device("cpu"), scope_traces():
        if scenario.mobility.trace:  # A trace's arrays are cached, so they must be concrete.
            env = run_on_cpu(make_agent_environment)(scenario, 0, key.split)
        else:
            env = eqx.filter_eval_shape(make_agent_environment, scenario, 0, key.split)
        global_state, transition = eqx.filter_eval_shape(_run_first_step, env)
    return EnvironmentSizes(
        link_count=env.links,
        vehicle_count=env.vehicle_count,
        slot_count=env.slots,
        feature_count=transition.observation.shape[1],
        state_size=global_state.shape[0],
        is_reward_shared=transition.individual_rewards is None,
        info_per_link={name: value.ndim > 1 for name, value in transition.info.items()},
    )


def _run_first_step(env: Environment) -> tuple:
    state, _ = env.reset(jnp.zeros(1, jnp.uint32))
    _, transition = env.step(state, jnp.zeros((env.links, 1), jnp.int32))
    return env.global_state(state), transition


@functools.lru_cache(maxsize=16)
def _compile_environment(key: _CacheKey, num_envs: int) -> CompiledEnvironment:
    return CompiledEnvironment(make_agent_environment(key.parse_scenario(), 0, key.split), num_envs)
