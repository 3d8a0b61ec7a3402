"""Seeded input, and a slow and plain solution that checks what is timed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mep_cli.rules.dtypes import FLOAT32, aligned_empty, finfo
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm

MARGIN = 0.3
_COMPARED_ENTRIES = 200_000  # With the slow solution. The margin is checked in every row.


@dataclass(frozen=True)
class Shape:
    rows: int
    classes: int
    positives: int = 1
    dtype: np.dtype = FLOAT32

    def __str__(self) -> str:
        return f"({self.classes:,}, {self.positives:,})"

    def scores(self, deviation: float = 1.0) -> np.ndarray:
        scores = np.random.default_rng(0).standard_normal((self.rows, self.classes), np.float32)
        scores *= deviation
        return scores.astype(self.dtype, copy=False)

    def mask(self) -> np.ndarray:
        mask = np.tile(np.arange(self.classes) < self.positives, (self.rows, 1))
        return np.random.default_rng(1).permuted(mask, axis=1)

    def labels(self) -> np.ndarray:
        return np.random.default_rng(1).integers(self.classes, size=self.rows)


def unit_vectors(count: int, width: int, seed: int) -> np.ndarray:
    """They are made in place and aligned, so that neither this nor JAX holds them twice."""
    vectors = aligned_empty(count * width, FLOAT32).reshape(count, width)
    np.random.default_rng(seed).standard_normal(dtype=np.float32, out=vectors)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors


# Each makes hard scores from normal ones, their mask and a random generator.
HARD: dict[str, Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]] = {
    "ascending": lambda x, mask, rng: np.sort(x, axis=1),
    "descending": lambda x, mask, rng: -np.sort(x, axis=1),
    "all equal": lambda x, mask, rng: np.ones_like(x),
    "heavy tails": lambda x, mask, rng: rng.standard_cauchy(x.shape).astype(x.dtype),
    "half -inf": lambda x, mask, rng: np.where(mask | (rng.random(x.shape) < 0.5), x, -np.inf),
}


def _plain_targets(scores: np.ndarray, mask: np.ndarray, norm: Norm) -> np.ndarray:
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


def plain_losses(scores: np.ndarray, labels: np.ndarray, norm: Norm) -> np.ndarray:
    mask = labels[:, None] == np.arange(scores.shape[1])
    distance = np.abs(_plain_targets(scores, mask, norm) - scores.astype(np.float64))
    return (distance**2 / 2 if norm == "l2" else distance).sum(axis=1)


def wrong(name: str) -> MepError:
    return MepError(f"{name} gave a wrong result, so its time means nothing. Please report this.")


def check(
    name: str, targets: np.ndarray, scores: np.ndarray, mask: np.ndarray, norm: Norm, ours: bool
) -> str:
    """Raises if the result is wrong. A rival may miss the margin by rounding, which is noted."""
    z = targets.astype(np.float64)
    gaps = np.where(mask, z, np.inf).min(axis=1) - np.where(mask, -np.inf, z).max(axis=1)
    missed = float(np.mean(~(gaps >= MARGIN)))
    rows = max(1, _COMPARED_ENTRIES // scores.shape[1])
    expected = _plain_targets(scores[:rows], mask[:rows], norm)
    sizes = np.where(np.isfinite(expected), np.abs(scores[:rows].astype(np.float64)), 0)
    ulp = float(finfo(scores.dtype).eps) * (sizes.max(axis=1, keepdims=True) + MARGIN)
    is_close = np.isclose(z[:rows], expected, rtol=0, atol=(8 if ours else 256) * ulp).all()
    if not is_close or (ours and missed):
        raise wrong(name)
    return f"misses the margin in {missed:.0%} of rows" if missed else ""
