"""Gathers all the embeddings that a head is fitted on or mended with, and their labels."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

import numpy as np

from mep_cli.files.scratch import Spool
from mep_cli.rows import values
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.read import Aligned
from mep_cli.rows.sides import Sides
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import FLOAT32
from mep_cli.rules.errors import MepError
from mep_cli.rules.heads import check_finite

_MOST_HELD = 2**27  # Bytes of embeddings. If there are more, they are mapped from TMPDIR.


def read_vectors(inputs: Inputs, folded: Iterable[Aligned]) -> Iterator[tuple[Lists, Lists | None]]:
    """Each batch's embeddings in float32, and any labels as they are stored, or its mask."""
    sides, first_row = Sides(inputs, FLOAT32), 0
    use = next((use for use in ("labels", "mask") if use in inputs.by_use), None)
    for batch in folded:
        stored = sides.stored(batch, "first", first_row)
        marks = sides.stored(batch, use, first_row) if use else None
        if marks and use == "mask":
            marks = values.as_mask(marks, inputs.terms(use))
        yield values.as_floats(stored, FLOAT32, inputs.integers), marks
        first_row += len(stored)


class Vectors:
    """A float32 matrix that grows at its end."""

    def __init__(self, width: int | None = None, of_width: str = "") -> None:
        """`of_width` names what has that width."""
        self.width, self._of_width = width, of_width
        self._held = bytearray()
        self._spool: Spool | None = None
        self._count = 0
        self._parts: list[tuple[int, str, np.ndarray]] = []  # Each one's start, name and rows.

    def __len__(self) -> int:
        return self._count

    def add(self, given: Lists, name: str, rows: np.ndarray) -> None:
        """Those `rows` of a batch."""
        if not len(rows):
            return
        numbers = given.first_row + rows
        given = given if len(rows) == len(given) else given.of_rows(rows)
        if self.width is None:
            self.width, self._of_width = int(given.lengths[0]), f"row {numbers[0]} of {name}"
        for at in np.flatnonzero((given.lengths != self.width) | (given.lengths == 0))[:1]:
            problem = "is null or empty. Mend or remove that row."
            if count := given.lengths[at]:
                problem = (
                    f"has {count} numbers, but {self._of_width} has {self.width}. Give embeddings "
                    "of one model."
                )
            raise MepError(f"{name}: row {numbers[at]} {problem}")
        matrix = np.ascontiguousarray(given.padded())
        check_finite(matrix, name, numbers)
        self._parts.append((self._count, name, numbers))
        self._count += len(rows)
        self._held += matrix.data
        if self._spool or len(self._held) > _MOST_HELD:
            self._spool = self._spool or Spool(name)
            self._spool.write(self._held)
            self._held.clear()

    def whole(self) -> np.ndarray:
        """Once, when all have been added."""
        memory = self._spool.mapped() if self._spool else self._held
        return np.frombuffer(memory, FLOAT32).reshape(self._count, self.width or 0)

    def origin_of(self, row: int) -> tuple[str, int]:
        """The input that it came from, and its number there."""
        start, name, numbers = self._parts[bisect_right(self._parts, row, key=lambda p: p[0]) - 1]
        return name, int(numbers[row - start])
