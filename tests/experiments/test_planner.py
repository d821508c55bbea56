import re
from pathlib import Path

import numpy as np
import pytest

from v2xlab import InputError, sweep
from v2xlab.experiments.config import load_study
from v2xlab.experiments.planner import Plan
from v2xlab.experiments.results import Results

STUDY = {"scenario": "paper-amarl", "schemes": ["amarl", "random"]}
PAYLOAD = "traffic.payload_bytes"


def count_jobs(study):
    plan = Plan(load_study(study), Path("unused"))
    return len(plan.trainings), len(plan.evaluations)


def test_only_training_axes_and_seeds_multiply_the_runs():
    axis = {PAYLOAD: np.array([1060, 2120, 3180])}
    assert count_jobs(STUDY | {"seeds": 2, "axes": axis}) == (6, 6 + 3)
    assert count_jobs(STUDY | {"seeds": 2, "test_axes": axis}) == (2, 6 + 3)
    assert count_jobs(STUDY | {"axes": {"train.batch_size": range(1, 4)}}) == (3, 3 + 1)


def test_experiments_share_equal_jobs():
    experiments = {"a": {}, "b": {"axes": {"power.v2v_max_dbm": [23, 33.0]}}}
    assert count_jobs(STUDY | {"experiments": experiments}) == (2, 4)


def test_reference_policies_are_jobs_that_all_schemes_share():
    study = {"scenario": "highway-games", "schemes": ["silent", "sps", "random"]}
    assert count_jobs(study) == (0, 3 + 1)  # With the search that scores 1.


def test_labels_are_inherited_and_can_be_replaced():
    labels = {"random": "Uniform", "traffic": {"payload_bytes": "Load (B)"}}
    study = load_study({"base": "amarl-quick", "labels": labels})
    assert (study.labels["random"], study.labels[PAYLOAD]) == ("Uniform", "Load (B)")
    assert study.labels["mobility.speed_mps"] == "Speed (m/s)"


@pytest.mark.parametrize("name", ["test", "labels"])
def test_experiment_may_have_the_name_of_a_table(name):
    study = load_study(STUDY | {"experiments": {name: {"axes": {PAYLOAD: [1060]}}}})
    assert study.experiments[name].axes == {PAYLOAD: [1060]}


def test_dotted_keys_equal_tables_and_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "road.toml").write_text('base = "paper-liang"\nlinks.count = 3')
    head = '\ufeffscenario = "road.toml"\r\nschemes = ["random"]\r\n'
    studies = []
    for body in ('[set]\n"spectrum.bands" = 2', "[set.spectrum]\nbands = 2"):
        (tmp_path / "mine.toml").write_text(head + body, encoding="utf-8")
        studies.append(load_study(tmp_path / "mine.toml"))
    assert studies[0] == studies[1]
    scenario = Plan(studies[0], tmp_path).points[0].scenario
    assert (scenario.links.count, scenario.spectrum.bands) == (3, 2)


def test_a_failure_does_not_reveal_the_absolute_path_of_a_variant(tmp_path):
    name = f"{Path(__file__).parents[2]}/examples/rule.py:Steady"
    study = load_study({"schemes": ["mine"], "variants": {"mine": {"policies": [name]}}})
    plan = Plan(study, tmp_path)
    results = Results(plan, {job: f"'{job.name}' failed." for job in plan.jobs})
    assert results.failures == ["'mine' in sweep: 'rule.py:Steady' failed."]


def test_the_example_in_the_docs_is_a_valid_study(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "studies.md").read_text()
    (tmp_path / "mine.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    assert count_jobs(tmp_path / "mine.toml")[0] == 12


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shemes": []}, "Did you mean 'schemes'"),
        ({"schemes": "amarl"}, "schemes = 'amarl': it should be a valid list"),
        ({"schemes": ["random", "random"]}, "listed twice"),
        ({"schemes": ["randon"]}, "Did you mean 'random'"),
        ({"seeds": 0}, "from 1 to 100"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"drops": 5}, "drops = 5"),
        ({"base": "amral"}, "Did you mean 'amarl'"),
        ({"axes": {PAYLOAD: 5}}, "should be a valid list"),
        ({"axes": {PAYLOAD: [1060, 1060.0]}}, "listed twice"),
        ({"axes": {PAYLOAD: [1060, -1]}}, f"'amarl' in sweep, {PAYLOAD} = -1: "),
        ({"axes": {"payload_bytes": [1]}}, f"Did you mean '{PAYLOAD}'"),
        ({"axes": {PAYLOAD: [1]}, "test": {PAYLOAD: 2}}, "cannot be changed for testing"),
        ({"test_axes": {"links.count": [3]}}, "trained for 4 links"),
        ({"test_axes": {"train.episodes": [3]}}, "belongs under 'set' or 'axes'"),
        ({"set": {"train.episods": 3}}, "Did you mean 'train.episodes'"),
        ({"schemes": ["random"], "axes": {"train.episodes": [3]}}, "train.episodes has no effect"),
        ({"x": "speed"}, "not an axis"),
        ({"metrics": ["delivery"]}, "not a metric"),
        ({"test": {"judged_on": "training-drops"}}, "needs a count in train.drops"),
        (
            {
                "schemes": ["amarl", "ippo"],
                "set": {"train.drops": 1},
                "test": {"judged_on": "training-drops"},
            },
            "ippo cannot be trained on recurring drops",
        ),
        ({"schemes": ["meta-rl"]}, "needs the 'local' view"),
        ({"experiments": {"../up": {}}}, "cannot name an experiment"),
        ({"experiments": ["a"]}, "one table for each name"),
        ({"labels": {"randon": "Random"}}, "labels: 'randon' is not an axis, a scheme or a metric"),
        ({"axes": {PAYLOAD: [1]}, "labels": {"payload_bytes": "B"}}, f"Did you mean '{PAYLOAD}'"),
        ({"labels": {"amarl": "A", "random": "A"}}, "'amarl' and 'random' are both labelled 'A'"),
        ({"labels": {"amarl": "random"}}, "'amarl' and 'random' are both labelled 'random'"),
        ({"labels": {"random": 3}}, "labels.random = 3: it should be a valid string"),
        ({"variants": {"a": {"policy": "sps", "policies": ["sps"]}}}, "conflicts with 'policies'"),
        (
            {"schemes": ["a"], "seeds": 3, "variants": {"a": {"policies": ["sps", "silent"]}}},
            "policies has 2 entries and the study has 3 training seeds",
        ),
        (
            {"schemes": ["a"], "variants": {"a": {"policies": ["amarl"]}}},
            "'amarl' is neither a built-in policy nor a run directory",
        ),
        ({"variants": {"a": {}}}, "'variants.a.policy' is missing"),
        (
            {
                "variants": {"amarl": {"policy": "amarl", "set": {PAYLOAD: 1}}},
                "axes": {PAYLOAD: [2]},
            },
            "which the experiment changes too",
        ),
        ({"axes": {PAYLOAD: range(1, 999), "links.count": range(1, 99)}}, "the limit is 20,000"),
    ],
)
def test_invalid_study_raises_before_any_file_is_written(changes, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        sweep(STUDY | changes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
