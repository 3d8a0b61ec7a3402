"""What `project` does with each row."""

import numpy as np

from mep_cli.rules.dtypes import dtype_named
from mep_cli.rules.frozen import frozen
from mep_cli.rules.movement import FREE, Movement
from mep_cli.rules.rows import Norm


@frozen
class Operation:
    """A field that changes results goes into the record of a dataset too."""

    margin: float | None  # None if each row has its own.
    movement: Movement = FREE
    norm: Norm = "l2"
    levels: bool = False
    sparse: int | None = None  # How many entries of each row to write.
    negatives: int | None = None  # Or else how many to write after all its positives.
    dtype: str | None = None
    keep_invalid: bool = False

    @property
    def is_sparse(self) -> bool:
        return bool(self.sparse or self.negatives)

    @property
    def is_dense(self) -> bool:
        """Whether each entry gets a target."""
        return not (self.levels or self.is_sparse)

    def dtype_or(self, default: np.dtype) -> np.dtype:
        return dtype_named(self.dtype) if self.dtype else default
