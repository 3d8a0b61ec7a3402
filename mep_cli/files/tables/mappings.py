"""Batches that are mappings from names to columns, as `datasets.map` gives them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.rules.dtypes import FLOAT32, is_bfloat16
from mep_cli.rules.errors import MepError


def _may_be_meant(key: str, names: Iterable[str]) -> bool:
    parts = [part for name in names for part in (name, *name.split(","))]
    patterns = [pattern for part in parts for pattern in (part, part.split(".")[0])]
    is_named = any(part == key or part.startswith(f"{key}.") for part in parts)
    return is_named or any(fnmatchcase(key, pattern) for pattern in patterns)


def _is_array(column: Any) -> bool:
    """Of NumPy, PyTorch or JAX, and not one of objects."""
    return hasattr(column, "__array__") and str(getattr(column, "dtype", "object")) != "object"


def _plain(value: Any) -> Any:
    """As Arrow takes it: lists and dicts of values, or of NumPy arrays that have one axis."""
    if hasattr(value, "__array__"):
        value = np.asarray(value)
        if value.ndim <= 1 and not value.dtype.hasobject:
            return value[()]
        value = list(value) if value.ndim else value.item()
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], float | int | str):
        return list(map(_plain, value))
    return value


def stored_table(batch: Mapping[str, Any]) -> pa.Table | None:
    """What a lazy batch of `datasets` reads from. Results are cast back to its types."""
    table = getattr(batch, "pa_table", None)
    return table if isinstance(table, pa.Table) else None


def shows_types(batch: Mapping[str, Any], scores: str) -> bool:
    """Whether the scores are Arrow's. Lists and arrays may have been widened on the way."""
    columns = (batch[key] for key in batch if isinstance(key, str) and _may_be_meant(key, [scores]))
    return all(isinstance(column, pa.Array | pa.ChunkedArray) for column in columns)


def _as_arrow(batch: Mapping[str, Any], key: str) -> pa.Array | pa.ChunkedArray:
    stored = stored_table(batch)
    if stored is not None and key in getattr(batch, "keys_to_format", ()):  # It is untouched.
        return stored[key]
    column = batch[key]
    try:
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return column
        if not _is_array(column):
            return pa.array(list(map(_plain, column)))
        values = np.asarray(column)
        values = values.astype(FLOAT32) if is_bfloat16(values.dtype) else values
        return lists.from_dense(values.astype(object) if values.dtype.kind in "US" else values)
    except (ValueError, TypeError, RuntimeError, pa.ArrowException) as error:
        raise MepError(
            f"batch: column {key!r} cannot be read ({error}). Give lists or NumPy arrays."
        ) from None


def named_columns(batch: Mapping[str, Any], names: Iterable[str]) -> pa.Table:
    """A table of the columns that `names` may mean. The others, such as images, are not touched."""
    names = list(names)
    columns = {
        key: _as_arrow(batch, key)
        for key in batch
        if isinstance(key, str) and _may_be_meant(key, names)
    }
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise MepError(f"batch: its columns differ in length ({lengths}). Give each as many items.")
    rows = next(iter(lengths.values()), 0)
    # The rest are there by name, for messages and so that no result takes a name that is in use.
    every = {key: columns.get(key, pa.nulls(rows)) for key in batch if isinstance(key, str)}
    noted = {} if (stored := stored_table(batch)) is None else stored.schema.metadata or {}
    return pa.table(every, metadata={k: v for k, v in noted.items() if k == b"huggingface"})


def _as_given(column: pa.ChunkedArray, like: Any) -> Any:
    if isinstance(like, pa.Array | pa.ChunkedArray):
        return column
    if _is_array(like):
        array, shape = column.combine_chunks(), [len(column)]
        while lists.is_list(array.type) and len(widths := np.unique(lists.lengths_of(array))) < 2:
            shape.append(getattr(array.type, "list_size", widths.max(initial=0)))
            array = lists.elements_of(array)
        if not pa.types.is_nested(array.type):
            return lists.to_numpy(array).reshape(shape).copy()
    return column.to_pylist()


def with_columns(
    batch: Mapping[str, Any], table: pa.Table, changed: Iterable[str], scores: str
) -> dict[str, Any]:
    """A dict with the table's columns: the batch's own, but for the `changed` ones.

    Those are NumPy arrays if the first column of `scores` is an array, and else lists.
    """
    result = {key: batch[key] for key in batch if not isinstance(key, str)}
    changed = set(changed)
    like = next(
        batch[key] for key in batch if isinstance(key, str) and _may_be_meant(key, [scores])
    )
    for name in table.column_names:
        result[name] = _as_given(table[name], like) if name in changed else batch[name]
    return result
