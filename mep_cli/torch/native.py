"""The native kernels on tensors. They read them in place, unless their rows are strided."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mep_cli.kernels.arrays import dtype_of
from mep_cli.kernels.native import c_entry
from mep_cli.kernels.signature import COMPARED_LABELS, LEVELS, LOSSES, Request, Rows, Solution
from mep_cli.rules.rows import Norm
from mep_cli.torch.rows import masks_of, new_for_rows, precision_of


def _in_c_order(tensor: Tensor, scores: Tensor) -> Tensor:
    """With one row for all, or one for each row of the scores."""
    if tensor.numel() != tensor.shape[-1] and tensor.shape[:-1] != scores.shape[:-1]:
        tensor = tensor.expand(*scores.shape[:-1], -1)
    return tensor.resolve_neg().contiguous()


def _matrix(tensor: Tensor) -> c_entry.Matrix:
    return tensor.data_ptr(), tensor.numel() // tensor.shape[-1], tensor.shape[-1]


def _inputs(rows: Rows) -> dict[str, Tensor]:
    """The caller must hold these for as long as the kernel runs."""
    is_mask, n = rows.marks.dtype == torch.bool, rows.scores.shape[-1]
    if rows.scores.is_cuda and not is_mask and rows.marks.shape[-1] > COMPARED_LABELS:
        margin = torch.where((rows.marks >= n).any(dim=-1, keepdim=True), torch.nan, rows.margin)
        rows = rows._replace(marks=masks_of(rows._replace(where=None))[0], margin=margin)
    inputs = {"scores": rows.scores, "margin": rows.margin.to(precision_of(rows.scores))}
    if rows.marks.dtype == torch.bool:
        inputs["mask"] = rows.marks
    else:
        inputs["labels"] = rows.marks.int()
    if rows.where is not None:
        inputs["where"] = rows.where.bool()
    return {name: _in_c_order(tensor, rows.scores) for name, tensor in inputs.items()}


@contextmanager
def _place_of(scores: Tensor) -> Iterator[c_entry.OnCpu | c_entry.OnGpu]:
    if scores.is_cpu:
        yield c_entry.OnCpu(torch.get_num_threads())
        return
    device = scores.get_device()
    with torch.cuda.device(device):  # The kernel changes the current device, and this restores it.
        yield c_entry.OnGpu(device, torch.cuda.current_stream(device).cuda_stream)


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
    with _place_of(scores) as place:
        c_entry.solve(dtype_of(scores), request.norm, given, addresses, place)
    return found


def solve(rows: Rows, request: Request) -> Solution:
    found = outputs(rows, request)
    return Solution.unpack(*map(found.get, ("status", "targets", "levels", "losses")))


def gradient(rows: Rows, levels: Tensor, losses: Tensor, weights: Tensor, norm: Norm) -> Tensor:
    scores, inputs = rows.scores, _inputs(rows)
    found = new_for_rows(scores, scores.shape[-1])
    levels, losses, weights = (
        each.to(found.dtype).expand(*scores.shape[:-1], width).resolve_neg().contiguous()
        for each, width in ((levels, len(LEVELS)), (losses, len(LOSSES)), (weights, 1))
    )
    given: dict[str, c_entry.Matrix | int] = {name: _matrix(each) for name, each in inputs.items()}
    given |= {"levels": levels.data_ptr(), "losses": losses.data_ptr()}
    with _place_of(scores) as place:
        c_entry.gradient(dtype_of(scores), norm, given, _matrix(weights), found.data_ptr(), place)
    return found
