"""Fits a head: chooses the penalty on held-out rows, and then solves for all rows.

`ascent.py` states the problem. The margin only scales its solution, so here it is 1.
"""

from collections import Counter
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import numpy as np

from mep_cli.heads.ascent import Tools
from mep_cli.heads.cuts import accuracy_cuts, score_cuts
from mep_cli.heads.examples import Examples, Labelled, Scaling
from mep_cli.heads.held_out import Answers, all_folds, are_lone, calibrate, contests, folds
from mep_cli.heads.tags import TagScores
from mep_cli.heads.training import Training
from mep_cli.rules.cuts import AccuracyCuts, ScoreCuts
from mep_cli.rules.errors import MepError

_LOWER, _HIGHER = range(-1, -11, -1), range(1, 10)  # Steps from the first penalty.
_BETTER, _CLEARLY_WORSE = 0.998, 1.002  # Ratios of losses. In between is a plateau.
_BEYOND_CHANCE = 0.95  # Scalings that serve alike have losses within a few percent.
_NOISY = 0.3  # With a higher loss, a higher penalty is the likelier to help.
_USUAL_TEMPERATURE = 0.1  # For want of a row to hold out.
_ROUGHLY, _PLAINLY_WRONG = 0.05, -0.25  # A tolerance, and a gap in a row that was fitted.
_WEIGHTS = 1e-9, 1e9  # Of the heaviest row.
_MOST_NOISE = 0.02  # Of the margin: how far rounding to float32 may move a score.


class _Trial(NamedTuple):
    penalty: float
    answers: Answers | TagScores
    temperature: float
    odds: float  # Of a tag that scores 0, as a logarithm.
    loss: float  # The Brier score.
    is_near: bool  # False if the sweeps ran out.


def _of_known_classes(answers: Answers, examples: Examples) -> Answers:
    """A lone row says nothing of a penalty, or of how the known classes score."""
    is_known = ~are_lone(examples.labels)[answers.rows]
    return answers.only(is_known) if is_known.any() else answers


def _try(trainings: list[Training], penalty: float) -> _Trial:
    is_near = True
    for training in trainings:
        training.set_penalty(penalty)
        is_near &= training.approach()
    examples, tiles = training.examples, (t for each in trainings for t in each.held_scores())
    if examples.are_tags:
        scores = TagScores.joined(TagScores.of(*tile) for tile in tiles)
        slope, odds, loss = scores.calibrate(examples.weights)
        return _Trial(penalty, scores, 1 / slope, odds, loss, is_near)
    answers = Answers.joined(Answers.of(*tile) for tile in tiles)
    known = _of_known_classes(answers, examples)
    temperature, loss = calibrate(known, examples.costs[known.rows], len(training.state.biases))
    return _Trial(penalty, answers, temperature, 0, loss, is_near)


def _penalty(examples: Examples, step: int = 0) -> float:
    """Each step is one along 0.3, 1, 3, 10. Step 0 is the power of ten nearest a usual cost."""
    usual = np.median(examples.weights) * examples.costs.sum() / examples.weights.sum()
    return float(f"{3 if step % 2 else 1}e{round(np.log10(usual)) + step // 2}")


def _best_scaling(examples: Examples, parts: list[np.ndarray], tools: Tools, seed: int) -> Scaling:
    """By the first penalty alone. A wrong scaling shows there, and is slow at the lower ones.

    The likelier one wins a near tie, or chance would give a dead column a huge weight.
    """

    def loss(scaling: Scaling) -> float:
        trainings = [Training(examples, scaling, held, tools, seed) for held in parts]
        return _try(trainings, _penalty(examples)).loss

    likeliest, *others = examples.scalings
    is_beaten = parts and others and loss(others[0]) < loss(likeliest) * _BEYOND_CHANCE
    return others[0] if is_beaten else likeliest


def _best_trial(trainings: list[Training]) -> _Trial:
    """Goes one way along the penalties while that helps or, if it never does, the other way.

    Low penalties are slow where many labels are wrong, and seldom the best there.
    """
    examples = trainings[0].examples
    best = first = _try(trainings, _penalty(examples))
    for steps in (_HIGHER, _LOWER) if first.loss > _NOISY else (_LOWER, _HIGHER):
        last_gain = 0
        for step in steps:
            trial = _try(trainings, _penalty(examples, step))
            if trial.is_near and (trial.loss < best.loss * _BETTER or not best.is_near):
                best, last_gain = trial, step
            has_stalled = abs(step - last_gain) > 1
            if has_stalled or not trial.is_near or not trial.loss < best.loss * _CLEARLY_WORSE:
                break
        if best is not first:
            break
    return best


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """What the held-out rows have shown. The temperature and the cut are for margin 1."""

    rows: int = 0
    temperature: float = _USUAL_TEMPERATURE
    accuracy: float | None = None  # Of tags: the share of the sets that are wholly right.
    # Of classes:
    commonest_share: float | None = None  # The accuracy of always giving the commonest.
    # A class, the one that it is taken for, and how often.
    confused: list[tuple[int, int, float]] = field(default_factory=list)
    accuracy_cuts: AccuracyCuts | None = None
    score_cuts: ScoreCuts | None = None
    # Of tags:
    cut: float = 0
    odds: float = 0  # Of a tag whose score is at the cut, as a logarithm.
    micro_f1: float | None = None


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
    products: int  # How many times all the scores were searched.
    share_meeting_margin: float
    held_out: HeldOut
    outliers: np.ndarray  # Their places among the rows that were given.
    # If they were asked for, for each of those rows: its gap and its best negative under a head
    # that never saw it. A row without a positive or a negative has NaN.
    gaps: np.ndarray | None
    rivals: np.ndarray | None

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


