import equinox as eqx
import jax
import numpy as np
import pytest

from v2xlab import load_scenario
from v2xlab.channel.pathloss import compute_v2i_loss_db, compute_v2v_loss_db
from v2xlab.envs.drop import build_channel
from v2xlab.envs.factory import make_environment
from v2xlab.envs.links import locate_vehicles
from v2xlab.mobility.grid import Grid
from v2xlab.mobility.grid_fleet import compute_positions_m


def compute_station_distance_m(scenario, position_m):
    return Grid(scenario).compute_distance_m(position_m, Grid(scenario).get_station_m())


@eqx.filter_jit
def create_two_episodes(env, rng):
    """Return the drop, its links' end positions and its channel, for two consecutive episodes."""
    scenario, first = env.scenario, env.create_drops(rng)

    def describe_drop(drop):
        position_m = compute_positions_m(scenario.mobility, drop.fleet)
        ends_m = (
            locate_vehicles(position_m, drop.roles.tx),
            locate_vehicles(position_m, drop.roles.rx),
        )
        return drop, ends_m, build_channel(scenario, env.road, drop)

    return describe_drop(first), describe_drop(env.advance_drops(first))


@pytest.fixture(scope="module")
def urban(keys):
    scenario = load_scenario("urban")
    return scenario, *jax.device_get(create_two_episodes(make_environment(scenario), keys(4000)))


def test_urban_links_are_disjoint_los_in_the_cell_and_near_their_target_length(urban):
    scenario, (drop, (tx_m, rx_m), _), _ = urban
    vehicles = np.sort(np.concatenate([drop.roles.transmitters, drop.roles.rx]), axis=0)
    assert (np.diff(vehicles, axis=0) > 0).all()
    assert Grid(scenario).is_los(tx_m, rx_m).all()
    assert compute_station_distance_m(scenario, tx_m).max() <= 250
    assert np.quantile(abs(Grid(scenario).compute_distance_m(tx_m, rx_m) - 150), 0.95) < 10


def test_shadowing_has_the_standard_deviations_of_the_specification(urban):
    scenario, (_, (tx_m, rx_m), channel), _ = urban
    noise_dbm = -174 + 10 * np.log10(2.5e6)
    ends_m = tx_m[:, :, None], rx_m[:, None]
    loss_db = 3 + 3 - 9 - noise_dbm - 10 * np.log10(channel.link_to_link.gain_lin)
    is_los = Grid(scenario).is_los(*ends_m)
    v2v_db = loss_db - compute_v2v_loss_db(scenario, Grid(scenario), ends_m, is_los, False)
    loss_db = 3 + 8 - 5 - noise_dbm - 10 * np.log10(channel.link_to_bs.gain_lin)
    v2i_db = loss_db - compute_v2i_loss_db(scenario, compute_station_distance_m(scenario, tx_m))
    for shadow_db, std_db in ((v2v_db[is_los], 3), (v2v_db[~is_los], 4), (v2i_db, 8)):
        assert shadow_db.std() == pytest.approx(std_db, rel=0.02)
        assert shadow_db.mean() == pytest.approx(0, abs=0.02 * std_db)


def test_shadowing_decorrelates_with_distance(urban):
    scenario, (before, ends_m, _), (after, later_ends_m, _) = urban
    correlation = np.corrcoef(before.v2i_shadow.ravel(), after.v2i_shadow.ravel())[0, 1]
    assert correlation == pytest.approx(np.exp(-1.6667 / 50), abs=0.002)

    own = np.arange(8)
    old, new = before.v2v_shadow[own, own], after.v2v_shadow[own, own]
    change_m = abs(
        Grid(scenario).compute_distance_m(*later_ends_m)
        - Grid(scenario).compute_distance_m(*ends_m)
    )
    convoy, oncoming = change_m < 1e-3, change_m > 3.3
    assert min(convoy.mean(), oncoming.mean()) > 0.3
    assert np.corrcoef(old[convoy], new[convoy])[0, 1] > 0.999
    assert np.corrcoef(old[oncoming], new[oncoming])[0, 1] == pytest.approx(
        np.exp(-1 / 3), abs=0.02
    )
    assert new[oncoming].std() == pytest.approx(1, abs=0.03)


def test_receivers_are_assigned_nearest_first_and_shadowing_is_reciprocal(keys):
    scenario = load_scenario("paper-liang", {"links.count": 12, "mobility.vehicles": 4})
    _, (drop, _, _) = episodes = jax.device_get(
        create_two_episodes(make_environment(scenario), keys(500))
    )
    length_m = np.asarray(Grid(scenario).compute_distance_m(*episodes[0][1])).reshape(3, 4, -1)
    assert (np.diff(length_m, axis=0) >= 0).all()
    assert (drop.roles.tx != drop.roles.rx).all()

    by_pair = np.full((4, 4, 500), np.nan)
    by_pair[drop.roles.transmitters[:, None], drop.roles.rx, np.arange(500)] = drop.v2v_shadow
    np.testing.assert_allclose(by_pair, by_pair.swapaxes(0, 1), atol=1e-6, equal_nan=False)


def test_open_loop_control_compensates_the_loss_up_to_the_maximum_power(keys):
    def compute_gains(overrides):
        env = make_environment(load_scenario("paper-liang", overrides))
        channel = create_two_episodes(env, keys(500))[0][2]
        paths = channel.uplink_to_bs, channel.uplink_to_link, channel.link_to_bs
        return [10 * np.log10(each.gain_lin) for each in paths]

    control = {"v2i_control": "open-loop", "v2i_target_dbm": -75, "v2i_compensation": 0.9}
    fixed, controlled = compute_gains({}), compute_gains({"power": control})
    coupling_db = 114 - 5 - fixed[0]  # The noise is -114 dBm, and the noise figure 5 dB.
    power_dbm = np.minimum(-75 + 10 * np.log10(1 / 0.18) + 0.9 * coupling_db, 23)
    assert 0.1 < (power_dbm < 23).mean() < 0.9
    np.testing.assert_allclose(controlled[0], fixed[0] + power_dbm - 23, atol=0.01)
    np.testing.assert_allclose(controlled[1], fixed[1] + power_dbm[:, None] - 23, atol=0.01)
    np.testing.assert_allclose(controlled[2], fixed[2], atol=0.01)


def test_the_freeway_has_the_standards_lanes_density_and_speed(keys):
    scenario = load_scenario("freeway")
    drops = [
        x[0] for x in jax.device_get(create_two_episodes(make_environment(scenario), keys(20)))
    ]
    (x_m, y_m), (later_m, _) = (compute_positions_m(scenario.mobility, x.fleet) for x in drops)
    present = make_environment(scenario).road.get_presence_mask(drops[0].fleet)
    assert present[:, 0].sum() == round(6 * 2000 / (2.5 * 70 / 3.6))
    assert set(np.unique(y_m)) == {-10, -6, -2, 2, 6, 10}
    driven_m = (later_m - x_m + 1000) % 2000 - 1000
    np.testing.assert_allclose(driven_m, -np.sign(y_m) * 70 / 36, atol=0.01)
