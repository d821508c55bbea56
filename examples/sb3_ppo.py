"""Stable-Baselines3's PPO as the base station, evaluated on test drops beside two heuristics.

pip install '.[sb3]'
python examples/sb3_ppo.py [STEPS]
"""

import sys

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import v2xlab

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 300_000
scenario = v2xlab.load_scenario("paper-amarl")

# `joint=False` gives PPO a head for each link, in place of one for every combination.
envs = DummyVecEnv([lambda: v2xlab.gymnasium_env(scenario, joint=False)] * 16)
model = PPO(
    "MlpPolicy",
    VecNormalize(envs, norm_obs=False, gamma=0.9),
    n_steps=100,
    batch_size=400,
    gamma=0.9,
    gae_lambda=0.5,
    learning_rate=1e-3,
    seed=0,
    device="cpu",
)
model.learn(steps)

ppo = v2xlab.gymnasium_policy(
    lambda observations: model.predict(observations, deterministic=True)[0], scenario, name="ppo"
)
result = v2xlab.evaluate([ppo, "least-interference", "random"], scenario)
means = result.table().pivot(index="policy", columns="metric", values="mean")
print(means[["v2i_sum_rate_mbps", "delivery_probability", "signalling_bits_per_slot"]])
