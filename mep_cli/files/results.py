"""The batch with its new columns: which columns an output has, and what goes into each."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.columns import Columns
from mep_cli.files.file import Column, File, Outline
from mep_cli.files.formats import FORMATS, Format
from mep_cli.files.tables import typed
from mep_cli.files.tables.type_notes import with_notes_updated
from mep_cli.rules.dtypes import FLOAT32, FLOAT64, is_bfloat16, is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.marks import Shape
from mep_cli.rules.notes import Note

# Those that an earlier run may have written, and this one may not.
_OUR_KEYS = {
    *("mep.margin", "mep.norm", "mep.dtype", "mep.content", "mep.move", "mep.bounds"),
    *("mep.sparse", "mep.negatives", "mep.better", "mep.log_probs", "mep.axis"),
}

_Key = int | str  # Of an output column: the origin's place that it takes, or its name if it is new.


@frozen
class Result:
    origin: Columns  # What it was made from.
    name: str  # Unless it takes the place of its origin.
    dtype: np.dtype
    shape: Shape
    line_shape: Shape  # In a table. A flat row of scores is one line, and so keeps its axis.
    replaces: bool = True  # Whether it takes its origin's place, in an output that carries that.
    drops_origin: bool = False  # Whether its origin is left out there, though it is not replaced.
    is_like_origin: bool = True  # Whether it has a value for each of its origin's.
    leads: bool = False  # Whether it comes before the columns that are carried.
    in_parts: bool = False  # Whether it comes as a struct, with a field for each joined column.


class _Home(NamedTuple):
    """Where a result goes: to one column, or back to each of its origin's."""

    result: Result
    targets: Sequence[tuple[_Key, typed.Path]]
    keeps_form: bool  # Whether it becomes a tensor or a printed list, if its origin is one.


