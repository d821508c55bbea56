"""Compile functions with v2xlab's XLA options and numerical settings, and run them in threads."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax

from v2xlab.core.fingerprints import scope_traces
from v2xlab.core.forking import is_backend_initialised, require_own_backend

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")
OptionValue = bool | int | str

COMPILER_OPTIONS: dict[str, OptionValue] = {
    # By default XLA uses at most 256-bit vectors, and splits each small kernel between threads,
    # which is slower than one batch per thread.
    "xla_cpu_prefer_vector_width": 512,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    # Otherwise the summation order on a GPU varies, and a seed does not determine a run.
    "xla_gpu_deterministic_ops": True,
}
"""Pass these to XLA only through `select_supported_options`."""
_PROGRAM_LOCKS: dict[int, threading.Lock] = {}


def is_cpu_backend() -> bool:
    """Return whether JAX's default backend is the CPU. This initialises the backend."""
    return jax.default_backend() == "cpu"


def jit_filtered(
    function: Callable[Arguments, Result], donate: Any = "none"
) -> Callable[Arguments, Result]:
    """Apply `equinox.filter_jit` with `COMPILER_OPTIONS`. The result cannot be nested in a jit."""

    # Deferred to the first call, because importing a module must not initialise JAX's backend.
    @functools.cache
    def build_jitted() -> Callable[Arguments, Result]:
        options: dict[str, Any] = {"compiler_options": select_supported_options(COMPILER_OPTIONS)}
        return eqx.filter_jit(function, donate=donate, **options)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return build_jitted()(*args, **kwargs)

    return call


def jit_arrays(function: Callable[..., Any]) -> Any:
    """Apply `jax.jit` with `COMPILER_OPTIONS` to a function of arrays, for minimal overhead."""
    # This schedule has no concurrent kernels, so XLA wakes no other thread.
    sequential = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return jax.jit(
        function, compiler_options=select_supported_options(COMPILER_OPTIONS | sequential)
    )


class Program(NamedTuple):
    """A compiled function, with all arguments but the last one bound."""

    run: Callable[[Any], Any]
    """Takes the last argument, in the shape that it was compiled for."""
    memory_bytes: int
    """The temporary and output memory of one call."""


def compile_program(function: Callable[..., Any], *arguments: Any, donate: bool = False) -> Program:
    """Compile `function(*arguments)` ahead of time, so that its memory use is known in advance.

    Args:
        function: A traceable function.
        *arguments: All but the last are bound to the program, and their leaves that are not arrays
            are static. The last is a pytree of arrays or of `jax.ShapeDtypeStruct`s.
        donate: Whether a call may reuse the buffers of the last argument for its result.
    """
    leaves, tree = jax.tree.flatten(arguments[:-1])
    arrays = list(filter(eqx.is_array, leaves))
    static = function, tree, tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    options, donated = select_supported_options(COMPILER_OPTIONS), (2,) if donate else ()
    jitted = jax.jit(_call_flat, static_argnums=0, donate_argnums=donated, compiler_options=options)
    # Threads that need the same program wait for the first, and then find it in JAX's cache.
    with _PROGRAM_LOCKS.setdefault(hash(static), threading.Lock()):
        executable = jitted.lower(static, arrays, arguments[-1]).compile()
    memory: Any = executable.memory_analysis()
    needed_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Program(functools.partial(executable, arrays), needed_bytes)


def _call_flat(static: tuple, arrays: list[jax.Array], last_argument: Any) -> Any:
    (function, tree, static_leaves), remaining = static, iter(arrays)
    leaves = [next(remaining) if leaf is None else leaf for leaf in static_leaves]
    return function(*jax.tree.unflatten(tree, leaves), last_argument)


def use_float32(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap an entry point so that it runs in full float32 precision and within `scope_traces`.

    That holds even if the host program has enabled `jax_enable_x64`, and on a GPU, whose matrix
    products keep 10 bits of mantissa by default. The settings are local to the call and its thread.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        require_own_backend()
        precision = None if is_cpu_backend() else "highest"
        with jax.enable_x64(False), jax.default_matmul_precision(precision), scope_traces():
            return function(*args, **kwargs)

    return call


def run_on_cpu(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `use_float32`, but on the CPU, for a function that Python calls once per slot.

    On a GPU each slot would be a round trip, and JAX would reserve most of the memory that the
    user's own network needs.
    """
    float32_function = use_float32(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        disable_async_dispatch()
        with jax.default_device("cpu"):
            return float32_function(*args, **kwargs)

    return call


def disable_async_dispatch() -> None:
    """Make JAX's CPU backend synchronous, unless the program has already initialised it.

    A step waits for its result, so dispatching it to another thread only adds two wake-ups. JAX has
    no scoped form of this option: it reads it once, when it creates the process's only CPU client.
    """
    if not is_backend_initialised():
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def get_core_count() -> int:
    """Return the number of CPU cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` in order, with one thread per core and a bounded task queue."""
    worker_count = get_core_count()
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(use_float32(function), item))  # It is thread-local.
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def select_supported_options(options: Mapping[str, OptionValue]) -> dict[str, OptionValue]:
    """Return `options` without those that this release of XLA rejects. It initialises JAX."""
    return {name: value for name, value in options.items() if _is_supported(name, value)}


@functools.cache
def _is_supported(name: str, value: Any) -> bool:
    # XLA publishes no list of its options. An empty program compiles in milliseconds.
    try:
        _lower_empty_program().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def _lower_empty_program() -> jax.stages.Lowered:
    return jax.jit(lambda: None).lower()
