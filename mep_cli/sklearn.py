"""`mep fit` as a scikit-learn estimator. It loads no JAX, so it works under `n_jobs`."""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from scipy.special import expit, log_expit, log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.extmath import softmax
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from mep_cli.heads.ascent import Tools
from mep_cli.heads.examples import Labelled
from mep_cli.heads.fit import fit
from mep_cli.heads.state import ClassLists
from mep_cli.heads.training import TOLERANCE
from mep_cli.rules.errors import MepError
from mep_cli.rules.heads import check_finite

__all__ = ["MEPClassifier"]

_FLOATS = [np.float64, np.float32]  # Any other type becomes the first.


def _checked_weights(given: ArrayLike | None, rows: int) -> np.ndarray:
    if given is None or isinstance(given, Real):
        given = np.full(rows, 1 if given is None else given)
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,) or weights.min() < 0 or not weights.any():
        raise MepError(
            f"sample_weight needs a weight for each of the {rows:,} rows, with none below zero and "
            "not all zero."
        )
    return weights


class MEPClassifier(ClassifierMixin, BaseEstimator):
    """A linear classifier that is fitted by projecting its scores onto a margin.

    A `y` with a column of 0 and 1 for each class has sets of tags, as for `mep fit --tags`.

    Parameters
    ----------
    penalty : float or None
        How strongly the head is held to the class means. None chooses it on held-out rows.
    margin : float
        It only scales `coef_` and `intercept_`.
    class_weight : dict, "balanced" or None
    tol : float
        The fit ends when the duality gap is at most this share of the objective.
    random_state : int, RandomState or None
        For the held-out rows and the order of the steps. An integer is `mep fit`'s `--seed`.
    held_out_gaps : bool
        Whether to judge each row by a head that never saw it, which takes five more fits.

    Attributes
    ----------
    classes_, coef_, intercept_
        As in `LogisticRegression`: with two classes there is one row, which is for the second.
    scaling_, penalty_, temperature_, held_out_accuracy_, objective_, duality_gap_
        As in the summary of `mep fit`.
    held_out_gaps_
        As `gap` in the table of `mep fit --rows`, or None. The lowest may have wrong labels.

    Examples
    --------
    >>> MEPClassifier().fit([[0, 1], [1, 0], [0, 2], [2, 0]], list("abab")).predict([[3, 1]])
    array(['b'], dtype='<U1')
    """

    def __init__(
        self,
        penalty: float | None = None,
        *,
        margin: float = 1.0,
        class_weight: dict[Any, float] | str | None = None,
        tol: float = TOLERANCE,
        random_state: int | np.random.RandomState | None = 0,
        held_out_gaps: bool = False,
    ) -> None:
        self.penalty = penalty
        self.margin = margin
        self.class_weight = class_weight
        self.tol = tol
        self.random_state = random_state
        self.held_out_gaps = held_out_gaps

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _labels(self, y: Any, weights: np.ndarray) -> tuple[ClassLists, np.ndarray]:
        """With a weight for each class. It sets `classes_`."""
        y = y.toarray() if issparse(y) else y
        self._tag_dtype = y.dtype if y.ndim == 2 and y.shape[1] > 1 else None
        if self._tag_dtype is None:
            check_classification_targets(y := column_or_1d(y, warn=True))
            self.classes_, labels = np.unique(y, return_inverse=True)
            class_weights = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=weights
            )
            if not (class_weights >= 0).all():
                raise MepError("class_weight has a weight that is below zero, or is NaN.")
            return ClassLists.of(np.ones(len(labels), int), labels), class_weights
        is_tag = y == 1
        if not (is_tag | (y == 0)).all():  # np.isin is far slower.
            raise MepError("a y with several columns has tags, so it can hold only 0 and 1.")
        if self.class_weight is not None:
            raise MepError("class_weight is not for tags. Leave it out, or use sample_weight.")
        self.classes_ = np.arange(y.shape[1])
        return ClassLists.of(is_tag.sum(axis=1), np.nonzero(is_tag)[1]), np.ones(y.shape[1])

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Rows of one of the `groups` are held out together."""
        values, y = validate_data(
            self, X, y, dtype=_FLOATS, order="C", ensure_all_finite=False, multi_output=True
        )
        check_finite(values, "X")
        weights, keys = _checked_weights(sample_weight, len(values)), None
        labels, class_weights = self._labels(y, weights)
        if groups is not None:
            check_consistent_length(values, groups := column_or_1d(groups))
            assert_all_finite(groups, input_name="groups")
            if any(group is None for group in np.asarray(groups).tolist()):
                raise MepError("groups has a None. Give each row a group.")
            keys = np.unique(groups, return_inverse=True)[1]
        origin = None
        if values.dtype == np.float64:  # Its last digits survive in float32 only near 0.
            counts = weights[:, None] > 0
            least = values.min(axis=0, initial=np.inf, where=counts)
            origin = np.clip(0, least, values.max(axis=0, initial=-np.inf, where=counts))
        seed = self.random_state
        centred = values if origin is None else (values - origin).astype(np.float32)
        found = fit(
            Labelled(centred, labels, weights, class_weights, keys, self._has_tags),
            penalty=self.penalty,
            margin=self.margin,
            tolerance=self.tol,
            seed=int(seed if isinstance(seed, Real) else check_random_state(seed).randint(2**31)),
            tools=Tools(),
            judges_rows=self.held_out_gaps,
        )
        if not found.converged:
            warnings.warn(found.why_unfinished, ConvergenceWarning, stacklevel=2)
        weight, bias = found.weight.astype(values.dtype), found.bias.astype(values.dtype)
        bias = bias if origin is None else bias - weight @ origin
        if self._is_binary:
            weight, bias = np.diff(weight, axis=0), np.diff(bias)
        self.coef_, self.intercept_ = weight, bias
        self.scaling_ = found.scaling
        self.penalty_, self.temperature_ = found.penalty, found.temperature
        self.objective_, self.duality_gap_ = found.objective, found.duality_gap
        self.held_out_accuracy_ = found.held_out.accuracy
        self.held_out_gaps_, self._tag_odds = found.gaps, found.held_out.odds
        return self

    @property
    def _has_tags(self) -> bool:
        return getattr(self, "_tag_dtype", None) is not None

    @property
    def _is_binary(self) -> bool:
        return len(self.classes_) == 2 and not self._has_tags

    def _scores(self, X: ArrayLike) -> np.ndarray:
        """With a column for each class."""
        check_is_fitted(self)
        values = validate_data(self, X, dtype=_FLOATS, reset=False, ensure_all_finite=False)
        check_finite(values, "X")
        scores = values @ self.coef_.T + self.intercept_
        return np.pad(scores, ((0, 0), (1, 0))) if self._is_binary else scores

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        scores = self._scores(X)
        return scores[:, 1] if self._is_binary else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        scores = self._scores(X)
        if self._has_tags:
            return (scores > 0).astype(self._tag_dtype)
        return self.classes_[scores.argmax(axis=1)]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        logits = self._scores(X) / self.temperature_
        return expit(logits + self._tag_odds) if self._has_tags else softmax(logits, copy=False)

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        logits = self._scores(X) / self.temperature_
        return log_expit(logits + self._tag_odds) if self._has_tags else log_softmax(logits, axis=1)
