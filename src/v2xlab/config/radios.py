"""Settings of the vehicles' and base stations' radios, and of the channel models."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from v2xlab.config.section import Section

MapCoordinate = Annotated[float, Field(ge=-1e8, le=1e8)]
"""A coordinate in metres, with the range that a trace in UTM needs."""
_Site = tuple[MapCoordinate, MapCoordinate]
_Sites = Annotated[tuple[_Site, ...], Field(min_length=1, max_length=1000)]
_Loss = Annotated[float, Field(ge=80, le=170)]


class Vehicle(Section):
    """The radio of a vehicle."""

    antenna_height_m: float = Field(1.5, ge=1.1, le=10)
    """The height of a vehicle's antenna, in metres."""
    antenna_gain_dbi: float = Field(3.0, ge=-10, le=20)
    """The gain of a vehicle's antenna, in dBi."""
    noise_figure_db: float = Field(9.0, ge=0, le=20)
    """The noise figure of a vehicle's receiver, in dB."""
    duplex: Literal["half", "self-coupling"] = "half"
    """With `half` duplex, a vehicle receives nothing in a slot in which it transmits. With
    `self-coupling`, it receives with self-interference from its own transmitter."""
    self_coupling_db: float = Field(50.0, ge=10, le=200)
    """The isolation between a vehicle's transmitter and its own receiver under `self-coupling`, in
    dB."""
    sensing: Literal["previous-slot", "current-fading"] = "previous-slot"
    """With `previous-slot`, a link observes the interference that it measured in the previous slot.
    With `current-fading`, it observes that slot's transmissions through the current fading."""


class BaseStation(Section):
    """The position and the radio of the base station."""

    position_m: _Site | _Sites | Literal["auto"] = (375.0, 649.5)
    """The position [x, y] of the base station, in metres. On a generated road, `auto` is the centre
    of the map. With a mobility trace, the default is `auto`, and a list is also accepted."""
    antenna_height_m: float = Field(25.0, ge=2, le=300)
    """The height of the base station's antenna, in metres."""
    antenna_gain_dbi: float = Field(8.0, ge=-10, le=30)
    """The gain of the base station's antenna, in dBi."""
    noise_figure_db: float = Field(5.0, ge=0, le=20)
    """The noise figure of the base station's receiver, in dB."""

    @field_validator("position_m")
    @classmethod
    def _unwrap_single_site(cls, position_m: Any) -> Any:
        return position_m[0] if len(position_m) == 1 else position_m

    @property
    def sites_m(self) -> tuple[Any, ...]:
        """The (x, y) position of each base station. It is empty for `auto`."""
        if isinstance(self.position_m, str):
            return ()
        return self.position_m if isinstance(self.position_m[0], tuple) else (self.position_m,)


class V2VChannel(Section):
    """Path loss and shadowing between vehicles."""

    model: Literal["winner-plus-b1", "winner-ii-b1", "nr-urban", "nr-highway"] = "winner-plus-b1"
    """The V2V path loss model. `winner-plus-b1` and `winner-ii-b1` are the B1 Manhattan-grid model
    with the constants of WINNER+ and WINNER II. `nr-urban` and `nr-highway` follow TR 37.885."""
    truck_share: float = Field(0.0, ge=0, le=1)
    """The fraction of blocking vehicles that are 3 m high in the `nr-` models. The others are 1.6 m
    high."""
    far_height_offset_m: float = Field(1.0, ge=0, le=1)
    """The offset that is subtracted from the antenna height in the B1 path loss beyond the
    breakpoint, in metres. The standard's value is 1."""
    breakpoint_height_offset_m: float = Field(1.0, ge=0, le=1)
    """The offset that is subtracted from the antenna height in the B1 breakpoint distance, in
    metres. The standard's value is 1."""
    line_of_sight: Literal["same-street", "offset", "always"] = "same-street"
    """When a path is line-of-sight (LOS): if both vehicles are on the `same-street`, if their
    `offset` in x or y is within `v2v_channel.los_offset_m`, or `always`."""
    los_offset_m: float = Field(7.0, ge=0.1, le=1e5)
    """The maximum lateral offset of a LOS path, in metres. It applies under `offset`, and to
    positions that are on no street."""
    shadowing_los_db: float = Field(3.0, ge=0, le=12)
    """The standard deviation of log-normal shadowing on a LOS path, in dB."""
    shadowing_nlos_db: float = Field(4.0, ge=0, le=12)
    """The standard deviation of log-normal shadowing on a non-line-of-sight (NLOS) path, in dB."""
    decorrelation_m: float = Field(10.0, ge=0.1, le=1e4)
    """The decorrelation distance of V2V shadowing, in metres."""
    decorrelate_by: Literal["length-change", "travel"] = "length-change"
    """Shadowing decorrelates with the `length-change` of the path, or with the distance that both
    vehicles `travel`."""

    @property
    def has_vehicle_blockage(self) -> bool:
        """Whether the model includes blockage by other vehicles (NLOSv)."""
        return self.model.startswith("nr-")


class V2ILossModel(NamedTuple):
    """A standard's V2I path loss at 1 km, as a function of the carrier frequency."""

    loss_at_1km_db: float
    """The path loss at `carrier_ghz`."""
    carrier_ghz: float
    """The reference frequency."""
    carrier_slope_db: float
    """The increase in path loss per decade of frequency."""


V2I_LOSS_MODELS = {
    "macro": V2ILossModel(128.1, 2.0, 21.0),  # TR 36.942, clause 4.5.2
    "uma": V2ILossModel(109.42, 5.9, 20.0),  # TR 38.901, Table 7.4.1-1, LOS
    "rma": V2ILossModel(110.0, 5.9, 20.0),
}


class V2IChannel(Section):
    """Path loss and shadowing from a vehicle to the base station."""

    loss_at_1km_db: _Loss | Literal["macro", "uma", "rma"] = "macro"
    """The V2I path loss at 1 km, in dB. The names `macro` (TR 36.942), `uma` and `rma` (TR 38.901)
    select values that depend on the carrier frequency."""
    slope_db: float = Field(37.6, ge=10, le=50)
    """The increase in V2I path loss per decade of distance, in dB. It is 10 times the path loss
    exponent."""
    shadowing_db: float = Field(8.0, ge=0, le=12)
    """The standard deviation of log-normal V2I shadowing, in dB."""
    decorrelation_m: float = Field(50.0, ge=0.1, le=1e4)
    """The decorrelation distance of V2I shadowing, in metres."""


class Fading(Section):
    """Small-scale (fast) fading, which is independent between paths and between sub-bands."""

    model: Literal["correlated", "independent", "none"] = "correlated"
    """Rayleigh fading is `correlated` in time according to the Doppler shifts, or `independent`
    between slots. `none` disables fading."""
    on_uplink_signal: bool = True
    """Whether the desired signal of a V2I uplink fades. The interference at the base station fades
    in either case."""
