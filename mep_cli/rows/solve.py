"""Gives each chunk to a kernel, and gathers the solutions of a batch into its new columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mep_cli import __version__
from mep_cli.files import lists
from mep_cli.files.paths import Identity
from mep_cli.files.results import Placing, Result
from mep_cli.kernels.signature import Kernel, Request, Rows, Solution
from mep_cli.rows.chunk import Batch, Chunk
from mep_cli.rows.engine import EngineName
from mep_cli.rows.ids import comparable
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.matches import COUNTED
from mep_cli.rows.shortlist import Needs
from mep_cli.rows.sparse import ID_DTYPE, ShortRows
from mep_cli.rows.values import Lists, as_integers, as_words
from mep_cli.rules.dtypes import FLOAT64, cast, dtype_named, is_float, negated, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.marks import Shape
from mep_cli.rules.movement import FREE, Movement
from mep_cli.rules.notes import Note
from mep_cli.rules.rows import Norm, Status
from mep_cli.rules.words import is_blurred

# Beside a count for each `Status`: the rows whose result might differ if they held every class.
TRUNCATED = len(Status)
COUNTS = TRUNCATED + 1


@dataclass(frozen=True, kw_only=True)
class Operation:
    """What `project` does with each row. A field that changes results goes into the record too."""

    margin: float | None  # None if each row has its own.
    movement: Movement = FREE
    lower_is_better: bool = False
    norm: Norm = "l2"
    levels: bool = False
    sparse: int | None = None  # How many entries of each row to write.
    dtype: str | None = None
    keep_invalid: bool = False
    device: str = "auto"
    kernel: EngineName = "auto"
    chunk_rows: int | None = None

    @property
    def request(self) -> Request:
        levels = self.levels or self.sparse is not None
        movement = self.movement.seen(self.lower_is_better)
        return Request(self.norm, targets=not levels, levels=levels, movement=movement)

    @property
    def needs(self) -> Needs | None:
        if self.request.targets:
            return None
        return Needs.of(self.sparse or 1, self.margin or 0, self.norm, self.request.movement)

    def dtype_or(self, default: np.dtype) -> np.dtype:
        return dtype_named(self.dtype) if self.dtype else default


@dataclass
class Summary:
    input: str
    output: str
    counts: np.ndarray = field(default_factory=lambda: np.zeros(COUNTS, np.int64))
    matches: np.ndarray = field(default_factory=lambda: np.zeros(len(COUNTED), np.int64))
    # None where it varies, or where nothing ran to tell.
    classes: int | None = None
    dtype: str | None = None
    format: str | None = None
    kernel: str | None = None
    vector_path: str | None = None
    device: str | None = None
    notes: list[Note] = field(default_factory=list)
    written: Identity | None = None


def _metadata(inputs: Inputs, operation: Operation, dtype: np.dtype) -> dict[str, str]:
    movement = operation.movement
    metadata = {
        "mep.margin": None if operation.margin is None else repr(operation.margin),
        "mep.norm": operation.norm,
        "mep.dtype": dtype.name,
        "mep.content": "levels" if operation.levels else "targets",
        "mep.sparse": None if operation.sparse is None else str(operation.sparse),
        "mep.version": __version__,
        "mep.move": None if movement.move == "both" else movement.move,
        "mep.log_probs": "true" if inputs.sources.log_probs else None,
        "mep.axis": None if inputs.axis == -1 else str(inputs.axis),
        "mep.better": "lower" if operation.lower_is_better else None,
        "mep.bounds": f"{movement.low!r} {movement.high!r}" if movement.has_bounds else None,
    }
    return {key: value for key, value in metadata.items() if value is not None}


def results_of(
    inputs: Inputs, operation: Operation, added_name: str | None
) -> tuple[list[Result], dict[str, str]]:
    """The targets or the levels, and then any ids; and what the output is to say of them."""
    dtype, shape = operation.dtype_or(inputs.dtype), inputs.shape
    if operation.margin is not None:
        operation.movement.check_room(
            enforced_margin(operation.margin, working_dtype(dtype)), dtype
        )

    def line_shape(shape: Shape) -> Shape:
        return shape[1:] if inputs.is_long or len(shape) > 1 else shape

    if operation.levels:
        shape = (shape[0], 2) if inputs.is_long else (*shape[:-1], 2)
    elif operation.sparse:
        shape = (*shape[:-1], operation.sparse)
    elif inputs.axis != -1:
        shape = lists.moved(shape, -1, inputs.axis)
    is_derived = bool(inputs.matrix or operation.sparse)
    main = Result(
        origin=inputs.first,
        name=added_name or "target",
        dtype=dtype,
        shape=shape,
        line_shape=line_shape(shape),
        replaces=added_name is None and not is_derived,
        drops_origin=added_name is None and is_derived,
        is_like_origin=not (operation.levels or is_derived),
    )
    results, name = [main], f"{main.name}_ids"
    if operation.sparse:
        of_ids = inputs.class_ids.written_dtype if inputs.class_ids else ID_DTYPE
        results.append(replace(main, name=name, dtype=of_ids, drops_origin=False))
    elif inputs.places_labels(operation.movement.move) and not operation.levels:
        ids = inputs.sides["ids"]
        if inputs.axis == -1 and (len(ids.shape) == len(shape) or inputs.is_long):
            shape = ids.shape
        of_ids = np.dtype(np.int64) if is_float(ids.dtype) else ids.dtype
        replaces = main.replaces and ids.file is inputs.first.file
        results.append(
            replace(
                main,
                origin=ids,
                name=name,
                dtype=of_ids,
                shape=shape,
                line_shape=line_shape(shape),
                replaces=replaces,
            )
        )
    return results, _metadata(inputs, operation, dtype)


def query_column(inputs: Inputs, main: Result) -> list[Result]:
    """For a table of new rows: the ids of its queries, unless it carries them."""
    ids, file = inputs.sides.get("query_ids"), inputs.first.file
    if not ids or main.is_like_origin or len(inputs.shape) != 2 or len(ids.shape) != 1:
        return []
    if file.is_table and (ids.file is file or "query_id" in file.names):
        return []
    dtype = np.dtype(object) if ids.dtype.kind in "US" else ids.dtype
    own = replace(main, origin=ids, name="query_id", dtype=dtype, shape=ids.shape, line_shape=())
    return [replace(own, replaces=False, drops_origin=False)]


def _truncated(chunk: Chunk, ceiling: np.ndarray, status: np.ndarray) -> int:
    """Entries that were left out are no higher than the lowest that is stored. So they would not
    have moved if that is at or below the ceiling, nor if the row met the margin."""
    stays = cast(chunk.stored, ceiling.dtype) <= ceiling
    if chunk.where is not None:
        stays &= chunk.where[..., : stays.shape[1]]
    truncated = (status == Status.MOVED) & ~stays.any(axis=1)
    # A row that has positives is skipped only if all its negatives were left out.
    if (skipped := status == Status.SKIPPED).any():
        rows = chunk.marked().positives // chunk.scores.shape[1]
        truncated[rows] |= skipped[rows]
    return int(np.count_nonzero(truncated))


def _absent_labels(chunk: Chunk, index: int) -> list[object]:
    if not chunk.placed or chunk.labels is None:
        return []
    return list(chunk.labels[index][chunk.placed.absent[index]].tolist())


def _why_invalid(inputs: Inputs, chunk: Chunk, index: int) -> str:
    """What is wrong with that row of the chunk. It ends where another remedy can follow."""
    option, dtype, placed = inputs.spelling.option, chunk.stored.dtype, chunk.placed
    if inputs.matrix and chunk.embeddings is not None:
        if not np.isfinite(chunk.embeddings[index]).all():
            return " has a NaN, a null or an infinity. Mend it"
        if inputs.matrix.is_cosine and not chunk.embeddings[index].any():
            return " is zero, and so has no cosine. Mend it"
    x, marked = chunk.scores[index].astype(np.float64), chunk.marked()
    positive = np.isin(np.arange(len(x)), marked.positives_of(index))
    worst, best = ("+inf", "-inf") if inputs.sources.lower_is_better else ("-inf", "+inf")
    causes = {
        "is NaN or null": np.isnan(x),
        f"is a positive of {worst} in {dtype}": positive & (x == -np.inf),
        f"is a negative of {best} in {dtype}": ~positive & (x == np.inf),
    }
    for cause, found in causes.items():
        for column in np.flatnonzero(found & (marked.where is None or marked.where[index]))[:1]:
            if column >= chunk.stored.shape[1]:  # It overflowed, and gave its place to a label.
                return f": an entry {cause}. Mend it"
            if (
                placed
                and chunk.ids is not None
                and str(placed.ids[index, column]) != str(chunk.ids[index, column])
            ):
                return f": the score in {option('label_scores')} {cause}. Mend it"
            column = column if chunk.columns is None else chunk.columns[index, column]
            return f", column {column} {cause}. Mend it"
    if chunk.unscored is not None and chunk.unscored[index]:
        lift = option("move", "positives")
        return f" has -9999, a server's mark for no score, at a positive. Lift it alone with {lift}"
    if chunk.repeats and chunk.repeats.clashing[index]:
        if chunk.labels is not None and any(map(is_blurred, chunk.labels[index])):
            return " has several tokens that print as its label does. Use the tokens' ids"
        return " has two different scores for one id. Mend it"
    return f" has no finite answer in {dtype} (try a wider {option('dtype')}). Mend it"


def _as_dtype_of_ids(labels: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if dtype.hasobject:
        return as_words(labels)
    try:
        converted = labels.astype(dtype)
        wrong = (
            as_words(converted) != as_words(labels)
            if labels.dtype.hasobject or dtype.kind in "US"
            else converted != labels
        )
    except (ValueError, OverflowError):
        wrong = np.ones(len(labels), bool)
    if wrong.any():
        raise MepError(
            f"{name}: holds {dtype}, so it cannot take labels such as "
            f"{labels[wrong][:1].tolist()[0]!r}. Store the ids in the type of the labels."
        )
    return converted


class _Solved(NamedTuple):
    """What is kept of a chunk. Its scores are not, since those of embeddings may be huge."""

    rows: np.ndarray
    matrices: list[np.ndarray]  # The targets or the levels, and then the ids of sparse targets.
    real: np.ndarray | None = None
    placed: tuple[np.ndarray, ...] = ()  # The rows, the columns and the ids of labels.


def _placed_labels(chunk: Chunk, invalid: np.ndarray) -> tuple[np.ndarray, ...]:
    """An invalid row keeps its own ids."""
    if not chunk.placed or chunk.ids is None or chunk.placed.ids is chunk.ids:
        return ()
    new, old = comparable(chunk.placed.ids[:, : chunk.ids.shape[1]], chunk.ids)
    rows, columns = np.nonzero((new != old) & ~invalid[:, None])
    return chunk.rows[rows], columns, new[rows, columns]


@dataclass(frozen=True)
class Solver:
    inputs: Inputs
    operation: Operation
    results: Sequence[Result]
    placing: Placing
    kernel: Kernel

    def __call__(self, batch: Batch) -> tuple[list[pa.RecordBatch], np.ndarray]:
        """The batch with its new columns, perhaps in parts, and the counts of its rows."""
        counts = np.zeros(COUNTS, np.int64)
        solved = [self._solve(batch, chunk, counts) for chunk in batch.chunks]
        if self.results[0].is_like_origin:
            columns = [self._targets(batch, solved)]
            columns += [self._ids(batch, solved)] if len(self.results) > 1 else []
            columns = [
                lists.turned(column, result.dtype, -1, self.inputs.axis, result.origin.name)
                for column, result in zip(columns, self.results, strict=True)
            ]
        else:
            columns = [self._by_row(batch, solved, index) for index in range(len(self.results))]
        carried, main = batch.aligned.carried, self.results[0]
        is_run = main.origin.file.is_run and main.origin.keys == ("score",)
        if is_run and main.replaces and main.is_like_origin and carried:
            carried = list(self._ranked(batch, columns[0]))
        return list(self.placing.batches(carried, columns)), counts

    def _solution(self, chunk: Chunk) -> Solution:
        operation, dtype, request = self.operation, chunk.stored.dtype, self.operation.request
        asked = np.array([operation.margin]) if chunk.row_margins is None else chunk.row_margins
        margin = enforced_margin(asked, working_dtype(dtype))
        operation.movement.check_room(margin, dtype)
        request = replace(request, levels=True) if self.inputs.sources.ids else request
        return self.kernel(Rows(chunk.scores, chunk.marks, chunk.where, margin), request)

    def _invalid(self, batch: Batch, chunk: Chunk, index: int) -> MepError:
        inputs, row, spelling = self.inputs, chunk.rows[index], self.inputs.spelling
        if batch.rows.null is not None and batch.rows.null[row]:
            why = " is null. Mend it"
        elif absent := _absent_labels(chunk, index):
            why = f" lacks its label {absent[0]!r} among its ids"
            if inputs.places_labels(self.operation.movement.move):
                why += ", and has no negative to spare for it. Store more entries"
            else:
                own, lift = spelling.option("label_scores"), spelling.option("move", "positives")
                why += f". Give the labels' own scores to {own}, lift the labels alone with {lift}"
        else:
            why = _why_invalid(inputs, chunk, index)
        keep = f"copy such rows unchanged with {spelling.option('on_invalid', 'keep')}"
        return MepError(f"{inputs.first.name}: {batch.name_row(row)}{why}, or {keep}.")

    def _solve(self, batch: Batch, chunk: Chunk, counts: np.ndarray) -> _Solved:
        """It adds the chunk's rows to `counts`."""
        operation, solution = self.operation, self._solution(chunk)
        status = solution.status[:, 0]
        if (unusable := chunk.unusable) is not None:
            status = np.where(unusable, np.uint8(Status.INVALID), status)
        counts += np.bincount(status, minlength=COUNTS)
        has_invalid = (invalid := status == Status.INVALID).any()
        if has_invalid and not operation.keep_invalid:
            raise self._invalid(batch, chunk, int(invalid.argmax()))
        if operation.sparse:
            short = self._short_rows(batch, chunk, operation.sparse)
            movement = operation.request.movement
            counts[TRUNCATED] += short.truncated(chunk, solution, movement).sum()
            ids, class_ids = short.ids[:, :-1], self.inputs.class_ids
            ids = chunk.classes_at(ids)
            ids = class_ids.written(ids) if class_ids else ids
            targets = self._with_own_sign(short.targets(solution, movement), short.scores[:, :-1])
            return _Solved(chunk.rows, [targets, ids])
        if chunk.ids is not None:
            counts[TRUNCATED] += _truncated(chunk, solution.ceiling, status)
        if operation.levels:
            levels = cast(np.hstack([solution.floor, solution.ceiling]), chunk.stored.dtype)
            levels[invalid] = -np.inf, np.inf
            levels = levels[:, ::-1] if operation.lower_is_better else levels
            return _Solved(chunk.rows, [self._with_own_sign(levels, np.ones_like(levels))])
        targets = solution.targets.copy() if has_invalid or chunk.repeats else solution.targets
        if repeats := chunk.repeats:  # Each entry of a class gets that class's target.
            targets[repeats.later] = targets[repeats.first]
        targets = targets[:, : chunk.stored.shape[1]]
        if has_invalid:
            targets[invalid] = chunk.stored[invalid]
        targets = self._with_own_sign(targets, chunk.scores[:, : targets.shape[1]])
        return _Solved(chunk.rows, [targets], chunk.real, _placed_labels(chunk, invalid))

    def _with_own_sign(self, results: np.ndarray, before: np.ndarray) -> np.ndarray:
        """What has moved to zero is +0, as it is if higher is better."""
        if not self.operation.lower_is_better:
            return results
        with np.errstate(all="ignore"):
            return np.where(
                (results == 0) & (before != 0), np.zeros((), results.dtype), negated(results)
            )

    def _ranked(self, batch: Batch, targets: pa.Array) -> Iterator[pa.RecordBatch]:
        """A run's lines with new ranks, from 1. Targets that tie keep the order of their scores."""
        rows, sign = batch.rows, 1 if self.operation.lower_is_better else -1
        new = cast(lists.to_numpy(targets, self.results[0].dtype), FLOAT64)
        owners, ranks, start = rows.owners(), np.empty(len(new), np.int64), 0
        order = np.lexsort((sign * rows.values, sign * new, owners))
        ranks[order] = 1 + np.arange(len(new)) - lists.offsets_of(rows.lengths)[owners]
        for part in batch.aligned.carried:
            cells = lists.from_numpy(ranks[start : start + len(part)]).cast(pa.large_string())
            yield part.set_column(part.schema.get_field_index("rank"), "rank", cells)
            start += len(part)

    def _short_rows(self, batch: Batch, chunk: Chunk, size: int) -> ShortRows:
        short, option = ShortRows.of(chunk, size), self.inputs.spelling.option("sparse", size)
        for at in np.flatnonzero(short.positives >= size)[:1]:
            raise MepError(
                f"{self.inputs.first.name}: {batch.name_row(chunk.rows[at])} has "
                f"{short.positives[at]:,} positives, so {option} has no room for a negative. "
                "Make it larger than any row's count of positives."
            )
        return short

    def _by_row(self, batch: Batch, solved: list[_Solved], index: int) -> pa.Array:
        """Of a result that has one width for all rows."""
        result = self.results[index]
        if result.origin is self.inputs.sides.get("query_ids"):
            given = Lists.of(batch.aligned.values.column("query_ids"), result.origin.dtype)
            ids = as_words(given.values) if result.dtype.hasobject else given.values
            return lists.from_numpy(ids, given.missing)
        if len(solved) == 1:
            whole = solved[0].matrices[index]
        else:
            whole = np.empty((len(batch.rows), result.shape[-1] or 0), result.dtype)
            for part in solved:
                whole[part.rows] = part.matrices[index]
        return batch.column_of(whole)

    def _targets(self, batch: Batch, solved: list[_Solved]) -> pa.Array:
        if len(solved) == 1 and solved[0].real is None:
            values = solved[0].matrices[0]
        else:
            values = np.empty(len(batch.rows.values), self.results[0].dtype)
            for part in solved:
                values[batch.rows.are_in(part.rows)] = part.matrices[0][part.real]
        scores = batch.aligned.values.column("first")
        return lists.nested_like(scores, lists.from_numpy(values, batch.rows.missing))

    def _ids(self, batch: Batch, solved: list[_Solved]) -> pa.Array:
        """Those that were read, and the labels that were placed."""
        array, origin = batch.aligned.values.column("ids"), self.inputs.sides["ids"]
        given = Lists.of(array, origin.dtype, max(0, lists.depth_of(array.type) - 1))
        given = as_integers(given, self.inputs.terms("ids"))
        lengths = given.lengths if batch.aligned.row_lengths is None else batch.aligned.row_lengths
        values, starts = given.values.copy(), lists.offsets_of(lengths)
        for rows, columns, labels in (part.placed for part in solved if part.placed):
            values[starts[rows] + columns] = _as_dtype_of_ids(labels, values.dtype, origin.name)
        return lists.nested_like(array, lists.from_numpy(values, given.missing))
