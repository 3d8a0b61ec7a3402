"""Brings record batches to about `BATCH_BYTES`, by what they really weigh."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from mep_cli.files.file import batch_bytes

_WIDE = 256  # With more columns than this, a look at each costs more than it is worth.
_COLUMN_BYTES = 512  # About what Arrow takes to describe one array.
_LEAST_LINE_BYTES = 32  # A row's results take room too, however narrow it is.


def lines_per_batch(line_bytes: float, columns: int) -> int:
    return max(1, int(batch_bytes(columns) // max(line_bytes, _LEAST_LINE_BYTES)))


def _is_heavy(batch: pa.RecordBatch, weight: int) -> bool:
    return weight > 1.25 * batch_bytes(batch.num_columns)


def _weight(batch: pa.RecordBatch) -> int:
    """In bytes, less the dictionaries, which its neighbours share."""
    if batch.num_columns > _WIDE:
        # This bound is quick to find. It is too high only if the batch is a slice of a larger one.
        at_most = int(batch.get_total_buffer_size())
        return int(batch.nbytes) if _is_heavy(batch, at_most) else at_most
    shared = [i for i, kind in enumerate(batch.schema.types) if pa.types.is_dictionary(kind)]
    return int(batch.nbytes - sum(batch.column(i).dictionary.nbytes for i in shared))


def _halved(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """For as long as that helps: slices of string views weigh as much as the whole."""
    if batch.num_rows > 1 and _is_heavy(batch, whole := _weight(batch)):
        halves = batch.slice(0, batch.num_rows // 2), batch.slice(batch.num_rows // 2)
        if sum(map(_weight, halves)) < 1.5 * whole:
            for half in halves:
                yield from _halved(half)
            return
    yield batch


def split(batch: pa.RecordBatch, lines: int | None) -> Iterator[pa.RecordBatch]:
    """As `File.batches` gives them."""
    rows = batch.num_rows
    step = lines or lines_per_batch(_weight(batch) / max(1, rows), batch.num_columns)
    step = rows if not lines and 0 < rows < 1.25 * step else step
    for start in range(0, rows, step):
        part = batch if step >= rows else batch.slice(start, step)
        yield from [part] if lines else _halved(part)  # Its lines may differ in size.


def copied(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """As one batch with buffers of its own, unless their dictionaries do not merge."""
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return [pa.concat_batches(batches)] if batches else []
    return batches


def with_small_ones_joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The others pass as they are, and none of those is held while the next is read."""
    held: list[pa.RecordBatch] = []
    weight = 0
    for batch in batches:
        size, enough = batch.get_total_buffer_size(), batch_bytes(batch.num_columns)
        if is_small := 4 * size < enough:
            held.append(batch)
            weight += size + _COLUMN_BYTES * batch.num_columns
        if not is_small or weight > 0.75 * enough:
            yield from copied(held) if len(held) > 1 else held
            held, weight = [], 0
        if not is_small:
            yield batch
        del batch
    yield from copied(held) if len(held) > 1 else held
