"""The loss, as a function and as a module."""

from typing import Any, Literal

import torch
from torch import Tensor

from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm, check_choice, check_norm
from mep_cli.torch.arguments import Rows, as_rows
from mep_cli.torch.solver import solve

Reduction = Literal["mean", "sum", "none"]


def _count(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return mask.sum(dim=1, keepdim=True).to(dtype)


def _row_losses(rows: Rows, norm: Norm) -> Tensor:
    """Once it is known which entries move, the loss is a formula that autograd can take."""
    found = solve(rows, norm)
    wide = found.u.dtype
    lifted = found.positive & (found.u < found.level)
    dropped = found.negative & (found.u > found.level)
    tied = found.u == found.level
    u = rows.scores.gather(1, found.columns).to(wide) - found.origin + rows.margin * found.negative
    u_of_all = u
    if norm == "l2":
        moved = lifted | dropped
        u = u.masked_fill(~moved, 0)
        level = u.sum(dim=1, keepdim=True) / _count(moved, wide).clamp(min=1)
        losses = (u - level).masked_fill(~moved, 0).square().sum(dim=1) / 2
    else:
        # indicator(top k of u) - mask, where entries tied at the level share the places left.
        lifted |= tied & found.positive
        share = (_count(lifted, wide) - _count(dropped, wide)) / _count(tied, wide).clamp(min=1)
        gradient = dropped.to(wide) + tied * share - lifted.to(wide)
        losses = (gradient * (u - found.level).masked_fill(gradient == 0, 0)).sum(dim=1)
    # An invalid row's gradient is NaN too, since loss scaling looks at gradients alone.
    spoiled = u_of_all.masked_fill(~found.invalid, 0).sum(dim=1) * torch.where(
        found.invalid[:, 0], torch.nan, 0
    )
    return (losses + spoiled).to(rows.margin.dtype)


def loss(
    scores: Tensor,
    mask: Any = None,
    *,
    margin: float | Tensor,
    labels: Any = None,
    top: int | None = None,
    where: Any = None,
    norm: Norm = "l2",
    dim: int | None = None,
    axis: int | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """The distance from each row to its projection `z`: |x - z|^2 / 2 in L2, and |x - z| in L1.

    The arguments and the values are those of `mep_cli.loss`. The loss of half types is float32,
    with or without autocast.

    Args:
        dim: The dimension of the classes, by default the last. `axis` is another name for it.
        reduction: "none" gives a loss for each row. "mean" divides their sum by the number of rows
            that have a positive, and is 0 if none has.
        ignore_index: A label that means no label, as every negative one does.

    Example:
        >>> loss(torch.tensor([[2.0, 3.0, 0.0]]), labels=[0], margin=1.0)
        tensor(1.)
    """
    check_norm(norm)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if dim is not None and axis is not None:
        raise MepError("dim and axis are one argument; give only one")
    dim = next((given for given in (dim, axis) if given is not None), -1)
    rows = as_rows(
        scores,
        margin,
        dim,
        mask=mask,
        labels=labels,
        top=top,
        where=where,
        ignore_index=ignore_index,
    )
    losses = _row_losses(rows, norm)
    if reduction == "none":
        return losses.reshape(rows.leading)
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / (rows.positives >= 0).any(dim=1).sum().clamp(min=1)


class MEPLoss(torch.nn.Module):
    """`loss` as a module, to put in the place of `torch.nn.CrossEntropyLoss`.

    A target that is boolean or has the input's shape is a mask; any other holds class ids.

    Example:
        >>> MEPLoss(margin=1.0)(torch.tensor([[2.0, 3.0, 0.0]]), torch.tensor([0]))
        tensor(1.)
    """

    def __init__(
        self,
        margin: float | Tensor,
        *,
        norm: Norm = "l2",
        dim: int = -1,
        reduction: Reduction = "mean",
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        check_norm(norm)
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.margin = margin
        self.norm: Norm = norm
        self.dim = dim
        self.reduction: Reduction = reduction
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor, where: Tensor | None = None) -> Tensor:
        is_mask = target.dtype == torch.bool or target.shape == input.shape
        return loss(
            input,
            target if is_mask else None,
            labels=None if is_mask else target,
            margin=self.margin,
            where=where,
            norm=self.norm,
            dim=self.dim,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
        )

    def extra_repr(self) -> str:
        return f"margin={self.margin}, norm={self.norm!r}, reduction={self.reduction!r}"
