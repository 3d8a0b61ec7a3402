"""Judges each row of targets: whether it meets the margin, and is the nearest row that does."""

import numpy as np

from mep_cli.checks.claim import Claim
from mep_cli.checks.entries import list_entries
from mep_cli.checks.extremes import Extremes, Marked, out_of_bounds
from mep_cli.checks.nearest import is_nearest
from mep_cli.checks.overflow import overflowing
from mep_cli.checks.screen import can_screen, surely_right
from mep_cli.rules.frozen import frozen


@frozen
class Verdict:
    """One value a row."""

    skipped: np.ndarray
    invalid: np.ndarray
    violating: np.ndarray
    outside: np.ndarray  # Violating, though it meets the margin, because it leaves the bounds.
    not_optimal: np.ndarray
    shortfall: np.ndarray  # margin - gap, of a row that is violating.

    def among_right_rows(self, rows: np.ndarray, count: int) -> "Verdict":
        """For `count` rows, of which this verdict is about `rows` and the others are right."""
        whole = {name: np.zeros(count, values.dtype) for name, values in vars(self).items()}
        for name, values in vars(self).items():
            whole[name][rows] = values
        return Verdict(**whole)


def judge(targets: np.ndarray, scores: np.ndarray | None, marked: Marked, claim: Claim) -> Verdict:
    """`scores`, if given, are already in the claim's dtype."""
    if scores is None or not can_screen(targets, scores, marked, claim):
        return judge_in_full(targets, scores, marked, claim)
    rest = np.flatnonzero(~surely_right(targets, scores, marked, claim))
    verdict = judge_in_full(targets[rest], scores[rest], marked.of_rows(rest), claim.of_rows(rest))
    return verdict.among_right_rows(rest, len(targets))


@np.errstate(all="ignore")
def judge_in_full(
    targets: np.ndarray, scores: np.ndarray | None, marked: Marked, claim: Claim
) -> Verdict:
    seen = Extremes.of(targets, marked, claim.precision)
    short = ~seen.skipped & ~seen.invalid & ~seen.meets(claim.margin)
    if claim.keep_invalid:
        invalid = seen.invalid | overflowing(targets, marked, seen, short, claim)
        violating = short & ~invalid
    else:
        invalid, violating = seen.invalid, short | seen.invalid
    outside = np.zeros(len(targets), bool)
    if claim.movement.has_bounds:
        outside = out_of_bounds(targets, marked, *claim.bounds) & ~(seen.skipped | invalid | short)
    violating = violating | outside
    not_optimal = np.zeros(len(targets), bool)
    if scores is not None:
        entries = list_entries(targets, scores, marked, seen, claim)
        may_move = ~seen.skipped & ~invalid & is_nearest(entries, seen, claim)
        not_optimal = entries.targets_differ_from(entries.scores) & ~violating & ~may_move
    gap, error = seen.gap()
    shortfall = np.where(seen.invalid, np.nan, (claim.margin - gap) - error)
    return Verdict(
        skipped=seen.skipped,
        invalid=invalid,
        violating=violating,
        outside=outside,
        not_optimal=not_optimal,
        shortfall=shortfall,
    )
