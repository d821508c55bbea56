import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="The interpreters are shell scripts.")
def test_the_newest_python_is_found_in_pyenv_and_a_failing_shim_is_skipped(tmp_path):
    scripts = {
        "bin/python3.9": "echo 3 9 18",
        "bin/python3.14": "exit 127",
        "bin/python3.14-config": "echo 3 14 0",
        "versions/3.13.0/bin/python3": "echo 3 13 0",
    }
    for name, script in scripts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    output = subprocess.check_output(
        [sys.executable, Path(__file__).parents[1] / ".ci" / "find_newest_python.py"],
        env={"PATH": str(tmp_path / "bin"), "PYENV_ROOT": str(tmp_path)},
        text=True,
    )
    assert Path(output.strip()).samefile(tmp_path / "versions/3.13.0/bin/python3")
