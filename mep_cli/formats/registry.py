"""The formats, and how a file's content tells which it is."""

import re
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Literal

from mep_cli.formats.compression import split_suffixes, unpacked
from mep_cli.formats.interface import File, Layout, OpenOptions, Sink, Writer
from mep_cli.formats.refusals import refuse_if_known
from mep_cli.formats.text.lines import FAILURE_LINE, Lines
from mep_cli.storage.reader import ByteReader


@dataclass(frozen=True)
class Format:
    """Classes are named, and loaded on first use, so that .npy does not pay for pyarrow."""

    name: str
    holds: Literal["one array", "named arrays", "an Arrow table", "a text table"]
    suffixes: tuple[str, ...]
    writer: str
    file: str | None = None  # Text has none here: its first lines decide.
    magic: bytes | None = None  # A pattern for the first nine bytes.
    family: str | None = None  # Formats of one family go by each other's suffixes.

    @property
    def is_table(self) -> bool:
        return self.holds in ("an Arrow table", "a text table")

    @property
    def is_text(self) -> bool:
        return self.holds == "a text table"

    @property
    def has_names(self) -> bool:
        return self.holds != "one array"

    @property
    def failure_mark(self) -> bytes:
        """A pipe of text would look whole wherever it stopped, unless these bytes followed."""
        return f"\n{FAILURE_LINE}\n".encode() if self.is_text else b""

    def is_akin_to(self, other: "Format") -> bool:
        return (self.family or self.name) == (other.family or other.name)

    def open_writer(self, sink: Sink, layout: Layout) -> Writer:
        return resolve_name(f"{__package__}.{self.writer}")(sink, layout)


def _delimited(name: str, suffixes: tuple[str, ...], writer: str) -> Format:
    writer = f"text.delimited_writer:{writer}"
    return Format(name, "a text table", suffixes, writer, family="delimited")


_ALL = (
    Format(
        "npy",
        "one array",
        (".npy",),
        writer="arrays.npy:NpyWriter",
        file="arrays.npy:NpyFile",
        magic=rb"\x93NUMPY",
    ),
    Format(
        "npz",
        "named arrays",
        (".npz",),
        writer="arrays.npz:NpzWriter",
        file="arrays.npz:NpzFile",
        magic=rb"PK(\x03\x04|\x05\x06)",
    ),
    Format(
        "safetensors",
        "named arrays",
        (".safetensors",),
        writer="arrays.safetensors:SafetensorsWriter",
        file="arrays.safetensors:SafetensorsFile",
        magic=rb".{6}\0\0\{",
    ),
    Format(
        "parquet",
        "an Arrow table",
        (".parquet", ".pq", ".parq"),
        writer="arrow.parquet_writer:ParquetWriter",
        file="arrow.parquet:ParquetFile",
        magic=rb"PAR1(?![ -~\t\r\n])",
    ),
    Format(
        "arrow",
        "an Arrow table",
        (".arrows",),
        writer="arrow.ipc_writer:StreamWriter",
        file="arrow.ipc:IpcFile",
        magic=rb"\xff{4}",
        family="ipc",
    ),
    Format(
        "feather",
        "an Arrow table",
        (".feather", ".arrow", ".ipc"),
        writer="arrow.ipc_writer:FileWriter",
        file="arrow.ipc:IpcFile",
        magic=rb"ARROW1\0\0",
        family="ipc",
    ),
    _delimited("csv", (".csv",), "CsvWriter"),
    _delimited("tsv", (".tsv", ".tab"), "TsvWriter"),
    _delimited("txt", (".txt",), "SpacedWriter"),
    Format("jsonl", "a text table", (".jsonl", ".ndjson"), "text.jsonl_writer:JsonLinesWriter"),
)
FORMATS = {format_.name: format_ for format_ in _ALL}


def by_suffix(path: str) -> Format | None:
    suffix = split_suffixes(path)[1].lower()
    return next((format_ for format_ in _ALL if suffix in format_.suffixes), None)


def open_file(reader: ByteReader, options: OpenOptions) -> File:
    """Open by content; the suffix is not trusted."""
    reader = unpacked(reader)
    head = reader.peek(9)
    for known in _ALL:
        if known.magic and re.match(known.magic, head, re.DOTALL):
            return resolve_name(f"{__package__}.{known.file}")(reader, options)
    refuse_if_known(reader, head)

    from mep_cli.formats.text import delimited, jsonl

    lines = Lines(reader)
    if jsonl.recognises(lines):
        return jsonl.JsonLinesFile(lines, options)
    return delimited.DelimitedFile(lines, options)
