"""What delimited text and JSON Lines share: a table whose cells are strings, parsed on demand."""

import ast
import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.files.file import FIRST_LINES, Column, File, Writer
from mep_cli.files.lists import (
    as_lists,
    from_numpy,
    leaves_of,
    nested_like,
    strings,
    to_numpy,
    transposed,
)
from mep_cli.files.roles import ID_ROLES, Kind, Role
from mep_cli.files.tables import typed
from mep_cli.files.text import cells
from mep_cli.files.text.cells import Complaint, Decimal, cell_kind, column_kind
from mep_cli.files.text.lines import Lines
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_axes
from mep_cli.rules.marks import Shape
from mep_cli.rules.words import NULLS, printed_words

# An integer that is written back as it was read, or a null. 007 is a string.
_ID = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.0+)?|-?[0-9]\.[0-9]+e\+[0-9]+|NA|nan|NaN|null|None|")
_BARE_LIST = re.compile(r"-?(0|[1-9][0-9]*)(\s*,\s*-?(0|[1-9][0-9]*))*")
_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__")


class Form(NamedTuple):
    """How some columns are read."""

    depth: int = 0  # Of their lists.
    is_words: bool = False  # Or else numbers.
    is_bare: bool = False  # Whether the lists have no brackets.


def _list_of_words(cell: str | None) -> Any:
    """A list as JSON, Python or NumPy prints it, or else the cell."""
    if cell and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_int=str, parse_float=str, parse_constant=str)
        if (words := printed_words(cell)) is not None:
            return words
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(cell)) == cell:  # Python joins 'a' 'b' into 'ab'.
                return value
    return cell


def _depth_of(value: Any) -> int:
    return 1 + max(map(_depth_of, value), default=0) if isinstance(value, list) else 0


def _are_integers(cell: str) -> bool:
    parts = re.split(r"[\[\],\s]+", cell) if cell.startswith("[") else [cell]
    return all(_ID.fullmatch(p) and not (p.isdigit() and int(p) >= 2**63) for p in parts)


def nested_words(values: list[Any], depth: int, complain: Complaint) -> pa.Array:
    nulls = np.array([value is None for value in values], bool)
    if not depth:
        for at, value in enumerate(values):
            if not isinstance(value, str | int | None):
                raise complain(at, f"{str(value)[:40]!r} is not a string or a whole number")
        return strings(values, nulls)
    # One label may stand without brackets among lists of several.
    lists = [
        value if isinstance(value, list) else [value] * (value is not None) for value in values
    ]
    lengths = np.array(list(map(len, lists)), np.int64)
    owners = np.arange(len(lists)).repeat(lengths)
    elements = [element for each in lists for element in each]
    inner = nested_words(elements, depth - 1, lambda at, fault: complain(int(owners[at]), fault))
    return as_lists(inner, len(lists), lengths, nulls if nulls.any() else None)


def column_by_column(flat: pa.Array, width: int) -> list[pa.Array]:
    """From the cells of the first line, then those of the second, and so on."""
    count = len(flat) // width
    turned = flat.take(from_numpy(np.arange(len(flat)).reshape(count, width).T))
    return [turned.slice(place * count, count) for place in range(width)]


