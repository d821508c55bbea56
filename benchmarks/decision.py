"""Time one link's decision under the pretrained `v2xnet`: from its view to its band and power.

Run it on one core, as in `taskset -c 0 python benchmarks/decision.py`.
"""

import dataclasses
import functools
import os
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import v2xlab
from v2xlab.core.random import CounterRng, Split
from v2xlab.envs.factory import make_environment
from v2xlab.training.policy_sources import build_policy

CALLS = 20_000


def measure_decision_times_us(preset: str) -> np.ndarray:
    """A lone link, fed its own messages in place of each neighbour's, does the same work."""
    scenario = v2xlab.load_scenario(preset, {"links.count": 1})
    env, policy = make_environment(scenario), build_policy(scenario, "v2xnet")
    rng = CounterRng.from_seed(0, Split.TEST).fold(jnp.arange(1))
    view = eqx.filter_jit(lambda x: x.observe(x.reset(x.drop(rng)), policy.view))(env)
    neighbours = jnp.zeros((scenario.messages.neighbours, 1, 1), jnp.int32)
    view = dataclasses.replace(view, neighbours=neighbours)
    # Each array that crosses a call costs microseconds, so everything travels in three.
    (flat_view, unravel_view), (memory, unravel_memory) = map(
        ravel_pytree, (view, policy.initial_memory(view))
    )

    @functools.partial(jax.jit, compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})
    def compute_decision(memory: jax.Array, flat_view: np.ndarray) -> tuple[jax.Array, jax.Array]:
        def run_policy(_: jax.Array, before: tuple) -> tuple[jax.Array, jax.Array]:
            after, allocation = policy(unravel_memory(before[0]), unravel_view(flat_view), rng)
            return ravel_pytree(after)[0], ravel_pytree(allocation)[0]

        # XLA makes one kernel of a small loop. It cannot tell that this one always runs once.
        return jax.lax.fori_loop(0, jnp.int32(flat_view[0] > 0), run_policy, (memory, jnp.zeros(2)))

    flat_view, first = np.asarray(flat_view), memory
    times_us = np.zeros(CALLS)
    for call in range(-100, CALLS):
        start = time.perf_counter()
        memory, allocation = compute_decision(memory, flat_view)
        np.asarray(allocation)
        times_us[call] = 1e6 * (time.perf_counter() - start)
    assert not np.array_equal(memory, first), "The link decided nothing."
    return times_us


if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
    )
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    print("| Weights | Median (µs) | 99th percentile (µs) |\n|---|---|---|")
    for name in ("urban", "paper-liang", "highway-games"):
        median, tail = np.percentile(measure_decision_times_us(name), [50, 99])
        print(f"| `{name}` | {median:.0f} | {tail:.0f} |")
