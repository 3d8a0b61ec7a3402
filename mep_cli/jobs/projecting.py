"""Projects one chunk, and says why a row is invalid."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mep_cli.formats.blocks import Axis, Block
from mep_cli.jobs.pieces import Chunk, Piece
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm, Status


@dataclass(frozen=True)
class Operation:
    margin: float
    norm: Norm = "l2"
    levels: bool = False
    dtype: str | None = None
    keep_invalid: bool = False
    device: str = "auto"
    kernel: Literal["auto", "native", "portable"] = "auto"


def _why_invalid(chunk: Chunk, piece: Piece, index: int, row: int) -> str:
    if chunk.is_null(row):
        return " is null"
    x = piece.scores[index].astype(np.float64)
    marks = piece.marks if piece.marks.ndim == 1 else piece.marks[index]
    positive = marks if marks.dtype == bool else np.isin(np.arange(len(x)), marks)
    live = True if piece.where is None else np.broadcast_to(piece.where, piece.scores.shape)[index]
    causes = {
        "is NaN or null": np.isnan(x),
        f"is a positive of -inf in {piece.scores.dtype}": positive & (x == -np.inf),
        f"is a negative of +inf in {piece.scores.dtype}": ~positive & (x == np.inf),
    }
    for cause, found in causes.items():
        if (found & live).any():
            return f", column {(found & live).argmax()} {cause}"
    return f" has no finite answer in {piece.scores.dtype} (try a wider --dtype)"


class ChunkProjector:
    def __init__(
        self, operation: Operation, name: str, keep_flag: str = "--on-invalid keep"
    ) -> None:
        from mep_cli.core.chunks import projector  # JAX is slow to import, so not before now.

        self.operation, self.name, self.keep_flag = operation, name, keep_flag
        self.projector = projector(
            operation.norm, operation.levels, operation.device, operation.kernel
        )

    def _project(self, chunk: Chunk, piece: Piece) -> tuple[np.ndarray, np.ndarray]:
        result = self.projector(piece.scores, piece.marks, piece.where, self.operation.margin)
        counts = np.bincount(result.status, minlength=len(Status))
        if not counts[Status.INVALID]:
            return result.values, counts
        invalid = result.status == Status.INVALID
        if not self.operation.keep_invalid:
            index = int(invalid.argmax())
            row = piece.row(index)
            raise MepError(
                f"{self.name}: row "
                f"{chunk.first_row + row}{_why_invalid(chunk, piece, index, row)}. "
                f"Mend it, or copy such rows unchanged with {self.keep_flag}."
            )
        values = result.values.copy()
        values[invalid] = (-np.inf, np.inf) if self.operation.levels else piece.scores[invalid]
        return values, counts

    def __call__(self, chunk: Chunk) -> tuple[Block, np.ndarray]:
        """The block to write, and how many rows have each `Status`."""
        block, counts = chunk.block, np.zeros(len(Status), np.int64)
        if self.operation.levels:
            rows = np.empty((chunk.rows, 2), block.values.dtype)
            block = Block(
                rows.reshape(-1), (*block.axes[:-1], Axis(chunk.rows, 2)), None, block.batch
            )
        elif any(piece.real is not None for piece in chunk.pieces):
            block = replace(block, values=np.empty_like(block.values))
        for piece in chunk.pieces:
            values, found = self._project(chunk, piece)
            counts += found
            if self.operation.levels:
                rows[piece.rows] = values
            elif piece.real is None:
                block = replace(block, values=values.reshape(-1))
            else:
                block.values[piece.places] = values[piece.real]
        return block, counts
