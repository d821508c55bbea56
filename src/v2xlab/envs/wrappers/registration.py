"""Register the Gymnasium id, whichever of v2xlab and Gymnasium is imported first.

Gymnasium has no entry points for plugins, and importing it with the package would slow every
command. `gymnasium.make("v2xlab:...")` only imports v2xlab, which does nothing the second time, so
an import hook is the only remaining way. It ignores every other module, is installed only while
Gymnasium is available but not yet imported, and then removes itself.

This module loads with the package, so it imports only light modules.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ENV_ID = "v2xlab/Station-v0"


def register_with_gymnasium() -> None:
    """Register `ENV_ID` now if Gymnasium is loaded, and otherwise as soon as it is imported."""
    if gymnasium := sys.modules.get("gymnasium"):
        _register_id(gymnasium)
    elif importlib.util.find_spec("gymnasium"):
        sys.meta_path.insert(0, _GymnasiumImportHook())


def _register_id(gymnasium: ModuleType) -> None:
    module = "v2xlab.envs.wrappers.gymnasium"
    gymnasium.register(
        ENV_ID, f"{module}:StationEnv", vector_entry_point=f"{module}:StationVectorEnv"
    )


class _GymnasiumImportHook:
    """A meta path finder that gives Gymnasium's own spec a `_RegisteringLoader`."""

    _is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "gymnasium" or self._is_searching:
            return None
        self._is_searching = True  # The search consults this finder again.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.origin:  # A directory of that name is a namespace package with no origin.
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register_id(module)
        # A new list, because another thread may be iterating over the current one.
        sys.meta_path = [x for x in sys.meta_path if not isinstance(x, _GymnasiumImportHook)]
