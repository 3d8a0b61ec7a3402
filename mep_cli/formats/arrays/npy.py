"""NumPy's .npy."""

import io
import warnings
from collections.abc import Collection

import numpy as np

from mep_cli.formats.arrays.raw_reader import RawArray, checked_shape, cut_short
from mep_cli.formats.arrays.raw_writer import WIDEST_AXIS, RawWriter
from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Array, File
from mep_cli.rules.dtypes import dtype_named, is_bfloat16
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_header_size
from mep_cli.rules.notes import Note
from mep_cli.storage.reader import ByteReader

_MAGIC = b"\x93NUMPY"
# Only padding or a record dtype makes a header longer, and parsing it would take gigabytes.
_LONGEST_TEXT = 8192


def _read_header(reader: ByteReader) -> tuple[tuple[int, ...], bool, np.dtype]:
    damaged = MepError(f"{reader.name}: its .npy header is damaged or cut short. Save it again.")
    start = reader.read(8)
    if start[:6] != _MAGIC or start[6:] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise damaged
    length = int.from_bytes(reader.read(2 if start[6] == 1 else 4), "little")
    check_header_size(length, reader.name)
    text = reader.read(length)
    # A length that is slightly off would shift every value, so the header must end as headers do.
    if len(text) < length or not text.endswith(b"\n") or len(text := text.strip()) > _LONGEST_TEXT:
        raise damaged
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of Python 2's headers.
            packed = io.BytesIO(len(text).to_bytes(4, "little") + text)
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(packed)
    except Exception:  # It evaluates a Python literal, which can fail in any way.
        raise damaged from None
    return checked_shape(shape, reader.name), fortran, dtype


def read_array(reader: ByteReader, file: File, keys: tuple[str, ...] = ()) -> RawArray:
    """The array whose header comes next in `reader`."""
    name = reader.name
    shape, fortran, dtype = _read_header(reader)
    if dtype.hasobject:
        raise MepError(
            f"{name}: is an object array, which is a pickle, and mep never loads those. Save it "
            "again as numbers (np.stack or .astype), or as Parquet lists if its rows are ragged."
        )
    if dtype == np.dtype("V2"):
        dtype = dtype_named("bfloat16")
        file.notes.append(Note(f"{name}: dtype V2 was read as bfloat16."))
    elif dtype.kind not in "biufSU" or not dtype.itemsize:
        raise MepError(f"{name}: holds {dtype}, not plain numbers. Save it again as floats.")

    def check_end() -> None:
        if reader.can_seek:
            held = (reader.size or 0) - array.offset
            if held < array.size_in_bytes:
                raise cut_short(name, held, array.size_in_bytes)
            rest = reader.bytes_at(array.offset + array.size_in_bytes, len(_MAGIC))
        else:
            rest = reader.read(len(_MAGIC))
        if rest == _MAGIC:
            raise MepError(
                f"{name}: holds several arrays, one after another. Join them with np.concatenate, "
                "or save each to its own file in one folder."
            )
        if rest:
            raise MepError(f"{name}: has more data than its header claims. Save it again.")

    array = RawArray(
        file=file,
        name=name,
        keys=keys,
        stored=dtype,
        shape=shape,
        reader=reader,
        offset=reader.position,
        fortran=fortran,
    )
    if array.fortran and not reader.can_seek:
        reader.make_seekable()
        array.offset = 0
    if reader.can_seek:
        check_end()
    elif reader.size is not None and reader.size - reader.position < array.size_in_bytes:
        raise cut_short(name, reader.size - reader.position, array.size_in_bytes)
    else:
        array.check_end = check_end
    return array


class NpyFile(File):
    format = "npy"

    def select(self, name: str | None, content: Content, taken: Collection[str]) -> Array:
        if name is not None:
            raise MepError(
                f"{self.name}: is one array, so it has no {name!r}. Give a file without ':{name}'."
            )
        if self.reader.position:
            raise MepError(f"{self.name}: is one array, but is given twice. Give two files.")
        return read_array(self.reader, self)

    def has_rows(self) -> bool:
        return 0 not in read_array(self.reader, self).shape


def npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    descr = "<V2" if is_bfloat16(dtype) else dtype.str

    def text(shape: tuple[int, ...]) -> str:
        return f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}"

    room = len(text((WIDEST_AXIS,) * len(shape)))
    length = (10 + room + 1 + 63) // 64 * 64 - 10
    padded = text(shape).ljust(length - 1).encode()
    return _MAGIC + b"\1\0" + length.to_bytes(2, "little") + padded + b"\n"


class NpyWriter(RawWriter):
    def header(self) -> bytes:
        return npy_header(self.main.dtype, self.main.shape)
