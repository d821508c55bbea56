"""The tables of docs/results.md: `python benchmarks/results.py DIR [PART...]`.

Runs are trained into DIR, and kept if they are there already. Evaluation uses test drops.
"""

import dataclasses
import sys
from pathlib import Path
from statistics import median
from typing import Any

import jax.numpy as jnp
from timing import print_header, print_row

import v2xlab
from v2xlab.core.random import CounterRng
from v2xlab.envs.views import FullView
from v2xlab.evaluation.results import Evaluation
from v2xlab.policies.local_search import BestResponse
from v2xlab.reporting import formats
from v2xlab.training.runs import Run

SEEDS = (0, 1, 2)
DROPS = 5000
# Misses at 2 x 1060 B are too rare for fewer.
PAPER_DROPS = 20_000
EASY, HARD = ({"traffic.payload_bytes": packets * 1060} for packets in (2, 6))
DELIVERY, V2I = "delivery_probability", "v2i_sum_rate_mbps"
ABLATIONS = {
    "no messages": {"messages.neighbours": 0},
    "1 round, 1 value, 1 bit": {
        "train.message_rounds": 1,
        "train.message_values": 1,
        "train.message_bits": 1,
    },
    "1 round": {"train.message_rounds": 1},
    "equal weights": {"train.attention": False},
    "default": {},
    "8 bits": {"train.message_bits": 8},
}
FAULTS = {
    "none": {},
    "20 % lost": {"messages.loss_probability": 0.2},
    "50 % lost": {"messages.loss_probability": 0.5},
    "all lost": {"messages.loss_probability": 1.0},
    "1 slot late": {"messages.delay_slots": 1},
    "3 slots late": {"messages.delay_slots": 3},
    "10 slots late": {"messages.delay_slots": 10},
}
CLASSES = {
    "no weight": (1, 0),
    "`rate_weight = 10`": (10, 0),
    "`interference_weight = 1e8`": (1, 1e8),
}
URBAN_DROPS = {8: 5000, 32: 320, 128: 48}


class LargeScaleSearch(BestResponse):
    """The search with large-scale CSI only."""

    def __call__(self, memory: None, view: FullView, noise: CounterRng) -> Any:
        large_scale, shape = view.slow_gains, view.incoming_gain_lin.shape
        incoming_lin = jnp.broadcast_to(large_scale.link_to_link, shape)
        view_without_fading = dataclasses.replace(
            view,
            incoming_gain_lin=incoming_lin,
            own_gain_lin=jnp.einsum("blld->bld", incoming_lin),
            uplink_lin=view.uplink_mw * large_scale.uplink_to_link,
        )
        return super().__call__(memory, view_without_fading, noise)


def train_run(
    directory: Path, algorithm: str, scenario: str, seed: int = 0, **overrides: Any
) -> Run:
    name = "_".join([algorithm, scenario, str(seed), *(f"{k}={v}" for k, v in overrides.items())])
    return v2xlab.train(
        algorithm, scenario, out=directory / name, overrides=overrides, seed=seed, resume=True
    )


def evaluate_policies(
    policies: Any, scenario: str, overrides: dict, drops: int = DROPS
) -> Evaluation:
    return v2xlab.evaluate(policies, scenario, overrides=overrides, drops=drops, progress=False)


def format_estimate(result: Evaluation, policy: str, metric: str, digits: int) -> str:
    return formats.format_estimate(result[policy][metric], digits)


def compute_percentage(result: Evaluation, policy: str, metric: str, reference: str) -> float:
    return 100 * result[policy][metric].mean / result[reference][metric].mean


def format_bits_per_link(result: Evaluation, policy: str) -> str:
    return f"{result[policy]['signalling_bits_per_slot'].mean / result.scenario.links.count:.0f}"


def tabulate_papers(directory: Path) -> None:
    for scenario in ("paper-amarl", "paper-liang"):
        runs = {f"v2xnet, seed {x}": train_run(directory, "v2xnet", scenario, x) for x in SEEDS}
        others = ("random", "best-sinr", "best-response")
        policies = {name: name for name in ("silent", *others)} | runs
        results = [
            evaluate_policies(policies, scenario, payload, PAPER_DROPS) for payload in (EASY, HARD)
        ]
        titles = (f"{x}, {size} B" for size in (2120, 6360) for x in ("Delivery", "V2I (%)"))
        print_header(f"`{scenario}`", "Bits a link", *titles)
        for name in (*others, *runs):
            pairs = [
                (format_estimate(x, name, DELIVERY, 4), compute_percentage(x, name, V2I, "silent"))
                for x in results
            ]
            print_row(
                name, format_bits_per_link(results[0], name), *(f"{a} | {b:.1f}" for a, b in pairs)
            )
        medians = [
            f"**{median(x[name][DELIVERY].mean for name in runs):.4f}** | "
            f"**{median(compute_percentage(x, name, V2I, 'silent') for name in runs):.1f}**"
            for x in results
        ]
        print_row("**v2xnet, median**", "", *medians)


