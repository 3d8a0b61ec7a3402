"""Projects NumPy chunks on a device, padded so that a run compiles once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import jax
import numpy as np

from mep_cli.core.devices import Placement, place
from mep_cli.kernels.choice import KernelName, choose
from mep_cli.kernels.signature import Request, Rows
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.rows import Norm

# A chunk this many times larger than the compiled one is worth compiling for.
_REGROW = 16
# A call costs about as much as this many entries, so none is compiled for fewer.
_LEAST_ENTRIES = 2**16


@dataclass(frozen=True)
class Projected:
    status: np.ndarray
    values: np.ndarray  # The targets, or each row's floor and ceiling.


def _padded(array: np.ndarray, rows: int, width: int, fill: int = 0) -> np.ndarray:
    if array.shape == (rows, width):
        return array
    padded = (
        np.full((rows, width), fill, array.dtype) if fill else np.zeros((rows, width), array.dtype)
    )
    padded[: len(array), : array.shape[1]] = array
    return padded


class Projector:
    def __init__(self, norm: Norm, levels: bool, placement: Placement) -> None:
        self.placement = placement
        request = Request(norm, targets=not levels, levels=levels)
        kernel = choose(placement.kernel)
        self._solve = jax.jit(lambda *arrays: kernel(Rows(*arrays), request))
        self._compiled: dict[tuple[object, ...], tuple[int, int]] = {}

    def _shape(self, key: tuple[object, ...], rows: int, n: int, width: int) -> tuple[int, int]:
        """The rows and the width of marks that are compiled for."""
        known_rows, known_width = self._compiled.get(key, (0, 0))
        if not known_rows or rows > _REGROW * known_rows:
            known_rows = max(rows, _LEAST_ENTRIES // n)
        if width > known_width:
            known_width = 1 << (width - 1).bit_length() if known_width else width
        self._compiled[key] = known_rows, known_width
        return known_rows, known_width

    def _parts(
        self, scores: np.ndarray, marks: np.ndarray, where: np.ndarray | None
    ) -> Iterator[tuple[int, list[np.ndarray | None]]]:
        total, n = scores.shape
        is_mask = marks.dtype == bool
        key = (n, scores.dtype, is_mask, marks.ndim, where is None or where.ndim)
        rows, width = self._shape(key, total, n, marks.shape[-1])

        def part(array: np.ndarray, start: int, width: int, fill: int = 0) -> np.ndarray:
            if array.ndim == 1:
                return array[None]
            return _padded(array[start : start + rows], rows, width, fill)

        for start in range(0, total, rows):
            live = None if where is None else part(where, start, n)
            marked = part(marks, start, width, 0 if is_mask else -1)
            yield min(rows, total - start), [part(scores, start, n), marked, live]

    def __call__(
        self, scores: np.ndarray, marks: np.ndarray, where: np.ndarray | None, margin: float
    ) -> Projected:
        """`scores` is (rows, n). A mask or `where` with one axis is one row for all."""
        enforced = enforced_margin(margin, working_dtype(scores.dtype)).reshape(1, 1)
        statuses, results = [], []
        with jax.enable_x64(True), jax.default_device(self.placement.device):
            for count, arrays in self._parts(scores, marks, where):
                solution = self._solve(*arrays, enforced)
                statuses.append(np.asarray(solution.status)[:count, 0])
                if solution.targets is None:
                    results.append(cast(np.asarray(solution.levels)[:count, 1:], scores.dtype))
                else:
                    results.append(np.asarray(solution.targets)[:count])
        if len(results) == 1:
            return Projected(statuses[0], results[0])
        return Projected(np.concatenate(statuses), np.concatenate(results))


@cache
def projector(norm: Norm, levels: bool, device: str, kernel: KernelName) -> Projector:
    """One for each process, so that all shards share what it has compiled."""
    return Projector(norm, levels, place(device, kernel))
