"""`budget`: the link budget of one slot that the user specifies."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from pydantic import Field, model_validator

from v2xlab.channel.gains import Gains
from v2xlab.channel.pathloss import compute_v2i_loss_db, compute_v2v_loss_db
from v2xlab.config.links import MAX_BANDS, MAX_LINKS
from v2xlab.config.loading import DEFAULT_SCENARIO, Overrides, ScenarioSource, load_scenario
from v2xlab.config.radios import MapCoordinate
from v2xlab.config.scenario import Scenario
from v2xlab.config.section import Section, validate_section
from v2xlab.core.errors import InputError
from v2xlab.core.files import read_text
from v2xlab.core.jit import use_float32
from v2xlab.core.units import from_db, to_db
from v2xlab.envs.plugin_digests import refresh_plugins
from v2xlab.envs.traced import to_traced_scenario
from v2xlab.mobility.grid import Grid
from v2xlab.mobility.road import Road
from v2xlab.mobility.scenes import locate_on_trace
from v2xlab.mobility.trace_road import TraceRoad
from v2xlab.phy.sinr import (
    Allocation,
    compute_link_budget,
    compute_noise_dbm,
    compute_uplink_backoff_db,
    compute_v2i_gain_lin,
    compute_v2v_gain_lin,
    find_half_duplex_blocked,
)

_MAX_FILE_BYTES = 50_000_000
_MAX_LOSS_COUNT = 4_000_000
_Index = Annotated[int, Field(ge=0)]
_Loss = Annotated[float, Field(ge=0, le=400)]


class SlotConfig(Section):
    """The input of `budget`. All indices start at 0."""

    positions_m: tuple[tuple[MapCoordinate, MapCoordinate], ...] = Field(min_length=2)
    """[x, y] of each vehicle, in metres."""
    link_tx: tuple[_Index, ...] = Field(min_length=1, max_length=MAX_LINKS)
    """The transmitting vehicle of each link."""
    link_rx: tuple[_Index, ...]
    """The receiving vehicle of each link."""
    band: tuple[_Index, ...]
    """The band of each link."""
    power_dbm: tuple[Annotated[float, Field(ge=-200, le=60)], ...]
    """The power of each link, in dBm."""
    active: tuple[bool, ...] | None = None
    """Whether each link transmits, as true or false. By default all do."""
    uplink_tx: tuple[_Index, ...] | None = Field(None, min_length=1)
    """The vehicle that transmits each band's uplink. By default vehicle m uses band m."""
    loss_v2v_db: tuple[tuple[tuple[_Loss, ...], ...], ...] | None = None
    """Measured losses [tx][rx][band], in positive dB. By default, the path loss alone."""
    loss_v2i_db: tuple[tuple[_Loss, ...], ...] | None = None
    """Measured losses to the base station [tx][band], in positive dB. The default is the same."""
    n_bands: int | None = Field(None, ge=1)
    """Number of bands. By default it follows the uplinks or the losses, or is one per vehicle."""
    n_vehicles: int | None = None
    """If given, it must be the number of positions."""
    n_neighbours: int | None = None
    """Ignored, because the links are listed."""

    @property
    def bands(self) -> int:
        v2v, v2i = self.loss_v2v_db, self.loss_v2i_db
        per_band = self.uplink_tx or (v2i and v2i[0]) or (v2v and v2v[0] and v2v[0][0])
        return self.n_bands or len(per_band or self.positions_m)

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        vehicles, links, bands = len(self.positions_m), len(self.link_tx), self.bands
        if bands > MAX_BANDS or vehicles**2 * bands > _MAX_LOSS_COUNT:
            raise ValueError(
                f"{vehicles} vehicles on {bands} bands exceeds the limit of {MAX_BANDS} bands and "
                f"{_MAX_LOSS_COUNT:,} losses. List fewer vehicles, or set n_bands."
            )
        if self.n_vehicles not in (None, vehicles):
            raise ValueError(f"n_vehicles is {self.n_vehicles}; there are {vehicles} positions.")
        if self.uplink_tx is None and bands > vehicles:
            raise ValueError(f"Without uplink_tx, {bands} bands require {bands} vehicles.")
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("link_rx", "band", "power_dbm", "active"), (links,)),
            "uplink_tx": (bands,),
            "loss_v2v_db": (vehicles, vehicles, bands),
            "loss_v2i_db": (vehicles, bands),
        }
        for name, shape in shapes.items():
            values = getattr(self, name)
            if values is not None and np.array(values, dtype=object).shape != shape:
                raise ValueError(
                    f"{name} must have {' x '.join(map(str, shape))} entries, for {vehicles} "
                    f"vehicles, {links} links and {bands} bands."
                )
        counts = {"link_tx": vehicles, "link_rx": vehicles, "uplink_tx": vehicles, "band": bands}
        for name, count in counts.items():
            if (highest := max(getattr(self, name) or [0])) >= count:
                raise ValueError(f"{name} must be from 0 to {count - 1}; got {highest}.")
        for link, (tx, rx) in enumerate(zip(self.link_tx, self.link_rx, strict=True)):
            if tx == rx:
                raise ValueError(f"Link {link} goes from vehicle {tx} to itself.")
        return self


