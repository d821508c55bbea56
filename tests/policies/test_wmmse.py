"""WMMSE, the greedy search, and the score on `highway-games`."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import budget, evaluate, load_scenario
from v2xlab.envs.factory import make_environment
from v2xlab.mobility.grid_fleet import compute_positions_m
from v2xlab.policies.registry import BUILTIN_POLICIES


def test_wmmse_equals_fractional_programming(keys):
    """FPLinQ's updates give the same powers. Here the uplink is a last link of fixed power."""
    scenario = load_scenario("highway-games", {"spectrum.bands": 1})

    @eqx.filter_jit
    def solve(env, policy):
        view = env.observe(env.init_state(env.create_drops(keys(8))), "full")
        return view, policy.optimise_powers_mw(view, jnp.full((1, 4, 8), view.levels_mw[0]), 10)

    view, found_mw = solve(make_environment(scenario), BUILTIN_POLICIES["wmmse"].build(scenario))
    gain = np.zeros((5, 5, 8))
    gain[:4, :4], gain[:4, 4] = view.incoming_gain_lin[0], view.bs_gain_lin[0]
    gain[4, :4], gain[4, 4] = view.uplink_lin[0], view.v2i_signal_lin[0]
    weight, own = np.array([1, 1, 1, 1, 1 / 9])[:, None], np.einsum("iid->id", gain)
    highest = np.append([10**2.3] * 4, 1)[:, None]
    power = highest * np.ones(8)
    for _ in range(10):
        received = 1 + np.einsum("td,trd->rd", power, gain)
        boosted = weight * received / (received - own * power) * own
        squared = boosted * power / received**2
        target = squared * boosted / np.einsum("rd,trd->td", squared, gain) ** 2
        power[:4] = np.minimum(target, highest)[:4]
    assert power[:4].min() < 20
    np.testing.assert_allclose(found_mw[0], power[:4], rtol=5e-3, atol=1e-3)


def test_the_normalised_score_is_zero_for_random_and_one_for_the_optimum():
    result = evaluate(["optimum", "greedy", "wmmse", "random"], "highway-games", drops=80)
    score = {x.policy: x.metrics["normalised_score"] for x in result.results}
    assert (score["random"].low, score["random"].high) == pytest.approx((0, 0), abs=1e-6)
    assert (score["optimum"].low, score["optimum"].high) == pytest.approx((1, 1), abs=1e-6)
    assert 0.9 < score["greedy"].mean < 1.01
    assert 0.7 < score["wmmse"].low < score["wmmse"].mean < score["wmmse"].high < 1.02
    greedy_only = evaluate("greedy", "highway-games", drops=80)
    assert greedy_only["greedy"]["normalised_score"].mean == pytest.approx(score["greedy"].mean)


@pytest.mark.parametrize(("per_km", "longest_m"), [(500, 22), (123, 35), (35, 110)])
def test_highway_link_lengths_match_the_benchmark(per_km, longest_m, keys):
    scenario = load_scenario("highway-games", {"mobility.cluster_per_km": [per_km]})

    @eqx.filter_jit
    def locate_links(env):
        drop = env.create_drops(keys(500))
        return compute_positions_m(env.scenario.mobility, drop.fleet), drop.roles

    position_m, roles = locate_links(make_environment(scenario))
    position_m, drop = np.asarray(position_m), np.arange(500)
    length_m = np.hypot(*(position_m[:, roles.tx, drop] - position_m[:, roles.rx, drop]))
    assert 0.6 * longest_m < np.quantile(length_m, 0.95) < 1.1 * longest_m
    assert set(np.unique(position_m[1])) == {-10, -6, -2, 2, 6, 10}
    assert set(np.round(np.median(position_m[0], axis=0) / 400 - 2.5)) == {0, 1, 2}


def test_the_highway_path_loss_has_its_breakpoint_at_60_m():
    slot = {"link_tx": [0], "link_rx": [1], "band": [0], "power_dbm": [23], "uplink_tx": [4]}
    slot["positions_m"] = [[x, 2] for x in (0, 5.9, 59, 61, 610)]
    near, before, after, far = budget(slot, "highway-games").loss_v2v_db[0, 1:, 0]
    assert (before - near, far - after) == pytest.approx((22.7, 40), abs=1e-3)
