"""Where products are taken, and how they are searched: on the host, or on a device of JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.plain import search_plainly
from mep_cli.products.screen import Screen, can_screen
from mep_cli.products.shortlist import Needs
from mep_cli.products.sought import Found, Search, Sought
from mep_cli.products.stack import Stack

Multiply = Callable[[np.ndarray], np.ndarray]  # From embeddings to whole rows of scores.


def _search_on_the_host(matrix: ClassMatrix, screen: Screen, sought: Sought) -> Found:
    """The plain product takes the rows that the screen gives up, unless they need a tail."""
    found = screen(sought)
    if found.tail or not (lost := found.bar == np.inf).any():
        return found
    others = search_plainly(matrix, sought.of_rows(lost))
    return found.with_rows(sought, lost, others, len(matrix.vectors))


class Products(NamedTuple):
    name: str = "cpu"  # Of the device.
    device: Any = None  # JAX's. Without one, NumPy multiplies.
    is_plain: bool = False  # Whether to do without the screen.

    @property
    def is_cpu(self) -> bool:
        return self.name.startswith("cpu")

    def screens(self, vectors: np.ndarray | Stack) -> bool:
        return self.is_cpu and not self.is_plain and can_screen(vectors)

    def lengths(self, matrix: ClassMatrix, needs: Needs) -> list[int]:
        """Of the shortlists to try in turn, before whole rows."""
        return needs.lengths(len(matrix.vectors), self.screens(matrix.vectors))

    def multiplier(self, matrix: ClassMatrix, is_seldom: bool = False) -> Multiply:
        """On a CPU, NumPy is the quicker for all but many whole rows of a matrix that is held."""
        if self.device is None or (self.is_cpu and (is_seldom or not matrix.is_held)):
            return matrix.multiply
        from mep_cli.products.on_device import multiplier_for

        return multiplier_for(matrix, self.device)

    def search(self, matrix: ClassMatrix, needs: Needs) -> Search:
        if self.screens(matrix.vectors):
            return partial(_search_on_the_host, matrix, matrix.screen(needs.temperature))
        if self.is_cpu:
            return partial(search_plainly, matrix)
        from mep_cli.products.on_device import multiplier_for

        return multiplier_for(matrix, self.device).search
