"""Judges each row's floor and ceiling, by the targets that they stand for."""

from dataclasses import replace

import numpy as np

from mep_cli.checks.certificate import Verdict, judge
from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Extremes, Marked, exact
from mep_cli.rules.dtypes import cast


def _rebuilt(scores: np.ndarray, levels: np.ndarray, marked: Marked, claim: Claim) -> np.ndarray:
    floor, ceiling = levels[:, :1], levels[:, 1:]
    values, positive = exact(scores, claim.precision), marked.mask()
    moved = np.where(positive, np.maximum(values, floor), np.minimum(values, ceiling))
    moved = moved.clip(*claim.bounds)
    changes = ((floor > -np.inf) | (ceiling < np.inf)) & (moved != values) & ~np.isnan(values)
    if marked.where is not None:
        changes &= marked.where
    return np.where(changes, cast(moved, scores.dtype), scores)


@np.errstate(all="ignore")
def judge_levels(levels: np.ndarray, scores: np.ndarray, marked: Marked, claim: Claim) -> Verdict:
    """`levels` is float64, with a floor and a ceiling for each row of `scores`."""
    targets = _rebuilt(scores, levels, marked, claim)
    verdict = judge(targets, scores, marked, claim)

    # A bound that moves none of these entries must be right too, for those that a row left out.
    floor, ceiling = levels.T
    is_still = (floor == -np.inf) & (ceiling == np.inf)
    only_clips = (levels == claim.bounds).all(axis=1)
    seen = Extremes.of(targets, marked, claim.precision)
    apart = replace(seen, lowest=floor, highest=ceiling)
    size = np.maximum(np.abs(floor), np.abs(ceiling)) / 2 + claim.margin / 2
    is_tight = apart.gap()[0] <= claim.margin + 2 * claim.tolerance(size, -1)
    is_stored = (cast(levels, claim.dtype).astype(levels.dtype) == levels).all(axis=1)
    has_level = (floor == seen.lowest) & apart.meets(claim.margin) & is_tight & is_stored
    is_right = is_still | (~verdict.skipped & ~verdict.invalid & (only_clips | has_level))
    return replace(verdict, not_optimal=verdict.not_optimal | (~is_right & ~verdict.violating))
