"""Train the priority paper's schemes with default settings, and evaluate them on test drops.

Give a directory for the runs and their report. Runs that it already holds are not trained again.
"""

import sys
from pathlib import Path

from timing import print_header, print_row, time_command

import v2xlab
from v2xlab.experiments.papers.units import PAPER_UNIT_SPECS
from v2xlab.reporting.formats import format_estimate

SCENARIO = "paper-priority"
DROPS = 3000
LEARNED = ("priority-dqn", "c-decision", "gnn-rl")
# Ten times the slot covers the same drive in a tenth of the time.
COARSE = {"traffic.slot_ms": 100}
BITS = ("off", 6, 4, 2)


def train_all(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "scenario.toml").write_text(
        v2xlab.scenarios(SCENARIO)
    )  # `compare` goes on from it.
    print_header("Run", "Wall (s)", "CPU (s)", "Peak (MB)")
    for name in LEARNED:
        if not (directory / name).exists():
            timing = time_command(
                "train", name, "--scenario", SCENARIO, "--out", directory / name, "--quiet"
            )
            print_row(name, *(f"{value:.0f}" for value in timing[:3]))


def format_gains_over_random(metrics: dict, random_metrics: dict) -> list[str]:
    v2v, v2i = (
        metrics[x].mean / random_metrics[x].mean for x in ("v2v_sum_rate_mbps", "v2i_sum_rate_mbps")
    )
    return [
        f"{v2v:.2f}x",
        f"{100 * v2i - 100:+.1f} %",
        format_estimate(metrics["priority_interference_gap_db"], 1),
        f"{metrics['signalling_bits_per_slot'].mean:.0f}",
    ]


def main() -> None:
    directory = Path(sys.argv[1]).resolve()
    train_all(directory)
    relative = ("V2V over random", "V2I over random", "Below common (dB)", "Bits/slot")

    comparison = v2xlab.compare(SCENARIO, out=directory, drops=DROPS, resume=True, progress=False)
    evaluation = comparison.evaluation
    sums = comparison.tables["paper_units"].set_index(["policy", "metric"])
    print()
    print_header("Policy", *(x.title for x in PAPER_UNIT_SPECS.values()), *relative, "Eq. 6")
    for result in evaluation.results[1:]:  # The first is `silent`.
        cells = (
            format_estimate(v2xlab.Estimate(*sums.loc[result.policy, name]), x.digits)
            for name, x in PAPER_UNIT_SPECS.items()
        )
        verdicts = ", ".join(x.verdict for x in result.constraints)
        ratios = format_gains_over_random(result.metrics, evaluation["random"])
        print_row(result.policy, *cells, *ratios, verdicts)

    print()
    print_header("Setting", *relative)
    for bits in BITS:
        quantised = v2xlab.evaluate(
            [comparison.runs["priority-dqn"], "random"],
            overrides=COARSE | {"feedback.bits": bits},
            drops=DROPS,
            progress=False,
        )
        ratios = format_gains_over_random(*(x.metrics for x in quantised.results))
        print_row(f"`feedback.bits = {bits}`", *ratios)


if __name__ == "__main__":
    main()
