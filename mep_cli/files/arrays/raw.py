"""What .npy, .npz and safetensors share: rectangular arrays of raw values, in and out."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.bytes import ByteReader
from mep_cli.files.file import BATCH_BYTES, Column, File, Outline, Sink, Writer
from mep_cli.files.roles import Kind, Role
from mep_cli.files.scratch import Spool
from mep_cli.rules.dtypes import aligned_empty, is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_axes
from mep_cli.rules.marks import Shape
from mep_cli.rules.notes import Note

WIDEST_AXIS = 2**63  # A header leaves room for the digits of this.
# Fortran order is transposed a slab at a time. Each slab costs a read for every column, unless
# the columns are so short that reading through them is cheaper.
_SLAB_BYTES = 48 * 2**20
_SHORT_COLUMN_BYTES = 16 * 2**10
_WINDOW_BYTES = 2**20
_KINDS: dict[str, Kind] = {"i": "int", "u": "int", "b": "bool", "U": "text", "S": "text"}
_FIX = "Write Parquet, Arrow or JSON Lines instead."


def _as_bytes(values: np.ndarray) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def checked_shape(shape: object, name: str) -> tuple[int, ...]:
    if not isinstance(shape, list | tuple) or not all(type(n) is int for n in shape):
        raise MepError(f"{name}: its header has no valid shape. Save it again.")
    check_axes(len(shape), name)
    # An empty array needs no bytes, so the file's size puts no bound on its other axes.
    limit = 2**31 - 1 if 0 in shape else 2**62
    if min(shape, default=0) < 0 or math.prod(n for n in shape if n) > limit:
        raise MepError(f"{name}: its header claims an impossible shape. Save it again.")
    return tuple(shape)


def check_size(name: str, held: int, claimed: int) -> None:
    if held < claimed:
        raise MepError(
            f"{name}: is cut short: it holds {held:,} of the {claimed:,} bytes that its header "
            "claims. Copy or save it again, or check the command that wrote it."
        )
    if held > claimed:
        raise MepError(f"{name}: has more data than its header claims. Save it again.")


@dataclass
class RawArray:
    name: str
    stored: np.dtype  # In the file's byte order.
    shape: tuple[int, ...]
    reader: ByteReader
    offset: int  # Of the values, if the reader can seek. Otherwise they are what comes next.
    is_fortran: bool = False
    note: Note | None = None  # For the user, if the array is used.
    check_end: Callable[[], None] = lambda: None

    @property
    def dtype(self) -> np.dtype:
        return self.stored if self.stored.isnative else self.stored.newbyteorder("=")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    def _read(self, start: int, values: np.ndarray) -> np.ndarray:
        view, skipped = _as_bytes(values), start * self.stored.itemsize
        if self.reader.can_seek:
            count = self.reader.read_at(self.offset + skipped, view)
        else:
            count = self.reader.read_into(view)
        if count < len(view):
            check_size(self.name, skipped + count, self.nbytes)
        return values

    def _slab(self, first: int, count: int) -> np.ndarray:
        """Steps along the first axis of an array in Fortran order, as a transposed view."""
        length, columns = self.shape[0], math.prod(self.shape[1:])
        slab = np.empty((columns, count), self.stored)
        column_bytes = length * self.stored.itemsize
        if column_bytes > _SHORT_COLUMN_BYTES:
            for column in range(columns):
                self._read(column * length + first, slab[column])
        else:
            window = np.empty((_WINDOW_BYTES // column_bytes, length), self.stored)
            for column in range(0, columns, len(window)):
                part = self._read(column * length, window[: columns - column])
                slab[column : column + len(part)] = part[:, first : first + count]
        return slab.reshape(*self.shape[:0:-1], count).T

    def _transposed_parts(self, axes: int, step: int) -> Iterator[np.ndarray]:
        if not self.reader.can_seek:
            self.reader.make_seekable()
            self.offset = 0
        self.check_end()  # Before a slab is sized by what the header claims.
        length, unit = self.shape[0], step if axes == 1 else 1
        per_slab = unit * max(1, _SLAB_BYTES * length // self.nbytes // unit) if axes else length
        for first in range(0, length, per_slab):
            slab = self._slab(first, min(per_slab, length - first)).reshape(-1, *self.shape[axes:])
            for part in np.split(slab, range(step, len(slab), step)):
                values = aligned_empty(part.size, self.dtype).reshape(part.shape)
                values[...] = part
                yield values

    def parts(self, axes: int, step: int) -> Iterator[np.ndarray]:
        """Of `step` lines, in C order and aligned. The first `axes` axes together are the lines."""
        if self.is_fortran and sum(n > 1 for n in self.shape) > 1 and 0 not in self.shape:
            yield from self._transposed_parts(axes, step)
            return
        lines, inner = math.prod(self.shape[:axes]), self.shape[axes:]
        for first in range(0, lines, step):
            shape = (min(step, lines - first), *inner)
            values = aligned_empty(math.prod(shape), self.dtype)
            self._read(first * math.prod(inner), values)
            if not self.stored.isnative:
                values.byteswap(inplace=True)
            yield values.reshape(shape)
        self.check_end()


class ArrayFile(File):
    """Each array is a column. The schema has no types, since an array is opened only for use."""

    is_table = False

    def set_names(self, names: Sequence[str]) -> None:
        self.schema = pa.schema([pa.field(name, pa.null()) for name in names])

    @abstractmethod
    def array(self, place: int) -> RawArray:
        """Raises if mep cannot read it."""

    def kind(self, column: Column) -> Kind:
        try:
            return _KINDS.get(self.array(column.place).dtype.kind, "float")
        except MepError:
            return "other"

    def describe(self, columns: Sequence[Column], role: Role) -> tuple[np.dtype, Shape]:
        array = self.array(columns[0].place)
        if array.note and array.note not in self.notes:
            self.notes.append(array.note)
        return array.dtype, array.shape

    def has_lines(self) -> bool:
        return any(0 not in self.array(place).shape for place in range(len(self.schema)))

    def batches(
        self, places: Sequence[int], lines: int | None, axes: int = 1
    ) -> Iterator[pa.RecordBatch]:
        (place,) = places
        array = self.array(place)
        # Any dtype counts as float32, so that a mask's batches line up with those of its scores.
        step = lines or max(1, BATCH_BYTES // 4 // max(1, math.prod(array.shape[axes:])))
        for values in array.parts(axes, step):
            yield pa.RecordBatch.from_arrays([lists.from_dense(values)], [self.schema[place].name])

    def decode(self, batch: pa.RecordBatch, columns: Sequence[Column], role: Role) -> pa.Array:
        return batch.column(0)


class Rectangle:
    """Turns one result's lists into bytes, and learns its shape from them."""

    def __init__(self, name: str, dtype: np.dtype, shape: Shape) -> None:
        self.dtype, self.is_known = dtype, None not in shape
        self._name, self._shape, self._lines = name, list(shape), 0
        if dtype.hasobject:
            raise MepError(f"{name}: an array file cannot hold these strings. {_FIX}")

    @property
    def shape(self) -> tuple[int, ...]:
        """As far as the batches have shown it."""
        shape = self._shape if self.is_known else [self._lines, *self._shape[1:]]
        return tuple(size or 0 for size in shape)

    def _ragged(self, width: int | None, other: int) -> MepError:
        return MepError(
            f"{self._name}: an array cannot hold ragged lists (lengths {width or 'null'} and "
            f"{other}). {_FIX}"
        )

    def _learn(self, axis: int, lengths: np.ndarray) -> None:
        if self._shape[axis] is None and len(lengths):
            self._shape[axis] = int(lengths[0])
        if len(others := lengths[lengths != self._shape[axis]]):
            raise self._ragged(self._shape[axis], others[0])

    def _values(self, array: pa.Array) -> np.ndarray:
        """Flat, with NaN or -1 for each value of whatever is null."""
        nulls, depth = lists.nulls_of(array), lists.depth_of(array.type)
        if not depth:
            values = lists.to_numpy(array, self.dtype).astype(self.dtype, copy=False)
        else:
            if not self.is_known or not pa.types.is_fixed_size_list(array.type):
                lengths = lists.lengths_of(array)
                self._learn(-depth, lengths if nulls is None else lengths[~nulls])
            values = self._values(lists.elements_of(array))
        if nulls is None:
            return values
        if not is_float(self.dtype) and self.dtype.kind != "i":
            raise MepError(f"{self._name}: an array of {self.dtype} cannot hold a null id. {_FIX}")
        inner = self._shape[len(self._shape) - depth :]
        if None in inner:
            raise self._ragged(None, 0)
        size = math.prod(n or 0 for n in inner)
        filled = np.full((len(array), size), np.nan if is_float(self.dtype) else -1, self.dtype)
        has_all = len(values) == filled.size  # Null lists have values only if their size is fixed.
        filled[~nulls] = (
            values.reshape(filled.shape)[~nulls] if has_all else values.reshape(-1, size)
        )
        return filled.reshape(-1)

    def bytes_of(self, array: pa.Array) -> memoryview:
        self._lines += len(array)
        return _as_bytes(self._values(array))


