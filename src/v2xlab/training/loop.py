"""The compiled loop over `Algorithm.train_step`, for any algorithm. It does no I/O."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from numpy.typing import NDArray

from v2xlab.algorithms.base import Algorithm, Logs, TrainStep, require_memory
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS
from v2xlab.core.errors import InputError
from v2xlab.core.jit import Program, compile_program, jit_filtered
from v2xlab.core.random import CounterRng, FixedLayoutRng, Split
from v2xlab.core.registry import trace_plugin
from v2xlab.core.units import to_db
from v2xlab.envs.base import Environment
from v2xlab.envs.factory import list_metric_specs, make_environment
from v2xlab.training.checkpoints import is_array_leaf
from v2xlab.training.run_config import RunConfig

_STATE_KEY_STREAM = 1


class TrainingLoop:
    """The pure part of one run. Creating it allocates no state and compiles nothing.

    Attributes:
        algorithm: The algorithm, with the run's settings.
        layout: The training state, with a `jax.ShapeDtypeStruct` in place of each array.
        network_layout: The same for the weights in that state.
    """

    def __init__(self, config: RunConfig) -> None:
        self._name, self.algorithm = config.algorithm, config.build_algorithm()
        settings, scenario = config.settings, config.training_scenario
        root = CounterRng.from_seed(config.seed, Split.TRAIN)
        if settings.fixed_layout_count:
            root = FixedLayoutRng.from_root(root, config.seed, settings.fixed_layout_count)
        scenarios = settings.list_scenarios(scenario)
        self._envs = [make_environment(x, Split.TRAIN, root) for x in scenarios]
        self._specs = list_metric_specs(scenario)
        # The default generator takes seconds longer to compile on a CPU.
        init_key, self._run_key = jax.random.split(jax.random.key(config.seed, impl="rbg"))
        self._init_arguments = self.algorithm, self._envs[0], init_key
        with self._explain_tracing_errors():
            self.layout = eqx.filter_eval_shape(_init_state, *self._init_arguments, None)
            self.network_layout = self.algorithm.get_network(self.layout)
            eqx.filter_eval_shape(config.make_policy, self.network_layout, scenario)  # As a check.
        arrays = filter(is_array_leaf, jax.tree.leaves(self.layout))
        _require_memory(self.algorithm, self._envs[0], sum(map(_count_bytes, arrays)))

    @functools.cached_property
    def programs(self) -> list[Program]:
        """The compiled loop of each training scenario. One that is too large is refused."""
        settings, programs = self.algorithm.settings, []
        # Several scenarios alternate from step to step, so each call makes only one step.
        episodes = min(settings.validate_every, settings.episodes) if len(self._envs) == 1 else 1
        self._steps_per_call = -(-episodes // settings.round_episodes)
        arrays, static = eqx.partition(self.layout, is_array_leaf)
        for env in self._envs:
            constants = self.algorithm, env, self._run_key, static, self._steps_per_call
            with self._explain_tracing_errors():
                carry = arrays, np.int32(0), np.int32(0)
                programs.append(compile_program(_run_steps, *constants, carry, donate=True))
            _require_memory(self.algorithm, env, programs[-1].memory_bytes)
        return programs

    def init_state(self, network: Any = None) -> Any:
        """Return the state before the first step, with the weights `network` or random ones."""
        leaves = jax.tree.leaves(_init_state_compiled(*self._init_arguments, network))
        # A static field may hold a new closure in each trace. The programs expect the layout's.
        return jax.tree.unflatten(jax.tree.structure(self.layout), leaves)

    def run_episodes(self, state: Any, first: int, end: int) -> tuple[Any, dict[str, NDArray]]:
        """Train from episode `first` up to `end`. The arrays of `state` are donated.

        Returns:
            The next state, and the columns of the log. The first is `episode`: the number of
            episodes that are complete at each row.
        """
        programs, size, parts = self.programs, self.algorithm.settings.round_episodes, []
        arrays, static = eqx.partition(state, eqx.is_array)
        bounds = [*range(first, end, size * self._steps_per_call), end]
        for index, (start, stop) in enumerate(itertools.pairwise(bounds), start=first // size):
            program = programs[index % len(programs)]
            (arrays, *_), logs = program.run((arrays, np.int32(start), np.int32(stop)))
            parts.append(logs)
        logs = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        stride = 1 if any(x.ndim == 2 for x in logs.values()) else size
        columns = {"episode": np.array([*range(first + stride, end, stride), end])}
        paired_metrics = [name for name, x in self._specs.items() if x.is_paired and name in logs]
        for name in [*sorted(logs.keys() - self._specs.keys()), *paired_metrics]:
            repeat_count = size // stride if logs[name].ndim == 1 else 1
            values = logs[name].repeat(repeat_count)[: len(columns["episode"])]
            is_db = name in self._specs and self._specs[name].is_db
            columns[name] = np.asarray(to_db(values)) if is_db else values
        return eqx.combine(arrays, static), columns

    def _explain_tracing_errors(self) -> AbstractContextManager:
        is_builtin = self._name in BUILTIN_ALGORITHMS
        return nullcontext() if is_builtin else trace_plugin("algorithm", self._name)


def _init_state(algorithm: Algorithm, env: Environment, key: Array, network: Any) -> Any:
    network = algorithm.init_network(env.scenario, key) if network is None else network
    state = algorithm.init_state(env, network, jax.random.fold_in(key, _STATE_KEY_STREAM))
    rule = f"get_network of {type(algorithm).__name__} must match init_network"
    _require_same_layout(network, algorithm.get_network(state), f"{rule}: network")
    return state


_init_state_compiled = jit_filtered(_init_state)


def _run_steps(
    algorithm: Algorithm, env: Environment, key: Array, static: Any, max_steps: int, carry: tuple
) -> tuple[tuple, Logs]:
    """Return `carry` after the episodes from `first` to `end`, and the logs, `[max_steps, ...]`."""
    (arrays, first, end), size = carry, algorithm.settings.round_episodes

    @jax.jit  # So that it is traced once, for the shapes of its logs and for the loop.
    def run_step(arrays: Any, start: Array) -> tuple[Any, Logs]:
        episode_count = jnp.minimum(end - start, size) if size > 1 else 1
        state, step = eqx.combine(arrays, static), (algorithm.settings, key, start, episode_count)
        result = algorithm.train_step(env, state, TrainStep.create(*step))
        _check_step_result(f"train_step of {type(algorithm).__name__}", result, state, size)
        logs = {name: jnp.asarray(x, jnp.float32) for name, x in result[1].items()}
        return eqx.filter(result[0], eqx.is_array), logs

    def run_logged_step(index: Array, carry: tuple[Any, Logs]) -> tuple[Any, Logs]:
        arrays, logs = run_step(carry[0], first + index * size)
        return arrays, jax.tree.map(lambda rows, x: rows.at[index].set(x), carry[1], logs)

    traced = run_step.trace(arrays, first)
    # This lower bound refuses most oversized runs without the compilation that measures them.
    jaxpr, _ = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    _require_memory(algorithm, env, max(_iter_buffer_bytes(jaxpr), default=0))
    rows = jax.tree.map(lambda x: jnp.zeros((max_steps, *x.shape)), traced.out_info[1])
    arrays, rows = jax.lax.fori_loop(0, -((first - end) // size), run_logged_step, (arrays, rows))
    return (arrays, first, end), rows


def _iter_buffer_bytes(jaxpr: Jaxpr) -> Iterator[int]:
    """Yield the size of each result of a scan or a matrix product, which XLA does not fuse away."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("scan", "dot_general"):
            yield from (_count_bytes(x.aval) for x in equation.outvars)
        for inner in jaxprs_in_params(equation.params):
            yield from _iter_buffer_bytes(inner)


