"""What solves a command's rows and takes its products. JAX is loaded only if it is to run."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import numpy as np

from mep_cli.kernels.native import c_call, loader
from mep_cli.kernels.signature import Kernel, KernelName
from mep_cli.rows.embeddings import ClassMatrix
from mep_cli.rows.shortlist import Search
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note

# The last is the native kernel through its C entry point, on the CPU.
EngineName = Literal[KernelName, "direct"]


class Products(NamedTuple):
    name: str = "cpu"  # Of the device.
    device: Any = None  # JAX's. Without one, NumPy multiplies.

    def multiplier_for(self, matrix: ClassMatrix) -> Callable[[np.ndarray], np.ndarray]:
        if self.device is None:
            return matrix.multiply
        from mep_cli.rows.multiplier import multiplier_for

        return multiplier_for(matrix, self.device)

    @property
    def is_cpu(self) -> bool:
        return self.name.startswith("cpu")

    def search_for(self, matrix: ClassMatrix) -> Search:
        """For an accelerator. On a CPU, NumPy's is quicker."""
        from mep_cli.rows.multiplier import multiplier_for

        return multiplier_for(matrix, self.device).search

    def multiplier(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        return self.multiplier_for(ClassMatrix("the head", weights, None, False, np.inf))


class Engine(NamedTuple):
    solve: Kernel
    kernel: EngineName
    vector_path: str
    products: Products
    note: Note | None = None  # Why it runs in a slower way than it might.


def engine_for(device: str, kernel: EngineName, has_float64: bool = False) -> Engine:
    if kernel == "direct":
        if device not in ("auto", "cpu"):
            raise MepError(f"--kernel direct runs on the CPU. Leave out --device {device}.")
        return Engine(c_call.solve, kernel, loader.require().vector_path(), Products())
    from mep_cli.rows.jitted import jitted_kernel

    placed = (solve := jitted_kernel(device, kernel, has_float64)).placement
    products = Products(placed.device_name, placed.device)
    return Engine(solve, placed.kernel, placed.vector_path, products, placed.note)


def products_on(device: str) -> Products:
    """For heads. JAX takes longer to load than a small fit, and finds nothing without a plug-in."""
    if device == "cpu" or (device == "auto" and not any(map(find_spec, ("jax_plugins", "libtpu")))):
        return Products()
    return engine_for(device, "portable").products
