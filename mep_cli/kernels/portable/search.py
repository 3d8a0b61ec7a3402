"""The portable kernel's searches for the level, on integers. Each round is one pass over the rows.

They find what native/cpp/solve.h finds. The first guess changes the time, and never the answer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.kernels import keys
from mep_cli.kernels.portable.reductions import greatest, least, reduce_together, total


class Bracket(NamedTuple):
    """The level lies in [lo, hi]; `guess` is tried next."""

    lo: jax.Array
    hi: jax.Array
    guess: jax.Array


def _newton_step(u: jax.Array, positive: jax.Array, level: jax.Array) -> jax.Array:
    """floor(phi / slope), with an exact sign; zero only at the least level with phi >= 0."""
    moves = (level > u) == positive
    terms = jnp.where(moves, level - u, 0)
    # phi can overflow its integer, so the terms are summed in limbs that cannot.
    width = 8 * u.dtype.itemsize
    term_bits = keys.mantissa_bits(u) + 5
    limb_bits = min(width - 2 - u.shape[-1].bit_length(), keys.mantissa_bits(u))
    mask = (1 << limb_bits) - 1
    shifts = range(0, term_bits, limb_bits)
    limbs = [terms >> shift & mask for shift in shifts[:-1]] + [terms >> shifts[-1]]
    slope, *sums = reduce_together(total(moves.astype(u.dtype)), *map(total, limbs))
    for i in range(len(sums) - 1):
        sums[i], sums[i + 1] = sums[i] & mask, sums[i + 1] + (sums[i] >> limb_bits)
    wrapped, rounded = sums[-1], sums[-1].astype(keys.float_dtype(u))
    for limb in reversed(sums[:-1]):
        wrapped = (wrapped << limb_bits) + limb
        rounded = rounded * 2.0**limb_bits + limb.astype(rounded.dtype)
    slope = jnp.maximum(slope, 1)
    estimate = jnp.floor(rounded / slope.astype(rounded.dtype)).astype(u.dtype)
    return jnp.where(jnp.abs(rounded) < 2.0 ** (width - 2), wrapped // slope, estimate)


def l2_level(u: jax.Array, positive: jax.Array, start: Bracket) -> jax.Array:
    """The least grid point with phi >= 0, by Newton's method inside the bracket."""

    def narrow(state: tuple[Bracket, jax.Array]) -> tuple[Bracket, jax.Array]:
        (lo, hi, level), rounds = state
        step = _newton_step(u, positive, level)
        lo, hi = (
            jnp.where((lo < hi) & (step <= 0), jnp.where(step < 0, level + 1, level), lo),
            jnp.where((lo < hi) & (step >= 0), jnp.where(step > 0, level - 1, level), hi),
        )
        level -= step
        # phi is neither convex nor concave, so late rounds bisect to bound the work.
        bisect = (level < lo) | (level > hi) | ((rounds >= 16) & (rounds % 2 == 1))
        return Bracket(lo, hi, jnp.where(bisect, (lo + hi) >> 1, level)), rounds + 1

    state = jax.lax.while_loop(lambda s: (s[0].lo < s[0].hi).any(), narrow, (start, jnp.int32(0)))
    return state[0].hi


class _Counts(NamedTuple):
    from_lo: jax.Array
    past_hi: jax.Array
    bisected: jax.Array


def l1_level(u: jax.Array, k: jax.Array, start: Bracket) -> jax.Array:
    """The (k+1)-th largest key. An end of the bracket always moves to an entry, so ties end it."""
    limits = np.iinfo(u.dtype)

    def narrow(state: tuple[Bracket, _Counts]) -> tuple[Bracket, _Counts]:
        (lo, hi, guess), before = state
        guess = jnp.maximum(jnp.minimum(guess, hi - 1), lo)
        over = u > guess
        count, below, above = reduce_together(
            total(over.astype(u.dtype)),
            greatest(jnp.where(over, limits.min, u)),
            least(jnp.where(over, u, limits.max)),
        )
        lower, lift = (lo < hi) & (count <= k), (lo < hi) & (count > k)
        hi = jnp.where(lower, jnp.maximum(below, lo), hi)
        lo = jnp.where(lift, jnp.minimum(above, hi), lo)
        lo, hi = jnp.where(count == k, hi, lo), jnp.where(count == k + 1, lo, hi)

        from_lo = jnp.where(lift, count, before.from_lo)
        past_hi = jnp.where(lower, count, before.past_hi)
        stalled = 4 * (from_lo - past_hi) > 3 * (before.from_lo - before.past_hi)
        bisect = stalled & ~before.bisected
        precision = keys.float_dtype(u)
        fraction = ((from_lo - k).astype(precision) - 0.5) / (from_lo - past_hi).astype(precision)
        estimate = keys.to_key(keys.to_float(lo) * (1 - fraction) + keys.to_float(hi) * fraction)
        guess = jnp.where(bisect, (lo >> 1) + (hi >> 1), estimate)
        return Bracket(lo, hi, guess), _Counts(from_lo, past_hi, bisect)

    none = jnp.zeros_like(start.lo)
    state = (start, _Counts(none + u.shape[-1], none, none != 0))
    return jax.lax.while_loop(lambda s: (s[0].lo < s[0].hi).any(), narrow, state)[0].lo
