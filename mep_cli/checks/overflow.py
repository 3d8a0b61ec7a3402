"""Finds the rows that have no finite answer: the floor or the ceiling would overflow the dtype.

Such rows are rare. They are decided in fractions, since even float64 loses a margin beside numbers
of that size.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Extremes, Marked, exact
from mep_cli.rules.dtypes import cast, finfo
from mep_cli.rules.margins import enforced_margin

_Rounding = Callable[[Fraction], Fraction]


class _Tie(NamedTuple):
    """The finite entries of one side that have one value."""

    u: Fraction  # The value, plus the margin for a negative.
    size: int
    is_positive: bool


def _ties(
    values: np.ndarray, offset: Fraction, is_positive: bool, rounded: _Rounding
) -> list[_Tie]:
    distinct, sizes = np.unique(values[np.isfinite(values)], return_counts=True)
    pairs = zip(distinct, sizes, strict=True)
    return [
        _Tie(rounded(Fraction(value)) + offset, int(size), is_positive) for value, size in pairs
    ]


def _highest_below(limit: Fraction, dtype: np.dtype) -> Fraction | None:
    """The greatest finite value of `dtype` that is less than `limit`, if there is one."""
    value = cast(np.array(float(limit)), dtype)
    while np.isfinite(value) and Fraction(float(value)) >= limit:
        value = np.nextafter(value, dtype.type(-np.inf))
    return Fraction(float(value)) if np.isfinite(value) else None


def _roundings(extremes: list[float], claim: Claim) -> tuple[_Rounding, _Rounding]:
    """In L2 a kernel may cut each number towards zero, to a quarter ulp of the row's extremes.

    These do that where it raises the level, and where it lowers it.
    """
    if claim.norm == "l1" or claim.movement.move != "both":
        return Fraction, Fraction
    exponent = math.frexp(max(map(abs, extremes)))[1] - 1
    step = Fraction(2) ** (exponent - int(np.finfo(claim.precision).nmant) - 2)

    def cut(value: Fraction) -> Fraction:
        return math.trunc(value / step) * step

    return lambda value: max(value, cut(value)), lambda value: min(value, cut(value))


def _has_no_finite_answer(positives: np.ndarray, negatives: np.ndarray, claim: Claim) -> bool:
    largest = Fraction(float(finfo(claim.dtype).max))
    margin = Fraction(float(enforced_margin(claim.margin, claim.precision)))
    if margin > 2 * largest:
        return True
    raised, lowered = _roundings([positives.min(), negatives.max(), float(margin)], claim)

    def level_is_above(point: Fraction, rounded: _Rounding) -> bool:
        ties = _ties(positives, Fraction(0), True, rounded)
        ties += _ties(negatives, rounded(margin), False, rounded)
        if claim.movement.move == "positives":
            return any(tie.u > point for tie in ties if not tie.is_positive)
        if claim.movement.move == "negatives":
            return all(tie.u > point for tie in ties if tie.is_positive)
        if claim.norm == "l2":
            moving = (tie for tie in ties if (tie.u < point) == tie.is_positive)
            phi = sum((point - tie.u) * tie.size for tie in moving)
            return (
                phi < 0 or Fraction(positives.min()) >= point
            )  # It lies above the least positive.
        above = sum(tie.size for tie in ties if tie.u > point) + (positives == np.inf).sum()
        return above > len(positives)

    low, high = claim.bounds  # A finite one holds the level back on its side.
    if level_is_above(largest, raised):
        return high == np.inf
    # The highest floor that leaves no room for a ceiling.
    too_low = _highest_below(margin - largest, claim.dtype)
    return too_low is not None and low == -np.inf and not level_is_above(too_low, lowered)


def overflowing(
    matrix: np.ndarray, marked: Marked, seen: Extremes, suspects: np.ndarray, claim: Claim
) -> np.ndarray:
    """Which of the rows that `suspects` flags have no finite answer."""
    largest, n = float(finfo(claim.dtype).max), marked.shape[1]
    reach = np.maximum(np.abs(seen.lowest), np.abs(seen.highest)) / 2 + claim.margin / 2
    found = np.zeros(len(matrix), bool)
    for row in np.flatnonzero(suspects & (reach >= largest / 4)):
        values, positives = exact(matrix[row], claim.precision), marked.positives_of(int(row))
        negative = np.ones(n, bool) if marked.where is None else marked.where[row].copy()
        negative[positives] = False
        found[row] = _has_no_finite_answer(
            values[positives], values[negative], claim.of_rows(int(row))
        )
    return found
