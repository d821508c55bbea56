"""A comparison's schemes: their descriptions, and their results over training seeds."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from v2xlab.algorithms.registry import find_algorithm
from v2xlab.evaluation.jackknife import average_results, estimate_metrics
from v2xlab.evaluation.results import Evaluation
from v2xlab.experiments.evaluate import ResolvedPolicy
from v2xlab.policies.numpy_policy import PythonPolicy
from v2xlab.policies.registry import BUILTIN_POLICIES
from v2xlab.reporting.comparison_page import SchemeInfo
from v2xlab.reporting.ranking import Ranking
from v2xlab.training.pretrained import get_pretrained_directory, open_pretrained_run
from v2xlab.training.runs import Run


class SchemeResults:
    """An evaluation in which the runs of each algorithm count as one scheme.

    Attributes:
        schemes: What is known of each scheme, by name.
        ranking: Each scheme's means and paired differences, over test drops and training seeds.
        over_seeds: The means of each algorithm that was trained with several seeds.
        learned: The first run of each algorithm, pretrained or not, by its name in the evaluation.
    """

    def __init__(
        self,
        evaluation: Evaluation,
        sources: Mapping[str, Sequence[ResolvedPolicy]],
        runs: Mapping[str, Run],
    ) -> None:
        self.schemes: dict[str, SchemeInfo] = {}
        self.learned: dict[str, Run] = {}
        for result in evaluation.results:
            name, run = result.policy, runs.get(result.policy)
            source = run or sources[name][0]
            if isinstance(source, str) and source not in BUILTIN_POLICIES:
                source = open_pretrained_run(source, evaluation.scenario)
            algorithms = {x.run_config.algorithm for x in self.learned.values()}
            if isinstance(source, Run) and source.run_config.algorithm not in algorithms:
                self.learned[name] = source
            origin: Any = "trained here" if run else _find_origin(source)
            settings = run.run_config.settings.model_dump(mode="json") if run else {}
            info = SchemeInfo(origin, _get_description(source), result.view, settings, {})
            scheme = self.schemes.setdefault(run.run_config.algorithm if run else name, info)
            scheme.policies[name] = run.best_episode if run else None
        quantities = {
            name: average_results([evaluation.quantities[policy] for policy in x.policies])
            for name, x in self.schemes.items()
        }
        estimates = {name: estimate_metrics(x) for name, x in quantities.items()}
        self.over_seeds = {k: estimates[k] for k, x in self.schemes.items() if len(x.policies) > 1}
        subtract = replace(evaluation, quantities=quantities).difference
        self.ranking = Ranking(evaluation.scenario, estimates, subtract)

    def list_names(self, origin: str) -> list[str]:
        return [name for name, x in self.schemes.items() if x.origin == origin]


def _find_origin(source: ResolvedPolicy) -> str:
    if isinstance(source, Run):
        directory = get_pretrained_directory(source.run_config.algorithm, source.path.name)
        return "pretrained" if source.path == directory else "user-defined"
    return "baseline" if isinstance(source, str) else "user-defined"


def _get_description(source: ResolvedPolicy) -> str:
    if isinstance(source, str):
        return BUILTIN_POLICIES[source].description
    if isinstance(source, Run):
        return find_algorithm(source.run_config.algorithm).description
    code = source.decide.code if isinstance(source, PythonPolicy) else source
    docstring = inspect.cleandoc(getattr(code, "func", code).__doc__ or "")
    # A dataclass without a docstring has its signature in place of one.
    if not docstring or docstring.startswith(f"{type(code).__name__}("):
        return "A policy that was given to this comparison. It has no docstring."
    return " ".join(docstring.split("\n\n")[0].split())
