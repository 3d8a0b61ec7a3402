"""Joins the numbers and lists of several columns into rows, and splits the rows up again."""

from collections.abc import Sequence

import numpy as np

from mep_cli.formats.blocks import Axis, Block, filler, offsets_of
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape, shapes_agree


def _unlike(name: str) -> MepError:
    return MepError(
        f"{name}: these columns do not have the same number of rows on each line, so they cannot "
        "be joined. Name columns that differ in their innermost lists alone."
    )


def joined_shape(shapes: Sequence[Shape], name: str) -> Shape:
    """From the shape of one item of each column. Those with an axis less hold single numbers."""
    deepest = max(shapes, key=len)
    rows = [shape if len(shape) == len(deepest) else (*shape, 1) for shape in shapes]
    if not all(shapes_agree(shape[:-1], deepest[:-1]) and shape for shape in rows):
        raise _unlike(name)
    widths = [shape[-1] for shape in rows]
    return (*deepest[:-1], None if None in widths else sum(filter(None, widths)))


def _entries(part: Block, depth: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """How many entries the part gives each row, and which of those entries are its values.

    A null list gives one null entry, so that its row is invalid, as a null row is.
    """
    if len(part.axes) < depth:
        return np.ones(rows, np.int64), np.ones(rows, bool)
    axis = part.axes[-1]
    absent = np.zeros(rows, bool) if axis.absent is None else axis.absent
    lengths = np.where(absent, 1, axis.lengths)
    return lengths, ~absent.repeat(lengths)


def join_rows(parts: Sequence[Block], dtype: np.dtype, name: str) -> Block:
    *outer, rows = max((part.axes for part in parts), key=len)
    for part in parts:
        for ours, theirs in zip(outer, part.axes, strict=False):
            if not np.array_equal(ours.lengths, theirs.lengths):
                raise _unlike(name)
    layouts = [_entries(part, len(outer) + 1, rows.count) for part in parts]
    lengths = np.stack([lengths for lengths, _ in layouts], axis=1)
    columns = np.tile(np.arange(len(parts), dtype=np.int32), rows.count).repeat(lengths.reshape(-1))
    starts = offsets_of(lengths.reshape(-1))[:-1].reshape(lengths.shape)

    values, missing = np.full(len(columns), filler(dtype), dtype), np.ones(len(columns), bool)
    for part, start, (own, is_value) in zip(parts, starts.T, layouts, strict=True):
        places = (start - offsets_of(own)[:-1]).repeat(own) + np.arange(len(is_value))
        values[places[is_value]] = part.values
        missing[places[is_value]] = False if part.missing is None else part.missing
    values[missing] = filler(dtype)
    axes = (*outer, Axis(rows.count, lengths.sum(axis=1)))
    return Block(values, axes, missing if missing.any() else None, columns=columns)


def split_rows(block: Block, parts: Sequence[Block]) -> list[Block]:
    """The blocks `parts`, with the values of `block`, which is laid out as their joined rows."""
    assert block.columns is not None
    rows, results = block.axes[-1].count, []
    order = np.argsort(block.columns, kind="stable")
    for part in parts:
        is_value = _entries(part, len(block.axes), rows)[1]
        places, order = order[: len(is_value)][is_value], order[len(is_value) :]
        missing = None if block.missing is None else block.missing[places]
        results.append(Block(block.values[places], part.axes, missing))
    return results