@dataclass(frozen=True)
class SlotBudget:
    """The result of `budget`, as NumPy arrays.

    Received powers include both antenna gains, less the receiver's noise figure.
    """

    link_tx: NDArray
    """The transmitting vehicle of each link, `[link]`."""
    link_rx: NDArray
    """The receiving vehicle of each link, `[link]`."""
    uplink_tx: NDArray
    """The vehicle that transmits each uplink, `[band]`."""
    band: NDArray
    """The band of each link, `[link]`."""
    power_dbm: NDArray
    """The transmit power of each link, `[link]`."""
    uplink_power_dbm: NDArray
    """The transmit power of each uplink after power control, `[band]`."""
    active: NDArray
    """Whether each link transmits, `[link]`."""
    deaf: NDArray
    """Whether each link's half-duplex receiver was blocked by its own transmission, `[link]`."""
    noise_dbm: NDArray
    """The thermal noise power in one band, a scalar."""
    loss_v2v_db: NDArray
    """The loss between vehicles, without antenna gains, `[tx, rx, band]`."""
    loss_v2i_db: NDArray
    """The loss from each vehicle to the base station, without antenna gains, `[tx, band]`."""
    v2v_signal_dbm: NDArray
    """The received power of each link, `[link]`. It is -inf for a link that is not active."""
    sensed_interference_dbm: NDArray
    """The noise plus interference at each link's receiver, `[link, band]`."""
    v2v_se: NDArray
    """The spectral efficiency of each link in bit/s/Hz, `[link]`."""
    v2v_rate_mbps: NDArray
    """The Shannon rate of each link, `[link]`."""
    v2i_signal_dbm: NDArray
    """The received power of each uplink at the base station, `[band]`."""
    v2i_interference_dbm: NDArray
    """The noise plus interference at the base station, `[band]`."""
    v2i_se: NDArray
    """The spectral efficiency of each uplink in bit/s/Hz, `[band]`."""
    v2i_rate_mbps: NDArray
    """The Shannon rate of each uplink, `[band]`."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints. JSON has no infinity, so -inf dBm becomes None."""
        return {
            name: np.where(np.isfinite(value), value.astype(object), np.array(None)).tolist()
            for name, value in asdict(self).items()
        }


@use_float32
def budget(
    slot: str | Path | Mapping[str, Any],
    scenario: ScenarioSource = DEFAULT_SCENARIO,
    *,
    overrides: Overrides = None,
) -> SlotBudget:
    """Compute the link budget of one slot: losses, signal, interference and rates.

    Args:
        slot: A mapping, or a JSON file of one object. It requires `positions_m` (`[x, y]` for each
            vehicle) and, with one entry for each link, `link_tx`, `link_rx`, `band` and
            `power_dbm`. It may give `active`, `uplink_tx`, `n_bands`, and the measured losses
            `loss_v2v_db` (`[tx][rx][band]`) and `loss_v2i_db` (`[tx][band]`), which default to the
            path loss without shadowing or fading. Indices start at 0.
        scenario: A preset's name, a TOML file or a `Scenario`. It supplies the radios and the map.
        overrides: Settings to change, by dotted key.

    Returns:
        The inputs, and the results for each link and uplink.
    """
    resolved = load_scenario(scenario, overrides)
    refresh_plugins(resolved)
    values = slot if isinstance(slot, Mapping) else _read_json(Path(slot))
    # Result fields are ignored, so that an earlier output or a reference case is a valid input.
    ignored = SlotBudget.__annotations__.keys() - SlotConfig.model_fields.keys()
    config = validate_section(SlotConfig, {k: v for k, v in values.items() if k not in ignored})
    arrays = {"active": np.ones(len(config.band), bool), "uplink_tx": np.arange(config.bands)}
    arrays |= {name: np.array(value) for name, value in config if isinstance(value, tuple)}
    traced, positions_m = to_traced_scenario(resolved), arrays.pop("positions_m").T
    grid = Grid(traced)
    geometry: tuple[Road, Any, Any] = (grid, positions_m, grid.get_station_m())
    if resolved.mobility.trace:
        recording, located_m, station_m = locate_on_trace(resolved, positions_m)
        geometry = (TraceRoad(traced, recording), located_m, station_m)
    return SlotBudget(**(jax.device_get(_compute_budget(traced, *geometry, arrays)) | arrays))


