"""How often an exported model decides as its policy does, on the slots of real episodes."""

import runpy
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from timing import print_header, print_row

import v2xlab
from v2xlab.algorithms.registry import list_algorithm_names
from v2xlab.core.random import CounterRng, Split

# The tests turn a view into measurements without the code that is under test.
HELPERS = runpy.run_path(str(Path(__file__).parents[1] / "tests/exporting/test_export.py"))
OBSERVATIONS = 10_000
CENTRALISED = ("priority-dqn", "c-decision", "gnn-rl", "v2xnet-bs")
ON_LOCAL_VIEW = ("fingerprint-marl", "single-agent", "meta-rl")


def count_disagreements(name: str, directory: Path) -> tuple:
    local = "paper-liang" if name in ON_LOCAL_VIEW else "paper-amarl"
    preset = "paper-priority" if name in CENTRALISED else local
    noiseless = {"feedback.input_noise_db": "off", "feedback.noise_db": "off"}
    scenario = v2xlab.load_scenario(preset, noiseless | {"traffic.deadline_ms": 100})
    source = name
    if not name.startswith("v2xnet"):  # Those are pretrained. Agreement needs no long training.
        short_training = {"train.episodes": 40} | (
            {"train.test_epsilon": 0} if name == "meta-rl" else {}
        )
        source = v2xlab.train(
            name, scenario, out=directory / name, overrides=short_training, progress=False
        )
    path = v2xlab.export(source, scenario, out=directory / f"{name}.onnx")[0]
    root, drops = CounterRng.from_seed(0, Split.TEST), -(-OBSERVATIONS // scenario.slots)
    measured, band, power_mw, active = HELPERS["record_measurements"](
        source, scenario, lambda count: root.fold(jnp.arange(count)), drops
    )
    decide, mismatch_count = HELPERS["load_model"](path.path), 0
    memory = [np.zeros((drops, *path.inputs.get("memory", ())), np.float32)]
    for slot in range(scenario.slots):
        inputs = {key: values[slot] for key, values in measured.items()}
        actual_band, actual_power_mw, *next_memory = decide(inputs | {"memory": memory[0]})
        memory = next_memory or memory
        same = np.isclose(actual_power_mw, power_mw[slot], rtol=1e-4) & (actual_band == band[slot])
        mismatch_count += (active[slot] & ~same).sum()
    return f"`{name}`", f"`{preset}`", f"{active.sum():,}", mismatch_count


def main() -> None:
    print_header("Policy", "Scenario", "Decisions", "That differ")
    with tempfile.TemporaryDirectory() as directory:
        for name in list_algorithm_names():
            print_row(*count_disagreements(name, Path(directory)))


if __name__ == "__main__":
    main()
