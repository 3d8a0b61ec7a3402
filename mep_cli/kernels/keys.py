"""Floats as integer keys in the same order, on which exact arithmetic survives any compiler.

Subnormals and -0 have key 0. XLA may flush subnormals, fold `(x + m) - m` and skip roundings to
half precision, so values cross from one step to the next as integers.

These functions take JAX and NumPy arrays alike, and import no JAX.
"""

from types import ModuleType

import numpy as np
from numpy.typing import DTypeLike

from mep_cli.kernels.signature import AnyArray
from mep_cli.rules.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.
_HALF_STEP = 2.0**-24  # float16's subnormals are its multiples.


def library_of(array: AnyArray) -> ModuleType:
    """`numpy` or `jax.numpy`."""
    return array.__array_namespace__()


def _where(condition: AnyArray, if_true: AnyArray, if_false: AnyArray) -> AnyArray:
    return library_of(condition).where(condition, if_true, if_false)


def _bitcast(values: AnyArray, dtype: DTypeLike) -> AnyArray:
    return values.view(dtype)


def int_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def float_dtype(key: AnyArray) -> np.dtype:
    return FLOAT64 if key.dtype.itemsize == 8 else FLOAT32


def mantissa_bits(key: AnyArray) -> int:
    return int(np.finfo(float_dtype(key)).nmant)


def key_of(value: float, like: AnyArray) -> int:
    """The key of a positive constant."""
    return int(np.array(value, float_dtype(like)).view(like.dtype))


def to_key(values: AnyArray) -> AnyArray:
    """Keys in the working precision. That of a NaN lies beyond the infinities'."""
    bits = _bitcast(values, int_dtype(values.dtype))
    size = bits & np.iinfo(bits.dtype).max
    if values.dtype == BFLOAT16:
        size = size.astype(np.int32) << 16
    elif values.dtype == FLOAT16:
        size = size.astype(np.int32)
        normal = (size << 13) + _where(size >= 0x7C00, 2 * _REBIAS, _REBIAS).astype(np.int32)
        small = _bitcast(size.astype(np.float32) * _HALF_STEP, np.int32)
        size = _where(size < 0x400, small, normal)
    size = _where(size < 1 << mantissa_bits(size), 0, size)
    return _where(bits < 0, -size, size)


def to_float(key: AnyArray) -> AnyArray:
    bits = _where(key < 0, -key | np.iinfo(key.dtype).min, key)
    return _bitcast(bits, float_dtype(key))


def widen(values: AnyArray) -> AnyArray:
    """In the working precision, with the very values that a kernel sees."""
    return values if values.dtype.itemsize > 2 else to_float(to_key(values))


def to_stored_bits(key: AnyArray, dtype: np.dtype) -> AnyArray:
    """The bits in `dtype` of a value that it holds exactly, or of an infinity."""
    bits = _bitcast(to_float(key), key.dtype)
    if dtype == BFLOAT16:
        return (bits >> 16).astype(np.int16)
    if dtype == FLOAT16:
        return _bitcast(to_float(key).astype(dtype), np.int16)
    return bits


def next_up(key: AnyArray) -> AnyArray:
    normal = 1 << mantissa_bits(key)
    return _where(key == 0, normal, _where(key == -normal, 0, key + 1))


def add_up(key: AnyArray, margin: AnyArray) -> AnyArray:
    """The key of the least float that is no less than the exact sum of `key`'s and `margin`."""
    x = to_float(key)
    nearest = to_key(x + margin)
    total = to_float(nearest)
    # One of the two differences is exact, so one of them shows a sum that was rounded down.
    return _where((total - x < margin) | (total - margin < x), next_up(nearest), nearest)


def round_up(key: AnyArray, dtype: np.dtype) -> AnyArray:
    """The key of the least value of `dtype` that is no less."""
    if dtype.itemsize > 2:
        return key
    low = 0xFFFF if dtype == BFLOAT16 else 0x1FFF
    rounded = (key + low) & ~low
    if dtype == BFLOAT16:
        return rounded
    small = to_key(library_of(key).ceil(to_float(key) * 2.0**24) * _HALF_STEP)
    rounded = _where(abs(key) < key_of(2.0**-14, key), small, rounded)
    return _where(rounded > key_of(65504.0, key), key_of(np.inf, key), rounded)


def origin_of(level: AnyArray, lowest: AnyArray) -> AnyArray:
    """The key that a row's loss is measured from, given those of its level and its least positive.

    That is the level, unless only rounding has put it above the least positive: an ulp of large
    scores can be so much more than the margin that offsets from there would lose all of it.
    """
    return _where(level <= next_up(lowest), lowest, level)
