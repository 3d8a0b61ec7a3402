"""The same number of highest classes for every row, by the quickest search that settles it."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from mep_cli.kernels.native.c_call import usable_cores
from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.place import Products
from mep_cli.products.shortlist import Needs
from mep_cli.products.sought import Sought
from mep_cli.rules.progress import Progress, no_progress

_ROWS, _LISTED = 4096, 2**19  # So many rows, with up to so many entries, share a pass.
_PART = 2**17


class Highest(NamedTuple):
    """Matrices, in any order in each row. A score of -inf stands for no class."""

    columns: np.ndarray
    scores: np.ndarray

    @classmethod
    def beside(cls, *parts: "Highest") -> "Highest":
        return cls(*map(np.hstack, zip(*parts, strict=True)))

    def of_rows(self, rows: np.ndarray) -> "Highest":
        return Highest(self.columns[rows], self.scores[rows])

    def only(self, count: int) -> "Highest":
        """The highest so many."""
        if self.scores.shape[1] <= count:
            return self
        places = np.argpartition(self.scores, -count)[:, -count:]
        return Highest(*(np.take_along_axis(each, places, 1) for each in self))


def _of_whole_rows(scores: np.ndarray, count: int) -> Highest:
    def of_part(part: np.ndarray) -> Highest:
        return Highest(np.broadcast_to(np.arange(part.shape[1]), part.shape), part).only(count)

    # A part's positions stay in the cache.
    parts = np.array_split(scores, min(len(scores), 1 + scores.size // _PART))
    with ThreadPoolExecutor(usable_cores()) as pool:
        return Highest(*map(np.vstack, zip(*pool.map(of_part, parts), strict=True)))


def highest(
    products: Products,
    matrix: ClassMatrix,
    sought: Sought,
    progress: Progress = no_progress,
) -> Highest:
    """Up to `sought.length` of the classes that each row does not name."""
    count, classes = len(sought.embeddings), len(matrix.vectors)
    shape, needs = (count, min(sought.length, classes)), Needs(negatives=sought.length)
    result = Highest(np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32))
    is_left = np.ones(count, bool)

    def parts(most: int) -> list[np.ndarray]:
        rows = np.flatnonzero(is_left)
        return np.array_split(rows, -(-len(rows) // most)) if len(rows) else []

    def keep(rows: np.ndarray, found: Highest) -> None:
        for whole, part in zip(result, found.only(shape[1]), strict=True):
            whole[rows, : part.shape[1]] = part
        is_left[rows] = False
        progress(count - np.count_nonzero(is_left), count)

    for length in products.lengths(matrix, needs):
        search = products.search(matrix, needs)
        for rows in parts(min(_ROWS, _LISTED // length)):
            found = search(sought.of_rows(rows)._replace(length=length))
            has_enough = np.count_nonzero(found.scores > -np.inf, axis=1) >= shape[1]
            is_done = np.where(has_enough, found.bar < np.inf, found.bar == -np.inf)
            keep(rows[is_done], Highest(found.columns, found.scores).of_rows(is_done))
    multiply = products.multiplier(matrix, is_seldom=True)
    for rows in parts(matrix.tile_rows):
        own = sought.of_rows(rows)
        scores = np.require(multiply(own.embeddings), requirements="W")
        scores[own.owners, own.named] = -np.inf
        keep(rows, _of_whole_rows(scores, shape[1]))
    return result
