"""The nearest head in which some rows meet a margin, and others keep their answers.

It is the problem of `ascent.py` with the margins as constraints, and the old head as W0. Rows that
are close to their margins are asked for a little more, a *cushion*, which absorbs the solver's last
error and the rounding of the weights. The stored weights are then checked in float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from mep_cli.heads.ascent import Ascent, Tools, tiles
from mep_cli.heads.state import Embeddings, Lists, State, padded
from mep_cli.rules.dtypes import cast, finfo

NEAR_COPY = 0.99  # A cosine.
_ROWS_FOR_A_CENTRE = 100
_ROOM, _RELAXATION = 4, 1.5
_CUSHION = 0.002  # Of the margin.
_MOST_REVIEWS = 100
_PATIENCE = 1000  # Sweeps, whose residuals have to be a tenth less than those of the last so many.


class Head(NamedTuple):
    """In the dtypes that are stored."""

    weight: np.ndarray
    bias: np.ndarray | None

    def scores(self, values: np.ndarray, places: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """In float64, a tile at a time."""
        turned = self.weight.astype(np.float64).T
        bias = 0 if self.bias is None else self.bias.astype(np.float64)
        for first, tile in tiles(values, places, 2 * len(self.weight)):
            yield first, tile.astype(np.float64) @ turned + bias

    def leads(self, values: np.ndarray, places: np.ndarray, labels: Lists) -> np.ndarray:
        parts = [np.empty(0)]
        for first, scores in self.scores(values, places):
            parts.append(_leads(scores, labels.take(first + np.arange(len(scores)))))
        return np.concatenate(parts)


class Contradiction(Exception):
    """No head was found that serves these rows together."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


@dataclass(frozen=True, kw_only=True)
class Repair:
    head: Head
    distance: float  # From the old head: the root of the sum of squares.
    classes_moved: int
    rows_short: int  # Of those to mend: how many missed the margin before.
    gave_way: np.ndarray  # The kept rows that were let go.
    changed: np.ndarray  # Those of them that have another answer now.


def _leads(scores: np.ndarray, labels: Lists) -> np.ndarray:
    """It spoils the scores."""
    places = labels.owners, labels.ids
    lowest, scores[places] = np.minimum.reduceat(scores[places], labels.starts[:-1]), -np.inf
    return lowest - scores.max(axis=1)


