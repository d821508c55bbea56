import json
import re
import shutil
import signal
import time
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

from v2xlab import InputError, TrainingDiverged, evaluate, open_run, train
from v2xlab.algorithms.q_network import QPolicy
from v2xlab.training.checkpoints import load_tree
from v2xlab.training.trainer import Trainer, validate_policy

DATA = Path(__file__).parents[1] / "data"
FILES = {"run.json", "metrics.csv", "validation.csv", "last.safetensors", "weights.safetensors"}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


@pytest.fixture
def retrain(tmp_path, tiny_overrides):
    def train_into_tmp(changes=None, algorithm="amarl", **options):
        options = {"out": tmp_path / "run", "overrides": tiny_overrides | (changes or {})} | options
        return train(algorithm, "paper-amarl", progress=False, **options)

    return train_into_tmp


@pytest.fixture
def run_copy(run, tmp_path):
    return shutil.copytree(run.path, tmp_path / "run")


@pytest.fixture
def interrupted(run, tmp_path):
    (tmp_path / "run").mkdir()
    Trainer(run.run_config, tmp_path / "run").advance()
    return tmp_path / "run"


def test_a_run_directory_holds_its_config_and_logs(run):
    assert set(read_files(run.path)) == FILES
    config = json.loads((run.path / "run.json").read_text())
    assert (config["format_version"], config["seed"], config["algorithm"]) == (7, 0, "amarl")
    assert config["scenario"]["power"]["v2i_dbm"] == 35
    metrics = run.metrics()
    assert list(metrics["episode"]) == list(range(1, 51))
    assert list(metrics["epsilon"].iloc[[0, -1]]) == pytest.approx([1, 0.2])


def test_the_kept_weights_are_the_best_on_validation(retrain, tmp_path):
    kept = []
    for seed in range(4):
        run = retrain(seed=seed, out=tmp_path / str(seed))
        scores = run.validation().query("metric == 'objective'").set_index("episode")["mean"]
        assert list(scores.index) == [20, 40, 50]
        assert run.best_episode == scores.idxmax()
        rescored = validate_policy(run.run_config, QPolicy(run.network, "partial"))["objective"]
        assert rescored.mean == pytest.approx(scores.max())
        kept.append(run.best_episode)
    assert min(kept) < 50


def test_the_seed_determines_the_run(run, retrain, tmp_path):
    assert read_files(retrain().path) == read_files(run.path)
    other = read_files(retrain(seed=1, out=tmp_path / "other").path)
    assert other["last.safetensors"] != read_files(run.path)["last.safetensors"]


def test_a_killed_run_resumes_to_the_same_files(command, tiny_overrides, tmp_path):
    overrides = tiny_overrides | {"train.episodes": 300, "mobility.episodes_per_drop": 7}
    changes = [f"--set={key}={value}" for key, value in overrides.items()]
    killed = tmp_path / "killed"
    with command("train", "amarl", "--scenario=paper-amarl", "--out", killed, *changes) as process:
        while not (killed / "checkpoint.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match=r"unfinished.*--resume"):
        open_run(killed)

    with command("train", "amarl", "--out", killed, "--resume") as process:
        assert process.communicate()[0].startswith(str(killed))
    whole = train(
        "amarl", "paper-amarl", out=tmp_path / "whole", overrides=overrides, progress=False
    )
    assert read_files(killed) == read_files(whole.path)


def test_resuming_discards_rows_written_after_the_checkpoint(run, interrupted, retrain):
    with (interrupted / "metrics.csv").open("a") as log:
        log.write("21,0.5,0.")
    (interrupted / "checkpoint.safetensors.partial").write_bytes(b"half")
    assert read_files(retrain(resume=True).path) == read_files(run.path)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "metrics.csv"])
def test_a_damaged_checkpoint_is_not_resumed(name, interrupted, retrain):
    (interrupted / name).write_bytes((interrupted / name).read_bytes()[:-40])
    before = read_files(interrupted)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        retrain(resume=True)
    assert read_files(interrupted) == before


def test_an_existing_run_is_never_overwritten(run, run_copy, retrain):
    with pytest.raises(InputError, match="already holds a run"):
        retrain()
    with pytest.raises(InputError, match=r"links\.count = 4, not 3"):
        retrain({"links.count": 3}, resume=True)
    with pytest.raises(InputError, match=r"priority\.bus\.links = None"):
        retrain({"priority.bus.links": [1]}, resume=True)
    with pytest.raises(InputError, match="seed = 0, not 1"):
        retrain(seed=1, resume=True)
    with pytest.raises(InputError, match="algorithm = 'amarl'"):
        retrain(algorithm="amarl-no-attention", resume=True)
    assert retrain(resume=True).best_episode == run.best_episode
    assert read_files(run_copy) == read_files(run.path)


