"""The contract of `Environment`, and of reward plugins, on both tasks."""

import copy
import functools
import pickle
import runpy
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import v2xlab
from v2xlab import InputError
from v2xlab.policies.base import decode_actions
from v2xlab.policies.rollout import rollout_episode

UNICAST = {"traffic.deadline_ms": 6, "traffic.payload_bytes": 300}
BROADCAST = {
    "traffic": {"mode": "broadcast", "deadline_ms": 3},
    "broadcast": {"warm_up_periods": 1, "periods": 1, "range_m": 1000},
    "mobility.vehicles": 4,
}
TASKS = {"spectrum-sharing": ("paper-amarl", UNICAST), "broadcast": ("freeway", BROADCAST)}
# Both tasks have these sizes.
SLOT_COUNT, AGENT_COUNT = 6, 4
AGENTS = np.arange(AGENT_COUNT)
COUNTING_REWARDS = np.outer(1 + np.arange(SLOT_COUNT), 1 + AGENTS)
"""The rewards of `CountingReward`, `[slot, agent]`."""


class FixedBand(v2xlab.Policy):
    """Agent i uses band i at full power."""

    def __call__(self, memory, view, noise):
        return None, decode_actions(jnp.broadcast_to(AGENTS[:, None], view.load.shape), view)


class CountingReward(v2xlab.Reward):
    """Agent i receives i + 1 times the number of slots so far."""

    def init(self, agent_count, drop_count):
        return {"count": 0, "weight": 1 + jnp.indices((agent_count, drop_count))[0]}

    def update(self, state, record):
        count = state["count"] + 1
        return state | {"count": count}, count * state["weight"]


class MeanAgentReward(v2xlab.Metric):
    """The reward per slot of the last agent."""

    spec = v2xlab.MetricSpec("Last agent's reward")

    def init(self, agent_count, drop_count):
        return jnp.zeros(drop_count)

    def update(self, state, record):
        return state + record.agent_rewards[-1]

    def compute(self, state):
        return state / SLOT_COUNT


class CopyingReward(v2xlab.Reward):
    """It copies one leaf of its state to another, so no operation reads the first."""

    def init(self, agent_count, drop_count):
        return jnp.full(drop_count, 7.0), jnp.zeros(drop_count)

    def update(self, state, record):
        return (state[0], state[0]), state[1]


@pytest.fixture(scope="module", autouse=True)
def _plugins():
    v2xlab.plugin("reward", "counting")(CountingReward)
    v2xlab.plugin("reward", "copying")(CopyingReward())
    v2xlab.plugin("metric", "last_agent_reward")(MeanAgentReward)


@pytest.fixture(scope="module", params=TASKS)
def scenario(request):
    return v2xlab.load_scenario(*TASKS[request.param])


@pytest.fixture(scope="module")
def counting_scenario(scenario):
    return v2xlab.load_scenario(scenario, {"plugins.reward": "counting"})


@eqx.filter_jit
def scan_steps(env, actions):
    """Return the first active mask and the stacked transitions, for actions `[slot, link]`."""
    state, _ = env.reset(jnp.arange(1))
    step = functools.partial(env.step, with_record=True)
    return env.active(state), jax.lax.scan(step, state, actions[..., None])[1]


@pytest.fixture(scope="module")
def episode(scenario):
    env = v2xlab.jax_env(scenario)
    return env, *jax.device_get(scan_steps(env, np.tile(AGENTS, (SLOT_COUNT, 1))))


def step_rewards(env, step_count):
    actions = dict.fromkeys(env.possible_agents, 0)
    return [list(env.step(actions)[1].values()) for _ in range(step_count)]


def test_a_scan_of_steps_agrees_with_a_rollout(episode):
    env, _, transitions = episode

    @eqx.filter_jit
    def record_slots(env):
        drop = env.create_drops(env.root.fold(jnp.arange(1)))
        return rollout_episode(env, FixedBand(), drop, lambda x: x.record)[1]

    records = record_slots(env)
    assert (env.slots, env.links) == (SLOT_COUNT, AGENT_COUNT)
    assert transitions.reward.any()
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4), transitions.record, records)
    np.testing.assert_allclose(transitions.reward, records.reward, rtol=1e-4)
    assert transitions.agent_rewards.shape == (SLOT_COUNT, AGENT_COUNT, 1)
    assert (transitions.agent_rewards == transitions.reward[:, None]).all()


def test_the_active_mask_selects_the_agents_that_transmit_in_the_next_slot(episode):
    _, first_active, transitions = episode
    active = np.concatenate([first_active[None], transitions.active[:-1]])
    assert 0 < active.mean() < 1
    np.testing.assert_array_equal(transitions.record.active, active)
    np.testing.assert_array_equal(transitions.record.sent.power_mw > 0, active)


def test_a_deadline_terminates_and_periodic_traffic_is_truncated(scenario, episode):
    _, _, transitions = episode
    is_last, is_unicast = np.arange(SLOT_COUNT) == 5, scenario.traffic.mode == "unicast"
    np.testing.assert_array_equal(transitions.terminated, is_last & is_unicast)
    np.testing.assert_array_equal(transitions.truncated, is_last & (not is_unicast))


def test_step_can_be_jitted_and_its_transition_unpacks_to_six_fields(episode):
    env, _, transitions = episode
    state, _ = jax.jit(env.reset)(jnp.arange(1))
    _, transition = jax.jit(env.step)(state, AGENTS[:, None])
    observation, reward, active, terminated, truncated, info = transition
    np.testing.assert_allclose(observation, transitions.observation[0], atol=1e-4)
    np.testing.assert_array_equal(active, transitions.active[0])
    assert transition.record is transition.individual_rewards is None
    assert reward is transition.reward is transition[1]
    assert (terminated, truncated) == (False, False)
    assert info is transition.info is transition[-1]


