"""What generic code may know about a task. It reads these fields, and never tests the task."""

from dataclasses import dataclass
from typing import Literal

from v2xlab.config.scenario import ViewName
from v2xlab.core.errors import InputError

Capability = Literal["link_budget", "single_slot_packets"]


@dataclass(frozen=True)
class EnvSpec:
    """The static properties of an `Environment`. It is hashable, and holds no traced value."""

    agent_name: str
    """What one agent is, such as `link` or `vehicle`."""
    period_slots: int
    """Slots in one period, which is `traffic.deadline_ms`."""
    period_count: int
    """Periods in one episode."""
    terminates: bool
    """Whether an episode ends in a terminal state. Otherwise it is truncated."""
    views: tuple[ViewName, ...]
    """The observation levels that it offers, from the narrowest."""
    capabilities: frozenset[Capability]
    """`link_budget`: each agent has one receiver, and its record holds SINRs, rates and payloads.
    `single_slot_packets`: a packet is sent whole in one slot of its period."""
    is_sensing_half_duplex: bool
    """Whether an agent cannot sense in a slot in which it transmits."""
    max_batch_size: int | None
    """The largest number of drops in one state, if there is a limit."""
    default_drop_count: int
    """Test drops in an evaluation, unless the user gives a number."""
    headline_metrics: tuple[str, str]
    """The two metrics that summarise a result. The first axis of a trade-off comes first."""
    table_metrics: tuple[str, ...]
    """The built-in metrics that a table of results shows by default."""
    size_setting: str
    """The setting that decides the number of agents."""
    limitation: str = ""  # The end of the error message for a view or capability that it lacks.

    def require_capability(self, capability: Capability, subject: str) -> None:
        if capability not in self.capabilities:
            raise InputError(f"{subject} {self.limitation}")

    def require_view(self, view: ViewName, subject: str) -> None:
        if view not in self.views:
            raise InputError(f"{subject} uses the '{view}' view, which {self.limitation}")
