"""Scores that were computed again, and so may be a little off those that were projected.

Each function moves them, by no more than each row's `error`, to where the results would put them.
The proof then runs on those. It has to allow twice that error in the level, since a level moves no
further than the scores do.
"""

import numpy as np

from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Marked
from mep_cli.rules.dtypes import FLOAT64, cast, working_dtype


@np.errstate(all="ignore")
def to_fit_targets(scores: np.ndarray, targets: np.ndarray, error: np.ndarray) -> np.ndarray:
    precision = np.result_type(working_dtype(scores.dtype), working_dtype(targets.dtype))
    is_near = np.abs(cast(targets, precision) - cast(scores, precision)) <= cast(error, precision)
    return np.where(is_near, cast(targets, scores.dtype), scores)


@np.errstate(all="ignore")
def to_fit_levels(
    scores: np.ndarray, levels: np.ndarray, marked: Marked, claim: Claim, error: np.ndarray
) -> np.ndarray:
    """Where there is a level, a positive that is near the floor is at it. Where there is none, the
    margin was met, so positives are as high as they may be and negatives as low."""
    values, positive, floor = cast(scores, FLOAT64), marked.mask(), levels[:, :1]
    has_none = (floor == -np.inf) | (levels == claim.bounds).all(axis=1, keepdims=True)
    apart = np.where(positive, values + error, values - error)
    wanted = np.where(has_none, apart.clip(*claim.bounds), np.where(positive, floor, values))
    is_near = (wanted <= values + error) & (wanted >= values - error)
    return np.where(is_near, cast(wanted, scores.dtype), scores)
