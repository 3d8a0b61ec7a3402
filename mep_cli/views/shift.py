"""`--shift`: each position of a sequence gets the label of a later one."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.columns import Columns
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists
from mep_cli.rules.marks import Shape
from mep_cli.rules.spelling import Spelling
from mep_cli.views.view import View


class Shift(View):
    def __init__(
        self, shift: int, scores: Shape, where: Columns | None, spelling: Spelling
    ) -> None:
        """`where` is given if it has one value for each row. A row then needs its label's too."""
        self._shift, self._where = shift, where
        self._uses = ["labels", *["where"] * bool(where)]
        # Arrays may come row by row, and then their sequences follow each other.
        self._length = scores[-2] if len(scores) > 2 else None
        self.goes_on = f"a sequence of {spelling.option('shift')}" if len(scores) == 2 else None
        self.says = f"Each position gets the label that is {shift} later"

    def fold(self, batches: Iterator[Aligned]) -> Iterator[Aligned]:
        waiting: deque[Aligned] = deque()  # Until the lines that they need have come.
        first_row = ahead = 0
        for batch in chain(batches, [None]):
            if batch and (outer := lists.depth_of(batch.values.column("first").type) - 1):
                yield batch.with_values(
                    {use: self._in_lines(batch, use, outer) for use in self._uses}
                )
                continue
            if batch:
                waiting.append(batch)
                ahead += batch.values.num_rows
            while waiting and (not batch or ahead - waiting[0].values.num_rows >= self._shift):
                count = waiting[0].values.num_rows
                new = {use: self._across_lines(waiting, use, first_row) for use in self._uses}
                yield waiting.popleft().with_values(new)
                first_row, ahead = first_row + count, ahead - count

    def _in_lines(self, batch: Aligned, use: str, outer: int) -> pa.Array:
        array = batch.values.column(use)
        sequences = lists.leaves_of(array, outer - 1)
        lengths = lists.lengths_of(sequences)
        ends = lists.offsets_of(lengths)[1:].repeat(lengths)
        return lists.nested_like(
            array, self._shifted(use, lists.elements_of(sequences), ends), outer
        )

    def _across_lines(self, waiting: Sequence[Aligned], use: str, first_row: int) -> pa.Array:
        rows = pa.concat_arrays([batch.values.column(use) for batch in waiting])
        numbers = np.arange(waiting[0].values.num_rows)
        ends = np.full(len(numbers), len(rows))
        if self._length:
            ends = np.minimum(ends, numbers + self._length - (first_row + numbers) % self._length)
        return self._shifted(use, rows, ends)

    def _shifted(self, use: str, rows: pa.Array, ends: np.ndarray) -> pa.Array:
        """For as many of the rows as there are `ends`, which are those of their sequences."""
        later = np.arange(len(ends)) + self._shift
        has_none = later >= ends
        later[has_none] = 0
        if use == "labels" or not self._where:
            return lists.taken(rows, later, has_none)
        flags = Lists.of(rows, self._where.dtype)
        if flags.width != 1:  # That is refused when the rows are checked.
            return rows.slice(0, len(ends))
        own, nulls = flags.values[: len(ends)].copy(), flags.missing
        own[(own == 1) & (has_none | (flags.values[later] == 0))] = 0
        return lists.from_numpy(own, None if nulls is None else nulls[: len(ends)])
