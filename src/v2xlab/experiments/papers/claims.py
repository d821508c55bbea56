"""Claims, and verdicts that follow from confidence intervals alone."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from v2xlab.evaluation.jackknife import NO_VERDICT, Estimate, Quantity

HOLDS, FAILS, CLOSE = "holds", "does not hold", "too close to call"
_WORST_FIRST = (FAILS, NO_VERDICT, CLOSE, HOLDS)


class Range(NamedTuple):
    """The open interval in which a quantity must lie for a claim to hold."""

    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def from_centre(cls, centre: float, tolerance: float) -> "Range":
        """Return the range within `tolerance` of `centre`."""
        return cls(centre - tolerance, centre + tolerance)

    def compute_margin(self, estimate: Estimate) -> float:
        """Return the distance from the mean to the nearer end. It is negative outside the range."""
        return min(estimate.mean - self.low, self.high - estimate.mean)

    def get_verdict(self, estimate: Estimate) -> str:
        """Return whether the confidence interval is inside, outside or across the range."""
        if not estimate.is_bounded:
            return NO_VERDICT
        if self.low < estimate.low and estimate.high < self.high:
            return HOLDS
        return FAILS if estimate.high <= self.low or self.high <= estimate.low else CLOSE

    def __str__(self) -> str:
        if math.isinf(self.high):
            return f"above {self.low:.4g}"
        if math.isinf(self.low):
            return f"below {self.high:.4g}"
        return f"{self.low:.4g} to {self.high:.4g}"


POSITIVE, NEGATIVE = Range(low=0), Range(high=0)


def compute_gain_pct(value: Quantity, reference: Quantity) -> Quantity:
    """Return the percentage by which `value` exceeds `reference`."""
    return 100 * (value / reference - 1)


@dataclass(frozen=True)
class Claim:
    """A statement of a paper, and the measured quantity that tests it."""

    source: str
    """The figure or table of the paper."""
    text: str
    paper: str
    """The paper's value, or its wording."""
    unit: str
    measured: Quantity | Mapping[str, Quantity]
    """One quantity, or several cases by name, all of which must lie in the range."""
    holds_if: Range

    def check(self) -> dict[str, Any]:
        """Return the claim's row of `claims.csv`, with the estimate of its worst case."""
        cases = self.measured if isinstance(self.measured, Mapping) else {"": self.measured}
        estimates = {name: quantity.estimate() for name, quantity in cases.items()}

        def rank_case(name: str) -> tuple[int, float]:
            verdict = self.holds_if.get_verdict(estimates[name])
            return _WORST_FIRST.index(verdict), self.holds_if.compute_margin(estimates[name])

        worst = min(estimates, key=rank_case)
        row = {"source": self.source, "claim": self.text, "paper": self.paper}
        row |= asdict(estimates[worst]) | {"unit": self.unit, "case": worst}
        verdict = self.holds_if.get_verdict(estimates[worst])
        return row | {"holds_if": str(self.holds_if), "verdict": verdict}
