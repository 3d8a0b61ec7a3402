"""Finds the columns that a name means or, without a name, the only ones that can be meant."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from copy import copy
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain

import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.candidates import NUMBERS, every_number, find_candidates
from mep_cli.files.file import Column, File
from mep_cli.files.roles import LABEL_ROLES, Role
from mep_cli.files.tables import typed
from mep_cli.rules.errors import MepError, shortened
from mep_cli.rules.marks import Shape, shapes_agree
from mep_cli.rules.names import numbers_in
from mep_cli.rules.spelling import listed

# As PyTorch, NumPy and Julia print an array: tensor([1.0]), array([1.0]) and Float32[1.0].
_TYPED_LIST = re.compile(r"\s*[A-Za-z_][\w.:<>{} ]*\(?\[\s*[-+.0-9\[]")
# Several numbers in one string, as in (2.5, 3.5), {2.5,3.5} or 2.5 3.5.
_SEVERAL_NUMBERS = re.compile(r"[({\s]*([-+]?[0-9]*\.[0-9][-+.0-9eE]*[,;|\s]+)+[-+.0-9eE]+[,)}\s]*")
_MOST_LOOKS = 64  # Into the strings of the columns of one name. Thousands of them are classes.


def not_joinable(name: str) -> MepError:
    return MepError(
        f"{name}: these columns do not have the same number of rows on each line, so they cannot "
        "be joined. Name columns that differ in their innermost lists alone."
    )


def _joined_shape(shapes: Sequence[Shape], name: str) -> Shape:
    """Those with an axis less than the deepest hold single numbers."""
    deepest = max(shapes, key=len)
    rows = [shape if len(shape) == len(deepest) else (*shape, 1) for shape in shapes]
    if not all(shapes_agree(shape[:-1], deepest[:-1]) for shape in rows):
        raise not_joinable(name)
    widths = [shape[-1] for shape in rows]
    return (*deepest[:-1], None if None in widths else sum(filter(None, widths)))


class Columns:
    """One column or array, one column for each class, or columns of lists that make one row."""

    # Of columns that nobody named, and whose names do not show that they are all classes: the
    # error to raise if nothing else does, from a reason.
    if_unproven: Callable[[str], MepError] | None = None

    def __init__(self, file: File, columns: Sequence[Column], role: Role) -> None:
        self.file, self.columns, self.role = file, list(columns), role
        self.is_array = not file.is_table
        self.keys = tuple(map(file.name_of, columns)) if file.is_table or file.has_header else ()
        shown = self.keys if len(columns) <= 4 else (self.keys[0], "...", self.keys[-1])
        self.name = (
            f"{file.name}:{shortened(','.join(shown), 200)}" if file.has_header else file.name
        )
        may_be_joined = len(columns) > 1 and self._may_hold_lists()
        parts = [file.describe([column], role) for column in columns] if may_be_joined else []
        self.is_joined = any(len(shape) > 1 for _, shape in parts)
        if self.is_joined:
            dtypes, self.shapes = zip(*parts, strict=True)  # Those of each column.
            self.dtype = file.common_dtype(dtypes, role)
            self.shape = _joined_shape(self.shapes, self.name)
        else:
            self.dtype, self.shape = file.describe(columns, role)
            self.shapes = (self.shape if len(columns) == 1 else self.shape[:1],) * len(columns)
        # Columns that were left out since they start empty, and the error if one has a number.
        self.watched: dict[Column, Callable[[], MepError]] = {}

    def _may_hold_lists(self) -> bool:
        file, first = self.file, self.columns[:_MOST_LOOKS]
        kinds = {file.schema.field(column.place).type for column in self.columns}
        return (
            any(typed.storage_of(kind).num_fields for kind in kinds)
            or any(column.path for column in first)
            or any(file.first_string(column).lstrip().startswith("[") for column in first)
        )

    @property
    def places(self) -> list[int]:
        return sorted({column.place for column in (*self.columns, *self.watched)})

    def reordered(self, order: Sequence[int]) -> "Columns":
        """`order` has the old position of each of the `keys`."""
        other = copy(self)
        other.columns = [self.columns[old] for old in order]
        other.keys = tuple(self.keys[old] for old in order)
        other.shapes = tuple(self.shapes[old] for old in order)
        return other

    def first_lengths(self, depth: int) -> set[int]:
        """Of the lists at that depth, as far as the shape or the first lines show."""
        if (known := self.shape[depth]) is not None:
            return {known}
        if len(self.columns) > 1:
            return set()
        first = self.file.first_values(self.columns[0], self.role)
        if lists.depth_of(first.type) < depth:
            return set()
        return set(lists.lengths_of(lists.leaves_of(first, depth - 1)).tolist()) - {0}

    def first_width(self) -> int | None:
        """That of the first rows, if they have one."""
        widths = self.first_lengths(len(self.shape) - 1) if self.shape[1:] else set(self.shape)
        return widths.pop() if len(widths) == 1 else None

    def _decode(
        self, batch: pa.RecordBatch, held: Sequence[int], columns: Sequence[Column], role: Role
    ) -> pa.Array:
        own = batch.select([bisect_left(held, column.place) for column in columns])
        return self.file.decode(own, columns, role)

    def values(self, batch: pa.RecordBatch, held: Sequence[int]) -> pa.Array:
        """`held` has the places of the batch's columns. Those that are joined give a struct."""
        for column, error in self.watched.items():
            if _has_a_number(self._decode(batch, held, [column], "keys")):
                raise error()
        if self.is_joined:
            parts = [self._decode(batch, held, [column], self.role) for column in self.columns]
            return lists.as_struct(parts)
        return self._decode(batch, held, self.columns, self.role)


