"""Arrow's many types, to and from the plain lists that the rest of mep works with.

A column may hold its values in a tensor, in a field of its structs, in views, in a dictionary or as
decimals. `plain` undoes all that, and `conformed` gives results such a type again.
"""

import json
import math
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types

from mep_cli.files import lists
from mep_cli.rules.dtypes import FLOAT32, FLOAT64, is_bfloat16
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape

Path = tuple[str, ...]
KEYS, VALUES = "<key>", "<value>"  # In a path, these make lists of a mapping's keys or values.

_NAME, _METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"
_RAY_TENSOR = "ray.data.arrow_tensor"


def storage_of(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_any_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind,
        pa.ListType
        | pa.LargeListType
        | pa.FixedSizeListType
        | pa.ListViewType
        | pa.LargeListViewType,
    )


def is_text(kind: pa.DataType) -> bool:
    tests = types.is_string, types.is_large_string, types.is_string_view
    return any(test(kind) for test in (*tests, types.is_binary, types.is_large_binary))


def is_spark_vector(kind: pa.DataType) -> bool:
    return types.is_struct(kind) and [f.name for f in kind] == ["type", "size", "indices", "values"]


def leaf_of(kind: pa.DataType) -> pa.DataType:
    kind = storage_of(kind)
    return leaf_of(kind.value_type) if is_any_list(kind) or types.is_dictionary(kind) else kind


def numpy_dtype(leaf: pa.DataType) -> np.dtype | None:
    """That in which it is read, if it holds numbers."""
    if types.is_boolean(leaf):
        return np.dtype(bool)
    if types.is_decimal(leaf) or types.is_null(leaf):
        return FLOAT64
    if types.is_floating(leaf) or types.is_integer(leaf):
        kind = "f" if types.is_floating(leaf) else "i" if types.is_signed_integer(leaf) else "u"
        return np.dtype(f"{kind}{leaf.bit_width // 8}")
    return None


def stored_leaf(dtype: np.dtype) -> pa.DataType:
    """The type that holds values of `dtype`. Arrow has no bfloat16, but float32 holds it all."""
    if dtype.kind in "OUS":
        return pa.string()
    return pa.from_numpy_dtype(FLOAT32 if is_bfloat16(dtype) else dtype)


def nested_type(line_shape: Shape, leaf: pa.DataType) -> pa.DataType:
    for size in reversed(line_shape):
        leaf = pa.list_(leaf) if size is None else pa.list_(leaf, size)
    return leaf


def _field_index(struct: pa.DataType, name: str) -> int:
    return (KEYS, VALUES).index(name) if name in (KEYS, VALUES) else struct.get_field_index(name)


def _as_pairs(kind: pa.DataType) -> pa.DataType:
    """A map as the list of structs that it is."""
    return pa.list_(kind.field(0))


def _list_like(kind: pa.DataType, elements: pa.Field | pa.DataType) -> pa.DataType:
    if types.is_fixed_size_list(kind):
        return pa.list_(elements, kind.list_size)
    is_large = types.is_large_list(kind) or types.is_large_list_view(kind)
    return pa.large_list(elements) if is_large else pa.list_(elements)


def _with_elements(kind: pa.DataType, elements: pa.DataType) -> pa.DataType:
    return _list_like(kind, kind.value_field.with_type(elements))


