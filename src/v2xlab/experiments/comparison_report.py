"""From a comparison's evaluation and runs to its report and CSV files."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from v2xlab.core.jit import map_in_threads
from v2xlab.evaluation.jackknife import Estimates
from v2xlab.evaluation.results import Evaluation
from v2xlab.experiments.evaluate import ResolvedPolicy
from v2xlab.experiments.papers.units import PAPER_UNIT_SPECS, to_paper_units
from v2xlab.experiments.replays import replay_first_drop
from v2xlab.experiments.schemes import SchemeResults
from v2xlab.reporting.comparison_page import render_comparison
from v2xlab.reporting.player import Replay
from v2xlab.reporting.rendering import write_report_files
from v2xlab.reporting.tables import list_constraint_rows
from v2xlab.training.policy_sources import build_policy
from v2xlab.training.report_tables import build_report_tables
from v2xlab.training.runs import Run
from v2xlab.training.trainer import validate_policy

Tables = dict[str, pd.DataFrame]


def write_comparison_report(
    directory: Path,
    evaluation: Evaluation,
    sources: Mapping[str, Sequence[ResolvedPolicy]],
    runs: Mapping[str, Run],
) -> tuple[Tables, dict[str, Estimates]]:
    """Write `report.html` and the CSV files, which replace any earlier ones together.

    Args:
        directory: The output directory. It must exist.
        evaluation: The results. `random` must be among its schemes.
        sources: The policies of every scheme in `evaluation`, one for each training seed.
        runs: The runs that this comparison trained, by their names in `evaluation`.

    Returns:
        The data by the name of the CSV file, and the means of each algorithm that was trained with
        several seeds.
    """
    results = SchemeResults(evaluation, sources, runs)
    tables = _tabulate_results(evaluation, results)

    # The slot player shows a learned policy beside the user's, or else beside the standard's.
    learned, rivals = [*runs, *results.learned], results.list_names("user-defined")
    candidates = learned[0] if learned else "random", rivals[0] if rivals else "sps"
    shown = [name for name in dict.fromkeys(candidates) if name in sources]
    simulations: list[Callable] = [partial(replay_first_drop, evaluation, x) for x in shown]
    simulations += [partial(_tabulate_training, runs)] if runs else []
    simulations += [
        partial(build_report_tables, x, evaluation, k) for k, x in results.learned.items()
    ]
    outputs = iter(map_in_threads(operator.call, simulations))
    replays = {name: next(outputs) for name in shown}
    for output in (_tabulate_map(replays[shown[0]]), *outputs):
        tables |= {name: table for name, table in output.items() if name not in tables}

    files = render_comparison(
        evaluation, tables, results.schemes, results.ranking, replays, PAPER_UNIT_SPECS
    )
    write_report_files(directory, files)
    return tables, results.over_seeds


def _tabulate_rows(estimates: Mapping[Any, Estimates], *keys: str) -> pd.DataFrame:
    """Return a row for each metric. `keys` names the parts of a key; the default is `policy`."""
    return pd.DataFrame(
        dict(zip(keys or ["policy"], key if keys[1:] else [key], strict=True))
        | {"metric": metric, **asdict(estimate)}
        for key, metrics in estimates.items()
        for metric, estimate in metrics.items()
    )


def _tabulate_results(evaluation: Evaluation, results: SchemeResults) -> Tables:
    """Return the tables that need no further simulation, for the metrics that the task has."""
    scenario, pairs = evaluation.scenario, itertools.permutations(evaluation.measurements, 2)
    differences = {pair: evaluation.difference(*pair) for pair in pairs}
    ranks = results.ranking.rank_schemes(results.schemes)
    tables = {
        "ranking": pd.DataFrame(
            [(rank, name, *results.schemes[name][:3]) for name, rank in ranks.items()],
            columns=["rank", "policy", "origin", "description", "view"],
        ),
        "results": evaluation.table(),
        "differences": _tabulate_rows(differences, "policy", "reference"),
    }
    if rows := [{"policy": x.policy} | row for x in evaluation.results for row in x.by_distance]:
        tables["by_distance"] = pd.DataFrame(rows)
    if "delivery_time_ms" in evaluation.specs:
        tables["delivery_time"] = _tabulate_delivery_time(evaluation)
    elif "v2v_sum_rate_mbps" in evaluation.specs:
        tables["paper_units"] = to_paper_units(tables["results"].drop(columns="view"), scenario)
    if trained := results.list_names("trained here"):
        baselines = ["random", "solen" if "paper_units" in tables else "least-interference", "sps"]
        rivals = [*baselines, *results.list_names("user-defined"), *trained[1:]]
        verdicts = {x: results.ranking.subtract(trained[0], x) for x in rivals if x in ranks}
        tables["verdicts"] = _tabulate_rows(verdicts, "rival")
    if scenario.priority:
        tables["constraints"] = pd.DataFrame(list_constraint_rows(evaluation))
        tables["interference"] = _tabulate_interference(evaluation)
    if results.over_seeds:
        tables["seeds"] = _tabulate_rows(results.over_seeds)
    return tables


def _tabulate_training(runs: Mapping[str, Run]) -> Tables:
    """Return the runs' logs, and the results of `random` on the validation drops."""
    config = next(iter(runs.values())).run_config
    random = validate_policy(config, build_policy(config.scenario, "random"))
    return {
        "training": _stack({name: run.metrics() for name, run in runs.items()}),
        "validation": _stack({name: run.validation() for name, run in runs.items()}),
        "validation_random": _tabulate_rows({"random": random}),
    }


def _tabulate_map(replay: Replay) -> Tables:
    """Return the vehicles, links and base station of the replayed drop, if it has uplinks."""
    if not len(uplink := replay.roles.uplink):
        return {}
    vehicles = pd.DataFrame(replay.start_m, columns=["x_m", "y_m"])
    vehicles["uplink_band"] = pd.NA
    vehicles.loc[uplink, "uplink_band"] = np.arange(len(uplink))
    links = pd.DataFrame({"tx": replay.roles.tx, "rx": replay.roles.rx})
    return {
        "vehicles": vehicles.dropna(subset="x_m").reset_index(names="vehicle"),
        "links": links.reset_index(names="link"),
        "station": pd.DataFrame([replay.station_m], columns=["x_m", "y_m"]),
    }


def _tabulate_delivery_time(evaluation: Evaluation) -> pd.DataFrame:
    curves = {}
    for name, measurements in evaluation.measurements.items():
        counts = np.sum([x.accumulator.get_counts("delivery_slot") for x in measurements], axis=0)
        time_ms = np.arange(1, len(counts)) * evaluation.scenario.traffic.slot_ms
        fraction = counts[:-1].cumsum() / counts.sum()
        curves[name] = pd.DataFrame({"time_ms": time_ms, "delivered_share": fraction})
    return _stack(curves)


def _tabulate_interference(evaluation: Evaluation) -> pd.DataFrame:
    curves = []
    for name, measurements in evaluation.measurements.items():
        for group in evaluation.scenario.link_groups:
            metric = f"{group}_interference_p50_dbm"
            cdfs = [x.accumulator.compute_cdf(metric) for x in measurements]
            curve = {"level_dbm": cdfs[0][0], "share_above": 1 - np.mean(cdfs, axis=0)[1]}
            curves.append(pd.DataFrame({"policy": name, "links": group} | curve))
    return pd.concat(curves).query("share_above > 1e-6")


def _stack(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["policy"]).reset_index(level=0).reset_index(drop=True)
