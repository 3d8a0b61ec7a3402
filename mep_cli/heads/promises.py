"""What a repair must promise: each row's labels lead all other classes by that row's *need*.

A *given* row has its labels from the user, and needs the margin. A *kept* row has the old head's
choice as its label, and needs its old gap, or the margin if that is less. A kept row that a given
one overrules *gives way*, and is no part of the problem. `repair.py` finds the head.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mep_cli.heads.ascent import tiles
from mep_cli.heads.held_out import Contests, contests
from mep_cli.heads.state import ClassLists
from mep_cli.rules.dtypes import FLOAT32, FLOAT64, cast, finfo

_LOPSIDED = 30  # The constant for the bias is about 5 times a feature of a sentence embedding.


class Head(NamedTuple):
    """A linear head, in the dtypes that are stored."""

    weight: np.ndarray
    bias: np.ndarray | None

    @property
    def dtype(self) -> np.dtype:
        """The coarser of the weight's and the bias's."""
        return min((each.dtype for each in self if each is not None), key=lambda d: d.itemsize)

    def scores(self, values: np.ndarray, places: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """In float64, a tile at a time."""
        turned = self.weight.astype(np.float64, copy=False).T
        bias = 0 if self.bias is None else self.bias.astype(np.float64)
        for first, tile in tiles(values, places, 2 * len(self.weight)):
            yield first, tile.astype(np.float64) @ turned + bias

    def contests(
        self, values: np.ndarray, places: np.ndarray, labels: ClassLists | None
    ) -> Contests:
        """Without `labels`, each row's label is its best class."""
        found = Contests(np.empty_like(places), np.empty_like(places), np.empty(len(places)))
        for first, scores in self.scores(values, places):
            rows = np.arange(len(scores))
            if labels is None:
                own = ClassLists.of(np.ones_like(rows), scores.argmax(axis=1))
            else:
                own = labels.take(first + rows)
            for whole, part in zip(found, contests(scores, own), strict=True):
                whole[first + rows] = part
        return found

    def joined(self) -> np.ndarray:
        """In float64, with the bias as a last column."""
        return np.column_stack([each.astype(np.float64) for each in self if each is not None])

    def split(self, joined: np.ndarray) -> "Head":
        """Undoes `joined`."""
        width = self.weight.shape[1]
        return Head(joined[:, :width], None if self.bias is None else joined[:, width])

    def moved(self, classes: np.ndarray, changes: np.ndarray) -> "Head":
        """By `changes` that are laid out as `joined` is. What does not change keeps its bits."""

        def moved(old: np.ndarray, change: np.ndarray) -> np.ndarray:
            new, part = old.copy(), old[classes]
            new[classes] = np.where(change, cast(part.astype(np.float64) + change, old.dtype), part)
            return new

        weight, bias = self.split(changes)
        if self.bias is None or bias is None:
            return Head(moved(self.weight, weight), None)
        return Head(moved(self.weight, weight), moved(self.bias, bias))


class Contradiction(Exception):
    """It is proven that no head serves these rows together."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


def _lengths(matrix: np.ndarray) -> np.ndarray:
    """Squares in float32 are quicker, so only those that leave its range are taken in float64."""
    squares = np.einsum("ij,ij->i", matrix, matrix).astype(np.float64)
    is_lost = ~((squares > 1e-30) & (squares < np.inf))
    squares[is_lost] = (matrix[is_lost].astype(np.float64) ** 2).sum(axis=1)
    return squares**0.5


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The rows that a new head must serve, and the test of whether one does: `lacks`."""

    old: Head
    values: np.ndarray
    margin: float
    # For each row:
    places: np.ndarray  # Which of the values is its own.
    labels: ClassLists
    needs: np.ndarray  # The lead that it must have. That is 0 for a kept tie.
    is_given: np.ndarray  # Or else it is kept.

    def among(self, classes: np.ndarray) -> "Problem":
        """Just these classes, in order, and their rows. A contradiction there is one here too."""
        is_inside = np.isin(self.labels.ids, classes)
        rows = np.flatnonzero(np.logical_and.reduceat(is_inside, self.labels.starts[:-1]))
        labels, (weight, bias) = self.labels.take(rows), self.old
        return Problem(
            old=Head(weight[classes], None if bias is None else bias[classes]),
            values=self.values,
            margin=self.margin,
            places=self.places[rows],
            labels=ClassLists.of(labels.sizes, classes.searchsorted(labels.ids)),
            needs=self.needs[rows],
            is_given=self.is_given[rows],
        )

    @cached_property
    def errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each row's lead: from products in float32, and from rounding the weights.

        Roundings mostly cancel, so these are a few standard deviations, and not bounds.
        """
        weight, bias = cast(self.old.weight, FLOAT64), self.old.bias
        root, largest = weight.shape[1] ** 0.5, cast(np.abs(weight).max(axis=0), FLOAT32)
        # Two bounds on the sum of a product's terms. The second is for features of unlike sizes.
        longest, bounds = _lengths(weight).max(), []
        for _, tile in tiles(self.values, self.places, 0):
            bounds.append(np.fmin(longest * _lengths(tile), root * _lengths(tile * largest)))
        terms = np.concatenate(bounds)
        rounding, offset = float(finfo(self.old.weight.dtype).eps) * terms / root, 0.0
        if bias is not None:
            offset = float(np.abs(bias[self.labels.ids]).max())  # Not one that rules a class out.
            rounding += float(finfo(bias.dtype).eps) * offset / 4
        return (2 * root + 4) * float(finfo(FLOAT32).eps) * (terms + offset), rounding

    @cached_property
    def aims(self) -> np.ndarray:
        """The needs, with room for any float32 product to find a given row's margin."""
        return self.needs + self.errors[0] * self.is_given

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of the rows, with the constant for the bias."""
        parts = [_lengths(tile) for _, tile in tiles(self.values, self.places, 0)]
        return np.hypot(np.concatenate(parts), self.old.bias is not None)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The greatest magnitude of each feature, and then of the constant for the bias."""
        parts = [np.abs(tile).max(axis=0) for _, tile in tiles(self.values, self.places, 0)]
        sizes = np.max(parts, axis=0).astype(np.float64)
        return sizes if self.old.bias is None else np.append(sizes, 1)

    @property
    def is_lopsided(self) -> bool:
        """Whether one feature dwarfs the usual one, as in a table. That slows the passes."""
        return bool(self.sizes.max() > _LOPSIDED * np.median(self.sizes[self.sizes > 0]))

    def contests(self, head: Head) -> Contests:
        return head.contests(self.values, self.places, self.labels)

    def lacks(self, head: Head) -> np.ndarray:
        """How much more lead each row must have, if any."""
        ups, downs, leads = self.contests(head)
        last_bits = np.minimum(1e-6 * self.errors[0], self.needs / 2)  # Of a float64 product.
        lacks = self.aims - last_bits * ~self.is_given - leads
        # A tie must stay one that the same class wins, or else become a clear lead.
        ties = np.flatnonzero((self.needs == 0) & ~((leads == 0) & (ups < downs)))
        lacks[ties] += 1e-9 * self.margin
        return np.maximum(lacks, 0)


