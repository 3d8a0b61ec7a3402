"""NumPy's .npz: a zip of .npy files."""

import bz2
import lzma
import zipfile
import zlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

from mep_cli.files.arrays.npy import NpyWriter, npy_header, read_array
from mep_cli.files.arrays.raw import ArrayFile, RawArray
from mep_cli.files.bytes import ByteReader
from mep_cli.files.errors import reading
from mep_cli.files.file import Outline, Sink
from mep_cli.files.formats import PICKLE_ADVICE
from mep_cli.files.output import FooterGuard
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints

_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, ValueError, OverflowError)
_SPARSE_MEMBERS = ("data", "indices", "indptr", "row", "col", "coords", "offsets")


class _Member:
    """Unpacked a little at a time, where zipfile could turn a kilobyte into a gigabyte at once."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str) -> None:
        self._name = name
        # zipfile unpacks all of the LZMA that it reads, and it reads as much as it is asked for.
        self._most = 4096 if info.compress_type == zipfile.ZIP_LZMA else None
        if info.compress_type == zipfile.ZIP_BZIP2:
            stored = zipfile.ZipInfo(info.orig_filename)
            stored.header_offset, stored.flag_bits = info.header_offset, info.flag_bits
            stored.file_size = stored.compress_size = info.compress_size
            self._file: Any = bz2.open(archive.open(stored))  # noqa: SIM115 - `close` closes it
        else:
            self._file = archive.open(info)
        self.close = self._file.close

    def readinto(self, view: memoryview) -> int:
        with reading(self._name, *_DAMAGE):
            return int(self._file.readinto(view[: self._most]))


class NpzFile(ArrayFile):
    format = "npz"

    def __init__(self, reader: ByteReader, hints: Hints) -> None:
        super().__init__(reader, hints)
        reader.make_seekable()
        with reading(self.name, *_DAMAGE):
            self.archive = zipfile.ZipFile(reader.raw)
        members = self.archive.namelist()
        if any(member.endswith("data.pkl") for member in members):
            raise MepError(f"{self.name}: {PICKLE_ADVICE}")
        if "xl/workbook.xml" in members:
            raise MepError(f"{self.name}: is an Excel workbook. Export the sheet as CSV.")
        self.arrays = [info for info in self.archive.infolist() if info.filename.endswith(".npy")]
        if not self.arrays:
            raise MepError(f"{self.name}: is a zip file with no .npy array. Unpack it.")
        if len(set(members)) < len(members):
            raise MepError(f"{self.name}: has two arrays of one name. Save it again.")
        self.set_names([info.filename.removesuffix(".npy") for info in self.arrays])
        names = set(self.names)
        self._is_sparse = {"data", "indptr"} <= names or {"data", "format", "shape"} <= names
        if self._is_sparse and names <= {*_SPARSE_MEMBERS, "format", "shape", "_is_array"}:
            raise self._sparse()

    def member(self, info: zipfile.ZipInfo) -> ByteReader:
        name = f"{self.name}:{info.filename.removesuffix('.npy')}"
        with reading(self.name, *_DAMAGE):
            member = _Member(self.archive, info, name)
        return ByteReader(member, name, info.file_size, can_seek=False)

    def _sparse(self) -> MepError:
        return MepError(
            f"{self.name}: is a SciPy sparse matrix, whose 'data' holds the stored values "
            "alone. Save it dense: np.save(path, scipy.sparse.load_npz(file).toarray())."
        )

    def array(self, place: int) -> RawArray:
        if self._is_sparse and self.names[place] in _SPARSE_MEMBERS:
            raise self._sparse()
        return read_array(self.member(self.arrays[place]))


class _Zip:
    """A zip on its way to a sink, and itself the sink of its latest member."""

    can_rewrite = False

    def __init__(self, sink: Sink) -> None:
        self.name, self._guard = sink.name, FooterGuard(sink)
        self.archive = zipfile.ZipFile(self._guard, "w", compresslevel=1)
        self._member: Any = None

    def add(self, entry: str | zipfile.ZipInfo, parts: Iterable[bytes]) -> None:
        with self._guard:
            self._end_member()
            self._member = self.archive.open(entry, "w", force_zip64=True)
        for part in parts:
            self.write(part)

    def write(self, data: bytes | memoryview) -> int:
        with self._guard:
            return int(self._member.write(data))

    def rewrite_start(self, data: bytes) -> None:
        raise TypeError("a member of a zip cannot be rewritten")

    def _end_member(self) -> None:
        if self._member:
            self._member.close()

    def finish(self) -> None:
        with self._guard:
            self._end_member()
            self.archive.close()

    __del__ = _end_member  # ZipFile complains if it is collected while a member is open.


class NpzWriter(NpyWriter):
    """From an .npz it carries every other member, and compresses if the scores were compressed."""

    def __init__(self, sink: Sink, outline: Outline) -> None:
        self._zip, origin = _Zip(sink), outline.origin
        super().__init__(self._zip, outline)
        self._names = [f"{name}.npy" for name in outline.schema.names]
        self._carried: list[zipfile.ZipInfo] = []
        if isinstance(origin, NpzFile):
            self._origin, kept = origin, {f"{name}.npy" for name in self.carried(origin)}
            self._carried = [
                info
                for info in origin.archive.infolist()
                if info.filename in kept or not info.filename.endswith(".npy")
            ]
            self._zip.archive.comment = origin.archive.comment
            scores = [origin.arrays[c.place] for c, r in origin.roles.items() if r == "scores"]
            if any(info.compress_type != zipfile.ZIP_STORED for info in scores):
                self._zip.archive.compression = zipfile.ZIP_DEFLATED  # bzip2 would take minutes.

    def start(self) -> None:
        self._zip.add(self._names[0], [self.header()])

    def finish(self) -> None:
        super().finish()
        for index in range(1, len(self.results)):
            header = npy_header(self.results[index])
            self._zip.add(self._names[index], chain([header], self.spools[index].drain()))
        for info in self._carried:
            entry = zipfile.ZipInfo(info.filename, info.date_time)
            entry.compress_type, entry.external_attr = info.compress_type, info.external_attr
            self._zip.add(entry, iter(self._origin.member(info).read_some, b""))
        self._zip.finish()
