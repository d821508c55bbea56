"""The papers' studies, with stub jobs whose synthetic results give known verdicts."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from v2xlab import InputError, reproduce
from v2xlab.evaluation.jackknife import Estimate, Quantity
from v2xlab.evaluation.summary import PolicyResult
from v2xlab.experiments import results
from v2xlab.experiments.config import BUILTIN_STUDIES, load_study
from v2xlab.experiments.jobs import EvaluationJob, TrainingJob
from v2xlab.reporting import study_page

V2I, V2V = "v2i_sum_rate_mbps", "v2v_sum_rate_mbps"


def compute_amarl_means(scheme, scenario, settings):
    load, power_dbm = scenario.traffic.payload_bytes / 1060 - 1, scenario.power.v2v_max_dbm
    speed = scenario.mobility.speed_mps[0]
    v2i, delivery = {"amarl": (50, 0.97), "amarl-no-attention": (47, 0.93)}.get(scheme, (45, 0.9))
    if scheme == "brute-force":
        v2i, load = 49, 0
    return {
        V2I: v2i - 0.2 * load + 0.05 * (power_dbm - 33) - 0.01 * speed,
        "delivery_probability": delivery - 0.009 * load + 0.002 * (power_dbm - 33) - 1e-4 * speed,
        "signalling_bits_per_slot": 768,
    }


def compute_priority_means(scheme, scenario, settings):
    v2v, v2i, own_db, common_db = {
        "priority-dqn": (2023, 7205, -38.6, -24.4),
        "c-decision": (1981, 6702, -23.5, -23.5),
        "solen": (2012, 7108, -24.2, -24.2),
        "gnn-rl": (1726, 6577, -24.3, -24.3),
    }.get(scheme, (794, 6348, -20.3, -20.3))
    weight, feedback = scenario.priority["emergency"].interference_weight, scenario.feedback
    if scheme == "priority-dqn":
        own_db += 5 * (weight < 8e5) + 4 * (settings.feedback_values != 3)
        v2v -= 300 * (weight > 8e5)
        for level, retained in (
            (feedback.input_noise_db, (0.82, 0.57)),
            (feedback.noise_db, (0.58, 0.86)),
        ):
            if level != "off" and level >= 0:
                v2v, v2i, own_db = v2v * retained[0], v2i * retained[1], common_db
    levels = {"priority": own_db - 30, "common": common_db - 30}
    return {V2V: v2v / 250, V2I: v2i / 250, "objective": 10} | {
        **{f"{x}_interference{y}_dbm": level for x, level in levels.items() for y in ("", "_p99")},
        "priority_interference_gap_db": common_db - own_db,
    }


@pytest.fixture
def stub_jobs(monkeypatch):
    def install(compute_means):
        configs = {}

        def train(job, on_progress):
            configs[job.directory] = job.config
            job.directory.mkdir(parents=True)
            (job.directory / "run.json").write_text(job.directory.name)
            (job.directory / "weights.safetensors").touch()

        def summarise_job(_, job):
            config = configs.get(job.source)
            scheme, settings = (config.algorithm, config.settings) if config else (job.name, None)
            means = compute_means(scheme, job.drops.scenario, settings)
            margin = Estimate(1.0, 1.0, 1.0)
            rate = SimpleNamespace(name="v2i_rate", subject="", unit="Mbps", verdict="holds")
            constraints = [SimpleNamespace(**vars(rate), margin=margin)]
            quantities = {name: Quantity(float(mean)) for name, mean in means.items()}
            return PolicyResult(scheme, "partial", {}, constraints), quantities

        log = pd.DataFrame({"episode": range(100), "objective": np.minimum(np.arange(100), 50)})
        monkeypatch.setattr(TrainingJob, "run", train)
        monkeypatch.setattr(EvaluationJob, "run", lambda *_: None)
        monkeypatch.setattr(results.Results, "_summarise_job", summarise_job)
        monkeypatch.setattr(results, "read_training_logs", lambda point: [log])
        # Layout and rendering take most of the time, and test_sweep.py covers them.
        monkeypatch.setattr(study_page, "render_figure", lambda x, _: x.get_suptitle().encode())

    return install


def list_failed_claims(result):
    claims = result.tables["claims"].query("verdict != 'holds'")
    return list(zip(claims["source"], claims["claim"], claims["verdict"], strict=True))


def test_amarl_claims_hold_on_the_results_that_the_paper_states(stub_jobs, tmp_path):
    stub_jobs(compute_amarl_means)
    result = reproduce("amarl", out=tmp_path, budget="quick", seeds=1, progress=False)
    assert list_failed_claims(result) == [
        ("Fig. 5", "Attention lowers the signalling", "does not hold")
    ]
    assert len(result.tables["claims"]) > 35
    for name in ("report.html", "figures/fig5-payload.pdf", "tables/claims.tex", "claims.csv"):
        assert "reduced" in (tmp_path / name).read_text().lower()


def test_priority_claims_hold_on_the_stated_results_except_a_contradiction(stub_jobs, tmp_path):
    stub_jobs(compute_priority_means)
    result = reproduce("priority", out=tmp_path, progress=False)
    assert list_failed_claims(result) == [
        # Training does not oversample close passes, so its mean reward has no lower bound.
        ("Fig. 4", "The reward rises, from the first tenth of training to the last", "no verdict"),
        ("Fig. 4", "It has settled over the last two tenths", "no verdict"),
        ("Fig. 7", "The V2I rate suffers less than the V2V rate", "does not hold"),
    ]
    sums = (
        result.tables["paper_units"].query("scheme == 'priority-dqn'").set_index("metric")["mean"]
    )
    assert list(sums) == pytest.approx([2023, 7205, -38.6, -24.4])
    assert "reduced" not in result.report.read_text().lower()


@pytest.mark.parametrize("name", BUILTIN_STUDIES)
def test_reduced_study_is_labelled(name):
    study = load_study({"base": name})
    assert study.heading.reduced == name.endswith("-quick")
    shortened = [key for key, x in study.experiments.items() if "shortened" in x.title]
    assert shortened == ["fig3-weight", "fig5-feedback"] * name.endswith("-short-sweeps")


@pytest.mark.parametrize(
    ("paper", "options", "message"),
    [
        ("amral", {}, "Did you mean 'amarl'"),
        ("amarl", {"budget": "short-sweeps"}, "Choose from: quick, paper"),
        ("amarl", {"seeds": 0}, "seeds must be"),
    ],
)
def test_invalid_arguments_raise_before_any_file_is_written(paper, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        reproduce(paper, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
