import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from v2xlab import Allocation, load_scenario
from v2xlab.channel.gains import Channel, Paths
from v2xlab.core.reductions import make_index_column
from v2xlab.envs.factory import make_environment
from v2xlab.phy.sinr import compute_link_budget

DROP_COUNT = 200_000
FADING_MODELS = ["independent", "correlated"]


def make_fixed_channel(rng, fading):
    """Two links on one band, each with a mean SNR of 10 and a mean INR of 2."""

    def make_paths(gain_lin, first_index):
        gain_lin = jnp.array(gain_lin)[..., None]
        key = rng.bits(first_index + jnp.arange(gain_lin.size).reshape(gain_lin.shape))
        return Paths(gain_lin, key, jnp.array([0.11]), jnp.array([0.07]))

    gains_lin = [[10.0, 2.0], [2.0, 10.0]], [1.0, 1.0], [[0.0, 0.0]], [5.0]
    paths = (make_paths(gain_lin, 10 * index) for index, gain_lin in enumerate(gains_lin))
    return Channel(*paths, rng.fold(1), fading, True)


@pytest.mark.parametrize("fading", FADING_MODELS)
def test_outage_matches_the_closed_form(fading, keys):
    """P(SINR < t) = 1 - exp(-t N / S) / (1 + t I / S), for mean powers S and I."""
    allocation = Allocation(jnp.zeros((2, DROP_COUNT), jnp.int32), jnp.ones((2, DROP_COUNT)))
    channel = make_fixed_channel(keys(DROP_COUNT), fading)
    gains = eqx.filter_jit(channel.compute_gains)(jnp.array(7), allocation.band)
    budget = compute_link_budget(gains, allocation, 1.0, False)
    sinr_lin = 2 ** np.asarray(budget.v2v_se).ravel() - 1
    for threshold_lin in (0.05, 0.5, 2.0, 10.0):
        expected = 1 - np.exp(-threshold_lin / 10) / (1 + threshold_lin * 2 / 10)
        standard_error = np.sqrt(expected * (1 - expected) / sinr_lin.size)
        assert (sinr_lin < threshold_lin).mean() == pytest.approx(expected, abs=4 * standard_error)


@pytest.mark.parametrize("fading", FADING_MODELS)
def test_power_is_exponential_and_independent_between_bands_and_paths(fading, keys):
    channel, band = make_fixed_channel(keys(DROP_COUNT), fading), make_index_column(2)[:, None]
    power_lin = np.asarray(channel.compute_gain_lin(channel.link_to_bs, jnp.array(3), band))
    assert stats.kstest(power_lin.ravel(), "expon").pvalue > 0.001
    np.testing.assert_allclose(np.corrcoef(power_lin.reshape(4, -1)), np.eye(4), atol=0.01)


@pytest.mark.parametrize(
    ("fading", "carrier_ghz", "speed_kmh", "lag_1_correlation"),
    [
        ("correlated", 2.0, 60, 0.8818),
        ("correlated", 2.0, 100, 0.6891),
        ("correlated", 5.9, 140, -0.2388),
        ("independent", 2.0, 60, 0.0),
    ],
)
def test_autocorrelation_matches_the_doppler_shift(
    fading, carrier_ghz, speed_kmh, lag_1_correlation, keys
):
    """The power's correlation is the square of the field's, which has one J0 per moving end."""
    overrides = {
        "fading.model": fading,
        "spectrum.carrier_ghz": carrier_ghz,
        "mobility.speed_mps": [speed_kmh / 3.6] * 2,
    }
    lags = np.array([0, 1, 2, 3, 5, 6, 20])

    @eqx.filter_jit
    def sample_fading(env, rng):
        channel = env.init_state(env.create_drops(rng)).channel
        slot, band = 40 + lags[:, None, None], jnp.zeros((1, 1), jnp.int32)
        groups = channel.link_to_bs, channel.own_paths
        return [channel.compute_gain_lin(paths, slot, band) / paths.gain_lin for paths in groups]

    env = make_environment(load_scenario("paper-liang", overrides))
    v2i_lin, v2v_lin = sample_fading(env, keys(30_000))
    doppler_hz = speed_kmh / 3.6 * carrier_ghz * 1e9 / 3e8
    correlation = special.j0(2 * np.pi * doppler_hz * lags / 1000)
    if fading == "independent":
        correlation = 1.0 * (lags == 0)
    assert correlation[1] == pytest.approx(lag_1_correlation, abs=1e-4)
    for power_lin, expected in ((v2i_lin, correlation**2), (v2v_lin, correlation**4)):
        actual = np.corrcoef(power_lin.reshape(len(lags), -1))[0]
        np.testing.assert_allclose(actual, expected, atol=0.015)
