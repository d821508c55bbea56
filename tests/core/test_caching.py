import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from v2xlab.core import caching

SCRIPT = """
import jax, jax.numpy as jnp
from v2xlab.core.caching import enable_compilation_cache

jax.jit(lambda: jnp.zeros(1))()  # JAX is already in use.
assert enable_compilation_cache() == enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda name: name.endswith("cache_hits") and print("hit"))
print(jax.jit(lambda: jnp.arange(5).sum())())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME selects the directory.")
def test_the_cache_is_private_and_corrupt_entries_are_recompiled(tmp_path):
    def run_script():
        env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        env["XDG_CACHE_HOME"] = str(tmp_path)
        result = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True)
        return (result.stdout + result.stderr).decode().split()

    assert run_script() == ["10"]
    assert (tmp_path / "v2xlab").stat().st_mode & 0o777 == 0o700
    assert run_script() == ["hit", "10"]
    (tmp_path / "v2xlab").chmod(0o777)
    assert run_script() == ["10"]
    (tmp_path / "v2xlab").chmod(0o700)
    for entry in tmp_path.glob("v2xlab/*/*-cache"):
        os.truncate(entry, entry.stat().st_size // 2)
    assert run_script() == ["10"]


def test_a_configured_cache_directory_is_kept():
    assert caching.enable_compilation_cache() == Path(os.environ["JAX_COMPILATION_CACHE_DIR"])


def test_processor_identity_covers_every_extension_and_not_the_frequency(tmp_path, monkeypatch):
    def describe(flags, frequency_mhz):
        (tmp_path / "cpuinfo").write_text(f"cpu MHz\t: {frequency_mhz}\nflags\t: {flags}\n")
        return caching.describe_processor()

    monkeypatch.setattr(caching, "_CPUINFO", tmp_path / "cpuinfo")
    assert describe("avx2", 1200) == describe("avx2", 3400) != describe("avx2 amx_tile", 1200)


def test_the_oldest_entries_are_pruned_first(tmp_path, monkeypatch):
    directory = tmp_path / "compiled-a"
    directory.mkdir()
    for days in (0, 1, 2, 40):
        (directory / f"{days}-cache").write_bytes(b"x" * 10)
        os.utime(directory / f"{days}-cache", (0, time.time() - days * 86_400))
    for max_bytes, expected_days in ((100, "012"), (25, "01")):
        monkeypatch.setattr(caching, "MAX_CACHE_BYTES", max_bytes)
        caching.prune_cache(tmp_path)
        assert {x.name for x in directory.iterdir()} == {f"{days}-cache" for days in expected_days}
