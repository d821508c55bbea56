"""A comparison's figures. Each is drawn if the table that it needs is present."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from v2xlab.config.scenario import Scenario
from v2xlab.envs.factory import get_env_spec
from v2xlab.envs.metrics import MetricSpec
from v2xlab.evaluation.summary import list_result_specs
from v2xlab.reporting.formats import REWARD, Specs, list_shown_groups, select_figure_specs
from v2xlab.reporting.layout import create_figure
from v2xlab.reporting.study_figures import plot_results
from v2xlab.reporting.styles import SILENT, Styles, draw_band, draw_error_bars

Tables = Mapping[str, pd.DataFrame]
_MIN_TAIL_PROBABILITY = 1e-4


def plot_comparison(
    scenario: Scenario, tables: Tables, styles: Styles, best_episodes: Mapping[str, Any]
) -> dict[str, Figure]:
    """Return the figures by name.

    Args:
        scenario: The settings.
        tables: The comparison's tables, by the name of the CSV file.
        styles: The style of each value of their column `policy`. The runs of one algorithm share
            a style.
        best_episodes: The episode of the evaluated checkpoint, by run.
    """
    specs, results = list_result_specs(scenario), tables["results"]
    headline = {name: specs[name] for name in get_env_spec(scenario).headline_metrics}
    figures = {"trade_off": _plot_trade_off(results, tables.get("frontier"), headline, styles)}
    if plugin_specs := {name: specs[name] for name in scenario.plugins.metric}:
        named = {name: style | {"label": name} for name, style in styles.items()}
        rows = results.rename(columns={"policy": "scheme"})
        (figures["plugin_metrics"],) = plot_results(rows, [], plugin_specs, named)
    if "by_distance" in tables:
        figures["by_distance"] = _plot_by_distance(tables["by_distance"], specs, styles)
    if "delivery_time" in tables:
        figures["delivery_time"] = _plot_delivery_time(tables["delivery_time"], styles)
    if "interference" in tables:
        figures["interference"] = _plot_interference(tables["interference"], scenario, styles)
    if "training" in tables:
        shown = {name: x for name, x in specs.items() if name == REWARD}
        shown |= select_figure_specs(scenario)
        figures["training"] = _plot_learning_curves(tables, shown, styles, best_episodes)
    if "attention" in tables:
        figures["attention"] = _plot_attention(tables["attention"], tables["attention_by_load"])
    return figures


def _plot_trade_off(
    results: pd.DataFrame, frontier: pd.DataFrame | None, headline: Specs, styles: Styles
) -> Figure:
    figure, (axes,) = create_figure(1, 3.4)
    for policy, rows in results.groupby("policy", sort=False):
        y, x = (rows[rows["metric"] == metric] for metric in headline)
        if policy == SILENT:
            axes.axhline(y["mean"].item(), **styles[policy]).set_marker("")
        else:
            style = styles[policy] | {"linestyle": "none", "markersize": 6}
            draw_error_bars(axes, x["mean"], y, style)
            draw_error_bars(axes, y["mean"], x, style, is_vertical=False)
    y_metric, x_metric = headline
    if frontier is not None:
        curve = frontier.pivot(index="price", columns="metric", values="mean")
        policy = frontier["policy"].iloc[0]
        # The curve continues to a delivery probability of 0, which would compress the points.
        axes.set_xlim(min(axes.get_xlim()[0], 0.8), 1.01)
        visible = curve[x_metric].shift(-1, fill_value=1) >= axes.get_xlim()[0]
        (line,) = axes.plot(curve[x_metric][visible], curve[y_metric][visible], **styles[policy])
        line.set(marker=".", label=f"{policy}, other goals")
    axes.set(xlabel=headline[x_metric].title, ylabel=headline[y_metric].title)
    return figure


def _plot_by_distance(table: pd.DataFrame, specs: Specs, styles: Styles) -> Figure:
    figure, panels = create_figure(table["metric"].nunique(), 2.9)
    for axes, (metric, curves) in zip(panels, table.groupby("metric", sort=False), strict=True):
        for policy, rows in curves.groupby("policy", sort=False):
            draw_band(
                axes, (rows["from_m"] + rows["to_m"]) / 2, rows, styles[policy] | {"markersize": 3}
            )
        axes.set(xlabel="Distance (m)", ylabel=specs[str(metric)].title, xlim=(0, None))
    return figure


def _plot_delivery_time(table: pd.DataFrame, styles: Styles) -> Figure:
    figure, (axes,) = create_figure(1, 3.0)
    for policy, rows in table[table["policy"] != SILENT].groupby("policy", sort=False):
        time_ms, fraction = (np.append(0, rows[name]) for name in ("time_ms", "delivered_share"))
        axes.plot(time_ms, fraction, markevery=0.2, **styles[policy])
    axes.set(xlabel="Time since the payload arrived (ms)", xlim=(0, table["time_ms"].max()))
    axes.set(ylabel="Fraction of payloads delivered", ylim=(0, 1.02))
    return figure


def _plot_interference(table: pd.DataFrame, scenario: Scenario, styles: Styles) -> Figure:
    groups = list_shown_groups(scenario)
    figure, panels = create_figure(len(groups), 2.9)
    table = table[(table["policy"] != SILENT) & (table["share_above"] > _MIN_TAIL_PROBABILITY / 10)]
    for axes, group in zip(panels, groups, strict=True):
        for policy, rows in table[table["links"] == group].groupby("policy", sort=False):
            axes.semilogy(rows["level_dbm"], rows["share_above"], markevery=0.3, **styles[policy])
        if group in scenario.priority:
            limit_dbm = scenario.priority[group].max_interference_dbm
            axes.axvline(limit_dbm, color="#cccccc", linewidth=3, zorder=1, label="limit")
        axes.set(title=f"The {group} links", xlabel="Interference level (dBm)")
        axes.set(ylabel="Fraction of slots above", ylim=(_MIN_TAIL_PROBABILITY, 1.1))
        axes.yaxis.set_major_formatter("{x:g}")  # The default is mathtext.
    return figure


def _plot_learning_curves(
    tables: Tables, specs: Specs, styles: Styles, best_episodes: Mapping[str, Any]
) -> Figure:
    validation, random = tables["validation"], tables["validation_random"]
    specs = {name: x for name, x in specs.items() if name in set(validation["metric"])}
    # An algorithm chooses what it logs, and a task may have no reward among its metrics.
    candidates = {REWARD: MetricSpec("Reward per slot")} | specs
    logged = [(name, x) for name, x in candidates.items() if name in tables["training"]][:1]
    figure, panels = create_figure(len(logged) + len(specs), 2.25)
    for metric, spec in logged:
        for policy, rows in tables["training"].groupby("policy", sort=False):
            window = rows[metric].rolling(max(len(rows) // 20, 1))
            # With a heavy tail, one episode would set the scale of a moving mean.
            smoothed = window.median() if spec.tail else window.mean()
            panels[0].plot(rows["episode"], smoothed, markevery=[], **styles[policy])
        panels[0].set(title="Training, with exploration", ylabel=spec.title)
    for axes, (metric, spec) in zip(panels[len(logged) :], specs.items(), strict=True):
        curves = validation[validation["metric"] == metric]
        for policy, rows in curves.groupby("policy", sort=False):
            is_best = list(rows["episode"] == best_episodes[str(policy)])
            draw_band(axes, rows["episode"], rows, styles[policy] | {"markevery": is_best})
        level = random[random["metric"] == metric]["mean"].item()
        axes.axhline(level, **styles["random"]).set_marker("")
        axes.set(title="Validation", ylabel=spec.title)
    for axes in panels:
        axes.set_xlabel("Training episode")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _plot_attention(weights: pd.DataFrame, by_load: pd.DataFrame) -> Figure:
    figure, (matrix, curve) = create_figure(2, 2.9)
    grid = weights.pivot(index="link", columns="other", values="weight")
    figure.colorbar(matrix.imshow(grid, cmap="Oranges", vmin=0))
    matrix.set(title="In the first test drop", ylabel="Attending link")
    matrix.set_xlabel("Attended link")
    matrix.grid(False)
    for axis in (matrix.xaxis, matrix.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    style = {"color": "black", "marker": "o", "label": "learned weights"}
    draw_error_bars(curve, 100 * by_load["load_up_to"], by_load, style)
    curve.axhline(1 / (len(grid) - 1), color="#777777", linestyle=":", label="equal weights")
    curve.set(title="Over test drops", ylabel="Mean weight", ylim=(0, None))
    curve.set_xlabel("Remaining payload of the attended link (up to, %)")
    return figure
