"""How the shapes of the inputs fit together, once they are folded."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from mep_cli.files.columns import Columns
from mep_cli.job.job import LEARNERS
from mep_cli.plan.classes import Classes
from mep_cli.plan.sources import Sources
from mep_cli.products.matrix import ClassMatrix
from mep_cli.rows.doubts import Doubts
from mep_cli.rows.groups import Groups
from mep_cli.rows.inputs import USES, Extent, Inputs
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists
from mep_cli.rules import marks
from mep_cli.rules.dtypes import target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.limits import check_classes
from mep_cli.rules.marks import TWO_CLASSES, Shape, Terms, show_shape
from mep_cli.rules.spelling import Spelling, listed
from mep_cli.views.view import View


@frozen
class Shapes:
    scores: Shape  # With the classes last, also if the first input has embeddings.
    folded: Mapping[str, Shape]  # Of each input.
    extents: Mapping[str, Extent]
    axes: Mapping[str, int]  # How many of an array's axes make its lines. A line has whole rows.
    common: frozenset[str] = frozenset()  # The masks that are one row for all.

    def by_lines(self, use: str) -> Shape:
        """With its lines as the first axis."""
        shape, axes = self.scores if use == "first" else self.folded[use], self.axes[use]
        return shape if axes == 1 else (math.prod(n or 0 for n in shape[:axes]), *shape[axes:])

    @property
    def rows(self) -> int | None:
        leading = self.scores[:-1]
        return None if None in leading else math.prod(size or 0 for size in leading)


def check_has_rows(first: Columns, shape: Shape, sources: Sources) -> None:
    """Single numbers may be one class of two, or one candidate a line with a key beside them."""
    option = sources.job.spelling.option
    if not shape:
        raise MepError(f"{first.name}: is a single number. Scores need an axis of classes.")
    if len(shape) > 1 or first.is_array:
        return
    if sources.has_vectors:
        raise MepError(
            f"{first.name}: has no lists of numbers, and so no embeddings. Give a column of "
            "lists, or a column for each dimension."
        )
    raise MepError(
        f"{first.name}: one column of single numbers is not a score matrix. {TWO_CLASSES} If each "
        f"line is one candidate for a query, give the query's column to {option('by')}, and a "
        f"column of 0 and 1 to {option('mask')}. The file has {listed(first.file.names)}."
    )


def _of_scores(first: Columns, shape: Shape, matrix: ClassMatrix | None, sources: Sources) -> Shape:
    if matrix:
        is_packed = sources.job.hints.integers == "bits" and first.dtype.itemsize == 1
        width = shape[-1] and shape[-1] * (8 if is_packed else 1)
        if width not in (None, matrix.vectors.shape[1]):
            raise matrix.other_width(f"{first.name}: its vectors have", width)
        shape = (*shape[:-1], len(matrix.vectors))
    check_classes(shape[-1] or 0, first.name)
    if shape[-1] == 0 and 0 not in shape[:-1]:
        raise MepError(f"{first.name}: its rows are empty. Rows run along the last axis.")
    if shape[-1] == 1 and 0 not in shape and not (sources.has_vectors or first.is_joined):
        raise MepError(f"{first.name}: each row has one score. {TWO_CLASSES}")
    return shape


def _extents(uses: Collection[str], sources: Sources) -> dict[str, Extent]:
    extents: dict[str, Extent] = {use: USES[use].extent for use in uses}
    if "against_ids" in uses:  # Its rows have lengths of their own.
        extents |= {"against": "label", "against_ids": "label"}
    if "mask" in uses and sources.job.command in LEARNERS:  # It is not as wide as the embeddings.
        extents["mask"] = "label"
    return extents


def _with_one_row(shapes: Shapes, inputs: Mapping[str, Columns]) -> Shapes:
    """A 1-D array of scores is one row. A table holds that as one line, with an axis more."""
    is_flat, axes = len(shapes.scores) == 1, dict(shapes.axes)
    if not (is_flat or shapes.scores[:-1] in ((1,), (None,))):
        return shapes
    for use, shape in shapes.folded.items():
        has_entries = shapes.extents[use] in ("entry", "pair") or use.startswith("sparse_")
        lacks_it = len(shape) == has_entries and USES[use].role != "mask" and use != "first"
        if (len(shape) <= 1 if is_flat else lacks_it) and inputs[use].is_array and use != "groups":
            axes[use] = 0
    return replace(shapes, axes=axes)


def _is_as_long_as_the_rows(where: Columns, first: Columns, scores: Shape) -> bool:
    """An array of one row serves all rows if it is as long as they turn out to be."""
    *leading, width = where.shape or [None]
    is_one_row = where.is_array and width is not None and set(leading) <= {1}
    return is_one_row and scores[-1] is None and first.first_width() == width


def _with_mask(shapes: Shapes, use: str, inputs: Mapping[str, Columns], sources: Sources) -> Shapes:
    own, scores, mask = shapes.by_lines(use), shapes.by_lines("first"), inputs[use]
    if (serves_all := use in sources.common) and set(own[:-1]) - {1}:
        raise MepError(
            f"{mask.name}: one mask for all shards must be one row. Otherwise give a folder with "
            "a file for each shard."
        )
    if use == "where" and not serves_all and marks.is_one_value_a_row(own, scores, mask.is_array):
        if not _is_as_long_as_the_rows(mask, inputs["first"], scores):
            return replace(shapes, extents={**shapes.extents, use: "row"})
    elif not marks.is_one_row_for_all(
        own, scores, Terms(mask.name, sources.job.spelling), mask.is_array
    ):
        return shapes
    return replace(shapes, common=shapes.common | {use})


def _check_groups(shapes: Shapes, groups: Groups | None, sources: Sources) -> None:
    shape = shapes.by_lines("first")
    if len(shape) != 2 or len(shapes.scores) != 2:
        raise MepError(
            f"--groups needs a matrix, but the scores have shape {show_shape(shapes.scores)}."
        )
    is_square = sources.get("all_groups") == sources["groups"]
    for size, what in zip(shape[::-1], ["columns", *["rows"] * is_square], strict=False):
        if groups and size not in (None, len(groups.columns)):
            raise groups.other_count(f"{size:,} {what}")


def _check_fits(shapes: Shapes, use: str, columns: Columns, spelling: Spelling) -> None:
    own, scores = shapes.by_lines(use), shapes.by_lines("first")
    is_flag = use == "weights" and columns.dtype == bool
    if USES[use].role in ("scores", "numbers") and not is_flag:
        target_dtype(columns.dtype, columns.name)
    if columns.role == "labels":
        marks.has_label_axis(own, scores, Terms(columns.name, spelling))
        return
    leading = scores[:-1]
    fitting: dict[Extent, list[Shape]] = {
        "entry": [scores],
        "row": [leading, (*leading, 1)],
        "label": [leading, (*leading, None)],
        "pair": [(*leading, 2)],
    }
    if not any(marks.shapes_agree(own, fit) for fit in fitting[shapes.extents[use]]):
        fix = f"It needs shape {show_shape(fitting[shapes.extents[use]][0])}."
        if use == "targets":
            fix = (
                "Give the scores that they were projected from, and any --dot, --cosine, "
                "--sparse, --negatives or --levels that project had."
            )
        raise MepError(
            f"{columns.name}: shape {show_shape(own)} does not fit scores of shape "
            f"{show_shape(scores)}. {fix}"
        )


def shapes_of(
    inputs: Mapping[str, Columns], views: View, classes: Classes, sources: Sources
) -> Shapes:
    """Refuses an input that does not fit the scores."""
    folded = {use: views.shape(use, columns.shape) for use, columns in inputs.items()}
    shapes = Shapes(
        scores=_of_scores(inputs["first"], folded["first"], classes.matrix, sources),
        folded=folded,
        extents=_extents(inputs, sources),
        axes=dict.fromkeys(inputs, int(views.cuts != "nowhere")),
    )
    shapes = _with_one_row(shapes, inputs) if views.cuts == "rows" else shapes
    for use in (use for use in inputs if use != "first" and shapes.extents[use] != "key"):
        if USES[use].role == "mask" and shapes.extents[use] == "entry":
            shapes = _with_mask(shapes, use, inputs, sources)
        elif use == "groups":
            _check_groups(shapes, classes.groups, sources)
        else:
            _check_fits(shapes, use, inputs[use], sources.job.spelling)
    return shapes


class ShapeWatcher:
    """What the shapes leave open where the rows' lengths are not known beforehand."""

    def __init__(
        self, inputs: Inputs, shapes: Shapes, is_whole: bool, doubts: Doubts | None
    ) -> None:
        """`is_whole` says that there are no other rows. Any `doubts` are settled with these."""
        self._inputs, self._shapes, self._is_whole, self._doubts = inputs, shapes, is_whole, doubts
        self._rows = self._lines = 0

    def see(self, batch: Aligned, rows: Lists) -> None:
        inputs, shape = self._inputs, self._shapes.scores
        self._rows, self._lines = self._rows + len(rows), self._lines + batch.values.num_rows
        is_flat = len(shape) == 1 and not inputs.matrix
        if is_flat and "mask" in inputs.by_use and _are_probabilities(rows.values):
            raise MepError(
                f"{inputs.name}: may be one row, or one probability for each example. If it is "
                f"one row, reshape it to (1, {shape[0]}). {TWO_CLASSES}"
            )

    def check_end(self, classes: int | None) -> None:
        inputs, shape = self._inputs, self._shapes.scores
        if self._doubts:
            self._doubts.check_end()
        for use, row in inputs.common.items():
            fits_rows = (
                len(self._shapes.by_lines(use)) == len(shape) - 1 and self._rows == len(row) > 1
            )
            if fits_rows and (len(shape) == 2 or (self._lines == 1 and None in shape)):
                raise marks.row_or_column(len(row), inputs.terms(use), len(shape))
        if classes == 1 and self._rows > 1 and self._is_whole and not inputs.matrix:
            raise MepError(f"{inputs.name}: each row has one score. {TWO_CLASSES}")


def _are_probabilities(values: np.ndarray) -> bool:
    """Each of its own example: those of one example's classes would add up to 1."""
    values = values.astype(np.float64)
    is_within = len(values) > 1 and values.min() >= 0 and values.max() <= 1
    return bool(is_within and abs(values.sum() - 1) > 0.01)
