"""Synthetic traffic in the layouts of public data sets and of SUMO's outputs."""

import numpy as np
import pandas as pd
import pytest

from v2xlab import InputError, trace

FOOT_M = 0.3048
NGSIM_TIME_MS = 1_118_846_980_200


def convert_to_ngsim(traffic):
    x_ft, y_ft = traffic["x"] / FOOT_M, traffic["y"] / FOOT_M
    columns = {"Vehicle_ID": traffic["id"], "Frame_ID": traffic["frame"], "Total_Frames": 30}
    columns |= {"Global_Time": NGSIM_TIME_MS + 100 * traffic["frame"]}
    columns |= {"Local_X": x_ft, "Local_Y": y_ft, "Global_X": x_ft, "Global_Y": y_ft}
    return pd.DataFrame(columns | {"v_Vel": traffic["speed"] / FOOT_M, "Location": "us-101"})


def convert_to_highd(traffic):
    table = traffic[["frame", "id", "x", "y"]].assign(width=4.4, height=1.9)
    table = table.assign(xVelocity=traffic["vx"], yVelocity=traffic["vy"])
    return table.assign(frontSightDistance=99.0, precedingXVelocity=0.0, laneId=2)


def format_pneuma(position_count=50):
    lines = ["track_id; type; traveled_d; avg_speed; lat; lon; speed; lon_acc; lat_acc; time"]
    for index, agent_type in enumerate(["Car", "Pedestrian", "Medium Vehicle", "Bicycle"]):
        groups = (
            f"{37.98 + 4e-6 * frame:.6f}; 23.73{index}; 39.96; 0.0; 0.0; {0.04 * frame:.2f}; "
            for frame in range(position_count)
        )
        lines.append(f"{index}; {agent_type}; 22.2; 39.96; {''.join(groups)}")
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "dropped", [[], ["Local_X", "Local_Y", "Frame_ID"], ["Global_Time", "Total_Frames", "v_Vel"]]
)
def test_ngsim_subsets_keep_their_units(dropped, make_traffic, load_table, assert_traffic):
    traffic = make_traffic()
    summary = load_table(convert_to_ngsim(traffic).drop(columns=dropped))
    assert_traffic(summary, traffic)
    assert "NGSIM" in summary.notes[0]


def test_ngsim_in_metres_is_rejected_until_the_unit_is_set(
    make_traffic, load_table, assert_traffic
):
    traffic = make_traffic()
    table = convert_to_ngsim(traffic).assign(Local_X=traffic["x"], Local_Y=traffic["y"])
    with pytest.raises(InputError, match=r"agrees with trace\.unit=m"):
        load_table(table)
    assert_traffic(load_table(table, unit="m"), traffic)


def test_ngsim_reuses_ids(make_traffic, load_table, assert_traffic):
    traffic = make_traffic(vehicle_count=3)
    table = convert_to_ngsim(traffic)
    table.loc[table["Vehicle_ID"] == 3, ["Vehicle_ID", "Total_Frames"]] = [1, 412]
    summary = load_table(table)
    assert_traffic(summary, traffic)
    assert list(summary.table()["id"].unique()) == ["1/30", "2", "1/412"]


def test_separate_recordings_are_not_overlaid(make_traffic, load_table):
    table = convert_to_ngsim(make_traffic())
    table.loc[table["Frame_ID"] >= 20, "Location"] = "i-80"
    with pytest.raises(InputError, match="line 22: Location changes to 'i-80'"):
        load_table(table)
    assert load_table(table, window=[0, NGSIM_TIME_MS + 1900]).rows == 6 * 20


def test_highd_is_at_25_hz_unless_its_velocities_differ(make_traffic, load_table, assert_traffic):
    traffic = make_traffic(step_s=0.04)
    assert_traffic(load_table(convert_to_highd(traffic)), traffic)
    with pytest.raises(InputError, match=r"agrees with trace\.time_unit=0\.03333"):
        load_table(convert_to_highd(make_traffic(step_s=1 / 30)))


def test_ind_excludes_agents_without_a_length(make_traffic, load_table, assert_traffic):
    traffic = make_traffic(step_s=0.04)
    names = {"id": "trackId", "x": "xCenter", "y": "yCenter", "vx": "xVelocity", "vy": "yVelocity"}
    table = traffic.drop(columns=["time", "speed"]).rename(columns=names)
    summary = load_table(table.assign(recordingId=7, length=4.5 * (traffic["id"] > 2)))
    assert_traffic(summary, traffic.query("id > 2"))
    assert summary.person_rows == 60


def test_argoverse_2_keeps_motor_vehicles(make_traffic, tmp_path, assert_traffic):
    types = ["vehicle", "bus", "motorcyclist", "pedestrian", "cyclist", "static", "background"]
    types += ["construction", "riderless_bicycle", "unknown"]
    traffic = make_traffic(vehicle_count=len(types))
    names = {"id": "track_id", "frame": "timestep", "x": "position_x", "y": "position_y"}
    table = traffic[list(names)].rename(columns=names).assign(object_type=np.repeat(types, 30))
    table.to_parquet(tmp_path / "scenario.parquet")
    assert_traffic(trace(tmp_path / "scenario.parquet"), traffic.query("id <= 3"))


