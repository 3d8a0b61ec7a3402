"""What `verify` is asked to confirm."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from mep_cli.rules.dtypes import working_dtype
from mep_cli.rules.rows import Norm

ULPS = 4  # How far targets may be from the exact projection.


@dataclass(frozen=True)
class Claim:
    margin: float
    norm: Norm
    dtype: np.dtype  # That the targets were projected in.
    keep_invalid: bool = False

    @property
    def precision(self) -> np.dtype:
        return working_dtype(self.dtype)

    @property
    def least_step(self) -> float:
        """The spacing of the dtype at zero, where subnormals of the precision count as zero."""
        flushed = np.finfo(self.precision).smallest_normal
        return max(float(ml_dtypes.finfo(self.dtype).smallest_subnormal), float(flushed))
