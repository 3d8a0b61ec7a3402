"""Reads the files of a class matrix into a `Stack`, without holding more than a little of it."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mep_cli.files import paths
from mep_cli.files.arrays.raw import ArrayFile
from mep_cli.files.bytes import read_part
from mep_cli.files.columns import Columns
from mep_cli.files.scratch import Spool
from mep_cli.plan.feeds import read_alone
from mep_cli.products.stack import MOST_HELD, Part, Stack, other_class_width
from mep_cli.rows import values
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Integers
from mep_cli.views.view import Chain


def _stored(read: Callable[[int, memoryview], None], offset: int, dtype: np.dtype) -> Part:
    def part(start: int, room: np.ndarray) -> None:
        stored = room if room.dtype == dtype else np.empty(room.shape, dtype)
        read(offset + start * stored[0].nbytes, stored.reshape(-1).view(np.uint8).data)
        if stored is not room:
            room[...] = stored

    return part


class Stacking:
    """What cannot be read in place is held or, if it is much, copied to TMPDIR."""

    def __init__(self) -> None:
        self.stack, self._held = Stack(), 0
        self._spool: Spool | None = None

    def add(self, columns: Columns, views: Chain, how: Integers | None) -> None:
        stack, name, file, shape = (
            self.stack,
            columns.name,
            columns.file,
            views.shape("", columns.shape),
        )
        if len(shape) not in (1, 2):
            raise MepError(f"{name}: has {len(shape)} axes. Give one row for each class.")
        raw = file.array(columns.places[0]) if isinstance(file, ArrayFile) else None
        is_plain = raw and raw.reader.can_seek and not (raw.is_fortran or raw.reader.compression)
        if raw and is_plain and paths.is_file(path := file.reader.path) and not how:
            read = partial(read_part, path, paths.size_and_date(path))
            stack.add(name, tuple(n or 0 for n in shape), _stored(read, raw.offset, raw.stored))
            return
        for batch in read_alone(columns, views):
            given = Lists.of(batch, columns.dtype)
            has_nulls = given.missing is not None  # They need a dtype that has NaN.
            dtype = stack.dtype if has_nulls else values.decode(given.values[:0], how).dtype
            vectors = values.as_floats(given, dtype, how)
            width = math.prod(stack.shape[1:]) if len(stack) else int(vectors.lengths[0])
            for at in np.flatnonzero(vectors.lengths != width)[:1]:
                raise other_class_width(name, len(stack) + at, vectors.lengths[at], width)
            rows = vectors.values.reshape(len(vectors), *[width] * (len(shape) - 1))
            stack.add(name, rows.shape, self._kept(name, rows))

    def _kept(self, name: str, rows: np.ndarray) -> Part:
        self._held += rows.nbytes
        if self._held <= MOST_HELD // 8:
            own = rows.copy()
            return lambda start, room: np.copyto(room, own[start : start + len(room)], "unsafe")
        spool = self._spool = self._spool or Spool(name)
        spool.write(np.ascontiguousarray(rows).view(np.uint8).data)
        return _stored(spool.read_at, spool.size - rows.nbytes, rows.dtype)
