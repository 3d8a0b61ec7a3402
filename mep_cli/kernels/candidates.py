"""Which entries of solved rows can have a gradient, for the `linear_loss` of JAX and of PyTorch."""

import numpy as np

from mep_cli.kernels.arrays import dtype_of, where
from mep_cli.kernels.signature import AnyArray, Solution

# A row's list has room for so many. One with more gets its gradient from whole products.
LISTED = 256
# The logits are made for so many bytes of rows at a time.
_TILE_BYTES = 128 * 2**20
_TILE_ROWS = 256  # More make a product no faster on a CPU.


def tile_rows(rows: int, classes: int, itemsize: int, is_cpu: bool) -> int:
    """Tiles are about equal, so that the last is not mostly padding."""
    most = max(1, _TILE_BYTES // (classes * itemsize))
    tiles = -(-rows // (min(most, _TILE_ROWS) if is_cpu else most))
    return -(-rows // tiles)


def threshold(solution: Solution, margin: AnyArray) -> AnyArray:
    """No negative below it moves, or ties with the level. It is +inf for a row that stays.

    Solving a row's positives and its negatives from here up gives the row's own loss.
    """
    limits = np.finfo(dtype_of(margin))
    # The level is within 4 ulps of the exact one. Twice that also covers the roundings here.
    part = 8 * float(limits.eps)
    slack = part * abs(solution.lowest) + part * abs(solution.highest) + part * margin
    slack = slack + 4 * float(limits.tiny)
    return where(solution.floor > -np.inf, solution.level - margin - slack, np.inf)
