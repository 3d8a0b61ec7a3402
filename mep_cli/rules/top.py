"""A row's own K highest entries, as its positives. Of equal ones, the earlier count as higher."""

from typing import Any


def top_mask(ranks: Any, live: Any, kth_highest: Any, k: int) -> Any:
    """For NumPy, JAX and PyTorch arrays alike.

    `ranks` are the scores or their keys. They have
    +inf for NaN, -inf where `live` is false, and 0 for subnormals.
    """
    above, tied = ranks > kth_highest, (ranks == kth_highest) & live
    places_left = k - above.sum(-1)[..., None]
    return above | (tied & (tied.cumsum(-1) <= places_left))
