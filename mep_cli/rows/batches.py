"""Cuts folded batches into chunks: by width, or by tile if the scores are products."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Protocol

import numpy as np

from mep_cli.products import shortlist
from mep_cli.products.place import Products
from mep_cli.products.shortlist import Shortlist
from mep_cli.rows import values
from mep_cli.rows.chunk import Batch, Chunk, Cut, both, finished, stand_ins
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.marks import Marker, label_marks
from mep_cli.rows.read import Aligned
from mep_cli.rows.sides import Sides
from mep_cli.rows.values import Lists
from mep_cli.rules.limits import check_classes

_NARROWEST = 16  # Ragged rows are padded to a power of two, so that few widths are compiled for.
_USUAL_LENGTH = 64  # Of a shortlist.
_MADE = {"mask": "entry", "unseen": "label"}  # The extents of what a marker adds.


class Watcher(Protocol):
    """A check of what only the rows can show. It changes nothing."""

    def see(self, batch: Aligned, rows: Lists) -> None: ...

    def check_end(self, classes: int | None) -> None: ...


def list_lengths(inputs: Inputs, cut: Cut, products: Products) -> list[int]:
    """Those of the shortlists to try. An input that has a value for each entry needs whole rows."""
    needs_all = inputs.against or inputs.by_entry - (inputs.common.keys() & {"where"})
    if needs_all or not (cut.needs and inputs.matrix):
        return []
    return products.lengths(inputs.matrix, cut.needs.with_more(cut.top or 0))


class Batches:
    """Iterate once, and call the marker's `check_chunks` when all their chunks have been used."""

    def __init__(
        self,
        inputs: Inputs,
        folded: Iterable[Aligned],
        cut: Cut,
        marker: Marker,
        watcher: Watcher,
        fold_chunk: Callable[[Chunk, Cut], Chunk],
        products: Products,
    ) -> None:
        self._inputs, self._folded, self._cut, self.marker = inputs, folded, cut, marker
        self._watcher, self._fold_chunk = watcher, fold_chunk
        self._sides, self._lengths = Sides(inputs, cut.dtype), list_lengths(inputs, cut, products)
        self._width, self._is_ragged, self._rows = inputs.width, False, 0
        self._is_on_a_device = not products.is_cpu
        if inputs.matrix:
            self._multiply = products.multiplier(inputs.matrix, is_seldom=bool(self._lengths))
        if inputs.matrix and cut.needs and self._lengths:
            self._search = products.search(inputs.matrix, cut.needs)

    @property
    def classes(self) -> int | None:
        """The length of the rows so far, unless it varies."""
        return None if self._is_ragged else self._width

    def __iter__(self) -> Iterator[Batch]:
        for aligned in self._folded:
            stored, chunks = self._cut_up(aligned)
            self._rows += len(stored)
            yield Batch(aligned, stored, map(self._seen, chunks))
        self.marker.check_end()
        self._watcher.check_end(self.classes)

    def _seen(self, chunk: Chunk) -> Chunk:
        self.marker.see(chunk)
        return chunk

    def _cut_up(self, aligned: Aligned) -> tuple[Lists, Iterable[Chunk]]:
        inputs, matrix = self._inputs, self._inputs.matrix
        stored = self._sides.stored(aligned, "first", self._rows)
        rows = floats = values.as_floats(stored, inputs.dtype, inputs.integers)
        if matrix:
            width = matrix.vectors.shape[1]
            if (at := floats.first_unlike(width)) is not None:
                what = f"{inputs.name}: row {self._rows + at} has"
                raise matrix.other_width(what, floats.lengths[at])
            rows = Lists(np.empty(0), np.broadcast_to(len(matrix.vectors), len(floats)), self._rows)
        self._note_widths(rows)
        self._watcher.see(aligned, rows)
        sides = self._sides.of(aligned, rows)
        self.marker.mark(aligned, rows, sides)
        if not matrix:
            return stored, list(self._of_scores(floats, sides))
        vectors = floats.filled(width).padded(width)
        shortlists, tiles = self._of_embeddings(vectors, sides, self._rows)
        is_at_hand = matrix.is_held or self._is_on_a_device
        # What is listed here is made while the last batch is being solved.
        if is_at_hand and self._lengths and len(rows) <= shortlist.ROWS:
            shortlists = list(shortlists)
        elif is_at_hand and not self._lengths and len(rows) <= matrix.tile_rows:
            tiles = list(tiles)
        return stored, chain(shortlists, tiles)

    def _note_widths(self, rows: Lists) -> None:
        if (absent := rows.absent) is not None:  # A null row has no length to differ in.
            rows = Lists(rows.values, rows.lengths[~absent])
        check_classes(rows.width or int(rows.lengths.max(initial=0)), self._inputs.name)
        self._width = self._width or rows.width
        self._is_ragged |= bool(len(rows)) and (rows.width is None or rows.width != self._width)

    def _of_scores(self, scores: Lists, sides: dict[str, Lists]) -> Iterator[Chunk]:
        first_row = scores.first_row
        if scores.width and scores.width == self._width and scores.absent is None:
            yield self._chunk(np.arange(len(scores)), scores.padded(), sides, first_row)
            return
        powers = np.frexp(np.maximum(scores.lengths, _NARROWEST) - 1)[1]
        powers = powers if scores.absent is None else np.where(scores.absent, 0, powers)
        for power in np.unique(powers).tolist():
            rows = np.flatnonzero(powers == power)
            own = {use: side.of_rows(rows) for use, side in sides.items()}
            if not power:
                yield self._fold_chunk(stand_ins(rows, first_row, own, self._cut.dtype), self._cut)
                continue
            real = np.arange(1 << power) < scores.lengths[rows, None]
            yield self._chunk(rows, scores.of_rows(rows).padded(1 << power), own, first_row, real)

    def _of_embeddings(
        self, vectors: np.ndarray, sides: dict[str, Lists], first_row: int
    ) -> tuple[Iterable[Chunk], Iterable[Chunk]]:
        """The shortlists, and then whole rows for all that those have left."""
        matrix, other, is_left = (
            self._inputs.matrix,
            self._inputs.against,
            np.ones(len(vectors), bool),
        )
        assert matrix

        def sides_of(rows: np.ndarray) -> dict[str, Lists]:
            is_all = len(rows) == len(vectors)
            return {use: side if is_all else side.of_rows(rows) for use, side in sides.items()}

        def shortlists() -> Iterator[Chunk]:
            for length in self._lengths:
                for rows in _split(np.flatnonzero(is_left), shortlist.rows_at_a_time(length)):
                    chunk = self._shortlisted(
                        rows, vectors[rows], sides_of(rows), first_row, length
                    )
                    if chunk and len(chunk.rows):
                        is_left[chunk.rows] = False
                        yield chunk

        def whole_rows() -> Iterator[Chunk]:
            for tile in _split(np.flatnonzero(is_left), matrix.tile_rows):
                products = self._multiply(matrix.scaled(vectors[tile]))
                theirs = other.multiply(other.scaled(vectors[tile])) if other else None
                for start in range(0, len(tile), matrix.chunk_rows):
                    rows = tile[part := slice(start, start + matrix.chunk_rows)]
                    chunk = self._chunk(rows, products[part], sides_of(rows), first_row)
                    chunk = chunk if theirs is None else replace(chunk, against=theirs[part])
                    yield replace(chunk, embeddings=vectors[rows])

        return shortlists(), whole_rows()

    def _shortlisted(
        self,
        rows: np.ndarray,
        vectors: np.ndarray,
        sides: dict[str, Lists],
        first_row: int,
        length: int,
    ) -> Chunk | None:
        """Those of the rows for which lists of that length suffice."""
        matrix, needs = self._inputs.matrix, self._cut.needs
        assert matrix and needs
        named = [sides[use] for use in ("positions", "sparse_ids") if use in sides]
        most = sum(int(each.lengths.max()) for each in named) + self.marker.most_named
        if most > 4 * max(length, _USUAL_LENGTH):
            return None
        named += self.marker.named(sides)
        columns = np.hstack([np.full((len(rows), 1), -1), *(n.padded(filler=-1) for n in named)])
        # In L1, a row needs more negatives than it has positives.
        scaled, length = matrix.scaled(vectors), max(length, min(most + 4, 2 * _USUAL_LENGTH))
        found = Shortlist.of(matrix, scaled, columns, length, needs.low, self._search)
        real = found.columns < len(matrix.vectors)
        chunk = self._chunk(rows, found.scores, sides, first_row, real, found)
        margin = (
            needs.margin if None in (needs.margin, sides.get("row_margins")) else chunk.row_margins
        )
        size = needs.negatives if chunk.sparse_ids is None else chunk.sparse_ids.shape[1]
        suffices = found.suffices(chunk.stored, chunk.marked(), size, margin)
        if needs.ranked or needs.high < np.inf:
            suffices &= found.has_highest(chunk.marked(), needs)
        if needs.temperature:
            chunk = replace(chunk, probabilities=(softmax := found.softmax(needs.temperature)))
            suffices &= ~np.isnan(softmax[:, 0])
        chunk = replace(chunk, embeddings=vectors)
        return chunk if suffices.all() else chunk.of_rows(np.flatnonzero(suffices))

    def _arrays(self, sides: dict[str, Lists], width: int) -> dict[str, np.ndarray]:
        arrays, by_use = {}, self._inputs.by_use
        for use in sides.keys() - {"positions"}:
            extent = by_use[use].extent if use in by_use else _MADE.get(use, "row")
            filler = {"O": None, "i": -1, "f": 0 if extent == "entry" else np.nan}
            own = {"entry": width, "row": 1, "pair": 2}.get(extent)
            arrays[use] = sides[use].padded(own, filler.get(sides[use].values.dtype.kind, 0))
        return arrays

    def _chunk(
        self,
        rows: np.ndarray,
        ranks: np.ndarray,
        sides: dict[str, Lists],
        first_row: int,
        real: np.ndarray | None = None,
        short: Shortlist | None = None,
    ) -> Chunk:
        inputs, (count, width) = self._inputs, ranks.shape
        arrays, total = self._arrays(sides, width), inputs.width or 0
        classes = short.columns if short else np.arange(width)
        for use, row in inputs.common.items():  # The values for padding are of no account.
            arrays[use] = row if real is None else row.take(classes, mode="clip")
        if (where := both(arrays.get("where"), real)) is not None:
            arrays["where"] = where
        marks = arrays.get("mask", np.full((count, 1), -1, np.int32))
        if "positions" in sides:
            marks = label_marks(sides["positions"], total if short else width)
        if short:
            marks, arrays["columns"] = short.places(marks, total), classes
            if "sparse_ids" in arrays:
                arrays["sparse_ids"] = short.places(arrays["sparse_ids"], total)
        chunk = Chunk(
            rows=rows, first_row=first_row, stored=ranks, ranks=ranks, marks=marks, real=real
        )
        chunk = self.marker.in_chunk(chunk.with_arrays(arrays), classes)
        return finished(self._fold_chunk(chunk, self._cut), self._cut)


def _split(rows: np.ndarray, most: int) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // most)) if len(rows) else []
