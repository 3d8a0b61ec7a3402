"""A run of items of a nested array, whatever file it came from."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mep_cli.rules.dtypes import is_float


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def filler(dtype: np.dtype) -> Any:
    """What stands in a block for a null value."""
    return dtype.type(np.nan) if is_float(dtype) else np.zeros((), dtype)[()]


def aligned_empty(count: int, dtype: np.dtype) -> np.ndarray:
    """A flat array on a 64-byte boundary, which JAX can use in place."""
    size = count * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype)


def transposed(matrix: np.ndarray) -> np.ndarray:
    """A copy in C order. It is made in strips of rows that stay in cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    step = max(256, 2**16 // max(1, matrix.shape[1]))
    for start in range(0, len(matrix), step):
        result[:, start : start + step] = matrix[start : start + step].T
    return result


@dataclass(frozen=True)
class Axis:
    """The `count` lists at one depth."""

    count: int
    sizes: int | np.ndarray  # Their common length, or the length of each.
    null: np.ndarray | None = None  # Which are null. Unless the length is common, those are empty.

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to(np.asarray(self.sizes, np.int64), (self.count,))

    @property
    def width(self) -> int | None:
        """The length that all have, if they do."""
        if isinstance(self.sizes, int):
            return self.sizes
        return int(self.sizes[0]) if self.count and (self.sizes == self.sizes[0]).all() else None

    @property
    def absent(self) -> np.ndarray | None:
        """The lists that are null and so have no length. One of a fixed length is simply NaN."""
        return None if isinstance(self.sizes, int) else self.null

    def differ_from(self, lengths: int | np.ndarray) -> np.ndarray:
        """Which lists have other lengths. One that is absent has none, and so never differs."""
        differ = self.lengths != lengths
        return differ if self.absent is None else differ & ~self.absent

    def locate(self, flat: int) -> tuple[int, int]:
        """Which list holds value `flat` of the next depth, and where in it."""
        offsets = offsets_of(self.lengths)
        index = int(np.searchsorted(offsets, flat, side="right")) - 1
        return index, flat - int(offsets[index])

    def start_of(self, index: int) -> int:
        """Where list `index` starts at the next depth."""
        return index * self.sizes if isinstance(self.sizes, int) else int(self.sizes[:index].sum())


@dataclass(frozen=True)
class Block:
    """An item is one step along the first axis: a line of a table, or `array[i]`."""

    values: np.ndarray  # Flat, in C order.
    axes: tuple[Axis, ...]  # From the items' own lists inwards; none if items are scalars.
    missing: np.ndarray | None = None  # Null values, which are NaN if floats and else 0.
    batch: Any = None  # The table's items that this came from, to carry their other columns.
    columns: np.ndarray | None = None  # Of joined lists: which of them each value is from.

    @property
    def length(self) -> int:
        """How many items it has."""
        return self.axes[0].count if self.axes else len(self.values)

    @classmethod
    def dense(cls, values: np.ndarray, shape: Sequence[int]) -> "Block":
        axes = (Axis(math.prod(shape[:depth]), shape[depth]) for depth in range(1, len(shape)))
        return cls(values.reshape(-1), tuple(axes))

    def part(self, start: int, stop: int) -> "Block":
        """Items `start` to `stop`."""
        axes = []
        for axis in self.axes:
            sizes = axis.sizes if isinstance(axis.sizes, int) else axis.sizes[start:stop]
            axes.append(
                Axis(stop - start, sizes, None if axis.null is None else axis.null[start:stop])
            )
            start, stop = axis.start_of(start), axis.start_of(stop)
        missing = None if self.missing is None else self.missing[start:stop]
        columns = None if self.columns is None else self.columns[start:stop]
        return Block(self.values[start:stop], tuple(axes), missing, columns=columns)


def _join_flags(flags: Sequence[np.ndarray | None], counts: Sequence[int]) -> np.ndarray | None:
    if all(flag is None for flag in flags):
        return None
    pairs = zip(flags, counts, strict=True)
    return np.concatenate(
        [np.zeros(count, bool) if flag is None else flag for flag, count in pairs]
    )


def join(blocks: Sequence[Block]) -> Block:
    """The items of one array's blocks, in order."""
    if len(blocks) == 1:
        return blocks[0]
    axes = []
    for parts in zip(*(block.axes for block in blocks), strict=True):
        counts, sizes = [part.count for part in parts], parts[0].sizes
        if not isinstance(sizes, int):
            sizes = np.concatenate([part.lengths for part in parts])
        axes.append(Axis(sum(counts), sizes, _join_flags([part.null for part in parts], counts)))
    missing = _join_flags([b.missing for b in blocks], [len(b.values) for b in blocks])
    values = np.concatenate([block.values for block in blocks])
    columns = [block.columns for block in blocks if block.columns is not None]
    return Block(values, tuple(axes), missing, columns=np.concatenate(columns) if columns else None)


class BlockQueue:
    """The items of one array, which leave in other numbers than they came in."""

    def __init__(self) -> None:
        self.length = 0
        self._blocks: deque[Block] = deque()

    def put(self, block: Block) -> None:
        self._blocks.append(block)
        self.length += block.length

    def take(self, items: int) -> Block:
        """The first `items`, which must be at least one, and no more than there are."""
        self.length -= items
        parts = []
        while items:
            block = self._blocks.popleft()
            if block.length > items:
                self._blocks.appendleft(block.part(items, block.length))
                block = block.part(0, items)
            parts.append(block)
            items -= block.length
        return join(parts)

    def peek(self, items: int) -> Block:
        block = self.take(items)
        self._blocks.appendleft(block)
        self.length += items
        return block
