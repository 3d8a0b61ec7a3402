"""The native kernels' C entry points, for any memory. It loads no JAX."""

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np

from mep_cli.kernels.native import loader

# A matrix in C order: its address, its rows and its width.
Matrix = tuple[int, int, int]

# These mirror cpp/mep.h.
_DTYPES = {"float16": 0, "bfloat16": 1, "float32": 2, "float64": 3}
_NORMS = {"l1": 0, "l2": 1}
_OPERAND = struct.Struct("Pqq")
_CALL = struct.Struct(f"ii{_OPERAND.format * 5}PPPP")
_SOLVE = ("mep_solve_v2", "mep_cuda_solve_v1")
_GRADIENT = ("mep_gradient_v1", "mep_cuda_gradient_v1")
_DONE, _BAD_CALL, _OUT_OF_MEMORY = range(3)

ABSENT: Matrix = (0, 0, 0)


class CallStruct(NamedTuple):
    """`mep_call`. Each output is an address, or 0 if it is not wanted."""

    dtype: np.dtype
    norm: str
    scores: Matrix
    mask: Matrix
    labels: Matrix
    where: Matrix
    margin: Matrix
    status: int = 0
    targets: int = 0
    levels: int = 0
    losses: int = 0

    def packed(self) -> bytes:
        inputs = self.scores + self.mask + self.labels + self.where + self.margin
        outputs = self.status, self.targets, self.levels, self.losses
        dtype = _DTYPES[self.dtype.type.__name__]  # `name` takes microseconds.
        return _CALL.pack(dtype, _NORMS[self.norm], *inputs, *outputs)


class OnCpu(NamedTuple):
    threads: int
    pool: Any = None  # A `mep_pool`. Without one, the kernel starts threads of its own.


class OnGpu(NamedTuple):
    device: int
    stream: int  # The work is put on it, and is not waited for.


def _run(entries: tuple[str, str], call: CallStruct, place: OnCpu | OnGpu, *more: object) -> None:
    """`entries` names the function for CPUs, and the one for GPUs."""
    if isinstance(place, OnGpu):
        entry = getattr(loader.require_cuda(place.device), entries[1])
        if error := entry(call.packed(), *more, place.device, ctypes.c_void_p(place.stream)):
            raise RuntimeError(f"the CUDA kernel did not start: {error.decode()}")
        return
    library = loader.require()
    entry = getattr(library.handle, entries[0])
    outcome = entry(call.packed(), *more, library.vector_path().encode(), *place)
    if outcome == _OUT_OF_MEMORY:
        raise MemoryError("the native kernel ran out of memory")
    if outcome != _DONE:
        shapes = [each[1:] for each in (call.scores, call.mask, call.labels, call.where) if each[0]]
        raise ValueError(f"the native kernel cannot take the shapes {shapes}")


def solve(call: CallStruct, place: OnCpu | OnGpu) -> None:
    _run(_SOLVE, call, place)


def gradient(call: CallStruct, place: OnCpu | OnGpu, weights: Matrix, output: int) -> None:
    """`call` has the levels and the losses that `solve` wrote."""
    _run(_GRADIENT, call, place, _OPERAND.pack(*weights), ctypes.c_void_p(output))


def address(array: np.ndarray | None, dtype: type = np.float32) -> int:
    """The caller has to keep the array until the call is over."""
    if array is None:
        return 0
    assert array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return int(array.ctypes.data)


def c_struct(**fields: float) -> bytes:
    """With the names and the order of cpp/mep.h. An int is an address or an int64_t."""
    codes = "".join("f" if isinstance(value, float) else "q" for value in fields.values())
    return struct.pack(f"{codes}0P", *fields.values())


def run_here(entry: str, *arguments: object) -> None:
    """One of the functions that stay on the caller's thread."""
    library = loader.require()
    outcome = getattr(library.handle, entry)(*arguments, library.vector_path().encode())
    if outcome == _OUT_OF_MEMORY:
        raise MemoryError("the native kernel ran out of memory")
    assert outcome == _DONE
