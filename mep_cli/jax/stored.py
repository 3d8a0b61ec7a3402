"""Makes all that reads an array under `jit` see the same numbers.

XLA repeats the caller's arithmetic inside each loop that reads its result, and rounds differently
in each: it skips roundings to bfloat16, and fuses products with sums. The derivatives compare the
scores with the kernel's level, so one such rounding can change them wholly.
"""

import jax

from mep_cli.kernels.bits import through_a_loop
from mep_cli.kernels.sharding import by_rows
from mep_cli.kernels.signature import Rows


@jax.custom_jvp
@jax.jit
def stored(array: jax.Array) -> jax.Array:
    """The same array, computed once and rounded to its dtype. It is not copied."""
    return jax.lax.platform_dependent(
        array, cpu=through_a_loop, default=jax.lax.optimization_barrier
    )


@stored.defjvp
def _stored_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return stored(*primals), tangents[0]


def stored_rows(rows: Rows) -> Rows:
    """Where each compiled function of ours starts."""
    rows = by_rows(rows)
    return rows._replace(scores=stored(rows.scores), margin=stored(rows.margin))


def stored_if_half(array: jax.Array) -> jax.Array:
    """For an array that is not compared with anything, where only a skipped rounding matters."""
    return stored(array) if array.dtype.itemsize == 2 else array
