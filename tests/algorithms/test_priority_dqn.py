import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import InputError, evaluate, halves, load_scenario, train
from v2xlab.algorithms.priority_dqn import Station
from v2xlab.config.priority import Feedback
from v2xlab.envs.factory import make_environment
from v2xlab.evaluation.close_passes import UNWEIGHTED

# Small enough to learn in seconds. The uplinks are quiet, and the weight is so high that the
# priority link should seldom share its band.
SMALL = {
    "links.count": 2,
    "spectrum.bands": 3,
    "priority.emergency.interference_weight": 1e9,
    "power.v2i_dbm": -10,
}
QUICK = {
    "train.episodes": 1030,
    "train.updates_per_episode": 3,
    "train.hidden": [32, 32],
    "train.batch_size": 128,
    "train.weight_averaging": 0.99,
    "train.validate_every": 520,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, short_priority_overrides):
    directory, overrides = (
        tmp_path_factory.mktemp("station"),
        short_priority_overrides | SMALL | QUICK,
    )
    return {
        name: train(
            name, "paper-priority", out=directory / name, overrides=overrides, progress=False
        )
        for name in ("priority-dqn", "c-decision")
    }


@pytest.fixture(scope="module")
def view(runs, keys):
    env = make_environment(runs["priority-dqn"].scenario)
    return eqx.filter_jit(
        lambda: env.observe(env.init_state(env.create_drops(keys(4000))), "local")
    )()


def to_measurements(view, link):
    """Return a link's observation in dB and dBm, for the paper's radios."""
    sensed_db, to_bs_db, own_db = (
        10 * np.log10(np.asarray(x)[:, link].T)
        for x in (view.sensed_lin, view.bs_gain_lin, view.own_gain_lin)
    )
    return {
        "interference_dbm": sensed_db - 114,
        "loss_to_bs_db": 3 + 8 - 5 + 114 - to_bs_db,
        "own_loss_db": 3 + 3 - 9 + 114 - own_db,
    }


def test_priority_dqn_approaches_the_optimum_and_only_its_reward_has_the_priority_term(
    runs, monkeypatch
):
    # A run this short has met no close pass, so it is evaluated on ordinary drops.
    monkeypatch.setattr("v2xlab.experiments.evaluate.sample_close_passes", lambda *_: UNWEIGHTED)
    evaluation = evaluate(runs | {x: x for x in ("optimum", "random")}, progress=False)
    reward = {x.policy: x.metrics["objective"].mean for x in evaluation.results}
    assert reward["priority-dqn"] > 0.9 * reward["optimum"]
    assert reward["random"] < 0.6 * reward["optimum"]
    own = {name: run.metrics() for name, run in runs.items()}
    rates = {k: x["v2v_sum_rate_mbps"] + 0.1 * x["v2i_sum_rate_mbps"] for k, x in own.items()}
    np.testing.assert_allclose(own["c-decision"]["objective"], rates["c-decision"], rtol=1e-4)
    cost = 1e9 * 10 ** (own["priority-dqn"]["priority_interference_dbm"] / 10)
    objective = own["priority-dqn"]["objective"]
    np.testing.assert_allclose(objective, rates["priority-dqn"] - cost, rtol=1e-3, atol=1e-3)


def test_every_episode_is_logged_once_and_has_a_new_drop(runs):
    log = runs["priority-dqn"].metrics()
    assert list(log["episode"]) == list(range(1, 1031))
    assert log["v2i_sum_rate_mbps"].nunique() > 1020
    assert log["epsilon"].is_monotonic_decreasing
    assert (log["loss"] > 0).all()


@pytest.mark.parametrize("bits", ["off", 2])
def test_split_inference_matches_the_policy(bits, runs, view, keys):
    run, overrides = runs["priority-dqn"], {"feedback.bits": bits}
    scenario = load_scenario(run.scenario, overrides)
    policy = run.policy_for(scenario)
    whole = eqx.filter_jit(policy)(None, view, keys(4000))[1].band
    vehicles, station = halves(run.path, overrides=overrides)
    feedback = np.stack([half(**to_measurements(view, link)) for link, half in enumerate(vehicles)])
    assert feedback.shape == (2, 4000, 3)
    assert len(np.unique(whole)) == 3
    assert (station(feedback) == whole).mean() > 0.999
    assert list(station(feedback[:, 0].tolist())) == list(whole[:, 0])
    assert policy.signalling_bits(scenario) == 2 * (3 * (32 if bits == "off" else bits) + 2)
    if bits == 2:
        assert {len(np.unique(x)) for x in feedback.swapaxes(1, 2).reshape(6, -1)} <= {3, 4}


