"""The native kernel on NumPy arrays, through its C entry point. It loads no JAX."""

import os
from functools import partial

import numpy as np

from mep_cli.kernels.limits import solve_within_limits
from mep_cli.kernels.native import c_entry
from mep_cli.kernels.signature import LEVELS, LOSSES, Request, Rows, Solution
from mep_cli.rules.dtypes import working_dtype


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def solve(rows: Rows, request: Request, threads: int | None = None) -> Solution:
    """A `Kernel` for matrices, beside which a flat input is one row for all.

    By default it may use every core that the process may.
    """
    rows = Rows(*(None if array is None else np.atleast_2d(array) for array in rows))
    with np.errstate(all="ignore"):
        return solve_within_limits(
            partial(_solve_freely, threads=threads), _masks_of, rows, request
        )


def _masks_of(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    marked, live = rows.marks, True if rows.where is None else rows.where
    if marked.dtype != bool:
        n = rows.scores.shape[1]
        marked = np.zeros((len(rows.marks), n + 1), bool)  # The last column takes the padding.
        np.put_along_axis(marked, np.clip(rows.marks, -1, n), True, axis=1)
        marked = marked[:, :n]
    return marked & live, ~marked & live


def _solve_freely(rows: Rows, request: Request, threads: int | None) -> Solution:
    count, n = rows.scores.shape
    dtype = rows.scores.dtype
    precision = working_dtype(dtype)

    is_mask = rows.marks.dtype == bool
    marks = np.ascontiguousarray(rows.marks, bool if is_mask else np.int32)
    inputs = (
        np.ascontiguousarray(rows.scores),
        marks if is_mask else None,
        None if is_mask else marks,
        None if rows.where is None else np.ascontiguousarray(rows.where, bool),
        np.ascontiguousarray(rows.margin, precision),
    )
    outputs = (
        np.empty((count, 1), np.uint8),
        np.empty((count, n), dtype) if request.targets else None,
        np.empty((count, len(LEVELS)), precision) if request.levels else None,
        np.empty((count, len(LOSSES)), precision) if request.losses else None,
    )
    scores, mask, labels, where, margin = map(_matrix, inputs)
    addresses = (0 if array is None else array.ctypes.data for array in outputs)
    call = c_entry.CallStruct(dtype, request.norm, scores, mask, labels, where, margin, *addresses)
    c_entry.solve(call, c_entry.OnCpu(threads or usable_cores()))
    return Solution.unpack(*outputs)


def _matrix(array: np.ndarray | None) -> c_entry.Matrix:
    return c_entry.ABSENT if array is None else (array.ctypes.data, len(array), array.shape[1])
