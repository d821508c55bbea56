import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab import load_scenario
from v2xlab.algorithms.base import TrainStep
from v2xlab.algorithms.dqn import Learner, wrap_q_network
from v2xlab.algorithms.q_network import QNetwork, QPolicy
from v2xlab.algorithms.replay import Batch, Episodes, ReplayBuffer
from v2xlab.algorithms.settings import DQNSettings
from v2xlab.core.random import Split
from v2xlab.envs.factory import make_environment
from v2xlab.networks.layers import StackedMLP
from v2xlab.policies.rollout import rollout_episode


class Table(QNetwork):
    values: jax.Array

    def __call__(self, inputs):
        return jnp.einsum("asc,sb->acb", self.values, inputs[0])

    def signalling_bits(self, scenario):
        return 0


class Central(QNetwork):
    """One agent that chooses for two links with two actions each."""

    body: StackedMLP

    def __call__(self, inputs):
        return self.body(inputs.reshape(1, -1, inputs.shape[-1]))

    def link_actions(self, choice):
        return jnp.concatenate(divmod(choice, 2))

    def signalling_bits(self, scenario):
        return 0


def test_q_values_reach_the_bellman_solution():
    """Action 0 has reward 1. Action 1 has reward 0, and leads to a state with reward 4 or 2."""
    first, second = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    episodes = Episodes(
        inputs=jnp.eye(3)[np.stack([0 * first, 1 + first], axis=1)][:, :, None],
        action=jnp.stack([first, second], axis=1)[..., None],
        reward=jnp.stack([1.0 - first, first * (4.0 - 2 * second)], axis=1),
    )
    replay = ReplayBuffer.create(episodes, 10).add(episodes, 4)
    settings = DQNSettings(discount=0.5, target_period=10)
    learner, _ = jax.lax.scan(
        lambda learner, key: learner.update(settings, replay.sample(key, 64)),
        Learner.create(settings, Table(jnp.zeros((1, 3, 2)))),
        jax.random.split(jax.random.key(0), 3000),
    )
    np.testing.assert_allclose(learner.network.values[0], [[1, 2], [0, 0], [4, 2]], atol=0.03)


def test_the_target_network_is_updated_only_every_target_period():
    episodes = Episodes(jnp.ones((1, 2, 1, 1)), jnp.zeros((1, 2, 1), int), jnp.ones((1, 2)))
    batch = ReplayBuffer.create(episodes, 1).add(episodes, 1).sample(jax.random.key(0), 4)
    settings = DQNSettings(target_period=3)
    learner, synced = Learner.create(settings, Table(jnp.zeros((1, 1, 1)))), []
    for _ in range(6):
        learner, _ = learner.update(settings, batch)
        synced.append(bool(eqx.tree_equal(learner.network, learner.target)))
    assert synced == [False, False, True] * 2


def test_replay_evicts_the_oldest_episode_and_pairs_each_slot_with_the_next():
    def make_episode(index):
        stamp = 10.0 * index + jnp.arange(3)[None]
        return Episodes(stamp[..., None, None], stamp[..., None].astype(int), stamp)

    replay = ReplayBuffer.create(make_episode(0), 2)
    for index in (1, 2, 3):
        replay = replay.add(make_episode(index), 1)
    batch = replay.sample(jax.random.key(0), 200)
    assert set(batch.reward.tolist()) == {20, 21, 22, 30, 31, 32}
    np.testing.assert_array_equal(batch.is_last, batch.reward % 10 == 2)
    np.testing.assert_array_equal(
        batch.next_inputs[0, 0, ~batch.is_last], batch.reward[~batch.is_last] + 1
    )


def test_a_central_agent_learns_to_put_two_links_on_different_bands(keys):
    """Each of the two vehicles receives while it sends, so sharing a band blocks both links."""
    overrides = {
        "links.count": 2,
        "links.uplink_vehicles": "separate",
        "spectrum.bands": 2,
        "power.v2i_dbm": -100,
        "power.v2v_backoff_db": [0],
        "reward.name": "sum-rate",
        "traffic.payload_bytes": 1e9,
        "traffic.deadline_ms": 10,
    }
    env = make_environment(load_scenario("paper-amarl", overrides), Split.TRAIN)
    settings = DQNSettings(episodes=600, discount=0.0, batch_size=64, final_epsilon=1.0)
    algorithm, key = wrap_q_network(Central)(settings), jax.random.key(0)

    @eqx.filter_jit
    def train_and_record_bands():
        start = algorithm.init_state(env, Central(StackedMLP(1, (8, 16, 4), key)), key)
        end, _ = jax.lax.scan(
            lambda state, first: algorithm.train_step(
                env, state, TrainStep.create(settings, key, first, 1)
            ),
            start,
            jnp.arange(600),
        )
        return [
            rollout_episode(
                env,
                QPolicy(state.learner.network, "partial"),
                env.create_drops(keys(100)),
                lambda slot: slot.record.sent.band,
            )[1]
            for state in (start, end)
        ]

    before, after = ((band[:, 0] != band[:, 1]).mean() for band in train_and_record_bands())
    assert before < 0.7
    assert after > 0.95


def make_single_state_batch(rewards):
    size = len(rewards)
    inputs = jnp.ones((1, 1, size))
    return Batch(inputs, jnp.zeros((1, size), int), rewards, inputs, jnp.zeros(size, bool))


@pytest.mark.parametrize(("double", "td_target"), [(False, 5.0), (True, 3.0)])
def test_double_q_learning_evaluates_the_online_action_with_the_target_network(double, td_target):
    settings = DQNSettings(discount=1.0, double=double)
    learner = Learner.create(settings, Table(jnp.array([[[0.0, 1.0]]])))
    learner = eqx.tree_at(lambda x: x.target, learner, Table(jnp.array([[[5.0, 3.0]]])))
    assert learner.update(settings, make_single_state_batch(jnp.zeros(2)))[1] == 0.5 * td_target**2


def test_microbatches_count_every_sample_once():
    settings, rewards = DQNSettings(discount=0.0), np.linspace(0, 3, 1500, dtype="f")
    learner = Learner.create(settings, Table(jnp.zeros((1, 1, 1))))
    split, loss = learner.update(settings, make_single_state_batch(rewards))
    whole, _ = learner.update(settings, make_single_state_batch(jnp.full(2, 1.5)))
    assert loss == pytest.approx(0.5 * (rewards**2).mean())
    np.testing.assert_allclose(split.network.values, whole.network.values, rtol=1e-6)
