import numpy as np
import pytest
from scipy import stats

from v2xlab import load_scenario
from v2xlab.channel.blockage import compute_blockage_db
from v2xlab.channel.pathloss import compute_v2i_loss_db, compute_v2v_loss_db
from v2xlab.mobility.grid import Grid


def compute_grid_loss_db(scenario, start_m, end_m):
    road, ends = Grid(scenario), (np.transpose(start_m), np.transpose(end_m))
    return compute_v2v_loss_db(scenario, road, ends, road.is_los(*ends), False)


def test_paper_liang_matches_the_public_simulator(reference):
    scenario, cases = load_scenario("paper-liang"), reference("liang_pathloss.json")
    v2v, v2i = ({key: [c[key] for c in cases[k]] for key in cases[k][0]} for k in ("v2v", "v2i"))
    actual_db = compute_grid_loss_db(scenario, v2v["a_m"], v2v["b_m"])
    np.testing.assert_allclose(actual_db, v2v["pathloss_db"], atol=0.01)
    actual_db = compute_v2i_loss_db(
        scenario, np.hypot(*(np.array(v2i["position_m"]) - [375, 649.5]).T)
    )
    np.testing.assert_allclose(actual_db, v2i["pathloss_db"], atol=0.01)


@pytest.mark.parametrize(
    ("carrier_ghz", "expected_db"),
    [(2.0, [43.85, 43.85, 58.79, 98.79, 125.05]), (5.9, [53.25, 53.25, 65.12, 100.06, 127.73])],
)
def test_urban_matches_winner_plus_b1(carrier_ghz, expected_db):
    scenario = load_scenario("urban", {"spectrum.carrier_ghz": carrier_ghz})
    starts_m = [[0, 0], [3, 0], [10, 0], [100, 0], [100, 0]]
    ends_m = [[0, 0]] * 4 + [[0, 50]]
    np.testing.assert_allclose(
        compute_grid_loss_db(scenario, starts_m, ends_m), expected_db, atol=0.01
    )


def test_v2i_loss_at_a_3d_distance_of_100_m():
    distance_2d_m = np.sqrt(100**2 - 23.5**2)
    assert compute_v2i_loss_db(load_scenario("urban"), distance_2d_m) == pytest.approx(
        90.5, abs=0.01
    )


@pytest.mark.parametrize(
    ("start_m", "end_m", "expected"),
    [
        ([244.75, 100], [255.25, 300], True),  # opposite outer lanes
        ([744.75, 100], [5.25, 300], True),  # the street that the map's edge splits
        ([251.75, 100], [501.75, 101], False),  # parallel streets, abreast
        ([251.75, 100], [300, 1.75], False),  # around a corner
        ([251.75, 3], [400, 1.75], True),  # from within a junction
        ([100, 100], [200, 100], True),  # off the streets, by offset
    ],
)
def test_los_requires_the_same_street(start_m, end_m, expected):
    assert Grid(load_scenario("urban")).is_los(np.array(start_m), np.array(end_m)) == expected


def test_distance_wraps_and_nlos_loss_is_at_least_los_loss():
    scenario = load_scenario("urban")
    assert compute_grid_loss_db(scenario, [0, 1249], [0, 50]) == pytest.approx(98.79, abs=0.01)
    assert compute_grid_loss_db(scenario, [250, 100], [500, 101]) >= compute_grid_loss_db(
        scenario, [250, 0], [500, 0]
    )


@pytest.mark.parametrize(
    ("preset", "is_los", "expected_db"),
    [
        ("urban-nr", True, [68.1913, 84.8913, 101.5913]),
        ("highway-nr", True, [66.3794, 86.3794, 106.3794]),
        ("urban-nr", False, [80.0605, 110.0605, 140.0605]),
    ],
)
def test_nr_matches_the_test_values_of_ns3(preset, is_los, expected_db):
    scenario = load_scenario(preset, {"spectrum.carrier_ghz": 5.0, "mobility.blocks": [10, 1]})
    ends = np.zeros((2, 3)), np.array([[10, 100, 1000], [0, 0, 0]])
    actual_db = compute_v2v_loss_db(scenario, Grid(scenario), ends, is_los, False)
    np.testing.assert_allclose(actual_db, expected_db, atol=0.001)


