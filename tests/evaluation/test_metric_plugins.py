"""Users' metrics, checked against the slot records of the same drops."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import v2xlab
from v2xlab import InputError, Metric, MetricSpec, evaluate
from v2xlab.core import registry

DROP_COUNT = 80
SHORT = {"traffic.deadline_ms": 10, "traffic.payload_bytes": 1500}
BROADCAST = {
    "traffic.mode": "broadcast",
    "traffic.deadline_ms": 10,
    "mobility.vehicles": 30,
    "broadcast.periods": 2,
    "broadcast.warm_up_periods": 1,
}


class EnergyPerPacket(Metric):
    """It reads only the fields that every task records."""

    spec = MetricSpec("Energy per transmission", "uJ", "ratio")

    def init(self, agent_count, drop_count):
        return {"energy_uj": jnp.zeros((agent_count, drop_count)), "count": jnp.zeros(drop_count)}

    def update(self, state, record):
        power_mw = jnp.where(record.is_warm_up, 0.0, record.sent.power_mw)
        return {
            "energy_uj": state["energy_uj"] + power_mw * self.scenario.traffic.slot_ms,
            "count": state["count"] + (power_mw > 0).sum(axis=0),
        }

    def compute(self, state):
        return state["energy_uj"].sum(axis=0), state["count"]


class PeakRate(Metric):
    spec = MetricSpec("Peak rate", "Mbps", "quantile", quantile=0.25, histogram_range=(0, 32))

    def init(self, agent_count, drop_count):
        return jnp.zeros((agent_count, drop_count))

    def update(self, state, record):
        return jnp.maximum(state, record.v2v_rate_mbps)

    def compute(self, state):
        return state.at[0].set(jnp.nan)


class NeverSilent(PeakRate):
    spec = MetricSpec("Never silent", estimator="proportion")

    def compute(self, state):
        return state >= 0


@pytest.fixture(scope="module", autouse=True)
def _register_metrics():
    registered = dict(registry.REGISTERED)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "jain_index.py"))
    for metric in (EnergyPerPacket, PeakRate, NeverSilent):
        v2xlab.plugin("metric")(metric)
    yield
    registry.REGISTERED.clear()
    registry.REGISTERED.update(registered)


def evaluate_metrics(metrics, policies="random", overrides=SHORT, drops=DROP_COUNT):
    overrides = overrides | {"plugins.metric": metrics}
    return evaluate(policies, "paper-amarl", overrides=overrides, drops=drops, progress=False)


@pytest.fixture(scope="module")
def evaluation():
    metrics = ["jain_index", "EnergyPerPacket", "PeakRate", "NeverSilent"]
    return evaluate_metrics(metrics, ["random", "silent"])


@pytest.fixture(scope="module")
def records(evaluation):
    return evaluation.record_slots("random", range(DROP_COUNT))


def test_jain_index_and_its_interval_follow_from_the_slot_records(evaluation, records):
    rate_mbps = records.v2v_rate_mbps.sum(axis=0) / records.active.sum(axis=0)
    expected = rate_mbps.sum(axis=0) ** 2 / (4 * (rate_mbps**2).sum(axis=0))
    table = evaluation.tabulate_drops().query("policy == 'random'")
    np.testing.assert_allclose(table["jain_index"], expected, rtol=1e-4)
    estimate = evaluation["random"]["jain_index"]
    interval = stats.ttest_1samp(expected, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(interval, abs=2e-3)
    assert evaluation["silent"]["jain_index"].mean == 1
    assert evaluation.difference("silent")["jain_index"].mean == pytest.approx(1 - estimate.mean)


def test_a_ratio_divides_sums_over_all_drops_and_is_nan_without_data(evaluation, records):
    power_mw = records.sent.power_mw
    expected = power_mw.sum(dtype=float) / (power_mw > 0).sum()
    assert evaluation["random"]["EnergyPerPacket"].mean == pytest.approx(expected, rel=1e-4)
    assert np.isnan(evaluation["silent"]["EnergyPerPacket"].mean)
    assert evaluation.to_dict()["results"][1]["metrics"]["EnergyPerPacket"]["mean"] is None


def test_a_quantile_pools_its_samples_and_skips_nan(evaluation, records):
    expected = np.quantile(records.v2v_rate_mbps.max(axis=0)[1:], 0.25)
    estimate = evaluation["random"]["PeakRate"]
    assert estimate.mean == pytest.approx(expected, abs=0.15)
    assert estimate.low < estimate.mean < estimate.high


def test_a_quantile_weights_samples_equally_and_never_clips_them_to_its_range():
    def register_quantile(name, histogram_range):
        spec = MetricSpec(name, estimator="quantile", histogram_range=histogram_range)

        def compute(self, state):
            # Even drops have one sample of 1 in each episode, and odd drops have 2, 3, 4 and 5.
            link, is_odd = jnp.arange(4)[:, None], jnp.arange(state.shape[1]) % 2 == 1
            return jnp.where(is_odd, link + 2.0, jnp.where(link == 0, 1.0, jnp.nan))

        v2xlab.plugin("metric")(type(name, (PeakRate,), {"spec": spec, "compute": compute}))

    ranges = {"Wide": (0, 8), "Narrow": (2.5, 3.5), "Low": (0, 2.5), "High": (3.5, 8)}
    for name, histogram_range in ranges.items():
        register_quantile(name, histogram_range)
    overrides = SHORT | {"mobility.episodes_per_drop": 2}
    (result,) = evaluate_metrics(list(ranges), overrides=overrides, drops=16).results
    medians = [result.metrics[name].mean for name in ranges]
    assert medians == pytest.approx([3, 3, np.nan, np.nan], abs=0.03, nan_ok=True)
    assert [note.split()[0] for note in result.notes] == ["Low", "High"]


def test_a_proportion_without_failures_keeps_wilsons_width(evaluation):
    estimate = evaluation["random"]["NeverSilent"]
    expected = stats.binomtest(DROP_COUNT, DROP_COUNT).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=2e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_mean_of_zero_is_minus_infinity_in_decibels():
    members = {"spec": MetricSpec("Level", is_db=True), "compute": lambda _, state: state}
    v2xlab.plugin("metric")(type("Level", (PeakRate,), members))
    evaluation = evaluate_metrics(["Level"], {"silent": ["silent", "silent"]}, drops=2)
    assert evaluation["silent"]["Level"] == v2xlab.Estimate(-np.inf, -np.inf, -np.inf, True)


def test_the_same_metric_serves_broadcast():
    evaluation = evaluate_metrics(["EnergyPerPacket"], overrides=BROADCAST, drops=2)
    full_power_mw = 10 ** (evaluation.scenario.power.v2v_max_dbm / 10)
    assert evaluation["random"]["EnergyPerPacket"].mean == pytest.approx(full_power_mw, rel=1e-4)
    records = evaluation.record_slots("random", [1, 0])
    assert records.decoded_from.shape == (30, 4, 30, 2)
    assert records.is_warm_up.tolist() == [True] * 10 + [False] * 20
    assert records.distance_m is None


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"spec": None}, "spec = v2xlab.MetricSpec"),
        ({"spec": MetricSpec("x", estimator="ratio")}, "must return a pair of arrays"),
        ({"compute": lambda _, state: state.sum()}, r"shaped \[..., drop\]"),
        ({"update": lambda _, state, record: state[0]}, "must keep the shapes and dtypes"),
        ({"update": lambda _, state, record: np.asarray(state)}, "needs jax.numpy"),
        ({"spec": MetricSpec("x", is_reported=False)}, "is_reported=False"),
        ({"spec": MetricSpec("x", sources=("objective",))}, r"sources=\('objective',\)"),
        ({"compute": lambda _, state: 0 * state + 100}, "from 0 to 1.*one drop has 100"),
        ({"spec": MetricSpec("x", value_range=(2, 3))}, "from 2 to 3.*one drop has 1"),
        ({"spec": MetricSpec("x", value_range=(10, 20), is_db=True)}, "from 10 to 100"),
        (
            {"compute": lambda _, state: state * jnp.nan},
            "metric 'Faulty' of 'random' is not finite",
        ),
    ],
)
def test_a_faulty_metric_is_named(members, message):
    v2xlab.plugin("metric")(type("Faulty", (NeverSilent,), members))
    with pytest.raises(InputError, match=message):
        evaluate_metrics(["Faulty"], drops=2)


@pytest.mark.parametrize(
    "name", ["objective", "signalling_bits_per_slot", "drop", "common_interference"]
)
def test_a_metric_cannot_replace_a_built_in_one(name):
    v2xlab.plugin("metric", name=name)(NeverSilent)
    with pytest.raises(InputError, match="repeats the name"):
        evaluate_metrics([name], overrides=SHORT | {"priority.emergency.links": [0]})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"estimator": "meen"}, "'meen'.*mean"),
        ({"estimator": "quantile"}, "finite histogram_range"),
        ({"quantile": 95}, "quantile=95"),
        ({"bin_count": 0}, "bin_count=0"),
        ({"value_range": (1, 0)}, r"value_range=\(1, 0\)"),
        ({"estimator": "proportion", "is_db": True}, "is_db=True"),
        ({"tail": "high"}, "tail='high'"),
        ({"distance_edges_m": (0,)}, "increasing edges"),
        ({"estimator": "quantile", "value_range": (0, 1), "distance_edges_m": (0, 9)}, "a mean"),
    ],
)
def test_an_invalid_spec_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        MetricSpec("x", **fields)