class Placing:
    def __init__(
        self,
        results: Sequence[Result],
        metadata: Mapping[str, str],
        format: Format,
        dropped: Collection[int] = (),
        constants: Mapping[str, pa.Scalar] | None = None,
    ) -> None:
        """The targets or the levels come first, then any ids.

        `constants` are columns of one value that the file itself lacks.
        """
        self._file = file = results[0].origin.file
        self._format = format
        self._is_rows = metadata.get("mep.content") == "rows"
        self._is_akin = format.is_akin_to(FORMATS[file.format])
        self._carries = format.is_table if file.is_table else self._is_akin and file.has_header
        dtype = results[0].dtype if "mep.dtype" in metadata else FLOAT64  # Others are not verified.
        self.notes = list(_notes(file, format, dtype))
        self._names: dict[_Key, str] = dict(enumerate(file.names)) if self._carries else {}
        self._constants = dict(constants or {}) if self._carries else {}
        self._names |= {name: name for name in self._constants}
        # For the members of JSON Lines that its first lines lack. Other formats refuse them.
        late = [len(file.names)] if self._carries and file.format == "jsonl" else []
        self._names |= dict.fromkeys(late if self._is_akin else [], "")
        if not self._carries:
            self.notes += _left_behind(file, constants or (), format, results)
        elif file.delimiter and not self._is_akin:
            self._give_distinct_names()

        self._names = {key: name for key, name in self._names.items() if key not in dropped}

        self._homes = [self._home_for(result) for result in results]
        self.results = [home.result for home in self._homes]
        targets = [target for home in self._homes for target in home.targets]
        self.changed_names = list(dict.fromkeys(self._names[key] for key, _ in targets))
        filled = dict.fromkeys(key for key, path in targets if not path)
        self._keys = list(self._names if format.is_table else filled)
        leading = [result.name for result in results if result.leads]
        self._keys = [*leading, *(key for key in self._keys if key not in leading)]
        self._kept = [key for key in self._keys if isinstance(key, int) and key not in filled]
        self._kept += [] if self._is_akin else late
        self.carried = sorted({*self._kept, *self._reread()})

        main = targets[0][0] if isinstance(targets[0][0], str) else results[0].origin.keys[0]
        index_of = dict(zip(self._keys, count()))
        self.outline = Outline(
            self._schema({**metadata, "mep.name": main}),
            file,
            places=[key if isinstance(key, int) else None for key in self._keys],
            results=[index_of[key] for key in filled],
            dropped=[p for p in range(len(file.names)) if self._carries and p not in self._names],
            arrays=[(result.dtype, result.shape) for result in results],
            is_added=not all(result.replaces for result in results),
            is_report=metadata["mep.content"] == "rows",
        )

    def _give_distinct_names(self) -> None:
        """Unlike delimited text, other formats need one for each column."""
        file, taken, seen = self._file, set(self._file.names), set()
        for place, name in enumerate(file.names):
            is_spare = not (name and file.has_header) and Column(place) not in file.roles
            if is_spare and file.kind(Column(place)) == "other":  # As spreadsheets add them.
                del self._names[place]
                continue
            if name in seen:
                new = self._names[place] = next(
                    n for i in count(1) if (n := f"{name}.{i}") not in taken
                )
                taken.add(new)
                self.notes.append(Note(f"Another column called {name!r} became {new!r}."))
            seen.add(name)

    def _home_for(self, result: Result) -> _Home:
        origin, columns = result.origin, result.origin.columns
        is_like = result.is_like_origin and origin.file.is_table
        is_typed = is_like and not _is_text(origin.file) and not self._format.is_text
        if self._carries and result.replaces and is_like:
            keeps_structs = is_typed or self._format.name == "jsonl"
            if not keeps_structs and any(column.path for column in columns):
                raise MepError(
                    f"{origin.file.name}: in this format its structs become text, with the results "
                    "inside. Keep the format, or add the results as a column with -o FILE:NAME."
                )
            # Single floats have no form, which saves a call for each of thousands of classes.
            has_form = len(columns) == 1 or origin.is_joined or not is_float(result.dtype)
            stays_json = self._is_akin and self._format.name == "jsonl"
            result = replace(result, in_parts=origin.is_joined)
            return _Home(result, columns, has_form and (is_typed or stays_json))
        if self._carries and result.replaces and len(columns) == 1 and not columns[0].path:
            return _Home(result, columns, keeps_form=False)
        if self._carries and (result.replaces or result.drops_origin):
            for place in (column.place for column in columns if not column.path):
                del self._names[place]
        if self._format.is_table and result.name in self._names.values():
            way = "--rows FILE:NAME" if self._is_rows else "-o FILE:NAME, or output= in Python"
            raise MepError(
                f"{self._file.name}: already has a column {result.name!r}. "
                f"Give the results a new name, as in {way}."
            )
        self._names[result.name] = result.name
        is_as_deep = len(columns) == 1 and len(origin.shape) == 1 + len(result.line_shape)
        return _Home(result, [(result.name, ())], is_typed and is_as_deep and self._format.is_table)

    def _reread(self) -> Iterator[int]:
        """The places of the replaced columns whose old values matter."""
        for home in self._homes:
            if home.keeps_form and _is_text(home.result.origin.file):
                yield from home.result.origin.places

    def _schema(self, ours: Mapping[str, str]) -> pa.Schema:
        """That of a batch of no lines, with the metadata of the columns that keep their form."""
        file, is_typed = self._file, self._carries and not _is_text(self._file)
        held = pa.schema([file.schema.field(place) for place in self.carried])
        stored = pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in held.types], schema=held)
        columns = [pa.nulls(0, _plain_type(home.result)) for home in self._homes]
        like: dict[_Key, pa.Field] = {}
        if self._format.is_table:
            columns = self._columns(stored, columns)
            like = {place: file.schema.field(place) for place in self._kept if is_typed}
            for result, targets, keeps_form in self._homes:
                origin = result.origin
                if (keeps_form or len(targets) > 1) and not _is_text(origin.file):
                    for (key, _), column in zip(targets, origin.columns, strict=True):
                        like.setdefault(key, origin.file.field_of(column))
        fields = [
            typed.retyped(like[key], column.type).with_name(self._names[key])
            if key in like
            else pa.field(self._names[key], column.type)
            for key, column in zip(self._keys, columns, strict=True)
        ]
        older = {k: v for k, v in file.metadata.items() if self._carries and k not in _OUR_KEYS}
        schema = pa.schema(fields, {_bytes(k): _bytes(v) for k, v in {**older, **ours}.items()})
        return with_notes_updated(schema, file.schema) if is_typed and file.is_table else schema

    def _columns(self, stored: pa.RecordBatch, values: Sequence[pa.Array]) -> list[pa.Array]:
        columns: dict[_Key, pa.Array] = dict(zip(self.carried, stored.columns, strict=True))
        for name, value in self._constants.items():
            columns[name] = pa.repeat(value, len(values[0]))
        if self._kept and _is_text(self._file) and not self._is_akin:
            kept = stored.select(np.searchsorted(self.carried, self._kept).tolist())
            exported = self._file.exported(kept, self._kept)
            columns.update(zip(self._kept, exported.columns, strict=True))
        for home, own in zip(self._homes, values, strict=True):
            origin, parts = home.result.origin, _parts(home, own)
            for (key, path), column, part in zip(home.targets, origin.columns, parts, strict=False):
                if path or (home.keeps_form and key in columns):
                    columns[key] = origin.file.encode(columns[key], column, part)
                else:
                    columns[key] = origin.file.in_form_of(column, part) if home.keeps_form else part
        return [columns[key] for key in self._keys]

    def batches(
        self, carried: Sequence[pa.RecordBatch], values: Sequence[pa.Array]
    ) -> Iterator[pa.RecordBatch]:
        """As `_batch`, for lines whose carried columns may come in several parts, or in none."""
        start = 0
        for stored in carried or [None]:
            lines = len(values[0]) if stored is None else stored.num_rows
            yield self._batch(stored, [column.slice(start, lines) for column in values])
            start += lines

    def _batch(self, stored: pa.RecordBatch | None, values: Sequence[pa.Array]) -> pa.RecordBatch:
        """From the `carried` columns and an array for each result, all of the same lines."""
        if not self._format.is_table:
            return pa.RecordBatch.from_arrays(list(values), self.outline.schema.names)
        stored = pa.RecordBatch.from_arrays([], []) if stored is None else stored
        return pa.RecordBatch.from_arrays(self._columns(stored, values), schema=self.outline.schema)


