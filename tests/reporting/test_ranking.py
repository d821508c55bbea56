import pytest

from v2xlab import Estimate, load_scenario
from v2xlab.reporting.ranking import Ranking, select_ranking_metrics

DELIVERY, V2I = "delivery_probability", "v2i_sum_rate_mbps"
PRR, PIR = "packet_reception_ratio", "inter_reception_time_ms"


def rank(means, overrides=None, margins=None):
    """Rank `means`, which are pairs of metrics. A difference has the larger scheme's margin."""
    scenario = load_scenario("urban", overrides)
    metrics = select_ranking_metrics(scenario)
    values = {name: dict(zip(metrics, x, strict=True)) for name, x in means.items()}

    def subtract(first, second):
        margin = max((margins or {}).get(name, 0.005) for name in (first, second))
        differences = {x: values[first][x] - values[second][x] for x in metrics}
        return {x: Estimate(mean, mean - margin, mean + margin) for x, mean in differences.items()}

    estimates = {name: {k: Estimate(v, v, v) for k, v in x.items()} for name, x in values.items()}
    return list(Ranking(scenario, estimates, subtract).rank_schemes(means).items())


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("urban", {}, (DELIVERY, V2I)),
        ("urban", {"goal.maximise": "reward"}, ("objective",)),
        ("paper-priority", {}, ("objective",)),
        ("highway-nr", {"traffic.mode": "broadcast"}, (PRR, PIR)),
    ],
)
def test_the_criterion_is_the_aim_of_the_scenario(preset, overrides, expected):
    assert select_ranking_metrics(load_scenario(preset, overrides)) == expected


def test_schemes_share_a_rank_unless_an_interval_separates_them():
    means = {"c": (0.8, 90), "b": (0.899, 50), "a": (0.9, 50)}
    assert rank(means) == [("a", 1), ("b", 1), ("c", 3)]


def test_the_second_metric_decides_a_tie_in_the_first():
    assert rank({"a": (0.9, 50), "b": (0.899, 60)}) == [("b", 1), ("a", 2)]
    assert rank({"a": (0.907, 50), "b": (0.9, 60)}) == [("a", 1), ("b", 2)]


def test_a_lower_pir_is_better():
    means = {"slow": (0.9, 120), "fast": (0.9, 110)}
    assert rank(means, {"traffic.mode": "broadcast"}) == [("fast", 1), ("slow", 2)]


def test_a_wide_interval_neither_promotes_a_scheme_nor_lets_silence_lead_it():
    means = {"silent": (0.0, 100), "noisy": (0.7, 30), "best": (0.99, 50), "good": (0.9, 50)}
    expected = [("best", 1), ("good", 2), ("noisy", 2), ("silent", 4)]
    assert rank(means, margins={"noisy": 1.0}) == expected


def test_above_a_numerical_goal_only_the_v2i_rate_counts():
    means = {"cautious": (0.999, 40), "efficient": (0.96, 60), "short": (0.9, 70)}
    assert [name for name, _ in rank(means)] == ["cautious", "efficient", "short"]
    expected = [("efficient", 1), ("cautious", 2), ("short", 3)]
    assert rank(means, {"goal.delivery": 0.95}) == expected
