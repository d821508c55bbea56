"""The priority scheme's update step against the machine's rate of matrix products."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from timing import print_header, print_row

from v2xlab.algorithms.dqn import Learner
from v2xlab.algorithms.replay import Episodes, ReplayBuffer
from v2xlab.core.jit import jit_filtered
from v2xlab.training.api import make_run_config

SIDE = 2048
UPDATES = 40
REPEATS = 5


def measure_median_s(function: Callable[[], object]) -> float:
    times_s = []
    for _ in range(1 + REPEATS):
        start_s = time.perf_counter()
        jax.block_until_ready(function())
        times_s.append(time.perf_counter() - start_s)
    return float(np.median(times_s[1:]))


def measure_update() -> tuple[int, float]:
    run_config = make_run_config("priority-dqn", "paper-priority", None, 0, None)
    settings, key = run_config.settings, jax.random.key(0, impl="rbg")
    network = run_config.build_algorithm().init_network(run_config.training_scenario, key)
    shape = (100, 1000)
    episodes = Episodes(
        jax.random.uniform(key, (*shape, 4, 13)),
        jax.random.randint(key, (*shape, 1), 0, 256),
        jax.random.normal(key, shape),
    )
    replay = ReplayBuffer.create(episodes, shape[0]).add(episodes, shape[0])

    @jit_filtered
    def run_updates(learner: Learner, replay: ReplayBuffer) -> Learner:
        return jax.lax.scan(
            lambda learner, key: learner.update(settings, replay.sample(key, settings.batch_size)),
            learner,
            jax.random.split(key, UPDATES),
        )[0]

    learner = Learner.create(settings, network)
    # Forward, the target's forward, and two products backward: each is 2 operations a weight.
    flops = 8 * settings.batch_size * sum(each.size for each in network.station.layers.weights)
    return flops, measure_median_s(lambda: run_updates(learner, replay)) / UPDATES


def main() -> None:
    flops, update_s = measure_update()
    square = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    on_device, product = jnp.asarray(square), jax.jit(jnp.matmul)
    rates = {
        "Update step": flops / update_s,
        f"JAX, {SIDE} x {SIDE}": 2
        * SIDE**3
        / measure_median_s(lambda: product(on_device, on_device)),
        f"NumPy, {SIDE} x {SIDE}": 2 * SIDE**3 / measure_median_s(lambda: square @ square),
    }
    print_header("Work", "GFLOP/s", "Update step's share")
    for name, rate in rates.items():
        print_row(name, f"{rate / 1e9:.0f}", f"{rates['Update step'] / rate:.0%}")
    print(f"\nOne update takes {1000 * update_s:.1f} ms.")


if __name__ == "__main__":
    main()
