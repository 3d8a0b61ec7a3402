"""The least change to a head that meets some demands, or a proof that there is none.

A *demand* asks one class to gain so much on another, in one row: `a . change >= floor`. This is the
dual method of Goldfarb and Idnani (1983), in float64. It holds the least change that meets some
independent demands exactly, which are *active*. An unmet demand joins them, and those whose
multipliers fall to 0 on the way leave. One that cannot join is a sum of active ones with the wrong
signs, and that is a proof (Farkas' lemma).
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy  # It loads `linalg` on first use, which most repairs never come to.

_ZERO = 1e-12  # A sum that is this share of its terms is 0. Rows in float32 differ by 6e-8 or more.
_FEW_CLASSES = 32  # Up to here, dense products are quicker.


class Demands(NamedTuple):
    rows: np.ndarray
    ups: np.ndarray  # The class that is to gain,
    downs: np.ndarray  # and the one that it is to gain on.
    vectors: np.ndarray  # The rows' embeddings, with the constant for the bias.

    def take(self, which: np.ndarray) -> "Demands":
        return Demands(*(each[which] for each in self))


class Infeasible(Exception):
    """Positive multiples of these rows' demands add up to 0, so they cannot all gain."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


class Undecided(Exception):
    """float64 is too coarse to find either a change or a proof."""


class _Matrix:
    """Each demand's `a`, at length 1: a row's vector in one class, and its opposite in another."""

    def __init__(self, demands: Demands) -> None:
        self.classes, both = np.unique([demands.ups, demands.downs], return_inverse=True)
        self._ups, self._downs = both.reshape(2, -1)
        self.lengths = 2**0.5 * np.linalg.norm(demands.vectors, axis=1)
        self._vectors = demands.vectors / self.lengths[:, None]
        self._all = np.arange(len(self.lengths))

    @cached_property
    def _signs(self) -> "np.ndarray | scipy.sparse.csr_array":
        places = np.append(self._ups, self._downs), np.tile(self._all, 2)
        signs = scipy.sparse.csr_array((np.repeat([1.0, -1.0], len(self._all)), places))
        return signs.toarray() if len(self.classes) <= _FEW_CLASSES else signs

    def line(self, demand: int) -> np.ndarray:
        line = np.zeros((len(self.classes), self._vectors.shape[1]))
        line[self._ups[demand]] = self._vectors[demand]
        line[self._downs[demand]] = -self._vectors[demand]
        return line

    def gains(self, change: np.ndarray) -> np.ndarray:
        if len(self.classes) > _FEW_CLASSES:
            return np.einsum("ij,ij->i", self._vectors, self._signs.T @ change)
        scores = self._vectors @ change.T
        return scores[self._all, self._ups] - scores[self._all, self._downs]

    def sum(self, demands: np.ndarray, multiples: np.ndarray) -> np.ndarray:
        return (self._signs * np.bincount(demands, multiples, len(self._all))) @ self._vectors

    def cancel(self, demands: np.ndarray, multiples: np.ndarray) -> bool:
        """Each feature is held to its own size, so that small units cannot pass for 0."""
        terms = multiples @ np.abs(self._vectors[demands])
        return bool((np.abs(self.sum(demands, multiples)) <= _ZERO * terms).all())


