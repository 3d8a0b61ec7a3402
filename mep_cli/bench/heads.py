"""Races of `fit` and `repair`, against scikit-learn's logistic regression and the bare product."""

import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from mep_cli.bench.commands import PRODUCT
from mep_cli.bench.data import unit_vectors, wrong
from mep_cli.bench.timing import Call, Setup, Timed, compare, race
from mep_cli.files.errors import reading
from mep_cli.heads.ascent import Tools
from mep_cli.heads.promises import Contradiction, Head
from mep_cli.heads.repair import repair
from mep_cli.heads.state import ClassLists
from mep_cli.rules.dtypes import dtype_named
from mep_cli.rules.errors import MepError

_STRENGTHS = (0.3, 1, 3, 10, 30, 100, 300, 1000)  # Logistic regression's C.
_FEW_ROWS, _MENDED, _KEPT = 5, 50, 10_000
_MANY_CLASSES = 1000  # From here on the rival takes minutes, so its search for C is its turn.


class Split(NamedTuple):
    train: np.ndarray
    train_label: np.ndarray
    test: np.ndarray
    test_label: np.ndarray

    def accuracy(self, model: Any) -> float:
        return float(model.score(self.test, self.test_label))

    def with_few_rows(self, seed: int) -> "Split":
        order = np.random.default_rng(seed).permutation(len(self.train))
        order = order[np.argsort(self.train_label[order], kind="stable")]
        labels = self.train_label[order]
        rows = order[np.arange(len(order)) - np.searchsorted(labels, labels) < _FEW_ROWS]
        return self._replace(train=self.train[rows], train_label=self.train_label[rows])


