"""Checks the values in a block, and gives them the dtype that their content calls for."""

from dataclasses import replace

import numpy as np

from mep_cli.formats.blocks import Axis, Block
from mep_cli.rules import marks
from mep_cli.rules.dtypes import cast
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Terms


def as_floats(block: Block, dtype: np.dtype) -> Block:
    values = cast(block.values, dtype)
    if block.missing is not None and block.values.dtype.kind != "f":
        values[block.missing] = np.nan
    return replace(block, values=values)


def with_nan_for_null(block: Block, like: Axis) -> Block:
    """Null rows as NaN of the length that they have in `like`, as an array stores them."""
    own = block.axes[-1]
    if own.absent is None or own.count != like.count:
        return block
    lengths = np.where(own.absent, like.lengths, own.lengths)
    values = np.full(lengths.sum(), np.nan, block.values.dtype)
    values[~own.absent.repeat(lengths)] = block.values
    return Block(values, (*block.axes[:-1], Axis(own.count, lengths)))


def as_mask(block: Block, terms: Terms, first_row: int) -> Block:
    def place(flat: int) -> str:
        row, column = block.axes[-1].locate(flat)
        return f"row {first_row + row}, column {column}"

    if block.missing is not None and block.missing.any():
        raise MepError(
            f"{terms.name}: {place(int(block.missing.argmax()))} is null. Make it 0 or 1."
        )
    return replace(block, values=marks.as_mask(block.values, terms, place))
