"""Projects one chunk, and says why a row is invalid."""

from dataclasses import dataclass, replace

import numpy as np

from mep_cli.formats.blocks import Axis, Block
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.chunks import Chunk
from mep_cli.jobs.inputs.matrices import Matrix
from mep_cli.jobs.solving.operation import Operation
from mep_cli.kernels.signature import Kernel, Rows
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.rows import Status


@dataclass(frozen=True)
class Results:
    block: Block  # The targets or the levels.
    counts: np.ndarray  # Of the rows that have each `Status`.


def _why_invalid(chunk: Chunk, matrix: Matrix, index: int, row: int) -> str:
    if chunk.is_null(row):
        return " is null"
    x = matrix.scores[index].astype(np.float64)
    marks = matrix.marks if matrix.marks.ndim == 1 else matrix.marks[index]
    positive = marks if marks.dtype == bool else np.isin(np.arange(len(x)), marks)
    live = (
        True if matrix.where is None else np.broadcast_to(matrix.where, matrix.scores.shape)[index]
    )
    causes = {
        "is NaN or null": np.isnan(x),
        f"is a positive of -inf in {matrix.scores.dtype}": positive & (x == -np.inf),
        f"is a negative of +inf in {matrix.scores.dtype}": ~positive & (x == np.inf),
    }
    for cause, found in causes.items():
        if (found & live).any():
            return f", column {(found & live).argmax()} {cause}"
    return f" has no finite answer in {matrix.scores.dtype} (try a wider --dtype)"


@dataclass(frozen=True)
class Projector:
    arrays: Arrays
    operation: Operation
    kernel: Kernel

    def _solve(self, chunk: Chunk, matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
        """The targets or the levels, and each row's status."""
        operation, dtype = self.operation, matrix.scores.dtype
        margin = enforced_margin([operation.margin], working_dtype(dtype))
        rows = Rows(matrix.scores, matrix.marks, matrix.where, margin)
        solution = self.kernel(rows, operation.request)
        values, status = solution.targets, solution.status[:, 0]
        if operation.levels:
            values = cast(np.hstack([solution.floor, solution.ceiling]), dtype)
        invalid = status == Status.INVALID
        if not invalid.any():
            return values, status
        if not operation.keep_invalid:
            index = int(invalid.argmax())
            row, keep = matrix.row(index), self.arrays.spelling.option("on_invalid", "keep")
            raise MepError(
                f"{self.arrays.first.name}: row {chunk.first_row + row}"
                f"{_why_invalid(chunk, matrix, index, row)}. "
                f"Mend it, or copy such rows unchanged with {keep}."
            )
        values = values.copy()
        values[invalid] = (-np.inf, np.inf) if operation.levels else matrix.scores[invalid]
        return values, status

    def __call__(self, chunk: Chunk) -> Results:
        parts, counts = [], np.zeros(len(Status), np.int64)
        for matrix in chunk.matrices:
            values, status = self._solve(chunk, matrix)
            parts.append(values)
            counts += np.bincount(status, minlength=len(Status))
        gather = _gather_levels if self.operation.levels else _gather_entries
        return Results(gather(chunk, parts), counts)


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
        values[matrix.places] = part[matrix.real]
    return replace(chunk.block, values=values)
