"""Time the default AMARL training, and evaluate it beside the baselines on test drops."""

import tempfile
from pathlib import Path

from timing import print_header, print_row, time_command

import v2xlab
from v2xlab.envs.factory import get_env_spec
from v2xlab.reporting.formats import format_estimate

SCENARIO = "paper-amarl"
HEADLINE = get_env_spec(v2xlab.load_scenario(SCENARIO)).headline_metrics
SEEDS = (0, 1, 2)
DROPS = 5000
PAYLOADS_BYTES = (2 * 1060, 6 * 1060)
BASELINES = ("silent", "random", "least-interference", "best-sinr", "best-response", "brute-force")


def train_all(directory: Path) -> dict[str, Path]:
    runs = {}
    print_header("Run", "Wall (s)", "CPU (s)", "Peak (MB)")
    for algorithm in ("amarl", "amarl-no-attention"):
        for seed in SEEDS:
            name, out = f"{algorithm}, seed {seed}", directory / f"{algorithm}-{seed}"
            options = ("--scenario", SCENARIO, "--seed", seed, "--out", out, "--quiet")
            print_row(
                name, *(f"{value:.0f}" for value in time_command("train", algorithm, *options)[:3])
            )
            runs[name] = out
    return runs


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        policies = {name: name for name in BASELINES} | train_all(Path(directory))
        evaluations = [
            v2xlab.evaluate(
                policies,
                SCENARIO,
                overrides={"traffic.payload_bytes": payload_bytes},
                drops=DROPS,
                progress=False,
            )
            for payload_bytes in PAYLOADS_BYTES
        ]
    print()
    specs = evaluations[0].specs
    titles = (f"{specs[x].title}, {size} B" for size in PAYLOADS_BYTES for x in HEADLINE)
    print_header("Policy", *titles)
    for name in policies:
        cells = (
            format_estimate(each[name][x], specs[x].digits)
            for each in evaluations
            for x in HEADLINE
        )
        print_row(name, *cells)


if __name__ == "__main__":
    main()
