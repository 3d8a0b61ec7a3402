"""The portable kernel's steps. They have no sort and no n-by-n array.

Its cost is the number of passes over the rows. So a wide row is first shrunk to the extremes of
its segments, whose level is usually the row's own; a pass or two over the whole row then settle it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.kernels import keys, results
from mep_cli.kernels.grid import Grid
from mep_cli.kernels.masks import has_bad_label, masks_of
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
from mep_cli.kernels.results import Entries, Judged
from mep_cli.kernels.signature import Request, Rows, Solution
from mep_cli.rules.rows import Norm

_REFINEMENTS = 8


class _Refinement(NamedTuple):
    rest: jax.Array
    changed: jax.Array
    rounds: jax.Array


class _Extremes(NamedTuple):
    lowest: jax.Array
    highest: jax.Array
    positives: jax.Array

    def reductions(self) -> tuple[Reduction, ...]:
        return least(self.lowest), greatest(self.highest), total(self.positives)


def _level(
    stages: list[Entries], row: _Extremes, margin: jax.Array, unsolved: jax.Array, norm: Norm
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


def _losses(
    entries: Entries, level: jax.Array, row: Judged, margin: jax.Array, norm: Norm
) -> tuple[jax.Array, jax.Array]:
    offset = results.offsets_of(entries, level, row, margin)
    if norm == "l1":
        return results.l1_losses(offset, entries, level, margin)

    def refine(state: _Refinement) -> _Refinement:
        rest = results.refined_rest(offset, entries.positive, state.rest, row.unsolved)
        return _Refinement(rest, rest != state.rest, state.rounds + 1)

    start = _Refinement(jnp.zeros_like(row.unsolved, offset.dtype), row.unsolved, jnp.int32(0))
    end = jax.lax.while_loop(lambda s: s.changed.any() & (s.rounds < _REFINEMENTS), refine, start)
    return results.l2_losses(offset, entries.positive, end.rest)


def solve(rows: Rows, request: Request) -> Solution:
    margin = rows.margin
    positive, negative = masks_of(rows)
    key = keys.to_key(rows.scores)
    inf, absent = keys.key_of(np.inf, key), np.iinfo(key.dtype).max

    nan = jnp.abs(key) > inf
    parts = _Extremes(
        jnp.where(positive, jnp.where(nan, -inf, key), absent),
        jnp.where(negative, jnp.where(nan, inf, key), -absent),
        positive.astype(key.dtype),
    )
    stages = [Entries(jnp.where(positive | negative, key, -inf), positive)]
    if key.shape[-1] >= WIDE:
        parts = _Extremes(*reduce_segments(*parts.reductions()))
        marked = parts.positives > 0
        small = jnp.where(marked, parts.lowest, jnp.maximum(parts.highest, -inf))
        stages.insert(0, Entries(small, marked))
    row = _Extremes(*reduce_together(*parts.reductions()))

    skipped = (row.positives == 0) | (row.highest == -absent)
    judged = Judged.of(row.lowest, row.highest, skipped, rows, has_bad_label(rows))
    level = _level(stages, row, margin, judged.unsolved, request.norm)
    losses = _losses(stages[-1], level, judged, margin, request.norm) if request.losses else None
    return results.solution_for(rows, request, judged, level, masks_of, losses)