@pytest.mark.parametrize(
    ("preset", "overrides", "distance_m", "los_probability", "mean_db", "std_db"),
    [
        ("urban-nr", {}, 100, 0.3358, 5, 4),
        ("highway-nr", {}, 100, 0.8403, 5, 4),
        ("highway-nr", {"v2v_channel.truck_share": 1}, 1000, 0.015, 13, 4.5),
        ("urban-nr", {"vehicle.antenna_height_m": 3}, 100, 1, 5, 4),
    ],
)
def test_nlosv_probability_and_loss_match_tr_37885(
    preset, overrides, distance_m, los_probability, mean_db, std_db, keys
):
    blockage_db = compute_blockage_db(
        load_scenario(preset, overrides), distance_m, keys(100_000), 7
    )
    for level_db in (0, 5, 12):
        expected = (1 - los_probability) * stats.norm.sf(level_db, mean_db, std_db)
        assert (blockage_db > level_db).mean() == pytest.approx(expected, abs=0.006)


def compute_b1_corner_db(before_m, after_m):
    exponent = max(2.8 - 0.0024 * before_m, 1.84)
    return 17.3 + exponent * (10 * np.log10(after_m) - 12.5) + 3 * np.log10(2)


def test_route_between_parallel_streets_has_two_corner_terms():
    scenario = load_scenario("urban")
    # The route runs 216 m to the street y = 866, 250 m along it, and 216 m back.
    one_corner_db = float(compute_grid_loss_db(scenario, [250, 650], [500, 866]))
    expected_db = one_corner_db + compute_b1_corner_db(216 + 250, 216)
    assert compute_grid_loss_db(scenario, [250, 650], [500, 650]) == pytest.approx(
        expected_db, abs=0.01
    )
    assert expected_db > compute_grid_loss_db(scenario, [250, 433 + 177], [250 + 177, 433]) > 150.5


def test_loss_between_parallel_streets_is_symmetric_and_exceeds_los_loss():
    scenario, rng = load_scenario("urban"), np.random.default_rng(0)
    y_m = rng.uniform(11, 422, (2, 500)) + 433 * rng.integers(3, size=(2, 500))
    start_m, end_m = (np.stack([np.full(500, x), y], 1) for x, y in zip((2, 498), y_m, strict=True))
    forward_db = compute_grid_loss_db(scenario, start_m, end_m)
    np.testing.assert_allclose(
        forward_db, compute_grid_loss_db(scenario, end_m, start_m), atol=0.01
    )
    los = load_scenario("urban", {"v2v_channel.line_of_sight": "always"})
    assert (forward_db > compute_grid_loss_db(los, start_m, end_m) + 10).all()


@pytest.mark.parametrize(
    ("preset", "overrides", "expected_db"),
    [
        ("urban", {"spectrum.carrier_ghz": 5.9}, 128.1 + 21 * np.log10(5.9 / 2)),
        ("urban", {"spectrum.carrier_ghz": 5.9, "v2i_channel.loss_at_1km_db": 120}, 120),
        ("urban-nr", {}, 28 + 22 * 3 + 20 * np.log10(5.9)),
        ("urban-nr", {"spectrum.carrier_ghz": 2}, 28 + 22 * 3 + 20 * np.log10(2)),
        ("paper-amarl", {"spectrum.carrier_ghz": 5.9}, 128.1),
    ],
)
def test_v2i_loss_depends_on_the_carrier_unless_it_is_a_constant(preset, overrides, expected_db):
    assert compute_v2i_loss_db(load_scenario(preset, overrides), 1000) == pytest.approx(
        expected_db, abs=0.01
    )
