"""`sweep`: run a study's jobs, and write its report."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from v2xlab.core.directories import lock_directory
from v2xlab.core.files import write_atomically
from v2xlab.core.jit import use_float32
from v2xlab.experiments.config import Study, StudySource, load_study
from v2xlab.experiments.executors import open_executor, run_jobs
from v2xlab.experiments.jobs import get_code_version
from v2xlab.experiments.planner import Plan
from v2xlab.experiments.results import Results
from v2xlab.reporting.tables import ReportTable

_STUDY_FILE = "study.json"

ClaimChecker = Callable[[Results, dict[str, pd.DataFrame]], str]
"""Adds a paper's tables to those of its study, and returns a sentence on its claims."""


@dataclass(frozen=True)
class Sweep:
    """The outcome of a study."""

    report: Path
    """The path of `report.html`."""
    tables: dict[str, pd.DataFrame] = field(repr=False)
    """The report's data, by the name of its CSV file."""
    cells_run: int
    """The number of training and evaluation jobs that were run."""
    cells_reused: int
    """The number of jobs whose results the output directory already held."""
    failures: list[str]
    """One message for each failed job. The tables omit its point."""
    summary: list[ReportTable] = field(repr=False)
    """The tables that the command prints."""


def sweep(
    study: StudySource,
    *,
    out: str | Path,
    scheduler: Any = None,
    tensorboard: bool = False,
    progress: bool = True,
) -> Sweep:
    """Run a study, and write its figures, tables and report.

    A job that fails is listed in `failures`, and the other jobs are finished.

    Args:
        study: A TOML file, or its tables as a mapping.
        out: The output directory. A job that it holds is reused if its settings, seed, input files,
            plugins and code version match.
        scheduler: A Dask scheduler's address, a cluster object or a `distributed.Client`. By
            default, jobs run on this machine's cores.
        tensorboard: Whether to write the training curves for TensorBoard too.
        progress: Whether to show progress bars on stderr.

    Returns:
        The report's path and data.
    """
    return run_study(load_study(study), Path(out), scheduler, tensorboard, progress)


@use_float32
def run_study(
    study: Study,
    out: Path,
    scheduler: Any,
    tensorboard: bool,
    progress: bool,
    check_claims: ClaimChecker | None = None,
) -> Sweep:
    """Run a loaded study, as `sweep` does. `check_claims` is called if no job has failed."""
    # These import Matplotlib, which creates directories in the user's home.
    from v2xlab.experiments.study_report import build_study_report
    from v2xlab.reporting.rendering import write_report_files

    plan = Plan(study, out, tensorboard)
    with open_executor(plan, scheduler) as executor, lock_directory(out, _STUDY_FILE, resume=True):
        description = json.dumps(study.to_dict(), indent=2, default=str).encode()
        if not (out / _STUDY_FILE).exists():  # Otherwise it still describes the report beside it.
            write_atomically(out / _STUDY_FILE, description)
        jobs = plan.list_unfinished_jobs()
        hint = " After an interruption, the same command resumes." * bool(jobs)
        print(f"{len(jobs)} of {len(plan.jobs)} jobs to run.{hint}", file=sys.stderr, flush=True)
        results = Results(plan, run_jobs(plan, jobs, executor, progress=progress))
        tables, scenarios = results.tabulate(), defaultdict(list)
        for point in results.points:
            scenarios[point.experiment].append(point.scenario)
        claims = check_claims(results, tables) if check_claims and not results.failures else ""
        report = build_study_report(
            results.study,
            tables,
            scenarios,
            notes={name: results.list_notes(name) for name in scenarios},
            failures=results.failures,
            code_version=get_code_version(),
            claims_summary=claims,
        )
        write_report_files(out, {_STUDY_FILE: description} | report.files)
    counts = len(jobs), len(plan.jobs) - len(jobs)
    return Sweep(out / "report.html", tables, *counts, results.failures, report.summary)
