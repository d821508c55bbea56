"""The geometry of a Manhattan grid or a freeway: wrap-around, LOS and NLOS routes."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from v2xlab.config.scenario import Scenario
from v2xlab.core.random import CounterRng
from v2xlab.core.reductions import make_index_column
from v2xlab.mobility.grid_fleet import Fleet, compute_positions_m, move_fleet, sample_fleet
from v2xlab.mobility.road import Positions, Road


class Grid(Road):
    """The urban grid of TR 36.885, Annex A.1.2, or one street of it as the freeway.

    There is one base station, whereas the standard has a network of cells.
    """

    scenario: Scenario
    """The settings."""
    population: Int[Array, ""] | None = None
    """The number of vehicles that exist, if the fleet is padded."""

    def create_fleet(self, vehicle_count: int, rng: CounterRng) -> Fleet:
        return sample_fleet(self.scenario.mobility, vehicle_count, rng)

    def advance_fleet(self, fleet: Fleet, duration_s: Any, rng: CounterRng) -> Fleet:
        return move_fleet(self.scenario.mobility, fleet, duration_s, rng)

    def get_positions_m(self, fleet: Fleet) -> Positions:
        return compute_positions_m(self.scenario.mobility, fleet)

    def get_station_m(self, fleet: Any = None) -> Array:
        """Return the first configured position, or else the centre of the map."""
        sites_m, size_m = self.scenario.base_station.sites_m, self.scenario.mobility.size_m
        return jnp.asarray(sites_m[0]) if sites_m else jnp.asarray(size_m) / 2

    def is_los(self, start: Positions, end: Positions) -> Array:
        """Return whether each path is LOS under the rule `v2v_channel.line_of_sight`.

        `same-street` is the rule of the standard. `offset` is that of Liang's simulator, and also
        applies to positions that are on no street.
        """
        channel, width_m = self.scenario.v2v_channel, self.scenario.mobility.street_width_m
        dx_m, dy_m = self.compute_offsets_m(start, end)
        if channel.line_of_sight == "always":
            return jnp.ones(dx_m.shape, bool)
        is_aligned = jnp.minimum(dx_m, dy_m) < channel.los_offset_m
        if channel.line_of_sight == "offset":
            return is_aligned
        (start_x, start_y), (end_x, end_y) = self._is_on_street(start), self._is_on_street(end)
        same_street = (start_x & end_x & (dx_m <= width_m)) | (start_y & end_y & (dy_m <= width_m))
        return jnp.where((start_x | start_y) & (end_x | end_y), same_street, is_aligned)

    def get_presence_mask(self, fleet: Fleet) -> Array:
        is_present = super().get_presence_mask(fleet)
        if self.population is None:
            return is_present
        return is_present & (make_index_column(len(is_present)) < self.population)

    def compute_offsets_m(self, start: Positions, end: Positions) -> tuple[Array, Array]:
        """Return |dx| and |dy|, to the nearest periodic image along each axis that wraps."""
        dx_m, dy_m = (self._compute_offset_m(start[axis], end[axis], axis) for axis in range(2))
        return dx_m, dy_m

    def compute_route_m(
        self, start: Positions, end: Positions
    ) -> tuple[Array, Array, Array | None]:
        """Return the legs. Between parallel streets, the route uses either end's cross street."""
        road = self.scenario.mobility
        if self.scenario.v2v_channel.line_of_sight != "same-street" or road.has_one_street:
            return super().compute_route_m(start, end)
        offsets_m = self.compute_offsets_m(start, end)
        on_start, on_end = self._is_on_street(start), self._is_on_street(end)
        legs_m = [*offsets_m, jnp.zeros(())]
        for across, along in ((0, 1), (1, 0)):
            is_parallel = (on_start[across] & ~on_start[along]) & (on_end[across] & ~on_end[along])
            detour_m = (offsets_m[across], *self._compute_detour_m(start, end, along))
            legs_m = [jnp.where(is_parallel, *pair) for pair in zip(detour_m, legs_m, strict=True)]
        return legs_m[0], legs_m[1], legs_m[2]

    def _compute_detour_m(self, start: Positions, end: Positions, axis: int) -> tuple[Array, Array]:
        """Return the longer and the shorter distance along `axis` to the cross street."""
        block_m = self.scenario.mobility.block_m[axis]

        def compute_legs_via_m(near: Positions, far: Positions) -> tuple[Array, Array]:
            street_m = _round_to_multiple(near[axis], block_m)
            return self._compute_offset_m(far[axis], street_m, axis), jnp.abs(near[axis] - street_m)

        first, second = compute_legs_via_m(start, end), compute_legs_via_m(end, start)
        # The loss grows with the logarithm of each leg, so the smaller product has the lower loss.
        uses_first = first[0] * first[1] <= second[0] * second[1]
        legs_m = [jnp.where(uses_first, *pair) for pair in zip(first, second, strict=True)]
        return jnp.maximum(*legs_m), jnp.minimum(*legs_m)

    def _compute_offset_m(self, first_m: Array, second_m: Array, axis: int) -> Array:
        road, offset_m = self.scenario.mobility, first_m - second_m
        if road.wraps[axis]:
            offset_m = offset_m - _round_to_multiple(offset_m, road.size_m[axis])
        return jnp.abs(offset_m)

    def _is_on_street(self, position_m: Positions) -> list[Array]:
        """Return whether each position is on a north-south street, and on an east-west street."""
        road = self.scenario.mobility
        return [
            jnp.abs(value_m - _round_to_multiple(value_m, block_m)) <= road.street_width_m / 2
            for value_m, block_m in zip(position_m, road.block_m, strict=True)
        ]


def _round_to_multiple(value: Array, period: float) -> Array:
    return period * jnp.floor(value / period + 0.5)
