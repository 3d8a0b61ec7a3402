"""Gives each chunk to a kernel, and gathers the solutions of a batch into its new columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.kernels.signature import Kernel, Request, Rows, Solution
from mep_cli.products.shortlist import Needs
from mep_cli.rows.chunk import Batch, Chunk, Cut, places_labels
from mep_cli.rows.ids import comparable
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.sparse import ID_DTYPE, ShortRows, sparse_dtype
from mep_cli.rows.values import Lists, as_integers, as_words
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.operation import Operation
from mep_cli.rules.rows import Status
from mep_cli.rules.words import is_blurred

# Beside a count for each `Status`: the rows whose result might differ if they held every class.
TRUNCATED = len(Status)
COUNTS = TRUNCATED + 1


def cut_for(operation: Operation, dtype: np.dtype) -> Cut:
    margin, norm, movement = operation.margin, operation.norm, operation.movement
    negatives = operation.sparse or operation.negatives or 1
    needs = None if operation.is_dense else Needs.of(negatives, margin or 0, norm, movement)
    return Cut(
        dtype=dtype, move=movement.move, needs=needs, is_projected=True, margin=margin, norm=norm
    )


def changes_ids(inputs: Inputs, operation: Operation) -> bool:
    """Whether absent labels take the places of entries, so that the ids are results too."""
    uses, move = inputs.by_use.keys(), operation.movement.move
    return uses >= {"ids", "labels"} and places_labels("label_scores" in uses, move)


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
    causes = {
        "is NaN or null": np.isnan(x),
        f"is a positive that is infinitely bad in {dtype}": positive & (x == -np.inf),
        f"is a negative that is infinitely good in {dtype}": ~positive & (x == np.inf),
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
    if chunk.fault and chunk.fault.rows[index]:
        return f" {chunk.fault.why}"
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


class _Kept(NamedTuple):
    """What is kept of a chunk. Its scores are not, since those of embeddings may be huge."""

    rows: np.ndarray
    matrices: list[np.ndarray]  # The targets or the levels, and then the ids of sparse targets.
    real: np.ndarray | None = None
    placed: tuple[np.ndarray, ...] = ()  # The rows, the columns and the ids of labels.
    positives: np.ndarray | int = 0  # Of sparse targets: how many each row has.


def _placed_labels(chunk: Chunk, invalid: np.ndarray) -> tuple[np.ndarray, ...]:
    """An invalid row keeps its own ids."""
    if not chunk.placed or chunk.ids is None or chunk.placed.ids is chunk.ids:
        return ()
    new, old = comparable(chunk.placed.ids[:, : chunk.ids.shape[1]], chunk.ids)
    rows, columns = np.nonzero((new != old) & ~invalid[:, None])
    return chunk.rows[rows], columns, new[rows, columns]


class Solved(NamedTuple):
    columns: list[pa.Array]  # The targets or the levels, and then any ids. Nested as the rows are.
    counts: np.ndarray


@frozen
class Solver:
    inputs: Inputs
    operation: Operation  # With the movement that applies to chunks.
    kernel: Kernel
    # From results, and the scores that they were made from or None for levels, to what is written.
    unfold_chunk: Callable[[np.ndarray, np.ndarray | None], np.ndarray]

    @property
    def _dtype(self) -> np.dtype:
        return self.operation.dtype_or(self.inputs.dtype)

    @property
    def cut(self) -> Cut:
        return cut_for(self.operation, self._dtype)

    def __call__(self, batch: Batch) -> Solved:
        inputs, operation, counts = self.inputs, self.operation, np.zeros(COUNTS, np.int64)
        kept = [self._solve(batch, chunk, counts) for chunk in batch.chunks]
        if operation.is_dense and not inputs.matrix:
            ids = [self._ids(batch, kept)] if changes_ids(inputs, operation) else []
            return Solved([self._targets(batch, kept), *ids], counts)
        dtypes = [self._dtype, *[sparse_dtype(inputs.class_ids)] * operation.is_sparse]
        if operation.negatives:
            return Solved(_ragged(batch, kept, operation.negatives, dtypes), counts)
        width = 2 if operation.levels else operation.sparse or inputs.width or 0
        columns = [_gathered(batch, kept, at, width, dtype) for at, dtype in enumerate(dtypes)]
        return Solved(columns, counts)

    def _solution(self, chunk: Chunk) -> Solution:
        operation, dtype, is_dense = self.operation, chunk.stored.dtype, self.operation.is_dense
        asked = np.array([operation.margin]) if chunk.row_margins is None else chunk.row_margins
        margin = enforced_margin(asked, working_dtype(dtype))
        operation.movement.check_room(margin, dtype)
        has_levels = not is_dense or "ids" in self.inputs.by_use
        request = Request(
            operation.norm, targets=is_dense, levels=has_levels, movement=operation.movement
        )
        return self.kernel(Rows(chunk.scores, chunk.marks, chunk.where, margin), request)

    def _invalid(self, batch: Batch, chunk: Chunk, index: int) -> MepError:
        inputs, row, spelling = self.inputs, chunk.rows[index], self.inputs.spelling
        if batch.rows.null is not None and batch.rows.null[row]:
            why = " is null. Mend it"
        elif absent := _absent_labels(chunk, index):
            why = f" lacks its label {absent[0]!r} among its ids"
            if changes_ids(inputs, self.operation):
                why += ", and has no negative to spare for it. Store more entries"
            else:
                own, lift = spelling.option("label_scores"), spelling.option("move", "positives")
                why += f". Give the labels' own scores to {own}, lift the labels alone with {lift}"
        else:
            why = _why_invalid(inputs, chunk, index)
        keep = f"copy such rows unchanged with {spelling.option('on_invalid', 'keep')}"
        return MepError(f"{inputs.name}: {batch.name_row(row)}{why}, or {keep}.")

    def _solve(self, batch: Batch, chunk: Chunk, counts: np.ndarray) -> _Kept:
        """It adds the chunk's rows to `counts`."""
        operation, solution = self.operation, self._solution(chunk)
        status = solution.status[:, 0]
        if (unusable := chunk.unusable) is not None:
            status = np.where(unusable, np.uint8(Status.INVALID), status)
        counts += np.bincount(status, minlength=COUNTS)
        has_invalid = (invalid := status == Status.INVALID).any()
        if has_invalid and not operation.keep_invalid:
            raise self._invalid(batch, chunk, int(invalid.argmax()))
        if operation.is_sparse:
            short, movement = self._short_rows(batch, chunk), operation.movement
            counts[TRUNCATED] += short.truncated(chunk, solution, movement).sum()
            ids, class_ids = short.ids[:, :-1], self.inputs.class_ids
            ids = chunk.classes_at(ids)
            ids = class_ids.written(ids) if class_ids else ids
            targets = self.unfold_chunk(short.targets(solution, movement), short.scores[:, :-1])
            return _Kept(chunk.rows, [targets, ids], short.is_written, positives=short.positives)
        if chunk.ids is not None:
            counts[TRUNCATED] += _truncated(chunk, solution.ceiling, status)
        if operation.levels:
            levels = cast(np.hstack([solution.floor, solution.ceiling]), chunk.stored.dtype)
            levels[invalid] = -np.inf, np.inf
            return _Kept(chunk.rows, [self.unfold_chunk(levels, None)])
        targets = solution.targets.copy() if has_invalid or chunk.repeats else solution.targets
        if repeats := chunk.repeats:  # Each entry of a class gets that class's target.
            targets[repeats.later] = targets[repeats.first]
        targets = targets[:, : chunk.stored.shape[1]]
        if has_invalid:
            targets[invalid] = chunk.stored[invalid]
        targets = self.unfold_chunk(targets, chunk.scores[:, : targets.shape[1]])
        return _Kept(chunk.rows, [targets], chunk.real, _placed_labels(chunk, invalid))

    def _short_rows(self, batch: Batch, chunk: Chunk) -> ShortRows:
        short = ShortRows.of(chunk, self.operation.sparse, self.operation.negatives)
        for at in np.flatnonzero(short.positives >= short.sizes)[:1]:
            option = self.inputs.spelling.option
            raise MepError(
                f"{self.inputs.name}: {batch.name_row(chunk.rows[at])} has "
                f"{short.positives[at]:,} positives, so {option('sparse', short.sizes[at])} has no "
                "room for a negative. Make it larger than any row's count of positives, or give "
                f"{option('negatives')} instead."
            )
        return short

    def _targets(self, batch: Batch, kept: list[_Kept]) -> pa.Array:
        if len(kept) == 1 and kept[0].real is None:
            values = kept[0].matrices[0]
        else:
            values = np.empty(len(batch.rows.values), self._dtype)
            for part in kept:
                values[batch.rows.are_in(part.rows)] = part.matrices[0][part.real]
        scores = batch.aligned.values.column("first")
        return lists.nested_like(scores, lists.from_numpy(values, batch.rows.missing))

    def _ids(self, batch: Batch, kept: list[_Kept]) -> pa.Array:
        """Those that were read, and the labels that were placed."""
        array, origin = batch.aligned.values.column("ids"), self.inputs.by_use["ids"]
        given = Lists.of(array, origin.stored, max(0, lists.depth_of(array.type) - 1))
        given = as_integers(given, self.inputs.terms("ids"))
        values, starts = given.values.copy(), lists.offsets_of(given.lengths)
        for rows, columns, labels in (part.placed for part in kept if part.placed):
            values[starts[rows] + columns] = _as_dtype_of_ids(labels, values.dtype, origin.name)
        return lists.nested_like(array, lists.from_numpy(values, given.missing))


def _gathered(batch: Batch, kept: list[_Kept], at: int, width: int, dtype: np.dtype) -> pa.Array:
    """Of a result that has one width for all rows."""
    if len(kept) == 1:
        whole = kept[0].matrices[at]
    else:
        whole = np.empty((len(batch.rows), width), dtype)
        for part in kept:
            whole[part.rows] = part.matrices[at]
    return batch.nested(lists.from_dense(whole))


def _ragged(
    batch: Batch, kept: list[_Kept], negatives: int, dtypes: list[np.dtype]
) -> list[pa.Array]:
    """The targets and the ids of each row's positives and `negatives`, and a count of the first."""
    positives = np.zeros(len(batch.rows), ID_DTYPE)
    for part in kept:
        positives[part.rows] = part.positives
    lengths, columns = positives.astype(np.int64) + negatives, []
    for at, dtype in enumerate(dtypes):
        rows = Lists(np.empty(lengths.sum(), dtype), lengths)
        for part in kept:
            rows.values[rows.are_in(part.rows)] = part.matrices[at][part.real]
        columns.append(lists.as_lists(lists.from_numpy(rows.values), len(rows), lengths))
    return [*map(batch.nested, [*columns, lists.from_numpy(positives)])]
