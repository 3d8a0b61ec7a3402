"""Judges the results that lie beside a chunk's scores, or the chunk itself if it has none."""

from dataclasses import replace

import numpy as np

from mep_cli.checks.certificate import Verdict, judge
from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Marked
from mep_cli.checks.levels import judge_levels
from mep_cli.checks.recomputed import Recomputed
from mep_cli.checks.sparse import Sparse
from mep_cli.products.matrix import ClassMatrix
from mep_cli.rows.chunk import Chunk
from mep_cli.rows.ids import comparable, with_spare_columns
from mep_cli.rows.top import own_top
from mep_cli.rules.dtypes import FLOAT64, cast, finfo


def _also_wrong(verdict: Verdict, wrong: np.ndarray) -> Verdict:
    return replace(verdict, not_optimal=verdict.not_optimal | (wrong & ~verdict.violating))


def _with_displaced(
    targets: np.ndarray, scores: np.ndarray, marked: Marked, low: float
) -> np.ndarray:
    """An entry that made room for a label was the lowest negative. So if it had to drop, it ended
    where the others did."""
    n, negative = targets.shape[1], ~marked.mask() & marked.where
    ceiling = np.where(negative[:, :n], targets, -np.inf).max(axis=1, keepdims=True)
    spare = scores[:, n:].astype(targets.dtype)
    dropped = np.minimum(np.maximum(spare, low), ceiling).astype(targets.dtype)
    return np.hstack([targets, np.where(negative[:, n:], dropped, spare)])


def _judge_with_ids(chunk: Chunk, targets: np.ndarray, ids: np.ndarray, claim: Claim) -> Verdict:
    marked, scores, n = chunk.marked(), chunk.scores, targets.shape[1]
    # `project` copies a row that has no answer, and places the labels of any other.
    copied = judge(scores, None, marked, replace(claim, keep_invalid=True)).invalid
    wrong = np.zeros(len(targets), bool)
    if (spare := scores.shape[1] - n) and chunk.placed and marked.where is not None:
        scores = np.where(copied[:, None], with_spare_columns(chunk.stored, spare), scores)
        ids = np.where(copied[:, None], *comparable(ids, chunk.placed.ids[:, :n]))
        where = marked.where & ~(copied[:, None] & (np.arange(n + spare) >= n))
        marked = replace(marked, where=where, unusable=copied)
        targets = _with_displaced(targets, scores, marked, claim.bounds[0])
    written = chunk.ids if chunk.target_ids is None else chunk.target_ids
    other_ids = np.not_equal(*comparable(ids if written is None else written, ids)).any(axis=1)
    if repeats := chunk.repeats:  # They follow the first entry of their class, which is judged.
        rows, columns = repeats.later
        follows = (columns < n) & ~copied[rows]
        wrong[rows[follows & (targets[repeats.later] != targets[repeats.first])]] = True
        targets, places = targets.copy(), (rows[follows], columns[follows])
        targets[places] = scores[places]
    verdict = judge(targets, scores, marked, claim)
    # A row with other ids has other positives, so what it falls short by would mean nothing.
    return _also_wrong(
        replace(verdict, violating=verdict.violating & ~other_ids), wrong | other_ids
    )


def _with_claimed_top(chunk: Chunk, top: int, ranks: Recomputed) -> Chunk:
    """Of scores that nearly tie for the top, the results say which were the higher."""
    if chunk.targets is not None:
        claimed = own_top(chunk.targets, chunk.where, top)
    elif chunk.sparse_ids is not None:
        ids, shape = chunk.sparse_ids[:, :top], chunk.scores.shape
        claimed = Marked.of(shape, np.where(ids < shape[1], ids, -1), None).mask()
    else:
        return chunk
    return chunk.with_marks(own_top(np.where(claimed, ranks.high, ranks.low), chunk.where, top))


