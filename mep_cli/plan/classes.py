"""What there is one of for each class: its vector, its id and its group. All are read first."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import field, replace

import numpy as np

from mep_cli.files import paths
from mep_cli.files.columns import Columns, spare_axes
from mep_cli.files.file import File
from mep_cli.files.formats import FORMATS
from mep_cli.files.heads import HeadNotes
from mep_cli.files.roles import Role
from mep_cli.job.job import FromGroups, FromQrels, Job
from mep_cli.plan.feeds import read_alone, views_of_vectors
from mep_cli.plan.head import AS_FLOATS, scale_of, weight_scale_of
from mep_cli.plan.implied import find, ranges_of
from mep_cli.plan.opening import Files
from mep_cli.plan.order import in_order, matched
from mep_cli.plan.shared import compare_now, shared_columns
from mep_cli.plan.sources import Location, Sources
from mep_cli.plan.stacking import Stacking
from mep_cli.products.matrix import ClassMatrix, precision_for
from mep_cli.products.stack import Stack
from mep_cli.rows import values
from mep_cli.rows.class_ids import ClassIds, one_id_each
from mep_cli.rows.groups import GroupIds, Groups
from mep_cli.rows.inputs import USES
from mep_cli.rows.values import Lists, as_words
from mep_cli.rules.dtypes import FLOAT32
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.marks import Terms, show_shape
from mep_cli.rules.names import is_id_name
from mep_cli.rules.spelling import KEYWORDS


@frozen
class Classes:
    matrix: ClassMatrix | None = None
    against: ClassMatrix | None = None
    ids: ClassIds | None = None
    groups: Groups | None = None
    own_ids: Sequence[ClassIds] = ()  # Those beside the vectors.
    names: Mapping[str, str] = field(default_factory=dict)  # Of these inputs, by their uses.
    keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # The matrices' columns.
    stored_dtypes: Mapping[str, np.dtype] = field(default_factory=dict)  # Of the matrix and bias.
    has_integers: bool = False  # Whether the matrix was stored in 8 or 16 bits.
    is_unproven: bool = False  # Whether nothing shows that all its columns are dimensions.
    files: Sequence[File] = ()  # They are closed.


def group_ids(columns: Columns, job: Job) -> GroupIds:
    terms, are_cells = Terms(columns.name, job.spelling), FORMATS[columns.file.format].is_text
    return GroupIds(terms, columns.shape, are_cells, job.ignore_label)


def _matrix_of(
    name: str,
    vectors: np.ndarray | Stack,
    bias: tuple[str, np.ndarray] | None,
    sources: Sources,
    ids: ClassIds | None = None,
) -> ClassMatrix:
    """One vector is a classifier's, as in scikit-learn, unless it may be a corpus of one."""
    job, is_cosine = sources.job, sources.job.has("cosine")
    is_corpus = isinstance(job.positives, FromQrels | FromGroups) or job.command == "tune"
    is_corpus |= bool(ids and len(ids.ids) == 1)
    scale = (scale_of(sources) or 1) * job.layout.sign
    return ClassMatrix.of(name, vectors, is_cosine, bias, scale, not (is_cosine or is_corpus))


def _given_classes(sources: Sources, of_embeddings: np.dtype) -> Classes:
    """From a caller's `dot` or `cosine`, `bias` and `class_ids`. They are left as they are."""
    arrays, how, ids, matrix = sources.job.arrays, sources.job.hints.integers, None, None
    head = {f"{use}=": array for use, array in arrays.items() if use != "class_ids"}
    if "class_ids" in arrays:
        given = np.atleast_1d(arrays["class_ids"])
        ids = ClassIds.of("class_ids=", Lists(given.reshape(-1), np.ones(len(given), int)))
    has_integers = any(values.is_small_integer(array.dtype) for array in head.values())
    for name, array in head.items():
        values.decoded_dtype(array.dtype, name, how, KEYWORDS, are_vectors=name != "bias=")
        head[name] = values.decode(array, how)
    if head:
        precision = precision_for({"scores": of_embeddings} | {k: a.dtype for k, a in head.items()})
        name = "cosine=" if "cosine=" in head else "dot="
        bias = ("bias=", head["bias="].astype(precision)) if "bias=" in head else None
        matrix = _matrix_of(
            name, head[name].astype(precision, copy=name == "cosine="), bias, sources, ids
        )
    return Classes(matrix=matrix, ids=ids, has_integers=has_integers)


