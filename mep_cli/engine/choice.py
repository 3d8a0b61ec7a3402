"""What solves a command's rows and takes its products. JAX is loaded only if it is to run."""

from importlib.util import find_spec
from typing import Literal, NamedTuple

from mep_cli.kernels.native import c_call, loader
from mep_cli.kernels.signature import Kernel, KernelName
from mep_cli.products.place import Products
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note


class Engine(NamedTuple):
    solve: Kernel
    kernel: KernelName | Literal["direct"]
    vector_path: str
    products: Products
    note: Note | None = None  # Why it runs in a slower way than it might.


def engine_for(
    device: str, kernel: KernelName | Literal["direct"], has_float64: bool = False
) -> Engine:
    """The direct kernel is the native one through its C entry point."""
    if kernel == "direct":
        if device not in ("auto", "cpu"):
            raise MepError(f"--kernel direct runs on the CPU. Leave out --device {device}.")
        return Engine(c_call.solve, kernel, loader.require().vector_path(), Products())
    from mep_cli.engine.jitted import jitted_kernel

    placed = (solve := jitted_kernel(device, kernel, has_float64)).placement
    products = Products(placed.device_name, placed.device, is_plain=kernel == "portable")
    return Engine(solve, placed.kernel, placed.vector_path, products, placed.note)


def products_on(device: str) -> Products:
    """For heads. JAX takes longer to load than a small fit, and finds nothing without a plug-in."""
    if device == "cpu" or (device == "auto" and not any(map(find_spec, ("jax_plugins", "libtpu")))):
        return Products()
    return engine_for(device, "portable").products._replace(is_plain=False)
