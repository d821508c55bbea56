"""Sums of one policy's metrics over drops, and the estimates that follow from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from v2xlab.envs.metrics import Histogram, MetricSpec
from v2xlab.evaluation.jackknife import MAX_GROUPS, Quantities, Quantity
from v2xlab.evaluation.statistics import (
    UNKNOWN_QUANTILE,
    add_to_groups,
    add_wilson_interval,
    compute_group_mean,
    compute_quantile,
)

MAX_STORED_DROPS = 100_000
"""Up to this many drops, each drop's values are stored. Beyond it, memory is constant."""

# A mean in decibels has no upper bound if one group of drops raises it by more than this.
_MAX_INFLUENCE_DB = 1.25


@dataclass(frozen=True, eq=False)
class MetricAccumulator:
    """Apart from `specs`, which follow from the scenario, its fields can be stored in a file."""

    specs: Mapping[str, MetricSpec]
    drop_count: int
    added_drop_count: int = 0
    """The drops with close passes that were simulated beside the test drops."""
    covers_tail: bool = False
    """Whether they suffice to bound a heavy-tailed mean."""
    arrays: dict[str, NDArray] = field(default_factory=dict)
    """By `sums/`, `values/`, `cdf/` or `counts/` and the name of a metric's output."""

    def add_batch(self, drop_index: NDArray, outputs: Mapping[str, Any], weights: NDArray) -> None:
        """Add the metrics' outputs for some test drops, or else for some added drops.

        Args:
            drop_index: The indices of the drops.
            outputs: As in `EpisodeMetrics`, but with `BinIndices` already counted.
            weights: Each drop's importance weight, which applies to heavy-tailed metrics.
        """
        has_test_drops = drop_index[0] < self.drop_count
        for name, output in outputs.items():
            if isinstance(output, Histogram):
                if has_test_drops:
                    self._add_array(f"cdf/{name}", _compute_cdf_moments(output))
            elif self.specs[name].estimator == "counts":
                self._add_array(f"counts/{name}", output.astype(np.int64) * has_test_drops)
            elif has_test_drops or self.specs[name].tail:
                self._add_sums(name, drop_index, output, weights)

    def compute_metrics(self, random: "MetricAccumulator | None" = None) -> Quantities:
        """Return every reported metric. `random` holds that policy's sums on the same drops."""
        metrics: Quantities = {}
        for name, spec in self.specs.items():
            if spec.is_paired:
                metrics[name] = self.compute_mean(name)
                if spec.is_db and spec.tail and random:
                    metrics[name] = self._add_error_allowance(
                        metrics[name], random.compute_mean(name)
                    )
            elif spec.estimator == "quantile":
                metrics[name] = self._compute_quantile(name)
            elif spec.estimator == "difference":
                metrics[name] = metrics[spec.sources[0]] - metrics[spec.sources[1]]
        return metrics

    def compute_mean(self, name: str, *index: int) -> Quantity:
        """Return the mean of metric `name`, over all of its first axis or at `index` in it."""
        spec, mean = self.specs[name], compute_group_mean(self.arrays[f"sums/{name}"], *index)
        is_unbounded = not self.covers_tail
        if spec.estimator == "proportion":
            # Close passes have small weights, and so say nothing of a rare event in other drops.
            mean = add_wilson_interval(mean, self.drop_count, has_unseen_events=bool(spec.tail))
            is_unbounded = False
        elif spec.is_db:
            mean = 10 * np.log10(mean)
            is_unbounded |= mean.value > mean.drop_replicates.min() + _MAX_INFLUENCE_DB
        if spec.tail and is_unbounded:
            allowance = (0.0, math.inf) if spec.tail == "upper" else (math.inf, 0.0)
            mean = replace(mean, allowance=allowance)
        return replace(mean, value_range=spec.value_range)

    def compute_cdf(self, name: str) -> tuple[NDArray, NDArray]:
        """Return the bin edges of the quantile metric `name`, and the CDF at those edges."""
        spec, sums = self.specs[name], self._get_cdf_moments(name)[1]
        assert spec.histogram_range
        return np.linspace(*spec.histogram_range, spec.bin_count + 1), sums[:-1] / (sums[-1] or 1)

    def get_counts(self, name: str) -> NDArray:
        """Return the samples in each bin of the `counts` metric `name`."""
        return self.arrays[f"counts/{name}"]

    def get_drop_values(self, name: str) -> NDArray:
        """Return each test drop's value of the paired metric `name`. NaN means no data."""
        values = self.arrays[f"values/{name}"]
        with np.errstate(divide="ignore"):
            return 10 * np.log10(values) if self.specs[name].is_db else values

    def _add_array(self, key: str, values: NDArray) -> None:
        self.arrays[key] = self.arrays.get(key, 0) + values

    def _add_sums(self, name: str, drop_index: NDArray, output: Any, weights: NDArray) -> None:
        spec = self.specs[name]
        parts = _stack_ratio_parts(output)
        row_count = parts.shape[1] if spec.distance_edges_m or not spec.is_reported else 1
        parts = parts.reshape(2, row_count, -1, len(drop_index)).sum(axis=2, dtype=float)
        if f"sums/{name}" not in self.arrays:
            self.arrays[f"sums/{name}"] = np.zeros((2, row_count, min(self.drop_count, MAX_GROUPS)))
            if spec.is_reported and self.drop_count <= MAX_STORED_DROPS:
                self.arrays[f"values/{name}"] = np.zeros(self.drop_count, np.float32)
        add_to_groups(
            self.arrays[f"sums/{name}"], drop_index, parts * (weights if spec.tail else 1)
        )
        if f"values/{name}" in self.arrays and drop_index[0] < self.drop_count:
            self.arrays[f"values/{name}"][drop_index] = pool_drop_values(output)

    def _get_cdf_moments(self, name: str) -> NDArray:
        return self.arrays[f"cdf/{(self.specs[name].sources or (name,))[0]}"]

    def _compute_quantile(self, name: str) -> Quantity:
        spec, (counts, sums, squares, products) = self.specs[name], self._get_cdf_moments(name)
        if (drop_count := int(counts[-1])) < 2:
            return UNKNOWN_QUANTILE
        edges, cdf = self.compute_cdf(name)
        # The CDF is a ratio of sums over drops, so this is the variance of its linearisation.
        residual_squares = squares[:-1] - 2 * cdf * products[:-1] + cdf**2 * squares[-1]
        variance = residual_squares * drop_count / sums[-1] ** 2
        quantile = compute_quantile(spec.quantile, edges, cdf, variance, drop_count)
        return replace(quantile, value_range=spec.value_range)

    def _add_error_allowance(self, mean_db: Quantity, random_db: Quantity) -> Quantity:
        """Allow for one more close pass, at which the policy does no better than `random`.

        If a policy avoids nearly all interference, errors too rare for the sample decide its mean.
        """
        pass_count = self.added_drop_count or self.drop_count
        rise_db = 10 * math.log10(1 + 10 ** ((random_db.value - mean_db.value) / 10) / pass_count)
        return replace(mean_db, allowance=(0.0, max(rise_db, mean_db.allowance[1])))


def pool_drop_values(output: Any) -> NDArray:
    """Return each drop's value of a mean, a proportion or a ratio. NaN means no data."""
    parts = _stack_ratio_parts(output)
    numerators, denominators = parts.reshape(2, -1, parts.shape[-1]).sum(axis=1, dtype=float)
    return numerators / np.where(denominators > 0, denominators, np.nan)


def _stack_ratio_parts(output: Any) -> NDArray:
    return np.array(output if isinstance(output, tuple) else (output, np.ones_like(output)))


def _compute_cdf_moments(histogram: Histogram) -> NDArray:
    """Return four sums over drops, of the samples up to each bin edge and then of all samples.

    The rows sum whether that count is positive, the count, its square, and it times the total.
    """
    counts = np.vstack([histogram.counts.cumsum(axis=0, dtype=float), histogram.total])
    return np.stack([x.sum(axis=1) for x in (counts > 0, counts, counts**2, counts * counts[-1])])
