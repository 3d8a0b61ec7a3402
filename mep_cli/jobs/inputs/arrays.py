"""A command's open arrays, and all that their shapes can tell before a value is read."""

import math

import numpy as np

from mep_cli.formats.interface import CHUNK_BYTES, Array, File
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.rules import marks
from mep_cli.rules.dtypes import target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes
from mep_cli.rules.marks import Terms, show_shape
from mep_cli.rules.notes import Note
from mep_cli.rules.spelling import Spelling


class Arrays:
    def __init__(self, first: Array, sides: dict[str, Array], spelling: Spelling) -> None:
        self.first, self.sides, self.spelling = first, sides, spelling
        self.dtype: np.dtype = target_dtype(first.dtype, first.name)
        self.shape = first.shape  # As stored, whatever is flattened later.
        self.common: set[str] = set()  # The masks that are one row for all.
        self._check_first()
        self._give_one_row_an_axis()
        for name in sides:
            self._check_shape(name)
        self._check_first_line()

    def terms(self, name: str) -> Terms:
        return Terms(self.sides[name].name, self.spelling)

    @property
    def rows(self) -> int | None:
        leading = self.shape[:-1]
        return None if None in leading else math.prod(size or 0 for size in leading)

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys(array.file for array in (self.first, *self.sides.values())))

    @property
    def notes(self) -> list[Note]:
        return [note for file in self.files for note in file.notes]

    @property
    def is_on_disk(self) -> bool:
        """If so, no read can block for ever."""
        return all(file.reader.can_seek for file in self.files)

    @property
    def is_small(self) -> bool:
        return self.is_on_disk and (self.first.file.reader.size or 0) < CHUNK_BYTES

    def _check_first(self) -> None:
        name, shape = self.first.name, self.first.shape
        if not shape:
            raise MepError(f"{name}: is a single number. Scores need an axis of classes.")
        check_classes(shape[-1] or 0, name)
        if shape[-1] == 0 and 0 not in shape[:-1]:
            raise MepError(f"{name}: its rows are empty. Rows run along the last axis.")

    def _give_one_row_an_axis(self) -> None:
        """A 1-D array of scores is one row. A table holds that as one item, with an axis more."""
        is_flat = len(self.shape) == 1
        if is_flat:
            self.first = self.first.flattened(0) or self.first
        for name, array in self.sides.items():
            content, rank = SIDE_INPUTS[name].content, len(array.shape)
            if is_flat:
                lacks_the_axis = rank <= 1 and content != "groups"
            else:
                may_be_one_row = self.shape[:-1] in ((1,), (None,))
                lacks_the_axis = may_be_one_row and (content, rank) in (
                    ("scores", 1),
                    ("labels", 0),
                )
            if lacks_the_axis:
                self.sides[name] = array.flattened(0) or array

    def _check_shape(self, name: str) -> None:
        side, array, shape = SIDE_INPUTS[name], self.sides[name], self.first.shape
        if side.content == "mask":
            may_be_common = not array.file.is_table
            if marks.is_one_row_for_all(array.shape, shape, self.terms(name), may_be_common):
                self.common.add(name)
        elif side.extent == "label":
            marks.has_label_axis(array.shape, shape, self.terms(name))
        elif side.content == "scores":
            target_dtype(array.dtype, array.name)
            if not marks.shapes_agree(array.shape, shape):
                raise MepError(
                    f"{array.name}: shape {show_shape(array.shape)} is not that of the targets, "
                    f"{show_shape(shape)}. Give the scores that they were projected from."
                )

    def _check_first_line(self) -> None:
        """A header that was taken for a row shows in the counts, if another file has the rows."""
        file = self.first.file
        counted = (array for name, array in self.sides.items() if name not in self.common)
        if file.first_row_is_doubtful and all(array.file is file for array in counted):
            raise MepError(
                f"{file.name}: cannot tell whether its first line of integers is a row or "
                "column names. Add --header or --no-header."
            )

    def flatten(self) -> None:
        """Read by rows instead of by items where all arrays can, since an item may be huge."""
        leading = len(self.first.shape) - 1
        first = self.first.flattened(leading)
        sides = {
            name: array.flattened(leading)
            for name, array in self.sides.items()
            if name not in self.common
        }
        if leading > 1 and first and "groups" not in sides and all(sides.values()):
            self.first = first
            self.sides |= {name: array for name, array in sides.items() if array}
