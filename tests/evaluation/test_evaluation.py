import tracemalloc

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from v2xlab import Allocation, InputError, Policy, evaluate, load_scenario, numpy_policy
from v2xlab.envs.factory import make_environment
from v2xlab.evaluation import measurement
from v2xlab.policies.heuristics import Random
from v2xlab.policies.rollout import rollout_episode

SHORT = {"traffic.deadline_ms": 10, "traffic.payload_bytes": 300}


class Fixed(Policy):
    band: jnp.ndarray
    power_mw: jnp.ndarray

    def __call__(self, memory, view, noise):
        shape = view.load.shape
        return None, Allocation(jnp.full(shape, self.band), jnp.full(shape, self.power_mw))


class SmallBatches(Random):
    def estimate_values_per_drop(self, scenario):
        return 5000


class OneForAll(Policy):
    def __call__(self, memory, view, noise):
        return None, Allocation(jnp.array(0), jnp.array(1.0))


def evaluate_short(policies, overrides=None, **options):
    overrides = SHORT | (overrides or {})
    return evaluate(policies, "paper-amarl", overrides=overrides, progress=False, **options)


def count_links(evaluation):
    """Return, for each policy, the number of links in its histogram of delivery slots."""
    accumulators = (x.accumulator for (x,) in evaluation.measurements.values())
    return [x.get_counts("delivery_slot").sum() for x in accumulators]


def test_policies_get_the_same_drops_at_any_batch_size():
    silence = Fixed(jnp.array(2), jnp.array(0.0))
    evaluation = evaluate_short(["random", SmallBatches(), "silent", silence], drops=1100)
    assert [x.policy for x in evaluation.results] == ["random", "SmallBatches", "silent", "Fixed"]
    for pair in (("SmallBatches", "random"), ("Fixed", "silent")):
        for difference in evaluation.difference(*pair).values():
            assert (difference.low, difference.high) == pytest.approx((0, 0), abs=1e-3)
    assert evaluation.difference("silent")["v2i_sum_rate_mbps"].low > 1
    assert count_links(evaluation) == [4 * 1100] * 4


def test_the_large_batches_of_a_gpu_give_the_same_results(monkeypatch):
    scenario, sizes, rates = load_scenario("paper-amarl", SHORT), [], []
    for on_cpu in (True, False):
        monkeypatch.setattr(measurement, "is_cpu_backend", lambda on_cpu=on_cpu: on_cpu)
        sizes.append(
            measurement.choose_batch_size(scenario, make_environment(scenario), Random(), 1100)
        )
        rates.append(
            evaluate_short("random", drops=1100).results[0].metrics["v2i_sum_rate_mbps"].mean
        )
    assert sizes[0] < 1100 < sizes[1]
    assert rates[1] == pytest.approx(rates[0], rel=1e-5)


def test_means_are_over_the_episodes_of_exactly_the_requested_drops(keys):
    overrides = {"mobility.episodes_per_drop": 2}
    evaluation = evaluate_short("random", overrides, drops=37, seed=5)
    env = make_environment(load_scenario("paper-amarl", SHORT))

    @eqx.filter_jit
    def run_two_episodes():
        drop = env.create_drops(keys(37, seed=5))
        return [rollout_episode(env, Random(), x)[0] for x in (drop, env.advance_drops(drop))]

    episodes = run_two_episodes()
    for name in episodes[0].compute_values():
        expected = np.mean([episode.compute_values()[name] for episode in episodes])
        assert evaluation["random"][name].mean == pytest.approx(expected, rel=1e-4)
    assert count_links(evaluation) == [2 * 4 * 37]


