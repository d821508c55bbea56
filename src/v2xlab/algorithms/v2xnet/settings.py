"""The training settings of `v2xnet`."""

from typing import Any

from pydantic import Field

from v2xlab.algorithms.settings import PPOSettings, ScaleFactor
from v2xlab.config.loading import load_scenario, parse_override, resolve_scenario
from v2xlab.config.scenario import Scenario
from v2xlab.core.errors import InputError
from v2xlab.envs.factory import list_paired_metrics

MAX_TRAINING_DELAY_SLOTS = 3
"""The longest message delay that training samples."""


class V2XNetSettings(PPOSettings):
    """The settings of `v2xnet`."""

    width: int = Field(32, ge=2, le=1024)
    """Width of the network's hidden vectors."""
    message_values: int = Field(2, ge=1, le=32)
    """Values that a message holds for each band."""
    message_bits: int = Field(3, ge=1, le=16)
    """Bits that each of those values is quantised to."""
    message_rounds: int = Field(2, ge=1, le=4)
    """Messages that a link sends in each slot, each after it has received the previous round."""
    attention: bool = True
    """If false, a link gives every neighbour the same weight."""
    heads: int = Field(2, ge=1, le=16)
    """Number of attention heads."""
    payload_factors: tuple[ScaleFactor, ScaleFactor] = (0.8, 5.0)
    """Under a delivery goal, training payloads lie between these multiples of the scenario's."""
    impaired_share: float = Field(0.15, ge=0, le=1)
    """The fraction of training drops that have a random message loss or delay."""
    priority_share: float = Field(0.1, ge=0, le=1)
    """The fraction of training drops in which random links get a random priority."""
    variants: tuple[str, ...] = Field((), max_length=8)
    """Scenarios that alternate with the given one, each as its overrides: ["links.count=16"]."""

    def list_scenarios(self, scenario: Scenario) -> list[Scenario]:
        scenarios = [scenario, *(resolve_scenario(scenario, x)[0] for x in self._parse_variants())]
        if len({(x.view, x.objective_description, *list_paired_metrics(x)) for x in scenarios}) > 1:
            raise InputError(
                f"train.variants = {list(self.variants)} cannot change the view, the kind of goal "
                "or the names of the priority classes."
            )
        return scenarios

    def check_scenario(self, scenario: Scenario) -> None:
        for overrides in self._parse_variants():
            load_scenario(scenario, overrides)

    def covers_setting(self, key: str, trained: Scenario, scenario: Scenario) -> bool:
        if key == "traffic.payload_bytes":
            low, high = (x * trained.traffic.payload_bits for x in self.payload_factors)
            return trained.has_delivery_goal and low <= scenario.traffic.payload_bits <= high
        if key.startswith("priority."):
            return self.priority_share > 0
        if key == "messages.delay_slots":
            is_in_range = scenario.messages.delay_slots <= MAX_TRAINING_DELAY_SLOTS
            return self.impaired_share > 0 and is_in_range
        if key == "messages.loss_probability":
            return self.impaired_share > 0
        return key == "goal.delivery" or (key.startswith("reward.") and scenario.has_delivery_goal)

    def _parse_variants(self) -> list[dict[str, Any]]:
        return [dict(map(parse_override, variant.split())) for variant in self.variants]
