"""Reads other arrays in step with the scores, however their files are cut into blocks."""

import time
from collections.abc import Iterator

import numpy as np

from mep_cli.formats.base import Array, ChunkSize
from mep_cli.formats.blocks import Block, join
from mep_cli.rules.errors import MepError

# How long to keep counting the rows of the longer input, which may be a pipe without end.
_COUNTING_SECONDS = 3


def count_rest(array: Array, seen: int, blocks: Iterator[Block]) -> str:
    if array.shape[0] is not None:
        return f"{array.shape[0]:,}"
    deadline = time.monotonic() + _COUNTING_SECONDS
    for block in blocks:
        seen += block.records
        if time.monotonic() > deadline:
            return f"at least {seen:,}"
    return f"{seen:,}"


def counts_differ(first: Array, first_count: str, other: Array, other_count: str) -> MepError:
    hints = dict.fromkeys([other.file.count_hint, first.file.count_hint])
    return MepError(
        f"{first.name} has {first_count} rows, but {other.name} has {other_count}. "
        f"Give both the same rows in the same order.{''.join(hints)}"
    )


def read_whole(array: Array) -> Block:
    blocks = list((array.flattened(0) or array).blocks(ChunkSize()))
    return join(blocks) if blocks else Block(np.empty(0, array.dtype), ())


class Follower:
    def __init__(self, array: Array, size: ChunkSize) -> None:
        self.array = array
        self.seen = 0
        self._blocks = array.blocks(size)
        self._held: Block | None = None

    def _next(self) -> Block | None:
        held, self._held = self._held, None
        if held is None and (held := next(self._blocks, None)):
            self.seen += held.records
        return held

    def take(self, records: int) -> Block | None:
        """The next `records`, or None if there are fewer."""
        parts = []
        while records:
            if (block := self._next()) is None:
                return None
            if block.records > records:
                block, self._held = block.part(0, records), block.part(records, block.records)
            parts.append(block)
            records -= block.records
        return join(parts)

    def surplus(self) -> str | None:
        """Reads to the end. If any record was left, says how many there were in all."""
        return count_rest(self.array, self.seen, self._blocks) if self._next() else None
