"""The plan for an output: its file and its columns, and the way from results to its batches."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from mep_cli import __version__
from mep_cli.files import lists, paths
from mep_cli.files.columns import Columns, select
from mep_cli.files.formats import FORMATS, Format
from mep_cli.files.results import Placing, Result
from mep_cli.job.parse import check_apart_options
from mep_cli.plan.destination import Destination, resolve
from mep_cli.plan.implied import NO_VALUE, values_in
from mep_cli.plan.plan import Plan, Reading
from mep_cli.rows.chunk import Batch
from mep_cli.rows.solve import changes_ids
from mep_cli.rows.sparse import ID_DTYPE, sparse_dtype
from mep_cli.rows.values import Lists, as_words
from mep_cli.rules.dtypes import is_float, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.marks import Shape
from mep_cli.rules.operation import Operation
from mep_cli.views.view import Unfolding, View


@frozen
class OutputPlan:
    path: str
    format: Format
    placing: Placing
    views: View
    copied: Mapping[str, Columns]  # The inputs whose values follow the results, by their uses.
    reading: Reading

    @property
    def dtype(self) -> np.dtype:
        """Of its first result."""
        return self.placing.results[0].dtype

    def copies(self, batch: Batch) -> Iterator[pa.Array]:
        """A value for each row."""
        for use, columns in self.copied.items():
            given = Lists.of(batch.aligned.values.column(use), columns.dtype)
            own = as_words(given.values) if columns.dtype.kind in "OUS" else given.values
            yield lists.from_numpy(own, given.missing)

    def unfolded(self, batch: Batch, columns: Sequence[pa.Array]) -> list[pa.RecordBatch]:
        """The batch with those results, which are nested as its rows are."""
        columns = [*columns, *map(batch.nested, self.copies(batch))]
        out = self.views.unfold(
            batch, Unfolding(self.placing.results, columns, batch.aligned.carried)
        )
        return list(self.placing.batches(out.carried, out.columns))


def new_result(
    origin: Columns, name: str, dtype: np.dtype, shape: Shape, leads: bool = False
) -> Result:
    """One that takes no column's place."""
    dtype = np.dtype(object) if dtype.kind in "US" else dtype
    return Result(
        origin=origin,
        name=name,
        dtype=dtype,
        shape=shape,
        line_shape=shape[1:],
        replaces=False,
        is_like_origin=False,
        leads=leads,
    )


def arrays_beside(plan: Plan) -> dict[str, Columns]:
    """The other columns of an array file are its arrays that have one value for each row."""
    file, leading, found = plan.first.file, plan.shapes.scores[:-1], {}
    for name in file.names if file.has_header and leading and not file.is_table else ():
        with suppress(MepError):
            if (array := select(file, name, "keys")).shape == leading:
                found[f"beside {array.name}"] = array
    return found


def _constants(plan: Plan, destination: Destination) -> dict[str, pa.Scalar]:
    """One file has no folders to hold the values that are in a shard's path."""
    in_path = values_in(plan.shard or "") if destination.is_for_all else {}
    names = (name for name in in_path if name not in plan.first.file.names)
    texts = {n: lists.strings([in_path[n]], np.array([in_path[n] in NO_VALUE]))[0] for n in names}
    return texts | dict(plan.constants)


def _located(
    plan: Plan, destination: Destination, results: Sequence[Result], content: Mapping[str, str]
) -> tuple[str, Format]:
    path, format_ = resolve(destination, results, content)
    paths.check_not_an_input(path, plan.paths)
    return path, format_


def table_output(
    plan: Plan,
    destination: Destination,
    content: Literal["answers", "rows"],
    results: Sequence[Result],
    dropped: Collection[int] = (),
) -> OutputPlan:
    """The input's other columns, and those new ones. FILE:NAME drops none, and prefixes these."""
    prefix, beside = f"{name}_" if (name := destination.added_name) else "", arrays_beside(plan)
    results = [
        replace(each, name=prefix + each.name, drops_origin=each.drops_origin and not prefix)
        for each in results
    ]
    lines = results[-1].shape
    results += [
        new_result(array, array.keys[0], array.dtype, lines, True) for array in beside.values()
    ]
    metadata = {"mep.content": content, "mep.version": __version__}
    path, format_ = _located(plan, destination, results, metadata)
    placing = Placing(
        results, metadata, format_, () if prefix else dropped, _constants(plan, destination)
    )
    reading = Reading(carried=placing.carried, beside=beside, by_lines=content == "answers")
    return OutputPlan(
        path=path, format=format_, placing=placing, views=plan.views, copied=beside, reading=reading
    )


def _metadata(plan: Plan, operation: Operation, dtype: np.dtype) -> dict[str, str]:
    movement = operation.movement
    metadata = {
        "mep.margin": None if operation.margin is None else repr(operation.margin),
        "mep.norm": operation.norm,
        "mep.dtype": dtype.name,
        "mep.content": "levels" if operation.levels else "targets",
        "mep.sparse": None if operation.sparse is None else str(operation.sparse),
        "mep.negatives": None if operation.negatives is None else str(operation.negatives),
        "mep.version": __version__,
        "mep.move": None if movement.move == "both" else movement.move,
        "mep.bounds": f"{movement.low!r} {movement.high!r}" if movement.has_bounds else None,
    }
    return {key: value for key, value in metadata.items() if value is not None} | plan.views.noted


