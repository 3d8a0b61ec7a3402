"""The passes in C++: see cpp/ascent.h. The structs mirror cpp/mep.h."""

import struct

import numpy as np

from mep_cli.heads.state import ClassLists, Review, State
from mep_cli.kernels.native import loader

_STATE = struct.Struct("12P3q2f0P")
_SWEEP = struct.Struct("2Pqf0P")
_REVIEW = struct.Struct("8P3qf0P")


def _address(array: np.ndarray, dtype: type = np.float32) -> int:
    assert array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return array.ctypes.data


def _ascend(state: State, sweep: bytes | None, review: bytes | None) -> None:
    values, centre, scale, constant = state.embeddings
    scale = np.full(len(centre), scale, np.float32)
    packed = _STATE.pack(
        *map(_address, (values, centre, scale, state.weights, state.biases)),
        _address(state.places, np.int64),
        _address(state.softness),
        _address(state.margins),
        _address(state.positives, np.int32),
        *map(_address, state.lists, (np.int64, np.int32, np.float32)),
        values.shape[1],
        *state.weights.shape[::-1],
        constant,
        state.penalty,
    )
    library = loader.require()
    if library.handle.mep_ascend_v2(packed, sweep, review, library.vector_path().encode()):
        raise MemoryError("the native kernel ran out of memory")


def sweep(state: State, order: np.ndarray, relaxation: float) -> np.ndarray:
    residuals = np.empty(len(order), np.float32)
    task = _SWEEP.pack(_address(order, np.int64), _address(residuals), len(order), relaxation)
    _ascend(state, task, None)
    return residuals


def review(
    state: State, first: int, products: np.ndarray, biases: np.ndarray, room: int, slack: float
) -> tuple[Review, ClassLists]:
    count, starts = len(products), state.lists.starts
    found, sizes = Review(*np.empty((3, count), np.float32)), np.empty(count, np.int32)
    most = 2 * (starts[first + count] - starts[first]) + room * count
    ids, duals = np.empty(most, np.int32), np.empty(most, np.float32)
    task = _REVIEW.pack(
        *map(_address, (products, biases, *found)),
        _address(sizes, np.int32),
        _address(ids, np.int32),
        _address(duals),
        first,
        count,
        room,
        slack,
    )
    _ascend(state, None, task)
    return found, ClassLists.of(sizes, ids[: sizes.sum()], duals[: sizes.sum()])
