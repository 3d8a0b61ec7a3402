"""gzip, Zstandard, bzip2 and xz around a file of any format, as streams.

This goes by Python's decompressors, and not by its `open` functions: those of bz2 and lzma take
padding or damage after the first stream for the end of the file, and so would drop rows.
"""

import os
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from mep_cli.files.bytes import ByteReader
from mep_cli.files.errors import reading
from mep_cli.files.output import Output

_PACKED_BYTES = 2**16  # Read at a time.


class _Codec(NamedTuple):
    magic: bytes
    module: str  # The functions are given it.
    decompressor: Callable[[Any], Any]
    compressor: Callable[[Any], Any]


# Digits hardly compress, so the higher levels would cost several times as long for a few percent.
_CODECS = {
    ".gz": _Codec(
        rb"\x1f\x8b",
        "zlib",
        lambda zlib: zlib.decompressobj(wbits=31),
        lambda zlib: zlib.compressobj(1, wbits=31),
    ),
    ".zst": _Codec(
        rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18",  # pzstd starts with a frame that is skipped.
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
        lambda zstd: zstd.ZstdDecompressor(
            options={zstd.DecompressionParameter.window_log_max: 31}  # For zstd --long.
        ),
        lambda zstd: zstd.ZstdCompressor(level=1),
    ),
    ".bz2": _Codec(
        rb"BZh\d(1AY|\x17rE)",
        "bz2",
        lambda bz2: bz2.BZ2Decompressor(),
        lambda bz2: bz2.BZ2Compressor(),
    ),
    ".xz": _Codec(
        rb"\xfd7zXZ",
        "lzma",
        lambda lzma: lzma.LZMADecompressor(lzma.FORMAT_XZ),
        lambda lzma: lzma.LZMACompressor(preset=1),
    ),
}


def compression_of(path: str) -> str | None:
    """The one that its suffix names."""
    suffix = os.path.splitext(path)[1].lower()
    return suffix if suffix in _CODECS else {".gzip": ".gz", ".zstd": ".zst"}.get(suffix)


class _Unpacked:
    """Whole streams, one after another, with nothing but zeros between them or after them."""

    def __init__(self, reader: ByteReader, codec: _Codec) -> None:
        self._reader, self._codec, self._module = reader, codec, import_module(codec.module)
        self._stream = codec.decompressor(self._module)
        self.close = reader.close

    def readinto(self, view: memoryview) -> int:
        """Whatever is ready, waiting only if nothing is."""
        packed = getattr(self._stream, "unconsumed_tail", b"")  # All but zlib keep it themselves.
        while True:
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._reader.read_some(_PACKED_BYTES)):
                        return 0
                self._stream = self._codec.decompressor(self._module)
            with reading(self._reader.name, Exception):  # Each module has an error of its own.
                data = self._stream.decompress(packed, len(view))
            if data:
                view[: len(data)] = data
                return len(data)
            if not self._stream.eof and not (packed := self._reader.read_some(_PACKED_BYTES)):
                raise EOFError("it ends inside a compressed stream")


def unpacked(reader: ByteReader) -> ByteReader:
    """The reader itself, unless its content is compressed."""
    for suffix, codec in _CODECS.items():
        if re.match(codec.magic, reader.peek(7)):
            inner = ByteReader(_Unpacked(reader, codec), reader.name, None, can_seek=False)
            inner.path = reader.path
            inner.can_stall, inner.compression = reader.can_stall, suffix
            return inner
    return reader


class PackingSink:
    """Until `finish`, what it has written is cut short to any reader."""

    can_rewrite = False

    def __init__(self, output: Output, compression: str) -> None:
        codec = _CODECS[compression]
        self.name, self._output = output.name, output
        self._compressor = codec.compressor(import_module(codec.module))

    def write(self, data: bytes | memoryview) -> int:
        self._output.write(self._compressor.compress(data))
        return memoryview(data).nbytes

    def rewrite_start(self, data: bytes) -> None:
        raise TypeError("compressed bytes cannot be rewritten")

    def finish(self) -> None:
        self._output.write(self._compressor.flush())
