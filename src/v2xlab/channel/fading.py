"""Unit-mean Rayleigh power fading, as a pure function of the path, the band and the slot."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from v2xlab.core.random import hash_bits, to_uniform

_RAY_COUNT = 16
_FIXED_POINT_SCALE = 2**15 // _RAY_COUNT - 1
_RAY_KEY_INCREMENT = np.uint32(0x9E3779B9)
# The offsets of the 10-bit fields in the hash of a ray: departure angle, arrival angle and phase.
_FIELD_SHIFTS = (0, 10, 20)


def sample_independent_fading(key: Array) -> Array:
    """Return one exponentially distributed linear power gain for each uint32 in `key`."""
    return -jnp.log(to_uniform(hash_bits(key)))


@jax.jit
def sample_correlated_fading(key: Array, tx_cycles: Array, rx_cycles: Array) -> Array:
    """Sample time-correlated fading with a sum of sinusoids.

    The rays have uniform phases, angles of departure and angles of arrival, so the autocorrelation
    of the complex field is `J0(2 pi tx_cycles) J0(2 pi rx_cycles)` at every lag. With a static
    receiver this is Jakes's model. There is no state, so slots can be sampled in any order.

    Args:
        key: The uint32 that identifies each path and band.
        tx_cycles: The displacement of the transmitter, in wavelengths.
        rx_cycles: The displacement of the receiver, in wavelengths.

    Returns:
        The linear power gain, in the broadcast shape of the arguments.
    """

    def add_ray(ray_index: Array, field: Array) -> Array:
        bits = hash_bits(key + ray_index.astype(jnp.uint32) * _RAY_KEY_INCREMENT)
        departure, arrival, offset = (_extract_uniform(bits, shift) for shift in _FIELD_SHIFTS)
        phase = tx_cycles * _compute_sinpi(departure) + rx_cycles * _compute_sinpi(arrival) + offset
        phase -= jnp.floor(phase + 0.5)
        sine, cosine = _compute_sinpi(phase), _compute_sinpi(0.5 - jnp.abs(phase))
        return field + (_to_fixed_point(1 - 2 * sine**2) << 16) + _to_fixed_point(2 * sine * cosine)

    # One int32 packs both components of the field. With two sums, XLA would compute each ray twice.
    shape = jnp.broadcast_shapes(key.shape, tx_cycles.shape, rx_cycles.shape)
    field = jax.lax.fori_loop(0, _RAY_COUNT, add_ray, jnp.zeros(shape, jnp.int32))
    real = (field + 2**15) >> 16
    imaginary = field - (real << 16)
    power = (real**2 + imaginary**2).astype(jnp.float32) / (_RAY_COUNT * _FIXED_POINT_SCALE**2)
    # A finite sum has lighter tails than Rayleigh fading. This Edgeworth term corrects them.
    return jnp.maximum(power * (1 + (power - 2) / (4 * _RAY_COUNT)), 1e-9)


def _to_fixed_point(value: Array) -> Array:
    """Round by adding `offset`, near which floats are 1 apart. This is faster than a cast."""
    offset = np.float32(1.5 * 2**23)
    return (value * _FIXED_POINT_SCALE + offset).view(jnp.int32) - offset.view(np.int32)


def _extract_uniform(bits: Array, shift: int) -> Array:
    """Return the 10 bits at `shift` as a uniform value in (-1/2, 1/2)."""
    return (((bits >> shift) & 1023).astype(jnp.int32).astype(jnp.float32) - 511.5) / 1024


def _compute_sinpi(x: Array) -> Array:
    """Return sin(pi x) for |x| <= 1/2, within 2e-6. XLA does not vectorise `sin` on a CPU."""
    square = x * x
    return x * (3.1415820 + square * (-5.1671428 + square * (2.5418990 - square * 0.5546362)))
