"""The search in the plain product, for what the screen cannot take, and for checking it."""

from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import numpy as np

from mep_cli.kernels.native.c_call import usable_cores
from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.sought import Found, Sought, as_matrices

# So many classes are multiplied at a time. A wide tile sets a higher bar at the start, and a
# narrow one stays in the cache, which counts for more if there are `_MANY` classes.
_WIDE_TILE, _NARROW_TILE, _MANY = 7 * 2**10, 2**11, 2**18
_LEAST_ROWS = 128  # For a thread of their own.
_CROWD = 8  # A row with this many times more entries above its bar than were sought is given up.


def search_plainly(matrix: ClassMatrix, sought: Sought) -> Found:
    embeddings, order = sought.embeddings, np.argsort(sought.named)
    rows, columns = sought.owners[order], sought.named[order]
    count, classes = len(embeddings), len(matrix.vectors)
    own = np.empty(len(rows), embeddings.dtype)
    width = 1 << (sought.length * 3 // 2 - 1).bit_length()
    step = max((_WIDE_TILE if classes < _MANY else _NARROW_TILE) // width, 2) * width
    tile, lowest = np.empty((count, step), embeddings.dtype), np.full(count, np.inf)
    # The product runs on all cores, so each takes a share of the rows in the search too.
    shares = np.array_split(np.arange(count), min(usable_cores(), count // _LEAST_ROWS or 1))
    searches = [_Highest(slice(share[0], share[-1] + 1), width) for share in shares]
    with ThreadPoolExecutor(len(searches)) as pool:
        for start in range(0, classes, step):
            tile = matrix.multiply(embeddings, slice(start, start + step), tile)
            if sought.wants_lowest:
                lowest = np.minimum(lowest, tile.min(axis=1))
            here = slice(*np.searchsorted(columns, [start, start + step]))
            at = rows[here], columns[here] - start
            own[order[here]], tile[at] = tile[at], -np.inf
            others = pool.map(methodcaller("add", tile, start), searches[1:])
            searches[0].add(tile, start)
            list(others)
    entries = [*map(np.concatenate, zip(*(search.finish() for search in searches), strict=True))]
    by_row = np.argsort(entries[0], kind="stable")  # It merges each tile's run.
    rows, columns, scores = (each[by_row] for each in entries)
    bar = np.concatenate([search.bar for search in searches])
    return Found(own, *as_matrices(rows, columns, scores, count, classes), bar, lowest)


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
            whole = tile.shape[1] // self.width * self.width
            self._slots = tile[:, :whole].reshape(self._count, -1, self.width).max(axis=1)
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
