"""A command's open inputs, and all that their shapes can tell before a value is read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from mep_cli.files.columns import Columns, has, mapping_in, select
from mep_cli.files.file import BATCH_BYTES, File
from mep_cli.files.roles import Role
from mep_cli.files.typed import KEYS
from mep_cli.rows import advice, pairs, values
from mep_cli.rows.classes import Classes, given_classes, read_classes
from mep_cli.rows.head import with_columns_of_head, with_head
from mep_cli.rows.implied import PathColumn, can_find, find
from mep_cli.rows.keys import key_changes
from mep_cli.rows.opening import Files, check_hints_apply, is_read_whole, open_files
from mep_cli.rows.read import read_alone
from mep_cli.rows.sources import LEARNERS, SIDES, Extent, Sources, check_combination, needs_ids
from mep_cli.rules import marks
from mep_cli.rules.dtypes import target_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_classes
from mep_cli.rules.marks import Shape, Terms, show_shape
from mep_cli.rules.movement import Move
from mep_cli.rules.names import numbers_in
from mep_cli.rules.notes import Note
from mep_cli.rules.spelling import listed

RESULTS = ("targets", "levels", "sparse_targets")  # The uses that the first input of `verify` has.


def _role_of(use: str, sources: Sources, arrays: Mapping[str, np.ndarray]) -> Role:
    if use != "labels":
        return "scores" if use == "first" or use in RESULTS else SIDES[use].role
    classes = sources.head and sources.head.classes
    has_ids = sources.class_ids or classes or sources.are_vectors or "class_ids" in arrays
    if sources.ids:
        return "ids"
    if sources.label_lists or (has_ids and sources.labels_are == "names"):
        return "words"
    return "names" if has_ids else "labels"


def _is_array(columns: Columns) -> bool:
    return not (columns.file.is_table or isinstance(columns, PathColumn))


def _find_all(
    sources: Sources, files: Files, arrays: Mapping[str, np.ndarray]
) -> dict[str, Columns]:
    """Those with names are found first, so that one without is found among those that are left."""
    streamed = {use: source for use, source in sources.all.items() if not is_read_whole(use)}
    twins = {use: source.path for use, source in streamed.items() if use in ("first", *RESULTS)}
    found: dict[str, Columns] = {}
    for use, source in sorted(streamed.items(), key=lambda pair: pair[1].name in (None, "*")):
        # Results and their scores share their side inputs, whichever file those are read from.
        homes = {source.path, *(twins.values() if use in twins else ())}
        taken = {
            key
            for other, columns in found.items()
            if streamed[other].path in ({source.path} if other in twins else homes)
            for key in columns.keys
        }
        for other, whole in sources.sides.items():
            is_matrix = other in sources.held and files[source.path].is_table
            if is_read_whole(other) and whole.path == source.path and not is_matrix:
                taken |= {whole.name} if whole.name else set()
        found[use] = find(files[source.path], source, _role_of(use, sources, arrays), taken)
        pairs.put_in_order(found[use], source, sources)
    return {use: found[use] for use in streamed}


def with_mappings(sources: Sources, files: Files) -> Sources:
    """A mapping from ids to scores is a row with its ids."""
    for use in ("scores", "first"):
        source = sources.all.get(use)
        if source and source.name and (names := mapping_in(files[source.path], source.name)):
            if not sources.ids:
                check_combination(["ids", *sources.spelling.given], sources.spelling)
            ids = sources.ids or replace(source, name=names[0])
            sources = sources.with_sides({use: replace(source, name=names[1]), "ids": ids})
    if sources.label_scores and not sources.ids:
        own, ids_ = map(sources.spelling.option, ("label_scores", "ids"))
        raise MepError(f"{own} goes with {ids_}. Add that, or leave it out.")
    return sources


_ID_FIELDS = ("token", "token_id", "id")


def _with_against_ids(sources: Sources, files: Files) -> Sources:
    """Two runs list their entries in orders of their own, so the other's ids are needed too."""
    other, ids, option = sources.against, sources.ids, sources.spelling.option
    if not other:
        return sources
    file = files[other.path]
    if other.name and (names := mapping_in(file, other.name)):
        found = sources.against_ids or replace(other, name=names[0])
        sources = replace(sources, against=replace(other, name=names[1]), against_ids=found)
    if sources.against_ids and not ids:
        raise MepError(f"{file.name}: has ids, so the scores need theirs. Add {option('ids')}.")
    if sources.against_ids or sources.hints.pair_by_position:
        return sources
    struct, dot, _ = (other.name or "").rpartition(".")
    if not ids:
        for name in (f"{struct}.{field}" for field in _ID_FIELDS if dot):
            if has(file, name) and len(select(file, name, "ids").shape) > 1:
                raise MepError(
                    f"{file.name}: has {name!r} for each entry, so the entries may be in another "
                    f"order. Add {option('ids')} or, if both have the same entries in the same "
                    f"order, {option('pair_by_position')}."
                )
        return sources
    own = ids.name or ""
    for name in (f"{struct}{dot}{own.rpartition('.')[2]}", own) if own else ():
        if replace(other, name=name) != ids and has(file, name):
            return replace(sources, against_ids=replace(other, name=name))
    is_shared = other.path == ids.path and not any(own in n and own != n for n in file.names)
    if not is_shared or KEYS in own:
        raise MepError(
            f"{file.name}: the ids of {option('against')} are not found, and its entries may be in "
            f"another order. Name them with {option('against_ids')} or, if both have the same "
            f"ids in the same order, add {option('pair_by_position')}."
        )
    return sources


