"""Kills, full disks, concurrent writers, untrusted directories and oversized settings."""

import errno
import itertools
import json
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import pandas as pd
import pytest

from v2xlab import InputError, evaluate, open_run, reproduce, sweep, train
from v2xlab.evaluation import measurement
from v2xlab.training.trainer import Trainer

# A shell starts background jobs with SIGINT ignored. The delay lets a signal arrive mid-run.
SLOW_TRAINER = """
import signal, time
from v2xlab.training.trainer import Trainer
signal.signal(signal.SIGINT, signal.default_int_handler)
Trainer.advance = lambda x, advance=Trainer.advance: (advance(x), time.sleep(2))
"""


def read_files(directory):
    files = (x for x in directory.rglob("*") if x.is_file() and x.suffix != ".partial")
    return {str(x.relative_to(directory)): x.read_bytes() for x in files if x.name != ".lock"}


@pytest.fixture
def hook_writes(monkeypatch):
    """Call `before` whenever a file is about to be made durable, or to be renamed."""

    def install_hook(before):
        for owner, name in ((os, "fsync"), (Path, "replace")):
            original = getattr(owner, name)
            monkeypatch.setattr(
                owner,
                name,
                lambda *x, original=original, name=name: (before(name), original(*x))[1],
            )

    return install_hook


