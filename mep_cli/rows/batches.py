"""Cuts aligned batches into chunks: by width, or by tile if the scores are products."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from mep_cli.files import paths
from mep_cli.files.file import BATCH_BYTES
from mep_cli.rows import advice, pairs, shortlist, values
from mep_cli.rows.chunk import Batch, Chunk, both, finished, shifted, stand_ins
from mep_cli.rows.evidence import Doubts
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.keys import regrouped
from mep_cli.rows.labels import TELLING_ROWS, Unseen
from mep_cli.rows.marks import Labels, PositiveColumns, label_marks
from mep_cli.rows.matches import Matches
from mep_cli.rows.read import Aligned, read
from mep_cli.rows.shortlist import Needs, Search, Shortlist
from mep_cli.rows.sides import Sides
from mep_cli.rows.values import Lists
from mep_cli.rules import marks
from mep_cli.rules.dtypes import negated
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes
from mep_cli.rules.movement import Move
from mep_cli.rules.rows import Norm

_NARROWEST = 16  # Ragged rows are padded to a power of two, so that few widths are compiled for.


def aligned_batches(
    inputs: Inputs, size: int | None, carried: Sequence[int], sides: Sides
) -> Iterator[Aligned]:
    """Of `size` lines, or of as many as the files give."""
    sources = inputs.sources
    streamed = {use: each for use, each in inputs.all.items() if use not in inputs.common}
    lines = {each.file: inputs.shape[0] or (each.shape or [0])[0] for each in streamed.values()}
    others = (each for use, each in streamed.items() if use not in ("by", "query_ids"))
    used, in_step = {(each.file, key) for each in others for key in each.keys}, []
    for shared in chain(
        pairs.shared_ids(streamed, used, sources), pairs.shared_columns(lines, used, sources)
    ):
        if any(each.file.is_table for each in shared.inputs.values()):
            in_step.append(shared)
        else:  # Arrays can be read apart, and their lines may not be those of the scores.
            for _ in pairs.compared(read(shared.inputs), [shared]):
                pass
    ahead = {}
    if sources.shift and len(inputs.shape_of("first")) == 2:  # Sequences run across batches.
        ahead = {
            use: sources.shift for use in ("labels", "where") if inputs.extents.get(use) != "entry"
        }
    every = streamed | inputs.beside | pairs.inputs_of(in_step)
    batches = read(
        every,
        size,
        axes=inputs.axes | dict.fromkeys(inputs.beside, inputs.axes["first"]),
        carried=carried,
        ahead=ahead,
        unneeded=sides.settle_where,
    )
    batches = pairs.compared(batches, in_step)
    by = inputs.sides.get("by")
    return regrouped(batches, by.dtype, by.name) if by else batches


class Batches:
    """Iterate once. The scores are cast to `dtype`."""

    def __init__(
        self,
        inputs: Inputs,
        dtype: np.dtype,
        *,
        move: Move = "both",
        projection: tuple[float | None, Norm] | None = None,
        chunk_rows: int | None = None,
        carried: Sequence[int] = (),
        keeps_entries: bool = False,
        needs: Needs | None = None,
        doubts: Doubts | None = None,
        unseen: Unseen | None = None,
    ) -> None:
        """`keeps_entries` says that the caller holds a result for each entry of a batch. If it
        `needs` only some, the scores of many classes may come as shortlists.

        Log-probabilities are shifted for the margin and the norm of any `projection`.

        `doubts` are those of a whole dataset, which the caller checks. With `unseen`, a label
        that is no class of a head is entered there, and is no error.
        """
        self._inputs, self._sources, self._dtype, self._move = inputs, inputs.sources, dtype, move
        self._projection = projection if inputs.sources.log_probs else None
        self._needs, self._lengths = needs or Needs(), _list_lengths(inputs, needs)
        if self._lengths and not (chunk_rows or None in inputs.shape[1:-1]):
            chunk_rows = shortlist.ROWS
        self._carried, self._lines = carried, _lines_at_a_time(inputs, chunk_rows, keeps_entries)
        is_settled = set(inputs.sources.settled_columns or ()) == set(inputs.first.keys) != set()
        self._own_doubts = None if doubts or is_settled else Doubts(inputs)
        if self._own_doubts:
            self._own_doubts.check_start()
        self._sides = Sides(inputs, dtype)
        sources, doubts = inputs.sources, doubts or self._own_doubts
        self._labels = (
            Labels(inputs, doubts, unseen) if sources.labels and not sources.ids else None
        )
        listed = sources.positive_columns
        self._columns = None if listed is None else PositiveColumns(listed, inputs)
        self.matches = Matches(sources.judged) if sources.judged else None
        # `verify` judges targets that were made already, with that choice.
        is_open = not sources.own_id and inputs.spelling.command != "verify"
        self._watches_own_ids = bool(self.matches) and is_open
        self.is_part = bool(sources.first.dataset)  # If so, the qrels may match only other parts.
        self._rows = self._lines_read = 0
        self._width = None if inputs.is_long else inputs.shape[-1]
        self._is_ragged = False
        # For whole rows and for shortlists, unless NumPy is to take the products.
        self.multiply: Callable[[np.ndarray], np.ndarray] | None = None
        self.search: Search | None = None

    @property
    def classes(self) -> int | None:
        """The length of the rows so far, unless it varies."""
        return None if self._is_ragged else self._width

    @property
    def has_shortlists(self) -> bool:
        return bool(self._lengths)

    def __iter__(self) -> Iterator[Batch]:
        for aligned in aligned_batches(self._inputs, self._lines, self._carried, self._sides):
            self._inputs.watch.check()
            batch = self._batch(aligned)
            if self._watches_own_ids:
                batch = replace(batch, chunks=self._watched(batch.chunks))
            self._rows += len(batch.rows)
            self._lines_read += aligned.values.num_rows
            yield batch
        self._check_end()

    def _watched(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        assert self.matches
        for chunk in chunks:
            self.matches.see_own(chunk)
            yield chunk
        self.matches.check_own(self._inputs.spelling, TELLING_ROWS)

    def check_chunks(self) -> None:
        """Once all have been used, since those of embeddings are made only then."""
        if self.matches:
            self.matches.check_own(self._inputs.spelling)

    def _batch(self, aligned: Aligned) -> Batch:
        inputs, matrix = self._inputs, self._inputs.matrix
        stored = self._sides.lists(aligned, "first", self._rows)
        floats = values.as_floats(stored, inputs.dtype, inputs.sources.hints.integers)
        rows = floats
        if matrix:
            width = matrix.vectors.shape[1]
            if (at := floats.first_unlike(width)) is not None:
                what = f"{inputs.first.name}: row {self._rows + at} has"
                raise matrix.other_width(what, floats.lengths[at])
            rows = Lists(np.empty(0), np.broadcast_to(len(matrix.vectors), len(floats)), self._rows)
        self._check_rows(rows)
        sides = self._sides.of(aligned, rows)
        if inputs.sources.lower_is_better:
            floats = replace(floats, values=negated(floats.values))
        if self.matches:
            self.matches.mark(inputs, aligned, sides)
        elif self._labels:
            sides["positions"] = self._labels.positions(sides.pop("labels"), rows)
        elif self._columns and self._columns.lists:
            sides["mask"] = self._columns.mask(self._sides.lists(aligned, "owners of first", 0))
        elif self._columns:
            sides["positions"] = self._columns.labels(rows)
        if not matrix:
            return Batch(aligned, stored, list(self._of_scores(floats, sides)))
        tiles = self._of_embeddings(floats.filled(width).padded(width), sides, self._rows)
        is_one_tile = len(rows) <= matrix.tile_rows
        if self.search or (matrix.is_held and (self.has_shortlists or is_one_tile)):
            tiles = chain(list(islice(tiles, 1)), tiles)  # While the last batch is being solved.
        return Batch(aligned, stored, tiles)

    def _check_rows(self, rows: Lists) -> None:
        inputs = self._inputs
        if (absent := rows.absent) is not None:  # A null row has no length to differ in.
            rows = Lists(rows.values, rows.lengths[~absent])
        check_classes(rows.width or int(rows.lengths.max(initial=0)), inputs.first.name)
        self._width = self._width or rows.width
        self._is_ragged |= bool(len(rows)) and (rows.width is None or rows.width != self._width)
        is_flat = len(inputs.shape) == 1 and not (inputs.is_long or inputs.matrix)
        if is_flat and inputs.sources.mask and advice.are_probabilities(rows.values):
            raise MepError(
                f"{inputs.first.name}: may be one row, or one probability for each example. If it "
                f"is one row, reshape it to (1, {inputs.shape[0]}). {advice.TWO_CLASSES}"
            )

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
                yield stand_ins(rows, own, self._dtype)
                continue
            real = np.arange(1 << power) < scores.lengths[rows, None]
            yield self._chunk(rows, scores.of_rows(rows).padded(1 << power), own, first_row, real)

    def _of_embeddings(
        self, vectors: np.ndarray, sides: dict[str, Lists], first_row: int
    ) -> Iterator[Chunk]:
        matrix, left = self._inputs.matrix, np.arange(len(vectors))
        other = self._inputs.of_classes.against
        assert matrix

        def sides_of(rows: np.ndarray) -> dict[str, Lists]:
            is_all = len(rows) == len(vectors)
            return {use: side if is_all else side.of_rows(rows) for use, side in sides.items()}

        for length in self._lengths:
            tried, left = left, left[:0]
            for rows in _split(tried, shortlist.rows_at_a_time(length)):
                chunk = self._shortlisted(rows, vectors[rows], sides_of(rows), first_row, length)
                left = np.append(left, np.setdiff1d(rows, chunk.rows if chunk else left[:0]))
                yield from [chunk] if chunk and len(chunk.rows) else []
        for tile in _split(left, matrix.tile_rows):
            products = (self.multiply or matrix.multiply)(matrix.scaled(vectors[tile]))
            theirs = other.multiply(other.scaled(vectors[tile])) if other else None
            for start in range(0, len(tile), matrix.chunk_rows):
                rows = tile[part := slice(start, start + matrix.chunk_rows)]
                chunk = self._chunk(rows, products[part], sides_of(rows), first_row)
                chunk = chunk if theirs is None else replace(chunk, against=theirs[part])
                yield replace(chunk, embeddings=vectors[rows])

    def _shortlisted(
        self,
        rows: np.ndarray,
        vectors: np.ndarray,
        sides: dict[str, Lists],
        first_row: int,
        length: int,
    ) -> Chunk | None:
        """Those of the rows for which lists of that length suffice."""
        matrix, groups, needs = self._inputs.matrix, self._inputs.of_classes.groups, self._needs
        assert matrix
        named = [sides[use] for use in ("positions", "sparse_ids") if use in sides]
        if (
            sum(each.lengths.max() for each in named) + (groups.largest if groups else 0)
            > 4 * length
        ):
            return None
        named += [groups.members(sides["groups"].values)] if groups else []
        columns = np.hstack([np.full((len(rows), 1), -1), *(n.padded(filler=-1) for n in named)])
        scaled = matrix.scaled(vectors)
        found = Shortlist.of(matrix, scaled, columns, length, needs.low, self.search)
        real = found.columns < len(matrix.vectors)
        chunk = self._chunk(rows, found.scores, sides, first_row, real, found)
        margin = (
            needs.margin if None in (needs.margin, sides.get("row_margins")) else chunk.row_margins
        )
        size = needs.negatives if chunk.sparse_ids is None else chunk.sparse_ids.shape[1]
        suffices = found.suffices(chunk.stored, chunk.marked(), size, margin)
        return replace(chunk, embeddings=vectors).of_rows(np.flatnonzero(suffices))

    def _arrays(self, sides: dict[str, Lists], width: int) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for use in sides.keys() - {"positions"}:
            side = sides[use]
            extent = self._inputs.extents.get(use, "entry" if use == "mask" else "row")
            filler = {"O": None, "i": -1, "f": 0 if extent == "entry" else np.nan}
            own = {"entry": width, "row": 1, "pair": 2}.get(extent)
            arrays[use] = side.padded(own, filler.get(side.values.dtype.kind, 0))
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
        inputs, sources, (count, width) = self._inputs, self._sources, ranks.shape
        arrays, classes = self._arrays(sides, width), inputs.shape[-1] or 0

        def by_column(row: np.ndarray) -> np.ndarray:
            """From a value for each class. Those of padding are of no account."""
            return row if real is None else row.take(columns, mode="clip")

        columns = short.columns if short else np.arange(width)
        arrays |= {use: by_column(row) for use, row in self._sides.common.items()}
        arrays["where"] = both(arrays.get("where"), real)
        if "itself" in arrays:
            arrays["itself"] = columns == arrays["itself"]
            if sources.own_id == "ignore":
                arrays["where"] = both(arrays["where"], ~arrays["itself"])
        given = arrays.get("mask", np.full((count, 1), -1, np.int32))
        if "positions" in sides:
            given = label_marks(sides["positions"], classes if short else width)
        if short:
            given, arrays["columns"] = short.places(given, classes), columns
            if "sparse_ids" in arrays:
                arrays["sparse_ids"] = short.places(arrays["sparse_ids"], classes)
        if groups := inputs.of_classes.groups:
            given = arrays["groups"] == by_column(groups.columns)
            if sources.all_groups:  # The rows are among the columns, and none is its own positive.
                start = groups.starts.get(paths.real(inputs.sides["groups"].file.reader.path), 0)
                others = columns != (start + first_row + rows)[:, None]
                arrays["where"] = both(arrays["where"], others)
        chunk = Chunk(rows=rows, stored=ranks, ranks=ranks, marks=given, real=real, **arrays)
        if self._projection:
            chunk = shifted(chunk, first_row, inputs, self._move, *self._projection)
        return finished(chunk, self._dtype, inputs, self._move)

    def _check_end(self) -> None:
        """What only the whole of the rows can show."""
        inputs, rows = self._inputs, self._rows
        inputs.watch.check()
        for checked in (self._labels, self._own_doubts, self._columns):
            if checked:
                checked.check_end()
        for use, row in self._sides.common.items():
            rank = len(inputs.shape)
            fits_rows = len(inputs.shape_of(use)) == rank - 1 and rows == len(row) > 1
            if fits_rows and (rank == 2 or (self._lines_read == 1 and None in inputs.shape)):
                raise marks.row_or_column(len(row), inputs.terms(use), rank)
        is_all = inputs.sources.first.path and not inputs.sources.first.dataset
        if self.matches and not self.is_part:
            self.matches.check_end()
        if self.classes == 1 and rows > 1 and is_all and not inputs.matrix:
            raise MepError(f"{inputs.first.name}: each row has one score. {advice.TWO_CLASSES}")


def _split(rows: np.ndarray, most: int) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // most)) if len(rows) else []


def _list_lengths(inputs: Inputs, needs: Needs | None) -> list[int]:
    """Those of the shortlists to try. An input that has a value for each entry needs whole rows."""
    by_entry = {use for use, extent in inputs.extents.items() if extent == "entry"}
    by_entry |= {"against"} if inputs.sources.against_dot else set()
    if not (needs and inputs.matrix) or by_entry - (inputs.common & {"where"}):
        return []
    needs = replace(needs, negatives=needs.negatives + (inputs.sources.top or 0))
    return needs.lengths(len(inputs.matrix.vectors))


def _lines_at_a_time(inputs: Inputs, chunk_rows: int | None, keeps_entries: bool) -> int | None:
    """None leaves it to the files. Arrays get one number, so that their batches line up."""
    shape, matrix = inputs.shape_of("first"), inputs.matrix
    rows = max(1, math.prod(size or 1 for size in shape[1:-1]))  # In a line.
    if matrix and not chunk_rows:
        if None in shape[1:-1]:  # Lines of any length go by their bytes, or one by one.
            by_entry = {use for use, extent in inputs.extents.items() if extent == "entry"}
            return 1 if keeps_entries or by_entry - inputs.common else None
        # A tile, so that the next one's product is taken while this one is solved.
        vector_bytes = matrix.vectors.nbytes // len(matrix.vectors)
        chunk_rows = min(matrix.tile_rows, max(1, BATCH_BYTES // vector_bytes))
    if not (chunk_rows or inputs.first.file.is_table):
        # A row's results take room too, however narrow it is.
        chunk_rows = BATCH_BYTES // (8 if inputs.is_long else max(32, 4 * (shape[-1] or 0)))
        chunk_rows = max(1, chunk_rows)
    return chunk_rows and max(1, chunk_rows // rows)


def read_matches(inputs: Inputs, matches: Matches) -> None:
    """Until the qrels have named a positive."""
    inputs.read_by_rows()
    batches = Batches(inputs, inputs.dtype)
    batches.matches, batches.is_part = matches, True
    for _ in batches:
        if matches.has_any:
            break


def read_labels(inputs: Inputs, doubts: Doubts) -> None:
    """For as long as they have something to settle."""
    inputs.read_by_rows()
    for _ in Batches(inputs, inputs.dtype, doubts=doubts) if doubts.need_labels else ():
        if not doubts.need_labels:
            break
