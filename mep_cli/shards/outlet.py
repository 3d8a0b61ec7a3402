"""One output file, for one input or for all the shards of a dataset."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from mep_cli.files import paths
from mep_cli.files.file import Column, Outline, Writer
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
        if not self._opened:
            if self._announce:
                announce_size(plan, output, self._announce)
            syncs = not self.destination.is_shard
            opening = writing_to(
                output.path, output.format, output.placing.outline, self.destination.flag, syncs
            )
            self._opened = _Opened(output, *self.enter_context(opening))
        first, writer, _ = self._opened
        later = None if output is first else plan.first.file.name
        if later:
            _check_alike(first, output, later)
        yield partial(_write, writer, later)
        if not self.destination.is_for_all:
            writer.finish()
            plan.watch.check()  # Some writers copy from the input as they finish.

    def finish(self) -> None:
        """After the last input."""
        if not self._opened:
            raise MepError("the dataset has no rows. Check the path.")
        if self.destination.is_for_all:
            self._opened.writer.finish()


def _unlike(name: str, what: str, first: Outline, fix: str = "Make them alike") -> MepError:
    return MepError(
        f"{name}: has {what} than {first.origin.name}, so they cannot make one table. {fix}, or "
        "run on each by itself."
    )


def _class_labels(outline: Outline) -> dict[str, list[str]]:
    """The names that the integers of its carried columns stand for."""
    file = outline.origin
    places = (place for place in outline.places if place is not None)
    named = {file.names[at]: file.class_label_names(Column(at)) for at in places}
    return {name: names for name, names in named.items() if names}


def _check_alike(first: OutputPlan, other: OutputPlan, name: str) -> None:
    ours, theirs = first.placing.outline, other.placing.outline
    if ours.origin.format != theirs.origin.format:
        raise _unlike(name, "another format", ours)
    if ours.origin.dialect != theirs.origin.dialect and first.format.name == ours.origin.format:
        raise _unlike(name, "another delimiter or quoting", ours)
    # A cast can lose the margin.
    if b"mep.dtype" in ours.schema.metadata and first.dtype != other.dtype:
        raise _unlike(name, "scores of another dtype", ours, "Add --dtype")
    has_other_notes = ours.origin.metadata != theirs.origin.metadata
    if has_other_notes and _class_labels(ours) != _class_labels(theirs):
        raise _unlike(name, "other names in a ClassLabel", ours)


def _without_loss(column: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """In that type, if it is wider or if the values come back from it as they were."""
    with suppress(pa.ArrowException):
        schemas = [pa.schema([("", each)]) for each in (kind, column.type)]
        if pa.unify_schemas(schemas, promote_options="permissive") == schemas[0]:
            return column.cast(kind)
    with suppress(pa.ArrowException):
        cast = column.cast(kind)
        if not pa.types.is_temporal(kind) and cast.cast(column.type) == column:
            return cast
    return None


def _like_the_first(batch: pa.RecordBatch, name: str, first: Outline) -> pa.RecordBatch:
    if sorted(batch.schema.names) != sorted(first.schema.names):
        raise _unlike(name, "other columns", first)
    if batch.schema.names != first.schema.names:
        batch = batch.select(first.schema.names)
    columns = []
    for column, field in zip(batch.columns, first.schema, strict=True):
        own = column if column.type == field.type else _without_loss(column, field.type)
        if own is None:
            types = f"({column.type}, not {field.type})"
            raise _unlike(name, f"another type in the column {field.name!r} {types}", first)
        columns.append(own)
    return pa.RecordBatch.from_arrays(columns, schema=first.schema)


def _write(writer: Writer, later: str | None, batches: Iterable[pa.RecordBatch]) -> None:
    """`later` is the name of a shard after the first."""
    for batch in batches:
        is_alike = not later or batch.schema == writer.outline.schema
        writer.write(batch if is_alike else _like_the_first(batch, str(later), writer.outline))
