"""What names the positives: which marker the rows get, and what it is told."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from mep_cli.files import paths
from mep_cli.files.columns import Columns
from mep_cli.files.heads import HeadNotes
from mep_cli.job.job import FromColumns, FromGroups, FromLabels, FromMask, FromQrels, FromTop, Job
from mep_cli.job.parse import needs_ids
from mep_cli.plan.classes import Classes, group_ids
from mep_cli.plan.order import names_classes
from mep_cli.plan.shapes import Shapes
from mep_cli.plan.sources import Sources
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rows.doubts import Doubts, Questions, names_or_positions
from mep_cli.rows.groups import GroupMarker
from mep_cli.rows.labels import KnownClasses, Label, LabelReader, LabelRules
from mep_cli.rows.marks import FixedPlaces, Marker, PlaceMarker
from mep_cli.rows.matches import Judging, QrelsMarker
from mep_cli.rows.positions import LabelMarker, LabelMeaning
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.marks import Terms
from mep_cli.rules.names import numbers_in
from mep_cli.rules.spelling import listed
from mep_cli.rules.words import whole_number


@frozen
class Marking:
    says: str  # For `--dry-run`.
    start: Callable[[Doubts | None], Marker]  # For one reading of the rows.
    top: int | None = None
    labels: LabelMeaning | None = None


@frozen
class ScoreColumns:
    """What the names of the scores' columns say of the classes."""

    names: tuple[str, ...]  # None, unless each is a class.
    numbers: list[int]  # The number in each name, if they are numbered.
    go_by_numbers: bool  # Whether a label that is a number means the column with that number.
    go_by_position: bool  # Whether the job counts their positions.

    @classmethod
    def of(cls, inputs: Mapping[str, Columns], sources: Sources) -> "ScoreColumns":
        first, labels, job = inputs["first"], inputs.get("labels"), sources.job
        names = first.keys if names_classes(first) and not sources.has_vectors else ()
        numbers = [] if first.is_joined else numbers_in(names)
        go_by_numbers = bool(numbers) and sorted(numbers) == list(range(len(numbers)))
        if job.labels_are in ("names", "positions"):
            go_by_numbers = job.labels_are == "names"
        counts = labels and (job.labels_are == "lists" or labels.dtype.kind not in "OUS")
        typed = job.positives.positive_columns if isinstance(job.positives, FromColumns) else ""
        counts = (counts and "ids" not in inputs) or any(
            p.strip().isdecimal() for p in typed.split(",")
        )
        return cls(names, numbers, go_by_numbers, bool(counts))


def _is_counted(inputs: Mapping[str, Columns], shapes: Shapes, classes: Classes) -> bool:
    """Whether another input shows how many columns the scores or the embeddings have."""
    if classes.matrix:
        return not classes.is_unproven
    by_entry = (use for use in inputs if shapes.extents[use] == "entry")
    uses = (use for use in by_entry if use not in ("first", "targets", "target_ids"))
    has_as_many = any(not inputs[use].if_unproven for use in uses)
    return has_as_many or bool(classes.ids or classes.groups)


def questions_of(
    inputs: Mapping[str, Columns], named: ScoreColumns, shapes: Shapes, classes: Classes, job: Job
) -> Questions:
    first, labels = inputs["first"], inputs.get("labels")
    has_labels = bool(labels) and "ids" not in inputs and job.command != "fit"
    has_numbers = has_labels and not classes.ids
    is_settled = job.labels_are in ("names", "positions") or named.go_by_numbers
    is_said = -1 in job.ignore_label or job.labels_are == "names"
    return Questions(
        scores=first.name,
        columns=first.keys,
        labels=Terms(labels.name if labels else "", job.spelling),
        if_unproven=None if _is_counted(inputs, shapes, classes) else first.if_unproven,
        can_tell=has_numbers and not classes.matrix,
        numbers=named.numbers if has_numbers and not is_settled else (),
        may_be_signs=has_labels and shapes.scores[-1] in (None, 2) and not is_said,
    )


def _label_rules(labels: Columns, job: Job) -> LabelRules:
    is_one_column = len(labels.columns) == 1 and labels.dtype.kind in "iu"
    noted = labels.file.class_label_names(labels.columns[0]) if is_one_column else []
    says_more = noted != list(map(str, range(len(noted)))) and job.labels_are != "positions"
    return LabelRules(
        terms=Terms(labels.name, job.spelling),
        are=job.labels_are,
        ignored=job.ignore_label,
        has_class_label=bool(noted),
        class_label=tuple(noted) if says_more else (),
    )


