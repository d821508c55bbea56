"""Settings of priority classes, and of imperfect CSI and feedback."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from v2xlab.config.section import Section

MAX_CLASSES = 8
PRIORITY, COMMON = "priority", "common"
"""The link groups in results that hold the links of all classes, and the links of none."""

_NoiseLevel = Annotated[float, Field(ge=-100, le=60)] | Literal["off"]


class PriorityClass(Section):
    """A set of V2V links that has its own terms in the reward."""

    links: tuple[Annotated[int, Field(ge=0)], ...]
    """The zero-based indices of the links in this class, as in [0, 2]. An empty list removes the
    class."""
    interference_weight: float = Field(8e5, ge=0, le=1e15)
    """The reward penalty per milliwatt of interference at the receiver of one of these links."""
    rate_weight: float = Field(1.0, ge=0, le=1e6)
    """The factor that multiplies these links' contributions to the V2V term of the reward."""
    max_interference_dbm: float = Field(-60.0, ge=-200, le=50)
    """The limit with which results compare these links' mean interference, in dBm. It does not
    affect the reward."""


class Feedback(Section):
    """Delay, noise and quantisation of channel state information (CSI) and of feedback."""

    delay_slots: int = Field(0, ge=0, le=100)
    """The CSI delay, in slots. It applies to every policy's channel gains and sensed
    interference."""
    input_noise_db: _NoiseLevel = "off"
    """The power of Gaussian observation noise, in dB relative to each value, or `off`."""
    input_noise_on: Literal["readings", "features"] = "readings"
    """With `readings`, the observation noise is a CSI error in every policy's channel gains and
    interference. With `features`, it is added only to the inputs of learned policies."""
    noise_db: _NoiseLevel = "off"
    """The power of Gaussian noise on each value that a link feeds back to the base station, in dB
    relative to that value, or `off`."""
    bits: Annotated[int, Field(ge=1, le=16)] | Literal["off"] = "off"
    """The number of bits to which each feedback value is quantised. With `off`, it is a 32-bit
    float."""

    @property
    def reading_noise_db(self) -> float | str:
        """The relative noise power on gains and interference, or `off`."""
        return self.input_noise_db if self.input_noise_on == "readings" else "off"

    @property
    def feature_noise_db(self) -> float | str:
        """The relative noise power on a learned policy's features, or `off`."""
        return self.input_noise_db if self.input_noise_on == "features" else "off"


def validate_classes(classes: Mapping[str, PriorityClass]) -> dict[str, PriorityClass]:
    """Return the classes that have links, sorted by name as JAX sorts a dictionary.

    Raises:
        ValueError: There are too many classes, a name is invalid, or a link is listed twice.
    """
    classes = {name: classes[name] for name in sorted(classes) if classes[name].links}
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"There are {len(classes)} priority classes; the limit is {MAX_CLASSES}.")
    class_by_link: dict[int, str] = {}
    for name, priority_class in classes.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]{0,29}", name) or name in (PRIORITY, COMMON):
            raise ValueError(
                f"'{name:.60}' cannot name a priority class. Use up to 30 lower-case letters, "
                f"digits and hyphens, starting with a letter, and not '{PRIORITY}' or '{COMMON}'."
            )
        for link in priority_class.links:
            if link in class_by_link:
                raise ValueError(
                    f"Link {link} is listed in priority.{class_by_link[link]}.links and again in "
                    f"priority.{name}.links. A link belongs to at most one class."
                )
            class_by_link[link] = name
    return classes
