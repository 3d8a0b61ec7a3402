"""`by`: gives the results of rows back to the lines that they were made of."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from mep_cli.formats.blocks import Block, BlockQueue
from mep_cli.formats.interface import Layout
from mep_cli.jobs.solving.results import Results


class LineResults:
    """A block of lines is written once the last row that it has a part in is solved."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._waiting: deque[Block] = deque()
        self._solved: list[BlockQueue] = [
            BlockQueue() for _ in layout.results
        ]  # Of lines not written yet.

    def _by_line(self, results: Results) -> Iterator[Block]:
        rows = results.chunk.block.axes[-1]
        lines = len(results.chunk.block.values)
        for result, block in zip(self._layout.results, results.blocks, strict=True):
            if result.is_like_origin:
                shape = (lines, *[1] * len(result.item_shape))
                yield replace(Block.dense(block.values, shape), missing=block.missing)
            else:  # Each line gets its row's levels.
                yield Block.dense(block.values.reshape(-1, 2).repeat(rows.lengths, 0), (lines, 2))

    def __call__(self, results: Results) -> Iterator[list[Block]]:
        """What can now be written: a block of each result, for each block of lines."""
        self._waiting += results.chunk.arrived
        for solved, block in zip(self._solved, self._by_line(results), strict=True):
            solved.put(block)
        while self._waiting and self._waiting[0].length <= self._solved[0].length:
            lines = self._waiting.popleft()
            yield [replace(solved.take(lines.length), batch=lines.batch) for solved in self._solved]


def blocks_to_write(layout: Layout, is_long: bool) -> Callable[[Results], Iterable[list[Block]]]:
    return LineResults(layout) if is_long else lambda results: [results.blocks]