class ArrayWriter(Writer):
    """A header that needs the shape, and then the first result's values in C order.

    If the shape is not known in advance, the header is rewritten at the end or, where that cannot
    be, the values wait in a spool. Those of the other results always wait.
    """

    def __init__(self, sink: Sink, outline: Outline) -> None:
        super().__init__(sink, outline)
        self.results = [Rectangle(sink.name, *array) for array in outline.arrays]
        self.spools = {index: Spool(sink.name) for index in range(1, len(self.results))}
        self._is_known = all(result.is_known for result in self.results)
        if not self._is_known and not sink.can_rewrite:
            self.spools[0] = Spool(sink.name)
        self._has_started = False
        self._last_byte = b""  # Held back from a pipe, so that a failure at the very end shows.

    @abstractmethod
    def header(self) -> bytes:
        """Its length must not depend on the sizes of the axes."""

    def start(self) -> None:
        """Write all that comes before the first result's values."""
        self.sink.write(self.header())

    def carried(self, origin: ArrayFile) -> list[str]:
        """The names of its arrays that go with the results."""
        gone = {*self.outline.places, *self.outline.dropped}
        names = [name for place, name in enumerate(origin.names) if place not in gone]
        if taken := [name for name in self.outline.schema.names if name in names]:
            raise MepError(
                f"{origin.name}: already has an array {taken[0]!r}. Give the results a new name, "
                "as in -o FILE:NAME."
            )
        return names

    def write(self, batch: pa.RecordBatch) -> None:
        for index, result in enumerate(self.results):
            data = result.bytes_of(batch.column(index))
            if index in self.spools:
                self.spools[index].write(data)
            elif data:
                self._pass_on(data)

    def _pass_on(self, data: memoryview) -> None:
        if not self._has_started:
            self.start()
            self._has_started = True
        if not self.sink.can_rewrite:
            self.sink.write(self._last_byte)
            data, self._last_byte = data[:-1], bytes(data[-1:])
        self.sink.write(data)

    def finish(self) -> None:
        if not self._has_started:
            self.start()
        elif not self._is_known:
            self.sink.rewrite_start(self.header())
        self.sink.write(self._last_byte)
        for part in self.spools[0].drain() if 0 in self.spools else ():
            self.sink.write(part)
