"""Arrow's nested lists and tensors, to and from blocks."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyarrow import types

from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_axes
from mep_cli.rules.marks import Shape

_NAME, _METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
_TENSOR = "arrow.fixed_shape_tensor"


def storage_of(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    tests = types.is_list, types.is_large_list, types.is_fixed_size_list
    return any(test(kind) for test in (*tests, types.is_list_view, types.is_large_list_view))


def is_text(kind: pa.DataType) -> bool:
    tests = types.is_string, types.is_large_string, types.is_string_view
    return any(test(kind) for test in (*tests, types.is_binary, types.is_large_binary))


def leaf_of(kind: pa.DataType) -> pa.DataType:
    kind = storage_of(kind)
    return leaf_of(kind.value_type) if is_list(kind) or types.is_dictionary(kind) else kind


def without_views(kind: pa.DataType) -> pa.DataType:
    """polars writes strings as views, which much of pyarrow cannot take inside another type."""
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return pa.large_string() if types.is_string_view(kind) else pa.large_binary()
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if is_list(kind) and (inner := without_views(kind.value_type)) != kind.value_type:
        return _with_values(kind, inner)
    return kind


def numpy_dtype(leaf: pa.DataType) -> np.dtype | None:
    if types.is_boolean(leaf):
        return np.dtype(bool)
    if types.is_decimal(leaf) or types.is_null(leaf):
        return FLOAT64
    if types.is_floating(leaf) or types.is_integer(leaf):
        kind = "f" if types.is_floating(leaf) else "i" if types.is_signed_integer(leaf) else "u"
        return np.dtype(f"{kind}{leaf.bit_width // 8}")
    return None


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


def to_block(array: pa.Array) -> Block:
    axes, hidden = [], None  # `hidden`: what lies under a null list of fixed size.
    while is_list(array.type):
        null = _bits(array, 0, invert=True) if array.null_count else None
        if types.is_fixed_size_list(array.type):
            size = array.type.list_size
            axes.append(Axis(len(array), size, null))
            hidden = hidden if null is None else null if hidden is None else hidden | null
            hidden = None if hidden is None else hidden.repeat(size)
            array = array.values.slice(array.offset * size, len(array) * size)
        else:
            lengths = leaf_values(array.value_lengths())[0].astype(np.int64)
            axes.append(Axis(len(array), lengths, null))
            hidden = None if hidden is None else hidden.repeat(lengths)
            array = array.flatten()
    values, missing = leaf_values(array)
    if hidden is not None:
        missing = hidden if missing is None else hidden | missing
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


def nested_type(inner: Shape, leaf: pa.DataType) -> pa.DataType:
    for size in reversed(inner):
        leaf = pa.list_(leaf) if size is None else pa.list_(leaf, size)
    return leaf


def _with_leaf(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    return _with_values(kind, _with_leaf(kind.value_type, leaf)) if is_list(kind) else leaf


def _with_values(kind: pa.DataType, values: pa.DataType) -> pa.DataType:
    field = kind.value_field.with_type(values)
    if types.is_fixed_size_list(kind):
        return pa.list_(field, kind.list_size)
    large = types.is_large_list(kind) or types.is_large_list_view(kind)
    return pa.large_list(field) if large else pa.list_(field)


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """The name and the metadata of the field's extension type, whether it is registered or not."""
    kind, metadata = field.type, field.metadata or {}
    if isinstance(kind, pa.ExtensionType):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name, b""
    return metadata.get(_NAME, b"").decode(errors="replace"), metadata.get(_METADATA, b"")


def is_spark_vector(kind: pa.DataType) -> bool:
    return types.is_struct(kind) and [f.name for f in kind] == ["type", "size", "indices", "values"]


def _tensor_shape(field: pa.Field, name: str) -> tuple[int, ...] | None:
    """The shape of the tensors that the column stores flat, if it does."""
    extension, metadata = _extension(field)
    fix = "Save the column as lists."
    if extension == _TENSOR and isinstance(field.type, pa.FixedShapeTensorType):
        order = field.type.permutation
        if order and list(order) != sorted(order):
            raise MepError(
                f"{name}: is a permuted tensor. Save it in C order, with no permutation."
            )
        return tuple(field.type.shape)
    if extension == "arrow.py_extension_type" or metadata.startswith(b"\x80"):
        raise MepError(f"{name}: its type's metadata is a pickle, which mep never loads. {fix}")
    if "variable_shape" in extension:
        raise MepError(f"{name}: mep does not read the type {extension}. {fix}")
    if not extension.startswith("ray.data.arrow_tensor"):
        return None
    try:
        shape = json.loads(metadata)
    except (ValueError, RecursionError):
        shape = None
    if not isinstance(shape, list) or not all(type(n) is int and 0 <= n < 2**31 for n in shape):
        raise MepError(f"{name}: its tensor type gives no shape in JSON. {fix}")
    return tuple(shape)


