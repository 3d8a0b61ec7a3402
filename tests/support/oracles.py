"""The projection in exact arithmetic, sharing nothing with the package."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

DTYPES = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]


def bits(array):
    array = np.asarray(array)
    return array.view(f"u{array.dtype.itemsize}")


def sparse_rows(scores, targets, mask, where, size):
    """The ids and the targets that --sparse should write, and whether each row is truncated."""
    ids, values = np.full((len(scores), size), -1), np.full((len(scores), size), -np.inf)
    truncated = []
    for row, (x, z, positive, live) in enumerate(zip(scores, targets, mask, where, strict=True)):
        negatives = sorted(np.flatnonzero(~positive & live), key=lambda j, x=x: (-float(x[j]), j))
        order = [*np.flatnonzero(positive & live), *negatives]
        kept, left = order[:size], order[size:]
        ids[row, : len(kept)], values[row, : len(kept)] = kept, z[kept]
        truncated.append(bool((x[left] != z[left]).any()))
    return ids, values.astype(scores.dtype), truncated


def assert_same_bits(actual, expected):
    assert np.asarray(actual).dtype == np.asarray(expected).dtype
    np.testing.assert_array_equal(bits(actual), bits(expected), strict=True)


def precision(dtype):
    return np.float64 if dtype == np.float64 else np.float32


def rounded_up(margin, dtype):
    near = precision(dtype)(margin)
    return float(near if float(near) >= margin else np.nextafter(near, precision(dtype)(np.inf)))


def exact_values(row):
    """Fractions, with infinities as floats and subnormals as zero."""
    tiny = float(np.finfo(precision(row.dtype)).smallest_normal)
    with np.errstate(invalid="ignore"):
        values = row.astype(np.float64).tolist()
    return [v if not math.isfinite(v) else Fraction(0 if abs(v) < tiny else v) for v in values]


def exact_level(positives, negatives, margin, norm):
    """None if the row meets the margin."""
    lowest, highest = min(positives), max(negatives)
    if lowest == math.inf or highest == -math.inf or lowest - highest >= margin:
        return None
    shifted = [x + margin for x in negatives if x != -math.inf]
    if norm == "l1":
        return sorted(positives + shifted, reverse=True)[len(positives)]
    positives = [x for x in positives if x != math.inf]

    def phi(at):
        return sum(at - p for p in positives if p < at) + sum(at - u for u in shifted if u > at)

    # phi is linear between its breakpoints, and its root lies between the two extremes.
    knots = sorted({u for u in positives + shifted if lowest <= u <= highest + margin})
    lo, hi = 0, len(knots) - 1
    while hi - lo > 1:
        middle = (lo + hi) // 2
        lo, hi = (middle, hi) if phi(knots[middle]) < 0 else (lo, middle)
    a, b = phi(knots[lo]), phi(knots[hi])
    return knots[lo] - a * (knots[hi] - knots[lo]) / (b - a)


def ulp(size, dtype):
    limits = ml_dtypes.finfo(dtype)
    exponent = math.frexp(float(size / 4))[1] + 1
    least = max(float(limits.smallest_subnormal), float(np.finfo(precision(dtype)).smallest_normal))
    return max(Fraction(2) ** (exponent - int(limits.nmant)), Fraction(least))


def assert_promises(scores, targets, mask, margin, norm, where=None):
    """Promises 1, 2, 3 and 5, for each row of a matrix."""
    targets = np.asarray(targets)
    assert targets.dtype == scores.dtype and targets.shape == scores.shape
    where = np.ones(scores.shape, bool) if where is None else where
    m = Fraction(rounded_up(margin, scores.dtype))
    for row, result, positive, live in zip(scores, targets, mask, where, strict=True):
        changed = bits(row) != bits(result)
        x, z = exact_values(row), exact_values(result)
        pos, neg = np.flatnonzero(positive & live), np.flatnonzero(~positive & live)
        complete = len(pos) and len(neg)
        level = exact_level([x[i] for i in pos], [x[i] for i in neg], m, norm) if complete else None
        if level is None:
            assert not changed.any()
            continue
        assert not changed[~live].any()
        assert np.isfinite(result[changed].astype(np.float64)).all()
        assert min(z[i] for i in pos) - max(z[i] for i in neg) >= m
        size = max(abs(min(x[i] for i in pos)), abs(max(x[i] for i in neg))) + m
        tolerance = 4 * ulp(size, scores.dtype)
        slack = tolerance if norm == "l2" else 0
        for side, sign, bound in ((pos, 1, level), (neg, -1, level - m)):
            for i in side:
                if not changed[i]:
                    assert sign * x[i] >= sign * bound - tolerance
                else:
                    assert sign * x[i] < sign * bound + slack
                    assert (
                        abs(z[i] - (max(x[i], bound) if sign > 0 else min(x[i], bound)))
                        <= tolerance
                    )
