import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb

from v2xlab import load_scenario
from v2xlab.experiments.config import load_study
from v2xlab.experiments.study_report import build_study_report
from v2xlab.reporting import study_page
from v2xlab.reporting.formats import to_axis_value
from v2xlab.reporting.styles import assign_styles

METRICS = ("v2i_sum_rate_mbps", "delivery_probability", "report_fairness")
LABEL = r"<i>$\input{a}$ & 5%"


@pytest.fixture
def build_report(monkeypatch, user_metric, assert_legible):
    """Return a function from a study to its report, and the texts and figures that it draws."""

    def build(description):
        study, texts, figures = load_study(description), [], []

        def check_figure(figure, file_format):
            if file_format == "png":
                texts.extend(" ".join(x.split()) for x in assert_legible(figure))
                figures.append(figure)
            return b""

        monkeypatch.setattr(study_page, "render_figure", check_figure)
        results = pd.DataFrame(
            {"experiment": name, "scheme": scheme, "metric": metric}
            | dict(zip(x.all_axes, map(to_axis_value, values), strict=True))
            | {"mean": 0.5, "low": 0.4, "high": 0.6, "covers_training_seeds": False}
            for name, x in study.experiments.items()
            for scheme, metric, *values in itertools.product(
                x.schemes, METRICS, *x.all_axes.values()
            )
        )
        scenarios = dict.fromkeys(
            study.experiments, (load_scenario("urban", {"plugins.metric": [user_metric]}),)
        )
        report = build_study_report(
            study, {"results": results}, scenarios, notes={}, failures=[], code_version="0"
        )
        return report, texts, figures

    return build


def test_labels_and_a_user_metric_reach_the_figure_latex_and_html_as_text(build_report):
    axes = {"traffic.payload_bytes": [300, 600], "power.v2i_dbm": [23]}
    labels = {"mine": LABEL, "power.v2i_dbm": "Uplink power (dBm)", METRICS[0]: "Capacity"}
    report, texts, _ = build_report({"schemes": ["mine", "sps"], "axes": axes, "labels": labels})
    titles = ["Payload (bytes)", "Capacity (Mbps)", "Fairness (%)"]
    assert {LABEL, "sps", "Uplink power (dBm): 23", *titles} <= set(texts)
    latex, page = (report.files[x].decode() for x in ("tables/sweep.tex", "report.html"))
    assert (
        r"Scheme & Payload (bytes) & Uplink power (dBm) & Capacity (Mbps) & Delivery probability & "
        r"Fairness (\%) \\"
    ) in latex
    assert r"\textless{}i\textgreater{}\$\textbackslash{}input\{a\}\$ \& 5\% & 300 & 23 &" in latex
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    assert b"sweep,mine," in report.files["results.csv"]


@pytest.mark.parametrize(
    "axes",
    [
        {},
        {"traffic.payload_bytes": [100, 101, 102, 103, 5000]},
        {"mobility.trace": [f"the-trace-of-district-{x}.fcd.xml" for x in range(8)]},
    ],
)
def test_crowded_figures_are_legible(build_report, axes):
    schemes = [f"scheme {index}" + ", with a long name" * (index % 3) for index in range(16)]
    labels = dict.fromkeys([*axes, METRICS[1]], "A label that is much wider than any panel " * 2)
    _, texts, _ = build_report({"schemes": schemes, "axes": axes, "labels": labels})
    assert len({x.split(",")[0] for x in texts if x.startswith("scheme")}) == len(schemes)
    assert set(axes.get("mobility.trace", ())) <= set(texts)


def test_a_scheme_keeps_its_colour_across_experiments(build_report):
    experiments = {"first": {"schemes": ["a", "b"]}, "second": {"schemes": ["c", "b"]}}
    common = {"axes": {"links.count": [2, 4]}, "metrics": [METRICS[0]]}
    *_, figures = build_report(common | {"experiments": experiments})
    first, second = (
        {x.get_label(): x.lines[0].get_color() for x in figure.axes[0].containers}
        for figure in figures
    )
    assert first["b"] == second["b"]
    assert len({first["a"], first["b"], second["c"]}) == 3


def test_styles_are_distinct_for_many_schemes():
    names = ["random", *(f"scheme-{index}" for index in range(38)), "silent"]
    styles = list(assign_styles({name: name for name in names}).values())
    assert len({x["color"] for x in styles}) == len(names)
    assert len({(x["marker"], x["fillstyle"]) for x in styles}) == len(names)
    colours = np.array([to_rgb(x["color"]) for x in styles[:20]])
    assert min(np.linalg.norm(x - y) for x, y in itertools.combinations(colours, 2)) > 0.15
