"""What the arguments that name inputs mean, and which of them go together."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from mep_cli.files import paths
from mep_cli.files.heads import HeadNotes
from mep_cli.files.roles import Role
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints, OwnId, parse_delimiter
from mep_cli.rules.qrels import Qrels
from mep_cli.rules.spelling import KEYWORDS, Spelling
from mep_cli.rules.words import whole_number

T = TypeVar("T")

WAYS = ("mask", "labels", "groups", "qrels", "positive_columns", "top")  # To name the positives.
LEARNERS = ("fit", "repair")
MARKING = (
    "positive_columns",
    "top",
    "shift",
    "labels_are",
    "label_lists",
    "own_id",
    "scale",
    "ignore_label",
    "min_grade",
    "lower_is_better",
    "log_probs",
    "axis",
)

# What a side input has a value for. "label" is one for each row, or several along one more axis.
# "pair" is a row's floor and ceiling. "line" is for tables that have one entry on each line.
Extent = Literal["entry", "row", "label", "pair", "line", "column", "class"]


class Side(NamedTuple):
    role: Role
    extent: Extent
    needs: tuple[str, ...] = ()  # The options without which it means nothing.
    excludes: tuple[str, ...] = ()

    @property
    def may_be_common(self) -> bool:
        """Whether it may be one row of values that serves all rows, and all shards."""
        return self.role == "mask" or self.extent in ("column", "class")


def side(role: Role, extent: Extent, needs: str = "", excludes: str = "") -> Any:
    described = Side(role, extent, tuple(needs.split()), tuple(excludes.split()))
    return field(default=None, metadata={"side": described})


@dataclass(frozen=True, kw_only=True)
class RowSides(Generic[T]):
    """The side inputs that have something for each row: sources at first, and then arrays.

    A field here is opened, paired with shards, checked against the scores, read in step with them
    and entered in the record. Its values arrive in the same field of each `Chunk`.
    """

    mask: T | None = side("mask", "entry")
    labels: T | None = side("labels", "label")
    groups: T | None = side("keys", "row", excludes="ids by")
    where: T | None = side("mask", "entry")
    ids: T | None = side("ids", "entry")
    label_scores: T | None = side("numbers", "label", needs="labels")
    row_margins: T | None = side("numbers", "row")
    against: T | None = side("scores", "entry", excludes="label_scores")
    against_ids: T | None = side("ids", "entry", needs="against")
    # These have no option: `verify` finds them in the file that it checks.
    targets: T | None = side("scores", "entry")
    target_ids: T | None = side("ids", "entry")
    levels: T | None = side("numbers", "pair")
    sparse_targets: T | None = side("numbers", "label")
    sparse_ids: T | None = side("ids", "label")


@dataclass(frozen=True)
class Source:
    """Where an input is: FILE or FILE:NAME."""

    path: str  # "-" is standard input.
    name: str | None = None
    dataset: str | None = field(default=None, compare=False)  # As typed, if this is a shard of one.
    # Of a dataset that is read whole: its files, and a digest of them.
    parts: tuple[str, ...] = ()
    state: str | None = None
    # Of a shard: the columns whose one value, an Arrow scalar, is in a log and not in its path.
    partition: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_dataset(self) -> bool:
        return self.path != "-" and (paths.is_folder(self.path) or paths.is_glob(self.path))

    @property
    def files(self) -> tuple[str, ...]:
        return self.parts or (self.path,)

    @property
    def is_listed(self) -> bool:
        return "," in (self.name or "")


@dataclass(frozen=True, kw_only=True)
class Sources(RowSides[Source]):
    """Where all of a command's inputs are, and how to read them."""

    first: Source  # The scores or, for `verify`, the targets.
    scores: Source | None = side("scores", "entry")  # For `verify`.
    by: Source | None = side("keys", "line")
    qrels: Source | None = side("qrels", "class")
    query_ids: Source | None = side("keys", "row", needs="qrels", excludes="by")
    column_groups: Source | None = side("keys", "column", needs="groups")
    all_groups: Source | None = side("keys", "class")  # The rows' own, if they are the classes too.
    dot: Source | None = side("scores", "class", excludes="cosine ids by against")
    cosine: Source | None = side("scores", "class", excludes="ids by against")
    bias: Source | None = side("numbers", "class", needs="dot")
    against_dot: Source | None = side("scores", "class", needs="dot")
    against_bias: Source | None = side("numbers", "class", needs="against_dot")
    class_ids: Source | None = side("ids", "class", excludes="ids by")

    positive_columns: str | None = None
    top: int | None = None
    shift: int | None = None
    labels_are: Literal["positions", "names"] | None = None
    label_lists: bool | None = None  # Whether a label such as "a,b" is several.
    ignore_label: tuple[int | str, ...] | None = None  # Beside -1 and -100.
    own_id: OwnId | None = None  # What to do with a document that has its query's id.
    scale: float | None = None  # What multiplies the scores of embeddings.
    no_bias: bool = False
    min_grade: int | None = None
    lower_is_better: bool | None = None  # If so, chunks hold the scores with the other sign.
    log_probs: bool | None = None  # If so, chunks hold the scores less what normalises the targets.
    axis: int | None = None  # That of the classes. Batches have it last.
    judged: Qrels | None = None  # What `qrels` has.
    hints: Hints = field(default_factory=Hints)
    shares_hints: bool = False  # Whether they may be meant for inputs that are not among these.
    are_vectors: bool = False  # Whether `first` has embeddings, though no class matrix is given.
    expects_run: bool = False  # Whether its columns were named as those of a TREC run.
    head: HeadNotes | None = None  # If `dot` has turned out to be a head file.
    has_read_head: bool = False
    spelling: Spelling = KEYWORDS
    # Of a shard: the side inputs that are one file for all shards, and the score columns about
    # which the labels of the whole dataset have left no doubt.
    common: tuple[str, ...] = ()
    settled_columns: tuple[str, ...] | None = None

    @property
    def sides(self) -> dict[str, Source]:
        return {name: source for name in SIDES if (source := getattr(self, name))}

    @property
    def all(self) -> dict[str, Source]:
        return {"first": self.first, **self.sides}

    @property
    def held(self) -> dict[str, Source]:
        """The class matrix and its bias."""
        return {k: source for k, source in self.sides.items() if k in ("dot", "cosine", "bias")}

    @property
    def whole(self) -> dict[str, Source]:
        """Those that are the same for all shards. A dataset of them is read as one table."""
        has_many_files = any(source.is_dataset for source in self.held.values())
        extents = ("class", "column") if has_many_files else ("class",)
        return {k: source for k, source in self.sides.items() if SIDES[k].extent in extents}

    @property
    def streamed(self) -> dict[str, Source]:
        whole = self.whole
        return {name: source for name, source in self.all.items() if name not in whole}

    @property
    def scored(self) -> Source:
        return self.scores or self.first

    @property
    def has_against(self) -> bool:
        return bool(self.against or self.against_dot)

    @property
    def paths(self) -> list[str]:
        return [source.path for source in self.all.values()]

    @property
    def marking(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in MARKING}

    @property
    def ways(self) -> list[str]:
        return [way for way in WAYS if getattr(self, way) is not None]

    def with_sides(self, sources: Mapping[str, Source | None]) -> "Sources":
        return replace(self, **dict[str, Any](sources))

    def moved(self, new_path: Callable[[str], str]) -> "Sources":
        def move(source: Source) -> Source:
            dataset, parts = source.dataset and new_path(source.dataset), source.parts
            path = new_path(source.path)
            return replace(source, path=path, dataset=dataset, parts=tuple(map(new_path, parts)))

        return self.with_sides({name: move(source) for name, source in self.all.items()})