def with_leaf(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    """The same kind of column, for other values."""
    storage = storage_of(kind)
    new = (
        _with_elements(storage, with_leaf(storage.value_type, leaf))
        if is_any_list(storage)
        else leaf
    )
    if new == storage:
        return kind
    if isinstance(kind, pa.FixedShapeTensorType):
        return pa.fixed_shape_tensor(leaf, kind.shape, dim_names=kind.dim_names)
    return new


def without_views(kind: pa.DataType) -> pa.DataType:
    """polars writes strings as views, which much of pyarrow cannot take inside another type."""
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return pa.large_string() if types.is_string_view(kind) else pa.large_binary()
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if is_any_list(kind) and (inner := without_views(kind.value_type)) != kind.value_type:
        return _with_elements(kind, inner)
    return kind


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return array if array.type == kind else array.cast(without_views(array.type)).cast(kind)


def with_types(schema: pa.Schema, change: Callable[[pa.DataType], pa.DataType]) -> pa.Schema:
    for index, kind in enumerate(schema.types):
        if not types.is_primitive(kind) and (new := change(kind)) != kind:
            schema = schema.set(index, schema.field(index).with_type(new))
    return schema


def cast_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema == schema:
        return batch
    return pa.RecordBatch.from_arrays(list(map(cast, batch.columns, schema.types)), schema=schema)


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """The name and the metadata of the field's extension type, whether it is registered or not."""
    kind, metadata = field.type, field.metadata or {}
    if isinstance(kind, pa.ExtensionType):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name, b""
    return metadata.get(_NAME, b"").decode(errors="replace"), metadata.get(_METADATA, b"")


def retyped(field: pa.Field, kind: pa.DataType) -> pa.Field:
    """Of the extension types that metadata can name, only the tensors hold other values too."""
    if kind == field.type:
        return field
    extension, noted = _extension(field)
    metadata = {k: v for k, v in (field.metadata or {}).items() if k not in (_NAME, _METADATA)}
    if extension.startswith("datasets."):  # It notes [shape, dtype].
        noted = json.dumps([json.loads(noted)[0], str(numpy_dtype(leaf_of(kind)))]).encode()
    if extension.startswith(("datasets.", _RAY_TENSOR)):
        metadata |= {_NAME: extension.encode(), _METADATA: noted}
    return pa.field(field.name, kind, field.nullable, metadata or None)


def _tensor_shape(field: pa.Field, name: str) -> tuple[int, ...]:
    """That of the tensors which a column of single lists holds flat, if it does."""
    extension, noted = _extension(field)
    fix = "Save the column as lists."
    if isinstance(field.type, pa.FixedShapeTensorType):
        order = field.type.permutation
        if order and list(order) != sorted(order):
            raise MepError(
                f"{name}: is a permuted tensor. Save it in C order, with no permutation."
            )
        return tuple(field.type.shape)
    if extension == "arrow.py_extension_type" or noted.startswith(b"\x80"):
        raise MepError(f"{name}: its type's metadata is a pickle, which mep never loads. {fix}")
    if "variable_shape" in extension:
        raise MepError(f"{name}: mep does not read the type {extension}. {fix}")
    if not extension.startswith(_RAY_TENSOR):
        return ()
    try:
        shape = json.loads(noted)
    except (ValueError, RecursionError):
        shape = None
    if not isinstance(shape, list) or not all(type(n) is int and 0 <= n < 2**31 for n in shape):
        raise MepError(f"{name}: its tensor type gives no shape in JSON. {fix}")
    return tuple(shape)


def _sizes(kind: pa.DataType, name: str) -> Shape:
    if isinstance(kind, pa.BaseExtensionType):
        raise MepError(f"{name}: mep does not read lists of {kind}. Save it as nested lists.")
    if not is_any_list(kind):
        return ()
    return (getattr(kind, "list_size", None), *_sizes(kind.value_type, name))


def line_shape(field: pa.Field, name: str) -> Shape:
    """That of one line of the column called `name`. A type that cannot be read is refused."""
    if is_spark_vector(field.type):
        raise MepError(
            f"{name}: is a Spark VectorUDT. Convert it with pyspark.ml.functions.vector_to_array."
        )
    sizes = _sizes(storage_of(field.type), name)
    return (len(sizes) == 1 and _tensor_shape(field, name)) or sizes


def _opened(array: pa.Array, kind: pa.DataType) -> tuple[np.ndarray, pa.Array]:
    """The lengths and the elements that its lists would have as `kind`, of the same nulls."""
    if types.is_fixed_size_list(kind):
        array = cast(array, pa.list_(array.type.value_field, kind.list_size))
    elif array.null_count or not lists.is_list(array.type):
        return lists.to_numpy(array.value_lengths()), array.flatten()
    return lists.lengths_of(array), lists.elements_of(array)


def _closed(like: pa.Array, lengths: np.ndarray, elements: pa.Array, kind: pa.DataType) -> pa.Array:
    """The reverse of `_opened`."""
    buffers = [lists.validity(lists.nulls_of(like))]
    if not types.is_fixed_size_list(kind):
        width = np.int64 if types.is_large_list(kind) else np.int32
        buffers.append(pa.py_buffer(lists.offsets_of(lengths).astype(width)))
    return pa.Array.from_buffers(kind, len(like), buffers, children=[elements])


def plain(array: pa.Array, path: Path = ()) -> pa.Array:
    """The values of a column or of a field of its structs, as `File.decode` gives them."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if types.is_map(array.type):
        array = array.view(_as_pairs(array.type))
    kind = array.type
    if is_any_list(kind):
        if not path and lists.is_list(kind) and types.is_primitive(kind.value_type):
            return array
        lengths, elements = _opened(array, kind)
        elements = plain(elements, path)
        return _closed(array, lengths, elements, _list_like(kind, elements.type))
    if path:
        return plain(array.flatten()[_field_index(kind, path[0])], path[1:])
    if types.is_dictionary(kind):
        return plain(cast(array, without_views(kind)).dictionary_decode())
    if types.is_decimal(kind):  # Only by way of its digits is it rounded just once.
        return array.cast(pa.string()).cast(pa.float64())
    return cast(array, without_views(kind))


def folded(flat: pa.Array, shape: Shape, name: str) -> pa.Array:
    """Single lists as tensors."""
    sizes = [size or 0 for size in shape]
    try:
        _, array = _opened(flat, pa.list_(pa.null(), math.prod(sizes)))
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        raise MepError(f"{name}: a tensor does not have the type's shape. Save it again.") from None
    for axis in reversed(range(len(sizes))):
        nulls = None if axis else lists.nulls_of(flat)
        array = lists.as_lists(array, len(flat) * math.prod(sizes[:axis]), sizes[axis], nulls)
    return array


def conformed(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Plain lists as `kind`. If that nests less deeply, it holds tensors flat."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(conformed(values, kind.storage_type))
    if not is_any_list(kind):
        return cast(values, kind)
    if lists.depth_of(values.type) > 1 and not is_any_list(kind.value_type):
        size = math.prod(size or 0 for size in _sizes(values.type, ""))
        values = lists.as_lists(lists.leaves_of(values), len(values), size, lists.nulls_of(values))
    lengths, elements = _opened(values, kind)
    elements = conformed(elements, kind.value_type)
    return _closed(values, lengths, _fit_for(kind.value_field, elements), kind)


def _fit_for(field: pa.Field, array: pa.Array) -> pa.Array:
    """A field that takes no nulls can have them only under a null parent, where they go unseen."""
    if field.nullable or not array.null_count or isinstance(array, pa.ExtensionArray):
        return array
    _, *buffers = array.buffers()[: array.type.num_buffers]
    children = [array.values] if is_any_list(array.type) else None
    return pa.Array.from_buffers(
        array.type, len(array), [None, *buffers], 0, array.offset, children
    )


def paths_in(kind: pa.DataType) -> Iterator[Path]:
    """Of the fields that hold no struct themselves."""
    if is_any_list(kind):
        yield from paths_in(kind.value_type)
    elif types.is_struct(kind):
        for field in kind:
            for rest in list(paths_in(field.type)) or [()]:
                yield (field.name, *rest)


def has_map(kind: pa.DataType, path: Path) -> bool:
    """Whether the path leads through fields that there are, with a map where it has `VALUES`."""
    if not path:
        return True
    if types.is_map(kind):
        return path[0] == VALUES and has_map(kind.item_type, path[1:])
    if is_any_list(kind):
        return has_map(kind.value_type, path)
    is_there = types.is_struct(kind) and kind.get_field_index(path[0]) >= 0
    return is_there and has_map(kind.field(path[0]).type, path[1:])


def type_at(kind: pa.DataType, path: Path) -> pa.DataType:
    """That of a field, inside the lists that are around its structs."""
    if not path:
        return kind
    if is_any_list(kind := _as_pairs(kind) if types.is_map(kind) else kind):
        return _list_like(kind, type_at(kind.value_type, path))
    return type_at(kind.field(_field_index(kind, path[0])).type, path[1:])


def with_field(array: pa.Array, path: Path, values: pa.Array) -> pa.Array:
    """The array with other `values` in a field. They are nested as `type_at` says."""
    if not path:
        return values
    if types.is_map(kind := array.type):
        pairs = with_field(array.view(_as_pairs(kind)), path, values)
        return pairs.view(pa.map_(*pairs.type.value_type))
    if is_any_list(kind):
        lengths, elements = _opened(array, kind)
        elements = with_field(elements, path, lists.elements_of(values))
        return _closed(array, lengths, elements, _with_elements(kind, elements.type))
    fields, children = list(kind), [array.field(index) for index in range(kind.num_fields)]
    index = _field_index(kind, path[0])
    children[index] = _fit_for(fields[index], with_field(children[index], path[1:], values))
    fields[index] = fields[index].with_type(children[index].type)
    validity = lists.validity(lists.nulls_of(array))
    return pa.Array.from_buffers(pa.struct(fields), len(array), [validity], children=children)
