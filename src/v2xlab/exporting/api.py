"""`export`: a policy as ONNX models that take measured values."""

from dataclasses import dataclass
from pathlib import Path

from v2xlab.algorithms.dqn import DQN
from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS, find_algorithm
from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.core.errors import InputError
from v2xlab.core.files import write_files_atomically
from v2xlab.core.jit import use_float32
from v2xlab.core.registry import reload_edited_plugins
from v2xlab.envs.factory import get_env_spec
from v2xlab.exporting import graphs
from v2xlab.exporting.measurements import INPUT_SPECS
from v2xlab.exporting.onnx_models import convert_graph, import_onnx_libraries
from v2xlab.policies.base import Policy, SplitInferencePolicy
from v2xlab.policies.numpy_policy import PythonPolicy
from v2xlab.training.policy_sources import (
    PolicySource,
    get_policy_label,
    prepare_policy,
    resolve_policy,
)
from v2xlab.training.pretrained import list_pretrained_algorithms
from v2xlab.training.runs import Run

# Real measurements already contain noise.
_NO_NOISE = {"feedback.input_noise_db": "off", "feedback.noise_db": "off"}
_DESCRIPTIONS = {name: item.description for name, item in INPUT_SPECS.items()} | {
    "link": "the link's number, from 0",
    "feedback": "what a vehicle sends to the base station",
    "memory": "the last slot's next_memory, or zeros in an episode's first slot",
    "next_memory": "for the next slot",
    "band": "counted from 0",
    "power_mw": "0 is silence",
}


@dataclass(frozen=True)
class Model:
    """An ONNX file that `export` wrote."""

    path: Path
    """The file."""
    inputs: dict[str, tuple[int, ...]]
    """The shape of each input by name, without the leading batch axis."""
    outputs: dict[str, tuple[int, ...]]
    """The shape of each output by name, without the leading batch axis."""
    notes: list[str]
    """Remarks on how the policy was prepared for the scenario."""

    def __str__(self) -> str:
        lines = [
            f"  {role:<4}{name} [{', '.join(['batch', *map(str, shape)])}]: {_DESCRIPTIONS[name]}"
            for role, arrays in (("in", self.inputs), ("out", self.outputs))
            for name, shape in arrays.items()
        ]
        return "\n".join([str(self.path), *lines, *(f"  {note}" for note in self.notes)])


@use_float32
def export(
    policy: PolicySource,
    scenario: ScenarioSource | None = None,
    *,
    out: str | Path,
    overrides: Overrides = None,
) -> list[Model]:
    """Export a JAX policy as ONNX models that map measurements to bands and powers.

    Each model is run in onnxruntime and compared with the policy before it is written. The call
    sets `ORT_DISABLE_TELEMETRY=1` in the process's environment, unless that variable is set.

    Args:
        policy: A built-in or pretrained policy's name, a run or its directory, or a `Policy`.
        scenario: It fixes the sizes, radios, payload and goal. It defaults to a run's own.
        out: The `.onnx` file for the model of all links. A policy that supports split inference
            also gets `NAME.vehicle.onnx` and `NAME.station.onnx` beside it.
        overrides: Settings to change, by dotted key.

    Returns:
        A description of each file, starting with `out`.

    Raises:
        InputError: If the policy is not written in JAX, draws random numbers, or reads values that
            no measurement provides.
    """
    reload_edited_plugins()
    path, source = Path(out), resolve_policy(policy)
    if path.suffix.lower() != ".onnx" or not path.parent.is_dir():
        raise InputError(f"--out must end in .onnx and be in an existing directory; got {path}.")
    if scenario is None:
        scenario = source.scenario if isinstance(source, Run) else DEFAULT_SCENARIO
    resolved = load_scenario(load_scenario(scenario, overrides), _NO_NOISE)
    name = Path(get_policy_label(policy)).name
    get_env_spec(resolved).require_capability("link_budget", "Export to ONNX")
    if isinstance(source, PythonPolicy):
        raise InputError(f"{name} is not written in JAX. Export it with its own framework.")
    import_onnx_libraries()  # A missing extra is reported before the policy is prepared.
    prepared, notes = prepare_policy(resolved, source)
    ignores_draws = _ignores_random_draws(source)
    by_path = {path: graphs.build_policy_graph(prepared, resolved, name, ignores_draws)}
    if isinstance(prepared, SplitInferencePolicy):
        split_paths = (path.with_suffix(f".{half}.onnx") for half in ("vehicle", "station"))
        by_path |= zip(split_paths, graphs.build_split_graphs(prepared, resolved), strict=True)
    models = {file: convert_graph(x, name, resolved, _DESCRIPTIONS) for file, x in by_path.items()}
    write_files_atomically(models)
    return [
        Model(file, _get_shapes(x.inputs), _get_shapes(x.outputs), notes if file == path else [])
        for file, x in by_path.items()
    ]


def _ignores_random_draws(source: str | Run | Policy) -> bool:
    """Return whether the policy's draws only simulate noise, message loss or exploration.

    The policy of a user's algorithm may sample its actions, which constant draws would change.
    """
    if isinstance(source, Run):
        name = source.run_config.algorithm
        return name in BUILTIN_ALGORITHMS or issubclass(find_algorithm(name), DQN)
    return isinstance(source, str) and source in list_pretrained_algorithms()


def _get_shapes(arrays: graphs.Shapes) -> dict[str, tuple[int, ...]]:
    return {name: item.shape for name, item in arrays.items()}
