"""Detect a process that was forked after JAX initialised its backend.

The child inherits XLA's thread pools without their threads, so its first compilation deadlocks.
Only a hook that runs before the fork can detect that on every platform, so this module loads with
the package and must not import JAX. The hook assigns one variable of this module and nothing else.
"""

import os
import sys

_backend_owner_pid: int | None = None
"""The process that initialised the backend. It is recorded only when a fork is involved."""


def require_own_backend() -> None:
    """Raise `RuntimeError` if this process inherited JAX's backend through a fork."""
    if _backend_owner_pid is not None and _backend_owner_pid != os.getpid():
        raise RuntimeError(
            "This process was forked after its parent initialised JAX, so JAX would deadlock in "
            'it. Use the "spawn" start method, as in AsyncVectorEnv(..., context="spawn"), or '
            "step all copies in one process with v2xlab.gymnasium_vector_env."
        )


def is_backend_initialised() -> bool:
    """Return whether JAX has created its backend. JAX's public queries would create it."""
    xla_bridge = sys.modules.get("jax._src.xla_bridge")
    return xla_bridge is not None and xla_bridge.backends_are_initialized()


def _record_backend_owner() -> None:
    global _backend_owner_pid
    if _backend_owner_pid is None and is_backend_initialised():
        _backend_owner_pid = os.getpid()


if sys.platform != "win32":
    os.register_at_fork(before=_record_backend_owner)
# The hook misses a fork that preceded this import. A backend without threads is inherited.
if sys.platform == "linux" and is_backend_initialised():
    _thread_count = len(os.listdir("/proc/self/task"))  # noqa: PTH208 (pathlib is slow to import)
    _backend_owner_pid = os.getppid() if _thread_count == 1 else None
