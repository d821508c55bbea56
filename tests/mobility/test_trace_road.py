import equinox as eqx
import jax
import numpy as np
import pytest

from v2xlab import InputError, budget, load_scenario, trace
from v2xlab.core.random import Split
from v2xlab.envs.factory import make_environment
from v2xlab.mobility.buildings import Buildings
from v2xlab.mobility.traces.building_raster import rasterize_outlines
from v2xlab.mobility.traces.polygons import load_outlines

ONE_LINK = {"links.count": 1, "spectrum.bands": 1, "trace.max_gap_s": 9}
STEPS_S = np.append(0, np.cumsum(np.tile([0.5, 2.0, 1.5], 25)))


def make_convoy(ids, is_present=lambda t: True):
    """Return rows with y = id and x = 10 t, so that a position identifies vehicle and time."""
    return [(t, f"car {n}", 10 * t, n) for t in STEPS_S for n in ids if is_present(t)]


@eqx.filter_jit
def sample_drops(env, rng):
    road, drop = env.road, env.create_drops(rng)
    fleets = drop.fleet, env.advance_drops(drop).fleet
    return [road.get_positions_m(x) for x in fleets], road.get_presence_mask(drop.fleet), drop.roles


def test_drops_use_their_time_split_and_only_present_vehicles(write_file, keys):
    rows = make_convoy(range(3)) + make_convoy([3], lambda t: t <= 40)
    rows += make_convoy([4], lambda t: t <= 20 or t >= 80)
    scenario = load_scenario("urban", ONE_LINK | {"mobility.trace": write_file(rows)})
    intervals_s = {Split.TRAIN: (0, 60), Split.VALIDATION: (60, 75), Split.TEST: (75, 100)}
    for split, (from_s, to_s) in intervals_s.items():
        (initial_m, advanced_m), is_present, roles = jax.device_get(
            sample_drops(make_environment(scenario, split), keys(500))
        )
        time_s = np.where(is_present, initial_m[0] / 10, np.nan)
        assert from_s <= np.nanmin(time_s) < from_s + 1
        assert to_s - 1 < np.nanmax(time_s) <= to_s - 0.1 + 1e-4
        np.testing.assert_allclose(np.nanmin(time_s, axis=0), np.nanmax(time_s, axis=0), atol=1e-4)
        np.testing.assert_allclose((advanced_m[0] - initial_m[0])[is_present], 1, atol=1e-3)
        start_s = np.nanmin(time_s, axis=0)
        for lane, expected in ((3, start_s <= 39.9), (4, (start_s <= 19.9) | (start_s >= 80))):
            assert ((is_present & (initial_m[1] == lane)).any(axis=0) == expected).mean() > 0.995
        assigned = np.concatenate([roles.tx, roles.rx, roles.uplink])
        assert np.take_along_axis(is_present, assigned, axis=0).all()
        assert (np.diff(np.sort(assigned, axis=0), axis=0) > 0).all()


def test_too_few_vehicles_and_a_distant_station_are_errors(write_file):
    overrides = {"mobility.trace": write_file(make_convoy(range(9)))}
    with pytest.raises(InputError, match=r"at most 9 vehicles.*needs 20\. Set links.count=2 "):
        make_environment(load_scenario("urban", overrides))
    with pytest.raises(InputError, match="over 5 km"):
        make_environment(load_scenario("urban", overrides | {"base_station.position_m": [9000, 0]}))


def test_default_stations_cover_the_trace_and_ignore_the_preset(sumo_traces):
    summary = trace(sumo_traces / "osm_utm.fcd.xml", "paper-liang")
    offsets_m = summary.table()[["x_m", "y_m"]].to_numpy()[:, None] - summary.stations_m
    assert np.linalg.norm(offsets_m, axis=-1).min(axis=1).max() < 400
    overrides = {"trace.stations_deg": [[13.52765, 52.429066]]}
    (station_m,) = trace(sumo_traces / "osm_geo.fcd.xml", overrides=overrides).stations_m
    assert station_m == pytest.approx([398790.46 + 1103.93, 5809246.45 + 535.05], abs=0.1)


def rotate_points(points_m, angle):
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return np.array(points_m, float) @ rotation + 1000


def compute_losses_db(path, positions_m, **settings):
    slot = {"link_tx": [0], "link_rx": [1], "band": [0], "power_dbm": [23], "uplink_tx": [2]}
    overrides = {"mobility.trace": path, "spectrum.carrier_ghz": 2.0, "trace": settings}
    result = budget(slot | {"positions_m": positions_m.tolist()}, overrides=overrides)
    return result.loss_v2v_db[0, 1:, 0]


