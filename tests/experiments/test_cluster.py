"""A real scheduler and two worker processes, on loopback only and without dashboards."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import distributed
import equinox as eqx
import jax
import numpy as np
import pandas as pd
import psutil
import pytest

from v2xlab import InputError, Policy, compare, open_run, sweep
from v2xlab.core.importing import import_user_module
from v2xlab.experiments import cluster as cluster_module
from v2xlab.experiments.executors import run_jobs

EXAMPLES = Path(__file__).parents[2] / "examples"
USER_MODULE = """
import numpy as np
import v2xlab
from cluster_helper import BAND

def fixed(view):
    return np.full(view.load.shape, BAND)

def broken(view):
    return 1 // 0

@v2xlab.plugin("v2i_loss")
def indoors(path):
    return path.standard_db + 10 * BAND
"""
pytestmark = pytest.mark.usefixtures("skip_figures")
LOOPBACK_OPTIONS = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory, processes = tmp_path_factory.mktemp("cluster"), []

    def start_process(*arguments):
        with (directory / "log").open("a") as log:
            line = [
                sys.executable,
                "-m",
                "dask",
                *arguments,
                *LOOPBACK_OPTIONS,
                "--scheduler-file=at.json",
            ]
            processes.append(subprocess.Popen(line, cwd=directory, stdout=log, stderr=log))

    try:
        start_process("scheduler", "--port=0")
        for name in "01":
            start_process(
                "worker", "--nthreads=1", "--no-nanny", f"--name={name}", "--local-directory=."
            )
        with distributed.Client(
            scheduler_file=directory / "at.json", set_as_default=False
        ) as client:
            client.wait_for_workers(2, timeout=120)
            yield client, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_tables_equal_the_local_ones_even_if_a_worker_is_killed(
    cluster, tiny_overrides, tmp_path, monkeypatch
):
    client, processes = cluster
    for process in processes:
        sockets = psutil.Process(process.pid).net_connections()
        assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}

    user_directory = tmp_path / "own"
    user_directory.mkdir()
    (user_directory / "cluster_own.py").write_text(USER_MODULE)
    (user_directory / "cluster_helper.py").write_text("BAND = 1")
    rows = (f"{t},{n},{(30 * n + 9 * t) % 400},{5 * n}\n" for t in range(20) for n in range(6))
    (user_directory / "road.csv").write_text("time,id,x,y\n" + "".join(rows))
    import_user_module("cluster_own.py", user_directory)
    monkeypatch.chdir(user_directory)
    study = {
        "scenario": "paper-amarl",
        "schemes": ["amarl", "cluster_own.py:fixed", "cluster_own.py:broken"],
        "seeds": 2,
        "drops": 40,
        "set": tiny_overrides | {"mobility.trace": "road.csv", "plugins.v2i_loss": "indoors"},
        "test_axes": {"traffic.payload_bytes": [300, 900]},
    }
    local = sweep(study, out=tmp_path / "local", progress=False)
    assert len(local.failures) == 2
    assert all(re.search(r"broken.*ZeroDivisionError.*cluster_own.py", x) for x in local.failures)

    # Workers cannot read this directory by its path, as on a cluster that shares no files.
    def deny_access(directory):
        def check_access(event, arguments):
            if event == "open" and str(arguments[0]).startswith(directory):
                raise PermissionError(arguments[0])

        sys.addaudithook(check_access)

    client.run(deny_access, str(tmp_path))
    with ThreadPoolExecutor() as pool:
        options = {"out": tmp_path / "remote", "scheduler": client.scheduler.address}
        future = pool.submit(sweep, study, progress=False, **options)
        while not future.done() and not any(
            x["metrics"]["task_counts"].get("executing") and x["metrics"]["memory"] > 3e8
            for x in client.scheduler_info()["workers"].values()
            if str(x["name"]) == "0"
        ):
            time.sleep(0.1)
        assert not future.done()
        processes[1].kill()
        remote = future.result(timeout=300)
    assert remote.failures == local.failures
    for name, table in local.tables.items():
        pd.testing.assert_frame_equal(remote.tables[name], table, check_exact=True)
    (run, _) = sorted(tmp_path.glob("remote/cells/amarl-*"))
    assert open_run(run).scenario.mobility.trace == str(user_directory / "road.csv")
    assert json.loads((run / "run.json").read_text())["sha256"]

    assert sweep(study, out=tmp_path / "remote", progress=False).cells_reused == 6
    (user_directory / "cluster_helper.py").write_text("BAND = 2  # changed")
    study["schemes"] = ["amarl"]
    assert sweep(study, out=tmp_path / "remote", progress=False).cells_reused == 0


def test_workers_get_the_current_version_of_a_lazily_imported_helper(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lazy.py").write_text(
        "def rule(view):\n    import lazy_helper\n    raise ValueError(lazy_helper.VERSION)"
    )
    study = {"schemes": ["lazy.py:rule"], "drops": 40, "set": {"traffic.deadline_ms": 10}}
    for version in ("first", "other"):
        (tmp_path / "lazy_helper.py").write_text(f"VERSION = '{version}'")
        result = sweep(study, out="out", scheduler=cluster[0], progress=False)
        assert f"ValueError: {version}" in result.failures[0]


@pytest.mark.usefixtures("random_baseline_only")
def test_compare_on_workers_equals_a_local_comparison(cluster, tmp_path):
    for name in ("recurrent_actor_critic.py", "jain_index.py"):
        import_user_module(name, EXAMPLES)
    overrides = {"traffic.deadline_ms": 5, "traffic.payload_bytes": 300, "train.hidden_size": 4}
    overrides |= {"train.episodes": 8, "train.parallel_episodes": 2, "train.validation_drops": 8}
    options = {
        "algorithms": ["recurrent-ac"],
        "policies": {"mine": lambda view: np.zeros(view.load.shape, int)},
        "overrides": overrides | {"plugins.metric": "jain_index"},
        "drops": 40,
        "progress": False,
    }
    local = compare("paper-amarl", out=tmp_path / "local", **options)
    remote = compare("paper-amarl", out=tmp_path / "remote", scheduler=cluster[0], **options)
    for name, table in local.tables.items():
        pd.testing.assert_frame_equal(remote.tables[name], table, check_exact=True)
    assert "jain_index" in remote.evaluation["mine"]
    assert list(remote.evaluation.policies) == [x.policy for x in local.evaluation.results]
    assert remote.runs["recurrent-ac"].path == tmp_path / "remote" / "recurrent-ac"


def test_pickled_module_keeps_its_fields_in_another_process():
    class Scaled(Policy):
        gain: jax.Array
        label: str = eqx.field(static=True, default="scaled")

        def __call__(self, memory, view, noise):
            raise NotImplementedError

    graph = SimpleNamespace(jobs=[Scaled(np.ones(2))], plugins=(), modules={})
    script = (
        "import jax, pickle, sys; (policy,), *_ = pickle.load(sys.stdin.buffer); "
        "doubled = jax.tree.map(lambda x: 2 * x, policy); "
        "print(doubled.gain, doubled.label, type(policy)(3).gain)"
    )
    pickled = cluster_module._pickle_graph(graph)
    output = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert output == b"[2. 2.] scaled 3\n"


def test_job_that_kills_its_worker_fails_alone(tmp_path):
    """The jobs are stubs, so that each restarted worker need not import JAX."""

    names, stored = ["fatal", "a", "b", "c"], []

    def run_job(index, *_):
        time.sleep(0.1)
        return os._exit(1) if names[index] == "fatal" else {"result": names[index]}

    class Job(str):
        stage = "evaluate"

        def list_inputs(self):
            return {}

        def store(self, files):
            stored.append(files["result"])

    graph = SimpleNamespace(jobs=list(map(Job, names)), dependencies={}, plugins=(), modules={})
    stub = SimpleNamespace(run_job=run_job, JobRequest=lambda x, *_: x, identity=lambda x: x)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    options |= {"scheduler_kwargs": {"allowed_failures": 0, "dashboard": False}}
    options |= {"n_workers": 1, "threads_per_worker": 1, "local_directory": tmp_path}
    with (
        pytest.MonkeyPatch.context() as patch,
        distributed.LocalCluster(**options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        patch.setattr(cluster_module, "worker", stub)
        executor = cluster_module.DaskExecutor(client, graph)
        failures = run_jobs(graph, graph.jobs, executor, progress=False)
    assert sorted(stored) == ["a", "b", "c"]
    assert list(failures) == ["fatal"]
    assert "died" in failures["fatal"]


def test_worker_with_another_code_version_is_rejected(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "get_code_version", lambda: "another")
    result = sweep({"schemes": ["random"]}, out=tmp_path, scheduler=cluster[0], progress=False)
    assert "other versions" in result.failures[0]


def test_unreachable_scheduler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "_CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot reach a Dask scheduler at {address}"):
            sweep({"schemes": ["random"]}, out=tmp_path / "out", scheduler=address)
    assert not (tmp_path / "out").exists()
