"""What the headers of Arrow IPC say of a batch before it is unpacked. pyarrow does not tell.

They are FlatBuffers, laid out by Message.fbs and File.fbs of the Arrow format.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import pyarrow as pa

from mep_cli.formats.arrow.types import is_list, storage_of

NEXT = b"\xff\xff\xff\xff"  # Starts every message, and the end marker too.
END = NEXT + bytes(4)

_RECORD_BATCH = 3
_CODECS = {0: "lz4", 1: "zstd"}


@dataclass(frozen=True)
class _Table:
    """A FlatBuffers table, whose fields go by number. Damage raises `struct.error`."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def _read(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])

    def _place(self, field: int) -> int | None:
        index, slot = self.start - self._read("i", self.start), 4 + 2 * field
        offset = self._read("H", index + slot) if slot < self._read("H", index) else 0
        return self.start + offset if offset else None

    def number(self, field: int, code: str) -> int:
        at = self._place(field)
        return 0 if at is None else self._read(code, at)

    def table(self, field: int) -> "_Table | None":
        at = self._place(field)
        return None if at is None else _Table(self.data, at + self._read("I", at))

    def structs(self, field: int, layout: str) -> list[tuple[int, ...]]:
        if not (vector := self.table(field)):
            return []
        size = self._read("I", vector.start) * struct.calcsize(layout)
        return list(struct.iter_unpack(layout, self.data[vector.start + 4 :][:size]))


@dataclass(frozen=True)
class Header:
    body_bytes: int
    # Of a record batch only: the length of each array, with children after their parents.
    lengths: tuple[int, ...] = ()
    codec: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> "Header":
        message = _Table.root(data)
        body_bytes, batch = message.number(3, "q"), message.table(2)
        if message.number(1, "B") != _RECORD_BATCH or batch is None:
            return cls(body_bytes)
        compression = batch.table(3)
        codec = _CODECS.get(compression.number(0, "b")) if compression else None
        return cls(body_bytes, tuple(length for length, _ in batch.structs(1, "<qq")), codec)


def batch_headers(footer: bytes) -> list[tuple[int, ...]]:
    """The offset and the size of each record batch's header, in a Feather file."""
    return _Table.root(footer).structs(3, "<qi12x")


def innermost_lists(schema: pa.Schema) -> Iterator[tuple[str, int]]:
    """Those of numbers: the column of each, and its place among `Header.lengths`."""
    places = count()

    def walk(kind: pa.DataType) -> Iterator[int]:
        kind, place = storage_of(kind), next(places)
        if is_list(kind) and pa.types.is_primitive(kind.value_type):
            yield place
        for index in range(kind.num_fields):
            yield from walk(kind.field(index).type)

    for field in schema:
        for place in walk(field.type):
            yield field.name, place
