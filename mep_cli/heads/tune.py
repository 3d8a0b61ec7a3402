"""How far a corpus is to be tuned: held-out queries choose the *strength*, a count of steps."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mep_cli.heads.ascent import Tools
from mep_cli.heads.corpus import Corpus, Queries
from mep_cli.heads.held_out import folds
from mep_cli.products.highest import highest
from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.sought import Sought
from mep_cli.rules.tuning import PENALTIES

_CANDIDATES = 10_000  # Only so many queries may be held out, and so have their copies sought.
# Near copies are within this share of the mean square distance between queries, or of rounding.
_NEAR, _ROUNDING, _NEIGHBOURS = 0.1, 1e-5, 4
_SURE = 2.5  # Standard errors. Chance gives one of the strengths so many in about 2% of all runs.
_TOLERATED = 0.01  # Of nDCG: what queries for new documents may be shown to lose.


class Trial(NamedTuple):
    """What the held-out queries have shown."""

    ndcgs: np.ndarray  # For each strength from 0, and each query.
    copies: np.ndarray  # A number that a query shares with its near copies.
    is_unshared: (
        np.ndarray
    )  # Whether none of its positives was one of a query that was learned from.

    def _gains(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """For each strength, those of the `chosen` queries. Near copies count as one."""
        groups = np.unique(self.copies[chosen], return_inverse=True)[1]
        for own in self.ndcgs[:, chosen] - self.ndcgs[0, chosen]:
            yield np.bincount(groups, own) / np.bincount(groups)

    def best_strength(self) -> int:
        """0 unless some gain is beyond chance. None may surely harm the unshared queries."""
        if not len(self.copies):
            return 0
        is_real = [
            own.sum() > _SURE * np.linalg.norm(own)
            for own in self._gains(np.ones(len(self.copies), bool))
        ]
        is_harmless = np.array(
            [
                len(own) < 2 or own.mean() + 2 * own.std(ddof=1) / len(own) ** 0.5 > -_TOLERATED
                for own in self._gains(self.is_unshared)
            ]
        )
        best = int(np.where(is_harmless, self.ndcgs.mean(axis=1), -1).argmax())
        return best if (is_real & is_harmless).any() else 0


def _joined(count: int, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """A number for each of `count`, which is the same for those that a chain of pairs links."""
    links = coo_array((np.ones(len(ours), bool), (ours, theirs)), (count, count))
    return connected_components(links, directed=False)[1]


def _near_copies(values: np.ndarray, candidates: np.ndarray, tools: Tools) -> np.ndarray:
    """A number for each query, which a candidate shares with all that are nearly the same."""
    matrix = ClassMatrix("the queries", values[candidates], None, True, 1)
    found = highest(tools.products, matrix, Sought.naming_none(values, _NEIGHBOURS))
    spread = 1 - np.square(values.mean(axis=0, dtype=float)).sum()
    ours, places = np.nonzero(found.scores >= 1 - _NEAR * spread - _ROUNDING)
    return _joined(len(values), ours, candidates[found.columns[ours, places]])


def _with_keys(copies: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Those that share either number get the same."""
    return _joined(2 * len(keys), copies, len(keys) + keys)[copies]


def try_strengths(
    corpus: Corpus, judged: Queries, keys: np.ndarray | None, most: int, tools: Tools, seed: int
) -> Trial:
    """Up to the `most`. A query is held out with its near copies and all that have its key."""
    total = len(judged.values)
    candidates = np.sort(np.random.default_rng(seed).permutation(total)[:_CANDIDATES])
    copies = _near_copies(judged.values, candidates, tools)
    groups = copies if keys is None else _with_keys(copies, keys)
    parts: list[np.ndarray] = []
    if np.ptp(groups[candidates]):
        parts = folds(judged.positives.take(candidates), groups[candidates], candidates[:0], seed)
    trials, done = [Trial(np.empty((most + 1, 0)), copies[:0], np.empty(0, bool))], count(1)
    for held in (candidates[part] for part in parts):
        learned = np.flatnonzero(~np.isin(groups, groups[held]))
        own = corpus.positives.take(held)
        is_unshared = np.bincount(own.owners, corpus.is_asked_by(learned)[own.ids]) == 0
        ndcgs = [corpus.ndcg(held)]
        for _ in range(most):
            corpus.step(learned)
            ndcgs.append(corpus.ndcg(held))
            tools.progress(next(done), most * len(parts), "steps on held-out queries")
        trials.append(Trial(np.array(ndcgs), copies[held], is_unshared))
        corpus.restart()
    return Trial(*(np.concatenate(each, axis=-1) for each in zip(*trials, strict=True)))


class Tuned(NamedTuple):
    trial: Trial
    strength: int
    documents: np.ndarray  # Those that have moved, rising.
    directions: np.ndarray


def tune(
    corpus: Corpus,
    judged: Queries,
    keys: np.ndarray | None,
    strength: int | None,
    tools: Tools,
    seed: int,
) -> Tuned:
    """At that `strength`, or else at the best."""
    most = len(PENALTIES) if strength is None else strength
    trial = try_strengths(corpus, judged, keys, most, tools, seed)
    strength = trial.best_strength() if strength is None else strength
    for step in range(1, strength + 1):
        corpus.step(np.arange(len(judged.values)), is_last=step == strength)
        tools.progress(step, strength, "steps on all queries")
    return Tuned(trial, strength, *corpus.moves())
