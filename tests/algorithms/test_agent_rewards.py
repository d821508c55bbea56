"""Learning from a reward plugin that gives each agent its own reward."""

import jax.numpy as jnp
import numpy as np
import pytest

import v2xlab
from v2xlab.core.registry import REGISTERED

OVERRIDES = {
    "links.count": 2,
    "links.uplink_vehicles": "separate",
    "spectrum.bands": 2,
    "power.v2v_backoff_db": [0],
    "traffic.payload_bytes": "unlimited",
    "traffic.deadline_ms": 4,
    "reward.name": "sum-rate",
    "view": "local",
    "plugins.reward": "dilemma",
    "train.hidden": [16],
    "train.discount": 0.0,
    "train.batch_size": 32,
    "train.validation_drops": 16,
}
DQN = {"train.episodes": 400, "train.parallel_episodes": 8, "train.validate_every": 400}
PPO = {"train.episodes": 1600, "train.parallel_episodes": 32}


def compute_dilemma_reward(record):
    """A prisoner's dilemma: band 1 gives a link 1, and costs the other link 3."""
    defects = jnp.float32(record.sent.band == 1)
    return defects - 3 * defects[::-1]


@pytest.mark.parametrize(
    ("algorithm", "overrides", "expected_band"),
    [
        ("amarl", DQN, 1),
        ("mappo", PPO, 1),
        ("meta-rl", {"train.episodes": 3200, "train.test_epsilon": 0.0}, 1),
        ("vdn", DQN, 0),
    ],
)
def test_independent_agents_defect_and_a_team_cooperates(
    algorithm, overrides, expected_band, tmp_path, monkeypatch
):
    monkeypatch.setitem(REGISTERED, ("reward", "dilemma"), compute_dilemma_reward)
    options = {"out": tmp_path, "overrides": OVERRIDES | overrides, "progress": False}
    run = v2xlab.train(algorithm, "paper-amarl", **options)
    team_reward = run.validation().query("metric == 'objective'")["mean"].iloc[-1]
    np.testing.assert_allclose(team_reward, -2 * expected_band, atol=0.2)
