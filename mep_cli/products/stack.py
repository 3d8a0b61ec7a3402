"""A matrix that may be larger than memory. Its rows stay on disk, in the dtype that they have."""

import math
from bisect import bisect_right
from collections.abc import Callable

import numpy as np

from mep_cli.rules.dtypes import FLOAT32, aligned_empty
from mep_cli.rules.errors import MepError

MOST_HELD = 2**28  # A class matrix of up to so many bytes is held in memory.
_PIECE = 2**20  # Numbers that are read at a time.

Part = Callable[[int, np.ndarray], None]  # Fills an array with its rows, from that number on.


class Stack:
    """Each slice is read anew. A map would kill the process if someone cut a file short."""

    def __init__(self) -> None:
        self.dtype = FLOAT32  # Of the slices.
        self.factors: np.ndarray | None = None  # What each row is multiplied with.
        self._inner: tuple[int, ...] = ()  # The shape of a row.
        self._starts = [0]
        self._parts: list[Part] = []

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._inner)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        found = aligned_empty((stop - start) * math.prod(self._inner), self.dtype)
        found, at = found.reshape(stop - start, *self._inner), start
        step = max(1, _PIECE // max(1, math.prod(self._inner)))
        with np.errstate(all="ignore"):
            while at < stop:
                index = bisect_right(self._starts, at) - 1
                first, end = self._starts[index], min(stop, at + step, self._starts[index + 1])
                self._parts[index](at - first, found[at - start : end - start])
                at = end
            if self.factors is not None:
                found *= self.factors[rows].reshape(-1, *[1] * len(self._inner))
        return found

    def scale(self, start: int, factors: np.ndarray) -> None:
        """The rows from `start` to the end, by one factor or by one for each."""
        known = np.empty(0) if self.factors is None else self.factors
        self.factors = np.concatenate([known, np.ones(len(self) - len(known))], dtype=self.dtype)
        self.factors[start:] *= factors

    def add(self, name: str, shape: tuple[int, ...], part: Part) -> None:
        if len(self) and shape[1:] != self._inner:
            raise other_class_width(name, len(self), math.prod(shape[1:]), math.prod(self._inner))
        self._inner = shape[1:]
        self._starts.append(len(self) + shape[0])
        self._parts.append(part)


def other_class_width(name: str, at: int, theirs: int, ours: int) -> MepError:
    return MepError(
        f"{name}: the vector of class {at} has {theirs} numbers, but that of class 0 has {ours}. "
        "Give all the same width."
    )
