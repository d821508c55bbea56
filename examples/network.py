"""A new network on the DQN learner: one dueling network that all links share.

v2xlab train dueling --plugin examples/network.py --scenario paper-amarl --out runs/dueling
v2xlab evaluate runs/dueling random --plugin examples/network.py
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import v2xlab


@v2xlab.plugin("algorithm", name="dueling")
class Dueling(v2xlab.QNetwork):
    layers: v2xlab.MLP

    # Defaults of the `train.*` settings, where they differ from AMARL's.
    defaults: ClassVar = {"hidden": [64, 64], "double": True, "parallel_episodes": 10}

    def __init__(self, scenario: v2xlab.Scenario, settings: Any, key: jax.Array) -> None:
        inputs = v2xlab.feature_count(scenario) + scenario.links.count
        self.layers = v2xlab.MLP((inputs, *settings.hidden, 1 + scenario.action_count), key)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Map features [link, feature, batch] to action values [link, action, batch]."""
        links, _, batch = inputs.shape
        link_index = jnp.broadcast_to(jnp.eye(links)[..., None], (links, links, batch))
        outputs = self.layers(jnp.concatenate([inputs, link_index], axis=1).swapaxes(0, 1))
        value, advantage = outputs[:1], outputs[1:]
        return (value + advantage - advantage.mean(axis=0)).swapaxes(0, 1)

    def signalling_bits(self, scenario: v2xlab.Scenario) -> float:
        return 0.0  # No link reads another's features.
