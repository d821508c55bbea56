"""Reductions over the first axis of arrays whose last axis is the drop.

On a CPU, XLA's own reductions over a short leading axis are several times slower than unrolled
ones, which fuse and vectorise along the drops. Long axes are not unrolled, because that would slow
compilation.
"""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

Carry = TypeVar("Carry")
PerLink = Float[Array, "link drop"]
PerBand = Float[Array, "band link drop"]

_MAX_UNROLLED_ROWS = 32
# Masking vectorises, but reads every row once for each group; scattering reads it once.
_MAX_MASKED_GROUPS = 22


def make_index_column(count: int) -> Array:
    """Return the indices 0 to `count` - 1 as `[count, 1]`, to broadcast against the drop axis."""
    return jnp.arange(count)[:, None]


def sum_leading_axis(values: Array) -> Array:
    """Return `values.sum(axis=0)`."""
    return sum_mapped_rows(lambda row: row, values)


def sum_mapped_rows(term: Callable[..., Array], *arrays: Array) -> Array:
    """Sum `term(*rows)` over the first axis of `arrays`, without storing the terms."""
    if len(arrays[0]) <= _MAX_UNROLLED_ROWS:
        return functools.reduce(operator.add, map(term, *arrays))
    first, rest = term(*(array[0] for array in arrays)), [array[1:] for array in arrays]
    return jax.lax.scan(lambda total, rows: (total + term(*rows), None), first, rest, unroll=8)[0]


def sum_other_rows(values: Array) -> Array:
    """For each row, sum all other rows. Subtracting it from the total would lose small terms."""
    if len(values) > _MAX_UNROLLED_ROWS:
        zero = jnp.zeros_like(values[:1])
        before = jnp.concatenate([zero, jnp.cumsum(values[:-1], axis=0)])
        return before + jnp.concatenate([jax.lax.cumsum(values[1:], reverse=True), zero])
    indices = jnp.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    return jax.lax.fori_loop(
        0,
        len(values),
        lambda row, total: total + jnp.where(indices == row, 0.0, values[row]),
        jnp.zeros_like(values),
    )


def sum_by_group(values: Array, group: Array, group_count: int) -> Array:
    """Sum the rows of each group, separately in each drop.

    Args:
        values: The terms, shaped `[row, ..., drop]`.
        group: The group index of each row, shaped `[row, drop]`.
        group_count: The number of groups.

    Returns:
        The sums, shaped `[group, ..., drop]`.
    """
    if len(values) > _MAX_UNROLLED_ROWS or group_count > _MAX_MASKED_GROUPS:
        sum_segments = functools.partial(jax.ops.segment_sum, num_segments=group_count)
        return jax.vmap(sum_segments, in_axes=-1, out_axes=-1)(values, group)
    indices = jnp.arange(group_count).reshape(-1, *[1] * (values.ndim - 1))
    return sum_mapped_rows(lambda row, index: jnp.where(indices == index, row, 0.0), values, group)


def max_leading_axis(values: Array) -> Array:
    """Return `values.max(axis=0)`."""
    # Not `max`: XLA would fuse that with the products before it, which halves their speed.
    return take_along_leading_axis(values, argmax(values))


def argmax(values: Array) -> Array:
    """Return the first index of the maximum along the first axis."""
    return _find_best(values, operator.gt, jnp.argmax)


def argmin(values: Array) -> Array:
    """Return the first index of the minimum along the first axis."""
    return _find_best(values, operator.lt, jnp.argmin)


def _find_best(
    values: Array, is_better: Callable[..., Array], fallback: Callable[..., Array]
) -> Array:
    if len(values) > _MAX_UNROLLED_ROWS:
        return fallback(values, axis=0)
    best, index = values[0], jnp.zeros(values.shape[1:], jnp.int32)
    for row in range(1, len(values)):
        better = is_better(values[row], best)
        best = jnp.where(better, values[row], best)
        index = jnp.where(better, row, index)
    return index


def take_along_leading_axis(values: Array, index: Array) -> Array:
    """Return `values[index[..., d], ..., d]`: the row at `index`, separately in each drop `d`."""
    if len(values) > _MAX_UNROLLED_ROWS:
        shape = jnp.broadcast_shapes(values.shape[1:], index.shape)
        rest = jnp.indices(values.shape[1:], sparse=True)
        return jnp.broadcast_to(values[(index, *rest)], shape)
    selected = jnp.where(index == 0, values[0], values[-1])
    for row in range(1, len(values) - 1):
        selected = jnp.where(index == row, values[row], selected)
    return selected


def reduce_over_indices(
    mask: Array, update: Callable[[Array, Carry], Carry], initial: Carry
) -> Carry:
    """Apply `update(index, carry)` at each index at which `mask` is true, in ascending order."""
    index, end = jnp.arange(len(mask)), len(mask)

    def find_next(previous: Array) -> Array:
        return jnp.where(mask & (index > previous), index, end).min()

    return jax.lax.while_loop(
        lambda state: state[0] < end,
        lambda state: (find_next(state[0]), update(*state)),
        (find_next(jnp.int32(-1)), initial),
    )[1]
