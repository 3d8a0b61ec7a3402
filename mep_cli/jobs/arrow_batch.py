"""The projection as a function from one batch of a table to another."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike

from mep_cli.formats.arrow import mappings
from mep_cli.formats.arrow.output_batches import OutputBatches
from mep_cli.formats.arrow.table import MemoryTable
from mep_cli.formats.interface import ReadPlan
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.chunks import Chunks
from mep_cli.jobs.inputs.class_matrix import class_matrix_of
from mep_cli.jobs.inputs.files import Files
from mep_cli.jobs.inputs.marking import Marking, check_combination, not_one_way
from mep_cli.jobs.inputs.opening import find_arrays
from mep_cli.jobs.inputs.products import Products
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.jobs.inputs.sources import Source, Sources
from mep_cli.jobs.solving.fork_safe import fork_safe_kernel
from mep_cli.jobs.solving.layout import layout_for
from mep_cli.jobs.solving.lines import blocks_to_write
from mep_cli.jobs.solving.operation import Operation
from mep_cli.jobs.solving.results import TRUNCATED, Projector
from mep_cli.rules.dtypes import FLOAT64, FLOAT_NAMES, dtype_named, is_float, target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.movement import Move, Movement
from mep_cli.rules.rows import Norm, check_choice, check_count, check_norm
from mep_cli.rules.spelling import Spelling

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
    where: str | None = None,
    by: str | None = None,
    ids: str | None = None,
    label_scores: str | None = None,
    shift: int | None = None,
    row_margins: str | None = None,
    dot: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    cosine: ArrayLike | None = None,
    sparse: int | None = None,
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
        mask, labels, where, by, ids, label_scores, row_margins: Columns. With `by` or `shift`, a
            batch must hold whole rows or whole sequences.
        positive_columns: The same positives in every row: positions, or names of score columns.
        dot, cosine, bias: Arrays, and not columns. Then `scores` names the embeddings.
        top, shift, sparse, norm, move, bounds: As the command's options.
        levels: Give each row's floor and ceiling instead of its targets.
        dtype: Cast the scores to this first. Python floats are float64 otherwise.
        output: Keep the scores and add the results under this name, instead of replacing them.
        on_invalid: Whether an invalid row raises `MepError` or is kept as it is.

    Example:
        >>> project_batch({"x": [[2.0, 3.0, 0.0]], "y": [0]}, "x", labels="y", margin=1.0)
        {'x': [[3.0, 2.0, 0.0]], 'y': [0]}
    """
    keywords = dict(locals())
    given = {
        name: keywords[name] for name, usual in _DEFAULTS.items() if keywords[name] is not usual
    }
    check_norm(norm)
    if levels not in (True, False):
        raise MepError(f"levels= must be True or False, not {levels!r}")
    check_choice("on_invalid", on_invalid, ("error", "keep"))
    operation = Operation(
        margin=_margin(margin, row_margins),
        norm=norm,
        movement=Movement.of(move, bounds),
        levels=bool(levels),
        sparse=None if sparse is None else check_count(sparse, "sparse", least=2),
        dtype=None if dtype is None else _dtype_name(dtype),
        keep_invalid=on_invalid == "keep",
    )
    marking = Marking(
        positive_columns=None if positive_columns is None else _listed(positive_columns),
        top=None if top is None else check_count(top, "top", least=1),
        shift=None if shift is None else check_count(shift, "shift", least=0),
    )
    held = {name: given.pop(name) for name in _HELD if name in given}
    sources = _sources(scores, marking, Spelling(name=scores, given=given), held)
    operation.check_sparse(sources.sides, sources.spelling)
    if isinstance(batch, pa.RecordBatch | pa.Table):
        table, _ = _project(pa.table(batch), sources, held, operation, output)
        if isinstance(batch, pa.Table):
            return table
        batches = table.to_batches()
        return (
            pa.concat_batches(batches) if batches else pa.RecordBatch.from_pylist([], table.schema)
        )
    if not isinstance(batch, Mapping):
        raise MepError(
            f"the batch is a {type(batch).__name__}; give a pyarrow RecordBatch or Table, or a "
            "dict of columns"
        )
    stored = mappings.stored_table(batch)
    if stored is not None and output is None and not (held or sparse):
        operation = _in_stored_dtype(operation, MemoryTable(stored), scores)
    names = [source.name for source in sources.all.values() if source.name]
    table, changed = _project(
        mappings.named_columns(batch, names), sources, held, operation, output
    )
    return mappings.with_columns(batch, table, changed, scores)


_DEFAULTS = project_batch.__kwdefaults__ or {}
_HELD = [name for name, side in SIDE_INPUTS.items() if side.extent == "class"]
_COLUMNS = [name for name, side in SIDE_INPUTS.items() if side.help and name not in _HELD]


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


def _in_stored_dtype(operation: Operation, stored: MemoryTable, scores: str) -> Operation:
    """`datasets` casts results to the type of the column that they replace. That must not round."""
    if not stored.has(scores):
        return operation
    keys = stored.select(scores, "scores", ()).keys
    dtypes = {stored.select(key, "scores", ()).dtype for key in keys}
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


def _sources(scores: str, marking: Marking, spelling: Spelling, held: Iterable[str]) -> Sources:
    sides = {name: column for name, column in spelling.given.items() if name in _COLUMNS}
    for name, column in {
        "scores": scores,
        "output": spelling.given.get("output", ""),
        **sides,
    }.items():
        if isinstance(column, str):
            continue
        problem = f"{name}= must be the name of a column, not of type {type(column).__name__}."
        if name in ("mask", "labels") and isinstance(column, int):
            retry = spelling.retry(drop=[name], positive_columns=column)
            problem += f" If the positives are in the same place in every row, call:  {retry}"
        raise MepError(problem)
    check_combination([*sides, *held], marking, spelling)
    named = {name: Source("", str(column)) for name, column in sides.items()}
    mistake = None if marking.ways(sides) else not_one_way(spelling)
    return Sources(Source("", scores), named, marking=marking, spelling=spelling, mistake=mistake)


def _project(
    table: pa.Table,
    sources: Sources,
    held: Mapping[str, ArrayLike],
    operation: Operation,
    output: str | None,
) -> tuple[pa.Table, list[str]]:
    """The table with its results, and the names of the columns that hold those."""
    files = Files({"": MemoryTable(table)})
    first, sides = find_arrays(sources, files)
    if held:
        first = Products(first, class_matrix_of(held, first.dtype))
    arrays = Arrays(first, sides, sources, files.watch)
    layout = layout_for(arrays, operation, output)
    out, to_write = OutputBatches(layout), blocks_to_write(layout, arrays.is_long)
    chunks = Chunks(
        arrays,
        ReadPlan(),
        layout.main.dtype,
        move=operation.movement.move,
        keeps_entries=operation.request.targets,
    )
    batches: list[pa.RecordBatch] = []
    truncated = 0
    kernel = fork_safe_kernel(layout.main.dtype == FLOAT64)
    for results in map(Projector(arrays, operation, layout, kernel), chunks):
        batches += map(out.batch, to_write(results))
        truncated += results.counts[TRUNCATED]
    for note in arrays.notes:
        if note.is_warning:
            warnings.warn(note.text, stacklevel=3)
    if truncated:
        why = (
            "entries that moved were left out"
            if operation.sparse
            else "classes that are not among the ids might have moved too"
        )
        warnings.warn(f"in some rows, {why}", stacklevel=3)
    return pa.Table.from_batches(batches, out.schema), out.columns.changed_names()