def _read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_FILE_BYTES)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold one JSON object, which describes one slot.")
    return values


@eqx.filter_jit
def _compute_budget(
    scenario: Scenario, road: Road, positions_m: Array, station_m: Array, slot: Mapping[str, Any]
) -> dict[str, Array]:
    tx, rx, band, uplink = (slot[name] for name in ("link_tx", "link_rx", "band", "uplink_tx"))
    ends, all_bands = (positions_m[:, :, None], positions_m[:, None]), jnp.arange(len(uplink))
    is_same_vehicle = jnp.eye(positions_m.shape[1], dtype=bool)
    v2v_db = compute_v2v_loss_db(scenario, road, ends, road.is_los(*ends), is_same_vehicle)
    v2i_db = compute_v2i_loss_db(scenario, road.compute_distance_m(positions_m, station_m))
    loss_db = {
        name: slot.get(name, jnp.repeat(loss[..., None], len(uplink), axis=-1))
        for name, loss in (("loss_v2v_db", v2v_db), ("loss_v2i_db", v2i_db))
    }
    v2v_lin = compute_v2v_gain_lin(scenario, loss_db["loss_v2v_db"], is_same_vehicle[..., None])
    v2i_lin = compute_v2i_gain_lin(scenario, loss_db["loss_v2i_db"])
    backoff_db = compute_uplink_backoff_db(scenario, loss_db["loss_v2i_db"][uplink, all_bands])
    backoff_lin = from_db(-backoff_db)
    gains = Gains(
        link_to_link=v2v_lin[tx[:, None], rx, band[:, None]],
        link_to_bs=v2i_lin[tx, band],
        uplink_to_link=v2v_lin[uplink[:, None], rx, all_bands[:, None]] * backoff_lin[:, None],
        uplink_to_bs=v2i_lin[uplink, all_bands] * backoff_lin,
    )
    power_mw = jnp.where(slot["active"], from_db(slot["power_dbm"]), 0.0)
    uplink_mw = from_db(scenario.power.v2i_dbm)
    blocks = (jnp.concatenate([tx, uplink])[:, None] == rx) & (scenario.vehicle.duplex == "half")
    all_powers_mw = jnp.concatenate([power_mw, jnp.full(len(uplink), uplink_mw)])
    is_blocked = find_half_duplex_blocked(blocks, all_powers_mw)

    # The environment's own link budget, on a batch of one drop.
    arguments = gains, Allocation(band, power_mw), uplink_mw, is_blocked
    result = compute_link_budget(*jax.tree.map(lambda x: x[..., None], arguments))
    result = jax.tree.map(lambda x: x[..., 0], result)
    noise_dbm, bandwidth_mhz = compute_noise_dbm(scenario), scenario.spectrum.bandwidth_mhz
    return loss_db | {
        "deaf": is_blocked,
        "uplink_power_dbm": scenario.power.v2i_dbm - backoff_db,
        "noise_dbm": noise_dbm,
        "v2v_signal_dbm": noise_dbm + to_db(result.v2v_signal_lin),
        "sensed_interference_dbm": noise_dbm + to_db(result.sensed_lin.T),
        "v2v_se": result.v2v_se,
        "v2v_rate_mbps": result.v2v_se * bandwidth_mhz,
        "v2i_signal_dbm": noise_dbm + to_db(result.v2i_signal_lin),
        "v2i_interference_dbm": noise_dbm + to_db(result.v2i_interference_lin),
        "v2i_se": result.v2i_se,
        "v2i_rate_mbps": result.v2i_se * bandwidth_mhz,
    }