def _check_numerals(names: Sequence[Label], rules: LabelRules) -> None:
    """An export of a ClassLabel has its integers. If its names are numbers too, then plain
    integers, in the labels or in a head, may be either."""
    option, shown = rules.terms.spelling.option, list(map(str, names))
    if not rules.are and any(whole_number(name) not in (None, at) for at, name in enumerate(shown)):
        raise MepError(
            f"{rules.terms.name}: cannot tell whether the labels are the integers of a ClassLabel "
            f"or its names, {listed(shown)}. Add {option('labels_are', 'positions')} or "
            f"{option('labels_are', 'names')}."
        )


def _has_names_of(
    rules: LabelRules, ids: ClassIds | None, are_ids: bool, head: HeadNotes | None
) -> bool:
    """Whether the classes go by the names of the labels' ClassLabel."""
    known = ids and KnownClasses(ids, LabelReader(rules))
    if known and known.are_numbers and head and head.classes and head.class_label is False:
        _check_numerals(rules.class_label, rules)
        return rules.are == "names"
    # Columns may be named in any way, so there all the names have to fit.
    return bool(known and (known.has_any if are_ids else known.has_all)(rules.class_label))


def _label_meaning(
    inputs: Mapping[str, Columns], named: ScoreColumns, classes: Classes, sources: Sources
) -> LabelMeaning:
    first, labels, job, option = (
        inputs["first"],
        inputs["labels"],
        sources.job,
        sources.job.spelling.option,
    )
    rules, by_number, by_name = _label_rules(labels, job), classes.ids, classes.ids
    if not by_number and named.go_by_numbers and named.numbers != list(range(len(named.numbers))):
        by_number = ClassIds(first.name, np.array(named.numbers))
    if not by_name and named.names and not first.is_joined:
        by_name = ClassIds(first.name, np.array(named.names, object))
    if job.labels_are == "positions":
        by_number = by_name = None
    head, are_numbers = sources.head, labels.dtype.kind not in "OUS"
    if rules.class_label:
        if job.command != "fit" and not _has_names_of(rules, by_name, bool(classes.ids), head):
            rules = replace(rules, class_label=())
    elif (
        head
        and head.class_label
        and head.classes
        and isinstance(head.classes[0], str)
        and are_numbers
    ):
        _check_numerals(head.classes, rules)
        by_number = by_number if job.labels_are == "names" else None
    has_names = classes.ids or named.numbers or rules.class_label or labels.dtype.kind in "OUS"
    if job.labels_are == "names" and not (has_names or job.command == "fit"):
        raise MepError(
            f"{labels.name}: holds numbers, and no columns are numbered, so they are not names. "
            f"Leave out {option('labels_are')}."
        )
    if_unknown = "To add its class, fit the head again." if sources.head else ""
    if job.command == "repair":
        if_unknown = "A repair adds no class: fit the head again, with those rows."
    holds = f" The file has {listed(first.file.names)}." * first.file.has_header
    of_top_k = (
        f" If a row holds only some classes, as top-k logits do, give their ids to {option('ids')}."
    )
    return LabelMeaning(
        rules=rules,
        scores=first.name,
        by_number=by_number,
        by_name=by_name,
        are_ids=bool(classes.ids),
        are_booleans=labels.dtype == bool,
        column_numbers=dict(zip(named.numbers, named.names, strict=False)),
        other_ids=classes.own_ids,
        counts_unseen=bool(sources.head) and job.command == "stats",
        are_tags=bool(head and head.has_tags),
        if_unknown=if_unknown,
        if_out_of_range=f"If that label means none, give it to {option('ignore_label')}."
        f"{'' if sources.has_vectors else of_top_k}{holds}",
        may_have_ids=not sources.has_vectors,
    )


def _what_labels_are(meaning: LabelMeaning, labels: Columns, job: Job) -> str:
    noted = "the names of its ClassLabel, which are " if meaning.rules.class_label else ""
    are_words = bool(noted) or labels.dtype.kind in "OUSb"
    if job.command == "fit":
        return f"{noted}the classes" if noted else "each distinct one is a class"
    if ids := meaning.by_name if are_words else meaning.by_number:
        of_columns = "names of" if are_words else "numbers in the names of"
        return noted + (
            f"ids of the classes in {ids.name}"
            if meaning.are_ids
            else f"{of_columns} the score columns"
        )
    return "positions from 0"


