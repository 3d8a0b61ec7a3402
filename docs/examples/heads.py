"""A fitted head beside its rivals, where they may do better: docs/results/heads.md.

python docs/examples/heads.py banking77.npz clinc150.npz

`embed_sets.py` makes those files. The rival gets its best C on the test rows. MEP has its defaults.
"""

import argparse
import warnings

import numpy as np
from reporting import cell, print_table
from scipy.special import softmax
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mep_cli.sklearn import MEPClassifier

STRENGTHS = (1, 3, 10, 30)


def load(path: str) -> list[np.ndarray]:
    with np.load(path) as arrays:
        train, test = arrays["train"].astype(np.float32), arrays["test"].astype(np.float32)
        centre, length = train.mean(axis=0), train.var(axis=0).sum() ** 0.5
        labels = arrays["train_label"], arrays["test_label"]
    return [(train - centre) / length, labels[0], (test - centre) / length, labels[1]]


def flips(model: LogisticRegression | MEPClassifier, test: np.ndarray) -> float:
    """The share of answers that change when each class's weights are rounded to 4 bits."""
    step = np.abs(model.coef_).max(axis=1, keepdims=True) / 7
    rounded = test @ (np.round(model.coef_ / step) * step).T + model.intercept_
    return np.mean(rounded.argmax(axis=1) != model.decision_function(test).argmax(axis=1))


def least_log_loss(model: LogisticRegression, test: np.ndarray, truth: np.ndarray) -> float:
    """At the best temperature for the test rows."""
    scores = model.decision_function(test)
    return min(log_loss(truth, softmax(scores / t, axis=1)) for t in np.geomspace(0.3, 3, 30))


def measures(path: str, seed: int) -> np.ndarray:
    """Four figures, for MEP and for logistic regression."""
    train, labels, test, truth = load(path)
    random = np.random.default_rng(seed)
    noisy = np.where(random.random(len(labels)) < 0.2, random.permutation(labels), labels)

    def both(y: np.ndarray) -> list:
        rivals = (LogisticRegression(C=C, max_iter=1000).fit(train, y) for C in STRENGTHS)
        best = max(rivals, key=lambda model: model.score(test, truth))
        return [MEPClassifier(random_state=seed).fit(train, y), best]

    clean = both(labels)
    return np.array(
        [
            [100 * model.score(test, truth) for model in clean],
            [log_loss(truth, clean[0].predict_proba(test)), least_log_loss(clean[1], test, truth)],
            [100 * model.score(test, truth) for model in both(noisy)],
            [100 * flips(model, test) for model in clean],
        ]
    )


def on_tables(seeds: int) -> None:
    """Features of very different scales, in five folds."""
    lines = []
    for name in ("wine", "breast_cancer", "digits"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        ours = [cross_val_score(MEPClassifier(random_state=s), x, y).mean() for s in range(seeds)]
        rivals = (LogisticRegression(C=C, max_iter=10**4) for C in (0.1, *STRENGTHS))
        theirs = max(
            cross_val_score(make_pipeline(StandardScaler(), rival), x, y).mean() for rival in rivals
        )
        lines.append([name, cell(100 * np.array(ours)), f"{100 * theirs:.1f}"])
    print_table(["Accuracy, %", "MEP", "Standardised logistic regression"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    titles = {
        "Accuracy, %": 1,
        "Log loss": 3,
        "Accuracy with a fifth of the labels drawn at random, %": 1,
        "Answers that change with 4-bit weights, %": 2,
    }
    for path in options.sets:
        found = np.array([measures(path, seed) for seed in range(options.seeds)])
        lines = (
            [title, *(cell(found[:, at, model], digits) for model in range(2))]
            for at, (title, digits) in enumerate(titles.items())
        )
        print_table([path, "MEP", "Logistic regression"], lines)
    on_tables(options.seeds)


if __name__ == "__main__":
    main()
