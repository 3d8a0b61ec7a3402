"""The projection with bounds or a one-sided move, in exact arithmetic."""

import math
from fractions import Fraction

import numpy as np

from support.oracles import bits, exact_level, exact_values, rounded_up, ulp


def exact_targets(x, positive, margin, norm, move, low, high):
    """`x` has the entries that take part. Returns their targets, and the level or None."""
    positives = [value for value, flag in zip(x, positive, strict=True) if flag]
    negatives = [value for value, flag in zip(x, positive, strict=True) if not flag]
    lowest, top = min(positives), max(negatives) + margin
    if lowest >= top:
        level = high if top > high else low + margin if lowest < low + margin else None
    else:
        level = {"positives": top, "negatives": lowest}.get(move)
        level = exact_level(positives, negatives, margin, norm) if level is None else level
        level = min(max(level, low + margin), high)
    floor, ceiling = (low, high) if level is None else (level, level - margin)
    return [
        min(max(value, floor), high) if flag else max(min(value, ceiling), low)
        for value, flag in zip(x, positive, strict=True)
    ], level


def assert_limited(scores, targets, mask, margin, norm, where, move="both", bounds=None):
    """The promises, for each row. The bounds must be values of the dtype."""
    targets = np.asarray(targets)
    assert targets.dtype == scores.dtype and targets.shape == scores.shape
    m = Fraction(rounded_up(margin, scores.dtype))
    low, high = (b if math.isinf(b) else Fraction(b) for b in bounds or (-math.inf, math.inf))
    for row, result, positive, live in zip(scores, targets, mask, where, strict=True):
        changed = bits(row) != bits(result)
        assert not changed[~live].any()
        x, z, positive = exact_values(row[live]), exact_values(result[live]), positive[live]
        if positive.all() or not positive.any():
            assert not changed.any()
            continue
        right, level = exact_targets(x, positive, m, norm, move, low, high)
        sides = [[v for v, flag in zip(z, positive, strict=True) if flag == s] for s in (1, 0)]
        assert min(sides[0]) >= max(sides[1]) + m and low <= min(z) and max(z) <= high
        if level is None:
            assert z == right and changed[live].tolist() == [
                a != b for a, b in zip(x, z, strict=True)
            ]
            continue
        extremes = [min(np.array(x)[positive]), max(np.array(x)[~positive])]
        if level in (high, low + m):
            extremes = []
        size = max(abs(v) for v in [*extremes, level] if abs(v) != math.inf) + m
        tolerance = 4 * ulp(size, scores.dtype)
        assert all(a == b or abs(a - b) <= tolerance for a, b in zip(z, right, strict=True))
        if move != "both" and not bounds:
            assert not changed[live][positive == (move == "negatives")].any()
