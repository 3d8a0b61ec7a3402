"""Reads a rectangular array of raw values, for .npy, .npz and safetensors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mep_cli.formats.blocks import Block, aligned_empty
from mep_cli.formats.interface import Array, File, ReadPlan
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_axes
from mep_cli.storage.reader import ByteReader

# Fortran order is transposed a slab at a time. Each slab costs a read for every column, unless
# the columns are so short that reading through them is cheaper.
_SLAB_BYTES = 48 * 2**20
_SHORT_COLUMN_BYTES = 16 * 2**10
_WINDOW_BYTES = 2**20


def as_bytes(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def checked_shape(shape: object, name: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(type(n) is int for n in shape):
        raise MepError(f"{name}: its header has no valid shape. Save it again.")
    check_axes(len(shape), name)
    # An empty array needs no bytes, so the file's size puts no bound on its other axes.
    limit = 2**31 if 0 in shape else 2**62
    if min(shape, default=0) < 0 or math.prod(n for n in shape if n) > limit:
        raise MepError(f"{name}: its header claims an impossible shape. Save it again.")
    return tuple(shape)


def cut_short(name: str, held: int, claimed: int) -> MepError:
    return MepError(
        f"{name}: is cut short: it holds {held:,} of the {claimed:,} bytes that its header claims. "
        "Copy or save it again, or check the command that wrote it."
    )


@dataclass(kw_only=True)
class RawArray(Array):
    file: File
    name: str
    keys: tuple[str, ...]
    stored: np.dtype
    shape: tuple[int, ...]
    reader: ByteReader
    offset: int  # Of the values, if the reader can seek; otherwise they are what comes next.
    fortran: bool = False
    check_end: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.dtype = self.stored if self.stored.isnative else self.stored.newbyteorder("=")
        self.fortran = self.fortran and sum(n > 1 for n in self.shape) > 1 and 0 not in self.shape

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    def flattened(self, axes: int) -> "RawArray | None":
        if self.fortran and axes != 1:
            return None
        return replace(self, shape=(math.prod(self.shape[:axes]), *self.shape[axes:]))

    def _read(self, start: int, values: np.ndarray) -> np.ndarray:
        view, skipped = as_bytes(values), start * self.stored.itemsize
        if self.reader.can_seek:
            count = self.reader.read_at(self.offset + skipped, view)
        else:
            count = self.reader.read_into(view)
        if count < len(view):
            raise cut_short(self.name, skipped + count, self.size_in_bytes)
        return values

    def _slab(self, first: int, count: int) -> np.ndarray:
        """Items of an array in Fortran order, as a transposed view."""
        items, columns = self.shape[0], math.prod(self.shape[1:])
        slab = np.empty((columns, count), self.stored)
        column_bytes = items * self.stored.itemsize
        if column_bytes > _SHORT_COLUMN_BYTES:
            for column in range(columns):
                self._read(column * items + first, slab[column])
        else:
            window = np.empty((_WINDOW_BYTES // column_bytes, items), self.stored)
            for column in range(0, columns, len(window)):
                part = self._read(column * items, window[: columns - column])
                slab[column : column + len(part)] = part[:, first : first + count]
        return slab.reshape(*self.shape[:0:-1], count).T

    def blocks(self, plan: ReadPlan) -> Iterator[Block]:
        items, *inner = self.shape
        entries = math.prod(inner)
        # Masks are sized as float32 scores are, so that their blocks line up without a copy.
        step = plan.items_per_block(entries * 4, math.prod(inner[:-1]))
        per_slab = step * max(1, _SLAB_BYTES // max(1, step * entries * self.stored.itemsize))
        for first in range(0, items, step):
            shape = (min(step, items - first), *inner)
            values = aligned_empty(shape[0] * entries, self.dtype)
            if self.fortran:
                if first % per_slab == 0:
                    slab = self._slab(first, min(per_slab, items - first))
                values.reshape(shape)[...] = slab[first % per_slab :][: shape[0]]
            else:
                self._read(first * entries, values)
                if not self.stored.isnative:
                    values.byteswap(inplace=True)
            yield Block.dense(values, shape)
        self.check_end()
