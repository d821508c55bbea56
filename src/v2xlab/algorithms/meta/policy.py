"""The policy that all links share: a band from a Q-network, and a power from a DDPG actor."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from v2xlab.algorithms.features import PolicyStream, compute_exact_features, standardise_powers
from v2xlab.algorithms.meta.settings import MetaSettings
from v2xlab.algorithms.q_network import select_epsilon_greedy
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import (
    argmax,
    make_index_column,
    sum_mapped_rows,
    take_along_leading_axis,
)
from v2xlab.envs.features import add_input_noise
from v2xlab.envs.views import LocalView
from v2xlab.networks.layers import MLP
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Policy, count_choice_bits

States = Float[Array, "feature sample"]

# Keeps the actor's output out of the sigmoid's saturated ends, where its gradient vanishes.
_SATURATION_PENALTY = 2e-3
# The actor must change more slowly than the critic that it maximises.
_ACTOR_GAIN = 0.1


class Transitions(NamedTuple):
    """Each sample is one link in one slot."""

    state: States
    band: Int[Array, " sample"]
    power: Float[Array, " sample"]
    """As a fraction of the highest power."""
    reward: Float[Array, " sample"]
    next_state: States
    is_last: Bool[Array, " sample"]


class HybridNetwork(eqx.Module):
    """The Q-network over bands, and DDPG's actor and critic for the power on the selected band."""

    band_values: MLP
    actor: MLP
    critic: MLP

    def __init__(
        self, features: int, bands: int, hidden: tuple[int, ...], key: PRNGKeyArray
    ) -> None:
        keys = jax.random.split(key, 3)
        self.band_values = MLP((features, *hidden, bands), keys[0])
        self.actor = MLP((features + bands, *hidden, 1), keys[1])
        self.critic = MLP((features + bands + 1, *hidden, 1), keys[2])

    def compute_power(self, state: States, band: Array) -> Float[Array, " sample"]:
        """Return the actor's power on `band`, as a fraction of the highest."""
        return jax.nn.sigmoid(self._compute_power_logit(state, band))

    def compute_value(self, state: States, band: Array, power: Array) -> Float[Array, " sample"]:
        """Return the critic's action value."""
        inputs = jnp.concatenate([self._append_band(state, band), 4 * power[None] - 2])
        return self.critic(inputs)[0]

    def compute_loss(self, target: Self, batch: Transitions, discount: float) -> Float[Array, ""]:
        """Return the sum of three losses, each of which has a gradient in one network only."""
        state, band, power, reward, next_state, is_last = batch
        next_band_values = target.band_values(next_state)
        next_band = argmax(next_band_values)
        next_power = target.compute_power(next_state, next_band)

        def compute_td_loss(next_value: Array, value: Array) -> Array:
            td_target = reward + discount * jnp.where(is_last, 0.0, next_value)
            return (jax.lax.stop_gradient(td_target) - value) ** 2

        next_band_value = take_along_leading_axis(next_band_values, next_band)
        next_value = target.compute_value(next_state, next_band, next_power)
        band_value = take_along_leading_axis(self.band_values(state), band)
        value = self.compute_value(state, band, power)
        band_loss = compute_td_loss(next_band_value, band_value)
        td_loss = 0.5 * (band_loss + compute_td_loss(next_value, value))
        logit = self._compute_power_logit(state, band)
        actor_value = jax.lax.stop_gradient(self).compute_value(state, band, jax.nn.sigmoid(logit))
        return (td_loss - actor_value + _SATURATION_PENALTY * logit**2).mean()

    def adapt(self, target: Self, batches: Transitions, settings: MetaSettings) -> Self:
        """Return the network after one gradient step on each batch along the first axis."""

        def step(network: Self, batch: Transitions) -> tuple[Self, None]:
            gradient = jax.grad(lambda x: x.compute_loss(target, batch, settings.discount))(network)
            # Clipping limits the step on a task that lies far outside the training distribution.
            step_size = settings.inner_rate / jnp.maximum(optax.tree.norm(gradient), 1.0)
            return optax.tree.add_scale(network, -step_size, gradient), None

        return jax.lax.scan(step, self, batches)[0]

    def compute_meta_loss(
        self, target: Self, support: Transitions, query: Transitions, settings: MetaSettings
    ) -> Array:
        """Return one task's loss on `query` after adaptation to `support` (first-order MAML)."""
        detached, target = jax.lax.stop_gradient((self, target))
        change = optax.tree.sub(detached.adapt(target, support, settings), detached)
        return optax.tree.add(self, change).compute_loss(target, query, settings.discount)

    def _compute_power_logit(self, state: States, band: Array) -> Float[Array, " sample"]:
        return _ACTOR_GAIN * self.actor(self._append_band(state, band))[0]

    def _append_band(self, state: States, band: Array) -> Array:
        band_count = len(self.band_values.layers[-1].bias)
        return jnp.concatenate([state, make_index_column(band_count) == band])


