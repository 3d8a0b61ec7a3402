"""NumPy's .npz: a zip of .npy files, stored or deflated."""

import lzma
import zipfile
from typing import Any

from mep_cli.formats.base import Array, Layout, Sink
from mep_cli.formats.dense import Container, carried_members
from mep_cli.formats.gate import Gate
from mep_cli.formats.npy import NpyWriter, read_array
from mep_cli.formats.registry import PICKLE_ADVICE
from mep_cli.formats.stream import Input, reading
from mep_cli.rules.errors import MepError

_DAMAGE = (NotImplementedError, RuntimeError, ValueError, OverflowError, lzma.LZMAError)


class NpzFile(Container):
    format = "npz"

    def __init__(self, source: Input) -> None:
        super().__init__(source)
        source.make_seekable()
        with reading(self.name, *_DAMAGE):
            self.archive = zipfile.ZipFile(source.raw)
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

    def member_bytes(self, key: str) -> Input:
        with reading(self.name, *_DAMAGE):
            info = self.archive.getinfo(f"{key}.npy")
            return Input(self.archive.open(info), f"{self.name}:{key}", info.file_size, False)

    def open_member(self, key: str) -> Array:
        return read_array(self.member_bytes(key), self, (key,))


open_file = NpzFile


class NpzWriter(NpyWriter):
    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._key, self._carried = carried_members(layout, layout.source.file, "npz")
        self._gate = Gate(sink)
        self._archive = zipfile.ZipFile(self._gate, "w")
        self._member: Any = None

    def can_rewrite(self) -> bool:
        return False

    def _open(self, key: str, compression: int = zipfile.ZIP_STORED) -> Any:
        info = zipfile.ZipInfo(f"{key}.npy")
        info.compress_type = compression
        return self._archive.open(info, "w", force_zip64=True)

    def emit(self, data: bytes | memoryview) -> None:
        with self._gate:
            self._member = self._member or self._open(self._key)
            self._member.write(data)

    def finish(self) -> None:
        super().finish()
        file = self.layout.source.file
        with self._gate:
            self._member.close()
            for key in self._carried:
                assert isinstance(file, NpzFile)
                source = file.member_bytes(key)
                self._member = self._open(key, file.archive.getinfo(f"{key}.npy").compress_type)
                while piece := source.read_some():
                    self._member.write(piece)
                self._member.close()
            self._archive.close()

    def __del__(self) -> None:
        # ZipFile complains if it is collected while a member is open.
        if member := getattr(self, "_member", None):
            member.close()
