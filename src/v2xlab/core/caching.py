"""JAX's persistent compilation cache, in a directory that is private to the user.

JAX keys each entry by the program's text, so changed code or settings never match an old entry.
"""

import hashlib
import os
import platform
import re
import shutil
import stat
import time
import warnings
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from v2xlab.core.jit import get_core_count

MAX_CACHE_BYTES = 500_000_000
_MAX_AGE_S = 30 * 86_400
_MIN_FREE_BYTES = 2 * MAX_CACHE_BYTES
_CPUINFO = Path("/proc/cpuinfo")
_VOLATILE_CPUINFO = re.compile(r"(?i).*(mhz|bogomips|clock|apicid)|(processor|core id)\s*:")


def enable_compilation_cache() -> Path | None:
    """Store compiled programs on disk, in the cache that the `v2xlab` command uses.

    Later processes then load those programs instead of compiling them. The call configures JAX for
    the whole process: it sets `jax_compilation_cache_dir` and
    `jax_persistent_cache_min_compile_time_secs`, and silences JAX's warnings about corrupt entries,
    which are recompiled. It covers everything that is compiled after it, even if JAX was already
    in use. Entries older than 30 days, and the oldest ones beyond 500 MB, are deleted.

    A cache directory that is already configured, as by `JAX_COMPILATION_CACHE_DIR`, is left as it
    is, so repeated calls have no further effect.

    Returns:
        The cache directory in use. None if `jax_enable_compilation_cache` is off, or if the user's
        cache directory is not writable, is accessible to other users or has under 1 GB free.
    """
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if configured := jax.config.values["jax_compilation_cache_dir"]:
        return Path(configured)
    try:
        root = create_private_directory(platformdirs.user_cache_path("v2xlab"))
        prune_cache(root)
        if shutil.disk_usage(root).free < _MIN_FREE_BYTES:
            return None
    except OSError:
        return None
    # A home directory may be shared by machines that cannot run each other's code.
    machine = platform.machine(), describe_processor(), get_core_count()
    directory = root / f"compiled-{hashlib.sha256(repr(machine).encode()).hexdigest()[:12]}"
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    reset_cache()  # JAX decides at its first compilation whether it uses the cache.
    # A truncated entry fails its checksum, and JAX compiles the program again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    return directory


def describe_processor() -> list[str]:
    """Return the model and every instruction set extension, all of which XLA compiles for.

    Only Linux lists them in a file. Elsewhere the host name distinguishes machines.
    """
    if not _CPUINFO.exists():
        return [platform.processor(), platform.node()]
    lines = _CPUINFO.read_text().splitlines()
    return sorted({line for line in lines if not _VOLATILE_CPUINFO.match(line)})


def create_private_directory(directory: Path) -> Path:
    """Create `directory` with mode 0700, because the code that it holds will be executed.

    Raises:
        PermissionError: It exists, and another user owns it or has access to it.
    """
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o77):
        raise PermissionError(f"{directory} is not private.")
    return directory


def prune_cache(root: Path) -> None:
    """Delete the expired entries under `root`, and the oldest ones beyond `MAX_CACHE_BYTES`.

    JAX's own size limit is not used: a process killed during a write disables it permanently.
    """
    entries = [(path.stat(), path) for path in root.glob("compiled-*/*-cache")]
    total_bytes, now_s = 0, time.time()
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total_bytes += status.st_size
        if total_bytes > MAX_CACHE_BYTES or now_s - status.st_mtime > _MAX_AGE_S:
            path.unlink(missing_ok=True)
