"""Fine-tuning: the weights and the default settings of a run with `train.start_from`."""

from pathlib import Path
from typing import Any

import jax

from v2xlab.algorithms.registry import find_algorithm
from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.training.pretrained import find_pretrained_directory, list_pretrained_algorithms
from v2xlab.training.run_config import RunConfig
from v2xlab.training.runs import BEST_WEIGHTS, open_run, read_run_config

START_FROM_PRETRAINED = "shipped"


def resolve_warm_start(algorithm: str, scenario: Scenario, start_from: str) -> tuple[str, dict]:
    """Return `start_from` with any path made absolute, and the default settings for fine-tuning."""
    algorithm_class = find_algorithm(algorithm)
    directory = _find_directory(algorithm, scenario, start_from)
    trained = read_run_config(directory).settings.model_dump()
    inherited = {key: trained[key] for key in algorithm_class.inherited_settings if key in trained}
    resolved = start_from if start_from == START_FROM_PRETRAINED else str(directory.resolve())
    return resolved, {**algorithm_class.fine_tuning_defaults, **inherited}


def load_initial_network(config: RunConfig) -> Any:
    """Return the weights of `train.start_from`, or None if it is not set."""
    if not (start_from := config.settings.start_from):
        return None
    run = open_run(_find_directory(config.algorithm, config.scenario, start_from))
    name = f"train.start_from = '{start_from}'"
    if (trained := run.run_config).algorithm != config.algorithm:
        raise InputError(f"{name} holds {trained.algorithm}, not {config.algorithm}.")
    trained.require_compatible(name, config.scenario)
    if trained.view != config.view:
        raise InputError(f"{name} was trained on another view. Add --set view={trained.view}.")
    if run.scenario.plugins.view != config.scenario.plugins.view:
        raise InputError(f"{name} was trained with plugins.view = '{run.scenario.plugins.view}'.")
    stored_shapes, expected_shapes = (
        jax.tree.map(lambda leaf: getattr(leaf, "shape", None), network)
        for network in (run.network, config.infer_network_layout())
    )
    if stored_shapes != expected_shapes:
        raise InputError(f"{name} has a network of other sizes. Use that run's train.* sizes.")
    return run.network


def list_input_files(config: RunConfig) -> dict[str, Path]:
    """Return the files that a run depends on, by the setting that names each."""
    files = config.scenario.files
    if start_from := config.settings.start_from:
        directory = _find_directory(config.algorithm, config.scenario, start_from)
        files["train.start_from"] = directory / BEST_WEIGHTS
    return files


def _find_directory(algorithm: str, scenario: Scenario, start_from: str) -> Path:
    if start_from != START_FROM_PRETRAINED:
        return Path(start_from)
    if algorithm not in (names := list_pretrained_algorithms()):
        raise InputError(
            f"The package has pretrained weights for {' and '.join(names)}, not for {algorithm}. "
            "Give a run directory in train.start_from."
        )
    return find_pretrained_directory(algorithm, scenario)
