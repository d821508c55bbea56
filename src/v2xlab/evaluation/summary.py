"""From the measurements of one scheme, one for each training seed, to its results."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.envs.factory import get_env_spec, list_metric_specs
from v2xlab.envs.metrics import MetricSpec
from v2xlab.evaluation.accumulator import MetricAccumulator
from v2xlab.evaluation.jackknife import (
    NO_VERDICT,
    Estimate,
    Quantities,
    Quantity,
    average_results,
    average_seeds,
    estimate_metrics,
)
from v2xlab.policies.base import Policy

SIGNALLING, SCORE = "signalling_bits_per_slot", "normalised_score"
_MAX_EXACTLY_SCORED_LINKS = 4


@dataclass(frozen=True)
class Constraint:
    """One constraint of the priority paper's Eq. 6, checked on the means over drops."""

    name: str
    """`interference`, `v2i_rate` or `v2v_rate`."""
    subject: str
    """The class, uplink or link. Of the uplinks and links, it is the one with the least margin."""
    unit: str
    """The unit of `margin`."""
    margin: Estimate
    """The limit minus the interference, or the rate minus that under `random`."""
    verdict: str
    """`holds`, `fails` or `too close to call`, by the margin's interval, or else `no verdict`."""


def _check_constraints(
    scenario: Scenario,
    metrics: Quantities,
    accumulators: Sequence[MetricAccumulator],
    random: MetricAccumulator,
) -> list[Constraint]:
    """Return the constraints of one scheme, given its `metrics` and its sums for each seed."""
    constraints = []
    for name, members in scenario.priority.items():
        level = metrics[f"{name}_interference_dbm"].estimate()
        limit_dbm = members.max_interference_dbm
        mean, low, high = (limit_dbm - x for x in (level.mean, level.high, level.low))
        margin = Estimate(mean, low, high, level.covers_training_seeds)
        constraints.append(_classify_margin("interference", name, "dB", margin))
    band_count, link_count = scenario.spectrum.bands, scenario.links.count
    for name, role, count in (("v2i_rate", "uplink", band_count), ("v2v_rate", "link", link_count)):
        metric, margins = f"{name}_mbps", []
        for index in range(count):
            rate = average_seeds([x.compute_mean(metric, index) for x in accumulators])
            margins.append((rate - random.compute_mean(metric, index)).estimate())
        # One clear failure decides; otherwise the least certain margin does.
        worst = min(margins, key=lambda x: (x.high > 0, x.low))
        constraints.append(_classify_margin(name, f"{role} {margins.index(worst)}", "Mbps", worst))
    return constraints


def _classify_margin(name: str, subject: str, unit: str, margin: Estimate) -> Constraint:
    verdict = "holds" if margin.low > 0 else "fails" if margin.high <= 0 else "too close to call"
    return Constraint(name, subject, unit, margin, verdict if margin.is_bounded else NO_VERDICT)


@dataclass(frozen=True, eq=False)
class PolicyMeasurement:
    """One policy on one set of drops. It does not depend on the policies measured beside it."""

    accumulator: MetricAccumulator
    view: str
    signalling_bits: float
    notes: list[str] = field(default_factory=list)
    policy: Policy | None = None
    """The policy as it was simulated, after any adaptation. A stored measurement lacks it."""


@dataclass(frozen=True)
class PolicyResult:
    """The results of one scheme."""

    policy: str
    """Its name."""
    view: str
    """Its observation level."""
    metrics: dict[str, Estimate]
    """The estimates, by metric."""
    constraints: list[Constraint] = field(default_factory=list)
    """Empty unless the scenario has priority classes."""
    notes: list[str] = field(default_factory=list)
    """Where trained weights were used outside their training, and whether a goal is met."""
    by_distance: list[dict[str, Any]] = field(default_factory=list)
    """For metrics with distance bins: the estimate in each bin that has data."""


def list_result_specs(scenario: Scenario) -> dict[str, MetricSpec]:
    """Return the spec of every metric that a `PolicyResult` on `scenario` has, in its order."""
    specs = {name: x for name, x in list_metric_specs(scenario).items() if x.is_reported}
    if reserved := specs.keys() & {SIGNALLING, SCORE, "policy", "seed_index", "drop"}:
        raise InputError(f"plugins.metric = '{min(reserved)}' repeats the name of another column.")
    if "link_budget" in get_env_spec(scenario).capabilities:
        specs[SIGNALLING] = MetricSpec("Signalling", "bits/slot", "constant", digits=0)
    if scenario.reward.scored:
        specs[SCORE] = MetricSpec("Normalised score", estimator="constant", higher_is_better=True)
    return specs


def list_reference_policies(scenario: Scenario) -> list[str]:
    """Return the built-in policies that constraints and scores need on the same drops.

    The first is `random`, which scores 0. The second, if any, is the search that scores 1.
    """
    if scenario.reward.scored:
        is_small = scenario.links.count <= _MAX_EXACTLY_SCORED_LINKS
        return ["random", "optimum" if is_small else "greedy"]
    return ["random"] if scenario.priority else []


def summarise_scheme(
    scenario: Scenario,
    name: str,
    measurements: Sequence[PolicyMeasurement],
    references: Mapping[str, PolicyMeasurement],
) -> tuple[PolicyResult, Quantities]:
    """Estimate one scheme's metrics over drops and training seeds.

    Args:
        scenario: The settings.
        name: The name of the scheme.
        measurements: One for each training seed, all on the same drops.
        references: The measurements of `list_reference_policies(scenario)` on those drops.

    Returns:
        The result, and its metrics in the form from which further intervals are computed.
    """
    specs, accumulators = list_result_specs(scenario), [x.accumulator for x in measurements]
    bounds = [references[x].accumulator for x in list_reference_policies(scenario)]

    def compute_seed_metrics(measurement: PolicyMeasurement) -> Quantities:
        metrics = measurement.accumulator.compute_metrics(*bounds[:1])
        if SIGNALLING in specs:
            metrics[SIGNALLING] = Quantity(measurement.signalling_bits)
        if SCORE in specs:
            metrics[SCORE] = _compute_score(measurement.accumulator, *bounds)
        return metrics

    metrics = average_results([compute_seed_metrics(x) for x in measurements])
    by_distance = [
        {"metric": metric, "from_m": from_m, "to_m": to_m} | asdict(mean.estimate())
        for metric, spec in specs.items()
        for index, (from_m, to_m) in enumerate(itertools.pairwise(spec.distance_edges_m))
        for mean in [average_seeds([x.compute_mean(metric, index) for x in accumulators])]
        if not math.isnan(mean.value)
    ]
    notes = [note for x in measurements for note in x.notes] + [
        f"{metric} is undefined: it lies outside histogram_range={spec.histogram_range}, or fewer "
        "than 2 drops have samples."
        for metric, spec in specs.items()
        if spec.estimator == "quantile" and math.isnan(metrics[metric].value)
    ]
    result = PolicyResult(
        name,
        measurements[0].view,
        estimate_metrics(metrics),
        _check_constraints(scenario, metrics, accumulators, bounds[0]) if scenario.priority else [],
        list(dict.fromkeys(notes)),
        by_distance,
    )
    return result, metrics


def _compute_score(
    own: MetricAccumulator, lower: MetricAccumulator, upper: MetricAccumulator
) -> Quantity:
    """Return the reward on the scale on which the policy `lower` is 0 and `upper` is 1."""
    if own in (lower, upper):
        return Quantity(float(own is upper))
    reward, zero, one = (x.compute_mean("objective") for x in (own, lower, upper))
    return (reward - zero) / (one - zero) if one.value != zero.value else Quantity(math.nan)
