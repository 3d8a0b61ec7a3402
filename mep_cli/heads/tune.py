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
_NEAR, _ROUNDING = 0.1, 1e-5
_TILE = 512  # So many queries are compared with the others at a time.
_LEAST_LEARNED = 0.1  # Of the queries. A trial on fewer would say little of a run on all.
_SURE = 2.5  # Standard errors. Chance gives one of the strengths so many in about 2% of all runs.
_TOLERATED = 0.01  # Of nDCG: what queries for new documents may be shown to lose.


class Trial(NamedTuple):
    """What the held-out queries have shown."""

    ndcgs: np.ndarray  # For each strength from 0, and each query.
    copies: np.ndarray  # A number that a query shares with its near copies.
    is_unshared: np.ndarray  # Whether no query that was learned from has one of its positives.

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


def _linked(count: int, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """A number for each of `count`, which is the same for those that a chain of pairs links."""
    links = coo_array((np.ones(len(ours), bool), (ours, theirs)), (count, count))
    return connected_components(links, directed=False)[1]


def _near_copies(values: np.ndarray, candidates: np.ndarray, tools: Tools) -> np.ndarray:
    """A number that candidates share if they are nearly the same. Any other query has that of the
    nearest such candidate, or else -1."""
    least = 1 - _NEAR * (1 - np.square(values.mean(axis=0, dtype=float)).sum()) - _ROUNDING
    ours, groups = values[candidates], np.arange(len(candidates))
    for start in range(0, len(ours), _TILE):
        stop = start + _TILE
        is_new = groups[start:stop, None] != groups[:stop]
        rows, others = np.nonzero((ours[start:stop] @ ours[:stop].T >= np.float32(least)) & is_new)
        groups = _linked(len(groups), groups[start + rows], groups[others])[groups]
    copies = np.full(len(values), -1)
    copies[candidates] = groups
    if len(rest := np.flatnonzero(copies < 0)):
        matrix = ClassMatrix("the queries", ours, None, True, 1)
        nearest, scores = highest(tools.products, matrix, Sought.naming_none(values[rest], 1))
        copies[rest] = np.where(scores >= least, groups[nearest], -1)[:, 0]
    return copies


def _splits(
    queries: Queries, copies: np.ndarray, keys: np.ndarray, candidates: np.ndarray, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some queries to hold out, and those that have neither their keys nor copies among them."""
    if not np.ptp(keys[candidates]):
        return
    for part in folds(queries.positives.take(candidates), keys[candidates], candidates[:0], seed):
        held = candidates[part]
        learned = np.flatnonzero(~(np.isin(keys, keys[held]) | np.isin(copies, copies[held])))
        if len(learned) >= _LEAST_LEARNED * len(keys):
            yield held, learned


def try_strengths(
    corpus: Corpus, queries: Queries, keys: np.ndarray | None, most: int, tools: Tools, seed: int
) -> Trial:
    """Up to the `most`."""
    candidates = np.sort(np.random.default_rng(seed).permutation(len(queries.values))[:_CANDIDATES])
    copies = _near_copies(queries.values, candidates, tools)
    splits = list(_splits(queries, copies, copies if keys is None else keys, candidates, seed))
    trials, done = [Trial(np.empty((most + 1, 0)), copies[:0], np.empty(0, bool))], count(1)
    for held, learned in splits:
        own = corpus.positives.take(held)
        is_unshared = np.bincount(own.owners, corpus.is_asked_by(learned)[own.ids]) == 0
        ndcgs = [corpus.ndcg(held)]
        for _ in range(most):
            corpus.step(learned)
            ndcgs.append(corpus.ndcg(held))
            tools.progress(next(done), most * len(splits), "of the steps for held-out queries")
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
    queries: Queries,
    keys: np.ndarray | None,
    strength: int | None,
    tools: Tools,
    seed: int,
) -> Tuned:
    """At that `strength`, or else at the best."""
    most = len(PENALTIES) if strength is None else strength
    trial = try_strengths(corpus, queries, keys, most, tools, seed)
    strength = trial.best_strength() if strength is None else strength
    for step in range(1, strength + 1):
        corpus.step(np.arange(len(queries.values)), is_last=step == strength)
        tools.progress(step, strength, "of the steps on all queries")
    return Tuned(trial, strength, *corpus.moves())
