import numpy as np
import pytest

from v2xlab import InputError, trace

ROWS = [
    (t, name, 100.25 + 12.5 * t, y) for t in range(4) for name, y in (("007", 1.5), ("b", -2.5))
]
TABLE = "time,id,x,y\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS)
BODY = TABLE.partition("\n")[2]


def load_rows(path, **settings):
    table = trace(path, overrides={"trace": settings}).table()
    table["time_s"] = (table["time_s"] - table["time_s"].min()).round(3)
    return sorted(table.round(6).itertuples(index=False, name=None))


def format_rows(format_row):
    return "".join(format_row(*row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", "  "),
        TABLE.replace("\n", "\r\n"),
        TABLE.rstrip().replace("-", "\N{MINUS SIGN}"),
        "\ufeffTime (s),ID,X [m],Y [m]\n" + BODY,
        "Drive 3, of 2024\n\n" + TABLE,
        TABLE.replace("\n", "\n\n,,,\n"),
        TABLE + BODY,
        "time,id,x,y\n" + "\n".join(BODY.splitlines()[::-1]) + "\n",
        "y,note,Vehicle_ID,x,time_ms\n"
        + format_rows(lambda t, i, x, y: f'{y},"a, b",{i},{x},{t}000'),
        "time,id,x,y\n" + format_rows(lambda t, i, x, y: f"2024-02-01 08:30:0{t},{i},{x},{y}"),
        format_rows(lambda t, i, x, y: f"{21600 + t} {i} {x} {y} 12.5"),  # TAPAS Cologne
    ],
    ids=range(14),
)
def test_table_variants_give_the_same_rows(content, write_file):
    assert load_rows(write_file(content)) == ROWS


@pytest.mark.parametrize("header", [True, False])
def test_ngsim_is_in_feet_and_milliseconds(header, write_file):
    names = "Vehicle_ID,Frame_ID,Total_Frames,Global_Time,Local_X,Local_Y" + ",more" * 12 + "\n"
    body = format_rows(
        lambda t, i, x, y: (
            f"{i},{t},4,{1118846980200 + 1000 * t},{x / 0.3048},{y / 0.3048}" + ",0" * 12
        )
    )
    assert load_rows(write_file(names + body if header else body.replace(",", "  "))) == ROWS


def test_settings_name_the_columns_and_their_units(write_file):
    path = write_file("a,b,c,d\n" + format_rows(lambda t, i, x, y: f"{y},{x},{i},{25 * t}"))
    settings = {"time_column": "D", "id_column": 3, "x_column": "b", "y_column": "a"}
    assert load_rows(path, **settings, time_unit=0.04) == ROWS


@pytest.mark.parametrize("ids", [["1.1", "1.10"], ["7", "007"], ["1", "9" * 30], ["true", "TRUE"]])
def test_ids_that_look_like_numbers_stay_text(ids, write_file):
    path = write_file([(t, name, 9 * t, n) for t in range(3) for n, name in enumerate(ids)])
    assert {row[1] for row in load_rows(path)} == set(ids)


def test_degrees_become_metres(write_file):
    """At the equator, a thousandth of a degree of latitude is 110.57 m."""
    path = write_file("time,id,lat,lon\n0,a,-0.002,-75\n10,a,-0.001,-75\n")
    assert trace(path).extent_m == pytest.approx([0, 110.57], abs=0.06)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.replace(",y", ",height"), "line 1: there is no column for y.*trace.y_column"),
        (TABLE.replace("112.75", "far", 1), "line 4: x is 'far', not a number"),
        ("Title\n\n" + TABLE.replace("112.75", "", 1), "line 6: x is empty"),
        (TABLE + "1,b,0,0\n", r"line 10: the vehicle 'b' is at \(0, 0\), but line 5"),
        (TABLE.replace(".", ","), "line 2: the row has more than 4 cells"),
        ('time,id,x,y\n0,a,"1,234",0\n1,a,"1,244",0\n', "line 2.*decimals or thousands"),
        (
            "time,id,x,y\n" + format_rows(lambda t, i, x, y: f"{t}000,{i},{x},{y}"),
            "trace.time_unit=ms",
        ),
        ("0,7,n/a,1.5\n1,7,9,1.5\n2,7,18,1.5\n", "line 1: x is 'n/a'"),
        (TABLE + "12,Total,952,-4\n", "a row of sums, 'Total'"),
        (TABLE + "0,c,1e6,0\n", "the limit is 200"),
        (TABLE.encode("utf-16"), "Save it as UTF-8"),
        (f"time,id,x,y\n0,a,0,0\n1,a,{'9' * 30},0\n", "the limit is 200"),
    ],
    ids=range(12),
)
def test_error_names_its_cause_and_line(content, message, write_file):
    with pytest.raises(InputError, match=message):
        trace(write_file(content))


def test_too_many_rows_are_rejected(write_file, monkeypatch):
    monkeypatch.setattr("v2xlab.mobility.traces.rows.MAX_ROWS", 7)
    with pytest.raises(InputError, match="which is the limit"):
        trace(write_file(TABLE))


def test_ns2_node_moves_to_its_destination_and_stops(write_file):
    commands = """$node_(0) set X_ 0
        $node_(0) set Y_ 0
        $ns_ at 2.0 "$node_(0) setdest 30 40 10"
        $ns_ at 9.0 "$node_(0) setdest 30 0 20"
        $ns_ at 10.0 "$node_(0) setdest 0 0 1"
        """
    table = trace(write_file(commands)).table()
    actual_m = [np.interp([1, 4.5, 8, 10], table["time_s"], table[x]) for x in ("x_m", "y_m")]
    np.testing.assert_allclose(actual_m, [[0, 15, 30, 30], [0, 20, 40, 20]], atol=1e-6)


def test_ns2_set_command_moves_a_node_instantly(write_file):
    commands = """$node_(0) set X_ 0
        $node_(0) set Y_ 0
        $ns_ at 0.0 "$node_(0) setdest 100 0 10"
        $ns_ at 4.0 "$node_(0) set Y_ 9"
        $ns_ at 6.0 "$node_(0) setdest 40 109 10"
        $ns_ at 9.0 "$node_(0) setdest 0 0 0"
        """
    table = trace(
        write_file(commands), overrides={"trace": {"unit": "m", "time_unit": "s"}}
    ).table()
    actual_m = [np.interp([2, 4, 6, 9], table["time_s"], table[x]) for x in ("x_m", "y_m")]
    np.testing.assert_allclose(actual_m, [[20, 40, 40, 40], [0, 9, 9, 39]], atol=0.01)
