"""The operators' results with their derivatives in closed form. Nothing differentiates a solver.

Near given rows the projection is linear. So a result is the kernel's, plus a linear function of
`x - x.detach()`: that adds 0, and gives every mode of autograd and torch.func what it needs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mep_cli.kernels.signature import LEVELS, Rows
from mep_cli.torch import moves, operators
from mep_cli.torch.modes import has_tangent, is_kept_for_later
from mep_cli.torch.rows import masks_of

_FLOOR, _CEILING, _LOWEST, _HIGHEST = map(LEVELS.index, ("floor", "ceiling", "lowest", "highest"))


class Options(NamedTuple):
    """As the operators take them."""

    norm: str
    move: str = "both"
    low: float = -torch.inf
    high: float = torch.inf
    kernel: str = "auto"


def _fixed(rows: Rows) -> Rows:
    return Rows(rows.scores.detach(), rows.marks, rows.where, rows.margin.detach())


def _wants_derivatives(rows: Rows) -> bool:
    requires_grad = torch.is_grad_enabled() and (
        rows.scores.requires_grad or rows.margin.requires_grad
    )
    return requires_grad or is_kept_for_later() or has_tangent(rows.scores, rows.margin)


def _change(values: Tensor) -> Tensor:
    """0 with the derivative 1; but NaN where `values` are not finite, so choose before a sum."""
    return values - values.detach()


def _sum(chosen: Tensor, values: Tensor) -> Tensor:
    return torch.where(chosen, values, 0).sum(dim=-1, keepdim=True)


class _Changes:
    """How the floor and the ceiling follow the scores and the margin."""

    def __init__(self, rows: Rows, options: Options) -> None:
        self._roles, slopes = operators.moves(*_fixed(rows), *options)
        part, of_floor, of_ceiling = slopes.split(1, dim=-1)
        self.scores, self.margin = _change(rows.scores.to(slopes.dtype)), _change(rows.margin)
        mean = _sum(self.have(moves.SETS_LEVEL | moves.SPOILED), self.scores) * part
        self.floor, self.ceiling = mean + of_floor * self.margin, mean + of_ceiling * self.margin

    def have(self, roles: int) -> Tensor:
        return torch.bitwise_and(self._roles, roles) != 0

    def of_l2_gradient(self) -> Tensor:
        """That gradient is the scores less their targets."""
        level = torch.where(self.have(moves.NEGATIVE), self.ceiling, self.floor)
        return torch.where(self.have(moves.SETS_LEVEL), self.scores - level, 0)


def targets(rows: Rows, options: Options) -> Tensor:
    fixed, x = operators.targets(*_fixed(rows), *options), rows.scores
    if not _wants_derivatives(rows):
        return fixed
    changes = _Changes(rows, options)
    change = torch.where(changes.have(moves.DROPPED), changes.ceiling, changes.scores)
    change = torch.where(changes.have(moves.LIFTED | moves.SPOILED), changes.floor, change)
    change = change.masked_fill(changes.have(moves.AT_A_BOUND), 0)
    # An entry that stays is the score itself, and so keeps its bits.
    may_move = changes.have(moves.LIFTED | moves.DROPPED | moves.AT_A_BOUND | moves.SPOILED)
    stays = ~may_move & ((fixed == x) | x.isnan())
    moved = fixed - (0 - change).to(x.dtype)  # A sum would lose the sign of -0.
    return operators.with_bits_of(fixed, torch.where(stays, x, moved))


def floor_and_ceiling(rows: Rows, options: Options) -> tuple[Tensor, Tensor]:
    found = operators.levels(*_fixed(rows), *options)
    floor, ceiling = found[..., _FLOOR], found[..., _CEILING]
    if _wants_derivatives(rows):
        changes = _Changes(rows, options)
        floor, ceiling = floor + changes.floor[..., 0], ceiling + changes.ceiling[..., 0]
    return floor.to(rows.scores.dtype).contiguous(), ceiling.to(rows.scores.dtype).contiguous()


def gaps(rows: Rows, kernel: str) -> Tensor:
    found = operators.levels(*_fixed(rows), *Options("l1", kernel=kernel))
    lowest, highest = found[..., _LOWEST, None], found[..., _HIGHEST, None]
    gap = lowest - highest
    if _wants_derivatives(rows):
        x, (positive, negative) = rows.scores.to(gap.dtype), masks_of(rows)
        seen = operators.stored(rows.scores)
        for sign, side, extreme in ((1, positive, lowest), (-1, negative, highest)):
            ties = side & (gap.isnan() | ((seen == extreme) & gap.isfinite()))
            part = sign / ties.sum(dim=-1, keepdim=True).clamp(min=1).to(gap.dtype)
            gap = gap + _sum(ties, _change(x)) * part.masked_fill(gap.isnan(), torch.nan)
    return gap[..., 0]


def _negatives_total(gradient: Tensor) -> Tensor:
    """The derivative in the margin. Only a negative's gradient is ever above 0."""
    return gradient.clamp(min=0).sum(dim=-1, keepdim=True)


def losses(rows: Rows, norm: str, kernel: str) -> Tensor:
    if not has_tangent(rows.scores, rows.margin):
        return operators.loss(*rows, norm, kernel)[0]
    fixed, *state = operators.loss(*_fixed(rows), norm, kernel)
    ones = torch.ones_like(fixed)[..., None]
    gradient = operators.loss_gradient(*_fixed(rows), *state, ones, norm, kernel)
    dx = torch.where(gradient != 0, _change(rows.scores.to(fixed.dtype)), 0)
    change = (gradient * dx).sum(dim=-1, keepdim=True) + _negatives_total(gradient) * _change(
        rows.margin
    )
    if norm == "l2":
        residual = _Changes(rows, Options(norm, kernel=kernel)).of_l2_gradient()
        change = change + residual.square().sum(dim=-1, keepdim=True) / 2
    return fixed + change[..., 0]


def _save_for_loss(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *rows, ctx.norm, ctx.kernel = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*rows, *output[1:])


def loss_gradients(
    rows: Rows,
    levels: Tensor,
    losses: Tensor,
    weights: Tensor,
    norm: str,
    kernel: str,
    wants_margin: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Of each row's loss times its weight: in the scores, and in the margin if that is wanted."""
    if not (torch.is_grad_enabled() or wants_margin or has_tangent(weights)):  # As a rule.
        in_scores = operators.loss_gradient(*rows, levels, losses, weights, norm, kernel)
        return in_scores.to(rows.scores.dtype), None

    ones = torch.ones_like(levels[..., :1])
    gradient = operators.loss_gradient(*_fixed(rows), levels, losses, ones, norm, kernel)
    total = _negatives_total(gradient)
    if torch.is_grad_enabled() and norm == "l2":  # It may be differentiated again.
        changes = _Changes(rows, Options(norm, kernel=kernel))
        change = changes.of_l2_gradient()
        gradient, total = gradient + change, total + _sum(changes.have(moves.NEGATIVE), change)
    in_margin = (total * weights).sum_to_size(rows.margin.shape) if wants_margin else None
    return (gradient * weights).to(rows.scores.dtype), in_margin


def _loss_backward(ctx: Any, weights: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if weights is None:
        return (None,) * 6
    *rows, levels, losses = ctx.saved_tensors
    options = (ctx.norm, ctx.kernel, ctx.needs_input_grad[3])
    in_scores, in_margin = loss_gradients(Rows(*rows), levels, losses, weights[..., None], *options)
    return in_scores, None, None, in_margin, None, None


operators.loss.register_autograd(_loss_backward, setup_context=_save_for_loss)
