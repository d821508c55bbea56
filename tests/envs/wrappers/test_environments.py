import pickle
import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

import v2xlab
from v2xlab import InputError
from v2xlab.config.loading import PRESETS

SHORT = {"traffic.deadline_ms": 10, "traffic.payload_bytes": 300}
BROADCAST = {"traffic.mode": "broadcast", "mobility.vehicles": 30, "traffic.deadline_ms": 20}


@pytest.fixture(scope="module")
def scenario():
    noisy = {"feedback.input_noise_db": -20, "mobility.episodes_per_drop": 2}
    return v2xlab.load_scenario("paper-amarl", SHORT | noisy)


def test_async_dispatch_is_disabled_before_the_backend_is_initialised():
    script = """
import jax, v2xlab
from jax._src.xla_bridge import backends_are_initialized as started
make, jax.config.update = v2xlab.pettingzoo_env, lambda name, _: print(name, started())
make(render_mode="unknown")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "jax_cpu_enable_async_dispatch False" in done.stdout


@pytest.mark.parametrize("preset", PRESETS)
def test_the_libraries_own_checks_pass_without_warnings(preset):
    parallel_api_test(v2xlab.pettingzoo_env(preset), num_cycles=1000)
    parallel_seed_test(lambda: v2xlab.pettingzoo_env(preset))
    check_env(v2xlab.gymnasium_env(preset), skip_render_check=preset != "paper-amarl")


def test_every_wrapper_gives_the_trajectories_of_the_jax_environment(scenario):
    env = v2xlab.jax_env(scenario, seed=7)
    actions = np.random.default_rng(0).integers(20, size=(3, 10, 4, 2))

    @jax.jit
    def run_episode(start, actions):
        def step(state, selected):
            state, transition = env.step(state, selected)
            return state, (transition, env.global_state(state))

        return jax.lax.scan(step, start, actions)[1]

    first, observation = jax.jit(env.reset)(jnp.arange(2))
    starts = [
        (first, observation),
        jax.jit(env.next_episode)(first),
        jax.jit(env.reset)(2 + jnp.arange(2)),
    ]
    links, single = v2xlab.pettingzoo_env(scenario), v2xlab.gymnasium_env(scenario)
    vector = v2xlab.gymnasium_vector_env(scenario, 2)

    def assert_close(actual, expected):
        np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), rtol=1e-4, atol=1e-5)

    for index, (start, observation) in enumerate(starts):
        transition, states = jax.device_get(run_episode(start, actions[index]))
        seed = None if index else 7
        # By default, the vector environment resets in the step after the last.
        first_output = vector.step(actions[0, 0].T) if index else vector.reset(seed=seed)
        assert_close(first_output[0], np.moveaxis(observation, -1, 0))
        is_first_drop = index < 2  # Next, a single environment has drop 1 and the vector 2 and 3.
        if is_first_drop:
            assert_close(list(links.reset(seed=seed)[0].values()), observation[..., 0])
            assert_close(single.reset(seed=seed)[0], observation[..., 0])
        for slot, selected in enumerate(actions[index]):
            observation, reward, terminated, truncated, info = vector.step(selected.T)
            assert_close(observation, np.moveaxis(transition.observation[slot], -1, 0))
            assert_close(reward, transition.reward[slot])
            assert_close(info["v2v_rate_mbps"], transition.info["v2v_rate_mbps"][slot].T)
            assert_close(vector.state(), states[slot].T)
            assert (list(terminated), list(truncated)) == ([slot == 9] * 2, [False] * 2)
            assert transition.terminated[slot] == (slot == 9)
            if is_first_drop:
                each, rewards, *_, infos = links.step(
                    dict(zip(links.agents, selected[:, 0], strict=True))
                )
                assert_close(list(each.values()), observation[0])
                assert_close(list(rewards.values()), [reward[0]] * 4)
                assert_close(links.state(), states[slot, :, 0])
                assert [x["active"] for x in infos.values()] == list(transition.active[slot, :, 0])
                assert_close(
                    np.hstack(single.step(selected[:, 0])[:2]), [*observation[0], reward[0]]
                )


def test_a_wrapped_policy_evaluates_to_its_return_in_the_environment(scenario):
    def select_least_interference(observations):
        return observations[..., :4].argmin(axis=-1)

    env, rewards = v2xlab.pettingzoo_env(scenario, split="test"), []
    for episode in range(6):
        observation, _ = env.reset(seed=None if episode else 3)
        while env.agents:
            observation, reward, *_ = env.step(
                {agent: select_least_interference(x) for agent, x in observation.items()}
            )
            rewards.append(reward["link_0"])
    station = v2xlab.gymnasium_policy(
        lambda x: select_least_interference(x.reshape(len(x), 4, -1)), scenario
    )
    policies = {
        "links": v2xlab.pettingzoo_policy(select_least_interference, env.scenario),
        "station": station,
    }
    result = v2xlab.evaluate(policies, scenario, drops=3, seed=3, progress=False)
    for name, bits in (("links", 0), ("station", 4 * (6 * 32 + 5))):
        assert result[name]["objective"].mean == pytest.approx(np.mean(rewards), rel=1e-4)
        assert result[name]["signalling_bits_per_slot"].mean == bits


def test_the_default_split_is_train_and_differs_from_test(scenario):
    train, test = (v2xlab.gymnasium_env(scenario, split=x) for x in ("train", "test"))
    default = v2xlab.gymnasium_env(scenario).reset(seed=0)[0]
    assert (default == train.reset(seed=0)[0]).all()
    assert (default != test.reset(seed=0)[0]).any()
    assert (train.reset()[0] != v2xlab.gymnasium_env(scenario).reset()[0]).any()


def test_agents_stay_after_delivering_and_are_masked(scenario):
    env = pickle.loads(pickle.dumps(v2xlab.pettingzoo_env(scenario, render_mode="ansi")))
    env.reset(seed=1)
    for _ in range(9):
        *_, infos = env.step({agent: index for index, agent in enumerate(env.possible_agents)})
    assert env.agents == env.possible_agents
    done = [agent for agent, info in infos.items() if not info["active"]]
    assert done
    for agent, info in infos.items():
        assert info["action_mask"].sum() == (1 if agent in done else 20)
    assert env.render().count(" 0 % left") == len(done)


def test_an_unlimited_payload_is_truncated_and_a_joint_action_is_the_links_digits():
    joint, separate = (v2xlab.gymnasium_env("paper-priority", joint=x) for x in (None, False))
    assert joint.action_space == gymnasium.spaces.Discrete(256)
    joint.reset(seed=0), separate.reset(seed=0)
    assert joint.step(int("3102", 4))[1] == separate.step([3, 1, 0, 2])[1]
    ends = [joint.step(0)[2:4] for _ in range(joint.scenario.slots - 1)]
    assert ends == [(False, False)] * (len(ends) - 1) + [(False, True)]
    with pytest.raises(InputError, match="reset"):
        joint.step(0)


def test_the_vector_environment_can_reset_in_the_same_step(scenario):
    options = {"scenario": scenario, "num_envs": 2}
    next_step = gymnasium.make_vec("v2xlab/Station-v0", **options)
    same_step = gymnasium.make_vec("v2xlab/Station-v0", autoreset_mode="SameStep", **options)
    next_step.reset(seed=0), same_step.reset(seed=0)
    for _ in range(10):
        last, (observation, *_, info) = (
            x.step(np.zeros((2, 4), int)) for x in (next_step, same_step)
        )
    assert (np.stack(info["final_obs"]) == last[0]).all()
    assert (observation == next_step.step(np.zeros((2, 4), int))[0]).all()


def test_broadcast_rewards_sum_to_the_packet_reception_ratio():
    periods = {"broadcast.warm_up_periods": 1, "broadcast.periods": 2, "traffic.deadline_ms": 20}
    scenario = v2xlab.load_scenario("highway-nr", BROADCAST | periods | {"spectrum.bands": 1})
    env, rewards = v2xlab.pettingzoo_env(scenario, split="test"), []
    for drop in range(2):
        env.reset(seed=None if drop else 0)
        rewards.append([env.step(dict.fromkeys(env.agents, 0))[1]["vehicle_0"] for _ in range(60)])
        assert not env.agents
    result = v2xlab.evaluate("least-interference", scenario, drops=2, progress=False)
    ratio = result["least-interference"]["packet_reception_ratio"].mean
    assert 0.2 < ratio < 0.99
    assert np.sum(np.array(rewards)[:, 20:]) / 4 == pytest.approx(ratio, abs=0.01)


@pytest.mark.parametrize("action", [20, -1, 2**32, 1.5, np.nan, [1, 2], "1", None, True])
def test_an_invalid_action_is_named_and_leaves_the_state_unchanged(scenario, action):
    env, reference_env = v2xlab.pettingzoo_env(scenario), v2xlab.pettingzoo_env(scenario)
    env.reset(seed=0), reference_env.reset(seed=0)
    valid_actions = dict.fromkeys(env.agents, 1)
    with pytest.raises(InputError, match="link_2 must be"):
        env.step(valid_actions | {"link_2": action})
    with pytest.raises(InputError, match="an action for each"):
        env.step({"link_0": 1})
    assert env.step(valid_actions)[1] == reference_env.step(valid_actions)[1]


def test_the_jax_environment_does_not_clip(scenario):
    env = v2xlab.jax_env(scenario)
    actions = jnp.array([[0, 20, -1]] + [[0, 0, 0]] * 3)
    reward = jax.jit(lambda: env.step(env.reset(jnp.arange(3))[0], actions)[1].reward)()
    assert list(np.isnan(reward)) == [False, True, True]
    with pytest.raises(InputError, match="num_envs"):
        v2xlab.gymnasium_vector_env(scenario, 10**8)
