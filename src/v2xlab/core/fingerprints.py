"""Identify user code by the program that JAX traces from it, and invalidate its outdated traces.

The program holds every global, closure variable, helper function and data file that the code read
while it was traced, which no hash of source files can cover.

JAX's caches identify a function by its identity, so they miss a change in what it reads. v2xlab
therefore traces under a generation number that is part of their keys. A new generation retraces
everything that v2xlab calls, and leaves the host program's entries valid.
"""

import hashlib
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import equinox as eqx
import jax
import numpy as np

Fingerprint = str | None
"""A SHA-256 digest, or None for code that cannot be traced or that calls back into Python."""

_CALLBACK_WITH_RESULT = re.compile(r"= stablehlo\.custom_call @\w*callback")
_latest_calls: dict[Hashable, tuple[Callable[[], Fingerprint], Fingerprint] | None] = {}
"""For each owner whose code JAX may have cached: a call, and its fingerprint at that time."""
_trace_context: Any = None
"""The JAX context that holds the generation. Creating it extends all of JAX's cache keys, which
retraces every function once, so it is created only when user code is first tracked."""
_generation = 0
_has_unscoped_plugin_trace = False
_lock = threading.Lock()
_thread_state = threading.local()


@contextmanager
def scope_traces() -> Iterator[None]:
    """Trace in the current generation within this thread. A nested scope has no effect."""
    if getattr(_thread_state, "scope", None):
        yield
        return
    try:
        with ExitStack() as _thread_state.scope:
            _enter_current_generation()
            yield
    finally:
        _thread_state.scope = None


def invalidate_traces() -> None:
    """Invalidate every trace that may hold an outdated version of user code.

    JAX's own caches are cleared only if a plugin was traced outside `scope_traces`, as when the
    host program compiles `jax_env`'s methods itself. Its own entries then hold the outdated code.
    """
    global _generation, _has_unscoped_plugin_trace
    with _lock:
        _generation += 1
    _enter_current_generation()
    if _has_unscoped_plugin_trace:
        _has_unscoped_plugin_trace = False
        eqx.clear_caches()
        jax.clear_caches()


def mark_traced(owner: Hashable) -> None:
    """Record that JAX is tracing code of `owner`, which its caches may then hold."""
    global _has_unscoped_plugin_trace
    _latest_calls.setdefault(owner, None)
    if not _trace_context or _trace_context.value is None:
        _has_unscoped_plugin_trace = True


def track_call(owner: Hashable, function: Callable[..., Any], *arguments: Any) -> Fingerprint:
    """Return the fingerprint of `function(*arguments)`, and invalidate traces if code changed.

    Args:
        owner: Identifies the user code that `function` calls, such as a plugin's kind and name.
        function: A traceable function.
        *arguments: Its arguments, of which arrays and `jax.ShapeDtypeStruct`s are traced.
    """
    global _trace_context

    def compute() -> Fingerprint:
        return _compute_fingerprint(function, arguments)

    if owner in _latest_calls:
        latest = _latest_calls[owner]
        if latest is None or latest[1] is None or latest[0]() != latest[1]:
            invalidate_traces()
    with _lock:
        _trace_context = _trace_context or jax.make_user_context()
    _enter_current_generation()  # Another thread may have started a new one.
    fingerprint = compute()
    _latest_calls[owner] = compute, fingerprint
    return fingerprint


def _enter_current_generation() -> None:
    if _trace_context and (scope := getattr(_thread_state, "scope", None)):
        scope.enter_context(_trace_context(_generation))


def _compute_fingerprint(function: Callable[..., Any], arguments: tuple) -> Fingerprint:
    arrays, static = eqx.partition(
        arguments, lambda leaf: eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
    )

    def call(arrays: tuple) -> list[jax.Array]:
        result = function(*eqx.combine(arrays, static))
        return list(filter(eqx.is_array_like, jax.tree.leaves(result)))

    try:
        # A unique context value retraces even the functions that the user has jitted.
        with _trace_context(object()), jax.enable_x64(False), jax.default_matmul_precision(None):
            # One platform for all, so that a run can resume on another kind of device.
            lowered = jax.jit(call).trace(arrays).lower(lowering_platforms=("cpu",))
            # JAX 0.12 passes large constants as arguments, and has no public accessor for them.
            text, constants = lowered.as_text(), lowered._lowering.const_args
            contents = [text.encode(), *(np.asarray(x).tobytes() for x in constants)]
    except Exception:
        return None  # If the code is invalid, the job's own call raises with a better message.
    if _CALLBACK_WITH_RESULT.search(text):
        return None
    return hashlib.sha256(b"".join(contents)).hexdigest()
