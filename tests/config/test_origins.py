"""A setting means the same in a file, in an override and on an axis, or it is rejected."""

import json
import re
from pathlib import Path

import pytest

from v2xlab import InputError, Scenario, load_scenario, open_run, scenarios, sweep
from v2xlab.algorithms.registry import find_algorithm
from v2xlab.config.applicability import find_unused_settings
from v2xlab.config.section import flatten_table
from v2xlab.experiments.config import load_study
from v2xlab.experiments.planner import Plan
from v2xlab.training.pretrained import get_pretrained_directory

BROADCAST, TRACE = {"traffic.mode": "broadcast"}, {"mobility.trace": "/town.xml"}


@pytest.fixture
def edit_listing(tmp_path):
    """Return a function that prints a preset, edits values in the text, and returns its path."""

    def edit(preset, changes):
        text = scenarios(preset)
        for key, value in changes.items():
            section, name = key.split(".")
            pattern = rf"(\[{section}\]\n(?:.*\n)*?{name} = ).*"
            text, count = re.subn(pattern, rf"\g<1>{json.dumps(value)}", text, count=1)
            assert count == 1
        path = tmp_path / "scenario.toml"
        path.write_text(text)
        return path

    return edit


def plan_scenarios(**study):
    plan = Plan(load_study({"schemes": ["random"]} | study), Path())
    return [point.scenario for point in plan.points]


@pytest.mark.parametrize("preset", scenarios())
@pytest.mark.parametrize(
    "changes",
    [
        TRACE,
        TRACE | {"base_station.position_m": [10, 20]},
        {"spectrum.carrier_ghz": 3.5},
        {"reward.name": "liang", "reward.v2i_weight": 0.5, "reward.time_weight": 1},
    ],
)
def test_an_edited_listing_equals_the_overrides(preset, changes, edit_listing):
    if preset == "highway-games" and "reward.name" in changes:  # It sets its weights explicitly.
        changes = changes | {"reward.v2v_weight": 0.9, "reward.done_se": 10}
    assert load_scenario(edit_listing(preset, changes)) == load_scenario(preset, changes)


def test_a_trace_resets_the_station_position_of_a_preset(edit_listing):
    for source in (edit_listing("freeway", {}), load_scenario("freeway")):
        assert load_scenario(source, TRACE).base_station.position_m == "auto"
    assert Scenario(mobility={"trace": "/town.xml"}).base_station.position_m == "auto"


def test_an_explicit_station_position_is_kept_even_if_it_equals_the_default(tmp_path):
    scenario = load_scenario("urban", TRACE | {"base_station.position_m": [375, 649.5]})
    assert scenario.base_station.position_m == (375, 649.5)
    (tmp_path / "scenario.toml").write_text(scenarios(scenario))
    assert load_scenario(tmp_path / "scenario.toml") == scenario == load_scenario(scenario)


def test_an_explicit_reward_weight_is_kept_when_the_reward_name_changes(tmp_path):
    weight, name = {"reward.v2i_weight": 0.5}, {"reward.name": "liang"}
    (tmp_path / "scenario.toml").write_text("reward.v2i_weight = 0.5")
    expected = load_scenario("urban", weight | name).reward
    assert (expected.v2i_weight, expected.done_se) == (0.5, 10)
    assert load_scenario(tmp_path / "scenario.toml", name).reward == expected
    assert load_scenario(load_scenario("urban", weight), name).reward == expected
    planned = plan_scenarios(set=weight, test_axes={"reward.name": ["amarl", "liang"]})
    assert [x.reward.v2i_weight for x in planned] == [0.5, 0.5]
    assert planned[1].reward == expected


@pytest.mark.parametrize(
    ("changes", "applicable_key"),
    [
        (BROADCAST | {"traffic.payload_bytes": 300}, "broadcast.packet_bytes"),
        (BROADCAST | {"links.count": 20}, "mobility.vehicles"),
        (TRACE | {"mobility.speed_mps": [5, 5]}, "mobility.trace"),
        ({"links.pairing": "nearest", "links.length_m": 50}, "links.pairing"),
        ({"broadcast.packet_bytes": [100]}, "traffic.payload_bytes"),
        ({"trace.split": [0, 0, 1]}, "mobility.trace"),
        ({"power.v2i_target_dbm": -70}, "power.v2i_control"),
        ({"v2v_channel.truck_share": 0.5}, "v2v_channel.model"),
    ],
)
def test_an_unused_change_is_rejected_from_every_origin(
    changes, applicable_key, edit_listing, sumo_traces
):
    if "mobility.trace" in changes:  # A study reads its trace when it is planned.
        changes = (
            {"links.count": 2} | changes | {"mobility.trace": str(sumo_traces / "grid.fcd.xml")}
        )
    *_, (key, value) = changes.items()
    message = rf"{key} has no effect.*{applicable_key}"
    for load in (
        lambda: load_scenario("urban", changes),
        lambda: load_scenario(edit_listing("urban", changes)),
        lambda: plan_scenarios(set=changes),
        lambda: plan_scenarios(set=dict(list(changes.items())[:-1]), axes={key: [value]}),
    ):
        with pytest.raises(InputError, match=message):
            load()


def test_a_study_may_set_what_only_some_of_its_points_use():
    planned = plan_scenarios(
        set={"links.length_m": 50}, axes={"links.pairing": ["nearest", "by-length"]}
    )
    assert [x.links.length_m for x in planned] == [50, 50]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"set": {"train.epsiodes": 5}}, "no scheme.*is trained.*Did you mean 'train.episodes'"),
        ({"set": {"train.episodes": 5}}, "train.episodes has no effect"),
        (
            {
                "schemes": ["amarl", "rule"],
                "variants": {"rule": {"policy": "random", "set": {"train.episodes": 5}}},
            },
            "train.episodes has no effect",
        ),
    ],
)
def test_a_training_setting_requires_a_trained_scheme(study, message, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep({"schemes": ["random"]} | study, out=tmp_path / "out")


def test_a_stored_run_opens_with_a_setting_that_it_never_used(run, tmp_path):
    stored = json.loads((run.path / "run.json").read_text())
    stored["scenario"]["links"]["length_m"] = 50.0
    (tmp_path / "run.json").write_text(json.dumps(stored))
    (tmp_path / "weights.safetensors").write_bytes((run.path / "weights.safetensors").read_bytes())
    scenario = load_scenario(open_run(tmp_path).scenario, {"traffic.payload_bytes": 100})
    assert "links.length_m" in find_unused_settings(scenario)


@pytest.mark.parametrize("preset", find_algorithm("v2xnet").pretrained_presets)
def test_a_run_of_an_earlier_format_migrates_to_its_preset(preset):
    scenario = open_run(get_pretrained_directory("v2xnet", preset)).scenario
    actual, expected = (flatten_table(x.model_dump()) for x in (scenario, load_scenario(preset)))
    assert actual | {"description": ""} == expected | {"description": ""}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("speed", "Did you mean 'mobility.speed_mps'?"),
        ("noise_figure_db", "Did you mean 'vehicle.noise_figure_db' or 'base_station.noise_fi"),
        ("spectrum.frequency_ghz", "[spectrum] has: bands, bandwidth_mhz, carrier_ghz, noise_"),
        ("train.episodes", "train.* settings apply only where an algorithm is trained."),
        ("xyzzy", "'v2xlab scenarios urban' lists every key."),
    ],
)
def test_a_suggestion_is_short_and_relevant(key, expected):
    with pytest.raises(InputError, match=re.escape(expected)) as error:
        load_scenario("urban", {key: 1})
    assert len(str(error.value)) < 150