def test_an_unrelated_directory_is_not_modified(retrain, tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        retrain(out=tmp_path, resume=True)
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.csv"]


def test_checkpoints_do_not_change_the_training(run, retrain):
    other = retrain({"train.validate_every": 7})
    assert read_files(other.path)["last.safetensors"] == read_files(run.path)["last.safetensors"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", lambda x: x[:-9], "cannot be read"),
        ("weights.safetensors", lambda x: b"", "cannot be read"),
        ("weights.safetensors", lambda x: x[:-1] + bytes([x[-1] ^ 1]), "checksum"),
        ("run.json", lambda x: x[:-30], "run.json is damaged"),
        ("run.json", lambda x: b"[]", "run.json is damaged"),
        ("run.json", lambda x: x.replace(b'"seed"', b'"sead"'), "lacks 'seed'"),
        ("run.json", lambda x: x.replace(b'"count": 4', b'"count": 3'), "do not fit"),
        (
            "run.json",
            lambda x: x.replace(b'"format_version": 7', b'"format_version": 8'),
            "Upgrade",
        ),
        ("metrics.csv", lambda x: x[:-200], "truncated"),
    ],
)
def test_a_corrupt_file_is_named(name, damage, message, run_copy):
    (run_copy / name).write_bytes(damage((run_copy / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        open_run(run_copy).metrics()


def test_a_validation_metric_without_data_is_not_damage(run, run_copy):
    path, episode = run_copy / "validation.csv", run.run_config.settings.episodes
    text = path.read_text()
    path.write_text(f"{text}{episode},ratio,nan,nan,nan\n")
    assert open_run(run_copy).validation()["mean"].isna().sum() == 1
    path.write_text(f"{text}{episode},ratio,0.5")
    with pytest.raises(InputError, match="truncated"):
        open_run(run_copy).validation()


def test_training_that_goes_non_finite_stops(retrain, tmp_path):
    with pytest.raises(TrainingDiverged, match=r"non-finite in episode \d"):
        retrain({"train.learning_rate": 1e30})
    assert not list((tmp_path / "run").glob("*.safetensors"))


@pytest.mark.parametrize(
    "overrides",
    [{"train.hidden": [4096] * 8}, {"train.hidden": [4096], "train.batch_size": 65_521}],
    ids=["state", "temporaries"],
)
def test_an_oversized_run_is_refused_before_anything_is_written(overrides, retrain, tmp_path):
    with pytest.raises(InputError, match=r"GiB.*train\.batch_size.*links\.count"):
        retrain(overrides)
    assert not (tmp_path / "run").exists()


def test_an_oversized_array_is_refused_without_compilation(retrain, monkeypatch):
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda *_, **__: pytest.fail("It compiled."))
    with pytest.raises(InputError, match="GiB"):
        retrain({"train.hidden": [4096], "train.batch_size": 65_521})


def test_a_program_in_double_precision_gets_the_same_run(run, retrain):
    jax.config.update("jax_enable_x64", True)
    try:
        assert read_files(retrain().path) == read_files(run.path)
        x64_results = evaluate(run.path, drops=32, progress=False).results
    finally:
        jax.config.update("jax_enable_x64", False)
    assert x64_results == evaluate(run.path, drops=32, progress=False).results


def test_fine_tuning_starts_from_the_given_weights(run, retrain, tmp_path):
    """With a negligible learning rate, the final weights equal the initial ones."""
    tuned = retrain({"train.start_from": str(run.path), "train.learning_rate": 1e-12}, seed=1)
    for actual, expected in zip(*map(jax.tree.leaves, (tuned.network, run.network)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    with pytest.raises(InputError, match="holds amarl, not vdn"):
        retrain({"train.start_from": str(run.path)}, "vdn", out=tmp_path / "other")


def test_a_metric_plugin_is_not_part_of_a_run(run, interrupted, retrain):
    resumed = retrain({"plugins.metric": "unregistered"}, resume=True)
    assert read_files(resumed.path) == read_files(run.path)


def test_the_status_shows_the_headline_metrics(run, tmp_path):
    trainer = Trainer(run.run_config, tmp_path)
    trainer.advance()
    assert re.fullmatch(r"V2I.* [\d.]+ Mbps, Delivery.* [\d.]+", trainer.status)


def test_an_unfinished_format_6_run_resumes_with_its_optimiser_state(tmp_path):
    """The expected weights are those of the same run, finished by the release that began it."""
    directory = shutil.copytree(DATA / "run_format_6_unfinished", tmp_path / "run")
    (directory / "expected.safetensors").rename(tmp_path / "expected.safetensors")
    run = train("v2xnet", out=directory, resume=True, progress=False)
    expected, _ = load_tree(tmp_path / "expected.safetensors", run.network)
    assert eqx.tree_equal(run.network, expected, atol=1e-5)
    assert json.loads((directory / "run.json").read_text())["format_version"] == 7


def test_an_unfinished_format_1_run_resumes(tmp_path):
    directory = shutil.copytree(DATA / "run_format_1_unfinished", tmp_path / "run")
    run = train("amarl", out=directory, resume=True, progress=False)
    assert list(run.metrics()["episode"]) == list(range(1, 21))
    first_rows = (DATA / "run_format_1_unfinished" / "metrics.csv").read_text()
    assert (directory / "metrics.csv").read_text().startswith(first_rows)


@pytest.mark.parametrize(("version", "rows"), [(1, 20), (2, 20), (3, 4), (4, 3), (5, 20), (7, 2)])
def test_a_stored_run_opens_and_reproduces_its_validation(version, rows):
    run = open_run(DATA / f"run_format_{version}")
    assert len(run.metrics()) == rows
    stored = run.validation().query(f"episode == {run.best_episode}").set_index("metric")["mean"]
    scores = validate_policy(run.run_config, run.policy_for(run.scenario))
    assert {name: x.mean for name, x in scores.items()} == pytest.approx(dict(stored), rel=0.01)
