"""The `Algorithm` protocol, as the built-in algorithms and users' algorithms implement it."""

from pathlib import Path
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import v2xlab
from v2xlab import InputError
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS, find_algorithm
from v2xlab.core.importing import import_user_module
from v2xlab.core.random import CounterRng, Split
from v2xlab.core.registry import REGISTERED
from v2xlab.envs.factory import make_environment
from v2xlab.training.api import make_run_config
from v2xlab.training.trainer import Trainer
from v2xlab.training.warm_start import load_initial_network

EXAMPLE = Path(__file__).parents[2] / "examples" / "recurrent_actor_critic.py"
BANDIT = {
    "links.count": 2,
    "links.uplink_vehicles": "separate",
    "spectrum.bands": 3,
    "power.v2v_backoff_db": [0],
    "traffic.payload_bytes": "unlimited",
    "traffic.deadline_ms": 4,
    "reward.name": "sum-rate",
    "plugins.reward": "band_two",
    "train.validation_drops": 8,
}
TABULAR = BANDIT | {"train.episodes": 10, "train.validate_every": 5}


class TabularSettings(v2xlab.TrainSettings):
    capacity: int = 16


class ListSettings(TabularSettings):
    widths: list[int]


class InvalidDefaultSettings(TabularSettings):
    capacity: int = 0.5


class ConstantPolicy(v2xlab.Policy):
    values: jax.Array

    def __call__(self, memory, view, noise):
        return memory, v2xlab.decode_actions(jnp.full(view.load.shape, self.values.argmax()), view)


class Tabular(v2xlab.Algorithm):
    """Off-policy: the mean reward of each action in a replay buffer of random actions."""

    settings_class = TabularSettings
    defaults: ClassVar = {"parallel_episodes": 2}

    def init_network(self, scenario, key):
        return jnp.zeros(scenario.action_count)

    def init_state(self, env, network, key):
        return {"values": network, "key": key, "replay": -jnp.ones((self.settings.capacity, 2))}

    def train_step(self, env, state, step):
        (key, action_key), (env_state, _) = (
            jax.random.split(state["key"]),
            env.reset(step.drop_indices),
        )
        action = jax.random.randint(action_key, env.active(env_state).shape, 0, env.action_count)
        reward = env.step(env_state, action)[1].agent_rewards
        samples = jnp.stack([action.ravel(), reward.ravel()], axis=1)
        replay = jnp.concatenate([samples, state["replay"][: -len(samples)]])
        is_taken = replay[:, 0] == jnp.arange(env.action_count)[:, None]
        values = is_taken @ replay[:, 1] / jnp.maximum(is_taken.sum(axis=1), 1)
        return {"values": values, "key": key, "replay": replay}, {"reward": reward.mean(axis=0)}

    def get_network(self, state):
        return state["values"]

    def make_policy(self, network, scenario):
        return ConstantPolicy(network)


@pytest.fixture(scope="module", autouse=True)
def _register_plugins():
    registered = dict(REGISTERED)
    import_user_module(str(EXAMPLE))
    v2xlab.plugin("algorithm", "tabular")(Tabular)
    v2xlab.plugin("reward", "band_two")(lambda record: jnp.float32(record.sent.band == 2))
    yield
    REGISTERED.clear()
    REGISTERED.update(registered)


def train(algorithm, directory, overrides, scenario="paper-amarl"):
    return v2xlab.train(algorithm, scenario, out=directory, overrides=overrides, progress=False)


def assert_resumes_identically(run, directory):
    directory.mkdir()
    Trainer(run.run_config, directory).advance()
    assert (directory / "checkpoint.safetensors").exists()
    v2xlab.train(run.run_config.algorithm, out=directory, resume=True, progress=False)
    for name in ("last.safetensors", "metrics.csv", "validation.csv"):
        assert (directory / name).read_bytes() == (run.path / name).read_bytes()


