"""The vehicle drop and the motion on a Manhattan grid or a freeway (TR 36.885, Annex A.1.2).

Streets run along multiples of the block size, and traffic keeps right. The state of a vehicle is
its distance to the next junction, so rounding errors cannot move it off its lane.

The `poisson` and `freeway` drops follow the standard, except that the number of vehicles is fixed,
by default at its expected value. They omit the minimum gap of 2 m of TR 37.885. The other drops
follow published simulators.
"""

import enum

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from v2xlab.config.roads import Mobility
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import make_index_column

EAST, NORTH, WEST, SOUTH = range(4)
RIGHT, STRAIGHT, LEFT = -1, 0, 1
# The indices of the two draws in the stream `CLUSTER`.
_DENSITY_INDEX, _CENTRE_INDEX = range(2)


class _Stream(enum.IntEnum):
    """The random streams of the vehicle drop."""

    POSITION, AXIS, DIRECTION, LANE, TURN, SPEED, CLUSTER = range(7)


class Fleet(eqx.Module):
    """The state of the vehicles on a grid."""

    junction: Int[Array, "2 vehicle drop"]
    """The column and the row of the next junction."""
    heading: Int[Array, "vehicle drop"]
    """`EAST`, `NORTH`, `WEST` or `SOUTH`."""
    ahead_m: Float[Array, "vehicle drop"]
    """The distance to the centre of the next junction."""
    lane_m: Float[Array, "vehicle drop"]
    """The lateral offset to the right of the street's centre line."""
    turn: Int[Array, "vehicle drop"]
    """`RIGHT`, `STRAIGHT` or `LEFT` at the next junction."""
    speed_mps: Float[Array, "vehicle drop"]
    """The constant speed."""


def sample_fleet(road: Mobility, vehicle_count: int, rng: CounterRng) -> Fleet:
    """Return `vehicle_count` vehicles for each key in `rng`, distributed as `road.drop` selects."""
    vehicle = make_index_column(vehicle_count)
    heading, along_m, lane_group = _sample_placement(road, vehicle, rng)
    is_vertical = heading % 2 == 1

    # The lanes of a heading are indexed by ascending coordinate. Those on the low side of a street
    # are assigned to the next street, so that every lane lies on the map.
    lane_count = jnp.where(is_vertical, *road.blocks) * road.lanes
    street, lane = jnp.divmod(rng.fold(_Stream.LANE).integer(lane_group, lane_count), road.lanes)
    is_low_side = (heading == SOUTH) | (heading == EAST)
    lane_m = (jnp.where(is_low_side, road.lanes - 1 - lane, lane) + 0.5) * road.lane_width_m
    street = jnp.zeros_like(street) if road.has_one_street else street + is_low_side

    block_m = jnp.where(is_vertical, road.block_m[1], road.block_m[0])
    crossing = jnp.floor(along_m / block_m).astype(jnp.int32) + (heading < WEST)
    junction = jnp.where(is_vertical, jnp.stack([street, crossing]), jnp.stack([crossing, street]))
    ahead_m = jnp.abs(crossing * block_m - along_m)
    turn = _sample_turn(road, junction, heading, ahead_m >= lane_m, rng.fold(_Stream.TURN))
    min_mps, max_mps = road.speed_mps
    speed_mps = min_mps + (max_mps - min_mps) * rng.fold(_Stream.SPEED).uniform(vehicle)
    return Fleet(junction, heading, ahead_m, lane_m, turn, speed_mps)


def move_fleet(road: Mobility, fleet: Fleet, duration_s: float, rng: CounterRng) -> Fleet:
    """Return `fleet` after `duration_s`, in which a vehicle may pass at most one junction.

    A turn preserves the lateral offset. `rng` selects the turns at the following junctions.
    """
    # A right turn occurs before the centre of the junction, and a left turn after it.
    turn_at_m = -fleet.turn * fleet.lane_m
    # A vehicle that is dropped beyond the last turn at the map's edge reverses to that turn.
    sign = jnp.where(fleet.ahead_m < turn_at_m, -1.0, 1.0)
    ahead_m = fleet.ahead_m - sign * fleet.speed_mps * duration_s
    overshoot_m = sign * (turn_at_m - ahead_m)
    has_passed = overshoot_m > 0
    heading = jnp.where(has_passed, (fleet.heading + fleet.turn) % 4, fleet.heading)
    junction = fleet.junction + has_passed * _to_unit_vector(heading)
    if road.wrap_around:
        junction %= _broadcast_xy(road.blocks, junction)
    block_m = jnp.where(heading % 2 == 1, road.block_m[1], road.block_m[0])
    ahead_m = jnp.where(has_passed, block_m + fleet.turn * fleet.lane_m - overshoot_m, ahead_m)
    turn = jnp.where(has_passed, _sample_turn(road, junction, heading, has_passed, rng), fleet.turn)
    return Fleet(junction, heading, ahead_m, fleet.lane_m, turn, fleet.speed_mps)


