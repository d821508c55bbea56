"""`Trainer`: one run, advanced from checkpoint to checkpoint, with its validation and its files."""

import csv
import io
import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from v2xlab.config.migration import require_same_settings
from v2xlab.core.errors import InputError, TrainingDiverged
from v2xlab.core.files import read_json, write_atomically, write_durably
from v2xlab.core.random import CounterRng, Split
from v2xlab.envs.factory import get_env_spec, list_metric_specs, make_environment
from v2xlab.evaluation.jackknife import Estimate
from v2xlab.policies.base import Policy
from v2xlab.training import runs
from v2xlab.training.checkpoints import load_tree, save_tree
from v2xlab.training.digests import digest_files, digest_training_inputs, require_unchanged
from v2xlab.training.loop import TrainingLoop
from v2xlab.training.run_config import RunConfig, RunEvaluator
from v2xlab.training.tensorboard import TensorBoardLogger
from v2xlab.training.warm_start import list_input_files, load_initial_network

_LOGS = (runs.METRICS_LOG, runs.VALIDATION_LOG)
_VALIDATION_COLUMNS = ("episode", "metric", "mean", "low", "high")
# Format 7 traces these plugins differently, so their earlier digests cannot be compared.
_REDEFINED_DIGESTS = ("plugins.reward", "algorithm")


def validate_policy(config: RunConfig, policy: Policy) -> dict[str, Estimate]:
    """Evaluate `policy` on the run's validation drops, which are the same for every seed."""
    root, drop_count = CounterRng.from_seed(0, Split.VALIDATION), config.settings.validation_drops
    return RunEvaluator(config, config.training_scenario).measure([policy], root, drop_count)[0]


