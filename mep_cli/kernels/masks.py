"""Which entries of JAX `Rows` are positives, and which are negatives."""

import jax
import jax.numpy as jnp

from mep_cli.kernels.signature import COMPARED_LABELS, Rows


def masks_of(rows: Rows) -> tuple[jax.Array, jax.Array]:
    """The masks of the positives and of the negatives, in the scores' shape."""
    shape, marks = rows.scores.shape, rows.marks
    if marks.dtype == jnp.bool_:
        marked = marks
    elif marks.shape[-1] <= COMPARED_LABELS:  # XLA fuses this into the pass that uses it.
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