def clusters(rows: int, classes: int, width: int) -> Split:
    """Classes overlap, and the noise is stronger in some directions, as in real embeddings."""
    labels = np.random.default_rng(0).integers(classes, size=rows + min(rows // 4, 10_000))
    vectors, centres = unit_vectors(len(labels), width, 1), unit_vectors(classes, width, 2)
    spread = np.geomspace(0.5, 1.5, width) * (width / (2 * np.log(classes) + 4)) ** 0.5
    vectors *= spread.astype(np.float32)
    for part in np.array_split(np.arange(len(labels)), 20):
        vectors[part] += centres[labels[part]]
    return Split(vectors[:rows], labels[:rows], vectors[rows:], labels[rows:])


def read_split(path: str) -> Split:
    with reading(path, KeyError, ValueError, TypeError), np.load(path) as arrays:
        return Split(*(arrays[name] for name in Split._fields))


def check_rival() -> None:
    if not find_spec("sklearn"):
        raise MepError("--fit needs scikit-learn. In mep's folder, run pip install '.[sklearn]'.")


def _logistic(data: Split, strength: float, threads: int | None = None) -> Any:
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
        return LogisticRegression(C=strength, max_iter=1000).fit(data.train, data.train_label)


class _Tried(NamedTuple):
    models: list[Any]
    accuracy: float
    seconds: float


def _best_logistic(sets: Sequence[Split]) -> _Tried:
    """Climbs to the C with the best mean accuracy on the test rows, which MEP never sees."""

    @cache
    def fitted(at: int) -> _Tried:
        start = time.perf_counter()
        models = [_logistic(data, _STRENGTHS[at]) for data in sets]
        seconds = time.perf_counter() - start
        return _Tried(models, float(np.mean(list(map(Split.accuracy, sets, models)))), seconds)

    at = _STRENGTHS.index(10)
    while True:
        near = range(max(at - 1, 0), min(at + 2, len(_STRENGTHS)))
        if (best := max(near, key=lambda each: fitted(each).accuracy)) == at:
            return fitted(at)
        at = best


def _repair(data: Split, model: Any, dtype: str) -> Call:
    """Of logistic regression's head, with a tenth of its scores' deviation as the margin."""
    old = Head(model.coef_.astype(dtype_named(dtype)), model.intercept_.astype(dtype_named(dtype)))

    def scores(head: Any, vectors: np.ndarray) -> np.ndarray:
        return vectors.astype(float) @ head.weight.astype(float).T + head.bias.astype(float)

    before, kept = scores(old, data.test), data.train[:_KEPT]
    is_wrong = (before.argmax(axis=1) != data.test_label) & (data.test_label < len(old.weight))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(is_wrong))[:_MENDED]
    labels, margin = data.test_label[rows], float(before.std() / 10)
    vectors, listed = (
        np.concatenate([data.test[rows], kept]),
        ClassLists.of(np.ones_like(rows), labels),
    )
    found = (call := partial(repair, old, vectors, listed, margin, Tools(), None))()

    after = scores(found.head, data.test)
    second, best = np.sort(after[rows])[:, -2:].T
    changed = np.flatnonzero(scores(old, kept).argmax(1) != scores(found.head, kept).argmax(1))
    is_met = (after[rows, labels] == best) & (best - second >= margin)
    if not is_met.all() or set(changed) - set(found.gave_way):
        raise wrong("repair")
    was, now = (
        np.delete(s.argmax(axis=1) == data.test_label, rows).mean() for s in (before, after)
    )
    return Call(
        call, note=f"{len(found.gave_way)} gave way; other test rows {was:.2%} to {now:.2%}"
    )


def _standardised(data: Split) -> Split:
    """As MEP does for itself. Logistic regression needs fewer steps then, and is not charged."""
    train, test = data.train.astype(np.float32), data.test.astype(np.float32)
    centre, length = train.mean(axis=0), train.var(axis=0).sum() ** 0.5
    names = np.unique(data.train_label)
    ids = {name: at for at, name in enumerate(names.tolist())}
    train_label, test_label = (
        np.array([ids.get(label, len(ids)) for label in labels.tolist()])
        for labels in (data.train_label, data.test_label)
    )
    return Split((train - centre) / length, train_label, (test - centre) / length, test_label)


def against_logistic(setup: Setup, data: Split) -> list[Timed]:
    from mep_cli.sklearn import MEPClassifier

    data = _standardised(data)
    is_slow = data.train_label.max() >= _MANY_CLASSES
    chosen = MEPClassifier().fit(data.train, data.train_label)
    (model,), accuracy, seconds = _best_logistic([data])
    calls = {
        "MEP, penalty given": Call(
            partial(MEPClassifier(chosen.penalty_).fit, data.train, data.train_label)
        ),
        "MEP, all defaults": Call(
            partial(MEPClassifier().fit, data.train, data.train_label),
            note=f"{data.accuracy(chosen):.2%} at penalty {chosen.penalty_:g}",
        ),
    }
    rivals = {
        "logistic": Call(partial(_logistic, data, model.C)),
        "logistic, one thread": Call(partial(_logistic, data, model.C, 1)),
    }
    for dtype in ("float32", "bfloat16") if len(model.coef_) > 1 else ():
        with suppress(
            Contradiction, MepError
        ):  # Few dimensions may leave no head that serves all rows.
            calls[f"repair, {dtype}"] = _repair(data, model, dtype)
    results = race(setup, calls if is_slow else calls | rivals, turns=5, warms_up=False)
    results.setdefault("logistic", Timed(name="logistic", seconds=seconds))
    results["logistic"].note = f"{accuracy:.2%} at C {model.C}"
    for rival in (name for name in rivals if name in results):
        compare(results.values(), results[rival])

    few = [data.with_few_rows(seed) for seed in range(1 if is_slow else 5)]
    ours = np.mean(
        [each.accuracy(MEPClassifier().fit(each.train, each.train_label)) for each in few]
    )
    note = f"MEP {ours:.2%}, logistic {_best_logistic(few).accuracy:.2%}"
    return [*results.values(), Timed(name=f"{_FEW_ROWS} rows a class", note=note)]


def against_the_product(setup: Setup, rows: int, classes: int, width: int) -> list[Timed]:
    data = clusters(rows, classes, width)
    np.save("x", data.train)
    np.save("y", data.train_label)
    np.save("classes", unit_vectors(classes, width, 0))
    options = f"--penalty 1 --device {setup.device} --kernel {setup.kernel} -o out"
    rivals = {
        "fit": [sys.executable, *f"-m mep_cli fit x.npy --labels y.npy {options}".split()],
        "NumPy": [sys.executable, "-c", PRODUCT, "x.npy", "classes.npy"],
    }
    results = list(race(setup, rivals, turns=3).values())
    compare(results, results[1])
    results[0].note = f"that counts the {data.train.nbytes / 1e6:,.0f} MB of rows, which are mapped"
    return results
