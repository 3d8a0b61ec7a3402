"""safetensors: a JSON header of offsets, then raw little-endian tensors.

Its own library can neither read nor write a tensor a part at a time.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mep_cli.files.arrays.raw import (
    WIDEST_AXIS,
    ArrayFile,
    ArrayWriter,
    RawArray,
    check_size,
    checked_shape,
)
from mep_cli.files.bytes import ByteReader
from mep_cli.files.file import BATCH_BYTES, Outline, Sink
from mep_cli.files.scratch import Spool
from mep_cli.rules.dtypes import dtype_named
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_header_size

_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPE_NAMES.items()}
_VALUE_BYTES = {code: int((re.findall(r"\d+", code) or [8])[0]) // 8 for code in _DTYPE_NAMES}
_WIDEST_VALUE = 8  # In bytes.


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


def _size(tensor: dict[str, Any]) -> int:
    first, last = tensor["data_offsets"]
    return int(last - first)


class SafetensorsFile(ArrayFile):
    format = "safetensors"

    def __init__(self, reader: ByteReader, hints: Hints) -> None:
        super().__init__(reader, hints)
        length = int.from_bytes(reader.peek(8), "little")
        check_header_size(length, self.name)
        reader.make_seekable()
        self._start = 8 + length
        header = reader.read(self._start)
        check_size(self.name, len(header), self._start)
        try:
            self.tensors = json.loads(header[8:].decode(), object_pairs_hook=_unique)
            notes = dict(self.tensors.pop("__metadata__", None) or {})
            self.set_names(list(self.tensors))
            self.schema = self.schema.with_metadata(
                {key: v if isinstance(v, str) else json.dumps(v) for key, v in notes.items()}
            )
            claimed = self._check_offsets()
        except MepError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            raise MepError(
                f"{self.name}: its safetensors header is damaged. Save it again."
            ) from None
        check_size(self.name, (reader.size or 0) - self._start, claimed)

    def _check_offsets(self) -> int:
        """The tensors must tile the data. Returns its size."""
        end = 0
        for tensor in sorted(self.tensors.values(), key=lambda tensor: tensor["data_offsets"]):
            first, last = tensor["data_offsets"]
            entries = math.prod(checked_shape(tensor["shape"], self.name))
            size = _VALUE_BYTES.get(tensor["dtype"])
            if type(first) is not int or type(last) is not int or not end == first <= last:
                raise ValueError("a gap or an overlap")
            if size and last - first != entries * size:
                raise ValueError("the shape does not match the size")
            end = last
        return end

    def array(self, place: int) -> RawArray:
        key = self.schema[place].name
        tensor, name = self.tensors[key], f"{self.name}:{key}"
        if tensor["dtype"] not in _DTYPE_NAMES:
            raise MepError(f"{name}: mep cannot read {tensor['dtype']}. Save it as BF16 or F32.")
        dtype = dtype_named(_DTYPE_NAMES[tensor["dtype"]])
        offset = self._start + tensor["data_offsets"][0]
        return RawArray(name, dtype, tuple(tensor["shape"]), self.reader, offset)

    def bytes_of(self, key: str) -> Iterator[memoryview]:
        """Those of a tensor of any dtype."""
        size, offset = _size(self.tensors[key]), self._start + self.tensors[key]["data_offsets"][0]
        array = RawArray(self.name, dtype_named("uint8"), (size,), self.reader, offset)
        return (part.data for part in array.parts(1, BATCH_BYTES))


class SafetensorsWriter(ArrayWriter):
    def __init__(self, sink: Sink, outline: Outline) -> None:
        super().__init__(sink, outline)
        self._keys, origin = outline.schema.names, outline.origin
        if "__metadata__" in self._keys:
            raise MepError(f"{sink.name}: safetensors reserves that name. Pick another.")
        if any(result.dtype.name not in _CODES for result in self.results):
            raise MepError(f"{sink.name}: safetensors cannot hold strings. Write .npz or Parquet.")
        self._metadata = {
            k.decode(): v.decode() for k, v in (outline.schema.metadata or {}).items()
        }
        self._carried: dict[str, Any] = {}
        # Of all tensors but the first result. Nothing is read from them until their turn.
        self._bytes: dict[str, Iterable[bytes | memoryview]] = {
            self._keys[index]: spool.drain() for index, spool in self.spools.items() if index
        }
        if isinstance(origin, SafetensorsFile):
            self._carried = {key: origin.tensors[key] for key in self.carried(origin)}
            self._bytes |= {key: origin.bytes_of(key) for key in self._carried}
        self._order = self._aligned_order()
        self._lead = self._order.index(self._keys[0])
        if set(self._order[: self._lead]).intersection(self._keys):
            self.spools.setdefault(0, Spool(sink.name))

    def _aligned_order(self) -> list[str]:
        """Tensors have no gaps between them, so each starts on a multiple of its values' size only
        if the wider come first. The first result leads if it cannot put the others off."""
        widths = {key: r.dtype.itemsize for key, r in zip(self._keys, self.results, strict=True)}
        for key, tensor in self._carried.items():
            widths[key] = _size(tensor) // max(1, math.prod(tensor["shape"]))
        dtype, shape = self.outline.arrays[0]
        if math.prod(filter(None, shape)) * dtype.itemsize % _WIDEST_VALUE == 0:
            widths[self._keys[0]] = _WIDEST_VALUE
        return sorted(widths, key=lambda key: -widths[key])

    def _text(self, shapes: list[tuple[int, ...]]) -> bytes:
        tensors = dict(self._carried)
        for key, result, shape in zip(self._keys, self.results, shapes, strict=True):
            offsets = [0, math.prod(shape) * result.dtype.itemsize]
            code = _CODES[result.dtype.name]
            tensors[key] = {"dtype": code, "shape": shape, "data_offsets": offsets}
        entries, end = {"__metadata__": self._metadata}, 0
        for key in self._order:
            entries[key] = tensors[key] | {"data_offsets": [end, end := end + _size(tensors[key])]}
        return json.dumps(entries).encode()

    def header(self) -> bytes:
        widest = [tuple(WIDEST_AXIS if n is None else n for n in s) for _, s in self.outline.arrays]
        length = (len(self._text(widest)) + 8 + 63) // 64 * 64 - 8
        text = self._text([result.shape for result in self.results])
        return length.to_bytes(8, "little") + text.ljust(length)

    def _copy(self, keys: list[str]) -> None:
        for key in keys:
            for part in self._bytes[key]:
                self.sink.write(part)

    def start(self) -> None:
        super().start()
        self._copy(self._order[: self._lead])

    def finish(self) -> None:
        super().finish()
        self._copy(self._order[self._lead + 1 :])


def whole_file(
    arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> list[bytes | memoryview]:
    """The bytes of a file of arrays that are in memory, in parts."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    parts, end = [], 0
    for key, array in sorted(arrays.items(), key=lambda pair: -pair[1].itemsize):
        parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        offsets = [end, end := end + array.nbytes]
        code = _CODES[array.dtype.name]
        entries[key] = {"dtype": code, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % _WIDEST_VALUE)
    return [len(text).to_bytes(8, "little"), text, *parts]
