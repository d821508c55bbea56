"""The expansion of a study into points and jobs. It finds every input error before any job runs."""

import functools
import itertools
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from v2xlab.algorithms.registry import find_algorithm, list_algorithm_names
from v2xlab.config.applicability import find_unused_settings
from v2xlab.config.loading import PRESETS, resolve_scenario
from v2xlab.config.scenario import Scenario
from v2xlab.config.section import suggest_key
from v2xlab.core.errors import InputError, suggest_name
from v2xlab.core.importing import import_user_module, is_import_path
from v2xlab.core.registry import list_plugin_names
from v2xlab.evaluation.summary import list_result_specs
from v2xlab.experiments.config import Experiment, Study, Variant
from v2xlab.experiments.job_graph import JobGraph, JobSource
from v2xlab.experiments.jobs import DropSet, EvaluationJob, TrainingJob
from v2xlab.policies.registry import BUILTIN_POLICIES
from v2xlab.training.api import make_run_config, select_algorithm_overrides, split_overrides
from v2xlab.training.policy_sources import get_policy, require_unambiguous
from v2xlab.training.pretrained import PRETRAINED_SUFFIX, list_pretrained_algorithms
from v2xlab.training.runs import TRAIN_PREFIX
from v2xlab.training.warm_start import START_FROM_PRETRAINED

MAX_JOBS = 20_000
_SPLIT_KEY, _UNSEEN_DROPS, _TRAINING_DROPS = "judged_on", "unseen-drops", "training-drops"


@dataclass(frozen=True)
class Point:
    """One scheme at one value of each axis."""

    experiment: str
    scheme: str
    values: dict[str, Any]
    """By axis key."""
    evaluations: dict[int | None, EvaluationJob] = field(default_factory=dict)
    """By training seed. The only key is None if the result does not depend on that seed."""
    trainings: dict[int | None, TrainingJob] = field(default_factory=dict)
    """By training seed. It is empty unless the study trains the scheme."""

    @property
    def drops(self) -> DropSet:
        """The test drops of the first seed."""
        return next(iter(self.evaluations.values())).drops

    @property
    def scenario(self) -> Scenario:
        """The scenario that the scheme is tested on."""
        return self.drops.scenario

    def __str__(self) -> str:
        values = (f"{key} = {json.dumps(x, default=str)}" for key, x in self.values.items())
        return ", ".join([f"'{self.scheme}' in {self.experiment}", *values])


