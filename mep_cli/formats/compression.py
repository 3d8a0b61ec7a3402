"""gzip, Zstandard, bzip2 and xz around a file of any format, as streams."""

import bz2
import gzip
import lzma
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from mep_cli.formats.file_objects import Collector
from mep_cli.formats.interface import Sink
from mep_cli.storage.reader import ByteReader


class _Compressor(Protocol):
    def compress(self, data: Any, /) -> bytes: ...

    def flush(self) -> bytes: ...


class _Arriving:
    """A reader as the file object that a decompressor wants. It gives whatever has arrived."""

    closed = False

    def __init__(self, reader: ByteReader) -> None:
        self._reader = reader

    def read(self, count: int) -> bytes:
        is_a_field = count <= 16  # Of a header, which must come whole.
        return self._reader.read(count) if is_a_field else self._reader.read_some(count)

    def close(self) -> None:
        """The reader is its owner's to close."""


class _Unpacked:
    """Gives what is ready, where `readinto` of Python's own files waits until it has all."""

    def __init__(self, open_file: Callable[[Any], Any], packed: Any) -> None:
        file = open_file(packed)
        self.readinto, self.close = file.readinto1, file.close


def _open_zstandard(file: Any) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(pa.PythonFile(file, "r"), "zstd")


class _ZstandardCompressor:
    """One frame for the whole file, since some readers stop after the first."""

    def __init__(self) -> None:
        import pyarrow as pa

        self._output = Collector()
        self._stream = pa.CompressedOutputStream(pa.PythonFile(self._output, "w"), "zstd")

    def compress(self, data: Any) -> bytes:
        self._stream.write(data)
        return b"".join(self._output.take())

    def flush(self) -> bytes:
        self._stream.close()
        return b"".join(self._output.take())


@dataclass(frozen=True)
class _Compression:
    magic: bytes
    open: Callable[[Any], Any]
    compressor: Callable[[], _Compressor]


# Digits hardly compress, so the higher levels would cost several times as long for a few percent.
_BY_SUFFIX = {
    ".gz": _Compression(
        rb"\x1f\x8b", partial(_Unpacked, gzip.open), partial(zlib.compressobj, 1, wbits=31)
    ),
    ".zst": _Compression(rb"\x28\xb5\x2f\xfd", _open_zstandard, _ZstandardCompressor),
    ".bz2": _Compression(rb"BZh\d(1AY|\x17rE)", partial(_Unpacked, bz2.open), bz2.BZ2Compressor),
    ".xz": _Compression(
        rb"\xfd7zXZ", partial(_Unpacked, lzma.open), partial(lzma.LZMACompressor, preset=1)
    ),
}
_OTHER_SPELLINGS = {".gzip": ".gz", ".zstd": ".zst"}


def compression_of(path: str) -> str | None:
    """The one that its suffix names."""
    suffix = os.path.splitext(path)[1].lower()
    return suffix if suffix in _BY_SUFFIX else _OTHER_SPELLINGS.get(suffix)


def split_suffixes(path: str) -> tuple[str, str, str]:
    """The stem, the suffix of the format, and that of any compression: a, .csv and .gz."""
    rest, packing = os.path.splitext(path) if compression_of(path) else (path, "")
    return *os.path.splitext(rest), packing


def unpacked(reader: ByteReader) -> ByteReader:
    """The reader itself, unless its content is compressed."""
    for suffix, compression in _BY_SUFFIX.items():
        if re.match(compression.magic, reader.peek(7)):
            inner = reader.through(compression.open(_Arriving(reader)))
            inner.compression = suffix
            return inner
    return reader


class PackingSink:
    """Until `finish`, what it has written is cut short to any reader."""

    can_rewrite = False

    def __init__(self, sink: Sink, compression: str) -> None:
        self.name, self._sink = sink.name, sink
        self._compressor = _BY_SUFFIX[compression].compressor()

    def write(self, data: bytes | memoryview) -> int:
        self._sink.write(self._compressor.compress(data))
        return memoryview(data).nbytes

    def rewrite_start(self, data: bytes) -> None:
        raise TypeError("compressed bytes cannot be rewritten")

    def finish(self) -> None:
        self._sink.write(self._compressor.flush())
