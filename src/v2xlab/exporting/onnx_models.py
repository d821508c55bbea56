"""The conversion of a graph for one slot to a batched ONNX model, and the model's validation."""

import os
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from v2xlab.config.loading import format_toml
from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.core.extras import require_extra
from v2xlab.exporting.graphs import Graph, Shapes

_OPSET = 21
_SAMPLE_COUNT = 64
# Rounding may break a near-tie differently.
_MIN_AGREEMENT = 0.95


def import_onnx_libraries() -> tuple[Any, Any, Any]:
    """Return the modules `jax2onnx`, `onnx` and `onnxruntime`, with telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import.
    with require_extra("export"):
        import jax2onnx
        import onnx
        import onnxruntime
    return jax2onnx, onnx, onnxruntime


def convert_graph(graph: Graph, name: str, scenario: Scenario, descriptions: dict) -> bytes:
    """Return the serialised model, after checking on random inputs that it agrees with `graph`."""
    _, onnx, onnxruntime = import_onnx_libraries()
    try:
        model = _build_batched_model(graph, descriptions)
        metadata = {"policy": name, "scenario": format_toml(scenario.strip_directories())}
        onnx.helper.set_model_props(model, metadata)
        content, samples = model.SerializeToString(), _sample_inputs(graph.inputs, scenario)
        actual = onnxruntime.InferenceSession(content).run(None, samples)
    except Exception as error:
        raise InputError(f"{name} cannot be written as ONNX: {error!s:.300}") from error
    expected = jax.jit(jax.vmap(graph.function))(*samples.values())
    pairs = zip(actual, expected, strict=True)
    if min(np.isclose(*pair, rtol=1e-3, atol=1e-3).mean() for pair in pairs) < _MIN_AGREEMENT:
        raise InputError(f"The ONNX model of {name} disagrees with it, and was not written.")
    return content


def _build_batched_model(graph: Graph, descriptions: Mapping[str, str]) -> Any:
    """Wrap the graph in a `Scan`, because the converter fails on a dynamic batch axis."""
    jax2onnx, onnx, _ = import_onnx_libraries()
    helper = onnx.helper
    single = jax2onnx.to_onnx(graph.function, list(graph.inputs.values()), opset=_OPSET)
    _prune_graph(single.graph)

    def declare_tensors(arrays: Shapes) -> list[Any]:
        make_info, to_dtype = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype
        return [
            make_info(name, to_dtype(x.dtype), ["batch", *x.shape], descriptions[name])
            for name, x in arrays.items()
        ]

    names = list(graph.inputs), list(graph.outputs)
    scan = helper.make_node("Scan", *names, body=single.graph, num_scan_inputs=len(graph.inputs))
    inputs, outputs = declare_tensors(graph.inputs), declare_tensors(graph.outputs)
    model = helper.make_model_gen_version(
        helper.make_graph([scan], "v2xlab", inputs, outputs),
        opset_imports=single.opset_import,
        functions=single.functions,
        producer_name="v2xlab",
        producer_version=version("v2xlab"),
    )
    onnx.checker.check_model(model)
    return model


def _prune_graph(graph: Any) -> set[str]:
    """Remove unused constants and inexact shape annotations, about which onnxruntime warns.

    Returns the names that the graph reads.
    """
    inner = [_prune_graph(x.g) for node in graph.node for x in node.attribute if x.HasField("g")]
    used = {x.name for x in graph.output}.union(*(node.input for node in graph.node), *inner)
    for constant in [x for x in graph.initializer if x.name not in used]:
        graph.initializer.remove(constant)
    graph.ClearField("value_info")
    return used


def _sample_inputs(inputs: Shapes, scenario: Scenario) -> dict[str, NDArray]:
    rng, traffic = np.random.default_rng(0), scenario.traffic
    ranges = {
        "dbm": (-110, -60),
        "db": (60, 130),
        "bytes": (0, traffic.payload_bits / 8),
        "ms": (traffic.slot_ms, traffic.deadline_ms),
        "m": (-300, 300),
        "feedback": (-1, 1),
        "link": (0, scenario.links.count),
        "neighbours": (0, scenario.links.count),
    }

    def sample_array(name: str, template: jax.ShapeDtypeStruct) -> NDArray:
        low, high = ranges.get(name.rpartition("_")[2], (0, 0))
        return rng.uniform(low, high, (_SAMPLE_COUNT, *template.shape)).astype(template.dtype)

    return {name: sample_array(name, template) for name, template in inputs.items()}
