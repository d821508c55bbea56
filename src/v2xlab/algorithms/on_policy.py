"""On-policy learning: collect a round of episodes, make a few updates on it, and discard it."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from v2xlab.algorithms.base import Algorithm, Logs, TrainState, TrainStep
from v2xlab.core.random import CounterRng
from v2xlab.envs.base import Environment

_WARM_UP_FRACTION = 0.02
_ADAM = optax.scale_by_adam(b2=0.99)


class OnPolicyAlgorithm(Algorithm):
    """Adam on minibatches from the current policy, with a linear warm-up and decay of its rate.

    A subclass defines `init_network`, `make_policy`, `collect_batches` and `compute_loss`.
    """

    @abc.abstractmethod
    def collect_batches(
        self, env: Environment, network: Any, rng: CounterRng, key: PRNGKeyArray
    ) -> tuple[Logs, Any]:
        """Simulate one round.

        Args:
            env: The training environment.
            network: The current weights.
            rng: One generator for each drop of the round, for `env.create_drops`.
            key: A PRNG key for this round.

        Returns:
            Values whose means are logged, and a pytree of minibatches along the first axis.
        """

    @abc.abstractmethod
    def compute_loss(self, network: Any, batch: Any, progress: Array) -> Float[Array, ""]:
        """Return the loss on one minibatch. `progress` is the completed fraction of training."""

    def finish_update(self, network: Any, batch: Any) -> Any:
        """Return `network` after updating what gradients do not train, such as target weights."""
        return network

    def init_state(self, env: Environment, network: Any, key: PRNGKeyArray) -> TrainState:
        return TrainState(network, _ADAM.init(eqx.filter(network, eqx.is_inexact_array)))

    def train_step(self, env: Environment, state: TrainState, step: TrainStep) -> tuple[Any, Logs]:
        progress, rng = step.progress, env.root.fold(step.drop_indices)
        warm_up = jnp.minimum(progress / _WARM_UP_FRACTION, 1)
        learning_rate = self.settings.learning_rate * warm_up * (1 - progress)
        logs, batches = self.collect_batches(env, state.network, rng, step.key)
        arrays, static = eqx.partition(state, eqx.is_array)

        def update(arrays: TrainState, batch: Any) -> tuple[TrainState, Array]:
            network, optimiser_state = eqx.combine(arrays, static)
            loss, gradient = eqx.filter_value_and_grad(self.compute_loss)(network, batch, progress)
            direction, optimiser_state = _ADAM.update(gradient, optimiser_state)
            network = eqx.apply_updates(network, optax.tree.scale(-learning_rate, direction))
            updated = TrainState(self.finish_update(network, batch), optimiser_state)
            return eqx.filter(updated, eqx.is_array), loss

        arrays, loss = jax.lax.scan(update, arrays, batches)
        return eqx.combine(arrays, static), jax.tree.map(jnp.mean, {"loss": loss} | logs)


def scale_payload(env: Environment, factor: Float[Array, " drop"]) -> Environment:
    """Return `env` with the payload of each drop multiplied by `factor`."""
    payload_bytes = env.scenario.traffic.payload_bytes * factor
    return eqx.tree_at(lambda x: x.scenario.traffic.payload_bytes, env, payload_bytes)
