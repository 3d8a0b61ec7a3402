"""Reads and replaces a field of the structs in an Arrow array, at any depth of lists."""

from collections.abc import Iterator

import pyarrow as pa

from mep_cli.formats.arrow.types import is_list, with_values
from mep_cli.formats.arrow.values import unwrap, wrap

Path = tuple[str, ...]


def paths_in(kind: pa.DataType) -> Iterator[Path]:
    """Of the fields that hold no struct themselves."""
    if is_list(kind):
        yield from paths_in(kind.value_type)
    elif pa.types.is_struct(kind):
        for field in kind:
            for rest in list(paths_in(field.type)) or [()]:
                yield (field.name, *rest)


def _lists_of(kind: pa.DataType, values: pa.DataType) -> pa.DataType:
    """Lists like `kind`, whose values may be null, as those of a null struct are."""
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(values, kind.list_size)
    return pa.large_list(values) if pa.types.is_large_list(kind) else pa.list_(values)


def picked_type(kind: pa.DataType, path: Path) -> pa.DataType:
    """That of the field, inside the lists that are around its structs."""
    if not path:
        return kind
    if is_list(kind):
        return _lists_of(kind, picked_type(kind.value_type, path))
    return picked_type(kind.field(path[0]).type, path[1:])


def pick(array: pa.Array, path: Path) -> pa.Array:
    if not path:
        return array
    if is_list(array.type):
        axis, elements = unwrap(array)
        return wrap(axis, pick(elements, path), picked_type(array.type, path))
    return pick(array.flatten()[array.type.get_field_index(path[0])], path[1:])


def replaced_type(kind: pa.DataType, path: Path, picked: pa.DataType) -> pa.DataType:
    if not path:
        return picked
    if is_list(kind):
        return with_values(kind, replaced_type(kind.value_type, path, picked.value_type))
    return pa.struct(
        field.with_type(replaced_type(field.type, path[1:], picked))
        if field.name == path[0]
        else field
        for field in kind
    )


def replace_field(array: pa.Array, path: Path, picked: pa.Array) -> pa.Array:
    """`array`, such that `pick` would give `picked`."""
    if not path:
        return picked
    kind = replaced_type(array.type, path, picked.type)
    if is_list(array.type):
        axis, elements = unwrap(array)
        return wrap(axis, replace_field(elements, path, unwrap(picked)[1]), kind)
    children = [array.field(index) for index in range(kind.num_fields)]
    index = kind.get_field_index(path[0])
    child = replace_field(children[index], path[1:], picked)
    if child.null_count and not kind.field(index).nullable:  # They lie under null structs.
        child = child.fill_null(pa.scalar([] if is_list(child.type) else 0).cast(child.type))
    children[index] = child
    return pa.StructArray.from_arrays(
        children, fields=list(kind), mask=array.is_null() if array.null_count else None
    )
