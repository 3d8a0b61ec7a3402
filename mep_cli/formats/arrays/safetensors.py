"""safetensors: a JSON header of offsets, then raw little-endian tensors."""

import json
import math
from typing import Any

import numpy as np

from mep_cli.formats.arrays.containers import Container, output_members
from mep_cli.formats.arrays.raw_reader import RawArray, checked_shape, cut_short
from mep_cli.formats.arrays.raw_writer import WIDEST_AXIS, RawWriter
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
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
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
            self._metadata = dict(self.members.pop("__metadata__", None) or {})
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

    @property
    def metadata(self) -> dict[str, str]:
        return self._metadata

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
        self._keys, carried = output_members(layout, "safetensors")
        if "__metadata__" in self._keys:
            raise MepError(f"{sink.name}: safetensors reserves that name. Pick another.")
        if any(result.dtype not in _CODES for result in layout.results):
            raise MepError(f"{sink.name}: safetensors cannot hold strings. Write .npz or Parquet.")
        self._file = layout.file if isinstance(layout.file, SafetensorsFile) else None
        self._carried = {key: self._file.members[key] for key in carried} if self._file else {}

    def header(self) -> bytes:
        older = self._file.metadata if self._file else {}
        tensors: dict[str, Any] = {}
        rectangles, end = [self.main, *(rectangle for rectangle, _ in self.others)], 0
        for key, rectangle in zip(self._keys, rectangles, strict=True):
            size = math.prod(rectangle.shape) * rectangle.dtype.itemsize
            tensors[key] = {"dtype": _CODES[rectangle.dtype], "shape": list(rectangle.shape)}
            tensors[key]["data_offsets"] = [end, end := end + size]
        for key, tensor in self._carried.items():
            first, last = tensor["data_offsets"]
            tensors[key] = {**tensor, "data_offsets": [end, end := end + last - first]}
        entries = {"__metadata__": self.layout.metadata_over(older, self._keys[0]), **tensors}
        widest = {
            key: {
                **tensors[key],
                "shape": [WIDEST_AXIS] * len(tensors[key]["shape"]),
                "data_offsets": [WIDEST_AXIS] * 2,
            }
            for key in self._keys
        }
        length = (len(json.dumps(entries | widest)) + 8 + 63) // 64 * 64 - 8
        return length.to_bytes(8, "little") + json.dumps(entries).ljust(length).encode()

    def finish(self) -> None:
        super().finish()
        for _, spool in self.others:
            for data in spool.drain():
                self.emit(data)
        for tensor in self._carried.values():
            assert self._file
            first, last = tensor["data_offsets"]
            for at in range(first, last, _COPY_BYTES):
                part = memoryview(bytearray(min(_COPY_BYTES, last - at)))
                if self._file.reader.read_at(self._file.start + at, part) < len(part):
                    raise cut_short(self._file.name, at, last)
                self.emit(part)
