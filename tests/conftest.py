import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Most of the suite's time is compilation. Commands started by tests share this cache too.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.5"
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # Only profilers use them.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Many processes share a GPU.
if "XLA_FLAGS" not in os.environ:  # Workers and subprocesses inherit the result.
    # The first two halve compilation time. Tests with the `xla_optimisations` fixture, and one in
    # test_main.py, run without those.
    _flags = (
        "--xla_backend_optimization_level=0",
        "--xla_cpu_use_fusion_emitters=false",
        "--xla_cpu_parallel_codegen_split_count=1",  # The tests' processes use all cores already.
    )
    # XLA lists all unknown flags and terminates the process, so a subprocess tries them first.
    _probe = subprocess.run(
        [sys.executable, "-c", "import jax; jax.jit(lambda: None).lower().compile()"],
        env=os.environ | {"XLA_FLAGS": " ".join(_flags), "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    os.environ["XLA_FLAGS"] = " ".join(flag for flag in _flags if flag not in _probe.stderr)

import jax.numpy as jnp

import v2xlab
from v2xlab.core.jit import COMPILER_OPTIONS, select_supported_options
from v2xlab.core.random import CounterRng, Split

SLOW_TEST_FILES = (
    *("test_main.py", "test_training.py", "test_compare.py", "test_sweep.py"),
    *("test_faults.py", "test_extending.py", "test_export.py", "test_cluster.py"),
)

gc.set_threshold(100_000)  # Tracing allocates millions of objects, and few cycles.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that all workers finish at about the same time."""
    items.sort(key=lambda item: item.path.name not in SLOW_TEST_FILES)


def pytest_unconfigure():
    if "_cache" in globals():
        _cache.cleanup()


@pytest.fixture
def xla_optimisations(monkeypatch):
    """Compile with XLA's default optimisations, for a test that simulates many drops."""
    options = {"xla_backend_optimization_level": 3, "xla_cpu_use_fusion_emitters": True}
    for name, value in select_supported_options(options).items():
        monkeypatch.setitem(COMPILER_OPTIONS, name, value)


@pytest.fixture(scope="session")
def reference():
    """Return a function that loads a JSON file from `tests/data`."""
    return lambda name: json.loads((Path(__file__).parent / "data" / name).read_text())


@pytest.fixture(scope="session")
def keys():
    """Return a function that creates the `CounterRng` of the first `drops` test drops."""
    return lambda drops, seed=0: CounterRng.from_seed(seed, Split.TEST).fold(jnp.arange(drops))


@pytest.fixture(scope="session")
def tiny_overrides():
    """Return overrides that shorten a training run to a few seconds."""
    return {
        "traffic.deadline_ms": 10,
        "traffic.payload_bytes": 300,
        "train.episodes": 50,
        "train.hidden": [16],
        "train.batch_size": 32,
        "train.replay_episodes": 16,
        "train.validate_every": 20,
        "train.validation_drops": 32,
    }


@pytest.fixture(scope="session")
def run(tmp_path_factory, tiny_overrides):
    """Return a finished run. Copy its directory before modifying it."""
    out = tmp_path_factory.mktemp("finished") / "run"
    return v2xlab.train("amarl", "paper-amarl", out=out, overrides=tiny_overrides, progress=False)


@pytest.fixture(scope="session")
def short_priority_overrides():
    """Return overrides that give `paper-priority` a short episode with fixed positions."""
    return {"traffic.deadline_ms": 100, "mobility.moves": "between-episodes"}


@pytest.fixture(scope="session")
def command():
    """Return a function that starts `v2xlab` in a subprocess, after the Python code in `first`."""

    def start(*arguments, first="", **options):
        script = f"{first}\nimport v2xlab.__main__"
        return subprocess.Popen(
            [sys.executable, "-c", script, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    return start


@pytest.fixture(scope="session")
def sumo_traces(tmp_path_factory):
    """Return a directory of traces that SUMO generated."""
    directory = tmp_path_factory.mktemp("sumo")
    shutil.unpack_archive(Path(__file__).parent / "data" / "sumo_traces.zip", directory)
    return directory


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text, bytes or (time, id, x, y) rows, and returns the path."""

    def write(content, name="trace.txt"):
        if isinstance(content, list):
            content = "time,id,x,y\n" + "".join(",".join(map(str, row)) + "\n" for row in content)
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
