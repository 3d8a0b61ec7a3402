"""A kernel under `jit`, for NumPy matrices. They are padded, so that a run compiles once."""

from functools import cache

import jax
import numpy as np

from mep_cli.jobs.solving.devices import Placement, place
from mep_cli.kernels.choice import choose
from mep_cli.kernels.signature import KernelName, Request, Rows, Solution

# A matrix this many times larger than the compiled one is worth compiling for.
_REGROW = 16
# A call costs about as much as this many entries, so none is compiled for fewer.
_LEAST_ENTRIES = 2**16


def _padded(array: np.ndarray, rows: int, width: int) -> np.ndarray:
    if array.shape == (rows, width):
        return array
    padded = np.zeros((rows, width), array.dtype)
    if array.dtype == np.int32:
        padded.fill(-1)  # No label.
    padded[: len(array), : array.shape[1]] = array
    return padded


class JittedKernel:
    """A `Kernel`. An input with one row for all must come as a flat array."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._solve = jax.jit(choose(placement.kernel), static_argnums=1)
        self._compiled: dict[tuple[object, ...], tuple[int, int]] = {}

    def _compiled_size(self, rows: Rows, request: Request) -> tuple[int, int]:
        """The number of rows, and the width of marks, to pad to."""
        (count, n), width = rows.scores.shape, rows.marks.shape[-1]
        key = (request, n, *(None if a is None else (a.dtype, a.ndim) for a in rows))
        known_count, known_width = self._compiled.get(key, (0, 0))
        if not known_count or count > _REGROW * known_count:
            known_count = max(count, _LEAST_ENTRIES // n)
        if width > known_width:
            known_width = 1 << (width - 1).bit_length() if known_width else width
        self._compiled[key] = known_count, known_width
        return known_count, known_width

    def __call__(self, rows: Rows, request: Request) -> Solution:
        step, marks_width = self._compiled_size(rows, request)
        count, n = rows.scores.shape
        widths = (n, marks_width, n, 1)  # Of each field of `rows`.

        def part(array: np.ndarray | None, start: int, width: int) -> np.ndarray | None:
            if array is None:
                return None
            if array.ndim == 1:
                return array[None]
            return _padded(array[start : start + step], step, width)

        parts = []
        with jax.enable_x64(True), jax.default_device(self.placement.device):
            for start in range(0, count, step):
                padded = Rows(*(part(a, start, w) for a, w in zip(rows, widths, strict=True)))
                parts.append(jax.tree.map(np.asarray, self._solve(padded, request)))
        return jax.tree.map(lambda *arrays: _joined(arrays)[:count], *parts)


def _joined(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


@cache
def jitted_kernel(device: str, kernel: KernelName) -> JittedKernel:
    """One for each process, so that all shards use what it has compiled."""
    return JittedKernel(place(device, kernel))
