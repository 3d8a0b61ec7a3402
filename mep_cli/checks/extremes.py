"""Each row's least positive and greatest negative."""

import numpy as np

from mep_cli.rules.dtypes import FLOAT64, cast, working_dtype
from mep_cli.rules.frozen import frozen


@frozen
class Marked:
    """Which entries of a (rows, n) matrix are positives, and which take part."""

    shape: tuple[int, int]
    positives: np.ndarray  # Flat indices, in order.
    where: np.ndarray | None
    unusable: np.ndarray | None = None  # The rows that are invalid, whatever they hold.

    @classmethod
    def of(
        cls,
        shape: tuple[int, int],
        marks: np.ndarray,
        where: np.ndarray | None,
        unusable: np.ndarray | None = None,
    ) -> "Marked":
        """`marks` is a boolean mask or ids; it and `where` may be one row for all."""
        if marks.dtype == bool:
            positives = np.flatnonzero(np.broadcast_to(marks, shape))
        else:
            positives = (marks + np.arange(shape[0])[:, None] * shape[1])[marks >= 0]
            positives = np.unique(positives) if marks.shape[1] > 1 else positives
        if where is not None:
            where = np.broadcast_to(where, shape)
            positives = positives[where[np.divmod(positives, shape[1])]]
        return cls(shape, positives, where, unusable)

    def mask(self) -> np.ndarray:
        mask = np.zeros(self.shape, bool)
        mask.reshape(-1)[self.positives] = True
        return mask

    def of_rows(self, rows: np.ndarray) -> "Marked":
        where = None if self.where is None else self.where[rows]
        unusable = None if self.unusable is None else self.unusable[rows]
        return Marked.of((len(rows), self.shape[1]), self.mask()[rows], where, unusable)

    def positives_of(self, row: int) -> np.ndarray:
        first = row * self.shape[1]
        start, stop = np.searchsorted(self.positives, [first, first + self.shape[1]])
        return self.positives[start:stop] - first


def by_row(
    ufunc: np.ufunc, values: np.ndarray, rows: np.ndarray, count: int, empty: float
) -> np.ndarray:
    """Reduce `values`, whose `rows` are in order, to one for each of `count` rows."""
    result = np.full(count, empty, FLOAT64)
    if len(values):
        starts = np.flatnonzero(np.concatenate([[True], rows[1:] != rows[:-1]]))
        result[rows[starts]] = ufunc.reduceat(values, starts)
    return result


def exact(values: np.ndarray, precision: np.dtype) -> np.ndarray:
    """As float64, with the subnormals of `precision` as the zeros that they count as."""
    values = cast(values, FLOAT64)
    return np.where(np.abs(values) < np.finfo(precision).smallest_normal, 0.0, values)


def _gap(lowest: np.ndarray, highest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded gap, and what rounding took from it."""
    with np.errstate(all="ignore"):
        gap = lowest - highest
        part = gap - lowest
        error = (lowest - (gap - part)) - (highest + part)
    return gap, np.where(np.isfinite(error), error, 0.0)


def meets(lowest: np.ndarray, highest: np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    """Whether the gap is at least `margin`, exactly."""
    gap, error = _gap(lowest, highest)
    return (gap > margin) | ((gap == margin) & (error >= 0))


@frozen
class Extremes:
    lowest: np.ndarray
    highest: np.ndarray
    skipped: np.ndarray
    invalid: np.ndarray
    negatives: np.ndarray  # The matrix, with -inf for all other entries.

    @classmethod
    def of(cls, matrix: np.ndarray, marked: Marked, precision: np.dtype) -> "Extremes":
        count, n = marked.shape
        negatives = matrix.astype(working_dtype(matrix.dtype), order="C")
        flat, rows = negatives.reshape(-1), marked.positives // n
        lowest = by_row(np.minimum, flat[marked.positives], rows, count, np.inf)
        flat[marked.positives] = -np.inf
        if marked.where is not None:
            np.copyto(negatives, -np.inf, where=~marked.where)
        highest = negatives.max(axis=1) if n > 32 else negatives.T.copy().max(axis=0)
        k = np.bincount(rows, minlength=count)
        skipped = (k == 0) | (k == (n if marked.where is None else marked.where.sum(axis=1)))
        invalid = ~skipped & ~((lowest > -np.inf) & (highest < np.inf))
        if marked.unusable is not None:
            skipped, invalid = skipped & ~marked.unusable, invalid | marked.unusable
        return cls(exact(lowest, precision), exact(highest, precision), skipped, invalid, negatives)

    def gap(self) -> tuple[np.ndarray, np.ndarray]:
        return _gap(self.lowest, self.highest)

    def meets(self, margin: float | np.ndarray) -> np.ndarray:
        return meets(self.lowest, self.highest, margin)


def out_of_bounds(matrix: np.ndarray, marked: Marked, low: float, high: float) -> np.ndarray:
    """The rows in which an entry that takes part lies outside the bounds."""
    values = cast(matrix, working_dtype(matrix.dtype))
    # Beside a bound of 0, a subnormal counts as 0.
    subnormal = np.nextafter(np.finfo(values.dtype).smallest_normal, values.dtype.type(0))
    outside = (values < np.float64(low or -subnormal)) | (values > np.float64(high or subnormal))
    return np.any(outside if marked.where is None else outside & marked.where, axis=1)
