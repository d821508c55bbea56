import base64
import json
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from v2xlab import InputError, compare, evaluate, load_scenario
from v2xlab.experiments.compare import _list_baselines, _list_pretrained
from v2xlab.experiments.jobs import EvaluationJob

NAME = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def options(tmp_path_factory, tiny_overrides):
    out = tmp_path_factory.mktemp("comparison")
    return {
        "out": out,
        "overrides": tiny_overrides | {"name": NAME},
        "drops": 32,
        "seeds": 2,
        "policies": [f"{Path(__file__).parents[2]}/examples/rule.py:Steady"],
        "progress": False,
    }


@pytest.fixture(scope="module")
def comparison(options):
    return compare("paper-amarl", **options)


def test_report_is_self_contained_and_escapes_names(comparison):
    page = comparison.report.read_text()
    assert NAME not in page
    assert "&lt;script&gt;" in page
    targets = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(target.startswith("data:") for target in targets)
    assert sum(target.startswith("data:image/svg") for target in targets) == 5
    embedded = dict(re.findall(r'download="([^"]+)" href="[^,]+,([^"]+)"', page))
    files = {path.name: path.read_bytes() for path in comparison.report.parent.glob("*.csv")}
    assert {name: base64.b64decode(text) for name, text in embedded.items()} == files


def test_the_tables_agree_with_each_other(comparison):
    def read_table(name):
        return pd.read_csv(comparison.report.parent / f"{name}.csv")

    delivery = (
        read_table("results").query("metric == 'delivery_probability'").set_index("policy")["mean"]
    )
    assert {"silent", "random", "amarl-seed1", "amarl-no-attention-seed0", "brute-force"} < set(
        delivery.index
    )
    assert f"{delivery['rule.py:Steady']:.3f} <small>" in comparison.report.read_text()
    assert f"{delivery['random']:.3f} <small>" in comparison.report.read_text()
    ends = read_table("delivery_time").groupby("policy")["delivered_share"].last()
    assert ends.to_dict() == pytest.approx(delivery.to_dict(), abs=1e-6)
    frontier = read_table("frontier").query("metric == 'delivery_probability'")
    assert frontier["mean"].min() < delivery["v2xnet"] - 0.05
    assert "Used outside its training on paper-amarl" in comparison.report.read_text()
    sums = read_table("attention").groupby("link")["weight"].sum()
    assert list(sums) == pytest.approx([1] * 4, abs=1e-5)

    metric, evaluation = "v2i_sum_rate_mbps", comparison.evaluation
    estimates = [evaluation[f"amarl-seed{x}"][metric] for x in (0, 1)]
    over_seeds = comparison.over_seeds["amarl"][metric]
    assert over_seeds.mean == pytest.approx(np.mean([x.mean for x in estimates]))
    assert over_seeds.high - over_seeds.low > 0.9 * min(x.high - x.low for x in estimates)
    assert read_table("seeds")["covers_training_seeds"].all()
    assert not read_table("results")["covers_training_seeds"].any()

    others = [evaluation[f"amarl-no-attention-seed{x}"][metric].mean for x in (0, 1)]
    verdict = (
        read_table("verdicts").set_index(["rival", "metric"]).loc["amarl-no-attention", metric]
    )
    assert verdict["mean"] == pytest.approx(over_seeds.mean - np.mean(others), abs=1e-4)
    assert verdict["covers_training_seeds"]


def read_slider_data(comparison):
    return json.loads(
        re.search(r'id="episode-data">(.*?)</script>', comparison.report.read_text())[1]
    )


def test_slider_replays_the_mapped_drop(comparison):
    slider, data = read_slider_data(comparison), comparison.tables
    transmitters_m = data["vehicles"].loc[data["links"]["tx"], ["x_m", "y_m"]]
    np.testing.assert_allclose(slider["positions"][0][:4], transmitters_m, atol=0.06)
    assert slider["timesMs"] == list(range(1, 11))
    assert [x["name"] for x in slider["policies"]] == ["amarl-seed0", "rule.py:Steady"]
    band, load = (np.array(slider["policies"][0][x]) for x in ("band", "loadPercent"))
    assert (np.diff(load, axis=0) <= 0).all()
    assert (load[-1] < 100).any()
    assert (band[1:][load[:-1] == 0] == -1).all()
    assert (np.diff(load, axis=0)[band[1:] == -1] == 0).all()


def test_under_broadcast_sps_beats_random_selection_at_the_standards_density(tmp_path):
    settings = {"traffic.mode": "broadcast", "broadcast.periods": 5}
    result = compare("highway-nr", out=tmp_path, overrides=settings, drops=3, progress=False)
    for mode in ("sps", "sps-lte"):
        gain = result.evaluation.difference(mode, "random")
        assert gain["packet_reception_ratio"].low > 0.02
        assert gain["inter_reception_time_ms"].mean < -3
    curve = result.tables["by_distance"].query(
        "policy == 'random' and metric.str.endswith('ratio')"
    )
    assert list(curve["to_m"]) == list(range(20, 321, 20))
    assert curve["mean"].iloc[0] > 0.96 > 0.87 > curve["mean"].iloc[-1]
    for replay in read_slider_data(result)["policies"]:
        received, missed = (
            sum(len(x[n]) for slot in replay["packets"] for x in slot) for n in (2, 3)
        )
        ratio = result.evaluation[replay["name"]]["packet_reception_ratio"].mean
        assert received / (received + missed) == pytest.approx(ratio, abs=0.04)


