"""Sums over groups of drops, and the intervals of proportions, quantiles and differences."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from v2xlab.envs.metrics import MetricSpec
from v2xlab.evaluation.jackknife import (
    UNSEEN_EVENT_COUNT,
    Pair,
    Quantities,
    Quantity,
    compute_ratio,
    compute_student_factor,
)

UNKNOWN_QUANTILE = Quantity(math.nan, drop_margins=(math.nan, math.nan))
_MIN_EVENT_COUNT = 10


def add_to_groups(sums: NDArray, drop_index: NDArray, values: NDArray) -> None:
    """Add `values[..., drop]` to `sums[..., group]`. Drops go to the groups in rotation."""
    group_count = sums.shape[-1]
    flat_index = np.arange(0, sums.size, group_count)[:, None] + drop_index % group_count
    np.add.at(sums.reshape(-1), flat_index.ravel(), values.ravel())


def compute_group_mean(sums: NDArray, *index: int) -> Quantity:
    """Return the ratio of `sums[0]` to `sums[1]` at `index`, pooled over the other axes."""
    return compute_ratio(*(x[index].reshape(-1, sums.shape[-1]).sum(axis=0) for x in sums))


def add_wilson_interval(
    proportion: Quantity, drop_count: int, *, has_unseen_events: bool = False
) -> Quantity:
    """Return `proportion` with Wilson's interval, at the effective sample size.

    Unlike Student's, it is asymmetric near 0 and 1, and keeps a width when no failure was seen.
    With `has_unseen_events`, the upper end also allows for whole drops that the sample lacks.
    """
    value, variance = float(np.clip(proportion.value, 0, 1)), proportion.drop_variance
    max_variance = value * (1 - value)
    size = max_variance / variance if variance > 0 and max_variance > 0 else drop_count
    slack = compute_student_factor(len(proportion.drop_replicates) - 1) ** 2 / size
    centre = (value + slack / 2) / (1 + slack)
    half_width = math.sqrt(slack * max_variance + slack**2 / 4) / (1 + slack)
    below, above = max(value - centre + half_width, 0.0), max(centre + half_width - value, 0.0)
    if has_unseen_events:
        above = max(above, _compute_unseen_fraction(drop_count))
    return replace(proportion, value=value, drop_margins=(below, above))


def compute_quantile(
    fraction: float, levels: NDArray, cdf: NDArray, cdf_variance: NDArray, drop_count: int
) -> Quantity:
    """Return a quantile of values that cluster in drops, with Woodruff's interval.

    `cdf` is the pooled distribution function at `levels`, and `cdf_variance` its variance for one
    drop. A quantile beyond `levels` is NaN, and an end of the interval beyond them is infinite.
    """

    def find_level(probability: float) -> float:
        if cdf[0] > 0 and probability <= cdf[0]:
            return -math.inf
        if probability > cdf[-1] + 1e-5:  # The margin covers float32 rounding.
            return math.inf
        probability = float(np.clip(probability, 1e-9, cdf[-1] - 1e-6))
        step = int(np.searchsorted(cdf, probability))
        return float(np.interp(probability, cdf[step - 1 : step + 1], levels[step - 1 : step + 1]))

    if math.isinf(level := find_level(fraction)):
        return UNKNOWN_QUANTILE
    error = math.sqrt(max(np.interp(level, levels, cdf_variance), 0) / (drop_count - 1))
    half_width = compute_student_factor(drop_count - 1) * error
    # With too few drops, one that was not seen could hold the whole tail.
    min_tail = max(half_width, _compute_unseen_fraction(drop_count))
    low = -math.inf if fraction < min(min_tail, 0.5) else find_level(fraction - half_width)
    high = find_level(fraction + half_width) if fraction + min_tail < 1 else math.inf
    return Quantity(level, drop_margins=(level - low, high - level))


def subtract_results(
    first: Mapping[str, Quantity],
    second: Mapping[str, Quantity],
    specs: Mapping[str, MetricSpec],
    drop_count: int,
) -> Quantities:
    """Return `first` minus `second` in the metrics that can be paired over drops and seeds."""
    names = [name for name, spec in specs.items() if spec.is_paired and name in second]
    differences = {name: first[name] - second[name] for name in names}
    is_same_policy = all(
        abs(x.value) + math.sqrt(x.drop_variance) <= 1e-6 * abs(first[name].value)
        for name, x in differences.items()
    )
    for name, difference in differences.items():
        allowance: Pair = (0.0, 0.0) if is_same_policy else difference.allowance
        if (
            specs[name].estimator == "proportion"
            and not is_same_policy
            and (specs[name].tail or _is_sparse(difference))
        ):
            # Two policies that rarely differ in the sample may differ in drops that it lacks.
            allowance = (_compute_unseen_fraction(drop_count),) * 2
        (low, high), (other_low, other_high) = first[name].value_range, second[name].value_range
        value_range = low - other_high, high - other_low
        differences[name] = replace(difference, allowance=allowance, value_range=value_range)
    return differences


def _compute_unseen_fraction(drop_count: int) -> float:
    """Return the 95 % limit of the fraction of drops of a kind that the sample lacks."""
    return UNSEEN_EVENT_COUNT / (drop_count + UNSEEN_EVENT_COUNT)


def _is_sparse(quantity: Quantity) -> bool:
    """Return whether all but a few groups of drops have the same value."""
    if not quantity.drop_variance:
        return True
    deviations = np.abs(quantity.drop_replicates - np.median(quantity.drop_replicates))
    event_count = (deviations > 0.01 * deviations.max()).sum()
    return event_count < min(_MIN_EVENT_COUNT, len(deviations) // 2)
