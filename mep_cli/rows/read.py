"""Reads several inputs in step, however their files are cut into batches."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mep_cli.files.columns import Columns
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen

_COUNTING_SECONDS = 3  # For the lines of the longer of two inputs, which may have no end.


@frozen
class Aligned:
    """The same lines of all inputs."""

    values: pa.RecordBatch  # A column for each input, under the name of its use.
    carried: list[pa.RecordBatch]  # The columns of the first one's file that the output keeps.
    # If each of its lines was folded from several that are carried: how many, and their key.
    spans: np.ndarray | None = None
    keys: np.ndarray | None = None

    def with_values(self, new: Mapping[str, pa.Array]) -> "Aligned":
        values = dict(zip(self.values.schema.names, self.values.columns, strict=True)) | dict(new)
        return replace(self, values=pa.RecordBatch.from_arrays([*values.values()], [*values]))


class Feed(NamedTuple):
    """Inputs that come in the same batches."""

    inputs: Mapping[str, Columns]
    axes: int = 1  # How many of its axes make its lines.
    lines: int | None = None  # If they are known.


def joined(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


class _Stream:
    def __init__(self, feed: Feed, lines: int | None, carried: Sequence[int]) -> None:
        self.inputs, axes, self.known = feed
        self.lead = next(iter(self.inputs.values()))
        self.seen = self.waiting = 0
        self._batches = self._decoded(lines, axes, carried)
        self._queue: deque[Aligned] = deque()

    def _decoded(self, lines: int | None, axes: int, carried: Sequence[int]) -> Iterator[Aligned]:
        held = sorted({*carried, *(p for each in self.inputs.values() for p in each.places)})
        kept = np.searchsorted(held, carried).tolist()
        for batch in self.lead.file.batches(held, lines, axes):
            values = {name: each.values(batch, held) for name, each in self.inputs.items()}
            rest = batch if len(kept) == len(held) else batch.select(kept)
            aligned = pa.RecordBatch.from_arrays(list(values.values()), list(values))
            yield Aligned(aligned, [rest] if carried else [])

    def fill(self, lines: int) -> int:
        """Reads until so many lines wait, or the file ends. Returns how many of them there are."""
        while self.waiting < lines and (batch := next(self._batches, None)):
            self._queue.append(batch)
            self.seen += batch.values.num_rows
            self.waiting += batch.values.num_rows
        return min(lines, self.waiting)

    def take(self, lines: int) -> pa.RecordBatch:
        parts = []
        self.waiting -= lines
        while lines:
            values = self._queue.popleft().values
            if values.num_rows > lines:
                self._queue.appendleft(Aligned(values.slice(lines), []))
            parts.append(values.slice(0, lines))
            lines -= parts[-1].num_rows
        return joined(parts)

    def next_batch(self) -> Aligned | None:
        """As the file gave it."""
        if not self.fill(1):
            return None
        self.waiting -= self._queue[0].values.num_rows
        return self._queue.popleft()

    def count(self) -> str:
        """Of all its lines. It reads on to find out."""
        if self.known is not None:
            return f"{self.known:,}"
        deadline = time.monotonic() + _COUNTING_SECONDS
        while self.next_batch():
            if time.monotonic() > deadline:
                return f"at least {self.seen:,}"
        return f"{self.seen:,}"


def _counts_differ(first: _Stream, other: _Stream, other_has_more: bool) -> MepError:
    longer, shorter = (other, first) if other_has_more else (first, other)
    return MepError(
        f"{first.lead.name} has {first.count()} rows, but {other.lead.name} has {other.count()}. "
        f"Give both the same rows in the same order.{longer.lead.file.if_too_many_lines}"
        f"{shorter.lead.file.if_too_few_lines}"
    )


def read(
    feeds: Sequence[Feed], lines: int | None = None, carried: Sequence[int] = ()
) -> Iterator[Aligned]:
    """The first feed decides where batches end, and has the `carried` columns. All end together."""
    first, *others = (_Stream(feed, lines, () if at else carried) for at, feed in enumerate(feeds))
    while batch := first.next_batch():
        values, count = batch.values, batch.values.num_rows
        for stream in others:
            if stream.fill(count) < count:
                raise _counts_differ(first, stream, other_has_more=False)
            taken = stream.take(count)
            for name, column in zip(taken.schema.names, taken.columns, strict=True):
                values = values.append_column(name, column)
        yield Aligned(values, batch.carried)
    for stream in others:
        if stream.fill(1):
            raise _counts_differ(first, stream, other_has_more=True)
