import numpy as np
import pytest

from v2xlab import InputError, Scenario, load_scenario, scenarios
from v2xlab.config.loading import parse_override
from v2xlab.config.section import list_fields


@pytest.mark.parametrize("preset", scenarios())
def test_printed_toml_loads_to_the_same_scenario(preset, tmp_path):
    path = tmp_path / "scenario.toml"
    path.write_text(scenarios(preset))
    assert load_scenario(path) == load_scenario(preset)


def test_printed_toml_has_the_description_of_each_setting_above_it():
    text = " ".join(scenarios("paper-priority").replace("\n# ", " ").split())
    for key, field in list_fields(Scenario).items():
        assert f"{field.description} {key.rpartition('.')[2]} = " in text


def test_printed_toml_escapes_strings(tmp_path):
    scenario = load_scenario("urban", {"description": 'a "b" \\ é\n\x7f'})
    (tmp_path / "scenario.toml").write_text(scenarios(scenario), encoding="utf-8")
    assert load_scenario(tmp_path / "scenario.toml") == scenario


def test_a_file_extends_a_preset_and_overrides_take_precedence(tmp_path):
    path = tmp_path / "scenario.toml"
    text = 'base = "paper-amarl"\r\n\r\n[links]\r\ncount = 6\r\n[spectrum]\r\nbands = 3\r\n'
    path.write_bytes(text.encode("utf-8-sig"))
    scenario = load_scenario(path, {"spectrum.bands": np.int64(5)})
    assert (scenario.name, scenario.links.count, scenario.spectrum.bands) == ("scenario", 6, 5)
    assert scenario.power.v2i_dbm == 35


def test_changing_the_reward_name_resets_its_weights():
    reward = load_scenario(load_scenario("paper-amarl"), {"reward.name": "sum-rate"}).reward
    assert (reward.v2v_weight, reward.time_weight, reward.done_se) == (1, 0, 0)
    assert load_scenario("urban", {"reward.name": "liang", "reward.done_se": 3}).reward.done_se == 3


def test_vehicle_count_follows_from_the_headway():
    lane_m = 3 * 4 * (750 + 1299)
    for speed_kmh in (15, 60):
        scenario = load_scenario("urban", {"mobility.speed_mps": [speed_kmh / 3.6] * 2})
        assert scenario.vehicle_count == round(lane_m / (2.5 * speed_kmh / 3.6))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("links.cuont=4", "Did you mean 'links.count'"),
        ("payload_bytes=4", "Did you mean 'traffic.payload_bytes'"),
        ("Links.Count=4", "Did you mean 'links.count'"),
        ("power.v2i_mw=200", "Did you mean 'power.v2i_dbm'"),
        ("links.count", "not KEY=VALUE"),
        ("links.count=0", "links.count = 0.*greater than or equal to 1"),
        ("links.count=2.5", "integer"),
        ("links.count=true", "integer"),
        ("links.count=100000", "less than or equal to 512"),
        ("links.count=400", "need 804 vehicles"),
        ("spectrum.carrier_ghz=5.9e9", "gigahertz"),
        ("spectrum.bandwidth_mhz=1MHz", "valid number.*megahertz"),
        ("traffic.deadline_ms=0.1", "milliseconds"),
        ("traffic.slot_ms=3", "deadline_ms=100 must be an integer multiple of traffic.slot_ms=3"),
        ("traffic.payload_bytes=nan", "finite"),
        ("power.v2i_dbm=inf", "finite"),
        ("fading.model=indepedent", "Did you mean 'independent'"),
        ("mobility.speed_mps=[15, 10]", "lowest, highest"),
        ("mobility.speed_mps=[0, 0]", "Set mobility.vehicles"),
        ("mobility.speed_mps=[100, 140]", "metres per second"),
        ("power.v2v_backoff_db=[23, 15, 5]", "not dBm"),
        ("links.uplink_vehicles=shared", "never receives"),
    ],
)
def test_an_invalid_setting_raises_with_its_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_scenario("urban", dict([parse_override(override)]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[links\ncount = 4", "not valid TOML.*line 1"),
        ("[links]\ncount = 4".encode("utf-16"), "not UTF-8"),
        (b"", "no settings"),
        (b'base = "urbn"', "Did you mean 'urban'"),
        (b"#" * 2_000_000, "larger than the limit"),
        (b"links.count = " + b"9" * 5000, "not valid TOML"),
    ],
    ids=range(6),
)
def test_an_invalid_file_raises_with_its_cause(content, message, tmp_path):
    (tmp_path / "invalid.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_scenario(tmp_path / "invalid.toml")


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 2000], ids=["long", "deep"])
def test_a_value_beyond_the_parser_limits_raises_with_its_key(value):
    with pytest.raises(InputError, match=r"links\.count"):
        load_scenario("urban", dict([parse_override(f"links.count={value}")]))


def test_an_invalid_path_raises_an_input_error():
    for path in ("a\0b", "~no-such-user/a"):
        with pytest.raises(InputError, match="is not a path"):
            load_scenario("urban", {"mobility.trace": path})
    with pytest.raises(InputError, match="neither a preset nor a file"):
        load_scenario("a" * 5000)


def test_an_integral_float_is_accepted_as_an_integer():
    scenario = load_scenario("urban", {"links.count": 4.0, "traffic.payload_bytes": 1e3})
    assert repr((scenario.links.count, scenario.traffic.payload_bytes)) == "(4, 1000.0)"
