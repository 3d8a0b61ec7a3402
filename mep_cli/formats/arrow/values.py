"""Arrow's nested lists, to and from blocks."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import types

from mep_cli.formats.arrow.types import is_list, numpy_dtype, without_views
from mep_cli.formats.blocks import Axis, Block, filler, offsets_of
from mep_cli.rules.dtypes import FLOAT32, is_bfloat16


def leaf_values(array: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, and which are null. Those become NaN if floats and 0 otherwise."""
    if types.is_dictionary(array.type):
        array = array.cast(without_views(array.type)).dictionary_decode()
    if types.is_decimal(array.type):  # Only by way of its digits is it rounded just once.
        array = array.cast(pa.string()).cast(pa.float64())
    if types.is_null(array.type):
        array = array.cast(pa.float64())
    dtype = numpy_dtype(array.type)
    missing = _bits(array, 0, invert=True) if array.null_count else None
    # Straight from the buffers, since `to_numpy` would import pandas, which takes long.
    if dtype is None:
        return _objects(array), missing
    if not len(array):
        return np.empty(0, dtype), None
    if dtype.kind == "b":
        values = _bits(array, 1)
    else:
        values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    if missing is not None:
        values = np.where(missing, filler(dtype), values)
    return values, missing


def _objects(array: pa.Array) -> np.ndarray:
    """Strings. Keys come in runs and ids repeat, so each distinct one is made only once."""
    import pyarrow.compute as pc  # It is slow to import, and numbers do without it.

    runs = pc.run_end_encode(array.cast(without_views(array.type)), run_end_type=pa.int64())
    coded = runs.values.dictionary_encode()
    distinct = np.array([*coded.dictionary.to_pylist(), None], object)
    lengths = np.diff(leaf_values(runs.run_ends)[0], prepend=0)
    return distinct[leaf_values(coded.indices)[0]].repeat(lengths)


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


def unwrap(array: pa.Array) -> tuple[Axis, pa.Array]:
    """An array of lists as their lengths and their elements."""
    null = _bits(array, 0, invert=True) if array.null_count else None
    if types.is_fixed_size_list(array.type):
        size = array.type.list_size
        elements = array.values.slice(array.offset * size, len(array) * size)
        return Axis(len(array), size, null), elements
    lengths = leaf_values(array.value_lengths())[0].astype(np.int64)
    return Axis(len(array), lengths, null), array.flatten()


def wrap(axis: Axis, elements: pa.Array, kind: pa.DataType) -> pa.Array:
    """The reverse of `unwrap`."""
    buffers = [None if axis.null is None else _bitmap(~axis.null)]
    if not types.is_fixed_size_list(kind):
        width = np.int64 if types.is_large_list(kind) else np.int32
        buffers.append(pa.py_buffer(offsets_of(axis.lengths).astype(width)))
    return pa.Array.from_buffers(kind, axis.count, buffers, children=[elements])


def to_block(array: pa.Array) -> Block:
    axes, hidden = [], None  # `hidden`: what lies under a null list of fixed size.
    while is_list(array.type):
        axis, array = unwrap(array)
        axes.append(axis)
        if isinstance(axis.sizes, int):
            hidden = _either(hidden, axis.null)
        if hidden is not None:
            hidden = hidden.repeat(axis.sizes)
    values, missing = leaf_values(array)
    if hidden is not None:
        missing = _either(hidden, missing)
        values = np.where(hidden, filler(values.dtype), values)
    return Block(values, tuple(axes), missing)


def _leaves(block: Block, kind: pa.DataType) -> pa.Array:
    values = block.values
    if values.dtype.kind in "OUS":
        words = [word if isinstance(word, str | bytes) else str(word) for word in values.tolist()]
        return pa.array(words, mask=block.missing).cast(kind)
    array = from_numpy(
        values.astype(FLOAT32) if is_bfloat16(values.dtype) else values, block.missing
    )
    return array if array.type == kind else array.cast(kind)


def from_block(block: Block, kind: pa.DataType) -> pa.Array:
    """An array of `kind`, which nests lists as deep as the block's axes."""
    if not block.axes:
        return _leaves(block, kind)
    inner = replace(block, axes=block.axes[1:])
    if not kind.value_field.nullable and not inner.axes:
        inner = replace(inner, missing=None)
    return wrap(block.axes[0], from_block(inner, kind.value_type), kind)
