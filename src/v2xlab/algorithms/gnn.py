"""GNN-RL (He et al., 2020): links pass messages for three rounds, and then each selects a band."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from v2xlab.algorithms import paper_features
from v2xlab.algorithms.dqn import DQN
from v2xlab.algorithms.paper_features import to_paper_scale
from v2xlab.algorithms.q_network import QNetwork
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import sum_leading_axis, sum_mapped_rows
from v2xlab.core.registry import plugin
from v2xlab.envs.features import Inputs, add_input_noise
from v2xlab.envs.views import LocalView
from v2xlab.networks.layers import StackedMLP
from v2xlab.policies.base import BITS_PER_VALUE

_ROUND_COUNT = 3
_EMBEDDING_WIDTH = 16
# The gains from the other links, the link's own gain, and its gain to the base station.
_KINDS = ("v2v_gain", "v2v_gain", "bs_gain")


class GraphNetwork(QNetwork):
    """Each link has its own weights for each round."""

    rounds: list[StackedMLP]
    heads: StackedMLP
    bands: int = eqx.field(static=True)

    def inputs(self, view: LocalView, feedback: Feedback, noise: CounterRng) -> Inputs:
        """Return each link's observation, followed by its row of the adjacency matrix."""
        is_neighbour = ~(view.sent_by_receiver | jnp.eye(len(view.load), dtype=bool)[..., None])
        adjacency = is_neighbour.astype(jnp.float32)
        incoming = to_paper_scale("v2v_gain", view.incoming_gain_lin).swapaxes(0, 1)
        degree = jnp.maximum(sum_leading_axis(adjacency), 1)
        edges = sum_mapped_rows(jnp.multiply, adjacency, incoming) / degree
        own = map(to_paper_scale, _KINDS[1:], (view.own_gain_lin, view.bs_gain_lin))
        observation = paper_features.stack_observation((edges, *own), view.levels_mw[0])
        observation = add_input_noise(observation, feedback.feature_noise_db, noise)
        return jnp.concatenate([observation, adjacency.swapaxes(0, 1)], axis=1)

    def __call__(self, inputs: Inputs) -> Float[Array, "link band batch"]:
        observation = paper_features.standardise_observation(_KINDS, inputs[:, : -len(inputs)])
        adjacency = inputs[:, -len(inputs) :].swapaxes(0, 1)
        context: list[Array] = []
        for round_number, layer in enumerate(self.rounds, start=1):
            embedding = layer(jnp.concatenate([observation, *context], axis=1))
            embedding = jax.nn.relu(embedding) if round_number < _ROUND_COUNT else embedding
            received = sum_mapped_rows(lambda edge, x: edge[:, None] * x, adjacency, embedding)
            context = [embedding, received]
        return self.heads(jnp.concatenate([observation[:, self.bands :], *context], axis=1))

    def signalling_bits(self, scenario: Scenario) -> float:
        """Each link broadcasts its embedding after every round."""
        links = scenario.links.count
        return links * _ROUND_COUNT * _EMBEDDING_WIDTH * BITS_PER_VALUE if links > 1 else 0


@plugin("algorithm", "gnn-rl")
class GnnRl(DQN):
    """A graph neural network in which the links exchange three rounds of messages, and then each
    selects its band by deep Q-learning (He et al., 2020)."""

    defaults: ClassVar = paper_features.SHARED_DEFAULTS | {
        "hidden": (80, 40, 20),
        "discount": 0.5,
        "optimiser": "adam",
        "momentum": 0.5,
        "rms_decay": 0.999,
        "rms_epsilon": 1e-14,
        "updates_per_episode": 8,
        "validate_every": 500,
    }
    required_view = "local"
    unsupported_plugins = ("view",)
    uses_priority = False
    default_for = "rate"

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> GraphNetwork:
        links, bands = scenario.links.count, scenario.spectrum.bands
        width, keys = len(_KINDS) * bands + 1, jax.random.split(key, _ROUND_COUNT + 1)
        input_counts = [width] + [width + 2 * _EMBEDDING_WIDTH] * (_ROUND_COUNT - 1)
        rounds = [
            StackedMLP(links, (count, _EMBEDDING_WIDTH), keys[index], zero_output_layer=False)
            for index, count in enumerate(input_counts)
        ]
        head_widths = (input_counts[-1] - bands, *self.settings.hidden, bands)
        return GraphNetwork(rounds, StackedMLP(links, head_widths, keys[-1]), bands)
