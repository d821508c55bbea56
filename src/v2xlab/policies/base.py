"""The `Policy` protocol, and the accounting of signalling overhead."""

import abc
import math
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.random import CounterRng
from v2xlab.envs.actions import to_allocation
from v2xlab.envs.views import LocalView, PartialView
from v2xlab.phy.sinr import Allocation

BITS_PER_VALUE = 32
"""The cost of sending one unquantised number."""
Decision = tuple[Any, Allocation]
"""A policy's next state, and its allocation for the slot."""


class Policy(eqx.Module):
    """A resource allocator: a pure JAX function of its observation, for a batch of drops.

    A subclass implements `__call__`. The drop is the last axis of every array.
    """

    @property
    def view(self) -> ViewName:
        """The observation level. A subclass selects another with, for example, `view = "local"`."""
        return "partial"

    @abc.abstractmethod
    def __call__(self, memory: Any, view: Any, noise: CounterRng) -> Decision:
        """Decide one slot.

        Args:
            memory: The policy's state: the result of `initial_memory` or of the previous call.
            view: The observation: a `PartialView`, `LocalView` or `FullView`, as `view` selects.
            noise: A random number generator that is new in each slot and independent of the
                channel. `noise.uniform(index)`, `noise.normal(index)` and
                `noise.integer(index, count)` broadcast `index` against the drop axis.

        Returns:
            The next state, with the same shapes and dtypes, and an `Allocation` of integer bands
            and powers in mW, both `[link, drop]`.
        """

    def initial_memory(self, view: Any) -> Any:
        """Return the policy's state for the first slot, as a pytree of arrays, or None.

        Args:
            view: The first observation of the episode.
        """
        return None

    def make_zero_memory(self, memory: Any, view: Any) -> Any:
        # It has the shapes of the state that a call on `memory` and `view` returns.
        noise = CounterRng(*jnp.zeros((2, view.load.shape[1]), jnp.uint32))
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: self(memory, view, noise)[0]))

    def for_scenario(self, scenario: Scenario) -> "Policy":
        """Return the policy to run on `scenario`. Override it to read the scenario's settings."""
        return self

    def check(self, scenario: Scenario) -> None:
        """Raise `InputError` if the policy cannot run on `scenario`."""

    def signalling_bits(self, scenario: Scenario) -> float:
        """Return the signalling overhead of all links together, in bits per slot.

        Override it if one link reads another's observation. The default is 0 or, for the `full`
        view, the cost of every link reporting its CSI and receiving its action.
        """
        if self.view != "full":
            return 0.0
        return count_central_bits(scenario, scenario.links.count + 1, scenario.action_count)

    def estimate_values_per_drop(self, scenario: Scenario) -> int:
        # About how many values the policy holds per drop. It sets only the batch size.
        return 0 if self.view == "partial" else scenario.links.count**2 * scenario.spectrum.bands


@runtime_checkable
class SplitInferencePolicy(Protocol):
    """A policy whose links send a few values to the base station, which then decides."""

    def encode_feedback(self, view: LocalView) -> Float[Array, "link value drop"]:
        """Return each link's feedback, which depends only on its own observation."""

    def select_actions_from_feedback(
        self, feedback: Float[Array, "link value drop"]
    ) -> Int[Array, "link drop"]:
        """Return the actions that the base station chooses from the feedback of all links."""


def count_choice_bits(choice_count: int) -> int:
    """Return the bits that encode one of `choice_count` choices."""
    return math.ceil(math.log2(choice_count))


def count_central_bits(scenario: Scenario, gains_per_band: int, choice_count: int) -> int:
    """Return the bits per slot if each link reports gains on every band and receives its choice.

    The base station measures the gains of the paths to itself, so they cost nothing.
    """
    report_bits = gains_per_band * scenario.spectrum.bands * BITS_PER_VALUE
    return scenario.links.count * (report_bits + count_choice_bits(choice_count))


def decode_actions(action: Int[Array, "link drop"], view: PartialView) -> Allocation:
    """Decode actions that are numbered `level * bands + band`, for the sizes of `view`."""
    return to_allocation(action, len(view.sensed_lin), view.levels_mw)
