"""What RL libraries require of an environment beyond the Gymnasium and PettingZoo checks."""

import copy
import pickle
import subprocess
import sys

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import v2xlab

# The scenario of test_environments.py, whose compiled programs these tests share.
OVERRIDES = {
    "traffic.deadline_ms": 10,
    "traffic.payload_bytes": 300,
    "feedback.input_noise_db": -20,
    "mobility.episodes_per_drop": 2,
}
FACTORIES = {
    "pettingzoo": v2xlab.pettingzoo_env,
    "gymnasium": v2xlab.gymnasium_env,
    "make": lambda scenario: gymnasium.make("v2xlab/Station-v0", scenario=scenario),
    "make_vec": lambda scenario: gymnasium.make_vec("v2xlab/Station-v0", 2, scenario=scenario),
}
COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks by default.")


@pytest.fixture(scope="module")
def scenario():
    return v2xlab.load_scenario("paper-amarl", OVERRIDES)


def sample_action(env):
    if hasattr(env, "agents"):
        return {agent: env.action_space(agent).sample() for agent in env.agents}
    return env.action_space.sample()


def run_steps(env, step_count):
    """Return the outputs of steps with sampled actions, and of the resets between episodes."""
    outputs = []
    for _ in range(step_count):
        outputs.append(env.step(sample_action(env)))
        terminated = outputs[-1][2]
        if (terminated["link_0"] if isinstance(terminated, dict) else terminated) is True:
            outputs.append(env.reset())
        outputs.append(env.unwrapped.state())
    return outputs


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def describe_leaves(info):
    return jax.tree.map(lambda leaf: (type(leaf), np.shape(leaf), np.result_type(leaf)), info)


@pytest.mark.parametrize("name", FACTORIES)
def test_info_has_the_same_keys_shapes_and_types_at_reset_and_step(scenario, name):
    """TorchRL builds its specs from the info of a reset."""
    env = FACTORIES[name](scenario)
    _, info = env.reset(seed=0)
    assert describe_leaves(info) == describe_leaves(env.step(sample_action(env))[-1])
    assert not np.any(info.get("link_0", info)["v2v_rate_mbps"])


def test_the_vector_environment_has_the_autoreset_mode_attribute_that_torchrl_reads(scenario):
    env = v2xlab.gymnasium_vector_env(scenario, 2, autoreset_mode="Disabled")
    assert env.autoreset_mode is gymnasium.vector.AutoresetMode.DISABLED


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("step_count", [3, 10])
def test_a_copy_continues_independently_like_the_original(scenario, name, copier, step_count):
    env = COPIERS[copier](FACTORIES[name](scenario))
    env.reset()  # Without a seed, so the copy must carry the random one.
    run_steps(env, step_count)
    duplicate = COPIERS[copier](env)
    assert data_equivalence(run_steps(duplicate, 25), run_steps(env, 25), exact=True)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_of_the_jax_environment_and_its_state_continues_like_the_original(scenario, copier):
    env = v2xlab.jax_env(scenario)
    step = eqx.filter_jit(lambda env, state: env.step(state, jnp.ones((4, 2), int)))
    state, _ = step(env, jax.jit(env.reset)(jnp.arange(2))[0])
    actual, expected = step(*COPIERS[copier]((env, state))), step(env, state)
    assert jax.tree.all(jax.tree.map(np.array_equal, actual, expected))


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium, v2xlab",
        "import v2xlab; assert 'gymnasium' not in sys.modules; find_spec('gymnasium')",
    ],
)
def test_the_id_is_registered_in_either_import_order(imports):
    script = f"""
import sys
from importlib.util import find_spec
{imports}
import gymnasium
print(gymnasium.spec("v2xlab/Station-v0").id, "jax" in sys.modules)
"""
    assert run_script(script).split() == ["v2xlab/Station-v0", "False"]


@linux_only
def test_a_new_process_loads_a_pickle_and_forks_workers_until_it_has_used_jax(scenario, tmp_path):
    env = v2xlab.gymnasium_env(scenario)
    env.reset(seed=0)
    first_reward = env.step([1, 2, 3, 4])[1]
    (tmp_path / "env.pickle").write_bytes(pickle.dumps(env))
    script = """
import pathlib, pickle, sys
import gymnasium

env = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())

def step_in_forked_worker():
    envs = gymnasium.make_vec(
        "v2xlab:v2xlab/Station-v0", 1, "async", {"context": "fork"}, scenario=env.scenario
    )
    envs.reset(seed=0)
    return envs.step([[1, 2, 3, 4]])[1][0]

print(step_in_forked_worker())
print(env.step([4, 3, 2, 1])[1])
try:
    step_in_forked_worker()
except RuntimeError as error:
    print(error)
"""
    *rewards, message = run_script(script, tmp_path / "env.pickle").splitlines()
    assert list(map(float, rewards)) == [first_reward, env.step([4, 3, 2, 1])[1]]
    assert 'context="spawn"' in message
    assert "gymnasium_vector_env" in message


@linux_only
def test_every_entry_point_raises_when_the_fork_precedes_the_import():
    script = """
import multiprocessing
import jax

def call_entry_points():
    import v2xlab

    for call in (
        lambda: v2xlab.pettingzoo_env().reset(),
        lambda: v2xlab.gymnasium_vector_env().reset(),
        v2xlab.jax_env,
        lambda: v2xlab.evaluate("random"),
    ):
        try:
            call()
        except RuntimeError as error:
            print(error)

jax.numpy.ones(3).block_until_ready()
worker = multiprocessing.get_context("fork").Process(target=call_entry_points, daemon=True)
worker.start()
worker.join(timeout=120)
"""
    assert run_script(script).count('context="spawn"') == 4