def _overruled_copies(
    values: np.ndarray, labels: ClassLists, given: np.ndarray, kept: np.ndarray
) -> np.ndarray:
    """The kept copies of given rows, whose answer is not among those rows' labels.

    Given copies whose labels clash are the commonest contradiction, and the shortest to name.
    """
    # A few features tell most rows apart, so that only the rest need to be compared whole.
    sample = values[:, :: 1 + values.shape[1] // 8] + np.float32(0)  # -0 + 0 is 0.
    factors = np.arange(3, 3 + sample.shape[1], dtype=np.uint64) ** 15  # Any large ones will do.
    keys = sample.view(np.uint32) @ factors
    rows = np.append(given, kept)
    _, groups, sizes = np.unique(keys[rows], return_inverse=True, return_counts=True)
    rows = rows[(sizes[groups] > 1) & np.isin(keys[rows], keys[given])]

    seen, overruled = defaultdict[bytes, dict[frozenset[int], int]](dict), []
    for row, is_given in zip(rows.tolist(), np.isin(rows, given), strict=True):
        copies = seen[(values[row] + np.float32(0)).tobytes()]
        own = frozenset(labels.ids[labels.starts[row] : labels.starts[row + 1]].tolist())
        clashes = [other for theirs, other in copies.items() if own - theirs and theirs - own]
        if is_given and clashes:
            raise Contradiction(np.array([clashes[0], row]))
        if is_given:
            copies.setdefault(own, row)
        elif clashes:
            overruled.append(row)
    return np.array(overruled, int)


def _overruled_neighbours(
    values: np.ndarray, labels: ClassLists, mended: np.ndarray, kept: np.ndarray, cosine: float
) -> np.ndarray:
    """The kept rows that are so close to a mended one, whose labels lack their answer."""

    def directions(rows: np.ndarray) -> np.ndarray:
        return rows / np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)

    theirs, own = directions(values[mended]), labels.take(mended)
    has_label = np.zeros((labels.ids.max() + 1, len(mended)), bool)
    has_label[own.ids, own.owners] = True
    overruled = [kept[:0]]
    for first, tile in tiles(values, kept, 2 * len(mended)):
        rows, cosines = kept[first : first + len(tile)], directions(tile) @ theirs.T
        is_near = cosines >= cosine - 1e-12  # Rounding must not hide a cosine of 1.
        overruled.append(rows[(is_near & ~has_label[labels.ids[labels.starts[rows]]]).any(axis=1)])
    return np.concatenate(overruled)


def giving_way(
    values: np.ndarray,
    labels: ClassLists,
    given: np.ndarray,
    mended: np.ndarray,
    kept: np.ndarray,
    cosine: float | None,
) -> np.ndarray:
    """The kept rows that are let go. `mended` are the given rows that miss the margin."""
    copies = _overruled_copies(values, labels, given, kept)
    if cosine is None:
        return copies
    return np.union1d(copies, _overruled_neighbours(values, labels, mended, kept, cosine))
