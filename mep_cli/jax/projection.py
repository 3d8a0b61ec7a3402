"""The public functions: the projection, its levels, its loss and the gap."""

from collections.abc import Sequence
from functools import partial
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.jax import derivatives, limited_derivatives
from mep_cli.jax.arguments import ArrayLike, as_array, as_ids, as_rows, labels_and_scores
from mep_cli.jax.stored import stored, stored_rows
from mep_cli.kernels import keys
from mep_cli.kernels.bits import carry, fenced
from mep_cli.kernels.choice import choose
from mep_cli.kernels.ids import project_with_ids
from mep_cli.kernels.masks import has_bad_label, masks_of
from mep_cli.kernels.signature import Kernel, KernelName, Request, Rows, Solution
from mep_cli.rules.ids import check_keywords, check_same_shape
from mep_cli.rules.movement import Move, Movement
from mep_cli.rules.rows import Norm, check_norm


@partial(jax.jit, static_argnums=(1, 2))
def solve(rows: Rows, request: Request, kernel: Kernel) -> Solution:
    differentiable = derivatives if request.movement.is_free else limited_derivatives
    return differentiable.solve(stored_rows(rows), request, kernel)


def _exact_ranks(scores: jax.Array) -> jax.Array:
    """Integers, since XLA takes subnormals for zero."""
    bits = jax.lax.stop_gradient(scores).view(keys.int_dtype(scores.dtype))
    return jnp.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)


@partial(jax.jit, static_argnums=(4, 5))
def _with_ids(
    rows: Rows, ids: jax.Array, labels: jax.Array, own: Any, request: Request, kernel: Kernel
) -> tuple[jax.Array, jax.Array]:
    def solved(rows: Rows) -> jax.Array:
        return fenced(solve(rows, request, kernel).targets)

    rows = stored_rows(rows._replace(marks=(rows.marks, ids, labels, own)))  # Sharded alike.
    has_id, ids, labels, own = rows.marks
    scores, own = jax.tree.map(fenced, (rows.scores, jax.tree.map(stored, own)))
    rows, move = rows._replace(scores=scores, marks=has_id), request.movement.move
    return project_with_ids(solved, _exact_ranks, carry, rows, ids, labels, own, move)


