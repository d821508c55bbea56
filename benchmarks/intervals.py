"""How often the 95 % intervals cover the pooled value: `python benchmarks/intervals.py [CASE...]`.

Each case is evaluated with 100 test seeds. Every metric of every policy counts, and so does every
paired difference from the policy before it. Intervals that cover under 90 times are listed.
"""

import itertools
import sys
from collections import defaultdict
from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray
from timing import print_header, print_row

import v2xlab

SEED_COUNT = 100
EMERGENCY = {"priority.emergency.links": [0]}
CASES = {
    "paper-amarl": ("paper-amarl", {}, "random least-interference best-response v2xnet"),
    "urban": ("urban", {}, "random least-interference best-sinr"),
    "highway-games": ("highway-games", {}, "random best-sinr"),
    "broadcast": ("highway-nr", {"traffic.mode": "broadcast"}, "random sps"),
    "priority-100ms": (
        "paper-priority",
        {"traffic.deadline_ms": 100},
        "random least-interference v2xnet-bs optimum",
    ),
    "priority-10s": (
        "paper-priority",
        {"traffic.slot_ms": 100},
        "random least-interference v2xnet-bs optimum",
    ),
    "urban-priority": ("urban", EMERGENCY, "random least-interference best-sinr"),
}

Samples = dict[tuple[str, ...], NDArray]
"""Rows of mean, low and high, by metric and policy, and for a difference its reference."""


def collect_samples(scenario: str, overrides: dict, policies: list[str]) -> Samples:
    rows = defaultdict(list)
    for seed in range(SEED_COUNT):
        result = v2xlab.evaluate(policies, scenario, overrides=overrides, seed=seed, progress=False)
        for each in result.results:
            for metric, estimate in each.metrics.items():
                rows[metric, each.policy].append(astuple(estimate)[:3])
            for x in each.by_distance:
                key = f"{x['metric']} from {x['from_m']} m", each.policy
                rows[key].append((x["mean"], x["low"], x["high"]))
        for reference, policy in itertools.pairwise(policies):
            for metric, estimate in result.difference(policy, reference).items():
                rows[metric, policy, reference].append(astuple(estimate)[:3])
    return {key: np.array(x) for key, x in rows.items()}


def compute_pooled(samples: Samples, metric: str, policy: str, reference: str = "") -> float:
    """Return the value over all seeds. Interference is pooled in milliwatts."""
    if reference:
        return compute_pooled(samples, metric, policy) - compute_pooled(samples, metric, reference)
    if metric.endswith("_gap_db"):
        own_dbm = compute_pooled(samples, metric.replace("_gap_db", "_dbm"), policy)
        return compute_pooled(samples, "common_interference_dbm", policy) - own_dbm
    means = samples[metric, policy][:, 0]
    if metric.endswith("_interference_dbm"):
        return 10 * np.log10(np.mean(10 ** (means / 10)))
    return means.mean()


def main() -> None:
    print_header("Case", "Intervals", "Lowest count", "Median count", "Unbounded (%)")
    for name in sys.argv[1:] or CASES:
        scenario, overrides, policies = CASES[name]
        samples, counts, unbounded = collect_samples(scenario, overrides, policies.split()), [], []
        for key, rows in samples.items():
            means, lows, highs = rows.T
            if not np.ptp(means) or key[0].startswith("emergency_i"):  # It repeats `priority_`.
                continue
            pooled = compute_pooled(samples, *key)
            counts.append(int(((lows <= pooled) & (pooled <= highs)).sum()))
            unbounded.append(np.isinf(highs - lows).mean())
            if counts[-1] < 90 or unbounded[-1]:
                print(*key, counts[-1], f"{unbounded[-1]:.0%} unbounded", file=sys.stderr)
        median = f"{np.median(counts):.0f}"
        print_row(name, len(counts), min(counts), median, f"{100 * np.mean(unbounded):.1f}")


if __name__ == "__main__":
    main()
