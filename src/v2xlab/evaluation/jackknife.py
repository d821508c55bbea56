"""The estimator behind every confidence interval: a jackknife over test drops and training seeds.

A `Quantity` holds its value without each group of drops and without each seed. Arithmetic acts on
all of these replicates, so differences and ratios stay paired.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

MAX_GROUPS = 1000
"""With at most this many drops, each is a group, and a mean gets Student's interval."""
NO_VERDICT = "no verdict"
"""The verdict on an estimate that is not bounded."""
UNSEEN_EVENT_COUNT = 1.96**2
"""The 95 % limit of the number of events where none was seen, in Wilson's interval."""
UNBOUNDED = (-math.inf, math.inf)

Pair = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95 % confidence interval. An end that the sample cannot bound is infinite."""

    mean: float
    """The point estimate."""
    low: float
    """The lower end of the interval."""
    high: float
    """The upper end of the interval."""
    covers_training_seeds: bool = False
    """If false, the interval covers only the test drops, for the weights that were evaluated."""

    @property
    def is_bounded(self) -> bool:
        """Whether both ends are finite."""
        return not (math.isinf(self.low) or math.isinf(self.high))


@dataclass(frozen=True, eq=False)
class Quantity(NDArrayOperatorsMixin):
    """A smooth function of means. Each pair is (below, above) `value`."""

    value: float
    drop_replicates: NDArray = field(default_factory=lambda: np.empty(0))
    seed_replicates: NDArray = field(default_factory=lambda: np.empty(0))
    """Either is empty if the value does not depend on that sample."""
    allowance: Pair = (0.0, 0.0)
    """How far rare events that the sample lacks could move the value. It may be infinite."""
    drop_margins: Pair | None = None
    """If given, Wilson's or Woodruff's interval over drops. Arithmetic discards it."""
    value_range: Pair = UNBOUNDED
    """The values that are possible. Arithmetic discards it."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> "Quantity":
        if method != "__call__":
            return NotImplemented
        operands = [x if isinstance(x, Quantity) else Quantity(float(x)) for x in inputs]

        def map_replicates(name: str) -> NDArray:
            replicates = [getattr(x, name) for x in operands]
            if not any(map(len, replicates)):
                return np.empty(0)
            pairs = zip(replicates, operands, strict=True)
            return ufunc(*(each if len(each) else x.value for each, x in pairs))

        with np.errstate(all="ignore"):
            value = float(ufunc(*(x.value for x in operands)))
            limits = ((x.value - x.allowance[0], x.value + x.allowance[1]) for x in operands)
            corners = np.array([ufunc(*corner) for corner in itertools.product(*limits)])
            allowance = float(value - corners.min()), float(corners.max() - value)
            return Quantity(
                value,
                map_replicates("drop_replicates"),
                map_replicates("seed_replicates"),
                allowance,
            )

    @property
    def drop_variance(self) -> float:
        return _compute_variance(self.drop_replicates, self.value)

    def estimate(self) -> Estimate:
        """Return the value with its 95 % interval over drops and, if it has any, seeds."""
        covers_seeds = len(self.seed_replicates) > 0
        if not math.isfinite(self.value):  # A mean of zero is -inf in decibels.
            return Estimate(self.value, self.value, self.value, covers_seeds)
        drop_dof = len(self.drop_replicates) - 1 if len(self.drop_replicates) else math.inf
        drop_factor, drop_variance = compute_student_factor(drop_dof), self.drop_variance
        margin = math.hypot(drop_factor * math.sqrt(drop_variance), self._compute_tail_allowance())
        margins = self.drop_margins or tuple(math.hypot(margin, x) for x in self.allowance)
        seed_variance = _compute_variance(self.seed_replicates, self.value)
        if seed_variance and min(margins) < math.inf:
            if self.drop_margins and not drop_variance:  # A quantile has no replicates.
                drop_variance = (min(margins) / drop_factor) ** 2
            # Welch and Satterthwaite square these fractions, and then reject a true null
            # hypothesis in up to 7.7 % of trials with three seeds. This rejects it in up to 5.8 %.
            seed_fraction = seed_variance / (seed_variance + drop_variance)
            seed_dof = len(self.seed_replicates) - 1
            dof = 1 / (seed_fraction / seed_dof + (1 - seed_fraction) / drop_dof)
            factor, seed_error = compute_student_factor(dof), math.sqrt(seed_variance)
            margins = tuple(factor * math.hypot(x / drop_factor, seed_error) for x in margins)
        # NaN comes from a replicate that has no data, as when one drop holds all of a bin.
        below, above = (math.inf if math.isnan(x) else x for x in margins)
        low = min(max(self.value - below, self.value_range[0]), self.value)
        high = max(min(self.value + above, self.value_range[1]), self.value)
        return Estimate(self.value, low, high, covers_seeds)

    def _compute_tail_allowance(self) -> float:
        """Return room for more drops like an outlier, whose kind a sample often lacks.

        It is 0 unless a group's influence exceeds what normally distributed values would give.
        """
        if not (group_count := len(self.drop_replicates)):
            return 0.0
        normal_influence = math.sqrt(
            2 * math.log(10 * group_count) * self.drop_variance / group_count
        )
        influence = float(np.abs(self.drop_replicates - self.value).max())
        return UNSEEN_EVENT_COUNT * max(influence - normal_influence, 0.0)


