"""NumPy's .npz: a zip of .npy files, stored or deflated."""

import lzma
import zipfile
from typing import Any

from mep_cli.formats.arrays.containers import Container, output_members
from mep_cli.formats.arrays.npy import NpyWriter, npy_header, read_array
from mep_cli.formats.footer_guard import FooterGuard
from mep_cli.formats.interface import Array, Layout, Sink
from mep_cli.formats.refusals import PICKLE_ADVICE
from mep_cli.rules.errors import MepError
from mep_cli.storage.errors import reading
from mep_cli.storage.reader import ByteReader

_DAMAGE = (NotImplementedError, RuntimeError, ValueError, OverflowError, lzma.LZMAError)


class NpzFile(Container):
    format = "npz"

    def __init__(self, reader: ByteReader) -> None:
        super().__init__(reader)
        reader.make_seekable()
        with reading(self.name, *_DAMAGE):
            self.archive = zipfile.ZipFile(reader.raw)
        names = self.archive.namelist()
        if any(name.endswith("data.pkl") for name in names):
            raise MepError(f"{self.name}: {PICKLE_ADVICE}")
        self.names = [name.removesuffix(".npy") for name in names if name.endswith(".npy")]
        if not self.names:
            raise MepError(
                f"{self.name}: is a zip file with no .npy array. Unpack it, or export it as CSV."
            )
        if len(set(names)) < len(names):
            raise MepError(f"{self.name}: has two arrays of one name. Save it again.")

    def member_bytes(self, key: str) -> ByteReader:
        with reading(self.name, *_DAMAGE):
            info = self.archive.getinfo(f"{key}.npy")
            return ByteReader(self.archive.open(info), f"{self.name}:{key}", info.file_size, False)

    def open_member(self, key: str) -> Array:
        return read_array(self.member_bytes(key), self, (key,))


class NpzWriter(NpyWriter):
    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._keys, self._carried = output_members(layout, "npz")
        self._guard = FooterGuard(sink)
        self._archive = zipfile.ZipFile(self._guard, "w")
        self._member: Any = None

    def can_rewrite(self) -> bool:
        return False

    def _open(self, key: str, compression: int = zipfile.ZIP_STORED) -> Any:
        info = zipfile.ZipInfo(f"{key}.npy")
        info.compress_type = compression
        return self._archive.open(info, "w", force_zip64=True)

    def emit(self, data: bytes | memoryview) -> None:
        with self._guard:
            self._member = self._member or self._open(self._keys[0])
            self._member.write(data)

    def finish(self) -> None:
        super().finish()
        file = self.layout.file
        with self._guard:
            self._member.close()
            for key, (rectangle, spool) in zip(self._keys[1:], self.others, strict=True):
                self._member = self._open(key)
                self._member.write(npy_header(rectangle.dtype, rectangle.shape))
                for part in spool.drain():
                    self._member.write(part)
                self._member.close()
            for key in self._carried:
                assert isinstance(file, NpzFile)
                reader = file.member_bytes(key)
                self._member = self._open(key, file.archive.getinfo(f"{key}.npy").compress_type)
                while part := reader.read_some():
                    self._member.write(part)
                self._member.close()
            self._archive.close()

    def __del__(self) -> None:
        # ZipFile complains if it is collected while a member is open.
        if member := getattr(self, "_member", None):
            member.close()
