"""Brings record batches to the size of a chunk, by what they really weigh."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from mep_cli.formats.interface import CHUNK_BYTES, ReadPlan, chunk_bytes

_WIDE = 256  # With more columns than this, a look at each costs more than it is worth.
_SMALL_BYTES = 2**16
_COLUMN_BYTES = 512  # About what Arrow takes to describe one array.


def _heaviest(batch: pa.RecordBatch) -> float:
    """What it may weigh before it is split."""
    return 1.25 * chunk_bytes(batch.num_columns)


def _weight(batch: pa.RecordBatch) -> int:
    """In bytes, less the dictionaries, which its neighbours share."""
    if batch.num_columns > _WIDE:
        # This bound is quick to find. It is too high only if the batch is a slice of a larger one.
        at_most = int(batch.get_total_buffer_size())
        return at_most if at_most <= _heaviest(batch) else int(batch.nbytes)
    shared = [i for i, kind in enumerate(batch.schema.types) if pa.types.is_dictionary(kind)]
    return int(batch.nbytes - sum(batch.column(i).dictionary.nbytes for i in shared))


def _halved(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """For as long as that helps: slices of string views weigh as much as the whole."""
    if batch.num_rows > 1 and (whole := _weight(batch)) > _heaviest(batch):
        halves = batch.slice(0, batch.num_rows // 2), batch.slice(batch.num_rows // 2)
        if sum(map(_weight, halves)) < 1.5 * whole:
            for half in halves:
                yield from _halved(half)
            return
    yield batch


def split(batch: pa.RecordBatch, plan: ReadPlan) -> Iterator[pa.RecordBatch]:
    step = plan.items_per_block(_weight(batch) / max(1, batch.num_rows), columns=batch.num_columns)
    for start in range(0, batch.num_rows, step):
        part = batch.slice(start, step)
        yield from [part] if plan.chunk_rows else _halved(part)  # Its items may differ in size.


def copied(batch: pa.RecordBatch) -> pa.RecordBatch:
    """With buffers of its own, where Arrow can copy its types."""
    try:
        return pa.concat_batches([batch])
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return batch


def joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    try:
        return [pa.concat_batches(batches)] if len(batches) > 1 else batches
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Their dictionaries do not merge.
        return batches


def resized(batches: Iterable[pa.RecordBatch], plan: ReadPlan) -> Iterator[pa.RecordBatch]:
    """Small ones are joined, and large ones are split."""
    held: list[pa.RecordBatch] = []
    rows = weight = 0
    for batch in batches:
        if not batch.num_rows:
            continue
        held.append(batch)
        rows, weight = rows + batch.num_rows, weight + _weight(batch)
        if 2 * rows > plan.items_per_block(weight / rows, columns=batch.num_columns):
            for whole in joined(held):
                yield from split(whole, plan) if plan.chunk_rows else _halved(whole)
            held, rows, weight = [], 0, 0
    yield from joined(held)


def with_small_ones_joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The others pass as they are, and none of those is held while the next is read."""
    held: list[pa.RecordBatch] = []
    weight = 0
    for batch in batches:
        size = batch.get_total_buffer_size()
        if size < _SMALL_BYTES:
            held.append(batch)
            weight += size + _COLUMN_BYTES * batch.num_columns
        if size >= _SMALL_BYTES or weight > CHUNK_BYTES:
            yield from joined(held)
            held, weight = [], 0
        if size >= _SMALL_BYTES:
            yield batch
        del batch
    yield from joined(held)
