"""The passes in NumPy, a row at a time, for an install without a compiler."""

import numpy as np

from mep_cli.heads.state import ClassLists, Review, State


def _moves(scores: np.ndarray, positives: int, margin: float) -> tuple[np.ndarray, float]:
    """The projection less the scores, and its level. The scores start with the positives."""
    raised = scores.astype(np.float64)
    raised[positives:] += margin
    lowest = raised[:positives].min()
    moves, is_negative = np.zeros(len(scores)), np.arange(len(scores)) >= positives
    if not (moving := np.where(is_negative, raised > lowest, True))[positives:].any():
        return moves, lowest
    # The sum of the moves rises with the level, in straight pieces between the sorted entries.
    order = np.flatnonzero(moving)[np.argsort(raised[moving])]
    points, signs = raised[order], np.where(is_negative[order], -1, 1)
    slopes = np.cumsum(signs) + (signs < 0).sum()
    totals = np.cumsum(signs * points) + points[signs < 0].sum()
    last = max(0, int((slopes * points <= totals).sum()) - 1)
    level = totals[last] / slopes[last]
    moves[order] = signs * np.maximum(signs * (level - points), 0)
    return moves, level


def sweep(state: State, order: np.ndarray, relaxation: float) -> np.ndarray:
    """Takes a step for each row in `order`, and returns their residuals.

    A residual is the square length of the move that a row's scores were still to make. A
    `relaxation` between 1 and 2 overshoots each step, which saves some sweeps.
    """
    (values, centre, scale, constant), (starts, all_ids, duals) = state.embeddings, state.lists
    weights, residuals = state.weights[:, : len(centre)], np.zeros(len(order), np.float32)
    for turn, row in enumerate(order.tolist()):
        own, x = slice(starts[row], starts[row + 1]), (values[state.places[row]] - centre) * scale
        q = (x @ x + constant**2) / (state.penalty * relaxation)
        if not (stiffness := state.softness[row] + q):
            continue
        ids = all_ids[own]
        scores = weights[ids] @ x + state.biases[ids] * constant - q * duals[own]
        moves = _moves(scores, state.positives[row], state.margins[row])[0]
        if (changes := (moves / stiffness).astype(np.float32) - duals[own]).any():
            duals[own] = moves / stiffness
            weights[ids] += np.outer(changes / state.penalty, x)
            state.biases[ids] += changes / state.penalty * constant
            residuals[turn] = changes @ changes * stiffness**2
    return residuals


def review(
    state: State,
    rows: np.ndarray,
    products: np.ndarray,
    biases: np.ndarray,
    room: int,
    slack: float,
) -> tuple[Review, ClassLists]:
    """Of those rows, with their new lists.

    A list keeps its positives and the classes that have a dual value. The highest of the others
    join if they are within `slack` of moving: as many as it kept, or else `room`.
    """
    (starts, all_ids, all_duals), found, lists = state.lists, [], []
    for row, scores in zip(rows.tolist(), products + biases, strict=True):
        positives, margin = state.positives[row], state.margins[row]
        ids, duals = (each[starts[row] : starts[row + 1]] for each in (all_ids, all_duals))
        stays = (duals != 0) | (np.arange(len(ids)) < positives)
        ids, duals = ids[stays], duals[stays].astype(np.float64)
        pull = duals @ scores[ids] - margin * duals[:positives].sum()
        own, scores[ids[:positives]] = scores[ids[:positives]], -np.inf
        moves, level = _moves(np.append(own, scores), positives, margin)
        conjugate = pull + duals @ duals * state.softness[row] / 2
        found.append((own.min() - scores.max(), moves @ moves / 2, conjugate))
        scores[ids] = -np.inf
        near = np.flatnonzero(scores > level - margin - slack)
        joining = near[np.argsort(-scores[near], kind="stable")[: max(room, len(ids))]]
        lists.append((np.append(ids, joining), np.append(duals, np.zeros(len(joining)))))
    ids, duals = map(np.concatenate, zip(*lists, strict=True))
    sizes = np.array([len(each) for each, _ in lists])
    return Review(*np.array(found, np.float32).T), ClassLists.of(
        sizes, ids, duals.astype(np.float32)
    )
