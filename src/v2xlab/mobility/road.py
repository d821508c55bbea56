"""The interface of a mobility model, whether its traffic is generated or replayed."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from v2xlab.core.random import CounterRng

Positions = Float[Array, "coordinate ..."]
"""x and y in metres, followed by any further coordinates that the road needs, such as a heading."""


class Road(eqx.Module):
    """A mobility model and its geometry.

    A fleet is the model's own state for the vehicles of a batch of drops. It must have the field
    `speed_mps`, shaped `[vehicle, drop]`. In the geometry methods, `start` and `end` broadcast
    together, and the results have their shape without the coordinate axis.
    """

    @abc.abstractmethod
    def create_fleet(self, vehicle_count: int, rng: CounterRng) -> Any:
        """Return a fleet for each key in `rng`. Vehicles within the cell are in random order."""

    @abc.abstractmethod
    def advance_fleet(self, fleet: Any, duration_s: Any, rng: CounterRng) -> Any:
        """Return `fleet` after `duration_s`, which is a scalar or is shaped `[drop]`."""

    @abc.abstractmethod
    def get_positions_m(self, fleet: Any) -> Float[Array, "coordinate vehicle drop"]:
        """Return the `Positions` of the vehicles."""

    @abc.abstractmethod
    def get_station_m(self, fleet: Any) -> Float[Array, "2 ..."]:
        """Return the position of the base station, `[2]` or `[2, drop]`."""

    @abc.abstractmethod
    def is_los(self, start: Positions, end: Positions) -> Array:
        """Return whether each path is LOS, that is, not blocked by a building."""

    def get_presence_mask(self, fleet: Any) -> Bool[Array, "vehicle drop"]:
        """Return whether each vehicle is on the road, and is not padding."""
        return jnp.ones(fleet.speed_mps.shape, bool)

    def compute_offsets_m(self, start: Positions, end: Positions) -> tuple[Array, Array]:
        """Return |dx| and |dy|."""
        return jnp.abs(start[0] - end[0]), jnp.abs(start[1] - end[1])

    def compute_distance_m(self, start: Positions, end: Positions) -> Array:
        """Return the 2-D distance."""
        dx_m, dy_m = self.compute_offsets_m(start, end)
        return jnp.sqrt(dx_m**2 + dy_m**2)

    def compute_legs_m(self, start: Positions, end: Positions) -> tuple[Array, Array]:
        """Return the two legs of the NLOS route around one corner, as WINNER B1 defines them."""
        return self.compute_offsets_m(start, end)

    def compute_route_m(
        self, start: Positions, end: Positions
    ) -> tuple[Array, Array, Array | None]:
        """Return the legs of the NLOS route, which may have two corners.

        The third leg follows the second corner. It is 0 where the route has one corner, and None
        if no route on this road has two.
        """
        return *self.compute_legs_m(start, end), None
