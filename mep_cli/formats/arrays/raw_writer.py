"""Writes a rectangular array of raw values, for .npy, .npz and safetensors."""

from abc import abstractmethod

import numpy as np

from mep_cli.formats.arrays.raw_reader import as_bytes
from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Layout, Sink, Writer
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import show_shape
from mep_cli.storage.scratch import Spool


class RawWriter(Writer):
    """A header that needs the shape, then the values in C order.

    If the number of items is not known in advance, the header is rewritten at the end or, where
    that is impossible, the values wait in a temporary file.
    """

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._shape = list(layout.shape)
        self._known = None not in layout.shape
        self._items = 0
        self._started = False
        self._last_byte = b""  # Held back, so that a failure at the very end still shows.
        self._spool = None if self._known or self.can_rewrite() else Spool(sink.name)

    @abstractmethod
    def header(self, shape: tuple[int, ...]) -> bytes:
        """Its length must not depend on the sizes of the axes."""

    def can_rewrite(self) -> bool:
        return self.sink.can_rewrite

    def emit(self, data: bytes | memoryview) -> None:
        self.sink.write(data)

    def _current_header(self) -> bytes:
        shape = self._shape if self._known else [self._items, *self._shape[1:]]
        return self.header(tuple(size or 0 for size in shape))

    def _rectangular(self, block: Block) -> np.ndarray:
        """The block's values, with null rows as NaN. Refuses lists that differ in length."""
        values = block.values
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
                    f"{self.sink.name}: an array cannot hold ragged lists (lengths "
                    f"{width or 'null'} and {other}). Write Parquet, Arrow or JSON Lines instead."
                )
            if null is not None and width:
                values = np.full((axis.count, width), np.nan, values.dtype)
                values[~null] = block.values.reshape(-1, width)
        return values

    def write(self, block: Block) -> None:
        data = as_bytes(block.values if self._known else self._rectangular(block))
        self._items += block.length
        if self._spool:
            self._spool.write(data)
        elif data:
            if not self._started:
                self.emit(self._current_header())
                self._started = True
            if self.sink.can_rewrite:
                self.emit(data)
            else:
                self.emit(self._last_byte)
                self.emit(data[:-1])
                self._last_byte = bytes(data[-1:])

    def finish(self) -> None:
        if not self._started:
            self.emit(self._current_header())
        elif not self._known:
            self.sink.rewrite_start(self._current_header())
        self.emit(self._last_byte)
        if self._spool:
            for part in self._spool.drain():
                self.emit(part)


def widest_shape_text(axes: int) -> int:
    """Room for the text of any shape of that many axes."""
    return len(show_shape([2**63] * axes))
