"""Settings of the V2V links, the shared spectrum and the transmit powers."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from v2xlab.config.section import Section

MAX_LINKS = 512
MAX_BANDS = 128


class Links(Section):
    """The assignment of vehicles to V2V links and V2I uplinks."""

    count: int = Field(8, ge=1, le=MAX_LINKS)
    """The number of V2V links."""
    pairing: Literal["by-length", "nearest", "along-road"] = "by-length"
    """How receivers are assigned. `by-length` forms disjoint pairs about `links.length_m` apart,
    `along-road` pairs consecutive vehicles, and `nearest` links each transmitter to its nearest
    neighbour."""
    length_m: float = Field(150.0, ge=3, le=2000)
    """The target link distance of `by-length` pairing, in metres. The receiver is the unassigned
    line-of-sight (LOS) vehicle whose distance is closest to it."""
    cell_radius_m: float = Field(250.0, ge=1, le=1e5)
    """The distance from the base station within which `by-length` pairing selects transmitters
    first, in metres."""
    uplink_vehicles: Literal["separate", "shared"] = "separate"
    """With `separate`, each V2I uplink has a vehicle of its own. With `shared`, V2V vehicle m also
    transmits uplink m."""


class Spectrum(Section):
    """The shared spectrum. Each sub-band carries one V2I uplink."""

    bands: int = Field(4, ge=1, le=MAX_BANDS)
    """The number of sub-bands (subchannels), which is also the number of V2I uplinks."""
    bandwidth_mhz: float = Field(2.5, ge=0.01, le=400)
    """The bandwidth of one sub-band, in megahertz."""
    carrier_ghz: float = Field(2.0, ge=0.4, le=7)
    """The carrier frequency, in gigahertz."""
    noise_dbm_per_hz: float = Field(-174.0, ge=-180, le=-140)
    """The power spectral density of thermal noise, in dBm per hertz."""


class Power(Section):
    """Transmit powers and uplink power control."""

    v2i_dbm: float = Field(23.0, ge=-100, le=50)
    """The transmit power of each V2I uplink, in dBm. Under power control it is the maximum."""
    v2i_control: Literal["fixed", "open-loop"] = "fixed"
    """The uplink power is `fixed`, or set by `open-loop` fractional power control from the
    large-scale loss to the base station."""
    v2i_target_dbm: float = Field(-80.0, ge=-126, le=24)
    """The target received power P0 of open-loop control, in dBm per resource block of 180 kHz."""
    v2i_compensation: float = Field(0.8, ge=0, le=1)
    """The path loss compensation factor alpha of open-loop control."""
    v2v_max_dbm: float = Field(23.0, ge=-30, le=50)
    """The maximum V2V transmit power, in dBm."""
    v2v_backoff_db: tuple[Annotated[float, Field(ge=0, le=150)] | Literal["off"], ...] = Field(
        (0.0, 8.0, 18.0, "off"), min_length=1, max_length=32
    )
    """The V2V power levels, in dB below the maximum, in increasing order from 0. At the level
    `off`, the link does not transmit."""

    @property
    def transmit_level_count(self) -> int:
        """The number of power levels other than `off`."""
        return sum(level != "off" for level in self.v2v_backoff_db)

    @model_validator(mode="after")
    def _validate_backoff(self) -> Self:
        backoff_db = [math.inf if level == "off" else level for level in self.v2v_backoff_db]
        if backoff_db[0] != 0 or backoff_db != sorted(set(backoff_db)):
            raise ValueError(
                'power.v2v_backoff_db must increase from 0, as in [0, 8, 18, "off"]; got '
                f"{list(self.v2v_backoff_db)}. The unit is dB below power.v2v_max_dbm, not dBm."
            )
        return self