@pytest.fixture
def snapshot_writes(hook_writes, tmp_path):
    """Copies of a directory as SIGKILL would leave it at each write, with that write truncated."""

    def collect_snapshots(directory, job):
        snapshots, is_active = [], True

        def take_snapshot(step):
            if is_active:
                snapshots.append(shutil.copytree(directory, tmp_path / f"killed-{len(snapshots)}"))
                for partial in snapshots[-1].rglob("*.partial"):
                    os.truncate(partial, partial.stat().st_size // 2)

        hook_writes(take_snapshot)
        job()
        is_active = False
        return snapshots

    return collect_snapshots


@pytest.fixture
def train_into(tiny_overrides):
    options = {"overrides": tiny_overrides, "resume": True, "progress": False}
    return lambda out: train("amarl", "paper-amarl", out=out, **options)


@pytest.fixture
def study(tiny_overrides):
    return {
        "scenario": "paper-amarl",
        "schemes": ["amarl", "random"],
        "drops": 100,
        "set": tiny_overrides,
    }


@pytest.fixture
def skip_figures(monkeypatch):
    monkeypatch.setattr("v2xlab.experiments.study_report.plot_results", lambda *_: [])


def test_training_that_is_killed_at_any_write_ends_with_the_same_files(
    run, train_into, snapshot_writes, tmp_path
):
    snapshots = snapshot_writes(tmp_path / "run", lambda: train_into(tmp_path / "run"))
    assert len(snapshots) > 15
    for directory in snapshots:
        with pytest.raises(InputError, match=r"unfinished|not a run (folder|directory)"):
            open_run(directory)
    for directory in snapshots[::3]:
        assert read_files(train_into(directory).path) == read_files(run.path)


def test_a_full_disk_at_any_write_keeps_the_last_checkpoint(run, train_into, hook_writes, tmp_path):
    def fail_write(step):
        if step == "fsync" and next(writes) == write_limit:
            raise OSError(errno.ENOSPC, "No space left on device")

    hook_writes(fail_write)
    for write_limit in itertools.count():
        directory, writes = tmp_path / str(write_limit), itertools.count()
        try:
            train_into(directory)
            break
        except OSError as error:
            assert str(directory) in str(error)
        assert not [*directory.glob("*.partial"), *directory.glob("weights.*")]
        # run.json and the logs' headers, then two logs and a checkpoint.
        assert (directory / "checkpoint.safetensors").exists() == (write_limit >= 6)
        if write_limit % 4 == 1:
            assert read_files(train_into(directory).path) == read_files(run.path)
    assert write_limit > 10


@pytest.mark.usefixtures("skip_figures")
def test_report_is_never_mixed_with_another_studys_files(
    study, snapshot_writes, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "v2xlab.experiments.executors.get_core_count", lambda: 1
    )  # No other writer.
    out, changed = tmp_path / "out", study | {"test_seed": 1}

    def read_report_files(directory):
        return {k: v for k, v in read_files(directory).items() if not k.startswith("cells")}

    sweep(study, out=out, progress=False)
    old = read_report_files(out)
    snapshots = snapshot_writes(out, lambda: sweep(changed, out=out, progress=False))
    new = read_report_files(out)
    assert old["results.csv"] != new["results.csv"]
    for directory in snapshots:
        assert read_report_files(directory) in (old, new) or "report.html" not in read_report_files(
            directory
        )
    for directory in snapshots[::4]:
        unfinished = 4 - len(list(directory.glob("cells/*.safetensors")))
        assert sweep(changed, out=directory, progress=False).cells_run == unfinished
        assert read_report_files(directory) == new


@pytest.mark.usefixtures("skip_figures")
def test_full_disk_stops_a_study_and_keeps_its_last_report(study, hook_writes, tmp_path):
    def fail_write(step):
        if step == "fsync" and any(tmp_path.glob(full_at)):
            raise OSError(errno.ENOSPC, "No space left on device")

    sweep(study, out=tmp_path, progress=False)
    before = read_files(tmp_path)
    hook_writes(fail_write)
    for full_at in ("cells/*.partial", "report.html.partial"):  # noqa: B007
        with pytest.raises(OSError, match="No space"):
            sweep(study | {"test_seed": 1}, out=tmp_path, progress=False)
        assert before.items() <= read_files(tmp_path).items()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
def test_interrupted_reproduce_writes_no_verdicts_and_keeps_its_jobs(error, tmp_path, monkeypatch):
    def run_first_job(job, on_progress):
        if next(started):
            raise error
        job.directory.mkdir(parents=True)

    started = itertools.count()
    monkeypatch.setattr("v2xlab.experiments.jobs.TrainingJob.run", run_first_job)
    monkeypatch.setattr("v2xlab.experiments.jobs.EvaluationJob.run", lambda *_: None)
    with pytest.raises(type(error)):
        reproduce("priority", budget="quick", seeds=1, out=tmp_path, progress=False)
    assert {x.name for x in tmp_path.iterdir()} == {".lock", "study.json", "cells"}
    assert len(list(tmp_path.glob("cells/*"))) == 1


@pytest.mark.usefixtures("skip_figures")
def test_process_locks_its_directory_and_sigint_loses_no_checkpoint(
    study, command, tmp_path, monkeypatch
):
    lines = [f"{k} = {json.dumps(v)}" for k, v in study.items() if k != "set"]
    lines += [f"set.{k} = {v}" for k, v in study["set"].items()]
    (tmp_path / "mine.toml").write_text("\n".join(lines))
    out = tmp_path / "out"
    with command(
        "sweep", tmp_path / "mine.toml", "--out", out, "--quiet", first=SLOW_TRAINER
    ) as process:
        while not (checkpoints := list(out.glob("cells/*/checkpoint.safetensors"))):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(InputError, match="Another process"):
                sweep(study, out=out)
            with pytest.raises(InputError, match="Another process"):
                train("amarl", out=checkpoints[0].parent, resume=True)
        finally:
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not (out / "report.html").exists()

    advance, chunks = Trainer.advance, []
    monkeypatch.setattr(Trainer, "advance", lambda x: (advance(x), chunks.append(x.episode)))
    resumed = sweep(study, out=out, progress=False)
    assert chunks[0] > 20
    uninterrupted = sweep(study, out=tmp_path / "whole", progress=False)
    pd.testing.assert_frame_equal(resumed.tables["results"], uninterrupted.tables["results"])


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_untrusted_run_directory_executes_no_code(run, tmp_path, monkeypatch):
    directory, sentinel = shutil.copytree(run.path, tmp_path / "theirs"), tmp_path / "ran"
    (directory / "theirs.py").write_text(f"open({str(sentinel)!r}, 'w')")
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    config = json.loads((directory / "run.json").read_text())
    with_plugin = {"scenario": config["scenario"] | {"plugins": {"view": "theirs"}}}
    for changes in ({"algorithm": "theirs"}, {"algorithm": "theirs.py:x"}, with_plugin):
        (directory / "run.json").write_text(json.dumps(config | changes))
        with pytest.raises(InputError, match="theirs"):
            evaluate(directory, progress=False)
    (directory / "run.json").write_text(json.dumps(config))
    (directory / "weights.safetensors").write_bytes(pickle.dumps(Payload(sentinel)))
    with pytest.raises(InputError, match="damaged"):
        open_run(directory)
    assert not sentinel.exists()


def test_resuming_an_untrusted_run_follows_no_symlink(run, train_into, tmp_path):
    directory, target = tmp_path / "theirs", tmp_path / "mine"
    directory.mkdir()
    Trainer(run.run_config, directory).advance()
    target.write_text("mine")
    for name in ("checkpoint.safetensors.partial", "last.safetensors"):
        (directory / name).symlink_to(target)
    train_into(directory)
    assert target.read_text() == "mine"


@pytest.mark.parametrize(
    "line",
    [
        "evaluate sps --set sps.interval_slots=1000 "
        "--set traffic.deadline_ms=1000 --set traffic.slot_ms=0.1",
        "train ippo --out never --set links.count=2 --set spectrum.bands=2 "
        "--set mobility.vehicles=10000 --set traffic.deadline_ms=1 --episodes 60000 "
        "--set train.parallel_episodes=60000 --set train.validate_every=60000",
    ],
)
def test_oversized_job_is_rejected_under_a_memory_limit_of_4_gb(
    line, command, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # The limit is on the host's memory.
    set_limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)"
    sizes = "--scenario paper-amarl --set links.count=512 --set spectrum.bands=128 --quiet"
    with command(
        *line.replace(" --", f" {sizes} --", 1).split(), cwd=tmp_path, first=set_limit
    ) as process:
        try:
            assert "GiB" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 2
    assert not list(tmp_path.iterdir())


def test_large_batch_is_split(monkeypatch):
    def run_evaluation():
        sizes.clear()
        short = {"traffic.deadline_ms": 10, "traffic.payload_bytes": 300}
        result = evaluate("random", "paper-amarl", overrides=short, drops=100, progress=False)
        return result.table(), sizes[-1]

    sizes, program = [], measurement.compile_program
    monkeypatch.setattr(
        measurement, "compile_program", lambda *x: sizes.append(len(x[-1])) or program(*x)
    )
    expected, default_size = run_evaluation()
    monkeypatch.setattr(measurement, "_LARGE_BATCH_BYTES", 20_000)
    actual, size = run_evaluation()
    assert size < default_size
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)
