"""IPPO, MAPPO, VDN and QMIX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import train
from v2xlab.algorithms.features import count_team_inputs
from v2xlab.algorithms.mappo import IPPO, TeamSettings
from v2xlab.algorithms.ppo import PolicyTargets
from v2xlab.algorithms.registry import find_algorithm
from v2xlab.training.api import make_run_config

# Each link's receiver is the other's transmitter, so they must use different bands.
TWO_LINKS = {
    "links.count": 2,
    "links.uplink_vehicles": "separate",
    "spectrum.bands": 2,
    "power.v2i_dbm": -100,
    "power.v2v_backoff_db": [0],
    "reward.name": "sum-rate",
    "traffic.payload_bytes": "unlimited",
    "traffic.deadline_ms": 4,
    "train.hidden": [16],
    "train.discount": 0.0,
    "train.validation_drops": 160,
}


@pytest.mark.parametrize(("algorithm", "episodes"), [("mappo", 8000), ("qmix", 2000)])
def test_two_links_learn_to_use_different_bands(algorithm, episodes, tmp_path):
    overrides = TWO_LINKS | {"train.episodes": episodes}
    run = train(algorithm, "paper-amarl", out=tmp_path, overrides=overrides, progress=False)
    random_mbps = run.metrics()["v2v_sum_rate_mbps"][: 1 if algorithm == "mappo" else 100].mean()
    learned = run.validation().query("metric == 'v2v_sum_rate_mbps'")["mean"].max()
    # Random links use different bands in half of the slots, and get almost no rate in the rest.
    assert learned > 1.6 * random_mbps


def make_network_and_inputs(algorithm):
    config = make_run_config(algorithm, "paper-amarl", {}, 0, None)
    rng = np.random.default_rng(0)
    layout = config.infer_network_layout()
    network = jax.tree.map(lambda x: 0.3 * rng.normal(size=x.shape), layout)
    return network, rng.normal(size=(4, count_team_inputs(config.scenario), 50)), rng


def test_vdn_sums_values_and_qmix_mixes_them_monotonically():
    vdn, inputs, rng = make_network_and_inputs("vdn")
    qmix, values = make_network_and_inputs("qmix")[0], rng.normal(size=(4, 50))
    np.testing.assert_allclose(vdn.team_value(values, inputs)[0], values.sum(axis=0), atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: qmix.team_value(x, inputs).sum()))(values)
    assert gradient.min() >= 0
    assert gradient.std() > 0.1


@pytest.mark.parametrize("algorithm", ["ippo", "mappo"])
def test_only_mappos_critic_observes_the_other_links(algorithm):
    network, inputs, _ = make_network_and_inputs(algorithm)
    changed = np.concatenate([inputs[:1], inputs[1:] + 1])
    compute_values = find_algorithm(algorithm)(TeamSettings()).compute_values
    before, after = (compute_values(network, x, 1)[0] for x in (inputs, changed))
    assert np.allclose(before, after) == (algorithm == "ippo")


@pytest.mark.parametrize(
    ("trace_decay", "expected"), [(1.0, [2 + 0.5 * 4, 4, 0]), (0.0, [2 + 0.5 * 20, 4 + 0.5 * 0, 0])]
)
def test_lambda_returns_range_from_monte_carlo_to_one_step(trace_decay, expected):
    algorithm = IPPO(TeamSettings(trace_decay=trace_decay))
    actual = algorithm.compute_future_returns(jnp.array([1.0, 2, 4]), jnp.array([10.0, 20, 0]), 0.5)
    np.testing.assert_allclose(actual, expected)


def test_the_surrogate_gradient_is_zero_beyond_the_clip_range():
    targets = PolicyTargets(jnp.log(jnp.full((2, 1, 1), 0.5)), jnp.array([[[1.0]], [[0.0]]]), True)
    compute_loss = IPPO(TeamSettings(clip=0.2, temperature=(1e-30, 1e-30))).compute_policy_loss
    gradient = jax.jit(jax.grad(lambda x: compute_loss(x * targets.advantage, targets, 0.0)))
    assert gradient(0.0) == pytest.approx(-0.5)
    assert gradient(1.0) == pytest.approx(0, abs=1e-20)
