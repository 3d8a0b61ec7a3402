"""Floats as integer keys in the same order, on which exact arithmetic survives any compiler.

Subnormals and -0 have key 0. XLA may flush subnormals, fold `(x + m) - m` and skip roundings to
half precision, so values cross from one step to the next as integers.

These functions take the arrays of NumPy, JAX and PyTorch alike.
"""

import numpy as np

from mep_cli.kernels.arrays import astype, bitcast, dtype_of, library_of, where
from mep_cli.kernels.signature import AnyArray
from mep_cli.rules.dtypes import FLOAT16, FLOAT32, FLOAT64, is_bfloat16

_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.
_HALF_STEP = 2.0**-24  # float16's subnormals are its multiples.


def int_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def float_dtype(key: AnyArray) -> np.dtype:
    return FLOAT64 if key.dtype.itemsize == 8 else FLOAT32


def mantissa_bits(key: AnyArray) -> int:
    return int(np.finfo(float_dtype(key)).nmant)


def key_of(value: float, like: AnyArray) -> int:
    """The key of a positive constant."""
    return int(np.array(value, float_dtype(like)).view(dtype_of(like)))


def to_key(values: AnyArray) -> AnyArray:
    """Keys in the working precision. That of a NaN lies beyond the infinities'."""
    dtype = dtype_of(values)
    bits = bitcast(values, int_dtype(dtype))
    size = bits & np.iinfo(int_dtype(dtype)).max
    if is_bfloat16(dtype):
        size = astype(size, np.int32) << 16
    elif dtype == FLOAT16:
        size = astype(size, np.int32)
        normal = (size << 13) + astype(where(size >= 0x7C00, 2 * _REBIAS, _REBIAS), np.int32)
        small = bitcast(astype(size, np.float32) * _HALF_STEP, np.int32)
        size = where(size < 0x400, small, normal)
    size = where(size < 1 << mantissa_bits(size), 0, size)
    return where(bits < 0, -size, size)


def to_float(key: AnyArray) -> AnyArray:
    bits = where(key < 0, -key | np.iinfo(dtype_of(key)).min, key)
    return bitcast(bits, float_dtype(key))


def widen(values: AnyArray) -> AnyArray:
    """In the working precision, with the very values that a kernel sees."""
    if values.dtype.itemsize == 2:
        return to_float(to_key(values))
    return where(abs(values) < float(np.finfo(dtype_of(values)).smallest_normal), 0, values)


def to_stored_bits(key: AnyArray, dtype: np.dtype) -> AnyArray:
    """The bits in `dtype` of a value that it holds exactly, or of an infinity."""
    bits = bitcast(to_float(key), dtype_of(key))
    if is_bfloat16(dtype):
        return astype(bits >> 16, np.int16)
    if dtype == FLOAT16:
        return bitcast(astype(to_float(key), dtype), np.int16)
    return bits


def next_up(key: AnyArray) -> AnyArray:
    normal = 1 << mantissa_bits(key)
    return where(key == 0, normal, where(key == -normal, 0, key + 1))


def add_up(key: AnyArray, margin: AnyArray) -> AnyArray:
    """The key of the least float that is no less than the exact sum of `key`'s and `margin`."""
    x = to_float(key)
    nearest = to_key(x + margin)
    total = to_float(nearest)
    # One of the two differences is exact, so one of them shows a sum that was rounded down.
    return where((total - x < margin) | (total - margin < x), next_up(nearest), nearest)


def round_up(key: AnyArray, dtype: np.dtype) -> AnyArray:
    """The key of the least value of `dtype` that is no less."""
    if dtype.itemsize > 2:
        return key
    low = 0xFFFF if is_bfloat16(dtype) else 0x1FFF
    rounded = (key + low) & ~low
    if is_bfloat16(dtype):
        return rounded
    small = to_key(library_of(key).ceil(to_float(key) * 2.0**24) * _HALF_STEP)
    rounded = where(abs(key) < key_of(2.0**-14, key), small, rounded)
    return where(rounded > key_of(65504.0, key), key_of(np.inf, key), rounded)


def origin_of(level: AnyArray, lowest: AnyArray) -> AnyArray:
    """The key that a row's loss is measured from, given those of its level and its least positive.

    That is the level, unless only rounding has put it above the least positive: an ulp of large
    scores can be so much more than the margin that offsets from there would lose all of it.
    """
    return where(level <= next_up(lowest), lowest, level)


def l1_cutoffs(level: AnyArray, margin: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The keys between which a negative ties with an L1 level: above the one, and up to the other.

    There, the negative plus the margin is the level once it is rounded up.
    """
    return -add_up(next_up(-level), margin), -add_up(-level, margin)
