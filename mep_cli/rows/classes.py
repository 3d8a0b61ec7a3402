"""What there is one of for each class: its vector, its id and its group. All are read first."""

import math
import re
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mep_cli.files import paths
from mep_cli.files.columns import Columns, select, spare_axes
from mep_cli.files.file import File
from mep_cli.files.formats import FORMATS
from mep_cli.files.heads import HeadNotes
from mep_cli.files.roles import Role
from mep_cli.rows import pairs, values
from mep_cli.rows.class_ids import ClassIds, one_id_each
from mep_cli.rows.embeddings import ClassMatrix, precision_for
from mep_cli.rows.head import AS_FLOATS
from mep_cli.rows.implied import find, ranges_of
from mep_cli.rows.keys import plain_key
from mep_cli.rows.opening import Files, is_read_whole
from mep_cli.rows.read import read, read_alone
from mep_cli.rows.sources import SIDES, Source, Sources
from mep_cli.rows.stack import Stack
from mep_cli.rows.values import Lists, as_floats, as_words
from mep_cli.rules.dtypes import FLOAT32, FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Terms, show_shape
from mep_cli.rules.names import is_id_name
from mep_cli.rules.spelling import KEYWORDS
from mep_cli.rules.words import NULLS


def groups_in(given: Lists, columns: Columns, sources: Sources) -> list[int | str | None]:
    """Ids that are equal however they were stored. None matches nothing."""
    if given.width not in (1, None) or len(given.values) != len(given):
        raise MepError(
            f"{columns.name}: shape {show_shape(columns.shape)} is not one id for each row or "
            "column. Give a flat array; a matrix of pairs goes to --mask."
        )
    terms = Terms(columns.name, sources.spelling)
    given = given if given.values.dtype == bool else values.as_integers(given, terms)
    none: set[object] = {*values.NO_LABELS, *(sources.ignore_label or ()), None, ""}
    ids = [None if id_ is None else plain_key(id_) for id_ in given.values.tolist()]
    if FORMATS[columns.file.format].is_text:
        none |= {id_ for id_ in ids if str(id_).lower() in NULLS}
    elif given.values.dtype.kind in "OUS":  # Here "1.0" was meant as a string.
        words = as_words(given.values).tolist()
        ids = [id_ if str(id_) == word else word for id_, word in zip(ids, words, strict=True)]
    for at in () if given.missing is None else np.flatnonzero(given.missing).tolist():
        ids[at] = None
    for at, id_ in enumerate(ids):
        if isinstance(id_, int) and id_ < 0 and id_ not in none:
            raise values.below_zero(id_, given.row_of(at), terms)
    return [None if id_ in none else id_ for id_ in ids]


@dataclass
class Groups:
    """Those of the columns of a similarity matrix."""

    name: str
    codes: dict[int | str | None, int]  # A number for each id.
    columns: np.ndarray  # The code of each column, or -1.
    starts: dict[str, int]  # The first column of each of its files, by the real path.

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.columns)

    @cached_property
    def largest(self) -> int:
        return int(np.bincount(self.columns + 1)[1:].max(initial=0))

    def members(self, codes: np.ndarray) -> Lists:
        """The columns that have each of those codes."""
        first, last = (
            np.searchsorted(self.columns, c, sorter=self._order) for c in (codes, codes + 1)
        )
        members = [self._order[start:stop] for start, stop in zip(first, last, strict=True)]
        return Lists(np.concatenate(members), last - first)


@dataclass
class Classes:
    matrix: ClassMatrix | None = None
    against: ClassMatrix | None = None
    ids: ClassIds | None = None
    groups: Groups | None = None
    own_ids: list[ClassIds] = field(default_factory=list)  # Those beside the vectors.
    stored_dtypes: dict[str, np.dtype] = field(default_factory=dict)  # Of the matrix and the bias.
    has_integers: bool = False  # Whether the matrix was stored in 8 or 16 bits.
    is_unproven: bool = False  # Whether nothing shows that all its columns are dimensions.
    files: list[File] = field(default_factory=list)  # They are closed.


def _may_be_binary(sources: Sources, ids: ClassIds | None = None) -> bool:
    """Whether one vector is a classifier's, as in scikit-learn, and not a corpus of one."""
    return not (sources.judged or sources.groups or (ids and len(ids.ids) == 1))


