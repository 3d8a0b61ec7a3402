"""Lines of two tables are paired by position. If both have an id column, it should agree."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Array, File
from mep_cli.jobs.inputs.ids import are_equal
from mep_cli.jobs.inputs.lockstep import Step
from mep_cli.rules.names import is_id_name
from mep_cli.rules.notes import Note, warning

# The column of a pandas index that has no name: in CSV, in CSV that was saved twice, and in Arrow.
_INDEX_NAMES = ("", "Unnamed: 0", "__index_level_0__")


def _checksum(ids: np.ndarray) -> int:
    """The same in any order."""
    return sum(hash(str(value)) for value in ids.tolist())


def _with_nulls(block: Block) -> np.ndarray:
    """Its values, with None for a null, which each format fills in in its own way."""
    if block.missing is None:
        return block.values
    values = block.values.astype(object)
    values[block.missing] = None
    return values


@dataclass
class LineIds:
    """A column of the first array's table, and its like in another."""

    ours: Array
    theirs: Array
    is_index: bool

    @property
    def streams(self) -> dict[str, Array]:
        """To be read in step with the side inputs, under names that none of those has."""
        return {f"ours of {self.theirs.name}": self.ours, self.theirs.name: self.theirs}

    def compared(self, steps: Iterable[Step], notes: list[Note]) -> Iterator[Step]:
        """The steps, without the blocks of `streams`.

        An index that only counts its rows is often beside one that kept the ids of a larger table.
        So it is only held against an index that has the same numbers in another order.
        """
        seen, difference, only_counts, balance = 0, None, False, 0
        for step in steps:
            ours, theirs = (_with_nulls(step.sides.pop(name)) for name in self.streams)
            if not difference and not np.array_equal(ours, theirs):
                for at in np.flatnonzero(~are_equal(ours, theirs))[:1]:
                    row, pair = seen + int(at), (str(ours[at]), str(theirs[at]))
                    difference = self._warning(row, *pair)
                    only_counts = self.is_index and (str(row) in pair or str(row + 1) in pair)
            if only_counts:
                balance += _checksum(ours) - _checksum(theirs)
            seen += step.first.length
            yield step
        if difference and not balance:
            notes.append(difference)

    def _warning(self, row: int, ours: str, theirs: str) -> Note:
        here, there = (
            f"the index of {array.file.name}" if self.is_index else array.name
            for array in (self.ours, self.theirs)
        )
        return warning(
            f"row {row} has {ours[:60]!r} in {here}, but {theirs[:60]!r} in {there}. Rows are "
            "paired by position, so put both in the same order."
        )


def _index_name(table: File) -> str | None:
    names = (name for name in _INDEX_NAMES if name in table.names)
    return next(filter(table.has_spare_keys, names), None)


def _shared(table: File, other: File) -> LineIds | None:
    names = set(filter(is_id_name, table.names)).intersection(other.names)
    for name in sorted(names, key=lambda name: (len(name), name)):
        if table.has_spare_keys(name) and other.has_spare_keys(name):
            return LineIds(table.select(name, "keys", ()), other.select(name, "keys", ()), False)
    ours, theirs = _index_name(table), _index_name(other)
    if ours is None or theirs is None:
        return None
    return LineIds(table.select(ours, "keys", ()), other.select(theirs, "keys", ()), True)


def find_line_ids(first: Array, streamed: Mapping[str, Array]) -> list[LineIds]:
    others = dict.fromkeys(side.file for side in streamed.values() if side.file is not first.file)
    return [found for other in others if (found := _shared(first.file, other))]
