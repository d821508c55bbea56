import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from v2xlab.envs.metrics import MetricSpec
from v2xlab.evaluation.jackknife import average_results, average_seeds, compute_mean
from v2xlab.evaluation.statistics import (
    add_to_groups,
    add_wilson_interval,
    compute_group_mean,
    compute_quantile,
    subtract_results,
)

DELIVERY = "delivery_probability"
SPECS = {DELIVERY: MetricSpec("Delivery", estimator="proportion"), "rate": MetricSpec("Rate")}


def compute_proportion(samples):
    return replace(add_wilson_interval(compute_mean(samples), len(samples)), value_range=(0, 1))


def get_ends(quantity):
    estimate = quantity.estimate()
    return estimate.low, estimate.high


@given(st.integers(1, 60))
def test_intervals_match_scipy_however_the_samples_arrive(batch_size):
    rng = np.random.default_rng(0)
    first = 1e6 + rng.normal(size=50)
    second = first + rng.normal(0.1, 0.01, 50)
    sums, values = np.zeros((2, 2, 50)), np.array([[first, second], np.ones((2, 50))])
    for index in np.split(np.arange(50), range(batch_size, 50, batch_size)):
        add_to_groups(sums, index, values[..., index])
    means = [compute_group_mean(sums, row) for row in range(2)]
    expected = stats.ttest_1samp(first, 0).confidence_interval()
    assert get_ends(means[0]) == pytest.approx(expected, abs=1e-6)
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert get_ends(means[1] - means[0]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("success_count", [0, 700, 998, 1000])
def test_a_proportion_gets_wilsons_interval(success_count):
    expected = stats.binomtest(success_count, 1000).proportion_ci(method="wilson")
    actual = get_ends(compute_proportion(np.arange(1000) < success_count))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_proportion_of_links_that_fail_together_is_covered_95_times_in_100():
    rng = np.random.default_rng(0)
    trials = rng.binomial(8, rng.beta(4, 1, (2000, 200))) / 8
    ends = (get_ends(compute_proportion(trial)) for trial in trials)
    assert np.mean([low <= 0.8 <= high for low, high in ends]) == pytest.approx(0.95, abs=0.015)


def test_seeds_that_all_deliver_everything_keep_the_interval_of_their_drops():
    ends = get_ends(average_seeds([compute_proportion(np.ones(1000))] * 3))
    assert ends == pytest.approx((0.9962, 1), abs=1e-4)


@pytest.mark.parametrize("miss_probability", [5e-4, 3e-3, 0.05])
def test_a_difference_between_rare_misses_is_covered(miss_probability):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(1500):
        first, second = (
            {
                DELIVERY: compute_proportion(rng.random(1000) >= x),
                "rate": compute_mean(x + np.ones(9)),
            }
            for x in (0, miss_probability)
        )
        low, high = get_ends(subtract_results(first, second, SPECS, 1000)[DELIVERY])
        is_covered.append(low <= miss_probability <= high)
    assert np.mean(is_covered) > 0.92


@pytest.mark.parametrize("seed_std", [0, 0.05, 0.15, 0.3, 1])
def test_three_seeds_rarely_claim_a_difference_that_does_not_exist(seed_std):
    rng, claim_count, trial_count = np.random.default_rng(0), 0, 600
    for _ in range(trial_count):
        first, second = (
            average_results(
                [{"rate": compute_mean(drop_effect + rng.normal(scale=seed_std))} for _ in range(3)]
            )
            for drop_effect in rng.normal(size=(2, 100))
        )
        difference = subtract_results(first, second, SPECS, 100)["rate"].estimate()
        claim_count += not difference.low <= 0 <= difference.high
    assert 0.02 < claim_count / trial_count <= 0.08


def estimate_quantile(fraction, values):
    levels = np.linspace(-8, 8, 161)
    cdf = (values[..., None] <= levels).mean(axis=1)
    return get_ends(compute_quantile(fraction, levels, cdf.mean(axis=0), cdf.var(axis=0), len(cdf)))


def test_a_quantile_of_values_that_cluster_in_drops_is_covered_95_times_in_100():
    rng, expected, is_covered = np.random.default_rng(0), stats.norm.ppf(0.9) * np.hypot(1, 0.5), []
    for _ in range(600):
        low, high = estimate_quantile(
            0.9, rng.normal(size=(200, 1)) + rng.normal(0, 0.5, (200, 10))
        )
        is_covered.append(low <= expected <= high)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.025)


def test_too_few_drops_cannot_bound_a_low_quantile():
    assert estimate_quantile(0.01, np.random.default_rng(0).normal(size=(100, 10)))[0] == -math.inf


def test_an_end_beyond_the_levels_is_unbounded():
    values = np.random.default_rng(0).normal(size=(100, 1))
    values -= np.median(values)
    assert estimate_quantile(0.5, values + 7.95)[1] == math.inf
    assert estimate_quantile(0.5, values - 7.95)[0] == -math.inf


def test_too_few_drops_cannot_bound_a_high_quantile():
    assert estimate_quantile(0.99, np.random.default_rng(0).normal(size=(100, 10)))[1] == math.inf
