"""Timing a process as a user runs it: start-up and compilation included."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_COMPILED = re.compile(r"Finished XLA compilation of .* in ([\d.]+) sec")


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    compile_s: float
    """Summed over threads. With a warm cache it is the time to load the programs."""


def time_command(*arguments: object, cache: Path | None = None) -> Timing:
    """Run `v2xlab`. Its cache is empty, unless one is given."""
    command = [sys.executable, "-m", "v2xlab", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as empty_directory, tempfile.TemporaryFile("w+") as log:
        env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "PYTHONDONT"))}
        env |= {"XDG_CACHE_HOME": str(cache or empty_directory), "JAX_LOG_COMPILES": "1"}
        start_s = time.perf_counter()
        # From this directory, so that the policies in it can be imported.
        process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=log, cwd=Path(__file__).parent, env=env
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall_s, process.returncode = (
            time.perf_counter() - start_s,
            os.waitstatus_to_exitcode(status),
        )
        log.seek(0)
        log_text = log.read()
    if process.returncode:
        raise RuntimeError(f"{command} failed: {log_text[-1000:]}")
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    compile_s = sum(map(float, _COMPILED.findall(log_text)))
    return Timing(wall_s, usage.ru_utime + usage.ru_stime, peak_mb, compile_s)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|" + "---|" * len(titles))