def _is_text(file: File) -> bool:
    return FORMATS[file.format].is_text


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _plain_type(result: Result) -> pa.DataType:
    leaf = typed.stored_leaf(result.dtype)
    if not result.in_parts:
        return typed.nested_type(result.line_shape, leaf)
    shapes = enumerate(result.origin.shapes)
    return pa.struct([(str(at), typed.nested_type(shape[1:], leaf)) for at, shape in shapes])


def _as_stored(values: pa.Array, dtype: np.dtype, kind: pa.DataType) -> pa.Array:
    if pa.types.is_fixed_size_binary((leaves := lists.leaves_of(values)).type):  # bfloat16.
        wide = lists.to_numpy(leaves, dtype).astype(FLOAT32)
        values = lists.nested_like(values, lists.from_numpy(wide, lists.nulls_of(leaves)))
    return typed.conformed(values, kind)


def _parts(home: _Home, values: pa.Array) -> list[pa.Array]:
    """A result's values for each column that it goes to, as plain lists."""
    dtype, kind = home.result.dtype, _plain_type(home.result)
    if home.result.in_parts:
        return [_as_stored(values.field(at), dtype, part.type) for at, part in enumerate(kind)]
    values = _as_stored(values, dtype, kind)
    return [values] if len(home.targets) == 1 else _class_columns(values, len(home.targets))


def _class_columns(rows: pa.Array, classes: int) -> list[pa.Array]:
    """Slices of one array are much quicker to make than an array each."""
    leaves, lines = lists.elements_of(rows), len(rows)
    if not lines:
        return [leaves] * classes
    values, nulls = lists.to_numpy(leaves), lists.nulls_of(leaves)
    nulls = None if nulls is None else nulls.reshape(lines, classes).T.reshape(-1)
    whole = lists.from_numpy(lists.transposed(values.reshape(lines, classes)), nulls)
    whole = typed.cast(whole, leaves.type)
    return [whole.slice(index * lines, lines) for index in range(classes)]


def _notes(file: File, format: Format, dtype: np.dtype) -> Iterator[Note]:
    if format.is_text:
        ranges = (found for found in file.pandas_index if isinstance(found, dict))
        if any((r.get("name"), r.get("start"), r.get("step")) != (None, 0, 1) for r in ranges):
            yield Note("pandas' RangeIndex is no column, so text leaves it out.")
        if dtype != FLOAT64:
            yield Note(
                f"Text reads back as float64; verify it against scores with --dtype {dtype}."
            )
    elif format.is_table and is_bfloat16(dtype):
        yield Note(
            "Arrow has no bfloat16, so the values are stored as float32, exactly. "
            "Verify them with --dtype bfloat16."
        )


def _left_behind(
    file: File, constants: Collection[str], format: Format, results: Sequence[Result]
) -> list[Note]:
    written = {key for result in results for key in result.origin.keys}
    others = [name or "the index" for name in (*file.names, *constants) if name not in written]
    if not others or not (file.is_table or file.has_header):
        return []
    listed = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if len(others) > 5 else "")
    return [Note(f"Only the results were written as {format.name}, not {listed}.")]