@pytest.mark.parametrize(
    ("scenario", "overrides", "trained", "pretrained"),
    [
        ("urban", {}, "amarl amarl-no-attention", "v2xnet"),
        ("paper-priority", {}, "priority-dqn c-decision gnn-rl", "v2xnet v2xnet-bs"),
        ("highway-games", {}, "ippo mappo vdn qmix", "v2xnet"),
        ("freeway", {"traffic.mode": "broadcast"}, "", ""),
    ],
)
def test_algorithms_state_which_comparisons_they_join(scenario, overrides, trained, pretrained):
    scenario, algorithms = v2xlab.load_scenario(scenario, overrides), BUILTIN_ALGORITHMS.items()
    assert [k for k, x in algorithms if x.is_default_for(scenario)] == trained.split()
    assert [k for k, x in algorithms if x.is_pretrained_default_for(scenario)] == pretrained.split()


def test_each_algorithm_has_its_own_description():
    assert len({x.description for x in BUILTIN_ALGORITHMS.values()}) == 14
    assert find_algorithm("tabular").description == Tabular.__doc__


def test_training_scans_over_steps_and_maps_over_seeds(tiny_overrides):
    config = make_run_config("amarl", "paper-amarl", tiny_overrides, 0, None)
    algorithm = config.build_algorithm()

    def train_seed(root, key):
        env = make_environment(config.scenario, root=root)
        state = algorithm.init_state(env, algorithm.init_network(env.scenario, key), key)

        def run_step(state, first):
            return algorithm.train_step(
                env, state, v2xlab.TrainStep.create(config.settings, key, first, 1)
            )

        return jax.lax.scan(run_step, state, jnp.arange(3))[1]["loss"]

    roots = jax.tree.map(
        lambda *x: jnp.stack(x), *(CounterRng.from_seed(x, Split.TRAIN) for x in (0, 1, 0))
    )
    loss = jax.jit(jax.vmap(train_seed))(roots, jax.vmap(jax.random.key)(jnp.array([0, 1, 0])))
    np.testing.assert_allclose(loss[0], loss[2], rtol=1e-5)
    assert (loss[0] != loss[1]).all()


def test_the_recurrent_example_learns_resumes_and_fine_tunes(tmp_path):
    settings = {"train.episodes": 3200, "train.validate_every": 1600, "train.hidden_size": 8}
    run = train("recurrent-ac", tmp_path / "run", BANDIT | settings | {"train.learning_rate": 0.01})
    reward = run.metrics()["objective"]
    assert reward[0] == pytest.approx(1 / 3, abs=0.1)
    assert reward.iloc[-1] > 0.9
    assert v2xlab.evaluate({"x": run.path}, drops=8, progress=False)["x"]["objective"].mean == 1
    assert_resumes_identically(run, tmp_path / "resumed")

    overrides = BANDIT | {"train.start_from": str(run.path)}
    config = make_run_config("recurrent-ac", "paper-amarl", overrides, 1, None)
    assert config.settings.hidden_size == 8
    assert eqx.tree_equal(load_initial_network(config), run.network)


def test_the_recurrent_example_trains_on_broadcast(tmp_path):
    overrides = {"traffic.mode": "broadcast", "traffic.deadline_ms": 10, "mobility.vehicles": 12}
    overrides |= {"broadcast.periods": 2, "broadcast.warm_up_periods": 1}
    overrides |= {"train.episodes": 12, "train.validate_every": 3, "train.learning_rate": 0.05}
    run = train("recurrent-ac", tmp_path / "run", overrides, "freeway")
    assert list(run.metrics()["episode"]) == list(range(1, 13))
    ratio = run.validation().query("metric == 'packet_reception_ratio'").set_index("episode")
    assert ratio["mean"].nunique() > 1
    assert run.best_episode == ratio["mean"].idxmax()
    with pytest.raises(InputError, match=r"train\.parallel_episodes must be .* 1; got 2"):
        train("recurrent-ac", tmp_path / "x", overrides | {"train.parallel_episodes": 2}, "freeway")
    with pytest.raises(InputError, match=r"'amarl' requires traffic\.mode"):
        train("amarl", tmp_path / "x", overrides, "freeway")


