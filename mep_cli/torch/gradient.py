"""The gradient of the loss in plain torch operations. gradient.h has the same formulas."""

import torch
from torch import Tensor

from mep_cli.kernels import keys
from mep_cli.kernels.signature import Rows, Solution
from mep_cli.rules.rows import Norm
from mep_cli.torch.rows import label_places


def _unweighted(
    x: Tensor, solution: Solution, margin: Tensor, norm: Norm, are_positives: bool
) -> Tensor:
    """Right for the rows that moved, if all their entries were of that side."""
    level, detail = keys.to_key(solution.level), solution.loss_detail
    if norm == "l2":
        offset = x - keys.to_float(keys.origin_of(level, keys.to_key(solution.lowest)))
        if are_positives:
            return offset.sub_(detail).clamp_(max=0)
        return offset.add_(margin).sub_(detail).clamp_(min=0)
    x = keys.widen(x)
    if are_positives:
        return torch.where(x < solution.level, -1, (x == solution.level) * (detail - 1))
    tied_above, ceiling = map(keys.to_float, keys.l1_cutoffs(level, margin))
    return ((x > tied_above) * detail).masked_fill_(x > ceiling, 1)


def gradient(rows: Rows, solution: Solution, weights: Tensor, norm: Norm) -> Tensor:
    """Of each row's loss times its weight, in the working precision."""
    x = rows.scores
    found = _unweighted(x, solution, rows.margin, norm, are_positives=False)
    if rows.marks.dtype == torch.bool:
        found = torch.where(rows.marks, _unweighted(x, solution, rows.margin, norm, True), found)
    else:
        columns, _ = label_places(rows)
        found.scatter_(
            -1, columns, _unweighted(x.gather(-1, columns), solution, rows.margin, norm, True)
        )
    invalid, still = solution.floor.isnan(), solution.floor == -torch.inf
    found.mul_(weights.masked_fill(invalid, torch.nan))
    return found.masked_fill_(still if rows.where is None else still | ~rows.where, 0)
