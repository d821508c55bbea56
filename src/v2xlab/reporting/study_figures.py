"""A study's figures: metrics along its axes, and learning curves."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from v2xlab.reporting.formats import REWARD, Specs, format_axis_value, to_axis_value
from v2xlab.reporting.layout import create_figure
from v2xlab.reporting.styles import SILENT, Styles, draw_band, draw_error_bars

_ROW_HEIGHT_IN = 2.25
_MAX_ROWS, _MAX_TICKS = 4, 24


@dataclass(frozen=True)
class StudyAxis:
    """A setting that an experiment varies."""

    key: str
    """Its column in the result tables."""
    title: str
    """Its display label, with the unit."""
    values: list[Any]
    """Its values, as the study lists them."""

    @property
    def labels(self) -> dict[Any, str]:
        """The text of each value, by its form in the result tables."""
        return {to_axis_value(x): format_axis_value(x) for x in self.values}


def plot_results(
    table: pd.DataFrame, axes: list[StudyAxis], specs: Specs, styles: Styles
) -> Iterator[Figure]:
    """Yield figures with a panel for each metric, and a line for each scheme along `axes[0]`.

    Each combination of the other axes' values has its own panels. Without axes, each scheme is a
    row of the panel.
    """
    if not specs:  # Every point that has the requested metrics has failed.
        return
    facets = list(itertools.product(*([(x, value) for value in x.labels] for x in axes[1:])))
    column_count = 3 if axes and len(specs) % 3 == 0 else min(len(specs), 2)
    facets_per_figure = max(_MAX_ROWS // math.ceil(len(specs) / column_count), 1)
    height_in = _ROW_HEIGHT_IN if axes else 0.9 + 0.28 * table["scheme"].nunique()
    for start in range(0, len(facets), facets_per_figure):
        shown = list(itertools.product(facets[start : start + facets_per_figure], specs.items()))
        figure, panels = create_figure(len(shown), height_in, column_count)
        for panel, (facet, (metric, spec)) in zip(panels, shown, strict=True):
            rows = table[table["metric"] == metric]
            for axis, value in facet:
                rows = rows[rows[axis.key] == value]
            if metric != "v2i_sum_rate_mbps":
                rows = rows[rows["scheme"] != SILENT]
            if axes:
                _draw_lines(panel, rows, axes[0], styles)
                panel.set_ylabel(spec.title)
            else:
                _draw_scheme_rows(panel, rows, styles, spec.title)
            panel.set_title("; ".join(f"{x.title}: {x.labels[value]}" for x, value in facet))
        yield figure


def plot_learning_curves(
    curves: Mapping[Any, pd.DataFrame], results: pd.DataFrame, styles: Styles
) -> Figure:
    """Return the training reward of each of `curves`, whose keys are those of `styles`.

    A scheme that is not trained is a horizontal line, if it has exactly one row in `results`.
    """
    figure, (panel,) = create_figure(1, 1.4 * _ROW_HEIGHT_IN)
    for key, rows in curves.items():
        draw_band(panel, rows["episode"], rows, styles[key])
        results = results[~results["scheme"].isin(rows["scheme"])]
    rewards = results[results["metric"] == REWARD].drop_duplicates("scheme", keep=False)
    for scheme, reward in zip(rewards["scheme"], rewards["mean"], strict=True):
        line = panel.axhline(reward, **styles[scheme])
        line.set(marker="", label=f"{line.get_label()}, on test drops")
    panel.set(xlabel="Training episode", ylabel="Reward per slot")
    return figure


def _draw_scheme_rows(panel: Axes, rows: pd.DataFrame, styles: Styles, title: str) -> None:
    labels = [textwrap.fill(styles[x]["label"], 26, max_lines=2) for x in rows["scheme"]]
    for index, scheme in enumerate(rows["scheme"]):
        style = styles[scheme] | {"linestyle": "none", "label": ""}
        draw_error_bars(panel, [index], rows.iloc[[index]], style, is_vertical=False)
    panel.set_yticks(range(len(rows)), labels)
    panel.locator_params("x", nbins=4)
    panel.set(xlabel=title, ylim=(max(len(rows), 1) - 0.5, -0.5))


def _draw_lines(panel: Axes, rows: pd.DataFrame, axis: StudyAxis, styles: Styles) -> None:
    values, positions = axis.values, _compute_positions(axis.values)
    rows = rows.assign(position=rows[axis.key].map(dict(zip(axis.labels, positions, strict=True))))
    is_categorical = all(isinstance(value, str) for value in values)
    # A small offset between the schemes keeps their error bars apart.
    count = max(rows["scheme"].nunique(), 1)
    offset = min(0.08, 0.7 / count) if is_categorical else 0.004 * np.ptp(positions)
    for index, (scheme, own) in enumerate(rows.groupby("scheme", sort=False)):
        own = own.sort_values("position")
        style = styles[scheme] | ({"linestyle": "none"} if is_categorical else {})
        draw_error_bars(panel, own["position"] + offset * (index - (count - 1) / 2), own, style)
    step = math.ceil(len(values) / _MAX_TICKS)
    panel.set_xticks(positions[::step], [_format_tick(value) for value in values[::step]])
    panel.set_xlabel(axis.title)
    if is_categorical:
        panel.set_xlim(-0.5, len(values) - 0.5)


def _compute_positions(values: list[Any]) -> list[float]:
    """Numbers are to scale, with words to their left, unless they span two decades."""
    numbers = [x for x in values if type(x) in (int, float)]
    words = [x for x in values if isinstance(x, str)]
    positive = [x for x in numbers if x > 0] or [1]
    is_linear = len(numbers) > 1 and max(positive) < 100 * min(positive)
    if not is_linear or len(numbers + words) < len(values):
        return list(range(len(values)))
    step = 1.5 * (max(numbers) - min(numbers)) / (len(numbers) - 1)
    return [min(numbers) - step * (1 + words.index(x)) if x in words else x for x in values]


def _format_tick(value: Any) -> str:
    if type(value) in (int, float) and abs(value) >= 1e4 and float(f"{value:.0e}") == value:
        return f"{value:.0e}".replace("e+0", "e").replace("e+", "e")
    return format_axis_value(value)
