import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab.core.random import CounterRng, FixedLayoutRng, Split
from v2xlab.envs.factory import make_environment
from v2xlab.policies.rollout import rollout_episode
from v2xlab.training.api import make_run_config
from v2xlab.training.loop import TrainingLoop

SMALL = {"traffic.deadline_ms": 12, "traffic.payload_bytes": 1e9, "train.hidden": [8]}


def test_links_decide_in_round_robin_order_on_a_drop_that_recurs_under_new_fading():
    config = make_run_config("single-agent", "paper-liang", SMALL, 0, None)
    rng = np.random.default_rng(0)
    network = jax.tree.map(
        lambda x: rng.normal(size=x.shape).astype("f"), config.infer_network_layout()
    )
    policy = dataclasses.replace(config.make_policy(network, config.scenario), progress=0.5)

    @eqx.filter_jit
    def run_episodes(env, keys):
        def select(slot):
            return slot.record.sent, slot.memory.inputs[0], slot.view.slow_bs_gain_lin

        return rollout_episode(env, policy, env.create_drops(keys), select)[1]

    root = FixedLayoutRng.from_root(CounterRng.from_seed(0, Split.TEST), 0, 2)
    sent, inputs, large_scale_lin = jax.device_get(
        run_episodes(make_environment(config.scenario), root.fold(jnp.arange(64)))
    )

    changed = (np.diff(sent.band, axis=0) != 0) | (np.diff(sent.power_mw, axis=0) != 0)
    decides = np.arange(1, 12)[:, None] % 4 == np.arange(4)
    np.testing.assert_array_equal(changed.any(axis=-1), decides)
    assert (sent.power_mw[0, 1:] == 0).all()

    assert inputs.shape[1] == 33  # As in the paper.
    np.testing.assert_allclose(inputs[:, -2:].mean(axis=(0, 2)), [0.5, 0.02], rtol=1e-4)
    fading = inputs[:, 5:25]
    assert (fading.mean(), fading.std()) == pytest.approx((0, 5.57 / 6), abs=0.03)

    np.testing.assert_array_equal(large_scale_lin[..., 2:], large_scale_lin[..., :-2])
    assert (large_scale_lin[..., 0] != large_scale_lin[..., 1]).all()
    assert (fading[..., 0] != fading[..., 2]).mean() > 0.99


def test_replay_holds_each_episodes_fingerprint_and_the_one_training_drop():
    changes = {"train.episodes": 8, "train.drops": 1, "train.batch_size": 8}
    config = make_run_config("fingerprint-marl", "paper-liang", SMALL | changes, 3, None)
    loop = TrainingLoop(config)
    state, log = loop.run_episodes(loop.init_state(), 0, 8)
    stored = np.asarray(state.replay.stored.inputs)  # [episode, slot, link, feature]
    np.testing.assert_allclose(stored[:, 5, 2, -2], np.arange(8) / 8)
    np.testing.assert_allclose(stored[:, 5, 2, -1], log["epsilon"])
    assert np.ptp(stored[..., :5], axis=(0, 1)).max() < 1e-5
    # An evaluation on the training drop must use that same drop.
    evaluated = FixedLayoutRng.from_root(CounterRng.from_seed(9, Split.TEST), 3, 1).fold(
        jnp.arange(4)
    )
    first = CounterRng.from_seed(3, Split.TRAIN).fold(0)
    assert (evaluated.layout.low == first.low).all()
    assert (loop._envs[0].root.fold(jnp.arange(4)).layout.low == first.low).all()
