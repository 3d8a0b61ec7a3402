"""Cuts a chunk of rows, which may be ragged or null, into the matrices that a kernel takes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mep_cli.formats.blocks import Axis, Block, offsets_of

_NARROWEST = 16


@dataclass(frozen=True)
class Piece:
    """Rows of one width. A mask or `where` with one axis is one row for all."""

    rows: np.ndarray | slice  # Which rows of the chunk.
    scores: np.ndarray
    marks: np.ndarray  # A boolean mask, or int32 labels.
    where: np.ndarray | None
    reference: np.ndarray | None
    # Of padded rows: which entries are real, and where those are among the chunk's flat values.
    real: np.ndarray | None = None
    places: np.ndarray | None = None

    def row(self, index: int) -> int:
        """Which row of the chunk this piece's row `index` is."""
        return int(index if isinstance(self.rows, slice) else self.rows[index])


@dataclass(frozen=True)
class Chunk:
    first_row: int
    block: Block  # The scores, in the dtype of the targets.
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return self.block.axes[-1].count

    def is_null(self, row: int) -> bool:
        null = self.block.axes[-1].null
        return null is not None and bool(null[row])


@dataclass(frozen=True)
class Aligned:
    """What goes with a block of scores: flat values laid out as `Block`s, or one row for all."""

    scores: Block
    mask: Block | np.ndarray | None
    labels: np.ndarray | None
    where: Block | np.ndarray | None
    reference: Block | None


def null_lists(axis: Axis) -> np.ndarray | None:
    """The rows that are null and so have no length. One of a fixed length is simply NaN."""
    return None if isinstance(axis.sizes, int) else axis.null


def _rectangular(given: Aligned, width: int) -> Piece:
    def matrix(source: Block | np.ndarray | None) -> np.ndarray | None:
        return source.values.reshape(-1, width) if isinstance(source, Block) else source

    marks = matrix(given.mask) if given.labels is None else given.labels
    assert marks is not None
    scores = given.scores.values.reshape(-1, width)
    return Piece(slice(None), scores, marks, matrix(given.where), matrix(given.reference))


def _padded(given: Aligned, rows: np.ndarray, width: int) -> Piece:
    axis = given.scores.axes[-1]
    real = np.arange(width) < axis.lengths[rows, None]

    def places(block: Block) -> np.ndarray:
        return (offsets_of(block.axes[-1].lengths)[rows, None] + np.arange(width))[real]

    def matrix(source: Block | np.ndarray) -> np.ndarray:
        if isinstance(source, Block):
            values = source.values[places(source)]
        else:
            values = source[np.nonzero(real)[1]]
        padded = np.zeros(real.shape, values.dtype)
        padded[real] = values
        return padded

    marks = given.labels[rows] if given.mask is None and given.labels is not None else None
    if given.mask is not None:
        marks = matrix(given.mask)
    assert marks is not None
    where = real if given.where is None else matrix(given.where)
    reference = None if given.reference is None else matrix(given.reference)
    return Piece(rows, matrix(given.scores), marks, where, reference, real, places(given.scores))


def _null(given: Aligned, rows: np.ndarray) -> Piece:
    """Stand-ins for null rows, which are invalid unless they have no positive."""
    wanted = np.ones(len(rows), bool)
    if given.labels is not None:
        wanted = (given.labels[rows] >= 0).any(axis=1)
    elif isinstance(given.mask, Block):
        offsets, before = offsets_of(given.mask.axes[-1].lengths), offsets_of(given.mask.values)
        start, stop = offsets[rows], offsets[rows + 1]
        wanted = (before[stop] > before[start]) | (stop == start)
    scores = np.full((len(rows), 2), np.nan, given.scores.values.dtype)
    mask = np.stack([wanted, np.zeros_like(wanted)], axis=1)
    reference = None
    if given.reference is not None:  # A row that was lost differs from its stand-in.
        kept = offsets_of(~np.isnan(given.reference.values))[
            offsets_of(given.reference.axes[-1].lengths)
        ]
        lost = kept[rows + 1] > kept[rows]
        reference = np.where(lost[:, None], 0, scores).astype(given.reference.values.dtype)
    return Piece(
        rows, scores, mask, None, reference, np.zeros(scores.shape, bool), np.empty(0, int)
    )


def cut(given: Aligned, usual_width: int | None) -> Iterator[Piece]:
    """Ragged rows are padded to powers of two, so that few widths are ever compiled for."""
    axis = given.scores.axes[-1]
    null = null_lists(axis)
    if axis.width and axis.width == usual_width and null is None:
        yield _rectangular(given, axis.width)
        return
    powers = np.frexp(np.maximum(axis.lengths, _NARROWEST) - 1)[1]
    if null is not None:
        powers[null] = 0
    for power in np.unique(powers):
        rows = np.flatnonzero(powers == power)
        yield _padded(given, rows, 1 << int(power)) if power else _null(given, rows)
