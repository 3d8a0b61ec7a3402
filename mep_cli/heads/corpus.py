"""A corpus on its way to a better ranking, one step of `ascent.py`'s solver at a time.

A step solves for the queries' margins with the documents as they stand for W0, and then gives each
document its length back. Only those that some query asks for keep their moves. Any other could only
be pushed down, and would then fail the first query that does ask for it.

So the others are searched once. The highest of them for each query are held beside the asked ones,
and only a tie can bring a document outside those into a query's first ten.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mep_cli.checks import ranks
from mep_cli.heads.ascent import Ascent, Tools
from mep_cli.heads.state import ClassLists, Embeddings, State, padded_zeros
from mep_cli.products.highest import Highest, highest
from mep_cli.products.matrix import ClassMatrix, quick_lengths, room_for
from mep_cli.products.sought import Sought
from mep_cli.rules.dtypes import FLOAT32, cast
from mep_cli.rules.tuning import PENALTIES

_MARGIN, _SWEEPS = 0.6, 2
# A query's negatives: so many, and more for each of a usual query's positives, up to a limit.
_NEGATIVES, _FOR_A_POSITIVE, _MOST_NEGATIVES = 16, 4, 128
_PAIRS = 512  # So many queries and documents stay in the cache.


class Queries(NamedTuple):
    """The queries. Documents go by their positions in the corpus."""

    values: np.ndarray  # float32 in C order, of length 1.
    positives: ClassLists  # At least one each, and none twice.
    gains: csr_array  # For nDCG, of each query and document.
    ideals: np.ndarray  # The most that each can gain.
    ignored: np.ndarray  # For each: a document that takes no part, or -1.
    # From documents to numbers, of which the lower wins a tie.
    tie_order: Callable[[np.ndarray], np.ndarray]


class Corpus:
    """The documents that are held go by their places among those. The asked ones come first."""

    def __init__(self, matrix: ClassMatrix, queries: Queries, tools: Tools, seed: int) -> None:
        self._queries, self._tools, self._seed = queries, tools, seed
        self._width, sizes = matrix.vectors.shape[1], queries.positives.sizes
        asked, places = np.unique(queries.positives.ids, return_inverse=True)
        self.positives = ClassLists.of(sizes, places)
        usual = int(np.quantile(sizes, 0.9))
        self._negatives = min(_NEGATIVES + _FOR_A_POSITIVE * usual, _MOST_NEGATIVES)

        others = self._search_others(matrix, asked)
        is_real = others.scores > -np.inf
        rest, places = np.unique(others.columns[is_real], return_inverse=True)
        self.documents, self._asked = np.append(asked, rest), len(asked)
        with room_for(8 * len(self.documents) * self._width, matrix.name):
            self._original, self._weights = (
                padded_zeros(len(self.documents), self._width) for _ in range(2)
            )
        scale, self._tie_order = self._gather(matrix), queries.tie_order(self.documents)
        self._others = Highest(np.zeros_like(others.columns), cast(others.scores * scale, FLOAT32))
        self._others.columns[is_real] = len(asked) + places
        self._lengths = quick_lengths(self._original[: len(asked)])
        self._start = self._negatives_among(self._original)
        self.restart()

    def _search_others(self, matrix: ClassMatrix, asked: np.ndarray) -> Highest:
        values, bias = self._queries.values, np.zeros(len(matrix.vectors), matrix.vectors.dtype)
        bias[asked] = -np.inf
        if len(asked) == len(bias):
            return Highest(np.empty((len(values), 0), np.int32), np.empty((len(values), 0)))
        sought = Sought.naming_none(np.asarray(values, bias.dtype), _NEGATIVES)
        progress = partial(self._tools.progress, unit="queries searched")
        return highest(self._tools.products, replace(matrix, bias=bias), sought, progress)

    def _gather(self, matrix: ClassMatrix) -> float:
        """All get one scale, which is returned. At it, a usual asked document has length 1."""
        pieces = matrix.pieces_of(self.documents[: self._asked])
        lengths = (
            np.ones(1) if matrix.is_cosine else np.hstack([quick_lengths(v) for _, v in pieces])
        )
        scale = 1 / float(np.median(lengths[lengths > 0])) if lengths.any() else 1.0
        order = np.argsort(self.documents)
        for here, vectors in matrix.pieces_of(self.documents[order]):
            self._original[order[here], : self._width] = vectors * scale
        return scale

    def _negatives_among(self, weights: np.ndarray) -> Highest:
        """The highest of each query."""
        asked = np.ascontiguousarray(weights[: self._asked, : self._width])
        matrix = ClassMatrix("the corpus", asked, None, False, np.inf)
        starts, ids, _ = self.positives
        sought = Sought(self._queries.values, starts, ids, self._negatives)
        found = Highest.beside(highest(self._tools.products, matrix, sought), self._others)
        found.columns[found.scores == -np.inf] = 0
        found.scores[self.documents[found.columns] == self._queries.ignored[:, None]] = -np.inf
        return found

    def restart(self) -> None:
        """Undoes all steps."""
        self._weights[:], self._rivals, self.steps = self._original, self._start, 0

    def _lists(self, rows: np.ndarray, negatives: int) -> ClassLists:
        """Each has its positives, and then its highest `negatives`."""
        own, (columns, scores) = (
            self.positives.take(rows),
            self._rivals.of_rows(rows).only(negatives),
        )
        sizes = own.sizes + np.count_nonzero(is_real := scores > -np.inf, axis=1)
        lists = ClassLists.of(sizes, np.empty(sizes.sum(), np.int32))
        is_own = np.arange(len(lists.ids)) < (lists.starts[:-1] + own.sizes).repeat(sizes)
        lists.ids[is_own], lists.ids[~is_own] = own.ids, columns[is_real]
        return lists

    def is_asked_by(self, rows: np.ndarray) -> np.ndarray:
        """For each document that is held."""
        return np.bincount(self.positives.take(rows).ids, minlength=len(self.documents)) > 0

    def step(self, rows: np.ndarray, is_last: bool = False) -> None:
        """For those queries. After one that `is_last`, the queries are not ranked again."""
        weights, positives = self._weights, self.positives.sizes[rows]
        state = State(
            embeddings=Embeddings(self._queries.values, np.zeros(self._width, np.float32), 1.0, 0),
            weights=weights,
            biases=np.zeros(len(weights), np.float32),
            penalty=PENALTIES[self.steps],
            places=rows,
            # At equal weights, a query with hundreds of positives would drown the others.
            softness=np.sqrt(positives, dtype=np.float32),
            margins=np.full(len(rows), _MARGIN, np.float32),
            positives=positives.astype(np.int32),
            lists=self._lists(rows, self._negatives),
        )
        ascent = Ascent(state, self._tools, self._seed + self.steps)
        for _ in range(_SWEEPS):
            ascent.sweep(np.arange(len(rows)))
        np.copyto(weights, self._original, where=~self.is_asked_by(rows)[:, None])
        asked = weights[: self._asked]
        lengths = quick_lengths(asked)
        factors = np.divide(self._lengths, lengths, out=np.ones_like(lengths), where=lengths > 0)
        asked *= factors[:, None]
        self.steps += 1
        if not is_last:
            self._rivals = self._negatives_among(weights)

    def _first_ten(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each of them: its query's place among the `rows`, the document, and its rank."""
        lists, values = self._lists(rows, _NEGATIVES), self._queries.values
        owners, scores = lists.owners, np.empty(len(lists.ids), np.float32)
        # One way of summing for all, so that copies of a document tie.
        for at in range(0, len(owners), _PAIRS):
            part = slice(at, at + _PAIRS)
            documents = self._weights[lists.ids[part], : self._width]
            scores[part] = np.einsum("ij,ij->i", values[rows[owners[part]]], documents)
        documents = self.documents[lists.ids]
        order = np.lexsort((self._tie_order[lists.ids], -scores, owners))
        found = np.arange(len(order)) - lists.starts[owners]
        return tuple(each[found < ranks.DEPTH] for each in (owners, documents[order], found))

    def count_best(self, documents: np.ndarray) -> int:
        """How many queries have the one that is given for them first. Below 0, none is."""
        rows = np.flatnonzero(documents >= 0)
        owners, found, places = self._first_ten(rows)
        return int(np.count_nonzero((places == 0) & (found == documents[rows[owners]])))

    def ndcg(self, rows: np.ndarray) -> np.ndarray:
        """Of each of those queries, in the whole corpus as it stands."""
        owners, documents, found = self._first_ten(rows)
        gained = self._queries.gains[rows[owners], documents] * ranks.DISCOUNTS[found]
        ideals = self._queries.ideals[rows]
        return np.bincount(owners, gained, len(rows)) / np.where(ideals > 0, ideals, np.inf)

    def moves(self) -> tuple[np.ndarray, np.ndarray]:
        """The documents that have moved, rising, and vectors in their new directions."""
        new, old = self._weights[: self._asked], self._original[: self._asked]
        moved = np.flatnonzero((new != old).any(axis=1))
        return self.documents[moved], new[moved, : self._width]