class _Factor:
    """The triangle R of a QR factorisation of the active demands. Q would be too large to hold.

    It avoids `tpmv` and `tpqrt`, for which OpenBLAS waits on its threads however small the matrix.
    """

    def __init__(self) -> None:
        self._size, self._packed = 0, np.empty(0)  # Column by column, with room for more.

    def solve(self, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The x of `R^T R x = right`, and `R x`."""
        if not self._size:
            return right, right
        half = scipy.linalg.blas.dtpsv(self._size, self._packed, right, trans=1)
        return scipy.linalg.blas.dtpsv(self._size, self._packed, half), half

    def append(self, column: np.ndarray) -> None:
        start = self._size * (self._size + 1) // 2
        if (end := start + len(column)) > len(self._packed):
            self._packed = np.resize(self._packed, 2 * end)
        self._packed[start:end] = column
        self._size += 1

    def delete(self, at: int) -> None:
        size, self._size = self._size, self._size - 1
        if at == self._size:
            return
        whole = scipy.linalg.lapack.dtpttr(size, self._packed[: size * (size + 1) // 2])[0]
        q, corner = np.eye(size - at, order="F"), np.ascontiguousarray(whole[at:, at:])
        whole[at:, at + 1 :] = scipy.linalg.qr_delete(
            q, corner, 0, which="col", overwrite_qr=True, check_finite=False
        )[1]
        start = at * (at + 1) // 2
        for column in range(at + 1, size):
            self._packed[start : start + column] = whole[:column, column]
            start += column


class ActiveSet:
    """It starts each `meet` from where the last one ended."""

    def __init__(self, width: int) -> None:
        none = np.empty(0, int)
        self.demands = Demands(none, none, none, np.empty((0, width)))  # The active ones.
        self._factor = _Factor()

    def meet(self, demands: Demands, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """`demands` start with the active ones.

        Returns the classes that change, their changes, and whether another demand was unmet.
        """
        self._matrix = matrix = _Matrix(demands)
        self._floors, self._rows = floors / matrix.lengths, demands.rows
        self._active = np.arange(len(self.demands.rows))
        self._settle()
        was_unmet = False
        for _ in range(3 * len(floors)):  # Rounding could make it go in circles.
            lacks = self._floors - matrix.gains(self._change)
            error = np.abs(lacks[self._active]).max(initial=0)
            if lacks.max() <= 4 * error + 1e-15 * np.linalg.norm(self._change):
                break
            self._join(int(lacks.argmax()), lacks.max())
            was_unmet = True
        self.demands = demands.take(self._active)
        is_active = np.isin(matrix.classes, [self.demands.ups, self.demands.downs])
        return matrix.classes[is_active], self._change[is_active], was_unmet

    def _settle(self) -> None:
        """Finds the multipliers afresh, since floors may have changed and errors add up."""
        matrix = self._matrix
        while True:
            self._multipliers = np.zeros(len(self._active))
            self._change = np.zeros_like(matrix.line(0))
            for _ in range(3):
                lacks = (self._floors - matrix.gains(self._change))[self._active]
                self._multipliers += (more := self._factor.solve(lacks)[0])
                self._change += matrix.sum(self._active, more)
            if self._multipliers.min(initial=0) >= 0:
                return
            self._leave(int(self._multipliers.argmin()))

    def _split(self, demand: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Into shares of the active demands, and a rest at right angles. Last is R times shares."""
        (shares, column), rest = np.zeros((2, len(self._active))), self._matrix.line(demand)
        # Without Q, digits are lost where most of it cancels. Doing it again wins them back.
        for _ in range(5):
            more, half = self._factor.solve(self._matrix.gains(rest)[self._active])
            shares, column = shares + more, column + half
            rest -= self._matrix.sum(self._active, more)
            if np.linalg.norm(more) < 1000 * np.linalg.norm(rest):
                break
        return shares, rest, column

    def _join(self, demand: int, lack: float) -> None:
        multiplier = 0.0
        while True:
            shares, rest, column = self._split(demand)
            length, zero = float(np.linalg.norm(rest)), _ZERO * (1 + np.abs(shares).sum())
            if length <= zero:
                self._try_proof(np.append(self._active, demand), np.append(-shares, 1))
            to_meet = lack / length**2 if length > zero else np.inf
            falling = np.flatnonzero(shares > zero / 100)
            to_leave = np.maximum(self._multipliers[falling], 0) / shares[falling]
            if not (step := to_leave.min(initial=to_meet)) < np.inf:
                raise Undecided
            self._change += step * rest
            self._multipliers -= step * shares
            multiplier, lack = multiplier + step, lack - step * length**2
            if step == to_meet:
                self._factor.append(np.append(column, length))
                self._active = np.append(self._active, demand)
                self._multipliers = np.append(self._multipliers, multiplier)
                return
            self._leave(int(falling[to_leave.argmin()]))

    def _leave(self, at: int) -> None:
        self._factor.delete(at)
        self._active = np.delete(self._active, at)
        self._multipliers = np.delete(self._multipliers, at)

    def _try_proof(self, demands: np.ndarray, multiples: np.ndarray) -> None:
        for least in (1e-8, 1e-14):  # Small multiples are mostly rounding, but not always.
            counts = multiples > least * multiples.max()
            if self._matrix.cancel(demands[counts], multiples[counts]):
                raise Infeasible(np.unique(self._rows[demands[counts]]))
