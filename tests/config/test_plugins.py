import pytest

from v2xlab import InputError, load_scenario, scenarios
from v2xlab.config.loading import parse_override


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"jain"', ("jain",)),
        ('["jain", "age-2"]', ("jain", "age-2")),
        ('"jain, age-2"', ("jain", "age-2")),
        ("[]", ()),
        ('""', ()),
    ],
)
def test_metric_names_load_from_every_origin_and_round_trip(text, expected, tmp_path):
    path = tmp_path / "scenario.toml"
    path.write_text(f"[plugins]\nmetric = {text}")
    assert load_scenario(path).plugins.metric == expected
    for value in (text, text.strip('"')):
        scenario = load_scenario("urban", dict([parse_override(f"plugins.metric={value}")]))
        assert scenario.plugins.selected == [("metric", name) for name in expected]
    assert load_scenario("urban", {"plugins": {"metric": list(expected)}}) == scenario
    path.write_text(scenarios(scenario))
    assert load_scenario(path) == scenario == load_scenario(scenario)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("plugins.metric=jain,jain", "plugins.metric lists 'jain' more than once"),
        ('plugins.metric=["jain", ""]', "plugins.metric has the invalid name ''"),
        ("plugins.metric=jain.py", "plugins.metric has the invalid name 'jain.py'.*letters"),
        ("plugins.metric=[1]", r"plugins.metric\[0\] = 1: it should be a valid string"),
        ("plugins.metric=1", "plugins.metric = 1: .*The name of a metric plugin, or a list"),
        ("plugins.reward=a b", "plugins.reward has the invalid name 'a b'"),
    ],
)
def test_an_invalid_plugin_name_raises_with_its_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_scenario("urban", dict([parse_override(override)]))


def test_broadcast_accepts_reward_and_metric_plugins():
    overrides = {"traffic.mode": "broadcast", "plugins.reward": "fair", "plugins.metric": "fair"}
    expected = [("reward", "fair"), ("metric", "fair")]
    assert load_scenario("freeway", overrides).plugins.selected == expected
