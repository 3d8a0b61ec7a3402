"""Checks the values in a block, and gives them the dtype that their content calls for."""

from dataclasses import replace

import numpy as np

from mep_cli.formats.blocks import Axis, Block
from mep_cli.rules import marks
from mep_cli.rules.dtypes import FLOAT64, cast, finfo, is_float, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import bad_margin, is_valid_margin
from mep_cli.rules.marks import Terms
from mep_cli.rules.notes import Note, warning


def as_floats(block: Block, dtype: np.dtype) -> Block:
    values = cast(block.values, dtype)
    if block.missing is not None and block.values.dtype.kind != "f":
        values[block.missing] = np.nan
    return replace(block, values=values)


def if_bit_patterns(block: Block, name: str) -> Note | None:
    """NumPy has no bfloat16, so people save its bits as 16-bit integers."""
    if block.values.dtype not in (np.uint16, np.int16):
        return None
    sizes = block.values.view(np.uint16) & 0x7FFF
    sizes = sizes[(sizes != 0) & (sizes < 0x7C00)]  # Masked scores are huge or infinite.
    # As float16, that is from 0.03 to 256. Integers that are scores seldom avoid all else.
    if not len(sizes) or ((sizes >= 0x2800) & (sizes <= 0x5BFF)).mean() < 0.9:
        return None
    return warning(
        f"{name}: was read as integers, but its {block.values.dtype} values look like the bits of "
        "bfloat16 or float16. If they are, save array.view(ml_dtypes.bfloat16) or "
        "array.view(np.float16)."
    )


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


def _word(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return None if value is None or (isinstance(value, int) and value < 0) else str(value)


def as_words(ids: np.ndarray) -> np.ndarray:
    """Strings, which are equal however they were stored; None for an integer below 0."""
    return np.frompyfunc(_word, 1, 1)(ids.astype(object))


def as_ids(block: Block, terms: Terms, first_row: int) -> Block:
    """Integers or strings. Floats must be whole, and NaN is null."""
    values = block.values
    if values.dtype == bool:
        raise MepError(f"{terms.name}: booleans are not ids. Give a mask to {terms.mask}.")
    if not is_float(values.dtype):
        return block
    exact_below = 2.0 ** (finfo(values.dtype).nmant + 1)
    values = values.astype(FLOAT64)
    missing = np.isnan(values)
    wrong = ~missing & ((values != np.floor(values)) | (np.abs(values) > exact_below))
    if wrong.any():
        at = int(wrong.argmax())
        raise MepError(
            f"{terms.name}: {values[at]} in row {first_row + block.axes[-1].locate(at)[0]} is not "
            f"a whole number that {block.values.dtype} holds exactly. Store ids as integers."
        )
    ids = np.where(missing, 0, values).astype(np.int64)
    return replace(block, values=ids, missing=missing if missing.any() else None)


def has_id(ids: Block) -> np.ndarray:
    """For each value, whether it is an id: not null, and not below 0."""
    is_integer = ids.values.dtype.kind in "iu"
    flags = ids.values >= 0 if is_integer else as_words(ids.values).astype(bool)
    return flags if ids.missing is None else flags & ~ids.missing


def check_margins(margins: np.ndarray, dtype: np.dtype, name: str, first_row: int) -> None:
    """`margins` is (rows, 1), for targets of `dtype`."""
    precision = working_dtype(dtype)
    if (wrong := ~is_valid_margin(margins, precision)).any():
        row = int(wrong.argmax())
        raise MepError(
            f"{name}: in row {first_row + row}, {bad_margin(margins[row, 0], precision)}."
        )
