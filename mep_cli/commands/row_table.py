"""`--rows`, of `stats` and `fit`: a table with a line for each row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from mep_cli.commands.reports import check_apart, check_distinct
from mep_cli.files import lists
from mep_cli.files.file import BATCH_BYTES, Column
from mep_cli.files.scratch import Spool
from mep_cli.plan.destination import Destination, parse_destination
from mep_cli.plan.order import names_classes
from mep_cli.plan.output import new_result, table_output
from mep_cli.plan.plan import Plan, Reading
from mep_cli.plan.sources import Sources
from mep_cli.rows.chunk import Batch
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rows.inputs import USES
from mep_cli.rows.read import joined
from mep_cli.rows.values import Lists, as_words
from mep_cli.rules.dtypes import FLOAT64, is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note
from mep_cli.shards.outlet import Outlet, Write

_INT64, _WORDS = np.dtype(np.int64), np.dtype(object)

# Of some of a batch's rows: which they are, and their values by the column. A rival is a position,
# unless the rows have ids of their own.
Measured = tuple[np.ndarray, Mapping[str, np.ndarray]]


def _dropped(plan: Plan) -> tuple[set[int], list[str]]:
    """The places of the columns that are not about one row, and the names of those that no option
    has named."""
    file, places = plan.first.file, range(len(plan.first.file.names))
    by_entry = (use for use in plan.columns if USES[use].extent == "entry")
    own = (plan.columns[use] for use in by_entry if plan.shapes.extents[use] != "row")
    used = {place for each in own if each.file is file for place in each.places}
    others: set[int] = set()
    if keys := [each for use, each in plan.columns.items() if USES[use].extent == "key"]:
        others = set(places) - {place for key in keys if key.file is file for place in key.places}
    elif len(plan.shapes.scores) > 2 and file.is_table:
        others = {place for place in places if file.kind(Column(place)) == "list"}
    others -= used
    return used | others, [file.names[place] for place in sorted(others)]


def _lines_of_rows(batch: Batch) -> np.ndarray:
    if (lengths := batch.aligned.spans) is not None:
        return lists.offsets_of(lengths)[:-1]
    scores = batch.aligned.values.column("first")
    lines = np.arange(len(scores))
    for _ in range(lists.depth_of(scores.type) - 1):
        lines, scores = lines.repeat(lists.lengths_of(scores)), lists.elements_of(scores)
    return lines


def rows_destination(
    argument: str | None, sources: Sources, others: Mapping[str, str | None]
) -> Destination | None:
    """`others` has the command's other outputs, by their flags."""
    if argument is None:
        return None
    destination = parse_destination(argument or None, None, is_dataset=False)
    if not destination.path:
        raise MepError("--rows needs the name of a file, or - for standard output.")
    check_apart(destination.path, sources)
    check_distinct({"--rows": destination.path, **others})
    return replace(destination, flag="--rows", is_for_all=sources.first.is_dataset)


def class_names(plan: Plan) -> ClassIds | None:
    """Those of a head, of `class_ids` or of the score columns."""
    if plan.named.names and not (plan.classes.ids or plan.first.is_joined):
        return ClassIds(plan.first.name, np.array(plan.named.names, object))
    return plan.classes.ids


