from dataclasses import astuple, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import Allocation, Policy, evaluate, load_scenario
from v2xlab.envs.factory import make_environment
from v2xlab.evaluation import close_passes
from v2xlab.policies.heuristics import BestSinr
from v2xlab.policies.rollout import rollout_episode

DROPS = 700
SETTINGS = {
    "traffic.deadline_ms": 20,
    "traffic.payload_bytes": 1500,
    "priority.fire": {"links": [3, 1], "interference_weight": 2e5, "max_interference_dbm": -20},
    "priority.bus": {"links": [2], "rate_weight": 3, "max_interference_dbm": -90},
}


class StarvesLinkOne(Policy):
    view = "local"

    def __call__(self, memory, view, noise):
        best = BestSinr()(None, view, noise)[1]
        return None, Allocation(best.band, best.power_mw * (jnp.arange(4) != 1)[:, None])


@pytest.fixture(scope="module")
def evaluation():
    """On the test drops alone, so that every metric follows from `slots`."""
    policies = {"best": "best-sinr", "starves": StarvesLinkOne()}
    sample = replace(close_passes.UNWEIGHTED, covers_tail=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("v2xlab.experiments.evaluate.sample_close_passes", lambda *_: sample)
        patch.setattr("v2xlab.evaluation.accumulator._MAX_INFLUENCE_DB", np.inf)
        return evaluate(policies, "paper-amarl", overrides=SETTINGS, drops=DROPS, progress=False)


@pytest.fixture(scope="module")
def slots(keys):
    """The same episodes under `best-sinr`, slot by slot."""
    env = make_environment(load_scenario("paper-amarl", SETTINGS))

    @eqx.filter_jit
    def collect_records():
        drop = env.create_drops(keys(DROPS))
        return rollout_episode(env, BestSinr(), drop, lambda x: (x.view.load > 0, x.record))[1]

    active, record = jax.device_get(collect_records())
    interference_lin = np.take_along_axis(record.budget.sensed_lin, record.sent.band[:, None], 1)[
        :, 0
    ]
    return active, record, np.float64(interference_lin) * 10**-11.4


def test_each_class_has_its_own_weights_in_the_reward(slots):
    active, record, interference_mw = slots
    weighted_se = np.where(active, record.budget.v2v_se, 40) * np.array([1, 1, 3, 1])[:, None]
    cost = (interference_mw * active * np.array([0, 2e5, 8e5, 2e5])[:, None]).sum(axis=1)
    rates = 0.1 * record.budget.v2i_se.sum(axis=1) + 0.9 * weighted_se.sum(axis=1)
    assert cost.mean() > 1
    expected = rates - np.arange(20)[:, None] / 1000 - cost
    np.testing.assert_allclose(record.reward, expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize(
    ("group", "links"), [("fire", [1, 3]), ("bus", [2]), ("priority", [1, 2, 3]), ("common", [0])]
)
def test_class_metrics_follow_from_the_slots(group, links, evaluation, slots):
    active, record, interference_mw = slots
    weight = (active / active.sum(axis=0))[:, links]
    interference_dbm = 10 * np.log10(interference_mw[:, links])
    mean_dbm = 10 * np.log10(np.average(interference_mw[:, links], weights=weight))
    expected = {
        "interference_dbm": mean_dbm,
        "rate_mbps": record.budget.v2v_se[:, links].mean(),
        "delivery_probability": (record.left_bits[-1, links] == 0).mean(),
    }
    if limit_dbm := {"fire": -20, "bus": -90}.get(group):
        expected["over_limit_probability"] = np.average(
            interference_dbm > limit_dbm, weights=weight
        )
    if group != "common":
        common_dbm = evaluation["best"]["common_interference_dbm"].mean
        expected["interference_gap_db"] = common_dbm - mean_dbm
    for name, value in expected.items():
        assert evaluation["best"][f"{group}_{name}"].mean == pytest.approx(value, abs=2e-3)
    for percent in (50, 90, 99):
        level_dbm = np.percentile(interference_dbm, percent, weights=weight, method="inverted_cdf")
        estimate = evaluation["best"][f"{group}_interference_p{percent}_dbm"]
        assert estimate.mean == pytest.approx(level_dbm, abs=0.5)
        assert estimate.low < estimate.mean < estimate.high


def test_constraints_are_checked_against_random_even_if_it_was_not_requested(evaluation):
    best, starves = (
        {(x.name, x.subject): x for x in result.constraints} for result in evaluation.results
    )
    assert [x.verdict for x in best.values()][:3] == ["fails", "holds", "holds"]
    level = evaluation["best"]["bus_interference_dbm"]
    margin = astuple(best["interference", "bus"].margin)[:3]
    assert margin == pytest.approx((-90 - level.mean, -90 - level.high, -90 - level.low))
    assert starves["v2v_rate", "link 1"].verdict == "fails"
    assert evaluation.to_dict()["results"][1]["constraints"][3]["verdict"] == "fails"


def test_a_difference_in_decibels_is_the_ratio_of_the_means(evaluation):
    best, starves = (evaluation[x]["common_interference_dbm"].mean for x in ("best", "starves"))
    difference = evaluation.difference("best", "starves")["common_interference_dbm"]
    assert difference.mean == pytest.approx(best - starves)
    assert difference.low < difference.mean < difference.high
