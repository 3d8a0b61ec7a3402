"""The projection as a function from batches of a table to batches with their targets."""

import inspect
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, wraps
from itertools import chain
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import pyarrow as pa

from mep_cli.commands.project import solve_and_unfold, solver_for
from mep_cli.engine.choice import engine_for
from mep_cli.files.columns import has, select
from mep_cli.files.tables import mappings
from mep_cli.files.tables.arrow import MemoryFile
from mep_cli.forks import has_inherited_jax
from mep_cli.job.job import Job
from mep_cli.job.keywords import Keywords
from mep_cli.kernels.native import c_call, loader
from mep_cli.kernels.signature import Kernel
from mep_cli.plan.destination import Destination
from mep_cli.plan.output import projected_output
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import plan_in_memory
from mep_cli.rows.solve import TRUNCATED
from mep_cli.rules.dtypes import FLOAT64, dtype_named, is_float, target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.operation import Operation

Batch = TypeVar("Batch", pa.RecordBatch, pa.Table, Mapping[str, Any])
First = TypeVar("First")
Returned = TypeVar("Returned")
P = ParamSpec("P")


def _taking(
    keywords: Callable[P, Keywords], but_for: str = ""
) -> Callable[[Callable[[First, Keywords], Returned]], Callable[Concatenate[First, P], Returned]]:
    """Gives a function the arguments of `keywords`, in the place of its second."""

    def decorate(
        function: Callable[[First, Keywords], Returned],
    ) -> Callable[Concatenate[First, P], Returned]:
        own = inspect.signature(function)
        first, _ = own.parameters.values()
        others = (p for p in inspect.signature(keywords).parameters.values() if p.name != but_for)
        signature = own.replace(parameters=[first, *others])

        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Returned:
            try:
                signature.bind(*arguments, **named)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            leading, *rest = arguments or [named.pop(first.name)]
            return function(leading, keywords(*rest, **named))

        vars(call)["__signature__"] = signature
        return call

    return decorate


@_taking(Keywords)
def project_batch(batch: Batch, given: Keywords) -> Batch:
    """Project a column of a batch, as `mep project` does in a file.

    The keywords are that command's options. It pickles, and so does a `functools.partial` of it.
    With the native kernel it loads no JAX, and works in forked processes.

    Args:
        batch: A `pyarrow.RecordBatch` or `Table`, which gives one of the same class; or a mapping
            from names to columns, which gives a dict. The other columns are kept.
        scores: A column of lists or tensors, a field of structs ("passages.score"), or several
            columns that are joined ("a,b,c" or "p_*").
        margin: A number that is 0 or more.
        mask, labels, where, by, ids, label_scores, row_margins, query_ids: Columns.
        qrels: For each query's id, the grade of each document's, as BEIR and pytrec_eval have them.
        whole: Say that no row of `by`, and no sequence of `shift`, goes on in another batch.
            Where one may, use `project_batches`.
        positive_columns: The same positives in every row: positions, or names of score columns.
        dot, cosine, bias: Arrays, and not columns. Then `scores` names the embeddings.
        class_ids: An array or a list, with an id for each class.
        top, shift, sparse, negatives, norm, move, bounds, labels_are, ignore_label, integers,
            pair_by_position, min_grade, own_id, scale, lower_is_better, log_probs: As the
            command's options.
        axis: That of the classes, where the batch's lines are axis 0.
        levels: Give each row's floor and ceiling instead of its targets.
        dtype: Cast the scores to this first. To replace a column of a plain dict, give the type
            that the results will be stored in, since rounding them later can lose the margin.
        output: Keep the scores and add the results under this name, instead of replacing them.
        on_invalid: Whether an invalid row raises `MepError` or is kept as it is.

    Example:
        >>> batch = {"x": [[2.0, 3.0, 0.0]], "y": [0]}
        >>> project_batch(batch, "x", labels="y", margin=1.0, output="target")
        {'x': [[2.0, 3.0, 0.0]], 'y': [0], 'target': [[3.0, 2.0, 0.0]]}
    """
    (projected,) = _projected([batch], given, *given.parsed(), is_alone=True)
    return projected


@_taking(Keywords, but_for="whole")
def project_batches(batches: Iterable[Batch], given: Keywords) -> Iterator[Batch]:
    """Project consecutive batches of one table, as `project_batch` does a single one.

    A row of `by`, or a sequence of `shift`, may go on from one batch to the next. Each batch gives
    one of as many lines, once its last row is whole. It takes the keywords of `project_batch`
    but for `whole`.

    Example:
        >>> lines = [{"q": ["a"], "x": [2.0]}, {"q": ["a"], "x": [3.0]}]
        >>> options = {"by": "q", "positive_columns": 0, "margin": 1.0, "dtype": "float64"}
        >>> [batch["x"] for batch in project_batches(lines, "x", **options)]
        [[3.0], [2.0]]
    """
    if isinstance(batches, Mapping | pa.RecordBatch | pa.Table):
        raise MepError("project_batches takes an iterable of batches. For one, use project_batch.")
    return _projected(batches, given, *given.parsed(), is_alone=False)


