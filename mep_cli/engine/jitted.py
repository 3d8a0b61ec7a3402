"""The kernel under `jit`. Inputs are padded, so that a run seldom compiles."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import jax
import numpy as np

from mep_cli.engine.devices import Placement, place
from mep_cli.kernels.choice import choose
from mep_cli.kernels.signature import KernelName, Request, Rows, Solution

# A matrix this many times larger than the compiled one is worth compiling for.
_REGROW = 16
# A call costs about as much as this many entries, so none is compiled for fewer.
_LEAST_ENTRIES = 2**16
# So many widths are compiled for at once. Later ones are padded to a power of two, until that has
# been done to so many entries that it cost as much as compiling.
_FIRST_WIDTHS = 4
_WORTH_COMPILING = 2**24
_MOST_PROGRAMS = 32


def _padded(array: np.ndarray, rows: int, width: int) -> np.ndarray:
    if array.shape == (rows, width):
        return array
    padded = np.zeros((rows, width), array.dtype)
    if array.dtype == np.int32:
        padded.fill(-1)  # No label.
    padded[: len(array), : array.shape[1]] = array
    return padded


@dataclass(frozen=True)
class _Program:
    solve: Callable[[Rows], Solution]
    rows: int
    marks_width: int


class JittedKernel:
    """A `Kernel`. An input with one row for all must come as a flat array."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._programs: dict[tuple[object, ...], _Program] = {}  # The last that was used is last.
        self._entries: Counter[int] = Counter()  # By width: how many there were so far.
        self._own_widths: set[int] = set()

    def _width_for(self, count: int, n: int) -> int:
        self._entries[n] += count * n
        if len(self._own_widths) < _FIRST_WIDTHS or self._entries[n] > _WORTH_COMPILING:
            self._own_widths.add(n)
        return n if n in self._own_widths else 1 << (n - 1).bit_length()

    def _program(self, rows: Rows, request: Request, n: int) -> _Program:
        count, width = len(rows.scores), n if rows.marks.dtype == bool else rows.marks.shape[-1]
        key = (request, n, *(None if a is None else (a.dtype, a.ndim) for a in rows))
        program = self._programs.pop(key, None)
        if not program or count > _REGROW * program.rows or width > program.marks_width:
            if program and rows.marks.dtype != bool:
                width = max(program.marks_width, 1 << (width - 1).bit_length())
            # JAX keeps what it compiled for a function for as long as that function lives.
            solve = jax.jit(partial(choose(self.placement.kernel), request=request))
            program = _Program(solve, max(count, _LEAST_ENTRIES // n), width)
        self._programs[key] = program
        for oldest in list(self._programs)[:-_MOST_PROGRAMS]:
            self._programs.pop(oldest, None)
        return program

    def __call__(self, rows: Rows, request: Request) -> Solution:
        count, own_width = rows.scores.shape
        if (n := self._width_for(count, own_width)) > own_width and rows.where is None:
            rows = rows._replace(where=np.ones(own_width, bool))
        program = self._program(rows, request, n)
        step, widths = program.rows, (n, program.marks_width, n, 1)  # Of each field of `rows`.

        def part(array: np.ndarray | None, start: int, width: int) -> np.ndarray | None:
            if array is None:
                return None
            if array.ndim == 1:
                return _padded(array[None], 1, width)
            return _padded(array[start : start + step], step, width)

        parts = []
        with jax.enable_x64(True), jax.default_device(self.placement.device):
            for start in range(0, count, step):
                padded = Rows(*(part(a, start, w) for a, w in zip(rows, widths, strict=True)))
                parts.append(jax.tree.map(np.asarray, program.solve(padded)))
        return jax.tree.map(lambda *arrays: _joined(arrays)[:count, :own_width], *parts)


def _joined(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


@cache
def _kernel_for(placement: Placement) -> JittedKernel:
    return JittedKernel(placement)


def jitted_kernel(device: str, kernel: KernelName, is_float64: bool) -> JittedKernel:
    """One for each placement in a process, so that all shards use what it has compiled."""
    return _kernel_for(place(device, kernel, is_float64))
