"""`v2xnet` on a trace, before and after fine-tuning: python fine_tuning.py TRACE DIR"""

import sys
from pathlib import Path

from timing import print_header, print_row

import v2xlab
from v2xlab.reporting.formats import format_estimate

PRESETS, SEEDS, DROPS = ("urban", "urban-nr"), 3, 4000
METRICS = {"v2i_sum_rate_mbps": 2, "delivery_probability": 3}
"""The decimal places of each."""
RULES = ("random", "least-interference", "sps-nr", "sps-lte", "best-sinr", "best-response")
PRETRAINED = "v2xnet, as shipped"


def evaluate_fine_tuning(preset: str, trace: str, directory: Path) -> dict[str, dict]:
    scenario = v2xlab.load_scenario(preset, {"mobility.trace": trace})
    tuned = {
        f"v2xnet, fine-tuned, seed {seed}": v2xlab.train(
            "v2xnet",
            scenario,
            out=directory / f"{preset}-{seed}",
            overrides={"train.start_from": "shipped"},
            seed=seed,
            resume=True,
        )
        for seed in range(SEEDS)
    }
    policies = {name: name for name in RULES} | {PRETRAINED: "v2xnet"} | tuned
    result = v2xlab.evaluate(policies, scenario, drops=DROPS)
    gain = {"Seed 0 minus shipped, paired": result.difference(next(iter(tuned)), PRETRAINED)}
    return {name: result[name] for name in policies} | gain


def main() -> None:
    tables = [evaluate_fine_tuning(preset, sys.argv[1], Path(sys.argv[2])) for preset in PRESETS]
    print_header("Policy", *(f"`{x}`: `{y}`" for x in PRESETS for y in METRICS))
    for name in tables[0]:
        print_row(name, *(format_estimate(x[name][y], METRICS[y]) for x in tables for y in METRICS))


if __name__ == "__main__":
    main()
