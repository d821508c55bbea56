import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from v2xlab import Allocation, evaluate, load_scenario
from v2xlab.core.random import CounterRng, Split
from v2xlab.envs.factory import make_environment
from v2xlab.envs.features import compute_features, feature_count
from v2xlab.policies.heuristics import Random
from v2xlab.policies.rollout import rollout_episode

HALF_DUPLEX = {"vehicle.duplex": "half", "links.uplink_vehicles": "separate"}


@eqx.filter_jit
def rollout_random_episode(env, rng):
    """Return the metrics of a random episode, and each slot's full view and record."""

    class FullViewRandom(Random):
        view = "full"

    return rollout_episode(
        env, FullViewRandom(), env.create_drops(rng), lambda x: (x.view, x.record)
    )


def simulate_episode(preset, overrides, rng):
    overrides = {"traffic.deadline_ms": 12, "traffic.payload_bytes": 600} | overrides
    metrics, (view, record) = rollout_random_episode(
        make_environment(load_scenario(preset, overrides)), rng
    )
    return jax.device_get((metrics, view, record))


def compute_reference_budget(view, slot, drop, band, power_mw):
    """AMARL Eq. 1-5 as float64 loops: V2I and V2V spectral efficiency, and interference."""
    gain = np.float64(view.incoming_gain_lin[slot, ..., drop])
    bands, links, _ = gain.shape
    sensed = 1 + np.float64(view.uplink_lin[slot, ..., drop])
    at_bs, v2v_se = np.ones(bands), np.zeros(links)
    for tx in range(links):
        at_bs[band[tx]] += power_mw[tx] * view.bs_gain_lin[slot, band[tx], tx, drop]
        for rx in set(range(links)) - {tx}:
            sensed[band[tx], rx] += power_mw[tx] * gain[band[tx], tx, rx]
    for link in range(links):
        if not (view.silences[slot, :, link, drop] & (power_mw > 0)).any():
            signal = power_mw[link] * gain[band[link], link, link]
            v2v_se[link] = np.log2(1 + signal / sensed[band[link], link])
    return np.log2(1 + view.v2i_signal_lin[slot, :, drop] / at_bs), v2v_se, sensed


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("urban", {}),
        ("paper-amarl", {}),
        ("paper-amarl", HALF_DUPLEX),
        ("paper-amarl", {"links.count": 35, "spectrum.bands": 3}),
        ("paper-amarl", {"links.count": 1, "spectrum.bands": 1}),
    ],
)
def test_rates_follow_from_the_observed_channels(preset, overrides, keys):
    _, view, record = simulate_episode(preset, overrides, keys(6))
    for slot, drop in np.ndindex(11, 6):
        band, power_mw = record.sent.band[slot, :, drop], record.sent.power_mw[slot, :, drop]
        v2i_se, v2v_se, sensed = compute_reference_budget(view, slot, drop, band, power_mw)
        np.testing.assert_allclose(record.budget.v2i_se[slot, :, drop], v2i_se, atol=1e-3)
        np.testing.assert_allclose(record.budget.v2v_se[slot, :, drop], v2v_se, atol=1e-3)
        is_blocked = record.budget.deaf[slot, :, drop]
        expected = np.where(is_blocked, view.sensed_lin[slot, ..., drop], sensed)
        np.testing.assert_allclose(view.sensed_lin[slot + 1, ..., drop], expected, rtol=1e-3)
    assert record.budget.deaf.any() == (overrides is HALF_DUPLEX)
    own = np.einsum("sblld->sbld", view.incoming_gain_lin)
    np.testing.assert_allclose(view.own_gain_lin, own, rtol=1e-3)


