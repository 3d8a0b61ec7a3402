"""How entries may move: which side does, and within what bounds."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mep_cli.rules.dtypes import FLOAT64, cast, finfo, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import check_choice

Move = Literal["both", "positives", "negatives"]


def _least_from(value: float, dtype: np.dtype) -> float:
    """The least value of `dtype` that is no less, where subnormals of its precision are zero."""
    if math.isinf(value):
        return value
    smallest = float(np.finfo(working_dtype(dtype)).smallest_normal)
    if abs(value) < smallest:
        value = smallest if value > 0 else 0.0
    near = cast(np.array(max(value, float(finfo(dtype).min))), dtype)
    with np.errstate(over="ignore"):
        rounded = float(near if float(near) >= value else np.nextafter(near, dtype.type(np.inf)))
    return rounded + 0.0  # Not -0.


@dataclass(frozen=True)
class Movement:
    move: Move = "both"
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def of(cls, move: Move, bounds: Any) -> "Movement":
        check_choice("move", move, ("both", "positives", "negatives"))
        if bounds is None:
            return cls(move)
        try:
            low, high = map(float, () if isinstance(bounds, str) else bounds)
        except (TypeError, ValueError):
            raise MepError(
                f"the bounds must be two numbers that are not traced, as (0, 1), not {bounds!r}"
            ) from None
        if not low <= high or low == math.inf or high == -math.inf:
            raise MepError(
                f"no number lies between the bounds {low} and {high}. Give the lower one first."
            )
        return cls(move, low, high)

    @property
    def has_bounds(self) -> bool:
        return self.low > -math.inf or self.high < math.inf

    @property
    def is_free(self) -> bool:
        return self.move == "both" and not self.has_bounds

    def bounds_in(self, dtype: np.dtype) -> tuple[float, float]:
        """The bounds, rounded inwards to values of `dtype`."""
        return _least_from(self.low, dtype), 0.0 - _least_from(-self.high, dtype)

    def check_room(self, margins: np.ndarray, dtype: np.dtype) -> None:
        """Refuses bounds that cannot hold the margins, which are those that are enforced."""
        if not self.has_bounds or not margins.size:
            return
        (low, high), margin = self.bounds_in(dtype), float(margins.astype(FLOAT64).max())
        largest = float(finfo(dtype).max)
        try:
            has_room = math.fsum([min(high, largest), -max(low, -largest), -margin]) >= 0
        except (OverflowError, ValueError):  # They are further apart than any margin.
            has_room = low < high
        if not has_room:
            rounded = (low, high) != (self.low, self.high) or self.high - self.low >= margin
            how = f" once they are rounded inwards to {dtype}" if rounded else ""
            raise MepError(
                f"the bounds {self.low} and {self.high} are less than the margin {margin:.7g} "
                f"apart{how}. Widen them, or lower the margin."
            )


FREE = Movement()
