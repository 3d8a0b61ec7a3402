"""The portable kernel's steps. They have no sort and no n-by-n array.

Its cost is the number of passes over the rows. So a wide row is first shrunk to the extremes of
its segments, whose level is usually the row's own; a pass or two over the whole row then settle it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type as bitcast

from mep_cli.kernels import keys
from mep_cli.kernels.masks import has_bad_label, masks_of
from mep_cli.kernels.portable.grid import Grid
from mep_cli.kernels.portable.reductions import (
    WIDE,
    Reduction,
    greatest,
    least,
    reduce_segments,
    reduce_together,
    total,
)
from mep_cli.kernels.portable.search import Bracket, l1_level, l2_level
from mep_cli.kernels.signature import Request, Rows, Solution
from mep_cli.rules.rows import Norm, Status

_REFINEMENTS = 8


class _Entries(NamedTuple):
    """Keys, where an entry that is not positive is a negative; ignored ones are -inf."""

    key: jax.Array
    positive: jax.Array


class _Extremes(NamedTuple):
    lowest: jax.Array
    highest: jax.Array
    positives: jax.Array

    def reductions(self) -> tuple[Reduction, ...]:
        return least(self.lowest), greatest(self.highest), total(self.positives)


def _level(
    stages: list[_Entries], row: _Extremes, margin: jax.Array, unsolved: jax.Array, norm: Norm
) -> jax.Array:
    """The level's key. The answer for each stage is the first guess for the next."""
    top = keys.add_up(row.highest, margin)
    if norm == "l1":
        lo = jnp.where(unsolved, row.lowest, top)
        level = (lo >> 1) + (top >> 1)
        for key, positive in stages:
            u = jnp.where(positive, key, keys.add_up(key, margin))
            level = l1_level(u, row.positives, Bracket(lo, top, level))
    else:
        grid = Grid(row.lowest, row.highest, keys.to_key(margin))
        steps = grid.snap(keys.to_key(margin))
        hi = grid.snap(row.highest) + steps
        lo = jnp.where(unsolved, jnp.minimum(grid.snap(row.lowest), hi), hi)
        level = (lo + hi) >> 1
        for key, positive in stages:
            u = grid.snap(key) + jnp.where(positive, 0, steps)
            level = l2_level(u, positive, Bracket(lo, hi, level))
        # It is strictly above the least positive, even if by less than the grid can show.
        level = jnp.maximum(grid.key_up(level), keys.next_up(row.lowest))
    return jnp.minimum(level, top)