def compute_positions_m(road: Mobility, fleet: Fleet) -> Float[Array, "2 vehicle drop"]:
    """Return x and y, wrapped onto the map along each axis that wraps."""
    position_m = (
        fleet.junction * _broadcast_xy(road.block_m, fleet.junction)
        - fleet.ahead_m * _to_unit_vector(fleet.heading)
        + fleet.lane_m * _to_unit_vector((fleet.heading + RIGHT) % 4)
    )
    if not road.wrap_around:
        return position_m
    size_m, wraps = _broadcast_xy(road.size_m, position_m), _broadcast_xy(road.wraps, position_m)
    return position_m - wraps * size_m * jnp.floor(position_m / size_m)


def _sample_placement(road: Mobility, vehicle: Array, rng: CounterRng) -> tuple[Array, ...]:
    """Return the headings, the coordinates along the streets, and the RNG indices of the lanes."""
    width_m, height_m = road.size_m
    fraction = rng.fold(_Stream.POSITION).uniform(vehicle)
    heading = 2 * rng.fold(_Stream.DIRECTION).integer(vehicle, 2)
    if road.drop == "poisson":
        # Conditioned on their number, Poisson points are uniform over the total lane length.
        vertical_m, horizontal_m = road.blocks[0] * height_m, road.blocks[1] * width_m
        total_m = vertical_m + horizontal_m
        is_vertical = rng.fold(_Stream.AXIS).uniform(vehicle) * total_m < vertical_m
        return is_vertical + heading, fraction * jnp.where(is_vertical, height_m, width_m), vehicle
    if road.drop == "freeway":
        return heading, fraction * width_m, vehicle
    if road.drop == "cluster":
        cluster_rng = rng.fold(_Stream.CLUSTER)
        density_index = cluster_rng.integer(_DENSITY_INDEX, len(road.cluster_per_km))
        centre_index = cluster_rng.integer(_CENTRE_INDEX, len(road.cluster_at_m))
        per_km = jnp.asarray(road.cluster_per_km)[density_index]
        centre_m = jnp.asarray(road.cluster_at_m)[centre_index]
        length_m = jnp.minimum(1000 * len(vehicle) / per_km, width_m)
        start_m = jnp.clip(centre_m - length_m / 2, 0, width_m - length_m)
        return heading, start_m + fraction * length_m, vehicle
    # Liang's simulator: each group of four vehicles has all four headings and one lane index.
    heading = jnp.broadcast_to(jnp.array([SOUTH, NORTH, WEST, EAST])[vehicle % 4], fraction.shape)
    along_m = jnp.floor(fraction * jnp.floor(jnp.where(heading % 2 == 1, height_m, width_m)))
    return heading, along_m, vehicle // 4


def _sample_turn(
    road: Mobility, junction: Array, heading: Array, can_turn_right: Array, rng: CounterRng
) -> Array:
    if road.drop == "freeway":
        return jnp.full(heading.shape, STRAIGHT)
    # All weights are positive, so a vehicle at a corner of the map takes the only valid exit.
    straight = road.straight_probability + 1e-12
    side = (1 - road.straight_probability) / 2 + 1e-12
    right = jnp.where(can_turn_right, side, 1e-20)
    weights = {RIGHT: right, STRAIGHT: jnp.asarray(straight), LEFT: jnp.asarray(side)}
    if not road.wrap_around:
        for turn in weights:
            onward = (heading + turn) % 4
            # The right-hand side of the exit street must be on the map at its next junction.
            end = junction + _to_unit_vector(onward) + 0.5 * _to_unit_vector((onward + RIGHT) % 4)
            is_inside = (end >= 0) & (end <= _broadcast_xy(road.blocks, end))
            weights[turn] = jnp.where(is_inside[0] & is_inside[1], weights[turn], 0.0)
    sample = rng.uniform(make_index_column(len(heading))) * sum(weights.values())
    is_left = sample > weights[RIGHT] + weights[STRAIGHT]
    return jnp.where(sample <= weights[RIGHT], RIGHT, jnp.where(is_left, LEFT, STRAIGHT))


def _broadcast_xy(values: tuple[float, float], target: Array) -> Array:
    """Reshape an (x, y) pair to broadcast against `target`, whose first axis is the coordinate."""
    return jnp.asarray(values).reshape(2, *[1] * (target.ndim - 1))


def _to_unit_vector(heading: Array) -> Int[Array, "2 ..."]:
    sign = 1 - 2 * (heading >= WEST)
    return jnp.stack([sign * (1 - heading % 2), sign * (heading % 2)])
