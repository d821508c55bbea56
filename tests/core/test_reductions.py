import jax.numpy as jnp
import numpy as np
import pytest

from v2xlab.core.reductions import (
    argmax,
    argmin,
    max_leading_axis,
    sum_by_group,
    sum_leading_axis,
    sum_other_rows,
    take_along_leading_axis,
)


@pytest.mark.parametrize("length", [1, 2, 5, 33, 50])
def test_reductions_match_numpy(length):
    rng = np.random.default_rng(length)
    values = rng.integers(0, 9, (length, 3, 7)).astype(np.float32)  # with ties
    index = rng.integers(0, length, (3, 7))
    array = jnp.asarray(values)
    np.testing.assert_array_equal(sum_leading_axis(array), values.sum(axis=0))
    np.testing.assert_array_equal(sum_other_rows(array), values.sum(axis=0) - values)
    np.testing.assert_array_equal(max_leading_axis(array), values.max(axis=0))
    np.testing.assert_array_equal(argmax(array), values.argmax(axis=0))
    np.testing.assert_array_equal(argmin(array), values.argmin(axis=0))
    np.testing.assert_array_equal(
        take_along_leading_axis(array, index), np.take_along_axis(values, index[None], 0)[0]
    )
    np.testing.assert_array_equal(
        take_along_leading_axis(array[:, 0], index), np.take_along_axis(values[:, 0], index, 0)
    )


@pytest.mark.parametrize(("row_count", "group_count"), [(1, 1), (5, 3), (5, 30), (40, 3)])
@pytest.mark.parametrize("inner_shape", [(), (2,)])
def test_sum_by_group_matches_a_loop(row_count, group_count, inner_shape):
    rng = np.random.default_rng(row_count)
    values = rng.integers(1, 9, (row_count, *inner_shape, 7)).astype(np.float32)
    group = rng.integers(0, group_count, (row_count, 7))
    expected = np.zeros((group_count, *inner_shape, 7))
    for row, drop in np.ndindex(group.shape):
        expected[group[row, drop], ..., drop] += values[row, ..., drop]
    np.testing.assert_array_equal(sum_by_group(jnp.asarray(values), group, group_count), expected)
