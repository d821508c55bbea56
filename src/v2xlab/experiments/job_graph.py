"""The graph of jobs: it validates them, merges equal ones and records their dependencies."""

import functools
import uuid
from pathlib import Path
from types import ModuleType

from v2xlab.config.scenario import Scenario
from v2xlab.core.registry import reload_edited_plugins
from v2xlab.envs.factory import make_environment
from v2xlab.envs.plugin_digests import Digests
from v2xlab.evaluation.summary import list_reference_policies, list_result_specs
from v2xlab.experiments.evaluate import ResolvedPolicy
from v2xlab.experiments.jobs import DropSet, EvaluationJob, Job, TrainingJob, make_run_name
from v2xlab.training.digests import digest_evaluation_inputs, digest_training_inputs, list_plugins
from v2xlab.training.policy_sources import build_policy
from v2xlab.training.pretrained import find_pretrained_directory, list_pretrained_algorithms
from v2xlab.training.run_config import RunConfig
from v2xlab.training.runs import Run, open_run
from v2xlab.training.tensorboard import require_tensorboard

JobSource = ResolvedPolicy | Path | TrainingJob
"""A resolved policy, a run directory, or the job that trains the weights."""


class JobGraph:
    """The jobs of one output directory. Adding a job validates it, and writes nothing.

    Attributes:
        trainings: The training jobs, by their directories.
        evaluations: The evaluation jobs, by their policies and inputs.
        dependencies: The job that must finish before each job that has one.
        inline_jobs: The jobs that run in the calling thread, unless a cluster runs them.
        plugins: The kind and name of each plugin that the jobs use.
        modules: The modules that define the user's policies, by the name that was imported.
    """

    def __init__(self, out: Path, tensorboard: bool = False, *, is_detailed: bool = False) -> None:
        if tensorboard:
            require_tensorboard()
        reload_edited_plugins()
        self.out, self._cache_directory = out, out / "cells"
        self._tensorboard, self._is_detailed = tensorboard, is_detailed
        self.trainings: dict[Path, TrainingJob] = {}
        self.evaluations: dict[tuple, EvaluationJob] = {}
        self.dependencies: dict[Job, Job] = {}
        self.inline_jobs: list[Job] = []
        self.plugins: set[tuple[str, str]] = set()
        self.modules: dict[str, ModuleType] = {}
        self._digests: dict[str, Digests] = {}
        self._open_run = functools.cache(open_run)

    @property
    def jobs(self) -> list[Job]:
        """Every job. Training comes first, because it takes longest."""
        return [*self.trainings.values(), *self.evaluations.values()]

    def add_training(self, config: RunConfig, directory: Path | None = None) -> TrainingJob:
        """Return the job that trains `config` into `directory`, or else into the cache."""
        digests = self._get_digests(config.scenario, config, is_training=True)
        directory = directory or self._cache_directory / make_run_name(config, digests)
        job = TrainingJob(config, directory, digests, self._tensorboard)
        return self.trainings.setdefault(directory, job)

    def add_evaluation(self, name: str, source: JobSource, drops: DropSet) -> EvaluationJob:
        """Return the job that measures `source` on `drops`, and add its reference policies' jobs.

        Args:
            name: The name in error messages. It must be unique to a user's object.
            source: The policy. A string names a built-in policy or pretrained weights.
            drops: The scenario and its test drops.
        """
        scenario, training = drops.scenario, None
        config: RunConfig | None
        if isinstance(source, str) and source in list_pretrained_algorithms():
            source = find_pretrained_directory(source, scenario)
        if isinstance(source, TrainingJob):
            training, config, source = source, source.config, source.directory
            config.require_compatible(config.algorithm, scenario)
        else:
            policy = self._open_run(source) if isinstance(source, Path) else source
            config = policy.run_config if isinstance(policy, Run) else None
            if isinstance(policy, Run):
                policy.policy_for(scenario, name)
            else:
                build_policy(scenario, policy)
        name = source if isinstance(source, str) else name
        digests = self._get_digests(scenario, config, is_training=False)
        new = EvaluationJob(name, source, drops, self._cache_directory, digests, self._is_detailed)
        key = source if isinstance(source, Path) else name, new.inputs_hash
        if (job := self.evaluations.setdefault(key, new)) is new:
            # These reject a trace whose split is too short and a faulty metric plugin.
            make_environment(scenario, drops.root.split)
            list_result_specs(scenario)
            names = list_reference_policies(scenario)
            job.references = {x: self.add_evaluation(x, x, drops) for x in names}
        if training:
            self.dependencies[job] = training
        return job

    def list_unfinished_jobs(self) -> list[Job]:
        """Return the jobs whose results the output directory does not hold."""
        return [job for job in self.jobs if not job.is_finished]

    def _get_digests(
        self, scenario: Scenario, config: RunConfig | None, *, is_training: bool
    ) -> Digests:
        """Code without a fingerprint gets a random one, so that its jobs are never reused."""
        self.plugins |= set(list_plugins(scenario, config))
        run_key = config and (config.algorithm, config.scenario, config.settings)
        key = repr((scenario, run_key, is_training))
        if key not in self._digests:
            digests = (
                digest_training_inputs(config)
                if config and is_training
                else digest_evaluation_inputs(scenario, config)
            )
            self._digests[key] = {name: x or uuid.uuid4().hex for name, x in digests.items()}
        return self._digests[key]
