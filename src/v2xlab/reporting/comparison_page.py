"""A comparison's files: its tables as CSV, and one self-contained HTML page."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pandas as pd

from v2xlab.config.loading import format_toml
from v2xlab.envs.factory import get_env_spec
from v2xlab.evaluation.results import Evaluation
from v2xlab.mobility.map_background import MapBackground
from v2xlab.reporting.comparison_figures import plot_comparison
from v2xlab.reporting.formats import Specs, describe_intervals, format_estimate, select_figure_specs
from v2xlab.reporting.maps import plot_drop_map
from v2xlab.reporting.player import Replay, build_player_data
from v2xlab.reporting.ranking import Ranking
from v2xlab.reporting.rendering import render_figure, render_report
from v2xlab.reporting.styles import assign_styles, use_plot_style
from v2xlab.reporting.tables import (
    tabulate_estimates,
    tabulate_evaluation,
    tabulate_frame,
)


class SchemeInfo(NamedTuple):
    """What a report says of one scheme. The runs of one algorithm are one scheme."""

    origin: Literal["baseline", "pretrained", "trained here", "user-defined"]
    description: str
    view: str
    """Its observation level."""
    hyperparameters: dict[str, Any]
    """Its `train.*` settings, if it was trained here."""
    policies: dict[str, int | None]
    """Its names in the evaluation, one for each run that was trained here or else only its own,
    with the episode of each run's evaluated checkpoint."""


def render_comparison(
    evaluation: Evaluation,
    tables: Mapping[str, pd.DataFrame],
    schemes: Mapping[str, SchemeInfo],
    ranking: Ranking,
    replays: Mapping[str, Replay],
    paper_unit_specs: Specs,
) -> dict[str, bytes]:
    """Return the files by name.

    Args:
        evaluation: The results.
        tables: The data of the CSV files and the figures, by name.
        schemes: What is known of each scheme.
        ranking: The schemes' results over training seeds, and the criterion that orders them.
        replays: The policies that the slot player shows.
        paper_unit_specs: The metrics of the table `paper_units`, if there is one.
    """
    scenario, background = evaluation.scenario, MapBackground.from_scenario(evaluation.scenario)
    # Baselines come last, so that the other schemes get the most legible styles.
    order = sorted(schemes, key=lambda name: schemes[name].origin == "baseline")
    by_scheme = assign_styles({name: name for name in order})
    styles = {policy: by_scheme[name] for name, x in schemes.items() for policy in x.policies}
    episodes = {policy: episode for x in schemes.values() for policy, episode in x.policies.items()}
    with use_plot_style():
        figures = plot_comparison(scenario, tables, styles, episodes)
        if "links" in tables:
            figures["map"] = plot_drop_map(scenario, background, tables)
        images = {name: render_figure(figure, "svg") for name, figure in figures.items()}
        player = build_player_data(scenario, background, replays)

    over_seeds = {k: ranking.estimates[k] for k, x in schemes.items() if len(x.policies) > 1}
    sections, ranks = tabulate_evaluation(evaluation, over_seeds), ranking.rank_schemes(schemes)
    specs = ranking.specs | select_figure_specs(scenario)
    rows = (([x, str(ranks[x]), schemes[x].view], ranking.estimates[x]) for x in ranks)
    sections["ranking"] = [tabulate_estimates("", ["Scheme", "Rank", "Observation"], rows, specs)]
    if "verdicts" in tables:
        first = next(name for name, x in schemes.items() if x.origin == "trained here")
        caption, table = f"{first} minus each rival", tables["verdicts"].assign(reference="")
        sections["results"].append(tabulate_frame(caption, table, [("rival", "Rival", {})], specs))
    if "paper_units" in tables:
        caption, table = "In the units of the priority paper's Table 2", tables["paper_units"]
        keys: Any = [("policy", "Scheme", {})]
        sections["paper_units"] = [tabulate_frame(caption, table, keys, paper_unit_specs)]

    context = {"evaluation": evaluation, "scenario": scenario, "env_spec": get_env_spec(scenario)}
    context |= {"schemes": schemes, "ranking": ranking, "text_tables": sections, "images": images}
    context |= {"format_estimate": format_estimate, "describe_intervals": describe_intervals}
    toml = format_toml(scenario.strip_directories())
    return render_report("comparison", tables, player=player, toml=toml, **context)