SIDES: dict[str, Side] = {f.name: f.metadata["side"] for f in fields(Sources) if f.metadata}


def _not_one_way(spelling: Spelling) -> MepError:
    usable = ("mask", "labels") if spelling.command in LEARNERS else WAYS
    *ways, last = (spelling.option(way) for way in usable if spelling.command or way != "groups")
    return MepError(f"name the positives with exactly one of {', '.join(ways)} and {last}.")


def needs_ids(spelling: Spelling) -> MepError:
    qrels, by, ids, queries, classes = map(
        spelling.option, ("qrels", "by", "ids", "query_ids", "class_ids")
    )
    return MepError(
        f"{qrels} needs the ids of the queries and of the documents, unless the scores are a TREC "
        f"run. For one document a line, add {by} and {ids}. For one query a row, add {queries} and "
        f"either {classes} or {ids}."
    )


def check_combination(given: Collection[str], spelling: Spelling) -> None:
    option = spelling.option
    if sum(way in given for way in WAYS) != (spelling.command != "predict"):
        raise _not_one_way(spelling)
    rules = {name: (described.needs, described.excludes) for name, described in SIDES.items()} | {
        "shift": (("labels",), ("by",)),
        "labels_are": (() if "positive_columns" in given else ("labels",), ("ids",)),
        "own_id": (("qrels",), ()),
        "no_bias": (("dot",), ("bias", "against_bias")),
        "scale": (() if "cosine" in given else ("dot",), ()),
        "ignore_label": (() if "ids" in given or "groups" in given else ("labels",), ()),
        "min_grade": (("qrels",), ()),
        "log_probs": ((), ("dot", "cosine", "levels", "bounds", "lower_is_better")),
        "axis": ((), ("dot", "cosine", "by", "shift", "groups", "qrels")),
        "sparse": ((), ("levels", "ids", "by") if spelling.command != "verify" else ()),
    }
    for name, (needs, excludes) in rules.items():
        for other in (other for other in needs if name in given and other not in given):
            raise MepError(f"{option(name)} goes with {option(other)}. Add that, or leave it out.")
        for other in (other for other in excludes if name in given and other in given):
            raise MepError(f"{option(name)} cannot go with {option(other)}. Leave one out.")
    if "qrels" in given and not {"by", "query_ids"} & set(given):
        raise needs_ids(spelling)
    only_writes = spelling.command in ("project", None)
    if "class_ids" in given and only_writes and not {"labels", "sparse", "qrels"} & set(given):
        ids, labels, sparse = map(option, ("class_ids", "labels", "sparse"))
        raise MepError(f"{ids} goes with {labels} or {sparse}. Add one, or leave it out.")


