"""What the passes work on. `native` and `portable` each do both kinds of pass."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

PADDING = 16  # MEP_HEAD_PADDING of cpp/mep.h.


class Embeddings(NamedTuple):
    """A row is `(values[i] - centre) * scale`, followed by the `constant` for the bias."""

    values: np.ndarray  # float32 in C order. They are never copied whole, since they may be mapped.
    centre: np.ndarray  # float32.
    scale: np.ndarray | float  # float32 for each column, or one number for all.
    constant: float


class ClassLists(NamedTuple):
    """Some classes for each row, end to end: its positives first, and each with its dual value."""

    starts: np.ndarray  # int64, with one more where the last list ends.
    ids: np.ndarray  # int32.
    duals: np.ndarray  # float32.

    @classmethod
    def of(
        cls, sizes: np.ndarray, ids: np.ndarray, duals: np.ndarray | None = None
    ) -> "ClassLists":
        starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        duals = np.zeros(len(ids), np.float32) if duals is None else duals
        return cls(starts, np.ascontiguousarray(ids, np.int32), duals)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def owners(self) -> np.ndarray:
        """For each id, its row."""
        return np.arange(len(self.starts) - 1).repeat(self.sizes)

    def take(self, rows: np.ndarray) -> "ClassLists":
        sizes = self.starts[rows + 1] - self.starts[rows]
        shifts = self.starts[rows] - (np.cumsum(sizes) - sizes)
        places = np.arange(sizes.sum()) + shifts.repeat(sizes)
        return ClassLists.of(sizes, self.ids[places], self.duals[places])


@dataclass(kw_only=True)
class State:
    embeddings: Embeddings
    weights: np.ndarray  # float32 (classes, width), with zeros up to a multiple of `PADDING`.
    biases: np.ndarray  # float32. They multiply the constant.
    penalty: float
    # For each row:
    places: np.ndarray  # int64: which of the embeddings is its own.
    softness: np.ndarray  # float32: 1 over its weight, or 0 if its margin is a constraint.
    margins: np.ndarray  # float32.
    positives: np.ndarray  # int32: how many.
    lists: ClassLists


class Review(NamedTuple):
    """What all the scores of each row show, in float32."""

    leads: np.ndarray  # Its gap.
    losses: np.ndarray  # Half the square distance to its projection.
    conjugates: np.ndarray  # With its weight times its loss, this is its share of the duality gap.


def padded_zeros(classes: int, width: int) -> np.ndarray:
    """Weights as `State` holds them. Each class starts a cache line."""
    size = classes * (stride := -(-width // PADDING) * PADDING)
    memory = np.zeros(size + PADDING, np.float32)
    return memory[-memory.ctypes.data // 4 % PADDING :][:size].reshape(classes, stride)


def padded(weights: np.ndarray) -> np.ndarray:
    copy = padded_zeros(*weights.shape)
    copy[:, : weights.shape[1]] = weights
    return copy
