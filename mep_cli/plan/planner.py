"""From a job's sources to its `Plan`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mep_cli.files.columns import Columns
from mep_cli.files.file import File
from mep_cli.job.job import FromQrels, Job
from mep_cli.plan.classes import Classes, classes_of
from mep_cli.plan.feeds import read_alone
from mep_cli.plan.finding import find_all, with_against_ids, with_mappings
from mep_cli.plan.head import scale_of, with_columns_of_head, with_head
from mep_cli.plan.implied import constants_of
from mep_cli.plan.layouts import adjusting, arranging
from mep_cli.plan.marking import ScoreColumns, marking_of, questions_of
from mep_cli.plan.opening import Files, check_hints_apply, open_files
from mep_cli.plan.order import check_order, like_the_classes, like_the_head, matched, names_classes
from mep_cli.plan.plan import Plan
from mep_cli.plan.shapes import Shapes, check_has_rows, shapes_of
from mep_cli.plan.shared import Shared, shared_columns, shared_ids
from mep_cli.plan.sources import Sources
from mep_cli.rows import values
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rows.inputs import USES, Input, Inputs
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Terms, shapes_agree
from mep_cli.rules.qrels import Qrels
from mep_cli.views.view import Chain


def _float_dtype(columns: Columns, job: Job, are_vectors: bool = False) -> np.dtype:
    dtype = values.decoded_dtype(
        columns.dtype, columns.name, job.hints.integers, job.spelling, are_vectors
    )
    return target_dtype(dtype, columns.name)


def _completed(sources: Sources, files: Files) -> Sources:
    """With the inputs that its files supply, though nobody named them."""
    if "groups" in sources and not ("column_groups" in sources or "all_groups" in sources):
        sources = sources.changed({"all_groups": sources["groups"]})
    for complete in (with_mappings, with_against_ids, with_head, with_columns_of_head):
        sources = complete(sources, files)
    return sources


def _check_hints(sources: Sources, files: Iterable[File]) -> None:
    if not sources.job.shares_hints:
        check_hints_apply(sources.job.hints, list(files), "qrels" in sources)


def _check_integers_apply(stored: Iterable[np.dtype], classes: Classes, job: Job) -> None:
    has_any = classes.has_integers or any(map(values.is_small_integer, stored))
    if job.hints.integers and not (has_any or job.shares_hints):
        raise MepError(
            f"{job.spelling.option('integers')} is for scores and vectors of 8 or 16 bits, and no "
            "input has those. Leave it out."
        )


def _check_class_ids(classes: Classes) -> None:
    ids, matrix = classes.ids, classes.matrix
    if ids and matrix and (lacking := len(matrix.vectors) - len(ids.ids)):
        files = [file for file in classes.files if ids.name.startswith(file.name)][-1:]
        hints = (f.if_too_few_lines if lacking > 0 else f.if_too_many_lines for f in files)
        raise MepError(
            f"{ids.name}: has {len(ids.ids):,} entries, but {matrix.name} has "
            f"{len(matrix.vectors):,} classes. Give one id for each class.{''.join(hints)}"
        )


def _in_one_order(
    found: Mapping[str, Columns], ids: ClassIds | None, sources: Sources
) -> dict[str, Columns]:
    """All that have a column for each class, or for each dimension."""
    columns, first, job = dict(found), found["first"], sources.job
    if sources.has_vectors:
        names = (sources.head and sources.head.columns) or sources.dimensions
        columns["first"] = like_the_head(first, names, job)
    elif any(map(names_classes, found.values())):
        for use, other in found.items():
            fits = shapes_agree(other.shape, first.shape[-len(other.shape) :])
            if use != "first" and USES[use].extent == "entry" and fits:
                columns[use] = matched(first, other, use, sources)
        if ScoreColumns.of(found, sources).go_by_position and not ids:
            check_order(first, sources.first, job, job.spelling.option("labels_are", "positions"))
    if ids:
        masks = columns.keys() & {"mask", "where"}
        columns |= {use: like_the_classes(columns[use], use, ids, sources) for use in masks}
    return columns


def _inputs_of(
    columns: Mapping[str, Columns], shapes: Shapes, classes: Classes, sources: Sources
) -> Inputs:
    job, matrix = sources.job, classes.matrix
    scores = (use for use in ("first", "against", "label_scores", "targets") if use in columns)
    floats = {
        use: _float_dtype(columns[use], job, use == "first" and sources.has_vectors)
        for use in scores
    }
    _check_integers_apply((columns[use].dtype for use in floats), classes, job)

    def one_row(mask: Columns) -> np.ndarray:
        row = Lists.of(pa.concat_arrays(list(read_alone(mask, axes=0))), mask.dtype)
        return values.as_mask(row, Terms(mask.name, job.spelling)).values

    return Inputs(
        by_use={
            use: Input(each.name, each.dtype, shapes.extents[use], floats.get(use))
            for use, each in columns.items()
            if shapes.extents[use] != "key"
        },
        common={use: one_row(columns[use]) for use in shapes.common},
        width=shapes.scores[-1],
        dtype=matrix.vectors.dtype if matrix else floats["first"],
        matrix=matrix,
        against=classes.against,
        class_ids=classes.ids,
        integers=job.hints.integers,
        ignored=job.ignore_label,
        spelling=job.spelling,
    )


def _shared(streamed: Mapping[str, Columns], job: Job) -> list[Shared]:
    stored = streamed["first"].shape[0]
    lines = {each.file: stored or (each.shape or [0])[0] for each in streamed.values()}
    others = (each for use, each in streamed.items() if use not in ("by", "query_ids", "split_by"))
    used = {(each.file, key) for each in others for key in each.keys}
    return [*shared_ids(streamed, used, job), *shared_columns(lines, used, job)]


def make_plan(sources: Sources, files: Files) -> Plan:
    job = sources.job
    sources = _completed(sources, files)
    if not any(USES[use].is_read_whole for use in sources.by_use.keys() - {"qrels"}):
        _check_hints(sources, files.values())  # A wrong hint spoils all that follows.
    columns = find_all(sources, files)
    first = columns["first"]
    check_has_rows(first, Chain(arranging(columns, sources)).shape("first", first.shape), sources)

    classes = classes_of(sources, files, first, _float_dtype(first, job, sources.has_vectors))
    _check_hints(sources, [*files.values(), *classes.files])
    _check_class_ids(classes)
    columns = _in_one_order(columns, classes.ids, sources)

    arranged = Chain(arranging(columns, sources))
    shapes = shapes_of(columns, arranged, classes, sources)
    streamed = {use: each for use, each in columns.items() if use not in shapes.common}
    if first.file.doubt and all(each.file.name == first.file.name for each in streamed.values()):
        raise first.file.doubt  # No other file's count of lines can show a wrong guess.

    named = ScoreColumns.of(columns, sources)
    is_settled = bool(first.keys) and set(first.keys) == set(sources.settled_columns or ())
    return Plan(
        columns=columns,
        inputs=_inputs_of(columns, shapes, classes, sources),
        shapes=shapes,
        views=Chain([*arranged.views, *adjusting(columns, shapes, sources)]),
        named=named,
        marking=marking_of(columns, named, shapes, classes, sources),
        classes=classes,
        head=sources.head,
        scale=scale_of(sources),
        questions=None if is_settled else questions_of(columns, named, shapes, classes, job),
        shared=_shared(streamed, job),
        shard=sources.shard,
        constants=constants_of(sources.first, first.file),
        is_whole=bool(sources.first.path) and not sources.is_part,
        paths=sources.files,
        watch=files.watch,
        notes_of_qrels=sources.qrels.notes if sources.qrels else (),
    )


@contextmanager
def open_plan(sources: Sources) -> Iterator[Plan]:
    with open_files(sources) as files:
        yield make_plan(sources, files)


def plan_in_memory(job: Job, file: File, is_part: bool) -> Plan:
    """For the batches of a caller in Python."""
    qrels = job.positives.qrels if isinstance(job.positives, FromQrels) else None
    sources = replace(Sources.of(job, qrels if isinstance(qrels, Qrels) else None), is_part=is_part)
    files = Files(sources)
    files[""] = file
    return make_plan(sources, files)
