"""The results of a study's finished jobs, as quantities for further intervals and as tables."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from v2xlab.config.loading import PATH_KEYS
from v2xlab.envs.factory import list_metric_specs
from v2xlab.evaluation.jackknife import (
    Quantities,
    Quantity,
    average_results,
    average_seeds,
    compute_mean,
)
from v2xlab.evaluation.results import list_scenario_notes
from v2xlab.evaluation.statistics import subtract_results
from v2xlab.evaluation.summary import PolicyResult, summarise_scheme
from v2xlab.experiments.config import Experiment, Study
from v2xlab.experiments.jobs import EvaluationJob, Job
from v2xlab.experiments.planner import Plan, Point
from v2xlab.reporting.formats import REWARD, to_axis_value
from v2xlab.reporting.tables import to_constraint_row
from v2xlab.training.runs import open_run

_PATH_AXES = (*PATH_KEYS, "train.start_from")
_CURVE_WINDOW_COUNT = 20

Row = dict[str, Any]
MetricReader = Callable[..., Quantity]
"""Takes a metric, a scheme and one value for each axis."""


def read_training_logs(point: Point) -> list[pd.DataFrame]:
    """Return the training log of each seed."""
    return [open_run(job.directory).metrics() for job in point.trainings.values()]


def compute_window_rewards(point: Point, window_count: int) -> dict[int, Quantity]:
    """Return the mean reward in equal windows of the training logs, by their last episodes."""
    logs, config = read_training_logs(point), next(iter(point.trainings.values())).config
    column = REWARD if REWARD in logs[0] else "reward"  # A user's algorithm names its own.
    window_count = min(window_count, len(logs[0]) // 2) if column in logs[0] else 0
    rewards = {}
    for rows in np.array_split(logs[0].index, window_count) if window_count else ():
        group_count = len(logs[0]) // window_count  # Equal, so that windows can be subtracted.
        means = [compute_mean(log[column][rows].to_numpy(), group_count) for log in logs]
        reward = average_seeds(means)
        if config.training_scenario.has_interference_penalty:
            # Training does not oversample the close passes that decide this mean.
            reward = replace(reward, allowance=(math.inf, 0.0))
        rewards[int(logs[0]["episode"][rows[-1]])] = reward
    return rewards


class Results:
    """A point is omitted if any of its jobs failed, because the other seeds would be biased.

    Attributes:
        study: The study, with file names in place of absolute paths, as are the other attributes.
        points: The points that did not fail.
        failures: One message for each failed job of each point.
    """

    def __init__(self, plan: Plan, failures: Mapping[Job, str]) -> None:
        paths = _PathLabels(plan.study)
        self.study = paths.label_study(plan.study)
        self.points: list[Point] = []
        self.failures: list[str] = []
        for point in map(paths.label_point, plan.points):
            jobs = (
                x for job in point.evaluations.values() for x in (job, *job.references.values())
            )
            messages = [failures[job] for job in dict.fromkeys(jobs) if job in failures]
            self.failures += [f"{point}: {paths.label_text(message)}" for message in messages]
            if not messages:
                self.points.append(point)
        self._points = {
            _make_key(x.experiment, x.scheme, *x.values.values()): x for x in self.points
        }
        self._out = plan.out
        # A score tests whether a measurement is its own reference, so each is loaded once.
        self._load_measurement = functools.cache(EvaluationJob.load_measurement)
        self._get_summary = functools.cache(self._summarise_job)

    def get_point(self, experiment: str, scheme: str, *values: Any) -> Point:
        """Return a point. `values` follow the experiment's axes, the horizontal one first."""
        return self._points[_make_key(experiment, scheme, *values)]

    def compute_metrics(self, point: Point) -> Quantities:
        """Return the means over the seeds. That of a metric in dBm is taken in decibels."""
        return average_results([self._get_summary(job)[1] for job in point.evaluations.values()])

    def make_reader(self, experiment: str) -> tuple[Any, ...]:
        """Return the experiment's `MetricReader`, followed by the values of each of its axes."""

        def read(metric: str, scheme: str, *values: Any) -> Quantity:
            return self.compute_metrics(self.get_point(experiment, scheme, *values))[metric]

        return read, *self.study.experiments[experiment].all_axes.values()

    def list_notes(self, experiment: str) -> list[tuple[str, str]]:
        """Return the distinct pairs of a scheme and a note on its results."""
        notes = (
            (point.scheme, note)
            for point in self.points
            if point.experiment == experiment
            for job in point.evaluations.values()
            for note in self._get_summary(job)[0].notes
            + list_scenario_notes(point.scenario, job.drops.root.split)
        )
        return list(dict.fromkeys(notes))

    def tabulate(self) -> dict[str, pd.DataFrame]:
        """Return the tables that have rows, by the name of their CSV file."""
        names = "results", "by_seed", "differences", "constraints", "learning_curves"
        rows: dict[str, list[Row]] = {name: [] for name in names}
        for point in self.points:
            for name, row in self._iter_rows(point):
                rows[name].append(_get_keys(point) | row)
        rows["learning_curves"] += self._iter_curve_rows()
        return {name: self._build_table(x) for name, x in rows.items() if x}

    def _summarise_job(self, job: EvaluationJob) -> tuple[PolicyResult, Quantities]:
        references = {name: self._load_measurement(x) for name, x in job.references.items()}
        measurements = [self._load_measurement(job)]
        return summarise_scheme(job.drops.scenario, job.name, measurements, references)

    def _iter_rows(self, point: Point) -> Iterator[tuple[str, Row]]:
        """Yield the rows of `point` without its keys, each with the name of its table."""
        for seed, job in point.evaluations.items():
            (result, quantities), training = self._get_summary(job), point.trainings.get(seed)
            run = training and training.directory.relative_to(self._out).as_posix()
            for row in _iter_metric_rows(quantities):
                yield "by_seed", {"seed": seed} | row | {"run": run}
            for constraint in result.constraints:
                yield "constraints", {"seed": seed} | to_constraint_row(constraint)
        means, jobs = self.compute_metrics(point), list(point.evaluations.values())
        details = {"view": self._get_summary(jobs[0])[0].view, "seeds": len(jobs)}
        for row in _iter_metric_rows(means):
            yield "results", row | details
        # Each scheme minus `random`, or else minus the first, paired by drop and by seed.
        schemes = self.study.experiments[point.experiment].schemes
        name = "random" if "random" in schemes else schemes[0]
        reference = self._points.get(_make_key(point.experiment, name, *point.values.values()))
        if reference and reference is not point:
            others, specs = self.compute_metrics(reference), list_metric_specs(point.scenario)
            differences = subtract_results(means, others, specs, point.drops.drop_count)
            for row in _iter_metric_rows(differences):
                yield "differences", {"reference": name} | row

    def _iter_curve_rows(self) -> Iterator[Row]:
        seen_curves = set()
        for point in self.points:
            experiment = self.study.experiments[point.experiment]
            curve = (point.experiment, point.scheme, *point.trainings.values())
            if experiment.learning_curves and point.trainings and curve not in seen_curves:
                seen_curves.add(curve)
                keys = {k: v for k, v in _get_keys(point).items() if k not in experiment.test_axes}
                for episode, reward in compute_window_rewards(point, _CURVE_WINDOW_COUNT).items():
                    yield keys | {"episode": episode} | asdict(reward.estimate())

    def _build_table(self, rows: Iterable[Row]) -> pd.DataFrame:
        table = pd.DataFrame(rows)
        axes = (key for x in self.study.experiments.values() for key in x.all_axes)
        keys = [key for key in dict.fromkeys(("experiment", "scheme", *axes)) if key in table]
        table = table[[*keys, *table.columns.drop(keys)]]
        return table.astype({"seed": "Int64"}) if "seed" in table else table