def test_the_seed_decides_the_results():
    first, again, other = (
        evaluate_short("random", drops=1100, seed=seed).results for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.usefixtures("xla_optimisations")
def test_memory_does_not_grow_with_the_drops(monkeypatch):
    monkeypatch.setattr("v2xlab.evaluation.accumulator.MAX_STORED_DROPS", 2000)

    def measure_peak_bytes(drops):
        tracemalloc.start()
        evaluate_short("random", drops=drops)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    measure_peak_bytes(1100)  # compiles
    assert measure_peak_bytes(150_000) < measure_peak_bytes(10_000) + 400_000


@pytest.mark.parametrize(
    ("band", "power_mw"), [(4, 1.0), (-1, 1.0), (0, np.nan), (0, -1.0), (0, 3e3)]
)
def test_an_invalid_action_is_reported_not_clipped(band, power_mw):
    with pytest.raises(InputError, match="'Fixed' chose a band outside 0 to 3"):
        evaluate_short(Fixed(jnp.array(band), jnp.array(power_mw)), drops=1100)


def test_a_wrong_shape_is_reported():
    with pytest.raises(InputError, match="OneForAll must return"):
        evaluate_short(OneForAll(), drops=8)


def test_a_run_supplies_its_scenario_and_counts_its_messages(run):
    evaluation = evaluate([run.path, "silent"], drops=32, progress=False)
    assert evaluation.scenario == run.scenario
    bits = [result.metrics["signalling_bits_per_slot"].mean for result in evaluation.results]
    assert bits == [4 * 6 * 32, 0]


def test_the_full_view_costs_a_users_policy_signalling_bits():
    def choose_band(view):
        return view.sensed_lin.argmin(axis=0)

    class Central(Random):
        view = "full"

    policies = {
        "jax": Central(),
        "numpy": numpy_policy(choose_band, view="full"),
        "built-in": "best-response",
        "declared": numpy_policy(choose_band, view="full", signalling_bits=7),
    }
    bits = [
        x.metrics["signalling_bits_per_slot"].mean
        for x in evaluate_short(policies, drops=2).results
    ]
    assert bits == [4 * (5 * 4 * 32 + 5)] * 3 + [7]


def test_a_run_is_refused_where_it_does_not_fit(run):
    with pytest.raises(InputError, match=r"trained for 4 links.*has 8 links"):
        evaluate(run, "urban")
    with pytest.raises(InputError, match=r"5 power levels.*4 power levels"):
        evaluate(run, "paper-liang")


def test_one_policy_per_seed_gives_an_interval_over_the_seeds():
    seeds = [Fixed(jnp.array(0), jnp.array(power_mw)) for power_mw in (1.0, 2.0, 6.0)]
    evaluation = evaluate_short(
        {"scheme": seeds, "silent": "silent"}, {"traffic.payload_bytes": 1e6}, drops=1100
    )
    estimate = evaluation["scheme"]["v2v_power_mw"]
    assert estimate.covers_training_seeds
    assert estimate.mean == pytest.approx(3)
    assert estimate.high == pytest.approx(
        stats.ttest_1samp([1, 2, 6], 0).confidence_interval().high
    )
    assert evaluation.difference("silent", "scheme")["v2v_power_mw"].covers_training_seeds
    assert not evaluation["silent"]["v2v_power_mw"].covers_training_seeds
    table = evaluation.tabulate_drops().query("policy == 'scheme'")
    assert table.groupby("seed_index")["v2v_power_mw"].mean().tolist() == pytest.approx([1, 2, 6])
    assert (evaluation.record_slots("scheme", [7], seed_index=2).sent.power_mw == 6).all()


@pytest.mark.parametrize(
    ("policies", "message"), [({"a": []}, "'a' has no policy"), ([["random"]], "needs a name")]
)
def test_a_malformed_list_of_seeds_is_rejected(policies, message):
    with pytest.raises(InputError, match=message):
        evaluate_short(policies)


def test_the_drop_table_averages_to_the_results_and_matches_the_slot_records():
    evaluation = evaluate_short("random", drops=1100)
    table = evaluation.tabulate_drops().set_index("drop")
    for name in table.columns.drop(["policy", "seed_index"]):
        assert table[name].mean() == pytest.approx(evaluation["random"][name].mean, rel=1e-5)
    drops = [1099, 3]
    records = evaluation.record_slots("random", drops)
    assert records.slot.tolist() == list(range(10))
    np.testing.assert_allclose(records.reward.mean(axis=0), table["objective"][drops], rtol=1e-4)
    with pytest.raises(InputError, match="1100"):
        evaluation.record_slots("random", [1100])
