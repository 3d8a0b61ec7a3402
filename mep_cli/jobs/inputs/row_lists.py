"""Side inputs that have a value, or a list of values, for each row; and shifting them."""

from dataclasses import replace

import numpy as np

from mep_cli.formats.blocks import Axis, Block, filler, offsets_of


def as_row_lists(block: Block, scores: Block) -> Block:
    """With one axis, which has a list for each row."""
    is_lists = len(block.axes) == len(scores.axes)
    own = block.axes[-1] if is_lists else Axis(len(block.values), 1)
    return Block(block.values, (own,), block.missing)


def padded(lists: Block, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """A matrix with a row for each list, and which of its values are there and not null."""
    (own,) = lists.axes
    width = width or int(own.lengths.max(initial=1))
    present = np.ones(len(lists.values), bool) if lists.missing is None else ~lists.missing
    if own.width == width:
        return lists.values.reshape(-1, width), present.reshape(-1, width)
    real = np.arange(width) < own.lengths[:, None]
    values = np.full(real.shape, filler(lists.values.dtype), lists.values.dtype)
    flags = np.zeros(real.shape, bool)
    values[real], flags[real] = lists.values, present
    return values, flags


def has_row_ahead(scores: Block, first_row: int, shift: int, sequence: int | None) -> np.ndarray:
    """Which rows have another one `shift` later in their sequence, as far as the axes tell.

    `sequence` is the length of all sequences, if they were flattened into one axis.
    """
    count = scores.axes[-1].count
    if len(scores.axes) > 1:
        lengths = scores.axes[-2].lengths
        return np.arange(count) + shift < offsets_of(lengths)[1:].repeat(lengths)
    if sequence is None:
        return np.ones(count, bool)
    return (first_row + np.arange(count)) % sequence + shift < sequence


def shifted(lists: Block, shift: int, wanted: np.ndarray) -> Block:
    """For each row that is `wanted`, the list of the row `shift` later. The others get none.

    `lists` may go on beyond the rows of `wanted`.
    """
    (own,) = lists.axes
    later = np.arange(len(wanted)) + shift
    wanted = wanted & (later < own.count)
    lengths = np.zeros(len(wanted), np.int64)
    lengths[wanted] = own.lengths[later[wanted]]
    is_taken = np.zeros(own.count, bool)
    is_taken[later[wanted]] = True
    taken = is_taken.repeat(own.lengths)
    missing = None if lists.missing is None else lists.missing[taken]
    return replace(
        lists, values=lists.values[taken], axes=(Axis(len(wanted), lengths),), missing=missing
    )
