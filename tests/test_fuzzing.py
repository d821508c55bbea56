"""Corrupt files and invalid values give a result or an `InputError`, and no other exception."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import pytest

from v2xlab import InputError, Scenario, budget, load_scenario, open_run, scenarios
from v2xlab.config.loading import parse_override
from v2xlab.config.roads import TraceSettings
from v2xlab.config.section import list_fields
from v2xlab.experiments.config import load_study
from v2xlab.experiments.planner import Plan
from v2xlab.mobility.traces.loading import load_trace
from v2xlab.mobility.traces.polygons import load_outlines

DATA = Path(__file__).parent / "data"
ITERATION_COUNT = 60
TOKENS = [
    *("", "nan", "inf", "-inf", "1e999", "1e300", "-1", "0", "9" * 30, "true", "[]", "[[]]", "{}"),
    *('"', '""', "'", "<", "&x;", "\0", "\n", "\r", ";", ",", " ", "é", "1,5", "12:30"),
    *('"\\u0000"', "2024-02-30T00:00:00", "[1, 2]", '["a"]', "{a = 1}", "1979-05-27"),
    *("9" * 5000, "[" * 2000),
]


def mutate(content, rng):
    """Return `content` with one to three spans or whole words replaced."""
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        end = start + rng.choice([0, 1, 3, 40])
        if rng.random() < 0.5:
            end = start
            while start and content[start - 1 : start] not in b'\n ,;="':
                start -= 1
            while content[end : end + 1] not in b'\n ,;="':
                end += 1
        offset = rng.randrange(len(content) + 1)
        token = rng.choice(TOKENS).encode()
        replacements = [token, token, token, content[offset : offset + 60], rng.randbytes(2)]
        content = content[:start] + rng.choice(replacements) + content[end:]
    return content


@pytest.fixture
def fuzz(tmp_path):
    def run(content, read):
        outcomes = []
        for seed in range(ITERATION_COUNT):
            path = tmp_path / f"seed-{seed}"
            path.write_bytes(mutate(content, random.Random(seed)))
            try:
                read(path)
                outcomes.append("read")
            except InputError:
                outcomes.append("rejected")
            except Exception as error:
                error.add_note(f"With seed {seed}.")
                raise
            path.unlink()
        assert "rejected" in outcomes

    return run


@pytest.mark.parametrize(
    "name",
    [
        "grid.fcd.xml",
        "grid.fcd.csv",
        "osm_geo.fcd.csv",
        "grid.fcd.parquet",
        "grid.ns2mobility.tcl",
        "table",
    ],
)
def test_corrupt_traces(name, sumo_traces, fuzz):
    def read(path):
        trace = load_trace(path, TraceSettings())
        assert np.isfinite(trace.position_m).all()
        assert trace.time_ms.min() == 0

    rows = (f"08:00:{t:02};car {n};{9 * t},5;{n}\n" for t in range(9) for n in range(3))
    table = ("Time;ID;X;Y\n" + "".join(rows)).encode()
    content = table if name == "table" else (sumo_traces / name).read_bytes()
    fuzz(content if name.endswith("parquet") else content[:6000], read)


def test_corrupt_building_files(write_file, fuzz):
    trace = load_trace(write_file([(t, "a", 9 * t, 0) for t in range(9)]), TraceSettings())
    polygon = '<poly id="a" type="building" shape="0,5 20,5 20,30 0,30"/>'
    content = f'<additional><location netOffset="0,0" projParameter="!"/>{polygon}</additional>'
    fuzz(content.encode(), lambda x: load_outlines(trace, TraceSettings(buildings=str(x))))


def test_corrupt_scenario_files(fuzz):
    lines = scenarios("paper-priority").splitlines()
    fuzz("\n".join(x for x in lines if not x.startswith("#")).encode(), load_scenario)


def test_corrupt_study_files(fuzz, tmp_path):
    study = """scenario = "paper-amarl"\nschemes = ["random", "quiet"]\nseeds = [0, 1]\ndrops = 40
    x = "links.count"\nvariants.quiet = { policy = "silent", set = { power.v2i_dbm = 3 } }
    axes.links.count = [2, 3]\ntest_axes.traffic.payload_bytes = [100]\nmetrics = ["objective"]"""
    fuzz(study.encode(), lambda path: Plan(load_study(path), tmp_path / "out", False))


def test_corrupt_run_configs(fuzz, tmp_path):
    def read(path):
        (tmp_path / "run.json").write_bytes(path.read_bytes())
        open_run(tmp_path)

    stored = DATA / "run_format_1"
    (tmp_path / "weights.safetensors").symlink_to(stored / "weights.safetensors")
    fuzz(json.dumps(json.loads((stored / "run.json").read_text())).encode(), read)


def test_corrupt_slot_files(fuzz):
    slot = {"positions_m": [[0, 0], [100, 0], [0, 50]], "link_tx": [0], "link_rx": [1], "band": [0]}
    fuzz(json.dumps(slot | {"power_dbm": [23], "uplink_tx": [2]}).encode(), budget)


def test_any_value_for_any_setting():
    rng, loaded_count = random.Random(0), 0
    for key in list_fields(Scenario):
        for value in rng.sample(TOKENS, min(ITERATION_COUNT // 10, len(TOKENS))):
            with contextlib.suppress(InputError):
                loaded_count += bool(
                    load_scenario("urban", dict([parse_override(f"{key}={value}")]))
                )
    assert loaded_count > 10