def test_paper_liang_measures_the_next_slots_fading_without_finished_links(keys):
    _, view, record = simulate_episode("paper-liang", {}, keys(6))
    for slot, drop in np.ndindex(11, 6):
        power_mw = record.sent.power_mw[slot, :, drop] * (view.load[slot + 1, :, drop] > 0)
        _, _, sensed = compute_reference_budget(
            view, slot + 1, drop, record.sent.band[slot, :, drop], power_mw
        )
        np.testing.assert_allclose(view.sensed_lin[slot + 1, ..., drop], sensed, rtol=1e-3)


@given(seed=st.integers(0, 1000), payload_bytes=st.floats(1, 5000), mhz=st.floats(0.1, 10))
def test_bits_are_conserved_and_finished_links_stop_transmitting(seed, payload_bytes, mhz):
    overrides = {"traffic.payload_bytes": payload_bytes, "spectrum.bandwidth_mhz": mhz}
    rng = CounterRng.from_seed(seed, Split.TEST).fold(jnp.arange(6))
    metrics, view, record = simulate_episode("paper-amarl", overrides, rng)
    sent_bits = np.cumsum(np.float64(record.budget.v2v_se), axis=0) * mhz * 1000
    left = np.maximum(1 - sent_bits / (8 * payload_bytes), 0)
    np.testing.assert_allclose(view.load[1:], left[:-1], atol=1e-4)
    assert not record.sent.power_mw[view.load == 0].any()
    delivery_slot = metrics.outputs["delivery_slot"].index
    np.testing.assert_array_equal(delivery_slot, (left > 0).sum(axis=0))
    np.testing.assert_allclose(
        metrics.compute_values()["delivery_probability"], (left[-1] == 0).mean(axis=0)
    )
    finish_ms = np.minimum(delivery_slot + 1, 12).mean(axis=0)
    np.testing.assert_allclose(metrics.compute_values()["delivery_time_ms"], finish_ms, rtol=1e-6)


@pytest.mark.parametrize("name", ["amarl", "liang", "sum-rate"])
def test_builtin_rewards_match_their_formulas(name, keys):
    _, view, record = simulate_episode("paper-amarl", {"reward.name": name}, keys(6))
    v2i, v2v = record.budget.v2i_se[:-1], record.budget.v2v_se[:-1]
    was_done, done = view.load[:-1] == 0, view.load[1:] == 0
    assert 0 < was_done.mean() < done.mean() < 1
    elapsed_s = np.arange(11)[:, None] / 1000
    expected = {
        "amarl": 0.1 * v2i.sum(1) + 0.9 * np.where(was_done, 40, v2v).sum(1) - elapsed_s,
        "liang": 0.1 * v2i.mean(1) / 10 + 0.9 * np.where(done, 1, v2v / 10).mean(1),
        "sum-rate": 0.1 * v2i.sum(1) + v2v.sum(1),
    }
    np.testing.assert_allclose(record.reward[:-1], expected[name], rtol=1e-5)


def test_a_drop_does_not_depend_on_its_batch(keys):
    few, _, _ = simulate_episode("paper-amarl", {}, keys(6))
    many, _, _ = simulate_episode("paper-amarl", {}, keys(40))
    assert len(few.compute_values()) == 6
    for name, values in few.compute_values().items():
        np.testing.assert_allclose(values, many.compute_values()[name][:6], rtol=1e-4)


def test_physical_values_do_not_recompile(keys):
    traces = []

    @eqx.filter_jit
    def compute_remaining_bits(env):
        traces.append(None)
        state = env.init_state(env.create_drops(keys(2)))
        sent = Allocation(jnp.zeros((4, 2), jnp.int32), jnp.full((4, 2), env.levels_mw[0]))
        return env.simulate_slot(state, sent)[0].load_bits.sum()

    changes = [{}, {"traffic.payload_bytes": 999}, {"power.v2v_max_dbm": 3, "name": "other"}]
    changes.append({"mobility.speed_mps": [1, 2], "power.v2i_dbm": 0})
    results = {
        float(compute_remaining_bits(make_environment(load_scenario("paper-amarl", x))))
        for x in changes
    }
    assert (len(traces), len(results)) == (1, 4)


