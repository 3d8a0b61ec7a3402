"""Lists the entries of each row that are likeliest to move: low positives and high negatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from mep_cli.kernels.signature import Rows
from mep_cli.torch.rows import distinct_labels, masks_of

_SEGMENT = 16


class ShortList(NamedTuple):
    values: Tensor
    positive: Tensor
    negative: Tensor
    is_skipped: Tensor  # For each row: whether it lacks a positive or a negative.
    # If entries were left out: no such positive is below the one, and no such negative above the
    # other. Where none of a side was, they are infinite.
    beyond: tuple[Tensor, Tensor] | None = None


def _largest(values: Tensor, count: int) -> Tensor:
    """Each row's `count` largest, in falling order. NaN is the largest of all."""
    segments = values.shape[-1] // _SEGMENT
    if segments >= 4 * count:
        # They lie in the `count` segments with the largest maxima, or past the last whole segment.
        whole, rest = values.split([segments * _SEGMENT, values.shape[-1] % _SEGMENT], dim=-1)
        whole = whole.unflatten(-1, (_SEGMENT, segments))
        best = whole.amax(dim=-2, keepdim=True).topk(count, dim=-1).indices
        chosen = whole.gather(-1, best.expand(*whole.shape[:-1], count))
        values = torch.cat([chosen.flatten(-2), rest], dim=-1)
    return values.topk(count, dim=-1).values


def _count(flags: Tensor) -> Tensor:
    return flags.sum(dim=-1, keepdim=True)


def _labelled(rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """The labels' scores, which of them count, and the scores with -inf for all but negatives."""
    columns, counts = distinct_labels(rows)
    values, negatives = rows.scores.gather(-1, columns), rows.scores
    if rows.where is not None:
        negatives = negatives.masked_fill(~rows.where, -torch.inf)
    return values, counts, negatives.scatter(-1, columns, -torch.inf)


def whole_rows(rows: Rows) -> ShortList:
    positive, negative = masks_of(rows)
    is_complete = positive.any(dim=-1, keepdim=True) & negative.any(dim=-1, keepdim=True)
    return ShortList(rows.scores, positive, negative, ~is_complete)


def short_list(rows: Rows, length: int) -> ShortList:
    """With `length` negatives; and all the labels, or as many positives of a mask."""
    places = torch.arange(length, device=rows.scores.device)
    if rows.marks.dtype == torch.bool:
        positive, negative = masks_of(rows)
        lows = -_largest((-rows.scores).masked_fill_(~positive, -torch.inf), length)
        positives, others = _count(positive), rows.scores.masked_fill(~negative, -torch.inf)
        is_low = places < positives
    else:
        lows, is_low, others = _labelled(rows)
        positives = _count(is_low)
    highs = _largest(others, length)
    negatives = (rows.scores.shape[-1] if rows.where is None else _count(rows.where)) - positives
    is_high = places < negatives
    return ShortList(
        values=torch.cat([lows, highs], dim=-1),
        positive=torch.cat([is_low, torch.zeros_like(is_high)], dim=-1),
        negative=torch.cat([torch.zeros_like(is_low), is_high], dim=-1),
        is_skipped=(positives == 0) | (negatives == 0),
        beyond=(
            lows[..., -1:].masked_fill(positives == _count(is_low), torch.inf),
            highs[..., -1:].masked_fill(negatives <= length, -torch.inf),
        ),
    )
