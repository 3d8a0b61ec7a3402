"""The summed loss of an ordinary training step, without the operators.

On a small batch, their way through PyTorch's dispatcher takes longer than the kernels do.
"""

from typing import Any

import torch
from torch import Tensor

from mep_cli.kernels.signature import Rows
from mep_cli.rules.rows import Norm
from mep_cli.torch import derivatives, kernels
from mep_cli.torch.modes import has_tangent, is_eager, is_plain


def can_take(rows: Rows) -> bool:
    return (
        is_eager()
        and all(each is None or is_plain(each) for each in rows)
        and not rows.margin.requires_grad
        and not has_tangent(rows.scores, rows.margin)
    )


class _TotalLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, rows: Rows, divisor: Tensor | int, norm: Norm, kernel: str
    ) -> Tensor:
        levels, losses = kernels.levels_and_losses(rows, norm, kernel)
        ctx.save_for_backward(*rows, levels, losses)
        ctx.divisor, ctx.options = divisor, (norm, kernel)
        return losses.select(-1, 0).sum().div_(divisor)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, levels, losses = ctx.saved_tensors
        rows = Rows(*tensors)
        weights = (weight / ctx.divisor).view((1,) * levels.ndim)
        is_final = not torch.is_grad_enabled() and is_eager() and not has_tangent(weights)
        if is_final and is_plain(weights):
            gradient = kernels.loss_gradient(rows, levels, losses, weights, *ctx.options)
        else:
            gradient, _ = derivatives.loss_gradients(rows, levels, losses, weights, *ctx.options)
        return gradient, None, None, None, None


def total_loss(rows: Rows, divisor: Tensor | int, norm: Norm, kernel: str) -> Tensor:
    # Autograd sees only the tensors that are arguments by themselves.
    return _TotalLoss.apply(rows.scores, rows, divisor, norm, kernel)
