"""Picks the kernel."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from mep_cli.kernels import library, native, portable
from mep_cli.kernels.sharding import over_auto_axes, over_mapped_axes
from mep_cli.kernels.signature import Request, Rows, Solution
from mep_cli.rules.rows import Status, check_choice

KernelName = Literal["auto", "native", "portable"]


@dataclass(frozen=True)
class Choice:
    """A `Kernel`. With the name "auto" it is the native one on a CPU, else the portable one."""

    name: KernelName
    vector_path: str = ""

    def __call__(self, rows: Rows, request: Request) -> Solution:
        return over_mapped_axes(partial(self._solve, request=request), rows)

    def _solve(self, rows: Rows, request: Request) -> Solution:
        if rows.scores.size == 0:
            return _without_entries(rows, request)
        anywhere = partial(portable.solve, request=request)
        on_cpu = partial(
            over_auto_axes, partial(native.solve, request=request, vector_path=self.vector_path)
        )
        if self.name == "auto":
            return jax.lax.platform_dependent(rows, cpu=on_cpu, default=anywhere)
        return on_cpu(rows) if self.name == "native" else anywhere(rows)


def _without_entries(rows: Rows, request: Request) -> Solution:
    leading = rows.scores.shape[:-1]
    still = jnp.array([-jnp.inf, -jnp.inf, jnp.inf], rows.margin.dtype)
    return Solution(
        jnp.full((*leading, 1), int(Status.SKIPPED), jnp.uint8),
        rows.scores if request.targets else None,
        jnp.broadcast_to(still, (*leading, 3)) if request.levels else None,
        jnp.zeros((*leading, 2), still.dtype) if request.losses else None,
    )


def choose(name: KernelName) -> Choice:
    check_choice("kernel", name, ("auto", "native", "portable"))
    if name == "portable" or (name == "auto" and isinstance(library.load(), str)):
        return Choice("portable")
    return Choice(name, library.require().vector_path())
