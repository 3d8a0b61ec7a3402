"""A matrix that may be larger than memory. Its rows stay on disk, in the dtype that they have."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial

import numpy as np

from mep_cli.files import paths
from mep_cli.files.arrays import ArrayFile
from mep_cli.files.bytes import read_part
from mep_cli.files.columns import Columns
from mep_cli.files.lists import aligned_empty
from mep_cli.files.scratch import Spool
from mep_cli.rows import values
from mep_cli.rows.read import read_alone
from mep_cli.rules.dtypes import FLOAT32
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Integers

MOST_HELD = 2**28  # A class matrix of up to so many bytes is held in memory.
_PIECE = 2**20  # Numbers that are read at a time.

_Part = Callable[[int, np.ndarray], None]  # Fills an array with its rows, from that number on.


class Stack:
    """Each slice is read anew. A map would kill the process if someone cut a file short."""

    def __init__(self) -> None:
        self.dtype = FLOAT32  # Of the slices.
        self.factors: np.ndarray | None = None  # What each row is multiplied with.
        self._inner: tuple[int, ...] = ()  # The shape of a row.
        self._starts = [0]
        self._parts: list[_Part] = []
        self._held = 0
        self._spool: Spool | None = None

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

    def add(self, columns: Columns, how: Integers | None) -> None:
        """What cannot be read in place is held or, if it is much, copied to TMPDIR."""
        name, file, rank = columns.name, columns.file, len(columns.shape)
        if rank not in (1, 2):
            raise MepError(f"{name}: has {rank} axes. Give one row for each class.")
        raw = file.array(columns.places[0]) if isinstance(file, ArrayFile) else None
        is_plain = raw and raw.reader.can_seek and not (raw.is_fortran or raw.reader.compression)
        if raw and is_plain and paths.is_file(path := file.reader.path) and not how:
            read = partial(read_part, path, paths.size_and_date(path))
            self._add(
                name, (raw.shape[0], *raw.shape[1:][-1:]), _stored(read, raw.offset, raw.stored)
            )
            return
        for batch in read_alone(columns):
            given = values.Lists.of(batch, columns.dtype)
            has_nulls = given.missing is not None  # They need a dtype that has NaN.
            dtype = self.dtype if has_nulls else values.decode(given.values[:0], how).dtype
            vectors = values.as_floats(given, dtype, how)
            width = math.prod(self._inner) if len(self) else int(vectors.lengths[0])
            for at in np.flatnonzero(vectors.lengths != width)[:1]:
                raise self._other_width(name, at, vectors.lengths[at], width)
            rows = vectors.values.reshape(len(vectors), *[width] * (rank - 1))
            self._add(name, rows.shape, self._kept(name, rows))

    def _other_width(self, name: str, at: int, theirs: int, ours: int) -> MepError:
        return MepError(
            f"{name}: the vector of class {len(self) + at} has {theirs} numbers, but that of "
            f"class 0 has {ours}. Give all the same width."
        )

    def _add(self, name: str, shape: tuple[int, ...], part: _Part) -> None:
        if len(self) and shape[1:] != self._inner:
            raise self._other_width(name, 0, math.prod(shape[1:]), math.prod(self._inner))
        self._inner = shape[1:]
        self._starts.append(len(self) + shape[0])
        self._parts.append(part)

    def _kept(self, name: str, rows: np.ndarray) -> _Part:
        self._held += rows.nbytes
        if self._held <= MOST_HELD // 8:
            own = rows.copy()
            return lambda start, room: np.copyto(room, own[start : start + len(room)], "unsafe")
        spool = self._spool = self._spool or Spool(name)
        spool.write(np.ascontiguousarray(rows).view(np.uint8).data)
        return _stored(spool.read_at, spool.size - rows.nbytes, rows.dtype)


def _stored(read: Callable[[int, memoryview], None], offset: int, dtype: np.dtype) -> _Part:
    def part(start: int, room: np.ndarray) -> None:
        stored = room if room.dtype == dtype else np.empty(room.shape, dtype)
        read(offset + start * stored[0].nbytes, stored.reshape(-1).view(np.uint8).data)
        if stored is not room:
            room[...] = stored

    return part
