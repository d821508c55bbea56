"""The `QNetwork` protocol, and the epsilon-greedy policy that acts on one."""

import abc
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.algorithms.features import PolicyStream
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import argmax, make_index_column
from v2xlab.envs.features import Inputs, compute_noisy_features
from v2xlab.envs.traced import to_traced
from v2xlab.envs.views import PartialView
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Policy, decode_actions


def select_epsilon_greedy(
    values: Float[Array, "agent action drop"], epsilon: Array | float | None, rng: CounterRng
) -> Int[Array, "agent drop"]:
    """Return each agent's best action or, with probability `epsilon`, a random one."""
    agent_count, action_count, _ = values.shape
    best, agent = argmax(values.swapaxes(0, 1)), make_index_column(agent_count)
    if epsilon is None:
        return best
    explores = rng.uniform(agent) < epsilon
    return jnp.where(explores, rng.integer(agent_count + agent, action_count), best)


class QNetwork(eqx.Module):
    """Action values for one agent per link, or for fewer agents that each decide for several.

    A subclass that is registered with `@v2xlab.plugin("algorithm")` is trained by `DQN`. Its
    constructor takes the scenario, the `train.*` settings and a PRNG key. It may have the class
    attributes `defaults` and `description`, as an `Algorithm` does.
    """

    @abc.abstractmethod
    def __call__(self, inputs: Inputs) -> Float[Array, "agent action batch"]:
        """Return the action values for features shaped `[link, feature, batch]`."""

    @abc.abstractmethod
    def signalling_bits(self, scenario: Scenario) -> float:
        """Return the bits that all links together exchange in one slot to reach a decision."""

    def inputs(self, view: Any, feedback: Feedback, noise: CounterRng) -> Inputs:
        """Return the features `[link, feature, drop]`, which the replay buffer stores.

        They must hold everything that the values depend on, including any draws from `noise`.
        """
        return compute_noisy_features(view, "", feedback.feature_noise_db, noise)

    def team_value(self, values: Float[Array, "agent batch"], inputs: Inputs) -> Array:
        """Return what is fitted to the TD target: `values`, or a mix of them, `[1, batch]`."""
        return values

    def link_actions(self, choice: Int[Array, "agent batch"]) -> Int[Array, "link batch"]:
        """Return each link's action, given the agents' actions. A central agent overrides this."""
        return choice

    def update_statistics(self, inputs: Inputs) -> Self:
        """Return the network with any running statistics updated from one training batch."""
        return self

    def policy(self, scenario: Scenario, view: ViewName) -> "QPolicy":
        """Return the greedy policy. `scenario` may differ from the training scenario."""
        return QPolicy(self, view, to_traced(scenario.feedback), view_plugin=scenario.plugins.view)


class Decision(NamedTuple):
    """The part of a `QPolicy`'s state that the replay buffer stores."""

    inputs: Inputs
    action: Int[Array, "agent drop"]


class QPolicy(Policy):
    """The epsilon-greedy policy of a `QNetwork` (AMARL's Eq. 23).

    Its state is the last decision. That of a subclass must also have `inputs` and `action`.
    """

    network: QNetwork
    """The weights."""
    trained_view: ViewName
    """The observation level."""
    feedback: Feedback = eqx.field(default_factory=Feedback)
    """The settings of the input noise."""
    epsilon: Float[Array, " drop"] | None = None
    """The probability of a random action, or None for the greedy policy."""
    progress: Float[Array, " drop"] | float = 1.0
    """The completed fraction of training."""
    view_plugin: str = ""
    """The name of a `view` plugin that replaces `network.inputs`, if any."""

    @property
    def view(self) -> ViewName:
        return self.trained_view

    def initial_memory(self, view: PartialView) -> Any:
        return self.make_zero_memory(None, view)

    def __call__(self, memory: Any, view: PartialView, noise: CounterRng) -> tuple[Any, Allocation]:
        decision = self.select_actions(self.compute_inputs(view, noise), noise)
        return decision, decode_actions(self.network.link_actions(decision.action), view)

    def compute_inputs(self, view: PartialView, noise: CounterRng) -> Inputs:
        """Return the network's inputs, `[link, feature, drop]`."""
        rng, noise_db = noise.fold(PolicyStream.Q_INPUT_NOISE), self.feedback.feature_noise_db
        if self.view_plugin:
            return compute_noisy_features(view, self.view_plugin, noise_db, rng)
        return self.network.inputs(view, self.feedback, rng)

    def select_actions(self, inputs: Inputs, noise: CounterRng) -> Decision:
        """Return `inputs` with each agent's epsilon-greedy action."""
        return Decision(inputs, select_epsilon_greedy(self.network(inputs), self.epsilon, noise))

    def signalling_bits(self, scenario: Scenario) -> float:
        return self.network.signalling_bits(scenario) or super().signalling_bits(scenario)

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        return super().estimate_values_per_drop(scenario) + 64 * scenario.links.count