def _fixed_places(typed: str, first: Columns, named: ScoreColumns, job: Job) -> FixedPlaces:
    option, said = job.spelling.option("positive_columns"), job.labels_are
    names, numbers = named.names, named.numbers
    by_name, positions = set(), set()
    for part in [typed] if typed in names else typed.split(","):
        number = int(part) if re.fullmatch(r"\s*[0-9]{1,9}\s*", part) else None
        if part in names and (number is None or said != "positions"):
            if not (said or named.go_by_numbers or number in (None, names.index(part))):
                raise names_or_positions(first.name, int(part), part, job.spelling)
            by_name.add(names.index(part))
        elif number in numbers and named.go_by_numbers:
            by_name.add(numbers.index(number))
        elif number is not None and said != "names":
            positions.add(number)
        elif matches := [i for i, name in enumerate(names) if fnmatchcase(name, part)]:
            by_name.update(matches)
        else:
            known = ", ".join(map(repr, names[:12])) or "here they are all in one"
            raise MepError(
                f"{option}: {part!r} is neither a position from 0 nor the name of a "
                f"score column ({known}). Name the scores as several columns, or give "
                "positions."
            )
    for number in sorted(positions) if not said and positions <= set(numbers) else ():
        if (at := numbers.index(number)) != number:
            raise names_or_positions(first.name, number, names[at], job.spelling)
    owners = sorted(by_name) if first.is_joined else []  # Their positions differ from row to row.
    every = sorted(positions if owners else positions | by_name)
    return FixedPlaces(np.array(every, np.int32), tuple(owners), first.name, option)


def _judging(
    way: FromQrels, inputs: Mapping[str, Columns], ids: ClassIds | None, sources: Sources
) -> Judging:
    job, documents = sources.job, ids or inputs.get("ids")
    if not (documents and sources.qrels):
        raise needs_ids(job.spelling)
    return Judging(
        qrels=sources.qrels,
        queries=(inputs.get("query_ids") or inputs["by"]).name,
        documents=documents.name,
        class_ids=ids,
        # `verify` judges targets that were made already.
        own_id=way.own_id or ("keep" if job.command == "verify" else None),
        is_whole=not sources.is_part,
        spelling=job.spelling,
    )


def marking_of(
    inputs: Mapping[str, Columns],
    named: ScoreColumns,
    shapes: Shapes,
    classes: Classes,
    sources: Sources,
) -> Marking:
    job = sources.job
    match job.positives:
        case FromMask():
            return Marking(f"the entries that are 1 in {inputs['mask'].name}", lambda _: Marker())
        case FromLabels() if "ids" in inputs:
            says = f"the labels of {inputs['labels'].name}: ids among {inputs['ids'].name}"
            return Marking(says, lambda _: Marker())
        case FromLabels():
            meaning, labels = _label_meaning(inputs, named, classes, sources), inputs["labels"]
            says = f"the labels of {labels.name}: {_what_labels_are(meaning, labels, job)}"
            return Marking(says, partial(LabelMarker, meaning), labels=meaning)
        case FromGroups():
            columns, own = classes.groups, inputs["groups"]
            assert columns
            path, ids = paths.real(own.file.reader.path), group_ids(own, job)
            start = columns.starts.get(path, 0) if columns.are_the_rows else None
            says = f"the columns that have their row's id in {own.name}"
            return Marking(
                says + ", but for its own" * columns.are_the_rows,
                lambda _: GroupMarker(columns, ids, start),
            )
        case FromQrels(min_grade=least) as way:
            judging = _judging(way, inputs, classes.ids, sources)
            says = f"the documents of grade {least} or more in {judging.qrels.name}"
            return Marking(says, lambda _: QrelsMarker(judging))
        case FromColumns(typed):
            places = _fixed_places(typed, inputs["first"], named, job)
            places.check(shapes.scores[-1])
            return Marking(f"the columns {typed} of each row", lambda _: PlaceMarker(places))
        case FromTop(top):
            return Marking(f"each row's own top {top}", lambda _: Marker(), top)
    return Marking("", lambda _: Marker())
