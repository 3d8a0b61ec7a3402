"""Reads a command's arrays as chunks of rows whose side inputs are checked."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import ReadPlan
from mep_cli.jobs.inputs import values
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.groups import Groups
from mep_cli.jobs.inputs.labels import Labels
from mep_cli.jobs.inputs.lengths import Lengths
from mep_cli.jobs.inputs.lockstep import read_in_step, read_whole
from mep_cli.jobs.inputs.matrices import Aligned, Matrix, cut
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.rules import marks
from mep_cli.rules.limits import check_classes


@dataclass(frozen=True)
class Chunk:
    first_row: int
    block: Block  # The first array's values, in the dtype of the targets.
    matrices: list[Matrix]

    @property
    def rows(self) -> int:
        return self.block.axes[-1].count

    def is_null(self, row: int) -> bool:
        null = self.block.axes[-1].null
        return null is not None and bool(null[row])


class Chunks:
    """Iterate once. The first array is cast to `dtype`, and other scores to `side_dtype`."""

    def __init__(
        self, arrays: Arrays, plan: ReadPlan, dtype: np.dtype, side_dtype: np.dtype | None = None
    ) -> None:
        self._arrays, self._plan = arrays, plan
        self._dtype, self._side_dtype = dtype, side_dtype or dtype
        self._first_row = 0
        self._usual_width = arrays.first.shape[-1]
        self._is_ragged = False
        self._streamed = streamed = dict(arrays.sides)  # Less those that are read whole.
        self._common = {
            name: values.as_mask(read_whole(streamed.pop(name), plan), arrays.terms(name), 0).values
            for name in arrays.common
        }
        self._labels = Labels(arrays.terms("labels")) if "labels" in streamed else None
        self._groups = None
        if "groups" in streamed:
            columns = streamed.pop("column_groups", None)
            self._groups = Groups(streamed["groups"], columns, arrays.first.shape, plan)
            if self._groups.is_square:
                del streamed["groups"]

    @property
    def classes(self) -> int | None:
        """The length of the rows so far, unless it varies."""
        return None if self._is_ragged else self._usual_width

    def __iter__(self) -> Iterator[Chunk]:
        first = self._arrays.first
        for block, sides in read_in_step(first, self._streamed, self._plan):
            scores = values.as_floats(block, self._dtype)
            rows = scores.axes[-1]
            if not isinstance(rows.sizes, int):
                check_classes(int(rows.sizes.max(initial=0)), first.name)
            self._usual_width = self._usual_width or rows.width
            self._is_ragged |= rows.width != self._usual_width
            matrices = cut(self._align(scores, sides), self._usual_width)
            yield Chunk(self._first_row, scores, list(matrices))
            self._first_row += rows.count
        self._check_end()

    def _align(self, scores: Block, sides: dict[str, Block]) -> Aligned:
        arrays, first_row = self._arrays, self._first_row
        aligned = Aligned(scores, dict(self._common))
        lengths = Lengths(scores, arrays.first.name, first_row)
        for name, row in self._common.items():
            lengths.check_width(len(row), arrays.sides[name].name)
        for name, block in sides.items():
            side, terms = SIDE_INPUTS[name], arrays.terms(name)
            if side.content == "scores":
                floats = values.as_floats(block, self._side_dtype)
                block = values.with_nan_for_null(floats, scores.axes[-1])
            lengths.check_lists(block, terms.name, by_entry=side.extent == "entry")
            if side.content == "mask":
                block = values.as_mask(block, terms, first_row)
            if side.extent == "entry":
                aligned.by_entry[name] = block
        if self._labels:
            labels = self._labels.marks(sides["labels"], scores, first_row)
            if isinstance(labels, Block):
                aligned.by_entry["mask"] = labels
            else:
                aligned.by_row["labels"] = labels
        if self._groups:
            lengths.check_width(len(self._groups.columns), self._groups.name)
            self._mark_groups(self._groups, aligned, sides.get("groups"))
        return aligned

    def _mark_groups(self, groups: Groups, aligned: Aligned, ids: Block | None) -> None:
        by_entry, rows = aligned.by_entry, aligned.scores.axes[-1]
        if ids is not None:
            by_entry["mask"] = groups.query_mask(ids)
            return
        by_entry["mask"] = groups.square_mask(self._first_row, rows)
        by_entry["where"] = groups.without_diagonal(by_entry.get("where"), self._first_row, rows)

    def _check_end(self) -> None:
        """What only the number of rows can show, where no header gave it."""
        arrays, rows = self._arrays, self._first_row
        if self._labels:
            self._labels.check_end()
        if self._groups and self._groups.is_square:
            self._groups.check_size(rows, "rows")
        for name, row in self._common.items():
            is_flat = len(arrays.sides[name].shape) == 1 and len(arrays.first.shape) == 2
            if is_flat and rows == len(row) > 1:
                raise marks.row_or_column(len(row), arrays.terms(name))
