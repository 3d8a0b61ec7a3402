"""Arrow's nested lists, to and from NumPy, over the same memory where that can be.

This goes by the buffers, since `pa.array` and `to_numpy` import pandas, and many methods of an
array import pyarrow.compute. Either takes longer than the rest of a small command.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from mep_cli.rules.dtypes import FLOAT64, is_float


def is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def depth_of(kind: pa.DataType) -> int:
    return 1 + depth_of(kind.value_type) if is_list(kind) else 0


def transposed(matrix: np.ndarray) -> np.ndarray:
    """A copy in C order. It is made in strips of rows that stay in cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    step = max(256, 2**16 // max(1, matrix.shape[1]))
    for start in range(0, len(matrix), step):
        result[:, start : start + step] = matrix[start : start + step].T
    return result


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _bits(array: pa.Array, buffer: int) -> np.ndarray:
    skipped, shift = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[skipped:]
    return np.unpackbits(packed, count=shift + len(array), bitorder="little")[shift:].view(bool)


def validity(nulls: np.ndarray | None) -> pa.Buffer | None:
    return None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))


def nulls_of(array: pa.Array) -> np.ndarray | None:
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if types.is_null(array.type) else ~_bits(array, 0)


def null_flags(array: pa.Array) -> np.ndarray:
    nulls = nulls_of(array)
    return np.zeros(len(array), bool) if nulls is None else nulls


def _objects(array: pa.Array) -> np.ndarray:
    """Strings. Keys and ids repeat, so each distinct one is made only once."""
    coded = array.dictionary_encode(null_encoding="encode")
    return np.array([*coded.dictionary.to_pylist(), None], object)[to_numpy(coded.indices)]


def to_numpy(array: pa.Array, dtype: np.dtype | None = None) -> np.ndarray:
    """Of single values. A null is NaN among floats, None among strings, and otherwise 0.

    A dtype that Arrow lacks, such as bfloat16, is held as `binary` of its size, and so has to be
    given. A `dtype` is used for nothing else.
    """
    kind = array.type
    if types.is_null(kind):
        return np.full(len(array), np.nan, FLOAT64)
    if types.is_floating(kind) or types.is_integer(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        dtype = np.dtype(f"{letter}{kind.bit_width // 8}")
    elif types.is_boolean(kind):
        dtype = np.dtype(bool)
    elif dtype is None or dtype.hasobject or not types.is_fixed_size_binary(kind):
        return _objects(array)
    if not len(array):
        return np.empty(0, dtype)
    if types.is_boolean(kind):
        values = _bits(array, 1)
    else:
        values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    nulls, filler = nulls_of(array), np.array(np.nan if is_float(dtype) else 0)
    return values if nulls is None else np.where(nulls, filler.astype(dtype), values)


def strings(texts: Sequence[Any], nulls: np.ndarray | None = None) -> pa.Array:
    encoded = [t if isinstance(t, bytes) else str(t).encode(errors="replace") for t in texts]
    offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    buffers = [pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), [validity(nulls), *buffers])


def from_numpy(values: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """The reverse of `to_numpy`. Booleans stay a byte each, as uint8, and objects are strings."""
    values = np.ascontiguousarray(values).reshape(-1)
    if values.dtype.hasobject:
        return strings(values.tolist(), nulls)
    values = values.view(np.uint8) if values.dtype == bool else values
    is_known = values.dtype.kind in "iuf" and values.dtype.isbuiltin != 2 and values.itemsize <= 8
    kind = pa.from_numpy_dtype(values.dtype) if is_known else pa.binary(values.itemsize)
    buffers = [validity(nulls), pa.py_buffer(values.view(np.uint8))]
    return pa.Array.from_buffers(kind, len(values), buffers)


def _offsets(lists: pa.Array) -> np.ndarray:
    if not len(lists):
        return np.zeros(1, np.int64)
    dtype = np.dtype(np.int64 if types.is_large_list(lists.type) else np.int32)
    return np.frombuffer(lists.buffers()[1], dtype, len(lists) + 1, lists.offset * dtype.itemsize)


def lengths_of(lists: pa.Array) -> np.ndarray:
    """A null list is empty, unless all lists have a fixed size."""
    if types.is_fixed_size_list(lists.type):
        return np.broadcast_to(np.int64(lists.type.list_size), len(lists))
    lengths, nulls = np.diff(_offsets(lists)).astype(np.int64), nulls_of(lists)
    return lengths if nulls is None else np.where(nulls, 0, lengths)


def elements_of(lists: pa.Array) -> pa.Array:
    """As many as `lengths_of` says. Those of a null list of a fixed size may hold anything."""
    if types.is_fixed_size_list(lists.type):
        size = lists.type.list_size
        return lists.values.slice(lists.offset * size, len(lists) * size)
    if lists.null_count:
        return lists.flatten()
    offsets = _offsets(lists)
    return lists.values.slice(int(offsets[0]), int(offsets[-1] - offsets[0]))


def leaves_of(array: pa.Array, depth: int | None = None) -> pa.Array:
    """What is inside the outer `depth` levels of its lists, by default all."""
    for _ in range(depth_of(array.type) if depth is None else depth):
        array = elements_of(array)
    return array


def as_lists(
    elements: pa.Array, count: int, lengths: int | np.ndarray, nulls: np.ndarray | None = None
) -> pa.Array:
    """`count` lists, which have a fixed size if `lengths` is one number."""
    buffers = [validity(nulls)]
    if isinstance(lengths, np.ndarray):
        kind, buffers = pa.large_list(elements.type), [*buffers, pa.py_buffer(offsets_of(lengths))]
    else:
        kind = pa.list_(elements.type, lengths)
    return pa.Array.from_buffers(kind, count, buffers, children=[elements])


def nested_like(array: pa.Array, inner: pa.Array, depth: int | None = None) -> pa.Array:
    """The outer `depth` levels of an array's lists, by default all, around other elements."""
    depth = depth_of(array.type) if depth is None else depth
    if not depth:
        return inner
    elements = nested_like(elements_of(array), inner, depth - 1)
    is_fixed = types.is_fixed_size_list(array.type)
    lengths = array.type.list_size if is_fixed else lengths_of(array)
    return as_lists(elements, len(array), lengths, nulls_of(array))


def from_dense(values: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """Lists of a fixed size for each axis after the first. `nulls` is flat."""
    array = from_numpy(values, nulls)
    for axis in range(values.ndim - 1, 0, -1):
        array = as_lists(array, math.prod(values.shape[:axis]), values.shape[axis])
    return array


def as_struct(parts: Sequence[pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(list(parts), list(map(str, range(len(parts)))))


def taken(array: pa.Array, places: np.ndarray, nulls: np.ndarray | None = None) -> pa.Array:
    """Its elements at those places, with nulls where that is asked."""
    return array.take(from_numpy(places, nulls))
