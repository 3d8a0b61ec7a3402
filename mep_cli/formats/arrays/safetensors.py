"""safetensors: a JSON header of offsets, then raw little-endian tensors."""

import json
import math
from typing import Any

import numpy as np

from mep_cli.formats.arrays.containers import Container, carried_members
from mep_cli.formats.arrays.raw_reader import RawArray, checked_shape, cut_short
from mep_cli.formats.arrays.raw_writer import RawWriter, widest_shape_text
from mep_cli.formats.interface import Array, Layout, Sink
from mep_cli.rules.dtypes import BFLOAT16
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_header_size
from mep_cli.storage.reader import ByteReader

_DTYPES = {"BOOL": np.dtype(bool), "BF16": BFLOAT16} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}
_COPY_BYTES = 2**20


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


class SafetensorsFile(Container):
    format = "safetensors"

    def __init__(self, reader: ByteReader) -> None:
        super().__init__(reader)
        length = int.from_bytes(reader.peek(8), "little")
        check_header_size(length, self.name)
        reader.make_seekable()
        self.start = 8 + length
        held = (reader.size or 0) - self.start
        if held < 0:
            raise cut_short(self.name, reader.size or 0, self.start)
        try:
            self.members = json.loads(
                reader.read(self.start)[8:].decode(), object_pairs_hook=_unique
            )
            self.metadata = dict(self.members.pop("__metadata__", None) or {})
            self.names = list(self.members)
            claimed = self._check_offsets()
        except MepError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            raise MepError(
                f"{self.name}: its safetensors header is damaged. Save it again."
            ) from None
        if held < claimed:
            raise cut_short(self.name, held, claimed)
        if held > claimed:
            raise MepError(f"{self.name}: has more data than its header claims. Save it again.")

    def _check_offsets(self) -> int:
        """The tensors must tile the data. Returns its size."""
        end = 0
        for tensor in sorted(self.members.values(), key=lambda tensor: tensor["data_offsets"]):
            first, last = tensor["data_offsets"]
            entries = math.prod(checked_shape(tensor["shape"], self.name))
            dtype = _DTYPES.get(tensor["dtype"])
            if type(first) is not int or type(last) is not int or not end == first <= last:
                raise ValueError("a gap or an overlap")
            if dtype is not None and last - first != entries * dtype.itemsize:
                raise ValueError("the shape does not match the size")
            end = last
        return end

    def open_member(self, key: str) -> Array:
        tensor, name = self.members[key], f"{self.name}:{key}"
        if tensor["dtype"] not in _DTYPES:
            raise MepError(f"{name}: mep cannot read {tensor['dtype']}. Save it as BF16 or F32.")
        dtype, offset = _DTYPES[tensor["dtype"]], self.start + tensor["data_offsets"][0]
        return RawArray(
            file=self,
            name=name,
            keys=(key,),
            stored=dtype,
            shape=tuple(tensor["shape"]),
            reader=self.reader,
            offset=offset,
        )


class SafetensorsWriter(RawWriter):
    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        file = layout.scores.file
        self._key, carried = carried_members(layout, file, "safetensors")
        if self._key == "__metadata__":
            raise MepError(f"{sink.name}: safetensors reserves that name. Pick another.")
        self._file = file if isinstance(file, SafetensorsFile) else None
        self._carried = {key: self._file.members[key] for key in carried} if self._file else {}

    def header(self, shape: tuple[int, ...]) -> bytes:
        dtype = self.layout.dtype
        end = math.prod(shape) * dtype.itemsize
        code = next(code for code, known in _DTYPES.items() if known == dtype)
        entries: dict[str, Any] = {
            "__metadata__": {**(self._file.metadata if self._file else {}), **self.layout.metadata},
            self._key: {"dtype": code, "shape": list(shape), "data_offsets": [0, end]},
        }
        room = widest_shape_text(len(shape) + 1) - len(f"{list(shape)}{end}")
        for key, tensor in self._carried.items():
            first, last = tensor["data_offsets"]
            entries[key] = {**tensor, "data_offsets": [end, end := end + last - first]}
        text = json.dumps(entries)
        text = text.ljust((len(text) + room + 63) // 64 * 64 - 8 + 64)
        return len(text).to_bytes(8, "little") + text.encode()

    def finish(self) -> None:
        super().finish()
        for tensor in self._carried.values():
            assert self._file
            first, last = tensor["data_offsets"]
            for at in range(first, last, _COPY_BYTES):
                part = memoryview(bytearray(min(_COPY_BYTES, last - at)))
                if self._file.reader.read_at(self._file.start + at, part) < len(part):
                    raise cut_short(self._file.name, at, last)
                self.emit(part)
