"""Picks the kernel."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from mep_cli.kernels.bits import fenced
from mep_cli.kernels.limits import solve_within_limits
from mep_cli.kernels.masks import masks_of
from mep_cli.kernels.native import loader, xla_call
from mep_cli.kernels.portable.solve import solve as solve_anywhere
from mep_cli.kernels.sharding import Solver, over_auto_axes, over_mapped_axes
from mep_cli.kernels.signature import KernelName, Request, Rows, Solution, check_kernel
from mep_cli.rules.rows import Status


@dataclass(frozen=True)
class Choice:
    """A `Kernel`. With the name "auto" it is a native one where there is one, else portable."""

    name: KernelName
    vector_path: str = ""
    has_cuda: bool = False
    is_local: bool = False  # Whether its caller has already given each device its own rows.

    def __call__(self, rows: Rows, request: Request) -> Solution:
        return over_mapped_axes(partial(self._solve, request=request), rows)

    def _solve(self, rows: Rows, request: Request) -> Solution:
        if rows.scores.size == 0:
            return _without_entries(rows, request)
        if request.movement.is_free:
            return self._solve_freely(rows, request)
        return _with_fence(solve_within_limits(self._solve_freely, masks_of, rows, request))

    def _on_each_device(self, solver: Solver[Solution], platform: str) -> Solver[Solution]:
        return solver if self.is_local else partial(over_auto_axes, solver, platform=platform)

    def _solve_freely(self, rows: Rows, request: Request) -> Solution:
        def anywhere(rows: Rows) -> Solution:
            return _with_fence(solve_anywhere(rows, request))

        if self.name == "portable":
            return anywhere(rows)
        on_cpu = partial(xla_call.solve_on_cpu, request=request, vector_path=self.vector_path)
        branches = {"cpu": self._on_each_device(on_cpu, "cpu")}
        if self.has_cuda:
            on_gpu = partial(xla_call.solve_on_gpu, request=request)
            branches["cuda"] = self._on_each_device(on_gpu, "cuda")
        if self.name == "native":
            return jax.lax.platform_dependent(rows, **branches)
        if self.has_cuda:
            from mep_cli.kernels.exporting import unless_exported

            branches["cuda"] = partial(unless_exported, branches["cuda"], anywhere)
        return jax.lax.platform_dependent(rows, **branches, default=anywhere)


def _with_fence(solution: Solution) -> Solution:
    """For targets that were put together as integers. Those of a native kernel need none."""
    return solution._replace(targets=jax.tree.map(fenced, solution.targets))


def _without_entries(rows: Rows, request: Request) -> Solution:
    def for_each_row(value: float) -> jax.Array:
        return jnp.full((*rows.scores.shape[:-1], 1), value, rows.margin.dtype)

    return Solution(
        status=for_each_row(int(Status.SKIPPED)).astype(jnp.uint8),
        targets=rows.scores,
        level=for_each_row(-jnp.inf),
        floor=for_each_row(-jnp.inf),
        ceiling=for_each_row(jnp.inf),
        lowest=for_each_row(jnp.inf),
        highest=for_each_row(-jnp.inf),
        loss=for_each_row(0),
        loss_detail=for_each_row(0),
    ).only(request)


def choose(name: KernelName) -> Choice:
    check_kernel(name)
    if name == "portable" or (name == "auto" and loader.why_missing()):
        return Choice("portable")
    has_cuda = loader.has_cuda() and not xla_call.why_not_on_gpus()
    return Choice(name, loader.require().vector_path(), has_cuda)
