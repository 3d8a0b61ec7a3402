"""The native kernels' C entry points, for any memory. It loads no JAX."""

import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mep_cli.kernels.native import loader
from mep_cli.rules.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

# A matrix in C order: its address, its rows and its width.
Matrix = tuple[int, int, int]

# These and the two structures mirror cpp/mep.h.
_DTYPES = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
_NORMS = ("l1", "l2")
_INPUTS = ("scores", "mask", "labels", "where", "margin")
_SOLVE = ("mep_solve_v2", "mep_cuda_solve_v1")
_GRADIENT = ("mep_gradient_v1", "mep_cuda_gradient_v1")
_DONE, _BAD_CALL, _OUT_OF_MEMORY = range(3)


class _Operand(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("rows", ctypes.c_int64), ("width", ctypes.c_int64))


class _Call(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_int32),
        ("norm", ctypes.c_int32),
        *((name, _Operand) for name in _INPUTS),
        *((name, ctypes.c_void_p) for name in ("status", "targets", "levels", "losses")),
    )


class OnCpu(NamedTuple):
    threads: int
    pool: Any = None  # A `mep_pool`. Without one, the kernel starts threads of its own.


class OnGpu(NamedTuple):
    device: int
    stream: int  # The work is put on it, and is not waited for.


def _run(entries: tuple[str, str], call: _Call, place: OnCpu | OnGpu, *more: object) -> None:
    """`entries` names the function for CPUs, and the one for GPUs."""
    if isinstance(place, OnGpu):
        entry = getattr(loader.require_cuda(place.device), entries[1])
        if error := entry(ctypes.byref(call), *more, place.device, ctypes.c_void_p(place.stream)):
            raise RuntimeError(f"the CUDA kernel did not start: {error.decode()}")
        return
    library = loader.require()
    entry = getattr(library.handle, entries[0])
    outcome = entry(ctypes.byref(call), *more, library.vector_path().encode(), *place)
    if outcome == _OUT_OF_MEMORY:
        raise MemoryError("the native kernel ran out of memory")
    if outcome != _DONE:
        operands = {name: getattr(call, name) for name in _INPUTS}
        shapes = {name: (each.rows, each.width) for name, each in operands.items() if each.data}
        raise ValueError(f"the native kernel cannot take the shapes {shapes}")


def solve(
    dtype: np.dtype,
    norm: str,
    inputs: Mapping[str, Matrix],
    outputs: Mapping[str, int],
    place: OnCpu | OnGpu,
) -> None:
    """`inputs` and `outputs` go by the names in `mep_call`. An output is an address."""
    _run(_SOLVE, _Call(_DTYPES.index(dtype), _NORMS.index(norm), **inputs, **outputs), place)


def gradient(
    dtype: np.dtype,
    norm: str,
    inputs: Mapping[str, Matrix | int],
    weights: Matrix,
    output: int,
    place: OnCpu | OnGpu,
) -> None:
    """`inputs` also has the addresses of the levels and the losses that `solve` wrote."""
    call = _Call(_DTYPES.index(dtype), _NORMS.index(norm), **inputs)
    _run(_GRADIENT, call, place, ctypes.byref(_Operand(*weights)), ctypes.c_void_p(output))
