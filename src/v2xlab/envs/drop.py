"""A drop: one random realisation of the vehicles, their roles and their shadowing."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.channel.blockage import compute_blockage_db
from v2xlab.channel.gains import Channel, Paths
from v2xlab.channel.pathloss import SPEED_OF_LIGHT_MPS, compute_v2i_loss_db, compute_v2v_loss_db
from v2xlab.channel.shadowing import advance_shadowing, compute_pair_index
from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import take_along_leading_axis
from v2xlab.envs.links import Roles, assign_roles, locate_path_ends
from v2xlab.mobility.road import Road
from v2xlab.phy.sinr import compute_uplink_backoff_db, compute_v2i_gain_lin, compute_v2v_gain_lin

_BASE_STATION_INDEX = 0xFFFF
# Within `RngStreamId.TRAINING`: the draw of the random time, and the stream of the first move.
_TIME_DRAW, _FIRST_MOVE_STREAM = 0, 1


class RngStreamId(enum.IntEnum):
    """The independent random streams of a drop. Changing a value changes every result."""

    MOBILITY = 0
    V2V_SHADOWING = 1
    V2I_SHADOWING = 2
    PATHS = 3
    FADING = 4
    POLICY = 5
    DRIVING = 6
    TRAINING = 7
    BLOCKAGE = 8
    TRAFFIC = 9
    READING_NOISE = 10


_GetRng = Callable[[RngStreamId], CounterRng]


class Drop(eqx.Module):
    """A batch of drops. The axis `tx` holds the links' transmitters, and then the uplinks'.

    Checkpoints store the fields by name.
    """

    fleet: Any
    """The mobility model's state of all vehicles."""
    roles: Roles
    v2v_shadow: Float[Array, "tx link drop"]
    """The shadowing of each path to a link's receiver, in standard deviations."""
    v2i_shadow: Float[Array, "tx drop"]
    """The shadowing of each path to the base station, in standard deviations."""
    root: CounterRng
    episode: Int[Array, ""]
    """The number of periods by which the drop has advanced."""
    blockage: CounterRng | None
    """The stream that decides which paths other vehicles block, if the model has blockage."""

    def get_rng(self, stream_id: RngStreamId) -> CounterRng:
        """Return one of the streams of the current episode."""
        return _get_rng(self.root, self.episode, stream_id)


def create_drop(scenario: Scenario, road: Road, vehicle_count: int, root: CounterRng) -> Drop:
    """Return one drop for each key in `root`."""
    episode = jnp.zeros((), jnp.int32)
    get_rng = functools.partial(_get_rng, root, episode)
    fleet = road.create_fleet(vehicle_count, get_rng(RngStreamId.MOBILITY))
    roles = assign_roles(scenario, road, fleet)
    blockage = get_rng(RngStreamId.BLOCKAGE) if scenario.v2v_channel.has_vehicle_blockage else None
    return Drop(fleet, roles, *_sample_shadowing(roles, get_rng), root, episode, blockage)


def advance_episode(scenario: Scenario, road: Road, slots: int, drop: Drop) -> Drop:
    """Return the same vehicles and roles one period, of `slots` slots, later."""
    if scenario.mobility.moves == "every-slot":
        drop = jax.lax.fori_loop(0, slots, functools.partial(advance_slot, scenario, road), drop)
        return dataclasses.replace(drop, episode=drop.episode + 1)
    drop = dataclasses.replace(drop, episode=drop.episode + 1)
    return _move_vehicles(scenario, road, drop, scenario.traffic.deadline_ms / 1000, drop.get_rng)


def advance_slot(scenario: Scenario, road: Road, slot: Array, drop: Drop) -> Drop:
    """Return the drop at the end of `slot`."""

    def get_rng(stream_id: RngStreamId) -> CounterRng:
        return _get_rng(drop.get_rng(RngStreamId.DRIVING), slot, stream_id)

    return _move_vehicles(scenario, road, drop, scenario.traffic.slot_ms / 1000, get_rng)


def advance_to_random_time(scenario: Scenario, road: Road, drop: Drop) -> Drop:
    """Return each drop at an independent, uniformly distributed time within its episode."""
    mobility = scenario.mobility
    if mobility.moves != "every-slot":
        return drop
    rng, deadline_s = drop.get_rng(RngStreamId.TRAINING), scenario.traffic.deadline_ms / 1000
    # One move may pass at most one intersection.
    max_move_m = jnp.minimum(*mobility.block_m) - mobility.street_width_m
    move_count = 1 + jnp.int32(deadline_s * mobility.speed_mps[1] / max_move_m)
    move_s = rng.uniform(_TIME_DRAW) * deadline_s / move_count

    def move(index: Array, drop: Drop) -> Drop:
        move_rng = rng.fold(_FIRST_MOVE_STREAM + index)
        return _move_vehicles(scenario, road, drop, move_s, lambda x: move_rng.fold(x.value))

    return jax.lax.fori_loop(0, move_count, move, drop)


