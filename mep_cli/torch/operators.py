"""The kernels as custom operators, so that torch.compile, vmap and tracing can pass them.

They take the four tensors of `Rows`, and then options. Each has a rule for its shapes and one for
vmap. Of the kernels, only `loss` has a derivative; see derivatives.py for the others.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from mep_cli.kernels.signature import LEVELS, LOSSES, Request, Rows
from mep_cli.rules.movement import Move, Movement
from mep_cli.rules.rows import Norm
from mep_cli.torch import kernels
from mep_cli.torch.modes import is_compiled_plainly
from mep_cli.torch.moves import SLOPES, find_moves
from mep_cli.torch.rows import new_for_rows


def _request(norm: str, move: str, low: float, high: float, targets: bool) -> Request:
    movement = Movement(cast(Move, move), low, high)
    return Request(cast(Norm, norm), targets=targets, levels=not targets, movement=movement)


@torch.library.custom_op("mep::targets", mutates_args=())
def targets(
    scores: Tensor,
    marks: Tensor,
    where: Tensor | None,
    margin: Tensor,
    norm: str,
    move: str,
    low: float,
    high: float,
    kernel: str,
) -> Tensor:
    request = _request(norm, move, low, high, targets=True)
    return kernels.solve(Rows(scores, marks, where, margin), request, kernel).targets.contiguous()


@torch.library.custom_op("mep::levels", mutates_args=())
def levels(
    scores: Tensor,
    marks: Tensor,
    where: Tensor | None,
    margin: Tensor,
    norm: str,
    move: str,
    low: float,
    high: float,
    kernel: str,
) -> Tensor:
    """Each row's `LEVELS`, side by side."""
    request = _request(norm, move, low, high, targets=False)
    return kernels.packed(
        kernels.solve(Rows(scores, marks, where, margin), request, kernel), LEVELS
    ).contiguous()


@torch.library.custom_op("mep::moves", mutates_args=())
def moves(
    scores: Tensor,
    marks: Tensor,
    where: Tensor | None,
    margin: Tensor,
    norm: str,
    move: str,
    low: float,
    high: float,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    """The roles of the entries and the slopes of the rows, as moves.py has them."""
    request = _request(norm, move, low, high, targets=False)
    roles, slopes = find_moves(Rows(scores, marks, where, margin), request, kernel)
    return roles, slopes.contiguous()


@torch.library.custom_op("mep::loss", mutates_args=())
def loss(
    scores: Tensor, marks: Tensor, where: Tensor | None, margin: Tensor, norm: str, kernel: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss; and for its gradient, its `LEVELS` and its `LOSSES`."""
    found = kernels.levels_and_losses(Rows(scores, marks, where, margin), cast(Norm, norm), kernel)
    found_levels, found_losses = (each.contiguous() for each in found)
    return (
        found_losses[..., 0].clone(memory_format=torch.contiguous_format),
        found_levels,
        found_losses,
    )


@torch.library.custom_op("mep::loss_gradient", mutates_args=())
def loss_gradient(
    scores: Tensor,
    marks: Tensor,
    where: Tensor | None,
    margin: Tensor,
    levels: Tensor,
    losses: Tensor,
    weights: Tensor,
    norm: str,
    kernel: str,
) -> Tensor:
    """That of each row's loss times its weight, in the working precision."""
    rows = Rows(scores, marks, where, margin)
    return kernels.loss_gradient(
        rows, levels, losses, weights, cast(Norm, norm), kernel
    ).contiguous()


@torch.library.custom_op("mep::copy", mutates_args=())
def _copy(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


def stored(values: Tensor) -> Tensor:
    """The numbers that an operator would see, without their derivative.

    torch.compile skips roundings to half precision, except in what it hands to an operator.
    """
    is_at_risk = torch.compiler.is_compiling() and values.element_size() == 2
    return _copy(values.detach()) if is_at_risk else values.detach()


@torch.library.custom_op("mep::with_bits", mutates_args=())
def _with_bits(values: Tensor, bits: Tensor) -> Tensor:
    return bits.view(values.dtype).clone(memory_format=torch.contiguous_format)


_with_bits.register_autograd(lambda _, gradient: (gradient, None))


@torch.library.custom_op("mep::bits", mutates_args=())
def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int16).clone(memory_format=torch.contiguous_format)


@_bits.register_fake
def _(values: Tensor) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int16)


def _may_lose_bits(values: Tensor) -> bool:
    """torch.compile moves floats of half precision through float32, which alters a NaN."""
    return values.dtype in (torch.float16, torch.bfloat16) and is_compiled_plainly()


def with_bits_of(exact: Tensor, values: Tensor) -> Tensor:
    """`values` with their derivative. `exact` has the same numbers, as an operator gave them."""
    return _with_bits(values, exact) if _may_lose_bits(values) else values


def carry(move: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """The `Carry` of kernels/ids.py."""
    moved = move(*tensors)
    if not _may_lose_bits(moved):
        return moved
    bits = [_bits(each.detach()) if each.is_floating_point() else each for each in tensors]
    return _with_bits(moved, move(*bits))


@_with_bits.register_fake
@_copy.register_fake
@targets.register_fake
def _(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


@levels.register_fake
def _(scores: Tensor, *_: Any) -> Tensor:
    return new_for_rows(scores, len(LEVELS))


@moves.register_fake
def _(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return scores.new_empty(scores.shape, dtype=torch.uint8), new_for_rows(scores, SLOPES)


@loss.register_fake
def _(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    found_levels, found_losses = (
        new_for_rows(scores, len(LEVELS)),
        new_for_rows(scores, len(LOSSES)),
    )
    return found_levels.new_empty(scores.shape[:-1]), found_levels, found_losses


@loss_gradient.register_fake
def _(scores: Tensor, *_: Any) -> Tensor:
    return new_for_rows(scores, scores.shape[-1])


def _over_mapped_axis(operator: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """To a kernel, the axis of a `vmap` is simply one more leading axis."""

    def rule(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
        def leading(argument: Any, axis: int | None) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            return argument[None] if axis is None else argument.movedim(axis, 0)

        scores, *others = map(leading, arguments, axes)
        found = operator(scores.expand(info.batch_size, *scores.shape[1:]), *others)
        return found, (0,) * len(found) if isinstance(found, tuple) else 0

    return rule


for _operator in (targets, levels, moves, loss, loss_gradient, _copy, _bits, _with_bits):
    _operator.register_vmap(_over_mapped_axis(_operator))
