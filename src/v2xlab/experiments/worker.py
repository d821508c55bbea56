"""The part of a job's execution that runs on a Dask worker."""

import functools
import hashlib
import importlib
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from v2xlab.core.caching import enable_compilation_cache
from v2xlab.core.errors import InputError, TrainingDiverged, describe_error
from v2xlab.core.extras import require_extra
from v2xlab.core.files import hash_file, write_atomically
from v2xlab.core.fingerprints import invalidate_traces
from v2xlab.core.jit import use_float32
from v2xlab.core.registry import plugin
from v2xlab.core.sources import get_user_file
from v2xlab.experiments.jobs import Files, Job, OnProgress, get_code_version

with require_extra("cluster"):
    import distributed

_STOP_POLL_INTERVAL_S = 5.0
_UNPACK_LOCK = threading.Lock()


@dataclass(frozen=True)
class FileBundle:
    """Input files that belong in one directory."""

    digest: str
    files: Files

    @staticmethod
    def from_paths(paths: Iterable[Path]) -> "FileBundle":
        by_name = {path.name: path for path in paths}
        digests = repr({name: hash_file(path) for name, path in by_name.items()})
        files = {name: path.read_bytes() for name, path in by_name.items()}
        return FileBundle(hashlib.sha256(digests.encode()).hexdigest(), files)

    def unpack(self, scratch: Path) -> Path:
        """Write the files once for each worker, so that it parses a trace once."""
        directory = scratch / f"v2xlab-{self.digest}"  # Dask removes it when the worker ends.
        directory.mkdir(mode=0o700, exist_ok=True)
        for name, content in self.files.items():
            if not (directory / name).exists():
                write_atomically(directory / name, content)
        return directory


@dataclass(frozen=True)
class JobRequest:
    """Which job of the pickled graph to run, and for whom."""

    job_index: int
    code_version: str
    stop_event: str
    """The name of the Dask event that cancels the job."""
    client_pid: int


def identity(value: Any) -> Any:
    return value


@use_float32
def run_job(
    request: JobRequest, graph: tuple[str, bytes], bundles: Mapping[str, FileBundle]
) -> Files | Exception:
    """Return the job's output files or its error. Only a worker's death fails the Dask task."""
    scratch = Path(distributed.get_worker().local_directory)
    try:
        if get_code_version() != request.code_version:
            raise InputError(
                "A worker has other versions of v2xlab, JAX, Equinox, Optax, NumPy or SciPy than "
                "this machine."
            )
        with _UNPACK_LOCK:
            if os.getpid() != request.client_pid:  # A user's own process is never configured.
                enable_compilation_cache()
            job = _load_jobs(*graph, scratch)[request.job_index]
            inputs = {key: bundle.unpack(scratch) for key, bundle in bundles.items()}
        with tempfile.TemporaryDirectory(dir=scratch) as out:
            return job.run_remotely(inputs, Path(out), _make_stop_check(request.stop_event))
    except Exception as error:  # The client may be unable to unpickle any other class.
        error_class = TrainingDiverged if isinstance(error, TrainingDiverged) else InputError
        return error_class(describe_error(error))


@functools.lru_cache(maxsize=1)
def _load_jobs(_: str, pickled: bytes, scratch: Path) -> list[Job]:
    """The pickle is the client's, whose code a Dask worker runs in any case."""
    jobs, plugins, lazy_sources, has_user_code = pickle.loads(pickled)
    _install_sources(lazy_sources, scratch)
    if has_user_code:
        invalidate_traces()  # cloudpickle updates an earlier study's classes in place.
    for (kind, name), code in plugins.items():
        plugin(kind, name)(code)
    return jobs


def _install_sources(sources: Mapping[str, bytes], scratch: Path) -> None:
    """Make the client's helper modules importable, in place of any that this worker holds."""
    if not sources:
        return
    directory = Path(tempfile.mkdtemp(prefix="v2xlab-modules-", dir=scratch))
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(source)
    top_names = {Path(name).parts[0].removesuffix(".py") for name in sources}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in top_names and get_user_file(module):
            del sys.modules[name]
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()


def _make_stop_check(event_name: str) -> OnProgress:
    last_poll_s = time.monotonic()

    def on_progress(*_: object) -> None:
        nonlocal last_poll_s
        if time.monotonic() - last_poll_s > _STOP_POLL_INTERVAL_S:
            last_poll_s = time.monotonic()
            if distributed.Event(event_name).is_set():
                raise CancelledError

    return on_progress
