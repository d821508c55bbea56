"""Print the path of the newest usable Python on PATH or among pyenv's versions."""

import os
import re
import subprocess
from pathlib import Path

# JAX may have no wheels for prereleases or free-threaded builds. Debian ships ensurepip separately.
_VERSION_SCRIPT = """
import ensurepip, sys, sysconfig
assert sys.implementation.name == "cpython" and sys.version_info.releaselevel == "final"
assert not sysconfig.get_config_var("Py_GIL_DISABLED")
print(*sys.version_info[:3])
"""


def list_interpreters() -> list[Path]:
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    directories = [*map(Path, os.get_exec_path()), *pyenv_root.glob("versions/*/bin")]
    paths = (path for directory in directories for path in directory.glob("python3*"))
    return sorted({path.resolve() for path in paths if re.fullmatch(r"python3(\.\d+)?", path.name)})


def query_version(interpreter: Path) -> tuple[int, ...]:
    """Return `()` for an unusable interpreter, such as the pyenv shim of an inactive version."""
    try:
        output = subprocess.check_output(
            [interpreter, "-c", _VERSION_SCRIPT], stderr=subprocess.DEVNULL, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(map(int, output.split()))


if __name__ == "__main__":
    print(max(list_interpreters(), key=query_version))
