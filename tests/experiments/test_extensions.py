"""A user's algorithm and metric, from the examples, in studies and comparisons."""

from pathlib import Path

import pytest

from v2xlab import InputError, compare, sweep
from v2xlab.core.importing import import_user_module
from v2xlab.experiments import study_report

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAINING = {
    "train.episodes": 8,
    "train.parallel_episodes": 2,
    "train.validate_every": 8,
    "train.validation_drops": 8,
    "train.hidden_size": 4,
}
STUDY = {
    "scenario": "paper-amarl",
    "schemes": ["recurrent-ac", "random"],
    "seeds": 3,
    "drops": 40,
    "set": TRAINING | {"traffic.deadline_ms": 5, "traffic.payload_bytes": 300},
    "learning_curves": True,
}


@pytest.fixture(scope="module", autouse=True)
def _register_plugins():
    for name in ("recurrent_actor_critic.py", "jain_index.py"):
        import_user_module(name, EXAMPLES)


def test_algorithm_and_metric_reach_the_figure_and_the_latex_table(tmp_path, monkeypatch):
    figure_texts = []

    def collect_texts(figure, _):
        figure.draw_without_rendering()
        texts = figure.findobj(lambda artist: hasattr(artist, "get_text"))
        figure_texts.append(" ".join(word for x in texts for word in x.get_text().split()))
        return {"pdf": b"", "png": b""}

    monkeypatch.setattr(study_report, "render_images", collect_texts)
    first = sweep(STUDY, out=tmp_path, progress=False)
    assert (first.failures, first.cells_run) == ([], 3 + 3 + 1)
    assert set(first.tables["learning_curves"]["scheme"]) == {"recurrent-ac"}

    changes = {"metrics": ["jain_index"], "labels": {"recurrent-ac": "Recurrent A2C"}}
    result = sweep(STUDY | changes, out=tmp_path, progress=False)
    assert (result.failures, result.cells_run, result.cells_reused) == ([], 3 + 1, 3)
    rows = result.tables["results"].query("metric == 'jain_index'").set_index("scheme")
    row, by_seed = (
        rows.loc["recurrent-ac"],
        result.tables["by_seed"].query("metric == 'jain_index'"),
    )
    assert row["mean"] == pytest.approx(by_seed.query("scheme == 'recurrent-ac'")["mean"].mean())
    assert 0 <= row["low"] < row["mean"] < row["high"] <= 1
    assert (row["seeds"], row["covers_training_seeds"]) == (3, True)

    latex = (tmp_path / "tables/sweep.tex").read_text()
    assert "Jain's index" in latex
    assert f"Recurrent A2C & {row['mean']:.3f}" in latex
    assert "Jain's index" in figure_texts[-1]
    assert "Recurrent A2C" in figure_texts[-1]


def test_unregistered_metric_is_rejected_with_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'jain_index'"):
        sweep({"schemes": ["random"], "metrics": ["jain_indx"]}, out=tmp_path)


@pytest.mark.usefixtures("random_baseline_only")
def test_algorithm_with_its_own_settings_is_compared_under_broadcast(tmp_path):
    overrides = TRAINING | {"train.episodes": 2, "train.parallel_episodes": 1}
    overrides |= {"train.validation_drops": 2, "traffic.mode": "broadcast"}
    overrides |= {"mobility.vehicles": 12, "broadcast.periods": 1, "broadcast.warm_up_periods": 1}
    options = {"overrides": overrides, "drops": 2, "seeds": 2, "progress": False}
    result = compare("highway-nr", out=tmp_path, algorithms=["recurrent-ac"], **options)
    assert result.runs["recurrent-ac-seed1"].run_config.settings.hidden_size == 4
    assert result.over_seeds["recurrent-ac"]["packet_reception_ratio"].covers_training_seeds
