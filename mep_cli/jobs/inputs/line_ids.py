"""Lines of two tables are paired by position. If both have an id column, it should agree."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mep_cli.formats.interface import Array, File
from mep_cli.jobs.inputs.ids import are_equal
from mep_cli.jobs.inputs.lockstep import Step
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note, warning

_ID_NAME = re.compile(
    r"(?i:(.*[_ .-])?(id|uid|uuid|guid|qid|key|name|file|filename|path))|.*[a-z]I[dD]"
)


@dataclass
class LineIds:
    """A column of the first array's table, and the one of that name in another."""

    ours: Array
    theirs: Array

    @property
    def streams(self) -> dict[str, Array]:
        """To be read in step with the side inputs, under names that none of those has."""
        return {f"ours of {self.theirs.name}": self.ours, self.theirs.name: self.theirs}

    def compared(self, steps: Iterable[Step], notes: list[Note]) -> Iterator[Step]:
        """The steps, without the blocks of `streams`."""
        seen, agree = 0, True
        for step in steps:
            ours, theirs = (step.sides.pop(name).values for name in self.streams)
            if agree and not np.array_equal(ours, theirs):
                for row in np.flatnonzero(~are_equal(ours, theirs))[:1]:
                    notes.append(self._warning(seen + int(row), str(ours[row]), str(theirs[row])))
                    agree = False
            seen += step.first.length
            yield step

    def _warning(self, row: int, ours: str, theirs: str) -> Note:
        return warning(
            f"row {row} has {ours[:60]!r} in {self.ours.name}, but {theirs[:60]!r} in "
            f"{self.theirs.name}. Rows are paired by position, so put both in the same order."
        )


def _shared(table: File, other: File) -> LineIds | None:
    names = set(filter(_ID_NAME.fullmatch, table.names)).intersection(other.names)
    for name in sorted(names, key=lambda name: (len(name), name)):
        if table.has_spare_keys(name) and other.has_spare_keys(name):
            with suppress(MepError):
                return LineIds(table.select(name, "keys", ()), other.select(name, "keys", ()))
    return None


def find_line_ids(first: Array, streamed: Mapping[str, Array]) -> list[LineIds]:
    others = dict.fromkeys(side.file for side in streamed.values() if side.file is not first.file)
    return [found for other in others if (found := _shared(first.file, other))]
