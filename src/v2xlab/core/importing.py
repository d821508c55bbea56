"""Import a user's module from its current source on disk.

Each import gets a scope: a new private package that holds the module and the helper modules from
its directory. So nothing comes from an earlier import, and equal module names do not collide. A
module that the user's program has imported itself is shared with it, and reloaded if edited.
"""

import builtins
import functools
import importlib
import importlib.util
import itertools
import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from v2xlab.core.errors import InputError
from v2xlab.core.sources import (
    SCOPE_PREFIX,
    execute_source,
    find_import_root,
    is_user_path,
    record_sources,
    reload_if_edited,
)

_scope_indices = itertools.count()
_latest_scopes: dict[tuple[Path, str], str] = {}
"""The scope's name, by import root and module name."""


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `package.module:attribute` or `file.py:attribute`."""
    return bool(re.fullmatch(r"([\w.]+|.+\.py):\w+", name))


def import_user_module(name: str, directory: Path = Path()) -> ModuleType:
    """Import `package.module`, which may be in `directory`, or a `.py` path relative to it."""
    file = (directory / name).resolve() if name.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"Cannot import '{name}': there is no such file.")
    root = file.parent if file else directory.resolve()
    if str(root) not in sys.path:
        sys.path.append(str(root))  # For pickle and importlib. Last, so it shadows no library.
    importlib.invalidate_caches()
    try:
        module = _import_file(file) if file else _import_dotted_name(name, root)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import '{name}': {type(error).__name__}: {error}.") from error
    reload_if_edited(module)
    return module


def find_sibling_modules(module: ModuleType | None) -> list[ModuleType]:
    """Return the loaded user modules that share the import root of `module`, itself included."""
    root = find_import_root(module) or Path.cwd()  # A notebook has no file.
    return [each for each in list(sys.modules.values()) if find_import_root(each) == root]


def _import_file(file: Path) -> ModuleType:
    if find_import_root(sys.modules.get(file.stem)) == file.parent:
        return sys.modules[file.stem]
    spec = _make_spec(f"{_create_scope(file.parent, file.stem)}.{file.stem}", str(file))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _ScopedLoader(spec.name, str(file)).exec_module(module)
    return module


def _import_dotted_name(name: str, root: Path) -> ModuleType:
    top_name = name.partition(".")[0]
    for directory in (root, *map(Path, sys.path)):
        if PathFinder.find_spec(top_name, [str(directory)]):
            if _is_scoped(top_name, directory.resolve()):
                return importlib.import_module(f"{_create_scope(directory.resolve(), name)}.{name}")
            break
    return importlib.import_module(name)


def _is_scoped(top_name: str, root: Path) -> bool:
    """Return whether a top-level name means a module in `root` that a scope must load."""
    if top_name in ("v2xlab", "__main__", *sys.stdlib_module_names) or not is_user_path(root):
        return False
    if not (local := PathFinder.find_spec(top_name, [str(root)])):
        return False
    if find_import_root(sys.modules.get(top_name)) == root:
        return False
    installed = importlib.util.find_spec(top_name)
    if installed and installed.origin:
        # Neither a local file nor a plain directory may shadow an installed library.
        return bool(local.origin) and is_user_path(installed.origin)
    return True


def _create_scope(root: Path, module_name: str) -> str:
    """Return the name of a new scope, and release the one that it replaces."""
    if previous := _latest_scopes.get((root, module_name)):
        for name in [name for name in list(sys.modules) if name.partition(".")[0] == previous]:
            del sys.modules[name]
    scope = ModuleType(f"{SCOPE_PREFIX}{next(_scope_indices)}")
    scope.__path__ = [str(root)]
    # Functions keep their module's builtins, so an import inside one also resolves in the scope.
    scoped_import = functools.partial(_import_in_scope, scope)
    vars(scope)["__builtins__"] = vars(builtins) | {"__import__": scoped_import}
    sys.modules[scope.__name__] = scope
    _latest_scopes[root, module_name] = scope.__name__
    if _ScopedFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ScopedFinder)
    return scope.__name__


def _import_in_scope(
    scope: ModuleType,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    sys.modules.setdefault(scope.__name__, scope)  # A released scope's functions may still run.
    top_name = name.partition(".")[0]
    scoped_top_name = f"{scope.__name__}.{top_name}"
    # C code, such as pickle, passes a list, and then looks `name` up in sys.modules.
    is_absolute_statement = level == 0 and not isinstance(fromlist, list)
    if is_absolute_statement and (
        scoped_top_name in sys.modules or _is_scoped(top_name, Path(scope.__path__[0]))
    ):
        module = builtins.__import__(f"{scope.__name__}.{name}", fromlist=fromlist or ("__name__",))
        return module if fromlist else sys.modules[scoped_top_name]
    was_loaded = name in sys.modules
    module = builtins.__import__(name, globals, locals, fromlist, level)
    # A `from` statement copies values, so a shared module must be current before it returns.
    if level == 0 and sys._getframe(1).f_code.co_name == "<module>":
        if not was_loaded:
            record_sources(sys.modules.get(name))
        reload_if_edited(sys.modules.get(name))
    return module


class _ScopedLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        scope = sys.modules[module.__name__.partition(".")[0]]
        vars(module)["__builtins__"] = vars(scope)["__builtins__"]
        execute_source(module)


class _ScopedFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(SCOPE_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            return _make_spec(name, spec.loader.path)
        return spec


def _make_spec(name: str, file: str) -> ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, file, loader=_ScopedLoader(name, file))
    assert spec
    return spec
