import math

import numpy as np
import pytest

from v2xlab.phy.outage import compute_sinr_threshold_lin


@pytest.mark.parametrize(
    ("payload_bits", "symbol_count", "block_count", "outage", "expected_db"),
    [(12800, 84, 20, 1e-5, 31.5), (12800, 84, 30, 1e-5, 22.1), (8480, 1000, 100, 0.01, -11.0)],
)
def test_thresholds_match_independent_values(
    payload_bits, symbol_count, block_count, outage, expected_db
):
    threshold_lin = compute_sinr_threshold_lin(
        payload_bits / (symbol_count * block_count), block_count, outage
    )
    assert 10 * math.log10(threshold_lin) == pytest.approx(expected_db, abs=0.06)


@pytest.mark.parametrize(("mean_se", "block_count", "outage"), [(0.3, 5, 0.02), (6, 20, 0.3)])
def test_sampled_outage_at_the_threshold_equals_the_target(mean_se, block_count, outage):
    fading_lin = np.random.default_rng(0).exponential(size=(400_000, block_count))
    se = np.log2(1 + compute_sinr_threshold_lin(mean_se, block_count, outage) * fading_lin).mean(
        axis=1
    )
    assert (se < mean_se).mean() == pytest.approx(outage, rel=0.05)


@pytest.mark.parametrize("outage", [1e-9, 0.01, 0.3])
def test_one_block_approximates_the_rayleigh_closed_form(outage):
    ratio = compute_sinr_threshold_lin(1, 1, outage) * -math.log1p(-outage)
    assert abs(10 * math.log10(ratio)) < 0.7


@pytest.mark.parametrize("case", [(1e9, 1, 1e-9), (1e-12, 10_000, 0.3), (1, 10_000, 1e-9)])
def test_extreme_arguments_give_a_threshold_within_the_float32_range(case):
    assert 1e-30 < compute_sinr_threshold_lin(*case) < 1e30
