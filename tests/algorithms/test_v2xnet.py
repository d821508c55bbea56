import dataclasses
import itertools
import shlex

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

from v2xlab import Estimate, InputError, evaluate, load_scenario, train
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS
from v2xlab.algorithms.v2xnet.critic import compute_counterfactual_values
from v2xlab.algorithms.v2xnet.goal import sample_frontier
from v2xlab.algorithms.v2xnet.network import gather_neighbours, sum_weighted_rows
from v2xlab.algorithms.v2xnet.policy import V2XNetPolicy
from v2xlab.cli.main import app
from v2xlab.envs.factory import make_environment
from v2xlab.networks.layers import quantise_uniformly
from v2xlab.policies.base import decode_actions
from v2xlab.policies.rollout import RolloutStep
from v2xlab.training import api as training
from v2xlab.training.pretrained import get_pretrained_directory, open_pretrained_run
from v2xlab.training.report_tables import build_report_tables
from v2xlab.training.trainer import Trainer

HARD = {"traffic.payload_bytes": 6360}


def test_the_custom_gradients_equal_autodiff():
    rng = np.random.default_rng(0)
    values, weights = (rng.normal(size=x).astype("f") for x in ((2, 5, 7), (3, 5, 7)))
    neighbours = rng.integers(5, size=(3, 5, 7))

    def compute_custom(values, weights):
        return (sum_weighted_rows(weights, gather_neighbours(values, neighbours)) ** 2).sum()

    def compute_reference(values, weights):
        return (
            jnp.einsum("nld,vnld->vld", weights, values[:, neighbours, np.arange(7)]) ** 2
        ).sum()

    actual, expected = (
        jax.jit(jax.grad(f, (0, 1)))(values, weights) for f in (compute_custom, compute_reference)
    )
    for each, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(each, expected_value, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bits", [1, 3])
def test_a_message_value_has_two_to_the_bits_levels(bits):
    levels = np.unique(quantise_uniformly(np.linspace(-1, 1, 999, dtype="f"), bits))
    np.testing.assert_allclose(levels, np.linspace(-1, 1, 2**bits), atol=1e-6)


def test_counterfactual_values_equal_resimulation_with_another_action(keys):
    """Without a payload the slots are independent, so the critic has no effect."""
    overrides = {
        "links.count": 3,
        "spectrum.bands": 2,
        "vehicle.duplex": "half",
        "links.uplink_vehicles": "separate",
        "traffic.payload_bytes": "unlimited",
        "reward.name": "sum-rate",
        "priority.a.links": [1],
        "priority.a.rate_weight": 3,
        "priority.a.interference_weight": 1,
    }
    scenario = load_scenario("paper-amarl", overrides)
    network = open_pretrained_run("v2xnet", load_scenario("paper-amarl")).network
    policy, actions = (
        V2XNetPolicy.create(network.actor, scenario, scenario.slots),
        scenario.action_count,
    )
    taken = np.random.default_rng(0).integers(actions, size=(3, 16))
    changed = np.repeat(taken[None, None], actions, axis=0).repeat(3, axis=1)
    for action, link in itertools.product(range(actions), range(3)):
        changed[action, link, link] = action

    @eqx.filter_jit
    def compute_values_and_rewards(env):
        state = env.init_state(env.create_drops(keys(16)))
        view = env.observe(state, "partial")

        def simulate(action):
            return env.simulate_slot(state, decode_actions(action, view))[1]

        slot = RolloutStep(state, view, policy.initial_memory(view), simulate(taken))
        values = compute_counterfactual_values(env, network.critic, policy, slot)
        return values.action_value, jax.vmap(jax.vmap(lambda x: simulate(x).reward))(changed)

    value, reward = map(np.asarray, compute_values_and_rewards(make_environment(scenario)))
    assert np.ptp(reward, axis=0).max() > 5
    np.testing.assert_allclose(value - value[0], reward - reward[0], atol=2e-3)


def test_the_pretrained_weights_deliver_at_little_cost_to_the_uplinks():
    result = evaluate(["v2xnet", "best-sinr"], "paper-amarl", overrides=HARD, drops=320)
    assert result["v2xnet"]["delivery_probability"].mean > 0.94
    assert result.difference("v2xnet", "best-sinr")["delivery_probability"].low > 0.05
    assert result["v2xnet"]["signalling_bits_per_slot"].mean == 4 * 4 * 2 * 2 * 3
    assert (result.results[0].view, result.results[0].notes) == ("partial", [])


@pytest.mark.usefixtures("xla_optimisations")
def test_a_lower_goal_is_met_at_a_higher_v2i_rate(monkeypatch):
    monkeypatch.setattr("v2xlab.algorithms.v2xnet.algorithm._CALIBRATION_LINK_COUNT", 1280)
    high, modest, impossible = (
        evaluate("v2xnet", "paper-amarl", overrides=HARD | {"goal.delivery": x}, drops=320)
        for x in ("high", 0.8, 0.999)
    )
    assert 0.78 < modest["v2xnet"]["delivery_probability"].mean < 0.88
    assert modest["v2xnet"]["v2i_sum_rate_mbps"].low > high["v2xnet"]["v2i_sum_rate_mbps"].high
    assert "0.8 is met" in modest.results[0].notes[0]
    assert "0.999 is out of reach" in impossible.results[0].notes[0]


def test_the_frontier_is_sampled_densely_where_it_bends():
    """Delivery rises up to a penalty of 2, and the rate falls from there to 6."""

    def measure(penalties):
        curve = np.clip([np.log(penalties) / np.log(2), np.log(np.divide(6, penalties))], 0, 1)
        names = "delivery_probability", "v2i_sum_rate_mbps"
        return [
            {k: Estimate(x, x, x) for k, x in zip(names, point, strict=True)} for point in curve.T
        ]

    def compute_longest_gap(points):
        return np.hypot(*np.diff([[x.mean for x in p.values()] for p in points], axis=0).T).max()

    points = sample_frontier(measure)
    assert list(points) == sorted(points)
    assert (len(points), min(points), max(points)) == pytest.approx((10, 0.2, 200))
    assert compute_longest_gap(points.values()) < 0.6 * compute_longest_gap(
        measure(np.geomspace(0.2, 200, 10))
    )


def test_the_report_has_a_frontier_only_under_a_delivery_goal():
    def build_tables(scenario, overrides):
        evaluation = evaluate("random", scenario, overrides=overrides, drops=320, progress=False)
        run = open_pretrained_run("v2xnet", evaluation.scenario)
        return build_report_tables(run, evaluation, "mine")

    frontier = build_tables("paper-amarl", HARD)["frontier"]
    assert list(frontier)[:5] == ["price", "metric", "mean", "low", "high"]
    assert set(frontier["policy"]) == {"mine"}
    means = (
        frontier.pivot(index="price", columns="metric", values="mean").iloc[[0, -1]].diff().iloc[-1]
    )
    assert means["delivery_probability"] > 0 > means["v2i_sum_rate_mbps"]
    assert (
        build_tables("paper-priority", {"traffic.deadline_ms": 20, "priority.emergency.links": []})
        == {}
    )


def test_it_delivers_without_messages_and_notes_settings_outside_its_training():
    overrides = HARD | {"messages.loss_probability": 1.0, "power.v2i_dbm": 34}
    (result,) = evaluate("v2xnet", "paper-amarl", overrides=overrides, drops=320).results
    assert result.metrics["delivery_probability"].mean > 0.88
    assert result.notes == [
        "Used outside its training on paper-amarl: power.v2i_dbm is 34.0, not 35.0."
    ]


def test_weights_for_one_kind_of_goal_are_refused_for_another():
    with pytest.raises(InputError, match=r"trained for a delivery goal.*an unlimited payload"):
        evaluate("v2xnet", "urban", overrides={"traffic.payload_bytes": "unlimited"})


@pytest.mark.usefixtures("xla_optimisations")
def test_a_priority_class_is_served_first():
    def measure_miss_probability(rate_weight):
        members = {"links": [0, 1], "rate_weight": rate_weight, "interference_weight": 0}
        overrides = {"links.count": 16, "spectrum.bands": 2, "priority.a": members}
        result = evaluate("v2xnet", "urban", overrides=overrides, drops=160)
        return 1 - result["v2xnet"]["a_delivery_probability"].mean

    assert measure_miss_probability(10) < 0.6 * measure_miss_probability(1)


@pytest.mark.parametrize(
    ("algorithm", "preset"),
    [(k, x) for k, v in BUILTIN_ALGORITHMS.items() for x in v.pretrained_presets],
)
def test_pretrained_weights_have_the_command_that_trains_them(algorithm, preset, monkeypatch):
    configs = []

    def record_config(config, *_):
        configs.append(config)
        raise SystemExit

    monkeypatch.setattr(training, "Trainer", record_config)
    command = (get_pretrained_directory(algorithm, preset) / "command.txt").read_text()
    CliRunner().invoke(app, shlex.split(command)[1:])
    stored = open_pretrained_run(algorithm, load_scenario(preset)).run_config
    scenario = stored.scenario.model_copy(update={"description": load_scenario(preset).description})
    assert configs == [dataclasses.replace(stored, scenario=scenario)]


def test_it_learns_to_alternate_slots_and_resumes_to_the_same_bytes(tmp_path):
    """Each link's receiver is the other's transmitter, so only one link can succeed in a slot."""
    overrides = {
        "links.count": 2,
        "links.uplink_vehicles": "separate",
        "spectrum.bands": 1,
        "power.v2i_dbm": -100,
        "power.v2v_backoff_db": [0, "off"],
        "traffic.deadline_ms": 8,
        "traffic.payload_bytes": 1000,
        "train.episodes": 9000,
        "train.validate_every": 5000,
        "train.validation_drops": 320,
        "train.payload_factors": [1, 1],
        "train.message_rounds": 1,
        "train.width": 16,
    }
    run = train("v2xnet", "paper-amarl", out=tmp_path / "a", overrides=overrides, progress=False)
    delivered = run.metrics()["delivery_probability"]
    assert run.best_episode == 9000
    assert delivered[-10:].mean() > delivered[:2].mean() + 0.1

    (tmp_path / "b").mkdir()
    Trainer(run.run_config, tmp_path / "b").advance()
    train("v2xnet", out=tmp_path / "b", resume=True, progress=False)
    for name in ("weights.safetensors", "metrics.csv", "validation.csv"):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"links.count": 256, "train.parallel_episodes": 12_000}, "GiB"),
        ({"train.variants": ["links.cont=3"]}, "Did you mean 'links.count'"),
        ({"train.variants": ["view=local"]}, "cannot change"),
        ({"goal.delivery": 99}, "goal.delivery"),
    ],
)
def test_invalid_training_settings_are_refused_before_anything_is_written(
    overrides, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        train("v2xnet", "urban", out=tmp_path / "run", overrides=overrides)
    assert not (tmp_path / "run").exists()
