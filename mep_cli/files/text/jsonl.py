"""JSON Lines: a list or an object on each line. What is not projected stays as it was written."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from types import NoneType
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.files.file import Column, File, Outline, Sink, batch_bytes
from mep_cli.files.lists import as_lists, from_numpy, nulls_of, strings, to_numpy
from mep_cli.files.roles import LABEL_ROLES, Kind, Role
from mep_cli.files.tables import typed
from mep_cli.files.text import cells
from mep_cli.files.text.cells import are_empty, glue, put
from mep_cli.files.text.cells_table import TextFile, TextWriter, as_text, column_by_column
from mep_cli.files.text.lines import SAMPLE_LINES, Lines
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_columns

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_WHOLE = re.compile(r"0|[1-9][0-9]{0,17}")
_NOTHING = re.compile(r"([\[\], ]|null)*")
_SIGN = re.compile(r"\s*(\S)\s*")
# Python writes these, and msgspec refuses them, so it is shown numbers in their place.
_STAND_INS = {b"Infinity": b"1e+009999", b"NaN": b"0e+009999"}
_CACHED_BYTES = 2**15  # The objects that msgspec makes of so much text stay in the cache.


def _after(text: str, at: int, signs: str) -> tuple[str, int]:
    match = _SIGN.match(text, at)
    if not match or match[1] not in signs:
        raise ValueError(f"expected {' or '.join(signs)} at character {at + 1}")
    return match[1], match.end()


def _members(text: str) -> dict[str, str]:
    """The text of each member of an object. Raises ValueError if it is none."""
    found: dict[str, str] = {}
    sign, at = _after(text, 0, "{")
    if text[at : at + 1] == "}":
        sign, at = _after(text, at, "}")
    while sign != "}":
        _after(text, at, '"')
        key, at = _DECODER.raw_decode(text, at)
        _, start = _after(text, at, ":")
        at = _DECODER.raw_decode(text, start)[1]
        if key in found:
            raise ValueError(f"the key {key!r} is repeated")
        found[key] = text[start:at]
        sign, at = _after(text, at, ",}")
    if at < len(text):
        raise ValueError("something follows the object")
    return found


def _elements(text: str) -> Iterator[str]:
    sign, start = _after(text, 0, "[")
    while sign != "]" and text[start] != "]":
        end = _DECODER.raw_decode(text, start)[1]
        yield text[start:end]
        sign, start = _after(text, end, ",]")


def _key(name: str) -> str:
    return f"{json.dumps(name, ensure_ascii=False)}: "


def _joined(members: dict[str, str]) -> str:
    return ", ".join(_key(name) + value for name, value in members.items())


def _paths_in(value: Any) -> Iterator[typed.Path]:
    """Of the members, of objects at any depth of lists, that hold no object themselves."""
    if isinstance(value, list):
        yield from chain.from_iterable(map(_paths_in, value))
    elif isinstance(value, dict):
        for key, member in value.items():
            yield from ((key, *rest) for rest in list(_paths_in(member)) or [()])


def _pick(text: str, path: typed.Path) -> str:
    """The member at `path`, inside the lists that are around its objects. Null where it is not."""
    if not path:
        return text
    if text.startswith("["):
        return f"[{', '.join(_pick(element, path) for element in _elements(text))}]"
    if not text.startswith("{"):
        return "null"
    found = _members(text)
    if path[0] == typed.KEYS:  # JSON has no keys but strings, so numbers are printed in them.
        return f"[{', '.join(k if _WHOLE.fullmatch(k) else json.dumps(k) for k in found)}]"
    if path[0] == typed.VALUES:
        return f"[{', '.join(_pick(value, path[1:]) for value in found.values())}]"
    return _pick(found.get(path[0], "null"), path[1:])


def _replaced(text: str, path: typed.Path, picked: str) -> str:
    """`text`, such that `_pick` would give `picked`. A member that is not there is not added."""
    if not path:
        return picked
    if text.startswith("["):
        pairs = zip(_elements(text), _elements(picked), strict=True)
        return f"[{', '.join(_replaced(old, path, new) for old, new in pairs)}]"
    if not text.startswith("{"):
        return text
    found = _members(text)
    if path[0] == typed.KEYS:
        keys = _DECODER.decode(picked)
        if len(found := dict(zip(keys, found.values(), strict=True))) < len(keys):
            raise MepError("a label prints like another token of its mapping. Use the tokens' ids.")
    elif path[0] == typed.VALUES:
        triples = zip(found, found.values(), _elements(picked), strict=True)
        found = {key: _replaced(old, path[1:], new) for key, old, new in triples}
    elif path[0] in found:
        found[path[0]] = _replaced(found[path[0]], path[1:], picked)
    return f"{{{_joined(found)}}}"


def _or_null(texts: Sequence[str]) -> pa.Array:
    return strings(texts, np.array([not text for text in texts], bool))


def _typed(values: list[Any], leaf: type, depth: int) -> pa.Array:
    """Raises ValueError or OverflowError if that type would change a value."""
    wanted = list if depth else leaf
    allowed = (int, float) if wanted in (int, float) else (wanted,)
    if set(map(type, values)) - {NoneType, *allowed}:
        raise ValueError
    nulls = np.array([value is None for value in values], bool)
    filled = [wanted() if value is None else value for value in values]
    if depth:
        elements = _typed(list(chain.from_iterable(filled)), leaf, depth - 1)
        return as_lists(elements, len(values), np.array(list(map(len, filled)), np.int64), nulls)
    if leaf is str:
        return strings(list(map(str.encode, filled)), nulls)
    numbers: np.ndarray = np.array(filled, leaf)
    if ((numbers != np.array(filled, object)) & ~np.isnan(numbers)).any():
        raise ValueError
    return from_numpy(numbers, nulls).cast(_TYPES[leaf])


class JsonLinesFile(TextFile):
    """A cell is a member's JSON text, or null if it is absent.

    After the columns in `names`, the schema has one for the members that the first lines lack.
    """

    format = "jsonl"
    has_loose_cells = False

    def __init__(self, lines: Lines, hints: Hints, lead: File | None, role: Role) -> None:
        super().__init__(lines, hints, lead, role)
        while not self.reader.can_stall and lines.extend_sample():
            pass
        self.has_header = next(self._first_lines())[1].lstrip().startswith("{")
        self.names = list({key: None for line in self._first_lines() for key in self._parse(*line)})
        check_columns(len(self.names), self.name)
        self.set_names([*self.names, ""])
        self._late_key: MepError | None = None
        self._in_strings: set[Column] = set()  # Those whose lists are printed in strings.
        self._types: dict[int, tuple[type, int] | None] = {}

    def _first_lines(self) -> Iterator[tuple[int, str]]:
        filled = (pair for pair in enumerate(self.text.sample, 1) if pair[1].strip())
        return islice(filled, SAMPLE_LINES)

    def _parse(self, number: int, line: str) -> dict[str, str]:
        try:
            return _members(line) if self.has_header else {"target": line.strip()}
        except (ValueError, RecursionError) as error:
            raise MepError(
                f"{self.name}: line {number} is not a whole JSON object "
                f"({getattr(error, 'msg', error)}). Write one object a line."
            ) from None

    def _cells(self, number: int, line: str) -> list[str]:
        members = self._parse(number, line)
        known = [members.pop(name, "") for name in self.names]
        if members:
            error = MepError(
                f"{self.name}: line {number} has a key, {next(iter(members))!r}, that the first "
                "lines lack, so it has no column. Give line 1 that key too."
            )
            self._late_key = self._late_key or error
            are_classes = any(len(c) > 1 and role == "scores" for c, role in self.forms)
            if are_classes and "float" in map(cells.cell_kind, members.values()):
                raise error
        return [*known, _joined(members)]

    def sample_rows(self) -> list[list[str]]:
        return [self._cells(*line) for line in self._first_lines()]

    def sampled(self, column: Column) -> Iterator[str]:
        return (_pick(cell, column.path) for cell in super().sampled(column))

    def string_in(self, cell: str) -> str:
        return json.loads(cell) if cell.startswith('"') and self.has_header else cell

    def fields(self) -> list[Column]:
        found: dict[Column, None] = {}
        for place in range(len(self.names) if self.has_header else 0):
            for cell in self.sampled(Column(place)):
                paths = _paths_in(_DECODER.decode(cell)) if "{" in cell else ()
                found |= {Column(place, path): None for path in paths}
        return list(found)

    def has_mapping(self, values: Column, of_numbers: bool = True) -> bool:
        with suppress(ValueError):  # Its line is refused when it is read.
            picked = (cell for cell in self.sampled(values) if not _NOTHING.fullmatch(cell))
            first = next(picked, "")
            return bool(first) and (not of_numbers or cells.cell_kind(first) == "list")
        return False

    def kind(self, column: Column) -> Kind:
        is_bare_list = not self.has_header and any(c.startswith("[") for c in self.sampled(column))
        return "list" if is_bare_list else super().kind(column)

    @cached_property
    def _block_decoder(self) -> msgspec.json.Decoder[Any] | None:
        keys = {f"member_{place}": name for place, name in enumerate(self.names)}
        members = [(field, msgspec.Raw, msgspec.Raw()) for field in keys]
        try:
            line = msgspec.defstruct(
                "Line", members, rename=keys, forbid_unknown_fields=True, gc=False
            )
            return msgspec.json.Decoder(line)
        except ValueError:  # A key has characters that need escapes.
            return None

    def _at_once(self, block: bytes, count: int) -> pa.Array | None:
        """The cells, line by line, if each line is an object of known keys."""
        words = [word for word in _STAND_INS if word[:1] in block and word in block]
        if not self._block_decoder or any(_STAND_INS[word] in block for word in words):
            return None
        for word in words:
            block = block.replace(word, _STAND_INS[word])
        parts, found, start, encoder = [], 0, 0, msgspec.json.Encoder()
        while start < len(block):
            end = block.find(b"\n", start + _CACHED_BYTES) + 1 or len(block)
            try:
                lines = self._block_decoder.decode_lines(memoryview(block)[start:end])
            except (msgspec.MsgspecError, RecursionError):
                return None
            members = chain.from_iterable(map(msgspec.structs.astuple, lines))
            parts.append(encoder.encode_lines(members))
            found, start = found + len(lines), end
        text = b"".join(parts)
        for word in words:
            text = text.replace(_STAND_INS[word], word)
        flat = cells.split_lines(text)
        is_absent = are_empty(flat)
        keys = (cells.count_of(block, b'"') - cells.count_of(text, b'"')) // 2
        is_regular = found == count and len(flat) == count * len(self.names)
        has_repeated_key = keys != len(flat) - is_absent.sum()
        return put(flat, is_absent, None) if is_regular and not has_repeated_key else None

    def _columns(self, block: bytes, count: int) -> list[pa.Array] | None:
        lines = pc.utf8_trim_whitespace(cells.split_lines(block))
        if not self.has_header:
            return [lines] if len(lines) == count and not are_empty(lines).any() else None
        # msgspec takes a line break for any space, but no object has one between } and {.
        are_enclosed = to_numpy(pc.starts_with(lines, "{")) & to_numpy(pc.ends_with(lines, "}"))
        is_even = self.names and np.count_nonzero(are_enclosed) == count
        flat = self._at_once(block, count) if is_even else None
        return None if flat is None else column_by_column(flat, len(self.names))

    def blocks(self) -> Iterator[tuple[Sequence[int], list[pa.Array]]]:
        for numbers, block in self.text.blocks(0, batch_bytes(len(self.names))):
            if columns := self._columns(block, len(numbers)):
                yield numbers, [*columns, pa.nulls(len(numbers), pa.large_string())]
                continue
            lines = zip(numbers, map(bytes.decode, block.splitlines()), strict=True)
            filled = {number: line for number, line in lines if line.strip()}
            flat = [cell for line in filled.items() for cell in self._cells(*line)]
            yield list(filled), column_by_column(_or_null(flat), len(self.schema))

    def values_of(self, stored: pa.Array) -> pa.Array:
        stored = put(stored, to_numpy(pc.equal(stored, cells.scalar("null"))), None)
        is_string = to_numpy(pc.starts_with(stored, '"'))
        if not (self.has_header and is_string.any()):
            return stored
        if cells.any_has(stored, "\\"):
            return strings([self.string_in(c or "") for c in stored.to_pylist()], nulls_of(stored))
        return put(stored, is_string, cells.without_ends(put(stored, ~is_string, None)))

    def telling(self, columns: Sequence[Column], role: Role) -> list[str]:
        found = super().telling(columns, role)
        inside = [cell.strip('"') for cell in found]
        has_words = role in (*LABEL_ROLES, "ids") and "text" in map(cells.cell_kind, inside)
        if inside == found or has_words or cells.column_kind(inside) != "list":
            return found
        self._in_strings.update(columns)
        return inside

    def to_parse(
        self, stored: pa.Array, column: Column, is_words: bool, complain: cells.Complaint
    ) -> pa.Array:
        """A string stays in its quotes where a number is wanted, and so is refused."""
        if column.path:
            found: list[str] = []
            try:
                found.extend(_pick(cell or "", column.path) for cell in stored.to_pylist())
            except ValueError as error:
                raise complain(len(found), str(error)) from None
            stored = strings(found)
        return self.values_of(stored) if is_words or column in self._in_strings else stored

    def encode(self, stored: pa.Array, column: Column, values: pa.Array) -> pa.Array:
        values = cells.printed(values) if column in self._in_strings else values
        if not column.path:
            return values
        pairs = zip(stored.to_pylist(), as_text(values, is_json=True).to_pylist(), strict=True)
        return _or_null([_replaced(old or "", column.path, new or "null") for old, new in pairs])

    def _type_of(self, place: int) -> tuple[type, int] | None:
        """With the depth of its lists. Strings, objects and members of mixed types are text."""
        with suppress(ValueError, OverflowError):
            values, depth = [json.loads(cell or "null") for cell in self.sampled(Column(place))], 0
            while (kinds := set(map(type, values)) - {NoneType}) == {list}:
                values, depth = list(chain.from_iterable(filter(None, values))), depth + 1
            leaf = float if float in kinds else next(iter(kinds), dict)
            if leaf in _TYPES and (depth or leaf is not str):
                _typed(values, leaf, 0)
                return leaf, depth
        return None

    def with_type(self, stored: pa.Array, place: int) -> pa.Array:
        if place == len(self.names):
            if self._late_key and stored.null_count < len(stored):
                raise self._late_key
            return stored
        if place not in self._types:
            self._types[place] = self._type_of(place)
        leaf, depth = self._types[place] or (str, 0)
        parse = json.loads if self._types[place] else self.string_in
        kind = typed.nested_type((None,) * depth, _TYPES[leaf])
        try:
            values = [None if c in (None, "null") else parse(c) for c in stored.to_pylist()]
            return typed.conformed(_typed(values, leaf, depth), kind)
        except UnicodeError:
            fault = "has half of a character (a lone surrogate). Write JSON Lines, or remove it"
        except (ValueError, OverflowError, RecursionError):
            fault = (
                f"is not always {kind}, as on the first lines. Write JSON Lines, or give it one "
                "type"
            )
        raise MepError(f"{self.name}: {self.names[place]!r} {fault}.")


class JsonLinesWriter(TextWriter):
    def __init__(self, sink: Sink, outline: Outline) -> None:
        super().__init__(sink, outline)
        origin, results = outline.origin, set(outline.results)
        self._keys = [cells.scalar(f", {_key(name)}") for name in outline.schema.names]
        self._as_written: set[int] = set()
        self._order = list(range(len(outline.schema)))
        if isinstance(origin, JsonLinesFile):
            self._as_written = set(self._order) - results
            late = outline.places.index(len(origin.names))  # These members have their keys.
            self._order.append(self._order.pop(late))
            self._keys[late] = cells.scalar(", ")
        is_named = outline.is_added or (origin.is_table and origin.has_header)
        own = len(outline.schema) - isinstance(origin, JsonLinesFile)
        self._is_bare = not is_named and len(outline.arrays) == 1 and len(results) == own

    def _members(self, batch: pa.RecordBatch) -> Iterator[pa.Array | pa.Scalar]:
        """Each starts with a comma."""
        columns = batch.columns
        floats = [i for i, column in enumerate(columns) if pa.types.is_floating(column.type)]
        digits: dict[int, pa.Array] = {}
        if floats:  # At once, since there may be thousands.
            text = cells.float_text([columns[index] for index in floats], "null", is_json=True)
            each = column_by_column(cells.split_floats(text), len(floats))
            digits.update(zip(floats, each, strict=True))
        for index in self._order:
            column, key = columns[index], self._keys[index]
            if index in digits:
                yield from (key, digits[index])
            elif index not in self._as_written:
                texts = self.cells_of(column, index, is_json=True)
                yield from (key, put(texts, nulls_of(texts), "null"))
            elif not column.null_count:
                yield from (key, column)
            else:
                yield put(glue(key, column), nulls_of(column), None)

    def write(self, batch: pa.RecordBatch) -> None:
        if not len(batch):
            return
        if not self._is_bare:
            first, *others = self._members(batch)
            if isinstance(first, pa.Scalar):  # Every line has that key.
                lines = glue("{" + first.as_py()[2:], *others, "}\n")
            else:
                lines = glue("{", pc.ascii_ltrim(glue(first, *others), ", "), "}\n")
        else:
            texts = (self.cells_of(batch.column(i), i, is_json=True) for i in self.outline.results)
            parts = [put(part, nulls_of(part), "null") for part in texts]
            is_row = len(parts) > 1  # Of a column for each class.
            lines = glue("[" * is_row, glue(*parts, between=", "), "]" * is_row + "\n")
        self.sink.write(cells.end_to_end(lines))

    def finish(self) -> None:
        """Every line is already out."""