def _sum(chosen: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.where(chosen, values, 0).sum(axis=-1, keepdims=True)


def _l2_losses(offset: jax.Array, positive: jax.Array, moved: jax.Array) -> list[jax.Array]:
    """Thousands of entries may each move by less than an ulp of the level, so the loss needs the
    rest of the level too. Newton's method finds it, nearly always in one step."""

    def refine(
        state: tuple[jax.Array, jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        rest, _, rounds = state
        moves = (offset >= rest) != positive
        count = _sum(moves, jnp.ones_like(rest))
        mean = jnp.where(moved & (count > 0), _sum(moves, offset) / jnp.maximum(count, 1), rest)
        return mean, mean != rest, rounds + 1

    start = (jnp.zeros_like(moved, offset.dtype), moved, jnp.int32(0))
    rest = jax.lax.while_loop(lambda s: s[1].any() & (s[2] < _REFINEMENTS), refine, start)[0]
    return [_sum((offset >= rest) != positive, (offset - rest) ** 2 / 2), rest]


def _l1_losses(
    offset: jax.Array, positive: jax.Array, u: jax.Array, level: jax.Array
) -> list[jax.Array]:
    """The loss is the sum of the k largest u, less that of the positives."""
    crossed, tied, one = (u > level) != positive, u == level, jnp.ones((), offset.dtype)
    sign = jnp.where(positive, -one, one)
    share = _sum(crossed, -sign) / jnp.maximum(_sum(tied, one), 1)
    return [_sum(crossed, sign * offset) + share * _sum(tied, offset), share]


def _losses(
    entries: _Entries,
    level: jax.Array,
    lowest: jax.Array,
    margin: jax.Array,
    moved: jax.Array,
    norm: Norm,
) -> list[jax.Array]:
    """The loss and its detail."""
    key, positive = entries
    origin = keys.to_float(keys.origin_of(level, lowest))
    offset = keys.to_float(key) - origin + jnp.where(positive, 0, margin)
    if norm == "l2":
        return _l2_losses(offset, positive, moved)
    u = jnp.where(positive, key, keys.add_up(key, margin))
    return _l1_losses(offset, positive, u, level)


def solve(rows: Rows, request: Request) -> Solution:
    dtype, margin = rows.scores.dtype, rows.margin
    positive, negative = masks_of(rows)
    key = keys.to_key(rows.scores)
    inf, absent = keys.key_of(np.inf, key), np.iinfo(key.dtype).max

    # A NaN is as hopeless as a positive of -inf or a negative of +inf.
    nan = jnp.abs(key) > inf
    parts = _Extremes(
        jnp.where(positive, jnp.where(nan, -inf, key), absent),
        jnp.where(negative, jnp.where(nan, inf, key), -absent),
        positive.astype(key.dtype),
    )
    stages = [_Entries(jnp.where(positive | negative, key, -inf), positive)]
    if key.shape[-1] >= WIDE:
        parts = _Extremes(*reduce_segments(*parts.reductions()))
        marked = parts.positives > 0
        small = jnp.where(marked, parts.lowest, jnp.maximum(parts.highest, -inf))
        stages.insert(0, _Entries(small, marked))
    row = _Extremes(*reduce_together(*parts.reductions()))

    skipped = (row.positives == 0) | (row.highest == -absent)
    invalid = ~skipped & ((row.lowest == -inf) | (row.highest == inf))
    invalid |= jnp.isnan(margin) | has_bad_label(rows)
    unsolved = ~skipped & ~invalid & (row.lowest < keys.add_up(row.highest, margin))
    level = _level(stages, row, margin, unsolved, request.norm)

    floor = keys.round_up(level, dtype)
    ceiling = -keys.round_up(keys.add_up(-floor, margin), dtype)
    unusable = invalid
    invalid = unusable | (unsolved & ((floor >= inf) | (ceiling <= -inf)))
    moved = unsolved & ~invalid
    status = jnp.select(
        [invalid, skipped, moved],
        [np.uint8(Status.INVALID), np.uint8(Status.SKIPPED), np.uint8(Status.MOVED)],
        np.uint8(Status.MEETS),
    )

    def if_moved(value: jax.Array, otherwise: float) -> jax.Array:
        return jnp.where(invalid, np.nan, jnp.where(moved, value, otherwise))

    def if_usable(key: jax.Array) -> jax.Array:
        return jnp.where(unusable, np.nan, keys.to_float(key))

    solution = Solution(status)
    if request.targets:
        bits = bitcast(rows.scores, keys.int_dtype(dtype))
        bits = jnp.where(moved & positive & (key < floor), keys.to_stored_bits(floor, dtype), bits)
        bits = jnp.where(
            moved & negative & (key > ceiling), keys.to_stored_bits(ceiling, dtype), bits
        )
        nan_bits = np.array(np.nan, dtype).view(bits.dtype)
        bits = jnp.where(invalid & (positive | negative), nan_bits, bits)
        solution = solution._replace(targets=bitcast(bits, dtype))
    if request.levels:
        solution = solution._replace(
            level=if_usable(jnp.where(unsolved, level, -inf)),
            floor=if_moved(keys.to_float(floor), -np.inf),
            ceiling=if_moved(keys.to_float(ceiling), np.inf),
            lowest=if_usable(jnp.where(skipped, inf, row.lowest)),
            highest=if_usable(jnp.where(skipped, -inf, row.highest)),
        )
    if request.losses:
        loss, detail = _losses(stages[-1], level, row.lowest, margin, moved, request.norm)
        solution = solution._replace(loss=if_moved(loss, 0), loss_detail=if_moved(detail, 0))
    return solution
