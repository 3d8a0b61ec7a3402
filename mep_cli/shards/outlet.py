"""One output file, for one input or for all the shards of a dataset."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from mep_cli.files import paths
from mep_cli.files.file import Outline, Writer
from mep_cli.files.formats import writing_to
from mep_cli.files.output import Output
from mep_cli.plan.destination import Destination
from mep_cli.plan.output import OutputPlan
from mep_cli.plan.plan import Plan
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note
from mep_cli.rules.progress import Announce

Write = Callable[[Iterable[pa.RecordBatch]], None]

_LARGE_BYTES = 2 * 10**9
_TEXT_BYTES = 20  # Of a score with all its digits.


def size_of(path: str) -> int:
    """0 for a stream."""
    return (paths.size_and_date(path) or (0,))[0]


def announce_size(plan: Plan, output: OutputPlan, announce: Announce, copies: float = 1) -> None:
    """Dense targets of embeddings may be far larger than so many `copies` of their input."""
    if not ((matrix := plan.classes.matrix) and output.reading.keeps_entries):
        return
    (classes, width), first = matrix.vectors.shape, plan.first
    # Without a count of rows, a number is taken to need its own size in the file.
    rows = plan.shapes.rows or size_of(first.file.reader.path) / (width * first.dtype.itemsize)
    itemsize = _TEXT_BYTES if output.format.is_text else output.dtype.itemsize
    if (size := copies * rows * classes * itemsize) > _LARGE_BYTES:
        announce(
            Note(
                f"The targets will take about {size / 1e9:,.0f} GB, with a score for every class. "
                "--sparse 64 writes each row's positives and highest negatives alone."
            )
        )


class _Opened(NamedTuple):
    plan: OutputPlan  # Of the first input.
    writer: Writer
    file: Output


class Outlet(ExitStack):
    """The file is committed if the `with` block ends well."""

    def __init__(self, destination: Destination, announce: Announce | None = None) -> None:
        super().__init__()
        self.destination, self._announce = destination, announce
        self._opened: _Opened | None = None

    @property
    def identity(self) -> paths.Identity | None:
        """Of the file that has been committed."""
        return self._opened.file.identity if self._opened else None

    @contextmanager
    def writing(self, plan: Plan, output: OutputPlan) -> Iterator[Write]:
        """For each input in turn."""
        name = plan.first.file.name
        if not self._opened:
            if self._announce:
                announce_size(plan, output, self._announce)
            syncs = not self.destination.is_shard
            opening = writing_to(output.path, output.format, output.placing.outline, syncs)
            self._opened = _Opened(output, *self.enter_context(opening))
        first, writer, _ = self._opened
        _check_alike(first, output, name)
        yield partial(_write, writer, name if output is not first else None)
        if not self.destination.is_for_all:
            writer.finish()
            plan.watch.check()  # Some writers copy from the input as they finish.

    def finish(self) -> None:
        """After the last input."""
        if not self._opened:
            raise MepError("the dataset has no rows. Check the path.")
        if self.destination.is_for_all:
            self._opened.writer.finish()


def _unlike(name: str, what: str, first: Outline) -> MepError:
    return MepError(
        f"{name}: has {what} than {first.origin.name}, so they cannot make one table. Run on each "
        "by itself."
    )


def _check_alike(first: OutputPlan, other: OutputPlan, name: str) -> None:
    ours, theirs = first.placing.outline, other.placing.outline
    if ours.origin.format != theirs.origin.format:
        raise _unlike(name, "another format", ours)
    if ours.origin.dialect != theirs.origin.dialect and first.format.name == ours.origin.format:
        raise _unlike(name, "another delimiter or decimal mark", ours)
    if (
        b"mep.dtype" in (ours.schema.metadata or {}) and first.dtype != other.dtype
    ):  # A cast can lose the margin.
        raise MepError(f"{_unlike(name, 'scores of another dtype', ours)} Or add --dtype.")


def _write(writer: Writer, name: str | None, batches: Iterable[pa.RecordBatch]) -> None:
    """Those of a later shard, which has that `name`, may need the first one's order and types."""
    outline, schema = writer.outline, writer.outline.schema
    for batch in batches:
        if name and batch.schema != schema:
            if sorted(batch.schema.names) != sorted(schema.names):
                raise _unlike(name, "other columns", outline)
            try:
                batch = batch.select(schema.names).cast(schema)
            except (KeyError, pa.ArrowException):
                raise _unlike(name, "columns of other types", outline) from None
        writer.write(batch)
