"""Conversions between decibels and linear power ratios."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def from_db(value_db: ArrayLike) -> Array:
    """Return the linear ratio `10 ** (value_db / 10)`. dBm become milliwatts."""
    # XLA vectorises `exp` on a CPU, but not `10 ** x`.
    return jnp.exp(jnp.asarray(value_db) * (math.log(10) / 10))


def to_db(value_lin: ArrayLike) -> Array:
    """Return a linear ratio in dB. Milliwatts become dBm."""
    return 10 * jnp.log10(value_lin)
