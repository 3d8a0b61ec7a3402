"""The table of formats, and the way into a file of any of them and out to one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Literal, NamedTuple

from mep_cli.files.bytes import ByteReader
from mep_cli.files.compression import PackingSink, compression_of, unpacked
from mep_cli.files.output import Output, open_output
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints

if TYPE_CHECKING:
    from mep_cli.files.file import File, Outline, Writer
    from mep_cli.files.roles import Role

# A pipe of text would look whole wherever it stopped, unless this line followed.
FAILURE_LINE = '"mep failed here, so this stream is incomplete'


class Format(NamedTuple):
    name: str
    holds: Literal["array", "arrays", "table", "text"]
    suffixes: tuple[str, ...]
    writer: str  # Named and not imported, so that a file loads only its own format's libraries.

    @property
    def is_table(self) -> bool:
        return self.holds in ("table", "text")

    @property
    def is_text(self) -> bool:
        return self.holds == "text"

    @property
    def has_names(self) -> bool:
        return self.holds != "array"

    def is_akin_to(self, other: "Format") -> bool:
        """Formats that share a module go by each other's suffixes."""
        return self.writer.partition(":")[0] == other.writer.partition(":")[0]


FORMATS = {
    format_.name: format_
    for format_ in (
        Format("npy", "array", (".npy",), "arrays.npy:NpyWriter"),
        Format("npz", "arrays", (".npz",), "arrays.npz:NpzWriter"),
        Format("safetensors", "arrays", (".safetensors",), "arrays.safetensors:SafetensorsWriter"),
        Format("parquet", "table", (".parquet", ".pq", ".parq"), "tables.parquet:ParquetWriter"),
        Format("arrow", "table", (".arrows",), "tables.arrow:ArrowWriter"),
        Format("feather", "table", (".feather", ".arrow", ".ipc"), "tables.arrow:FeatherWriter"),
        Format("csv", "text", (".csv",), "text.csv:CsvWriter"),
        Format("tsv", "text", (".tsv", ".tab"), "text.csv:TsvWriter"),
        Format("txt", "text", (".txt",), "text.csv:SpacedWriter"),
        Format("jsonl", "text", (".jsonl", ".ndjson"), "text.jsonl:JsonLinesWriter"),
    )
}
# By a file's first bytes. All else is text.
_FILES = {
    rb"\x93NUMPY": "arrays.npy:NpyFile",
    rb"PK(\x03\x04|\x05\x06)": "arrays.npz:NpzFile",
    rb".{6}\0\0\{": "arrays.safetensors:SafetensorsFile",
    rb"PAR1(?![ -~\t\r\n])": "tables.parquet:ParquetFile",
    rb"\xff{4}|ARROW1\0\0": "tables.arrow:ArrowFile",
}
PICKLE_ADVICE = (
    "is a pickle or a torch.save file, which mep never loads, since that can run code. "
    "Load it in Python and save the array with np.save or safetensors."
)
_CONVERT = "which mep does not read. Save the scores as .npy, Parquet or CSV."
_REFUSALS = {
    rb"\x80[\x02-\x05]": PICKLE_ADVICE,
    rb"\x89HDF": f"is HDF5, {_CONVERT}",
    rb"MATLAB \d\.\d MAT-file": f"is a MATLAB file, {_CONVERT} In MATLAB, use writematrix.",
    rb"RD[AX][23]\n|X\n\0\0\0[\x02\x03]": f"is an R data file, {_CONVERT}",
    rb"ORC[^ -~\t\r\n]": f"is ORC, {_CONVERT}",
    rb"Obj\x01": f"is Avro, {_CONVERT}",
    rb"SQLite format 3": f"is an SQLite database, {_CONVERT}",
    rb"\xd0\xcf\x11\xe0": f"is an Excel workbook or another Office file, {_CONVERT}",
    rb"%%MatrixMarket": f"is a Matrix Market file, {_CONVERT}",
    rb"\x04\x22\x4d\x18": "is compressed with LZ4. Unpack it, or pipe it in from lz4cat.",
    rb"FEA1\0": "is Feather version 1. Save it again with a current pyarrow.",
    rb"version https://git-lfs": (
        "is a Git LFS pointer, and not the file that it stands for. Fetch that with: git lfs pull"
    ),
}
# A pipe is asked for more than its first bytes only if they start like one of the longer signs.
_LONG_SIGNS = (b"MATLAB ", b"SQLite ", b"%%Matrix", b"version h")


class EmptyFile(MepError):
    """It has no bytes once any compression is undone, or is blank text."""


def split_suffixes(path: str) -> tuple[str, str, str]:
    """The stem, the suffix of the format, and that of any compression: a, .csv and .gz."""
    rest, packing = os.path.splitext(path) if compression_of(path) else (path, "")
    return *os.path.splitext(rest), packing


def by_suffix(path: str) -> Format | None:
    suffix = split_suffixes(path)[1].lower()
    return next((format_ for format_ in FORMATS.values() if suffix in format_.suffixes), None)


def in_format(path: str, format_: Format) -> str:
    """With that format's suffix. Text stays compressed."""
    stem, _, packing = split_suffixes(path)
    return f"{stem}{format_.suffixes[0]}{packing if format_.is_text else ''}"


def open_file(
    reader: ByteReader, hints: Hints, lead: "File | None" = None, role: "Role" = "scores"
) -> "File":
    """By its content. The suffix is not trusted. Only a text needs the `lead` and the `role`."""
    reader = unpacked(reader)
    head = reader.peek(24 if reader.peek(9).startswith(_LONG_SIGNS) else 9)
    if not head:
        raise EmptyFile(f"{reader.name}: is empty. Check the command that wrote it.")
    for pattern, file in _FILES.items():
        if re.match(pattern, head, re.DOTALL):
            return resolve_name(f"{__package__}.{file}")(reader, hints)
    for pattern, advice in _REFUSALS.items():
        if re.match(pattern, head):
            raise MepError(f"{reader.name}: {advice}")
    return resolve_name(f"{__package__}.text.opening:open_text")(reader, hints, lead, role)


@contextmanager
def writing_to(
    path: str, format_: Format, outline: "Outline", flag: str, sync_folder: bool = True
) -> Iterator[tuple["Writer", Output]]:
    """The output is committed if the `with` block, which must finish the writer, ends well."""
    compression, origin = compression_of(path), outline.origin.reader
    if compression == compression_of(origin.path) != origin.compression:
        compression = None  # The input has it in name alone, as a.parquet.gz may.
    is_text = format_.is_text and not compression
    failure_mark = f"\n{FAILURE_LINE}\n".encode() if is_text else b""
    with open_output(
        path, flag=flag, is_binary=not is_text, failure_mark=failure_mark, sync_folder=sync_folder
    ) as output:
        packer = PackingSink(output, compression) if compression else None
        yield resolve_name(f"{__package__}.{format_.writer}")(packer or output, outline), output
        if packer:
            packer.finish()
