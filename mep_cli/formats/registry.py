"""The formats, and how a file's content tells which it is."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from mep_cli.formats.base import File, Layout, Sink, TextOptions, Writer
from mep_cli.formats.stream import Input
from mep_cli.rules.errors import MepError


@dataclass(frozen=True)
class Format:
    name: str
    module: str  # Loaded on first use, so that .npy does not pay for pyarrow.
    writer: str
    suffixes: tuple[str, ...]
    magic: bytes | None = None  # A pattern for the first nine bytes; text has none.
    is_table: bool = True
    has_names: bool = True
    is_text: bool = False

    def open_writer(self, sink: Sink, layout: Layout) -> Writer:
        writer: Callable[..., Writer] = getattr(_module(self.module), self.writer)
        return writer(sink, layout)


FORMATS = {
    f.name: f
    for f in (
        Format("npy", "npy", "NpyWriter", (".npy",), rb"\x93NUMPY", False, has_names=False),
        Format("npz", "npz", "NpzWriter", (".npz",), rb"PK(\x03\x04|\x05\x06)", False),
        Format(
            "safetensors",
            "safetensors",
            "SafetensorsWriter",
            (".safetensors",),
            rb".{6}\0\0\{",
            False,
        ),
        Format(
            "parquet",
            "parquet",
            "ParquetWriter",
            (".parquet", ".pq", ".parq"),
            rb"PAR1(?![ -~\t\r\n])",
        ),
        Format("arrow", "ipc", "StreamWriter", (".arrows",), rb"\xff{4}"),
        Format("feather", "ipc", "FileWriter", (".feather", ".arrow", ".ipc"), rb"ARROW1\0\0"),
        Format("csv", "delimited", "CsvWriter", (".csv",), is_text=True),
        Format("tsv", "delimited", "TsvWriter", (".tsv", ".tab"), is_text=True),
        Format("txt", "delimited", "SpacedWriter", (".txt",), is_text=True),
        Format("jsonl", "jsonl", "JsonLinesWriter", (".jsonl", ".ndjson"), is_text=True),
    )
}

PICKLE_ADVICE = (
    "is a pickle or a torch.save file, which mep never loads, since that can run code. "
    "Load it in Python and save the array with np.save or safetensors."
)
_REFUSED = (
    (rb"\x80[\x02-\x05]", PICKLE_ADVICE),
    (
        rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ",
        "is compressed. Unpack it, or pipe it in, as with <(zcat FILE).",
    ),
    (rb"\x89HDF", "is HDF5, which mep does not read. Save the array as .npy or Parquet."),
    (rb"FEA1\0", "is Feather version 1. Save it again with a current pyarrow."),
    (rb"\Z", "is empty. Check the command that wrote it."),
)


def _module(name: str) -> object:
    return import_module(f"mep_cli.formats.{name}")


def by_suffix(path: str) -> Format | None:
    suffix = os.path.splitext(path)[1].lower()
    return next((f for f in FORMATS.values() if suffix in f.suffixes), None)


def open_file(source: Input, text: TextOptions) -> File:
    """Open by content; the suffix is not trusted."""
    head = source.peek(9)
    for known in FORMATS.values():
        if known.magic and re.match(known.magic, head, re.DOTALL):
            opener: Callable[[Input], File] = vars(_module(known.module))["open_file"]
            return opener(source)
    for pattern, advice in _REFUSED:
        if re.match(pattern, head):
            raise MepError(f"{source.name}: {advice}")

    from mep_cli.formats import delimited, jsonl, lines

    reader = lines.Lines(source)
    if jsonl.recognises(reader):
        return jsonl.JsonLinesFile(reader)
    return delimited.DelimitedFile(reader, text)