def _held_out(trial: _Trial, examples: Examples, classes: int, margin: float) -> HeldOut:
    answers, temperature = trial.answers, trial.temperature
    if isinstance(answers, TagScores):
        cut, micro_f1 = answers.best_cut(examples.weights)
        return HeldOut(
            rows=len(np.unique(answers.rows)),
            temperature=temperature,
            accuracy=answers.share_right(examples.weights, cut),
            cut=cut,
            odds=trial.odds + cut / temperature,
            micro_f1=micro_f1,
        )
    keys = None if examples.keys is None else examples.keys[answers.rows]
    probabilities = answers.probabilities(temperature, classes)
    cuts = accuracy_cuts(probabilities, answers.is_right, examples.weights[answers.rows], keys)
    answers = _of_known_classes(answers, examples)
    weights, confused = examples.weights[answers.rows], Counter[tuple[int, int]]()
    for at in np.flatnonzero(~(answers.leads > 0)).tolist():
        confused[int(answers.positives[at]), int(answers.rivals[at])] += weights[at]
    return HeldOut(
        rows=len(weights),
        temperature=temperature,
        accuracy=float(np.average(answers.leads > 0, weights=weights)),
        commonest_share=_commonest_share(examples, answers.rows),
        confused=[(*pair, float(rows)) for pair, rows in confused.most_common(5)],
        accuracy_cuts=cuts,
        score_cuts=score_cuts(answers.best * np.float32(margin), weights),
    )


def _judged_unseen(last: Training, tolerance: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each fold starts afresh, since the `last` training has seen its rows."""
    examples = last.examples
    gaps, rivals = np.full(len(examples) + 1, np.nan), np.zeros(len(examples) + 1, int)
    for held in all_folds(examples.labels, examples.keys, seed):
        training = Training(examples, last.scaling, held, last.tools, seed)
        training.set_penalty(last.state.penalty)
        # Wrong labels among the other rows would blur the verdict.
        training.discount(training.solve(_ROUGHLY).leads < _PLAINLY_WRONG)
        training.solve(tolerance)
        for rows, scores, labels in training.held_scores():
            own = np.flatnonzero((labels.sizes > 0) & (labels.sizes < scores.shape[1]))
            _, rivals[rows[own]], gaps[rows[own]] = contests(scores[own], labels.take(own))
    return gaps[examples.of_given], rivals[examples.of_given]


def fit(
    given: Labelled,
    *,
    penalty: float | None,
    margin: float,
    tolerance: float,
    seed: int,
    tools: Tools,
    judges_rows: bool = False,
) -> Fit:
    check_options(penalty=penalty, margin=margin, tolerance=tolerance)
    if not _WEIGHTS[0] <= (heaviest := given.weights.max()) <= _WEIGHTS[1]:
        low, high = _WEIGHTS
        raise MepError(
            f"the greatest weight is {heaviest:g}. Scale it to within {low:g} to {high:g}."
        )
    examples = Examples.of(given)
    parts = folds(examples.labels, examples.keys, examples.outliers, seed)
    scaling = _best_scaling(examples, parts, tools, seed)
    helds = parts or [np.empty(0, int)]
    trainings = [Training(examples, scaling, held, tools, seed) for held in helds]
    training, held_out = trainings[0], HeldOut()
    if parts:
        trial = _best_trial(trainings) if penalty is None else _try(trainings, penalty)
        held_out = _held_out(trial, examples, len(given.class_weights), margin)
        training.set_penalty(trial.penalty)
        training.hold_none()
        training.sweep(tolerance)
    else:
        training.set_penalty(penalty or _penalty(examples))
    proof = training.solve(tolerance)

    weight, bias = training.head()
    _check_rounding(weight, training.state.embeddings.centre)
    gaps, rivals = _judged_unseen(training, tolerance, seed) if judges_rows else (None, None)
    return Fit(
        weight=weight * np.float32(margin),
        bias=(bias - np.float32(held_out.cut)) * np.float32(margin),
        scaling=scaling,
        penalty=training.state.penalty,
        temperature=held_out.temperature * margin,
        objective=proof.objective * margin**2,
        duality_gap=proof.gap * margin**2,
        converged=proof.gap <= tolerance * proof.objective,
        products=training.ascent.reviews,
        share_meeting_margin=training.share_meeting(proof),
        held_out=held_out,
        outliers=np.sort(examples.places[examples.outliers]),
        gaps=None if gaps is None else gaps * margin,
        rivals=rivals,
    )
