"""`linear_loss`, and the custom operators that let torch.compile pass it."""

from typing import Any, cast

import torch
from torch import Tensor

from mep_cli.kernels.signature import KernelName
from mep_cli.rules.errors import MepError
from mep_cli.rules.heads import check_head
from mep_cli.rules.rows import Norm
from mep_cli.torch import linear_passes
from mep_cli.torch.arguments import as_rows
from mep_cli.torch.linear_passes import Operands, ShortGradients
from mep_cli.torch.losses import Reduction, check_options, rows_with_a_positive

# Both passes read their lists' lengths back from the device, which a CUDA graph cannot record.
# PyTorch has a tag for that from 2.8 on.
_UNSAFE = getattr(torch.Tag, "cudagraph_unsafe", None)
_READS_BACK: dict[str, Any] = {} if _UNSAFE is None else {"tags": (_UNSAFE,)}


@torch.library.custom_op("mep::linear_loss", mutates_args=(), **_READS_BACK)
def _losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    margin: Tensor,
    norm: str,
    kernel: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row's loss, and the fields of `Lists`."""
    inputs = Operands(hidden, weight, bias, labels, margin)
    with torch.autocast(hidden.device.type, enabled=False):
        losses, lists = linear_passes.forward(inputs, cast(Norm, norm), kernel)
    return losses, *lists


@torch.library.custom_op("mep::linear_loss_gradients", mutates_args=(), **_READS_BACK)
def _gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    margin: Tensor,
    columns: Tensor,
    slopes: Tensor,
    is_crowded: Tensor,
    weights: Tensor,
    norm: str,
    kernel: str,
    wants_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs, options = Operands(hidden, weight, bias, labels, margin), (cast(Norm, norm), kernel)
    with torch.autocast(hidden.device.type, enabled=False):
        lists = ShortGradients(columns, slopes, is_crowded)
        return linear_passes.backward(inputs, lists, weights, *options, wants_weight)


@_losses.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs = Operands(*arguments[:5])
    return inputs.margin.new_empty(inputs.hidden.shape[0]), *linear_passes.empty_lists(inputs)


@_gradients.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    (hidden, weight, _, _, margin), wants_weight = arguments[:5], arguments[-1]
    of_weight = weight.shape if wants_weight else (0, weight.shape[1])
    return tuple(map(margin.new_empty, (hidden.shape, of_weight, weight.shape[:1], margin.shape)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.norm, ctx.kernel = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *output[1:])


def _backward(ctx: Any, weights: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if weights is None:
        return (None,) * 7
    saved, is_wanted = ctx.saved_tensors, ctx.needs_input_grad
    found = _gradients(*saved, weights[:, None], ctx.norm, ctx.kernel, is_wanted[1])
    in_hidden, in_weight, in_bias, in_margin = (
        gradient.to(saved[place].dtype) if is_wanted[place] else None
        for gradient, place in zip(found, (0, 1, 2, 4), strict=True)
    )
    return in_hidden, in_weight, in_bias, None, in_margin, None, None


_losses.register_autograd(_backward, setup_context=_save)


def _in_one_dtype(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """That in which `hidden @ weight.T` would be taken."""
    dtype, device = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    return hidden.to(dtype), weight.to(dtype)


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    *,
    labels: Any,
    margin: float | Tensor,
    bias: Tensor | None = None,
    norm: Norm = "l2",
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    kernel: KernelName = "auto",
) -> Tensor:
    """`loss(hidden @ weight.T + bias, labels=labels, ...)`, without ever holding those logits.

    It has the same value and gradients, and costs about one matrix product where cross-entropy
    costs three. It can be differentiated once, with `backward` or `torch.autograd.grad`.

    Args:
        hidden: (..., width).
        weight: (classes, width), as `torch.nn.Linear` holds it.
        bias: One for each class.

    Example:
        >>> weight = torch.tensor([[2.0], [3.0], [0.0]])
        >>> linear_loss(torch.ones(1, 1), weight, labels=[0], margin=1.0)
        tensor(1.)
    """
    check_options(norm, reduction, kernel)
    for name, given in {
        "hidden": hidden,
        "weight": weight,
        "bias": weight if bias is None else bias,
    }.items():
        if not isinstance(given, Tensor) or not given.is_floating_point():
            raise MepError(f"{name}: give a tensor of floats")
    check_head(hidden.shape, weight.shape, None if bias is None else bias.shape)
    hidden, weight = _in_one_dtype(hidden, weight)
    leading = hidden.shape[:-1]
    dtype = hidden.dtype if bias is None else torch.promote_types(hidden.dtype, bias.dtype)
    # It has the logits' shape and dtype, and no memory.
    stand_in = hidden.new_zeros((), dtype=dtype).expand(*leading, weight.shape[0])
    marks = {"mask": None, "labels": labels, "top": None, "where": None}
    rows = as_rows(stand_in, margin, -1, ignore_index=ignore_index, is_for_a_loss=True, **marks)
    hidden, ids, margins = (
        each.expand(*leading, -1).unsqueeze(0).flatten(0, -2)
        for each in (hidden, rows.marks, rows.margin)
    )
    losses = _losses(hidden, weight, bias, ids, margins, norm, kernel)[0]
    if reduction == "none":
        return losses.reshape(leading)
    return losses.sum() if reduction == "sum" else losses.sum() / rows_with_a_positive(rows)
