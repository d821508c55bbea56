"""Simulation of several policies on the same drops, in bounded memory and on every core."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.core.jit import Program, compile_program, is_cpu_backend, map_in_threads
from v2xlab.core.random import SplitRng
from v2xlab.envs.base import Environment
from v2xlab.envs.drop import Drop
from v2xlab.envs.factory import list_metric_specs, make_environment
from v2xlab.envs.metrics import BinIndices, MetricSpec
from v2xlab.evaluation.accumulator import MetricAccumulator, pool_drop_values
from v2xlab.evaluation.close_passes import UNWEIGHTED, ClosePassSample
from v2xlab.policies.base import Policy
from v2xlab.policies.numpy_policy import PythonPolicy, bind_python_policy
from v2xlab.policies.rollout import EpisodeMetrics, rollout_episode

MAX_DROP_BYTES = 2 * 2**30

# Each size divides the next, so that only a policy's last batch is padded. The large ones are not
# powers of two, whose rows would fall on the same cache sets and cost a third of the speed.
_BATCH_SIZES = (1, 2, 4, 8, 16, 80, 160, 320, 640)
_GPU_BATCH_SIZES = (*_BATCH_SIZES, *(640 << n for n in range(1, 9)))
# A batch should fit a core's cache, yet fill its vector registers. Many links fill them alone.
_CACHED_VALUE_COUNT = 2**16
_MIN_VECTORISED_DROPS = 80
_MIN_VECTORISED_LINKS = 96
_MAX_VALUE_COUNT = 2**24
# Larger batches shrink if they can, and otherwise run one at a time. On a GPU all batches do.
_LARGE_BATCH_BYTES = 2**29
_LARGE_BATCH_LOCK = threading.Lock()


def measure_policies(
    scenario: Scenario,
    policies: Sequence[tuple[str, Policy]],
    root: SplitRng,
    drop_count: int,
    *,
    episode_count: int,
    close_passes: ClosePassSample = UNWEIGHTED,
    on_progress: Callable[[int], None] = lambda drop_count: None,
) -> list[MetricAccumulator]:
    """Simulate every policy on the same drops.

    Args:
        scenario: The settings.
        policies: Pairs of a name, which error messages use, and a policy.
        root: The generator of the drops.
        drop_count: The number of drops. Each is one sample.
        episode_count: The consecutive episodes of a drop that its sample averages.
        close_passes: Further drops, and the weights, for heavy-tailed metrics.
        on_progress: Called with the number of drops in each finished batch.

    Returns:
        One accumulator for each policy.
    """
    env, specs = make_environment(scenario, root.split, root), list_metric_specs(scenario)
    bin_count = max((x.bin_count for x in specs.values() if x.estimator == "quantile"), default=0)

    def compile_policy(pair: tuple[str, Policy]) -> tuple[int, Program]:
        batch_size = choose_batch_size(scenario, env, pair[1], drop_count, bin_count)
        return _compile_batch(env, *pair, episode_count, batch_size)

    batch_sizes, programs = zip(*map_in_threads(compile_policy, policies), strict=True)
    block_size = max(batch_sizes)

    def run_batch(policy_index: int, drop_index: NDArray) -> tuple[int, NDArray, dict[str, Any]]:
        name, policy = policies[policy_index]
        program, count = programs[policy_index], len(drop_index)
        padded_index = np.pad(drop_index, (0, batch_sizes[policy_index] - count), mode="edge")
        is_exclusive = program.memory_bytes > _LARGE_BATCH_BYTES or not is_cpu_backend()
        with bind_python_policy(policy), _LARGE_BATCH_LOCK if is_exclusive else nullcontext():
            episode, counts = jax.device_get(program.run(np.append(padded_index, np.uint32(count))))
        if episode.is_invalid[:count].any():
            raise InputError(
                f"In drop {drop_index[episode.is_invalid.argmax()]}, '{name}' chose a band outside "
                f"0 to {scenario.spectrum.bands - 1}, or a power that is NaN, negative or above "
                "power.v2v_max_dbm."
            )
        outputs = jax.tree.map(lambda x: x[..., :count], episode.outputs)
        _validate_plugin_results(scenario, specs, name, outputs)
        return policy_index, drop_index, outputs | counts

    def iter_tasks() -> Iterator[Callable[[], tuple]]:
        task: Callable[[], tuple]
        for drop_index in (range(drop_count), close_passes.added_index):
            for first in range(0, len(drop_index), block_size):
                block = np.asarray(drop_index[first : first + block_size], np.uint32)
                for index, size in enumerate(batch_sizes):
                    for start in range(0, len(block), size):
                        task = functools.partial(run_batch, index, block[start : start + size])
                        if isinstance(policies[index][1], PythonPolicy):
                            # Here and in order, so that a policy with its own RNG is repeatable.
                            task = functools.partial(tuple, task())
                        yield task

    sampling = drop_count, len(close_passes.added_index), close_passes.covers_tail
    accumulators = [MetricAccumulator(specs, *sampling) for _ in policies]
    for policy_index, drop_index, outputs in map_in_threads(operator.call, iter_tasks()):
        weights = close_passes.get_weights(drop_index)
        accumulators[policy_index].add_batch(drop_index, outputs, weights)
        on_progress(len(drop_index))
    return accumulators


def choose_batch_size(
    scenario: Scenario, env: Environment, policy: Policy, drop_count: int, bin_count: int = 0
) -> int:
    """Return the fastest number of drops per batch. `bin_count` is that of a link's histogram."""
    if env.links >= _MIN_VECTORISED_LINKS and is_cpu_backend():
        return 1
    work = env.links * (env.links + scenario.spectrum.bands)
    work += policy.estimate_values_per_drop(scenario)
    value_count = work + env.vehicle_count + env.links * bin_count
    limits = [2 * drop_count, env.spec.max_batch_size or math.inf, _MAX_VALUE_COUNT // value_count]
    if is_cpu_backend():
        limits.append(max(_CACHED_VALUE_COUNT // work, _MIN_VECTORISED_DROPS))
    return _round_batch_size(min(limits))


def _round_batch_size(max_size: float) -> int:
    sizes = _BATCH_SIZES if is_cpu_backend() else _GPU_BATCH_SIZES
    return max((size for size in sizes if size <= max_size), default=1)


def _compile_batch(
    env: Environment, name: str, policy: Policy, episode_count: int, batch_size: int
) -> tuple[int, Program]:
    """Return a batch size that fits in memory, and the program that simulates such a batch."""
    while True:
        request = np.zeros(batch_size + 1, np.uint32)
        program = compile_program(_simulate_batch, env, policy, episode_count, request)
        if program.memory_bytes <= _LARGE_BATCH_BYTES or batch_size == 1:
            break
        batch_size = _round_batch_size(batch_size * _LARGE_BATCH_BYTES / program.memory_bytes)
    if program.memory_bytes > MAX_DROP_BYTES:
        raise InputError(
            f"One drop under '{name}' needs {program.memory_bytes / 2**30:.1f} GiB; the limit is "
            f"{MAX_DROP_BYTES / 2**30:.0f} GiB. Lower spectrum.bands or {env.spec.size_setting}."
        )
    return batch_size, program


def _simulate_batch(
    env: Environment, policy: Policy, episode_count: int, request: Array
) -> tuple[EpisodeMetrics, dict[str, Array]]:
    """Return the mean over each drop's episodes, and the pooled counts.

    `request` holds the drops' indices, padded to the batch size, and then their number.
    """
    drop_index, count = request[:-1], request[-1]
    is_counted = jnp.int32(jnp.arange(len(drop_index), dtype=jnp.uint32) < count)

    def run_episode(drop: Drop) -> tuple[EpisodeMetrics, dict[str, Array]]:
        episode, _ = rollout_episode(env, policy, drop)
        counts = {
            name: jnp.zeros(x.bin_count, jnp.int32).at[x.index].add(is_counted)
            for name, x in episode.outputs.items()
            if isinstance(x, BinIndices)
        }
        outputs = {name: x for name, x in episode.outputs.items() if name not in counts}
        return episode._replace(outputs=outputs), counts

    drop = env.create_drops(env.root.fold(drop_index))
    if episode_count == 1:
        return run_episode(drop)

    def add_episode(_: Array, carry: tuple) -> tuple:
        drop, sums = carry
        return env.advance_drops(drop), jax.tree.map(jnp.add, sums, run_episode(drop))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_episode, drop))
    _, (sums, counts) = jax.lax.fori_loop(0, episode_count, add_episode, (drop, zeros))
    return sums._replace(outputs=jax.tree.map(lambda x: x / episode_count, sums.outputs)), counts


def _validate_plugin_results(
    scenario: Scenario, specs: dict[str, MetricSpec], policy_name: str, outputs: dict[str, Any]
) -> None:
    plugins = [name for _, name in scenario.plugins.selected]
    for name, output in outputs.items() if plugins else ():
        subject = f"The metric '{name}' of '{policy_name}'"
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(output)):
            raise InputError(
                f"{subject} is not finite. One of these plugins has returned NaN or infinity: "
                f"{', '.join(plugins)}."
            )
        if name in scenario.plugins.metric and (spec := specs[name]).is_paired:
            low, high = (10 ** (x / 10) if spec.is_db else x for x in spec.value_range)
            values = pool_drop_values(output)
            is_valid = np.isclose(values, values.clip(low, high), 1e-4, 1e-6, equal_nan=True)
            if not is_valid.all():
                raise InputError(
                    f"{subject} must be from {low:g} to {high:g}, as its value_range or estimator "
                    f"requires; one drop has {values[is_valid.argmin()]:g}."
                )
