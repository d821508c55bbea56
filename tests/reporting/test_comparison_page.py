import html
import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import v2xlab
from v2xlab.cli.tables import print_evaluation
from v2xlab.experiments.schemes import SchemeResults
from v2xlab.mobility.map_background import MapBackground
from v2xlab.policies.registry import BUILTIN_POLICIES
from v2xlab.reporting import comparison_page
from v2xlab.reporting.comparison_figures import plot_comparison
from v2xlab.reporting.maps import plot_drop_map
from v2xlab.reporting.styles import assign_styles, use_plot_style
from v2xlab.training.pretrained import open_pretrained_run

DELIVERY, V2I = "delivery_probability", "v2i_sum_rate_mbps"
NAME = "<b>$mine$"


def choose_band(view):
    """Use <band> 0
    in every slot.

    This paragraph is not shown.
    """


class Undocumented(v2xlab.Policy):
    def __call__(self, memory, view, noise):
        raise NotImplementedError


@pytest.fixture(scope="module")
def evaluation(make_evaluation, user_metric):
    scenario = v2xlab.load_scenario("paper-amarl", {"plugins.metric": [user_metric]})
    schemes = {
        "random": ("partial", {DELIVERY: 0.6}),
        "v2xnet": ("partial", {DELIVERY: 0.95, V2I: 45}),
        NAME: ("partial", {DELIVERY: 0.9, user_metric: 12.3}),
        "plain": ("local", {}),
        "best-response": ("full", {DELIVERY: 0.9901}),
        "brute-force": ("full", {DELIVERY: 0.99}),
    }
    return make_evaluation(scenario, schemes)


@pytest.fixture
def render_text(monkeypatch):
    """Return a function from an evaluation to the text of its page, without the figures."""
    player = {
        "aspect": 1,
        "corners": [[0, 0], [1, 1]],
        "policies": [],
        "timesMs": [],
        "colours": [],
    }
    monkeypatch.setattr(comparison_page, "build_player_data", lambda *_: player)
    monkeypatch.setattr(comparison_page, "render_figure", lambda *_: b"")

    def render(evaluation):
        sources = {name: [name] for name in evaluation.quantities}
        sources |= {NAME: [v2xlab.numpy_policy(choose_band)], "plain": [Undocumented()]}
        results = SchemeResults(evaluation, sources, {})
        tables = {"results": evaluation.table(), "ranking": pd.DataFrame({"policy": [*sources]})}
        files = comparison_page.render_comparison(
            evaluation, tables, results.schemes, results.ranking, {}, {}
        )
        page = files["report.html"].decode()
        assert NAME not in page
        return " ".join(html.unescape(re.sub(r"</?(code|b)>", "", page)).split())

    return render


def test_the_page_opens_with_the_best_scheme_of_each_observation_level(evaluation, render_text):
    opening = render_text(evaluation).split("<h2>Schemes")[0]
    assert "Schemes are ranked by delivery probability." in opening
    assert (
        "partial observation level, v2xnet is best, with a mean delivery probability of 0.950 and "
        f"a mean V2I sum rate of 45.00 Mbps. It leads the next scheme, {NAME}, in delivery "
        "probability by +0.050 [+0.047, +0.053]."
    ) in opening
    assert "local observation level, plain is the only scheme" in opening
    assert "full observation level, best-response has the best result" in opening
    assert "It is tied with brute-force" in opening


def test_an_unbounded_difference_is_not_called_a_lead_or_a_tie(evaluation, render_text):
    quantities = dict(evaluation.quantities)
    unbounded = replace(quantities["v2xnet"][DELIVERY], allowance=(math.inf, 0.0))
    quantities["v2xnet"] = quantities["v2xnet"] | {DELIVERY: unbounded}
    text = render_text(replace(evaluation, quantities=quantities))
    assert f"No lead over {NAME} and random is claimed" in text


def test_every_scheme_has_an_origin_and_a_description(evaluation, render_text):
    section = render_text(evaluation).split("<h2>Schemes")[1].split("</table>")[0]
    rows = [re.findall(r">([^<>]+|[^<]*<b>[^<]*)</", row) for row in section.split("<tr>")[1:]]
    origins = dict(zip(evaluation.quantities, (row[1] for row in rows), strict=True))
    assert [origins[x] for x in ("random", "v2xnet", "plain")] == [
        "baseline",
        "pretrained",
        "user-defined",
    ]
    assert BUILTIN_POLICIES["random"].description in section
    assert "Use <band> 0 in every slot.</td>" in section
    assert "It has no docstring." in section


