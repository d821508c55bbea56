import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from v2xlab import InputError, evaluate, load_scenario
from v2xlab.envs.factory import make_environment
from v2xlab.policies.exhaustive import BruteForce
from v2xlab.policies.heuristics import BestSinr, LeastInterference, Random
from v2xlab.policies.local_search import BestResponse

DROPS = 24


@eqx.filter_jit
def select_allocation(env, policy, rng):
    """One slot, in which about a quarter of the links have already delivered."""
    state = env.init_state(env.create_drops(rng))
    active = rng.fold(99).uniform(jnp.arange(len(state.load_bits))[:, None]) > 0.25
    state = eqx.tree_at(lambda s: s.load_bits, state, state.load_bits * active)
    view = env.observe(state, policy.view)
    return state, view, policy(None, view, rng.fold(98))[1]


@eqx.filter_jit
def compute_sum_rates(env, state, allocations):
    return jax.vmap(lambda x: env.simulate_slot(state, x)[1].budget.v2v_se.sum(axis=0))(allocations)


def compute_sum_rate(env, state, allocation):
    return compute_sum_rates(env, state, jax.tree.map(lambda x: x[None], allocation))[0]


@pytest.fixture(
    scope="module",
    params=[
        ("paper-amarl", {"links.count": 3}),
        ("paper-liang", {"spectrum.bands": 2}),
        (
            "paper-amarl",
            {"vehicle.duplex": "half", "links.uplink_vehicles": "separate", "spectrum.bands": 2},
        ),
        ("urban", {"links.count": 6, "spectrum.bands": 2, "power.v2v_backoff_db": [0]}),
    ],
    ids=["amarl", "liang", "half-duplex", "urban"],
)
def problem(request):
    scenario = load_scenario(*request.param)
    env, levels = make_environment(scenario), scenario.power.transmit_level_count
    sending = itertools.product(range(scenario.spectrum.bands), env.levels_mw[:levels].tolist())
    return env, levels, np.array([(0, 0.0), *sending])


def test_brute_force_equals_plain_enumeration(problem, keys):
    env, levels, options = problem
    state, _, selected = select_allocation(env, BruteForce(levels), keys(DROPS))
    candidates = options[list(itertools.product(range(len(options)), repeat=len(selected.band)))]
    candidates = np.repeat(candidates[..., None], DROPS, axis=-1)
    rates = compute_sum_rates(
        env, state, type(selected)(candidates[:, :, 0].astype(int), candidates[:, :, 1])
    )
    np.testing.assert_allclose(compute_sum_rate(env, state, selected), rates.max(axis=0), atol=1e-3)


def test_no_single_link_can_improve_on_best_response(problem, keys):
    env, levels, options = problem
    state, _, selected = select_allocation(env, BestResponse(levels), keys(DROPS))
    moves = [
        (selected.band.at[link].set(int(band)), selected.power_mw.at[link].set(power_mw))
        for link in range(len(selected.band))
        for band, power_mw in options
    ]
    rates = compute_sum_rates(env, state, type(selected)(*map(np.stack, zip(*moves, strict=True))))
    np.testing.assert_allclose(compute_sum_rate(env, state, selected), rates.max(axis=0), atol=1e-3)


def test_brute_force_rejects_a_large_scenario_and_names_the_alternative():
    with pytest.raises(InputError, match=r"100 links on 4 bands.*best-response"):
        evaluate("brute-force", overrides={"links.count": 100})


def test_heuristics_select_the_band_that_they_name(keys):
    env = make_environment(load_scenario("paper-liang"))
    _, view, quiet = select_allocation(env, LeastInterference(), keys(DROPS))
    np.testing.assert_array_equal(quiet.band, view.sensed_lin.argmin(axis=0))
    _, view, best = select_allocation(env, BestSinr(), keys(DROPS))
    np.testing.assert_array_equal(best.band, (view.own_gain_lin / (1 + view.uplink_lin)).argmax(0))
    np.testing.assert_allclose([quiet.power_mw, best.power_mw], 10**2.3, rtol=1e-5)


def test_random_is_uniform_over_bands_and_levels(keys):
    _, _, selected = select_allocation(
        make_environment(load_scenario("paper-amarl")), Random(), keys(5000)
    )
    pairs = np.stack([np.ravel(selected.band), np.ravel(selected.power_mw)])
    _, counts = np.unique(pairs, axis=1, return_counts=True)
    assert len(counts) == 20
    assert stats.chisquare(counts).pvalue > 0.001