def test_argoverse_1_note_states_that_persons_are_included(
    make_traffic, load_table, assert_traffic
):
    traffic = make_traffic()
    table = {"TIMESTAMP": 315_968_653.4 + traffic["time"], "TRACK_ID": traffic["id"]}
    table |= {"OBJECT_TYPE": "OTHERS", "X": traffic["x"], "Y": traffic["y"], "CITY_NAME": "PIT"}
    summary = load_table(table)
    assert_traffic(summary, traffic)
    assert "cannot be told apart" in summary.notes[0]


@pytest.mark.parametrize(
    ("column", "vehicle_type", "other_type"),
    [
        ("agent_type", "car", "pedestrian/bicycle"),
        ("object_type", "vehicle", "PEDESTRIAN"),
        ("type", "vehicle.audi.tt", "walker.pedestrian.0003"),
        ("type_id", "vehicle.audi.tt", "traffic.traffic_light"),
        ("class", "moped", "Person"),
    ],
)
def test_a_type_column_identifies_non_vehicles(
    column, vehicle_type, other_type, make_traffic, load_table, assert_traffic
):
    traffic = make_traffic()
    summary = load_table(traffic.assign(**{column: [vehicle_type] * 120 + [other_type] * 60}))
    assert_traffic(summary, traffic.query("id <= 4"))
    assert summary.person_rows == 60
    assert other_type in summary.notes[0]


@pytest.mark.parametrize("position_count", [50, 4000])
def test_pneuma_has_a_trajectory_in_each_row(position_count, load_table):
    summary = load_table(format_pneuma(position_count))
    assert (summary.vehicles, summary.rows, summary.step_s) == (2, 2 * position_count, 0.04)
    track = summary.table().query("id == '0'")
    distance_m = np.hypot(np.ptp(track["x_m"]), np.ptp(track["y_m"]))
    assert distance_m == pytest.approx(0.444 * (position_count - 1), rel=1e-3)


def test_an_incomplete_pneuma_group_is_an_error_or_a_truncation(load_table):
    with pytest.raises(InputError, match="line 2: each row contains a whole trajectory"):
        load_table(format_pneuma().replace("39.96; 0.0; ", "", 1))
    assert load_table(format_pneuma()[:-20]).truncated


def format_sumo_xml(traffic, root="fcd-export", step="timestep time"):
    vehicle = '<vehicle id="{id:g}" x="{x}" y="{y}" speed="{speed}"/>\n'
    steps = (
        f'<{step}="{time_s}">{"".join(vehicle.format(**x) for x in rows.to_dict("records"))}'
        f"</{step.split()[0]}>"
        for time_s, rows in traffic.groupby("time")
    )
    return f"<{root}>{''.join(steps)}</{root}>"


@pytest.mark.parametrize(
    ("root", "step"), [("emission-export", "timestep time"), ("full-export", "data timestep")]
)
def test_emission_and_full_outputs_are_read(root, step, make_traffic, load_table, assert_traffic):
    traffic = make_traffic()
    summary = load_table(format_sumo_xml(traffic, root, step))
    assert_traffic(summary, traffic)
    assert summary.notes == []


def test_mesoscopic_jumps_are_not_interpreted_as_speeds(make_traffic, load_table, assert_traffic):
    traffic = make_traffic(step_s=1.0)
    segments = traffic.groupby([traffic["id"], traffic["frame"] // 14])
    traffic[["x", "y"]] = segments[["x", "y"]].transform("first")
    summary = load_table(format_sumo_xml(traffic))
    assert_traffic(summary, traffic)
    assert "--meso-interpolate-pos" in summary.notes[0]


@pytest.mark.parametrize(
    "content",
    [
        '<fcd-export><timestep time="0"><vehicle id="a" speed="1"/></timestep></fcd-export>',
        "timestep_time;vehicle_id;vehicle_speed\n0.00;a;1.00\n",
    ],
)
def test_sumo_output_without_positions_names_the_option(content, load_table):
    with pytest.raises(InputError, match=r"--fcd-output\.attributes"):
        load_table(content)


def test_sumo_tables_need_a_column_that_identifies_persons(make_traffic, load_table):
    table = make_traffic()[["time", "id", "x", "y"]]
    table.columns = ["timestep_time", "vehicle_id", "vehicle_x", "vehicle_y"]
    assert "cannot be told apart" in load_table(table).notes[0]
    lanes = ["a_0"] * 150 + [""] * 30
    assert load_table(table.assign(vehicle_lane=lanes)).person_rows == 30
    with pytest.raises(InputError, match=r"contains pedestrians.*cannot be told apart"):
        load_table(table.rename(columns=lambda name: name.replace("vehicle", "person")))


def test_ns2_node_ids_may_contain_dots(load_table):
    commands = (f'$ns_ at {t} "$node_(east.5) setdest {9 * t} 0 9"\n' for t in range(3))
    table = load_table("".join(commands)).table()
    assert list(zip(table["id"], table["x_m"], strict=True)) == [("east.5", x) for x in (0, 9, 18)]
