"""Training and evaluation jobs, and the cache that stores each under a hash of its inputs.

On a cluster, the files of `list_inputs` are copied into directories on a worker, which calls
`run_remotely`. The client passes the files that this returns to `store`.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from v2xlab.config.loading import load_scenario
from v2xlab.config.scenario import Scenario
from v2xlab.core.directories import lock_directory
from v2xlab.core.errors import InputError
from v2xlab.core.files import hash_file, write_atomically
from v2xlab.core.random import CounterRng, FixedLayoutRng, Split, SplitRng
from v2xlab.envs.factory import list_metric_specs
from v2xlab.envs.plugin_digests import Digests
from v2xlab.evaluation.accumulator import MetricAccumulator
from v2xlab.evaluation.summary import PolicyMeasurement
from v2xlab.experiments.evaluate import ResolvedPolicy, measure_prepared
from v2xlab.policies.base import Policy
from v2xlab.training import runs
from v2xlab.training.digests import digest_evaluation_inputs, require_unchanged
from v2xlab.training.policy_sources import prepare_policy
from v2xlab.training.run_config import RunConfig
from v2xlab.training.runs import BEST_WEIGHTS, RUN_CONFIG, Run, open_run, write_run_config
from v2xlab.training.tensorboard import TensorBoardLogger
from v2xlab.training.trainer import Trainer
from v2xlab.training.warm_start import START_FROM_PRETRAINED

# Packages are listed by exclusion, so that a new one invalidates the cache by default.
_REPORTING_PACKAGES = ("cli", "experiments", "exporting", "reporting")
_RESULT_MODULES = ("experiments/evaluate.py", "experiments/jobs.py")
_SOURCE_SUFFIXES = (".py", ".toml", ".json", ".csv", ".safetensors")
_LIBRARIES = ("jax", "jaxlib", "equinox", "optax", "numpy", "scipy")
_RUN, _MEASUREMENT = "run", "measurement"
# The last one marks a run as finished.
_RUN_OUTPUTS = (runs.METRICS_LOG, runs.VALIDATION_LOG, runs.LAST_WEIGHTS, BEST_WEIGHTS)

OnProgress = Callable[[float, str], None]
"""Receives a job's completed fraction and status. It may raise, to cancel the job."""
Inputs = dict[str, tuple[Path, ...]]
Directories = dict[str, Path]
Files = dict[str, bytes]


@functools.cache
def get_code_version() -> str:
    """Return a hash of the package's files and the libraries that a job's result depends on."""
    root = Path(__file__).parents[1]
    packages = (x for x in root.iterdir() if x.is_dir() and x.name not in _REPORTING_PACKAGES)
    paths = [path for x in packages for path in x.rglob("*") if path.suffix in _SOURCE_SUFFIXES]
    paths = sorted([*paths, *(root / name for name in _RESULT_MODULES)], key=Path.as_posix)
    # A checkout on Windows has other line endings, and may still serve as a worker.
    contents = (path.read_bytes().replace(b"\r\n", b"\n") for path in paths)
    return _hash([*(hashlib.sha256(x).hexdigest() for x in contents), *map(version, _LIBRARIES)])


