"""Which rows are held out, and what their scores say of a head."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mep_cli.heads.state import ClassLists
from mep_cli.rules.errors import MepError

_FOLDS = 5
_FEWEST_ROWS, _MOST_ROWS = 1500, 5000
_FEWEST_KEYS = 30
_BINS = 48
_TEMPERATURES = 1e-3, 1e3


def _parts_at_random(
    labels: ClassLists, rows: np.ndarray, count: int, seed: int
) -> list[np.ndarray]:
    """Each has a fair share of each class."""
    rows = np.random.default_rng(seed).permutation(rows)
    rows = rows[np.argsort(labels.ids[labels.starts[rows]], kind="stable")]
    return [np.sort(rows[start::count]) for start in range(min(count, len(rows)))]


def _parts_by_key(keys: np.ndarray, count: int, seed: int) -> list[np.ndarray]:
    """As even as whole keys allow. The smallest come first, so that a huge key is seldom needed."""
    _, keys, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise MepError("all the rows have one key, so none can be held out. Split by another.")
    order = np.random.default_rng(seed).permutation(len(sizes))
    homes, totals = np.empty(len(sizes), int), [(0, part) for part in range(min(count, len(sizes)))]
    for key in order[np.argsort(-np.log2(sizes[order]).astype(int), kind="stable")].tolist():
        total, homes[key] = totals[0]
        heapq.heapreplace(totals, (total + int(sizes[key]), totals[0][1]))
    return [np.flatnonzero(homes[keys] == part) for _, part in sorted(totals)]


def are_lone(labels: ClassLists) -> np.ndarray:
    """Which rows are the only one of their class. Held out, they stand for the fresh rows of
    classes that the head has never seen."""
    return np.bincount(labels.ids)[labels.ids[labels.starts[:-1]]] == 1


def all_folds(labels: ClassLists, keys: np.ndarray | None, seed: int) -> list[np.ndarray]:
    """Each row is in one."""
    if keys is None:
        return _parts_at_random(labels, np.arange(len(labels.sizes)), _FOLDS, seed)
    return _parts_by_key(keys, _FOLDS, seed)


def folds(
    labels: ClassLists, keys: np.ndarray | None, outliers: np.ndarray, seed: int
) -> list[np.ndarray]:
    """Parts to hold out in turn: a fifth of the rows, or several fifths if there are few rows or
    keys. Without keys, an outlier is in none, and there are none if all rows are lone."""
    is_lone = are_lone(labels)
    rows = np.setdiff1d(np.flatnonzero(~is_lone), outliers, True)
    count = max(_FOLDS, len(rows) // _MOST_ROWS)
    if keys is None:
        parts = _parts_at_random(labels, rows, count, seed)
        are_few = np.cumsum([*map(len, parts)]) < _FEWEST_ROWS
        lone = np.random.default_rng(seed).permutation(np.flatnonzero(is_lone))
        parts = [np.union1d(part, lone[start::count]) for start, part in enumerate(parts)]
    else:
        parts = _parts_by_key(keys, count, seed)
        are_few = np.cumsum([*map(len, parts)]) < _FEWEST_ROWS
        are_few |= np.cumsum([len(np.unique(keys[part])) for part in parts]) < _FEWEST_KEYS
    return parts[: min(_FOLDS, are_few.sum() + 1)]


class Contests(NamedTuple):
    """For each row: its lowest label, the highest other class, and the one's lead on the other."""

    ups: np.ndarray
    downs: np.ndarray
    leads: np.ndarray


def contests(scores: np.ndarray, labels: ClassLists) -> Contests:
    """It leaves -inf in the places of the labels."""
    rows, owners, ups = np.arange(len(scores)), labels.owners, labels.ids
    if len(ups) > len(rows):
        ups = ups[np.lexsort((scores[owners, ups], owners))[labels.starts[:-1]]]
    lowest, scores[owners, labels.ids] = scores[rows, ups], -np.inf
    downs = scores.argmax(axis=1)
    return Contests(ups, downs, lowest - scores[rows, downs])


class Answers(NamedTuple):
    """Of some rows. Each has one value for each row, but `ranked`, which has one for each bin."""

    rows: np.ndarray
    positives: np.ndarray  # The one that scores least.
    rivals: np.ndarray  # The negative that scores most.
    leads: np.ndarray
    best: np.ndarray  # The highest score.
    is_right: np.ndarray  # Whether the class that has it is a positive.
    own: np.ndarray  # The mean score of the positives, less the highest score.
    ranked: np.ndarray  # The same for the middle one of each bin of the sorted scores.

    @classmethod
    def of(cls, rows: np.ndarray, scores: np.ndarray, labels: ClassLists) -> "Answers":
        """It spoils the scores."""
        edges, owners = bins(scores.shape[1]), labels.owners
        ranked = np.sort(scores)[:, -1 - (edges[:-1] + edges[1:] - 1) // 2]
        is_right = np.bincount(owners, labels.ids == scores.argmax(axis=1)[owners]) > 0
        means, best = np.bincount(owners, scores[owners, labels.ids]) / labels.sizes, ranked[:, 0]
        ups, downs, leads = contests(scores, labels)
        return cls(rows, ups, downs, leads, best, is_right, means - best, ranked - best[:, None])

    @classmethod
    def joined(cls, parts: Iterable["Answers"]) -> "Answers":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def only(self, chosen: np.ndarray) -> "Answers":
        return Answers(*(each[chosen] for each in self))

    def probabilities(self, temperature: float, classes: int) -> np.ndarray:
        """Of the best classes."""
        return 1 / (np.exp(np.maximum(self.ranked / temperature, -60)) @ np.diff(bins(classes)))


def bins(classes: int) -> np.ndarray:
    """The edges of bins of ranks, which grow, since the lower scores matter less and less."""
    return np.unique(np.append(0, np.geomspace(1, classes, _BINS).round().astype(int)))


def calibrate(answers: Answers, weights: np.ndarray, classes: int) -> tuple[float, float]:
    """The temperature at which a softmax has the least log loss, and its Brier score there.

    That score tells heads apart on fewer rows than the accuracy does, and follows the accuracy more
    closely than the log loss does.

    A little of each label is spread over all classes, as in Laplace's rule of succession, or rows
    that are all right would drive the temperature to 0.
    """
    scores, sizes = answers.ranked, np.diff(bins(classes)).astype(np.float32)
    weights, doubt = weights / weights.sum(), 1 / (len(weights) + 2)
    target = weights @ ((1 - doubt) * answers.own + doubt * (scores @ sizes) / classes)
    coldest, warmest = _TEMPERATURES
    low, high, sharpness = 1 / warmest, 1 / coldest, 5.0
    for _ in range(50):  # Newton's method, inside a bracket.
        odds = np.exp(np.maximum(scores * np.float32(sharpness), -60))
        totals = odds @ sizes
        own = np.exp(np.maximum(answers.own * sharpness, -60)) / totals
        means, squares = ((odds * power) @ sizes / totals for power in (scores, scores**2))
        slope, curvature = weights @ means - target, weights @ (squares - means**2)
        low, high = (sharpness, high) if slope < 0 else (low, sharpness)
        better = sharpness - slope / max(curvature, 1e-30)
        if abs(better - sharpness) < 1e-3 * sharpness or high < 1.001 * low:
            break
        sharpness = better if low < better < high else (low * high) ** 0.5
    return float(1 / sharpness), float(weights @ (1 - 2 * own + odds**2 @ sizes / totals**2))
