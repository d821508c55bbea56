"""The record of one slot, from which metrics and reward plugins are computed."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
from jax import Array
from jaxtyping import Bool, Float, Int

from v2xlab.config.scenario import Scenario
from v2xlab.phy.sinr import Allocation


class SlotRecord(eqx.Module):
    """The fields that every task records. The drop is the last axis."""

    slot: Int[Array, ""]
    """The index of the slot in its episode."""
    is_warm_up: Bool[Array, ""]
    """Whether the slot precedes the part of the episode that metrics should count."""
    active: Bool[Array, "link drop"]
    """Whether each agent had data to send at the start of the slot."""
    sent: Allocation
    """The allocation that was transmitted. Inactive agents have zero power."""
    standard: Float[Array, " drop"]
    """The built-in team reward."""
    reward: Float[Array, " drop"]
    """The team reward: `standard`, or a reward plugin's result, averaged over the agents."""
    agent_rewards: Float[Array, "#link drop"]
    """The reward of each agent. The first axis has length 1 if all agents share `reward`."""
    interference_penalty: Float[Array, " drop"]
    """The heavy-tailed term that was subtracted to give `reward`. It may be zero."""
    scenario: Scenario | None
    """The settings, with floats as arrays. Only metrics and reward plugins receive them."""

    _CONTEXT_FIELDS: ClassVar[tuple[str, ...]] = ("scenario",)

    def strip_context(self) -> Self:
        """Return the record without the fields that are too large to store for every slot."""
        removed: dict[str, Any] = dict.fromkeys(self._CONTEXT_FIELDS)
        return dataclasses.replace(self, **removed)
