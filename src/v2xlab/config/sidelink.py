"""Settings of periodic broadcast traffic and of semi-persistent scheduling."""

import math
from typing import Annotated, Literal

from pydantic import Field

from v2xlab.config.section import Section

MAX_BROADCASTERS = 2000
DISTANCE_BIN_WIDTH_M = 20
"""The width of a distance bin of the packet reception ratio (PRR)."""


class Broadcast(Section):
    """Broadcast traffic: each vehicle generates one packet per period of `traffic.deadline_ms`."""

    packet_bytes: tuple[Annotated[float, Field(ge=1, le=1e6)], ...] = Field(
        (300.0, 190.0, 190.0, 190.0, 190.0), min_length=1, max_length=32
    )
    """The packet sizes, in bytes. Each vehicle cycles through them from a random offset."""
    shannon_gap_db: float = Field(5.0, ge=0, le=30)
    """The gap to capacity, in dB. A packet is decoded if its SINR is this far above the SINR at
    which the Shannon rate would carry it."""
    range_m: int = Field(150, ge=DISTANCE_BIN_WIDTH_M, le=2000)
    """The distance up to which receivers count in the packet reception ratio (PRR), in metres."""
    warm_up_periods: int = Field(20, ge=1, le=10_000)
    """The number of packet periods that are simulated in each drop before measurement starts."""
    periods: int = Field(20, ge=1, le=10_000)
    """The number of packet periods that are measured in each drop."""

    @property
    def distance_bin_count(self) -> int:
        """The number of distance bins within `range_m`."""
        return math.ceil(self.range_m / DISTANCE_BIN_WIDTH_M)


class Sps(Section):
    """Sensing-based semi-persistent scheduling (SPS)."""

    mode: Literal["lte", "nr"] = "lte"
    """`lte` is LTE-V2X Mode 4, which ranks the candidate resources by mean received power. `nr` is
    NR-V2X Mode 2, which selects among all of them."""
    interval_slots: Annotated[int, Field(ge=1, le=1000)] | Literal["auto"] = "auto"
    """The resource reservation interval, in slots. `auto` is the packet period for broadcast, and
    one slot for unicast."""
    first_uses: int = Field(8, ge=1, le=1000)
    """The maximum initial reselection counter of a unicast link. Each link draws its counter from 1
    to this value, because all links start in the same slot."""
    keep_probability: float = Field(0.0, ge=0, le=0.8)
    """The probability of keeping a resource when its reselection counter expires."""
    candidate_share: float = Field(0.2, gt=0, le=1)
    """The minimum fraction of resources that must remain candidates after exclusion."""
    threshold_dbm: float = Field(-110.0, ge=-128, le=0)
    """The initial RSRP threshold, in dBm per 15 kHz. Resources whose reservations are received
    above it are excluded."""
