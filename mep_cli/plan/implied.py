"""Columns that a file implies and does not store: by its path, or as a range of pandas'."""

import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from mep_cli.files import lists, paths
from mep_cli.files.columns import Columns, has, select
from mep_cli.files.file import File
from mep_cli.files.roles import Role
from mep_cli.plan.sources import Location

NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL")


def values_in(path: str) -> dict[str, str]:
    """As 0 is that of label in label=0/part-0.parquet."""
    folders = (folder.partition("=") for folder in path.split(os.sep)[:-1])
    return {unquote(key): unquote(value) for key, equals, value in folders if equals}


def value_in_path(source: Location, name: str) -> str | None:
    if name in source.partition:
        return source.partition[name].cast(pa.string()).as_py() or "NULL"
    return values_in(paths.absolute(source.path)).get(name) if source.path else None


class _Implied(Columns):
    is_joined, is_array, if_unproven = False, False, None

    def __init__(self, file: File, name: str, dtype: np.dtype, role: Role) -> None:
        self.file, self.name, self.keys = file, f"{file.name}:{name}", (name,)
        self.dtype, self.shape, self.role, self.columns = dtype, (None,), role, []

    @property
    def places(self) -> list[int]:
        return []


class PathColumn(_Implied):
    """A column that is only in a file's path. It has its one value for each line."""

    def __init__(self, file: File, name: str, text: str, role: Role) -> None:
        self.value = np.array(text, object)
        if text in NO_VALUE:
            self.value = np.array(np.nan)
        elif re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
            self.value = np.array(int(text))
        elif re.fullmatch(r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?", text):
            self.value = np.array(float(text))
        elif role == "mask" and text.lower() in ("true", "false"):
            self.value = np.array(text.lower() == "true")
        super().__init__(file, name, self.value.dtype, role)

    def values(self, batch: pa.RecordBatch, held: Sequence[int]) -> pa.Array:
        values = np.full(batch.num_rows, self.value, self.dtype)
        return lists.from_numpy(values, values != values if self.value != self.value else None)


def ranges_of(file: File) -> dict[str, range]:
    """pandas keeps an index of evenly spaced integers in the metadata.

    This leaves out a fresh index, and one that a filter has left with another length.
    """
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        (index,) = json.loads(file.metadata["pandas"])["index_columns"]
        name, numbers = index["name"], range(index["start"], index["stop"], index["step"])
        is_fresh = name is None and numbers == range(len(numbers))
        name = "__index_level_0__" if name is None else str(name)
        if not is_fresh and name not in file.names and file.lines in (None, len(numbers)):
            return {name: numbers}
    return {}


class _RangeColumn(_Implied):
    def __init__(self, file: File, name: str, numbers: range, role: Role) -> None:
        super().__init__(file, name, np.dtype(np.int64), role)
        self._next, self._step = numbers.start, numbers.step

    def values(self, batch: pa.RecordBatch, held: Sequence[int]) -> pa.Array:
        first, self._next = self._next, self._next + self._step * batch.num_rows
        return lists.from_numpy(np.arange(first, self._next, self._step))


def find(file: File, source: Location, role: Role, taken: Collection[str] = ()) -> Columns:
    """As `select`, which knows only the columns that are stored."""
    if (name := source.name) and role != "scores" and not has(file, name):
        if name in (ranges := ranges_of(file)):
            return _RangeColumn(file, name, ranges[name], role)
        if (value := value_in_path(source, name)) is not None:
            return PathColumn(file, name, value, role)
    return select(file, name, role, taken)


def constants_of(source: Location, file: File) -> dict[str, pa.Scalar]:
    """The columns of one value that only its table's log has. An output carries them too."""
    return {name: value for name, value in source.partition.items() if name not in file.names}


def can_find(file: File, source: Location, name: str) -> bool:
    return has(file, name) or name in ranges_of(file) or value_in_path(source, name) is not None
