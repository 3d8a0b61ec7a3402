"""Judges the rows of one matrix."""

from dataclasses import replace

import numpy as np

from mep_cli.checks.certificate import Verdict, judge
from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Marked
from mep_cli.checks.levels import judge_levels
from mep_cli.jobs.inputs.ids import Labelled, are_equal
from mep_cli.jobs.inputs.matrices import Matrix


def _ids_differ(matrix: Matrix, expected: np.ndarray) -> np.ndarray:
    sides = matrix.sides
    ours, theirs = (sides.get(f"has_{name}", np.True_) for name in ("target_ids", "ids"))
    differ = (ours != theirs) | (ours & ~are_equal(sides["target_ids"], expected))
    return np.any(differ if matrix.real is None else differ & matrix.real, axis=1)


def _has_no_answer(scores: Labelled, where: np.ndarray | None, claim: Claim) -> np.ndarray:
    marked = Marked.of(scores.scores.shape, scores.mask, where, scores.unplaced)
    return judge(scores.scores, None, marked, replace(claim, keep_invalid=True)).invalid


def judge_matrix(matrix: Matrix, claim: Claim) -> Verdict:
    sides = matrix.sides
    if "row_margins" in sides:
        claim = replace(claim, margin=sides["row_margins"][:, 0])
    marked = Marked.of(matrix.scores.shape, matrix.marks, matrix.where, matrix.unplaced)
    if "levels" in sides:
        return judge_levels(sides["levels"], matrix.placed_scores, marked, claim)

    scores, ids, placed = sides.get("scores"), sides.get("ids"), matrix.labelled_scores
    wrong = np.zeros(len(matrix.scores), bool)
    if placed and matrix.labelled:
        # `project` copies a row that has no answer, and places the labels of any other.
        was_copied = _has_no_answer(placed, matrix.where, claim)[:, None]
        scores = np.where(was_copied, sides["scores"], placed.scores)
        ids = np.where(was_copied, sides["ids"], placed.ids)
        wrong = ~was_copied[:, 0] & matrix.labelled.unplaced
    if ids is not None and "target_ids" in sides:
        wrong |= _ids_differ(matrix, ids)
    verdict = judge(matrix.scores, scores, marked, claim)
    return replace(verdict, not_optimal=verdict.not_optimal | (wrong & ~verdict.violating))
