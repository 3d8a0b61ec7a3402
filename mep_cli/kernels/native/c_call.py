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

    inputs = {
        "scores": np.ascontiguousarray(rows.scores),
        "margin": np.ascontiguousarray(rows.margin, precision),
    }
    if rows.marks.dtype == bool:
        inputs["mask"] = np.ascontiguousarray(rows.marks)
    else:
        inputs["labels"] = np.ascontiguousarray(rows.marks, np.int32)
    if rows.where is not None:
        inputs["where"] = np.ascontiguousarray(rows.where, bool)
    outputs = {
        "status": np.empty((count, 1), np.uint8),
        "targets": np.empty((count, n), dtype) if request.targets else None,
        "levels": np.empty((count, len(LEVELS)), precision) if request.levels else None,
        "losses": np.empty((count, len(LOSSES)), precision) if request.losses else None,
    }
    c_entry.solve(
        dtype,
        request.norm,
        {name: (array.ctypes.data, len(array), array.shape[1]) for name, array in inputs.items()},
        {name: array.ctypes.data for name, array in outputs.items() if array is not None},
        c_entry.OnCpu(threads or usable_cores()),
    )
    return Solution.unpack(**outputs)
