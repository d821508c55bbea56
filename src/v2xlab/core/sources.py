"""The source files of user modules: what they import, and whether they were edited."""

import ast
import functools
import importlib.util
import itertools
import marshal
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from weakref import WeakKeyDictionary

from v2xlab.core.errors import InputError, describe_error
from v2xlab.core.files import hash_file

SCOPE_PREFIX = "_v2xlab_scope_"
"""Starts the name of each private package that `core.importing` loads user modules into."""

_NON_USER_DIRECTORIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).parents[1])
_clock = itertools.count(1)


@dataclass
class _Execution:
    """The last execution of a module. The times are values of the logical `_clock`."""

    digest: str | None = None
    """The SHA-256 of the source; None if it is unknown or the source raised."""
    finish_time: int = 0
    reload_time: int = 0
    is_running: bool = False


_executions: WeakKeyDictionary[ModuleType, _Execution] = WeakKeyDictionary()


def is_user_path(path: str | Path) -> bool:
    """Return False for the standard library, installed packages and v2xlab."""
    return {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts) and not any(
        Path(path).resolve().is_relative_to(each.resolve()) for each in _NON_USER_DIRECTORIES
    )


def get_user_file(module: object) -> Path | None:
    """Return the source file of `module`, or None if it is not a user module."""
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file).resolve() if file and is_user_path(file) and Path(file).is_file() else None


def find_import_root(module: ModuleType | None) -> Path | None:
    """Return the directory from which a user module can be imported by its public name."""
    if not (module and (file := get_user_file(module))):
        return None
    is_scoped = module.__name__.startswith(SCOPE_PREFIX)
    depth = module.__name__.count(".") - is_scoped + (file.stem == "__init__")
    return file.parents[depth] if depth < len(file.parents) else None


def execute_source(module: ModuleType) -> None:
    """Execute the module's file. A .pyc file is not used: it misses edits within one second."""
    file = Path(vars(module)["__file__"])
    digest, execution = hash_file(file), _executions.setdefault(module, _Execution())
    execution.digest, execution.is_running = None, True
    try:
        exec(_compile_source(file), vars(module))
    finally:
        execution.is_running = False
    execution.digest, execution.finish_time = digest, next(_clock)


def record_sources(module: ModuleType | None) -> None:
    """Record the source of a module that is being imported, and that of its dependencies."""
    for each in _find_dependencies(module, set()):
        _record_source(each, is_new_import=True)


def reload_if_edited(module: ModuleType | None) -> None:
    """Execute again, in place, each edited dependency of `module` and whatever imports it."""
    modules, start_time = list(_find_dependencies(module, set())), next(_clock)
    for each in modules:
        _record_source(each, is_new_import=False)
    for each in modules:
        # Executing a module from within its own import would recurse.
        if _is_outdated(each) and not _is_importing(each):
            _executions[each].reload_time = start_time
            try:
                execute_source(each)
            except Exception as error:
                raise InputError(
                    f"Cannot reload {each.__file__}: {describe_error(error)}"
                ) from error


def collect_lazy_sources(modules: Iterable[ModuleType]) -> dict[str, bytes]:
    """Return the local files that functions import when called, by path from their import root."""
    sources: dict[str, bytes] = {}

    def add_imported_files(tree: ast.AST, root: Path) -> None:
        for name in {name.partition(".")[0] for name in _list_imports(tree, None)}:
            for file in (*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py")):
                key, source = file.relative_to(root).as_posix(), file.read_bytes()
                if key not in sources:
                    sources[key] = source
                    add_imported_files(ast.parse(source), root)
                elif sources[key] != source:
                    raise InputError(
                        f"Two different files named {key} are imported inside functions, and a "
                        "worker can hold only one. Import them at the top of their modules."
                    )

    for module in {x for each in modules for x in _find_dependencies(each, set())}:
        root, tree = find_import_root(module), _parse_source(module)
        for node in ast.walk(tree):
            if root and isinstance(node, ast.FunctionDef):
                add_imported_files(node, root)
    return sources


def _record_source(module: ModuleType, *, is_new_import: bool) -> None:
    """For a module that Python imported, its .pyc file is the only record of what it executed."""
    if module in _executions:
        return
    file = Path(vars(module)["__file__"])
    try:
        bytecode = Path(importlib.util.cache_from_source(str(file))).read_bytes()
        is_current = marshal.loads(bytecode[16:]) == _compile_source(file)  # PEP 552's header.
    except (OSError, EOFError, ValueError, SyntaxError):
        is_current = is_new_import
    finish_time = next(_clock) if is_new_import else 0
    _executions[module] = _Execution(hash_file(file) if is_current else None, finish_time)


def _is_outdated(module: ModuleType) -> bool:
    execution = _executions[module]
    return execution.digest != hash_file(Path(vars(module)["__file__"])) or any(
        _executions.get(each, _Execution()).reload_time > execution.finish_time
        for each in _find_dependencies(module, set())
    )


def _find_dependencies(module: ModuleType | None, visited: set[ModuleType]) -> Iterator[ModuleType]:
    """Yield the loaded user modules that `module` imports, recursively, and then `module`."""
    if module is None or module in visited or module.__name__ == "__main__":
        return
    visited.add(module)
    if not (get_user_file(module) and isinstance(vars(module).get("__loader__"), SourceFileLoader)):
        return
    scope = module.__name__.partition(".")[0]
    for name in _list_imports(_parse_source(module), module.__package__):
        scoped = sys.modules.get(f"{scope}.{name}") if scope.startswith(SCOPE_PREFIX) else None
        yield from _find_dependencies(scoped or sys.modules.get(name), visited)
    yield module


@functools.lru_cache(maxsize=256)
def _list_imports(tree: ast.AST, package: str | None) -> list[str]:
    """Return every module name that an import statement may refer to, parents included."""
    imports: list[str] = []
    max_level = len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= max_level:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            imports += (".".join(parts[: index + 1]) for index in range(len(parts)))
    return imports


def _is_importing(module: ModuleType) -> bool:
    return _executions[module].is_running or getattr(module.__spec__, "_initializing", False)


def _parse_source(module: ModuleType) -> ast.AST:
    try:
        return _parse_bytes(Path(vars(module)["__file__"]).read_bytes())
    except SyntaxError as error:
        raise InputError(f"Cannot reload {module.__file__}: {error}.") from error


_parse_bytes = functools.lru_cache(maxsize=256)(ast.parse)


def _compile_source(file: Path) -> CodeType:
    return compile(file.read_bytes(), str(file), "exec", dont_inherit=True)
