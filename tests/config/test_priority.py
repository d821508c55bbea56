import pytest

from v2xlab import InputError, load_scenario, scenarios
from v2xlab.config.loading import parse_override


def test_classes_load_from_a_file_and_round_trip(tmp_path):
    path = tmp_path / "scenario.toml"
    path.write_text("[priority.fire]\nlinks = [5, 1]\n[priority.bus]\nlinks = [2]\nrate_weight = 2")
    scenario = load_scenario(path, {"priority.fire.interference_weight": 5})
    assert scenario.link_groups == {
        "bus": (2,),
        "fire": (5, 1),
        "priority": (1, 2, 5),
        "common": (0, 3, 4, 6, 7),
    }
    bus, fire = scenario.priority.values()
    assert (bus.rate_weight, bus.interference_weight, fire.interference_weight) == (2, 8e5, 5)
    path.write_text(scenarios(scenario))
    assert load_scenario(path) == scenario


def test_a_class_may_contain_no_link_or_every_link():
    assert load_scenario("paper-priority", {"priority.emergency.links": []}).priority == {}
    scenario = load_scenario("paper-priority", {"priority.emergency.links": [0, 1, 2, 3]})
    assert list(scenario.link_groups) == ["emergency", "priority"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("priority.emergency.links=[4]", "link 4, which does not exist.*0 to 3"),
        ("priority.emergency.links=[-1]", r"links\[0\] = -1"),
        ("priority.emergency.links=1", r"as in \[0, 2\]"),
        ("priority.emergency.links=[1, 1]", "Link 1 is listed"),
        ("priority.bus.links=[0]", "priority.bus.links and again in priority.emergency.links"),
        ("priority.bus.rate_weight=2", "'priority.bus.links' is missing"),
        ("priority.links=[1]", "Did you mean 'priority.emergency.links'"),
        ("priority.emergency.interference_wieght=1", "'priority.emergency.interference_weight'"),
        ("priority.emergency.interference_weight=-1", "greater than or equal to 0"),
        ("priority.common.links=[1]", "cannot name a priority class"),
        ("priority.<b>.links=[1]", "cannot name a priority class"),
        ("priority=1", "Unknown key"),
        ("feedback.bits=0", "feedback.bits = 0"),
        ("traffic.slot_ms=0.5", "20,000 slots"),
    ],
)
def test_an_invalid_class_raises_with_its_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_scenario("paper-priority", dict([parse_override(override)]))