def make_run_name(config: RunConfig, digests: Digests) -> str:
    """Return the name of a run's directory in the cache."""
    settings = config.settings.model_dump(), _dump_settings(config.scenario)
    return f"{config.algorithm}-seed{config.seed}-{_hash([*settings, digests, get_code_version()])}"


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """One training run. It resumes from its last checkpoint."""

    stage = "train"
    config: RunConfig
    directory: Path
    digests: Digests
    """Those of its input files and plugins at the time of planning."""
    tensorboard: bool

    @property
    def is_finished(self) -> bool:
        return (self.directory / BEST_WEIGHTS).exists()

    @functools.cached_property
    def trainer(self) -> Trainer:
        """The trainer for this machine. Creating it validates the run's inputs."""
        return Trainer(self.config, self.directory, self.tensorboard)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "trainer"}

    def run(self, on_progress: OnProgress) -> None:
        with lock_directory(self.directory, RUN_CONFIG, resume=True):
            self._train(self.trainer, on_progress)
        del vars(self)["trainer"]  # It holds weights and compiled programs.

    def list_inputs(self) -> Inputs:
        start_from = self.config.settings.start_from
        is_directory = start_from not in ("", START_FROM_PRETRAINED)
        return _list_inputs(self.config.scenario, Path(start_from) if is_directory else None)

    def run_remotely(self, inputs: Directories, scratch: Path, on_progress: OnProgress) -> Files:
        changes = {"start_from": str(inputs[_RUN])} if _RUN in inputs else {}
        config = replace(
            self.config,
            scenario=_relocate_files(self.config.scenario, inputs),
            settings=self.config.settings.model_copy(update=changes),
        )
        self._train(Trainer(config, scratch), on_progress)
        return {name: (scratch / name).read_bytes() for name in _RUN_OUTPUTS}

    def store(self, files: Files) -> None:
        with lock_directory(self.directory, RUN_CONFIG, resume=True):
            # The checkpoint of an interrupted local run does not match these files.
            (self.directory / runs.CHECKPOINT).unlink(missing_ok=True)
            write_run_config(self.config, self.digests, self.directory)
            for name in _RUN_OUTPUTS:
                write_atomically(self.directory / name, files[name])
            if self.tensorboard:
                TensorBoardLogger(self.directory, self.config.settings.episodes).update(last=True)

    def _train(self, trainer: Trainer, on_progress: OnProgress) -> None:
        require_unchanged(self.digests, trainer.digests)
        while not trainer.finished:
            status = f"{self.config.algorithm}: {trainer.status or 'compiling'}"
            on_progress(trainer.episode / self.config.settings.episodes, status)
            trainer.advance()


class DropSet(NamedTuple):
    """The drops of an evaluation. Results on equal sets are paired by drop."""

    scenario: Scenario
    drop_count: int
    seed: int
    training_drops: tuple[int, int] | None = None
    """A training seed and a count, to simulate those layouts in place of unseen ones."""

    @property
    def root(self) -> SplitRng:
        root = CounterRng.from_seed(self.seed, Split.TEST)
        return FixedLayoutRng.from_root(root, *self.training_drops) if self.training_drops else root


