"""Floats as integer keys in the same order, on which exact arithmetic survives any compiler.

Subnormals and -0 have key 0. XLA may flush subnormals, fold `(x + m) - m` and skip roundings to
half precision, so values cross from one step to the next as integers.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type as bitcast

from mep_cli.rules.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.
_HALF_STEP = 2.0**-24  # float16's subnormals are its multiples.


def int_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def float_dtype(key: jax.Array) -> np.dtype:
    return FLOAT64 if key.dtype.itemsize == 8 else FLOAT32


def mantissa_bits(key: jax.Array) -> int:
    return int(np.finfo(float_dtype(key)).nmant)


def key_of(value: float, like: jax.Array) -> int:
    """The key of a positive constant."""
    return int(np.array(value, float_dtype(like)).view(like.dtype))


def to_key(values: jax.Array) -> jax.Array:
    """Keys in the working precision. That of a NaN lies beyond the infinities'."""
    bits = bitcast(values, int_dtype(values.dtype))
    size = bits & np.iinfo(bits.dtype).max
    if values.dtype == BFLOAT16:
        size = size.astype(jnp.int32) << 16
    elif values.dtype == FLOAT16:
        size = size.astype(jnp.int32)
        normal = (size << 13) + jnp.where(size >= 0x7C00, 2 * _REBIAS, _REBIAS).astype(jnp.int32)
        small = bitcast(size.astype(jnp.float32) * _HALF_STEP, jnp.int32)
        size = jnp.where(size < 0x400, small, normal)
    size = jnp.where(size < 1 << mantissa_bits(size), 0, size)
    return jnp.where(bits < 0, -size, size)


def to_float(key: jax.Array) -> jax.Array:
    bits = jnp.where(key < 0, -key | np.iinfo(key.dtype).min, key)
    return bitcast(bits, float_dtype(key))


def widen(values: jax.Array) -> jax.Array:
    """In the working precision, with the very values that a kernel sees."""
    return values if values.dtype.itemsize > 2 else to_float(to_key(values))


def to_stored_bits(key: jax.Array, dtype: np.dtype) -> jax.Array:
    """The bits in `dtype` of a value that it holds exactly, or of an infinity."""
    bits = bitcast(to_float(key), key.dtype)
    if dtype == BFLOAT16:
        return (bits >> 16).astype(jnp.int16)
    if dtype == FLOAT16:
        return bitcast(to_float(key).astype(dtype), jnp.int16)
    return bits


def next_up(key: jax.Array) -> jax.Array:
    normal = 1 << mantissa_bits(key)
    return jnp.where(key == 0, normal, jnp.where(key == -normal, 0, key + 1))


def add_up(key: jax.Array, margin: jax.Array) -> jax.Array:
    """The key of the least float that is no less than the exact sum of `key`'s and `margin`."""
    x = to_float(key)
    nearest = to_key(x + margin)
    total = to_float(nearest)
    # One of the two differences is exact, so one of them shows a sum that was rounded down.
    return jnp.where((total - x < margin) | (total - margin < x), next_up(nearest), nearest)


def round_up(key: jax.Array, dtype: np.dtype) -> jax.Array:
    """The key of the least value of `dtype` that is no less."""
    if dtype.itemsize > 2:
        return key
    low = 0xFFFF if dtype == BFLOAT16 else 0x1FFF
    rounded = (key + low) & ~low
    if dtype == BFLOAT16:
        return rounded
    small = to_key(jnp.ceil(to_float(key) * 2.0**24) * _HALF_STEP)
    rounded = jnp.where(jnp.abs(key) < key_of(2.0**-14, key), small, rounded)
    return jnp.where(rounded > key_of(65504.0, key), key_of(np.inf, key), rounded)
