"""`log_probs`: what to take from a row, so that its targets are log-probabilities again.

The projection of a shifted row is its shifted projection. So the scores are shifted first, and the
kernel then makes the margin hold in the stored bits, as it does for any scores.
"""

import numpy as np

from mep_cli.rules.movement import Move
from mep_cli.rules.rows import Norm

MOST_MASS = 1.05  # Rounded log-probabilities may add up to a little more than 1.
NO_SCORE = -9999.0  # OpenAI's and vLLM's servers give it for a token whose score they do not have.
NOISE = 1e-5  # A softmax in float32 may lose so much, in whatever dtype it is then stored.


def _total(terms: np.ndarray) -> np.ndarray:
    """Added in order, so that padding changes no bit."""
    return np.cumsum(terms, axis=1)[:, -1:]


def _level(raised: np.ndarray, signs: np.ndarray, norm: Norm, move: Move) -> np.ndarray:
    """The negatives are `raised` by the margin. They have the sign -1, and ignored entries 0."""
    if move == "positives":
        return raised.max(axis=1, where=signs < 0, initial=-np.inf, keepdims=True)
    if move == "negatives":
        return raised.min(axis=1, where=signs > 0, initial=np.inf, keepdims=True)
    order = np.argsort(-raised, axis=1, kind="stable")
    points, signs = (np.take_along_axis(each, order, 1) for each in (raised, signs))
    positives = (signs > 0).sum(axis=1, keepdims=True)
    if norm == "l1":
        return np.take_along_axis(points, np.minimum(positives, points.shape[1] - 1), 1)
    # Just below a point, the negatives down to it move, and the positives after it.
    counts = positives - np.cumsum(signs, axis=1)
    terms = np.where(np.isfinite(points), signs * points, 0)
    totals = _total(np.where(signs > 0, terms, 0)) - np.cumsum(terms, axis=1)
    last = np.maximum((counts * points > totals).sum(axis=1, keepdims=True) - 1, 0)
    return np.take_along_axis(totals, last, 1) / np.take_along_axis(counts, last, 1)


@np.errstate(all="ignore")
def mass_of(scores: np.ndarray, live: np.ndarray) -> np.ndarray:
    return _total(np.exp(np.where(live, scores, -np.inf)))


@np.errstate(all="ignore")
def log_totals(
    scores: np.ndarray,
    positive: np.ndarray,
    live: np.ndarray,
    left_out: np.ndarray,
    margin: float | np.ndarray,
    norm: Norm,
    move: Move,
) -> np.ndarray:
    """Of each row's projected probabilities and the mass that is `left_out`, in float64.

    It is 0 for a row that need not move, or has no answer.
    """
    signs = np.where(live, np.where(positive, 1, -1), 0)
    raised = np.where(live, scores + margin * (signs < 0), -np.inf)
    level = _level(raised, signs, norm, move)
    targets = np.where(positive, np.maximum(scores, level), np.minimum(scores, level - margin))
    totals = np.log(mass_of(targets, live) + left_out)
    lowest, highest = (_level(raised, signs, norm, side) for side in ("negatives", "positives"))
    return np.where((-np.inf < lowest) & (lowest < highest) & np.isfinite(totals), totals, 0)
