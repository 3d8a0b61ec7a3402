"""Where each row's positives rank, and the measures of retrieval that follow, as in trec_eval."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

DEPTH = 10
_RECALLS = 1, 5, 10
DISCOUNTS = 1 / np.log2(np.arange(2, DEPTH + 2))


def _count_in_rows(flags: np.ndarray) -> np.ndarray:
    """Several times as fast as `count_nonzero`, which goes by way of int64."""
    kind = np.uint8 if flags.shape[1] < 2**8 else np.uint16 if flags.shape[1] < 2**16 else np.uint32
    return np.einsum("ij->i", flags.view(np.uint8), dtype=kind)


def ranks_of_one(
    negatives: np.ndarray, rows: np.ndarray, own: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """From 0, and exact up to `DEPTH`, of those rows' only positives. The first wins a tie."""
    if 2 * len(rows) > len(negatives):  # A copy of them would cost more than the other rows do.
        bars = np.zeros(len(negatives), own.dtype)
        bars[rows] = own
        ranks = _count_in_rows(negatives > bars[:, None])[rows].astype(np.int64)
    else:
        ranks = _count_in_rows(negatives.take(rows, 0) > own[:, None]).astype(np.int64)
    close = np.flatnonzero(ranks < DEPTH)
    are_tied = negatives.take(rows[close], 0) == own[close, None]
    tied, others = np.divmod(np.flatnonzero(are_tied), negatives.shape[1])
    np.add.at(ranks, close[tied], others < places[close[tied]])
    return ranks


def leading_entries(
    scores: np.ndarray, tie_order: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, ...]:
    """The rows, the places and the ranks of each row's first `DEPTH`, other than those at -inf.

    `tie_order` takes rows and places, and gives numbers of which the lower wins a tie.
    """
    depth = min(DEPTH, scores.shape[1])
    least = np.maximum(np.partition(scores, -depth)[:, -depth, None], np.finfo(scores.dtype).min)
    rows, places = np.divmod(np.flatnonzero(scores >= least), scores.shape[1])
    places = places[np.lexsort((tie_order(rows, places), -scores[rows, places], rows))]
    ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return tuple(each[ranks < DEPTH] for each in (rows, places, ranks))


def ideal_gain(gains: Iterable[float]) -> float:
    best = sorted(gains, reverse=True)[:DEPTH]
    return float(DISCOUNTS[: len(best)] @ best)


def ideal_of_ones(counts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(DISCOUNTS))[np.minimum(counts, DEPTH)]


class Hits(NamedTuple):
    """Entries among the first `DEPTH`, by row and then by rank."""

    rows: np.ndarray
    ranks: np.ndarray
    is_positive: np.ndarray
    gains: np.ndarray


@dataclass
class Ranking:
    rows: int = 0
    # For each rank, sums over the rows: of recall, of nDCG, and of first positives.
    sums: np.ndarray = field(default_factory=lambda: np.zeros((3, DEPTH)))

    def add_single(self, counts: np.ndarray) -> None:
        """For each rank, how many rows have their only positive there."""
        self.sums += counts[:DEPTH]

    def add(self, hits: Hits, positives: np.ndarray, ideals: np.ndarray) -> None:
        """For each row: how many positives it has, found or not, and its best gain."""
        rows, ranks = hits.rows[hits.is_positive], hits.ranks[hits.is_positive]
        shares = hits.gains / np.where(ideals > 0, ideals, np.inf)[hits.rows]
        self.sums[0] += np.bincount(ranks, 1 / positives[rows], DEPTH)
        self.sums[1] += np.bincount(hits.ranks, shares, DEPTH)
        self.sums[2] += np.bincount(ranks[np.diff(rows, prepend=-1) > 0], minlength=DEPTH)

    def merge(self, other: "Ranking") -> None:
        self.rows, self.sums = self.rows + other.rows, self.sums + other.sums

    def means(self) -> dict[str, float]:
        recalls, gains, firsts = self.sums / self.rows
        return {f"recall_at_{k}": float(recalls[:k].sum()) for k in _RECALLS} | {
            f"mrr_at_{DEPTH}": float(firsts @ (1 / np.arange(1, DEPTH + 1))),
            f"ndcg_at_{DEPTH}": float(gains @ DISCOUNTS),
        }
