"""Lines of text, in whatever encoding and line endings, as they arrive."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_LINE_BYTES
from mep_cli.rules.notes import Note
from mep_cli.storage.reader import ByteReader

SAMPLE_LINES = 1000
_SAMPLE_CHARACTERS = 8 * 2**20
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")

# Ends a text stream that failed. The open quote makes other readers of CSV fail too.
FAILURE_LINE = '"mep failed here, so this stream is incomplete'


@dataclass(frozen=True)
class Run:
    """Consecutive lines, with their endings."""

    first: int  # Its number, from 1.
    text: str

    @cached_property
    def lines(self) -> list[str]:
        return _LINE.findall(self.text)

    def plain_bytes(self) -> bytes:
        """In UTF-8, with one line feed as the ending of each line."""
        data = self.text.encode()
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return data if data.endswith(b"\n") else data + b"\n"


def _count_endings(text: str) -> int:
    returns = text.count("\r") - text.count("\r\n") if "\r" in text else 0
    return text.count("\n") + returns


# Windows-1252, with its five gaps filled so that any bytes can be written back as they came.
_WINDOWS = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


def _decoder(head: bytes) -> codecs.IncrementalDecoder:
    patterns = (
        (rb"\xff\xfe\0\0|\0\0\xfe\xff", "utf-32"),
        (rb"\xff\xfe|\xfe\xff", "utf-16"),
        (rb"[^\0]\0[^\0]\0", "utf-16-le"),
        (rb"\0[^\0]\0[^\0]", "utf-16-be"),
    )
    for pattern, encoding in patterns:
        if re.match(pattern, head):
            return codecs.getincrementaldecoder(encoding)()
    return codecs.getincrementaldecoder("utf-8-sig")()


class Lines:
    """The first lines can be looked at in `sample` before `runs` gives all of them."""

    def __init__(self, reader: ByteReader) -> None:
        self.reader = reader
        self.sample: list[str] = []
        self.ended = False
        self.notes: list[Note] = []
        self._is_ascii = True  # So far.
        self._is_windows = False
        self._decoder = _decoder(reader.peek(4))
        self._partial: list[str] = []
        self._partial_size = 0
        self._count = 0
        self._sampled = 0

    def as_it_was_encoded(self, text: memoryview) -> bytes | memoryview:
        if not self._is_windows:
            return text
        table = codecs.charmap_build(_WINDOWS)
        return codecs.charmap_encode(str(text, "utf-8"), "replace", table)[0]

    def _unreadable(self) -> MepError:
        return MepError(
            f"{self.reader.name}: is damaged, or in no format that mep reads. Use .npy, .npz, "
            "safetensors, Parquet, Arrow, CSV or JSON Lines."
        )

    def _decode(self) -> str:
        data = self.reader.read_some()
        self.ended = not data
        if not self._is_windows:
            held = self._decoder.getstate()[0]
            try:
                text = self._decoder.decode(data, final=self.ended)
                self._is_ascii &= text.isascii()
            except UnicodeError:
                if not self._is_ascii:  # It has shown itself to be Unicode already.
                    raise self._unreadable() from None
                data, self._is_windows = held + data, True
                self.notes.append(
                    Note(f"{self.reader.name}: is not UTF-8, so was read as Windows-1252.")
                )
        if self._is_windows:
            text = data.decode("latin-1").translate(_WINDOWS)
        if "\0" in text:
            raise self._unreadable()
        return text

    def _read(self) -> Run:
        """At least one line, unless the text has ended."""
        whole = ""
        while not whole and not self.ended:
            text = self._decode()
            # A carriage return at the very end may be half of a line ending.
            end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
            first_end = re.search("[\r\n]", text) if end else None
            self._partial_size += first_end.start() if first_end else len(text)
            if self._partial_size > MAX_LINE_BYTES:
                raise MepError(
                    f"{self.reader.name}: line {self._count + 1} is over the limit of 256 MB. "
                    "Write one row a line, or use .npy."
                )
            if end or self.ended:
                whole = "".join([*self._partial, text[:end] if end else text])
                self._partial, self._partial_size = [], len(text) - end
            self._partial.append(text[end:])
        run = Run(self._count + 1, whole)
        if FAILURE_LINE in whole and any(FAILURE_LINE in line[-64:] for line in run.lines):
            raise MepError(
                f"{self.reader.name}: is incomplete: the mep that wrote it failed. See its error."
            )
        self._count += _count_endings(whole)
        return run

    def extend_sample(self) -> bool:
        """Wait for more lines, unless the sample is large enough or there are none."""
        if len(self.sample) > SAMPLE_LINES or self._sampled > _SAMPLE_CHARACTERS:
            return False
        lines = self._read().lines
        self.sample += lines
        self._sampled += sum(map(len, lines))
        return bool(lines)

    def runs(self, skip: int) -> Iterator[Run]:
        run, self.sample = Run(skip + 1, "".join(self.sample[skip:])), []
        while run.text or (run := self._read()).text:
            yield run
            run = self._read()
