"""A new algorithm: an advantage actor-critic on a GRU that all agents share.

v2xlab train recurrent-ac --plugin examples/recurrent_actor_critic.py --out runs/recurrent
v2xlab evaluate runs/recurrent random --plugin examples/recurrent_actor_critic.py
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from pydantic import Field

import v2xlab


class RecurrentSettings(v2xlab.TrainSettings):
    hidden_size: int = Field(32, ge=1)
    """Size of the GRU's state."""
    discount: float = Field(0.9, ge=0, le=1)
    """Discount factor per slot."""
    entropy_coefficient: float = Field(0.01, ge=0)
    """Weight of the entropy bonus."""


class Network(eqx.Module):
    cell: eqx.nn.GRUCell
    head: v2xlab.MLP

    def init_hidden(self, link_count: int, drop_count: int) -> Array:
        return jnp.zeros((link_count, self.cell.hidden_size, drop_count))

    def __call__(self, hidden: Array, features: Array) -> tuple[Array, Array, Array]:
        """Return the next state, the logits [action, link, drop] and the values [link, drop]."""
        hidden = jax.vmap(jax.vmap(self.cell, -1, -1))(features, hidden)
        outputs = self.head(hidden.swapaxes(0, 1))
        return hidden, outputs[1:], outputs[0]


class RecurrentPolicy(v2xlab.Policy):
    network: Network
    extract_features: v2xlab.FeatureExtractor

    @property
    def view(self) -> Any:
        return self.extract_features.view

    def initial_memory(self, view: Any) -> Array:
        return self.network.init_hidden(*view.load.shape)

    def __call__(self, memory: Array, view: Any, noise: Any) -> tuple[Array, v2xlab.Allocation]:
        memory, logits, _ = self.network(memory, self.extract_features(view, noise))
        return memory, v2xlab.decode_actions(logits.argmax(axis=0), view)


@v2xlab.plugin("algorithm", name="recurrent-ac")
class RecurrentActorCritic(v2xlab.Algorithm):
    """An advantage actor-critic in which all agents share one recurrent network."""

    settings_class = RecurrentSettings
    defaults: ClassVar = {"episodes": 32_000, "parallel_episodes": 32, "validate_every": 3200}
    inherited_settings = ("hidden_size",)

    def init_network(self, scenario: v2xlab.Scenario, key: Array) -> Network:
        (cell_key, head_key), size = jax.random.split(key), self.settings.hidden_size
        cell = eqx.nn.GRUCell(v2xlab.feature_count(scenario), size, key=cell_key)
        return Network(cell, v2xlab.MLP((size, size, 1 + scenario.action_count), head_key))

    def init_state(self, env: v2xlab.Environment, network: Network, key: Array) -> Any:
        return v2xlab.TrainState(network, self._make_optimiser().init(network))

    def train_step(self, env: v2xlab.Environment, state: Any, step: v2xlab.TrainStep) -> Any:
        gradient, logs = jax.grad(self._compute_loss, has_aux=True)(state.network, env, step)
        updates, optimiser_state = self._make_optimiser().update(gradient, state.optimiser_state)
        return v2xlab.TrainState(optax.apply_updates(state.network, updates), optimiser_state), logs

    def make_policy(self, network: Network, scenario: v2xlab.Scenario) -> RecurrentPolicy:
        return RecurrentPolicy(network, v2xlab.FeatureExtractor(scenario))

    def _make_optimiser(self) -> optax.GradientTransformation:
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(self.settings.learning_rate))

    def _compute_loss(self, network: Network, env: v2xlab.Environment, step: Any) -> Any:
        """Simulate one episode on each drop. The gradient flows back through all its slots."""

        def run_slot(carry: tuple, key: Array) -> tuple[tuple, tuple]:
            env_state, features, hidden = carry
            hidden, logits, value = network(hidden, features)
            action = jax.random.categorical(key, logits, axis=0)
            log_policy = jax.nn.log_softmax(logits, axis=0)
            log_probability = jnp.take_along_axis(log_policy, action[None], axis=0)[0]
            entropy = -(jnp.exp(log_policy) * log_policy).sum(axis=0)
            next_state, transition = env.step(env_state, action)
            record = (
                transition.agent_rewards,
                env.active(env_state),
                log_probability,
                entropy,
                value,
            )
            return (next_state, transition.observation, hidden), record

        def accumulate(future: Array, reward: Array) -> tuple[Array, Array]:
            value = (1 - self.settings.discount) * reward + self.settings.discount * future
            return value, value

        env_state, features = env.reset(step.drop_indices)
        start = env_state, features, network.init_hidden(env.links, len(step.drop_indices))
        _, trajectory = jax.lax.scan(run_slot, start, jax.random.split(step.key, env.slots))
        reward, active, log_probability, entropy, value = trajectory
        scaled = (reward - reward.mean()) / (reward.std() + 1e-8)
        _, returns = jax.lax.scan(accumulate, jnp.zeros_like(scaled[0]), scaled, reverse=True)
        advantage = returns - value
        objective = jax.lax.stop_gradient(advantage) * log_probability
        objective += self.settings.entropy_coefficient * entropy
        loss = 0.5 * (advantage**2).mean() - objective.mean(where=active)
        return loss, {"loss": loss, "objective": reward.mean()}
