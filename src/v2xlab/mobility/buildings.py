"""LOS tests against a raster of building footprints. Buildings have no height."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8
from numpy.typing import NDArray

from v2xlab.mobility.road import Positions

_PROBE_COUNT = 8
_CHUNK_SIZE = 256


class Buildings(eqx.Module):
    """The distance field of the buildings, with its origin at the trace's south-west corner."""

    clearance: UInt8[Array, "column row"]
    """The distance from each cell to the nearest occupied cell, in whole cells, at most 255."""
    cell_m: Float[Array, ""]
    """The side length of a cell."""

    @staticmethod
    def from_raster(is_occupied: NDArray, cell_m: float) -> "Buildings":
        """Return the distance field of the boolean raster `is_occupied`, `[column, row]`."""
        from scipy.ndimage import distance_transform_edt  # Slow to import, and rarely needed.

        is_free = ~is_occupied
        cells = np.full(is_free.shape, 255) if is_free.all() else distance_transform_edt(is_free)
        return Buildings(jnp.asarray(np.minimum(cells, 255).astype(np.uint8)), jnp.float32(cell_m))

    def is_blocked(self, start: Positions, end: Positions) -> Array:
        """Return whether each line from `start` to `end` intersects a building.

        The result is symmetric in the arguments. It is exact except within about two cells of a
        wall, and has the broadcast shape of the arguments without the coordinate axis.
        """
        shape = jnp.broadcast_shapes(start.shape[1:], end.shape[1:])
        x0, y0, x1, y1 = (
            jnp.broadcast_to(value / self.cell_m, shape).ravel() for value in (*start[:2], *end[:2])
        )
        # Ordering the end points makes the result symmetric.
        is_swapped = (x0 > x1) | ((x0 == x1) & (y0 > y1))
        x, y = jnp.where(is_swapped, x1, x0), jnp.where(is_swapped, y1, y0)
        lines = (x, y, jnp.abs(x1 - x0), jnp.where(is_swapped, y0 - y1, y1 - y0))

        def probe_lines(index: Array, is_blocked: Array) -> Array:
            return is_blocked | (self._get_clearance(lines, (index + 0.5) / _PROBE_COUNT) == 0)

        # A few probes resolve most lines in a town. Only the others are ray-marched, in chunks.
        is_blocked = jax.lax.fori_loop(0, _PROBE_COUNT, probe_lines, jnp.zeros(x.shape, bool))
        (unresolved,) = jnp.nonzero(~is_blocked, size=len(x) + _CHUNK_SIZE, fill_value=len(x))

        def resolve_chunk(chunk_index: Array, is_blocked: Array) -> Array:
            index = jax.lax.dynamic_slice_in_dim(unresolved, chunk_index * _CHUNK_SIZE, _CHUNK_SIZE)
            chunk = tuple(values.at[index].get(mode="fill", fill_value=0) for values in lines)
            return is_blocked.at[index].set(self._trace_rays(chunk), mode="drop")

        chunk_count = -(-jnp.sum(~is_blocked) // _CHUNK_SIZE)
        return jax.lax.fori_loop(0, chunk_count, resolve_chunk, is_blocked).reshape(shape)

    def _trace_rays(self, lines: tuple[Array, ...]) -> Array:
        """Return whether each line (x, y, dx, dy) hits a building, by sphere tracing."""
        inverse_length = jax.lax.rsqrt(lines[2] ** 2 + lines[3] ** 2 + 1e-6)

        def advance_rays(fraction: Array) -> Array:
            clearance = self._get_clearance(lines, jnp.minimum(fraction, 1))
            advanced = fraction + jnp.maximum(clearance - 1.0, 0.7) * inverse_length
            return jnp.where(fraction >= 1, fraction, jnp.where(clearance == 0, jnp.inf, advanced))

        start = jnp.zeros_like(inverse_length)
        return jnp.isinf(jax.lax.while_loop(lambda x: x.min() < 1, advance_rays, start))

    def _get_clearance(self, lines: tuple[Array, ...], fraction: Array) -> Array:
        x, y, dx, dy = lines
        column_count, row_count = self.clearance.shape
        column = jnp.clip(x + fraction * dx, 0, column_count - 1).astype(jnp.int32)
        row = jnp.clip(y + fraction * dy, 0, row_count - 1).astype(jnp.int32)
        return self.clearance.ravel().at[column * row_count + row].get(mode="promise_in_bounds")