def parse_source(argument: str, first: Source | None) -> Source:
    colons = [at for at, sign in enumerate(argument) if sign == ":"]
    splits = [
        (argument[:at], argument[at + 1 :] or None) for at in [len(argument), *reversed(colons)]
    ]
    for path, name in splits:
        if path == "-" or paths.exists(path):
            return Source(path, name)
        if not path and name:
            return Source(first.path if first else "-", name)
    for path, name in splits:
        if paths.is_glob(path) and paths.has_match(path):
            return Source(path, name)
    if paths.is_glob(splits[-1][0]):
        raise MepError(f"{argument}: matches no file. Check the pattern.")
    raise MepError(f"{argument or repr('')}: no such file. Check the path.")


def _refuse_positions(spelling: Spelling) -> None:
    """An option may have been given positions, as in `--labels 0`, where it takes a source."""
    for name in ("mask", "labels") if spelling.command not in LEARNERS else ():
        typed = str(spelling.given.get(name))
        if re.fullmatch(r"\d+(,\d+)*", typed) and not paths.exists(typed):
            raise MepError(
                f"{spelling.option(name, typed)}: no such file. If the positives are in the same "
                "place in every row, give their positions to --positive-columns."
            )


def label_options(
    labels_are: str | None, ignored: Collection[int | str], spelling: Spelling
) -> dict[str, Any]:
    """The fields of `Sources` for those two options."""
    if labels_are == "lists" and "labels" not in spelling.given:
        raise MepError(f"{spelling.option('labels_are', 'lists')} is for labels. Leave it out.")
    numbers = (whole_number(each) if isinstance(each, str) else None for each in ignored)
    plain = {each if n is None else n for each, n in zip(ignored, numbers, strict=True)}
    return {
        "labels_are": None if labels_are == "lists" else labels_are,
        "label_lists": labels_are == "lists" or None,
        "ignore_label": tuple(sorted(plain, key=str)) or None,
    }


def parse_sources(first: str, typed: Mapping[str, Any], command: str) -> Sources:
    """`typed` has the options that were given, by their names in Python."""
    not_of_runs = {"by", "ids", "query_ids", "class_ids", "dot", "cosine"}
    is_run = "qrels" in typed and not typed.keys() & not_of_runs
    if is_run and "sparse" in typed:
        raise MepError(
            "--sparse is not for a run. Leave it out, or add --query-ids and --class-ids."
        )
    typed = {**typed, "by": ":query", "ids": ":document"} if is_run else typed
    spelling, given = Spelling(command, typed), typed
    check_combination(typed, spelling)
    leader = parse_source(first, None)
    _refuse_positions(spelling)
    hints: dict[str, Any] = {
        hint.name: given[hint.name] for hint in fields(Hints) if hint.name in given
    }
    hints["delimiter"] = parse_delimiter(hints.get("delimiter"))
    marking: dict[str, Any] = {name: given.get(name) for name in MARKING}
    marking |= label_options(given.get("labels_are"), given.get("ignore_label") or (), spelling)
    sources = Sources(
        first=leader,
        **marking,
        hints=Hints(**hints),
        spelling=spelling,
        are_vectors=command == "fit",
        no_bias="no_bias" in given,
    ).with_sides(
        {k: parse_source(v, leader) for k, v in given.items() if k in SIDES and k != "levels"}
    )
    if is_run:
        scored = {
            k: replace(s, name=s.name or "score")
            for k, s in sources.all.items()
            if k in ("first", "scores", "against")
        }
        sources = replace(sources.with_sides(scored), expects_run=True)
    if sum(source == Source("-") for source in sources.all.values()) > 1:
        raise MepError(
            "standard input is one stream, but - is given twice. Name its columns, as in "
            ":logits --labels :label, or pass the other with <(...)."
        )
    has_columns = any(SIDES[name].extent == "entry" for name in sources.sides)
    if sources.hints.pair_by_position and len(set(sources.paths)) == 1 and not has_columns:
        raise MepError("--pair-by-position is for two inputs, and there is one. Leave it out.")
    for source in sources.streamed.values():
        if source.is_dataset and not leader.is_dataset:
            raise MepError(f"{source.path}: is a dataset, but {first} is one file. Name one file.")
    return sources