def _has_a_number(values: pa.Array) -> bool:
    if values.null_count == len(values):
        return False
    from mep_cli.files.text.cells import cell_kind

    return any(cell_kind(str(value)) in NUMBERS for value in set(values.to_pylist()))


def _spelled_out(file: File, name: str) -> Column | None:
    """What a name with dots stands for, whether its fields are there or not."""
    parts = name.split(".")
    for at in range(len(parts), 0, -1):
        for column in file.columns_by_name.get(".".join(parts[:at]), ()):
            return Column(column.place, tuple(parts[at:]))
    return None


def mapping_in(file: File, name: str) -> tuple[str, str] | None:
    """If that maps ids to numbers, or to objects that have the field which it ends with: the names
    of those ids and of those numbers."""
    if not (file.is_table and (column := _spelled_out(file, name))):
        return None
    place, path = column
    for at in range(len(path), max(len(path) - 2, -1), -1):
        values = Column(place, (*path[:at], typed.VALUES, *path[at:]))
        if typed.VALUES not in path and file.has_mapping(values):
            return file.name_of(Column(place, (*path[:at], typed.KEYS))), file.name_of(values)
    return None


def _matching(file: File, pattern: str) -> list[Column]:
    """An exact name wins over a glob, and a column over a field."""
    if (typed.KEYS in pattern or typed.VALUES in pattern) and (part := _spelled_out(file, pattern)):
        of_values = tuple(typed.VALUES if key == typed.KEYS else key for key in part.path)
        if typed.VALUES in of_values and file.has_mapping(part._replace(path=of_values), False):
            return [part]
    if exact := file.columns_by_name.get(pattern) or file.fields_by_name.get(pattern):
        if len(exact) > 1:
            raise MepError(f"{file.name}: two columns are called {pattern!r}. Rename one.")
        return exact
    matches = (Column(place) for place, name in enumerate(file.names) if fnmatchcase(name, pattern))
    return [column for column in matches if not file.is_index(column)] or [
        first for name, (first, *_) in file.fields_by_name.items() if fnmatchcase(name, pattern)
    ]


def _named(file: File, name: str) -> list[Column]:
    columns: list[Column] = []
    is_exact = name in file.columns_by_name or ("." in name and name in file.fields_by_name)
    for part in [name] if is_exact else name.split(","):
        if not (found := _matching(file, part)):
            hint = file.if_too_few_lines if file.doubt else ""
            hint = hint if file.has_header else file.if_too_many_lines
            known = listed([*filter(None, file.names), *file.fields_by_name])
            raise MepError(f"{file.name}: has no column {part!r}. It has {known}.{hint}")
        columns += found
    if len(set(columns)) < len(columns):
        raise MepError(f"{file.name}: {name!r} names a column twice. Name each once.")
    return columns


def has(file: File, name: str) -> bool:
    if not file.is_table:
        return file.has_header and name in file.names
    with suppress(MepError):
        return bool(_named(file, name))
    return False


def spare_axes(file: File, name: str, lines: int | None) -> int | None:
    """How many axes that has, if it holds integers or strings for each of the file's `lines`, and
    has no other use than to be compared."""
    column, *others = file.columns_by_name[name]
    if others or file.roles.get(column, "keys") != "keys":
        return None
    kind = file.kind(column)
    if file.is_table:
        leaf = typed.leaf_of(file.field_of(column).type)
        if file.format == "jsonl" and file.first_string(column).startswith(("{", "[")):
            return None  # Objects, and lists of words, pass for text.
        if not pa.types.is_integer(leaf):  # An index may be of any type, such as dates.
            return 1 if typed.is_text(leaf) and kind in ("int", "text", "index") else None
    elif kind not in ("int", "text"):
        return None
    with suppress(MepError):
        shape = file.describe([column], "keys")[1]
        return len(shape) if file.is_table or shape[:1] == (lines,) else None
    return None


def _called(role: Role) -> str:
    return "labels" if role in LABEL_ROLES else role


