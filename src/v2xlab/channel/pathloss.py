"""V2V and V2I path loss, in positive dB.

- `winner-plus-b1` is WINNER+ B1, which TR 36.885 adopts for V2V in Table A.1.4-1.
- `winner-ii-b1` has the constants of WINNER II B1, as in the simulator of Liang, Ye and Li.
- `nr-urban` and `nr-highway` follow TR 37.885, Table 6.2.1-1.
- The V2I loss has the form of TR 36.885, Table A.1.4-2.

The constants come from public descriptions and implementations of these reports. Every V2V
model evaluates distances below 3 m at 3 m, which TR 36.885 specifies for B1.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from v2xlab.config.radios import V2I_LOSS_MODELS
from v2xlab.config.scenario import Scenario
from v2xlab.core.registry import call_plugin
from v2xlab.mobility.road import Positions, Road

SPEED_OF_LIGHT_MPS = 3e8
_MIN_DISTANCE_M = 3.0


class V2VPath(NamedTuple):
    """The argument of a `v2v_loss` plugin.

    The arrays have one element for each path. Their shape, written `[...]`, depends on the caller,
    so a plugin must work element by element.
    """

    distance_m: Array
    """The 2-D distance between the vehicles in metres, at least 3, `[...]`."""
    in_sight: Array
    """Whether the path is LOS, that is, not blocked by a building; boolean, `[...]`."""
    legs_m: tuple[Array, Array]
    """The lengths in metres of the two legs of the NLOS route around one corner, each `[...]`."""
    standard_db: Array
    """The path loss of the built-in `v2v_channel.model` in positive dB, `[...]`."""
    scenario: Scenario
    """The settings. Their floats may be traced arrays."""


class V2IPath(NamedTuple):
    """The argument of a `v2i_loss` plugin. The arrays have one element for each path, `[...]`."""

    distance_m: Array
    """The 3-D distance between the antennas of the vehicle and base station in metres, `[...]`."""
    standard_db: Array
    """The built-in path loss under the `v2i_channel` settings in positive dB, `[...]`."""
    scenario: Scenario
    """The settings. Their floats may be traced arrays."""


class _B1Model(NamedTuple):
    near_db: float
    """The LOS intercept up to the breakpoint."""
    far_db: float
    """The LOS intercept beyond the breakpoint."""
    corner_db: float
    """The intercept of the NLOS corner term."""
    min_leg_m: float
    is_exponent_from_first_leg: bool
    is_los_lower_bound: bool


# The frequency terms of WINNER II are relative to 5 GHz.
_LG5 = math.log10(5)
_B1_MODELS = {
    "winner-plus-b1": _B1Model(27.0, 7.56, 17.3, 10.0, True, True),
    "winner-ii-b1": _B1Model(41 - 20 * _LG5, 9.45 - 2.7 * _LG5, 20 - 3 * _LG5, 0.1, False, False),
}

# The loss at 1 m and 1 GHz, and the slopes per decade of distance and of carrier frequency, in dB.
_NR_LOS_COEFFICIENTS = {"nr-urban": (38.77, 16.7, 18.2), "nr-highway": (32.4, 20.0, 20.0)}
_NR_NLOS_COEFFICIENTS = (36.85, 30.0, 18.9)


def compute_v2v_loss_db(
    scenario: Scenario,
    road: Road,
    ends: tuple[Positions, Positions],
    is_los: Array,
    is_same_vehicle: Array,
) -> Array:
    """Compute the path loss between vehicles, without blockage, shadowing or fading.

    Args:
        scenario: The settings. A `plugins.v2v_loss` replaces the built-in model.
        road: The geometry.
        ends: The positions of the transmitters and of the receivers, which broadcast together.
        is_los: Whether each path is LOS.
        is_same_vehicle: Whether both ends are one vehicle, whose loss is `self_coupling_db`.

    Returns:
        The loss in positive dB, in the shape of `ends` without the coordinate axis.
    """
    distance_m = road.compute_distance_m(*ends)
    if coefficients := _NR_LOS_COEFFICIENTS.get(scenario.v2v_channel.model):
        los_db = _compute_nr_loss_db(scenario, distance_m, *coefficients)
        nlos_db = _compute_nr_loss_db(scenario, distance_m, *_NR_NLOS_COEFFICIENTS)
    else:
        los_db, nlos_db = _compute_b1_losses_db(scenario, distance_m, *road.compute_route_m(*ends))
    loss_db = jnp.where(is_los, los_db, nlos_db)
    if name := scenario.plugins.v2v_loss:
        distance_m, is_los = jnp.broadcast_arrays(jnp.maximum(distance_m, _MIN_DISTANCE_M), is_los)
        path = V2VPath(distance_m, is_los, road.compute_legs_m(*ends), loss_db, scenario)
        loss_db = call_plugin("v2v_loss", name, path, loss_db.shape)
    return jnp.where(is_same_vehicle, scenario.vehicle.self_coupling_db, loss_db)


def _compute_nr_loss_db(
    scenario: Scenario, distance_m: Array, intercept_db: float, slope_db: float, carrier_db: float
) -> Array:
    lg_distance = jnp.log10(jnp.maximum(distance_m, _MIN_DISTANCE_M))
    lg_carrier = jnp.log10(scenario.spectrum.carrier_ghz)
    return intercept_db + slope_db * lg_distance + carrier_db * lg_carrier


def _compute_b1_losses_db(
    scenario: Scenario, distance_m: Array, first_m: Array, second_m: Array, third_m: Array | None
) -> tuple[Array, Array]:
    """Return the LOS loss, and the NLOS loss over a route with the given legs.

    B1 defines one corner. As an extension, a second corner adds the same corner term again.
    """
    model = _B1_MODELS[scenario.v2v_channel.model]
    carrier_ghz, height_m = scenario.spectrum.carrier_ghz, scenario.vehicle.antenna_height_m
    effective_height_m = height_m - scenario.v2v_channel.breakpoint_height_offset_m
    breakpoint_m = 4 * effective_height_m**2 * carrier_ghz * (1e9 / SPEED_OF_LIGHT_MPS)
    lg_carrier = jnp.log10(carrier_ghz)
    # The standard uses the effective height here too. Liang's simulator uses the physical height.
    lg_height = jnp.log10(height_m - scenario.v2v_channel.far_height_offset_m)

    def compute_los_db(length_m: Array) -> Array:
        length_m = jnp.maximum(length_m, _MIN_DISTANCE_M)
        lg_length = jnp.log10(length_m)
        near_db = 22.7 * lg_length + model.near_db + 20 * lg_carrier
        far_db = 40 * lg_length + model.far_db - 2 * 17.3 * lg_height + 2.7 * lg_carrier
        return jnp.where(length_m <= breakpoint_m, near_db, far_db)

    def compute_corner_db(before_m: Array, after_m: Array) -> Array:
        after_m = jnp.maximum(after_m, model.min_leg_m)
        leg_m = before_m if model.is_exponent_from_first_leg else after_m
        exponent = jnp.maximum(2.8 - 0.0024 * leg_m, 1.84)
        return model.corner_db + exponent * (10 * jnp.log10(after_m) - 12.5) + 3 * lg_carrier

    los_db = compute_los_db(distance_m)
    nlos_db = jnp.minimum(
        compute_los_db(first_m) + compute_corner_db(first_m, second_m),
        compute_los_db(second_m) + compute_corner_db(second_m, first_m),
    )
    if model.is_los_lower_bound:
        nlos_db = jnp.maximum(nlos_db, los_db)
    if third_m is not None:
        nlos_db += jnp.where(third_m > 0, compute_corner_db(first_m + second_m, third_m), 0.0)
    return los_db, nlos_db


def compute_v2i_loss_db(scenario: Scenario, distance_2d_m: Array) -> Array:
    """Compute `loss_at_1km_db + slope_db lg(d / 1 km)` over the 3-D distance `d`.

    TR 36.885 gives 128.1 dB and 37.6 dB at 2 GHz. The AMARL paper prints a slope of 37 dB.

    Args:
        scenario: The settings. A `plugins.v2i_loss` replaces the built-in model.
        distance_2d_m: The horizontal distance from each vehicle to the base station.

    Returns:
        The loss in positive dB, in the shape of `distance_2d_m`.
    """
    height_m = scenario.base_station.antenna_height_m - scenario.vehicle.antenna_height_m
    distance_km = jnp.sqrt(distance_2d_m**2 + height_m**2) / 1000
    slope_db = scenario.v2i_channel.slope_db
    loss_db = _compute_loss_at_1km_db(scenario) + slope_db * jnp.log10(distance_km)
    if name := scenario.plugins.v2i_loss:
        path = V2IPath(1000 * distance_km, loss_db, scenario)
        return call_plugin("v2i_loss", name, path, loss_db.shape)
    return loss_db


def _compute_loss_at_1km_db(scenario: Scenario) -> Array | float:
    setting = scenario.v2i_channel.loss_at_1km_db
    if not isinstance(setting, str):
        return setting
    model = V2I_LOSS_MODELS[setting]
    carrier_ratio = scenario.spectrum.carrier_ghz / model.carrier_ghz
    return model.loss_at_1km_db + model.carrier_slope_db * jnp.log10(carrier_ratio)
