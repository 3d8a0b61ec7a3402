"""Of the products with many classes, the few that matter: some that are named, and the highest.

A negative that stays where it is has no say in the level. So a row's positives and highest
negatives give the targets of the whole row, if those that are left out are too low to move.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from mep_cli.checks.extremes import Marked
from mep_cli.kernels.native.c_call import usable_cores
from mep_cli.products.matrix import ClassMatrix
from mep_cli.rules.dtypes import FLOAT64, cast
from mep_cli.rules.frozen import frozen
from mep_cli.rules.movement import Movement
from mep_cli.rules.rows import Norm

ROWS = 1024  # So many embeddings share one pass over the class matrix.
# So many classes are multiplied with them at a time. A wide tile sets a higher bar at the start,
# and a narrow one stays in the cache, which counts for more if there are `_MANY` classes.
_WIDE_TILE, _NARROW_TILE, _MANY = 7 * 2**10, 2**11, 2**18
_LISTED = 2**19  # The entries that are sought at a time, in all rows.
_LEAST_SHARE = 256  # Unless a row is so many times longer than its list, it is quicker whole.
_LEAST_ROWS = 128  # For a thread of their own.
_CROWD = 8  # A row with this many times more entries above its bar than were sought is given up.


@frozen
class Needs:
    """What a command has to see of each row, if that is less than all."""

    negatives: int = 1  # So many of the highest.
    margin: float | None = None  # Also all that move at it in L2, or at any margin of the row's.
    low: float = -np.inf  # Also all that are below this.

    @classmethod
    def of(cls, negatives: int, margin: float, norm: Norm, movement: Movement) -> "Needs":
        all_count = norm == "l2" and movement.move == "both"
        return cls(negatives, margin if all_count else None, movement.low)

    def lengths(self, classes: int) -> list[int]:
        """Of the lists to try in turn. A long one costs little beside the products of many."""
        first = max(2 * self.negatives, min(max(classes // 1024, 64), 160))
        if first * _LEAST_SHARE > classes:
            return []
        return [length for length in (first, 16 * first) if length <= min(_LISTED, classes // 6)]


def rows_at_a_time(length: int) -> int:
    return min(ROWS, max(1, _LISTED // length))


class Sought(NamedTuple):
    embeddings: np.ndarray
    # Of the entries that are named, each once, by rising column.
    rows: np.ndarray
    columns: np.ndarray
    length: int  # About so many others are sought in each row.
    wants_lowest: bool


class Found(NamedTuple):
    # Runs of rows, columns and scores: the named entries, and the others that are above the bar.
    entries: list[tuple[np.ndarray, ...]]
    bar: np.ndarray
    lowest: np.ndarray  # Each row's least score, if that is wanted.


Search = Callable[[Sought], Found]


@frozen
class Shortlist:
    columns: np.ndarray  # Rising in each row, and then the count of classes as padding.
    scores: np.ndarray
    bar: np.ndarray  # No entry that is left out is higher. It is +inf if nothing is known.

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls,
        matrix: ClassMatrix,
        embeddings: np.ndarray,
        named: np.ndarray,
        length: int,
        low: float,
        search: Search | None = None,
    ) -> "Shortlist":
        """About `length` entries a row, among which are the `named` columns. -1 names none."""
        count, classes = len(embeddings), len(matrix.vectors)
        rows, places = np.nonzero((named >= 0) & (named < classes))
        columns, rows = np.divmod(np.unique(named[rows, places] * np.int64(count) + rows), count)
        search = search or partial(_search_in_numpy, matrix)
        found = search(Sought(embeddings, rows, columns, length, low > -np.inf))
        # A product that overflows may be NaN, which is above no bar. A cast may cross the bound.
        is_sure = matrix.stays_finite(embeddings) & (
            found.lowest >= low + np.nan_to_num(abs(low) / 64, posinf=0)
        )
        rows, columns, scores = map(np.concatenate, zip(*found.entries, strict=True))
        matrices = _as_matrices(rows, columns, scores, count, classes)
        return cls(*matrices, np.where(is_sure, found.bar, np.inf))

    def places(self, columns: np.ndarray, classes: int) -> np.ndarray:
        """Where the named columns are in their rows. Any other number but -1 becomes -2."""
        rows = np.arange(len(columns))[:, None]
        keys = (rows * (classes + 1) + self.columns).reshape(-1)
        found = np.searchsorted(keys, rows * (classes + 1) + columns) - rows * self.columns.shape[1]
        others = np.where(columns == -1, -1, -2)
        return np.where((columns >= 0) & (columns < classes), found, others).astype(np.int32)

    @np.errstate(all="ignore")
    def suffices(
        self, stored: np.ndarray, marked: Marked, negatives: int, margin: float | np.ndarray | None
    ) -> np.ndarray:
        """For each row, whether its list has all that is needed. `stored` is its cast scores."""
        positive, bar = marked.mask(), self.bar[:, None]
        negative = (self.scores > bar) & ~positive & marked.where
        # In L1, the level is among the highest k + 1 entries.
        has_enough = negative.sum(axis=1) > np.maximum(negatives, positive.sum(axis=1))
        if margin is None:
            return has_enough
        # With the ceiling a little above the bar, negatives must drop more than positives rise.
        bar, x = cast(cast(bar, stored.dtype), FLOAT64), cast(stored, FLOAT64)
        bar = bar + 1e-6 * (np.abs(bar) + margin)
        rise = (bar + margin - x).clip(0).sum(axis=1, where=positive)
        return has_enough & (rise <= (x - bar).clip(0).sum(axis=1, where=negative))


def _search_in_numpy(matrix: ClassMatrix, sought: Sought) -> Found:
    embeddings, rows, columns, length, wants_lowest = sought
    count, classes = len(embeddings), len(matrix.vectors)
    own, width = np.empty(len(rows), embeddings.dtype), 1 << (length * 3 // 2 - 1).bit_length()
    step = max((_WIDE_TILE if classes < _MANY else _NARROW_TILE) // width, 2) * width
    tile, lowest = np.empty((count, step), embeddings.dtype), np.full(count, np.inf)
    # The product runs on all cores, so each takes a share of the rows in the search too.
    shares = np.array_split(np.arange(count), min(usable_cores(), count // _LEAST_ROWS or 1))
    searches = [_Highest(slice(share[0], share[-1] + 1), width) for share in shares]
    with ThreadPoolExecutor(len(searches)) as pool:
        for start in range(0, classes, step):
            tile = matrix.multiply(embeddings, slice(start, start + step), tile)
            if wants_lowest:
                lowest = np.minimum(lowest, tile.min(axis=1))
            here = slice(*np.searchsorted(columns, [start, start + step]))
            at = rows[here], columns[here] - start
            own[here], tile[at] = tile[at], -np.inf
            others = pool.map(methodcaller("add", tile, start), searches[1:])
            searches[0].add(tile, start)
            list(others)
    entries = [*(search.finish() for search in searches), (rows, columns, own)]
    return Found(entries, np.concatenate([search.bar for search in searches]), lowest)


class _Highest:
    """The entries of each row that are above a bar, which rises as more are seen.

    Column c belongs to slot c % width. The bar is the median of the slots' maxima, so half of the
    slots have an entry above it.
    """

    def __init__(self, rows: slice, width: int) -> None:
        self.rows, self.width = rows, width
        self.found: list[tuple[np.ndarray, ...]] = []  # Rows, columns and scores.
        self._count, self._fresh = rows.stop - rows.start, 0

    @np.errstate(all="ignore")
    def add(self, tile: np.ndarray, start: int) -> None:
        tile = tile[self.rows]
        if not start:
            self._slots = tile.reshape(self._count, -1, self.width).max(axis=1)
            self.bar = self._medians()
        busy, bar = np.arange(self._count), self.bar
        if start > _MANY:  # By now, few rows have anything above the bar.
            busy = np.flatnonzero(tile.max(axis=1) > bar)
            tile, bar = tile[busy], bar[busy]
        flat = np.flatnonzero(tile > bar[:, None])
        rows, columns = np.divmod(flat, tile.shape[1])
        rows, columns, scores = busy[rows], columns + start, tile.reshape(-1)[flat]
        np.maximum.at(self._slots.reshape(-1), rows * self.width + columns % self.width, scores)
        self.found.append((rows, columns, scores))
        self._fresh += len(flat)
        if start and self._fresh > self._slots.size // 2:
            self.prune()

    def finish(self) -> tuple[np.ndarray, ...]:
        self.prune()
        rows, columns, scores = self.found[0]
        return rows + self.rows.start, columns, scores

    def _medians(self) -> np.ndarray:
        return np.partition(self._slots, self.width // 2)[:, self.width // 2]

    def prune(self) -> None:
        rows, columns, scores = map(np.concatenate, zip(*self.found, strict=True))
        bar = np.maximum(self.bar, self._medians())
        kept = np.flatnonzero(scores > bar[rows])
        is_crowded = np.bincount(rows[kept], minlength=self._count) > _CROWD * self.width
        self.bar = np.where(is_crowded, np.inf, bar)
        kept = kept[~is_crowded[rows[kept]]] if is_crowded.any() else kept
        self.found, self._fresh = [(rows[kept], columns[kept], scores[kept])], 0


def _as_matrices(
    rows: np.ndarray, columns: np.ndarray, scores: np.ndarray, count: int, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Their width is a multiple of 128, so that few are compiled for."""
    order = np.argsort(rows * classes + columns, kind="stable")  # It merges each tile's run.
    lengths = np.bincount(rows, minlength=count)
    real = np.arange((lengths.max() // 128 + 1) * 128) < lengths[:, None]
    matrices = np.full(real.shape, classes, np.int32), np.zeros(real.shape, scores.dtype)
    matrices[0][real], matrices[1][real] = columns[order], scores[order]
    return matrices
