import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from v2xlab import load_scenario
from v2xlab.mobility import grid_fleet
from v2xlab.mobility.grid import Grid


def simulate_traffic(road, rng, vehicle_count, step_count):
    """Return the fleets and their positions at intervals of 100 ms."""

    def step(fleet, index):
        next_fleet = grid_fleet.move_fleet(road, fleet, 0.1, rng.fold(100 + index))
        return next_fleet, (fleet, grid_fleet.compute_positions_m(road, fleet))

    def run_steps():
        fleet = grid_fleet.sample_fleet(road, vehicle_count, rng)
        return jax.lax.scan(step, fleet, jnp.arange(step_count))[1]

    return jax.device_get(eqx.filter_jit(run_steps)())


def find_lane_coordinates_m(fleet, position_m, heading):
    across_m = position_m[:, 1 - heading % 2][fleet.heading == heading]
    return np.unique(across_m.round(3))


def test_liang_vehicles_start_and_stay_on_the_reference_lanes(keys, reference):
    lanes = reference("liang_random.json")["lanes"]
    fleet, position_m = simulate_traffic(load_scenario("paper-liang").mobility, keys(200), 4, 1500)
    names = {
        grid_fleet.SOUTH: "down_lanes_x_m",
        grid_fleet.NORTH: "up_lanes_x_m",
        grid_fleet.WEST: "left_lanes_y_m",
        grid_fleet.EAST: "right_lanes_y_m",
    }
    indices = []
    for vehicle, (heading, name) in enumerate(names.items()):
        np.testing.assert_allclose(find_lane_coordinates_m(fleet, position_m, heading), lanes[name])
        assert (fleet.heading[0, vehicle] == heading).all()
        indices.append(np.searchsorted(lanes[name], position_m[0, 1 - heading % 2, vehicle]))
    assert (np.array(indices) == indices[0]).all()
    assert position_m.min() >= -3
    assert (position_m.max(axis=(0, 2, 3)) <= [378, 652.5]).all()


@pytest.fixture(scope="module")
def urban_traffic(keys):
    road = load_scenario("urban").mobility
    return road, *simulate_traffic(road, keys(10), 200, 1500)


def test_poisson_drop_is_uniform_over_lane_length(keys):
    road = load_scenario("urban").mobility
    fleet, position_m = simulate_traffic(road, keys(100), 590, 1)
    is_vertical = fleet.heading[0] % 2 == 1
    assert is_vertical.mean() == pytest.approx(1299 / (1299 + 750), abs=0.008)
    assert stats.kstest(position_m[0, 1][is_vertical] / 1299, "uniform").pvalue > 0.001
    _, counts = np.unique(position_m[0, 0][is_vertical], return_counts=True)
    assert len(counts) == 12
    assert stats.chisquare(counts).pvalue > 0.001


def test_traffic_keeps_right_in_its_lanes(urban_traffic):
    _, fleet, position_m = urban_traffic
    expected_m = [street + lane for street in (0, 250, 500) for lane in (1.75, 5.25)]
    np.testing.assert_allclose(
        find_lane_coordinates_m(fleet, position_m, grid_fleet.NORTH), expected_m
    )
    np.testing.assert_allclose(
        find_lane_coordinates_m(fleet, position_m, grid_fleet.SOUTH), 750 - np.flip(expected_m)
    )


def test_displacement_equals_speed_times_duration(urban_traffic):
    *_, position_m = urban_traffic
    path_m = position_m.swapaxes(0, 1)
    dx_m, dy_m = Grid(load_scenario("urban")).compute_offsets_m(path_m[:, 1:], path_m[:, :-1])
    np.testing.assert_allclose(dx_m + dy_m, 1.6667, atol=2e-3)


def test_turn_probabilities_match_tr_36885(urban_traffic):
    _, fleet, _ = urban_traffic
    has_passed = (np.diff(fleet.junction, axis=0) % 3 != 0).any(axis=1)  # Junction 3 is junction 0.
    turns = np.diff(fleet.heading, axis=0)[has_passed] % 4
    assert len(turns) > 10_000
    np.testing.assert_allclose(np.bincount(turns) / len(turns), [0.5, 0.25, 0, 0.25], atol=0.015)


def test_no_vehicle_jumps_at_the_edge_of_a_map_that_does_not_wrap(keys):
    fleet, position_m = simulate_traffic(
        load_scenario("paper-priority").mobility, keys(2000), 4, 10
    )
    assert (fleet.ahead_m[0] < -fleet.turn[0] * fleet.lane_m[0]).sum() > 10
    step_m = np.abs(np.diff(position_m, axis=0)).sum(axis=1)
    assert (step_m <= 0.1 * fleet.speed_mps[0] + 1e-3).all()
