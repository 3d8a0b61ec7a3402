"""Bounds and one-sided moves. They only change the level, so they work over any kernel.

It takes the arrays of NumPy, JAX and PyTorch alike. All values here are keys (see keys.py).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mep_cli.kernels import keys
from mep_cli.kernels.arrays import bitcast, dtype_of, library_of
from mep_cli.kernels.results import spoiled_bits, status_of
from mep_cli.kernels.signature import AnyArray, Kernel, Request, Rows, Solution
from mep_cli.rules.movement import Movement
from mep_cli.rules.rows import Status


class Level(NamedTuple):
    """Each is (..., 1)."""

    exists: AnyArray  # If not, the row meets the margin and still does when clipped to the bounds.
    key: AnyArray
    at_low: AnyArray  # The lower bound holds it up, at the margin above itself.
    at_high: AnyArray  # The upper bound holds it down.
    has_room: AnyArray  # Whether the bounds are the margin apart.


def bound_keys(rows: Rows, movement: Movement) -> tuple[AnyArray, AnyArray]:
    xp = library_of(rows.scores)
    low, high = (
        keys.to_key(xp.full_like(rows.margin, bound))
        for bound in movement.bounds_in(dtype_of(rows.scores))
    )
    return low, high


def limited_level(rows: Rows, free: Solution, movement: Movement) -> Level:
    """`free` has the levels of the rows without limits."""
    xp = library_of(rows.scores)
    low, high = bound_keys(rows, movement)
    least_allowed = keys.add_up(low, rows.margin)
    # At the one level no positive moves, and at the other no negative.
    still_positives = keys.to_key(free.lowest)
    still_negatives = keys.add_up(keys.to_key(free.highest), rows.margin)
    is_short = still_positives < still_negatives
    wanted = {
        "both": keys.to_key(free.level),
        "positives": still_negatives,
        "negatives": still_positives,
    }[movement.move]
    # For a row that meets the margin, any level between those two will do.
    at_low = xp.where(is_short, wanted, still_positives) < least_allowed
    at_high = xp.where(is_short, wanted, still_negatives) > high
    key = xp.where(at_high, high, xp.where(at_low, least_allowed, wanted))
    return Level(is_short | at_low | at_high, key, at_low, at_high, least_allowed <= high)


def solve_within_limits(
    kernel: Kernel,
    masks_of: Callable[[Rows], tuple[AnyArray, AnyArray]],
    rows: Rows,
    request: Request,
) -> Solution:
    """`masks_of` gives the masks of the positives and the negatives. There are no losses here."""
    if request.movement.is_free:
        return kernel(rows, request)
    xp, dtype = library_of(rows.scores), dtype_of(rows.scores)
    free = kernel(rows, Request(request.norm, levels=True))
    level = limited_level(rows, free, request.movement)
    low, high = bound_keys(rows, request.movement)
    inf = keys.key_of(np.inf, low)

    floor = keys.round_up(level.key, dtype)
    ceiling = -keys.round_up(keys.add_up(-floor, rows.margin), dtype)
    invalid = xp.isnan(free.lowest) | ~level.has_room
    invalid = invalid | (level.exists & ((floor >= inf) | (ceiling <= -inf)))
    floor, ceiling = xp.where(level.exists, floor, low), xp.where(level.exists, ceiling, high)
    skipped = free.status == np.uint8(Status.SKIPPED)

    positive, negative = masks_of(rows)
    key = keys.to_key(rows.scores)
    clamped = xp.where(
        positive,
        xp.minimum(xp.maximum(key, floor), high),
        xp.minimum(xp.maximum(key, low), ceiling),
    )
    changes = (clamped != key) & (positive | negative) & ~skipped
    moved = level.exists
    if request.movement.has_bounds:
        moved = changes.any(axis=-1, keepdims=True)

    solution = Solution(status_of(moved, skipped, invalid))
    if request.targets:
        bits = bitcast(rows.scores, keys.int_dtype(dtype))
        bits = xp.where(changes, keys.to_stored_bits(clamped, dtype), bits)
        bits = spoiled_bits(bits, invalid & (positive | negative), dtype)
        solution = solution._replace(targets=bitcast(bits, dtype))
    if request.levels:

        def if_moved(key: AnyArray, otherwise: int) -> AnyArray:
            return xp.where(invalid, np.nan, keys.to_float(xp.where(moved, key, otherwise)))

        solution = solution._replace(
            level=if_moved(xp.where(level.exists, level.key, -inf), -inf),
            floor=if_moved(floor, -inf),
            ceiling=if_moved(ceiling, inf),
            lowest=free.lowest,
            highest=free.highest,
        )
    return solution
