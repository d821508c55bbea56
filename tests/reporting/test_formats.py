import math

import pytest

from v2xlab import Estimate, MetricSpec
from v2xlab.reporting.formats import describe_intervals, format_estimate, format_setting_title
from v2xlab.reporting.rendering import render_latex
from v2xlab.reporting.tables import ReportTable, tabulate_constraints, tabulate_estimates


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("traffic.payload_bytes", "Payload (bytes)"),
        ("mobility.speed_mps", "Speed (m/s)"),
        ("spectrum.noise_dbm_per_hz", "Noise (dBm/Hz)"),
        ("v2v_channel.shadowing_nlos_db", "V2V channel shadowing NLOS (dB)"),
        ("base_station.antenna_height_m", "Base station antenna height (m)"),
        ("messages.delay_slots", "Messages delay (slots)"),
        ("priority.bus.interference_weight", "Bus interference weight (per mW)"),
        ("train.learning_rate", "Learning rate"),
        ("mobility.lanes", "Lanes"),
        ("links.count", "Number of V2V links"),
    ],
)
def test_a_setting_title_has_the_unit_of_its_key(key, expected):
    assert format_setting_title(key) == expected


def test_an_estimate_shows_its_sign_and_seed_coverage():
    assert format_estimate(Estimate(1.0, -0.25, math.inf, True), 2, "+") == "+1.00 [-0.25, +inf]*"
    assert format_estimate(Estimate(math.nan, math.nan, math.nan), 2) == "none [-]"


def test_the_legend_depends_on_the_estimates_and_not_on_the_text():
    specs, rows = {"x": MetricSpec("X")}, [(["[-inf, inf]*"], {"x": Estimate(1, 0, 2)})]
    legend = tabulate_estimates("", ["Scheme"], rows, specs).legend
    assert legend == "The 95 % intervals cover test drops but not training seeds."
    legend = describe_intervals([Estimate(1, 0, 2, True), Estimate(1, -math.inf, 2)])
    assert "where marked *" in legend
    assert "cannot bound" in legend


def test_a_difference_of_levels_is_in_db_and_omits_unpaired_metrics():
    specs = {
        "level": MetricSpec("Level", "dBm", is_db=True, digits=0),
        "median": MetricSpec("Median", estimator="quantile", value_range=(0, 1)),
        "absent": MetricSpec("Absent"),
    }
    rows = [(["a"], {"level": Estimate(2, 1, 3)})]
    table = tabulate_estimates("", ["Scheme"], rows, specs, is_difference=True)
    assert table.headers == ["Scheme", "Level (dB)", "Absent"]
    assert table.rows == [["a", "+2 [+1, +3]", "-"]]


def test_schemes_may_have_different_constraints():
    row = {"constraint": "interference", "unit": "dB", "verdict": "holds"} | vars(Estimate(2, 1, 3))
    table = tabulate_constraints(
        "", [("a", row | {"subject": "bus"}), ("b", row | {"subject": "tram"})]
    )
    cell = "holds: +2.0 [+1.0, +3.0] dB"
    assert table.rows == [["a", cell, "-"], ["b", "-", cell]]


@pytest.mark.parametrize(("row_count", "environment"), [(30, "tabular"), (31, "longtable")])
def test_a_long_latex_table_spans_pages(row_count, environment):
    latex = render_latex(ReportTable("5 %", ["Scheme"], [["[a]_b"]] * row_count), "x").decode()
    assert rf"\begin{{{environment}}}" in latex
    assert latex.count(r"{[}a]\_b \\") == row_count
    assert r"\caption{5 \%" in latex
