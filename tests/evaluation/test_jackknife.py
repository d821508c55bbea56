import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from v2xlab.evaluation.jackknife import average_seeds, compute_mean


def average(*seeds):
    return average_seeds([compute_mean(x) for x in seeds])


def get_ends(quantity):
    estimate = quantity.estimate()
    return estimate.low, estimate.high


def test_a_mean_over_drops_gets_students_interval():
    samples = np.random.default_rng(0).normal(size=93)
    expected = stats.ttest_1samp(samples, 0).confidence_interval()
    assert get_ends(average(samples)) == pytest.approx(expected)
    assert not average(samples).estimate().covers_training_seeds


def test_a_mean_over_seeds_gets_students_interval():
    mean = average(*(np.full(93, x) for x in (1.0, 2.5, 2.0)))
    expected = stats.ttest_1samp([1.0, 2.5, 2.0], 0).confidence_interval()
    assert get_ends(mean) == pytest.approx(expected)
    assert mean.estimate().covers_training_seeds


def test_the_effect_of_the_drop_cancels_in_a_difference():
    drop_effect = np.random.default_rng(0).normal(size=100)
    difference = average(drop_effect + 1, drop_effect + 1) - average(drop_effect)
    assert get_ends(difference) == pytest.approx((1, 1))
    assert difference.estimate().covers_training_seeds


@pytest.mark.parametrize("seed_std", [0.02, 0.3])
def test_a_ratio_is_covered_whichever_variance_is_larger(seed_std):
    rng, is_covered = np.random.default_rng(1), []
    for _ in range(500):
        drop_effect = rng.normal(size=200)
        learned = [8 - drop_effect + rng.normal(scale=seed_std) for _ in range(3)]
        low, high = get_ends(average(*learned) / average(4 + drop_effect))
        is_covered.append(low < 2 < high)
    assert 0.92 < np.mean(is_covered) < 0.985


def test_an_interval_stays_inside_the_range():
    seeds = [replace(compute_mean(np.full(50, x)), value_range=(1, 20)) for x in (8.0, 14.0)]
    assert get_ends(average_seeds(seeds)) == (1, 20)


def test_a_missing_upper_bound_follows_the_sign_of_the_arithmetic():
    bounded = compute_mean(np.random.default_rng(0).normal(size=50))
    unbounded = replace(bounded, allowance=(0, math.inf))
    for quantity, expected in [
        (unbounded - bounded, [False, True]),
        (3 - unbounded, [True, False]),
        (unbounded - unbounded, [True, True]),
        (10 * np.log10(10 ** (unbounded / 10) + 1), [False, True]),
    ]:
        assert list(np.isinf(get_ends(quantity))) == expected
