"""Fingerprint MARL (Liang, Ye and Li, 2019), and the single-agent baseline of that paper."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from v2xlab.algorithms.dqn import DQN
from v2xlab.algorithms.q_network import QNetwork, QPolicy
from v2xlab.config.priority import Feedback
from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import make_index_column
from v2xlab.core.registry import plugin
from v2xlab.core.units import to_db
from v2xlab.envs.features import PAYLOAD_AND_TIME_FEATURES, Inputs, add_input_noise
from v2xlab.envs.traced import to_traced
from v2xlab.envs.views import LocalView, PartialView
from v2xlab.networks.layers import StackedMLP
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import decode_actions

# Half duplex makes some gains exactly 0.
_MIN_GAIN_LIN = 1e-6


class FingerprintNetwork(QNetwork):
    """An MLP for each agent. `final_epsilon` is the fingerprint's value after training."""

    heads: StackedMLP
    final_epsilon: float = eqx.field(static=True)

    def inputs(self, view: LocalView, feedback: Feedback, noise: CounterRng) -> Inputs:
        """Return all features except the fingerprint, which the policy appends."""
        slow_lin = jnp.concatenate([view.slow_bs_gain_lin[None], view.slow_incoming_gain_lin])
        faded_lin = jnp.concatenate([view.bs_gain_lin[:, None], view.incoming_gain_lin], axis=1)
        large_scale_db, faded_db = (to_db(_MIN_GAIN_LIN + x) for x in (slow_lin, faded_lin))
        rows = [
            (large_scale_db + to_db(view.levels_mw[0]) - 35) / 20,
            ((faded_db - large_scale_db + 2.5) / 6).reshape(-1, *view.load.shape),
            (to_db(view.sensed_lin) - 30) / 20,
            jnp.stack(jnp.broadcast_arrays(view.load, view.time_left)),
        ]
        inputs = jnp.concatenate(rows).swapaxes(0, 1)
        return add_input_noise(inputs, feedback.feature_noise_db, noise, PAYLOAD_AND_TIME_FEATURES)

    def __call__(self, inputs: Inputs) -> Float[Array, "agent action batch"]:
        return self.heads(inputs)

    def signalling_bits(self, scenario: Scenario) -> float:
        return 0.0


class _FingerprintPolicy(QPolicy):
    """The progress and epsilon identify the other agents' policies when a slot was stored."""

    network: FingerprintNetwork

    def compute_inputs(self, view: PartialView, noise: CounterRng) -> Inputs:
        epsilon = self.network.final_epsilon if self.epsilon is None else self.epsilon
        fingerprint = [jnp.broadcast_to(x, view.load.shape) for x in (self.progress, epsilon)]
        return jnp.concatenate([super().compute_inputs(view, noise), jnp.stack(fingerprint, 1)], 1)


class _RoundRobinState(NamedTuple):
    inputs: Inputs
    action: Int[Array, "1 drop"]
    next_link: Int[Array, ""]
    allocation: Allocation


class _RoundRobinPolicy(_FingerprintPolicy):
    """One link decides in each slot, and the others repeat. A link is silent until it decides."""

    def initial_memory(self, view: PartialView) -> _RoundRobinState:
        silence = Allocation(jnp.zeros(view.load.shape, jnp.int32), jnp.zeros(view.load.shape))
        state = _RoundRobinState(jnp.zeros(0), jnp.zeros(0), jnp.int32(0), silence)
        return self.make_zero_memory(state, view)

    def __call__(
        self, memory: _RoundRobinState, view: PartialView, noise: CounterRng
    ) -> tuple[_RoundRobinState, Allocation]:
        link_count, link, previous = len(view.load), memory.next_link, memory.allocation
        decision = self.select_actions(self.compute_inputs(view, noise)[link][None], noise)
        new, decides = decode_actions(decision.action, view), make_index_column(link_count) == link
        allocation = Allocation(
            jnp.where(decides, new.band, previous.band),
            jnp.where(decides, new.power_mw, previous.power_mw),
        )
        return _RoundRobinState(*decision, (link + 1) % link_count, allocation), allocation


@plugin("algorithm", "fingerprint-marl")
class FingerprintMarl(DQN):
    """A deep Q-network for each link, whose inputs include the training progress and the
    exploration rate (Liang, Ye and Li, 2019)."""

    defaults: ClassVar = {
        "parallel_episodes": 4,
        "hidden": (500, 250, 120),
        "batch_size": 2000,
        "discount": 1.0,
        "double": True,
        "final_epsilon": 0.02,
        "anneal_share": 0.8,
        "validate_every": 500,
    }
    required_view = "local"
    unsupported_plugins = ("view",)
    is_round_robin: ClassVar[bool] = False

    def init_network(self, scenario: Scenario, key: PRNGKeyArray) -> FingerprintNetwork:
        links, bands = scenario.links.count, scenario.spectrum.bands
        input_count = (links + 1) * (bands + 1) + bands + 4
        widths = (input_count, *self.settings.hidden, scenario.action_count)
        heads = StackedMLP(1 if self.is_round_robin else links, widths, key)
        return FingerprintNetwork(heads, self.settings.final_epsilon)

    def make_policy(self, network: QNetwork, scenario: Scenario) -> QPolicy:
        policy_class = _RoundRobinPolicy if self.is_round_robin else _FingerprintPolicy
        assert isinstance(network, FingerprintNetwork)
        return policy_class(network, scenario.view, to_traced(scenario.feedback))


@plugin("algorithm", "single-agent")
class SingleAgent(FingerprintMarl):
    """One deep Q-network that decides for one link in each slot, in round-robin order: the
    single-agent baseline of Liang, Ye and Li (2019)."""

    is_round_robin = True
