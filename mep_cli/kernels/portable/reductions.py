"""Several reductions of a row in one pass, in forms that XLA fuses and vectorises."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Reduction = tuple[jax.Array, Callable[[jax.Array, jax.Array], jax.Array], int]

_SEGMENT = 16
WIDE = 256  # From here on, `reduce_segments` pays.


def total(values: jax.Array) -> Reduction:
    return values, jax.lax.add, 0


def least(values: jax.Array) -> Reduction:
    return values, jax.lax.min, int(np.iinfo(values.dtype).max)


def greatest(values: jax.Array) -> Reduction:
    return values, jax.lax.max, int(np.iinfo(values.dtype).min)


def reduce_together(*reductions: Reduction, axis: int = -1) -> list[jax.Array]:
    """Reduce in one pass, keeping the axis. Separate reductions would each read the rows."""
    arrays, operations, identities = zip(*reductions, strict=True)
    results = jax.lax.reduce(
        arrays,
        tuple(np.array(i, a.dtype) for i, a in zip(identities, arrays, strict=True)),
        lambda a, b: tuple(op(i, j) for op, i, j in zip(operations, a, b, strict=True)),
        (axis % arrays[0].ndim,),
    )
    return [jnp.expand_dims(result, axis) for result in results]


def reduce_segments(*reductions: Reduction) -> list[jax.Array]:
    """Shrink rows to about a sixteenth. A segment is strided, so a sorted row spreads over all."""
    *leading, n = reductions[0][0].shape
    count = n // _SEGMENT
    whole = (
        (array[..., : count * _SEGMENT].reshape(*leading, _SEGMENT, count), op, identity)
        for array, op, identity in reductions
    )
    pairs = zip(reduce_together(*whole, axis=-2), reductions, strict=True)
    return [jnp.concatenate([b[..., 0, :], r[0][..., count * _SEGMENT :]], -1) for b, r in pairs]