def projected_results(plan: Plan, operation: Operation, added_name: str | None) -> list[Result]:
    """The targets or the levels, then any ids, and then any counts of positives."""
    dtype, scores, first = operation.dtype_or(plan.inputs.dtype), plan.shapes.scores, plan.first
    if operation.is_sparse:  # The scores may have brought ids of their own.
        option = "sparse" if operation.sparse else "negatives"
        check_apart_options({option, *plan.columns}, plan.inputs.spelling)
    if operation.margin is not None:
        operation.movement.check_room(
            enforced_margin(operation.margin, working_dtype(dtype)), dtype
        )

    def line_shape(shape: Shape) -> Shape:
        return shape[1:] if len(scores) > 1 or len(shape) > 1 else shape

    is_derived = bool(plan.classes.matrix or operation.is_sparse)
    is_like_origin = not (operation.levels or is_derived)
    width = 2 if operation.levels else operation.sparse if operation.is_sparse else scores[-1]
    shape = first.shape if is_like_origin else plan.views.stored_shape((*scores[:-1], width))
    main = Result(
        origin=first,
        name=added_name or "target",
        dtype=dtype,
        shape=shape,
        line_shape=line_shape(shape),
        replaces=added_name is None and not is_derived,
        drops_origin=added_name is None and is_derived,
        is_like_origin=is_like_origin,
    )
    of_ids = replace(main, name=f"{main.name}_ids", drops_origin=False)
    if operation.is_sparse:
        counts = new_result(first, f"{main.name}_positives", ID_DTYPE, shape[:-1] or (1,))
        of_ids = replace(of_ids, dtype=sparse_dtype(plan.classes.ids))
        return [main, of_ids, counts] if operation.negatives else [main, of_ids]
    if operation.levels or not changes_ids(plan.inputs, operation):
        return [main]
    ids = plan.columns["ids"]
    shape = ids.shape if len(plan.shapes.folded["ids"]) == len(scores) else shape
    dtype = np.dtype(np.int64) if is_float(ids.dtype) else ids.dtype
    of_ids = replace(of_ids, origin=ids, dtype=dtype, shape=shape, line_shape=line_shape(shape))
    return [main, replace(of_ids, replaces=main.replaces and ids.file is first.file)]


def _queries(plan: Plan, main: Result) -> dict[str, Columns]:
    """For a table of new rows: the ids of its queries, unless it carries them."""
    ids, file = plan.columns.get("query_ids"), plan.first.file
    if not ids or main.is_like_origin or len(plan.shapes.scores) != 2 or len(ids.shape) != 1:
        return {}
    return (
        {}
        if file.is_table and (ids.file is file or "query_id" in file.names)
        else {"query_ids": ids}
    )


def projected_output(
    plan: Plan, destination: Destination, operation: Operation, chunk_rows: int | None = None
) -> OutputPlan:
    results = projected_results(plan, operation, destination.added_name)
    metadata, path, format_ = _metadata(plan, operation, results[0].dtype), "", FORMATS["arrow"]
    copied, constants = {}, {}
    if not destination.is_in_memory:
        path, format_ = _located(plan, destination, results, metadata)
        copied = _queries(plan, results[0]) if format_.is_table else {}
        results += [new_result(ids, "query_id", ids.dtype, ids.shape) for ids in copied.values()]
        constants = _constants(plan, destination)
    if is_for_all := destination.is_for_all:
        results = [replace(each, shape=(None, *each.line_shape)) for each in results]
    if (format_.is_table or is_for_all) and plan.views.cuts == "nowhere":
        raise MepError(
            f"{path}: with that --axis, the results have no lines. Write a file of .npy or .npz."
        )
    placing = Placing(results, metadata, format_, constants=constants)
    reading = Reading(
        carried=placing.carried,
        by_lines=format_.is_table or is_for_all,
        keeps_entries=operation.is_dense,
        chunk_rows=chunk_rows,
    )
    return OutputPlan(
        path=path, format=format_, placing=placing, views=plan.views, copied=copied, reading=reading
    )


def corpus_output(
    plan: Plan, destination: Destination, is_moved_only: bool, ids: np.dtype | None
) -> OutputPlan:
    """The plan's file again, with other vectors. A column of such `ids` may lead."""
    first, metadata = plan.first, {"mep.content": "moved" if is_moved_only else "tuned"}
    if not is_float(first.dtype):
        raise MepError(
            f"{first.name}: holds {first.dtype}, but tune writes only floats of 16 bits or more. "
            "Give the corpus as those, and convert the result."
        )
    name = first.keys[0] if len(first.keys) == 1 and first.file.has_header else "embedding"
    results = [
        Result(
            origin=first,
            name=name,
            dtype=first.dtype,
            shape=first.shape,
            line_shape=first.shape[1:],
        )
    ]
    if ids is not None:
        name = "id" if "id" not in first.file.names else "class_id"
        results.append(new_result(first, name, ids, first.shape[:1], leads=True))
    if destination.is_for_all:
        results = [replace(each, shape=(None, *each.line_shape)) for each in results]
    path, format_ = _located(plan, destination, results, metadata)
    placing = Placing(results, metadata, format_, constants=_constants(plan, destination))
    reading = Reading(carried=placing.carried, by_lines=True)
    return OutputPlan(
        path=path, format=format_, placing=placing, views=plan.views, copied={}, reading=reading
    )
