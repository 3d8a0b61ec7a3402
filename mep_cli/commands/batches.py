"""The projection as a function from batches of a table to batches with their targets."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike

from mep_cli.files import mappings
from mep_cli.files.arrow import MemoryFile
from mep_cli.files.columns import has, select
from mep_cli.files.results import Placing
from mep_cli.forks import has_inherited_jax
from mep_cli.kernels.native import c_call, loader
from mep_cli.kernels.signature import Kernel
from mep_cli.rows.batches import Batches
from mep_cli.rows.head import check_scale
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.opening import Files
from mep_cli.rows.solve import TRUNCATED, Operation, Solver, results_of
from mep_cli.rows.sources import SIDES, Source, Sources, check_combination, label_options
from mep_cli.rules.dtypes import FLOAT64, FLOAT_NAMES, dtype_named, is_float, target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints, Integers, LabelsAre, OwnId
from mep_cli.rules.limits import MAX_AXES
from mep_cli.rules.movement import Move, Movement
from mep_cli.rules.qrels import Qrels
from mep_cli.rules.rows import Norm, check_choice, check_count, check_norm
from mep_cli.rules.spelling import KEYWORDS, Spelling

Batch = TypeVar("Batch", pa.RecordBatch, pa.Table, Mapping[str, Any])


def project_batch(
    batch: Batch,
    scores: str,
    *,
    margin: float | None = None,
    mask: str | None = None,
    labels: str | None = None,
    positive_columns: int | str | Sequence[int | str] | None = None,
    top: int | None = None,
    qrels: Mapping[Any, Mapping[Any, float]] | None = None,
    min_grade: int = 1,
    query_ids: str | None = None,
    own_id: OwnId | None = None,
    where: str | None = None,
    by: str | None = None,
    ids: str | None = None,
    label_scores: str | None = None,
    shift: int | None = None,
    whole: bool = False,
    labels_are: LabelsAre | None = None,
    class_ids: ArrayLike | None = None,
    ignore_label: int | str | Sequence[int | str] | None = None,
    integers: Integers | None = None,
    pair_by_position: bool = False,
    row_margins: str | None = None,
    dot: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    cosine: ArrayLike | None = None,
    scale: float | None = None,
    sparse: int | None = None,
    lower_is_better: bool = False,
    log_probs: bool = False,
    axis: int | None = None,
    norm: Norm = "l2",
    move: Move = "both",
    bounds: tuple[float, float] | None = None,
    levels: bool = False,
    dtype: DTypeLike | None = None,
    output: str | None = None,
    on_invalid: Literal["error", "keep"] = "error",
) -> Batch:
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
        top, shift, sparse, norm, move, bounds, labels_are, ignore_label, integers,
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
    keywords = {name: value for name, value in locals().items() if name in _DEFAULTS}
    (projected,) = _projected([batch], _job(scores, keywords), is_alone=True)
    return projected


def project_batches(batches: Iterable[Batch], scores: str, **options: Any) -> Iterator[Batch]:
    """Project consecutive batches of one table, as `project_batch` does a single one.

    A row of `by`, or a sequence of `shift`, may go on from one batch to the next. Each batch gives
    one of as many lines, once its last row is whole. `options` are the keywords of `project_batch`
    but for `whole`.

    Example:
        >>> lines = [{"q": ["a"], "x": [2.0]}, {"q": ["a"], "x": [3.0]}]
        >>> options = {"by": "q", "positive_columns": 0, "margin": 1.0, "dtype": "float64"}
        >>> [batch["x"] for batch in project_batches(lines, "x", **options)]
        [[3.0], [2.0]]
    """
    for name in options.keys() - (_DEFAULTS.keys() - {"whole"}):
        raise TypeError(f"project_batches() got an unexpected keyword argument {name!r}")
    if isinstance(batches, Mapping | pa.RecordBatch | pa.Table):
        raise MepError("project_batches takes an iterable of batches. For one, use project_batch.")
    return _projected(batches, _job(scores, _DEFAULTS | options), is_alone=False)


_DEFAULTS = project_batch.__kwdefaults__ or {}
_ARRAYS = ("dot", "cosine", "bias", "class_ids")


@dataclass(frozen=True)
class _Job:
    sources: Sources
    operation: Operation
    arrays: Mapping[str, np.ndarray]  # What there is one of for each class.
    output: str | None
    is_whole: bool


def _job(scores: str, keywords: Mapping[str, Any]) -> _Job:
    given = {
        name: keywords[name] for name, usual in _DEFAULTS.items() if keywords[name] is not usual
    }

    def checked(name: str, check: Callable[..., Any], *details: Any) -> Any:
        return None if keywords[name] is None else check(keywords[name], *details)

    check_norm(keywords["norm"])
    for name in ("levels", "whole", "pair_by_position", "lower_is_better", "log_probs"):
        if keywords[name] not in (True, False):
            raise MepError(f"{name}= must be True or False, not {keywords[name]!r}")
    check_choice("on_invalid", keywords["on_invalid"], ("error", "keep"))
    for name, choices in (("labels_are", LabelsAre), ("integers", Integers), ("own_id", OwnId)):
        if keywords[name] is not None:
            check_choice(name, keywords[name], get_args(choices))
    operation = Operation(
        margin=_margin(keywords["margin"], keywords["row_margins"]),
        norm=keywords["norm"],
        movement=Movement.of(keywords["move"], keywords["bounds"]),
        lower_is_better=bool(keywords["lower_is_better"]),
        levels=bool(keywords["levels"]),
        sparse=checked("sparse", check_count, "sparse", 2),
        dtype=checked("dtype", _dtype_name),
        keep_invalid=keywords["on_invalid"] == "keep",
    )
    arrays = {name: _as_array(given.pop(name), name) for name in _ARRAYS if name in given}
    check_combination([*given, *arrays], KEYWORDS)
    given.pop("qrels", None)
    spelling = Spelling(given=given)
    sources = Sources(
        first=Source("", scores),
        positive_columns=checked("positive_columns", _listed),
        top=checked("top", check_count, "top", 1),
        shift=checked("shift", check_count, "shift", 0),
        **label_options(keywords["labels_are"], checked("ignore_label", _ignored) or (), spelling),
        own_id=keywords["own_id"],
        scale=checked("scale", _scale),
        lower_is_better=operation.lower_is_better,
        log_probs=bool(keywords["log_probs"]),
        axis=checked("axis", check_count, "axis", -MAX_AXES),
        judged=checked("qrels", _qrels, keywords["min_grade"]),
        hints=Hints(integers=keywords["integers"], pair_by_position=keywords["pair_by_position"]),
        spelling=spelling,
    ).with_sides(_columns(scores, spelling))
    return _Job(sources, operation, arrays, keywords["output"], keywords["whole"])


def _as_array(value: ArrayLike, name: str) -> np.ndarray:
    if isinstance(value, str):
        raise MepError(f"{name}= takes the array itself, and not the name of a column or a file.")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MepError(
            f"{name}= is no array that NumPy can read ({error}). For a tensor, pass "
            "tensor.detach().float().cpu()."
        ) from None


def _qrels(grades: Any, min_grade: Any) -> Qrels:
    least = check_count(min_grade, "min_grade", least=-(2**63))
    try:
        lines = [(str(q), str(d), float(g)) for q, own in grades.items() for d, g in own.items()]
    except (AttributeError, TypeError, ValueError):
        raise MepError('qrels= takes a dict of dicts of grades, as in {"q1": {"d7": 1}}.') from None
    return Qrels.of("qrels=", lines, least, "min_grade=")


def _ignored(labels: Any) -> list[int | str]:
    several = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    return [x if isinstance(x, str) else check_count(x, "ignore_label", -(2**63)) for x in several]


def _scale(scale: Any) -> float:
    if not isinstance(scale, Real):
        raise MepError(f"scale= must be a number, not {scale!r}.")
    check_scale(float(scale), "scale=")
    return float(scale)


def _margin(margin: Any, row_margins: str | None) -> float | None:
    if (margin is None) == (row_margins is None):
        raise MepError("give either margin= or row_margins=, and not both")
    try:
        return None if margin is None else float(margin)
    except (TypeError, ValueError):
        raise MepError(
            f"margin= must be a number, not {margin!r}. A column of them goes to row_margins=."
        ) from None


def _dtype_name(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    check_choice("dtype", name, FLOAT_NAMES)
    return name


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


def _listed(columns: Any) -> str:
    is_several = isinstance(columns, Iterable) and not isinstance(columns, str)
    return ",".join(map(str, columns)) if is_several else str(columns)


def _columns(scores: str, spelling: Spelling) -> dict[str, Source]:
    sides = {k: column for k, column in spelling.given.items() if k in SIDES and k != "levels"}
    named = {"scores": scores, "output": spelling.given.get("output", ""), **sides}
    for name, column in named.items():
        if isinstance(column, str):
            continue
        problem = f"{name}= must be the name of a column, not of type {type(column).__name__}."
        if name in ("mask", "labels") and isinstance(column, int):
            problem += " If the positives are in the same place in each row, use positive_columns=."
        raise MepError(problem)
    return {name: Source("", str(column)) for name, column in sides.items()}


def _as_table(batch: Any, job: _Job) -> pa.Table:
    if isinstance(batch, pa.RecordBatch | pa.Table):
        return pa.table(batch)
    if not isinstance(batch, Mapping):
        raise MepError(
            f"the batch is a {type(batch).__name__}; give a pyarrow RecordBatch or Table, or a "
            "dict of columns"
        )
    return mappings.named_columns(batch, [s.name for s in job.sources.all.values() if s.name])


def _like(batch: Any, table: pa.Table, changed: list[str], scores: str) -> Any:
    """The table, in the form of the batch that it was made from."""
    if isinstance(batch, Mapping):
        return mappings.with_columns(batch, table, changed, scores)
    if isinstance(batch, pa.Table):
        return table
    empty = pa.record_batch([pa.nulls(0, kind) for kind in table.schema.types], table.schema)
    return pa.concat_batches(table.to_batches() or [empty])


def _operation_for(batch: Any, job: _Job) -> Operation:
    """Results that replace a column of a mapping may be cast to its type afterwards."""
    operation, scores = job.operation, str(job.sources.first.name)
    is_derived = operation.sparse or {"dot", "cosine"} & job.arrays.keys()
    if not isinstance(batch, Mapping) or job.output or is_derived:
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
    from mep_cli.rows.jitted import jitted_kernel

    return jitted_kernel("auto", "portable", is_float64)


def _check_is_whole(inputs: Inputs) -> None:
    if inputs.is_long or (inputs.sources.shift and len(inputs.shape) == 2):
        what = "a row of by=" if inputs.is_long else "a sequence of shift="
        raise MepError(
            f"{what} may go on in the next batch, and would then count as two. If this batch has "
            "all the lines of each, pass whole=True. Otherwise use project_batches, which takes "
            "all the batches."
        )


def _warn_of_truncation(operation: Operation) -> None:
    why = (
        "entries that moved were left out"
        if operation.sparse
        else "classes that are not among the ids might have moved too"
    )
    warnings.warn(f"in some rows, {why}", stacklevel=4)


def _extended(table: pa.Table, batches: Iterable[pa.RecordBatch]) -> pa.Table:
    parts = (part for part in chain(table.to_batches(), batches) if part.num_rows)
    return pa.Table.from_batches(parts, table.schema)


def _projected(batches: Iterable[Batch], job: _Job, is_alone: bool) -> Iterator[Batch]:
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
    files = Files(job.sources)
    files[""] = MemoryFile(first, None if is_alone else tables)
    inputs = Inputs(job.sources, files, job.arrays)
    if is_alone and not job.is_whole:
        _check_is_whole(inputs)
    operation, scores = _operation_for(waiting[-1][0], job), str(job.sources.first.name)
    results, metadata = results_of(inputs, operation, job.output)
    placing, dtype = Placing(results, metadata, None), results[0].dtype
    solver = Solver(inputs, operation, results, placing, _fork_safe_kernel(dtype == FLOAT64))
    given = Batches(
        inputs,
        dtype,
        move=operation.movement.move,
        projection=(operation.margin, operation.norm),
        carried=placing.carried,
        keeps_entries=operation.request.targets,
        needs=operation.needs,
    )
    given.is_part = is_alone
    done: pa.Table = pa.Table.from_batches([], placing.layout.schema)
    is_truncated = False
    for solved in chain(map(solver, given), [None]):
        if solved:
            done, is_truncated = _extended(done, solved[0]), is_truncated or solved[1][TRUNCATED]
        while waiting and waiting[0][1] <= done.num_rows:
            batch, lines = waiting.popleft()
            yield _like(batch, done.slice(0, lines), placing.changed_names, scores)
            done = done.slice(lines)
    given.check_chunks()
    if is_truncated:
        _warn_of_truncation(operation)
