"""pandas, Hugging Face and Spark note each column's type, and would cast ours back to it."""

import json
from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa

from mep_cli.files.tables.typed import is_any_list, storage_of

_SPARK_TYPES = {
    "float": "float",
    "double": "double",
    "int8": "byte",
    "int16": "short",
    "int32": "integer",
    "int64": "long",
    "string": "string",
}


def _for_pandas(notes: Any, changed: Collection[str], schema: pa.Schema) -> None:
    described = {column.get("field_name") for column in notes["columns"]}
    notes["columns"] = [c for c in notes["columns"] if c.get("field_name") not in changed]
    if any(name in changed and name not in described for name in schema.names):
        notes["column_indexes"] = []  # A new name need not be an integer, as the old ones may be.


def _for_hugging_face(notes: Any, changed: Collection[str], schema: pa.Schema) -> None:
    """It infers the features that are left out. A fingerprint would lead to stale caches."""
    notes.pop("fingerprint", None)
    features = notes["info"]["features"]
    notes["info"]["features"] = {name: f for name, f in features.items() if name not in changed}


def _spark_type(kind: pa.DataType) -> Any:
    if is_any_list(kind := storage_of(kind)):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    return _SPARK_TYPES[str(kind)]


def _for_spark(notes: Any, changed: Collection[str], schema: pa.Schema) -> None:
    """It needs every column. Only this note tells it that a timestamp is an instant."""
    before = {field["name"]: field for field in notes["fields"]}
    notes["fields"] = [
        {"name": field.name, "type": _spark_type(field.type), "nullable": True, "metadata": {}}
        if field.name in changed
        else before[field.name]
        for field in schema
    ]


_UPDATES: dict[bytes, Callable[[Any, Collection[str], pa.Schema], None]] = {
    b"pandas": _for_pandas,
    b"huggingface": _for_hugging_face,
    b"org.apache.spark.sql.parquet.row.metadata": _for_spark,
}


def with_notes_updated(schema: pa.Schema, before: pa.Schema) -> pa.Schema:
    """A note that cannot be brought up to date is dropped."""
    old, new = (dict(zip(s.names, s.types, strict=True)) for s in (before, schema))
    changed = {name for name in old | new if old.get(name) != new.get(name)}
    metadata = dict(schema.metadata)
    for key in _UPDATES.keys() & metadata.keys():
        if not changed and b"fingerprint" not in metadata[key]:
            continue
        try:
            notes = json.loads(metadata[key])
            _UPDATES[key](notes, changed, schema)
            metadata[key] = json.dumps(notes).encode()
        except (KeyError, ValueError, TypeError, AttributeError):
            del metadata[key]
    return schema.with_metadata(metadata)