Quantities = dict[str, Quantity]
Estimates = dict[str, Estimate]
"""Both by metric."""


def compute_ratio(numerators: NDArray, denominators: NDArray) -> Quantity:
    """Return the ratio of two sums, given as each group of drops' part. It is NaN without data."""

    def list_sums(parts: NDArray) -> NDArray:
        # Not total minus own: one group can hold nearly all of a heavy tail.
        before, after = np.cumsum(parts), np.cumsum(parts[::-1])[::-1]
        return np.append(before[-1], np.append(0, before[:-1]) + np.append(after[1:], 0))

    divisors = list_sums(denominators)
    ratios = list_sums(numerators) / np.where(divisors > 0, divisors, math.nan)
    return Quantity(float(ratios[0]), ratios[1:])


def compute_mean(samples: NDArray, group_count: int = MAX_GROUPS) -> Quantity:
    """Return the mean of independent `samples`. Sample `n` is in group `n % group_count`."""
    group = np.arange(len(samples)) % group_count
    return compute_ratio(np.bincount(group, samples), np.bincount(group).astype(float))


@np.errstate(invalid="ignore")  # A value in decibels may be -inf.
def average_seeds(quantities: Sequence[Quantity]) -> Quantity:
    """Return the mean of one quantity for each training seed, all from the same drops."""
    if len(quantities) == 1:
        return quantities[0]

    def average(name: str) -> Any:
        return np.mean([getattr(x, name) for x in quantities], axis=0)

    values = np.array([x.value for x in quantities])
    return Quantity(
        float(values.mean()),
        average("drop_replicates"),
        (values.sum() - values) / (len(values) - 1),
        tuple(average("allowance").tolist()),
        tuple(average("drop_margins").tolist()) if quantities[0].drop_margins else None,
        quantities[0].value_range,
    )


def average_results(results: Sequence[Quantities]) -> Quantities:
    """Return `average_seeds` for every metric, given each seed's metrics."""
    return {name: average_seeds([x[name] for x in results]) for name in results[0]}


def estimate_metrics(quantities: Quantities) -> Estimates:
    return {name: quantity.estimate() for name, quantity in quantities.items()}


def compute_student_factor(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # Importing it adds a warning filter.

    return float(stdtrit(degrees_of_freedom, 0.975))


def _compute_variance(replicates: NDArray, value: float) -> float:
    return (len(replicates) - 1) * float(np.var(replicates - value)) if len(replicates) else 0.0
