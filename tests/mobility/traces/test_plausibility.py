"""Ambiguous and implausible files are rejected, and the suggested settings give true values."""

import numpy as np
import pandas as pd
import pytest

from v2xlab import InputError, evaluate, trace

REQUIRED_COLUMNS = ["time", "id", "x", "y"]


def convert_to_degrees(traffic, longitude=9.0):
    return traffic.assign(x=longitude + traffic["x"] / 78e3, y=45 + traffic["y"] / 111e3)


def format_clock(time_s):
    return pd.to_datetime(time_s, unit="s").dt.strftime("%H:%M:%S")


def test_assumed_units_are_stated(make_traffic, load_table):
    table = make_traffic()[REQUIRED_COLUMNS]
    (note,) = load_table(table).notes
    assert "positions in m and times in s" in note
    assert "trace.unit" in note
    assert load_table(table, unit="m", time_unit="s").notes == []


@pytest.mark.parametrize(
    ("header", "scales"),
    [
        (["time", "id", "x (m)", "y (ft)"], [1, 1, 1, 0.3048]),
        (["time_us", "id", "x_km", "y_km"], [1e-6, 1, 1e3, 1e3]),
        (["Time [min]", "id", "x", "y (ft)"], [60, 1, 0.3048, 0.3048]),
    ],
)
def test_each_column_has_its_own_unit(header, scales, make_traffic, load_table, assert_traffic):
    traffic = make_traffic()
    assert_traffic(
        load_table((traffic[REQUIRED_COLUMNS] / scales).set_axis(header, axis=1)), traffic
    )


@pytest.mark.parametrize("units_per_s", [1, 10**3, 10**6, 10**9])
def test_unix_times_have_any_common_unit(units_per_s, make_traffic, load_table, assert_traffic):
    traffic = make_traffic(step_s=1.0)
    table = traffic[REQUIRED_COLUMNS].assign(time=(1_700_000_000 + traffic["frame"]) * units_per_s)
    assert_traffic(load_table(table), traffic)


def test_row_numbers_and_snapshots_are_not_tracks(make_traffic, load_table, assert_traffic):
    traffic = make_traffic()
    table = traffic[REQUIRED_COLUMNS].assign(id=traffic.index, trip=traffic["id"])
    with pytest.raises(InputError, match=r"two positions.*trace\.id_column.*trip"):
        load_table(table)
    assert_traffic(load_table(table, id_column="trip"), traffic)
    with pytest.raises(InputError, match="two positions"):
        load_table(traffic.query("frame == 0"))


def test_a_header_may_start_with_an_unnamed_index(make_traffic, load_table):
    table = make_traffic()[REQUIRED_COLUMNS].set_axis(["seen", "unit", "east", "north"], axis=1)
    with pytest.raises(InputError, match=r"among seen, unit, east, north.*trace\.time_column"):
        load_table(table.to_csv())


@pytest.mark.parametrize("name", ["frame", "Frame_ID", "timestep"])
@pytest.mark.parametrize("speed_mps", [1.2, 35.0])
def test_a_counter_needs_its_rate(name, speed_mps, make_traffic, load_table, assert_traffic):
    traffic = make_traffic(step_s=0.04, speed_mps=speed_mps)
    table = traffic[["frame", "id", "x", "y"]].rename(columns={"frame": name})
    with pytest.raises(InputError, match=rf"{name} .* Set trace\.time_unit") as error:
        load_table(table)
    assert "time_unit=" not in str(error.value)
    with pytest.raises(InputError, match=r"agrees with trace\.time_unit=0\.04"):
        load_table(table.assign(vx=traffic["vx"], vy=traffic["vy"]))
    assert_traffic(load_table(table, time_unit=0.04), traffic)


def test_a_timestep_in_seconds_needs_no_setting(make_traffic, load_table, assert_traffic):
    traffic = make_traffic(step_s=1.0)
    assert_traffic(
        load_table(traffic[REQUIRED_COLUMNS].rename(columns={"time": "timestep"})), traffic
    )


