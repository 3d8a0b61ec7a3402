"""What all tables share: choosing columns, and reading several arrays in one pass."""

import re
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa

from mep_cli.formats.blocks import Block
from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Array, File, ReadPlan
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape
from mep_cli.rules.notes import warning
from mep_cli.storage.reader import ByteReader

Kind = Literal["float", "int", "bool", "list", "text", "index", "other"]

_SCALARS: dict[Content, tuple[Kind, ...]] = {
    "scores": ("float", "int"),
    "mask": ("float", "int", "bool"),
    "labels": ("float", "int"),
    "groups": ("float", "int", "text"),
}


class Batch(Protocol):
    """Some items of a table, with all the columns that are read."""

    def block(self, columns: Sequence[int], content: Content) -> Block: ...

    def carried(self, column: int) -> pa.Array:
        """A column as `Table.carried_field` describes it."""


class Table(File):
    is_table = True
    names: list[str]
    rows: int | None = None
    has_header = True  # Whether the names are the file's own, and not just positions.

    def __init__(self, reader: ByteReader) -> None:
        super().__init__(reader)
        self.contents: dict[int, Content] = {}  # The columns that arrays read.
        self._queues: list[deque[Batch]] = []
        self._batches: Iterator[Batch] | None = None

    @abstractmethod
    def kind(self, column: int) -> Kind: ...

    def is_scalar(self, column: int) -> bool:
        return self.kind(column) != "list"

    @abstractmethod
    def describe(self, columns: Sequence[int], content: Content) -> tuple[np.dtype, Shape]:
        """The dtype of the array that the columns make, and the shape of one item."""

    @abstractmethod
    def batches(self, plan: ReadPlan) -> Iterator[Batch]: ...

    @abstractmethod
    def carried_field(self, column: int) -> pa.Field: ...

    def schema_metadata(self) -> dict[bytes, bytes]:
        return {}

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            positions.setdefault(name, []).append(column)
        return positions

    def _named(self, name: str) -> list[int]:
        columns: list[int] = []
        for part in [name] if name in self._positions else name.split(","):
            found = self._positions.get(part)
            if found and len(found) > 1:
                raise MepError(f"{self.name}: two columns are called {part!r}. Rename one.")
            found = found or [
                i for i, n in enumerate(self.names) if fnmatchcase(n, part) and not self.is_index(i)
            ]
            if not found:
                raise MepError(
                    f"{self.name}: has no column {part!r}. Use one of:  "
                    f"{self.arguments(self.names)}{'' if self.has_header else self.count_hint}"
                )
            columns += found
        if len(set(columns)) < len(columns):
            raise MepError(f"{self.name}: {name!r} names a column twice. Name each once.")
        return columns

    def is_index(self, column: int) -> bool:
        return self.kind(column) == "index"

    def _spelling(self, columns: Sequence[int]) -> str:
        """A short `:NAME` for the columns."""
        names = [self.names[column] for column in columns]
        if len(names) > 3:
            for pattern in (re.sub(r"\d+$", "", names[0]) + "*", "[0-9]*"):
                if [n for n in self.names if fnmatchcase(n, pattern)] == names:
                    return pattern
        return ",".join(names if len(names) <= 40 else [*names[:3], "...", names[-1]])

    def _only_candidate(self, content: Content, taken: Collection[str]) -> list[int]:
        kinds = {i: self.kind(i) for i, name in enumerate(self.names) if name not in taken}
        lists = [[i] for i, kind in kinds.items() if kind == "list"]
        scalars = [i for i, kind in kinds.items() if kind in _SCALARS[content]]
        floats = [i for i in scalars if kinds[i] == "float"]
        why = ""
        if content == "groups" or (content == "labels" and self.has_header):
            candidates = lists + [[i] for i in scalars]
        elif lists:
            wide = floats if content == "scores" else [i for i in scalars if kinds[i] == "bool"]
            candidates = [*lists, wide] if len(wide) > 1 else lists
        elif content == "scores" and 0 < len(floats) < len(scalars):
            whole = next(self.names[i] for i in scalars if kinds[i] == "int")
            why = f": column {whole!r} holds integers, so it may be an id"
            candidates = [floats, scalars] if len(floats) > 1 else [scalars]
        else:
            candidates = [scalars] if scalars else []
        if not candidates:
            raise self.nothing_for(content)
        if len(candidates) > 1 or why:
            raise self.ambiguous(content, [self._spelling(columns) for columns in candidates], why)
        return candidates[0]

    def nothing_for(self, content: Content) -> MepError:
        return MepError(
            f"{self.name}: has no column of numbers left for the {content} (it has "
            f"{', '.join(map(repr, self.names[:12]))}). Check the file, or convert the column."
        )

    def select(self, name: str | None, content: Content, taken: Collection[str]) -> Array:
        columns = self._only_candidate(content, taken) if name is None else self._named(name)
        if len(columns) > 1:
            for column in columns:
                if not self.is_scalar(column):
                    raise self.ambiguous(
                        content, [self.names[c] for c in columns], ": one is a list"
                    )
            self._note_order(columns, name)
        array = Columns(self, columns, content)
        if content == "scores" and len(array.shape) == 1:
            raise MepError(
                f"{array.name}: one column of single numbers is not a score matrix. Name a list "
                "column, or one column for each class (FILE:a,b,c or 'FILE:p_*')."
            )
        reused = [self.names[c] for c in columns if c in self.contents and content != "groups"]
        if reused and {content, self.contents[self.names.index(reused[0])]} != {"scores"}:
            raise MepError(
                f"{self.name}: column {reused[0]!r} is named for two uses. Name it once."
            )
        self.contents.update(dict.fromkeys(columns, content))
        return array

    def _note_order(self, columns: Sequence[int], name: str | None) -> None:
        found = [re.fullmatch(r"\D*(\d{1,18})", self.names[column]) for column in columns]
        numbers = [int(match[1]) for match in found if match]
        listed = name is not None and "," in name
        if len(numbers) == len(columns) and not listed:
            for (i, a), (j, b) in pairwise(zip(columns, numbers, strict=True)):
                if a > b:
                    self.notes.append(
                        warning(
                            f"{self.name}: columns are classes in file order, where "
                            f"{self.names[i]!r} comes before {self.names[j]!r}. "
                            "List them (FILE:a,b,c) for another order."
                        )
                    )
                    return

    def subscribe(self) -> deque[Batch]:
        self._queues.append(deque())
        return self._queues[-1]

    def advance(self, plan: ReadPlan) -> bool:
        """Hand the next batch to every array, if there is one."""
        self._batches = self._batches or self.batches(plan)
        batch = next(self._batches, None)
        if batch is not None:
            for queue in self._queues:
                queue.append(batch)
        return batch is not None


class Columns(Array):
    """One column, or one column for each class."""

    file: Table

    def __init__(self, table: Table, columns: Sequence[int], content: Content) -> None:
        self.file, self.columns, self._content = table, list(columns), content
        self.keys = tuple(table.names[column] for column in columns)
        shown = self.keys if len(columns) <= 4 else (self.keys[0], "...", self.keys[-1])
        self.name = f"{table.name}:{','.join(shown)}" if table.has_header else table.name
        self.dtype, inner = table.describe(columns, content)
        self.shape = (table.rows, *inner)
        self._queue = table.subscribe()

    def blocks(self, plan: ReadPlan) -> Iterator[Block]:
        while self._queue or self.file.advance(plan):
            batch = self._queue.popleft()
            yield replace(batch.block(self.columns, self._content), batch=batch)
