"""The rivals. Those called "post" follow the maths of https://spaces.ac.cn/archives/11784."""

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.bench.workloads import MARGIN


def _apply(scores: jax.Array, mask: jax.Array, level: jax.Array | float) -> jax.Array:
    return jnp.where(mask, jnp.maximum(scores, level), jnp.minimum(scores, level - MARGIN))


@jax.jit
def clamp(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Reads and writes the same bytes as a projection, and solves nothing."""
    return _apply(scores, mask, 0.5)


@jax.jit
def post_l1(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Sort each row; the level is the entry with as many above it as there are positives."""
    ordered = jnp.sort(scores + MARGIN * ~mask, axis=1)
    rank = scores.shape[1] - 1 - mask.sum(axis=1)
    return _apply(scores, mask, ordered[jnp.arange(len(scores)), rank][:, None])


@jax.jit
def post_l2(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Evaluate phi at every breakpoint, in n-by-n work, and interpolate where it crosses zero."""

    def level(row: tuple[jax.Array, jax.Array]) -> jax.Array:
        x, positive = row
        u = x + MARGIN * ~positive
        knots = jnp.sort(u)
        distances = knots[:, None] - u
        phi = jnp.where((distances > 0) == positive, distances, 0).sum(axis=1)
        return jnp.interp(0, phi, knots)

    together = max(1, 2**22 // scores.shape[1] ** 2)
    return _apply(scores, mask, jax.lax.map(level, (scores, mask), batch_size=together)[:, None])


def numpy_l1(scores: np.ndarray, mask: np.ndarray, positives: int) -> np.ndarray:
    """The fastest peer: selection in linear time, for rows that all have as many positives."""
    margin, rank = scores.dtype.type(MARGIN), scores.shape[1] - 1 - positives
    u = np.where(mask, scores, scores + margin)
    u.partition(rank, axis=1)
    level = u[:, rank, None]
    return np.where(mask, np.maximum(scores, level), np.minimum(scores, level - margin))
