"""`groups`: an entry is a positive if its row and its column have the same id."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mep_cli.rows import values
from mep_cli.rows.chunk import Chunk, both
from mep_cli.rows.keys import plain_key
from mep_cli.rows.marks import Marker
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists, as_words
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.marks import Shape, Terms, show_shape
from mep_cli.rules.words import NULLS


class GroupIds(NamedTuple):
    """How one input's ids are read."""

    terms: Terms
    shape: Shape
    are_cells: bool  # Whether they are text, in which a number or a null has many spellings.
    ignored: tuple[int | str, ...]

    def of(self, given: Lists) -> list[int | str | None]:
        """Ids that are equal however they were stored. None matches nothing."""
        if given.width not in (1, None) or len(given.values) != len(given):
            raise MepError(
                f"{self.terms.name}: shape {show_shape(self.shape)} is not one id for each row or "
                "column. Give a flat array; a matrix of pairs goes to --mask."
            )
        given = given if given.values.dtype == bool else values.as_integers(given, self.terms)
        none: set[object] = {*values.NO_LABELS, *self.ignored, None, ""}
        ids = [None if id_ is None else plain_key(id_) for id_ in given.values.tolist()]
        if self.are_cells:
            none |= {id_ for id_ in ids if str(id_).lower() in NULLS}
        elif given.values.dtype.kind in "OUS":  # Here "1.0" was meant as a string.
            words = as_words(given.values).tolist()
            ids = [id_ if str(id_) == word else word for id_, word in zip(ids, words, strict=True)]
        for at in () if given.missing is None else np.flatnonzero(given.missing).tolist():
            ids[at] = None
        for at, id_ in enumerate(ids):
            if isinstance(id_, int) and id_ < 0 and id_ not in none:
                raise values.below_zero(id_, given.row_of(at), self.terms)
        return [None if id_ in none else id_ for id_ in ids]


@frozen
class Groups:
    """Those of the columns of a similarity matrix."""

    name: str
    codes: dict[int | str | None, int]  # A number for each id.
    columns: np.ndarray  # The code of each column, or -1.
    starts: dict[str, int]  # The first column of each of its files, by the real path.
    are_the_rows: bool  # Whether they are the rows' own.

    def other_count(self, found: str) -> MepError:
        problem = f"{self.name} has {len(self.columns):,} ids, but the scores have {found}."
        other_ways = (
            " If they are queries by gallery, add --column-groups; no diagonal is then ignored. If "
            "they are embeddings, add --cosine or --dot."
        )
        return MepError(f"{problem} Give one id for each.{other_ways * self.are_the_rows}")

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


class GroupMarker(Marker):
    def __init__(self, columns: Groups, ids: GroupIds, start: int | None) -> None:
        """If the rows are among the columns, from `start` on, none is its own positive."""
        self._columns, self._ids, self._start = columns, ids, start
        self.most_named = columns.largest

    def mark(self, batch: Aligned, rows: Lists, sides: dict[str, Lists]) -> None:
        """With the codes that the columns have, and -2 for an id that matches none."""
        groups = self._columns
        if (at := rows.first_unlike(len(groups.columns))) is not None:
            raise groups.other_count(f"{rows.lengths[at]:,} columns")
        codes = [groups.codes.get(id_, -2) for id_ in self._ids.of(sides["groups"])]
        sides["groups"] = Lists(np.array(codes, np.int32), sides["groups"].lengths)

    def named(self, sides: Mapping[str, Lists]) -> list[Lists]:
        return [self._columns.members(sides["groups"].values)]

    def in_chunk(self, chunk: Chunk, classes: np.ndarray) -> Chunk:
        marks = np.asarray(chunk.groups == self._columns.columns.take(classes, mode="clip"))
        where = chunk.where
        if self._start is not None:
            where = both(where, classes != (self._start + chunk.first_row + chunk.rows)[:, None])
        return replace(chunk, marks=marks, where=where)