def test_each_bit_halves_the_quantisers_error(runs, view):
    def encode(bits):
        vehicle = halves(runs["priority-dqn"], overrides={"feedback.bits": bits}).vehicles[0]
        return vehicle(**to_measurements(view, 0))

    exact = encode("off")
    coarse, fine = (np.median(abs(encode(x) - exact) / exact.std(axis=0)) for x in (3, 6))
    assert 0.05 < coarse < 0.3
    assert fine < coarse / 4


def test_noise_is_relative_to_each_published_value(runs, view, keys):
    network = runs["priority-dqn"].network
    clean = network.inputs(view, Feedback(), keys(4000))
    measurements = to_measurements(view, 1)
    np.testing.assert_allclose(
        clean[1, :3].T, (-measurements["interference_dbm"] - 60) / 60, atol=1e-4
    )
    np.testing.assert_allclose(
        clean[1, 3:6].T, (measurements["loss_to_bs_db"] - 80) / 60, atol=1e-4
    )
    np.testing.assert_allclose(clean[1, 6:9].T, (measurements["own_loss_db"] - 80) / 60, atol=1e-4)

    noisy = network.inputs(
        view, Feedback(input_noise_db=-20.0, input_noise_on="features", noise_db=-6.0), keys(4000)
    )
    factors = np.concatenate([noisy[:, :10] / clean, noisy[:, 10:]], axis=1).reshape(26, -1)
    np.testing.assert_allclose(factors.mean(axis=1), 1, atol=0.03)
    np.testing.assert_allclose(factors.std(axis=1), ([0.1] * 10 + [0.501] * 3) * 2, rtol=0.05)
    np.testing.assert_allclose(np.corrcoef(factors), np.eye(26), atol=0.07)


@pytest.mark.parametrize("key", ["feedback.input_noise_db", "feedback.noise_db"])
def test_weak_noise_changes_nothing_and_strong_noise_lowers_the_rate(key, runs):
    def measure_v2v_mbps(level_db):
        evaluation = evaluate(runs["priority-dqn"], overrides={key: level_db}, progress=False)
        return evaluation.results[0].metrics["v2v_sum_rate_mbps"].mean

    assert measure_v2v_mbps(-100) == pytest.approx(measure_v2v_mbps("off"), rel=1e-3)
    assert measure_v2v_mbps(20) < 0.9 * measure_v2v_mbps("off")


def test_gradients_pass_through_the_quantiser(runs, view, keys):
    run = runs["priority-dqn"]
    network = run.policy_for(load_scenario(run.scenario, {"feedback.bits": 1})).network
    inputs = network.inputs(view, Feedback(), keys(4000))
    gradient = jax.jit(jax.grad(lambda x: x(inputs).mean()))(network).encoders
    assert all(abs(each).max() > 0 for each in gradient.layers.weights)
    assert not gradient.mean.any()
    assert not gradient.variance.any()


def test_joint_actions_cover_every_choice_of_bands_once():
    bands = Station(None, links=3, bands=5).decode_bands(jnp.arange(125)[None])
    np.testing.assert_array_equal(bands, np.indices([5] * 3).reshape(3, -1))


@pytest.mark.parametrize(("links", "size"), [(8, "65,536"), (400, r"about 10\^241")])
def test_too_many_joint_actions_are_refused_before_allocation(links, size, tmp_path):
    tracemalloc.start()
    with pytest.raises(InputError, match=f"{size} joint actions.*16,384.*gnn-rl"):
        train("c-decision", "paper-priority", out=tmp_path / "x", overrides={"links.count": links})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e6
    assert not list(tmp_path.iterdir())


def test_split_inference_rejects_invalid_input(runs, run):
    (vehicle, _), station = halves(runs["c-decision"])
    valid = {"interference_dbm": [-90] * 3, "loss_to_bs_db": [100] * 3, "own_loss_db": [80] * 3}
    assert vehicle(**valid).shape == (3,)
    for change, message in [
        ([80] * 4, "axis of 3"),
        ([[80] * 3] * 2, "same shape"),
        ([80, np.nan, 80], "not finite"),
        ([-80] * 3, "probably a gain"),
        ("high", "array of numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            vehicle(**valid | {"own_loss_db": change})
    with pytest.raises(InputError, match="2 links"):
        station(np.zeros((3, 3)))
    with pytest.raises(
        InputError, match=r"does not support split inference.*priority-dqn, c-decision"
    ):
        halves(run)