def tabulate_goals(_: Path) -> None:
    print_header("`goal.delivery`", "Delivery", "V2I (%)", "Note")
    for goal in (0.7, 0.8, 0.9, 0.95, "high", 0.99):
        result = evaluate_policies(
            ["v2xnet", "silent"], "paper-amarl", HARD | {"goal.delivery": goal}
        )
        v2i = f"{compute_percentage(result, 'v2xnet', V2I, 'silent'):.1f}"
        print_row(
            goal, format_estimate(result, "v2xnet", DELIVERY, 3), v2i, *result.results[0].notes
        )


def tabulate_ablation(directory: Path) -> None:
    """Use a highway cluster, where links interfere most."""
    print_header("Variant", "Bits a link", "Score")
    for name, changes in ABLATIONS.items():
        size = {"links.count": 8}
        run = train_run(
            directory, "v2xnet", "highway-games", **size, **changes, **{"train.episodes": 24_000}
        )
        result = v2xlab.evaluate({name: run}, drops=DROPS, progress=False)
        print_row(
            name,
            format_bits_per_link(result, name),
            format_estimate(result, name, "normalised_score", 3),
        )


def tabulate_faults(_: Path) -> None:
    print_header("Messages", "Delivery", "V2I (%)")
    for name, changes in FAULTS.items():
        result = evaluate_policies(["v2xnet", "silent"], "paper-amarl", HARD | changes)
        v2i = f"{compute_percentage(result, 'v2xnet', V2I, 'silent'):.1f}"
        print_row(name, format_estimate(result, "v2xnet", DELIVERY, 3), v2i)


def tabulate_classes(_: Path) -> None:
    print_header("The class", "Its delivery", "Others' delivery", "Its median interference (dBm)")
    for name, (rate, interference) in CLASSES.items():
        members = {"links": [0, 1, 2, 3], "rate_weight": rate, "interference_weight": interference}
        result = evaluate_policies(
            "v2xnet", "urban", {"links.count": 48, "priority.a": members}, 320
        )
        cells = (format_estimate(result, "v2xnet", f"{x}_{DELIVERY}", 3) for x in ("a", "common"))
        print_row(name, *cells, format_estimate(result, "v2xnet", "a_interference_p50_dbm", 1))


def tabulate_urban(_: Path) -> None:
    print_header("Links", "Drops", "Policy", "Delivery", "V2I sum rate (Mbps)")
    for links, drops in URBAN_DROPS.items():
        policies: dict[str, Any] = {x: x for x in ("random", "least-interference", "v2xnet")}
        policies["best-response, blind to fading"] = LargeScaleSearch(level_count=3)
        policies["best-response"] = "best-response"
        result = evaluate_policies(policies, "urban", {"links.count": links}, drops)
        for name in policies:
            print_row(
                links,
                drops,
                name,
                format_estimate(result, name, DELIVERY, 3),
                format_estimate(result, name, V2I, 1),
            )


def tabulate_highway(directory: Path) -> None:
    columns: dict[str, list[str]] = {}
    for links in (4, 8, 16):
        size = {"links.count": links}
        policies: dict[str, Any] = {x: x for x in ("best-sinr", "wmmse", "greedy", "v2xnet")}
        for name in ("ippo", "mappo", "vdn", "qmix"):
            policies[name] = train_run(directory, name, "highway-games", **size)
        result = evaluate_policies(policies, "highway-games", size)
        for name in policies:
            columns.setdefault(name, []).append(
                format_estimate(result, name, "normalised_score", 3)
            )
    print_header("Policy", "4 links", "8 links", "16 links")
    for name, cells in columns.items():
        print_row(name, *cells)


def tabulate_station(directory: Path) -> None:
    runs = {f"seed {x}": train_run(directory, "v2xnet-bs", "paper-priority", x) for x in SEEDS}
    result = evaluate_policies({"optimum": "optimum"} | runs, "paper-priority", {})
    print_header("Policy", "Objective (%)", "V2I (%)")
    for name in ("optimum", *runs):
        percentages = (
            f"{compute_percentage(result, name, x, 'optimum'):.2f}" for x in ("objective", V2I)
        )
        print_row(name, *percentages)


def tabulate_crowded_station(_: Path) -> None:
    names = ["random", "best-sinr", "v2xnet-bs", "greedy"]
    result = evaluate_policies(
        names, "paper-priority", {"links.count": 32, "traffic.slot_ms": 100}, 160
    )
    print_header("Policy", "V2V sum rate (Mbps)", "V2I sum rate (Mbps)")
    for name in names:
        print_row(name, *(format_estimate(result, name, x, 1) for x in ("v2v_sum_rate_mbps", V2I)))


PARTS = {
    x.__name__.removeprefix("tabulate_"): x
    for x in (
        tabulate_papers,
        tabulate_goals,
        tabulate_faults,
        tabulate_classes,
        tabulate_ablation,
        tabulate_urban,
        tabulate_highway,
        tabulate_station,
        tabulate_crowded_station,
    )
}

if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        PARTS[part](Path(sys.argv[1]))
        print()