def _count_bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize


def _require_memory(algorithm: Algorithm, env: Environment, needed_bytes: int) -> None:
    names = [f"train.{name}" for name in algorithm.settings.memory_settings]
    require_memory(needed_bytes, [*names, env.spec.size_setting])


def _check_step_result(subject: str, result: Any, state: Any, drop_count: int) -> None:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(f"{subject} must return the pair (state, logs), where logs is a dict.")
    for name, value in result[1].items():
        is_valid = eqx.is_array_like(value) and jnp.shape(value) in ((), (drop_count,))
        if not is_valid or name == "episode" or not isinstance(name, str):
            raise InputError(
                f"{subject} logs {name!r} = {eqx.tree_pformat(value)}. A value must be shaped () "
                f"or ({drop_count},), and its name must be a string other than 'episode'."
            )
    rule = f"{subject} must keep the shapes and dtypes of its state, and can update only arrays"
    _require_same_layout(state, result[0], f"{rule}: state")


def _require_same_layout(expected: Any, actual: Any, message_prefix: str) -> None:
    before, after = _describe_leaves(expected), _describe_leaves(actual)
    for path in before | after:
        if (old := before.get(path)) != (new := after.get(path)):
            raise InputError(f"{message_prefix}{path} was {old}; got {new}.")


def _describe_leaves(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" if eqx.is_array(x) else x
        for path, x in jax.tree.leaves_with_path(tree)
    }
