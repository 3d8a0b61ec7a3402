"""Fits a head: chooses the penalty on held-out rows, and then solves for all rows.

`ascent.py` states the problem. The margin only scales its solution, so here it is 1.
"""

from collections import Counter
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from mep_cli.heads.ascent import Ascent, Tools, tiles
from mep_cli.heads.examples import Examples, Scaling
from mep_cli.heads.held_out import Answers, calibrate, folds
from mep_cli.heads.state import ClassLists, State, padded
from mep_cli.rules.errors import MepError

TOLERANCE = 0.01
_LOWER, _HIGHER = range(-1, -11, -1), range(1, 10)  # Steps from the first penalty.
_BETTER, _CLEARLY_WORSE = 0.998, 1.002  # Ratios of losses. In between is a plateau.
_NOISY = 0.3  # With a higher loss, a higher penalty is the likelier to help.
_USUAL_TEMPERATURE = 0.1  # For want of a row to hold out.

_ROOM, _SLACK, _RELAXATION = 12, 0.3, 1.3  # `portable` explains them. They only change the speed.
_MOST_REVIEWS = 30
_MOST_LISTED = 2**28  # They take 8 bytes each, and a review holds them twice.
_MOST_STEPS = 2 * 10**7  # For one penalty: so many, but within these numbers of sweeps.
_MOST_SWEEPS = 300, 10_000
_LEAST_COST = 1e-30  # Its inverse has to fit in float32.
_ROUNDING = 1e-6  # Of the objective: what float32 may hide of the duality gap.
_MOST_NOISE = 0.02  # Of the margin: how far rounding to float32 may move a score.


class Proof(NamedTuple):
    objective: float
    gap: float  # No head has an objective that is lower by more.
    leads: np.ndarray


