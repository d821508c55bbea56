import equinox as eqx
import jax
import numpy as np
import pytest

from v2xlab import evaluate, load_scenario
from v2xlab.envs.factory import make_environment
from v2xlab.mobility.grid_fleet import compute_positions_m
from v2xlab.policies.heuristics import Random


@pytest.mark.usefixtures("xla_optimisations")
def test_random_and_optimum_match_the_public_c_decision_simulator():
    """The reference is in Table 2's units, from 3000 drops. Longer slots keep the distance."""
    evaluation = evaluate(
        ["random", "optimum"],
        "paper-priority",
        overrides={"traffic.slot_ms": 100},
        drops=6000,
        progress=False,
    )
    for policy, v2v, v2i in (("random", 800, 6341), ("optimum", 2044, 7617)):
        assert 250 * evaluation[policy]["v2v_sum_rate_mbps"].mean == pytest.approx(v2v, rel=0.08)
        assert 250 * evaluation[policy]["v2i_sum_rate_mbps"].mean == pytest.approx(v2i, rel=0.02)
    assert evaluation["optimum"]["priority_interference_dbm"].mean == pytest.approx(-83, abs=1)
    assert evaluation["random"]["common_interference_dbm"].mean == pytest.approx(-50.6, abs=2.5)
    assert "delivery_probability" not in evaluation["random"]


def test_vehicles_move_in_every_slot_and_continue_into_the_next_episode(keys):
    scenario = load_scenario("paper-priority", {"traffic.deadline_ms": 500})

    @eqx.filter_jit
    def run_episode(env):
        def run_slot(state, _):
            view = env.observe(state, "full")
            sent = Random()(None, view, keys(2000).fold(state.slot))[1]
            return env.simulate_slot(state, sent)[0], (state.drop, view)

        drop = env.create_drops(keys(2000))
        end, (drops, views) = jax.lax.scan(run_slot, env.init_state(drop), length=env.slots)
        position_m = jax.vmap(lambda fleet: compute_positions_m(scenario.mobility, fleet))(
            drops.fleet
        )
        return position_m, drops, views, end.drop, env.advance_drops(drop)

    position_m, drops, views, end, advanced = jax.device_get(
        run_episode(make_environment(scenario))
    )
    # The Manhattan distance also holds in a turn. The first slot is excluded, because it moves a
    # vehicle that starts beyond the last intersection onto the outermost lane.
    stride_m = abs(np.diff(position_m[1:], axis=0)).sum(axis=1)
    np.testing.assert_allclose(stride_m, drops.fleet.speed_mps[2:] / 100, atol=1e-3)
    correlation = np.exp(-drops.fleet.speed_mps[0] * 0.49 / 50).mean()
    first, last = drops.v2i_shadow[0, :4].ravel(), drops.v2i_shadow[-1, :4].ravel()
    assert (np.corrcoef(first, last)[0, 1], last.std()) == pytest.approx(
        (correlation, 1), abs=0.025
    )
    np.testing.assert_allclose(advanced.v2v_shadow, end.v2v_shadow, atol=1e-4)
    np.testing.assert_allclose(advanced.fleet.ahead_m, end.fleet.ahead_m, atol=1e-3)

    assert (views.load == 1).all()
    large_scale = views.slow_gains
    np.testing.assert_allclose(views.v2i_signal_lin, 10**2.3 * large_scale.uplink_to_bs, rtol=1e-4)
    assert (views.bs_gain_lin[:, 0] / large_scale.link_to_bs).std() == pytest.approx(1, abs=0.02)
