import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from v2xlab import Allocation, InputError, evaluate, load_scenario
from v2xlab.core.reductions import take_along_leading_axis
from v2xlab.envs.factory import make_environment
from v2xlab.policies.exhaustive import Optimum
from v2xlab.policies.matching import Solen, SolenOriginal
from v2xlab.policies.rollout import rollout_episode
from v2xlab.training.policy_sources import build_policy

DROPS = 200
# At these weights the interference and the rates have similar magnitudes, so both matter.
CLASSES = {
    "priority.fire": {"links": [2], "interference_weight": 1e8, "rate_weight": 2},
    "priority.bus": {"links": [0], "interference_weight": 3e6},
}
HALF_DUPLEX = {"vehicle.duplex": "half", "links.uplink_vehicles": "separate"}


@eqx.filter_jit
def create_mid_episode_state(env, rng):
    """Return a state and its view in which some links have delivered and others are about to."""
    state = env.init_state(env.create_drops(rng))
    fraction = rng.fold(99).uniform(jnp.arange(len(state.load_bits))[:, None])
    if env.scenario.traffic.has_payload:
        state = eqx.tree_at(
            lambda s: s.load_bits, state, state.load_bits * fraction * (fraction > 0.2)
        )
    return state, env.observe(state, "full")


@eqx.filter_jit
def select_allocation(policy, view, noise):
    return policy(None, view, noise)[1]


@eqx.filter_jit
def compute_rewards(env, state, allocations):
    return jax.vmap(lambda x: env.simulate_slot(state, x)[1].reward)(allocations)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("paper-priority", {}),
        ("paper-liang", {"links.count": 3, "spectrum.bands": 2} | CLASSES),
        ("paper-amarl", {"links.count": 3, "spectrum.bands": 2} | CLASSES | HALF_DUPLEX),
    ],
    ids=["paper", "liang-classes", "half-duplex-classes"],
)
def test_optimum_equals_plain_enumeration(preset, overrides, keys):
    scenario = load_scenario(preset, overrides)
    env = make_environment(scenario)
    state, view = create_mid_episode_state(env, keys(DROPS))
    selected = select_allocation(Optimum(env.scenario), view, keys(DROPS))
    options = itertools.product(range(scenario.spectrum.bands), env.levels_mw.tolist())
    candidates = np.array(list(itertools.product(options, repeat=scenario.links.count)))
    candidates = np.repeat(candidates[..., None], DROPS, axis=-1)
    with_chosen = Allocation(
        np.concatenate([selected.band[None], candidates[:, :, 0].astype(int)]),
        np.concatenate([selected.power_mw[None], candidates[:, :, 1]]),
    )
    actual, *others = compute_rewards(env, state, with_chosen)
    np.testing.assert_allclose(actual, np.max(others, axis=0), rtol=1e-5, atol=1e-4)


def test_no_policy_exceeds_the_optimum_in_any_slot(keys, short_priority_overrides):
    """With `off` as a level, so that the searches and `silent` make no choice that it lacks."""
    scenario = load_scenario(
        "paper-priority", short_priority_overrides | {"power.v2v_backoff_db": [0, "off"]}
    )
    names = "optimum silent random least-interference best-sinr best-response brute-force solen"
    policies = [build_policy(scenario, name) for name in names.split()]

    @eqx.filter_jit
    def compute_slot_rewards(env, policies):
        def run_slot(state, index):
            view, noise = env.observe(state, "full"), keys(DROPS).fold(index)
            choices = [policy(None, view, noise)[1] for policy in policies]
            together = jax.tree.map(lambda *x: jnp.stack(x), *choices)
            return env.simulate_slot(state, choices[2])[0], compute_rewards(env, state, together)

        start = env.init_state(env.create_drops(keys(DROPS)))
        return jax.lax.scan(run_slot, start, jnp.arange(env.slots))[1].swapaxes(0, 1)

    best, *others = np.asarray(compute_slot_rewards(make_environment(scenario), policies))
    for other in others:
        assert (other <= best + 1e-4 * (1 + abs(best))).all()
        assert other.mean() < best.mean() - 0.1


def test_optimum_rejects_a_large_scenario_and_names_the_alternative():
    with pytest.raises(InputError, match=r"10\^\d+.* 40 links on 4 bands.*solen"):
        evaluate("optimum", "paper-priority", overrides={"links.count": 40})


@pytest.mark.parametrize(("links", "bands"), [(3, 4), (6, 3)])
def test_solen_finds_the_best_matching(links, bands, keys):
    sizes = {"links.count": links, "spectrum.bands": bands, "reward.name": "sum-rate"}
    scenario = load_scenario("paper-liang", sizes)
    _, view = jax.device_get(create_mid_episode_state(make_environment(scenario), keys(DROPS)))
    selected = jax.device_get(select_allocation(Solen.from_scenario(scenario), view, keys(DROPS)))
    power_mw, v2i_lin = view.levels_mw[0], view.v2i_signal_lin[:, None]
    utility = np.log2(1 + power_mw * view.own_gain_lin / (1 + view.uplink_lin))
    utility += 0.1 * np.log2((1 + v2i_lin / (1 + power_mw * view.bs_gain_lin)) / (1 + v2i_lin))
    for drop in range(DROPS):
        active = view.load[:, drop] > 0
        table = utility[:, active, drop]
        (sending,) = np.nonzero(active & (selected.power_mw[:, drop] > 0))
        band = selected.band[sending, drop]
        assert len(set(band)) == len(band) == min(table.shape)
        best = table[linear_sum_assignment(table, maximize=True)].sum()
        assert utility[band, sending, drop].sum() == pytest.approx(best, abs=1e-3)


def test_the_original_solen_meets_its_outage_target_in_simulation(keys):
    @eqx.filter_jit
    def run_episode(env, policy):
        def select_sinr(slot):
            view, large_scale, sent = slot.view, slot.view.slow_gains, slot.record.sent
            floor_lin = 1 + view.uplink_mw * take_along_leading_axis(
                large_scale.uplink_to_link, sent.band
            )
            return sent.power_mw * jnp.einsum("lld->ld", large_scale.link_to_link) / floor_lin, sent

        metrics, traced = rollout_episode(env, policy, env.create_drops(keys(8000)), select_sinr)
        return metrics.outputs["delivery_slot"].index == env.slots, jax.tree.map(
            lambda x: x[0], traced
        )

    def compute_outage(v2i_dbm):
        """Return the outage fraction of the links whose power can meet the threshold."""
        changes = {"traffic.deadline_ms": 20, "traffic.outage_target": 0.05}
        scenario = load_scenario("paper-liang", changes | {"power.v2i_dbm": v2i_dbm})
        policy = SolenOriginal.from_scenario(scenario)
        missed, (large_scale_sinr_lin, sent) = jax.device_get(
            run_episode(make_environment(scenario), policy)
        )
        assert (np.sort(sent.band, axis=0) == np.arange(4)[:, None]).all()
        reached = sent.power_mw < 199
        assert reached.mean() > 0.4
        np.testing.assert_allclose(large_scale_sinr_lin[reached], policy.threshold_lin, rtol=1e-3)
        return missed[reached].mean()

    # The threshold is exact against noise. A fading interferer causes fewer outages than its mean.
    assert compute_outage(v2i_dbm=-100) == pytest.approx(0.05, abs=0.005)
    assert compute_outage(v2i_dbm=23) < 0.05