def test_milliseconds_are_not_suggested_for_a_counter_named_time(make_traffic, load_table):
    traffic = make_traffic(step_s=0.04, speed_mps=1.2)
    with pytest.raises(InputError, match="90th-percentile speed") as error:
        load_table(traffic[REQUIRED_COLUMNS].assign(time=traffic["frame"]))
    assert "time_unit=ms" not in str(error.value)


@pytest.mark.parametrize("speed_scale", [1, 3.6, 2.237, -1])
def test_a_speed_column_in_a_common_unit_agrees_despite_noise(
    speed_scale, make_traffic, load_table
):
    table = make_traffic(step_count=100)[[*REQUIRED_COLUMNS, "speed"]]
    table[["x", "y"]] += np.random.default_rng(0).normal(0, 1, (len(table), 2))
    table.loc[50, "x"] += 5000
    assert load_table(table.assign(speed=speed_scale * table["speed"])).rows == len(table)


@pytest.mark.parametrize("scales", [[10, 1, 1, 1, 1], [1, 1, 3.28, 3.28, 1]])
def test_a_speed_column_detects_a_wrong_unit(scales, make_traffic, load_table):
    table = make_traffic()[[*REQUIRED_COLUMNS, "speed"]] * scales
    with pytest.raises(InputError, match="times the speed in its column speed"):
        load_table(table)
    assert "times the speed" in load_table(table, unit="m", time_unit="s").notes[0]


def test_speeds_stay_aligned_with_rows_across_blocks(make_traffic, load_table, monkeypatch):
    monkeypatch.setattr("v2xlab.mobility.traces.input_stream._BLOCK_CHARACTERS", 2000)
    for module in ("rows", "loading"):
        monkeypatch.setattr(f"v2xlab.mobility.traces.{module}.SAMPLE_ROWS", 50)
    summary = load_table(make_traffic(), window=[0.95, 9], unit="m", time_unit="s")
    assert (summary.rows, summary.notes) == (120, [])


@pytest.mark.parametrize(("step_s", "size_m"), [(0.2, 60), (1.0, 1500), (5.0, 300)])
@pytest.mark.parametrize("vehicle_count", [2, 40])
def test_without_a_header_the_motion_must_confirm_time_before_id(
    step_s, size_m, vehicle_count, make_traffic, load_table, assert_traffic
):
    traffic = make_traffic(step_s, vehicle_count, size_m=size_m)
    assert_traffic(load_table(traffic[REQUIRED_COLUMNS], header=False), traffic)
    id_first = traffic[["id", "time", "x", "y"]]
    with pytest.raises(InputError, match=r"trace\.id_column=1 and trace\.time_column=2"):
        load_table(id_first, header=False)
    assert_traffic(load_table(id_first, header=False, id_column=1, time_column=2), traffic)


def test_other_orders_without_a_header_are_rejected(make_traffic, load_table):
    traffic = make_traffic(step_s=1.0, vehicle_count=20).sort_values(["time", "id"])
    with_index = traffic[REQUIRED_COLUMNS].reset_index(drop=True).reset_index()
    one_cab = convert_to_degrees(traffic.query("id == 1")).assign(fare=0)
    for table in (with_index, one_cab[["y", "x", "fare", "time"]]):
        with pytest.raises(InputError, match=r"no header.*trace\.time_column"):
            load_table(table, header=False)


def test_a_date_identifies_the_time_column(make_traffic, load_table):
    traffic = convert_to_degrees(make_traffic(step_s=15.0), longitude=116.0)
    traffic["time"] = "2008-02-02 " + format_clock(traffic["time"])
    summary = load_table(traffic[["id", "time", "x", "y"]], header=False)
    pd.testing.assert_frame_equal(summary.table(), load_table(traffic[REQUIRED_COLUMNS]).table())


def test_unnamed_degrees_need_their_order(make_traffic, load_table):
    traffic = convert_to_degrees(make_traffic())
    latitude_first = traffic[["time", "id", "y", "x"]]
    with pytest.raises(InputError, match=r"latitude comes first, set trace\.x_column=4"):
        load_table(latitude_first, header=False)
    summary = load_table(latitude_first, header=False, x_column=4, y_column=3)
    assert summary.corners_m == load_table(traffic[REQUIRED_COLUMNS]).corners_m


