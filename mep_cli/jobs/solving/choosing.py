"""Picks the kernel for a job. JAX is loaded only if it is needed.

The native kernel on a CPU is the same code whether XLA calls it or we do, and importing JAX takes
longer than projecting a gigabyte.
"""

import os
import sys
from importlib.util import find_spec

from mep_cli.jobs.solving.operation import Operation
from mep_cli.jobs.solving.placement import Placement
from mep_cli.kernels.native import c_call, loader
from mep_cli.kernels.signature import Kernel
from mep_cli.storage.installation import has_entry_points

# The ways in which JAX comes to know of an accelerator, beside an entry point.
_PLUG_IN_PACKAGES = ("jax_plugins", "libtpu")
_PLUG_IN_SETTINGS = ("JAX_PLATFORM_NAME", "PJRT_NAMES_AND_LIBRARY_PATHS", "TPU_LIBRARY_PATH")


def _jax_has_only_the_cpu() -> bool:
    """False if it would take JAX itself to tell."""
    if "jax" in sys.modules:  # Our caller may have set it up.
        return False
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms == "cpu"
    return not (
        any(map(os.environ.get, _PLUG_IN_SETTINGS))
        or any(map(find_spec, _PLUG_IN_PACKAGES))
        or has_entry_points("jax_plugins")
    )


def _needs_jax(operation: Operation) -> bool:
    if operation.kernel == "portable" or loader.why_missing():
        return True
    if operation.device == "auto":
        return operation.kernel != "native" and not _jax_has_only_the_cpu()
    return operation.device != "cpu"


def choose_kernel(
    operation: Operation, is_float64: bool = False, multiplies: bool = False
) -> tuple[Kernel, Placement]:
    """`multiplies` says that the scores are products, which JAX takes."""
    if not multiplies and not _needs_jax(operation):
        return c_call.solve, Placement(None, "cpu", "native", loader.require().vector_path())
    from mep_cli.jobs.solving.jitted import jitted_kernel

    kernel = jitted_kernel(operation.device, operation.kernel, is_float64)
    return (c_call.solve if kernel.placement.vector_path else kernel), kernel.placement
