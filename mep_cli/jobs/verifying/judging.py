"""Judges the rows of one matrix."""

from dataclasses import replace

import numpy as np

from mep_cli.checks.certificate import Verdict, judge
from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Marked
from mep_cli.checks.levels import judge_levels
from mep_cli.checks.recomputed import Recomputed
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


def _with_claimed_top(matrix: Matrix, top: int, given: Recomputed) -> Matrix:
    """Of scores that nearly tie for the top, the results say which were the higher."""
    sides, shape = matrix.sides, matrix.scores.shape
    if "targets" in sides:
        claimed = own_top(sides["targets"], matrix.where, top)
    else:
        ids = sides["sparse_ids"][:, :top]
        claimed = Marked.of(shape, np.where(ids < shape[1], ids, -1), None).mask()
    mask = own_top(np.where(claimed, given.high, given.low), matrix.where, top)
    return replace(matrix, sides=sides | {"mask": mask})


def _judge_sparse(matrix: Matrix, marked: Marked, claim: Claim, given: Recomputed) -> Verdict:
    ids, scores, (low, _) = matrix.sides["sparse_ids"], matrix.scores, claim.bounds
    targets = matrix.sides["sparse_targets"]
    if np.array_equal(narrow := cast(targets, claim.precision), targets, equal_nan=True):
        targets = narrow
    sparse = Sparse(ids, targets, given, Marked.of(scores.shape, matrix.marks, matrix.live))
    lows: float | np.ndarray = low
    if low > -np.inf:  # Bounds leave alone a row that is skipped or invalid.
        fate = judge(scores, None, marked, replace(claim, keep_invalid=True))
        lows = np.where(fate.skipped | fate.invalid, -np.inf, low)[:, None]
    whole = sparse.whole(lows)
    verdict = judge(whole, given.nearest_to(whole), marked, claim)
    wrong = sparse.lists_wrong_entries() & ~verdict.violating
    return replace(verdict, not_optimal=verdict.not_optimal | wrong)


def _judge_products(matrix: Matrix, claim: Claim, given: Recomputed, top: int | None) -> Verdict:
    sides = matrix.sides
    if top and "levels" not in sides:
        matrix = _with_claimed_top(matrix, top, given)
    marked = Marked.of(matrix.scores.shape, matrix.marks, matrix.where)
    claim = replace(claim, slack=given.slack(marked, claim))
    if "levels" in sides:
        fitted = given.nearest_to_levels(sides["levels"], marked, claim)
        return judge_levels(sides["levels"], fitted, marked, claim)
    if "sparse_ids" in sides:
        return _judge_sparse(matrix, marked, claim, given)
    return judge(sides["targets"], given.nearest_to(sides["targets"]), marked, claim)


@np.errstate(all="ignore")
def judge_matrix(matrix: Matrix, claim: Claim, arrays: Arrays) -> Verdict:
    sides = matrix.sides
    if "row_margins" in sides:
        claim = replace(claim, margin=sides["row_margins"][:, 0])
    if arrays.products:
        given = arrays.products.recomputed(matrix)
        return _judge_products(matrix, claim, given, arrays.marking.top)
    marked = Marked.of(matrix.scores.shape, matrix.marks, matrix.where, matrix.unplaced)
    if "levels" in sides:
        return judge_levels(sides["levels"], matrix.placed_scores, marked, claim)
    if "sparse_ids" in sides:
        return _judge_sparse(matrix, marked, claim, Recomputed.exactly(matrix.scores))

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
