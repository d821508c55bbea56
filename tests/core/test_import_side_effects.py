"""Importing v2xlab or accessing its exports changes nothing in the host process."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import v2xlab

SNAPSHOT_SCRIPT = """
import gc, importlib, logging, os, pathlib, pkgutil, signal, sys, warnings

def get_state():
    loggers = {"": logging.root} | logging.root.manager.loggerDict
    state = {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "logging": {
            name: (logger.level, list(logger.handlers))
            for name, logger in loggers.items()
            if getattr(logger, "level", 0) or getattr(logger, "handlers", None)
        },
        "files": sorted(pathlib.Path.cwd().rglob("*")),
        "sys.path": list(sys.path),
        "hooks": (sys.excepthook, signal.getsignal(signal.SIGINT), gc.get_threshold()),
    }
    if jax := sys.modules.get("jax"):
        state["JAX configuration"] = dict(jax.config.values)
        state["JAX backend"] = jax._src.xla_bridge.backends_are_initialized()
        state["sys.meta_path"] = list(sys.meta_path)
    if matplotlib := sys.modules.get("matplotlib"):
        state["Matplotlib"] = repr(dict.items(matplotlib.rcParams))
    return state

def assert_unchanged(expected, action):
    actual = get_state()
    changed = [key for key in actual if actual[key] != expected.get(key)]
    assert not changed, f"{action} changed {changed}"
"""


def run_script(script, directory, *arguments):
    """Run `script` with `directory` as its home, cache and working directory."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XDG_", "ORT_"))}
    result = subprocess.run(
        [sys.executable, "-c", SNAPSHOT_SCRIPT + script, *arguments],
        env=env | {"HOME": str(directory)},
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def iter_imports(node):
    """Yield the modules that are imported outside functions and `TYPE_CHECKING` blocks."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}:{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Module | ast.With):
        for child in node.body:
            yield from iter_imports(child)


def test_the_package_imports_its_dependencies_lazily_and_changes_nothing(tmp_path):
    script = """
expected, finders = get_state(), list(sys.meta_path)
import v2xlab
assert_unchanged(expected, "import v2xlab")
v2xlab.scenarios("urban")
assert "jax" not in sys.modules
import gymnasium
assert sys.meta_path == finders
for name in dir(v2xlab):
    getattr(v2xlab, name)
# On import, Matplotlib creates directories and onnxruntime sends telemetry.
assert {"matplotlib", "onnxruntime"}.isdisjoint(sys.modules)
assert get_state()["files"] == expected["files"]
"""
    run_script(script, tmp_path)


def test_importing_every_module_and_export_changes_nothing(tmp_path):
    """Dependencies are imported first, because their own side effects are not v2xlab's."""
    sources = Path(v2xlab.__file__).parent.rglob("*.py")
    imports = {name for path in sources for name in iter_imports(ast.parse(path.read_bytes()))}
    script = """
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it on import.
for module, _, name in (argument.partition(":") for argument in sys.argv[1:]):
    exec(f"from {module} import {name}" if name else f"import {module}", {})
del os.environ["ORT_DISABLE_TELEMETRY"]
import jax
traces = []
host_function = jax.jit(lambda: traces.append(None))
host_function.trace()
expected = get_state()
import v2xlab
for module in pkgutil.walk_packages(v2xlab.__path__, "v2xlab."):
    if module.name != "v2xlab.__main__":
        importlib.import_module(module.name)
        assert_unchanged(expected, f"import {module.name}")
for name in dir(v2xlab):
    getattr(v2xlab, name)
    assert_unchanged(expected, f"v2xlab.{name}")
for _ in range(2):
    v2xlab.plugin("v2i_loss", "redefined")(lambda path: path.standard_db)
host_function.trace()
assert len(traces) == 1, "JAX's caches were invalidated"
"""
    dependencies = sorted(name for name in imports if not name.startswith(("v2xlab", "__future")))
    run_script(script, tmp_path, *dependencies)
