"""Proves in O(n) that targets meet the margin and are the nearest that do.

With P the least positive target and Q the greatest negative one, the targets must be the scores
clamped to P and Q, and an optimal level must lie in [P - 4 ulp, Q + margin + 4 ulp].
"""

from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np

from mep_cli.checks.extremes import Extremes, Sides, by_row, exact
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.rows import Norm

_ULPS = 4


@dataclass(frozen=True)
class Claim:
    margin: float
    norm: Norm
    dtype: np.dtype  # That the targets were projected in.
    keep_invalid: bool = False


@dataclass(frozen=True)
class Verdict:
    """One value a row."""

    skipped: np.ndarray
    invalid: np.ndarray
    violating: np.ndarray
    not_optimal: np.ndarray
    shortfall: np.ndarray  # margin - gap


def _least_step(dtype: np.dtype) -> float:
    flushed = np.finfo(working_dtype(dtype)).smallest_normal
    return max(float(ml_dtypes.finfo(dtype).smallest_subnormal), float(flushed))


def _ulp(size: np.ndarray, shift: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The spacing of `dtype` at `size`, where both are scaled by 2**shift."""
    spacing = np.ldexp(1.0, np.frexp(size)[1] - 1 - ml_dtypes.finfo(dtype).nmant)
    return np.maximum(spacing, np.ldexp(_least_step(dtype), shift))


def _shift(lowest: np.ndarray, highest: np.ndarray, margin: float) -> np.ndarray:
    """The power of two that brings a row near 1, so that float64 cannot over- or underflow."""
    return -np.frexp(np.maximum(np.maximum(np.abs(lowest), np.abs(highest)), margin))[1]


def _has_no_finite_answer(
    row: np.ndarray, positive: np.ndarray, live: np.ndarray, claim: Claim
) -> bool:
    """Whether the floor or the ceiling would overflow the dtype. Such rows are rare, and are
    decided in fractions, since a margin is lost beside such numbers even in float64."""
    precision, top = working_dtype(claim.dtype), ml_dtypes.finfo(claim.dtype).max
    largest, m = Fraction(float(top)), Fraction(float(enforced_margin(claim.margin, precision)))
    x, k = exact(row, precision), int((positive & live).sum())
    entries = [
        (Fraction(value) + (0 if is_positive else m), int(count), is_positive)
        for is_positive in (True, False)
        for value, count in zip(
            *np.unique(x[live & (positive == is_positive) & np.isfinite(x)], return_counts=True),
            strict=True,
        )
    ]

    def level_is_above(at: Fraction) -> bool:
        if claim.norm == "l2":
            return sum((at - u) * count for u, count, lifts in entries if (u < at) == lifts) < 0
        return sum(count for u, count, _ in entries if u > at) + (x[live] == np.inf).sum() > k

    # The highest floor that leaves no room for a ceiling.
    too_low = cast(np.array(float(m - largest)), claim.dtype)
    while np.isfinite(too_low) and Fraction(float(too_low)) >= m - largest:
        too_low = np.nextafter(too_low, claim.dtype.type(-np.inf))
    # In L2, a kernel's level may be off by an ulp or two of its working precision.
    slack = largest * Fraction(float(np.finfo(precision).eps)) * (claim.norm == "l2")
    if level_is_above(largest - slack):
        return True
    if not np.isfinite(too_low) or level_is_above(Fraction(float(too_low)) + slack):
        return False
    return claim.norm == "l1" or min(u for u, _, lifts in entries if lifts) < Fraction(
        float(too_low)
    )


def _overflowing(
    matrix: np.ndarray, sides: Sides, seen: Extremes, suspects: np.ndarray, claim: Claim
) -> np.ndarray:
    largest, n = float(ml_dtypes.finfo(claim.dtype).max), sides.shape[1]
    reach = np.maximum(np.abs(seen.lowest), np.abs(seen.highest)) / 2 + claim.margin / 2
    found = np.zeros(len(matrix), bool)
    for row in np.flatnonzero(suspects & (reach >= largest / 4)):
        positive = np.zeros(n, bool)
        positive[sides.positives_of(int(row))] = True
        live = np.ones(n, bool) if sides.where is None else sides.where[row]
        found[row] = _has_no_finite_answer(matrix[row], positive, live, claim)
    return found


def _changed_and_nearest(
    targets: np.ndarray, scores: np.ndarray, sides: Sides, seen: Extremes, claim: Claim
) -> tuple[np.ndarray, np.ndarray]:
    (count, n), margin, precision = sides.shape, claim.margin, working_dtype(claim.dtype)
    if targets.dtype == scores.dtype:
        bits = f"u{scores.dtype.itemsize}"
        listed = targets.view(bits) != scores.view(bits)
    else:
        listed = cast(targets, working_dtype(targets.dtype)) != cast(scores, precision)
    rows, columns = np.divmod(np.flatnonzero(listed), n)
    changed = np.abs(exact(scores[rows, columns], precision))
    # A bound on S, and so on the tolerance, before the scores' own extremes are known.
    reach = by_row(np.fmax, np.where(np.isfinite(changed), changed, 0), rows, count, 0)
    reach = np.maximum(reach, np.maximum(np.abs(seen.lowest), np.abs(seen.highest)))
    eps = float(ml_dtypes.finfo(claim.dtype).eps)
    slack = 2 * _ULPS * (eps * reach + eps * margin + _least_step(claim.dtype))
    near = np.where(np.isfinite(seen.lowest), seen.lowest - margin - slack, np.inf)
    # Only changed entries, positives and negatives near the ceiling have a say.
    listed |= seen.negatives > cast(near, seen.negatives.dtype)[:, None]
    listed.reshape(-1)[sides.positives] = True
    at = np.flatnonzero(listed)
    rows, columns = np.divmod(at, n)
    x, z = exact(scores[rows, columns], precision), exact(targets[rows, columns], precision)
    positive = np.zeros(len(at), bool)
    positive[np.searchsorted(at, sides.positives)] = True
    negative = ~positive if sides.where is None else ~positive & sides.where[rows, columns]

    def total(values: np.ndarray) -> np.ndarray:
        return by_row(np.add, values.astype(np.float64), rows, count, 0)

    def differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return total((a != b) & ~(np.isnan(a) & np.isnan(b))) > 0

    p, q = seen.lowest, seen.highest
    clamped = np.where(
        positive, np.maximum(x, p[rows]), np.where(negative, np.minimum(x, q[rows]), x)
    )
    lowest = by_row(np.minimum, np.where(positive, x, np.inf), rows, count, np.inf)
    highest = np.maximum(
        q, by_row(np.maximum, np.where(negative, x, -np.inf), rows, count, -np.inf)
    )
    shift = _shift(lowest, highest, margin)
    m = np.ldexp(margin, shift)
    size = np.ldexp(np.maximum(np.abs(lowest), np.abs(highest)), shift) + m
    tolerance = _ULPS * _ulp(size, shift, claim.dtype)
    lo, hi = np.ldexp(p, shift) - tolerance, np.ldexp(q, shift) + m + tolerance
    u = np.ldexp(x, shift[rows]) + np.where(negative, m[rows], 0)
    at_lo, at_hi = lo[rows], hi[rows]
    if claim.norm == "l1":
        optimal = total(positive & (u < at_lo)) <= total(negative & (u >= at_lo))
        optimal &= total(negative & (u > at_hi)) <= total(positive & (u <= at_hi))
    else:

        def phi(level: np.ndarray) -> np.ndarray:
            return total(
                np.where((positive & (u < level)) | (negative & (u > level)), level - u, 0)
            )

        optimal = (phi(at_lo) <= 0) & (phi(at_hi) >= 0)
    return differ(z, x), optimal & (lo <= hi) & np.isfinite(size) & ~differ(z, clamped)


def judge(targets: np.ndarray, scores: np.ndarray | None, sides: Sides, claim: Claim) -> Verdict:
    """`scores`, if given, are already in the claim's dtype."""
    with np.errstate(all="ignore"):
        seen = Extremes.of(targets, sides, working_dtype(claim.dtype))
        short = ~seen.skipped & ~seen.invalid & ~seen.meets(claim.margin)
        invalid = seen.invalid
        if claim.keep_invalid:
            invalid = invalid | _overflowing(targets, sides, seen, short, claim)
        violating = (short & ~invalid) if claim.keep_invalid else (short | invalid)
        not_optimal = np.zeros(len(targets), bool)
        if scores is not None:
            changed, nearest = _changed_and_nearest(targets, scores, sides, seen, claim)
            not_optimal = changed & ~violating & (seen.skipped | invalid | ~nearest)
        gap, error = seen.gap()
        shortfall = np.where(seen.invalid, np.nan, (claim.margin - gap) - error)
    return Verdict(seen.skipped, invalid, violating, not_optimal, shortfall)