def test_an_action_out_of_range_makes_the_rewards_of_its_slot_nan(episode):
    env, actions = episode[0], np.tile(AGENTS, (SLOT_COUNT, 1))
    actions[-1, 2] = env.action_count
    _, transitions = scan_steps(env, actions)
    assert list(np.isnan(transitions.reward[:, 0])) == [False] * 5 + [True]
    assert np.isnan(transitions.agent_rewards[-1]).all()


def test_a_view_that_the_task_lacks_is_rejected():
    with pytest.raises(InputError, match=r"view must be one of \('partial',\).*'full'"):
        v2xlab.jax_env("freeway", overrides=BROADCAST).observe(None, "full")


def test_a_stateful_reward_gives_each_agent_its_own_value(counting_scenario):
    env = v2xlab.jax_env(counting_scenario)
    _, transitions = scan_steps(env, np.tile(AGENTS, (SLOT_COUNT, 1)))
    np.testing.assert_array_equal(transitions.agent_rewards[..., 0], COUNTING_REWARDS)
    np.testing.assert_array_equal(transitions.reward[:, 0], COUNTING_REWARDS.mean(axis=1))


def test_pettingzoo_gives_the_agents_rewards_and_gymnasium_their_mean(counting_scenario):
    links = v2xlab.pettingzoo_env(counting_scenario)
    station = v2xlab.gymnasium_env(counting_scenario, joint=False)
    for _ in range(2):  # A reset also resets the reward's state.
        _, infos = links.reset()
        _, info = station.reset()
        np.testing.assert_array_equal(step_rewards(links, SLOT_COUNT), COUNTING_REWARDS)
        team_rewards = [station.step(AGENTS)[1] for _ in range(SLOT_COUNT)]
        np.testing.assert_array_equal(team_rewards, COUNTING_REWARDS.mean(axis=1))
    assert infos[links.possible_agents[0]].keys() == {*info, "action_mask"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_wrapper_keeps_the_state_of_the_reward(counting_scenario, duplicate):
    env = v2xlab.pettingzoo_env(counting_scenario)
    env.reset(seed=0)
    step_rewards(env, 2)
    for each in (duplicate(env), env):
        np.testing.assert_array_equal(step_rewards(each, 4), COUNTING_REWARDS[2:])


def test_evaluate_passes_the_agents_rewards_to_the_metrics(counting_scenario):
    overrides = {"plugins.metric": "last_agent_reward"}
    result = v2xlab.evaluate("silent", counting_scenario, overrides=overrides, drops=2)["silent"]
    assert result["last_agent_reward"].mean == pytest.approx(COUNTING_REWARDS[:, -1].mean())
    if counting_scenario.traffic.mode == "unicast":
        assert result["objective"].mean == pytest.approx(COUNTING_REWARDS.mean())


def test_a_wrapper_carries_state_that_a_step_only_copies():
    env = v2xlab.pettingzoo_env("paper-amarl", overrides=UNICAST | {"plugins.reward": "copying"})
    env.reset(seed=0)
    assert step_rewards(env, 3) == [[0] * 4, [7] * 4, [7] * 4]


def test_the_example_reward_charges_each_change_of_band():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_model.py"))
    overrides = UNICAST | {"traffic.payload_bytes": "unlimited", "plugins.reward": "sticky"}
    actions = np.tile(AGENTS, (SLOT_COUNT, 1))
    actions[3:, 0] = 1
    _, transitions = scan_steps(v2xlab.jax_env("paper-amarl", overrides=overrides), actions)
    expected = np.zeros((SLOT_COUNT, AGENT_COUNT, 1))
    expected[3, 0] = 1
    penalty = transitions.record.budget.v2v_se - transitions.agent_rewards
    np.testing.assert_allclose(penalty, expected, atol=1e-5)


def make_reward_class(update):
    methods = {"init": lambda self, agent_count, drop_count: 0, "update": staticmethod(update)}
    return type("Faulty", (v2xlab.Reward,), methods)


FAULTY_REWARDS = {
    "scalar": (lambda x: x.standard.sum(), r"\(1,\) for the team or \(4, 1\) .* not \(\)"),
    "no_result": (lambda x: None, "for each agent, not None"),
    "no_base_class": (type("Plain", (), {}), "must extend v2xlab.Reward"),
    "no_methods": (type("Empty", (v2xlab.Reward,), {}), "define init and update"),
    "no_state": (make_reward_class(lambda state, x: x.standard), r"pair \(state, reward\)"),
    "new_shape": (make_reward_class(lambda state, x: (x.active, x.standard)), "keep the shapes"),
    "new_dtype": (make_reward_class(lambda state, x: (0.5, x.standard)), "int32.*float32"),
    "branch": (make_reward_class(lambda state, x: (1 if x.slot else 0, x.standard)), "jnp.where"),
}


@pytest.mark.parametrize("name", FAULTY_REWARDS)
def test_a_faulty_reward_is_named_with_its_cause(name):
    reward, pattern = FAULTY_REWARDS[name]
    v2xlab.plugin("reward", name)(reward)
    with pytest.raises(InputError, match=f"plugin '{name}'.*{pattern}"):
        v2xlab.pettingzoo_env("paper-amarl", overrides=UNICAST | {"plugins.reward": name})
