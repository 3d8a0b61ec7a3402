"""Masks for similarity matrices, built a chunk at a time from the ids of rows and columns."""

import numpy as np

from mep_cli.formats.blocks import Axis, Block
from mep_cli.formats.interface import Array, ReadPlan
from mep_cli.jobs.inputs.lockstep import read_whole
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape, show_shape

# The codes of ids that match nothing, and so not each other either.
_NO_COLUMN_ID, _NO_ROW_ID = -1, -2
_NOT_SQUARE = (
    " If they are queries by gallery, add --column-groups; no diagonal is then ignored. If they "
    "are embeddings, add --cosine or --dot."
)


def _id(value: object, name: str) -> int | str | None:
    """An id in a form that is equal however it was stored; None if it matches nothing."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, float):
        if value == value and not value.is_integer():
            raise MepError(f"{name}: {value} is not an id. Use whole numbers or strings.")
        value = int(value) if value == value else None
    if isinstance(value, int):
        return value if value >= 0 else None
    return None if value is None else str(value)


def _check_ids(array: Array) -> None:
    if not array.shape or set(array.shape[1:]) - {1}:
        raise MepError(
            f"{array.name}: shape {show_shape(array.shape)} is not one id for each row or column. "
            "Give a flat array; a matrix of pairs goes to --mask."
        )


class Groups:
    def __init__(self, rows: Array, columns: Array | None, shape: Shape, plan: ReadPlan) -> None:
        """Without `columns` the matrix is square, and `rows` serves for both."""
        is_square, columns = columns is None, columns or rows
        _check_ids(rows)
        _check_ids(columns)
        if len(shape) != 2:
            raise MepError(
                f"--groups needs a matrix, but the scores have shape {show_shape(shape)}."
            )
        self.name, self._rows_name, self.is_square = columns.name, rows.name, is_square
        ids = self._ids(read_whole(columns, plan), columns.name)
        self._codes: dict[int | str | None, int] = {
            id_: code for code, id_ in enumerate(dict.fromkeys(ids)) if id_ is not None
        }
        self.columns = np.array([self._codes.get(id_, _NO_COLUMN_ID) for id_ in ids], np.int32)
        self.check_size(shape[1], "columns")
        if is_square:
            self.check_size(shape[0], "rows")

    def check_size(self, size: int | None, what: str) -> None:
        if size not in (None, len(self.columns)):
            hint = _NOT_SQUARE if self.is_square else ""
            raise MepError(
                f"{self.name} has {len(self.columns):,} ids, but the scores have {size:,} {what}. "
                f"Give one id for each.{hint}"
            )

    @staticmethod
    def _ids(block: Block, name: str) -> list[int | str | None]:
        values = block.values.astype(float) if block.values.dtype.kind == "V" else block.values
        ids = [_id(value, name) for value in values.tolist()]
        for at in () if block.missing is None else np.flatnonzero(block.missing):
            ids[at] = None
        return ids

    def query_mask(self, ids: Block) -> Block:
        """The mask for rows with these ids."""
        codes = [self._codes.get(id_, _NO_ROW_ID) for id_ in self._ids(ids, self._rows_name)]
        mask = np.array(codes, np.int32)[:, None] == self.columns
        return Block.dense(mask, mask.shape)

    def square_mask(self, first_row: int, rows: Axis) -> Block:
        stop = first_row + rows.count
        if stop > len(self.columns):
            self.check_size(stop, "rows or more")
        codes = self.columns[first_row:stop, None]
        mask = np.where(codes == _NO_COLUMN_ID, _NO_ROW_ID, codes) == self.columns
        return Block.dense(mask, mask.shape)

    def without_diagonal(
        self, where: Block | np.ndarray | None, first_row: int, rows: Axis
    ) -> Block:
        n = len(self.columns)
        live = ~np.eye(rows.count, n, first_row, bool)
        if isinstance(where, Block):
            lengths = where.axes[-1].lengths
            whole = lengths == n  # The others go with null scores.
            live[whole] &= where.values[whole.repeat(lengths)].reshape(-1, n)
        elif where is not None:
            live &= where
        return Block.dense(live, live.shape)