@dataclass(frozen=True)
class Encoding:
    """How one column holds its part of an array."""

    field: pa.Field
    name: str
    inner: Shape
    flat: bool  # Whether each record is one list, which `inner` folds.

    @classmethod
    def of(cls, field: pa.Field, name: str) -> "Encoding":
        if is_spark_vector(field.type):
            raise MepError(
                f"{name}: is a Spark VectorUDT. Convert it with "
                "pyspark.ml.functions.vector_to_array."
            )
        inner: list[int | None] = []
        kind = storage_of(field.type)
        while is_list(kind):
            inner.append(kind.list_size if types.is_fixed_size_list(kind) else None)
            kind = kind.value_type
        if isinstance(kind, pa.BaseExtensionType):
            raise MepError(f"{name}: mep does not read lists of {kind}. Save it as nested lists.")
        tensor = _tensor_shape(field, name) if len(inner) == 1 else None
        check_axes(1 + len(tensor or inner), name)
        return cls(field, name, tensor or tuple(inner), flat=bool(tensor))

    def decode(self, array: pa.Array) -> Block:
        block = to_block(array.storage if isinstance(array, pa.ExtensionArray) else array)
        if not self.flat:
            return block
        shape, (axis,) = [size or 0 for size in self.inner], block.axes
        size, values, missing = math.prod(shape), block.values, block.missing
        present = np.ones(axis.count, bool) if axis.null is None else ~axis.null
        if (axis.lengths[present] != size).any():
            raise MepError(f"{self.name}: a tensor does not have the type's shape. Save it again.")
        if len(values) < axis.count * size:  # Null tensors took no room.
            kept = present.repeat(size)
            values = np.full(len(kept), np.nan if values.dtype.kind == "f" else 0, values.dtype)
            missing = ~kept
            values[kept], missing[kept] = (
                block.values,
                False if block.missing is None else block.missing,
            )
        first, *rest = Block.dense(values, [axis.count, *shape]).axes
        return Block(values, (replace(first, null=axis.null), *rest), missing)

    def with_leaf(self, leaf: pa.DataType) -> "Encoding":
        """The same kind of column, for other values."""
        old, metadata = self.field.type, self.field.metadata or {}
        kind = _with_leaf(storage_of(old), leaf)
        if kind == storage_of(old):
            return self
        extension, serialised = _extension(self.field)
        metadata = {key: value for key, value in metadata.items() if key not in (_NAME, _METADATA)}
        if isinstance(old, pa.FixedShapeTensorType):
            kind = pa.fixed_shape_tensor(leaf, old.shape, dim_names=old.dim_names)
        elif self.flat:
            metadata |= {_NAME: extension.encode(), _METADATA: serialised}
        elif extension.startswith("datasets."):  # Its metadata is [shape, dtype].
            serialised = json.dumps([json.loads(serialised)[0], str(numpy_dtype(leaf))]).encode()
            metadata |= {_NAME: extension.encode(), _METADATA: serialised}
        return replace(
            self, field=pa.field(self.field.name, kind, self.field.nullable, metadata or None)
        )

    def encode(self, block: Block) -> pa.Array:
        kind = self.field.type
        if self.flat:
            size = math.prod(size or 0 for size in self.inner)
            axis, values, missing = replace(block.axes[0], sizes=size), block.values, block.missing
            if axis.null is not None and not types.is_fixed_size_list(storage_of(kind)):
                kept = ~axis.null.repeat(size)
                axis = replace(axis, sizes=np.where(axis.null, 0, size))
                values, missing = values[kept], None if missing is None else missing[kept]
            block = Block(values, (axis,), missing)
        array = from_block(block, storage_of(kind))
        return kind.wrap_array(array) if isinstance(kind, pa.BaseExtensionType) else array
