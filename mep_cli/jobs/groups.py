"""Masks for similarity matrices, built a chunk at a time from the ids of rows and columns."""

import numpy as np

from mep_cli.formats.base import Array
from mep_cli.formats.blocks import Block
from mep_cli.jobs.following import read_whole
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape, show_shape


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


def check_ids(array: Array) -> None:
    if not array.shape or set(array.shape[1:]) - {1}:
        raise MepError(
            f"{array.name}: shape {show_shape(array.shape)} is not one id for each row or column. "
            "Give a flat array; a matrix of pairs goes to --mask."
        )


class Groups:
    def __init__(self, columns: Array, shape: Shape, is_square: bool) -> None:
        check_ids(columns)
        if len(shape) != 2:
            raise MepError(
                f"--groups needs a matrix, but the scores have shape {show_shape(shape)}."
            )
        self.name, self.is_square = columns.name, is_square
        ids = self._ids(read_whole(columns), columns.name)
        self._codes: dict[int | str | None, int] = {
            id_: code for code, id_ in enumerate(dict.fromkeys(ids)) if id_ is not None
        }
        self.columns = np.array([self._codes.get(id_, -1) for id_ in ids], np.int32)
        self.check_size(shape[1], "columns")
        if is_square:
            self.check_size(shape[0], "rows")

    def check_size(self, size: int | None, what: str) -> None:
        if size not in (None, len(self.columns)):
            hint = " If they are queries by gallery, add --column-groups." * self.is_square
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

    def queries(self, block: Block, name: str) -> np.ndarray:
        """The mask for rows with these ids."""
        codes = np.array(
            [self._codes.get(id_, -2) for id_ in self._ids(block, name)],
            np.int32,
        )
        return codes[:, None] == self.columns

    def square(self, first_row: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The mask and `where` for these rows of the square matrix."""
        if first_row + rows > len(self.columns):
            self.check_size(first_row + rows, "rows or more")
        codes = self.columns[first_row : first_row + rows, None]
        where = np.ones((rows, len(self.columns)), bool)
        where[np.arange(rows), np.arange(first_row, first_row + rows)] = False
        return np.where(codes < 0, -2, codes) == self.columns, where