class Inputs:
    def __init__(
        self, sources: Sources, files: Files, arrays: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """`arrays` are what a caller in Python has given for the classes."""
        if sources.groups and not (sources.column_groups or sources.all_groups):
            sources = sources.with_sides({"all_groups": sources.groups})
        sources = _with_against_ids(with_mappings(sources, files), files)
        sources = with_columns_of_head(with_head(sources, files), files)
        self.sources, self.spelling, self.watch = sources, sources.spelling, files.watch
        own_hints = Hints() if sources.shares_hints else sources.hints
        # A wrong hint spoils all that follows.
        if not any(map(is_read_whole, sources.sides.keys() - {"qrels"})):
            check_hints_apply(own_hints, files.values(), bool(sources.qrels))
        self.sides = _find_all(sources, files, arrays or {})
        self.first = first = self.sides.pop("first")  # The scores, or the embeddings.
        self.beside: dict[str, Columns] = {}  # Arrays that are read in step, for a table to carry.
        self.axis = self._turn(sources.axis)
        self.is_long = bool(sources.by)  # Whether each line is one entry.
        has_matrix = sources.held or {"dot", "cosine"} & set(arrays or ())
        self.has_vectors = has_vectors = bool(has_matrix or sources.are_vectors)
        if has_vectors and self._has_one_row_a_line() and first.has_one_vector_a_line():
            first.unwrap()
        if len(first.shape) == 1 and first.file.is_table and not self.is_long:
            raise advice.on_single_numbers(first, self.spelling, has_vectors)
        self.dtype = self._float_dtype(first, has_vectors)  # Of the scores.
        self.of_classes: Classes = (
            given_classes(arrays, self.dtype, sources)
            if arrays
            else read_classes(sources, files, first, self.dtype)
        )
        check_hints_apply(own_hints, [*files.values(), *self.of_classes.files], bool(sources.qrels))
        self.matrix, self.class_ids = self.of_classes.matrix, self.of_classes.ids
        self.shape = self._shape_of_scores()  # As stored, whatever axes are taken together later.
        self._check_class_ids()
        self.dtypes = {
            use: self._float_dtype(columns, False)
            for use, columns in self.sides.items()
            if use in ("against", "label_scores", "targets")
        }
        self._check_integers_apply(own_hints)
        self.extents: dict[str, Extent] = {use: SIDES[use].extent for use in self.sides}
        if sources.against_ids and not self.is_long:  # Its rows have lengths of their own.
            self.extents |= {"against": "label", "against_ids": "label"}
        if sources.mask and self.spelling.command in LEARNERS:  # It is not as wide as embeddings.
            self.extents["mask"] = "label"
        self.common: set[str] = set()  # The masks that are one row for all.
        # How many of an array's axes make its lines. A line must have all of its rows' classes.
        self.axes = dict.fromkeys(self.all, int(self.axis == -1 or self.axis > -len(self.shape)))
        if sources.head:
            self.match_dimensions(sources.head.columns or ())
        if not has_vectors and any(map(pairs.names_classes, self.all.values())):
            self._match_columns()
        for use in {"mask", "where"} & self.sides.keys() if self.class_ids else ():
            self._match_classes(use)
        if not self.is_long:  # Those inputs are checked as they are read.
            self._give_one_row_an_axis()
            for use in self.sides:
                self._check_shape(use)
        others = (columns.file for use, columns in self.sides.items() if use not in self.common)
        if first.file.doubt and all(file.name == first.file.name for file in others):
            raise first.file.doubt

    @property
    def all(self) -> dict[str, Columns]:
        return {"first": self.first, **self.sides}

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.first.keys if pairs.names_classes(self.first) and not self.has_vectors else ()

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the columns of embeddings that have one for each dimension."""
        return self.first.keys if pairs.names_classes(self.first) else ()

    def match_dimensions(self, names: Sequence[str]) -> None:
        """Puts the columns of the embeddings in the order of those that a head was fitted on."""
        own = self.dimensions
        if len(own) != len(names) or own == tuple(names) or self.sources.hints.pair_by_position:
            return
        if order := pairs.order_by_name(names, own):
            self.first.reorder(order)
        elif not (numbers_in(own) and numbers_in(names)):
            other = next(name for name in names if name not in own)
            raise MepError(
                f"{self.first.name}: has no column {other!r}, which is one of the head's. Give "
                "the same columns or, if these stand for them in this order, add "
                f"{self.spelling.option('pair_by_position', True)}."
            )

    @property
    def class_numbers(self) -> list[int]:
        """The number in the name of each class, if they are numbered."""
        return [] if self.first.is_joined else numbers_in(self.class_names)

    @property
    def numbers_name_classes(self) -> bool:
        """Whether a label that is a number means the column with that number in its name."""
        if self.sources.labels_are:
            return self.sources.labels_are == "names"
        return bool(numbers := self.class_numbers) and sorted(numbers) == list(range(len(numbers)))

    @property
    def counts_positions(self) -> bool:
        labels, columns = self.sides.get("labels"), (self.sources.positive_columns or "").split(",")
        may_spell = self.sources.label_lists or (labels and labels.dtype.kind not in "OUS")
        are_numbers = labels and may_spell and not self.sources.ids
        return bool(are_numbers) or any(column.strip().isdecimal() for column in columns)

    @property
    def rows(self) -> int | None:
        leading = self.shape[:-1]
        return None if None in leading or self.is_long else math.prod(size or 0 for size in leading)

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys(columns.file for columns in self.all.values()))

    @property
    def notes(self) -> list[Note]:
        notes = [note for file in (*self.files, *self.of_classes.files) for note in file.notes]
        return [*notes, *(self.sources.judged.notes if self.sources.judged else ())]

    @property
    def is_on_disk(self) -> bool:
        """If so, no read can block for ever."""
        return not any(file.reader.can_stall for file in self.files)

    @property
    def is_small(self) -> bool:
        size = self.first.file.reader.size or BATCH_BYTES
        return self.is_on_disk and not self.matrix and size < BATCH_BYTES

    def terms(self, use: str) -> Terms:
        return Terms(self.sides[use].name, self.spelling)

    def places_labels(self, move: Move) -> bool:
        """Whether a label that is absent takes an entry's place."""
        sources = self.sources
        return bool(
            sources.ids and sources.labels and (sources.label_scores or move == "positives")
        )

    def shape_of(self, use: str) -> Shape:
        """With its lines as the first axis."""
        shape, axes = self.shape if use == "first" else self.sides[use].shape, self.axes[use]
        return shape if axes == 1 else (math.prod(n or 0 for n in shape[:axes]), *shape[axes:])

    def read_by_rows(self) -> None:
        """Instead of by lines, where all inputs are arrays, since `array[i]` may be huge."""
        streamed = {use: columns for use, columns in self.all.items() if use not in self.common}
        is_in_order = self.axis == -1 and not self.is_long
        if len(self.shape) > 2 and all(map(_is_array, streamed.values())) and is_in_order:
            self.axes |= dict.fromkeys(streamed, len(self.shape) - 1)

    def _has_one_row_a_line(self) -> bool:
        """Whether the other inputs say so. Results keep an axis of 1, unless those lack it."""
        ranks = {len(side.shape) for use, side in self.sides.items() if use != "where"}
        keeps_shape = self.spelling.command in ("project", "verify", None)
        is_free = max(ranks, default=0) < 3 and self.sources.shift is None
        return is_free and (1 in ranks or not keeps_shape)

    def _match_classes(self, use: str) -> None:
        """Puts the columns of a mask in the order of the classes that they name."""
        mask, ids = self.sides[use], self.class_ids
        assert ids
        if not pairs.names_classes(mask) or len(mask.keys) != len(ids.ids):
            return
        names = list(map(str, ids.at(slice(None)).tolist()))
        if order := pairs.order_by_name(names, mask.keys):
            mask.reorder(order)
        elif self.matrix and not (
            numbers_in(mask.keys)
            or numbers_in(names)
            or self.sources.sides[use].is_listed
            or self.sources.hints.pair_by_position
        ):
            raise MepError(
                f"{mask.name}: its columns are not named like the classes of {ids.name} "
                f"({listed(names)}). Rename them or, if they are in that order, add "
                f"{self.spelling.option('pair_by_position', True)}."
            )

    def _turn(self, axis: int | None) -> int:
        """Moves that axis to the end, in the inputs that have it. Returns it as a negative."""
        name, rank = self.first.name, len(self.first.shape)
        if axis is None or axis in (-1, rank - 1):
            return -1
        option = self.spelling.option("axis", axis)
        if not -rank <= axis < rank:
            raise MepError(f"{name}: has {rank} axes, so {option} is none of them. Count from 0.")
        if self.first.is_joined or (
            axis % rank == 0 and not all(map(_is_array, self.all.values()))
        ):
            raise MepError(
                f"{option} cannot run across the lines or the columns of a table. Give .npy files, "
                "or save the scores with their classes last."
            )
        for use, columns in self.all.items():
            if len(columns.shape) == rank and use != "levels" and not use.startswith("sparse_"):
                columns.turn(axis % rank - rank)
        return axis % rank - rank

    def _float_dtype(self, columns: Columns, are_vectors: bool) -> np.dtype:
        how, name = self.sources.hints.integers, columns.name
        dtype = values.decoded_dtype(columns.dtype, name, how, self.spelling, are_vectors)
        return target_dtype(dtype, name)

    def _check_integers_apply(self, hints: Hints) -> None:
        dtypes = (self.all[use].dtype for use in ("first", *self.dtypes))
        has_any = self.of_classes.has_integers or any(map(values.is_small_integer, dtypes))
        if hints.integers and not has_any:
            raise MepError(
                f"{self.spelling.option('integers')} is for scores and vectors of 8 or 16 bits, "
                "and no input has those. Leave it out."
            )

    def _check_class_ids(self) -> None:
        ids, matrix = self.class_ids, self.matrix
        if self.sources.judged and not (ids or self.sources.ids):
            raise needs_ids(self.spelling)
        if ids and matrix and (lacking := len(matrix.vectors) - len(ids.ids)):
            files = [file for file in self.of_classes.files if ids.name.startswith(file.name)][-1:]
            hints = (f.if_too_few_lines if lacking > 0 else f.if_too_many_lines for f in files)
            raise MepError(
                f"{ids.name}: has {len(ids.ids):,} entries, but {matrix.name} has "
                f"{len(matrix.vectors):,} classes. Give one id for each class.{''.join(hints)}"
            )

    def _shape_of_scores(self) -> Shape:
        name, shape = self.first.name, self.first.shape
        if not shape:
            raise MepError(f"{name}: is a single number. Scores need an axis of classes.")
        if self.matrix:
            is_packed = self.sources.hints.integers == "bits" and self.first.dtype.itemsize == 1
            width = shape[-1] and shape[-1] * (8 if is_packed else 1)
            if width not in (None, self.matrix.vectors.shape[1]):
                raise self.matrix.other_width(f"{name}: its vectors have", width)
            self.dtype, shape = self.matrix.vectors.dtype, (*shape[:-1], len(self.matrix.vectors))
        if self.is_long:
            return shape
        if self.sources.shift is not None and len(shape) == 1:
            raise MepError(f"{name}: is one row, so it has no positions to shift labels along.")
        check_classes(shape[-1] or 0, name)
        if shape[-1] == 0 and 0 not in shape[:-1]:
            raise MepError(f"{name}: its rows are empty. Rows run along the last axis.")
        if shape[-1] == 1 and 0 not in shape and not (self.has_vectors or self.first.is_joined):
            raise MepError(f"{name}: each row has one score. {advice.TWO_CLASSES}")
        return shape

    def _match_columns(self) -> None:
        sources = self.sources
        for use, other in self.sides.items():
            fits = marks.shapes_agree(other.shape, self.shape[-len(other.shape) :])
            if self.extents[use] == "entry" and fits:
                pairs.match_columns(self.first, other, sources.sides[use], sources)
        if self.counts_positions and not self.class_ids:
            overrule = self.spelling.option("labels_are", "positions")
            pairs.check_order(self.first, sources.first, sources, overrule)

    def _give_one_row_an_axis(self) -> None:
        """A 1-D array of scores is one row. A table holds that as one line, with an axis more."""
        is_flat, may_be_one_row = len(self.shape) == 1, self.shape[:-1] in ((1,), (None,))
        if is_flat:
            self.axes["first"] = 0
        elif self.axis != -1 or not may_be_one_row:
            return
        for use, columns in self.sides.items():
            has_entries = self.extents[use] in ("entry", "pair") or use.startswith("sparse_")
            rank = len(columns.shape)
            lacks_it = rank <= 1 if is_flat else rank == has_entries and SIDES[use].role != "mask"
            if lacks_it and _is_array(columns) and use != "groups":
                self.axes[use] = 0

    def _check_mask_shape(self, use: str) -> None:
        own, scores = self.shape_of(use), self.shape_of("first")
        may_be_common, serves_all = not self.sides[use].file.is_table, use in self.sources.common
        if serves_all and set(own[:-1]) - {1}:
            raise MepError(
                f"{self.sides[use].name}: one mask for all shards must be one row. "
                "Otherwise give a folder with a file for each shard."
            )
        if (
            use == "where"
            and not serves_all
            and marks.is_one_value_a_row(own, scores, may_be_common)
        ):
            self.extents[use] = "row"
        elif marks.is_one_row_for_all(own, scores, self.terms(use), may_be_common):
            self.common.add(use)

    def _check_groups_shape(self) -> None:
        shape, groups = self.shape_of("first"), self.of_classes.groups
        if len(shape) != 2 or len(self.shape) != 2:
            raise MepError(
                f"--groups needs a matrix, but the scores have shape {show_shape(self.shape)}."
            )
        is_square = self.sources.all_groups == self.sources.groups
        for size, what in zip(shape[::-1], ["columns", *["rows"] * is_square], strict=False):
            if groups and size not in (None, len(groups.columns)):
                raise advice.on_count_of_groups(
                    groups.name, len(groups.columns), f"{size:,} {what}", self.sources
                )

    def _check_shape(self, use: str) -> None:
        name, own, scores = self.sides[use].name, self.shape_of(use), self.shape_of("first")
        if SIDES[use].role == "mask" and self.extents[use] != "label":
            return self._check_mask_shape(use)
        if use == "groups":
            return self._check_groups_shape()
        if SIDES[use].role in ("scores", "numbers"):
            target_dtype(self.sides[use].dtype, name)
        if use == "labels" and self.sides[use].role == "labels":
            marks.has_label_axis(own, scores, self.terms(use))
            return None
        leading = scores[:-1]
        fitting: dict[Extent, list[Shape]] = {
            "entry": [scores],
            "row": [leading, (*leading, 1)],
            "label": [leading, (*leading, None)],
            "pair": [(*leading, 2)],
        }
        if not any(marks.shapes_agree(own, fit) for fit in fitting[self.extents[use]]):
            fix = f"It needs shape {show_shape(fitting[self.extents[use]][0])}."
            if use == "targets":
                fix = (
                    "Give the scores that they were projected from, and any --dot, --cosine, "
                    "--sparse or --levels that project had."
                )
            raise MepError(
                f"{name}: shape {show_shape(own)} does not fit scores of shape "
                f"{show_shape(scores)}. {fix}"
            )
        return None


@contextmanager
def open_inputs(sources: Sources) -> Iterator[Inputs]:
    with open_files(sources) as files:
        yield Inputs(sources, files)


def beside_the_scores(sources: Sources, files: Files) -> Sources:
    """Targets must not vouch for themselves, so a :NAME is beside the scores if they have it."""
    scores, moved = sources.scored, {}
    for use, source in sources.sides.items():
        name = source.name
        if name and sources.spelling.given.get(use) == f":{name}" and not source.parts:
            is_there = can_find(files[scores.path], scores, name)
            moved[use] = replace(scores, name=name) if is_there else source
    return sources.with_sides(moved)


def read_keys(sources: Sources) -> Iterator[np.ndarray]:
    """The key of each row of `by`. Those that are null or lists are left for the run to refuse."""
    with open_files(sources) as files:
        by = beside_the_scores(sources, files).sides["by"]
        names = (source.name or "" for source in sources.all.values() if source.path == by.path)
        columns = find(files[by.path], by, "keys", ",".join(names).split(","))
        if isinstance(columns, PathColumn):
            yield from [columns.value.reshape(1)] * columns.file.has_lines()
            return
        for part in read_alone(columns):
            given = values.Lists.of(part, columns.dtype)
            keys = given.values if given.missing is None else given.values[~given.missing]
            if len(keys) and given.width == 1:
                keys = keys[np.append(0, key_changes(keys))]
                yield keys[keys == keys]
