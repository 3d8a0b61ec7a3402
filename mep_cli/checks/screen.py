"""Passes most narrow rows at a glance, so that the full certificate need judge only the rest.

The certificate lists entries, which is slow where most of them matter. Here the rows are
transposed, and each step is one operation on whole columns. A row passes only if the certificate
would pass it too, so a verdict never depends on which of the two has seen it.
"""

import numpy as np

from mep_cli.checks.claim import ULPS, Claim
from mep_cli.checks.extremes import Marked, exact, meets
from mep_cli.rules.dtypes import FLOAT32, FLOAT64, finfo

_WIDEST = 128
_BLOCK_ENTRIES = 2**17  # The arrays of a block stay in cache.
_LEAST_SIZE = 1e-20  # Beside this, it does not matter that subnormals count as zero.
_CAUTION = 0.99  # The part of the tolerance that is used. The rest covers rounding in float64.
_EXPONENT_BITS = 0x7FF << 52


def can_screen(targets: np.ndarray, scores: np.ndarray, marked: Marked, claim: Claim) -> bool:
    """float64 is left out, since there is no finer type in which to take its sums."""
    is_plain = marked.where is None and marked.unusable is None and claim.movement.is_free
    is_coarse = targets.dtype == scores.dtype and claim.precision == FLOAT32
    return is_plain and is_coarse and scores.itemsize <= 4 and 1 < scores.shape[1] <= _WIDEST


def _count(flags: np.ndarray) -> np.ndarray:
    return flags.view(np.uint8).sum(axis=0, dtype=np.uint8)


def _is_balanced(
    targets: np.ndarray, scores: np.ndarray, tolerance: np.ndarray, room: np.ndarray
) -> np.ndarray:
    """In L2 the moves sum to zero at the optimal level. Shifting the level by the tolerance changes
    that sum by at least `room` for each entry that has moved further than the tolerance."""
    moves = np.subtract(targets, scores, dtype=FLOAT64)
    return np.abs(moves.sum(axis=0)) <= _count(np.abs(moves) > tolerance) * room


def _is_a_median(
    scores: np.ndarray,
    positive: np.ndarray,
    floor: np.ndarray,
    ceiling: np.ndarray,
    room: np.ndarray,
) -> np.ndarray:
    """In L1, a shift of the level either way must make no fewer entries move further than less."""
    negative = ~positive
    rising, dropping = positive & (scores < floor - room), negative & (scores > ceiling + room)
    may_rise, may_drop = positive & (scores <= floor + room), negative & (scores >= ceiling - room)
    return (_count(rising) <= _count(may_drop)) & (_count(dropping) <= _count(may_rise))


def _screen_block(
    targets: np.ndarray, scores: np.ndarray, positive: np.ndarray, claim: Claim
) -> np.ndarray:
    """Each column of these arrays is a row of the file."""
    # `where` is slow on random flags. A minimum or a maximum with this picks one side instead.
    side = np.subtract(positive, 0.5, dtype=FLOAT32) * np.inf
    other_side = -side

    def extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least positive and the greatest negative."""
        lowest = np.maximum(values, other_side).min(axis=0)
        return lowest, np.minimum(values, other_side).max(axis=0)

    floor, ceiling = extremes(targets)
    clamped = np.minimum(np.maximum(scores, np.minimum(side, floor)), np.maximum(side, ceiling))
    is_clamped = (clamped == targets).all(axis=0)

    floor, ceiling = exact(floor, FLOAT32), exact(ceiling, FLOAT32)
    least_positive, greatest_negative = extremes(scores)
    size = np.maximum(np.abs(least_positive), np.abs(greatest_negative)).astype(FLOAT64)
    size += claim.margin
    power_of_two = (size.view(np.int64) & _EXPONENT_BITS).view(FLOAT64)
    tolerance = power_of_two * (ULPS * float(finfo(claim.dtype).eps))
    # What is left of the tolerance, after what the gap has beyond the margin.
    room = _CAUTION * tolerance - (floor - ceiling - claim.margin)

    if claim.norm == "l2":
        is_optimal = _is_balanced(targets, scores, tolerance, room)
    else:
        is_optimal = _is_a_median(scores, positive, floor, ceiling, room)
    is_optimal &= (room >= 0) & (size > _LEAST_SIZE)
    is_unchanged = (targets == scores).all(axis=0)
    is_usual = np.isfinite(size) & meets(floor, ceiling, claim.margin)
    return is_usual & (is_unchanged | (is_clamped & is_optimal))


def _columns(rows: np.ndarray) -> np.ndarray:
    return rows.T.astype(FLOAT32, order="C")


@np.errstate(all="ignore")
def surely_right(
    targets: np.ndarray, scores: np.ndarray, marked: Marked, claim: Claim
) -> np.ndarray:
    """Rows that have both sides, meet the margin and are the nearest. It misses a few."""
    passed, mask = np.empty(len(scores), bool), marked.mask()
    step = _BLOCK_ENTRIES // scores.shape[1]
    for start in range(0, len(scores), step):
        rows = slice(start, start + step)
        passed[rows] = _screen_block(
            _columns(targets[rows]),
            _columns(scores[rows]),
            mask[rows].T.copy(),
            claim.of_rows(rows),
        )
    return passed
