"""Where products are taken: in NumPy, or on a device of JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.shortlist import Search

Multiply = Callable[[np.ndarray], np.ndarray]  # From embeddings to whole rows of scores.


class Products(NamedTuple):
    name: str = "cpu"  # Of the device.
    device: Any = None  # JAX's. Without one, NumPy multiplies.

    @property
    def is_cpu(self) -> bool:
        return self.name.startswith("cpu")

    def of(self, matrix: ClassMatrix, has_shortlists: bool) -> tuple[Multiply, Search | None]:
        """For whole rows and, unless NumPy is to make them, for shortlists.

        On a CPU, NumPy is the quicker for all but the whole rows of a matrix that is held.
        """
        if self.device is None or (self.is_cpu and (has_shortlists or not matrix.is_held)):
            return matrix.multiply, None
        from mep_cli.products.on_device import multiplier_for

        multiplier = multiplier_for(matrix, self.device)
        return multiplier, multiplier.search if has_shortlists else None

    def multiplier(self, weights: np.ndarray) -> Multiply:
        return self.of(ClassMatrix("the head", weights, None, False, np.inf), False)[0]
