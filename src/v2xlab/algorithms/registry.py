"""Lookup of the built-in algorithms and of users' algorithms by name."""

import importlib
import inspect
from typing import get_origin

from v2xlab.algorithms.base import Algorithm
from v2xlab.algorithms.dqn import wrap_q_network
from v2xlab.algorithms.q_network import QNetwork
from v2xlab.algorithms.settings import TrainSettings
from v2xlab.core.errors import InputError, UnregisteredPluginError, suggest_name
from v2xlab.core.registry import REGISTERED, find_plugin, list_plugin_names

# Importing a module registers its algorithms. This order is that of lists and reports.
_MODULES = [
    "amarl",
    "meta.algorithm",
    "fingerprint",
    "priority_dqn",
    "gnn",
    "mappo",
    "qmix",
    "v2xnet.algorithm",
    "v2xnet_bs",
]
for _module in _MODULES:
    importlib.import_module(f"{__package__}.{_module}")

BUILTIN_ALGORITHMS: dict[str, type[Algorithm]] = {
    name: code
    for name in list_plugin_names("algorithm")
    if getattr(code := find_plugin("algorithm", name), "__module__", "").startswith(__package__)
}


def list_algorithm_names() -> list[str]:
    """Return the names of the built-in algorithms, followed by those of users' algorithms."""
    return list(dict.fromkeys([*BUILTIN_ALGORITHMS, *list_plugin_names("algorithm")]))


def find_algorithm(name: str) -> type[Algorithm]:
    """Return the class of a registered algorithm. For a `QNetwork`, it is a subclass of `DQN`.

    Raises:
        InputError: If `name` is unknown, or if its class does not implement the protocol.
    """
    if name not in list_algorithm_names():
        raise UnregisteredPluginError(
            f"'{name}' is not a learned algorithm. {suggest_name(name, list_algorithm_names())} "
            "For one of your own, add --plugin FILE.py, or in Python import its module."
        )
    code = REGISTERED.get(("algorithm", name)) or BUILTIN_ALGORITHMS[name]
    if code is not BUILTIN_ALGORITHMS.get(name, code):
        raise InputError(f"Algorithm '{name}' is built in. Register yours with a new name.")
    if not (isinstance(code, type) and issubclass(code, Algorithm | QNetwork)):
        raise InputError(f"Algorithm '{name}' must extend v2xlab.Algorithm or v2xlab.QNetwork.")
    if inspect.isabstract(code):
        missing = ", ".join(sorted(code.__abstractmethods__))
        raise InputError(f"Algorithm '{name}' must define {missing}.")
    if not issubclass(code, Algorithm):
        return wrap_q_network(code)
    if TrainSettings not in getattr(code.settings_class, "__mro__", ()):
        raise InputError(f"settings_class of algorithm '{name}' must extend v2xlab.TrainSettings.")
    for key, field in code.settings_class.model_fields.items():
        if (get_origin(field.annotation) or field.annotation) in (list, set, dict):
            raise InputError(
                f"train.{key} of algorithm '{name}' has the mutable type {field.annotation}. "
                "Settings must be hashable: declare a tuple, or one setting for each entry."
            )
    return code