def given_classes(
    arrays: Mapping[str, np.ndarray], of_embeddings: np.dtype, sources: Sources
) -> Classes:
    """From a caller's `dot` or `cosine`, `bias` and `class_ids`. They are left as they are."""
    classes, head = Classes(), {f"{k}=": v for k, v in arrays.items() if k != "class_ids"}
    how, sign = sources.hints.integers, -1 if sources.lower_is_better else 1
    if "class_ids" in arrays:
        ids = np.atleast_1d(arrays["class_ids"])
        classes.ids = ClassIds.of("class_ids=", Lists(ids.reshape(-1), np.ones(len(ids), int)))
    for name, array in head.items():
        values.decoded_dtype(array.dtype, name, how, KEYWORDS, are_vectors=name != "bias=")
        classes.has_integers |= values.is_small_integer(array.dtype)
        head[name] = values.decode(array, how)
    if head:
        precision = precision_for({"scores": of_embeddings} | {k: a.dtype for k, a in head.items()})
        name, is_cosine = "cosine=" if "cosine=" in head else "dot=", "cosine=" in head
        bias = ("bias=", sign * head["bias="].astype(precision)) if "bias=" in head else None
        vectors = head[name].astype(precision, copy=is_cosine)
        is_binary = not is_cosine and _may_be_binary(sources, classes.ids)
        classes.matrix = ClassMatrix.of(name, vectors, is_cosine, bias, sources.scale, is_binary)
    return classes


def _all_floats(columns: Columns) -> np.ndarray:
    parts = (
        Lists.of(part, columns.dtype) for part in read_alone(columns, min(1, len(columns.shape)))
    )
    return np.concatenate([[], *(as_floats(part, FLOAT64).values for part in parts)])


def _scale_of(weight: Columns, files: Files) -> np.ndarray | None:
    """What a checkpoint keeps beside a quantised weight: one factor, or one for each class."""
    if (
        not (weight.dtype.kind in "iu" or weight.dtype.name.startswith("float8"))
        or len(weight.keys) != 1
    ):
        return None
    names, (key,), path = weight.file.names, weight.keys, weight.file.reader.path

    def numbers(name: str) -> tuple[Columns, np.ndarray]:
        with files.opened(path, "numbers") as file:
            return (columns := select(file, name, "numbers")), _all_floats(columns)

    module, own = re.escape(key[: key.rfind(".") + 1]), f"{key}_scale"
    of_a_code = re.compile(
        rf"{module}(?!input_|output_)(weight\.)?[^.]*(scale|zero|offset|SCB)[^.]*"
    )
    for name in filter(of_a_code.fullmatch, names):
        is_a_weights = name == key or (name.endswith("_scale") and name[:-6] in names)
        if not (is_a_weights or ("zero" in name and not numbers(name)[1].any())):
            problem = f"{weight.name}: is quantised with {name!r}, which mep cannot apply."
            raise MepError(f"{problem} {AS_FLOATS}")
    if own not in names:
        return None
    scale, factors = numbers(own)
    if len(factors) != 1 and (
        scale.shape[0] == 1 or math.prod(n or 1 for n in scale.shape[1:]) > 1
    ):
        raise MepError(
            f"{scale.name}: has shape {show_shape(scale.shape)}, which is neither one number nor "
            f"one for each class. {AS_FLOATS}"
        )
    return factors