class TextFile(File):
    decimal: Decimal = "point"
    has_loose_cells = (
        True  # Whether spaces around a word mean nothing, and a list may lack brackets.
    )

    def __init__(self, lines: Lines, hints: Hints, lead: File | None, role: Role) -> None:
        """The hints speak of the scores' file. If this is another, that one is its `lead`.

        `role` is the first use that the file has.
        """
        super().__init__(lines.reader, hints)
        self.text, self.notes = lines, lines.notes
        self._numbers: Sequence[int] = ()  # In the file, of the lines of the last batch.
        self.forms: dict[tuple[tuple[Column, ...], Role], Form] = {}
        self._rows: list[list[str]] = []
        self._sampled = -1

    @abstractmethod
    def sample_rows(self) -> list[list[str]]:
        """The cells in `text.sample`."""

    @abstractmethod
    def blocks(self) -> Iterator[tuple[Sequence[int], list[pa.Array]]]:
        """All the columns of some lines, and the numbers of those lines."""

    @abstractmethod
    def values_of(self, stored: pa.Array) -> pa.Array:
        """The strings that stored cells stand for."""

    def set_names(self, names: Sequence[str]) -> None:
        self.schema = pa.schema([pa.field(name, pa.large_string()) for name in names])

    def batches(
        self, places: Sequence[int], lines: int | None, axes: int = 1
    ) -> Iterator[pa.RecordBatch]:
        self._rows, self._sampled = [], -1  # A wide table's sample takes much memory.
        for numbers, columns in self.blocks():
            batch = pa.RecordBatch.from_arrays(columns, schema=self.schema).select(places)
            columns.clear()  # As do thousands of arrays, while the next block is read.
            for start in range(0, len(numbers), step := lines or len(numbers) or 1):
                self._numbers = numbers[start : start + step]
                yield batch.slice(start, step)

    def has_lines(self) -> bool:
        return any(numbers for numbers, _ in self.blocks())

    # What the first lines show.

    def sampled(self, column: Column) -> Iterator[str]:
        if self._sampled < len(self.text.sample):
            self._rows, self._sampled = self.sample_rows(), len(self.text.sample)
        return (row[column.place] for row in self._rows)

    def sample(self, place: int) -> pa.Array:
        first = list(self.sampled(Column(place)))
        nulls = np.array([cell.strip().lower() in NULLS for cell in first], bool)
        return strings(first, nulls)

    def string_in(self, cell: str) -> str:
        return cell

    def first_string(self, column: Column) -> str:
        found = (cell for cell in self.sampled(column) if cell.strip("[] ").lower() not in NULLS)
        return self.string_in(next(found, ""))

    def is_index(self, column: Column) -> bool:
        return bool(_INDEX.fullmatch(self.name_of(column)))

    def kind(self, column: Column) -> Kind:
        if self.is_index(column):
            return "index"
        # Only these leave doubt, so only they make a slow pipe wait for more lines.
        while (kind := column_kind(self.sampled(column))) in ("int", "null"):
            if not self.text.extend_sample():
                break
        return "float" if kind == "null" else kind

    def telling(self, columns: Sequence[Column], role: Role) -> list[str]:
        """Sampled cells, of which one is neither null nor an empty list, if any comes early."""
        while True:
            found = [cell.strip() for column in columns for cell in self.sampled(column)]
            if any(cell_kind(c.strip("[], ")) != "empty" for c in found):
                return found
            if not self.text.extend_sample():
                return found

    def _has_bare_lists(self, column: Column, found: Sequence[str]) -> bool:
        """As 2,0 is, unless commas are decimal: in other columns, or in all of these cells."""
        filled = [cell for cell in found if cell.lower() not in NULLS]
        is_list = self.has_loose_cells and any("," in cell for cell in filled)
        if not (is_list and all(map(_BARE_LIST.fullmatch, filled))):
            return False
        if self.decimal == "comma":
            others = (c for row in self._rows for at, c in enumerate(row) if at != column.place)
            has_floats = any("," in cell and cell_kind(cell) == "float" for cell in others)
            if has_floats or all(cell.endswith(",0") for cell in filled):
                return False
            self.decimal = "either"
        return True

    def _find_form(self, columns: Sequence[Column], role: Role) -> Form:
        if role == "keys":
            return Form(is_words=True)
        found = self.telling(columns if role in ID_ROLES else columns[:1], role)
        may_be_bare = role in ("labels", "names", "ids") and len(columns) == 1
        if may_be_bare and self._has_bare_lists(columns[0], found):
            return Form(1, is_bare=True)
        if role in ID_ROLES:
            plain = (re.sub(",0+$", "", c) for c in found) if self.decimal == "comma" else found
            is_words = role == "words" or not all(map(_are_integers, plain))
        else:
            is_words = role == "labels" and column_kind(found) == "text"
        if len(columns) > 1:
            return Form(0, is_words)
        if is_words:
            depths = {cell: _depth_of(_list_of_words(cell)) for cell in found}
            if any(not depth and cell_kind(cell) == "text" for cell, depth in depths.items()):
                # Beside plain words, [] and [0] are words too, as tokens of source code are.
                depths = {
                    cell: depth for cell, depth in depths.items() if cell_kind(cell) != "list"
                }
            return Form(max(depths.values(), default=0), True)
        lists = [cell for cell in found if cell.startswith("[")]
        telling = next(([cell] for cell in lists if cell.strip("[], \t")), lists)
        is_unknown = not found and len(self.names) > 1 and role in ("scores", "mask", "ids")
        return Form(max(map(cells.bracket_depth, telling), default=int(is_unknown)))

    def form(self, columns: Sequence[Column], role: Role) -> Form:
        if (key := (tuple(columns), role)) not in self.forms:
            self.forms[key] = self._find_form(columns, role)
            check_axes(1 + self.forms[key].depth, self.name)
        return self.forms[key]

    def describe(self, columns: Sequence[Column], role: Role) -> tuple[np.dtype, Shape]:
        form = self.form(columns, role)
        dtype = np.dtype(object if form.is_words else np.int64 if role in ID_ROLES else FLOAT64)
        return dtype, (None, len(columns)) if len(columns) > 1 else (None,) * (1 + form.depth)

    # Values from cells.

    def complaint(self, line: int, column: Column, fault: str) -> MepError:
        place = (
            f", column {self.name_of(column)!r}" if self.has_header or len(self.names) > 1 else ""
        )
        return MepError(f"{self.name}: line {line}{place}: {fault}. Mend or remove it.")

    def to_parse(
        self, stored: pa.Array, column: Column, is_words: bool, complain: Complaint
    ) -> pa.Array:
        return self.values_of(stored)

    def _parsed(self, stored: pa.Array, form: Form, role: Role, complain: Complaint) -> pa.Array:
        if form.is_words:
            words = pc.utf8_trim_whitespace(stored) if self.has_loose_cells else stored
            if self.has_loose_cells or role != "ids":  # In JSON, a token may be empty.
                words = cells.put(words, cells.are_empty(words), None)
            if not form.depth:
                return words
            return nested_words(list(map(_list_of_words, words.to_pylist())), form.depth, complain)
        if form.is_bare:
            stored = pc.replace_substring_regex(stored, r"^([^\[]*,.*)$", r"[\1]")
        if form.depth:
            return cells.parse_lists(stored, form.depth, role, complain)
        return cells.parse_numbers(stored, role, self.decimal, complain)

    def _decoded(
        self,
        stored: Sequence[pa.Array],
        columns: Sequence[Column],
        role: Role,
        numbers: Sequence[int],
    ) -> pa.Array:
        count, form = len(stored[0]), self.form(columns, role)

        def complain(at: int, fault: str) -> MepError:
            return self.complaint(numbers[at % count], columns[at // count], fault)

        picked = [
            self.to_parse(*pair, form.is_words, complain)
            for pair in zip(stored, columns, strict=True)
        ]
        if len(columns) == 1:
            return self._parsed(picked[0], form, role, complain)
        values = self._parsed(pa.concat_arrays(picked), form, role, complain)
        if form.is_words or values.null_count:
            values = values.take(from_numpy(np.arange(len(values)).reshape(len(columns), count).T))
        else:
            values = from_numpy(transposed(to_numpy(values).reshape(len(columns), count)))
        return as_lists(values, count, len(columns))

    def decode(self, batch: pa.RecordBatch, columns: Sequence[Column], role: Role) -> pa.Array:
        return self._decoded(batch.columns, columns, role, self._numbers)

    def first_values(self, column: Column, role: Role) -> pa.Array:
        first = list(islice(self.sampled(Column(column.place)), FIRST_LINES))
        with suppress(MepError):  # It is refused, with its line, when that is read.
            return self._decoded([strings(first)], [column], role, [0] * len(first))
        return pa.nulls(0)

    def with_type(self, stored: pa.Array, place: int) -> pa.Array:
        """A column without a role, for a format of another family."""
        return self.values_of(stored).cast(pa.string())

    def _exported(self, stored: pa.Array, place: int) -> pa.Array:
        role = self.roles.get(column := Column(place), "keys")
        if role == "keys":
            return self.with_type(stored, place)
        # These cells were decoded before, so no fault is left that would need a line's number.
        values = self._decoded([stored], [column], role, [0] * len(stored))
        form, leaves = self.form([column], role), leaves_of(values)
        if form.is_words:
            leaves = leaves.cast(pa.string())
        elif kind := {"mask": pa.bool_(), "labels": pa.int64()}.get(role):
            numbers = to_numpy(leaves)
            leaves = from_numpy(numbers, np.isnan(numbers)).cast(kind, safe=False)
        kind = typed.nested_type((None,) * form.depth, leaves.type)
        return typed.conformed(nested_like(values, leaves), kind)

    def exported(self, batch: pa.RecordBatch, places: Sequence[int]) -> pa.RecordBatch:
        columns = list(map(self._exported, batch.columns, places))
        return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)


def _plain(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def as_text(column: pa.Array, is_json: bool) -> pa.Array:
    """A column of any type. Nulls stay null."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    kind, leaf = column.type, leaves_of(column).type
    if pa.types.is_floating(leaf) or pa.types.is_integer(leaf):
        return cells.printed(column)
    if typed.is_text(kind) and not is_json:
        return column.cast(pa.large_string())
    as_json = partial(json.dumps, default=_plain, ensure_ascii=False)
    show = as_json if is_json or pa.types.is_nested(kind) else _plain
    values = (column.cast(pa.string()) if pa.types.is_temporal(kind) else column).to_pylist()
    return strings(list(map(show, values)), np.array([value is None for value in values], bool))


class TextWriter(Writer):
    def cells_of(self, column: pa.Array, index: int, is_json: bool) -> pa.Array:
        try:
            return as_text(column, is_json)
        except (ValueError, pa.ArrowException):
            raise MepError(
                f"{self.sink.name}: text cannot hold column {self.outline.schema.names[index]!r} "
                f"({column.type}). Write Parquet or Arrow instead."
            ) from None