class Trainer:
    """It writes no file and allocates no state before the first `advance`.

    Attributes:
        episode: The number of episodes up to the last checkpoint.
        status: The headline metrics of the last validation, as one line.
        digests: The digests of the run's input files and plugins.
    """

    def __init__(self, config: RunConfig, directory: Path, tensorboard: bool = False) -> None:
        self.run_config, self._directory, self.episode, self.status = config, directory, 0, ""
        episode_count = config.settings.episodes
        self._logger = TensorBoardLogger(directory, episode_count) if tensorboard else None
        self.digests = digest_training_inputs(config)
        self._loop = TrainingLoop(config)
        # This raises now the error that would otherwise appear at the first checkpoint.
        make_environment(config.scenario, Split.VALIDATION)
        has_started = self.finished or (directory / runs.CHECKPOINT).exists()
        self._initial_network = None if has_started else load_initial_network(config)
        self._state: Any = None
        self._best_network, self._best_episode, self._best_score = None, 0, -math.inf

    @property
    def finished(self) -> bool:
        """Whether the directory holds the final weights."""
        return (self._directory / runs.BEST_WEIGHTS).exists()

    def require_same_run(self) -> None:
        """Refuse to resume the directory's run with other settings, input files or plugins."""
        directory, config = self._directory, self.run_config
        stored_config = runs.read_run_config(directory)
        require_same_settings(directory, stored_config.to_dict(), config.to_dict())
        stored = self._read_digests()
        for key, digest in self.digests.items():
            subject = list_input_files(config).get(key, f"the code or data of '{key}'")
            if key not in stored:
                message = "%s has an older format, which cannot show whether %s has changed."
                logging.getLogger("v2xlab").warning(message, directory, subject)
            elif digest is None:
                raise InputError(
                    f"Cannot resume {directory}: {subject} may have changed. It calls back into "
                    "Python or cannot be traced, so it cannot be compared. Choose another --out."
                )
            elif digest != stored[key]:
                raise InputError(
                    f"Cannot resume {directory}: {subject} has changed since its training began. "
                    "Restore it, or choose another --out."
                )

    def compile(self) -> None:
        """Compile the training loop, once. Raise `InputError` if it is invalid or too large."""
        _ = self._loop.programs

    def advance(self) -> None:
        """Train up to the next checkpoint, validate it and save it."""
        self.compile()
        config, directory, is_first_call = self.run_config, self._directory, self._state is None
        state, self._state = self._restore_state() if is_first_call else self._state, None
        end = min(self.episode + config.settings.validate_every, config.settings.episodes)
        state, columns = self._loop.run_episodes(state, self.episode, end)
        # A copy, because the next call donates the state's buffers.
        arrays, static = eqx.partition(self._loop.algorithm.get_network(state), eqx.is_array)
        network = eqx.combine(jax.device_put(arrays, may_alias=False), static)
        for name, header in zip(_LOGS, (columns, _VALIDATION_COLUMNS), strict=True):
            if self.episode == 0:
                write_atomically(directory / name, _format_rows([header]))
        self._require_finite(columns, network)
        self._append_rows(runs.METRICS_LOG, zip(*columns.values(), strict=True))
        self.episode = end

        estimates = validate_policy(config, config.make_policy(network, config.scenario))
        # Plugins are traced in the first call only, but each validation reads the files again.
        files = config.scenario.files
        actual = digest_training_inputs(config) if is_first_call else digest_files(files)
        require_unchanged(self.digests, actual)
        rows = ([end, name, x.mean, x.low, x.high] for name, x in estimates.items())
        self._append_rows(runs.VALIDATION_LOG, rows)
        self._record_validation(network, estimates)

        if end < config.settings.episodes:
            metadata = {
                "episode": end,
                "best_episode": self._best_episode,
                "best_objective": self._best_score,
                "log_bytes": {name: (directory / name).stat().st_size for name in _LOGS},
            }
            save_tree(directory / runs.CHECKPOINT, (state, self._best_network), metadata)
            self._state = state
        else:
            save_tree(directory / runs.LAST_WEIGHTS, network, {"episode": end})
            # This file marks the run as finished, so it is written last.
            metadata = {"episode": self._best_episode}
            save_tree(directory / runs.BEST_WEIGHTS, self._best_network, metadata)
            (directory / runs.CHECKPOINT).unlink(missing_ok=True)
        if self._logger:
            self._logger.update(last=self.finished)

    def _record_validation(self, network: Any, estimates: dict[str, Estimate]) -> None:
        scenario, algorithm = self.run_config.scenario, self._loop.algorithm
        specs, headline = list_metric_specs(scenario), get_env_spec(scenario).headline_metrics
        self.status = ", ".join(
            f"{specs[x].label} {estimates[x].mean:.{specs[x].digits}f} {specs[x].unit}".strip()
            for x in headline
        )
        metric = "objective" if "objective" in estimates else headline[0]
        sign = -1 if specs[metric].higher_is_better is False else 1
        score = float(np.fmax(sign * estimates[metric].mean, -math.inf))  # NaN ranks last.
        # Validation drops must not select the weights of a run that is limited to its own drops.
        keeps_last = algorithm.keeps_last_checkpoint or algorithm.settings.fixed_layout_count
        if keeps_last or score > self._best_score or not self._best_episode:
            self._best_network, self._best_episode, self._best_score = network, self.episode, score

    def _restore_state(self) -> Any:
        """Return the checkpoint's state or else a new one, and bring the files in line with it."""
        directory = self._directory
        if not (directory / runs.CHECKPOINT).exists():
            self.episode = self._best_episode = 0  # An earlier call may have failed.
            runs.write_run_config(self.run_config, self.digests, directory)
            return self._loop.init_state(self._initial_network)
        layout = self._loop.layout, self._loop.network_layout
        (state, self._best_network), metadata = load_tree(directory / runs.CHECKPOINT, layout)
        self.episode, self._best_episode = metadata["episode"], metadata["best_episode"]
        self._best_score = metadata["best_objective"]
        for name in _LOGS:
            path, size = directory / name, metadata["log_bytes"][name]
            if path.is_symlink() or not path.is_file() or path.stat().st_size < size:
                raise InputError(f"{path} is damaged: rows from before the checkpoint are missing.")
            os.truncate(path, size)  # The rows after the checkpoint are computed again.
        if read_json(directory / runs.RUN_CONFIG)["format_version"] < runs.FORMAT_VERSION:
            # The files that follow have the current format.
            runs.write_run_config(self.run_config, self._read_digests() | self.digests, directory)
        return state

    def _read_digests(self) -> dict[str, Any]:
        stored = read_json(self._directory / runs.RUN_CONFIG)
        outdated = _REDEFINED_DIGESTS if stored["format_version"] < 7 else ()
        return {key: x for key, x in stored.get("sha256", {}).items() if key not in outdated}

    def _append_rows(self, name: str, rows: Iterable[Iterable[Any]]) -> None:
        write_durably(self._directory / name, "ab", _format_rows(rows))

    def _require_finite(self, columns: dict[str, np.ndarray], network: Any) -> None:
        is_finite: Any = np.isfinite(list(columns.values())).all(axis=0)
        weights = jax.tree.leaves(eqx.filter(network, eqx.is_inexact_array))
        is_finite[-1] &= all(np.isfinite(x).all() for x in weights)
        if not is_finite.all():
            has_plugins = self.run_config.scenario.plugins.selected
            hint = " A plugin may have returned NaN." if has_plugins else ""
            raise TrainingDiverged(
                f"Training in {self._directory} went non-finite in episode "
                f"{columns['episode'][is_finite.argmin()]} and was stopped. Try a lower "
                f"train.learning_rate in a new directory.{hint}"
            )


def _format_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
