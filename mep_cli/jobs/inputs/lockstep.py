"""Reads side inputs in step with the first array, however their files are cut into blocks."""

import time
from collections.abc import Iterator, Mapping

import numpy as np

from mep_cli.formats.blocks import Block, join
from mep_cli.formats.interface import Array, ReadPlan
from mep_cli.rules.errors import MepError

# How long to keep counting the rows of the longer input, which may be a pipe without end.
_COUNTING_SECONDS = 3


def _count_rest(array: Array, seen: int, blocks: Iterator[Block]) -> str:
    if array.shape[0] is not None:
        return f"{array.shape[0]:,}"
    deadline = time.monotonic() + _COUNTING_SECONDS
    for block in blocks:
        seen += block.length
        if time.monotonic() > deadline:
            return f"at least {seen:,}"
    return f"{seen:,}"


def _counts_differ(first: Array, first_count: str, other: Array, other_count: str) -> MepError:
    hints = dict.fromkeys([other.file.count_hint, first.file.count_hint])
    return MepError(
        f"{first.name} has {first_count} rows, but {other.name} has {other_count}. "
        f"Give both the same rows in the same order.{''.join(hints)}"
    )


def read_whole(array: Array, plan: ReadPlan) -> Block:
    blocks = list((array.flattened(0) or array).blocks(plan))
    return join(blocks) if blocks else Block(np.empty(0, array.dtype), ())


class _Cursor:
    def __init__(self, array: Array, plan: ReadPlan) -> None:
        self.array = array
        self.seen = 0
        self._blocks = array.blocks(plan)
        self._held: Block | None = None

    def _next(self) -> Block | None:
        held, self._held = self._held, None
        if held is None and (held := next(self._blocks, None)):
            self.seen += held.length
        return held

    def take(self, items: int) -> Block | None:
        """The next `items`, or None if there are fewer."""
        parts = []
        while items:
            if (block := self._next()) is None:
                return None
            if block.length > items:
                block, self._held = block.part(0, items), block.part(items, block.length)
            parts.append(block)
            items -= block.length
        return join(parts)

    def surplus(self) -> str | None:
        """Reads to the end. If any item was left, says how many there were in all."""
        return _count_rest(self.array, self.seen, self._blocks) if self._next() else None


def read_in_step(
    first: Array, sides: Mapping[str, Array], plan: ReadPlan
) -> Iterator[tuple[Block, dict[str, Block]]]:
    """Each block of `first`, with the same items of each other array. All must end together."""
    cursors = {name: _Cursor(array, plan) for name, array in sides.items()}
    blocks, items = first.blocks(plan), 0
    for block in blocks:
        items += block.length
        taken = {}
        for name, cursor in cursors.items():
            if (part := cursor.take(block.length)) is None:
                count = _count_rest(first, items, blocks)
                raise _counts_differ(first, count, cursor.array, f"{cursor.seen:,}")
            taken[name] = part
        yield block, taken
    for cursor in cursors.values():
        if surplus := cursor.surplus():
            raise _counts_differ(first, f"{items:,}", cursor.array, surplus)
