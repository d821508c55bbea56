"""Integer actions: their encoding, and the validation of those that come from outside JAX."""

from typing import Any

import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import NDArray

from v2xlab.core.errors import InputError
from v2xlab.core.reductions import take_along_leading_axis
from v2xlab.phy.sinr import Allocation

MAX_JOINT_ACTIONS = 2**16
Axes = dict[str, int]
"""The length of each axis, by name."""


def to_allocation(
    actions: Int[Array, "link drop"], band_count: int, levels_mw: Float[Array, " level"]
) -> Allocation:
    """Decode actions that are numbered `level * band_count + band`."""
    level, band = divmod(actions, band_count)
    return Allocation(band, take_along_leading_axis(levels_mw, level))


def parse_link_actions(
    actions: Any, batch: Axes, link_count: int, action_count: int, is_joint: bool, subject: str
) -> NDArray:
    """Return validated actions `[*batch, link]`. A joint action has link 0 as its highest digit."""
    if not is_joint:
        return validate_indices(actions, batch | {"link": link_count}, action_count, subject)
    joint = validate_indices(actions, batch, action_count**link_count, subject)
    weights = action_count ** np.arange(link_count - 1, -1, -1, dtype=np.int32)
    return joint[..., None] // weights % np.int32(action_count)


def validate_indices(indices: Any, axes: Axes, count: int, subject: str) -> NDArray:
    """Return `indices` as int32 from 0 to `count - 1`. Nothing is clipped, rounded or broadcast."""
    values = validate_array(indices, axes, subject)
    if values.dtype.kind == "f" or not 0 <= values.min() <= values.max() < count:
        is_invalid = ~((values >= 0) & (values < count) & (values == np.floor(values)))
        if is_invalid.any():
            first = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
            location = ", ".join(f"{axis} {i}" for axis, i in zip(axes, first, strict=True))
            raise InputError(
                f"{subject} must be integers from 0 to {count - 1}, not {values[first]}"
                + (f" ({location})." if location else ".")
            )
    return values.astype(np.int32)


def validate_array(array: Any, axes: Axes, subject: str) -> NDArray:
    """Return an array-like or a PyTorch tensor as a numeric NumPy array with exactly `axes`."""
    try:
        values = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "iuf":
        raise InputError(f"{subject} must be an array of numbers, not {array!r:.60}.")
    if values.shape != (shape := tuple(axes.values())):
        raise InputError(
            f"{subject} must be shaped [{', '.join(axes)}] = {shape}, not {values.shape}."
        )
    return values
