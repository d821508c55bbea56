"""Resolution of a name, a run directory or a user's object into a `Policy`."""

import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from v2xlab.algorithms.registry import list_algorithm_names
from v2xlab.config.scenario import VIEW_NAMES, Scenario
from v2xlab.core.errors import InputError, suggest_name
from v2xlab.core.importing import import_user_module, is_import_path
from v2xlab.envs.factory import get_env_spec
from v2xlab.policies.base import Policy
from v2xlab.policies.numpy_policy import PythonPolicy, numpy_policy
from v2xlab.policies.registry import BUILTIN_POLICIES
from v2xlab.training.digests import fingerprint_plugins, track_policy
from v2xlab.training.pretrained import list_pretrained_algorithms, open_pretrained_run
from v2xlab.training.run_config import RunEvaluator
from v2xlab.training.runs import RUN_CONFIG, Run, open_run

PolicySource = str | Path | Run | Policy | Callable[[Any], Any]

_MAX_SHOWN_DIFFERENCES = 4


def get_policy_label(source: PolicySource) -> str:
    """Return the default name of `source` in results and error messages."""
    if isinstance(source, PythonPolicy):
        return source.name
    if callable(source):
        return getattr(source, "__name__", type(source).__name__)
    if isinstance(source, str) and is_import_path(source):
        return Path(source).name
    return str(source.path if isinstance(source, Run) else source)


def resolve_policy(source: PolicySource) -> str | Run | Policy:
    """Open a run directory or import `package.module:name`. A built-in name is returned as is."""
    if isinstance(source, Run):
        return source
    if not isinstance(source, str | Path):
        return _to_policy(source)
    name, is_pretrained = str(source), str(source) in list_pretrained_algorithms()
    if isinstance(source, str) and (name in BUILTIN_POLICIES or is_pretrained):
        require_unambiguous(name)
        return name
    if is_pretrained and not Path(name, RUN_CONFIG).exists():
        return name
    if Path(name).exists():
        run = open_run(name)
        if source in list_algorithm_names() and source != run.run_config.algorithm:
            require_unambiguous(name)
        return run
    if is_import_path(name):
        return get_policy(import_user_module(name.rpartition(":")[0]), name)
    if name in list_algorithm_names():
        raise InputError(
            f"'{name}' must be trained first. Run 'v2xlab train {name} --out DIR' and evaluate DIR."
        )
    known_names = [*BUILTIN_POLICIES, *list_algorithm_names()]
    hint = "" if len(Path(name).parts) > 1 else suggest_name(name, known_names)
    raise InputError(f"'{name}' is neither a built-in policy nor a run directory. {hint}".strip())


def require_unambiguous(name: str, directory: Path = Path()) -> None:
    """Refuse a built-in name that is also the name of a run directory in `directory`."""
    if (directory / name / RUN_CONFIG).exists():
        raise InputError(
            f"'{name}' is ambiguous: it names a built-in policy and the run directory "
            f"{(directory / name).resolve()}. Write ./{name} for the run, or rename the directory."
        )


def prepare_policy(scenario: Scenario, source: str | Run | Policy) -> tuple[Policy, list[str]]:
    """Return the policy after any adaptation or goal search, and the notes for its results."""
    if not (run := _find_run(scenario, source)):
        policy = build_policy(scenario, source)
        fingerprint_plugins(scenario, None)  # Both invalidate the traces of outdated user code.
        track_policy(policy, scenario)
        return policy, []
    config, notes = run.run_config, []
    config.require_compatible(get_policy_label(source), scenario)
    fingerprint_plugins(scenario, config)
    differences = [
        f"{key} is {json.dumps(actual)}, not {json.dumps(trained)}"
        for key, (trained, actual) in config.find_config_differences(scenario).items()
    ]
    if (hidden_count := len(differences) - _MAX_SHOWN_DIFFERENCES) > 0:
        differences[_MAX_SHOWN_DIFFERENCES:] = [f"and {hidden_count} more"]
    if differences:
        notes.append(f"Used outside its training on {run.scenario.name}: {'; '.join(differences)}.")
    algorithm, evaluator = config.build_algorithm(), RunEvaluator(config, scenario)
    policy, algorithm_notes = algorithm.prepare_evaluation(run.network, evaluator, config.seed)
    return policy, notes + algorithm_notes


def build_policy(scenario: Scenario, source: str | Run | Policy) -> Policy:
    """Return the policy without preparation. Raise `InputError` if it does not fit `scenario`."""
    if run := _find_run(scenario, source):
        return run.policy_for(scenario, get_policy_label(source))
    policy = source if isinstance(source, Policy) else BUILTIN_POLICIES[str(source)].build(scenario)
    if policy.view not in VIEW_NAMES:
        label, hint = get_policy_label(policy), suggest_name(str(policy.view), VIEW_NAMES)
        raise InputError(f"{label} asks for the unknown view '{policy.view}'. {hint}")
    get_env_spec(scenario).require_view(policy.view, f"Policy '{get_policy_label(source)}'")
    policy.check(scenario)
    return policy.for_scenario(scenario)


def _find_run(scenario: Scenario, source: str | Run | Policy) -> Run | None:
    if isinstance(source, str) and source in list_pretrained_algorithms():
        return open_pretrained_run(source, scenario)
    return source if isinstance(source, Run) else None


def get_policy(module: ModuleType, name: str) -> Policy:
    """Return the policy that `name`, of the form `module:attribute`, refers to in `module`."""
    attribute = name.rpartition(":")[2]
    if not hasattr(module, attribute):
        raise InputError(f"Cannot import '{name}': the module has no attribute '{attribute}'.")
    candidate = getattr(module, attribute)
    if not callable(candidate):
        raise InputError(f"'{name}' is not a v2xlab.Policy, nor a function of the view.")
    return _to_policy(candidate)


def _to_policy(candidate: Any) -> Policy:
    """Instantiate a class, and wrap a callable that is not a `Policy` as a NumPy policy."""
    if isinstance(candidate, type):
        try:
            candidate = candidate()
        except TypeError as error:
            raise InputError(f"Cannot instantiate {candidate.__name__}: {error}.") from error
    if isinstance(candidate, Policy):
        return candidate
    return numpy_policy(candidate, view=getattr(candidate, "view", "partial"))