@pytest.mark.parametrize("angle", [0, 0.6])
def test_path_loss_is_invariant_under_rotation_of_the_map(angle, write_file):
    """Two streets cross. WINNER+ B1 gives 98.79 dB over 100 m, and 125.05 dB around the corner."""
    streets = {"a": [[10 * t - 150, 0] for t in range(30)], "b": [[0, 10 * t] for t in range(30)]}
    rows = [(t, k, *xy) for k, v in streets.items() for t, xy in enumerate(rotate_points(v, angle))]
    actual_db = compute_losses_db(
        write_file(rows), rotate_points([[-100, 0], [-0.01, 0], [0, 50]], angle)
    )
    assert actual_db == pytest.approx([98.79, 125.05], abs=0.05)


def test_buildings_determine_los(write_file):
    rows = [(t, k, 10 * t, y) for k, y in (("a", 0), ("b", 100)) for t in range(30)]
    polygons = """<additional>
        <poly id="1" type="building.yes" shape="40,-5 60,-5 60,5 40,5"/>
        <poly id="2" type="water" shape="-5,40 5,40 5,60 -5,60"/></additional>"""
    settings = {"buildings": write_file(polygons, "map.poly.xml")}
    path, positions_m = write_file(rows), np.array([[0, 0], [100, 0], [0, 100]])
    # Behind the building, B1 with legs of 20 m and 100 m.
    assert compute_losses_db(path, positions_m, **settings) == pytest.approx(
        [109.67, 98.79], abs=0.01
    )
    with pytest.raises(InputError, match=r"Its types: building, water"):
        trace(path, overrides={"trace": settings | {"building_types": ["house"]}})


@pytest.mark.parametrize("name", ["osm_geo.fcd.xml", "osm_utm.fcd.xml", "osm_xy.fcd.xml"])
@pytest.mark.parametrize("vertex", ["13.52765,52.429066", "1103.93,535.05"])
def test_polygons_align_with_the_trace_in_every_coordinate_system(
    name, vertex, sumo_traces, write_file
):
    polygons = f"""<additional><location netOffset="-398790.46,-5809246.45"
        projParameter="+proj=utm +zone=33 +ellps=WGS84 +datum=WGS84 +units=m +no_defs"/>
        <poly id="1" shape="{vertex} {vertex} {vertex}"/></additional>"""
    overrides = {"mobility.trace": sumo_traces / name, "trace.buildings": write_file(polygons)}
    summary = trace(sumo_traces / name)
    (outline_m,) = load_outlines(summary.data, load_scenario("urban", overrides).trace)
    expected = summary.table().query("time_s == 22 and id == '4'")
    np.testing.assert_allclose(outline_m[:1], expected[["x_m", "y_m"]], atol=0.1, rtol=0)


def test_raster_los_matches_exact_geometry_within_1_m():
    rng = np.random.default_rng(0)
    centres_m, radii_m = rng.uniform(0, 400, (25, 2)), rng.uniform(2, 20, 25)
    circle = np.exp(2j * np.pi * np.arange(64) / 64).view(float).reshape(-1, 2)
    outlines_m = [
        centre + radius * circle for centre, radius in zip(centres_m, radii_m, strict=True)
    ]
    buildings = Buildings.from_raster(*rasterize_outlines(outlines_m, np.array([400.0, 400.0])))
    start_m, end_m = rng.uniform(0, 400, (2, 3000, 1, 2))
    line_m = end_m - start_m
    fraction = np.clip(((centres_m - start_m) * line_m).sum(-1) / (line_m**2).sum(-1), 0, 1)
    gap_m = (
        np.linalg.norm(start_m + fraction[..., None] * line_m - centres_m, axis=-1) - radii_m
    ).min(1)
    find_blocked = eqx.filter_jit(buildings.is_blocked)
    is_blocked = np.asarray(find_blocked(start_m[:, 0].T, end_m[:, 0].T))
    assert 0.3 < is_blocked.mean() < 0.8
    assert is_blocked[gap_m < -1].all()
    assert not is_blocked[gap_m > 1].any()
    assert (is_blocked == find_blocked(end_m[:, 0].T, start_m[:, 0].T)).all()


def test_vehicles_abreast_on_parallel_streets_have_nlos_loss(write_file):
    rows = [(t, k, 10 * t, y) for k, y in (("a", 0), ("b", 250)) for t in range(30)]
    abreast_db, _ = compute_losses_db(write_file(rows), np.array([[100, 0], [100, 250], [0, 0]]))
    assert abreast_db > 150.6  # The loss over 250 m around one corner. LOS is 114.7 dB.
