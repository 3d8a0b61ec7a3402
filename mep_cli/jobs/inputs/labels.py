"""Turns blocks of labels into the marks that a kernel takes."""

import numpy as np

from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.rules import marks
from mep_cli.rules.limits import MAX_CLASSES
from mep_cli.rules.marks import Terms

_TELLING_ROWS = 1000


class Labels:
    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._mask_like: int | None = 0  # Rows whose labels look like a mask, until one does not.

    def _watch_for_mask(self, rows: Axis, labels: Axis) -> None:
        """Lists of labels that are all as long as their rows are a mask. The first rows decide."""
        if self._mask_like is None:
            return
        telling = (rows.lengths > 1) & (labels.lengths > 0)
        alike = (rows.lengths == labels.lengths)[telling][: _TELLING_ROWS - self._mask_like]
        self._mask_like = self._mask_like + len(alike) if alike.all() else None
        if self._mask_like == _TELLING_ROWS:
            raise marks.likely_mask(self.terms)

    def check_end(self) -> None:
        if self._mask_like:
            raise marks.likely_mask(self.terms)

    def marks(self, block: Block, scores: Block, first_row: int) -> np.ndarray | Block:
        """A matrix of labels padded with -1, or a mask where that is smaller."""
        rows = scores.axes[-1]
        own = block.axes[-1] if len(block.axes) == len(scores.axes) else Axis(rows.count, 1)
        values = block.values
        if block.missing is not None:
            values = np.where(block.missing, -1, values.astype(np.float64))
        self._watch_for_mask(rows, own)
        classes = rows.sizes
        if not isinstance(classes, int):
            classes = classes if rows.null is None else np.where(rows.null, MAX_CLASSES, classes)
            classes = classes.repeat(own.lengths)
        labels = marks.as_labels(
            values, classes, self.terms, lambda at: f"row {first_row + own.locate(at)[0]}"
        )
        width = int(own.lengths.max(initial=1))
        if rows.count * width > max(len(scores.values), rows.count):
            mask = np.zeros(len(scores.values), bool)
            kept = (labels >= 0) & (rows.lengths > 0).repeat(own.lengths)
            mask[(offsets_of(rows.lengths)[:-1].repeat(own.lengths) + labels)[kept]] = True
            return Block(mask, scores.axes)
        if own.width:
            return labels.reshape(rows.count, width)
        padded = np.full((rows.count, width), -1, np.int32)
        padded[np.arange(width) < own.lengths[:, None]] = labels
        return padded
