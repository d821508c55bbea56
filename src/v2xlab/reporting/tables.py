"""Tables of text, which the terminal, the HTML reports and the LaTeX files all show."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from v2xlab.envs.factory import get_env_spec
from v2xlab.evaluation.jackknife import Estimate, Estimates
from v2xlab.evaluation.results import Evaluation
from v2xlab.evaluation.summary import Constraint
from v2xlab.reporting.formats import Specs, describe_intervals, format_estimate, list_shown_groups
from v2xlab.reporting.ranking import select_ranking_metrics

if TYPE_CHECKING:
    import pandas as pd  # It is slow to import, and `v2xlab evaluate` does not need it.

_CONSTRAINT_TITLES = {
    "interference": "Interference at {} under its limit",
    "v2i_rate": "Every V2I rate above random's",
    "v2v_rate": "Every V2V rate above random's",
}


@dataclass(frozen=True)
class ReportTable:
    """A table whose cells are formatted, but not escaped for any output format."""

    caption: str
    """One or more sentences that say what it holds."""
    headers: list[str]
    """The title of each column."""
    rows: list[list[str]]
    """The cells, indexed `[row][column]`."""
    text_column_count: int = 1
    """The number of leading columns that hold text and are aligned to the left."""
    estimates: Sequence[Estimate] = ()
    """The estimates that the cells show."""

    @property
    def legend(self) -> str:
        """What the intervals cover. It is empty for a table without estimates."""
        return describe_intervals(self.estimates) if self.estimates else ""


def tabulate_estimates(
    caption: str,
    key_headers: Sequence[str],
    rows: Iterable[tuple[Sequence[str], Estimates]],
    specs: Specs,
    *,
    is_difference: bool = False,
) -> ReportTable:
    """Return a table with a column for each metric.

    Args:
        caption: What the table holds.
        key_headers: The titles of the columns of text that identify a row.
        rows: For each row, the cells of those columns and the estimates by metric.
        specs: The metrics to show. A row that lacks one shows `-`.
        is_difference: Whether the estimates are paired differences. They then have a sign, and
            metrics that cannot be paired are omitted.
    """
    if is_difference:
        paired = {name: x for name, x in specs.items() if x.is_paired}
        specs = {name: replace(x, unit="dB") if x.is_db else x for name, x in paired.items()}
    cells, shown = [], []
    for keys, estimates in rows:
        cells.append(list(keys))
        for name, spec in specs.items():
            if (estimate := estimates.get(name)) is None:
                cells[-1].append("-")
            elif spec.estimator == "constant" and estimate.low == estimate.high:
                cells[-1].append(f"{estimate.mean:.{spec.digits}f}")
            else:
                cells[-1].append(format_estimate(estimate, spec.digits, "+" * is_difference))
                shown.append(estimate)
    headers = [*key_headers, *(x.title for x in specs.values())]
    return ReportTable(caption, headers, cells, len(key_headers), shown)


def tabulate_constraints(caption: str, rows: Iterable[tuple[str, Mapping]]) -> ReportTable:
    """Return the verdict and margin of each constraint, from scheme labels and result rows."""
    cells: dict[str, dict[str, str]] = {}
    margins = []
    for scheme, x in rows:
        margins.append(read_estimate(x))
        margin = format_estimate(margins[-1], 1 if x["unit"] == "dB" else 2, "+")
        subject = "" if x["constraint"] == "interference" else f", {x['subject']}"
        title = _CONSTRAINT_TITLES[x["constraint"]].format(x["subject"])
        cells.setdefault(scheme, {})[title] = f"{x['verdict']}: {margin} {x['unit']}{subject}"
    titles = dict.fromkeys(title for row in cells.values() for title in row)
    table = [[scheme, *(row.get(x, "-") for x in titles)] for scheme, row in cells.items()]
    return ReportTable(caption, ["Scheme", *titles], table, 1, margins)


def read_estimate(row: Mapping[Any, Any]) -> Estimate:
    """Return the `Estimate` in a row of a result table."""
    return Estimate(*(row[x.name] for x in fields(Estimate)))


def to_constraint_row(constraint: Constraint) -> dict[str, Any]:
    """Return the columns of `constraints.csv` that follow those that identify a scheme."""
    row = {"constraint": constraint.name, "subject": constraint.subject, "unit": constraint.unit}
    return row | asdict(constraint.margin) | {"verdict": constraint.verdict}


def list_constraint_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return the rows of a comparison's `constraints.csv`."""
    results = evaluation.results
    return [{"policy": x.policy} | to_constraint_row(y) for x in results for y in x.constraints]


