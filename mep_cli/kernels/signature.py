"""What a kernel takes and returns."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from mep_cli.rules.rows import Norm


class Rows(NamedTuple):
    """Arrays of one rank. All but `scores` may have leading axes of length 1, for all rows."""

    scores: jax.Array  # (..., n)
    marks: jax.Array  # A boolean mask (..., n), or int32 labels (..., at least 1).
    where: jax.Array | None  # Boolean (..., n).
    margin: jax.Array  # (..., 1) in the working precision; NaN makes the row invalid.


@dataclass(frozen=True)
class Request:
    norm: Norm
    targets: bool = False
    levels: bool = False
    losses: bool = False


class Solution(NamedTuple):
    status: jax.Array  # (..., 1), a uint8 `Status`.
    targets: jax.Array | None
    # (..., 3) in the working precision: the level before it is rounded to the scores' dtype, the
    # floor and the ceiling. They are -inf, -inf and +inf if nothing moves, and NaN if invalid.
    levels: jax.Array | None
    # (..., 2), likewise: the loss, and a detail for its gradient. In L2 that is what the exact
    # level exceeds the rounded one by; in L1, how much of a place among the k largest u each entry
    # at the level has. Both are 0 if nothing moves. Their last bits may differ between kernels.
    losses: jax.Array | None


class Kernel(Protocol):
    def __call__(self, rows: Rows, request: Request) -> Solution: ...


# Up to this many labels a row are compared with each column, which XLA fuses into the pass that
# uses them. More are scattered into a mask.
_COMPARED_LABELS = 32


def sides(rows: Rows) -> tuple[jax.Array, jax.Array]:
    """The masks of the positives and of the negatives, in the scores' shape."""
    shape, marks = rows.scores.shape, rows.marks
    if marks.dtype == jnp.bool_:
        marked = marks
    elif marks.shape[-1] <= _COMPARED_LABELS:
        columns = jax.lax.broadcasted_iota(
            jnp.int32, (1,) * (len(shape) - 1) + shape[-1:], len(shape) - 1
        )
        marked = columns == marks[..., :1]
        for i in range(1, marks.shape[-1]):
            marked |= columns == marks[..., i : i + 1]
    else:
        n = shape[-1]
        scatter = jnp.vectorize(
            lambda ids: jnp.zeros(n, jnp.bool_).at[ids].set(True, mode="drop"), signature="(k)->(n)"
        )
        marked = scatter(jnp.where(marks < 0, n, marks))
    marked = jnp.broadcast_to(marked, shape)
    if rows.where is None:
        return marked, ~marked
    return marked & rows.where, ~marked & rows.where


def has_bad_label(rows: Rows) -> jax.Array | bool:
    if rows.marks.dtype == jnp.bool_:
        return False
    return (rows.marks >= rows.scores.shape[-1]).any(axis=-1, keepdims=True)
