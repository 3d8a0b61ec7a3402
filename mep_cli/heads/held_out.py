"""Which rows are held out, and what their scores say of a head."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mep_cli.heads.state import ClassLists

_FOLDS = 5
_FEWEST_ROWS, _MOST_ROWS = 1500, 5000
_BINS = 48
_TEMPERATURES = 1e-3, 1e3


def folds(labels: ClassLists, outliers: np.ndarray, seed: int) -> list[np.ndarray]:
    """Parts to hold out in turn, each with a fair share of each class: a fifth of the rows, or
    several fifths if there are few. The only row of a class is in none, nor is an outlier."""
    first = labels.ids[labels.starts[:-1]]
    rows = np.setdiff1d(np.flatnonzero(np.bincount(labels.ids)[first] > 1), outliers, True)
    rows = np.random.default_rng(seed).permutation(rows)
    rows = rows[np.argsort(first[rows], kind="stable")]
    step = max(_FOLDS, len(rows) // _MOST_ROWS)
    count = min(len(rows), _FOLDS, -(-_FEWEST_ROWS * step // max(1, len(rows))))
    return [np.sort(rows[start::step]) for start in range(count)]


class Answers(NamedTuple):
    """Of some rows. Each has one value for each row, but `ranked`, which has one for each bin."""

    rows: np.ndarray
    leads: np.ndarray
    positives: np.ndarray  # The class that scores least.
    rivals: np.ndarray  # The negative that scores most.
    own: np.ndarray  # The mean score of the positives, less the highest score.
    ranked: np.ndarray  # The same for the middle one of each bin of the sorted scores.

    @classmethod
    def of(cls, rows: np.ndarray, scores: np.ndarray, labels: ClassLists) -> "Answers":
        """It spoils the scores."""
        edges, owners = bins(scores.shape[1]), labels.owners
        ranked = np.sort(scores)[:, -1 - (edges[:-1] + edges[1:] - 1) // 2]
        own = scores[owners, labels.ids]
        least = np.lexsort((own, owners))[labels.starts[:-1]]
        scores[owners, labels.ids] = -np.inf
        rivals = scores.argmax(axis=1)
        leads = own[least] - scores[np.arange(len(rows)), rivals]
        means, top = np.bincount(owners, own) / labels.sizes, ranked[:, :1]
        return cls(rows, leads, labels.ids[least], rivals, means - top[:, 0], ranked - top)

    @classmethod
    def joined(cls, parts: Iterable["Answers"]) -> "Answers":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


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
