"""Gathers all the embeddings that a head is fitted on or mended with, and their labels."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mep_cli.files.scratch import Spool
from mep_cli.rows import values
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.keys import key_hashes
from mep_cli.rows.read import Aligned
from mep_cli.rows.sides import Sides
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import FLOAT32
from mep_cli.rules.errors import MepError
from mep_cli.rules.heads import check_finite

_MOST_HELD = 2**27  # Bytes of embeddings. If there are more, they are mapped from TMPDIR.


class Embedded(NamedTuple):
    """One batch."""

    aligned: Aligned
    vectors: Lists  # In float32.
    marks: Lists | None  # The labels or the queries' ids as they are stored, or the mask.
    weights: np.ndarray
    keys: np.ndarray | None  # Their hashes.


def _weights(given: Lists, name: str) -> np.ndarray:
    for at in np.flatnonzero(~((given.values >= 0) & (given.values < np.inf)))[:1]:
        shown = "NaN or null" if np.isnan(weight := given.values[at]) else f"{weight:g}"
        raise MepError(
            f"{name}: the weight of {given.row_of(at)} is {shown}. Give a finite number of 0 or "
            "more, where 0 skips the row."
        )
    return given.values


def _keys(given: Lists, name: str, weights: np.ndarray) -> np.ndarray:
    """A row without a key may belong with any other, and so could flatter the head."""
    keys = given.values
    is_null = (keys != keys) | (False if given.missing is None else given.missing)
    is_null |= keys == "" if keys.dtype.kind in "OU" else False
    for at in np.flatnonzero(is_null & (weights > 0))[:1]:
        raise MepError(f"{name}: {given.row_of(at)} has no key. Give it one, or leave it out.")
    return key_hashes(keys)


def read_vectors(inputs: Inputs, folded: Iterable[Aligned]) -> Iterator[Embedded]:
    sides, first_row, uses = Sides(inputs, FLOAT32), 0, inputs.by_use
    use = next((use for use in ("labels", "mask") if use in uses), None)
    for batch in folded:
        stored = sides.stored(batch, "first", first_row)
        marks = sides.stored(batch, use, first_row) if use else None
        if marks and use == "mask":
            marks = values.as_mask(marks, inputs.terms(use))
        if "query_ids" in uses:
            marks = sides.checked(batch, "query_ids", stored)
        weights, keys = np.ones(len(stored)), None
        if "weights" in uses:
            weights = _weights(sides.checked(batch, "weights", stored), uses["weights"].name)
        if "split_by" in uses:
            keys = _keys(sides.checked(batch, "split_by", stored), uses["split_by"].name, weights)
        vectors = values.as_floats(stored, FLOAT32, inputs.integers)
        yield Embedded(batch, vectors, marks, weights, keys)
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
