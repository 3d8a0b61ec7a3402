"""The kernel's solution with its derivatives in closed form. Nothing differentiates a solver."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.kernels import keys
from mep_cli.kernels.signature import Kernel, Request, Rows, Solution, sides
from mep_cli.rules.rows import Norm, Status


class Movement(NamedTuple):
    """Masks of the entries, judged by the level before it is rounded to the scores' dtype."""

    positive: jax.Array
    negative: jax.Array
    lifted: jax.Array
    dropped: jax.Array
    tied: jax.Array  # At the level: in L1, those that set it.


def movement(rows: Rows, solution: Solution) -> Movement:
    assert solution.levels is not None
    scores, margin, levels = jax.lax.stop_gradient((rows.scores, rows.margin, solution.levels))
    positive, negative = sides(rows)
    x, level = keys.widen(scores), keys.to_key(levels[..., :1])
    moved = solution.status == np.uint8(Status.MOVED)

    def bound(key: jax.Array) -> jax.Array:
        return jnp.where(moved, keys.to_float(key), np.nan)  # Nothing compares with NaN.

    # x + margin, rounded up, is the level for x in (tied_above, ceiling].
    floor, ceiling = bound(level), bound(-keys.add_up(-level, margin))
    tied_above = bound(-keys.add_up(keys.next_up(-level), margin))
    tied = (positive & (x == floor)) | (negative & (x > tied_above) & (x <= ceiling))
    return Movement(positive, negative, positive & (x < floor), negative & (x > ceiling), tied)


def _sum(values: jax.Array) -> jax.Array:
    return values.sum(axis=-1, keepdims=True)


def _level_tangent(moves: Movement, dx: jax.Array, dm: jax.Array, norm: Norm) -> jax.Array:
    """The level is the mean of u over the entries that set it."""
    setters = moves.tied if norm == "l1" else moves.lifted | moves.dropped
    count, negatives = (_sum(mask.astype(dx.dtype)) for mask in (setters, setters & moves.negative))
    return (_sum(jnp.where(setters, dx, 0)) + negatives * dm) / jnp.maximum(count, 1)


def _loss_gradient(rows: Rows, solution: Solution, moves: Movement, norm: Norm) -> jax.Array:
    assert solution.levels is not None and solution.losses is not None
    dtype = rows.margin.dtype
    if norm == "l1":  # indicator(top k of u) - mask
        top = jnp.where(moves.tied, solution.losses[..., 1:], moves.dropped.astype(dtype))
        return top - (moves.lifted | (moves.tied & moves.positive)).astype(dtype)
    # x - z. Differences from the level are small and exact, where the scores may be large.
    offset = rows.scores.astype(dtype) - solution.levels[..., :1]
    return jnp.where(moves.lifted, offset, jnp.where(moves.dropped, offset + rows.margin, 0))


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def solve(rows: Rows, request: Request, kernel: Kernel) -> Solution:
    return kernel(rows, request)


@solve.defjvp
def _solve_jvp(
    request: Request, kernel: Kernel, primals: tuple[Rows], tangents: tuple[Rows]
) -> tuple[Solution, Solution]:
    (rows,), (changes,) = primals, tangents
    solution = solve(rows, replace(request, levels=True), kernel)
    moves = movement(rows, solution)
    dx, dm = changes.scores.astype(rows.margin.dtype), changes.margin
    d_floor = _level_tangent(moves, dx, dm, request.norm)
    d_ceiling = jnp.where(solution.status == np.uint8(Status.MOVED), d_floor - dm, 0)

    d_targets = d_levels = d_losses = None
    if request.targets:
        d_targets = jnp.where(moves.lifted, d_floor, jnp.where(moves.dropped, d_ceiling, dx))
        d_targets = d_targets.astype(rows.scores.dtype)
    if request.losses:
        gradient = _loss_gradient(rows, solution, moves, request.norm)
        d_loss = _sum(gradient * dx) + _sum(jnp.where(moves.negative, gradient, 0)) * dm
        d_losses = jnp.concatenate([d_loss, jnp.zeros_like(d_loss)], axis=-1)
    if request.levels:
        d_levels = jnp.concatenate([d_floor, d_floor, d_ceiling], axis=-1)
    else:
        solution = solution._replace(levels=None)
    d_status = jnp.zeros_like(solution.status, dtype=jax.dtypes.float0)
    return solution, Solution(d_status, d_targets, d_levels, d_losses)
