"""A row's own highest entries."""

import numpy as np

from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.top import top_mask

_SORTED_WIDTH = 256  # Up to here, NumPy sorts a row as fast as it partitions it.


def own_top(scores: np.ndarray, where: np.ndarray | None, k: int) -> np.ndarray:
    """A mask of the k highest entries of each row that take part."""
    (_, n), precision = scores.shape, working_dtype(scores.dtype)
    live = np.broadcast_to(True if where is None else where, scores.shape)
    if k >= n:
        return live.copy()
    ranks = cast(scores, precision)
    if where is not None:
        ranks = np.where(where, ranks, -np.inf)
    if n <= _SORTED_WIDTH:
        highest = np.sort(ranks)[:, -k - 1 :]
    else:
        highest = np.sort(np.partition(ranks, -k - 1)[:, -k - 1 :])
    next_, kth = highest[:, 0], highest[:, 1]
    mask = ranks >= kth[:, None]

    # That is the answer, but for rows with a NaN, or with a tie at the k-th place.
    tiny = np.finfo(precision).smallest_normal
    are_zeros = (np.abs(kth) < tiny) & (np.abs(next_) < tiny)
    rows = np.flatnonzero((kth == next_) | are_zeros | np.isnan(highest[:, -1]))
    ranks = np.fmin(ranks[rows], np.inf)
    ranks[np.abs(ranks) < tiny] = 0
    kth = np.partition(ranks, n - k)[:, n - k, None]
    mask[rows] = top_mask(ranks, live[rows], kth, k)
    return mask
