"""Dual coordinate ascent, whose step is the projection.

It minimises `p/2 |W - W0|^2 + sum_i c_i loss(W x_i)`, where `loss` is half the square distance from
a row's scores to their L2 projection. Row i has dual values `a_i`, which are 0 but where entries
move, and `W = W0 + sum_i a_i x_i^T / p`. With `q = |x|^2 / p` and `s = W x - q a`, the best new `a`
for one row is `(project(s) - s) / (1/c + q)`. With `1/c = 0`, the margins are constraints.

Few entries move, so a *sweep* takes those steps on a short list of classes for each row. A *review*
computes all the scores, which renews the lists and shows how far the optimum can be.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import numpy as np

from mep_cli.heads import native, portable
from mep_cli.heads.state import ClassLists, Review, State
from mep_cli.kernels.native import loader
from mep_cli.kernels.native.c_call import usable_cores

_TILE_BYTES = 2**23, 31 * 2**20  # The first stays in cache. Up to the second, memory is reused.
_GOOD_ROWS, _LEAST_ROWS = 1000, 32  # With few rows, a product spends its time reading the weights.
_THREAD_SCORES = 2**19  # Fewer are not worth a thread.


def in_numpy(weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    return lambda embeddings: embeddings @ weights.T


@dataclass(frozen=True)
class Tools:
    """How the work is done, which changes a head by no more than its tolerance."""

    # From a head's weights to the function that multiplies embeddings with them.
    multiplier: Callable[[np.ndarray], Callable[[np.ndarray], np.ndarray]] = in_numpy
    is_native: bool = field(default_factory=lambda: not loader.why_missing())
    # Called with how many are done, how many there are if that is known, and their unit.
    progress: Callable[[float, float | None, str], None] = lambda done, total, unit: None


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

    def _reviews(self, room: int, slack: float, what: str) -> Iterator[tuple[Review, ClassLists]]:
        state, (weights, biases), cores = self.state, self.head(), usable_cores()
        multiply = self.tools.multiplier(weights)
        review = partial(self._passes.review, state, biases=biases, room=room, slack=slack)
        with ThreadPoolExecutor(cores) as pool:
            for first, tile in tiles(state.embeddings.values, state.places, len(weights)):
                self.tools.progress(first, len(state.places), f"rows, {what}")
                step = max(1 + _THREAD_SCORES // len(weights), -(-len(tile) // cores))
                shares = np.split(multiply(tile), range(step, len(tile), step))
                yield from (pool.map if shares[1:] else map)(review, count(first, step), shares)

    def review(self, room: int, slack: float, what: str) -> Review:
        """`what` names it to the user."""
        most = 2 * len(self.state.lists.ids) + room * len(self.state.places)
        # Only the part of these that is filled takes memory.
        ids, duals, end = np.empty(most, np.int32), np.empty(most, np.float32), 0
        found, sizes = [], []
        for seen, lists in self._reviews(room, slack, what):
            part = slice(end, end := end + len(lists.ids))
            ids[part], duals[part] = lists.ids, lists.duals
            found.append(seen)
            sizes.append(lists.sizes)
        self.state.lists = ClassLists.of(np.concatenate(sizes), ids[:end], duals[:end])
        self.reviews += 1
        return Review(*np.concatenate(found, axis=1))

    def contested(self) -> np.ndarray:
        """The rows that have a negative on their lists."""
        return np.flatnonzero(self.state.lists.sizes > self.state.positives)

    def sweep(self, rows: np.ndarray, relaxation: float = 1) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows in the order that they had, and their residuals."""
        order = self._random.permutation(rows)
        return order, self._passes.sweep(self.state, order, relaxation)