def tabulate_frame(
    caption: str, table: "pd.DataFrame", keys: Sequence[tuple[str, str, Mapping]], specs: Specs
) -> ReportTable:
    """Pivot a result table, which has a row for each metric, to a column for each of `specs`.

    Args:
        caption: What the table holds.
        table: The estimates. With a column `reference`, they are paired differences.
        keys: For each column that identifies a row: its name, its title and its values' labels.
        specs: The metrics to show. Those that `table` lacks are omitted.
    """
    rows: dict[tuple, Estimates] = {}
    for x in table.to_dict("records"):
        rows.setdefault(tuple(x[key] for key, *_ in keys), {})[x["metric"]] = read_estimate(x)
    return tabulate_estimates(
        caption,
        [title for _, title, _ in keys],
        (([key[2].get(x, x) for key, x in zip(keys, k, strict=True)], v) for k, v in rows.items()),
        {name: spec for name, spec in specs.items() if name in set(table["metric"])},
        is_difference="reference" in table,
    )


def tabulate_evaluation(
    evaluation: Evaluation, over_seeds: Mapping[str, Estimates], *, is_compact: bool = False
) -> dict[str, list[ReportTable]]:
    """Return the tables under the keys `results`, `classes` and `distance`.

    Args:
        evaluation: The results.
        over_seeds: Each algorithm's means over its training seeds. It may be empty.
        is_compact: Whether to show only the columns that fit a terminal: the headline and ranking
            metrics in place of the task's table metrics, and no upper quantiles.
    """
    results, reference = evaluation.results, evaluation.reference
    scenario, env_spec = evaluation.scenario, get_env_spec(evaluation.scenario)
    compact = (*env_spec.headline_metrics, *select_ranking_metrics(scenario))
    names = [*(compact if is_compact else env_spec.table_metrics), *scenario.plugins.metric]
    names += [name for name, spec in evaluation.specs.items() if spec.estimator == "constant"]
    specs = {name: evaluation.specs[name] for name in names if name in evaluation.specs}
    caption = f"{scenario.name}, {evaluation.drops:,} test drops: mean [95 % interval]"
    rows = [([x.policy, x.view], x.metrics) for x in results]
    tables = [tabulate_estimates(caption, ["Scheme", "Observation"], rows, specs)]
    if rows := [([name], estimates) for name, estimates in over_seeds.items()]:
        tables.append(tabulate_estimates("Over training seeds", ["Algorithm"], rows, specs))
    others = [x.policy for x in results if x.policy != reference]
    if rows := [([name], evaluation.difference(name)) for name in others]:
        caption = f"Paired difference from {reference}"
        tables.append(tabulate_estimates(caption, ["Scheme"], rows, specs, is_difference=True))
    return {
        "results": tables,
        "classes": list(_tabulate_classes(evaluation, is_compact)),
        "distance": list(_tabulate_distances(evaluation)),
    }


def _tabulate_classes(evaluation: Evaluation, is_compact: bool) -> Iterator[ReportTable]:
    for group in list_shown_groups(evaluation.scenario):
        specs = {
            name: spec
            for name, spec in evaluation.specs.items()
            if name.startswith(f"{group}_")
            and not (is_compact and (spec.quantile > 0.5 or (spec.tail and not spec.is_db)))
        }
        rows = (([x.policy], x.metrics) for x in evaluation.results)
        yield tabulate_estimates(f"The {group} links", ["Scheme"], rows, specs)
    if constraints := list_constraint_rows(evaluation):
        yield tabulate_constraints("Constraints", ((x["policy"], x) for x in constraints))


def _tabulate_distances(evaluation: Evaluation) -> Iterator[ReportTable]:
    metrics: dict[str, dict[tuple[int, int], Estimates]] = {}
    for result in evaluation.results:
        for x in result.by_distance:
            bins = metrics.setdefault(x["metric"], {})
            bins.setdefault((x["from_m"], x["to_m"]), {})[result.policy] = read_estimate(x)
    for metric, bins in metrics.items():
        spec = evaluation.specs[metric]
        columns = {x.policy: replace(spec, label=x.policy, unit="") for x in evaluation.results}
        rows = ((["{}-{}".format(*edges_m)], bins[edges_m]) for edges_m in sorted(bins))
        yield tabulate_estimates(f"{spec.title} by distance", ["Distance (m)"], rows, columns)
