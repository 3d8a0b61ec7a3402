"""Reading and writing rectangular arrays of raw values, for .npy, .npz and safetensors."""

import math
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mep_cli.formats.base import Array, ChunkSize, File, Layout, Role, Sink, Writer
from mep_cli.formats.blocks import Block, aligned_empty
from mep_cli.formats.stream import Input, spooling
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_axes
from mep_cli.rules.marks import show_shape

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


@dataclass
class DenseArray(Array):
    file: File
    name: str
    keys: tuple[str, ...]
    stored: np.dtype
    shape: tuple[int, ...]
    source: Input
    offset: int  # Of the values, if the source can seek; otherwise they are what comes next.
    fortran: bool = False
    check_end: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.dtype = self.stored if self.stored.isnative else self.stored.newbyteorder("=")
        self.fortran = self.fortran and sum(n > 1 for n in self.shape) > 1 and 0 not in self.shape

    @property
    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    def flattened(self, axes: int) -> "DenseArray | None":
        if self.fortran and axes != 1:
            return None
        return replace(self, shape=(math.prod(self.shape[:axes]), *self.shape[axes:]))

    def _read(self, start: int, values: np.ndarray) -> np.ndarray:
        view, skipped = as_bytes(values), start * self.stored.itemsize
        if self.source.can_seek:
            count = self.source.read_at(self.offset + skipped, view)
        else:
            count = self.source.read_into(view)
        if count < len(view):
            raise cut_short(self.name, skipped + count, self.size_in_bytes)
        return values

    def _slab(self, first: int, count: int) -> np.ndarray:
        """Records of an array in Fortran order, as a transposed view."""
        records, columns = self.shape[0], math.prod(self.shape[1:])
        slab = np.empty((columns, count), self.stored)
        column_bytes = records * self.stored.itemsize
        if column_bytes > _SHORT_COLUMN_BYTES:
            for column in range(columns):
                self._read(column * records + first, slab[column])
        else:
            window = np.empty((_WINDOW_BYTES // column_bytes, records), self.stored)
            for column in range(0, columns, len(window)):
                part = self._read(column * records, window[: columns - column])
                slab[column : column + len(part)] = part[:, first : first + count]
        return slab.reshape(*self.shape[:0:-1], count).T

    def blocks(self, size: ChunkSize) -> Iterator[Block]:
        records, *inner = self.shape
        entries = math.prod(inner)
        # Masks are sized as float32 scores are, so that their blocks line up without a copy.
        step = size.records(entries * 4, math.prod(inner[:-1]))
        per_slab = step * max(1, _SLAB_BYTES // max(1, step * entries * self.stored.itemsize))
        for first in range(0, records, step):
            shape = (min(step, records - first), *inner)
            values = aligned_empty(shape[0] * entries, self.dtype)
            if self.fortran:
                if first % per_slab == 0:
                    slab = self._slab(first, min(per_slab, records - first))
                values.reshape(shape)[...] = slab[first % per_slab :][: shape[0]]
            else:
                self._read(first * entries, values)
                if not self.stored.isnative:
                    values.byteswap(inplace=True)
            yield Block.dense(values, shape)
        self.check_end()


class Container(File):
    """A file of named arrays."""

    @abstractmethod
    def open_member(self, key: str) -> Array: ...

    def select(self, name: str | None, role: Role, taken: Collection[str]) -> Array:
        free = [key for key in self.names if key not in taken]
        if name is None and len(free) > 1:
            raise self.ambiguous(role, free)
        if name is None and not free:
            raise MepError(f"{self.name}: has no array left for the {role}. Give another file.")
        if name is not None and name not in self.names:
            raise MepError(
                f"{self.name}: has no array {name!r}. Use one of:  {self.arguments(self.names)}"
            )
        return self.open_member(free[0] if name is None else name)


def carried_members(layout: Layout, file: File, format_name: str) -> tuple[str, list[str]]:
    """The results' name in a container, and the members of the scores' own that go with them."""
    if not isinstance(file, Container) or file.format != format_name:
        return layout.added_name or "target", []
    if layout.added_name in file.names:
        raise MepError(f"{file.name}: already has an array {layout.added_name!r}. Pick a new name.")
    key = layout.added_name or layout.source.keys[0]
    return key, [member for member in file.names if member != key]


class ArrayWriter(Writer):
    """A header that needs the shape, then the values in C order.

    If the number of records is not known in advance, the header is rewritten at the end or, where
    that is impossible, the values wait in a temporary file.
    """

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._shape = list(layout.shape)
        self._known = None not in layout.shape
        self._records = 0
        self._started = False
        self._last_byte = b""  # Held back, so that a failure at the very end still shows.
        self._spool = None
        if not (self._known or self.can_rewrite()):
            with spooling(sink.name):
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - `finish` closes it

    @abstractmethod
    def header(self, shape: tuple[int, ...]) -> bytes:
        """Its length must not depend on the sizes of the axes."""

    def can_rewrite(self) -> bool:
        return self.sink.can_rewrite

    def emit(self, data: bytes | memoryview) -> None:
        self.sink.write(data)

    def _current_header(self) -> bytes:
        shape = self._shape if self._known else [self._records, *self._shape[1:]]
        return self.header(tuple(size or 0 for size in shape))

    def _rectangular(self, block: Block) -> np.ndarray:
        """The block's values, with null rows as NaN. Refuses lists that differ in length."""
        values = block.values
        for depth, axis in enumerate(block.axes, 1):
            if isinstance(axis.sizes, int):
                self._shape[depth] = axis.sizes
                continue
            null = axis.null if depth == len(block.axes) else None
            lengths = axis.sizes if null is None else axis.sizes[~null]
            if self._shape[depth] is None and len(lengths):
                self._shape[depth] = int(lengths[0])
            width = self._shape[depth]
            if (lengths != width).any() or (width is None and axis.count):
                other = lengths[lengths != width][0] if len(lengths) else 0
                raise MepError(
                    f"{self.sink.name}: an array cannot hold ragged lists (lengths "
                    f"{width or 'null'} "
                    f"and {other}). Write Parquet, Arrow or JSON Lines instead."
                )
            if null is not None and width:
                values = np.full((axis.count, width), np.nan, values.dtype)
                values[~null] = block.values.reshape(-1, width)
        return values

    def write(self, block: Block) -> None:
        data = as_bytes(block.values if self._known else self._rectangular(block))
        self._records += block.records
        if self._spool:
            with spooling(self.sink.name):
                self._spool.write(data)
        elif data:
            if not self._started:
                self.emit(self._current_header())
                self._started = True
            if self.sink.can_rewrite:
                self.emit(data)
            else:
                self.emit(self._last_byte)
                self.emit(data[:-1])
                self._last_byte = bytes(data[-1:])

    def finish(self) -> None:
        if not self._started:
            self.emit(self._current_header())
        elif not self._known:
            self.sink.rewrite_start(self._current_header())
        self.emit(self._last_byte)
        if self._spool:
            with self._spool:
                self._spool.seek(0)
                while piece := self._spool.read(_WINDOW_BYTES):
                    self.emit(piece)


def widest_shape_text(axes: int) -> int:
    """Room for the text of any shape of that many axes."""
    return len(show_shape([2**63] * axes))
