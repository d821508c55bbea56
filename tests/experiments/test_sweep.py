import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from v2xlab import InputError, evaluate, sweep
from v2xlab.experiments import jobs

PAYLOAD, V2I = "traffic.payload_bytes", "v2i_sum_rate_mbps"
NAME = r"=1+<b>$x_\input{a}%&"


@pytest.fixture(scope="module")
def study(tiny_overrides):
    return {
        "title": NAME,
        "scenario": "paper-amarl",
        "schemes": ["amarl", "random", NAME],
        "variants": {NAME: {"policy": "random", "set": {"power.v2v_max_dbm": 20}}},
        "seeds": 2,
        "drops": 100,
        "set": tiny_overrides,
        "test_axes": {PAYLOAD: [300, 900]},
        "metrics": [V2I],
    }


@pytest.fixture(scope="module")
def finished(study, tmp_path_factory):
    return sweep(study | {"learning_curves": True}, out=tmp_path_factory.mktemp("study"))


@pytest.fixture
def rerun(study, finished, tmp_path):
    """Run a changed study in a copy of the finished one's directory."""
    out = shutil.copytree(finished.report.parent, tmp_path / "out")
    return lambda **changes: sweep(study | changes, out=out, progress=False)


def test_the_results_are_those_of_train_and_evaluate(finished, run):
    out, query = finished.report.parent, f"metric == '{V2I}' and `{PAYLOAD}` == 900"
    by_seed = finished.tables["by_seed"].query(f"{query} and scheme == 'amarl'")
    runs = [out / x for x in by_seed["run"]]
    weights = [(x / "weights.safetensors").read_bytes() for x in (runs[0], run.path)]
    assert weights[0] == weights[1]
    direct = evaluate([*runs, "random"], overrides={PAYLOAD: 900}, drops=100, progress=False)
    *learned, baseline = (x.metrics[V2I] for x in direct.results)
    assert list(by_seed["mean"]) == pytest.approx([x.mean for x in learned])

    results, differences = (
        finished.tables[x].query(query).set_index("scheme") for x in ("results", "differences")
    )
    assert results.loc["random", "low"] == pytest.approx(baseline.low)
    mean = sum(x.mean for x in learned) / 2
    assert results.loc["amarl", "mean"] == pytest.approx(mean)
    assert differences.loc["amarl", "mean"] == pytest.approx(mean - baseline.mean)
    assert list(results["covers_training_seeds"]) == [True, False, False]
    # `evaluate` gives the same intervals for the same runs as one scheme.
    schemes = {"amarl": runs, "random": "random"}
    pooled = evaluate(schemes, overrides={PAYLOAD: 900}, drops=100, progress=False)
    for table, estimate in (
        (results, pooled["amarl"][V2I]),
        (differences, pooled.difference("amarl")[V2I]),
    ):
        assert list(table.loc["amarl", ["low", "high"]]) == pytest.approx(
            [estimate.low, estimate.high]
        )
    times = finished.tables["results"].query("metric == 'delivery_time_ms'")
    assert times["low"].min() >= 1
    assert times["high"].max() <= 10
    # Separate jobs are still paired by drop.
    paired = finished.tables["differences"].query(query).set_index("scheme").loc[NAME]
    assert (
        paired["low"]
        < paired["mean"]
        < paired["high"]
        < paired["low"] + baseline.high - baseline.low
    )