def _iter_metric_rows(quantities: Quantities) -> Iterator[Row]:
    return ({"metric": name} | asdict(x.estimate()) for name, x in quantities.items())


def _get_keys(point: Point) -> Row:
    values = {key: to_axis_value(value) for key, value in point.values.items()}
    return {"experiment": point.experiment, "scheme": point.scheme} | values


def _make_key(*parts: Any) -> tuple:
    return tuple(map(to_axis_value, parts))


class _PathLabels:
    """A report must not reveal absolute paths. Each becomes its file name, numbered if in use."""

    def __init__(self, study: Study) -> None:
        entries = [
            entry
            for experiment in study.experiments.values()
            for values in (experiment.schemes, *map(experiment.all_axes.get, _PATH_AXES))
            for entry in values or ()
        ]
        policies = (x for each in study.variants.values() for x in (each.policy, *each.policies))
        paths = dict.fromkeys(str(x) for x in (*entries, *policies) if Path(str(x)).is_absolute())
        counts = Counter(str(x) for x in dict.fromkeys(entries) if str(x) not in paths)
        self._labels: dict[str, str] = {}
        for path in paths:
            name = Path(path).name
            counts[name] += 1
            self._labels[path] = name if counts[name] == 1 else f"{name} ({counts[name]})"

    def label_study(self, study: Study) -> Study:
        def label_experiment(experiment: Experiment) -> Experiment:
            changes: dict[str, Any] = {"schemes": list(map(self._get_label, experiment.schemes))}
            for name, axes in (("axes", experiment.axes), ("test_axes", experiment.test_axes)):
                changes[name] = {key: list(map(self._get_label, x)) for key, x in axes.items()}
            return experiment.model_copy(update=changes)

        labels = {self.label_text(key): text for key, text in study.labels.items()}
        heading = study.heading.model_copy(update={"labels": labels})
        experiments = {name: label_experiment(x) for name, x in study.experiments.items()}
        return replace(study, heading=heading, experiments=experiments)

    def label_point(self, point: Point) -> Point:
        values = {key: self._get_label(value) for key, value in point.values.items()}
        return replace(point, scheme=self._get_label(point.scheme), values=values)

    def label_text(self, text: str) -> str:
        for path in sorted(self._labels, key=len, reverse=True):
            text = text.replace(path, self._labels[path])
        return text

    def _get_label(self, value: Any) -> Any:
        return self._labels.get(str(value), value)
