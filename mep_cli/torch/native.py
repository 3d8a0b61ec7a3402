"""The native kernels on tensors. They read them in place, unless their rows are strided."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mep_cli.kernels.arrays import dtype_of
from mep_cli.kernels.native import c_entry
from mep_cli.kernels.signature import COMPARED_LABELS, LEVELS, LOSSES, Request, Rows, Solution
from mep_cli.rules.rows import Norm
from mep_cli.torch.rows import masks_of, precision_of

# The status, the targets, the levels and the losses: each a tensor, or None if it is not wanted.
Outputs = tuple[Any, ...]


def _in_c_order(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """It asks first, since even a conversion that changes nothing takes microseconds."""
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.to(dtype).resolve_neg().contiguous()


def _operand(tensor: Tensor, dtype: torch.dtype, scores: Tensor) -> Tensor:
    """With one row for all, or one for each row of the scores."""
    shape = tensor.shape
    is_one_row = tensor.numel() == shape[-1]
    if not is_one_row and shape[:-1] != scores.shape[:-1]:
        tensor = tensor.expand(*scores.shape[:-1], -1)
    return _in_c_order(tensor, dtype)


def _matrix(tensor: Tensor) -> c_entry.Matrix:
    width = tensor.shape[-1]
    return tensor.data_ptr(), tensor.numel() // width, width


def _in_place(rows: Rows) -> Rows:
    """As a kernel can read them. The caller must hold these for as long as it runs."""
    scores, marks, where, margin = rows
    is_mask = marks.dtype == torch.bool
    if not is_mask and marks.shape[-1] > COMPARED_LABELS and scores.is_cuda:
        margin = torch.where((marks >= scores.shape[-1]).any(-1, keepdim=True), torch.nan, margin)
        marks, is_mask = masks_of(rows._replace(where=None))[0], True
    return Rows(
        _in_c_order(scores, scores.dtype),
        _operand(marks, torch.bool if is_mask else torch.int32, scores),
        None if where is None else _operand(where, torch.bool, scores),
        _operand(margin, precision_of(scores), scores),
    )


@cache
def _openmp() -> object:
    """The way into PyTorch's own threads; None if it was built without OpenMP.

    A symbol is also looked for in the libraries that `torch._C` links to, and OpenMP is one.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _run(
    entry: Callable[..., None], rows: Rows, norm: Norm, outputs: Outputs, *more: object
) -> None:
    scores, marks, where, margin = _in_place(rows)
    is_mask = marks.dtype == torch.bool
    call = c_entry.CallStruct(
        dtype_of(scores),
        norm,
        _matrix(scores),
        _matrix(marks) if is_mask else c_entry.ABSENT,
        c_entry.ABSENT if is_mask else _matrix(marks),
        c_entry.ABSENT if where is None else _matrix(where),
        _matrix(margin),
        *[0 if each is None else each.data_ptr() for each in outputs],
    )
    if scores.is_cpu:
        entry(call, c_entry.OnCpu(torch.get_num_threads(), _openmp()), *more)
        return
    device = scores.get_device()
    with torch.cuda.device(device):  # The kernel changes the current device, and this restores it.
        entry(call, c_entry.OnGpu(device, torch.cuda.current_stream(device).cuda_stream), *more)


def _solve(rows: Rows, norm: Norm, targets: bool, levels: bool, losses: bool) -> Outputs:
    scores = rows.scores
    leading, precision, device = scores.shape[:-1], precision_of(scores), scores.device
    outputs = (
        torch.empty(*leading, 1, dtype=torch.uint8, device=device),
        scores.new_empty(scores.shape) if targets else None,
        torch.empty(*leading, len(LEVELS), dtype=precision, device=device) if levels else None,
        torch.empty(*leading, len(LOSSES), dtype=precision, device=device) if losses else None,
    )
    _run(c_entry.solve, rows, norm, outputs)
    return outputs


def solve(rows: Rows, request: Request) -> Solution:
    wanted = request.targets, request.levels, request.losses
    return Solution.unpack(*_solve(rows, request.norm, *wanted))


def levels_and_losses(rows: Rows, norm: Norm) -> tuple[Tensor, Tensor]:
    _, _, levels, losses = _solve(rows, norm, targets=False, levels=True, losses=True)
    return levels, losses


def gradient(rows: Rows, levels: Tensor, losses: Tensor, weights: Tensor, norm: Norm) -> Tensor:
    scores = rows.scores
    shape, precision = scores.shape, precision_of(scores)
    found = torch.empty(*shape, dtype=precision, device=scores.device)
    if levels.shape[:-1] != shape[:-1]:  # As under a vmap of the weights alone.
        levels, losses = (each.expand(*shape[:-1], -1) for each in (levels, losses))
    state = None, None, _in_c_order(levels, precision), _in_c_order(losses, precision)
    weights = _operand(weights, precision, scores)
    _run(c_entry.gradient, rows, norm, state, _matrix(weights), found.data_ptr())
    return found
