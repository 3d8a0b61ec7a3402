"""`--log-probs`: what to take from a row, so that its targets are log-probabilities again.

The projection of a shifted row is its shifted projection. So the scores are shifted first, and the
kernel then makes the margin hold in the stored bits, as it does for any scores.
"""

from dataclasses import replace

import numpy as np

from mep_cli.rows import values
from mep_cli.rows.chunk import Chunk, Cut, Fault, both, finished
from mep_cli.rows.ids import any_in_rows
from mep_cli.rules.dtypes import FLOAT64, cast, finfo
from mep_cli.rules.errors import MepError
from mep_cli.rules.movement import Move
from mep_cli.rules.rows import Norm
from mep_cli.rules.spelling import Spelling
from mep_cli.views.view import View

_MOST_MASS = 1.05  # Rounded log-probabilities may add up to a little more than 1.
_NO_SCORE = -9999.0  # OpenAI's and vLLM's servers give it for a token whose score they do not have.
_NOISE = 1e-5  # A softmax in float32 may lose so much, in whatever dtype it is then stored.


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
def _mass_of(scores: np.ndarray, live: np.ndarray) -> np.ndarray:
    return _total(np.exp(np.where(live, scores, -np.inf)))


@np.errstate(all="ignore")
def _log_totals(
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
    totals = np.log(_mass_of(targets, live) + left_out)
    lowest, highest = (_level(raised, signs, norm, side) for side in ("negatives", "positives"))
    return np.where((-np.inf < lowest) & (lowest < highest) & np.isfinite(totals), totals, 0)


class LogProbs(View):
    says = "The scores and the targets are log-probabilities"

    def __init__(self, name: str, spelling: Spelling) -> None:
        self._name, self._option = name, spelling.option

    @property
    def noted(self) -> dict[str, str]:
        return {"mep.log_probs": "true"}

    def _checked_mass(self, chunk: Chunk, live: np.ndarray) -> np.ndarray:
        """A label without a score has taken that of the entry which it displaced."""
        n, own, is_known = chunk.ranks.shape[1], chunk.label_scores, live.copy()
        is_known[:, n:] &= False if own is None else ~np.isnan(own[:, : live.shape[1] - n])
        mass = _mass_of(chunk.scores, is_known)
        for at in np.flatnonzero((mass > _MOST_MASS) & (mass < np.inf))[:1]:
            raise MepError(
                f"{self._name}: the probabilities of row {chunk.first_row + chunk.rows[at]} would "
                f"add up to {mass[at, 0]:.3g}, so it holds no log-probabilities. For logits, leave "
                f"out {self._option('log_probs')}. For padding, give it the score -inf."
            )
        return mass

    @np.errstate(all="ignore")
    def fold_chunk(self, chunk: Chunk, cut: Cut) -> Chunk:
        """Entries that take no part count as left out, and stay."""
        if chunk.stands_in or not cut.is_projected:
            return chunk
        exact, dtype = finished(chunk, replace(cut, dtype=FLOAT64)), chunk.ranks.dtype
        scores, positive = exact.scores, exact.marked().mask()
        live = np.broadcast_to(True if exact.where is None else exact.where, scores.shape)
        lacking = 1 - self._checked_mass(exact, live)
        # What a whole row lacks by rounding could outweigh all its targets, if its label is rare.
        noise = max(float(finfo(dtype).eps), _NOISE) if chunk.ids is None else 0
        left_out = np.where(lacking > noise, lacking, 0)
        margins = cut.margin or 0 if chunk.row_margins is None else chunk.row_margins
        shifts = _log_totals(scores, positive, live, left_out, margins, cut.norm, cut.move)

        # Only a positive that is lifted whatever its score can do without one.
        no_score = float(cast(np.array(_NO_SCORE), dtype))
        is_unknown = (scores == no_score) | (scores == _NO_SCORE)
        unscored = any_in_rows(is_unknown & positive) & (cut.move != "positives")
        lift = f"Lift it alone with {self._option('move', 'positives')}"
        shifts[unscored | (False if exact.unusable is None else exact.unusable)] = 0

        moves = both(chunk.where, None if chunk.ids is None else values.has_id(chunk.ids))
        return replace(
            chunk,
            ranks=exact.stored - shifts * both(moves, exact.stored != no_score),
            label_scores=None if chunk.label_scores is None else chunk.label_scores - shifts,
            # Another processor's exp and log may round the other way.
            leeway=np.where(shifts, 1e-14 * (1 + np.abs(shifts)), 0),
            fault=Fault(
                unscored, f"has -9999, a server's mark for no score, at a positive. {lift}"
            ),
        )
