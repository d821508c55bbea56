import gzip
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from v2xlab import InputError, trace

with zipfile.ZipFile(Path(__file__).parents[2] / "data" / "sumo_traces.zip") as archive:
    EXPECTED = json.loads(archive.read("expected.json"))
BERLIN_OFFSET_M = np.array([398790.46, 5809246.45])
REFERENCE_FILES = {"osm": "osm_xy.fcd.xml"}


def load_positions_m(directory, name):
    """Return the positions in network coordinates, indexed by time and SUMO id."""
    expected, table = EXPECTED[name], trace(directory / name).table()
    table["id"] = table["id"].astype(str).replace(expected.get("node_to_sumo_id", {}))
    table = table.round({"time_s": 3}).set_index(["time_s", "id"])
    return table - BERLIN_OFFSET_M * (expected["coordinates"] in ("lonlat_deg", "utm_m"))


@pytest.mark.parametrize("name", EXPECTED)
def test_every_sumo_output_loads_with_the_expected_statistics(name, sumo_traces):
    expected, summary = EXPECTED[name], trace(sumo_traces / name)
    keys_by_field = {
        "vehicles": "distinct_vehicles",
        "rows": "vehicle_rows",
        "step_s": "step_length",
        "time_steps": "time_steps",
        "first_time_s": "first_time",
        "last_time_s": "last_time",
        "most_at_once": "max_simultaneous",
        "person_rows": "person_rows",
    }
    assert {x: getattr(summary, x) for x in keys_by_field} == {
        x: expected[y] for x, y in keys_by_field.items()
    }
    assert (
        summary.truncated == expected.get("truncated", False) == ("truncated" in str(summary.notes))
    )
    is_in_degrees = expected["coordinates"] == "lonlat_deg"
    assert summary.unit == ("deg" if is_in_degrees else "m")
    if not is_in_degrees:
        box = [expected["bbox"][x] for x in ("xmin", "ymin", "xmax", "ymax")]
        np.testing.assert_allclose(np.ravel(summary.corners_m), box, atol=0.011, rtol=0)
        table = summary.table().round({"time_s": 3}).set_index(["time_s", "id"])
        for sample in expected["spots"]:
            actual_m = table.loc[sample["time"], sample["id"]]
            np.testing.assert_allclose(actual_m, [sample["x"], sample["y"]], atol=0.011, rtol=0)

    simulation = expected["simulation"]
    actual_m = load_positions_m(sumo_traces, name)
    reference_m = load_positions_m(
        sumo_traces, REFERENCE_FILES.get(simulation, f"{simulation}.fcd.xml")
    )
    np.testing.assert_allclose(
        actual_m, reference_m.loc[actual_m.index], atol=0.1 if is_in_degrees else 0.011
    )


@pytest.mark.parametrize(
    "name", ["grid.fcd.xml", "grid.fcd.csv", "grid.fcd.csv.gz", "grid.ns2mobility.tcl"]
)
def test_truncated_file_loads_complete_steps_and_adds_a_note(name, sumo_traces, write_file):
    content, full_table = (sumo_traces / name).read_bytes(), trace(sumo_traces / name).table()
    for size in np.random.default_rng(0).integers(len(content) // 3, len(content) - 500, 12):
        if content[size - 1 : size + 1].count(b"\n") or content[size - 1] in b'0123456789;"':
            size = content.rindex(b"\n", 0, size) + 9  # Make the last line detectably partial.
        summary = trace(write_file(content[:size], f"{size}-{name}"))
        assert summary.truncated
        assert f"last complete step, at {summary.last_time_s:g} s" in summary.notes[-1]
        expected = full_table[full_table["time_s"] <= summary.last_time_s].astype({"id": str})
        pd.testing.assert_frame_equal(
            summary.table().astype({"id": str}), expected.reset_index(drop=True)
        )


def test_degrees_are_never_interpreted_as_metres(sumo_traces):
    with pytest.raises(InputError, match="look like degrees"):
        trace(sumo_traces / "osm_geo.fcd.csv", overrides={"trace.unit": "m"})
    with pytest.raises(InputError, match="not longitude"):
        trace(sumo_traces / "osm_xy.fcd.xml", overrides={"trace.unit": "deg"})


def test_a_window_and_an_area_keep_only_their_rows(sumo_traces):
    path, selection = sumo_traces / "grid.fcd.xml", {"window": [20, 40], "area": [0, 0, 130, 300]}
    expected = (
        trace(path).table().query("20 <= time_s <= 40 and 0 <= x_m <= 130 and 0 <= y_m <= 300")
    )
    assert 0 < trace(path, overrides={"trace": selection}).rows == len(expected)


def format_fcd(body, prolog=""):
    return f'{prolog}<fcd-export>\n<timestep time="0">\n{body}\n</timestep>\n</fcd-export>'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_fcd('<vehicle id="a" x="1"/>'), "line 3: the attribute 'y' is missing"),
        (format_fcd('<vehicle id="a" x="1" y="north"/>'), "line 3: y is 'north', not a number"),
        (format_fcd('<vehicle id="a" x="1" y="nan"/>'), "line 3: y is 'nan', not a number"),
        (
            format_fcd('<vehicle id="a" x="1" y="2"/>\n<vehicle id="a" x="1" y="9"/>'),
            "line 4.*line 3",
        ),
        (format_fcd("<vehicle id=a>"), "line 3: invalid XML"),
        (format_fcd('<vehicle id="&a;" x="1" y="2"/>'), "undefined entity"),
        (
            format_fcd('<vehicle id="&a;" x="1" y="2"/>', '<!DOCTYPE x [<!ENTITY a "b">]>'),
            "DOCTYPE",
        ),
        (format_fcd("&a;", '<!DOCTYPE x [<!ENTITY a SYSTEM "other.txt">]>'), "DOCTYPE"),
        (format_fcd('<person id="a" x="1" y="2"/>'), "no vehicle positions"),
        ("<net><edge/></net>", "sumo --fcd-output"),
        (b"PAR1 and no more", "readable only once closed"),
        (gzip.compress(b"time,id,x,y\n" + b"1" * 300_000 * 40), "longer than the limit"),
        ("", "no vehicle positions"),
    ],
    ids=lambda x: "",
)
def test_invalid_file_is_rejected_with_its_cause(content, message, write_file):
    with pytest.raises(InputError, match=message):
        trace(write_file(content))


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.xml").open("wb") as file:
        file.truncate(33 * 10**9)
    with pytest.raises(InputError, match="larger than the limit"):
        trace(tmp_path / "huge.xml")
