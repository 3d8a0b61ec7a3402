"""Writes a rectangular array of raw values, for .npy, .npz and safetensors."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from mep_cli.formats.arrays.raw_reader import as_bytes
from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Layout, Result, Sink, Writer
from mep_cli.rules.dtypes import is_float
from mep_cli.rules.errors import MepError
from mep_cli.storage.scratch import Spool

WIDEST_AXIS = 2**63  # A header leaves room for the digits of this.
_FIX = "Write Parquet, Arrow or JSON Lines instead."


class Rectangle:
    """Turns one result's blocks into bytes, and learns its shape from them."""

    def __init__(self, result: Result, name: str) -> None:
        self.dtype, self.is_known, self._name = result.dtype, None not in result.shape, name
        self._shape = list(result.shape)
        self._items = 0
        if self.dtype.hasobject:
            raise MepError(f"{name}: an array file cannot hold these strings. {_FIX}")

    @property
    def shape(self) -> tuple[int, ...]:
        """As far as the blocks have shown it."""
        shape = self._shape if self.is_known else [self._items, *self._shape[1:]]
        return tuple(size or 0 for size in shape)

    def _null(self) -> float:
        if not is_float(self.dtype) and self.dtype.kind != "i":
            raise MepError(f"{self._name}: an array of {self.dtype} cannot hold a null id. {_FIX}")
        return np.nan if is_float(self.dtype) else -1

    def _rectangular(self, block: Block, values: np.ndarray) -> np.ndarray:
        """With null rows filled in. Refuses lists that differ in length."""
        for depth, axis in enumerate(block.axes, 1):
            if isinstance(axis.sizes, int):
                self._shape[depth] = axis.sizes
                continue
            null = axis.null if depth == len(block.axes) else None
            lengths = axis.sizes if null is None else axis.sizes[~null]
            if self._shape[depth] is None and len(lengths):
                self._shape[depth] = int(lengths[0])
            width = self._shape[depth]
            if (lengths != width).any() or (width is None and axis.count):
                other = lengths[lengths != width][0] if len(lengths) else 0
                raise MepError(
                    f"{self._name}: an array cannot hold ragged lists (lengths "
                    f"{width or 'null'} and {other}). {_FIX}"
                )
            if null is not None and width:
                filled = np.full((axis.count, width), self._null(), values.dtype)
                filled[~null] = values.reshape(-1, width)
                return filled
        return values

    def bytes_of(self, block: Block) -> memoryview:
        values = block.values
        if not is_float(self.dtype) and block.missing is not None and block.missing.any():
            values = np.where(block.missing, self._null(), values)
        self._items += block.length
        return as_bytes(values if self.is_known else self._rectangular(block, values))


class RawWriter(Writer):
    """A header that needs the shape, then the main result's values in C order.

    If the number of items is not known in advance, the header is rewritten at the end or, where
    that is impossible, the values wait in a temporary file. Those of other results always wait.
    """

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self.main, *others = (Rectangle(result, sink.name) for result in layout.results)
        self.others = [(rectangle, Spool(sink.name)) for rectangle in others]
        self._is_known = all(rectangle.is_known for rectangle in (self.main, *others))
        self._started = False
        self._last_byte = b""  # Held back, so that a failure at the very end still shows.
        self._spool = None if self._is_known or self.can_rewrite() else Spool(sink.name)

    @abstractmethod
    def header(self) -> bytes:
        """Its length must not depend on the sizes of the axes."""

    def can_rewrite(self) -> bool:
        return self.sink.can_rewrite

    def start(self) -> None:
        """Emit all that comes before the main result's values."""
        self.emit(self.header())

    def hold_back(self) -> None:
        """Have the values wait, so that `start` is called only once all blocks have come."""
        self._spool = self._spool or Spool(self.sink.name)

    def emit(self, data: bytes | memoryview) -> None:
        self.sink.write(data)

    def write(self, blocks: Sequence[Block]) -> None:
        data = self.main.bytes_of(blocks[0])
        for (rectangle, spool), block in zip(self.others, blocks[1:], strict=True):
            spool.write(rectangle.bytes_of(block))
        if self._spool:
            self._spool.write(data)
        elif data:
            if not self._started:
                self.start()
                self._started = True
            if self.sink.can_rewrite:
                self.emit(data)
            else:
                self.emit(self._last_byte)
                self.emit(data[:-1])
                self._last_byte = bytes(data[-1:])

    def finish(self) -> None:
        if not self._started:
            self.start()
        elif not self._is_known:
            self.sink.rewrite_start(self.header())
        self.emit(self._last_byte)
        if self._spool:
            for part in self._spool.drain():
                self.emit(part)
