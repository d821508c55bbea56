"""A policy's actions depend on its view, and on nothing else."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import load_scenario
from v2xlab.envs.factory import make_environment
from v2xlab.envs.views import LocalView
from v2xlab.training.api import make_run_config
from v2xlab.training.policy_sources import build_policy

LINKS, BANDS, DROPS = 5, 3, 32
SIZE = {"links.count": LINKS, "spectrum.bands": BANDS, "messages.neighbours": 2}
PER_LINK = ("sensed_lin", "load", "own_gain_lin", "bs_gain_lin", "uplink_lin", "incoming_gain_lin")


@pytest.fixture(scope="module")
def env_and_state(keys):
    env = make_environment(load_scenario("paper-liang", SIZE))
    return env, eqx.filter_jit(lambda x: x.init_state(x.create_drops(keys(DROPS))))(env)


@eqx.filter_jit
def observe(env, state, view):
    return env.observe(state, view)


@eqx.filter_jit
def step(policy, memory, view, noise):
    memory, chosen = policy(memory, view, noise)
    return memory, jnp.stack([chosen.band, chosen.power_mw])


def act(policy, *views, noise):
    """Return the last action, `[band or power, link, drop]`, after the sequence `views`."""
    memory = policy.initial_memory(views[0])
    for view in views:
        memory, action = step(policy, memory, view, noise)
    return np.array(action)


def make_policy(name, view, **overrides):
    overrides = SIZE | {"view": view} | overrides
    if name not in ("ippo", "qmix"):
        return build_policy(load_scenario("paper-liang", overrides), name)
    config = make_run_config(name, "paper-liang", overrides, 0, None)
    layout = config.infer_network_layout()
    rng = np.random.default_rng(0)
    return config.make_policy(
        jax.tree.map(lambda x: rng.normal(size=x.shape), layout), config.scenario
    )


def scramble(values, where=True):
    factor = np.random.default_rng(1).uniform(0.01, 1, values.shape).astype("f")
    return jnp.asarray(np.where(where, values * factor, values))


def perturb_view(view, links):
    """Return `view` with other values in every field of `links`."""
    names = [name for name in PER_LINK if hasattr(view, name)]
    return dataclasses.replace(view, **{x: scramble(getattr(view, x), links) for x in names})


DISTRIBUTED = [
    ("least-interference", "partial"),
    ("best-sinr", "local"),
    ("ippo", "local"),
    ("qmix", "partial"),
    ("v2xnet", "partial"),
    ("v2xnet", "local"),
]


@pytest.mark.parametrize(("name", "view"), DISTRIBUTED)
def test_channels_outside_the_view_change_no_action(name, view, env_and_state, keys):
    (env, state), policy = env_and_state, make_policy(name, view)
    assert policy.view == view

    def compute_actions(*paths):
        def get_gains(x):
            return [getattr(x.channel, each).gain_lin for each in paths]

        changed = eqx.tree_at(get_gains, state, replace_fn=scramble) if paths else state
        return act(policy, observe(env, changed, view), noise=keys(DROPS))

    local = ("link_to_link", "link_to_bs", "uplink_to_link")
    np.testing.assert_array_equal(compute_actions("uplink_to_bs"), compute_actions())
    assert (compute_actions(*local) == compute_actions()).all() == (view == "partial")


@pytest.mark.parametrize(("name", "view"), DISTRIBUTED)
def test_without_messages_an_action_is_independent_of_other_links_observations(
    name, view, env_and_state, keys
):
    policy = make_policy(name, view, **{"messages.loss_probability": 1.0})
    observation, others = observe(*env_and_state, view), np.arange(LINKS)[:, None] != 2
    before, after = (
        act(policy, x, x, noise=keys(DROPS))
        for x in (observation, perturb_view(observation, others))
    )
    np.testing.assert_array_equal(after[:, 2], before[:, 2])
    assert (after != before).any()


def test_messages_reach_a_link_from_its_neighbours_only(env_and_state, keys):
    policy, observation = make_policy("v2xnet", "local"), observe(*env_and_state, "local")
    groups = np.array([[1, 0, 0, 4, 3], [2, 2, 1, 4, 3]], np.int32)
    observation = dataclasses.replace(
        observation, neighbours=jnp.asarray(groups[..., None].repeat(DROPS, -1))
    )
    before, after = (
        act(policy, x, x, noise=keys(DROPS))
        for x in (observation, perturb_view(observation, np.arange(LINKS)[:, None] == 3))
    )
    np.testing.assert_array_equal(after[:, :3], before[:, :3])
    assert (after[:, 4] != before[:, 4]).any()


def test_a_delayed_message_has_no_effect_until_it_arrives(env_and_state, keys):
    policy = make_policy("v2xnet", "partial", **{"messages.delay_slots": 2})
    observation = observe(*env_and_state, "partial")
    changed = perturb_view(observation, np.arange(LINKS)[:, None] != 2)

    def act_for_link_2(*views):
        return act(policy, observation, *views, noise=keys(DROPS))[:, 2]

    np.testing.assert_array_equal(
        act_for_link_2(changed, changed), act_for_link_2(observation, observation)
    )
    assert (
        act_for_link_2(changed, changed, changed)
        != act_for_link_2(observation, observation, observation)
    ).any()


def test_v2xnet_is_equivariant_in_links_and_bands(env_and_state, keys):
    policy, observation = make_policy("v2xnet", "local"), observe(*env_and_state, "local")
    link, band = np.array([3, 0, 4, 1, 2]), np.array([2, 0, 1])
    per_band = ("sensed_lin", "own_gain_lin", "bs_gain_lin", "uplink_lin")
    permuted = dataclasses.replace(
        observation,
        **{name: np.asarray(getattr(observation, name))[band][:, link] for name in per_band},
        incoming_gain_lin=np.asarray(observation.incoming_gain_lin)[np.ix_(band, link, link)],
        sent_by_receiver=np.asarray(observation.sent_by_receiver)[np.ix_(link, link)],
        neighbours=np.argsort(link).astype(np.int32)[np.asarray(observation.neighbours)[:, link]],
    )
    assert isinstance(permuted, LocalView)
    before, after = (act(policy, x, noise=keys(DROPS)) for x in (observation, permuted))
    after[0] = band[after[0].astype(int)]
    # Sums in another order may round a message to the next level.
    assert (after == before[:, link]).mean() > 0.99


def test_neighbours_are_the_strongest_paths_in_either_direction(env_and_state):
    gain_lin = np.asarray(env_and_state[1].channel.link_to_link.gain_lin)
    strength = np.maximum(gain_lin, gain_lin.swapaxes(0, 1))
    strength[np.arange(LINKS), np.arange(LINKS)] = 0
    neighbour_strength = np.take_along_axis(
        strength, np.asarray(env_and_state[1].neighbours), axis=0
    )
    # A link's own receiver comes first, whatever the loss to itself.
    assert (np.sort(neighbour_strength, axis=0) == np.sort(strength, axis=0)[-2:]).mean() > 0.9
    assert (np.diff(env_and_state[1].neighbours, axis=0) > 0).all()
