"""Settings that select plugins. `docs/extending.md` describes how to write them."""

import re
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from v2xlab.config.section import Section
from v2xlab.core.registry import NAME_PATTERN, NAME_RULE


class Plugins(Section):
    """Names that `@v2xlab.plugin` has registered. An empty name selects the built-in model."""

    reward: str = ""
    """The name of a reward plugin, which replaces the built-in reward."""
    view: str = ""
    """The name of an observation plugin. It computes the features that learners and environments
    use from the observation at the level `view`."""
    v2v_loss: str = ""
    """The name of a plugin for the path loss between vehicles."""
    v2i_loss: str = ""
    """The name of a plugin for the path loss from a vehicle to the base station."""
    metric: tuple[str, ...] = Field((), max_length=32)
    """The name of a metric plugin, or a list of names. Each is reported with the built-in
    metrics."""

    @property
    def selected(self) -> list[tuple[str, str]]:
        """The kind and the name of each plugin in use."""
        single = [(kind, name) for kind, name in self if name and kind != "metric"]
        return single + [("metric", name) for name in self.metric]

    @field_validator("metric", mode="before")
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        """Accept one name, or several separated by commas, which need no quotes in a shell."""
        if isinstance(names, str):
            return tuple(map(str.strip, names.split(","))) if names else ()
        return names

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        for kind, name in self.selected:
            if not re.fullmatch(NAME_PATTERN, name):
                raise ValueError(f"plugins.{kind} has the invalid name {name!r:.60}. {NAME_RULE}")
            if self.metric.count(name) > 1:
                raise ValueError(f"plugins.metric lists '{name}' more than once.")
        return self
