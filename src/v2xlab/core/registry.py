"""The registry of plugins: rewards, observations, path losses, algorithms and metrics.

Settings and run directories store only plugin names. A name resolves only after the user has
imported the module that registers it, so opening an untrusted file never executes code.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, get_args

from v2xlab.core.errors import InputError, UnregisteredPluginError, suggest_name
from v2xlab.core.sources import record_sources, reload_if_edited

Kind = Literal["reward", "view", "v2v_loss", "v2i_loss", "algorithm", "metric"]
Code = TypeVar("Code", bound=Callable[..., Any])

REGISTERED: dict[tuple[str, str], Any] = {}
"""The registered functions and classes, by kind and name."""
NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_-]{0,49}"
NAME_RULE = "Use 1 to 50 letters, digits, _ and -, starting with a letter or _."


def plugin(kind: Kind, name: str | None = None) -> Callable[[Code], Code]:
    """Return a decorator that registers a function or a class as a plugin.

    Registering a name again replaces the earlier definition.

    Args:
        kind: `reward`, `view` (observation features), `v2v_loss`, `v2i_loss` or `metric`, which
            the setting `plugins.KIND` selects, or `algorithm`, which is trained by name.
        name: The name that selects the plugin. The default is the decorated object's `__name__`.

    Raises:
        InputError: `kind` is unknown or `name` is invalid.
    """
    if kind not in get_args(Kind):
        hint = suggest_name(str(kind), get_args(Kind))
        raise InputError(f"@v2xlab.plugin(KIND) requires a known kind; got {kind!r}. {hint}")

    def register(code: Code) -> Code:
        plugin_name = name or getattr(code, "__name__", "")
        if not re.fullmatch(NAME_PATTERN, plugin_name):
            raise InputError(f"The plugin name '{plugin_name}' is invalid. {NAME_RULE}")
        if REGISTERED.get((kind, plugin_name), code) is not code:
            from v2xlab.core.fingerprints import invalidate_traces  # Imports JAX.

            invalidate_traces()  # Traces refer to the previous definition by the same name.
        REGISTERED[kind, plugin_name] = code
        record_sources(get_module(code))
        return code

    return register


def reload_edited_plugins() -> None:
    """Execute again the modules of registered plugins whose source or helpers were edited."""
    for module in dict.fromkeys(map(get_module, REGISTERED.values())):
        reload_if_edited(module)


def list_plugin_names(kind: str) -> list[str]:
    """Return the registered names of `kind`."""
    return [name for each_kind, name in REGISTERED if each_kind == kind]


def find_plugin(kind: str, name: str) -> Any:
    """Return the registered function or class, or raise `UnregisteredPluginError`."""
    if (kind, name) not in REGISTERED:
        hint = f" {suggest_name(name, list_plugin_names(kind))}" if list_plugin_names(kind) else ""
        raise UnregisteredPluginError(
            f"plugins.{kind}='{name}' is not registered. Add --plugin FILE.py, or in Python "
            f"import the module that defines it.{hint}"
        )
    return REGISTERED[kind, name]


@contextmanager
def trace_plugin(kind: Kind, name: str) -> Iterator[None]:
    """Enclose a call of a plugin while JAX traces it, and explain an untraceable operation."""
    import jax

    from v2xlab.core.fingerprints import mark_traced

    mark_traced((kind, name))
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise InputError(
            f"The {kind} plugin '{name}' is compiled, so it needs jax.numpy in place of numpy and "
            f"math, and jnp.where in place of if. {str(error).splitlines()[0]}"
        ) from error


def call_plugin(kind: Kind, name: str, argument: Any, shape: tuple[int | None, ...]) -> Any:
    """Call a plugin on `argument` during tracing, and return its result as a float32 array.

    Raises:
        InputError: The result's shape is not `shape`, in which None matches any length.
    """
    import jax.numpy as jnp

    with trace_plugin(kind, name):
        result = jnp.asarray(find_plugin(kind, name)(argument), jnp.float32)
    lengths = zip(shape, result.shape, strict=False)
    if len(shape) != result.ndim or any(x not in (None, y) for x, y in lengths):
        expected = str(shape).replace("None", "any")
        raise InputError(f"The {kind} plugin '{name}' must return {expected}, not {result.shape}.")
    return result


def get_module(code: Any) -> Any:
    """Return the loaded module that defines `code`, or None."""
    return sys.modules.get(getattr(code, "__module__", None) or "")