def _choices(head: Head, values: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best class, and its lead."""
    choices, leads = [np.empty(0, int)], [np.empty(0)]
    for _, scores in head.scores(values, places):
        choices.append(scores.argmax(axis=1))
        leads.append(_leads(scores, Lists.of(np.ones(len(scores), int), choices[-1])))
    return np.concatenate(choices), np.concatenate(leads)


def _lengths(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))


def _centre(values: np.ndarray) -> np.ndarray | float:
    """Seen from 0, all the embeddings of some models are near copies. A few rows cannot tell."""
    sample = values[:: 1 + len(values) // 1000]
    return sample.mean(axis=0) if len(sample) >= _ROWS_FOR_A_CENTRE else 0.0


def _near_copies(
    values: np.ndarray,
    rows: np.ndarray,
    others: np.ndarray,
    centre: np.ndarray | float = 0,
    least: float = NEAR_COPY,
) -> np.ndarray:
    """For each of the `rows`, of how many `others` it is a near copy."""
    theirs, counts = values[others] - centre, [np.empty(0, int)]
    for _, tile in tiles(values, rows, len(others)):
        tile -= centre
        bar = np.outer(least * _lengths(tile), _lengths(theirs))
        counts.append((tile @ theirs.T > bar).sum(axis=1))
    return np.concatenate(counts)


class _Problem:
    """So many of the first rows are `mended`, and the others are kept."""

    def __init__(self, old: Head, state: State, mended: int, margin: float, tools: Tools) -> None:
        self._old, self._state, self._margin, self._labels = old, state, margin, state.lists
        self._start = state.weights.copy(), state.biases.copy()
        self._ascent = Ascent(state, tools, seed=0)
        self._is_mended = np.arange(len(state.places)) < mended

        # Roundings mostly cancel, so these are a few standard deviations, and not bounds.
        terms = _lengths(state.embeddings.values)[state.places] * _lengths(state.weights).max()
        offset = np.abs(state.biases[state.lists.ids]).max()  # Not one that rules a class out.
        root = old.weight.shape[1] ** 0.5
        self._noise = (2 * root + 4) * np.finfo(np.float32).eps * (terms + offset).astype(float)
        rounding = float(finfo(old.weight.dtype).eps) * terms / root
        rounding += 0 if old.bias is None else float(finfo(old.bias.dtype).eps) * offset / 4
        self._cushions = _CUSHION * margin + 2 * self._noise + rounding

    def _stored(self) -> Head:
        """A class that has not moved keeps its bits."""

        @np.errstate(invalid="ignore")  # A bias of -inf rules a class out.
        def moved(old: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
            exact = old.astype(np.float64) + (end.astype(np.float64) - start)
            return np.where(end == start, old, cast(exact, old.dtype))

        (weight, bias), (weights, biases), state = self._old, self._start, self._state
        width = weight.shape[1]
        weight = moved(weight, weights[:, :width], state.weights[:, :width])
        return Head(weight, None if bias is None else moved(bias, biases, state.biases))

    def _pulls(self) -> np.ndarray:
        lists = self._state.lists
        return np.add.reduceat(np.abs(lists.duals), lists.starts[:-1])

    def _sweep(self) -> None:
        """Until no row is short by more than a quarter of its cushion."""
        ascent, limits = self._ascent, (self._cushions / 4) ** 2
        rows = contested = ascent.contested()
        total, total_before, pulls = 0.0, np.inf, self._pulls()
        for turn in count(1):
            order, residuals = ascent.sweep(rows, _RELAXATION)
            worst = (residuals / limits[order]).max(initial=0)
            total += residuals.sum(dtype=float)
            if worst <= 1 and rows is contested:
                return
            rows = contested if worst <= 1 or turn % 10 == 0 else order[residuals > 0]
            if turn % _PATIENCE == 0:
                ascent.tools.progress(ascent.sweeps, None, "sweeps")
                if not total < 0.9 * total_before:
                    # The dual values of rows that pull against each other grow without end.
                    growth = self._pulls() - pulls
                    raise Contradiction(self._state.places[~(growth < growth.max() / 20)])
                total, total_before, pulls = 0.0, total, self._pulls()

    def solve(self, needs: np.ndarray) -> Head:
        """Kept rows get a cushion only once they are in the way, so that the rest move nothing."""
        state, noise, cushions = self._state, self._noise, self._cushions
        # Any float32 product is to find the margin. A kept lead may differ in float64's last bits.
        needs = needs + noise * np.where(self._is_mended, 1, -1e-6)
        state.margins[:] = np.maximum(needs - noise, 0)
        pressed = np.flatnonzero(self._is_mended)
        for round_ in range(1, _MOST_REVIEWS):
            state.margins[pressed] = (needs + cushions)[pressed]
            leads = self._ascent.review(_ROOM, self._margin, f"round {round_}").leads
            if not len(short := np.flatnonzero(~(leads >= state.margins - cushions / 2))):
                head = self._stored()
                leads = head.leads(state.embeddings.values, state.places, self._labels)
                if not len(short := np.flatnonzero(~(leads >= needs))):
                    return head
                cushions[np.intersect1d(short, pressed)] *= 2
            pressed = np.union1d(pressed, np.append(short, np.flatnonzero(self._pulls())))
            state.margins[pressed] = (needs + cushions)[pressed]
            self._sweep()
        raise Contradiction(state.places[short])


def _start(old: Head, values: np.ndarray, places: np.ndarray, labels: Lists) -> State:
    (classes, width), has_bias = old.weight.shape, old.bias is not None
    return State(
        embeddings=Embeddings(values, np.zeros(width, np.float32), scale=1, constant=has_bias),
        weights=padded(old.weight),
        biases=np.zeros(classes, np.float32) if old.bias is None else old.bias.astype(np.float32),
        penalty=1,
        places=places,
        softness=np.zeros(len(places), np.float32),
        margins=np.zeros(len(places), np.float32),
        positives=labels.sizes[places].astype(np.int32),
        lists=labels.take(places),
    )


def _distances(old: Head, new: Head) -> np.ndarray:
    """For each class."""
    squares = np.zeros(len(old.weight))
    for before, after in zip(old, new, strict=True):
        if before is not None and after is not None:
            changed = np.nonzero(before != after)
            changes = after[changed].astype(float) - before[changed].astype(float)
            squares += np.bincount(changed[0], changes**2, len(squares))
    return squares**0.5


def repair(
    old: Head, values: np.ndarray, labels: Lists, margin: float, tools: Tools, cosine: float | None
) -> Repair:
    """The first `values` have the `labels`, where a row may have none. The others are kept."""
    given = len(labels.sizes)
    mended, kept = np.flatnonzero(labels.sizes), np.arange(given, len(values))
    leads = old.leads(values, mended, labels.take(mended))
    cannot_move = (old.bias is None) & ~values[mended].any(axis=1) & (leads < margin)
    if len(hopeless := mended[cannot_move | (leads == -np.inf)]):
        raise Contradiction(hopeless)
    choices, gaps = _choices(old, values, kept)
    labels = Lists.of(np.append(labels.sizes, np.ones_like(kept)), np.append(labels.ids, choices))
    needs = np.append(np.full(given, margin), np.minimum(gaps, margin))

    rows_short, new = int((leads < margin).sum()), old
    at_risk = kept if rows_short else kept[:0]
    gave_way = at_risk[_near_copies(values, at_risk, mended, least=cosine or NEAR_COPY) > 0]
    gave_way = gave_way[_near_copies(values, gave_way, mended, _centre(values)) > 0]
    while rows_short and new is old:
        places = np.append(mended, np.setdiff1d(kept, gave_way))
        problem = _Problem(old, _start(old, values, places, labels), len(mended), margin, tools)
        try:
            new = problem.solve(needs[places])
        except Contradiction as error:
            # Near copies that block it give way too, such as two on either side of a boundary.
            stuck = error.rows[error.rows >= given]
            if not len(copies := stuck[_near_copies(values, stuck, error.rows) > 1]):
                raise
            gave_way = np.union1d(gave_way, copies)
    changed = gave_way[_choices(new, values, gave_way)[0] != choices[gave_way - given]]
    return Repair(
        head=new,
        distance=float(np.linalg.norm(distances := _distances(old, new))),
        classes_moved=int(np.count_nonzero(distances)),
        rows_short=rows_short,
        gave_way=gave_way - given,
        changed=changed - given,
    )
