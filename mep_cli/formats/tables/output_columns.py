"""Which columns an output table has, and what goes into each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np

from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Layout, Result
from mep_cli.formats.tables.columns import Columns
from mep_cli.formats.tables.table import Batch, Field, Table
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note


@dataclass(frozen=True)
class Part:
    """A result, or what of it goes back to one of the columns that its origin was read from."""

    result: int
    position: int | None = None  # Among those columns.


@dataclass(frozen=True)
class Slot:
    """An output column."""

    name: str
    origin: int | None = None  # The input column that it carries or replaces.
    part: Part | None = None  # None if it is carried.


class OutputColumns:
    def __init__(self, layout: Layout, goes_by_name: bool = True) -> None:
        """Unlike delimited text, most formats need a name of its own for each column."""
        self.notes: list[Note] = []
        self.results = layout.results
        self.table = layout.file if isinstance(layout.file, Table) else None
        names = self.table.names if self.table else []
        self._slots = {column: Slot(name, column) for column, name in enumerate(names)}
        if goes_by_name and self.table and self.table.delimiter:
            self._give_distinct_names(self.table)
        self._fields: dict[Field, Part] = {}  # Those of carried columns that get results.
        added = [
            Slot(result.name, part=Part(index))
            for index, result in enumerate(layout.results)
            if not self._put_in_place(index, result)
        ]
        for slot in added:
            if any(slot.name == other.name for other in self._slots.values()):
                raise MepError(
                    f"{layout.file.name}: already has a column {slot.name!r}. "
                    "Give the results a new name, as in -o FILE:NAME, or output= in Python."
                )
        self.slots = [*self._slots.values(), *added]
        is_added = bool(added) and added[0].part == Part(0)
        self.main_name = added[0].name if is_added else layout.main.origin.keys[0]

    def _give_distinct_names(self, table: Table) -> None:
        for column in table.blank_columns:
            if column not in table.contents:
                del self._slots[column]
        taken, seen = set(table.names), set()
        for column, slot in self._slots.items():
            if slot.name in seen:
                name = next(n for i in count(1) if (n := f"{slot.name}.{i}") not in taken)
                taken.add(name)
                self._slots[column] = Slot(name, column)
                self.notes.append(Note(f"Another column called {slot.name!r} became {name!r}."))
            seen.add(slot.name)

    def _put_in_place(self, index: int, result: Result) -> bool:
        """False if the result needs a column of its own."""
        origin = result.origin
        if not ((result.replaces or result.drops_origin) and isinstance(origin, Columns)):
            return False
        if not result.is_like_origin:
            whole = [column for column in origin.columns if isinstance(column, int)]
            if result.replaces and len(origin.columns) == len(whole) == 1:
                self._slots[whole[0]] = Slot(origin.keys[0], whole[0], Part(index))
                return True
            for column in whole:
                del self._slots[column]
            return False
        for position, replaced in enumerate(origin.columns):
            if isinstance(replaced, Field):
                self._fields[replaced] = Part(index, position)
            else:
                self._slots[replaced] = replace(self._slots[replaced], part=Part(index, position))
        return True

    @cached_property
    def class_places(self) -> list[int]:
        """If the targets go back to one column for each class, the index of each one's slot."""
        origin = self.results[0].origin
        places = {
            slot.part.position: index
            for index, slot in enumerate(self.slots)
            if slot.part and slot.part.result == 0 and slot.part.position is not None
        }
        is_wide = not origin.is_joined and 1 < len(origin.keys) == len(places)
        return [places[position] for position in sorted(places)] if is_wide else []

    def origin_of(self, part: Part) -> Columns:
        """For a part that has a position."""
        origin = self.results[part.result].origin
        assert isinstance(origin, Columns)
        return origin

    def refuse_fields(self) -> None:
        """For an output in which the structs become text."""
        if self._fields:
            raise MepError(
                f"{self.results[0].origin.file.name}: in this format its structs become text, with "
                "the results inside. Keep the format, or add the results as a column with "
                "-o FILE:NAME."
            )

    def changed_names(self) -> list[str]:
        """Of the columns that hold results, or have a field that does."""
        with_fields = {field.column for field in self._fields}
        return [slot.name for slot in self.slots if slot.part or slot.origin in with_fields]

    def changed_fields(self) -> dict[Field, np.dtype]:
        return {field: self.results[part.result].dtype for field, part in self._fields.items()}

    def filled(self, blocks: Sequence[Block]) -> "Filled":
        return Filled(self, blocks, self._fields)


class Filled:
    """The output's columns for one block of each result."""

    def __init__(
        self, columns: OutputColumns, blocks: Sequence[Block], fields: dict[Field, Part]
    ) -> None:
        self._columns, self.blocks = columns, blocks
        self._by_column: dict[int, list[Block]] = {}
        self.batch: Batch = blocks[0].batch  # What the carried columns come from.
        for field, part in fields.items():
            self.batch = self.batch.with_field(field, self.block(part))

    def block(self, part: Part) -> Block:
        whole = self.blocks[part.result]
        if part.position is None:
            return whole
        if part.result not in self._by_column:
            self._by_column[part.result] = self._columns.origin_of(part).by_column(whole)
        return self._by_column[part.result][part.position]