def _in_stored_dtype(operation: Operation, stored: MemoryFile, scores: str) -> Operation:
    """`datasets` casts results to the type of the column that they replace. That must not round."""
    if not has(stored, scores):
        return operation
    keys = select(stored, scores, "scores").keys
    dtypes = {select(stored, key, "scores").dtype for key in keys}
    dtype = (
        dtype_named(operation.dtype) if operation.dtype else target_dtype(np.result_type(*dtypes))
    )
    for narrow in sorted(dtypes, key=lambda stored: (is_float(stored), stored.itemsize)):
        if not np.can_cast(dtype, narrow):
            other_fix = f', or pass dtype="{narrow}"' if is_float(narrow) else ""
            raise MepError(
                f"batch:{scores}: datasets would round the {dtype} results to {narrow}, the type "
                "of the column, and so lose the margin. Add them as a new column with "
                f"output={other_fix}."
            )
    return replace(operation, dtype=dtype.name)


def _as_table(batch: Any, job: Job) -> pa.Table:
    if isinstance(batch, pa.RecordBatch | pa.Table):
        return pa.table(batch)
    if not isinstance(batch, Mapping):
        raise MepError(
            f"the batch is a {type(batch).__name__}; give a pyarrow RecordBatch or Table, or a "
            "dict of columns"
        )
    return mappings.named_columns(batch, [s.name for s in job.sources.values() if s.name])


def _like(batch: Any, table: pa.Table, changed: list[str], scores: str) -> Any:
    """The table, in the form of the batch that it was made from."""
    if isinstance(batch, Mapping):
        return mappings.with_columns(batch, table, changed, scores)
    if isinstance(batch, pa.Table):
        return table
    empty = pa.record_batch([pa.nulls(0, kind) for kind in table.schema.types], table.schema)
    return pa.concat_batches(table.to_batches() or [empty])


def _operation_for(batch: Any, operation: Operation, given: Keywords) -> Operation:
    """Results that replace a column of a mapping may be cast to its type afterwards."""
    scores = given.scores
    is_derived = operation.is_sparse or given.dot is not None or given.cosine is not None
    if not isinstance(batch, Mapping) or given.output or is_derived:
        return operation
    if (stored := mappings.stored_table(batch)) is not None:
        return _in_stored_dtype(operation, MemoryFile(stored), scores)
    if operation.dtype is None and not mappings.shows_types(batch, scores):
        raise MepError(
            f"batch:{scores}: a dict does not show what type its columns are stored in, and "
            "rounding the results to that would lose the margin. Pass that type, as in "
            'dtype="float32", or add the results as a new column with output=.'
        )
    return operation


def _fork_safe_kernel(is_float64: bool) -> Kernel:
    """The native kernel's C entry point or, without it, the portable kernel if that can run."""
    why_missing = loader.why_missing()
    if not why_missing:
        return c_call.solve
    if has_inherited_jax():
        raise MepError(
            "this process was forked from one that had started JAX, whose threads do not survive a "
            'fork. Start the processes with "spawn", as with set_start_method("spawn") of '
            f"multiprocessing (of multiprocess, for datasets). JAX is needed since {why_missing}."
        )
    return engine_for("auto", "portable", is_float64).solve


def _check_is_whole(plan: Plan) -> None:
    if what := plan.views.goes_on:
        raise MepError(
            f"{what} may go on in the next batch, and would then count as two. If this batch has "
            "all the lines of each, pass whole=True. Otherwise use project_batches, which takes "
            "all the batches."
        )


def _warn_of_truncation(operation: Operation) -> None:
    why = (
        "entries that moved were left out"
        if operation.is_sparse
        else "classes that are not among the ids might have moved too"
    )
    warnings.warn(f"in some rows, {why}", stacklevel=5)


def _extended(table: pa.Table, batches: Iterable[pa.RecordBatch]) -> pa.Table:
    parts = (part for part in chain(table.to_batches(), batches) if part.num_rows)
    return pa.Table.from_batches(parts, table.schema)


def _projected(
    batches: Iterable[Batch], given: Keywords, job: Job, operation: Operation, is_alone: bool
) -> Iterator[Batch]:
    waiting: deque[tuple[Batch, int]] = deque()  # Those that were read, and their lines.

    def read() -> Iterator[pa.Table]:
        for batch in batches:
            table = _as_table(batch, job)
            waiting.append((batch, table.num_rows))
            yield table

    tables, first = read(), None
    for first in tables:  # Empty lists have no type.
        if first.num_rows:
            break
    if first is None:
        return
    plan = plan_in_memory(job, MemoryFile(first, None if is_alone else tables), is_part=is_alone)
    if is_alone and not given.whole:
        _check_is_whole(plan)
    operation = _operation_for(waiting[-1][0], operation, given)
    output = projected_output(
        plan, Destination(added_name=given.output, is_in_memory=True), operation
    )
    solver = solver_for(plan, operation, _fork_safe_kernel(output.dtype == FLOAT64))
    folded, solve = (
        plan.batches(solver.cut, output.reading),
        partial(solve_and_unfold, solver, output),
    )
    done: pa.Table = pa.Table.from_batches([], output.placing.outline.schema)
    is_truncated = False
    for solved in chain(map(solve, folded), [None]):
        if solved:
            done, is_truncated = _extended(done, solved[0]), is_truncated or solved[1][TRUNCATED]
        while waiting and waiting[0][1] <= done.num_rows:
            batch, lines = waiting.popleft()
            yield _like(batch, done.slice(0, lines), output.placing.changed_names, given.scores)
            done = done.slice(lines)
    folded.marker.check_chunks()
    if is_truncated:
        _warn_of_truncation(operation)
