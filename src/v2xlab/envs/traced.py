"""Settings as JAX pytrees: integers and names are static, and floats are traced."""

from typing import TypeVar

import jax

from v2xlab.config.roads import TraceSettings
from v2xlab.config.scenario import Scenario
from v2xlab.config.section import Section

Settings = TypeVar("Settings", bound=Section)


def to_traced(settings: Settings) -> Settings:
    """Return `settings` with floats as arrays, so that new values need no recompilation."""
    return jax.tree.map(
        lambda leaf: jax.device_put(leaf) if isinstance(leaf, float) else leaf, settings
    )


def to_traced_scenario(scenario: Scenario) -> Scenario:
    """Return `to_traced(scenario)` without the names and paths, which would force recompilation."""
    mobility = scenario.mobility.model_copy(update={"trace": ""})
    update = {"name": "", "description": "", "mobility": mobility, "trace": TraceSettings()}
    return to_traced(scenario.model_copy(update=update))


def _register_pytree(section: type[Section]) -> None:
    names = tuple(section.model_fields)
    jax.tree_util.register_pytree_node(
        section,
        lambda settings: ([getattr(settings, name) for name in names], None),
        lambda _, values: section.model_construct(**dict(zip(names, values, strict=True))),
    )


for _section in Section.__subclasses__():
    if _section.__module__.startswith("v2xlab.config."):
        _register_pytree(_section)
