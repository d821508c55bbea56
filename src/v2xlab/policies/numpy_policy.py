"""Policies in plain Python: NumPy, PyTorch or anything else that JAX cannot compile.

The compiled rollout calls back into Python once per slot, for a whole batch of drops, so these
policies run in the same loop as all others. That includes those trained through a wrapper.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback
from numpy.typing import NDArray

from v2xlab.config.loading import ScenarioSource, load_scenario
from v2xlab.config.scenario import Scenario, ViewName
from v2xlab.core.errors import InputError
from v2xlab.core.random import CounterRng
from v2xlab.envs.actions import (
    MAX_JOINT_ACTIONS,
    parse_link_actions,
    validate_array,
    validate_indices,
)
from v2xlab.envs.features import compute_noisy_features, feature_count
from v2xlab.envs.views import PartialView
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import BITS_PER_VALUE, Decision, Policy, count_choice_bits

# A user's object may keep state between slots, so only one batch runs at a time.
_BATCH_LOCK = threading.RLock()
_callback_errors: list[BaseException] = []


class HashableCallable:
    """Compares a callable by identity, because JAX hashes static fields and it may have no hash."""

    def __init__(self, code: Any) -> None:
        if not callable(code):
            raise InputError(f"A policy must be callable; got {code!r:.60}.")
        self.code = code

    def __hash__(self) -> int:
        return id(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashableCallable) and other.code is self.code


class PythonPolicy(Policy):
    """Calls `decide` on the host. A subclass may change its input, and how its output is parsed."""

    decide: HashableCallable = eqx.field(static=True)
    view_name: ViewName = eqx.field(static=True)
    label: str | None = eqx.field(static=True)
    bits_per_slot: float | None = eqx.field(static=True)

    @property
    def name(self) -> str:
        code = self.decide.code
        return self.label or getattr(code, "__name__", type(code).__name__)

    @property
    def view(self) -> ViewName:
        return self.view_name

    def signalling_bits(self, scenario: Scenario) -> float:
        bits = self.bits_per_slot
        return super().signalling_bits(scenario) if bits is None else bits

    def initial_memory(self, view: PartialView) -> Any:
        """The state is whether this is the first slot."""
        return jnp.array(True)

    def build_input(self, view: PartialView, noise: CounterRng) -> Any:
        """Return the pytree that `decide` receives as NumPy arrays."""
        return view

    def parse_output(self, output: Any, shape: tuple[int, ...], levels_mw: NDArray) -> tuple:
        """Return the bands and the powers in mW. `shape` is `[band, link, drop]`."""
        band_count, axes = shape[0], {"link": shape[1], "drop": shape[2]}
        if isinstance(output, Allocation):
            band = validate_indices(output.band, axes, band_count, f"The bands of '{self.name}'")
            return band, validate_array(output.power_mw, axes, f"The powers of '{self.name}'")
        action_count = band_count * len(levels_mw)
        actions = validate_indices(output, axes, action_count, f"The actions of '{self.name}'")
        return actions % band_count, levels_mw[actions // band_count]

    def __call__(self, memory: Any, view: PartialView, noise: CounterRng) -> Decision:
        shape, decide = view.sensed_lin.shape, self.decide.code

        def call_on_host(*arguments: Any) -> tuple[NDArray, NDArray]:
            is_first_slot, inputs, levels_mw = jax.tree.map(np.array, arguments)
            try:
                if not _callback_errors:
                    if is_first_slot and hasattr(decide, "reset"):
                        decide.reset()
                    band, power_mw = self.parse_output(decide(inputs), shape, levels_mw)
                    return band.astype(np.int32), power_mw.astype(np.float32)
            except BaseException as error:
                # XLA would reduce the error to text, so `bind_python_policy` raises it later.
                if not isinstance(error, InputError):
                    error.add_note(f"Raised by the policy '{self.name}'.")
                _callback_errors.append(error)
            return np.full(shape[1:], -1, np.int32), np.zeros(shape[1:], np.float32)

        shapes = tuple(jax.ShapeDtypeStruct(shape[1:], x) for x in (jnp.int32, jnp.float32))
        arguments = memory, self.build_input(view, noise), view.levels_mw
        band, power_mw = io_callback(call_on_host, shapes, *arguments, ordered=True)
        return jnp.array(False), Allocation(band, power_mw)


def numpy_policy(
    decide: Callable[[Any], Any],
    *,
    view: ViewName = "partial",
    name: str | None = None,
    signalling_bits: float | None = None,
) -> Policy:
    """Wrap a Python function as a `Policy`.

    Args:
        decide: It is called once per slot with the observation, whose fields are NumPy arrays with
            the drop as their last axis. It returns an `Allocation`, or integer actions
            `[link, drop]` numbered `level * bands + band`, as an array or a PyTorch tensor. If it
            has a `reset` method, that is called before the first slot of each episode.
        view: The observation level: `partial`, `local` or `full`.
        name: The name in results. It defaults to that of the function or its class.
        signalling_bits: The bits that all links together exchange per slot. It defaults to 0, or
            for the `full` view to the cost of reporting all CSI to the base station.

    Returns:
        A policy for `evaluate`, `compare` and `sweep`.
    """
    return PythonPolicy(HashableCallable(decide), view, name, signalling_bits)


@contextmanager
def bind_python_policy(policy: Policy) -> Iterator[None]:
    """Enclose a compiled rollout and the fetch of its results, and raise the policy's error."""
    if not isinstance(policy, PythonPolicy):
        yield
        return
    with _BATCH_LOCK:
        _callback_errors.clear()
        yield
        if _callback_errors:
            raise _callback_errors.pop()


