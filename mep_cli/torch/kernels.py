"""Picks the kernel for tensors, and runs it."""

import torch
from torch import Tensor

from mep_cli.kernels.limits import solve_within_limits
from mep_cli.kernels.native import loader
from mep_cli.kernels.signature import LEVELS, LOSSES, Request, Rows, Solution
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm
from mep_cli.torch import gradient, native, portable
from mep_cli.torch.rows import masks_of


def _why_not_native(scores: Tensor) -> str | None:
    if scores.is_cpu:
        return loader.why_missing()
    if scores.is_cuda and torch.version.cuda:  # AMD's GPUs go by that name too.
        return loader.why_no_cuda(scores.get_device())
    return f"the native kernels run on CPUs and NVIDIA GPUs only, and not on {scores.device}"


def _is_native(kernel: str, scores: Tensor) -> bool:
    if kernel == "portable":
        return False
    why_not = _why_not_native(scores)
    if why_not and kernel == "native":
        raise MepError(f'{why_not}. With kernel="auto" the portable one runs instead.')
    return not why_not


def solve(rows: Rows, request: Request, kernel: str) -> Solution:
    freely = native.solve if _is_native(kernel, rows.scores) else portable.solve
    return solve_within_limits(freely, masks_of, rows, request)


def packed(solution: Solution, names: tuple[str, ...]) -> Tensor:
    """Those fields side by side, as the C++ writes them."""
    return torch.cat([getattr(solution, name) for name in names], dim=-1)


def levels_and_losses(rows: Rows, norm: Norm, kernel: str) -> tuple[Tensor, Tensor]:
    if _is_native(kernel, rows.scores):
        return native.levels_and_losses(rows, norm)
    solution = portable.solve(rows, Request(norm, levels=True, losses=True))
    return packed(solution, LEVELS), packed(solution, LOSSES)


def loss_gradient(
    rows: Rows, levels: Tensor, losses: Tensor, weights: Tensor, norm: Norm, kernel: str
) -> Tensor:
    if _is_native(kernel, rows.scores):
        return native.gradient(rows, levels, losses, weights, norm)
    return gradient.gradient(rows, Solution.unpack(None, None, levels, losses), weights, norm)
