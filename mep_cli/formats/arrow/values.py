"""Arrow's nested lists, to and from blocks."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import types

from mep_cli.formats.arrow.types import is_list, numpy_dtype, without_views
from mep_cli.formats.blocks import Axis, Block, offsets_of


def leaf_values(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, and which are null. Those become NaN if floats and 0 otherwise."""
    if types.is_dictionary(array.type):
        array = array.cast(without_views(array.type)).dictionary_decode()
    if types.is_decimal(array.type) or types.is_null(array.type):
        array = array.cast(pa.float64())
    dtype = numpy_dtype(array.type)
    missing = _bits(array, 0, invert=True) if array.null_count else None
    # Straight from the buffers, since `to_numpy` would import pandas, which takes long.
    if dtype is None:
        return np.array(array.to_pylist(), object), missing
    if not len(array):
        return np.empty(0, dtype), None
    if dtype.kind == "b":
        values = _bits(array, 1)
    else:
        values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    if missing is not None:
        values = np.where(missing, dtype.type(np.nan if dtype.kind == "f" else 0), values)
    return values, missing


def _bits(array: pa.Array, buffer: int, invert: bool = False) -> np.ndarray:
    skipped, shift = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[skipped:]
    bits = np.unpackbits(packed, count=shift + len(array), bitorder="little")[shift:].view(bool)
    return ~bits if invert else bits


def _bitmap(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def from_numpy(values: np.ndarray, null: np.ndarray | None = None) -> pa.Array:
    values = np.ascontiguousarray(values)
    data = _bitmap(values) if values.dtype == bool else pa.py_buffer(values)
    buffers = [None if null is None else _bitmap(~null), data]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _either(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    """Flags that are set in either. None stands for no flag at all."""
    if a is None or b is None:
        return b if a is None else a
    return a | b


def to_block(array: pa.Array) -> Block:
    axes, hidden = [], None  # `hidden`: what lies under a null list of fixed size.
    while is_list(array.type):
        null = _bits(array, 0, invert=True) if array.null_count else None
        if types.is_fixed_size_list(array.type):
            size = array.type.list_size
            axes.append(Axis(len(array), size, null))
            hidden = _either(hidden, null)
            hidden = None if hidden is None else hidden.repeat(size)
            array = array.values.slice(array.offset * size, len(array) * size)
        else:
            lengths = leaf_values(array.value_lengths())[0].astype(np.int64)
            axes.append(Axis(len(array), lengths, null))
            hidden = None if hidden is None else hidden.repeat(lengths)
            array = array.flatten()
    values, missing = leaf_values(array)
    if hidden is not None:
        missing = _either(hidden, missing)
        values = np.where(
            hidden, values.dtype.type(np.nan if values.dtype.kind == "f" else 0), values
        )
    return Block(values, tuple(axes), missing)


def from_block(block: Block, kind: pa.DataType) -> pa.Array:
    """An array of `kind`, which nests lists as deep as the block's axes."""
    if not block.axes:
        return from_numpy(block.values, block.missing).cast(kind)
    axis, inner = block.axes[0], replace(block, axes=block.axes[1:])
    if not kind.value_field.nullable and not inner.axes:
        inner = replace(inner, missing=None)
    buffers = [None if axis.null is None else _bitmap(~axis.null)]
    if not types.is_fixed_size_list(kind):
        offsets = offsets_of(axis.lengths).astype(
            np.int64 if types.is_large_list(kind) else np.int32
        )
        buffers.append(pa.py_buffer(offsets))
    children = [from_block(inner, kind.value_type)]
    return pa.Array.from_buffers(kind, axis.count, buffers, children=children)
