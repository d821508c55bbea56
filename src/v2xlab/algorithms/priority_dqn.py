"""C-Decision and the priority scheme: links send learned feedback, and the base station decides.

The two algorithms differ only in their reward.
"""

import dataclasses
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, Int, PRNGKeyArray
from pydantic import Field

from v2xlab.algorithms import paper_features
from v2xlab.algorithms.base import SplitNetwork
from v2xlab.algorithms.dqn import DQN
from v2xlab.algorithms.features import FeedbackStream
from v2xlab.algorithms.q_network import QNetwork, QPolicy
from v2xlab.algorithms.settings import DQNSettings, Widths
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.errors import InputError
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import PerBand, argmax
from v2xlab.core.registry import plugin
from v2xlab.envs.features import Inputs, add_input_noise
from v2xlab.envs.traced import to_traced
from v2xlab.envs.views import LocalView
from v2xlab.networks.layers import StackedMLP
from v2xlab.policies.base import BITS_PER_VALUE, count_choice_bits

MAX_JOINT_ACTIONS = 4**7
_KINDS = ("interference", "bs_gain", "v2v_gain")
_STATISTICS_STEP_SIZE = 0.02

FeedbackValues = Float[Array, "link value batch"]


class FeedbackSettings(DQNSettings):
    """The settings of `priority-dqn` and `c-decision`."""

    feedback_values: int = Field(3, ge=1, le=256)
    """Values that each link feeds back in a slot."""
    encoder_hidden: Widths = Field((16, 32, 16), max_length=8)
    """Widths of the hidden layers of each link's encoder."""


class Encoders(eqx.Module):
    """The vehicles' networks. No link's feedback depends on another link's observation."""

    layers: StackedMLP
    mean: Float[Array, "link value 1"]
    variance: Float[Array, "link value 1"]
    """Moving averages over training batches of the feedback, which set the quantiser's range."""
    bits: int | str = eqx.field(static=True)

    def __call__(self, observation: Inputs) -> FeedbackValues:
        values = self.encode_unquantised(observation)
        if isinstance(self.bits, str):
            return values
        # Within 3 % of the range at which a uniform quantiser best fits a Gaussian, up to 8 bits.
        half_range = (1.3 + self.bits / 3) * jnp.sqrt(self.variance + 1e-12)
        low, step = jax.lax.stop_gradient((self.mean - half_range, 2 * half_range / 2**self.bits))
        code = jnp.clip(jnp.floor((values - low) / step), 0, 2**self.bits - 1)
        # The last term is the straight-through gradient estimator.
        return low + (code + 0.5) * step + (values - jax.lax.stop_gradient(values))

    def encode_unquantised(self, observation: Inputs) -> FeedbackValues:
        """Return the feedback before quantisation."""
        return self.layers(paper_features.standardise_observation(_KINDS, observation))


class Station(eqx.Module):
    """The base station's network, which has an action value for each joint choice of bands."""

    layers: StackedMLP
    links: int = eqx.field(static=True)
    bands: int = eqx.field(static=True)

    def __call__(self, feedback: FeedbackValues) -> Float[Array, "1 action batch"]:
        return self.layers(feedback.reshape(1, -1, feedback.shape[-1]))

    def select_bands(self, feedback: FeedbackValues) -> Int[Array, "link batch"]:
        """Return each link's band under the greedy joint action."""
        return self.decode_bands(argmax(self(feedback).swapaxes(0, 1)))

    def decode_bands(self, action: Int[Array, "1 batch"]) -> Int[Array, "link batch"]:
        """Return the digits of a joint action in base `bands`. Link 0 is the most significant."""
        return action // self.bands ** np.arange(self.links)[::-1, None] % self.bands


class FeedbackNetwork(QNetwork):
    """The encoders and the base station's network, trained end to end as one central agent."""

    encoders: Encoders
    station: Station

    def inputs(self, view: LocalView, feedback: Feedback, noise: CounterRng) -> Inputs:
        """Return the observation and then, under feedback noise, a factor for each value."""
        rng = noise.fold(FeedbackStream.FEATURES)
        observation = add_input_noise(_observe_view(view), feedback.feature_noise_db, rng)
        if isinstance(feedback.noise_db, str):
            return observation
        ones = jnp.ones((*self.encoders.mean.shape[:2], observation.shape[-1]))
        factors = add_input_noise(ones, feedback.noise_db, noise.fold(FeedbackStream.FEEDBACK))
        return jnp.concatenate([observation, factors], axis=1)

    def __call__(self, inputs: Inputs) -> Float[Array, "1 action batch"]:
        observation, factors = self._split_inputs(inputs)
        feedback = self.encoders(observation)
        return self.station(feedback * factors if factors.size else feedback)

    def link_actions(self, choice: Int[Array, "1 batch"]) -> Int[Array, "link batch"]:
        return self.station.decode_bands(choice)

    def update_statistics(self, inputs: Inputs) -> Self:
        old, values = self.encoders, self.encoders.encode_unquantised(self._split_inputs(inputs)[0])
        mean = old.mean + _STATISTICS_STEP_SIZE * (values.mean(-1, keepdims=True) - old.mean)
        square = ((values - mean) ** 2).mean(-1, keepdims=True)
        variance = old.variance + _STATISTICS_STEP_SIZE * (square - old.variance)
        return self._replace_encoders(mean=mean, variance=variance)

    def policy(self, scenario: Scenario, view: ViewName) -> "FeedbackPolicy":
        network = self._replace_encoders(bits=scenario.feedback.bits)
        return FeedbackPolicy(network, view, to_traced(scenario.feedback))

    def signalling_bits(self, scenario: Scenario) -> float:
        """Each link sends its feedback, and receives its band."""
        link_count, value_count, _ = self.encoders.mean.shape
        bits = BITS_PER_VALUE if isinstance(self.encoders.bits, str) else self.encoders.bits
        return link_count * (value_count * bits + count_choice_bits(self.station.bands))

    def _split_inputs(self, inputs: Inputs) -> list[Array]:
        return jnp.split(inputs, [len(_KINDS) * self.station.bands + 1], axis=1)

    def _replace_encoders(self, **changes: Any) -> Self:
        return dataclasses.replace(self, encoders=dataclasses.replace(self.encoders, **changes))


