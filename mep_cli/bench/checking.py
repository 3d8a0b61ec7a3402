"""Checks what a benchmark times against a slow and plain solution."""

import numpy as np

from mep_cli.bench.workloads import MARGIN
from mep_cli.rules.dtypes import finfo
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm

# The margin is checked in every row; the slow solution covers this many entries.
_COMPARED_ENTRIES = 200_000


def reference(scores: np.ndarray, mask: np.ndarray, norm: Norm) -> np.ndarray:
    """The projection in float64, by bisection or by sorting."""
    x = scores.astype(np.float64)
    u = np.where(mask, x, x + MARGIN)
    lo = np.where(mask, u, np.inf).min(axis=1, keepdims=True)
    hi = np.where(mask, -np.inf, u).max(axis=1, keepdims=True)
    moves = lo < hi
    lo, hi = np.where(moves, lo, 0), np.where(moves, hi, 0)
    if norm == "l1":
        hi = np.take_along_axis(np.sort(u, axis=1), (~mask).sum(axis=1, keepdims=True) - 1, axis=1)
    for _ in range(60 if norm == "l2" else 0):
        middle = (lo + hi) / 2
        is_low = np.where((middle > u) == mask, middle - u, 0).sum(axis=1, keepdims=True) < 0
        lo, hi = np.where(is_low, middle, lo), np.where(is_low, hi, middle)
    return np.where(moves, np.where(mask, np.maximum(x, hi), np.minimum(x, hi - MARGIN)), x)


def check(
    name: str, targets: np.ndarray, scores: np.ndarray, mask: np.ndarray, norm: Norm, ours: bool
) -> str:
    """Raises if the result is wrong. A rival may miss the margin by rounding, which is noted."""
    z = targets.astype(np.float64)
    gaps = np.where(mask, z, np.inf).min(axis=1) - np.where(mask, -np.inf, z).max(axis=1)
    missed = float(np.mean(~(gaps >= MARGIN)))
    rows = max(1, _COMPARED_ENTRIES // scores.shape[1])
    expected = reference(scores[:rows], mask[:rows], norm)
    size = np.where(np.isfinite(expected), np.abs(scores[:rows].astype(np.float64)), 0).max(
        axis=1, keepdims=True
    )
    tolerance = (8 if ours else 256) * float(finfo(scores.dtype).eps) * (size + MARGIN)
    if not np.isclose(z[:rows], expected, rtol=0, atol=tolerance).all() or (ours and missed):
        raise MepError(
            f"{name} gave a wrong result, so its time means nothing. Please report this."
        )
    return f"misses the margin in {missed:.0%} of rows" if missed else ""