def _ask(file: File, role: Role, columns: Iterable[Column], why: str = "") -> MepError:
    """Those `columns` are what could be meant. Only the user knows which are."""
    names = listed([file.name_of(column) for column in sorted(set(columns))])
    how = "FILE:NAME"
    if file.is_table and role in ("scores", "mask"):
        how += ", or several as FILE:a,b,c or 'FILE:p_*'"
        how += ". 'FILE:*' takes all the columns of numbers" * (role == "scores")
    elif not file.has_header:
        how = "FILE:1, or several as FILE:0,1"
    what = _called(role)
    return MepError(
        f"{file.name}: cannot tell which of {names} are the {what}{why and ': '}{why}. Name them "
        f"after a colon, as {how}."
    )


def _refuse_typed_lists(file: File, columns: Iterable[Column]) -> None:
    for column in columns:
        cell, start = file.first_string(column), f"{file.name}: column {file.name_of(column)!r}"
        if _SEVERAL_NUMBERS.fullmatch(cell):
            raise MepError(
                f"{start} holds strings such as {cell[:60]!r}. Save them as lists, or write them "
                "as in '[2.5, 3.5]'."
            )
        if _TYPED_LIST.match(cell):
            raise MepError(
                f"{start} holds arrays as they are printed, such as {cell[:60]!r}, which may have "
                "lost digits. Save plain lists, as .tolist() gives them."
            )


def _nothing_for(file: File, role: Role) -> MepError:
    fields, names = file.fields_by_name, file.names[:12]
    fix = "Check the file, or convert the column."
    for place, name in enumerate(names):
        if file.kind(Column(place)) == "text" and (cell := file.first_string(Column(place))):
            fix = f"Column {name!r} holds strings such as {cell[:60]!r}. {fix}"
            break
    if numeric := [name for name in fields if file.kind(fields[name][0]) in (*NUMBERS, "list")]:
        fix = f"Its structs have the fields {listed(numeric)}. Name one after a colon."
    return MepError(
        f"{file.name}: has no column of numbers left for the {_called(role)} (it has "
        f"{', '.join(map(repr, names))}). {fix}"
    )


def _give_out(file: File, columns: Sequence[Column], role: Role) -> Columns:
    if role in ("scores", "mask") and len(columns) <= _MOST_LOOKS:
        _refuse_typed_lists(file, columns)
    given = Columns(file, columns, role)
    for column in columns:
        other = file.roles.get(column, "keys")
        if other == "keys":
            file.roles[column] = role
        elif role != "keys" and (role, other) != ("scores", "scores"):
            raise MepError(
                f"{file.name}: column {file.name_of(column)!r} is named for two uses. Name it once."
            )
    return given


def _only_candidate(file: File, role: Role, taken: Collection[str]) -> Columns:
    found = find_candidates(file, role, taken)
    if role == "scores" and not found.lists and max(map(len, found.sets), default=0) < 2:
        _refuse_typed_lists(file, map(Column, range(len(file.names))))
    if not found.sets:
        raise _nothing_for(file, role)
    if len(found.sets) > 1 or found.doubt:
        if file.doubt and file.are_names_in_doubt:  # They are not to be offered as names.
            raise file.doubt
        raise _ask(file, role, chain(*found.sets), found.doubt)
    (columns,) = found.sets
    given = _give_out(file, columns, role)
    if role == "scores" and len(columns) > 1:
        if file.has_header and not numbers_in(given.keys):
            given.if_unproven = partial(_ask, file, role, columns)
        for column in found.empty:
            file.roles.setdefault(column, "keys")
            why = f"column {file.name_of(column)!r} starts empty, but has a number further down"
            given.watched[column] = partial(_ask, file, role, [*columns, column], why)
    return given


def _array(file: File, name: str | None, role: Role, taken: Collection[str]) -> Columns:
    """One of an array file."""
    free = [key for key in file.names if key not in taken] if file.has_header else file.names
    if not file.has_header and name is not None:
        raise MepError(
            f"{file.name}: is one array, so it has no {name!r}. Give a file without ':{name}'."
        )
    if not file.has_header and file.roles:
        raise MepError(f"{file.name}: is one array, but is given twice. Give two files.")
    if name is None and len(free) > 1:
        raise _ask(file, role, (Column(at) for at, key in enumerate(file.names) if key in free))
    if name is None and not free:
        raise MepError(f"{file.name}: has no array left for the {role}. Give another file.")
    if name is not None and name not in file.names:
        raise MepError(f"{file.name}: has no array {name!r}. It has {listed(file.names)}.")
    column = Column(file.names.index(free[0] if name is None else name))
    if file.roles.get(column, "keys") == "keys":
        file.roles[column] = role
    return Columns(file, [column], role)


def select(file: File, name: str | None, role: Role, taken: Collection[str] = ()) -> Columns:
    """Those called `name`, or else the only candidates whose names are not `taken`."""
    if not file.is_table:
        return _array(file, name, role, taken)
    if name is None:
        return _only_candidate(file, role, taken)
    is_every_number = name == "*" and role == "scores" and name not in file.columns_by_name
    columns = (is_every_number and every_number(file, taken)) or _named(file, name)
    if file.are_names_in_doubt and name != "*":  # So the user knows that line for names.
        file.doubt = None
    return _give_out(file, columns, role)
