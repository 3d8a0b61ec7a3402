"""Finds the few entries of each row that move, and the level. No gradient flows through here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mep_cli.rules.rows import Norm
from mep_cli.torch.arguments import Rows

_FIRST_CANDIDATES = 32
_SEGMENT = 16


@dataclass(frozen=True)
class Solution:
    """For each row, a list that holds its positives and every negative at or above the level."""

    columns: Tensor
    positive: Tensor
    negative: Tensor
    origin: Tensor  # The least positive, from which `u` and `level` count.
    u: Tensor
    level: Tensor
    moves: Tensor
    invalid: Tensor


def _largest(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` largest entries, in order. NaN is the largest of all."""
    rows, n = scores.shape
    segments = n // _SEGMENT
    if segments < 4 * count:
        return scores.topk(count, dim=1).indices
    # They lie in the `count` segments with the largest maxima, or past the last whole segment.
    tops = scores[:, : segments * _SEGMENT].unflatten(1, (_SEGMENT, segments)).amax(dim=1)
    steps = torch.arange(_SEGMENT, device=scores.device) * segments
    columns = (tops.topk(count, dim=1).indices[:, None, :] + steps[:, None]).flatten(1)
    rest = torch.arange(segments * _SEGMENT, n, device=scores.device).expand(rows, -1)
    columns = torch.cat([columns, rest], dim=1)
    return columns.gather(1, scores.gather(1, columns).topk(count, dim=1).indices)


def _l2_level(u: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
    """phi is linear between sorted entries, so its root is the mean of those beyond it."""
    u, order = u.sort(dim=1)
    lifts, drops = positive.gather(1, order), negative.gather(1, order)

    def beyond(values: Tensor) -> Tensor:
        """For a level just above each entry: the sum over positives below and negatives above."""
        below = (values * drops).cumsum(dim=1)
        return (values * lifts).cumsum(dim=1) + below[:, -1:] - below

    count, total = beyond(torch.ones_like(u)), beyond(u)
    last = ((count * u < total).sum(dim=1, keepdim=True) - 1).clamp(min=0)
    return total.gather(1, last) / count.gather(1, last).clamp(min=1)


def _solve_list(rows: Rows, others: Tensor, norm: Norm) -> Solution:
    ids, margin = rows.positives, rows.margin
    n, k = rows.scores.shape[1], (ids >= 0).sum(dim=1, keepdim=True)
    columns = torch.cat([ids.clamp(min=0), others], dim=1)
    known = ids.sort(dim=1).values
    is_other = (
        known.gather(1, torch.searchsorted(known, others.contiguous()).clamp(max=ids.shape[1] - 1))
        != others
    )
    if rows.where is not None:
        is_other &= rows.where.gather(1, others)
    positive = torch.cat([ids >= 0, torch.zeros_like(is_other)], dim=1)
    negative = torch.cat([torch.zeros_like(ids, dtype=torch.bool), is_other], dim=1)

    x = rows.scores.gather(1, columns).to(margin.dtype)
    x = x.masked_fill(x.abs() < torch.finfo(x.dtype).tiny, 0)
    lowest = x.masked_fill(~positive, torch.inf).amin(dim=1, keepdim=True)
    highest = x.masked_fill(~negative, -torch.inf).amax(dim=1, keepdim=True)
    complete = (k > 0) & (k < (n if rows.where is None else rows.where.sum(dim=1, keepdim=True)))
    invalid = complete & ~((lowest > -torch.inf) & (highest < torch.inf))
    # Together these three are the exact comparison.
    meets = (
        (lowest - highest >= margin) & (lowest - margin >= highest) & (lowest >= highest + margin)
    )
    moves = complete & ~invalid & ~meets
    positive, negative = positive & moves, negative & moves

    wide = torch.float32 if x.device.type == "mps" else torch.float64
    origin = lowest.masked_fill(~moves, 0).to(wide)
    u = (x.to(wide) - origin + margin * negative).masked_fill(~(positive | negative), -torch.inf)
    if norm == "l1":
        level = u.sort(dim=1, descending=True).values.gather(1, k.clamp(max=u.shape[1] - 1))
    else:
        top = u.masked_fill(~negative, 0).amax(dim=1, keepdim=True)
        level = _l2_level(u.clamp(min=0).minimum(top), positive, negative)
    level = level.masked_fill(~moves, 0)
    floor = (origin + level).to(rows.scores.dtype)
    floor = torch.where(
        floor - origin < level, floor.nextafter(torch.full_like(floor, torch.inf)), floor
    )
    room = floor.to(wide) + torch.finfo(floor.dtype).max
    invalid |= moves & ~(floor.isfinite() & (room >= margin))
    return Solution(
        columns=columns,
        positive=positive,
        negative=negative,
        origin=origin,
        u=u,
        level=level,
        moves=moves,
        invalid=invalid,
    )


def solve(rows: Rows, norm: Norm) -> Solution:
    """Tries the largest entries, and more of them while any that is left out could matter."""
    rows = Rows(
        rows.leading, rows.scores.detach(), rows.positives, rows.where, rows.margin.detach()
    )
    scores = rows.scores if rows.where is None else rows.scores.masked_fill(~rows.where, -torch.inf)
    n, count = scores.shape[1], _FIRST_CANDIDATES + 2 * rows.positives.shape[1]
    while True:
        others = _largest(scores, min(count, n))
        solution = _solve_list(rows, others, norm)
        last = scores.gather(1, others[:, -1:]).to(solution.origin.dtype)
        reaches = last - solution.origin + rows.margin >= solution.level
        if count >= n or not (solution.moves & reaches).any():
            return solution
        count *= 8
