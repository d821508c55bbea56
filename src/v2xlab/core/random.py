"""Counter-based random numbers.

A sample is a hash of a drop's key and an index such as (slot, transmitter, receiver, band). Every
policy therefore sees the same channel at any batch size, and only the samples that a slot reads
are computed. `jax.random` can only generate whole arrays.
"""

import enum
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int32, UInt32

MAX_SEED = 2**32 - 1


class Split(enum.IntEnum):
    """The data splits. Their drops come from separate random streams, for every seed."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    ADAPTATION = 3


@jax.jit  # It is used hundreds of times in one program, and so is traced once.
def hash_bits(bits: Array) -> Array:
    """Apply a bijective 32-bit hash, with the constants of Chris Wellons's `lowbias32`."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def to_uniform(bits: Array) -> Array:
    """Map uint32 values to the open interval (0, 1), in which logarithms are finite."""
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


class CounterRng(eqx.Module):
    """A stateless random number generator with a 64-bit key for each drop.

    Each method takes an integer `index` that broadcasts against the drop axis, which is last, and
    returns the broadcast shape. Equal indices reuse the same random bits, in any of the methods.
    """

    low: UInt32[Array, " drop"]
    """The low word of each key."""
    high: UInt32[Array, " drop"]
    """The high word of each key."""

    @staticmethod
    def from_seed(seed: int, split: Split) -> "SplitRng":
        """Return the root generator of a split. `fold` it with drop indices to get their keys."""
        low, high = np.random.SeedSequence([seed, split]).generate_state(2)
        return SplitRng(jnp.asarray(low), jnp.asarray(high), jnp.int32(split))

    def fold(self, index: ArrayLike) -> "CounterRng":
        """Return an independent generator for each index."""
        low = self.bits(index)
        return CounterRng(low, hash_bits(self.high + low) ^ self.low)

    def bits(self, index: ArrayLike) -> Array:
        """Return uniform uint32 samples."""
        counter = jnp.asarray(index).astype(jnp.uint32) * np.uint32(0x9E3779B9)
        return hash_bits(hash_bits(counter + self.low) ^ self.high)

    def uniform(self, index: ArrayLike) -> Array:
        """Return float32 samples that are uniform on (0, 1)."""
        return to_uniform(self.bits(index))

    def log_uniform(self, index: ArrayLike, low: float, high: float) -> Array:
        """Return samples from `low` to `high` whose logarithm is uniform."""
        return low * (high / low) ** self.uniform(index)

    def integer(self, index: ArrayLike, count: ArrayLike) -> Array:
        """Return int32 samples that are uniform on 0 to `count` - 1."""
        return (self.uniform(index) * count).astype(jnp.int32)

    def normal(self, index: ArrayLike) -> Array:
        """Return standard normal float32 samples."""
        return math.sqrt(2) * jax.lax.erf_inv(2 * self.uniform(index) - 1)


class SplitRng(CounterRng):
    """The root generator of one split."""

    split_index: Int32[Array, ""]
    """The value of the `Split`. It is an array, so that all splits share their compiled code."""

    @property
    def split(self) -> Split:
        """The split, which also selects the time range of a mobility trace."""
        return Split(int(self.split_index))


class FixedLayoutKey(CounterRng):
    """The keys of drops that take their vehicles and shadowing from other drops."""

    layout: CounterRng
    """The keys of those other drops."""


class FixedLayoutRng(SplitRng):
    """A root generator whose drops cycle through fixed layouts, each time with new fading."""

    layouts: CounterRng
    """The root generator of the layouts."""
    count: UInt32[Array, ""]
    """The number of layouts. If it were static, XLA would hang while compiling identical drops."""

    @staticmethod
    def from_root(root: CounterRng, seed: int, count: int) -> "FixedLayoutRng":
        """Combine the first `count` training layouts of `seed` with the fading of `root`."""
        layouts = CounterRng.from_seed(seed, Split.TRAIN)
        return FixedLayoutRng(root.low, root.high, layouts.split_index, layouts, jnp.uint32(count))

    def fold(self, index: ArrayLike) -> FixedLayoutKey:
        """Return the keys of the drops `index`, each with the layout `index % count`."""
        key, layout_index = super().fold(index), jnp.asarray(index).astype(jnp.uint32) % self.count
        return FixedLayoutKey(key.low, key.high, self.layouts.fold(layout_index))