def build_channel(scenario: Scenario, road: Road, drop: Drop) -> Channel:
    """Return the large-scale gains of all paths, with the keys that generate their fading."""
    roles, v2v = drop.roles, scenario.v2v_channel
    tx, link_count = roles.transmitters, len(roles.tx)
    ends = locate_path_ends(road.get_positions_m(drop.fleet), roles)
    is_same_vehicle = tx[:, None] == roles.rx

    is_los = road.is_los(*ends)
    shadow_db = drop.v2v_shadow * jnp.where(is_los, v2v.shadowing_los_db, v2v.shadowing_nlos_db)
    v2v_db = compute_v2v_loss_db(scenario, road, ends, is_los, is_same_vehicle) + shadow_db
    if drop.blockage:
        distance_m, pair = road.compute_distance_m(*ends), compute_pair_index(tx[:, None], roles.rx)
        v2v_db += is_los * compute_blockage_db(scenario, distance_m, drop.blockage, pair)
    to_station_m = road.compute_distance_m(ends[0][:, :, 0], road.get_station_m(drop.fleet))
    v2i_db = compute_v2i_loss_db(scenario, to_station_m)
    v2i_db += drop.v2i_shadow * scenario.v2i_channel.shadowing_db
    if scenario.power.v2i_control != "fixed":
        # The backoff is a loss on all of an uplink's paths, so that all uplinks have one power.
        backoff_db = compute_uplink_backoff_db(scenario, v2i_db).at[:link_count].set(0.0)
        v2v_db, v2i_db = v2v_db + backoff_db[:, None], v2i_db + backoff_db

    wavelength_m = (SPEED_OF_LIGHT_MPS / 1e9) / scenario.spectrum.carrier_ghz
    cycles = drop.fleet.speed_mps * (scenario.traffic.slot_ms / 1000 / wavelength_m)
    tx_cycles, rx_cycles = (take_along_leading_axis(cycles, x) for x in (tx, roles.rx))
    path_rng = drop.get_rng(RngStreamId.PATHS)

    def build_v2v_paths(rows: slice) -> Paths:
        gain_lin = compute_v2v_gain_lin(scenario, v2v_db[rows], is_same_vehicle[rows])
        key = path_rng.bits(tx[rows, None] << 16 | roles.rx)
        return Paths(gain_lin, key, tx_cycles[rows, None], rx_cycles)

    def build_v2i_paths(rows: slice) -> Paths:
        gain_lin = compute_v2i_gain_lin(scenario, v2i_db[rows])
        key = path_rng.bits(tx[rows] << 16 | _BASE_STATION_INDEX)
        return Paths(gain_lin, key, tx_cycles[rows], jnp.zeros(1))

    link_rows, uplink_rows = slice(link_count), slice(link_count, None)
    return Channel(
        link_to_link=build_v2v_paths(link_rows),
        link_to_bs=build_v2i_paths(link_rows),
        uplink_to_link=build_v2v_paths(uplink_rows),
        uplink_to_bs=build_v2i_paths(uplink_rows),
        rng=drop.get_rng(RngStreamId.FADING),
        fading=scenario.fading.model,
        uplink_signal_fades=scenario.fading.on_uplink_signal,
    )


def _move_vehicles(
    scenario: Scenario, road: Road, drop: Drop, duration_s: Any, get_rng: _GetRng
) -> Drop:
    roles, v2v, v2i = drop.roles, scenario.v2v_channel, scenario.v2i_channel
    fleet = road.advance_fleet(drop.fleet, duration_s, get_rng(RngStreamId.MOBILITY))
    travel_m = fleet.speed_mps * duration_s
    tx_travel_m = take_along_leading_axis(travel_m, roles.transmitters)
    if v2v.decorrelate_by == "travel":
        moved_m = tx_travel_m[:, None] + take_along_leading_axis(travel_m, roles.rx)
    else:
        ends = (locate_path_ends(road.get_positions_m(x), roles) for x in (drop.fleet, fleet))
        before_m, after_m = (road.compute_distance_m(*x) for x in ends)
        moved_m = jnp.abs(after_m - before_m)
    v2v_sample, v2i_sample = _sample_shadowing(roles, get_rng)
    v2v_shadow = advance_shadowing(drop.v2v_shadow, v2v_sample, moved_m, v2v.decorrelation_m)
    v2i_shadow = advance_shadowing(drop.v2i_shadow, v2i_sample, tx_travel_m, v2i.decorrelation_m)
    return dataclasses.replace(drop, fleet=fleet, v2v_shadow=v2v_shadow, v2i_shadow=v2i_shadow)


def _get_rng(root: CounterRng, time_index: Array, stream_id: RngStreamId) -> CounterRng:
    return root.fold(time_index << 8 | stream_id.value)


def _sample_shadowing(roles: Roles, get_rng: _GetRng) -> tuple[Array, Array]:
    tx = roles.transmitters
    v2v = get_rng(RngStreamId.V2V_SHADOWING).normal(compute_pair_index(tx[:, None], roles.rx))
    return v2v, get_rng(RngStreamId.V2I_SHADOWING).normal(tx)
