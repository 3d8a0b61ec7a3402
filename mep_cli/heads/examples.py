"""The rows that a head is fitted on: each distinct one once, centred and scaled."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from mep_cli.heads.ascent import tiles
from mep_cli.heads.state import ClassLists, Embeddings
from mep_cli.heads.tags import with_between
from mep_cli.rules.errors import MepError

Scaling = Literal["common", "each"]  # One scale for all the columns, or a scale for each.

CONSTANT = 0.3  # Beside a length of 1. A larger one would let the biases move more freely.
_PRIOR_LENGTH = 2
_FAR = 10  # An outlier is so many times as far from the middle as 99% of the rows.
_GROUPS, _GROUP_ROWS = 16, 32  # Of the sample that shows how far each column usually reaches.
# A column's standard deviation, over the root mean square of them all:
_DEAD, _DROWNED, _FAINT, _LOUD = 1e-5, 1 / 4, 1 / 2, 8
_NEGLIGIBLE = 0.02  # Sentence embeddings may have a few dead columns, which must stay faint.
_LAST_BITS = 2.0**-20  # Of a column's mean. A smaller deviation may be no more than rounding.
_DEVIATIONS = 1e-36, 1e36  # Their inverses have to fit in float32.
_CACHED_ROWS = 128
_LONGEST_ROW = 1e15  # Once it is scaled. Its square has to fit in float32.


def _fingerprints(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A hash of all the bits of each row. Adding 0 turns -0 into 0."""
    factors = np.random.default_rng(0).integers(2**63, size=values.shape[1])
    parts = ((tile + 0).view(np.int32) @ factors for _, tile in tiles(values, rows, 0))
    return np.concatenate([np.empty(0, np.int64), *parts])