class RowTable:
    """The part of the table that one file gives."""

    def __init__(self, plan: Plan, destination: Destination, of_rivals: np.dtype = _INT64) -> None:
        """`of_rivals` counts only if the classes have no names yet."""
        self._plan, self._names, first = plan, class_names(plan), plan.first
        of_rivals = self._names.at(slice(0)).dtype if self._names else of_rivals
        if ids := plan.columns.get("ids"):
            self._names = None
            of_rivals = _INT64 if is_float(ids.dtype) or np.can_cast(ids.dtype, _INT64) else _WORDS
        leading = ({"shard": _WORDS} if plan.shard else {}) | {"row": _INT64}
        queries = plan.columns.get("query_ids")
        if queries and queries.file is not first.file and "query_id" not in first.file.names:
            leading["query_id"] = queries.dtype
        self._dtypes = leading | {"gap": FLOAT64, "rival": of_rivals}
        if "against" in plan.columns or plan.classes.against:
            self._dtypes |= {"flipped": np.dtype(bool), "gap_lost": FLOAT64}
        new = [
            new_result(first, name, dtype, (None,), name in leading)
            for name, dtype in self._dtypes.items()
        ]
        dropped, unused = _dropped(plan)
        self.output = table_output(plan, destination, "rows", new, dropped)
        listed = ", ".join(unused[:5]) + " and more" * (len(unused) > 5)
        lacks = Note(f"{self.output.path} lacks {listed}: not one value a row.")
        self.notes = [*self.output.placing.notes, *[lacks] * bool(unused)]

    def _column(self, name: str, batch: Batch, measured: Sequence[Measured]) -> pa.Array:
        """A row that is skipped or invalid has nulls."""
        count, dtype = len(batch.rows), self._dtypes[name]
        if name in ("shard", "row"):
            numbers = batch.rows.first_row + np.arange(count)
            return lists.from_numpy(
                numbers if name == "row" else np.full(count, self._plan.shard, object)
            )
        if name == "query_id":
            given = Lists.of(batch.aligned.values.column("query_ids"), dtype)
            ids = as_words(given.values) if dtype.kind in "OUS" else given.values
            return lists.from_numpy(ids, given.missing)
        values, nulls = np.zeros(count, dtype), np.ones(count, bool)
        for rows, columns in measured:
            own = columns[name]
            if name == "rival" and self._names:
                own = self._names.at(own)
            values[rows], nulls[rows] = as_words(own) if dtype.hasobject else own, own != own
        return lists.from_numpy(values, nulls)

    def lines(self, batch: Batch, measured: Sequence[Measured]) -> Iterator[pa.RecordBatch]:
        carried = batch.aligned.carried
        new = [self._column(name, batch, measured) for name in self._dtypes]
        new += self.output.copies(batch)
        if carried and (batch.aligned.spans is not None or len(self._plan.shapes.scores) > 2):
            return self._repeated(joined(carried), _lines_of_rows(batch), new)
        return self.output.placing.batches(carried, new)

    def _repeated(
        self, carried: pa.RecordBatch, lines: np.ndarray, new: Sequence[pa.Array]
    ) -> Iterator[pa.RecordBatch]:
        """In pieces, since a long text is written again for each of its tokens."""
        step = max(1, BATCH_BYTES * len(carried) // max(1, carried.nbytes))
        for start in range(0, len(lines), step):
            own = carried.take(lists.from_numpy(lines[start : start + step]))
            yield from self.output.placing.batches(
                [own], [column.slice(start, step) for column in new]
            )


def _has_integer_classes(plan: Plan) -> bool:
    """As far as can be told before `fit` has seen the labels."""
    if not (meaning := plan.marking.labels):
        return not names_classes(plan.columns["mask"])
    dtype, rules = plan.columns["labels"].dtype, meaning.rules
    return not rules.class_label and (
        dtype.kind in "iu" or (is_float(dtype) and rules.are != "names")
    )


class WaitingTable:
    """For `fit`, which has the gaps only once all rows are read. The lines wait in TMPDIR."""

    def __init__(self, destination: Destination) -> None:
        self.outlet = Outlet(replace(destination, is_for_all=True))
        self._notes: list[Note] = []
        self._waiting: list[tuple[Write, int]] = []  # What writes each part, and its bytes.
        self._places: list[
            np.ndarray
        ] = []  # For each line: its place among the fitted rows, or -1.

    def for_file(self, plan: Plan) -> RowTable:
        of_rivals = _INT64 if _has_integer_classes(plan) else _WORDS
        return RowTable(plan, self.outlet.destination, of_rivals)

    @cached_property
    def _spool(self) -> Spool:
        return Spool(str(self.outlet.destination.path))

    def start(self, plan: Plan) -> Reading:
        """For each file in turn."""
        self._table = self.for_file(plan)
        self._notes += self._table.notes
        with self.outlet.writing(plan, self._table.output) as self._write:
            return self._table.output.reading

    def add(self, batch: Batch, fitted: np.ndarray, first: int) -> None:
        """Those of its rows are `fitted`, in the places from `first` on."""
        self._places.append(places := np.full(len(batch.rows), -1))
        places[fitted] = first + np.arange(len(fitted))
        for lines in self._table.lines(batch, ()):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), lines.schema) as writer:
                writer.write(lines)
            self._spool.write(memoryview(stream := sink.getvalue()))
            self._waiting.append((self._write, stream.size))

    def finish(self, gaps: np.ndarray, rivals: np.ndarray, classes: Sequence) -> list[Note]:
        places, names, offset = np.concatenate(self._places), np.array(classes, object), 0
        prefix = f"{name}_" if (name := self.outlet.destination.added_name) else ""
        for write, size in self._waiting:
            self._spool.read_at(offset, stream := memoryview(bytearray(size)))
            lines, offset = pa.ipc.open_stream(stream).read_next_batch(), offset + size
            own, places = places[: len(lines)], places[len(lines) :]
            nulls, columns = (own < 0) | np.isnan(gaps[own]), lines.columns
            gap, rival = (lines.schema.names.index(prefix + name) for name in ("gap", "rival"))
            columns[gap] = lists.from_numpy(gaps[own], nulls)
            columns[rival] = _as_type(lists.strings(names[rivals[own]], nulls), columns[rival].type)
            write([pa.RecordBatch.from_arrays(columns, schema=lines.schema)])
        self.outlet.finish()
        return self._notes


def _as_type(names: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return names.cast(kind)
    except pa.ArrowInvalid:
        raise MepError("the labels are numbers in some shards only. Store them alike.") from None
