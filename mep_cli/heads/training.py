"""One head on its way to the optimum of `ascent.py`'s problem, with some examples held out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mep_cli.heads import tags
from mep_cli.heads.ascent import Ascent, Tools, tiles
from mep_cli.heads.examples import Examples, Scaling
from mep_cli.heads.state import ClassLists, State, padded

TOLERANCE = 0.01
_ROOM, _SLACK, _RELAXATION = 12, 0.3, 1.3  # `portable` explains them. They only change the speed.
_MOST_REVIEWS = 30
_MOST_LISTED = 2**28  # They take 8 bytes each, and a review holds them twice.
_MOST_STEPS = 2 * 10**7  # For one penalty: so many, but within these numbers of sweeps.
_MOST_SWEEPS = 300, 10_000
_LEAST_COST = 1e-30  # Its inverse has to fit in float32.
_DISCOUNT = 1e-3
_ROUNDING = 1e-6  # Of the objective: what float32 may hide of the duality gap.


class Proof(NamedTuple):
    objective: float
    gap: float  # No head has an objective that is lower by more.
    leads: np.ndarray


class Training:
    """It sees neither the `held` examples nor their copies. A new penalty starts from the last."""

    def __init__(
        self, examples: Examples, scaling: Scaling, held: np.ndarray, tools: Tools, seed: int
    ) -> None:
        self.examples, self.scaling, self.held, self.tools = examples, scaling, held, tools
        hidden, costs = examples.with_copies(held), examples.costs.copy()
        costs[hidden] = 0
        self._rows, labels = np.arange(len(examples)), examples.labels
        if examples.are_tags:
            self._rows, labels = tags.twice(labels)
        self._prior, self._costs = examples.prior(scaling, hidden), costs[self._rows]
        self.state = State(
            embeddings=examples.scalings[scaling],
            weights=padded(self._prior[:, :-1]),
            biases=self._prior[:, -1].copy(),
            penalty=1,
            places=examples.places[self._rows],
            softness=(1 / np.maximum(examples.costs[self._rows], _LEAST_COST)).astype(np.float32),
            margins=np.ones(len(self._rows), np.float32),
            positives=labels.sizes.astype(np.int32),
            lists=labels,
        )
        self.ascent = Ascent(self.state, tools, seed)
        self._proof: Proof | None = None
        self._sweeps_left = 0

    def set_penalty(self, penalty: float) -> None:
        """A lower one keeps the head, and a higher one keeps the dual values."""
        state, ratio = self.state, penalty / self.state.penalty
        if ratio <= 1:
            state.lists.duals[:] *= ratio
        else:
            weights, prior = state.weights[:, : self._prior.shape[1] - 1], self._prior
            weights[:] = prior[:, :-1] + (weights - prior[:, :-1]) / ratio
            state.biases[:] = prior[:, -1] + (state.biases - prior[:, -1]) / ratio
        state.penalty = penalty
        self._sweeps_left = int(np.clip(_MOST_STEPS // len(self._costs), *_MOST_SWEEPS))

    def hold_none(self) -> None:
        self.held, self._costs = self.held[:0], self.examples.costs[self._rows]
        shift = (prior := self.examples.prior(self.scaling, self.held)) - self._prior
        self.state.weights[:, : shift.shape[1] - 1] += shift[:, :-1]
        self.state.biases += shift[:, -1]
        self._prior = prior

    def discount(self, rows: np.ndarray) -> None:
        """From here on they count for next to nothing. `rows` is a mask like a proof's `leads`."""
        self._costs = np.where(rows, self._costs * _DISCOUNT, self._costs)
        self.state.softness[rows] = np.minimum(self.state.softness[rows], 1e30) / _DISCOUNT

    def review(self) -> Proof:
        state = self.state
        what = f"penalty {state.penalty:g}, round {self.ascent.reviews + 1}"
        found = self.ascent.review(_ROOM, _SLACK, what)
        width, loss = self._prior.shape[1] - 1, (self._costs * found.losses).sum()
        moves = state.weights[:, :width] - self._prior[:, :-1], state.biases - self._prior[:, -1]
        objective = (
            state.penalty / 2 * sum(np.square(move).sum(dtype=float) for move in moves) + loss
        )
        gap = np.maximum(0, loss + found.conjugates.sum(dtype=float)) + _ROUNDING * objective
        self._proof = Proof(float(objective), float(gap), found.leads)
        return self._proof

    def sweep(self, tolerance: float) -> None:
        """Until the lists leave less than the tolerance, or no longer show what is left."""
        assert self._proof
        (objective, gap, _), rows = self._proof, self.ascent.contested()
        rows, dual = rows[self._costs[rows] > 0], objective - gap
        goal = gap / 5 if dual < gap else max(tolerance * dual, gap / 100)
        while self._sweeps_left:
            self._sweeps_left -= 1
            order, residuals = self.ascent.sweep(rows, _RELAXATION)
            if (self._costs[order] * residuals).sum() / 2 <= goal:
                break

    def solve(self, tolerance: float) -> Proof:
        """The proof is of the head that it leaves."""
        proof = self.review()
        for _ in range(_MOST_REVIEWS):
            is_spent = not self._sweeps_left or len(self.state.lists.ids) > _MOST_LISTED
            if proof.gap <= tolerance * proof.objective or is_spent:
                break
            self.sweep(tolerance)
            proof = self.review()
        return proof

    def approach(self) -> bool:
        """Comes near enough for a trial, and saves the last review. False if the sweeps ran out."""
        self.solve(0.4)
        self.sweep(TOLERANCE)
        return bool(self._sweeps_left)

    def share_meeting(self, proof: Proof) -> float:
        misses = np.bincount(self._rows, ~(proof.leads >= 1))
        return float(np.average(misses == 0, weights=self.examples.weights))

    def head(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the biases for embeddings as they were given."""
        weights, biases = self.ascent.head()
        if self.examples.are_tags:
            return weights[:-1] - weights[-1], biases[:-1] - biases[-1]
        return weights, biases

    def held_scores(self) -> Iterator[tuple[np.ndarray, np.ndarray, ClassLists]]:
        """The held-out examples, their scores and their labels, a tile at a time."""
        (weights, biases), examples = self.head(), self.examples
        multiply, values = self.tools.multiplier(weights), self.state.embeddings.values
        for first, tile in tiles(values, examples.places[self.held], len(biases)):
            labels = examples.labels.take(rows := self.held[first : first + len(tile)])
            labels = tags.without_between(labels) if examples.are_tags else labels
            yield rows, multiply(tile) + biases, labels
