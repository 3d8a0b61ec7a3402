"""Projects one chunk."""

from dataclasses import dataclass, replace

import numpy as np

from mep_cli.checks.extremes import Marked
from mep_cli.formats.blocks import Axis, Block
from mep_cli.formats.interface import Layout
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.chunks import Chunk
from mep_cli.jobs.inputs.matrices import Matrix, places_in
from mep_cli.jobs.solving.invalid import invalid_row
from mep_cli.jobs.solving.operation import Operation
from mep_cli.kernels.signature import Kernel, Rows, Solution
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.rows import Status

# Beside a count for each `Status`: the rows whose result might differ if they held every class.
TRUNCATED = len(Status)


def no_counts() -> np.ndarray:
    return np.zeros(TRUNCATED + 1, np.int64)


@dataclass(frozen=True)
class Results:
    chunk: Chunk
    blocks: list[Block]  # One for each result of the layout.
    counts: np.ndarray


def _truncated(matrix: Matrix, ceiling: np.ndarray, status: np.ndarray) -> int:
    """Entries that were left out are no higher than the lowest that is stored. So they would not
    have moved if that is at or below the ceiling, nor if the row met the margin."""
    scores, where = cast(matrix.scores, ceiling.dtype), matrix.where
    stays = scores <= ceiling if where is None else (scores <= ceiling) & where
    truncated = (status == Status.MOVED) & ~stays.any(axis=1)
    # A row that has positives is skipped only if all its negatives were left out.
    if (skipped := status == Status.SKIPPED).any():
        rows = Marked.of(scores.shape, matrix.marks, where).positives // scores.shape[1]
        truncated[rows] |= skipped[rows]
    return int(np.count_nonzero(truncated))


@dataclass(frozen=True)
class Projector:
    arrays: Arrays
    operation: Operation
    layout: Layout
    kernel: Kernel

    def _solve(self, matrix: Matrix) -> Solution:
        operation, dtype = self.operation, matrix.scores.dtype
        asked = matrix.sides.get("row_margins", np.array([operation.margin]))
        margin = enforced_margin(asked, working_dtype(dtype))
        operation.movement.check_room(margin, dtype)
        request = operation.request
        if "ids" in self.arrays.sides:
            request = replace(request, levels=True)
        return self.kernel(Rows(matrix.placed_scores, matrix.marks, matrix.where, margin), request)

    def _project(self, chunk: Chunk, matrix: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The targets or the levels, which rows are invalid, and the counts."""
        operation, solution = self.operation, self._solve(matrix)
        values, status = solution.targets, solution.status[:, 0]
        if operation.levels:
            values = cast(np.hstack([solution.floor, solution.ceiling]), matrix.scores.dtype)
        if matrix.unplaced is not None:
            status = np.where(matrix.unplaced, np.uint8(Status.INVALID), status)
        counts = np.bincount(status, minlength=TRUNCATED + 1)
        if "ids" in matrix.sides:
            counts[TRUNCATED] = _truncated(matrix, solution.ceiling, status)
        invalid = status == Status.INVALID
        if counts[Status.INVALID]:
            if not operation.keep_invalid:
                may_place = self.arrays.places_labels(operation.movement.move)
                raise invalid_row(self.arrays, chunk, matrix, int(invalid.argmax()), may_place)
            values = values.copy()
            values[invalid] = (-np.inf, np.inf) if operation.levels else matrix.scores[invalid]
        return values, invalid, counts

    def __call__(self, chunk: Chunk) -> Results:
        parts = [self._project(chunk, matrix) for matrix in chunk.matrices]
        gather = _gather_levels if self.operation.levels else _gather_entries
        blocks = [gather(chunk, [values for values, _, _ in parts])]
        if len(self.layout.results) > 1:
            blocks.append(_gather_ids(chunk, [invalid for _, invalid, _ in parts]))
        return Results(chunk, blocks, sum((counts for _, _, counts in parts), no_counts()))


def _gather_levels(chunk: Chunk, parts: list[np.ndarray]) -> Block:
    levels = np.empty((chunk.rows, 2), chunk.block.values.dtype)
    for matrix, part in zip(chunk.matrices, parts, strict=True):
        levels[matrix.rows] = part
    axes = (*chunk.block.axes[:-1], Axis(chunk.rows, 2))
    return Block(levels.reshape(-1), axes, batch=chunk.block.batch)


def _gather_entries(chunk: Chunk, parts: list[np.ndarray]) -> Block:
    """The chunk's block, with the values of `parts`, which has one for each matrix."""
    if len(parts) == 1 and chunk.matrices[0].real is None:
        return replace(chunk.block, values=parts[0].reshape(-1))
    values = np.empty_like(chunk.block.values)
    for matrix, part in zip(chunk.matrices, parts, strict=True):
        values[places_in(chunk.block, matrix.rows)] = part[matrix.real]
    return replace(chunk.block, values=values)


def _gather_ids(chunk: Chunk, invalid: list[np.ndarray]) -> Block:
    """The chunk's ids, with those of the labels that were placed. An invalid row keeps its own."""
    assert chunk.ids
    values = chunk.ids.values
    for matrix, is_invalid in zip(chunk.matrices, invalid, strict=True):
        if not matrix.labelled:
            continue
        ids = matrix.labelled.ids
        if is_invalid.any():
            ids = np.where(is_invalid[:, None], matrix.sides["ids"], ids)
        if matrix.real is None:
            values = ids.reshape(-1)
            continue
        values = values.copy()
        values[places_in(chunk.ids, matrix.rows)] = ids[matrix.real]
    return replace(chunk.ids, values=values, batch=chunk.block.batch)