def test_a_new_density_changes_no_shape_and_padding_vehicles_get_no_role(keys):
    fast, slow = (load_scenario("freeway", {"mobility.speed_mps": [x, x]}) for x in (40, 10))
    assert slow.vehicle_count > 3 * fast.vehicle_count
    envs = [make_environment(fast), make_environment(slow)]
    assert len({jax.tree.structure(each) for each in envs}) == 1
    for env, count in zip(envs, (fast.vehicle_count, slow.vehicle_count), strict=True):
        assert 0.5 * count < env.create_drops(keys(16)).roles.rx.max() < count


def test_each_view_has_only_its_documented_fields(keys):
    scenario = load_scenario("paper-amarl", {"links.count": 3})
    env = make_environment(scenario)
    state = eqx.filter_jit(lambda: env.init_state(env.create_drops(keys(2))))()
    partial = {"sensed_lin", "load", "time_left", "payload_bits", "levels_mw", "neighbours"}
    partial |= {"reserved_lin"}
    local = partial | {"own_gain_lin", "bs_gain_lin", "uplink_lin", "incoming_gain_lin"}
    local |= {"sent_by_receiver", "slow_bs_gain_lin", "slow_incoming_gain_lin", "tx_m", "rx_m"}
    full = local | {"v2i_signal_lin", "silences", "slow_gains", "uplink_mw"}
    for name, fields in (("partial", partial), ("local", local), ("full", full)):
        view = eqx.filter_jit(env.observe)(state, name)
        assert set(vars(view)) == fields
        assert jax.eval_shape(compute_features, view).shape == (3, feature_count(scenario, name), 2)
    np.testing.assert_allclose(view.levels_mw, 10**3.3 * np.array([4, 3, 2, 1, 0]) / 4, rtol=1e-5)


@pytest.mark.usefixtures("xla_optimisations")
def test_the_random_policy_matches_the_public_simulator(reference):
    for case in reference("liang_random.json")["results"]:
        overrides = {"traffic.payload_bytes": case["payload_bytes"]}
        actual = evaluate(
            "random", "paper-liang", overrides=overrides, drops=20_000, progress=False
        )
        errors = {
            "v2i_sum_rate_mbps": case["v2i_sum_rate_stderr"],
            "delivery_probability": case["delivery_probability_stderr"],
        }
        for metric, reference_error in errors.items():
            estimate = actual["random"][metric]
            error = np.hypot(reference_error, (estimate.high - estimate.low) / 3.92)
            assert estimate.mean == pytest.approx(case[metric], abs=3 * error)


@pytest.mark.usefixtures("xla_optimisations")
def test_policies_with_more_csi_perform_better_on_urban():
    names = ["random", "least-interference", "best-sinr"]
    evaluation = evaluate(names, "urban", drops=320, progress=False)
    random, _, informed = (evaluation[name]["delivery_probability"] for name in names)
    assert 0.5 < random.low < random.high < 0.85
    assert informed.low > 0.9
    random, sensing, informed = (evaluation[name]["v2i_sum_rate_mbps"] for name in names)
    assert random.high < sensing.low < sensing.high < informed.low


def test_delayed_csi_equals_the_csi_of_an_earlier_slot(keys):
    _, undelayed, record = simulate_episode("paper-amarl", {}, keys(6))
    _, delayed, delayed_record = simulate_episode(
        "paper-amarl", {"feedback.delay_slots": 3}, keys(6)
    )
    for name in ("sensed_lin", "own_gain_lin", "incoming_gain_lin", "v2i_signal_lin"):
        np.testing.assert_allclose(
            getattr(delayed, name)[3:], getattr(undelayed, name)[:-3], rtol=1e-4
        )
    np.testing.assert_allclose(delayed.load, undelayed.load, atol=1e-5)
    np.testing.assert_allclose(delayed_record.reward, record.reward, rtol=1e-4)
