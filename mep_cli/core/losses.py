"""The distance to the projection, as a loss."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.core import derivatives
from mep_cli.core.arguments import ArrayLike, as_rows
from mep_cli.core.derivatives import Movement, count
from mep_cli.kernels.choice import KernelName, choose
from mep_cli.kernels.sharding import over_explicit_axes
from mep_cli.kernels.signature import Kernel, Request, Rows
from mep_cli.rules.rows import Norm, Status, check_norm


def _measure(rows: Rows, norm: Norm, kernel: Kernel) -> tuple[jax.Array, jax.Array, Movement]:
    """Each row's loss, `x - z` before rounding, and what moved."""
    solution = derivatives.solve(rows, Request(norm, levels=True), kernel)
    assert solution.levels is not None
    moves = derivatives.movement(rows, solution)
    # Differences from the level are small and exact, where the scores themselves may be large.
    offset = rows.scores.astype(rows.margin.dtype) - solution.levels[..., :1]
    residual = jnp.where(moves.lifted, offset, jnp.where(moves.dropped, offset + rows.margin, 0))
    terms = residual * residual / 2 if norm == "l2" else jnp.abs(residual)
    invalid = solution.status == np.uint8(Status.INVALID)
    return jnp.where(invalid, np.nan, terms.sum(axis=-1, keepdims=True)), residual, moves


def _l1_gradient(moves: Movement, dtype: np.dtype) -> jax.Array:
    """indicator(top k of u) - mask, where entries tied at the level share the places left."""
    tied_positive = moves.tied & moves.positive
    places = count(moves.lifted | tied_positive, dtype) - count(moves.dropped, dtype)
    share = places / jnp.maximum(count(moves.tied, dtype), 1)
    top = jnp.where(moves.tied, share, moves.dropped.astype(dtype))
    return top - (moves.lifted | tied_positive).astype(dtype)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _row_losses(rows: Rows, norm: Norm, kernel: Kernel) -> jax.Array:
    return _measure(rows, norm, kernel)[0]


@_row_losses.defjvp
def _row_losses_jvp(
    norm: Norm, kernel: Kernel, primals: tuple[Rows], tangents: tuple[Rows]
) -> tuple[jax.Array, jax.Array]:
    (rows,), (changes,) = primals, tangents
    value, residual, moves = _measure(rows, norm, kernel)
    gradient = residual if norm == "l2" else _l1_gradient(moves, residual.dtype)
    in_margin = jnp.where(moves.negative, gradient, 0).sum(axis=-1, keepdims=True)
    change = (gradient * changes.scores.astype(gradient.dtype)).sum(axis=-1, keepdims=True)
    return value, change + in_margin * changes.margin


@partial(jax.jit, static_argnums=(1, 2))
def _loss(rows: Rows, norm: Norm, kernel: Kernel) -> jax.Array:
    return over_explicit_axes(lambda rows: _row_losses(rows, norm, kernel), rows)[..., 0]


def loss(
    scores: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    margin: ArrayLike,
    labels: ArrayLike | None = None,
    where: ArrayLike | None = None,
    norm: Norm = "l2",
    axis: int = -1,
    kernel: KernelName = "auto",
) -> jax.Array:
    """Each row's distance to its projection `z`: |x - z|^2 / 2 in L2, and |x - z| in L1.

    The loss and its gradient are exactly 0 for a row that meets the margin, or that has no
    positive or no negative. The loss of an invalid row is NaN, and that of half types is float32.
    The arguments are those of `project`.

    Example:
        >>> loss([[2.0, 3.0, 0.0], [5.0, 3.0, 0.0]], labels=[0, 0], margin=1.0).tolist()
        [1.0, 0.0]
    """
    check_norm(norm)
    return _loss(as_rows(scores, mask, labels, where, margin, axis), norm, choose(kernel))
