import equinox as eqx
import jax
import numpy as np
import pytest

from v2xlab import evaluate, load_scenario
from v2xlab.envs.factory import make_environment
from v2xlab.envs.features import compute_features, compute_noisy_features

NOISE = "feedback.input_noise_db"
# Without other links, best-sinr selects the best band whenever its CSI is exact.
SHORT = {"links.count": 1, "traffic.deadline_ms": 10, "traffic.payload_bytes": "unlimited"}


@pytest.fixture(scope="module")
def views(keys):
    """The noisy and the exact `full` view of the same slot."""

    @eqx.filter_jit
    def observe(env):
        state = env.init_state(env.create_drops(keys(2000)))
        return [env.observe(state, "full", is_exact=x) for x in (False, True)]

    return jax.device_get(observe(make_environment(load_scenario("paper-amarl", {NOISE: -3}))))


@pytest.mark.parametrize(
    "field", ["sensed_lin", "own_gain_lin", "bs_gain_lin", "uplink_lin", "v2i_signal_lin"]
)
def test_a_measurement_has_a_rician_error_with_mean_one(field, views):
    factor = np.divide(*(getattr(view, field) for view in views))
    k_factor = 10**0.3
    assert factor.mean() == pytest.approx(1, abs=0.03)
    assert factor.var() == pytest.approx((1 + 2 * k_factor) / (1 + k_factor) ** 2, rel=0.1)


def test_a_path_has_one_error_and_the_payload_and_time_have_none(views, keys):
    noisy, exact = views
    own_gain_lin = np.einsum("blld->bld", noisy.incoming_gain_lin)
    np.testing.assert_allclose(own_gain_lin, noisy.own_gain_lin, rtol=1e-5)
    np.testing.assert_array_equal(compute_features(noisy)[:, -2:], compute_features(exact)[:, -2:])
    is_exact = np.all(
        compute_noisy_features(exact, "", 0.0, keys(2000)) == compute_features(exact), axis=(0, 2)
    )
    assert list(np.flatnonzero(is_exact[::-1])) == [0, 1]


@pytest.mark.parametrize(("target", "is_affected"), [("readings", True), ("features", False)])
def test_heuristics_observe_the_noise_unless_the_scenario_exempts_them(target, is_affected):
    exact, noisy = (
        evaluate("best-sinr", "paper-amarl", overrides=SHORT | x, drops=300, progress=False)
        for x in ({}, {NOISE: 10, "feedback.input_noise_on": target})
    )
    before, after = (x["best-sinr"]["v2v_sum_rate_mbps"].mean for x in (exact, noisy))
    assert after < 0.98 * before if is_affected else after == before
    assert any("only learned policies" in note for note in noisy.notes) != is_affected