class FeedbackPolicy(QPolicy):
    """It implements `SplitInferencePolicy`."""

    network: FeedbackNetwork

    def encode_feedback(self, view: LocalView) -> FeedbackValues:
        return self.network.encoders(_observe_view(view))

    def select_actions_from_feedback(self, feedback: FeedbackValues) -> Int[Array, "link batch"]:
        return self.network.station.select_bands(feedback)


@plugin("algorithm", "priority-dqn")
class PriorityDQN(DQN):
    """Links feed back a few learned values, and a deep Q-network at the base station assigns their
    bands, with a reward that penalises interference to the priority links."""

    settings: FeedbackSettings
    settings_class = FeedbackSettings
    defaults: ClassVar = paper_features.SHARED_DEFAULTS | {
        "hidden": (1200, 800, 600),
        "discount": 0.05,
        "momentum": 0.0,
        "rms_epsilon": 1e-8,
        "updates_per_episode": 3,
        "validate_every": 1000,
    }
    inherited_settings = ("hidden", "encoder_hidden", "feedback_values")
    required_view = "local"
    unsupported_plugins = ("view",)
    default_for = "rate"

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> FeedbackNetwork:
        links, bands, settings = scenario.links.count, scenario.spectrum.bands, self.settings
        if (actions := bands**links) > MAX_JOINT_ACTIONS:
            size = f"{actions:,}" if actions < 10**15 else f"about 10^{math.log10(actions):.0f}"
            raise InputError(
                f"{links} links on {bands} bands make {bands}^{links} = {size} joint actions; the "
                f"base station's limit is {MAX_JOINT_ACTIONS:,}. Lower links.count, or use gnn-rl "
                "or solen, which do not enumerate joint actions."
            )
        (encoder_key, station_key), value_count = jax.random.split(key), settings.feedback_values
        widths = (len(_KINDS) * bands + 1, *settings.encoder_hidden, value_count)
        layers = StackedMLP(links, widths, encoder_key, gain=2, zero_output_layer=False)
        shape = (links, value_count, 1)
        encoders = Encoders(layers, jnp.zeros(shape), jnp.ones(shape), scenario.feedback.bits)
        widths = (links * value_count, *settings.hidden, actions)
        station = Station(StackedMLP(1, widths, station_key, gain=2), links, bands)
        return FeedbackNetwork(encoders, station)

    def split_network(self, network: FeedbackNetwork, scenario: Scenario) -> SplitNetwork:
        stacked = network.policy(scenario, scenario.view).network.encoders

        def select_encoder(link: int) -> Any:
            return Partial(_encode_link, jax.tree.map(lambda x: x[link : link + 1], stacked))

        encoders = [select_encoder(link) for link in range(network.station.links)]
        decoder = Partial(Station.select_bands, network.station)
        return SplitNetwork(encoders, decoder, self.settings.feedback_values)


@plugin("algorithm", "c-decision")
class CDecision(PriorityDQN):
    """C-Decision: links feed back a few learned values, and a deep Q-network at the base station
    assigns their bands, with no regard to priority."""

    uses_priority = False


def _observe_view(view: LocalView) -> Inputs:
    per_band = view.sensed_lin, view.bs_gain_lin, view.own_gain_lin
    return _build_observation(view.levels_mw[0], *per_band)


def _build_observation(power_mw: Array, *per_band_lin: PerBand) -> Inputs:
    """Return the observation of Eq. 7, from one linear value for each of `_KINDS`."""
    per_band = tuple(map(paper_features.to_paper_scale, _KINDS, per_band_lin))
    return paper_features.stack_observation(per_band, power_mw)


def _encode_link(encoder: Encoders, *measurements: Array) -> Float[Array, "value batch"]:
    return encoder(_build_observation(*measurements))[0]
