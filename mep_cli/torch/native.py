"""The native kernels on tensors. They read them in place, unless their rows are strided."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mep_cli.kernels.arrays import dtype_of
from mep_cli.kernels.native import c_entry
from mep_cli.kernels.signature import COMPARED_LABELS, LEVELS, LOSSES, Request, Rows, Solution
from mep_cli.rules.rows import Norm
from mep_cli.torch.rows import masks_of, new_for_rows, precision_of


def _in_c_order(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """It asks first, since even a conversion that changes nothing takes microseconds."""
    if tensor.dtype == dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.to(dtype).resolve_neg().contiguous()


def _operand(tensor: Tensor, dtype: torch.dtype, scores: Tensor) -> Tensor:
    """With one row for all, or one for each row of the scores."""
    shape = tensor.shape
    if tensor.numel() != shape[-1] and shape[:-1] != scores.shape[:-1]:
        tensor = tensor.expand(*scores.shape[:-1], -1)
    return _in_c_order(tensor, dtype)


def _matrix(tensor: Tensor) -> c_entry.Matrix:
    width = tensor.shape[-1]
    return tensor.data_ptr(), tensor.numel() // width, width


def _inputs(rows: Rows) -> dict[str, Tensor]:
    """The caller must hold these for as long as the kernel runs."""
    is_mask, n = rows.marks.dtype == torch.bool, rows.scores.shape[-1]
    if rows.scores.is_cuda and not is_mask and rows.marks.shape[-1] > COMPARED_LABELS:
        margin = torch.where((rows.marks >= n).any(dim=-1, keepdim=True), torch.nan, rows.margin)
        rows = rows._replace(marks=masks_of(rows._replace(where=None))[0], margin=margin)
    scores = rows.scores
    inputs = {
        "scores": _in_c_order(scores, scores.dtype),
        "margin": _operand(rows.margin, precision_of(scores), scores),
    }
    if rows.marks.dtype == torch.bool:
        inputs["mask"] = _operand(rows.marks, torch.bool, scores)
    else:
        inputs["labels"] = _operand(rows.marks, torch.int32, scores)
    if rows.where is not None:
        inputs["where"] = _operand(rows.where, torch.bool, scores)
    return inputs


@cache
def _openmp() -> object:
    """The way into PyTorch's own threads; None if it was built without OpenMP."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _run(entry: Callable[..., None], scores: Tensor, *arguments: object) -> None:
    if scores.is_cpu:
        entry(dtype_of(scores), *arguments, c_entry.OnCpu(torch.get_num_threads(), _openmp()))
        return
    device = scores.get_device()
    with torch.cuda.device(device):  # The kernel changes the current device, and this restores it.
        stream = torch.cuda.current_stream(device).cuda_stream
        entry(dtype_of(scores), *arguments, c_entry.OnGpu(device, stream))


def outputs(rows: Rows, request: Request) -> dict[str, Tensor]:
    """By the names of `mep_call`, as the C++ lays them out."""
    scores, inputs = rows.scores, _inputs(rows)
    found = {"status": new_for_rows(scores, 1, torch.uint8)}
    if request.targets:
        found["targets"] = scores.new_empty(scores.shape)
    if request.levels:
        found["levels"] = new_for_rows(scores, len(LEVELS))
    if request.losses:
        found["losses"] = new_for_rows(scores, len(LOSSES))
    given = {name: _matrix(tensor) for name, tensor in inputs.items()}
    addresses = {name: tensor.data_ptr() for name, tensor in found.items()}
    _run(c_entry.solve, scores, request.norm, given, addresses)
    return found


def solve(rows: Rows, request: Request) -> Solution:
    found = outputs(rows, request)
    return Solution.unpack(*map(found.get, ("status", "targets", "levels", "losses")))


def gradient(rows: Rows, levels: Tensor, losses: Tensor, weights: Tensor, norm: Norm) -> Tensor:
    scores, inputs = rows.scores, _inputs(rows)
    found = new_for_rows(scores, scores.shape[-1])
    if levels.shape[:-1] != scores.shape[:-1]:  # As under a vmap of the weights alone.
        levels, losses = (each.expand(*scores.shape[:-1], -1) for each in (levels, losses))
    levels, losses = _in_c_order(levels, found.dtype), _in_c_order(losses, found.dtype)
    weights = _operand(weights, found.dtype, scores)
    given: dict[str, c_entry.Matrix | int] = {name: _matrix(each) for name, each in inputs.items()}
    given |= {"levels": levels.data_ptr(), "losses": losses.data_ptr()}
    _run(c_entry.gradient, scores, norm, given, _matrix(weights), found.data_ptr())
    return found
