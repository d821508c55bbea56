"""Execution of a graph's unfinished jobs, on this machine's cores or on a Dask cluster."""

import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from v2xlab.core.errors import SchedulerLostError, describe_error, is_out_of_space
from v2xlab.core.jit import get_core_count, use_float32
from v2xlab.core.progress import make_progress_bars
from v2xlab.experiments.job_graph import JobGraph
from v2xlab.experiments.jobs import Job, OnProgress

OnDone = Callable[[Callable[[], None]], None]
"""Receives a function that completes the job, or raises its error."""


class Executor(Protocol):
    """Where jobs run."""

    def submit(self, job: Job, on_progress: OnProgress, on_done: OnDone) -> None:
        """Start `job` without blocking. Both callbacks may be called in any thread."""

    def shutdown(self) -> None:
        """Cancel the jobs that have not finished."""


class ThreadExecutor:
    """One job on each core of this machine."""

    def __init__(self, graph: JobGraph) -> None:
        self._pool, self._inline_jobs = ThreadPoolExecutor(get_core_count()), graph.inline_jobs

    def submit(self, job: Job, on_progress: OnProgress, on_done: OnDone) -> None:
        run_job = functools.partial(use_float32(job.run), on_progress)
        if job in self._inline_jobs:
            on_done(run_job)
        else:
            self._pool.submit(run_job).add_done_callback(lambda done: on_done(done.result))

    def shutdown(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def open_executor(graph: JobGraph, scheduler: Any) -> Iterator[Executor]:
    """Yield a local executor if `scheduler` is None, and otherwise one on that Dask scheduler."""
    if scheduler is None:
        yield ThreadExecutor(graph)
        return
    from v2xlab.experiments.cluster import DaskExecutor, connect_client  # It needs an extra.

    with connect_client(scheduler) as client:
        yield DaskExecutor(client, graph)


def run_jobs(
    graph: JobGraph, jobs: list[Job], executor: Executor, *, progress: bool, fail_fast: bool = False
) -> dict[Job, str]:
    """Run `jobs`, each after its dependency in `graph`.

    Args:
        graph: The graph that the jobs belong to.
        jobs: Its unfinished jobs, in the order in which they should start.
        executor: Where they run. It is shut down at the end.
        progress: Whether to show progress bars, whose remaining times follow the measured speed.
        fail_fast: Whether the first error is raised. Otherwise the other jobs are finished.

    Returns:
        The error message of each failed job, and of each job that depends on one.
    """
    failures: dict[Job, str] = {}
    fractions = dict.fromkeys(jobs, 0.0)
    dependents: dict[Job | None, list[Job]] = defaultdict(list)
    for job in jobs:
        dependency = graph.dependencies.get(job)
        dependents[dependency if dependency in fractions else None].append(job)
    completions: SimpleQueue[tuple[Job, Callable[[], None]]] = SimpleQueue()
    is_stopping, totals = threading.Event(), Counter(job.stage for job in jobs)
    done_counts: Counter[str] = Counter()

    with make_progress_bars(progress and bool(jobs), show_counts=False) as bars:
        tasks = {x: bars.add_task(x, total=totals[x], status="") for x in totals}

        def on_progress(job: Job, fraction: float, status: str) -> None:
            if is_stopping.is_set():
                raise CancelledError
            status = f"{done_counts[job.stage]}/{totals[job.stage]} jobs  {status}"
            bars.update(tasks[job.stage], advance=fraction - fractions[job], status=status)
            fractions[job] = fraction

        def submit_jobs(ready_jobs: list[Job]) -> None:
            for job in ready_jobs:
                on_done = functools.partial(lambda *completion: completions.put(completion), job)
                executor.submit(job, functools.partial(on_progress, job), on_done)

        try:
            submit_jobs(dependents[None])
            while done_counts.total() < len(jobs):
                try:  # A wait without a timeout would miss a Ctrl-C that another thread received.
                    job, complete = completions.get(timeout=0.1)
                except Empty:
                    continue
                ended_jobs = [job]
                try:
                    complete()
                except Exception as error:
                    # A full disk or a lost scheduler would fail every other job too.
                    if fail_fast or is_out_of_space(error) or isinstance(error, SchedulerLostError):
                        raise
                    ended_jobs += dependents[job]
                    failures |= dict.fromkeys(ended_jobs, describe_error(error))
                else:
                    submit_jobs(dependents[job])
                for job in ended_jobs:
                    done_counts[job.stage] += 1
                    on_progress(job, 1.0, "")
            for stage, task in tasks.items():
                bars.update(task, completed=totals[stage])  # The fractions' sum is rounded.
        except KeyboardInterrupt:
            print("Stopping at the next checkpoint. Finished jobs are kept.", file=sys.stderr)
            raise
        finally:
            is_stopping.set()
            executor.shutdown()
    return failures