def test_a_comparison_is_kept_unless_resumed_with_the_same_settings(comparison, options):
    page, weights = (
        comparison.report.read_bytes(),
        options["out"] / "amarl-seed0/weights.safetensors",
    )
    written_ns = weights.stat().st_mtime_ns
    with pytest.raises(InputError, match="already holds"):
        compare("paper-amarl", **options)
    with pytest.raises(InputError, match="Cannot resume"):
        compare("paper-liang", **options, resume=True)
    assert compare("paper-amarl", **options, resume=True).report.read_bytes() == page
    assert weights.stat().st_mtime_ns == written_ns


def test_evaluation_equals_that_of_evaluate_and_supports_every_method(comparison, options):
    sources = {"random": "random", "amarl-seed1": comparison.runs["amarl-seed1"]}
    actual = comparison.evaluation
    expected = evaluate(sources, actual.scenario, drops=32, progress=False)
    assert actual["amarl-seed1"] == expected["amarl-seed1"]
    assert actual.difference("amarl-seed1") == expected.difference("amarl-seed1")
    drops = actual.tabulate_drops().query(f"policy in {list(sources)}").reset_index(drop=True)
    pd.testing.assert_frame_equal(drops, expected.tabulate_drops())
    records = [x.record_slots("amarl-seed1", [3]) for x in (actual, expected)]
    np.testing.assert_array_equal(records[0].active, records[1].active)
    assert list(actual.policies) == [x.policy for x in actual.results]
    assert list(actual.policies) == [
        *("silent", "random", "least-interference", "best-sinr", "sps"),
        *(f"{name}-seed{seed}" for name in ("amarl", "amarl-no-attention") for seed in (0, 1)),
        *("rule.py:Steady", "v2xnet", "best-response", "brute-force"),
    ]


def test_resume_needs_no_job_cache_and_rejects_other_training_settings(
    comparison, options, tmp_path
):
    out = shutil.copytree(options["out"], tmp_path / "out", ignore=shutil.ignore_patterns("cells"))
    changed = options | {"out": out, "overrides": options["overrides"] | {"train.episodes": 60}}
    with pytest.raises(InputError, match=r"Cannot resume.*episodes"):
        compare("paper-amarl", **changed, resume=True)
    resumed = compare("paper-amarl", **options | {"out": out}, resume=True)
    assert resumed.evaluation == comparison.evaluation


def test_resume_deletes_the_unedited_tables_that_the_new_report_lacks(
    comparison, options, tmp_path
):
    out = shutil.copytree(options["out"], tmp_path / "out")
    (out / "training.csv").write_text("edited")
    changes = {"algorithms": [], "drops": 32, "resume": True, "progress": False}
    resumed = compare(comparison.evaluation.scenario, out=out, seed=1, **changes)
    assert {path.stem for path in out.glob("*.csv")} == {*resumed.tables, "training"}
    expected = evaluate("sps", comparison.evaluation.scenario, drops=32, seed=1, progress=False)
    assert resumed.evaluation["sps"] == expected["sps"] != comparison.evaluation["sps"]


@pytest.mark.parametrize("policies", [["v2xnet"], {"v2xnet-shipped": "sps"}, {"sps": "random"}])
def test_a_user_scheme_cannot_replace_another_scheme(policies, tmp_path):
    with pytest.raises(InputError, match="is taken"):
        compare("paper-amarl", out=tmp_path / "out", algorithms=["v2xnet"], policies=policies)
    assert not (tmp_path / "out").exists()


def test_no_training_reports_on_a_scheme_with_one_policy_per_seed(comparison, tmp_path):
    runs = [comparison.runs[f"amarl-seed{seed}"] for seed in (0, 1)]
    options = {"out": tmp_path, "algorithms": [], "drops": 32, "progress": False}
    result = compare(comparison.evaluation.scenario, policies={"mine": runs}, **options)
    assert (result.runs, result.over_seeds) == ({}, {})
    assert result.evaluation["mine"] == comparison.over_seeds["amarl"]
    assert "mine" in result.report.read_text()
    assert [x.name for x in tmp_path.iterdir() if x.is_dir()] == ["cells"]


def test_error_of_a_job_is_raised_unchanged(comparison, tmp_path):
    def fail_on_many_drops(view):
        return np.zeros(view.load.shape, int) + 1 // (view.load.shape[1] < 16)

    options = {"out": tmp_path, "algorithms": [], "drops": 32, "progress": False}
    with pytest.raises(ZeroDivisionError):
        compare(comparison.evaluation.scenario, policies=fail_on_many_drops, **options)
    assert not (tmp_path / "report.html").exists()


def test_python_policies_run_in_the_thread_that_receives_ctrl_c(comparison, tmp_path, monkeypatch):
    def interrupt_python_policy(job, on_progress):
        if job.name == "mine" and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    monkeypatch.setattr(EvaluationJob, "run", interrupt_python_policy)
    policies = {"mine": lambda view: np.zeros(view.load.shape, int)}
    options = {"out": tmp_path, "algorithms": [], "progress": False}
    with pytest.raises(KeyboardInterrupt):
        compare(comparison.evaluation.scenario, policies=policies, **options)


RULES = "silent random least-interference best-sinr sps"


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("urban", {}, f"{RULES} v2xnet best-response"),
        ("paper-priority", {}, f"{RULES} v2xnet v2xnet-bs solen solen-original optimum"),
        ("highway-nr", {"traffic.mode": "broadcast"}, "random least-interference sps sps-lte"),
    ],
)
def test_default_baselines(preset, overrides, expected):
    scenario = load_scenario(preset, overrides)
    distributed, centralised = _list_baselines(scenario)
    assert [*distributed, *_list_pretrained(scenario, {}), *centralised] == expected.split()
