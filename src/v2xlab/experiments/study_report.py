"""From a study's result tables to its files and the tables that the command prints."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from v2xlab.config.scenario import Scenario
from v2xlab.evaluation.summary import list_result_specs
from v2xlab.experiments.config import Study
from v2xlab.experiments.papers.units import PAPER_UNIT_SPECS
from v2xlab.reporting.formats import format_estimate, format_setting_title, select_figure_specs
from v2xlab.reporting.study_figures import StudyAxis, plot_learning_curves, plot_results
from v2xlab.reporting.study_page import REDUCED_BUDGET, StudySection, render_images, render_study
from v2xlab.reporting.styles import Styles, assign_styles, use_plot_style
from v2xlab.reporting.tables import ReportTable, read_estimate, tabulate_constraints, tabulate_frame


class StudyReport(NamedTuple):
    files: dict[str, bytes]
    """By their paths relative to the output directory."""
    summary: list[ReportTable]
    """The tables that the command prints."""


def build_study_report(
    study: Study,
    tables: Mapping[str, pd.DataFrame],
    scenarios: Mapping[str, Sequence[Scenario]],
    *,
    notes: Mapping[str, Sequence[tuple[str, str]]],
    failures: Sequence[str],
    code_version: str,
    claims_summary: str = "",
) -> StudyReport:
    """Render a study's report. Nothing is written.

    Args:
        study: Its description, with absolute paths already replaced by file names.
        tables: The data, by the name of the CSV file. Empty tables are omitted.
        scenarios: The test scenarios of each experiment's finished points.
        notes: For each experiment, pairs of a scheme and a note on its results.
        failures: A message for each point that failed.
        code_version: The digest of the code that produced the results.
        claims_summary: The caption of the table `claims`, if there is one.
    """
    prefix = f"{REDUCED_BUDGET}. " * study.heading.reduced
    schemes = (scheme for experiment in study.experiments.values() for scheme in experiment.schemes)
    labels = {scheme: study.labels.get(scheme) or scheme for scheme in schemes}
    sections = {}
    with use_plot_style({"savefig.dpi": 300}):
        for name in filter(scenarios.get, study.experiments):
            experiment = _ExperimentReport(study, name, tables, scenarios[name], labels)
            sections[name] = StudySection(
                dict(experiment.tabulate(prefix)),
                {k: render_images(x, study.heading.reduced) for k, x in experiment.plot()},
                [(labels[scheme], note) for scheme, note in notes.get(name, ())],
            )
    claims = _tabulate_claims(prefix + claims_summary, tables) if "claims" in tables else None
    if study.heading.reduced:
        tables = {name: table.assign(budget="reduced") for name, table in tables.items()}
    files = render_study(
        tables, sections, claims, study=study, failures=failures, code_version=code_version
    )
    return StudyReport(files, [claims] if claims else [x.tables[k] for k, x in sections.items()])


class _ExperimentReport:
    """The tables and figures of one experiment. Each comes with the stem of its file name."""

    def __init__(
        self,
        study: Study,
        name: str,
        tables: Mapping[str, pd.DataFrame],
        scenarios: Sequence[Scenario],
        scheme_labels: dict[Any, str],
    ) -> None:
        self._name, self._experiment, self._labels = name, study.experiments[name], scheme_labels
        own = {key: x[x["experiment"] == name] for key, x in tables.items() if "experiment" in x}
        self._tables = {key: table for key, table in own.items() if len(table)}
        self._axes = [
            StudyAxis(key, study.labels.get(key) or format_setting_title(key), values)
            for key, values in self._experiment.all_axes.items()
        ]
        select_specs = list_result_specs if self._experiment.metrics else select_figure_specs
        specs = {metric: x for each in scenarios for metric, x in select_specs(each).items()}
        self._specs = {
            metric: replace(specs[metric], label=study.labels.get(metric) or specs[metric].label)
            for metric in self._experiment.metrics or specs
            if metric in specs
        }

    def tabulate(self, caption_prefix: str) -> Iterator[tuple[str, ReportTable]]:
        name, tables = self._name, self._tables
        title = f"{caption_prefix}{self._experiment.title or name}."
        keys = [("scheme", "Scheme", self._labels)]
        keys += [(axis.key, axis.title, axis.labels) for axis in self._axes]
        yield name, tabulate_frame(title, tables["results"], keys, self._specs)
        if (table := tables.get("differences")) is not None:
            caption = f"{title} Paired differences from {self._labels[table['reference'].iloc[0]]}."
            yield f"{name}.differences", tabulate_frame(caption, table, keys, self._specs)
        if (table := tables.get("paper_units")) is not None:
            caption = f"{title} In the paper's units."
            yield f"{name}.paper-units", tabulate_frame(caption, table, keys, PAPER_UNIT_SPECS)
        if "constraints" in tables and not self._axes:
            rows = (
                (self._labels[x["scheme"]] + f", seed {x['seed']}" * pd.notna(x["seed"]), x)
                for x in tables["constraints"].to_dict("records")
            )
            yield f"{name}.constraints", tabulate_constraints(f"{title} Constraints.", rows)

    def plot(self) -> Iterator[tuple[str, Figure]]:
        results = self._tables["results"]
        if "learning_curves" in self._tables:
            curves, styles = self._split_curves(self._tables["learning_curves"])
            yield f"{self._name}.curves", plot_learning_curves(curves, results, styles)
        figures = plot_results(results, self._axes, self._specs, assign_styles(self._labels))
        for number, figure in enumerate(figures, start=1):
            yield self._name if number == 1 else f"{self._name}.{number}", figure

    def _split_curves(self, table: pd.DataFrame) -> tuple[dict[Any, pd.DataFrame], Styles]:
        """A scheme that is trained at several points has a curve, and a style, for each."""
        axes = [x for x in self._axes if x.key in self._experiment.axes]
        curves, labels = {}, dict(self._labels)
        columns = ["scheme", *(axis.key for axis in axes)]
        for (scheme, *values), rows in table.groupby(columns, sort=False):
            key = (scheme, *values) if axes else scheme
            settings = (f"{x.title}: {x.labels[y]}" for x, y in zip(axes, values, strict=True))
            curves[key], labels[key] = rows, ", ".join([self._labels[scheme], *settings])
        return curves, assign_styles(labels)


def _tabulate_claims(caption: str, tables: Mapping[str, pd.DataFrame]) -> ReportTable:
    rows, estimates = [], []
    for x in tables["claims"].to_dict("records"):
        estimates.append(read_estimate(x))
        ours = f"{format_estimate(estimates[-1], 0 if abs(x['mean']) > 500 else 2)} {x['unit']}"
        ours = ours.strip() + (f" ({x['case']})" if x["case"] else "")
        rows.append([x["source"], x["claim"], x["paper"], ours, x["holds_if"], x["verdict"]])
    headers = ["Source", "Claim", "Paper", "Ours", "Holds if", "Verdict"]
    return ReportTable(caption, headers, rows, len(headers), estimates)
