"""Turns a job's opened arrays into chunks of rows whose masks and labels are checked."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mep_cli.formats.base import Array
from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.jobs.following import Follower, count_rest, counts_differ, read_whole
from mep_cli.jobs.groups import Groups, check_ids
from mep_cli.jobs.opening import Opened, terms_of
from mep_cli.jobs.pieces import Aligned, Chunk, cut, null_lists
from mep_cli.jobs.sources import Use
from mep_cli.rules import marks
from mep_cli.rules.dtypes import cast
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_CLASSES, check_classes

_TELLING_ROWS = 1000


def _as_floats(block: Block, dtype: np.dtype) -> Block:
    values = cast(block.values, dtype)
    if block.missing is not None and block.values.dtype.kind != "f":
        values[block.missing] = np.nan
    return replace(block, values=values)


def _with_nan_for_null(block: Block, like: Axis) -> Block:
    """Null rows as NaN of the length that they have in `like`, as an array stores them."""
    own = block.axes[-1]
    null = null_lists(own)
    if null is None or own.count != like.count:
        return block
    lengths = np.where(null, like.lengths, own.lengths)
    values = np.full(lengths.sum(), np.nan, block.values.dtype)
    values[~null.repeat(lengths)] = block.values
    return Block(values, (*block.axes[:-1], Axis(own.count, lengths)))


def _locate(axis: Axis, flat: int) -> tuple[int, int]:
    offsets = offsets_of(axis.lengths)
    row = int(np.searchsorted(offsets, flat, side="right")) - 1
    return row, flat - int(offsets[row])


def _as_mask(block: Block, array: Array, first_row: int) -> Block:
    def place(flat: int) -> str:
        row, column = _locate(block.axes[-1], flat)
        return f"row {first_row + row}, column {column}"

    if block.missing is not None and block.missing.any():
        raise MepError(
            f"{array.name}: {place(int(block.missing.argmax()))} is null. Make it 0 or 1."
        )
    return replace(block, values=marks.as_mask(block.values, terms_of(array), place))


class Aligner:
    def __init__(
        self, opened: Opened, dtype: np.dtype, reference_dtype: np.dtype | None = None
    ) -> None:
        self.opened, self.first = opened, opened.first
        self.dtype, self.reference_dtype = dtype, reference_dtype or dtype
        self.first_row = 0
        self.usual_width = self.first.shape[-1]
        self.is_ragged = False
        self._mask_like: int | None = 0  # Rows whose labels look like a mask, until one does not.
        arrays = dict(opened.arrays)
        del arrays["first"]
        self.shared: dict[Use, np.ndarray] = {}
        for use in opened.shared:
            array = arrays.pop(use)
            self.shared[use] = _as_mask(read_whole(array), array, 0).values
        self.groups = None
        if "groups" in arrays:
            is_square = "column_groups" not in arrays
            check_ids(arrays["groups"])
            columns = arrays.pop("groups" if is_square else "column_groups")
            self.groups = Groups(columns, self.first.shape, is_square)
        self.followers = {use: Follower(array, opened.size) for use, array in arrays.items()}

    @property
    def classes(self) -> int | None:
        """The length of the rows so far, unless it varies."""
        return None if self.is_ragged else self.usual_width

    def _check_lengths(self, scores: Block, other: Block, array: Array, depth: int) -> None:
        """The lists of both must be equally long, down to `depth` axes."""
        for level, (ours, theirs) in enumerate(
            zip(scores.axes[:depth], other.axes, strict=False), 1
        ):
            if isinstance(ours.sizes, int) and isinstance(theirs.sizes, int):
                continue  # Their shapes were compared.
            differ = ours.lengths != theirs.lengths
            if level == len(scores.axes) and (null := null_lists(ours)) is not None:
                differ &= ~null
            if differ.any():
                at = int(differ.argmax())
                if level < len(scores.axes):
                    place = f"a list after row {self.first_row}"
                else:
                    place = f"row {self.first_row + at}"
                raise MepError(
                    f"{array.name}: {place} has {theirs.lengths[at]} entries, but that of "
                    f"{self.first.name} has {ours.lengths[at]}. Give both the same shape."
                )

    def _check_width(self, rows: Axis, width: int, name: str) -> None:
        differ = rows.lengths != width
        if (null := null_lists(rows)) is not None:
            differ &= ~null
        if differ.any():
            at = int(differ.argmax())
            raise MepError(
                f"{name}: has {width} entries, but row {self.first_row + at} of {self.first.name} "
                f"has {rows.lengths[at]}. Give both the same length."
            )

    def _watch_for_mask(self, rows: Axis, labels: Axis, array: Array) -> None:
        """Lists of labels that are all as long as their rows are a mask. The first rows decide."""
        if self._mask_like is None:
            return
        telling = (rows.lengths > 1) & (labels.lengths > 0)
        alike = (rows.lengths == labels.lengths)[telling][: _TELLING_ROWS - self._mask_like]
        self._mask_like = self._mask_like + len(alike) if alike.all() else None
        if self._mask_like == _TELLING_ROWS:
            raise marks.likely_mask(terms_of(array))

    def _labels(self, scores: Block, block: Block, array: Array) -> np.ndarray | Block:
        """Ids padded with -1, or a mask where that is smaller."""
        rows, terms = scores.axes[-1], terms_of(array)
        own = block.axes[-1] if len(block.axes) == len(scores.axes) else Axis(rows.count, 1)
        values = block.values
        if block.missing is not None:
            values = np.where(block.missing, -1, values.astype(np.float64))
        self._watch_for_mask(rows, own, array)
        classes = rows.sizes
        if not isinstance(classes, int):
            classes = classes if rows.null is None else np.where(rows.null, MAX_CLASSES, classes)
            classes = classes.repeat(own.lengths)
        ids = marks.as_labels(
            values, classes, terms, lambda at: f"row {self.first_row + _locate(own, at)[0]}"
        )
        width = int(own.lengths.max(initial=1))
        if rows.count * width > max(len(scores.values), rows.count):
            mask = np.zeros(len(scores.values), bool)
            kept = (ids >= 0) & (rows.lengths > 0).repeat(own.lengths)
            mask[(offsets_of(rows.lengths)[:-1].repeat(own.lengths) + ids)[kept]] = True
            return Block(mask, scores.axes)
        if own.width:
            return ids.reshape(rows.count, width)
        padded = np.full((rows.count, width), -1, np.int32)
        padded[np.arange(width) < own.lengths[:, None]] = ids
        return padded

    def _align(self, scores: Block, taken: dict[Use, Block]) -> Aligned:
        rows, arrays = scores.axes[-1], self.opened.arrays
        masks: dict[Use, Block | np.ndarray] = dict(self.shared)
        labels = reference = None
        for use, row in self.shared.items():
            self._check_width(rows, len(row), arrays[use].name)
        for use, block in taken.items():
            if use == "reference":
                block = _with_nan_for_null(_as_floats(block, self.reference_dtype), rows)
            if use != "groups":
                self._check_lengths(
                    scores, block, arrays[use], len(scores.axes) - (use == "labels")
                )
            if use == "labels":
                named = self._labels(scores, block, arrays[use])
                if isinstance(named, Block):
                    masks["mask"] = named
                else:
                    labels = named
            elif use == "reference":
                reference = block
            elif use != "groups":
                masks[use] = _as_mask(block, arrays[use], self.first_row)
        if self.groups:
            self._check_width(rows, len(self.groups.columns), self.groups.name)
            masks |= self._group_masks(self.groups, rows, taken.get("groups"), masks.get("where"))
        return Aligned(scores, masks.get("mask"), labels, masks.get("where"), reference)

    def _group_masks(
        self, groups: Groups, rows: Axis, ids: Block | None, where: Block | np.ndarray | None
    ) -> dict[Use, Block | np.ndarray]:
        if ids is not None:
            mask = groups.queries(ids, self.opened.arrays["groups"].name)
            return {"mask": Block.dense(mask, mask.shape)}
        mask, live = groups.square(self.first_row, rows.count)
        if isinstance(where, Block):
            whole = where.axes[-1].lengths == live.shape[1]  # The others go with null scores.
            live[whole] &= where.values[whole.repeat(where.axes[-1].lengths)].reshape(
                -1, live.shape[1]
            )
        elif where is not None:
            live &= where
        return {"mask": Block.dense(mask, mask.shape), "where": Block.dense(live, live.shape)}

    def _check_end(self, records: int) -> None:
        for follower in self.followers.values():
            if count := follower.surplus():
                raise counts_differ(self.first, f"{records:,}", follower.array, count)
        if self._mask_like:
            raise marks.likely_mask(terms_of(self.opened.arrays["labels"]))
        if self.groups and self.groups.is_square:
            self.groups.check_size(records, "rows")
        for use, row in self.shared.items():
            array = self.opened.arrays[use]
            if len(array.shape) == 1 and len(self.first.shape) == 2 and records == len(row) > 1:
                raise marks.row_or_column(len(row), terms_of(array))

    def __iter__(self) -> Iterator[Chunk]:
        blocks, records = self.first.blocks(self.opened.size), 0
        for block in blocks:
            records += block.records
            taken = {}
            for use, follower in self.followers.items():
                if (part := follower.take(block.records)) is None:
                    count = count_rest(self.first, records, blocks)
                    raise counts_differ(self.first, count, follower.array, f"{follower.seen:,}")
                taken[use] = part
            scores = _as_floats(block, self.dtype)
            rows = scores.axes[-1]
            if not isinstance(rows.sizes, int):
                check_classes(int(rows.sizes.max(initial=0)), self.first.name)
            self.usual_width = self.usual_width or rows.width
            self.is_ragged |= rows.width != self.usual_width
            yield Chunk(
                self.first_row, scores, list(cut(self._align(scores, taken), self.usual_width))
            )
            self.first_row += rows.count
        self._check_end(records)
