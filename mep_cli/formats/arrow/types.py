"""Questions about Arrow types, and new types made from old ones."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from mep_cli.rules.dtypes import FLOAT32, FLOAT64, is_bfloat16
from mep_cli.rules.marks import Shape

_LIST_IDS = {
    make(pa.null()).id for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
} | {pa.list_(pa.null(), 1).id}


def storage_of(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    return kind.id in _LIST_IDS


def is_text(kind: pa.DataType) -> bool:
    tests = types.is_string, types.is_large_string, types.is_string_view
    return any(test(kind) for test in (*tests, types.is_binary, types.is_large_binary))


def leaf_of(kind: pa.DataType) -> pa.DataType:
    kind = storage_of(kind)
    return leaf_of(kind.value_type) if is_list(kind) or types.is_dictionary(kind) else kind


def has_dictionary(kind: pa.DataType) -> bool:
    kind = storage_of(kind)
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return types.is_dictionary(kind) or any(map(has_dictionary, inner))


def without_views(kind: pa.DataType) -> pa.DataType:
    """polars writes strings as views, which much of pyarrow cannot take inside another type."""
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return pa.large_string() if types.is_string_view(kind) else pa.large_binary()
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if is_list(kind) and (inner := without_views(kind.value_type)) != kind.value_type:
        return with_values(kind, inner)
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


def stored_leaf(dtype: np.dtype) -> pa.DataType:
    """The type that holds values of `dtype`. Arrow has no bfloat16, but float32 holds it all."""
    if dtype.kind in "OU":
        return pa.string()
    return pa.from_numpy_dtype(FLOAT32 if is_bfloat16(dtype) else dtype)


def nested_type(inner: Shape, leaf: pa.DataType) -> pa.DataType:
    for size in reversed(inner):
        leaf = pa.list_(leaf) if size is None else pa.list_(leaf, size)
    return leaf


def with_leaf(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    return with_values(kind, with_leaf(kind.value_type, leaf)) if is_list(kind) else leaf


def with_values(kind: pa.DataType, values: pa.DataType) -> pa.DataType:
    field = kind.value_field.with_type(values)
    if types.is_fixed_size_list(kind):
        return pa.list_(field, kind.list_size)
    large = types.is_large_list(kind) or types.is_large_list_view(kind)
    return pa.large_list(field) if large else pa.list_(field)
