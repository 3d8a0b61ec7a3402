"""What held-out answers say of when to abstain. `rules/cuts.py` has the form of the results."""

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from mep_cli.rules.cuts import AccuracyCuts, ScoreCuts

_DOUBT = 0.05
_STARTS = 1 / 16, 1 / 4, 1 / 2, 3 / 4  # Shares of the rows that are answered.
_STEPS, _SCORES = 128, 256


def _least_accuracy(is_right: np.ndarray, weights: np.ndarray, keys: np.ndarray | None) -> float:
    """Clopper and Pearson's bound. Rows count as fewer if their weights differ, or if those of one
    key go wrong together."""
    shares = weights / weights.sum()
    accuracy, rows = min(1.0, float(shares @ is_right)), 1 / (shares @ shares)
    level = _DOUBT / len(_STARTS)
    if keys is not None:
        if (count := np.count_nonzero(np.bincount(keys))) < 2:
            return 0
        spread = (np.bincount(keys, shares * (is_right - accuracy)) ** 2).sum()
        if (variance := spread * count / (count - 1)) > 1e-20:
            rows = min(rows, accuracy * (1 - accuracy) / variance)
        # Few keys show that variance only roughly (Korn and Graubard).
        rows *= (ndtri(level) / stdtrit(count - 1, level)) ** 2
    right, wrong = accuracy * rows, (1 - accuracy) * rows
    return float(betaincinv(right, wrong + 1, level)) if right else 0


def accuracy_cuts(
    probabilities: np.ndarray, is_right: np.ndarray, weights: np.ndarray, keys: np.ndarray | None
) -> AccuracyCuts:
    """The cut that looks best of many would flatter itself. So they are tested in a fixed order,
    from a few starts that share the doubt, and each test holds only if all since its start do
    (Angelopoulos and others, "Learn then Test")."""
    order = np.argsort(-probabilities, kind="stable")
    falling, is_right, weights = probabilities[order], is_right[order], weights[order]
    keys, shares = None if keys is None else keys[order], np.cumsum(weights) / weights.sum()
    steps = np.arange(1, _STEPS + 1) / _STEPS
    cuts = falling[np.searchsorted(shares, steps).clip(max=len(falling) - 1)]
    ends = np.searchsorted(-falling, -cuts, side="right")
    bounds = {
        end: _least_accuracy(is_right[:end], weights[:end], None if keys is None else keys[:end])
        for end in set(ends.tolist())
    }
    proven = np.zeros(_STEPS)
    for start in np.searchsorted(steps, _STARTS):
        run = np.minimum.accumulate([bounds[end] for end in ends[start:].tolist()])
        proven[start:] = np.maximum(proven[start:], run)
    is_best = proven > np.append(np.maximum.accumulate(proven[::-1])[-2::-1], 0)
    cuts = np.where(ends < len(falling), cuts, 0)
    return np.column_stack([proven, cuts, shares[ends - 1]])[is_best].tolist()


def score_cuts(best: np.ndarray, weights: np.ndarray) -> ScoreCuts:
    """A fresh row is one more among these, so it is below the k-th of n with chance k / (n + 1)."""
    order = np.argsort(best)
    shares = np.cumsum(weights[order]) / (weights.sum() + weights @ weights / weights.sum())
    places = np.unique(np.geomspace(1, len(best), _SCORES).astype(int)) - 1
    return np.column_stack([shares, best[order]])[places].tolist()
