"""Settings of the V2V traffic, the reward, the objective and the messages between links."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from v2xlab.config.section import Section

_Weight = Annotated[float, Field(ge=0, le=1e6)]


class Traffic(Section):
    """The data that each V2V link must deliver in an episode."""

    mode: Literal["unicast", "broadcast"] = "unicast"
    """With `unicast`, V2V links share spectrum with V2I uplinks. With `broadcast`, every vehicle
    transmits periodic packets on the sidelink, and there are no uplinks."""
    payload_bytes: Annotated[float, Field(ge=1, le=1e9)] | Literal["unlimited"] = 50_000.0
    """The payload of each link per episode, in bytes, or `unlimited` for full-buffer traffic."""
    deadline_ms: float = Field(100.0, ge=1, le=100_000)
    """The latency budget, in milliseconds. It is also the length of a unicast episode and the
    period of broadcast packets."""
    slot_ms: float = Field(1.0, ge=0.1, le=100)
    """The slot duration, which is the time between decisions, in milliseconds."""
    outage_target: float = Field(0.01, ge=1e-9, le=0.3)
    """The V2V outage probability that the policy `solen-original` plans for."""
    required_se: float = Field(1.0, ge=1e-3, le=30)
    """The mean spectral efficiency that the policy `solen-original` plans for with an `unlimited`
    payload, in bit/s/Hz."""

    @property
    def is_broadcast(self) -> bool:
        """Whether `mode` is `broadcast`."""
        return self.mode == "broadcast"

    @property
    def has_payload(self) -> bool:
        """Whether the payload is finite."""
        return not isinstance(self.payload_bytes, str)

    @property
    def payload_bits(self) -> float:
        """The payload of each link, which is infinite for `unlimited`."""
        return math.inf if isinstance(self.payload_bytes, str) else 8 * self.payload_bytes


REWARD_WEIGHTS = {
    "amarl": {"v2i_weight": 0.1, "v2v_weight": 0.9, "time_weight": 1.0, "done_se": 40.0},
    "liang": {"v2i_weight": 0.1, "v2v_weight": 0.9, "time_weight": 0.0, "done_se": 10.0},
    "sum-rate": {"v2i_weight": 0.1, "v2v_weight": 1.0, "time_weight": 0.0, "done_se": 0.0},
}
"""The default weights of each reward function."""
_DEFAULT_WEIGHTS = REWARD_WEIGHTS["amarl"]


class Reward(Section):
    """The team reward that all links receive in each slot."""

    name: Literal["amarl", "liang", "sum-rate"] = "amarl"
    """The reward function: `amarl`, `liang` or `sum-rate`. A weight that is omitted or set to
    `auto` takes that function's default."""
    v2i_weight: _Weight = _DEFAULT_WEIGHTS["v2i_weight"]
    """The weight of the V2I spectral efficiency."""
    v2v_weight: _Weight = _DEFAULT_WEIGHTS["v2v_weight"]
    """The weight of the V2V spectral efficiency."""
    time_weight: _Weight = _DEFAULT_WEIGHTS["time_weight"]
    """The penalty in each slot, per second elapsed since the start of the episode."""
    done_se: _Weight = _DEFAULT_WEIGHTS["done_se"]
    """The spectral efficiency that is credited to a link after it has delivered its payload, in
    bit/s/Hz."""
    scored: bool = False
    """Whether results include `normalised_score`, the mean reward on a scale where `random` is 0
    and a centralised search is 1."""

    @model_validator(mode="before")
    @classmethod
    def _fill_default_weights(cls, values: dict[str, Any]) -> dict[str, Any]:
        weights = REWARD_WEIGHTS.get(str(values.get("name")), _DEFAULT_WEIGHTS)
        return weights | {k: v for k, v in values.items() if not (k in weights and v == "auto")}


class Messages(Section):
    """The control channel that carries the messages of `v2xnet`."""

    neighbours: int = Field(4, ge=0, le=16)
    """The maximum number of links from which a link receives messages. They are the links with the
    highest channel gain to or from it."""
    delay_slots: int = Field(0, ge=0, le=20)
    """The latency of each message, in slots. With 0, it arrives in the slot that it describes."""
    loss_probability: float = Field(0.0, ge=0, le=1)
    """The probability that a neighbour's message is lost."""


class Goal(Section):
    """The objective of `v2xnet`."""

    maximise: Literal["v2i-rate", "reward"] = "v2i-rate"
    """`v2i-rate` maximises the V2I sum rate subject to `goal.delivery`. `reward` maximises the
    scenario's reward, which is always the objective with an unlimited payload."""
    delivery: Annotated[float, Field(gt=0, le=1)] | Literal["high"] = "high"
    """The target delivery probability, such as 0.99. `high` abandons only the payloads that would
    cost the most V2I rate."""
