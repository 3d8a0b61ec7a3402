"""Moves JAX's bfloat16 entries as integers, so that they keep their bits.

On a CPU, XLA selects, slices, gathers and joins them in float32, which alters a NaN. LLVM also
turns a select of integers into one of floats if it sees a bitcast beside it, and compiles that with
a conversion that flushes subnormals (`vcvtneps2bf16`).
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

_Move = Callable[..., jax.Array]


def through_a_loop(array: jax.Array) -> jax.Array:
    """On a CPU, jaxlib 0.10 drops a barrier before it fuses. A loop stays, if it has two turns."""
    return jax.lax.fori_loop(0, 2, lambda _, same: jax.lax.optimization_barrier(same), array)


def _is_at_risk(array: jax.Array) -> bool:
    return array.dtype == jnp.bfloat16


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_integers(move: _Move, *arrays: jax.Array) -> jax.Array:
    bits = move(*(a.view(jnp.int16) if _is_at_risk(a) else a for a in arrays))
    # With the loop between them, the move and the bitcast are compiled apart.
    bits = jax.lax.platform_dependent(bits, cpu=through_a_loop, default=lambda same: same)
    return bits.view(jnp.bfloat16)


@_as_integers.defjvp
def _as_integers_jvp(
    move: _Move, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    return _as_integers(move, *primals), jax.jvp(move, primals, tangents)[1]


def carry(move: _Move, *arrays: jax.Array) -> jax.Array:
    """The `Carry` of ids.py."""
    return _as_integers(move, *arrays) if any(map(_is_at_risk, arrays)) else move(*arrays)


def fenced(array: jax.Array) -> jax.Array:
    """The same array, for before or after work on its bits. XLA cancels opposite bitcasts, so that
    work then sees only integers."""
    return carry(lambda same: same, array)