class _Problem:
    """For the examples that are not `held` out. A new penalty starts from the last one's head."""

    def __init__(
        self, examples: Examples, scaling: Scaling, held: np.ndarray, tools: Tools, seed: int
    ) -> None:
        self.examples, self.scaling, self.held, self.tools = examples, scaling, held, tools
        self._prior, self._costs = examples.prior(scaling, held), examples.costs.copy()
        self._costs[held] = 0
        self.state = State(
            embeddings=examples.scalings[scaling],
            weights=padded(self._prior[:, :-1]),
            biases=self._prior[:, -1].copy(),
            penalty=1,
            places=examples.places,
            softness=(1 / np.maximum(examples.costs, _LEAST_COST)).astype(np.float32),
            margins=np.ones(len(examples), np.float32),
            positives=examples.labels.sizes.astype(np.int32),
            lists=examples.labels,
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
        self._sweeps_left = int(np.clip(_MOST_STEPS // len(self.examples), *_MOST_SWEEPS))

    def hold_none(self) -> None:
        self.held, self._costs = self.held[:0], self.examples.costs
        shift = (prior := self.examples.prior(self.scaling, self.held)) - self._prior
        self.state.weights[:, : shift.shape[1] - 1] += shift[:, :-1]
        self.state.biases += shift[:, -1]
        self._prior = prior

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

    def answers(self) -> Answers:
        weights, biases = self.ascent.head()
        multiply, examples, parts = self.tools.multiplier(weights), self.examples, []
        for first, tile in tiles(
            self.state.embeddings.values, examples.places[self.held], len(biases)
        ):
            rows = self.held[first : first + len(tile)]
            parts.append(Answers.of(rows, multiply(tile) + biases, examples.labels.take(rows)))
        return Answers.joined(parts)


class _Trial(NamedTuple):
    penalty: float
    answers: Answers
    temperature: float
    loss: float  # The Brier score.
    is_near: bool  # False if the sweeps ran out.


def _try(problems: list[_Problem], penalty: float) -> _Trial:
    is_near = True
    for problem in problems:
        problem.set_penalty(penalty)
        is_near &= problem.approach()
    answers, examples = Answers.joined(p.answers() for p in problems), problems[0].examples
    temperature, loss = calibrate(answers, examples.costs[answers.rows], len(problem.state.biases))
    return _Trial(penalty, answers, temperature, loss, is_near)


def _penalty(examples: Examples, step: int = 0) -> float:
    """Each step is one along 0.3, 1, 3, 10. Step 0 is the power of ten nearest a usual cost."""
    usual = np.median(examples.weights) * examples.costs.sum() / examples.weights.sum()
    return float(f"{3 if step % 2 else 1}e{round(np.log10(usual)) + step // 2}")


def _best_scaling(examples: Examples, parts: list[np.ndarray], tools: Tools, seed: int) -> Scaling:
    """By the first penalty alone. A wrong scaling shows there, and is slow at the lower ones."""

    def loss(scaling: Scaling) -> float:
        problems = [_Problem(examples, scaling, held, tools, seed) for held in parts]
        return _try(problems, _penalty(examples)).loss

    likeliest, *others = examples.scalings
    return min(examples.scalings, key=loss) if parts and others else likeliest


def _best_trial(problems: list[_Problem]) -> _Trial:
    """Goes one way along the penalties while that helps or, if it never does, the other way.

    Low penalties are slow where many labels are wrong, and seldom the best there.
    """
    examples = problems[0].examples
    best = first = _try(problems, _penalty(examples))
    for steps in (_HIGHER, _LOWER) if first.loss > _NOISY else (_LOWER, _HIGHER):
        last_gain = 0
        for step in steps:
            trial = _try(problems, _penalty(examples, step))
            if trial.is_near and (trial.loss < best.loss * _BETTER or not best.is_near):
                best, last_gain = trial, step
            has_stalled = abs(step - last_gain) > 1
            if has_stalled or not trial.is_near or not trial.loss < best.loss * _CLEARLY_WORSE:
                break
        if best is not first:
            break
    return best


@dataclass(frozen=True, kw_only=True)
class Fit:
    weight: np.ndarray  # float32 (classes, width), for the embeddings as they were given.
    bias: np.ndarray
    scaling: Scaling
    penalty: float
    temperature: float
    objective: float
    duality_gap: float
    converged: bool
    products: int  # How many times all the scores were computed.
    share_meeting_margin: float
    rows_held_out: int
    held_out_accuracy: float | None
    commonest_share: float | None  # The same, for always giving the commonest class.
    confused: list[tuple[int, int, float]]  # A class, the one it is taken for, and how often.
    outliers: np.ndarray  # Their places among the rows that were given.

    @property
    def why_unfinished(self) -> str:
        return (
            f"the fit did not converge: its duality gap is still {self.duality_gap:.3g}, of an "
            f"objective of {self.objective:.3g}. Use a larger penalty than {self.penalty:g}."
        )


def check_options(**options: float | None) -> None:
    for name, value in options.items():
        low, high = (1e-5, 1) if name == "tolerance" else (1e-9, 1e9)
        is_good = isinstance(value, Real) and low <= value <= high
        if not (is_good or (name == "penalty" and value is None)):
            raise MepError(f"the {name} is {value!r}. Give a number from {low:g} to {high:g}.")


def _check_rounding(weight: np.ndarray, centre: np.ndarray) -> None:
    """A column that is far from 0 adds a large term to each score, which the bias takes back."""
    noises = np.abs(weight) * (np.abs(centre) * np.finfo(np.float32).epsneg)
    if not noises.sum(axis=1).max() <= _MOST_NOISE:
        raise MepError(
            f"dimension {noises.max(axis=0).argmax()} of the embeddings, counting from 0, is so "
            "far from 0, for how little it differs, that a float32 head cannot use it. Take each "
            "dimension's mean from it."
        )


def _commonest_share(examples: Examples, rows: np.ndarray) -> float:
    """A row with several labels is a miss, since all of them have to lead."""
    labels, weights = examples.labels.take(rows), examples.weights[rows]
    hits = np.bincount(labels.ids[labels.starts[:-1]], weights * (labels.sizes == 1))
    return float(hits.max() / weights.sum())


def fit(
    values: np.ndarray,
    labels: ClassLists,
    weights: np.ndarray,
    class_weights: np.ndarray,
    *,
    penalty: float | None,
    margin: float,
    tolerance: float,
    seed: int,
    tools: Tools,
) -> Fit:
    """`values` are finite float32 in C order. No row has a label twice."""
    check_options(penalty=penalty, margin=margin, tolerance=tolerance)
    examples = Examples.of(values, labels, weights, class_weights)
    parts = folds(examples.labels, examples.outliers, seed)
    scaling = _best_scaling(examples, parts, tools, seed)
    helds = parts or [np.empty(0, int)]
    problems = [_Problem(examples, scaling, held, tools, seed) for held in helds]
    trial = None
    if parts:
        trial = _best_trial(problems) if penalty is None else _try(problems, penalty)
    problem = problems[0]
    problem.set_penalty(trial.penalty if trial else penalty or _penalty(examples))
    if trial:
        problem.hold_none()
        problem.sweep(tolerance)
    proof = problem.solve(tolerance)

    weight, bias = problem.ascent.head()
    _check_rounding(weight, problem.state.embeddings.centre)
    accuracy, commonest, confused = None, None, Counter[tuple[int, int]]()
    if trial:
        rows, leads, positives, rivals, *_ = trial.answers
        accuracy = float(np.average(leads > 0, weights=examples.weights[rows]))
        commonest = _commonest_share(examples, rows)
        for at in np.flatnonzero(~(leads > 0)).tolist():
            confused[int(positives[at]), int(rivals[at])] += examples.weights[rows[at]]
    return Fit(
        weight=weight * np.float32(margin),
        bias=bias * np.float32(margin),
        scaling=scaling,
        penalty=problem.state.penalty,
        temperature=(trial.temperature if trial else _USUAL_TEMPERATURE) * margin,
        objective=proof.objective * margin**2,
        duality_gap=proof.gap * margin**2,
        converged=proof.gap <= tolerance * proof.objective,
        products=problem.ascent.reviews,
        share_meeting_margin=float(np.average(proof.leads >= 1, weights=examples.weights)),
        rows_held_out=sum(map(len, parts)),
        held_out_accuracy=accuracy,
        commonest_share=commonest,
        confused=[(*pair, float(rows)) for pair, rows in confused.most_common(5)],
        outliers=np.sort(examples.places[examples.outliers]),
    )
