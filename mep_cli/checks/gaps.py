"""The distribution of gaps, gathered in one pass and bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

# Up to this many gaps are kept as they are. Beyond it they are rounded to 13 significant bits and
# counted, which moves a quantile by at most 0.013% of itself.
_EXACT = 2**20
_DROPPED_BITS = 40
_MASKED = 1e30  # A gap this large comes from scores that were masked with finfo.min.

# Shares are counted exactly for all of these, since the sweep is chosen only at the end.
LADDER = (0.0, *(float(f"{digit}e{power}") for power in range(-12, 13) for digit in (1, 2, 5)))

# Distinct values in order, and how often each came.
Tally = tuple[np.ndarray, np.ndarray]


def _coarse(values: np.ndarray) -> np.ndarray:
    half, kept = np.uint64(1 << _DROPPED_BITS - 1), ~np.uint64((1 << _DROPPED_BITS) - 1)
    with np.errstate(over="ignore", under="ignore"):
        # Through float32, whose range bounds the number of distinct results.
        bits = values.astype(np.float32).astype(np.float64).view(np.uint64)
    return ((bits + half) & kept).view(np.float64)


def _tally(a: Tally, b: Tally) -> Tally:
    values, index = np.unique(np.concatenate([a[0], b[0]]), return_inverse=True)
    return values, np.bincount(index, np.concatenate([a[1], b[1]]))


@dataclass
class Gaps:
    margins: tuple[float, ...]  # In order.
    count: int = 0
    meeting: np.ndarray = field(init=False)
    _values: list[np.ndarray] = field(default_factory=list)
    _coarse: Tally = field(default_factory=lambda: (np.empty(0), np.empty(0)))
    _held: int = 0
    least: float = np.inf
    greatest: float = -np.inf

    def __post_init__(self) -> None:
        self.meeting = np.zeros(len(self.margins), np.int64)

    def add(self, gaps: np.ndarray, errors: np.ndarray) -> None:
        """`errors` is what rounding took from each gap."""
        if not len(gaps):
            return
        below = np.sort(np.where(errors < 0, np.nextafter(gaps, -np.inf), gaps))
        self.meeting += len(gaps) - np.searchsorted(below, self.margins)
        self.count += len(gaps)
        self.least, self.greatest = min(self.least, gaps.min()), max(self.greatest, gaps.max())
        self._hold([gaps])

    def merge(self, other: "Gaps") -> None:
        self.meeting += other.meeting
        self.count += other.count
        self.least, self.greatest = min(self.least, other.least), max(self.greatest, other.greatest)
        if len(other._coarse[0]):
            self._coarse = _tally(self._coarse, other._coarse)
        self._hold(other._values)

    def _hold(self, gaps: list[np.ndarray]) -> None:
        self._values += gaps
        self._held += sum(map(len, gaps))
        if self._held > _EXACT:
            self._coarse, self._values, self._held = self._weighted(coarse=True), [], 0

    def _weighted(self, coarse: bool) -> Tally:
        fresh = np.concatenate([np.empty(0), *self._values])
        values, counts = np.unique(_coarse(fresh) if coarse else fresh, return_counts=True)
        return _tally(self._coarse, (values, counts))

    def quantiles(self, shares: Sequence[float]) -> list[float]:
        """As `np.quantile`."""
        values, weights = self._weighted(coarse=self.count > _EXACT)
        ranks, ends = np.array(shares) * (self.count - 1), np.cumsum(weights)
        a, b = (
            values[np.searchsorted(ends, r, side="right")]
            for r in (np.floor(ranks), np.ceil(ranks))
        )
        with np.errstate(invalid="ignore"):
            between = np.where(a == b, a, a + (b - a) * (ranks % 1))
        between = np.where(
            ranks == 0, self.least, np.where(ranks == self.count - 1, self.greatest, between)
        )
        return [float(value) for value in np.clip(between, self.least, self.greatest)]

    def histogram(self, bins: int) -> tuple[np.ndarray, np.ndarray]:
        """Edges on round numbers, and counts. Outliers get a bin that reaches to infinity."""
        values, weights = self._weighted(coarse=self.count > _EXACT)
        usable = np.abs(values) < _MASKED
        ends = np.cumsum(weights[usable])
        if not len(ends):
            return np.array([-np.inf, np.inf]), np.array([self.count])
        lo, q1, q3, hi = values[usable][
            np.searchsorted(ends, np.array([0, 0.05, 0.95, 1]) * ends[-1])
        ]
        if q3 > q1:
            lo, hi = max(lo, q1 - (q3 - q1)), min(hi, q3 + (q3 - q1))
        span = max(hi - lo, abs(lo) * 1e-3) or 1.0
        power = 10.0 ** np.floor(np.log10(span / bins))
        step = next(d * power for d in (1, 2, 2.5, 5, 10, 20) if d * power * bins >= span)
        edges = np.arange(np.floor(lo / step), np.floor(hi / step) + 2) * step
        edges = np.array([-np.inf, *(float(f"{edge:.12g}") for edge in edges), np.inf])
        index = np.minimum(np.searchsorted(edges, values, side="right"), len(edges) - 1) - 1
        counts = np.bincount(index, weights, len(edges) - 1).astype(np.int64)
        first, last = int(counts[0] == 0), len(counts) - int(counts[-1] == 0)
        return edges[first : last + 1], counts[first:last]

    def sweep(self) -> list[float]:
        """0 and six round margins, up to about the size of the gaps."""
        sizes = [abs(q) for q in self.quantiles([0.1, 0.5, 0.9]) if abs(q) < _MASKED]
        top = int(np.searchsorted(LADDER, max(sizes, default=0) or 1))
        top = min(max(top, 6), len(LADDER) - 1)
        return [0.0, *LADDER[top - 5 : top + 1]]

    def rows_meeting(self, margin: float) -> int:
        return int(self.meeting[self.margins.index(margin)])
