"""Sets of tags. One more class stands *between* each row's tags and the other classes.

Each row is fitted twice: its tags are to lead all else, and its tags with that class are to lead
the rest. That class's weights are then taken from all, so a tag is a score above a cut near 0.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from mep_cli.heads.held_out import bins
from mep_cli.heads.state import ClassLists

_SLOPES = 1e-3, 1e3


def with_between(labels: ClassLists, between: int) -> ClassLists:
    return ClassLists.of(labels.sizes + 1, np.insert(labels.ids, labels.starts[1:], between))


def without_between(labels: ClassLists) -> ClassLists:
    return ClassLists.of(labels.sizes - 1, np.delete(labels.ids, labels.starts[1:] - 1))


def twice(labels: ClassLists) -> tuple[np.ndarray, ClassLists]:
    """From labels `with_between`: the rows to fit, and their positives."""
    tagged = np.flatnonzero(labels.sizes > 1)
    tags = without_between(labels.take(tagged))
    both = ClassLists.of(np.append(labels.sizes, tags.sizes), np.append(labels.ids, tags.ids))
    return np.append(np.arange(len(labels.sizes)), tagged), both


class TagScores(NamedTuple):
    """Of some rows: each of their tags, and the middle one of each bin of their other classes."""

    rows: np.ndarray
    scores: np.ndarray
    counts: np.ndarray  # How many classes each stands for.
    is_tag: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, scores: np.ndarray, tags: ClassLists) -> "TagScores":
        """It spoils the scores."""
        edges, owners = bins(scores.shape[1]), tags.owners
        own, scores[owners, tags.ids] = scores[owners, tags.ids], -np.inf
        edges = np.minimum(edges, (scores.shape[1] - tags.sizes)[:, None])
        middles, counts = (edges[:, :-1] + edges[:, 1:] - 1) // 2, np.diff(edges)
        others = np.take_along_axis(np.sort(scores), -1 - middles.clip(0), 1)[counts > 0]
        return cls(
            np.append(rows[owners], rows[np.nonzero(counts)[0]]),
            np.append(own, others),
            np.append(np.ones(len(own)), counts[counts > 0]),
            np.arange(len(own) + len(others)) < len(own),
        )

    @classmethod
    def joined(cls, parts: Iterable["TagScores"]) -> "TagScores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def best_cut(self, weights: np.ndarray) -> tuple[float, float]:
        """The score above which micro-F1 is highest, and that. `weights` are of all rows."""
        order = np.argsort(-self.scores)
        scores, shares = self.scores[order], (weights[self.rows] * self.counts)[order]
        hits = np.cumsum(shares * self.is_tag[order])
        f1 = 2 * hits / (np.cumsum(shares) + hits[-1])
        last = int(np.where(np.diff(scores, append=-np.inf) < 0, f1, 0).argmax())
        below = scores[last + 1] if last + 1 < len(scores) else scores[last] - 1
        return (float(scores[last] / 2 + below / 2), float(f1[last])) if hits[-1] else (0, 0)

    def share_right(self, weights: np.ndarray, cut: float) -> float:
        """Of the rows: those whose whole set is."""
        wrong = np.unique(self.rows[(self.scores > cut) != self.is_tag])
        return float(1 - weights[wrong].sum() / weights[np.unique(self.rows)].sum())

    def calibrate(self, weights: np.ndarray) -> tuple[float, float, float]:
        """The slope and the offset that make scores log odds, by Platt's method, and their Brier
        score over the count of tags."""
        shares = weights[self.rows] * self.counts
        shares, tags, others = (
            shares / shares.sum(),
            self.is_tag.sum(),
            self.counts[~self.is_tag].sum(),
        )
        targets = np.where(self.is_tag, (tags + 1) / (tags + 2), 1 / (others + 2))
        terms, line = np.stack([self.scores, np.ones(len(shares))]), np.array([4.0, 0])
        for _ in range(50):  # Newton's method, with steps that are kept short.
            chances = expit(line @ terms)
            curvature = terms * (shares * chances * (1 - chances)) @ terms.T + 1e-12 * np.eye(2)
            step = np.linalg.solve(curvature, terms @ (shares * (targets - chances)))
            line += step / max(1, abs(step[0]) / line[0] * 2, abs(step[1]) / 2)
            line[0] = np.clip(line[0], *_SLOPES)
            if np.abs(step).max() < 1e-2:
                break
        errors = shares @ (expit(line @ terms) - self.is_tag) ** 2
        return float(line[0]), float(line[1]), float(errors / (shares @ self.is_tag or 1))