def count_features(bands: int, links: int) -> int:
    """Return the length of a link's state vector."""
    return 4 * bands + links + 6


class Decision(NamedTuple):
    """The policy's state: its last inputs and actions."""

    state: Float[Array, "feature link drop"]
    band: Int[Array, "link drop"]
    power: Float[Array, "link drop"]
    """As a fraction of the highest power."""


class MetaPolicy(Policy):
    """An epsilon-greedy band, and the actor's power plus Gaussian noise of std `power_noise`."""

    networks: HybridNetwork
    feedback: Feedback
    epsilon: float
    power_noise: float = 0.0
    view = "local"

    def initial_memory(self, view: LocalView) -> Decision:
        shape = view.load.shape
        state = jnp.zeros((count_features(*view.sensed_lin.shape[:2]), *shape))
        return Decision(state, jnp.zeros(shape, jnp.int32), jnp.zeros(shape))

    def __call__(
        self, memory: Decision, view: LocalView, noise: CounterRng
    ) -> tuple[Decision, Allocation]:
        state = self._compute_state(memory, view, noise.fold(PolicyStream.INPUT_NOISE))
        values = self.networks.band_values(state).swapaxes(0, 1)
        band = select_epsilon_greedy(values, self.epsilon, noise.fold(PolicyStream.EXPLORATION))
        power = self.networks.compute_power(state.reshape(len(state), -1), band.ravel())
        power = power.reshape(band.shape)
        if self.power_noise:
            rng = noise.fold(PolicyStream.POWER_NOISE)
            power += self.power_noise * rng.normal(make_index_column(len(band)))
        power = jnp.clip(power, 0, 1)
        return Decision(state, band, power), Allocation(band, power * view.levels_mw[0])

    def _compute_state(self, last: Decision, view: LocalView, rng: CounterRng) -> Array:
        band, link = (make_index_column(x)[:, None] for x in view.sensed_lin.shape[:2])
        received_lin = (1e-3 + view.levels_mw[0] * x for x in (view.own_gain_lin, view.bs_gain_lin))
        used_band = ((band == last.band) & (last.power > 0) & (view.load > 0)).swapaxes(0, 1)
        is_neighbour = (view.neighbours[:, None] == link).any(axis=0)
        occupancy = sum_mapped_rows(
            lambda x, used: 1.0 * (x & used[:, None]), is_neighbour, used_band
        )
        powers = standardise_powers([view.sensed_lin, *received_lin])
        # The link's index lets the links divide the bands by convention.
        state = jnp.concatenate([*powers, occupancy, *compute_exact_features(view)])
        return add_input_noise(state, self.feedback.feature_noise_db, rng, jnp.s_[-3:])

    def signalling_bits(self, scenario: Scenario) -> float:
        """Each link broadcasts its last band, or that it was silent."""
        links = scenario.links.count
        has_neighbours = min(scenario.messages.neighbours, links - 1) > 0
        return has_neighbours * links * count_choice_bits(scenario.spectrum.bands + 1)

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        return super().estimate_values_per_drop(scenario) + 128 * scenario.links.count
