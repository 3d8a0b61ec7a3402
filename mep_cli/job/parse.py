"""From the options to a `Job`, for the command line and for `project_batch` alike."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from mep_cli.files import paths
from mep_cli.job.job import (
    LEARNERS,
    Command,
    FromColumns,
    FromGroups,
    FromLabels,
    FromMask,
    FromQrels,
    FromTop,
    Job,
    Layout,
    Positives,
    Source,
)
from mep_cli.job.options import (
    ComparedOptions,
    ExampleOptions,
    HeadOptions,
    NamingOptions,
    ProjectionOptions,
    RowOptions,
    given,
)
from mep_cli.rules.dtypes import dtype_named, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints, parse_delimiter
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.movement import Movement
from mep_cli.rules.operation import Operation
from mep_cli.rules.qrels import Qrels
from mep_cli.rules.spelling import FLAGS, KEYWORDS, Spelling
from mep_cli.rules.words import whole_number

_WAYS: dict[str, type[Positives]] = {
    "mask": FromMask,
    "labels": FromLabels,
    "groups": FromGroups,
    "qrels": FromQrels,
    "positive_columns": FromColumns,
    "top": FromTop,
}
# The ways that a command offers, if not all.
_USABLE = {"fit": ("mask", "labels"), "repair": ("mask", "labels"), "tune": ("qrels", "labels")}
_MULTIPLIED = {"predict": "the head", "tune": "the corpus"}  # What these cannot do without.
# An option means nothing without one of these.
_NEEDS = {
    "shift": "labels",
    "ignore_label": "labels ids groups",
    "bias": "dot",
    "no_bias": "dot",
    "scale": "dot cosine",
    "against_ids": "against",
    "against_dot": "dot",
    "against_bias": "against_dot",
}
# An option cannot go with any of these.
_EXCLUDES = {
    "groups": "ids by",
    "against": "label_scores",
    "query_ids": "by",
    "dot": "cosine ids by against",
    "cosine": "ids by against",
    "class_ids": "ids by",
    "no_bias": "bias against_bias",
    "shift": "by",
    "labels_are": "ids",
    "log_probs": "dot cosine levels bounds lower_is_better",
    "axis": "dot cosine by shift groups qrels",
    "sparse": "levels ids by",
    "negatives": "sparse levels ids by",
}
_NOT_OF_RUNS = {"by", "ids", "query_ids", "class_ids", "dot", "cosine"}


class InMemory(NamedTuple):
    """What a caller in Python gives in the place of files. Its sources are columns of a batch."""

    arrays: Mapping[str, np.ndarray]
    qrels: Qrels | None


def check_apart_options(named: Collection[str], spelling: Spelling) -> None:
    for name in (name for name in _EXCLUDES if name in named):
        for other in (other for other in _EXCLUDES[name].split() if other in named):
            option = spelling.option
            raise MepError(f"{option(name)} cannot go with {option(other)}. Leave one out.")


def _goes_with(name: str, other: str, spelling: Spelling) -> MepError:
    option = spelling.option
    return MepError(f"{option(name)} goes with {option(other)}. Add that, or leave it out.")


def needs_ids(spelling: Spelling) -> MepError:
    qrels, by, ids, queries, classes = map(
        spelling.option, ("qrels", "by", "ids", "query_ids", "class_ids")
    )
    return MepError(
        f"{qrels} needs the ids of the queries and of the documents, unless the scores are a TREC "
        f"run. For one document a line, add {by} and {ids}. For one query a row, add {queries} and "
        f"either {classes} or {ids}."
    )


def _check_together(named: Collection[str], command: Command, spelling: Spelling) -> None:
    if command in _MULTIPLIED and ("dot" in named) == ("cosine" in named):
        raise MepError(f"give {_MULTIPLIED[command]} to exactly one of --dot and --cosine.")
    ways = [way for way in _WAYS if way in named]
    if len(ways) != (command != "predict"):
        usable = _USABLE.get(command, _WAYS)
        *most, last = (
            spelling.option(w) for w in usable if not spelling.is_python or w != "groups"
        )
        raise MepError(f"name the positives with exactly one of {', '.join(most)} and {last}.")
    own = {part.name for way in ways for part in fields(_WAYS[way])}
    for way, kind in _WAYS.items():
        for part in (part.name for part in fields(kind) if part.name in {*named} - own):
            raise _goes_with(part, way, spelling)
    for name, needs in _NEEDS.items():
        if name in named and {*needs.split()}.isdisjoint(named):
            raise _goes_with(name, needs.split()[0], spelling)
    check_apart_options(named, spelling)
    if "qrels" in named and command == "tune" and {"query_ids", "class_ids"} - {*named}:
        raise MepError(
            "--qrels needs the ids of the queries and of the documents. Add --query-ids and "
            "--class-ids."
        )
    if "qrels" in named and {"by", "query_ids"}.isdisjoint(named):
        raise needs_ids(spelling)


def parse_source(argument: str, first: Source | None) -> Source:
    colons = [at for at, sign in enumerate(argument) if sign == ":"]
    splits = [
        (argument[:at], argument[at + 1 :] or None) for at in [len(argument), *reversed(colons)]
    ]
    for path, name in splits:
        if path == "-" or paths.exists(path):
            return Source(path, name)
        if not path and name:
            return Source(first.path if first else "-", name, is_beside=True)
    for path, name in splits:
        if paths.is_glob(path) and paths.has_match(path):
            return Source(path, name)
    if paths.is_glob(splits[-1][0]):
        raise MepError(f"{argument}: matches no file. Check the pattern.")
    raise MepError(f"{argument or repr('')}: no such file. Check the path.")


def _refuse_positions(naming: NamingOptions) -> None:
    """An option may have been given positions, as in `--labels 0`, where it takes a source."""
    for flag, argument in (("--mask", naming.mask), ("--labels", naming.labels)):
        if argument and re.fullmatch(r"\d+(,\d+)*", argument) and not paths.exists(argument):
            raise MepError(
                f"{flag} {argument}: no such file. If the positives are in the same place in "
                "every row, give their positions to --positive-columns."
            )


def _positives(
    naming: NamingOptions, source: Callable[[str], Source], qrels: Qrels | None
) -> Positives | None:
    def if_any(argument: str | None) -> Source | None:
        return None if argument is None else source(argument)

    if naming.mask is not None:
        return FromMask(source(naming.mask))
    if naming.labels is not None:
        return FromLabels(source(naming.labels), naming.labels_are, if_any(naming.label_scores))
    if naming.groups is not None:
        return FromGroups(source(naming.groups), if_any(naming.column_groups))
    if judged := qrels or if_any(naming.qrels):
        return FromQrels(judged, if_any(naming.query_ids), naming.min_grade, naming.own_id)
    if naming.positive_columns is not None:
        return FromColumns(naming.positive_columns, naming.labels_are)
    return None if naming.top is None else FromTop(naming.top)


def _ignored(labels: Iterable[str]) -> tuple[int | str, ...]:
    numbers = {label: whole_number(label) for label in labels}
    return tuple(sorted({label if n is None else n for label, n in numbers.items()}, key=str))


def _check_values(naming: NamingOptions, head: HeadOptions, spelling: Spelling) -> None:
    if naming.labels_are == "lists" and naming.labels is None:
        raise MepError(f"{spelling.option('labels_are', 'lists')} is for labels. Leave it out.")
    if head.scale is not None and not 0 < head.scale < math.inf:
        raise MepError(f"{spelling.option('scale')} is {head.scale}. Give a finite number above 0.")


def _check_files(job: Job) -> None:
    sources = job.sources
    if sum(source == Source("-") for source in sources.values()) > 1:
        raise MepError(
            "standard input is one stream, but - is given twice. Name its columns, as in "
            ":logits --labels :label, or pass the other with <(...)."
        )
    has_columns = sources.keys() & {"mask", "where", "ids", "scores", "against"}
    is_one_file = len({source.path for source in sources.values()}) == 1
    if job.hints.pair_by_position and is_one_file and not (has_columns or job.shares_hints):
        raise MepError("--pair-by-position is for two inputs, and there is one. Leave it out.")


def job_of(
    command: Command,
    first: str,
    hints: Hints,
    naming: NamingOptions = NamingOptions(),
    rows: RowOptions = RowOptions(),
    head: HeadOptions = HeadOptions(),
    compared: ComparedOptions = ComparedOptions(),
    in_memory: InMemory | None = None,
    examples: ExampleOptions = ExampleOptions(),
) -> Job:
    spelling, (arrays, qrels) = KEYWORDS if in_memory else FLAGS, in_memory or ({}, None)
    named = {*given(naming), *given(rows), *given(head), *given(compared), *arrays}
    named |= {"qrels"} if qrels else set()
    if is_run := naming.qrels is not None and named.isdisjoint(_NOT_OF_RUNS):
        rows, named = replace(rows, by=":query", ids=":document"), named | {"by", "ids"}
    _check_together(named, command, spelling)
    _check_values(naming, head, spelling)
    leader = Source("", first) if in_memory else parse_source(first, None)
    if not in_memory and command not in LEARNERS:
        _refuse_positions(naming)

    def source(argument: str) -> Source:
        return Source("", argument) if in_memory else parse_source(argument, leader)

    arguments = {"where": rows.where, "ids": rows.ids, "row_margins": rows.row_margins}
    arguments |= {"dot": head.dot, "cosine": head.cosine, "bias": head.bias}
    arguments |= {"class_ids": head.class_ids, **vars(compared), **vars(examples)}
    job = Job(
        command=command,
        first=leader,
        positives=_positives(naming, source, qrels),
        layout=Layout(
            by=None if rows.by is None else source(rows.by),
            axis=rows.axis,
            shift=rows.shift,
            lower_is_better=rows.lower_is_better,
            log_probs=rows.log_probs,
        ),
        others={use: source(each) for use, each in arguments.items() if each is not None},
        arrays=arrays,
        no_bias=head.no_bias,
        scale=head.scale,
        ignore_label=_ignored(naming.ignore_label or ()),
        hints=replace(hints, delimiter=parse_delimiter(hints.delimiter)),
        is_run=is_run,
        spelling=spelling,
    )
    if not in_memory:
        _check_files(job)
    return job


def check_margins(margins: Sequence[float], job: Job, dtype: str | None = None) -> None:
    if margins and job.has("row_margins"):
        one, each = map(job.spelling.option, ("margin", "row_margins"))
        raise MepError(f"give either {one} or {each}, and not both.")
    enforced_margin(margins, working_dtype(dtype_named(dtype or "float64")))


def operation_of(options: ProjectionOptions, job: Job) -> Operation:
    option = job.spelling.option
    if options.margin is None and not job.has("row_margins"):
        one, each = option("margin"), option("row_margins")
        raise MepError(f"give either the margin with {one}, or one for each row with {each}.")
    check_margins([] if options.margin is None else [options.margin], job, options.dtype)
    shortening = given(options) & {"sparse", "negatives"}
    for name in shortening if job.is_run else ():
        raise MepError(
            f"--{name} is not for a run. Leave it out, or add --query-ids and --class-ids."
        )
    check_apart_options({*given(options), *job.sources, *job.settings}, job.spelling)
    if job.has("class_ids") and not (
        shortening or isinstance(job.positives, FromLabels | FromQrels)
    ):
        ids, labels, sparse = map(option, ("class_ids", "labels", "sparse"))
        raise MepError(f"{ids} goes with {labels} or {sparse}. Add one, or leave it out.")
    return Operation(
        margin=options.margin,
        movement=Movement.of(options.move, options.bounds),
        norm=options.norm,
        levels=options.levels,
        sparse=options.sparse,
        negatives=options.negatives,
        dtype=options.dtype,
        keep_invalid=options.on_invalid == "keep",
    )
