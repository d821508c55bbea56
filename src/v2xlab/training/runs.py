"""Run directories: their files, and opening a finished run. `docs/runs.md` gives the format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from v2xlab.algorithms.registry import find_algorithm
from v2xlab.algorithms.settings import TrainSettings
from v2xlab.config.migration import restore_scenario
from v2xlab.config.scenario import Scenario
from v2xlab.config.section import flatten_table, validate_section
from v2xlab.core.errors import InputError, UnregisteredPluginError
from v2xlab.core.files import read_text, write_atomically
from v2xlab.core.jit import use_float32
from v2xlab.policies.base import Policy
from v2xlab.training.checkpoints import load_tree
from v2xlab.training.run_config import RunConfig

if TYPE_CHECKING:
    import pandas as pd

# Versions 2 to 5 added settings, whose defaults keep the earlier behaviour. Version 6 added the
# digests of plugins, and settings that `restore_scenario` migrates. Version 7 added
# `plugins.metric`, renamed arrays (see `checkpoints`), and changed some plugins' digests.
FORMAT_VERSION = 7
TRAIN_PREFIX = "train."

RUN_CONFIG = "run.json"
METRICS_LOG = "metrics.csv"
VALIDATION_LOG = "validation.csv"
CHECKPOINT = "checkpoint.safetensors"
LAST_WEIGHTS = "last.safetensors"
BEST_WEIGHTS = "weights.safetensors"


@dataclass(frozen=True)
class Run:
    """A finished training run, with the weights that it kept."""

    path: Path
    """The run directory."""
    run_config: RunConfig = field(repr=False)
    """The algorithm, seed, scenario and `train.*` settings."""
    network: Any = field(repr=False)
    """The weights, with the structure that the algorithm's `init_network` returns."""
    best_episode: int
    """The number of training episodes at the checkpoint whose weights these are."""

    @property
    def scenario(self) -> Scenario:
        """The training scenario."""
        return self.run_config.scenario

    def metrics(self) -> "pd.DataFrame":
        """Return the training log, with exploration: one row for each episode or each round."""
        return self._read_log(METRICS_LOG)

    def validation(self) -> "pd.DataFrame":
        """Return the validation log: one row for each checkpoint and metric."""
        return self._read_log(VALIDATION_LOG)

    def policy_for(self, scenario: Scenario, name: str = "") -> Policy:
        """Return the policy for `scenario`, before any adaptation or goal search.

        Args:
            scenario: The scenario to evaluate on.
            name: The policy's name in error messages. It defaults to the run directory.

        Raises:
            InputError: If the weights do not fit the scenario.
        """
        self.run_config.require_compatible(name or str(self.path), scenario)
        return self.run_config.make_policy(self.network, scenario)

    def _read_log(self, name: str) -> "pd.DataFrame":
        import pandas as pd  # It is slow to import, and training does not need it.

        try:
            log = pd.read_csv(self.path / name)
            is_complete = log["episode"].max() == self.run_config.settings.episodes
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / name} is damaged: {error}") from None
        if is_complete and log.isna().any(axis=None):
            # A metric without data is written as "nan", whereas a missing field is empty.
            fields = pd.read_csv(self.path / name, dtype=str, na_filter=False)
            is_complete = (fields != "").all(axis=None)
        if not is_complete:
            raise InputError(f"{self.path / name} is damaged: it is truncated.")
        return log


@use_float32
def open_run(path: str | Path) -> Run:
    """Open a finished run. It reads no file outside the directory, and executes no code from it.

    Args:
        path: The run directory, as `out` of `train`.

    Returns:
        The run, with its weights and its logs.

    Raises:
        InputError: If the run is unfinished or damaged, or its plugins are not registered.
    """
    path = Path(path)
    config = read_run_config(path)
    if not (path / BEST_WEIGHTS).exists():
        raise InputError(
            f"{path} has no {BEST_WEIGHTS}: its training is unfinished, or the directory is "
            f"damaged. Finish it with 'v2xlab train {config.algorithm} --out {path} --resume'."
        )
    network, metadata = load_tree(path / BEST_WEIGHTS, config.infer_network_layout())
    return Run(path, config, network, metadata["episode"])


def write_run_config(config: RunConfig, digests: Mapping[str, str | None], directory: Path) -> None:
    """Write `run.json`, with the `digests` of the run's input files and plugins."""
    versions = {"format_version": FORMAT_VERSION, "package_version": version("v2xlab")}
    text = json.dumps(versions | config.to_dict() | {"sha256": digests}, indent=2) + "\n"
    write_atomically(directory / RUN_CONFIG, text.encode())


def validate_settings(algorithm: str, values: Mapping[str, Any]) -> TrainSettings:
    """Return the settings of `algorithm` from their values by key, without `train.`."""
    settings_class = find_algorithm(algorithm).settings_class
    return validate_section(settings_class, flatten_table(values), TRAIN_PREFIX)


def read_run_config(directory: Path) -> RunConfig:
    """Return the configuration in `run.json`, which may have any format up to the current one."""
    path = directory / RUN_CONFIG
    if not path.is_file():
        raise InputError(f"{directory} is not a run directory: it has no {RUN_CONFIG}.")
    try:
        stored = json.loads(read_text(path, 1_000_000))
        if stored["format_version"] in range(1, FORMAT_VERSION + 1):
            settings = validate_settings(stored["algorithm"], stored["train"])
            scenario = restore_scenario(flatten_table(stored["scenario"]))
            return RunConfig(stored["algorithm"], stored["seed"], scenario, settings)
    except UnregisteredPluginError as error:
        raise InputError(f"Cannot open {directory}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    raise InputError(
        f"{directory} has format version {stored['format_version']!r}, and this release of v2xlab "
        f"reads up to version {FORMAT_VERSION}. Upgrade v2xlab."
    )
