"""How a column holds an array: as nested lists, or as one of several tensor types."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyarrow import types

from mep_cli.formats.arrow.types import is_list, numpy_dtype, storage_of, with_leaf
from mep_cli.formats.arrow.values import from_block, to_block
from mep_cli.formats.blocks import Block, filler
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_axes
from mep_cli.rules.marks import Shape

_NAME, _METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
_TENSOR = "arrow.fixed_shape_tensor"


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
    flat: bool  # Whether each item is one list, which `inner` folds.

    @classmethod
    def of(cls, field: pa.Field, name: str) -> "Encoding":
        if types.is_primitive(field.type):
            return cls(field, name, (), flat=False)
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
            values = np.full(len(kept), filler(values.dtype), values.dtype)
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
        kind = with_leaf(storage_of(old), leaf)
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