@dataclass(eq=False)
class EvaluationJob:
    """The measurement of one policy on one set of drops."""

    stage = "evaluate"
    name: str
    """It identifies a `source` that is not a directory, and error messages show it."""
    source: ResolvedPolicy | Path
    """A built-in policy's name, a run directory, or a user's object."""
    drops: DropSet
    cache_directory: Path
    digests: Digests
    """Those of its input files and plugins at the time of planning."""
    is_detailed: bool
    """Whether the measurement includes each drop's values and the simulated policy."""
    references: dict[str, "EvaluationJob"] = field(default_factory=dict, repr=False)
    """The jobs of the policies that its constraints and scores refer to."""
    _policy: Policy | None = field(default=None, repr=False)

    @property
    def inputs_hash(self) -> str:
        """A hash of everything that decides the result, except the policy."""
        settings = _dump_settings(self.drops.scenario)
        return _hash([settings, self.drops[1:], self.digests, self.is_detailed, get_code_version()])

    @functools.cached_property
    def path(self) -> Path:
        """The stored measurement. A run is hashed by content, so its training must be finished."""
        policy: Any = self.name
        if isinstance(self.source, Path):
            policy = [hash_file(self.source / name) for name in (RUN_CONFIG, BEST_WEIGHTS)]
        return self.cache_directory / f"{_hash([policy, self.inputs_hash])}.safetensors"

    @property
    def is_finished(self) -> bool:
        if isinstance(self.source, Path):
            return (self.source / BEST_WEIGHTS).exists() and self.path.exists()
        # A user's object, or any module that it uses, may have changed.
        return isinstance(self.source, str) and self.path.exists()

    def run(self, on_progress: OnProgress) -> None:
        measurement = self._measure(self.source, self.drops.scenario, on_progress)
        self._policy = measurement.policy if self.is_detailed else None
        self.store(self.serialise(measurement))

    def list_inputs(self) -> Inputs:
        run_directory = self.source if isinstance(self.source, Path) else None
        return _list_inputs(self.drops.scenario, run_directory)

    def run_remotely(self, inputs: Directories, _: Path, on_progress: OnProgress) -> Files:
        scenario = _relocate_files(self.drops.scenario, inputs)
        return self.serialise(self._measure(inputs.get(_RUN, self.source), scenario, on_progress))

    def serialise(self, measurement: PolicyMeasurement) -> Files:
        accumulator = measurement.accumulator
        arrays = {
            key: np.ascontiguousarray(array)
            for key, array in accumulator.arrays.items()
            if self.is_detailed or not key.startswith("values/")
        }
        sampling = accumulator.drop_count, accumulator.added_drop_count, accumulator.covers_tail
        scalars = sampling, measurement.view, measurement.signalling_bits, measurement.notes
        return {_MEASUREMENT: safetensors.numpy.save(arrays, {"scalars": json.dumps(scalars)})}

    def store(self, files: Files) -> None:
        self.cache_directory.mkdir(exist_ok=True)
        write_atomically(self.path, files[_MEASUREMENT])

    def load_measurement(self) -> PolicyMeasurement:
        """Read the result of the finished job."""
        try:
            with safetensors.safe_open(self.path, "numpy") as file:
                sampling, view, signalling_bits, notes = json.loads(file.metadata()["scalars"])
                arrays = {key: file.get_tensor(key) for key in file.offset_keys()}
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise InputError(f"{self.path} is damaged. Delete it, and it is recomputed.") from None
        scenario, policy = self.drops.scenario, self._policy
        if self.is_detailed and policy is None:  # The job was reused, or it ran on a worker.
            policy, _ = prepare_policy(scenario, _open_source(self.source))
        accumulator = MetricAccumulator(list_metric_specs(scenario), *sampling)
        accumulator.arrays.update(arrays)
        return PolicyMeasurement(accumulator, view, signalling_bits, notes, policy)

    def _measure(
        self, source: ResolvedPolicy | Path, scenario: Scenario, on_progress: OnProgress
    ) -> PolicyMeasurement:
        policy, simulated_count = _open_source(source), 0

        def on_batch(drop_count: int, total: int) -> None:
            nonlocal simulated_count
            simulated_count += drop_count
            on_progress(simulated_count / total, "")

        prepared = [(self.name, *prepare_policy(scenario, policy))]
        (measurement,) = measure_prepared(
            scenario, prepared, self.drops.root, self.drops.drop_count, on_batch
        )
        config = policy.run_config if isinstance(policy, Run) else None
        require_unchanged(self.digests, digest_evaluation_inputs(scenario, config))
        return measurement


Job = TrainingJob | EvaluationJob


def _open_source(source: ResolvedPolicy | Path) -> ResolvedPolicy:
    return open_run(source) if isinstance(source, Path) else source


def _list_inputs(scenario: Scenario, run: Path | None) -> Inputs:
    inputs: Inputs = {key: (path,) for key, path in scenario.files.items()}
    return inputs | {_RUN: (run / RUN_CONFIG, run / BEST_WEIGHTS)} if run else inputs


def _relocate_files(scenario: Scenario, inputs: Directories) -> Scenario:
    return load_scenario(scenario, {key: inputs[key] / x.name for key, x in scenario.files.items()})


def _dump_settings(scenario: Scenario) -> dict[str, Any]:
    return scenario.model_dump(exclude={"name", "description"})


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