# fmt: off
@overload
def project(
    scores: ArrayLike, mask: ArrayLike | None = None, *, margin: ArrayLike,
    labels: ArrayLike | None = None, top: int | None = None, ids: None = None,
    label_scores: None = None, where: ArrayLike | None = None, norm: Norm = "l2",
    move: Move = "both", bounds: tuple[float, float] | None = None, axis: int = -1,
    kernel: KernelName = "auto",
) -> jax.Array: ...
@overload
def project(
    scores: ArrayLike, *, margin: ArrayLike, labels: ArrayLike,
    ids: jax.Array | np.ndarray | Sequence[Any], label_scores: ArrayLike | None = None,
    where: ArrayLike | None = None, norm: Norm = "l2", move: Move = "both",
    bounds: tuple[float, float] | None = None, axis: int = -1, kernel: KernelName = "auto",
) -> tuple[jax.Array, jax.Array]: ...
# fmt: on
def project(
    scores: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    margin: ArrayLike,
    labels: ArrayLike | None = None,
    top: int | None = None,
    ids: ArrayLike | None = None,
    label_scores: ArrayLike | None = None,
    where: ArrayLike | None = None,
    norm: Norm = "l2",
    move: Move = "both",
    bounds: tuple[float, float] | None = None,
    axis: int = -1,
    kernel: KernelName = "auto",
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Move each row `x` to the nearest row `z` in which the positives lead by the margin.

        minimise |z - x|  subject to  min(z[positives]) - max(z[negatives]) >= margin

    The margin holds exactly in the result's dtype, and entries that need not move keep their bits.
    A row with no positive or no negative is unchanged. An invalid row (a NaN that takes part, a
    positive of -inf, a negative of +inf, or no finite answer) is NaN where it takes part.

    Args:
        scores: An array of floats or integers.
        mask: True or 1 for the positives; the scores' shape, or one row for all.
        margin: A number that is 0 or more, or one for each row. Those may keep the axis of the
            classes, with length 1.
        labels: Instead of `mask`, a class id for each row, or several along one more axis.
            An id below 0 is no label.
        top: Instead of those, the positives are each row's own `top` highest entries. Of equal
            entries, the earlier count as higher.
        ids: Each entry's class, for rows that hold only some; below 0 for padding. `labels` are
            then such ids, and the result is `(targets, ids)`.
        label_scores: The labels' own scores. A label that is absent from its row's ids takes the
            place of the lowest negative. That needs its score, unless only the positives move.
        where: True where an entry takes part; shaped like `mask`. With one value for each row, as
            an attention mask has, it leaves the other rows as they are.
        norm: The distance, "l2" or "l1".
        move: "positives" or "negatives" to move only that side.
        bounds: The least and the greatest value that a target may have; either may be infinite.
        axis: The axis of the classes.
        kernel: "native" (CPUs and NVIDIA GPUs), "portable" (any device) or "auto".

    Example:
        >>> project([2.0, 3.0, 0.0], labels=0, margin=1.0).tolist()
        [3.0, 2.0, 0.0]
        >>> project([0.5, 1.0, 0.0], top=1, margin=0.75, bounds=(0, 1)).tolist()
        [0.25, 1.0, 0.0]
        >>> targets, ids = project([3.0, 1.0], ids=[7, 4], labels=9, label_scores=0.0, margin=1.0)
        >>> targets.tolist(), ids.tolist()
        ([1.0, 2.0], [7, 9])
    """
    check_norm(norm)
    movement = Movement.of(move, bounds)
    request = Request(norm, targets=True, movement=movement)
    if ids is None and label_scores is None:
        rows = as_rows(
            scores, margin, axis, mask=mask, labels=labels, top=top, where=where, movement=movement
        )
        return jnp.moveaxis(solve(rows, request, choose(kernel)).targets, -1, axis)

    check_keywords(ids, labels, mask=mask, top=top)
    scores, ids = as_array(scores), as_ids(ids, "ids")
    check_same_shape("ids", ids.shape, "scores", scores.shape)
    rows = as_rows(
        scores, margin, axis, mask=ids >= 0, labels=None, top=None, where=where, movement=movement
    )
    labels, own = labels_and_scores(labels, label_scores, rows.scores)
    ids = jnp.moveaxis(ids, axis, -1)
    targets, ids = _with_ids(rows, ids, labels, own, request, choose(kernel))
    return jnp.moveaxis(targets, -1, axis), jnp.moveaxis(ids, -1, axis)


def levels(
    scores: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    margin: ArrayLike,
    labels: ArrayLike | None = None,
    top: int | None = None,
    where: ArrayLike | None = None,
    norm: Norm = "l2",
    move: Move = "both",
    bounds: tuple[float, float] | None = None,
    axis: int = -1,
    kernel: KernelName = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Each row's floor and ceiling: positives rise to the one, and negatives drop to the other.

    They are -inf and +inf where nothing moves, and NaN for an invalid row. The arguments are
    those of `project`, less `ids` and `label_scores`. With `bounds`, a row in which anything moves
    is also clipped to them.

    Example:
        >>> [float(bound) for bound in levels([2.0, 3.0, 0.0], labels=0, margin=1.0)]
        [3.0, 2.0]
    """
    check_norm(norm)
    movement = Movement.of(move, bounds)
    rows = as_rows(
        scores, margin, axis, mask=mask, labels=labels, top=top, where=where, movement=movement
    )
    solution, dtype = (
        solve(rows, Request(norm, levels=True, movement=movement), choose(kernel)),
        rows.scores.dtype,
    )
    return solution.floor[..., 0].astype(dtype), solution.ceiling[..., 0].astype(dtype)


def loss(
    scores: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    margin: ArrayLike,
    labels: ArrayLike | None = None,
    top: int | None = None,
    where: ArrayLike | None = None,
    norm: Norm = "l2",
    axis: int = -1,
    kernel: KernelName = "auto",
) -> jax.Array:
    """Each row's distance to its projection `z`: |x - z|^2 / 2 in L2, and |x - z| in L1.

    The loss and its gradient are exactly 0 for a row that meets the margin, or that has no
    positive or no negative. Both are NaN for an invalid row. The loss of half types is float32.
    The arguments are those of `levels`, less `move` and `bounds`.

    Example:
        >>> loss([[2.0, 3.0, 0.0], [5.0, 3.0, 0.0]], labels=[0, 0], margin=1.0).tolist()
        [1.0, 0.0]
    """
    check_norm(norm)
    rows = as_rows(
        scores, margin, axis, mask=mask, labels=labels, top=top, where=where, is_for_a_loss=True
    )
    return solve(rows, Request(norm, losses=True), choose(kernel)).loss[..., 0]


@jax.jit
def _gap(rows: Rows) -> jax.Array:
    rows = stored_rows(rows)
    positive, negative = masks_of(rows)
    x = rows.scores.astype(rows.margin.dtype)
    lowest = jnp.where(positive, x, np.inf).min(axis=-1, keepdims=True, initial=np.inf)
    highest = jnp.where(negative, x, -np.inf).max(axis=-1, keepdims=True, initial=-np.inf)
    complete = positive.any(axis=-1, keepdims=True) & negative.any(axis=-1, keepdims=True)
    hopeless = (jnp.isnan(x) & (positive | negative)).any(axis=-1, keepdims=True)
    hopeless |= (lowest == -np.inf) | (highest == np.inf)
    invalid = (complete & hopeless) | jnp.isnan(rows.margin) | has_bad_label(rows)
    return jnp.where(complete, lowest - highest, np.inf) * jnp.where(invalid, np.nan, 1).astype(
        x.dtype
    )


def gap(
    scores: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    labels: ArrayLike | None = None,
    top: int | None = None,
    where: ArrayLike | None = None,
    axis: int = -1,
) -> jax.Array:
    """Each row's least positive minus its greatest negative: the largest margin that it meets.

    It is +inf for a row with no positive or no negative, NaN for an invalid row, and float32 for
    half types. The arguments are those of `project`.

    Example:
        >>> float(gap([2.0, 3.0, 0.0], labels=0))
        -1.0
    """
    return _gap(as_rows(scores, 0, axis, mask=mask, labels=labels, top=top, where=where))[..., 0]


def l1mep(inputs: ArrayLike, mask: ArrayLike, margin: ArrayLike) -> jax.Array:
    """`project` in L1, under its name in https://spaces.ac.cn/archives/11784."""
    return project(inputs, mask, margin=margin, norm="l1")


def l2mep(inputs: ArrayLike, mask: ArrayLike, margin: ArrayLike) -> jax.Array:
    """`project` in L2, under its name in https://spaces.ac.cn/archives/11784."""
    return project(inputs, mask, margin=margin, norm="l2")