def _distinct(
    values: np.ndarray, labels: ClassLists, keys: np.ndarray | None, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those rows in an order that depends on their content alone, where each run of equal ones
    starts, and for each run a number that it shares with all that have the same embedding."""
    random = np.random.default_rng(0)
    sums = np.einsum("ij,j->i", values, random.standard_normal(values.shape[1], np.float32))
    _, prints, counts = np.unique(sums, return_inverse=True, return_counts=True)
    tied = rows[counts[prints[rows]] > 1]  # Such a sum is quick, but a large column hides others.
    finer = np.zeros(len(values), np.int64)
    finer[tied] = _fingerprints(values, tied)
    of_classes = random.integers(2**40, size=labels.ids.max() + 1)
    marks = np.diff(np.append(0, np.cumsum(of_classes[labels.ids]))[labels.starts])
    others = [marks] if keys is None else [keys, marks]
    rows = rows[np.lexsort([each[rows] for each in (*others, finer, prints)])]

    def are_like_the_last(*columns: np.ndarray) -> np.ndarray:
        return np.all([each[rows[1:]] == each[rows[:-1]] for each in columns], axis=0)

    suspects = np.flatnonzero(is_copy := are_like_the_last(prints, finer))
    for first, tile in tiles(values, rows[suspects], 0):
        own = suspects[first : first + len(tile)]
        is_copy[own] = (tile == values[rows[own + 1]]).all(axis=1)
    firsts = np.flatnonzero(np.append(True, ~(is_copy & are_like_the_last(*others))))
    return rows, firsts, np.append(0, np.cumsum(~is_copy))[firsts]


def _middle_and_reach(values: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each column, from a sample: its median, and how far from that all but a few rows stay."""
    middle = np.sort(values[places[:: 1 + len(places) // 64]], axis=0)
    middle = middle[len(middle) // 2]
    sample = places[:: 1 + len(places) // (_GROUPS * _GROUP_ROWS)]
    groups = (values[sample[at::_GROUPS]] for at in range(min(_GROUPS, len(sample))))
    farthest = np.sort([np.abs(group - middle).max(axis=0) for group in groups], axis=0)
    return middle, farthest[len(farthest) // 2].astype(float)


def _inverse(sizes: np.ndarray) -> np.ndarray:
    """0 for a size of 0, so that such a column counts for nothing."""
    return np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 0)


def _moments(
    values: np.ndarray, origin: np.ndarray, places: np.ndarray, shares: csr_array, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of `values[places] - origin`: each class's sum and each column's sum of squares, both by the
    shares, and each row's square length at that scale."""
    sums, squares = np.zeros((shares.shape[1], len(origin))), np.zeros(len(origin))
    of_rows, lengths = shares[:, [-1]].toarray()[:, 0], np.empty(len(places))
    factors = np.square(scale, dtype=float)
    for first, tile in tiles(values, places, 0):
        tile -= origin
        sums += shares[first : first + len(tile)].T @ tile
        for start in range(0, len(tile), _CACHED_ROWS):
            squared = tile[start : start + _CACHED_ROWS].astype(float)  # float32 might overflow.
            squared *= squared
            part = slice(first + start, first + start + len(squared))
            squares += of_rows[part] @ squared
            lengths[part] = squared @ factors
    return sums, squares, lengths


def _shares(labels: ClassLists, weights: np.ndarray, classes: int) -> csr_array:
    """Each row's part of the weight, in each of its classes. A last class has all the rows."""
    count, owners = len(weights), labels.owners
    cells = np.append(owners, np.arange(count)), np.append(labels.ids, np.full(count, classes))
    shares = np.append(weights[owners], weights) / weights.sum()
    return csr_array((shares.astype(np.float32), cells), (count, classes + 1))


def _explained(deviations: np.ndarray, sums: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The share of each column's variance that lies between the classes."""
    centred, totals = (sums - np.outer(totals, sums[-1]))[:-1], totals[:-1]
    return _inverse(totals) @ centred**2 / totals.sum() * _inverse(deviations**2)


def _without_rounding(
    deviations: np.ndarray, centre: np.ndarray, explained: np.ndarray, rows: int, classes: int
) -> np.ndarray:
    """A column that differs only in its last bits, and only by chance, counts as constant."""
    by_chance = (classes + 5 * (2 * classes) ** 0.5) / rows  # Far out in a chi-squared's tail.
    is_rounding = (deviations <= _LAST_BITS * np.abs(centre)) & (explained < by_chance)
    return deviations if is_rounding.all() else np.where(is_rounding, 0, deviations)


def _scalings(deviations: np.ndarray, explained: np.ndarray, sample: np.ndarray) -> list[Scaling]:
    """Those that are worth a trial, the likelier first.

    A common scale serves unless a column is in other units, or columns that matter are faint. Half
    of what matters is dealt equally, and half by how well each column alone tells the classes
    apart. That misses a column which matters only beside others.
    """
    if not (varies := deviations > 0).any():
        return ["common"]
    sizes = deviations[varies] / np.mean(deviations[varies] ** 2) ** 0.5
    telling = (explained / np.maximum(1 - explained, 1e-3))[varies] + 1e-9
    faint = np.average(sizes < _FAINT, weights=telling + telling.mean())
    are_embeddings = np.allclose(np.linalg.norm(sample, axis=1), 1, rtol=0.01)
    is_dead = (sizes <= _DEAD) & are_embeddings
    is_in_other_units = (sizes >= _LOUD) | ((sizes < 1 / _LOUD) & ~is_dead)
    if faint < _NEGLIGIBLE and not is_in_other_units.any():
        return ["common"]
    return ["each", "common"] if np.mean(sizes < _DROWNED) >= 0.5 else ["common", "each"]


def _spreads(
    values: np.ndarray, places: np.ndarray, weights: np.ndarray, deviations: np.ndarray
) -> np.ndarray:
    """As if only the rows where a column is not 0 had it, or a rare flag would become huge."""
    filled = sum(
        weights[first : first + len(tile)] @ (tile != 0) for first, tile in tiles(values, places, 0)
    )
    return deviations * _inverse(filled / weights.sum()) ** 0.5


class Labelled(NamedTuple):
    """The rows as they are given."""

    values: np.ndarray  # Finite float32 in C order.
    labels: ClassLists  # No row has one twice.
    weights: np.ndarray
    class_weights: np.ndarray
    keys: np.ndarray | None = None  # Numbers from 0. Rows that share one are held out together.
    are_tags: bool = False  # If so, a row without labels counts too.


@dataclass(frozen=True, kw_only=True)
class Examples:
    scalings: dict[Scaling, Embeddings]  # Those that are worth a trial, the likelier first.
    are_tags: bool  # If so, each row's labels end with one more class: see tags.py.
    # For each example:
    places: np.ndarray
    labels: ClassLists
    keys: np.ndarray | None
    vectors: np.ndarray  # A number that is the same where the embedding is.
    weights: np.ndarray  # With those of its copies.
    costs: np.ndarray  # The same, times the weight of its classes.

    of_given: np.ndarray  # For each row that was given: its example, or -1.
    outliers: np.ndarray  # These examples have no part in the centre, the scale and the prior.
    _shares: csr_array
    _sums: np.ndarray  # Of the centred rows of each class, by those shares.

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, given: Labelled) -> "Examples":
        """A row with no label, or with no weight, is left out."""
        values, labels, weights, class_weights, keys, are_tags = given
        if are_tags:
            labels, class_weights = (
                with_between(labels, len(class_weights)),
                np.append(class_weights, 1),
            )
        of_classes = np.bincount(labels.owners, class_weights[labels.ids], len(weights))
        costs = np.where(weights > 0, weights * of_classes / np.maximum(labels.sizes, 1), 0)
        rows = np.flatnonzero(costs)
        if (used := np.count_nonzero(np.bincount(labels.take(rows).ids))) < 2:
            found = "one class" if used and not are_tags else "no class"
            raise MepError(f"a head needs two classes or more, but all the rows have {found}.")
        rows, firsts, vectors = _distinct(values, labels, keys, rows)
        of_given = np.full(len(weights), -1)
        of_given[rows] = np.arange(len(firsts)).repeat(np.diff(firsts, append=len(rows)))
        weights, costs = (np.add.reduceat(each[rows], firsts) for each in (weights, costs))
        places, labels = rows[firsts], labels.take(rows[firsts])

        # From a median, a column that is constant is exactly 0, however large it is.
        middle, reach = _middle_and_reach(values, places)
        counted, shares = weights.copy(), _shares(labels, weights, len(class_weights))
        sums, squares, lengths = _moments(values, middle, places, shares, _inverse(reach))
        usual = np.quantile(lengths, 0.99, method="lower")
        outliers = np.flatnonzero((lengths > _FAR**2 * usual) & (usual > 0))
        if len(outliers):
            counted[outliers] = 0
            shares = _shares(labels, counted, len(class_weights))
            sums, squares, _ = _moments(values, middle, places, shares, _inverse(reach))
        deviations = np.maximum(squares - sums[-1] ** 2, 0) ** 0.5
        smallest, largest = _DEVIATIONS
        if deviations.any() and not smallest < deviations.max() < largest:
            raise MepError("the embeddings are too large or too small for float32. Scale them.")
        centre, totals = (middle + sums[-1]).astype(np.float32), shares.sum(axis=0)
        explained = _explained(deviations, sums, totals)
        sums -= np.outer(totals, centre - middle)
        deviations = _without_rounding(deviations, centre, explained, len(places), int(used))

        scalings = {}
        for scaling in _scalings(deviations, explained, values[places[:_CACHED_ROWS]]):
            scale = (deviations > 0).astype(float)
            if scaling == "each":
                scale /= np.maximum(_spreads(values, places, counted, deviations), smallest)
            scale /= np.linalg.norm(scale * deviations) or 1
            scalings[scaling] = Embeddings(values, centre, scale.astype(np.float32), CONSTANT)
            far = (tile for _, tile in tiles(values, places[outliers], 0))
            if any(np.abs((tile - centre) * scale).max() > _LONGEST_ROW for tile in far):
                raise MepError(
                    f"a row is over {_LONGEST_ROW:g} times as far from the middle as the others, "
                    "which is too far for float32. Mend or remove it."
                )
        return cls(
            scalings=scalings,
            are_tags=are_tags,
            places=places,
            labels=labels,
            keys=None if keys is None else keys[places],
            vectors=vectors,
            weights=weights,
            costs=costs,
            of_given=of_given,
            outliers=outliers,
            _shares=shares,
            _sums=sums,
        )

    def __len__(self) -> int:
        return len(self.places)

    def with_copies(self, rows: np.ndarray) -> np.ndarray:
        """And all that have one of their embeddings, under another label or key."""
        return np.flatnonzero(np.isin(self.vectors, self.vectors[rows], kind="table"))

    def prior(self, scaling: Scaling, without: np.ndarray) -> np.ndarray:
        """W0, with the biases as its last column: each class's mean, at a fixed length.

        A class that has no rows but those it is `without` gets 0.
        """
        values, centre, scale, constant = self.scalings[scaling]
        shares = self._shares[without]
        sums = self._sums.copy()
        for first, tile in tiles(values, self.places[without], 0):
            tile -= centre
            sums -= shares[first : first + len(tile)].T @ tile
        totals = self._shares.sum(axis=0) - shares.sum(axis=0)
        prior = np.column_stack([sums * scale, totals * constant])[:-1]
        has_rows = ((self._shares > 0).sum(axis=0) > (shares > 0).sum(axis=0))[:-1]
        lengths = np.maximum(np.linalg.norm(prior, axis=1), np.finfo(np.float32).tiny)
        return (prior * (_PRIOR_LENGTH * has_rows / lengths)[:, None]).astype(np.float32)
