"""What a kernel takes and returns. It imports no JAX."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from mep_cli.rules.movement import FREE, Movement
from mep_cli.rules.rows import Norm, check_choice

KernelName = Literal["auto", "native", "portable"]


def check_kernel(name: str) -> None:
    check_choice("kernel", name, ("auto", "native", "portable"))


# An array of JAX, NumPy or PyTorch.
AnyArray = Any


class Rows(NamedTuple):
    """Arrays of one rank. All but `scores` may have leading axes of length 1, for all rows."""

    scores: AnyArray  # (..., n)
    marks: AnyArray  # A boolean mask (..., n), or int32 labels (..., at least 1).
    where: AnyArray | None  # Boolean (..., n).
    margin: AnyArray  # (..., 1) in the working precision; NaN makes the row invalid.


# The fields of `Solution` that `Request.levels` and `Request.losses` ask for. The C++ writes each
# group side by side, in this order.
LEVELS = ("level", "floor", "ceiling", "lowest", "highest")
LOSSES = ("loss", "loss_detail")

# Kernels that compare each label with the columns take a mask in the place of more than this many.
COMPARED_LABELS = 32


@dataclass(frozen=True)
class Request:
    norm: Norm
    targets: bool = False
    levels: bool = False
    losses: bool = False
    movement: Movement = FREE  # See limits.py: the kernels themselves never look at it.

    @property
    def fields(self) -> list[str]:
        """Those of `Solution` that are asked for, beside the status."""
        groups = [(self.targets, ("targets",)), (self.levels, LEVELS), (self.losses, LOSSES)]
        return [name for is_wanted, names in groups if is_wanted for name in names]


class Solution(NamedTuple):
    """A field that was not asked for is None.

    The status and the targets apart, each is (..., 1) in the working precision, and is NaN for an
    invalid row. If its only fault is that it has no finite answer, it does have a `level`, a
    `lowest` and a `highest`, since limits on its movement may give it one.
    """

    status: AnyArray  # (..., 1), a uint8 `Status`.
    targets: AnyArray = None
    level: AnyArray = None  # Before it is rounded to the scores' dtype; -inf if nothing moves.
    floor: AnyArray = None  # -inf if nothing moves.
    ceiling: AnyArray = None  # +inf if nothing moves.
    lowest: AnyArray = None  # The least positive; +inf if the row is skipped.
    highest: AnyArray = None  # The greatest negative; -inf if the row is skipped.
    # These two are 0 if nothing moves, and their last bits may differ between kernels.
    loss: AnyArray = None
    # For the gradient. In L2, what the exact level exceeds `keys.origin_of` by. In L1, the share of
    # a place among the k largest u that each entry at the level has.
    loss_detail: AnyArray = None

    @classmethod
    def unpack(
        cls, status: AnyArray, targets: AnyArray, levels: AnyArray, losses: AnyArray
    ) -> "Solution":
        """From the C++ kernel's outputs, which are None if they were not asked for."""
        fields: dict[str, AnyArray] = {}
        for names, group in ((LEVELS, levels), (LOSSES, losses)):
            if group is not None:
                fields |= {name: group[..., i : i + 1] for i, name in enumerate(names)}
        return cls(status, targets, **fields)

    def only(self, request: Request) -> "Solution":
        return Solution(self.status, **{name: getattr(self, name) for name in request.fields})


class Kernel(Protocol):
    def __call__(self, rows: Rows, request: Request) -> Solution: ...