class Plan(JobGraph):
    """The jobs of a study, and the `points` that share them."""

    def __init__(self, study: Study, out: Path, tensorboard: bool = False) -> None:
        super().__init__(out, tensorboard)
        self.study = study
        experiments, algorithms = study.experiments.values(), list_algorithm_names()
        policies = {study.get_variant(name).policy for x in experiments for name in x.schemes}
        self._algorithms = policies & set(algorithms)
        self._pretrained = {x + PRETRAINED_SUFFIX: x for x in list_pretrained_algorithms()}
        self._names = [*study.variants, *BUILTIN_POLICIES, *algorithms, *self._pretrained]
        self._get_policy = functools.cache(get_policy)
        self._unused_settings: dict[tuple, str | None] = {}  # None marks a setting as used.
        job_count = len(study.heading.seeds) * sum(
            len(x.schemes) * math.prod(map(len, x.all_axes.values())) for x in experiments
        )
        if job_count > MAX_JOBS:
            raise InputError(
                f"This study's schemes, axes and seeds make {job_count:,} jobs; the limit is "
                f"{MAX_JOBS:,}."
            )
        self.points = [x for name in study.experiments for x in self._add_experiment(name)]
        if message := next(filter(None, self._unused_settings.values()), None):
            raise InputError(message)
        names = [x for point in self.points for x in (point.scheme, *point.values)]
        names, metric_plugins = names + _list_metrics(self.points), list_plugin_names("metric")
        for key in sorted(study.labels.keys() - {*names, *self._names, *metric_plugins}):
            hint = suggest_name(key, dict.fromkeys(names))
            raise InputError(f"labels: '{key}' is not an axis, a scheme or a metric. {hint}")

    def _add_experiment(self, name: str) -> list[Point]:
        experiment = self.study.experiments[name]
        axes, points = experiment.all_axes, []
        for key in (*axes, *experiment.test):
            if key.startswith(TRAIN_PREFIX) and key not in experiment.axes:
                raise InputError(f"'{key}' affects training, so it belongs under 'set' or 'axes'.")
        for scheme, *values in itertools.product(experiment.schemes, *axes.values()):
            points.append(Point(name, scheme, dict(zip(axes, values, strict=True))))
            try:
                self._add_point(points[-1], experiment, self.study.get_variant(scheme))
            except InputError as error:
                raise InputError(f"{points[-1]}: {error}") from None
        known_metrics = _list_metrics(points)
        for metric in (x for x in experiment.metrics if x not in known_metrics):
            hint = suggest_name(metric, dict.fromkeys(known_metrics + list_plugin_names("metric")))
            raise InputError(
                f"'{metric}' is not a metric of {name}. {hint} For your own, add --plugin FILE.py."
            )
        return points

    def _add_point(self, point: Point, experiment: Experiment, variant: Variant) -> None:
        heading, is_trained = self.study.heading, variant.policy in self._algorithms
        if variant.policies and len(variant.policies) != len(heading.seeds):
            raise InputError(
                f"policies has {len(variant.policies)} entries and the study has "
                f"{len(heading.seeds)} training seeds. Results are paired by seed, so set "
                f"seeds = {len(variant.policies)}, or give one policy for each seed."
            )
        training_scenario, scenario, train_values, layout_count = self._resolve_settings(
            point, experiment, variant
        )
        is_seeded = bool(is_trained or layout_count or variant.policies)
        for index, seed in enumerate(heading.seeds if is_seeded else heading.seeds[:1]):
            name = variant.policy or variant.policies[index]
            source: JobSource
            if is_trained:
                overrides = select_algorithm_overrides(name, train_values, self._algorithms)
                config = make_run_config(name, training_scenario, overrides, seed, None)
                if layout_count and not config.settings.fixed_layout_count:
                    raise InputError(f"{name} cannot be trained on recurring drops.")
                source = point.trainings[seed] = self.add_training(config)
            else:
                source = self._resolve_policy(name)
            training_drops = (seed, layout_count) if layout_count else None
            drops = DropSet(scenario, experiment.drops, heading.test_seed, training_drops)
            job = self.add_evaluation(name, source, drops)
            point.evaluations[seed if is_seeded else None] = job

    def _resolve_settings(
        self, point: Point, experiment: Experiment, variant: Variant
    ) -> tuple[Scenario, Scenario, dict[str, Any], int | None]:
        """Return the training and test scenarios, the `train.*` settings and the layout count."""
        for key in sorted(variant.set.keys() & {*point.values, *experiment.test}):
            raise InputError(f"The variant sets '{key}', which the experiment changes too.")
        changes, train_values = split_overrides(
            experiment.set | variant.set | {key: point.values[key] for key in experiment.axes}
        )
        test_changes = experiment.test | {key: point.values[key] for key in experiment.test_axes}
        split = test_changes.pop(_SPLIT_KEY, _UNSEEN_DROPS)
        directory = self.study.directory
        source = name if (name := experiment.scenario) in PRESETS else directory / name
        training_scenario, training_keys = resolve_scenario(source, changes, directory)
        scenario, test_keys = resolve_scenario(source, changes | test_changes, directory)
        layout_count = _get_layout_count(split, train_values)

        def record_usage(keys: Iterable[str], messages: dict[str, str]) -> None:
            """A setting is an error only if it has no effect at any point, as along an axis."""
            for key in keys:
                # Experiments that inherit a value from the top of the study share its entry.
                value = (experiment.set | variant.set | experiment.test).get(key)
                entry = key, id(experiment) if key in experiment.all_axes else repr(value)
                self._unused_settings.setdefault(entry, messages.get(key))
                if key not in messages:
                    self._unused_settings[entry] = None

        record_usage(test_keys, find_unused_settings(scenario))
        unused_names = [x for x in train_values if not (layout_count and x == "drops")]
        if variant.policy in self._algorithms:
            record_usage(training_keys, find_unused_settings(training_scenario))
            unused_names = []
        record_usage([TRAIN_PREFIX + x for x in train_values], _describe_unused(unused_names))

        if train_values.get("start_from") not in (None, "", START_FROM_PRETRAINED):
            train_values["start_from"] = directory / str(train_values["start_from"])
        return training_scenario, _enable_metrics(scenario, experiment), train_values, layout_count

    def _resolve_policy(self, name: str) -> JobSource:
        directory = self.study.directory
        if name in self._pretrained or name in BUILTIN_POLICIES:
            require_unambiguous(name, directory)
            return self._pretrained.get(name, name)
        if is_import_path(name):
            module_name = name.rpartition(":")[0]
            if module_name not in self.modules:
                self.modules[module_name] = import_user_module(module_name, directory)
            return self._get_policy(self.modules[module_name], name)
        if not os.path.exists(directory / name):  # noqa: PTH110 (it does not raise on any name)
            hint = "" if name in self._names else suggest_name(name, self._names)
            raise InputError(f"'{name}' is neither a built-in policy nor a run directory. {hint}")
        return directory / name


def _list_metrics(points: list[Point]) -> list[str]:
    return list(dict.fromkeys(name for x in points for name in list_result_specs(x.scenario)))


def _enable_metrics(scenario: Scenario, experiment: Experiment) -> Scenario:
    """Return `scenario` with the registered metric plugins that `experiment.metrics` names."""
    available = set(list_plugin_names("metric")) - list_result_specs(scenario).keys()
    names = (*scenario.plugins.metric, *(x for x in experiment.metrics if x in available))
    plugins = scenario.plugins.model_copy(update={"metric": names})
    return scenario.model_copy(update={"plugins": plugins})


def _get_layout_count(split: Any, train_values: dict[str, Any]) -> int | None:
    """Return the number of training drops to evaluate on, or None for unseen drops."""
    if split not in (_UNSEEN_DROPS, _TRAINING_DROPS):
        hint = suggest_name(str(split), (_UNSEEN_DROPS, _TRAINING_DROPS))
        raise InputError(f"{_SPLIT_KEY} = {split!r} is unknown. {hint}")
    if split == _UNSEEN_DROPS:
        return None
    count = train_values.get("drops")
    if type(count) is not int or count < 1:
        raise InputError(f"{_SPLIT_KEY} = '{split}' needs a count in train.drops, such as 1.")
    return count


def _describe_unused(names: list[str]) -> dict[str, str]:
    """Return, by key, why each `train.<name>` has no effect on a scheme that is not trained."""
    algorithms = map(find_algorithm, list_algorithm_names())
    known = dict.fromkeys(key for x in algorithms for key in x.settings_class.model_fields)
    return {
        TRAIN_PREFIX + name: f"{TRAIN_PREFIX}{name} has no effect, because no scheme that it "
        "applies to is trained. Name an algorithm in schemes."
        + ("" if name in known else f" {suggest_key(name, known, TRAIN_PREFIX)}")
        for name in names
    }
