"""Rows that hold only some classes, for the `project` of JAX and of PyTorch.

The results are those of `rows/ids.py`, but no shape and no branch here depends on a value.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from mep_cli.kernels.arrays import column_numbers, first_equal, library_of, row_sums, take, where
from mep_cli.kernels.signature import AnyArray, Rows
from mep_cli.rules.movement import Move

# From scores to numbers that compare as their stored values do, whatever a compiler does to floats.
Ranks = Callable[[AnyArray], AnyArray]
# `carry(move, *arrays)` is `move(*arrays)`, for a `move` that only picks among the entries of
# floats. It keeps their bits, which a compiler's own moves of floats may not.
Carry = Callable[..., AnyArray]


class _Entries(NamedTuple):
    scores: AnyArray
    ids: AnyArray
    positive: AnyArray
    live: AnyArray


def _any(flags: AnyArray) -> AnyArray:
    return flags.any(axis=-1, keepdims=True)


def _joined(*parts: AnyArray) -> AnyArray:
    return library_of(parts[0]).concatenate(parts, axis=-1)


def _columns(array: AnyArray, start: int, stop: int) -> AnyArray:
    return array[..., start:stop]


def _place_labels(
    row: _Entries,
    labels: AnyArray,
    absent: AnyArray,
    own: AnyArray,
    move: Move,
    ranks_of: Ranks,
    carry: Carry,
) -> tuple[_Entries, AnyArray]:
    """Each absent label takes the place of its row's lowest negative; of equals, the last.

    That entry goes to a spare column, and is still solved. Also gives the labels left absent.
    """
    xp, columns, spares = library_of(labels), column_numbers(row.ids), []
    for i in range(labels.shape[-1]):
        label, score = labels[..., i, None], carry(partial(_columns, start=i, stop=i + 1), own)
        negative = row.live & ~row.positive
        may_go = negative & (row.scores < math.inf)
        ranks = ranks_of(carry(where, may_go, row.scores, xp.full_like(score, math.inf)))
        is_lowest = ranks == xp.amin(ranks, axis=-1, keepdims=True)
        place = xp.amax(where(is_lowest, columns, 0), axis=-1, keepdims=True)
        is_placed = absent[..., i, None] & _any(may_go) & (row_sums(negative) > 1)
        lowest = carry(take, row.scores, place)
        spares.append(_Entries(lowest, take(row.ids, place), xp.zeros_like(is_placed), is_placed))
        if move == "positives":  # It is lifted from wherever it starts.
            least = xp.full_like(lowest, xp.finfo(lowest.dtype).min)
            start = carry(where, lowest == -math.inf, least, lowest)
            score = carry(where, xp.isnan(score), start, score)
        here = is_placed & (columns == place)
        scores, ids = carry(where, here, score, row.scores), where(here, label, row.ids)
        row = _Entries(scores, ids, row.positive | here, row.live)
        absent = absent & ~(is_placed & (labels == label))  # It may be repeated.
    joined = [carry(_joined, *parts) for parts in zip(row, *spares, strict=True)]
    return _Entries(*joined), absent


def _repeats(row: _Entries, ranks_of: Ranks) -> tuple[AnyArray, AnyArray]:
    """The column that stands for each entry's class, and the rows that have two scores for one.

    A score of -inf is left out, since padding often has that and the id 0.
    """
    columns, ranks = column_numbers(row.ids), ranks_of(row.scores)
    first = first_equal(where(row.live & (row.scores != -math.inf), row.ids, ~columns))
    differs = (ranks != take(ranks, first)) | library_of(ranks).isnan(row.scores)
    clashing = _any(differs & (first != columns))
    return where(clashing, columns, first), clashing


def _spread(targets: AnyArray, first: AnyArray) -> AnyArray:
    """Repeats get their class's target. Others are not gathered, since that may alter a NaN."""
    return where(first == column_numbers(first), targets, take(targets, first))


def project_with_ids(
    project: Callable[[Rows], AnyArray],
    ranks_of: Ranks,
    carry: Carry,
    rows: Rows,
    ids: AnyArray,
    labels: AnyArray,
    own: AnyArray | None,
    move: Move,
) -> tuple[AnyArray, AnyArray]:
    """The targets and their ids. The marks of `rows` say which entries are not padding.

    `labels` and their `own` scores have an axis for each row's labels.
    """
    xp, n, live, needed = library_of(ids), ids.shape[-1], rows.marks, labels >= 0
    if rows.where is not None:
        live, needed = live & rows.where, needed & _any(rows.where)
    hits = (labels[..., :, None] == ids[..., None, :]) & needed[..., None]
    row, absent = _Entries(rows.scores, ids, hits.any(axis=-2), live), needed & ~hits.any(axis=-1)
    if own is None and move == "positives":
        own = xp.full_like(labels, math.nan, dtype=rows.scores.dtype)
    if own is not None and n:
        row, absent = _place_labels(row, labels, absent, own, move, ranks_of, carry)

    first, clashing = _repeats(row, ranks_of)
    unusable = _any(absent) | (clashing & _any(row.positive & row.live))
    margin = rows.margin * where(unusable, math.nan, xp.ones_like(rows.margin))
    is_first = first == column_numbers(first)
    targets = project(Rows(row.scores, row.positive, row.live & is_first, margin))
    targets = carry(partial(_columns, start=0, stop=n), carry(_spread, targets, first))
    return targets, where(xp.isnan(targets), ids, row.ids[..., :n])  # An invalid row keeps its own.