class _Reader:
    def __init__(self, sources: Sources, files: Files, scores: Columns, dtype: np.dtype) -> None:
        self.sources, self.files, self.scores, self.classes = sources, files, scores, Classes()
        self.precision = precision_for({scores.name: dtype})
        self.names: dict[str, str] = {}  # For messages, by the use.
        self.first_files: dict[str, File] = {}

    def _each(self, use: str, source: Source, role: Role) -> Generator[Columns, None, None]:
        """The columns in each of its files. Each is closed when the next is asked for."""
        others = (s for s in self.sources.sides.values() if s is not source and s.name)
        taken = {str(s.name) for s in others if source.path in (s.path, s.dataset)} - {source.name}
        keys = None
        for path in source.files:
            watch = paths.Watch([path])
            with self.files.opened(path, role) as file:
                left = taken - {self.sources.first.name}
                columns = find(
                    file, Source("", source.name), "ids" if role == "list" else role, left
                )
                pairs.put_in_order(columns, source, self.sources)
                if keys not in (None, columns.keys) and len(columns.keys) > 1:
                    raise MepError(f"{columns.name}: earlier shards have other columns. List them.")
                of_dataset = ":".join(filter(None, [source.path, source.name]))
                self.names.setdefault(use, of_dataset if source.parts else columns.name)
                self.first_files.setdefault(use, file)
                keys = columns.keys
                yield columns
                if file.doubt and use not in ("all_groups", "column_groups"):
                    raise file.doubt
                self.classes.files.append(file)
            watch.check()

    def _floats(self, use: str) -> Stack:
        sources, source, stack = self.sources, self.sources.sides[use], Stack()
        for columns in self._each(use, source, SIDES[use].role):
            scale, how = None, sources.hints.integers
            if not use.endswith("bias"):
                is_beside = (
                    source.path == sources.first.dataset and source.name != sources.first.name
                )
                if is_beside and not columns.file.is_table:
                    raise MepError(
                        f"{columns.name}: cannot tell whether it has some of the classes or all. "
                        f"If all, give {sources.spelling.option(use)} this one file. If some, save "
                        "those arrays to a folder of their own."
                    )
                if columns.has_one_vector_a_line():
                    columns.unwrap()
                pairs.match_columns(self.scores, columns, source, sources)
                scale = _scale_of(columns, self.files)
                self.classes.is_unproven |= bool(columns.if_unproven)
            self.classes.has_integers |= values.is_small_integer(columns.dtype)
            if scale is not None or columns.dtype.name.startswith("float8"):
                dtype, how = FLOAT32 if columns.dtype.itemsize <= 2 else columns.dtype, None
            else:
                dtype = values.decoded_dtype(
                    columns.dtype, columns.name, how, sources.spelling, not use.endswith("bias")
                )
            is_coded = how in ("float16", "bfloat16")
            self.classes.stored_dtypes[use] = dtype if is_coded else columns.dtype
            self.precision = precision_for({"scores": self.precision, columns.name: dtype})
            start, stack.dtype = len(stack), self.precision
            stack.add(columns, how if values.is_small_integer(columns.dtype) else None)
            if scale is not None:
                if len(scale) not in (1, len(stack) - start):
                    raise MepError(f"{columns.name}: has {len(scale):,} scales. {AS_FLOATS}")
                stack.scale(start, scale)
        return stack

    def matrix(self, use: str, of_bias: str) -> ClassMatrix:
        stacks = {each: self._floats(each) for each in (use, of_bias) if each in self.sources.sides}
        for stack in stacks.values():
            stack.dtype = self.precision
        sign = -1 if self.sources.lower_is_better else 1
        bias = (self.names[of_bias], stacks[of_bias][:] * sign) if of_bias in stacks else None
        is_cosine, scale = use == "cosine", self.sources.scale
        is_binary = not is_cosine and _may_be_binary(self.sources)
        return ClassMatrix.of(self.names[use], stacks[use], is_cosine, bias, scale, is_binary)

    def against(self, first: ClassMatrix) -> ClassMatrix:
        """Without a bias of its own, it has that of the `first`."""
        other = self.matrix("against_dot", "against_bias")
        if other.vectors.shape != first.vectors.shape:
            raise MepError(
                f"{other.name}: has shape {show_shape(other.vectors.shape)}, but {first.name} has "
                f"{show_shape(first.vectors.shape)}. Give two forms of one head."
            )
        return other if other.bias is not None else replace(other, bias=first.bias)

    def _column(self, use: str, source: Source, role: Role) -> Iterator[tuple[Columns, Lists]]:
        first = 0
        for columns in self._each(use, source, role):
            for part in read_alone(columns, min(1, len(columns.shape))):
                yield columns, Lists.of(part, columns.dtype, first_row=first)
                first += len(part)

    def _ids(self, use: str, source: Source, role: Role) -> np.ndarray:
        parts = [one_id_each(c.name, part) for c, part in self._column(use, source, role)]
        if len({part.dtype for part in parts}) != 1:
            parts = [np.empty(0, object), *map(as_words, parts)]
        return np.concatenate(parts)

    def class_ids(self, source: Source, count: int | None) -> ClassIds:
        """A text with just as many lines as there are classes has no header and no cells."""
        ids = np.empty(0)
        if count and not (source.name or source.parts):
            with suppress(MepError):
                ids = self._ids("class_ids", source, "list")
        if len(ids) != count or is_id_name(str(ids[0])):
            self.names.pop("class_ids", None)
            ids = self._ids("class_ids", source, "ids")
        return ClassIds(self.names["class_ids"], ids).checked()

    def groups(self, use: str) -> Groups:
        ids: list[int | str | None] = []
        starts: dict[str, int] = {}
        for columns, part in self._column(use, self.sources.sides[use], "keys"):
            starts.setdefault(paths.real(columns.file.reader.path), len(ids))
            ids += groups_in(part, columns, self.sources)
        codes = {id_: code for code, id_ in enumerate(dict.fromkeys(ids))}
        codes.pop(None, None)
        numbers = np.array([codes.get(id_, -1) for id_ in ids], np.int32)
        return Groups(self.names[use], codes, numbers, starts)

    def own_ids(self, count: int) -> Iterator[ClassIds]:
        """The columns beside the vectors that have a whole number of its own for each class."""
        use, source = next(iter(self.sources.held.items()))
        file, sides = self.first_files[use], self.sources.sides
        used = {s.name for k, s in sides.items() if k != "labels" and s.path == source.path}
        with self.files.opened(file.reader.path, "keys") as file:
            names = [n for n in file.names if n not in used and spare_axes(file, n, count) == 1]
            names += ranges_of(file)
        for name in (name for name in names if name not in self._dimensions(use)):
            own = Source(source.path, name, parts=source.parts)
            with suppress(MepError, ValueError, OverflowError, StopIteration):
                with closing(self._each(name, own, "keys")) as each:  # Long texts are not all read.
                    columns = next(each)
                    int(Lists.of(next(read_alone(columns)), columns.dtype).values[0])
                ids = self._ids(name, own, "keys").astype(np.int64)
                yield ClassIds.of(f"{source.path}:{name}", Lists(ids, np.ones(len(ids), int)))

    def _dimensions(self, use: str) -> set[str]:
        file = self.first_files[use]
        return {file.names[column.place] for column, role in file.roles.items() if role == "scores"}

    def check_pairs(self, count: int) -> None:
        """The files of the vectors, the bias, the ids and the groups are paired by position too."""
        whole = {s.path: s.files for k, s in self.sources.sides.items() if k in self.first_files}
        if len(whole) < 2 or len(set(map(len, whole.values()))) > 1:
            return
        for group in zip(*whole.values(), strict=True):
            with ExitStack() as stack:
                opened = (self.files.opened(p, "keys") for p in group if paths.is_file(p))
                files = dict.fromkeys(map(stack.enter_context, opened), count)
                if shared := list(pairs.shared_columns(files, (), self.sources)):
                    for _ in pairs.compared(read(pairs.inputs_of(shared)), shared):
                        pass