class _FeaturePolicy(PythonPolicy):
    """Its function takes and returns arrays as the wrappers do, with the drop first."""

    view_plugin: str = eqx.field(static=True)
    is_centralised: bool = eqx.field(static=True)
    feature_noise_db: float | str = eqx.field(static=True, default="off")

    def for_scenario(self, scenario: Scenario) -> Policy:
        return dataclasses.replace(self, feature_noise_db=scenario.feedback.feature_noise_db)

    def build_input(self, view: PartialView, noise: CounterRng) -> Array:
        features = compute_noisy_features(view, self.view_plugin, self.feature_noise_db, noise)
        features = jnp.moveaxis(features, -1, 0)
        return features.reshape(len(features), -1) if self.is_centralised else features

    def parse_output(self, output: Any, shape: tuple[int, ...], levels_mw: NDArray) -> tuple:
        band_count, link_count, drop_count = shape
        count, subject = band_count * len(levels_mw), f"The actions of '{self.name}'"
        can_be_joint = self.is_centralised and count**link_count <= MAX_JOINT_ACTIONS
        is_joint, batch = can_be_joint and getattr(output, "ndim", None) == 1, {"drop": drop_count}
        actions = parse_link_actions(output, batch, link_count, count, is_joint, subject)
        return super().parse_output(actions.T, shape, levels_mw)

    def signalling_bits(self, scenario: Scenario) -> float:
        """If it is centralised, each link reports its features and receives its action."""
        if not self.is_centralised:
            return super().signalling_bits(scenario)
        value_count = feature_count(scenario.with_view_plugin(self.view_plugin), self.view)
        link_bits = value_count * BITS_PER_VALUE + count_choice_bits(scenario.action_count)
        return scenario.links.count * link_bits


def pettingzoo_policy(
    act: Callable[[NDArray], Any],
    scenario: ScenarioSource,
    *,
    name: str | None = None,
    signalling_bits: float | None = None,
) -> Policy:
    """Wrap a function that was trained on `pettingzoo_env` as a `Policy`.

    Args:
        act: Maps observations `[drop, link, feature]` to integer actions `[drop, link]`.
        scenario: The scenario of the environment, which defines the features.
        name: The name in results. It defaults to that of the function.
        signalling_bits: The bits that all links together exchange per slot, as for `numpy_policy`.

    Returns:
        A policy for `evaluate`, `compare` and `sweep`.
    """
    settings, decide = load_scenario(scenario), HashableCallable(act)
    view, plugin = settings.view, settings.plugins.view
    return _FeaturePolicy(decide, view, name, signalling_bits, plugin, is_centralised=False)


def gymnasium_policy(
    act: Callable[[NDArray], Any], scenario: ScenarioSource, *, name: str | None = None
) -> Policy:
    """Wrap a function that was trained on `gymnasium_env` as a `Policy`.

    Every link's report of its features, and its action, count as signalling.

    Args:
        act: Maps observations `[drop, feature]` to joint actions `[drop]`, or to `[drop, link]`.
        scenario: The scenario of the environment, which defines the features.
        name: The name in results. It defaults to that of the function.

    Returns:
        A policy for `evaluate`, `compare` and `sweep`.
    """
    settings, decide = load_scenario(scenario), HashableCallable(act)
    view, plugin = settings.view, settings.plugins.view
    return _FeaturePolicy(decide, view, name, None, plugin, is_centralised=True)