def test_a_wkt_point_counts_as_two_columns(make_traffic, load_table, tmp_path):
    traffic = convert_to_degrees(make_traffic())
    expected = load_table(traffic[REQUIRED_COLUMNS]).corners_m
    x, y = traffic["x"].astype(str), traffic["y"].astype(str)
    table = pd.DataFrame({"WKT": "POINT (" + x + " " + y + ")"}).join(traffic[["time", "id"]])
    table.to_parquet(tmp_path / "points.parquet")
    for summary in (load_table(table), trace(tmp_path / "points.parquet")):
        assert summary.corners_m == expected
        assert "longitude first" in summary.notes[0]

    table = traffic[["time", "id"]].assign(point="POINT(" + y + " " + x + ")")
    with pytest.raises(InputError, match="order is ambiguous"):
        load_table(table, header=False)
    assert load_table(table, header=False, x_column=4, y_column=3).corners_m == expected
    table.loc[3, "point"] = "POINT EMPTY"
    with pytest.raises(InputError, match="line 5: x is 'POINT EMPTY'"):
        load_table(table)


def test_clock_times_pass_midnight(make_traffic, load_table, assert_traffic):
    traffic = make_traffic(step_s=1.0, step_count=60)
    summary = load_table(
        traffic[REQUIRED_COLUMNS].assign(time=format_clock(traffic["time"] + 86_370))
    )
    assert_traffic(summary, traffic)
    assert summary.last_time_s - summary.first_time_s == 59


def test_long_traces_need_dates_only_if_they_pass_midnight(make_traffic, load_table):
    traffic = make_traffic(step_s=2000.0, step_count=40, speed_mps=0.5)[REQUIRED_COLUMNS]
    assert load_table(traffic.assign(time=format_clock(traffic["time"]))).last_time_s == 78_000
    with pytest.raises(InputError, match="midnight"):
        load_table(traffic.assign(time=format_clock(traffic["time"] + 40_000)))


@pytest.fixture
def make_town(write_file):
    """A street along y = 0, under one polygon from x = 0 to `length_m`, and beside a building."""

    def make(length_m, polygon_type="building.yes"):
        polygons = f"""<additional><poly type="building" shape="0,20 50,20 50,40"/>
            <poly type="{polygon_type}" shape="0,-5 {length_m},-5 {length_m},5 0,5"/>
            </additional>"""
        path = write_file([(t, name, 10 * t + name, 0) for t in range(50) for name in range(8)])
        return path, {"trace.buildings": write_file(polygons, "town.poly.xml")}

    return make


def test_vehicles_must_stay_outside_buildings(make_town):
    path, overrides = make_town(48)
    assert "10% of the positions lie inside" in trace(path, overrides=overrides).notes[0]
    path, overrides = make_town(298)
    with pytest.raises(InputError, match=r"60% of the positions.*town\.poly\.xml"):
        trace(path, overrides=overrides)
    overrides |= {"mobility.trace": path, "links.count": 2, "spectrum.bands": 2}
    with pytest.raises(InputError, match="60% of the positions"):
        evaluate("random", overrides=overrides, drops=2)


@pytest.mark.parametrize("polygon_type", ["building.roof", "building.no"])
def test_structures_without_walls_are_not_obstacles(polygon_type, make_town):
    path, overrides = make_town(48, polygon_type)
    assert trace(path, overrides=overrides).buildings == 1
    overrides["trace.building_types"] = ["building", polygon_type]
    assert trace(path, overrides=overrides).buildings == 2


def test_a_coarse_raster_is_reported(make_town, monkeypatch):
    monkeypatch.setattr("v2xlab.mobility.traces.building_raster.MAX_CELLS", 50)
    path, overrides = make_town(1, "water")
    assert "cells of 3.2 m" in trace(path, overrides=overrides).notes[0]