class _Reader:
    def __init__(self, sources: Sources, files: Files, scores: Columns, dtype: np.dtype) -> None:
        self.sources, self.job, self.files, self.scores = sources, sources.job, files, scores
        self.precision = precision_for({scores.name: dtype})
        self.names: dict[str, str] = {}  # For messages, by the use.
        self.keys: dict[str, tuple[str, ...]] = {}
        self.first_files: dict[str, File] = {}
        self.all_files: list[File] = []
        self.stored_dtypes: dict[str, np.dtype] = {}
        self.has_integers = self.is_unproven = False

    def _each(self, use: str, source: Location, role: Role) -> Generator[Columns, None, None]:
        """The columns in each of its files. Each is closed when the next is asked for."""
        others = (at for other, at in self.sources.by_use.items() if other != use and at.name)
        taken = {str(at.name) for at in others if source.path in (at.path, at.dataset)}
        taken -= {source.name, self.sources.first.name}
        keys = None
        for path in source.files:
            watch = paths.Watch([path])
            with self.files.opened(path, role) as file:
                columns = find(
                    file, Location("", source.name), "ids" if role == "list" else role, taken
                )
                columns = in_order(columns, use, self.sources)
                if keys not in (None, columns.keys) and len(columns.keys) > 1:
                    raise MepError(f"{columns.name}: earlier shards have other columns. List them.")
                of_dataset = ":".join(filter(None, [source.path, source.name]))
                self.names.setdefault(use, of_dataset if source.parts else columns.name)
                self.first_files.setdefault(use, file)
                keys = columns.keys
                yield columns
                if file.doubt and use not in ("all_groups", "column_groups"):
                    raise file.doubt
                self.all_files.append(file)
            watch.check()

    def _floats(self, use: str) -> Stack:
        sources, source, stacking = self.sources, self.sources[use], Stacking()
        stack, is_matrix = stacking.stack, not use.endswith("bias")
        for columns in self._each(use, source, USES[use].role):
            scale, how = None, self.job.hints.integers
            if is_matrix:
                is_beside = (
                    source.path == sources.first.dataset and source.name != sources.first.name
                )
                if is_beside and columns.is_array:
                    raise MepError(
                        f"{columns.name}: cannot tell whether it has some of the classes or all. "
                        f"If all, give {self.job.spelling.option(use)} this one file. "
                        "If some, save "
                        "those arrays to a folder of their own."
                    )
                columns = matched(self.scores, columns, use, sources)
                scale = weight_scale_of(columns, self.files)
                self.is_unproven |= bool(columns.if_unproven)
                self.keys.setdefault(use, columns.keys)
            self.has_integers |= values.is_small_integer(columns.dtype)
            if scale is not None or columns.dtype.name.startswith("float8"):
                dtype, how = FLOAT32 if columns.dtype.itemsize <= 2 else columns.dtype, None
            else:
                dtype = values.decoded_dtype(
                    columns.dtype, columns.name, how, self.job.spelling, is_matrix
                )
            self.stored_dtypes[use] = dtype if how in ("float16", "bfloat16") else columns.dtype
            self.precision = precision_for({"scores": self.precision, columns.name: dtype})
            start, stack.dtype = len(stack), self.precision
            stacking.add(
                columns,
                views_of_vectors(columns),
                how if values.is_small_integer(columns.dtype) else None,
            )
            if scale is not None:
                if len(scale) not in (1, len(stack) - start):
                    raise MepError(f"{columns.name}: has {len(scale):,} scales. {AS_FLOATS}")
                stack.scale(start, scale)
        return stack

    def matrix(self, use: str, of_bias: str) -> ClassMatrix:
        stacks = {each: self._floats(each) for each in (use, of_bias) if each in self.sources}
        for stack in stacks.values():
            stack.dtype = self.precision
        bias = (self.names[of_bias], stacks[of_bias][:]) if of_bias in stacks else None
        return _matrix_of(self.names[use], stacks[use], bias, self.sources)

    def against(self, first: ClassMatrix) -> ClassMatrix:
        """Without a bias of its own, it has that of the `first`."""
        other = self.matrix("against_dot", "against_bias")
        if other.vectors.shape != first.vectors.shape:
            raise MepError(
                f"{other.name}: has shape {show_shape(other.vectors.shape)}, but {first.name} has "
                f"{show_shape(first.vectors.shape)}. Give two forms of one head."
            )
        return other if other.bias is not None else replace(other, bias=first.bias)

    def _column(self, use: str, source: Location, role: Role) -> Iterator[tuple[Columns, Lists]]:
        first = 0
        for columns in self._each(use, source, role):
            for part in read_alone(columns):
                yield columns, Lists.of(part, columns.dtype, first_row=first)
                first += len(part)

    def _ids(self, use: str, source: Location, role: Role) -> np.ndarray:
        parts = [one_id_each(c.name, part) for c, part in self._column(use, source, role)]
        if len({part.dtype for part in parts}) != 1:
            parts = [np.empty(0, object), *map(as_words, parts)]
        return np.concatenate(parts)

    def class_ids(self, source: Location, count: int | None) -> ClassIds:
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
        for columns, part in self._column(use, self.sources[use], "keys"):
            starts.setdefault(paths.real(columns.file.reader.path), len(ids))
            ids += group_ids(columns, self.job).of(part)
        codes = {id_: code for code, id_ in enumerate(dict.fromkeys(ids))}
        codes.pop(None, None)
        numbers = np.array([codes.get(id_, -1) for id_ in ids], np.int32)
        return Groups(self.names[use], codes, numbers, starts, use == "all_groups")

    def own_ids(self, count: int) -> Iterator[ClassIds]:
        """The columns beside the vectors that have a whole number of its own for each class."""
        use, source = next(iter(self.sources.held.items()))
        file, sides = self.first_files[use], self.sources.by_use
        used = {
            s.name
            for k, s in sides.items()
            if k not in ("first", "labels") and s.path == source.path
        }
        with self.files.opened(file.reader.path, "keys") as file:
            names = [n for n in file.names if n not in used and spare_axes(file, n, count) == 1]
            names += ranges_of(file)
        for name in (name for name in names if name not in self._dimensions(use)):
            own = Location(source.path, name, parts=source.parts)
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
        whole = {s.path: s.files for k, s in self.sources.by_use.items() if k in self.first_files}
        if len(whole) < 2 or len(set(map(len, whole.values()))) > 1:
            return
        for group in zip(*whole.values(), strict=True):
            with ExitStack() as stack:
                opened = (self.files.opened(p, "keys") for p in group if paths.is_file(p))
                files = dict.fromkeys(map(stack.enter_context, opened), count)
                compare_now(list(shared_columns(files, (), self.job)))

    def classes(self) -> Classes:
        sources, said = self.sources, self.job.labels_are
        use, weight = next(iter(sources.held.items()), ("", None))
        matrix = self.matrix(use, "bias") if weight else None
        against = self.against(matrix) if matrix and "against_dot" in sources else None
        ids = _ids_of(sources.head, weight.path) if weight and said != "positions" else None
        if "class_ids" in sources:
            count = len(matrix.vectors) if matrix else self.scores.first_width()
            ids = self.class_ids(sources["class_ids"], count)
        groups = [self.groups(use) for use in ("all_groups", "column_groups") if use in sources]
        own_ids = []
        if matrix:
            self.check_pairs(len(matrix.vectors))
            if "labels" in sources and not (ids or said in ("names", "positions")):
                own_ids = list(self.own_ids(len(matrix.vectors)))
        return Classes(
            matrix=matrix,
            against=against,
            ids=ids,
            groups=next(iter(groups), None),
            own_ids=own_ids,
            names=self.names,
            keys=self.keys,
            stored_dtypes=self.stored_dtypes,
            has_integers=self.has_integers,
            is_unproven=self.is_unproven,
            files=self.all_files,
        )


def _state(source: Location) -> object:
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


def classes_of(sources: Sources, files: Files, scores: Columns, dtype: np.dtype) -> Classes:
    """Once for all the shards that a process does. `dtype` is that of the scores or embeddings."""
    if (job := sources.job).arrays:
        return _given_classes(sources, dtype)
    uses = (use for use in sources.by_use if USES[use].is_read_whole and use != "qrels")
    if not (whole := tuple((use, sources[use], _state(sources[use])) for use in uses)):
        return Classes()
    key = whole, job.hints, *job.settings.items(), *sources.by_use, scores.keys, dtype
    with _lock:
        if key not in _last:
            _last.clear()
            _last[key] = _Reader(sources, files, scores, dtype).classes()
        return _last[key]
