"""The executor for a Dask cluster that shares no files with this machine.

Each input is sent as the result of a task of its own. The scheduler keeps a task's arguments, so
it can recompute whatever a dead worker held.
"""

import dataclasses
import functools
import io
import os
import sys
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import equinox as eqx

from v2xlab.core.errors import InputError, SchedulerLostError
from v2xlab.core.extras import require_extra
from v2xlab.core.importing import find_sibling_modules
from v2xlab.core.registry import REGISTERED, get_module
from v2xlab.core.sources import collect_lazy_sources
from v2xlab.experiments import worker
from v2xlab.experiments.executors import OnDone
from v2xlab.experiments.job_graph import JobGraph
from v2xlab.experiments.jobs import Job, OnProgress, get_code_version

with require_extra("cluster"):
    import cloudpickle
    import dask
    import distributed

_CONNECT_TIMEOUT_S = 10


class DaskExecutor:
    """Dask attributes a worker's death to every task that was assigned to it, even a queued one.

    So a job that fails in that way is retried alone, once no other job is running.
    """

    def __init__(self, client: Any, graph: JobGraph) -> None:
        self._client, self._name = client, f"v2xlab-{uuid.uuid4().hex}"
        self._indices = {job: index for index, job in enumerate(graph.jobs)}
        self._get_bundle = functools.cache(self._send_files)
        self._pickled_graph = self._name, _pickle_graph(graph)
        self._graph = self._send_value(self._pickled_graph)
        self._lock = threading.RLock()  # Dask runs callbacks in a thread of its own.
        self._running: set[Any] = set()
        self._pending: list[tuple[Job, OnDone]] = []
        self._retries: list[tuple[Job, OnDone]] = []
        self._is_retrying = self._is_stopped = False

    def submit(self, job: Job, _: OnProgress, on_done: OnDone) -> None:
        with self._lock:
            self._pending.append((job, on_done))
            self._submit_ready_jobs()

    def shutdown(self) -> None:
        """Dask cannot interrupt a running task, so each polls an event that cancels it."""
        with self._lock:
            self._is_stopped = True
            unfinished = [future for future in self._running if not future.done()]
        if unfinished and self._client.status == "running":
            distributed.Event(self._name, self._client).set()
            self._client.cancel(unfinished)

    def _submit_ready_jobs(self) -> None:
        while not (self._is_stopped or self._is_retrying):
            if self._pending:
                self._submit_task(*self._pending.pop(0), is_retry=False)
            elif self._retries and not self._running:
                self._submit_task(*self._retries.pop(0), is_retry=True)
            else:
                return

    def _submit_task(self, job: Job, on_done: OnDone, *, is_retry: bool) -> None:
        try:
            if is_retry or self._graph.status == "error":
                # The tasks that carry the inputs may have been marked as failed too.
                self._get_bundle.cache_clear()
                self._graph = self._send_value(self._pickled_graph)
            future = self._client.submit(
                worker.run_job,
                worker.JobRequest(self._indices[job], get_code_version(), self._name, os.getpid()),
                self._graph,
                {key: self._get_bundle(*paths) for key, paths in job.list_inputs().items()},
                key=f"job-{uuid.uuid4().hex}",
                priority=-self._indices[job],
            )
        except Exception as error:  # In a callback's thread it would be lost.
            on_done(functools.partial(_raise_error, error))
            return
        self._running.add(future)
        self._is_retrying = is_retry
        future.add_done_callback(functools.partial(self._on_task_done, job, on_done, is_retry))

    def _on_task_done(self, job: Job, on_done: OnDone, is_retry: bool, future: Any) -> None:
        with self._lock:
            self._running.discard(future)
            self._is_retrying = False
            # `worker.run_job` returns a job's own errors, so this status means a dead worker.
            if future.status == "error" and not is_retry:
                self._retries.append((job, on_done))
            else:
                on_done(functools.partial(_store_result, job, future))
            self._submit_ready_jobs()

    def _send_files(self, *paths: Path) -> Any:
        return self._send_value(worker.FileBundle.from_paths(paths))

    def _send_value(self, value: Any) -> Any:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            return self._client.submit(worker.identity, value, key=f"input-{uuid.uuid4().hex}")


@contextmanager
def connect_client(scheduler: Any) -> Iterator[Any]:
    """Yield a client for an address or a cluster object. A `Client` is reused, and stays open."""
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(client, distributed.Client):
            if not scheduler:  # Dask would start a cluster of its own.
                raise InputError("The scheduler's address is empty.")
            try:
                client = distributed.Client(
                    scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False
                )
            except (OSError, ValueError, TypeError) as error:
                raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from None
            stack.callback(client.close)
        if not client.nthreads():
            print("The scheduler has no workers yet. Jobs will wait for them.", file=sys.stderr)
        yield client


def _raise_error(error: Exception) -> None:
    raise error


def _store_result(job: Job, future: Any) -> None:
    try:
        result = future.result()
    except distributed.KilledWorker:
        raise InputError("Every worker that ran the job died. It may need more memory.") from None
    except (CancelledError, OSError):
        raise SchedulerLostError(
            "The connection to the scheduler is lost. Finished jobs are kept for resuming."
        ) from None
    future.release()
    if isinstance(result, Exception):
        raise result
    job.store(result)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle adds attributes to an empty class, but Equinox needs the fields at creation."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type(eqx.Module)):
            return reduced
        is_static = {x.name: x.metadata.get("static", False) for x in dataclasses.fields(value)}
        return _create_module_class, (is_static, reduced[0], *reduced[1]), *reduced[2:]


def _create_module_class(is_static: dict[str, bool], create_class: Any, *arguments: Any) -> type:
    metaclass, name, bases, namespace, *others = arguments
    namespace |= {key: eqx.field(static=x, kw_only=True) for key, x in is_static.items()}
    namespace["__annotations__"] = dict.fromkeys(is_static, Any)
    return create_class(metaclass, name, bases, namespace, *others)


def _pickle_graph(graph: JobGraph) -> bytes:
    """Pickle the jobs and the plugins, with the code of the user's modules, which workers lack."""
    plugins = {key: REGISTERED[key] for key in graph.plugins}
    user_modules = [*map(get_module, plugins.values()), *graph.modules.values()]
    lazy_sources = collect_lazy_sources(filter(None, user_modules))
    modules = [
        module
        for module in {x for each in user_modules for x in find_sibling_modules(each)}
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO()).dump((graph.jobs, plugins, lazy_sources, bool(user_modules)))
        return file.getvalue()
    except Exception as error:
        raise InputError(f"Your own code cannot be sent to the workers: {error}") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
