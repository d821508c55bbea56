"""VDN (Sunehag et al., 2018) and QMIX (Rashid et al., 2018), on one Q-network for all links."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from v2xlab.algorithms.dqn import DQN
from v2xlab.algorithms.features import compute_team_inputs, count_team_inputs
from v2xlab.algorithms.q_network import QNetwork
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import sum_leading_axis, sum_mapped_rows
from v2xlab.core.registry import plugin
from v2xlab.envs.features import Inputs
from v2xlab.networks.layers import MLP

_MIXER_WIDTH = 16
_HYPERNETWORK_WIDTH = 64


class TeamNetwork(QNetwork):
    """The team's value is the sum of the links' values, or a monotonic function of them."""

    values: MLP
    hypernetwork: MLP | None
    """From all links' observations to the weights of QMIX's mixer. Only training uses it."""

    def inputs(self, view: Any, feedback: Feedback, noise: CounterRng) -> Inputs:
        return compute_team_inputs(view, "", feedback.feature_noise_db, noise)

    def __call__(self, inputs: Inputs) -> Float[Array, "link action batch"]:
        return self.values(inputs.swapaxes(0, 1)).swapaxes(0, 1)

    def team_value(self, values: Float[Array, "link batch"], inputs: Inputs) -> Array:
        if self.hypernetwork is None:
            return sum_leading_axis(values)[None]
        parameters = self.hypernetwork(inputs.reshape(-1, inputs.shape[-1]))
        layers = parameters[1:].reshape(len(values) + 2, _MIXER_WIDTH, -1)
        # With these offsets, the untrained mixer is approximately a sum.
        first, second = jnp.abs(layers[2:] + 0.25), jnp.abs(layers[1] + 4 / _MIXER_WIDTH)
        hidden = jax.nn.elu(sum_mapped_rows(jnp.multiply, first, values) + layers[0])
        return sum_leading_axis(hidden * second)[None] + parameters[:1]

    def signalling_bits(self, scenario: Scenario) -> float:
        return 0.0


@plugin("algorithm", "vdn")
class VDN(DQN):
    """Value decomposition: one Q-network for all links, whose values are summed in training
    (Sunehag et al., 2018)."""

    defaults: ClassVar = {
        "episodes": 20_000,
        "parallel_episodes": 16,
        "hidden": (64, 64),
        "discount": 0.9,
        "optimiser": "adam",
        "momentum": 0.9,
        "rms_decay": 0.999,
        "rms_epsilon": 1e-14,
        "learning_rate": 3e-3,
        "batch_size": 256,
        "target_period": 100,
        "weight_averaging": 0.998,
        "replay_episodes": 5000,
        "final_epsilon": 0.05,
        "validate_every": 2000,
    }
    default_for = "score"
    has_mixer: ClassVar[bool] = False

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> TeamNetwork:
        values_key, mixer_key = jax.random.split(key)
        links, width = scenario.links.count, count_team_inputs(scenario)
        values = MLP((width, *self.settings.hidden, scenario.action_count), values_key)
        widths = (links * width, _HYPERNETWORK_WIDTH, (links + 2) * _MIXER_WIDTH + 1)
        return TeamNetwork(values, MLP(widths, mixer_key) if self.has_mixer else None)


@plugin("algorithm", "qmix")
class QMIX(VDN):
    """QMIX: one Q-network for all links, whose values a monotonic mixing network combines in
    training (Rashid et al., 2018)."""

    has_mixer = True
