"""The pretrained weights in the package."""

from importlib.resources import files
from pathlib import Path

from v2xlab.algorithms.registry import BUILTIN_ALGORITHMS
from v2xlab.config.scenario import Scenario
from v2xlab.training.runs import Run, open_run, read_run_config

PRETRAINED_SUFFIX = "-shipped"
"""Distinguishes pretrained weights from a run of the same algorithm that is trained beside them."""


def list_pretrained_algorithms() -> list[str]:
    """Return the names of the algorithms that have pretrained weights."""
    return [name for name, x in BUILTIN_ALGORITHMS.items() if x.pretrained_presets]


def get_pretrained_directory(algorithm: str, preset: str) -> Path:
    """Return the run directory of the weights that were trained on `preset`."""
    return Path(str(files("v2xlab.training") / "weights" / algorithm / preset))


def open_pretrained_run(algorithm: str, scenario: Scenario) -> Run:
    """Open the run that `find_pretrained_directory` selects."""
    return open_run(find_pretrained_directory(algorithm, scenario))


def find_pretrained_directory(algorithm: str, scenario: Scenario) -> Path:
    """Of the weights that the view allows, return those whose training was most like `scenario`."""

    def compute_distance(directory: Path) -> tuple[bool, bool, int]:
        config = read_run_config(directory)
        is_other_goal = config.scenario.objective_description != scenario.objective_description
        difference_count = len(config.find_config_differences(scenario))
        return not config.is_allowed_by(scenario), is_other_goal, difference_count

    presets = BUILTIN_ALGORITHMS[algorithm].pretrained_presets
    return min((get_pretrained_directory(algorithm, x) for x in presets), key=compute_distance)