def test_the_files_are_complete_and_keep_names_as_text(finished):
    out, page = finished.report.parent, finished.report.read_text()
    assert (out / "figures/sweep.png").read_bytes().startswith(b"\x89PNG")
    pdf = (out / "figures/sweep.curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    assert "<b>$x" not in page
    assert "&lt;b&gt;$x" in page
    assert all(x.startswith("data:") for x in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert set(pd.read_csv(out / "results.csv")["scheme"]) == {"amarl", "random", f"'{NAME}"}
    escaped = r"=1+\textless{}b\textgreater{}\$x\_\textbackslash{}input\{a\}\%\& & 300 & "
    assert escaped in (out / "tables/sweep.tex").read_text()


@pytest.mark.usefixtures("skip_figures")
def test_job_is_reused_only_if_settings_seed_and_code_match(
    finished, rerun, tiny_overrides, monkeypatch, capsys
):
    assert (finished.cells_run, finished.cells_reused) == (10, 0)
    unchanged = rerun(title="Another", learning_curves=True)
    assert (unchanged.cells_run, unchanged.cells_reused) == (0, 10)
    pd.testing.assert_frame_equal(unchanged.tables["results"], finished.tables["results"])

    def count_jobs_run(**changes):
        return rerun(**changes).cells_run

    assert count_jobs_run(seeds=[1, 5]) == 3
    assert "3 of 10 jobs to run." in capsys.readouterr().err
    assert count_jobs_run(test_axes={PAYLOAD: [300, 600]}) == 4
    assert count_jobs_run(test_seed=1) == 8
    assert count_jobs_run(drops=101) == 8
    assert count_jobs_run(set=tiny_overrides | {"power.v2i_dbm": 30}) == 10
    monkeypatch.setattr(jobs, "get_code_version", lambda: "newer")
    assert count_jobs_run() == 10


def test_the_code_version_follows_the_simulator_and_not_the_reports(tmp_path, monkeypatch):
    package = shutil.copytree(Path(jobs.__file__).parents[1], tmp_path / "v2xlab")
    released = jobs.get_code_version()
    monkeypatch.setattr(jobs, "__file__", str(package / "experiments" / "jobs.py"))
    for name, is_same in (
        ("reporting/tables.py", True),
        ("experiments/study_report.py", True),
        ("experiments/evaluate.py", False),
        ("experiments/jobs.py", False),
        ("channel/fading.py", False),
        ("config/presets/urban.toml", False),
        ("training/weights/v2xnet/urban/weights.safetensors", False),
    ):
        (package / name).write_text("changed = True")
        previous, released = released, jobs.get_code_version.__wrapped__()
        assert (released == previous) == is_same


def test_failed_job_omits_only_its_points_and_stale_files_are_deleted(rerun, tmp_path):
    out = tmp_path / "out"
    (out / "tables/sweep.tex").write_text("edited by hand")
    (out / "figures/mine.png").write_text("mine")
    next(out.glob("cells/amarl-seed1-*/weights.safetensors")).write_bytes(b"damaged")
    result = rerun(experiments={"other": {}})
    assert len(result.failures) == 2
    assert all("'amarl' in other" in x and "damaged" in x for x in result.failures)
    assert set(result.tables["results"]["scheme"]) == {"random", NAME}
    assert "These points failed" in result.report.read_text()
    remaining = {x.name for x in (*out.glob("figures/*"), *out.glob("tables/sweep*"))}
    assert remaining == {"mine.png", "sweep.tex", "other.pdf", "other.png"}


def test_foreign_directory_is_not_modified(study, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        sweep(study, out=tmp_path)
    assert [x.name for x in tmp_path.iterdir()] == ["results.csv"]


def test_reports_show_only_the_names_of_absolute_paths(sumo_traces, tmp_path):
    paths = [shutil.copy(sumo_traces / "grid.fcd.xml", tmp_path), sumo_traces / "grid.fcd.xml"]
    settings = {"links.count": 2, "spectrum.bands": 2, "traffic.deadline_ms": 2}
    study = {"schemes": ["random"], "drops": 40, "set": settings, "axes": {"mobility.trace": paths}}
    result = sweep(study, out=tmp_path / "out", progress=False)
    labels = result.tables["results"]["mobility.trace"].unique()
    assert list(labels) == ["grid.fcd.xml", "grid.fcd.xml (2)"]
    for name in ("report.html", "results.csv", "by_seed.csv", "tables/sweep.tex"):
        text = (tmp_path / "out" / name).read_text()
        assert "grid.fcd.xml (2)" in text
        assert tmp_path.parent.name not in text


@pytest.mark.usefixtures("skip_figures")
def test_weights_trained_elsewhere_get_the_intervals_of_a_trained_scheme(finished, rerun):
    runs = [
        str(finished.report.parent / x) for x in finished.tables["by_seed"]["run"].dropna().unique()
    ]
    result = rerun(schemes=["amarl", "given", "random"], variants={"given": {"policies": runs}})
    assert result.cells_run == 0  # A run directory is identified by its content.
    for name in ("results", "by_seed", "differences"):
        trained, given = (
            result.tables[name]
            .query(f"scheme == '{x}'")
            .drop(columns=["scheme", "run"], errors="ignore")
            for x in ("amarl", "given")
        )
        pd.testing.assert_frame_equal(given.reset_index(drop=True), trained.reset_index(drop=True))


@pytest.mark.usefixtures("skip_figures")
def test_damaged_measurement_is_named(rerun, tmp_path):
    path = next(tmp_path.glob("out/cells/*.safetensors"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        rerun()
    path.unlink()
    assert rerun().cells_run == 1


@pytest.mark.usefixtures("skip_figures")
def test_separate_reference_jobs_give_the_scores_of_evaluate(tmp_path):
    names, settings = ["sps", "random"], {"links.count": 2, "spectrum.bands": 2}
    study = {"scenario": "highway-games", "schemes": names, "drops": 40, "set": settings}
    result = sweep(study, out=tmp_path, progress=False)
    scores = result.tables["results"].query("metric == 'normalised_score'").set_index("scheme")
    expected = evaluate(names, "highway-games", overrides=settings, drops=40, progress=False)
    assert result.cells_run == 3
    for name in names:
        score = expected[name]["normalised_score"]
        assert list(scores.loc[name, ["mean", "low", "high"]]) == [
            score.mean,
            score.low,
            score.high,
        ]
