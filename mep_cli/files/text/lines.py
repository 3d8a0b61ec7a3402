"""Blocks of whole lines in UTF-8, from text as it arrives."""

import codecs
import re
from collections.abc import Iterator
from select import select

import webencodings

from mep_cli.files.bytes import ByteReader
from mep_cli.files.file import BATCH_BYTES
from mep_cli.files.formats import FAILURE_LINE
from mep_cli.files.text.cells import count_of
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_LINE_BYTES
from mep_cli.rules.notes import Note

SAMPLE_LINES = 1000
_SAMPLE_BYTES = 8 * 2**20
_MOST_BYTES = 16 * 2**20  # Of a block. Its cells, values and results take many times as much.
_PAUSE_SECONDS = 0.05
# What spreadsheets, pandas and polars call the lines that sum up the others.
TOTAL = r"(?:(?i:(?:grand )?totals?|sum|mean|average|avg):?|All)"
STATISTIC = r"(?i:(?:null_)?count|median|min(?:imum)?|max(?:imum)?|std(?:d?ev)?|sd|var):?"


def count_lines(block: bytes) -> int:
    returns = block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0
    return count_of(block, b"\n") + returns


def _encoding_named(name: str) -> webencodings.Encoding:
    """By its name on the web, or in Python."""
    try:
        return webencodings.lookup(name) or webencodings.Encoding(name, _text_codec(name))
    except (LookupError, ValueError):
        raise MepError(
            f"--encoding {name}: is not known. Give a name such as windows-1252, gbk or shift_jis."
        ) from None


def _text_codec(name: str) -> codecs.CodecInfo:
    "".encode(name)  # Refuses the codecs that are not for text, such as base64.
    return codecs.lookup(name)


class Lines:
    """The first lines can be looked at in `sample` before `blocks` gives all of them."""

    def __init__(
        self, reader: ByteReader, encoding: str | None, footer: int, has_footer: bool
    ) -> None:
        """Without `has_footer`, the last `footer` lines are left out only if one is a total."""
        self.reader = reader
        self.sample: list[str] = []
        self.notes: list[Note] = []
        self.ended = False
        self._footer, self._has_footer = footer, has_footer
        self._ahead = b""  # What was read for the sample.
        self._rows = self._in_quotes = 0  # Of the sample, where a quoted cell may take many lines.
        self._partial = bytearray()  # The start of a line.
        self._held = b""  # The lines that may turn out to be the footer.
        self._count, self._is_started = 0, False
        self._said = _encoding_named(encoding) if encoding is not None else None
        self._decoder = webencodings.IncrementalDecoder(self._said or "utf-8", errors="strict")

    def as_it_was_encoded(self, text: bytes | memoryview) -> bytes | memoryview:
        """In the encoding that was named, unless a byte-order mark overruled that."""
        if not self._said or self._decoder.encoding is not self._said:
            return text
        return bytes(self._said.codec_info.encode(str(text, "utf-8"))[0])

    def _arrived(self, size: int) -> bytes:
        """A pipe holds only a line or two of a wide table, where each block has a high cost."""
        parts, is_wide = (
            [self.reader.read_some()],
            size > BATCH_BYTES and not self.reader.compression,
        )
        while is_wide and parts[-1] and (size := size - len(parts[-1])) > 0:
            if not select([self.reader.raw], [], [], _PAUSE_SECONDS)[0]:
                break
            parts.append(self.reader.read_some())
        return b"".join(parts)

    def _whole_lines(self, size: int) -> bytes:
        data = self._arrived(size) if self.reader.can_stall else self.reader.read(size)
        self.ended = len(data) < (1 if self.reader.can_stall else size)
        data = self._decoder.decode(data, self.ended).encode()
        if b"\0" in data:
            raise UnicodeError
        first = re.search(rb"[\r\n]", data) if self._partial else None
        if len(self._partial) + (first.start() if first else len(data)) > MAX_LINE_BYTES:
            raise MepError(
                f"{self.reader.name}: line {self._count + 1} is over the limit of 256 MB. "
                "Write one row a line, or use .npy."
            )
        # A carriage return at the very end may be half of a line ending.
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
        if not (end or self.ended):
            self._partial += data
            return b""
        end = len(data) if self.ended else end
        block = b"".join([self._partial, memoryview(data)[:end]])
        self._partial = bytearray(data[end:])
        return block if not block or block.endswith((b"\n", b"\r")) else block + b"\n"

    def _not_text(self) -> MepError:
        encoding = self._decoder.encoding.name if self._decoder.encoding else "utf-8"
        return MepError(
            f"{self.reader.name}: is not text in {encoding.upper()}. If it has another encoding, "
            "name that, as in --encoding windows-1252. Otherwise it is damaged, or in no format "
            "that mep reads: .npy, .npz, safetensors, Parquet, Arrow, CSV or JSON Lines."
        )

    def _above_footer(self, block: bytes) -> bytes:
        lines = (self._held + block).splitlines(keepends=True)
        filled = [index for index, line in enumerate(lines) if line.strip(b' \t\r\n",;|')]
        start = filled[-self._footer :][0] if filled else 0
        self._held = b"".join(lines[start:])
        if self.ended:
            sums_up = re.search(rf'(?m)(^|\r)"?({TOTAL}|{STATISTIC})\W', self._held.decode())
            if self._has_footer or sums_up:
                self.note(f"its last {len(filled[-self._footer :])} line(s) were left out.")
            else:
                start = len(lines)
        return b"".join(lines[:start])

    def _read(self, size: int) -> bytes:
        """At least one line, unless the text has ended."""
        block = b""
        while not (block or self.ended):
            try:
                block = self._whole_lines(size)
            except UnicodeError:
                raise self._not_text() from None
            if FAILURE_LINE.encode() in block:
                raise MepError(
                    f"{self.reader.name}: is incomplete: the mep that wrote it failed. See its "
                    "error."
                )
            block = self._above_footer(block) if self._footer else block
        self._count += count_lines(block)
        return block

    def note(self, text: str) -> None:
        self.notes.append(Note(f"{self.reader.name}: {text}"))

    def _has_sampled(self, rows: int) -> bool:
        """After a stray quote, no row seems to end."""
        return self._rows > rows or len(self.sample) > 50 * rows

    def extend_sample(self) -> bool:
        """Wait for more lines, unless the sample is large enough or there are none."""
        if self._is_started or self._has_sampled(SAMPLE_LINES) or len(self._ahead) > _SAMPLE_BYTES:
            return False
        block = self._read(_SAMPLE_BYTES // 8)
        self._ahead += block
        for line in block.splitlines(keepends=True):
            if self._has_sampled(2 * SAMPLE_LINES):
                break
            self.sample.append(line.decode())
            self._in_quotes ^= line.count(b'"') % 2
            self._rows += not self._in_quotes
        return bool(block)

    def blocks(self, skipped: int, size: int) -> Iterator[tuple[range, bytes]]:
        """Of those below the `skipped` ones, each with its lines' numbers."""
        block, self._ahead = self._ahead[len("".join(self.sample[:skipped]).encode()) :], b""
        size = min(size, _MOST_BYTES)
        first, self._is_started = skipped + 1, True
        while block or (block := self._read(size)):
            numbers = range(first, self._count + 1)
            yield numbers, block
            first, block = numbers.stop, b""
