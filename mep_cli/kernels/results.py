"""From a row's level to its results, for the portable kernels of JAX and of PyTorch.

All values are keys (see keys.py), unless they are called offsets. Each row has one, on a last axis.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mep_cli.kernels import keys
from mep_cli.kernels.arrays import astype, bitcast, dtype_of, library_of, row_sums, where
from mep_cli.kernels.signature import AnyArray, Request, Rows, Solution
from mep_cli.rules.rows import Status


class Entries(NamedTuple):
    """An entry that is not positive is a negative; ignored ones are -inf."""

    key: AnyArray
    positive: AnyArray


class Judged(NamedTuple):
    """What a row's extremes tell, before it is solved."""

    lowest: AnyArray  # The least positive.
    highest: AnyArray  # The greatest negative.
    skipped: AnyArray
    unusable: AnyArray  # Invalid, whatever its level.
    unsolved: AnyArray  # It misses the margin.

    @classmethod
    def of(
        cls,
        lowest: AnyArray,
        highest: AnyArray,
        skipped: AnyArray,
        rows: Rows,
        has_bad_label: AnyArray,
    ) -> "Judged":
        """A NaN counts as a positive of -inf or a negative of +inf, which are as hopeless."""
        inf = keys.key_of(np.inf, lowest)
        unusable = ~skipped & ((lowest == -inf) | (highest == inf))
        unusable = unusable | library_of(lowest).isnan(rows.margin) | has_bad_label
        unsolved = ~skipped & ~unusable & (lowest < keys.add_up(highest, rows.margin))
        return cls(lowest, highest, skipped, unusable, unsolved)


def status_of(moved: AnyArray, skipped: AnyArray, invalid: AnyArray) -> AnyArray:
    status = where(moved, np.uint8(Status.MOVED), np.uint8(Status.MEETS))
    status = where(skipped, np.uint8(Status.SKIPPED), status)
    return astype(where(invalid, np.uint8(Status.INVALID), status), np.uint8)


def spoiled_bits(bits: AnyArray, chosen: AnyArray, dtype: np.dtype) -> AnyArray:
    return where(chosen, np.array(np.nan, dtype).view(keys.int_dtype(dtype))[()], bits)


def _sum(chosen: AnyArray, values: AnyArray) -> AnyArray:
    return row_sums(where(chosen, values, 0))


def offsets_of(entries: Entries, level: AnyArray, row: Judged, margin: AnyArray) -> AnyArray:
    """Each entry's u, less the origin of its row's loss."""
    origin = keys.to_float(keys.origin_of(level, row.lowest))
    return keys.to_float(entries.key) - origin + where(entries.positive, 0, margin)


def refined_rest(offset: AnyArray, positive: AnyArray, rest: AnyArray, moved: AnyArray) -> AnyArray:
    """One step of Newton's method towards the rest of the level. One is nearly always enough.

    The L2 loss needs that rest, since thousands of entries may each move by less than an ulp.
    """
    moves = (offset >= rest) != positive
    count = row_sums(astype(moves, dtype_of(offset)))
    return where(moved & (count > 0), _sum(moves, offset) / count.clip(1), rest)


def l2_losses(offset: AnyArray, positive: AnyArray, rest: AnyArray) -> tuple[AnyArray, AnyArray]:
    return _sum((offset >= rest) != positive, (offset - rest) ** 2 / 2), rest


def l1_losses(
    offset: AnyArray, entries: Entries, level: AnyArray, margin: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """The loss is the sum of the k largest u, less that of the positives."""
    key, positive = entries
    u, one = where(positive, key, keys.add_up(key, margin)), library_of(key).ones_like(margin)
    crossed, tied, sign = (u > level) != positive, u == level, where(positive, -one, one)
    share = _sum(crossed, -sign) / _sum(tied, one).clip(1)
    return _sum(crossed, sign * offset) + share * _sum(tied, offset), share


def solution_for(
    rows: Rows,
    request: Request,
    row: Judged,
    level: AnyArray,
    masks_of: Callable[[Rows], tuple[AnyArray, AnyArray]],
    losses: tuple[AnyArray, AnyArray] | None,
) -> Solution:
    """`losses` has the loss and its detail, if they were asked for."""
    dtype, inf = dtype_of(rows.scores), keys.key_of(np.inf, level)
    floor = keys.round_up(level, dtype)
    ceiling = -keys.round_up(keys.add_up(-floor, rows.margin), dtype)
    invalid = row.unusable | (row.unsolved & ((floor >= inf) | (ceiling <= -inf)))
    moved = row.unsolved & ~invalid

    def if_moved(value: AnyArray, otherwise: float) -> AnyArray:
        return where(invalid, np.nan, where(moved, value, otherwise))

    def if_usable(key: AnyArray) -> AnyArray:
        return where(row.unusable, np.nan, keys.to_float(key))

    solution = Solution(status_of(moved, row.skipped, invalid))
    if request.targets:
        (positive, negative), key = masks_of(rows), keys.to_key(rows.scores)
        bits = bitcast(rows.scores, keys.int_dtype(dtype))
        bits = where(moved & positive & (key < floor), keys.to_stored_bits(floor, dtype), bits)
        bits = where(moved & negative & (key > ceiling), keys.to_stored_bits(ceiling, dtype), bits)
        bits = spoiled_bits(bits, invalid & (positive | negative), dtype)
        solution = solution._replace(targets=bitcast(bits, dtype))
    if request.levels:
        solution = solution._replace(
            level=if_usable(where(row.unsolved, level, -inf)),
            floor=if_moved(keys.to_float(floor), -np.inf),
            ceiling=if_moved(keys.to_float(ceiling), np.inf),
            lowest=if_usable(where(row.skipped, inf, row.lowest)),
            highest=if_usable(where(row.skipped, -inf, row.highest)),
        )
    if losses:
        solution = solution._replace(
            loss=if_moved(losses[0], 0), loss_detail=if_moved(losses[1], 0)
        )
    return solution
