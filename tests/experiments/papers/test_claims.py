import numpy as np
import pytest

from v2xlab.evaluation.jackknife import NO_VERDICT, Quantity, average_seeds
from v2xlab.experiments.papers.claims import CLOSE, FAILS, HOLDS, POSITIVE, Claim, Range


def make_quantity(mean, step=0.1):
    """Return the mean of three seeds, whose interval has a half-width of 2.48 steps."""
    return average_seeds([Quantity(mean + x * step) for x in (-1, 0, 1)])


@pytest.mark.parametrize(
    ("measured", "holds_if", "verdict"),
    [
        (make_quantity(0.3), POSITIVE, HOLDS),
        (make_quantity(0.2), POSITIVE, CLOSE),
        (make_quantity(-0.2), POSITIVE, CLOSE),
        (make_quantity(-0.3), POSITIVE, FAILS),
        (make_quantity(0, step=0), POSITIVE, FAILS),
        (make_quantity(5.2), Range.from_centre(5, 0.5), HOLDS),
        (make_quantity(5.0), Range.from_centre(5, 0.2), CLOSE),
        (make_quantity(5.8), Range.from_centre(5, 0.5), FAILS),
        (make_quantity(np.nan), POSITIVE, CLOSE),
        (Quantity(5.0, allowance=(0, np.inf)), POSITIVE, NO_VERDICT),
    ],
)
def test_confidence_interval_decides_the_verdict(measured, holds_if, verdict):
    assert Claim("", "", "", "", measured, holds_if).check()["verdict"] == verdict


def test_one_clear_failure_decides_among_cases():
    cases = {
        "good": make_quantity(3),
        "unsure": make_quantity(-2, step=5),
        "bad": make_quantity(-1),
    }
    row = Claim("", "", "", "", cases, POSITIVE).check()
    assert (row["case"], row["mean"], row["verdict"]) == ("bad", pytest.approx(-1), FAILS)
    del cases["bad"]
    row = Claim("", "", "", "", cases, POSITIVE).check()
    assert (row["case"], row["verdict"]) == ("unsure", CLOSE)
