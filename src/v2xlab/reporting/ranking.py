"""The order of a comparison's schemes. A lead counts only if its paired interval excludes zero."""

import functools
from collections.abc import Callable, Iterable, Mapping

from v2xlab.config.scenario import Scenario
from v2xlab.envs.factory import get_env_spec
from v2xlab.evaluation.jackknife import Estimates
from v2xlab.evaluation.summary import list_result_specs
from v2xlab.reporting.formats import REWARD


def select_ranking_metrics(scenario: Scenario) -> tuple[str, ...]:
    """Return the metrics that the scenario aims at. A later one decides ties in an earlier one."""
    env_spec = get_env_spec(scenario)
    if REWARD not in env_spec.table_metrics:
        return env_spec.headline_metrics
    return env_spec.headline_metrics[::-1] if scenario.has_delivery_goal else (REWARD,)


class Ranking:
    """The criterion of a scenario, applied to the results on it.

    Attributes:
        estimates: The results, by scheme.
        subtract: Returns the first scheme minus the second, paired by drop.
        specs: The deciding metrics. A later one decides ties in an earlier one.
        goal: A numerical `goal.delivery`, or None. Between two schemes whose means both reach it,
            the delivery probability does not decide.
    """

    TOLERANCE = 0.01
    """Below the goal, a later metric decides only if the means of the first, a probability, differ
    by less than this. A wide interval alone does not show that two schemes are equal."""

    def __init__(
        self,
        scenario: Scenario,
        estimates: Mapping[str, Estimates],
        subtract: Callable[[str, str], Estimates],
    ) -> None:
        self.estimates, self.subtract = estimates, functools.cache(subtract)
        specs, goal = list_result_specs(scenario), scenario.goal.delivery
        self.specs = {name: specs[name] for name in select_ranking_metrics(scenario)}
        has_goal = "delivery_probability" in self.specs and not isinstance(goal, str)
        self.goal = float(goal) if has_goal else None

    def rank_schemes(self, names: Iterable[str]) -> dict[str, int]:
        """Return each scheme's rank, from the best.

        Schemes are ordered by the mean of the first metric, but never before one that leads them.
        A scheme has the rank of the one before it, unless the first scheme of that rank leads it.
        """
        metric, spec = next(iter(self.specs.items()))
        sign = -1 if spec.higher_is_better else 1
        remaining = sorted(names, key=lambda name: sign * self.estimates[name][metric].mean)
        ranks: dict[str, int] = {}
        head = None
        while remaining:
            candidates = (x for x in remaining if not any(self.find_lead(y, x) for y in remaining))
            remaining.remove(name := next(candidates, remaining[0]))
            head = name if head is None or self.find_lead(head, name) else head
            ranks[name] = ranks.get(head, len(ranks) + 1)
        return ranks

    def find_lead(self, first: str, second: str) -> str:
        """Return the metric by which `first` leads `second`, or an empty string if it does not."""
        metrics, differences = list(self.specs), self.subtract(first, second)
        means = [self.estimates[x][metrics[0]].mean for x in (first, second)]
        if self.goal and min(means) >= self.goal:
            metrics = metrics[1:]
        elif abs(means[0] - means[1]) >= self.TOLERANCE:
            metrics = metrics[:1]
        for metric in metrics:
            is_higher, is_lower = differences[metric].low > 0, differences[metric].high < 0
            if is_higher or is_lower:
                return metric if is_higher == self.specs[metric].higher_is_better else ""
        return ""
