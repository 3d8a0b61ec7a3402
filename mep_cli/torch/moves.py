"""Which entries move, and which set the level. That is all that the derivatives depend on."""

from dataclasses import replace

import torch
from torch import Tensor

from mep_cli.kernels import keys, limits
from mep_cli.kernels.signature import Request, Rows, Solution
from mep_cli.rules.movement import FREE
from mep_cli.rules.rows import Norm, Status
from mep_cli.torch import gradient, kernels
from mep_cli.torch.rows import masks_of

# An entry's roles, as bits.
LIFTED, DROPPED, AT_A_BOUND, SPOILED, SETS_LEVEL, NEGATIVE = (1 << bit for bit in range(6))
# For each row: the part that each entry with SETS_LEVEL has in the floor, and the derivatives of
# the floor and of the ceiling in the margin. They are NaN for an invalid row.
SLOPES = 3


def _free_moves(rows: Rows, free: Solution, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """Those that are lifted, dropped, and set the level; by the level before it is rounded."""
    moved = free.status == Status.MOVED
    if norm == "l2":
        residual = gradient.gradient(rows, free, torch.ones_like(free.level), norm)
        return residual < 0, residual > 0, moved & (residual != 0)
    positive, negative = (moved & side for side in masks_of(rows))
    key, level = keys.to_key(rows.scores), keys.to_key(free.level)
    tied_above, ceiling = keys.l1_cutoffs(level, rows.margin)
    tied = (positive & (key == level)) | (negative & (key > tied_above) & (key <= ceiling))
    return positive & (key < level), negative & (key > ceiling), tied


def find_moves(rows: Rows, request: Request, kernel: str) -> tuple[Tensor, Tensor]:
    """The roles of the entries, and the slopes of the rows."""
    movement, (positive, negative) = request.movement, masks_of(rows)
    free = kernels.solve(rows, replace(request, levels=True, losses=True, movement=FREE), kernel)
    lifted, dropped, setters = _free_moves(rows, free, request.norm)
    status, has_level = free.status, free.status == Status.MOVED
    at_a_bound = at_low = torch.zeros_like(has_level)

    if not movement.is_free:
        status = limits.solve_within_limits(lambda *_: free, masks_of, rows, request).status
        level, key = limits.limited_level(rows, free, movement), keys.to_key(rows.scores)
        moved = status == Status.MOVED
        has_level, at_low = moved & level.exists, moved & level.at_low & ~level.at_high
        is_held = level.at_low | level.at_high
        as_if_free = ~is_held & (movement.move == "both")
        lifted = has_level & torch.where(as_if_free, lifted, positive & (key < level.key))
        is_above = keys.add_up(key, rows.margin) > level.key
        dropped = has_level & torch.where(as_if_free, dropped, negative & is_above)
        if movement.move == "positives":
            setters = negative & (key == keys.to_key(free.highest))
        elif movement.move == "negatives":
            setters = positive & (key == keys.to_key(free.lowest))
        setters = setters & has_level & ~is_held
        low, high = limits.bound_keys(rows, movement)
        at_a_bound = moved & ((positive & (key > high)) | (negative & (key < low)))

    invalid = status == Status.INVALID
    roles = torch.zeros(rows.scores.shape, dtype=torch.uint8, device=status.device)
    for role, flags in (
        (LIFTED, lifted),
        (DROPPED, dropped),
        (AT_A_BOUND, at_a_bound),
        (SPOILED, invalid & (positive | negative)),
        (SETS_LEVEL, setters),
        (NEGATIVE, negative),
    ):
        roles += flags.byte() * role
    part = 1 / setters.sum(dim=-1, keepdim=True).clamp(min=1).to(rows.margin.dtype)
    of_floor = (setters & negative).sum(dim=-1, keepdim=True) * part + at_low
    slopes = torch.cat([part, of_floor, of_floor - has_level.byte()], dim=-1)
    return roles, slopes.masked_fill(invalid, torch.nan)