def test_the_runs_of_one_algorithm_are_one_scheme(make_evaluation, evaluation):
    means = {"random": 0.5, "a-seed0": 0.6, "a-seed1": 0.9}
    schemes = {name: ("partial", {DELIVERY: mean}) for name, mean in means.items()}
    pretrained = open_pretrained_run("v2xnet", evaluation.scenario)
    runs = dict.fromkeys(["a-seed0", "a-seed1"], pretrained)
    sources = {"random": ["random"]} | {name: [run] for name, run in runs.items()}
    results = SchemeResults(make_evaluation(evaluation.scenario, schemes), sources, runs)
    assert results.list_names("trained here") == ["v2xnet"]
    assert results.over_seeds["v2xnet"][DELIVERY].mean == pytest.approx(0.75)
    # Each run leads `random` over the drops, but two such different seeds support no claim.
    assert results.ranking.rank_schemes(results.schemes) == {"v2xnet": 1, "random": 1}


def test_a_user_metric_reaches_the_terminal_and_the_page(evaluation, render_text, capsys):
    print_evaluation(evaluation)
    terminal, page = capsys.readouterr().out, render_text(evaluation)
    assert terminal.count("Fairness (%)") == 2  # The results and the differences.
    assert "12.3 [12.3, 12.3]" in terminal
    assert "+11.8 [+11.8, +11.8]" in terminal
    assert page.count("<th>Fairness (%)</th>") == 3
    assert "<h2>User-defined metrics</h2>" in page


def test_figures_of_many_schemes_at_one_point_are_legible(
    make_evaluation, evaluation, assert_legible
):
    names = [f"_$scheme_{index}$ " + "with a long name " * (index % 4) for index in range(18)]
    results = make_evaluation(evaluation.scenario, dict.fromkeys(names, ("partial", {}))).table()
    styles = assign_styles({name: name for name in names})
    with use_plot_style():
        figures = plot_comparison(evaluation.scenario, {"results": results}, styles, {})
        assert sum("$scheme_" in x for x in assert_legible(figures["trade_off"])) == len(names)
        assert "Fairness (%)" in assert_legible(figures["plugin_metrics"])


@pytest.mark.parametrize(("logged", "panel_count"), [("loss", 2), ("objective", 3)])
def test_learning_curves_need_no_reward_metric(
    make_evaluation, assert_legible, logged, panel_count
):
    scenario = v2xlab.load_scenario("highway-nr", {"traffic.mode": "broadcast"})
    results = make_evaluation(scenario, dict.fromkeys(["random", "a"], ("partial", {}))).table()
    random, learned = (rows for _, rows in results.groupby("policy", sort=False))
    tables = {
        "results": results,
        "training": pd.DataFrame({"policy": "a", "episode": [1, 2], logged: [0.4, 0.5]}),
        "validation": pd.concat([learned.assign(episode=1), learned.assign(episode=2)]),
        "validation_random": random,
    }
    with use_plot_style():
        styles = assign_styles({"random": "random", "a": "a"})
        figure = plot_comparison(scenario, tables, styles, {"a": 2})["training"]
        assert {"a", "random", "Packet reception ratio"} <= set(assert_legible(figure))
    assert len(figure.axes) == panel_count


def test_link_numbers_on_a_crowded_map_stay_apart_and_inside_the_axes(evaluation, assert_legible):
    position_m = np.vstack(
        [np.full((6, 2), 100.0), np.linspace(101, 400, 30).repeat(2).reshape(-1, 2)]
    )
    vehicles = pd.DataFrame(position_m, columns=["x_m", "y_m"]).assign(uplink_band=pd.NA)
    tables = {
        "vehicles": vehicles.reset_index(names="vehicle"),
        "links": pd.DataFrame({"tx": [*range(12), 35], "rx": range(13, 26)}),
        "station": pd.DataFrame({"x_m": [0.0], "y_m": [0.0]}),
    }
    with use_plot_style():
        background = MapBackground.from_scenario(evaluation.scenario)
        figure = plot_drop_map(evaluation.scenario, background, tables)
        assert_legible(figure)
    close_up = figure.axes[1]
    numbers = [text for text in close_up.texts if text.get_text()]
    assert len(numbers) >= 8
    assert all(close_up.bbox.count_contains(x.get_window_extent().corners()) == 4 for x in numbers)
