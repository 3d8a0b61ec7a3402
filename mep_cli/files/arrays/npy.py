"""NumPy's .npy."""

import io
import warnings

import numpy as np

from mep_cli.files.arrays.raw import (
    WIDEST_AXIS,
    ArrayFile,
    ArrayWriter,
    RawArray,
    Rectangle,
    check_size,
    checked_shape,
)
from mep_cli.files.bytes import ByteReader
from mep_cli.rules.dtypes import dtype_named, is_bfloat16
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_header_size
from mep_cli.rules.notes import Note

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
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(packed)
    except Exception:  # It evaluates a Python literal, which can fail in any way.
        raise damaged from None
    return checked_shape(shape, reader.name), is_fortran, dtype


def read_array(reader: ByteReader) -> RawArray:
    """The array whose header comes next, and with which the reader must end."""
    name, note = reader.name, None
    shape, is_fortran, dtype = _read_header(reader)
    if dtype.hasobject:
        raise MepError(
            f"{name}: is an object array, which is a pickle, and mep never loads those. Save it "
            "again as numbers (np.stack or .astype), or as Parquet lists if its rows are ragged."
        )
    if dtype == np.dtype("V2"):
        dtype, note = dtype_named("bfloat16"), Note(f"{name}: dtype V2 was read as bfloat16.")
    elif dtype.kind not in "biufSU" or not dtype.itemsize:
        raise MepError(f"{name}: holds {dtype}, not plain numbers. Save it again as floats.")

    def check_end() -> None:
        if reader.can_seek:
            held = (reader.size or 0) - array.offset
            rest = reader.bytes_at(array.offset + min(held, array.nbytes), len(_MAGIC))
        else:
            rest = reader.read(len(_MAGIC))
            held = reader.position - array.offset
        if rest == _MAGIC:
            raise MepError(
                f"{name}: holds several arrays, one after another. Join them with np.concatenate, "
                "or save each to its own file in one folder."
            )
        check_size(name, held, array.nbytes)

    array = RawArray(name, dtype, shape, reader, reader.position, is_fortran, note, check_end)
    if reader.can_seek:
        check_end()
    elif reader.size is not None:  # A member of an .npz.
        check_size(name, min(reader.size - reader.position, array.nbytes), array.nbytes)
    return array


def npy_header(array: Rectangle) -> bytes:
    descr = "<V2" if is_bfloat16(array.dtype) else array.dtype.str

    def text(shape: tuple[int, ...]) -> str:
        return f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}"

    room = len(text((WIDEST_AXIS,) * len(array.shape)))
    length = (10 + room + 1 + 63) // 64 * 64 - 10
    padded = text(array.shape).ljust(length - 1).encode()
    return _MAGIC + b"\1\0" + length.to_bytes(2, "little") + padded + b"\n"


class NpyFile(ArrayFile):
    format = "npy"
    has_header = False

    def __init__(self, reader: ByteReader, hints: Hints) -> None:
        super().__init__(reader, hints)
        self.set_names([""])
        self._array = read_array(reader)

    def array(self, place: int) -> RawArray:
        return self._array


class NpyWriter(ArrayWriter):
    def header(self) -> bytes:
        return npy_header(self.results[0])
