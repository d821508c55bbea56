"""Log-normal shadowing with exponential spatial correlation (TR 36.885, Annex A.1.4).

Values have unit variance. The caller multiplies them by the standard deviation in dB, which
differs between LOS and NLOS. Different pairs of vehicles are uncorrelated.
"""

import jax.numpy as jnp
from jax import Array


def compute_pair_index(first: Array, second: Array) -> Array:
    """Return the RNG index of a pair of vehicle indices. It is symmetric in the arguments."""
    return jnp.minimum(first, second) << 16 | jnp.maximum(first, second)


def advance_shadowing(
    shadow: Array, innovation: Array, moved_m: Array, decorrelation_m: float
) -> Array:
    """Apply the update `S' = r S + sqrt(1 - r²) N`, with `r = exp(-moved_m / decorrelation_m)`.

    Args:
        shadow: The shadowing `S`, with unit variance.
        innovation: Standard normal samples `N`.
        moved_m: The displacement since the previous update.
        decorrelation_m: The decorrelation distance.

    Returns:
        `S'`, in the broadcast shape of the arguments.
    """
    correlation = jnp.exp(-moved_m / decorrelation_m)
    return correlation * shadow + jnp.sqrt(-jnp.expm1(-2 * moved_m / decorrelation_m)) * innovation
