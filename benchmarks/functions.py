"""The Python functions that programs call in a loop: the first call, and each one after it."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from timing import print_header, print_row

import v2xlab

RUNS = Path(__file__).parents[1] / "tests" / "data"
SLOT = {"positions_m": [[0, 0], [100, 0], [0, 50]], "link_tx": [0], "link_rx": [1], "band": [0]}


def make_sweep_call(key: str, value: Callable[[int], object]) -> Callable[[int], object]:
    options = {"drops": 130, "progress": False}
    return lambda n: v2xlab.evaluate(["random", "v2xnet"], overrides={key: value(n)}, **options)


def make_decision_call(slots: int) -> Callable[[int], object]:
    vehicles, station = v2xlab.halves(RUNS / "run_format_2")
    loss_db = np.full((slots, 4), 90.0)
    measured = {"interference_dbm": -loss_db, "loss_to_bs_db": loss_db, "own_loss_db": loss_db}
    return lambda _: station([vehicle(**measured) for vehicle in vehicles])


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compiled.append(name.endswith("backend_compile_duration"))
    )
    calls = {
        "`load_scenario`": lambda n: v2xlab.load_scenario(
            "paper-liang", {"links.count": 1 + n % 4}
        ),
        "`open_run`": lambda _: v2xlab.open_run(RUNS / "run_format_1"),
        "`budget`": lambda n: v2xlab.budget(SLOT | {"power_dbm": [n % 20], "uplink_tx": [2]}),
        "`halves`, one slot": make_decision_call(1),
        "`halves`, 10,000 slots": make_decision_call(10_000),
        "`evaluate`, along the payload": make_sweep_call(
            "traffic.payload_bytes", lambda n: 40_000 + n
        ),
        "`evaluate`, along the power": make_sweep_call("power.v2v_max_dbm", lambda n: 20 + n),
        "`evaluate`, along the speed": make_sweep_call(
            "mobility.speed_mps", lambda n: [10 + n] * 2
        ),
    }
    print_header("Function", "First call (s)", "Later calls (ms)", "Compiled in those")
    for name, call in calls.items():
        start_s = time.perf_counter()
        call(0)
        ready_s = time.perf_counter()
        compiled.clear()
        for count in itertools.count(1):
            call(count)
            if (elapsed_s := time.perf_counter() - ready_s) > 1 and count >= 3:
                break
        print_row(
            name, f"{ready_s - start_s:.2f}", f"{1000 * elapsed_s / count:.1f}", sum(compiled)
        )


if __name__ == "__main__":
    main()