def _judge_sparse(chunk: Chunk, claim: Claim, given: Recomputed, ranks: Recomputed) -> Verdict:
    """Negatives that a cast has tied may be in the order of their `ranks`, or of their ids."""
    ids, targets = chunk.sparse_ids, chunk.sparse_targets
    scores, marked = chunk.scores, chunk.marked()
    assert ids is not None and targets is not None
    if np.array_equal(narrow := cast(targets, claim.precision), targets, equal_nan=True):
        targets = narrow
    either = given
    if ranks is not given:
        either = Recomputed(
            scores, np.minimum(given.low, ranks.low), np.maximum(given.high, ranks.high)
        )
    of_all = Marked.of(scores.shape, chunk.marks, chunk.live)
    sparse = Sparse(ids, targets, either, of_all, claim.negatives)
    low: float | np.ndarray = claim.bounds[0]
    if claim.bounds[0] > -np.inf:  # Bounds leave alone a row that is skipped or invalid.
        fate = judge(scores, None, marked, replace(claim, keep_invalid=True))
        low = np.where(fate.skipped | fate.invalid, -np.inf, low)[:, None]
    whole = sparse.whole(low)
    return _also_wrong(
        judge(whole, given.nearest_to(whole), marked, claim),
        sparse.lists_wrong_entries(chunk.positive_counts),
    )


def _as_they_may_be(chunk: Chunk, matrix: ClassMatrix | None) -> tuple[Recomputed, Recomputed]:
    """The scores and their ranks. Products may have been computed in another way."""

    def of(values: np.ndarray) -> Recomputed:
        if matrix and chunk.embeddings is not None:
            return matrix.recomputed(chunk.embeddings, chunk.ranks, chunk.columns, values.dtype)
        if chunk.leeway is not None:
            size = np.nan_to_num(np.abs(wide := cast(values, FLOAT64)), posinf=0)
            error = float(finfo(values.dtype).eps) / 2 * size + chunk.leeway
            return Recomputed.within(np.where(chunk.leeway, error, 0), wide, values)
        return Recomputed.exactly(values)

    given = of(chunk.scores)
    return given, given if chunk.ranks.dtype == chunk.scores.dtype else of(chunk.ranks)


@np.errstate(all="ignore")
def judge_chunk(chunk: Chunk, claim: Claim, matrix: ClassMatrix | None, top: int | None) -> Verdict:
    """The scores are products with any `matrix`, and their positives are any `top` of them."""
    if chunk.row_margins is not None:
        claim = replace(claim, margin=chunk.row_margins[:, 0])
    scores, targets, levels = chunk.scores, chunk.targets, chunk.levels
    is_recomputed = bool(matrix) or chunk.leeway is not None
    if is_recomputed or chunk.sparse_ids is not None:
        given, ranks = _as_they_may_be(chunk, matrix)
        if is_recomputed:
            chunk = _with_claimed_top(chunk, top, ranks) if top and matrix else chunk
            claim = replace(claim, slack=given.slack(chunk.marked(), claim))
        if chunk.sparse_ids is not None:
            return _judge_sparse(chunk, claim, given, ranks)
        if levels is not None:
            scores = given.nearest_to_levels(levels, chunk.marked(), claim)
        elif targets is not None:
            spare = np.full(
                (len(scores), scores.shape[1] - targets.shape[1]), np.nan, targets.dtype
            )
            scores = given.nearest_to(np.hstack([targets, spare]) if spare.size else targets)
            placed = chunk.placed and replace(chunk.placed, scores=scores)
            chunk = replace(chunk, placed=placed) if placed else replace(chunk, stored=scores)
    if levels is not None:
        return judge_levels(levels, scores, chunk.marked(), claim)
    if targets is None:
        return judge(scores, None, chunk.marked(), claim)
    if chunk.ids is not None:
        return _judge_with_ids(chunk, targets, chunk.ids, claim)
    return judge(targets, scores, chunk.marked(), claim)
