"""`compare`: train algorithms, evaluate them beside the baselines, and write a report."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from v2xlab.algorithms.registry import find_algorithm, list_algorithm_names
from v2xlab.config.loading import (
    DEFAULT_SCENARIO,
    Overrides,
    ScenarioSource,
    load_scenario,
    scenarios,
)
from v2xlab.config.migration import read_stored_scenario, require_same_settings
from v2xlab.config.scenario import Scenario
from v2xlab.core.directories import lock_directory
from v2xlab.core.errors import InputError, require_range
from v2xlab.core.files import write_atomically
from v2xlab.core.jit import map_in_threads, use_float32
from v2xlab.core.registry import get_module, reload_edited_plugins
from v2xlab.envs.factory import get_env_spec
from v2xlab.evaluation.jackknife import Estimate
from v2xlab.evaluation.results import Evaluation, build_evaluation
from v2xlab.evaluation.summary import list_reference_policies
from v2xlab.experiments.evaluate import Policies, check_sampling, evaluate, resolve_schemes
from v2xlab.experiments.executors import open_executor, run_jobs
from v2xlab.experiments.job_graph import JobGraph
from v2xlab.experiments.jobs import DropSet, EvaluationJob
from v2xlab.policies.base import Policy
from v2xlab.policies.numpy_policy import PythonPolicy
from v2xlab.policies.registry import BUILTIN_POLICIES
from v2xlab.training.api import make_run_config, select_algorithm_overrides, split_overrides
from v2xlab.training.policy_sources import build_policy
from v2xlab.training.pretrained import PRETRAINED_SUFFIX, list_pretrained_algorithms
from v2xlab.training.run_config import RunConfig
from v2xlab.training.runs import RUN_CONFIG, TRAIN_PREFIX, Run, open_run
from v2xlab.training.trainer import Trainer

_SCENARIO_FILE = "scenario.toml"
_MAX_SEEDS = 10
# With priority classes, mean interference has a heavy tail.
_PRIORITY_DROP_COUNT = 3000

_Schemes = dict[str, list[Any]]
"""Each scheme's job sources, one for each training seed, by its name."""


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`."""

    report: Path
    """The path of `report.html`."""
    evaluation: Evaluation
    """The results of every scheme on the same test drops."""
    runs: dict[str, Run]
    """The runs that were trained, by the name of their scheme and directory."""
    over_seeds: dict[str, dict[str, Estimate]]
    """With several training seeds: each algorithm's mean, with an interval over seeds and drops."""
    tables: dict[str, pd.DataFrame] = field(repr=False)
    """The report's data, by the name of its CSV file."""


@use_float32
def compare(
    scenario: ScenarioSource = DEFAULT_SCENARIO,
    *,
    out: str | Path | None = None,
    algorithms: Sequence[str] | None = None,
    policies: Policies | None = None,
    overrides: Overrides = None,
    drops: int | None = None,
    seed: int = 0,
    seeds: int = 1,
    resume: bool = False,
    scheduler: Any = None,
    tensorboard: bool = False,
    progress: bool = True,
) -> Comparison:
    """Train algorithms, evaluate them beside the baselines and pretrained policies, and report.

    Args:
        scenario: A preset's name, a TOML file or a `Scenario`.
        out: The output directory. It defaults to a new one in `runs/`.
        algorithms: The algorithms to train. It defaults to those that declare themselves a default
            for the scenario. With an empty list, nothing is trained.
        policies: Further policies, in any form that `evaluate` takes. In a mapping, a list holds
            one policy for each training seed of a scheme.
        overrides: Settings to change, by dotted key. A `train.*` setting applies to the algorithms
            that have it.
        drops: The number of test drops. It defaults to 1000, to 3000 with priority classes, and to
            20 under broadcast.
        seed: The seed of the test drops, and the first training seed.
        seeds: The number of training seeds of each algorithm.
        resume: Whether to reuse the jobs in `out`, which requires the same settings.
        scheduler: A Dask scheduler's address, a cluster object or a `distributed.Client`. By
            default, jobs run on this machine's cores.
        tensorboard: Whether to write the training curves for TensorBoard too.
        progress: Whether to show progress bars on stderr.

    Returns:
        The evaluation, the trained runs, and the report's path and data.
    """
    # It imports Matplotlib, which creates directories in the user's home.
    from v2xlab.experiments.comparison_report import write_comparison_report

    reload_edited_plugins()
    changes, train_values = split_overrides(overrides)
    resolved = load_scenario(scenario, changes)
    if drops is None:
        default_count = get_env_spec(resolved).default_drop_count
        drops = _PRIORITY_DROP_COUNT if resolved.priority else default_count
    check_sampling(drops, seed)
    require_range("seeds", seeds, 1, _MAX_SEEDS)
    if resume and out is None:
        raise InputError("--resume needs --out, the directory to resume.")
    configs = _make_run_configs(resolved, algorithms, train_values, range(seed, seed + seeds))
    directory = Path(out) if out is not None else _choose_directory(resolved)
    graph = JobGraph(directory, tensorboard, is_detailed=True)
    trainings = {name: graph.add_training(x, directory / name) for name, x in configs.items()}
    trainers = [job.trainer for job in trainings.values()]
    user_schemes = _resolve_user_schemes(policies, resolved, configs, seeds) if policies else {}
    distributed, centralised = _list_baselines(resolved)
    sources: _Schemes = {**distributed, **{name: [job] for name, job in trainings.items()}}
    sources |= user_schemes | _list_pretrained(resolved, configs) | centralised
    jobs = _add_evaluations(graph, sources, DropSet(resolved, drops, seed))
    if scheduler is None and not directory.exists():
        list(map_in_threads(Trainer.compile, trainers))  # An oversized run leaves no directory.

    with (
        open_executor(graph, scheduler) as executor,
        lock_directory(directory, _SCENARIO_FILE, resume=resume),
    ):
        _record_scenario(directory / _SCENARIO_FILE, resolved)
        for job in trainings.values():
            if (job.directory / RUN_CONFIG).exists():
                job.trainer.require_same_run()
        run_jobs(graph, graph.list_unfinished_jobs(), executor, progress=progress, fail_fast=True)
        loaded = {job: job.load_measurement() for job in graph.evaluations.values()}
        measurements = {name: [loaded[job] for job in each] for name, each in jobs.items()}
        references = {name: loaded[job] for name, job in jobs["random"][0].references.items()}
        evaluation = build_evaluation(resolved, seed, measurements, references, "random")
        runs = {name: open_run(job.directory) for name, job in trainings.items()}
        sources |= {name: [run] for name, run in runs.items()}
        tables, over_seeds = write_comparison_report(directory, evaluation, sources, runs)
    return Comparison(directory / "report.html", evaluation, runs, over_seeds, tables)


def _make_run_configs(
    scenario: Scenario, algorithms: Sequence[str] | None, train_values: dict[str, Any], seeds: range
) -> dict[str, RunConfig]:
    """Return the configuration of each run, by the name of its scheme."""
    reason = "no algorithm is trained."
    if algorithms is None:
        algorithms = [
            x for x in list_algorithm_names() if find_algorithm(x).is_default_for(scenario)
        ]
        reason = f"training the default algorithms {get_env_spec(scenario).limitation}"
    elif isinstance(algorithms, str):
        algorithms = [algorithms]
    if not algorithms and (train_values or len(seeds) > 1):
        setting = (
            TRAIN_PREFIX + next(iter(train_values)) if train_values else f"seeds = {len(seeds)}"
        )
        raise InputError(f"{setting} has no effect, because {reason}")
    return {
        (name if len(seeds) == 1 else f"{name}-seed{seed}"): make_run_config(
            name, scenario, select_algorithm_overrides(name, train_values, algorithms), seed, None
        )
        for name in algorithms
        for seed in seeds
    }


def _resolve_user_schemes(
    policies: Policies, scenario: Scenario, configs: Mapping[str, RunConfig], seed_count: int
) -> _Schemes:
    """Return the user's schemes, after each policy has run on two drops without an error."""
    schemes = resolve_schemes(policies)
    trained = {config.algorithm for config in configs.values()}
    generated = {*configs, *trained, *(name + PRETRAINED_SUFFIX for name in trained)}
    builtins = {*BUILTIN_POLICIES, *list_pretrained_algorithms()}
    for name, sources in schemes.items():
        if name in generated or (name in builtins and sources != [name]):
            raise InputError(f"The name '{name}' is taken. Give your policy another.")
        if len(sources) > 1 and seed_count not in (1, len(sources)):
            raise InputError(
                f"'{name}' has {len(sources)} policies and another scheme has {seed_count} "
                "training seeds. Results are paired by seed, so these numbers must be equal."
            )
        seed_count = max(seed_count, len(sources))
    evaluate(schemes, scenario, drops=2, progress=False)
    return schemes


def _list_baselines(scenario: Scenario) -> tuple[_Schemes, _Schemes]:
    """Return the default distributed and centralised policies that can run on `scenario`."""
    references = list_reference_policies(scenario)
    names = [k for k, x in BUILTIN_POLICIES.items() if x.is_default(scenario) or k in references]
    views = {name: view for name in names if (view := _find_view(scenario, name))}
    distributed = {name: [name] for name, view in views.items() if view != "full"}
    return distributed, {name: [name] for name in views if name not in distributed}


def _list_pretrained(scenario: Scenario, configs: Mapping[str, RunConfig]) -> _Schemes:
    trained = {config.algorithm for config in configs.values()}
    return {
        name + PRETRAINED_SUFFIX if name in trained else name: [name]
        for name in list_pretrained_algorithms()
        if find_algorithm(name).is_pretrained_default_for(scenario) and _find_view(scenario, name)
    }


def _find_view(scenario: Scenario, name: str) -> str | None:
    """Return a built-in policy's observation level, or None if it cannot run on `scenario`."""
    try:
        return build_policy(scenario, name).view
    except InputError:
        return None


def _add_evaluations(
    graph: JobGraph, schemes: _Schemes, drops: DropSet
) -> dict[str, list[EvaluationJob]]:
    jobs: dict[str, list[EvaluationJob]] = {name: [] for name in schemes}
    for name, sources in schemes.items():
        for index, source in enumerate(sources):
            job_name = f"{name}[{index}]" if len(sources) > 1 else name
            jobs[name].append(graph.add_evaluation(job_name, source, drops))
            if isinstance(source, Policy):
                code = source.decide.code if isinstance(source, PythonPolicy) else source
                graph.modules[job_name] = get_module(getattr(code, "func", code))
    # Python policies may share a global RNG, so they run in order, which makes them repeatable.
    # They may be slow, and Ctrl-C interrupts only the main thread.
    evaluations = graph.evaluations.values()
    graph.inline_jobs += (job for job in evaluations if isinstance(job.source, PythonPolicy))
    graph.dependencies |= {later: x for x, later in itertools.pairwise(graph.inline_jobs)}
    return jobs


def _choose_directory(scenario: Scenario) -> Path:
    stem = re.sub(r"[^\w-]+", "-", scenario.name)[:50]
    directories = (Path("runs", f"{stem}-{number}") for number in itertools.count(1))
    return next(directory for directory in directories if not directory.exists())


def _record_scenario(path: Path, scenario: Scenario) -> None:
    if path.exists():
        require_same_settings(
            path.parent, read_stored_scenario(path).model_dump(), scenario.model_dump()
        )
    else:
        write_atomically(path, scenarios(scenario).encode())
