"""The kernel for callers that may have been forked, where JAX would hang."""

from mep_cli.forks import has_inherited_jax
from mep_cli.kernels.native import c_call, loader
from mep_cli.kernels.signature import Kernel
from mep_cli.rules.errors import MepError


def fork_safe_kernel(is_float64: bool) -> Kernel:
    """The native kernel's C entry point or, without it, the portable kernel if that can run."""
    why_missing = loader.why_missing()
    if not why_missing:
        return c_call.solve
    if has_inherited_jax():
        raise MepError(
            "this process was forked from one that had started JAX, whose threads do not survive a "
            'fork. Start the processes with "spawn", as with set_start_method("spawn") of '
            f"multiprocessing (of multiprocess, for datasets). JAX is needed since {why_missing}."
        )
    from mep_cli.jobs.solving.jitted import jitted_kernel

    return jitted_kernel("auto", "portable", is_float64)
