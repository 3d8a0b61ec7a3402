"""Judges the rows of one matrix."""

from dataclasses import replace

import numpy as np

from mep_cli.checks import recomputed
from mep_cli.checks.certificate import Verdict, judge
from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Marked
from mep_cli.checks.levels import judge_levels
from mep_cli.checks.sparse import Sparse
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.ids import Labelled, are_equal
from mep_cli.jobs.inputs.matrices import Matrix
from mep_cli.jobs.inputs.top import own_top
from mep_cli.rules.dtypes import cast


def _ids_differ(matrix: Matrix, expected: np.ndarray) -> np.ndarray:
    sides = matrix.sides
    ours, theirs = (sides.get(f"has_{name}", np.True_) for name in ("target_ids", "ids"))
    differ = (ours != theirs) | (ours & ~are_equal(sides["target_ids"], expected))
    return np.any(differ if matrix.real is None else differ & matrix.real, axis=1)


def _has_no_answer(scores: Labelled, where: np.ndarray | None, claim: Claim) -> np.ndarray:
    marked = Marked.of(scores.scores.shape, scores.mask, where, scores.unplaced)
    return judge(scores.scores, None, marked, replace(claim, keep_invalid=True)).invalid


def _with_claimed_top(matrix: Matrix, top: int, error: np.ndarray) -> Matrix:
    """Of scores that nearly tie for the top, the results say which were the higher."""
    sides, scores = matrix.sides, matrix.scores
    if "targets" in sides:
        claimed = own_top(sides["targets"], matrix.where, top)
    else:
        ids = sides["sparse_ids"][:, :top]
        claimed = Marked.of(scores.shape, np.where(ids < scores.shape[1], ids, -1), None).mask()
    mask = own_top(scores.astype(np.float64) + 2 * error * claimed, matrix.where, top)
    return replace(matrix, sides=sides | {"mask": mask})


def _judge_sparse(matrix: Matrix, marked: Marked, claim: Claim, error: np.ndarray) -> Verdict:
    ids, scores, (low, _) = matrix.sides["sparse_ids"], matrix.scores, claim.bounds
    targets = matrix.sides["sparse_targets"]
    if np.array_equal(narrow := cast(targets, claim.precision), targets, equal_nan=True):
        targets = narrow
    sparse = Sparse(ids, targets, scores, Marked.of(scores.shape, matrix.marks, matrix.live))
    lows: float | np.ndarray = low
    if low > -np.inf:  # Bounds leave alone a row that is skipped or invalid.
        fate = judge(scores, None, marked, replace(claim, keep_invalid=True))
        lows = np.where(fate.skipped | fate.invalid, -np.inf, low)[:, None]
    whole = sparse.whole(lows)
    fitted = recomputed.to_fit_targets(scores, whole, error) if error.any() else scores
    verdict = judge(whole, fitted, marked, claim)
    wrong = sparse.lists_wrong_entries(2 * error) & ~verdict.violating
    return replace(verdict, not_optimal=verdict.not_optimal | wrong)


@np.errstate(all="ignore")
def judge_matrix(matrix: Matrix, claim: Claim, arrays: Arrays) -> Verdict:
    sides, error = matrix.sides, np.zeros((len(matrix.scores), 1))
    if "row_margins" in sides:
        claim = replace(claim, margin=sides["row_margins"][:, 0])
    if arrays.products:
        error = arrays.products.rounding_of(matrix)
        claim = replace(claim, slack=2 * error[:, 0])
        if arrays.marking.top and "levels" not in sides:
            matrix = _with_claimed_top(matrix, arrays.marking.top, error)
    marked = Marked.of(matrix.scores.shape, matrix.marks, matrix.where, matrix.unplaced)
    if "levels" in sides:
        given = matrix.placed_scores
        if arrays.products:
            given = recomputed.to_fit_levels(given, sides["levels"], marked, claim, error)
        return judge_levels(sides["levels"], given, marked, claim)
    if "sparse_ids" in sides:
        return _judge_sparse(matrix, marked, claim, error)
    if "targets" in sides:
        fitted = recomputed.to_fit_targets(matrix.scores, sides["targets"], error)
        return judge(sides["targets"], fitted, marked, claim)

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
