"""What every format gives: an open file that is a stream of Arrow batches, and a writer."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.bytes import ByteReader
from mep_cli.files.errors import reading
from mep_cli.files.roles import ID_ROLES, LABEL_ROLES, Kind, Role
from mep_cli.files.tables import typed
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_axes
from mep_cli.rules.marks import Shape
from mep_cli.rules.notes import Note

BATCH_BYTES = 4 * 2**20
# With more columns than this, what Arrow spends on each outweighs the values of a batch.
WIDE = 1024
FIRST_LINES = 16  # So many show the lengths of a column's lists.

_KINDS: dict[str, Kind] = {"f": "float", "i": "int", "u": "int", "b": "bool"}
_MAY_BE_STRINGS = (*LABEL_ROLES, "ids", "keys")


def _is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def batch_bytes(columns: int) -> int:
    """Each column of a batch costs as much as thousands of values, so wide tables get more."""
    return min(max(BATCH_BYTES, 2**12 * columns), 12 * BATCH_BYTES)


@contextmanager
def reading_arrow(name: str) -> Iterator[None]:
    with reading(name, pa.ArrowException, UnicodeDecodeError):
        try:
            yield
        except pa.ArrowNotImplementedError as error:
            raise MepError(
                f"{name}: has a column that pyarrow cannot read ({error}). Convert or drop it."
            ) from None


class Column(NamedTuple):
    """A column of a file or, with a path, a field of its structs at any depth of lists."""

    place: int
    path: tuple[str, ...] = ()


class File(ABC):
    """A subclass sets `schema` and supplies `batches`. The rest suits columns that have types."""

    format: str  # Its name in `formats.FORMATS`.
    schema: pa.Schema  # Of its batches. Text has strings. Each array of an array file is a column.
    lines: int | None = None  # Of a table, if that is known in advance.
    is_table = True  # If not, each column is a stream of its own, of a length of its own.
    has_header = True  # Whether the names are the file's own, and not just positions.
    is_run = False  # Whether it is a TREC run.
    delimiter: str | None = None  # Of delimited text.
    dialect: tuple[object, ...] = ()  # Texts that differ in it cannot be written as one.
    # Raised unless another file has the count of its lines, which would show a wrong guess.
    doubt: MepError | None = None
    are_names_in_doubt = False  # Whether they may be the cells of a row. Naming one settles that.
    # What to try if its count of lines is not that of another file. They start with a space.
    if_too_few_lines = ""
    if_too_many_lines = ""

    def __init__(self, reader: ByteReader, hints: Hints) -> None:
        self.reader, self.hints, self.name = reader, hints, reader.name
        self.notes: list[Note] = []  # What the user should know of how it was read.
        self.roles: dict[Column, Role] = {}  # Of the columns that `select` has given out.
        self._printed: dict[Column, int] = {}  # The depths of the lists that strings are read as.

    @abstractmethod
    def batches(
        self, places: Sequence[int], lines: int | None, axes: int = 1
    ) -> Iterator[pa.RecordBatch]:
        """Of just those columns, which are in rising order. None is empty.

        Each has at most `lines` lines or, without that, about `BATCH_BYTES`. A slow pipe gives
        what has arrived. A table is read once. An array file is asked for one column at a time,
        and takes the first `axes` axes of that array together as its lines; with 0 it has one.
        """

    @cached_property
    def names(self) -> list[str]:
        return list(self.schema.names)

    def name_of(self, column: Column) -> str:
        return ".".join([self.names[column.place], *column.path])

    def _by_name(self, columns: Sequence[Column]) -> dict[str, list[Column]]:
        found: dict[str, list[Column]] = {}
        for column in columns:
            found.setdefault(self.name_of(column), []).append(column)
        return found

    @cached_property
    def columns_by_name(self) -> dict[str, list[Column]]:
        return self._by_name([Column(place) for place in range(len(self.names))])

    @cached_property
    def fields_by_name(self) -> dict[str, list[Column]]:
        return self._by_name(self.fields())

    @cached_property
    def pandas_index(self) -> list[Any]:
        """The names of its index columns, or the description of a range."""
        try:
            return list(json.loads(self.metadata["pandas"])["index_columns"])
        except (KeyError, ValueError, TypeError):
            return []

    @property
    def metadata(self) -> dict[str, str]:
        return {
            key.decode(errors="surrogateescape"): value.decode(errors="surrogateescape")
            for key, value in (self.schema.metadata or {}).items()
        }

    def fields(self) -> list[Column]:
        """Those of its structs that hold no struct themselves."""
        kinds = enumerate(self.schema.types)
        return [Column(place, path) for place, kind in kinds for path in typed.paths_in(kind)]

    def field_of(self, column: Column) -> pa.Field:
        whole = self.schema.field(column.place)
        if not column.path:
            return whole
        return pa.field(self.name_of(column), typed.type_at(whole.type, column.path))

    def has_mapping(self, values: Column, of_numbers: bool = True) -> bool:
        """Whether there is one where the path has `typed.VALUES`."""
        is_there = typed.has_map(self.schema.field(values.place).type, values.path)
        return is_there and (not of_numbers or self.kind(values) == "list")

    def is_index(self, column: Column) -> bool:
        """Unlike `kind`, this never waits for lines."""
        name = self.name_of(column)
        return name in self.pandas_index or name.startswith("__index_level_")

    def kind(self, column: Column) -> Kind:
        """What it holds. "list" is lists of numbers, and "index" is a pandas index."""
        if column in self._printed:
            return "list"
        if self.is_index(column):
            return "index"
        kind = self.field_of(column).type
        if pa.types.is_floating(kind):  # As thousands of classes may be.
            return "float"
        leaf, is_nested = typed.leaf_of(kind), typed.is_any_list(typed.storage_of(kind))
        dtype = typed.numpy_dtype(leaf)
        if typed.is_spark_vector(kind) or (is_nested and dtype is not None):
            return "list"
        if dtype is None:
            return "text" if typed.is_text(leaf) and not is_nested else "other"
        return "null" if pa.types.is_null(leaf) else _KINDS[dtype.kind]

    def sample(self, place: int) -> pa.Array:
        """Some of a column's first values, without using them up. Text gives the strings that
        its cells stand for, and null for those that are empty or say NA."""
        return pa.nulls(0)

    def first_values(self, column: Column, role: Role) -> pa.Array:
        """As `decode` will give a few of the first lines, which it does not use up."""
        stored = self.sample(column.place).slice(0, FIRST_LINES)
        with reading_arrow(self.name):
            return self._one_column(stored, column, role) if len(stored) else stored

    def class_label_names(self, column: Column) -> list[str]:
        """What its integers stand for, if Hugging Face has noted it as a `ClassLabel`."""
        with suppress(KeyError, ValueError, TypeError, AttributeError, IndexError):
            feature = json.loads(self.metadata["huggingface"])["info"]["features"]
            for name in (self.names[column.place], *column.path):
                feature = feature[name]
                while isinstance(feature, list) or "feature" in feature:  # Lists of them.
                    feature = feature[0] if isinstance(feature, list) else feature["feature"]
            if feature["_type"] == "ClassLabel":
                return list(map(str, feature["names"]))
        return []

    def first_string(self, column: Column) -> str:
        """The first that says anything. Empty if none comes early, or if it holds no strings."""
        kind = self.schema.field(column.place).type
        if column.path or not typed.is_text(typed.leaf_of(kind)) or kind.num_fields:
            return ""
        cells = (cell.as_py() for cell in self.sample(column.place).slice(0, 1000))
        return next((cell for cell in cells if isinstance(cell, str) and cell.strip("[] ")), "")

    def printed_depth(self, column: Column) -> int:
        """That of the lists of numbers which its strings hold, as in "[0.1, 0.2]", or else 0."""
        if not (cell := self.first_string(column)).lstrip().startswith("["):
            return 0
        from mep_cli.files.text import cells

        return cells.list_depth(cell)

    def describe(self, columns: Sequence[Column], role: Role) -> tuple[np.dtype, Shape]:
        """The dtype of what `decode` gives (object for strings), and its shape, lines first."""
        if len(columns) > 1:
            alike = {self.field_of(column).type: column for column in columns}
            dtypes = [self._dtype(column, role) for column in alike.values()]
            return self.common_dtype(dtypes, role), (self.lines, len(columns))
        (column,) = columns
        shape: Shape
        if role != "keys" and (depth := self.printed_depth(column)):
            self._printed[column] = depth
            dtype, shape = np.dtype(np.int64 if role in ID_ROLES else np.float64), (None,) * depth
        else:
            shape = typed.line_shape(self.field_of(column), self._label(column))
            dtype = self._dtype(column, role)
        check_axes(1 + len(shape), self._label(column))
        return dtype, (self.lines, *shape)

    def _label(self, column: Column) -> str:
        return f"{self.name}:{self.name_of(column)}"

    def _dtype(self, column: Column, role: Role) -> np.dtype:
        kind = self.field_of(column).type
        if (dtype := typed.numpy_dtype(typed.leaf_of(kind))) is not None:
            return dtype
        if role in _MAY_BE_STRINGS and typed.is_text(typed.leaf_of(kind)):
            return np.dtype(object)
        if role == "keys" and _is_date(kind):
            return np.dtype(object)
        wanted = "numbers or strings" if role in _MAY_BE_STRINGS else "numbers"
        example = f" such as {cell[:60]!r}" if (cell := self.first_string(column)) else ""
        raise MepError(
            f"{self._label(column)}: holds {kind}{example}, not {wanted}. "
            "Name another column, or convert this one."
        )

    def common_dtype(self, dtypes: Sequence[np.dtype], role: Role) -> np.dtype:
        common = np.result_type(*set(dtypes))
        if len(set(dtypes)) > 1 and role == "scores":
            note = Note(f"{self.name}: columns of mixed dtypes were widened to {common}.")
            self.notes.append(note)
        return common

    def decode(self, batch: pa.RecordBatch, columns: Sequence[Column], role: Role) -> pa.Array:
        """The values of one column or, as lists of a fixed size, of several of single values.

        `batch` has a column for each of `columns`, in that order, and is cut from the batch that
        was given last, with all its lines. The result has only plain, large or fixed-size lists,
        around what `lists.to_numpy` takes.
        """
        with reading_arrow(self.name):
            if len(columns) == 1:
                return self._one_column(batch.column(0), columns[0], role)
            kinds = batch.schema.types
            is_number = pa.types.is_floating(kinds[0]) or pa.types.is_integer(kinds[0])
            if is_number and batch.num_rows and kinds.count(kinds[0]) == len(kinds):
                with suppress(pa.ArrowTypeError):  # There are nulls.
                    return lists.from_dense(batch.to_tensor().to_numpy())
            parts = list(map(typed.plain, batch.columns, (column.path for column in columns)))
        values = np.stack([lists.to_numpy(part) for part in parts])
        if not any(part.null_count for part in parts):
            return lists.from_dense(lists.transposed(values))
        nulls = np.stack(list(map(lists.null_flags, parts)))
        return lists.from_dense(lists.transposed(values), lists.transposed(nulls).reshape(-1))

    def _one_column(self, stored: pa.Array, column: Column, role: Role) -> pa.Array:
        values, label = typed.plain(stored, column.path), self._label(column)
        if role == "keys" and _is_date(values.type):
            return values.cast(pa.large_string())
        if column in self._printed and role != "keys":
            from mep_cli.files.text import cells

            def complain(at: int, problem: str) -> MepError:
                return MepError(f"{label}: {problem}. Mend or remove it.")

            strings = values.cast(pa.large_string())
            return cells.parse_lists(strings, self._printed[column], role, complain)
        if lists.depth_of(values.type) == 1:
            shape = typed.line_shape(self.field_of(column), label)
            return values if shape == (None,) else typed.folded(values, shape, label)
        return values

    def in_form_of(self, column: Column, values: pa.Array) -> pa.Array:
        """`values` in the type of a column or of a field, but for their dtype."""
        kind = self.field_of(column).type
        own, leaf = typed.leaf_of(kind), typed.leaf_of(values.type)
        if column in self._printed:
            from mep_cli.files.text import cells

            return cells.printed(values).cast(typed.without_views(own))
        are_strings = typed.is_text(leaf) and typed.is_text(own)
        return typed.conformed(values, typed.with_leaf(kind, own if are_strings else leaf))

    def encode(self, stored: pa.Array, column: Column, values: pa.Array) -> pa.Array:
        """A stored column with other `values`, in the form that it had: a tensor, a field of its
        structs, or lists that are printed in strings. The values may have another dtype."""
        return typed.with_field(stored, column.path, self.in_form_of(column, values))

    def exported(self, batch: pa.RecordBatch, places: Sequence[int]) -> pa.RecordBatch:
        """Those columns, some of whose lines the batch has, as a format of another family carries
        them. Text gives types to those that have a role, and JSON Lines to the others too."""
        return batch

    def has_lines(self) -> bool:
        """It may read to find out, so ask only a file that is of no other use."""
        first = range(len(self.names))[:1]
        return any(self.batches(first, 1)) if self.lines is None else self.lines > 0


class Sink(Protocol):
    """Where a writer's bytes go."""

    name: str
    can_rewrite: bool

    def write(self, data: bytes | memoryview) -> int: ...

    def rewrite_start(self, data: bytes) -> None: ...


class Outline(NamedTuple):
    """What a writer is told of its batches beforehand."""

    schema: pa.Schema  # With the metadata to write. An array file gets only the results.
    origin: File  # That of the scores. A file of its own family keeps its dialect and its codecs.
    places: Sequence[int | None]  # For each column: the origin's that it carries or replaces.
    results: Sequence[int]  # The columns that hold results: the targets first, and any ids last.
    dropped: Sequence[int] = ()  # The origin's that are neither carried nor replaced.
    # For an array file: the dtype and the shape of each result.
    arrays: Sequence[tuple[np.dtype, Shape]] = ()
    is_added: bool = False  # Whether a result has a name of its own, which text must then show.
    is_report: bool = False  # Whether it is for people, who may open it in a spreadsheet.


class Writer(ABC):
    """Until `finish`, what has been written must not pass for a whole file."""

    def __init__(self, sink: Sink, outline: Outline) -> None:
        self.sink, self.outline = sink, outline

    @abstractmethod
    def write(self, batch: pa.RecordBatch) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...
