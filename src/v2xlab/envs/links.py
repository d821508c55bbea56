"""The assignment of vehicles to V2V links and V2I uplinks, which lasts for a whole drop."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.config.scenario import Scenario
from v2xlab.core.reductions import argmin, make_index_column, take_along_leading_axis
from v2xlab.mobility.road import Positions, Road

_NLOS_PENALTY_M = 1e4


class Roles(eqx.Module):
    """The vehicle index of each link's transmitter and receiver, and of each band's uplink."""

    tx: Int[Array, "link drop"]
    rx: Int[Array, "link drop"]
    uplink: Int[Array, "band drop"]

    @property
    def transmitters(self) -> Int[Array, "link+band drop"]:
        """`tx`, followed by `uplink`."""
        return jnp.concatenate([self.tx, self.uplink])


def assign_roles(scenario: Scenario, road: Road, fleet: Any) -> Roles:
    """Return the roles under the rule `links.pairing`. Under broadcast there are no uplinks."""
    if scenario.traffic.is_broadcast:
        vehicles = _tile_indices(*fleet.speed_mps.shape)
        return Roles(vehicles, vehicles, vehicles[:0])
    rules = {"nearest": _pair_nearest, "by-length": _pair_by_length, "along-road": _pair_along_road}
    return rules[scenario.links.pairing](scenario, road, fleet)


def locate_vehicles(positions_m: Positions, vehicle: Array) -> Positions:
    """Return the positions of the vehicles whose indices are `vehicle[..., drop]`."""
    return jnp.stack([take_along_leading_axis(coordinate, vehicle) for coordinate in positions_m])


def locate_path_ends(positions_m: Positions, roles: Roles) -> tuple[Positions, Positions]:
    """Return transmitter and receiver positions that broadcast to `[axis, tx, link, drop]`."""
    tx_m, rx_m = (locate_vehicles(positions_m, x) for x in (roles.transmitters, roles.rx))
    return tx_m[:, :, None], rx_m[:, None]


def find_neighbours(
    gain_lin: Float[Array, "tx rx drop"], max_count: int
) -> Int[Array, "neighbour link drop"]:
    """Return, for each link, the other links with the strongest path to or from it.

    They are sorted by index, so that their order reveals nothing about the gains.
    """
    link_count, _, drop_count = gain_lin.shape
    if max_count >= link_count - 1:
        rank = make_index_column(link_count - 1)[:, None]
        return rank + (rank >= _tile_indices(link_count, drop_count))
    is_own = jnp.eye(link_count, dtype=bool)[..., None]
    coupling_lin = jnp.where(is_own, -1.0, jnp.maximum(gain_lin, gain_lin.swapaxes(0, 1)))
    _, strongest = jax.lax.top_k(jnp.moveaxis(coupling_lin, 0, -1), max_count)
    return jnp.moveaxis(jnp.sort(strongest), -1, 0)


def _pair_nearest(scenario: Scenario, road: Road, fleet: Any) -> Roles:
    """Vehicle i transmits to its nearest neighbour, and any further link to its next nearest."""
    link_count, band_count = scenario.links.count, scenario.spectrum.bands
    positions_m = road.get_positions_m(fleet)
    _, vehicle_count, drop_count = positions_m.shape
    # Separate uplinks use the last vehicles that are present.
    reserved_count = band_count if scenario.links.uplink_vehicles == "separate" else 0
    available_count = road.get_presence_mask(fleet).sum(axis=0) - reserved_count
    peer = make_index_column(vehicle_count - reserved_count)[:, None]
    tx_count = min(link_count, len(peer))
    ends_m = positions_m[:, : len(peer), None], positions_m[:, None, :tx_count]
    distance_m = jnp.where(peer < available_count, road.compute_distance_m(*ends_m), jnp.inf)
    nearest, receivers = make_index_column(tx_count), []
    for _ in range(math.ceil(link_count / tx_count)):
        distance_m = jnp.where(peer == nearest, jnp.inf, distance_m)
        nearest = argmin(distance_m)
        receivers.append(nearest)
    return Roles(
        tx=_tile_indices(link_count, drop_count) % tx_count,
        rx=jnp.concatenate(receivers)[:link_count],
        uplink=_tile_indices(band_count, drop_count) + (available_count if reserved_count else 0),
    )


def _pair_along_road(scenario: Scenario, road: Road, fleet: Any) -> Roles:
    """The first vehicles carry the uplinks. The next ones are paired in the order of their x."""
    band_count = scenario.spectrum.bands
    x_m = road.get_positions_m(fleet)[0, band_count : band_count + 2 * scenario.links.count]
    order = band_count + jnp.argsort(x_m, axis=0)
    return Roles(order[::2], order[1::2], _tile_indices(band_count, order.shape[1]))


def _pair_by_length(scenario: Scenario, road: Road, fleet: Any) -> Roles:
    """Transmitters are random vehicles in the cell or, once none is left, the nearest outside."""
    positions_m, links = road.get_positions_m(fleet), scenario.links
    vehicle = make_index_column(positions_m.shape[1])
    # Vehicles are in random order, so the first free one in the cell is a random one.
    to_station_m = road.compute_distance_m(positions_m, road.get_station_m(fleet))
    tx_cost_m = jnp.maximum(to_station_m, links.cell_radius_m)

    def select_vehicle(is_free: Array, cost_m: Array) -> tuple[Array, Array]:
        selected = argmin(jnp.where(is_free, cost_m, jnp.inf))
        return is_free & (vehicle != selected), selected

    def select_uplink(is_free: Array, _: None) -> tuple[Array, Array]:
        return select_vehicle(is_free, tx_cost_m)

    def select_pair(is_free: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        is_free, tx = select_vehicle(is_free, tx_cost_m)
        ends_m = locate_vehicles(positions_m, tx), positions_m
        error_m = jnp.abs(road.compute_distance_m(*ends_m) - links.length_m)
        is_free, rx = select_vehicle(is_free, error_m + _NLOS_PENALTY_M * ~road.is_los(*ends_m))
        return is_free, (tx, rx)

    is_free = road.get_presence_mask(fleet)
    is_free, uplink = jax.lax.scan(select_uplink, is_free, length=scenario.spectrum.bands)
    return Roles(*jax.lax.scan(select_pair, is_free, length=links.count)[1], uplink)


def _tile_indices(count: int, drop_count: int) -> Int[Array, "count drop"]:
    return jnp.broadcast_to(make_index_column(count), (count, drop_count))
