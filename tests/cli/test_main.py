import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from v2xlab.cli.main import main


@pytest.fixture
def v2xlab(monkeypatch, capsys, tmp_path):
    """Run a command line in an empty directory, and return the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["v2xlab", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_json_is_alone_on_stdout_and_progress_goes_to_stderr(command):
    arguments = "evaluate random silent --scenario paper-liang --drops 50 --json".split()  # noqa: SIM905
    with command(*arguments, env=os.environ | {"XLA_FLAGS": ""}) as process:
        out, err = process.communicate()
    results = json.loads(out)["results"]
    assert [(x["policy"], x["view"]) for x in results] == [
        ("random", "partial"),
        ("silent", "partial"),
    ]
    assert all(x["low"] <= x["mean"] <= x["high"] for x in results[0]["metrics"].values())
    assert "100/100" in err


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["scenarios"], ["scenarios", "urban"]]
)
def test_light_commands_do_not_import_jax(arguments):
    line = [sys.executable, "-X", "importtime", "-m", "v2xlab", *arguments]
    process = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "typer" in process.stderr
    assert "jax" not in process.stderr


def test_printed_toml_is_utf8_in_any_locale(command, tmp_path):
    (tmp_path / "mine.toml").write_text('name = "Köln"', encoding="utf-8")
    options = {"env": os.environ | {"PYTHONIOENCODING": "ascii"}, "encoding": "utf-8"}
    with command("scenarios", tmp_path / "mine.toml", **options) as process:
        assert 'name = "Köln"' in process.communicate()[0]


def test_compare_on_a_trace_uses_a_new_directory_and_reveals_no_path(
    v2xlab, tiny_overrides, sumo_traces, tmp_path
):
    (tmp_path / "runs/paper-amarl-1").mkdir(parents=True)
    trace = shutil.copy(sumo_traces / "osm_geo.fcd.csv", tmp_path)
    overrides = {"links.count": 1, "spectrum.bands": 2, "mobility.trace": "osm_geo.fcd.csv"}
    changes = " ".join(f"--set {k}={v}" for k, v in (tiny_overrides | overrides).items())
    status, out, _ = v2xlab(
        f"compare --scenario paper-amarl --algorithm amarl --drops 8 --episodes 3 {changes}"
    )
    assert status == 0
    assert "Paired difference from random" in out
    assert out.endswith("Report: runs/paper-amarl-2/report.html\n")
    page = Path("runs/paper-amarl-2/report.html").read_text()
    assert "The test split of osm_geo.fcd.csv, 66.75 to 89 s" in page
    assert str(tmp_path) not in page
    (west, south), (east, north) = json.loads(v2xlab(f"trace {trace} --json")[1])["corners_m"]
    vehicles = pd.read_csv("runs/paper-amarl-2/vehicles.csv")
    assert (vehicles["x_m"].between(west, east) & vehicles["y_m"].between(south, north)).all()

    Path(trace).write_text(Path(trace).read_text().replace("13.52765", "13.52766"))
    assert "has changed" in v2xlab("train amarl --out runs/paper-amarl-2/amarl --resume")[2]


def test_trace_summarises_and_draws_without_jax(sumo_traces, tmp_path):
    arguments = ["trace", sumo_traces / "persons.fcd.xml", "--out", tmp_path / "map.png"]
    line = [sys.executable, "-X", "importtime", "-m", "v2xlab", *arguments]
    process = subprocess.run(line, capture_output=True, encoding="utf-8", check=True)
    assert "at most 22 at once" in process.stdout
    assert "positions of pedestrians" in process.stdout
    assert "jax" not in process.stderr
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_compare_on_priority_classes_reports_on_them(
    v2xlab, tiny_overrides, short_priority_overrides, tmp_path
):
    overrides = {"traffic.payload_bytes": "unlimited", "links.count": 2, "train.feedback_values": 5}
    changes = " ".join(
        f"--set {k}={v}" for k, v in (tiny_overrides | short_priority_overrides | overrides).items()
    )
    status, out, _ = v2xlab(f"compare --scenario paper-priority --drops 32 --out c {changes}")
    assert status == 0
    assert all(text in out for text in ("The emergency links", "The common links", "Constraints"))
    page = (tmp_path / "c/report.html").read_text()
    assert "delivery" not in page.split("<h2>Data and settings")[0].lower()
    assert page.count("data:image/svg") == 4

    def read_means(name):
        return pd.read_csv(tmp_path / f"c/{name}.csv").pivot(
            index="policy", columns="metric", values="mean"
        )

    results, sums = read_means("results"), read_means("paper_units")
    assert {"priority-dqn", "c-decision", "gnn-rl", "solen", "optimum"} < set(results.index)
    assert {"v2xnet", "v2xnet-bs"} < set(results.index)
    assert results.loc["c-decision", "signalling_bits_per_slot"] == 2 * (5 * 32 + 2)
    assert list(sums["v2v_rate"]) == pytest.approx(list(500 * results["v2v_sum_rate_mbps"]))
    in_db = results["common_interference_dbm"] + 30
    assert list(sums["common_interference"]) == pytest.approx(list(in_db))
    assert f"{sums.loc['optimum', 'v2i_rate']:.0f} <small>" in page
    assert len(pd.read_csv(tmp_path / "c/constraints.csv")) == 3 * len(results)


def test_sweep_prints_its_table_and_a_failed_job_gives_exit_1(v2xlab, tiny_overrides, tmp_path):
    changes = "\n".join(f"{k} = {v}" for k, v in tiny_overrides.items())
    study = f"""scenario = "paper-amarl"
        schemes = ["amarl"]
        drops = 100
        axes.train.learning_rate = [1e-3, 1e30]
        [set]
        {changes}"""
    (tmp_path / "mine.toml").write_text(study)
    status, out, err = v2xlab("sweep mine.toml --out s --quiet")
    assert status == 1
    assert err.startswith("4 of 4 jobs to run.")
    assert "train.learning_rate = 1e+30: Training in" in err
    assert [line.split()[1] for line in out.splitlines() if line.startswith("amarl")] == ["0.001"]
    assert out.endswith("Report: s/report.html\n")


def test_named_list_is_one_scheme_over_seeds_but_a_path_stays_a_path(v2xlab, run, tmp_path):
    shutil.copytree(run.path, tmp_path / "rate=1,2")
    status, out, _ = v2xlab("evaluate mine=random,silent rate=1,2 --drops 32 --json --quiet")
    results = {x["policy"]: x["metrics"]["v2i_sum_rate_mbps"] for x in json.loads(out)["results"]}
    assert status == 0
    assert {name: x["covers_training_seeds"] for name, x in results.items()} == {
        "mine": True,
        "rate=1,2": False,
    }


def test_train_lists_the_algorithms(v2xlab):
    status, out, _ = v2xlab("train --list")
    assert status == 0
    assert {"amarl", "v2xnet", "qmix"} < {line.split()[0] for line in out.splitlines()}


def test_budget_prints_a_table_or_json(v2xlab, reference, tmp_path):
    case = reference("liang_slots.json")[0]
    (tmp_path / "slot.json").write_text(json.dumps(case))
    _, out, _ = v2xlab("budget slot.json --scenario paper-liang --json")
    assert json.loads(out)["v2i_se"] == pytest.approx(case["v2i_se"], abs=1e-3)
    assert f"{case['v2i_se'][1]:.3f}" in v2xlab("budget slot.json --scenario paper-liang")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate randon", "Did you mean 'random'?"),
        ("sweep missing.toml --out s", "Cannot read missing.toml"),
        ("reproduce liang --out s", "Choose from: amarl, priority"),
        ("evaluate amarl", "must be trained first"),
        ("evaluate .", "has no run.json"),
        ("evaluate nowhere:Mine", "Cannot import"),
        ("evaluate math:pi", "not a v2xlab.Policy"),
        ("evaluate random --scenario paper-amral", "Did you mean 'paper-amarl'?"),
        ("evaluate random --drops 1", "drops must be"),
        ("evaluate random --seed -1", "seed must be"),
        ("evaluate random --reference silent", "not among the policies"),
        ("evaluate brute-force", "best-response"),
        ("train priority-dqn --out x", "--set view=local"),
        ("train priority-dqn --out x --set view=local", "65,536 joint actions"),
        ("compare --scenario paper-priority --set links.count=16", "4,294,967,296 joint"),
        ("compare --scenario paper-priority --set train.feedback_value=2", "Did you mean"),
        ("compare --algorithm gnn", "Did you mean 'gnn-rl'?"),
        ("evaluate random --set priority.bus.links=[8]", "link 8, which does not exist"),
        ("train amral --out x", "Did you mean 'amarl'?"),
        ("train amarl --out x --set train.batchsize=1", "Did you mean 'train.batch_size'?"),
        ("train amarl --out x --episodes 0", "train.episodes = 0"),
        ("compare --set traffic.payload_bytes=nan", "finite"),
        ("compare --drops 0", "drops must be"),
        ("compare --no-training --algorithm amarl", "--no-training is incompatible"),
        ("compare --no-training --episodes 5", "train.episodes has no effect"),
        ("compare --no-training --seeds 2", "seeds = 2 has no effect"),
        ("compare --seeds 3 --policy mine=sps,random", "'mine' has 2 policies"),
        ("evaluate mine=sps,", "has an empty policy"),
        ("evaluate mine=sps mine=random", "given twice"),
        ("compare --resume", "needs --out"),
        ("budget missing.json", "Cannot read missing.json"),
        ("trace missing.xml", "Cannot read"),
        ("trace missing.xml --out map.gif", "must end in .png"),
        ("compare --set mobility.trace=missing.xml", "Cannot read"),
        ("compare --set traffic.mode=broadcast --seeds 2", "requires traffic.mode = 'unicast'"),
        ("scenarios urbna", "Did you mean 'urban'?"),
    ],
)
def test_bad_input_gives_one_line_and_exit_2_and_writes_nothing(line, message, v2xlab, tmp_path):
    status, out, err = v2xlab(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
