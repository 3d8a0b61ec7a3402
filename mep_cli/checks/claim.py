"""What `verify` is asked to confirm."""

from dataclasses import replace

import numpy as np

from mep_cli.rules.dtypes import finfo, working_dtype
from mep_cli.rules.frozen import frozen
from mep_cli.rules.movement import FREE, Movement
from mep_cli.rules.rows import Norm

ULPS = 4  # How far targets may be from the exact projection.


@frozen
class Claim:
    margin: float | np.ndarray  # One for all rows, or one for each.
    norm: Norm
    dtype: np.dtype  # That the targets were projected in.
    keep_invalid: bool = False
    movement: Movement = FREE
    negatives: int | None = None  # Of each sparse row, unless all rows have one length.
    slack: float | np.ndarray = 0.0  # By how much a level may be off, if the scores may be.

    @property
    def bounds(self) -> tuple[float, float]:
        return self.movement.bounds_in(self.dtype)

    def of_rows(self, rows: int | slice | np.ndarray) -> "Claim":
        margin, slack = (
            v[rows] if isinstance(v, np.ndarray) else v for v in (self.margin, self.slack)
        )
        return replace(self, margin=margin, slack=slack)

    def tolerance(self, size: np.ndarray, power: np.ndarray | int = 0) -> np.ndarray:
        """`ULPS` spacings of the dtype at `size`, and the slack. All are scaled by 2**power."""
        ulp = np.ldexp(1.0, np.frexp(size)[1] - 1 - finfo(self.dtype).nmant)
        return ULPS * np.maximum(ulp, np.ldexp(self.least_step, power)) + np.ldexp(
            self.slack, power
        )

    @property
    def precision(self) -> np.dtype:
        return working_dtype(self.dtype)

    @property
    def least_step(self) -> float:
        """The spacing of the dtype at zero, where subnormals of the precision count as zero."""
        flushed = np.finfo(self.precision).smallest_normal
        return max(float(finfo(self.dtype).smallest_subnormal), float(flushed))