def _state(source: Source) -> object:
    """A stream is never the same twice."""
    is_file = paths.is_file(source.path)
    return source.state or (paths.Identity.of(source.path) if is_file else object())


def _ids_of(head: HeadNotes | None, name: str) -> ClassIds | None:
    if not (head and head.classes):
        return None
    are_integers = isinstance(head.classes[0], int) and max(map(abs, head.classes)) < 2**63
    ids = np.array(head.classes, np.int64 if are_integers else object)
    return ClassIds.of(name, Lists(ids, np.ones(len(ids), int)))


_lock = threading.Lock()  # A Dask worker does several shards at once.
_last: dict[object, Classes] = {}


def read_classes(sources: Sources, files: Files, scores: Columns, dtype: np.dtype) -> Classes:
    """Once for all the shards that a process does. `dtype` is that of the scores or embeddings."""
    sides = {use: source for use, source in sources.sides.items() if use != "qrels"}
    whole = tuple((use, s, _state(s)) for use, s in sides.items() if is_read_whole(use))
    if not whole:
        return Classes()
    key = whole, sources.hints, *sources.marking.values(), *sources.sides, scores.keys, dtype
    with _lock:
        if key not in _last:
            _last.clear()
            reader = _Reader(sources, files, scores, dtype)
            classes = reader.classes
            if sources.held:
                classes.matrix = matrix = reader.matrix(next(iter(sources.held)), "bias")
                classes.against = reader.against(matrix) if sources.against_dot else None
            if sources.held and sources.labels_are != "positions":
                classes.ids = _ids_of(sources.head, next(iter(sources.held.values())).path)
            if sources.class_ids:
                count = len(classes.matrix.vectors) if classes.matrix else scores.first_width()
                classes.ids = reader.class_ids(sources.class_ids, count)
            for use in {"all_groups", "column_groups"} & sources.sides.keys():
                classes.groups = reader.groups(use)
            if classes.matrix:
                reader.check_pairs(count := len(classes.matrix.vectors))
                if sources.labels and not (classes.ids or sources.labels_are):
                    classes.own_ids = list(reader.own_ids(count))
            _last[key] = classes
        return _last[key]
