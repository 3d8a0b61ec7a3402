"""Dual coordinate ascent, whose step is the projection.

It minimises `p/2 |W - W0|^2 + sum_i c_i loss(W x_i)`, where `loss` is half the square distance from
a row's scores to their L2 projection. Row i has dual values `a_i`, which are 0 but where entries
move, and `W = W0 + sum_i a_i x_i^T / p`. With `q = |x|^2 / p` and `s = W x - q a`, the best new `a`
for one row is `(project(s) - s) / (1/c + q)`. With `1/c = 0`, the margins are constraints.

Few entries move, so a *sweep* takes those steps on a short list of classes for each row. A *review*
finds each row's highest scores, which renews the lists and shows how far the optimum can be.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from mep_cli.heads import native, portable
from mep_cli.heads.state import ClassLists, Review, State
from mep_cli.kernels.native import loader
from mep_cli.kernels.native.c_call import usable_cores
from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.place import Multiply, Products
from mep_cli.products.screen import Screen
from mep_cli.products.sought import Sought
from mep_cli.rules.progress import Progress, no_progress

_TILE_BYTES = 2**23, 31 * 2**20  # The first stays in cache. Up to the second, memory is reused.
_GOOD_ROWS, _LEAST_ROWS = 1000, 32  # With few rows, a product spends its time reading the weights.
_THREAD_SCORES = 2**19  # Fewer are not worth a thread.
# Whole rows are quicker with fewer classes for each that is sought, or with fewer rows.
_LEAST_SHARE, _LEAST_SCREENED_ROWS = 100, 512
_SCREENED_ROWS = 2048  # For one turn of a thread.

_Part = tuple[np.ndarray, Review, ClassLists]  # Some rows, what they show, and their new lists.


@dataclass(frozen=True)
class Tools:
    """How the work is done, which changes a head by no more than its tolerance."""

    products: Products = field(default_factory=Products)
    is_native: bool = field(default_factory=lambda: not loader.why_missing())
    progress: Progress = no_progress

    def multiplier(self, weights: np.ndarray) -> Multiply:
        return self.products.multiplier(ClassMatrix("the head", weights, None, False, np.inf))


def tiles(values: np.ndarray, places: np.ndarray, classes: int) -> Iterator[tuple[int, np.ndarray]]:
    """Those rows, a few at a time, each tile with the number of its first."""
    fewest, most = (size // (4 * (classes + 4 * values.shape[1])) for size in _TILE_BYTES)
    rows = max(_LEAST_ROWS, fewest, min(_GOOD_ROWS, most))
    for first in range(0, len(places), rows):
        yield first, values.take(places[first : first + rows], axis=0)


class Ascent:
    def __init__(self, state: State, tools: Tools, seed: int) -> None:
        self.state, self.tools, self._random = state, tools, np.random.default_rng(seed)
        self._passes = native if tools.is_native else portable
        self.reviews = 0

    def head(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the biases for embeddings as they were given."""
        _, centre, scale, constant = self.state.embeddings
        weights = self.state.weights[:, : len(centre)] * scale
        shifts = np.einsum("kj,j->k", weights, centre, dtype=np.float64)
        return weights, (self.state.biases * constant - shifts).astype(np.float32)

    def _of_whole_rows(self, rows: np.ndarray, room: int, slack: float) -> Iterator[_Part]:
        state, (weights, biases), cores = self.state, self.head(), usable_cores()
        multiply = self.tools.multiplier(weights)

        def review(own: np.ndarray, products: np.ndarray) -> _Part:
            seen, lists = self._passes.review(state, own, products, biases, room, slack)
            return own, seen, lists

        with ThreadPoolExecutor(cores) as pool:
            for first, tile in tiles(state.embeddings.values, state.places[rows], len(weights)):
                step = max(1 + _THREAD_SCORES // len(weights), -(-len(tile) // cores))
                cuts, own = range(step, len(tile), step), rows[first : first + len(tile)]
                shares = np.split(own, cuts), np.split(multiply(tile), cuts)
                yield from (pool.map if cuts else map)(review, *shares)

    def _of_shortlists(self, length: int, room: int, slack: float) -> Iterator[_Part]:
        """Of the rows that the screen does not give up."""
        state, (weights, biases), count = self.state, self.head(), len(self.state.places)
        values, screen = state.embeddings.values, Screen(weights, biases)
        screen.pack(values[state.places[:: 1 + count // 512]], usable_cores())

        @np.errstate(all="ignore")
        def floors(rows: np.ndarray, sought: Sought) -> np.ndarray:
            """A list that ends with a class at rest has no use for one that scores less. A very
            long list gets a whole row, from which it can double."""
            last, sizes = state.lists.starts[rows + 1] - 1, np.diff(sought.starts)
            ids, negatives = state.lists.ids[last], sizes - state.positives[rows]
            scores = np.einsum("ij,ij->i", sought.embeddings, weights.take(ids, 0)) + biases[ids]
            rests = (state.lists.duals[last] == 0) & (negatives > 0) & (scores < np.inf)
            return np.where(negatives > 6 * length, np.inf, np.where(rests, scores, -np.inf))

        def review(first: int) -> _Part:
            rows = np.arange(first, min(count, first + _SCREENED_ROWS))
            starts = state.lists.starts[first : rows[-1] + 2]
            named = state.lists.ids[starts[0] : starts[-1]]
            sought = Sought(values.take(state.places[rows], 0), starts - starts[0], named, length)
            found = screen.search(sought, 1, floors(rows, sought))
            if not (is_found := found.bar < np.inf).all():
                rows, found = rows[is_found], found.of_rows(sought, is_found)
            return rows, *native.review(state, rows, found, biases, room, slack)

        with ThreadPoolExecutor(usable_cores()) as pool:
            parts = pool.map(review, range(0, count, _SCREENED_ROWS))
            yield (first := next(parts))
            if 4 * len(first[0]) >= min(count, _SCREENED_ROWS):  # Or else it does not pay.
                yield from parts
            pool.shutdown(cancel_futures=True)

    def _parts(self, room: int, slack: float) -> Iterator[_Part]:
        state, is_left = self.state, np.ones(len(self.state.places), bool)
        length = max(room, 2 * int(np.count_nonzero(state.lists.duals)) // len(is_left))
        has_many = (
            len(state.weights) >= _LEAST_SHARE * length and len(is_left) >= _LEAST_SCREENED_ROWS
        )
        if has_many and self.tools.is_native and self.tools.products.screens(state.weights):
            for part in self._of_shortlists(length, room, slack):
                is_left[part[0]] = False
                yield part
        if is_left.any():
            yield from self._of_whole_rows(np.flatnonzero(is_left), room, slack)

    def review(self, room: int, slack: float, what: str) -> Review:
        """`what` names it to the user."""
        count = len(self.state.places)
        most = 2 * len(self.state.lists.ids) + room * count
        # Only the part of these that is filled takes memory.
        ids, duals, end = np.empty(most, np.int32), np.empty(most, np.float32), 0
        found, order, sizes, done = np.empty((3, count), np.float32), [], [], 0
        for rows, seen, lists in self._parts(room, slack):
            part = slice(end, end := end + len(lists.ids))
            ids[part], duals[part], found[:, rows] = lists.ids, lists.duals, seen
            order.append(rows)
            sizes.append(lists.sizes)
            self.tools.progress(done := done + len(rows), count, f"rows, {what}")
        lists, rows = (
            ClassLists.of(np.concatenate(sizes), ids[:end], duals[:end]),
            np.concatenate(order),
        )
        self.state.lists = lists.take(np.argsort(rows)) if (np.diff(rows) < 0).any() else lists
        self.reviews += 1
        return Review(*found)

    def contested(self) -> np.ndarray:
        """The rows that have a negative on their lists."""
        return np.flatnonzero(self.state.lists.sizes > self.state.positives)

    def sweep(self, rows: np.ndarray, relaxation: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows in the order that they had, and their residuals."""
        order = self._random.permutation(rows)
        return order, self._passes.sweep(self.state, order, relaxation)