def test_an_off_policy_algorithm_learns_and_resumes_with_its_replay_and_key(tmp_path):
    run = train("tabular", tmp_path / "run", TABULAR | {"train.capacity": 32})
    assert run.run_config.settings.capacity == 32
    assert v2xlab.open_run(run.path).network.tolist() == [0, 0, 1]
    assert list(run.metrics()["episode"]) == list(range(1, 11))
    assert_resumes_identically(run, tmp_path / "resumed")
    with pytest.raises(InputError, match=r"Did you mean 'train\.capacity'"):
        train("tabular", tmp_path / "other", TABULAR | {"train.capacty": 8})


class SamplingPolicy(ConstantPolicy):
    def __call__(self, memory, view, noise):
        action = jnp.where(noise.uniform(0) < view.load, self.values.argmax(), 0)
        return memory, v2xlab.decode_actions(action, view)


class Sampling(Tabular):
    def init_state(self, env, network, key):
        # As the optimiser in a Flax TrainState, this closure is part of the pytree's structure.
        return super().init_state(env, network, key), jax.tree_util.Partial(lambda x: x)

    def train_step(self, env, state, step):
        return state, {}

    def get_network(self, state):
        return state[0]["values"]

    def make_policy(self, network, scenario):
        return SamplingPolicy(network)


def test_a_state_may_hold_a_closure_and_a_sampling_policy_is_not_exported(tmp_path, monkeypatch):
    monkeypatch.setitem(REGISTERED, ("algorithm", "sampling"), Sampling)
    monkeypatch.setattr("v2xlab.training.trainer.digest_training_inputs", lambda _: {})
    run = train("sampling", tmp_path / "run", TABULAR)
    with pytest.raises(InputError, match="draws random numbers"):
        v2xlab.export(run, out=tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"train_step": v2xlab.Algorithm.train_step}, "must define train_step"),
        ({"settings_class": dict}, r"must extend v2xlab\.TrainSettings"),
        ({"settings_class": ListSettings}, r"train\.widths .* mutable type list\[int\]"),
        ({"settings_class": InvalidDefaultSettings}, r"train\.capacity = 0\.5"),
        ({"get_network": v2xlab.Algorithm.get_network}, "no field 'network'"),
        ({"get_network": lambda self, state: state["replay"]}, "must match init_network"),
        ({"train_step": lambda self, env, state, step: state}, r"pair \(state, logs\)"),
        ({"train_step": lambda self, env, state, step: (state, {"x": jnp.ones(5)})}, r"logs 'x'"),
        ({"train_step": lambda self, env, state, step: (state, {"episode": 1})}, "logs 'episode'"),
        (
            {"train_step": lambda self, env, state, step: (state | {"values": jnp.ones(7)}, {})},
            r"state\['values'\] was float32\[3\]; got float32\[7\]",
        ),
        (
            {"train_step": lambda self, env, state, step: (state, {"x": float(step.progress)})},
            r"needs jax\.numpy",
        ),
        ({"make_policy": lambda self, network, scenario: network}, r"must return a v2xlab\.Policy"),
    ],
)
def test_a_faulty_algorithm_is_refused_before_anything_is_written(
    members, message, tmp_path, monkeypatch
):
    faulty = type(Tabular)("Faulty", (Tabular,), {"train_step": lambda *x: (x[2], {})} | members)
    monkeypatch.setitem(REGISTERED, ("algorithm", "faulty"), faulty)
    monkeypatch.setattr(
        "v2xlab.training.trainer.digest_training_inputs", lambda _: {}
    )  # For speed.
    with pytest.raises(InputError, match=message):
        train("faulty", tmp_path / "run", TABULAR)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "code", "message"), [("amarl", Tabular, "is built in"), ("mine", len, "must extend")]
)
def test_an_invalid_registration_is_refused(name, code, message, monkeypatch):
    monkeypatch.setitem(REGISTERED, ("algorithm", name), code)
    with pytest.raises(InputError, match=message):
        find_algorithm(name)
