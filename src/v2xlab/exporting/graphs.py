"""A policy as pure functions of named arrays for one slot, pruned to the inputs that they read."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr
from jax.typing import ArrayLike

from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import take_along_leading_axis
from v2xlab.envs.views import FullView, LocalView, PartialView, make_dummy_view
from v2xlab.exporting.measurements import INPUT_SPECS, build_view, get_input_shapes
from v2xlab.phy.sinr import Allocation
from v2xlab.policies.base import Policy, SplitInferencePolicy, decode_actions
from v2xlab.policies.rollout import require_shapes

Arrays = Mapping[str, Array]
Shapes = Mapping[str, jax.ShapeDtypeStruct]

_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
# Probe inputs, which remain in the pruned graph if a policy reads what no measurement provides.
_UNAVAILABLE_INPUTS = {
    "noise": "draws random numbers",
    "reservations": "reads other links' reservations",
    "slow_gains": "reads the uplinks' large-scale gains",
}


class Graph(NamedTuple):
    function: Callable[..., list[Array]]
    """It takes the inputs as positional arguments."""
    inputs: Shapes
    outputs: Shapes


class _DeterministicRng(CounterRng):
    """Constant draws, under which no link explores, no message is lost and no noise is added."""

    def fold(self, index: ArrayLike) -> CounterRng:
        return self

    def uniform(self, index: ArrayLike) -> Array:
        return self.normal(index) + (1 - 2.0**-24)

    def normal(self, index: ArrayLike) -> Array:
        return jnp.zeros(jnp.broadcast_shapes(jnp.shape(index), (1,)))


def build_policy_graph(policy: Policy, scenario: Scenario, name: str, ignores_draws: bool) -> Graph:
    """Return the graph of all links. With state, it takes `memory` and returns `next_memory`."""
    dummy_state = policy.initial_memory(make_dummy_view(scenario, policy.view))
    state_size = sum(jnp.size(leaf) for leaf in jax.tree.leaves(dummy_state))
    rng_class = _DeterministicRng if ignores_draws else CounterRng

    def run_policy(arrays: Arrays, has_state: bool = True) -> Arrays:
        view = _attach_probes(build_view(scenario, policy.view, arrays), arrays)
        memory = initial = policy.initial_memory(view)
        if state_size:
            # The first value is 0 at the start of an episode, so a caller can pass all zeros.
            has_started = arrays["memory"][0] > 0
            previous = _unflatten_state(arrays["memory"][1:], initial)
            memory = jax.tree.map(lambda x, y: jnp.where(has_started, x, y), previous, initial)
        key = arrays["noise"].astype(jnp.uint32)[None]
        memory, allocation = policy(memory, view, rng_class(key, key))
        require_shapes(policy, allocation, view.load.shape)
        flat = [jnp.ravel(x).astype(jnp.float32) for x in (jnp.ones(1), *jax.tree.leaves(memory))]
        state_output = {"next_memory": jnp.concatenate(flat)} if has_state else {}
        return _to_outputs(allocation) | state_output

    inputs = get_input_shapes(scenario) | dict.fromkeys(_UNAVAILABLE_INPUTS, _SCALAR)
    inputs["memory"] = jax.ShapeDtypeStruct((1 + state_size,), jnp.float32)
    graph = _trace_graph(lambda arrays: run_policy(arrays, has_state=False), inputs)
    if "memory" in graph.inputs:
        graph = _trace_graph(run_policy, inputs)
    for key in filter(graph.inputs.__contains__, _UNAVAILABLE_INPUTS):
        raise InputError(f"{name} cannot be exported, because it {_UNAVAILABLE_INPUTS[key]}.")
    if not graph.inputs:
        raise InputError(f"{name} reads no measurement, so there is nothing to export.")
    return _silence_delivered_links(graph) if "remaining_bytes" in graph.inputs else graph


def build_split_graphs(policy: SplitInferencePolicy, scenario: Scenario) -> tuple[Graph, Graph]:
    """Return the graphs of one vehicle's encoder and of the base station."""
    all_shapes = get_input_shapes(scenario)
    link_shapes = {
        name: jax.ShapeDtypeStruct(x.shape[INPUT_SPECS[name].is_per_link :], x.dtype)
        for name, x in all_shapes.items()
    }

    def run_vehicle(arrays: Arrays) -> Arrays:
        # No link's feedback depends on another's row, so every row can hold this link's inputs.
        rows = {name: jnp.broadcast_to(arrays[name], x.shape) for name, x in all_shapes.items()}
        feedback = policy.encode_feedback(cast(LocalView, build_view(scenario, "local", rows)))
        return {"feedback": take_along_leading_axis(feedback, arrays["link"])[:, 0]}

    def run_station(arrays: Arrays) -> Arrays:
        view = build_view(scenario, "partial", jax.tree.map(jnp.zeros_like, all_shapes))
        actions = policy.select_actions_from_feedback(arrays["feedback"][..., None])
        return _to_outputs(decode_actions(actions, view))

    encoder = _trace_graph(run_vehicle, {"link": jax.ShapeDtypeStruct((), jnp.int32)} | link_shapes)
    shape = (scenario.links.count, *encoder.outputs["feedback"].shape)
    feedback = jax.ShapeDtypeStruct(shape, jnp.float32)
    return encoder, _trace_graph(run_station, {"feedback": feedback})


def _silence_delivered_links(graph: Graph) -> Graph:
    """The environment silences these links itself, so a policy's power for them is arbitrary."""
    remaining_index = list(graph.inputs).index("remaining_bytes")

    def run_policy(*arrays: Array) -> list[Array]:
        band, power_mw, *memory = graph.function(*arrays)
        return [band, jnp.where(arrays[remaining_index] > 0, power_mw, 0.0), *memory]

    return graph._replace(function=run_policy)


def _trace_graph(function: Callable[[Arrays], Arrays], inputs: Shapes) -> Graph:
    def call_positional(*arrays: Array) -> Arrays:
        # JAX would sort a plain dictionary.
        return OrderedDict(function(dict(zip(inputs, arrays, strict=True))))

    traced, outputs = jax.make_jaxpr(call_positional, return_shape=True)(*inputs.values())
    jaxpr, used = dce_jaxpr(traced.jaxpr, [True] * len(outputs))
    retained = {name: x for (name, x), is_read in zip(inputs.items(), used, strict=True) if is_read}
    return Graph(jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts)), retained, outputs)


def _to_outputs(allocation: Allocation) -> dict[str, Array]:
    return {"band": allocation.band[:, 0], "power_mw": allocation.power_mw[:, 0]}


def _attach_probes(view: PartialView, arrays: Arrays) -> PartialView:
    view = dataclasses.replace(view, reserved_lin=view.reserved_lin * arrays["reservations"])
    if not isinstance(view, FullView):
        return view
    gains = jax.tree.map(lambda x: x * arrays["slow_gains"], view.slow_gains)
    return dataclasses.replace(view, slow_gains=gains)


def _unflatten_state(flat: Array, template: Any) -> Any:
    floats = ravel_pytree(jax.tree.map(lambda x: jnp.zeros(jnp.shape(x)), template))[1](flat)
    return jax.tree.map(lambda x, y: x.astype(jnp.result_type(y)), floats, template)
