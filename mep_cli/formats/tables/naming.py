"""Finds the columns that a name means or, without a name, the only ones that can be meant."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise

from mep_cli.formats.contents import Content
from mep_cli.formats.interface import Array
from mep_cli.formats.tables.columns import Columns
from mep_cli.formats.tables.table import Column, Kind, Table
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import warning

_NUMBERS: tuple[Kind, ...] = ("float", "int")
_SCALARS: dict[Content, tuple[Kind, ...]] = {
    "scores": _NUMBERS,
    "numbers": _NUMBERS,
    "mask": (*_NUMBERS, "bool"),
    "labels": _NUMBERS,
    "ids": (*_NUMBERS, "text"),
    "groups": (*_NUMBERS, "text"),
    "keys": (*_NUMBERS, "text"),
}
# Any column may be read as these too. Text keeps the type of its other use.
_ONLY_COMPARED = ("groups", "keys")


def _by_name(names: Sequence[str], columns: Sequence[Column]) -> dict[str, list[Column]]:
    found: dict[str, list[Column]] = {}
    for name, column in zip(names, columns, strict=True):
        found.setdefault(name, []).append(column)
    return found


class NamedTable(Table):
    @cached_property
    def _columns(self) -> dict[str, list[Column]]:
        return _by_name(self.names, range(len(self.names)))

    @cached_property
    def _fields(self) -> dict[str, list[Column]]:
        fields = self.fields()
        return _by_name([self.name_of(field) for field in fields], fields)

    def _matching(self, pattern: str) -> list[Column]:
        """An exact name wins over a glob, and a column over a field."""
        if exact := self._columns.get(pattern) or self._fields.get(pattern):
            if len(exact) > 1:
                raise MepError(f"{self.name}: two columns are called {pattern!r}. Rename one.")
            return exact
        matches: list[Column] = [
            i for i, n in enumerate(self.names) if fnmatchcase(n, pattern) and not self.is_index(i)
        ]
        return matches or [f[0] for name, f in self._fields.items() if fnmatchcase(name, pattern)]

    def _named(self, name: str) -> list[Column]:
        columns: list[Column] = []
        is_exact = name in self._columns or ("." in name and name in self._fields)
        for part in [name] if is_exact else name.split(","):
            if not (found := self._matching(part)):
                raise MepError(
                    f"{self.name}: has no column {part!r}. Use one of:  "
                    f"{self.arguments([*self.names, *self._fields])}"
                    f"{'' if self.has_header else self.count_hint}"
                )
            columns += found
        if len(set(columns)) < len(columns):
            raise MepError(f"{self.name}: {name!r} names a column twice. Name each once.")
        return columns

    def has(self, name: str) -> bool:
        with suppress(MepError):
            return bool(self._named(name))
        return False

    def _spelling(self, columns: Sequence[int]) -> str:
        """A short `:NAME` for the columns."""
        names = [self.names[column] for column in columns]
        if len(names) > 3:
            for pattern in (re.sub(r"\d+$", "", names[0]) + "*", "[0-9]*"):
                if [n for n in self.names if fnmatchcase(n, pattern)] == names:
                    return pattern
        return ",".join(names if len(names) <= 40 else [*names[:3], "...", names[-1]])

    def _only_candidate(self, content: Content, taken: Collection[str]) -> Sequence[Column]:
        kinds = {i: self.kind(i) for i, name in enumerate(self.names) if name not in taken}
        lists = [[i] for i, kind in kinds.items() if kind == "list"]
        scalars = [i for i, kind in kinds.items() if kind in _SCALARS[content]]
        floats = [i for i in scalars if kinds[i] == "float"]
        is_one_column = content not in ("scores", "mask")
        why = ""
        if content in _ONLY_COMPARED or (is_one_column and self.has_header):
            candidates = lists + [[i] for i in scalars]
        elif lists:
            wide = floats if content == "scores" else [i for i in scalars if kinds[i] == "bool"]
            candidates = [*lists, wide] if len(wide) > 1 else lists
        elif content == "scores" and 0 < len(floats) < len(scalars):
            whole = next(self.names[i] for i in scalars if kinds[i] == "int")
            why = f": column {whole!r} holds integers, so it may be an id"
            candidates = [floats, scalars] if len(floats) > 1 else [scalars]
        else:
            candidates = [scalars] if scalars else []
        if not candidates and content == "labels":  # They may be the names of classes.
            candidates = [[i] for i, kind in kinds.items() if kind == "text"]
        if not candidates:
            raise self._nothing_for(content)
        if len(candidates) > 1 or why:
            error = self.ambiguous(content, [self._spelling(found) for found in candidates], why)
            error.lists = [self.names[column] for (column,) in lists]
            raise error
        return candidates[0]

    def _nothing_for(self, content: Content) -> MepError:
        numeric = [n for n, (f, *_) in self._fields.items() if self.kind(f) in (*_NUMBERS, "list")]
        fix = "Check the file, or convert the column."
        if numeric:
            fix = f"Name a field of a struct, as one of:  {self.arguments(numeric)}"
        return MepError(
            f"{self.name}: has no column of numbers left for the {content} (it has "
            f"{', '.join(map(repr, self.names[:12]))}). {fix}"
        )

    def select(self, name: str | None, content: Content, taken: Collection[str]) -> Array:
        columns = self._only_candidate(content, taken) if name is None else self._named(name)
        if len(columns) > 1 and (name is None or "," not in name):
            self._note_order(columns)
        array = Columns(self, columns, content)
        for column in columns:
            other = self.contents.get(column)
            if other is None or other in _ONLY_COMPARED:
                self.contents[column] = content
            elif content not in _ONLY_COMPARED and (content, other) != ("scores", "scores"):
                raise MepError(
                    f"{self.name}: column {self.name_of(column)!r} is named for two uses. "
                    "Name it once."
                )
        return array

    def _note_order(self, columns: Sequence[Column]) -> None:
        names = [self.name_of(column) for column in columns]
        found = [re.fullmatch(r"\D*(\d{1,18})", name) for name in names]
        numbers = [int(match[1]) for match in found if match]
        if len(numbers) < len(columns):
            return
        for (earlier, a), (later, b) in pairwise(zip(names, numbers, strict=True)):
            if a > b:
                self.notes.append(
                    warning(
                        f"{self.name}: columns are classes in file order, where {earlier!r} comes "
                        f"before {later!r}. List them (FILE:a,b,c) for another order."
                    )
                )
                return
