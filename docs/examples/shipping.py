"""Wrong labels, abstaining, tags and the penalty, beside the usual tools: docs/results/heads.md.

pip install cleanlab
OPENBLAS_THREAD_TIMEOUT=20 python docs/examples/shipping.py FOLDER

`embed_sets.py` makes the folder's files. Rivals get their best setting and cut on the test rows.
Without that variable, BLAS's idle threads spin, and slow a rival that uses them severalfold.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from joblib import parallel_config
from reporting import cell, print_table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from mep_cli.sklearn import MEPClassifier

SEEDS = range(3)
PENALTIES = (0.1, 0.3, 1, 3, 10)
# How a rival may use the cores: BLAS's threads, one thread, or a process on each.
CORES = nullcontext, partial(threadpool_limits, 1), partial(parallel_config, n_jobs=-1)


def load(path: Path) -> dict[str, np.ndarray]:
    arrays = dict(np.load(path))
    return {
        name: np.float32(own) if own.dtype == np.float16 else own for name, own in arrays.items()
    }


def standardised(rows: np.ndarray, train: np.ndarray) -> np.ndarray:
    """As MEP does for itself. The rivals are not charged for it."""
    return (rows - train.mean(axis=0)) / train.var(axis=0).sum() ** 0.5


def seconds(call: Callable[[], Any], cores: Callable[[], Any] = nullcontext) -> float:
    with cores():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


def times_faster(ours: Callable[[], Any], theirs: Callable[[], Any]) -> str:
    """Than the rival at its quickest: the ratio of medians, and its range over three turns."""
    turns = [[seconds(ours), *(seconds(theirs, cores) for cores in CORES)] for _ in range(3)]
    own, *rivals = np.transpose(turns)
    rival = min(rivals, key=np.median)
    ratios = rival / own
    return f"{np.median(rival) / np.median(own):.1f} ({ratios.min():.1f} to {ratios.max():.1f})"


def by_cleanlab(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    from cleanlab.rank import get_label_quality_scores

    chances = cross_val_predict(
        LogisticRegression(C=10, max_iter=1000), x, y, method="predict_proba"
    )
    methods = "self_confidence", "normalized_margin"
    return [get_label_quality_scores(y, chances, method=method) for method in methods]


def wrong_labels(data: dict[str, np.ndarray], kind: str) -> list[str]:
    """A twentieth go to any other class, or to one of the three whose means are nearest."""
    x, y = data["train"], np.unique(data["train_label"], return_inverse=True)[1]
    means = np.array([x[y == label].mean(axis=0) for label in range(y.max() + 1)])
    others = np.argsort(np.linalg.norm(means - means[:, None], axis=2))[:, 1:]
    others, found = others[:, :3] if kind == "similar" else others, []
    for random in map(np.random.default_rng, SEEDS):
        is_wrong = random.random(len(y)) < 0.05
        given = np.where(is_wrong, others[y, random.integers(others.shape[1], size=len(y))], y)
        by_mep = partial(MEPClassifier(held_out_gaps=True).fit, x, given)
        by_rival = partial(by_cleanlab, standardised(x, x), given)
        scores = (by_mep().held_out_gaps_, *by_rival())
        ours, *theirs = (100 * average_precision_score(is_wrong, -each) for each in scores)
        found.append([ours, max(theirs)])
    return [*map(cell, np.transpose(found)), times_faster(by_mep, by_rival)]


def mep(line: str, folder: str) -> dict[str, Any] | None:
    command = [sys.executable, "-m", "mep_cli", *line.split(), "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return None if done.returncode else json.loads(done.stdout)


def abstaining(data: dict[str, np.ndarray]) -> list[str]:
    """The share of the test rows that is answered, and how many of those rightly."""

    def answers(rows: str, option: str) -> np.ndarray | None:
        done = mep(f"predict a.npz:{rows} --dot h.safetensors {option} -o p.parquet", folder)
        return done and np.array(pq.read_table(f"{folder}/p.parquet")["prediction"].to_pylist())

    def shown(option: str) -> str:
        if (given := answers("test", option)) is None:
            return "refused"
        is_given = given != None  # noqa: E711
        return f"{is_given.mean():.1%}; {(given == data['test_label'])[is_given].mean():.1%}"

    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/a.npz", **data)
        mep("fit a.npz:train --labels :train_label -o h.safetensors", folder)
        line = [*map(shown, ("--accuracy 0.95", "--accuracy 0.99", "--unknown 0.05"))]
        unknown = answers("unknown", "--unknown 0.05") if "unknown" in data else None
    return [*line, "" if unknown is None else f"{np.mean(unknown == None):.1%}"]  # noqa: E711


def best_f1(model: Any, data: dict[str, np.ndarray]) -> float:
    scores = model.decision_function(data["test"]).ravel()
    precision, recall, _ = precision_recall_curve(data["test_tags"].ravel(), scores)
    return 100 * np.nanmax(2 * precision * recall / (precision + recall))


def tags(data: dict[str, np.ndarray], strengths: tuple[float, ...]) -> list[str]:
    x, y = data["train"], data["train_tags"]
    ours = [MEPClassifier(random_state=seed).fit(x, y) for seed in SEEDS]
    f1 = [100 * f1_score(data["test_tags"], m.predict(data["test"]), average="micro") for m in ours]
    line = [str(y.shape[1]), cell(np.array(f1)), f"{best_f1(ours[0], data):.1f}"]
    by_mep = partial(MEPClassifier(ours[0].penalty_).fit, x, y)
    x, data = standardised(x, x), data | {"test": standardised(data["test"], x)}
    for kind, share in ((LogisticRegression, 1), (LinearSVC, 0.1)):
        models = (OneVsRestClassifier(kind(C=share * C, max_iter=1000)) for C in strengths)
        best = max((model.fit(x, y) for model in models), key=partial(best_f1, data=data))
        line.append(f"{best_f1(best, data):.1f}; {times_faster(by_mep, partial(best.fit, x, y))}")
    return line


def many_tags(rows: int = 10_000, count: int = 1000) -> dict[str, np.ndarray]:
    """Made up: a row is the sum of three tags' vectors, and noise."""
    random = np.random.default_rng(0)
    y = random.random((rows + 2000, count)) < 3 / count
    x = y @ random.normal(size=(count, 128)) + 2 * random.normal(size=(len(y), 128))
    x = np.float32(x / (7 * 128) ** 0.5)
    return {"train": x[:rows], "train_tags": y[:rows], "test": x[rows:], "test_tags": y[rows:]}


def penalties(data: dict[str, np.ndarray]) -> list[str]:
    models = [MEPClassifier(p).fit(data["train"], data["train_label"]) for p in (None, *PENALTIES)]
    shares = [100 * model.score(data["test"], data["test_label"]) for model in models]
    return [f"{shares[at]:.1f} at {models[at].penalty_:g}" for at in (0, np.argmax(shares))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    sets = {path.stem: load(path) for path in sorted(parser.parse_args().folder.glob("*.npz"))}
    warnings.simplefilter("ignore")
    plain = {name: data for name, data in sets.items() if "train_label" in data}
    print_table(
        ["Average precision, %", "MEP", "cleanlab", "Times faster"],
        ([kind, *wrong_labels(sets["banking77"], kind)] for kind in ("any", "similar")),
    )
    print_table(
        ["Answered; right", "0.95", "0.99", "--unknown 0.05", "Unknown rows caught"],
        ([name, *abstaining(data)] for name, data in plain.items()),
    )
    lines = [
        [name, *tags(data, (3, 10, 30, 100))] for name, data in sets.items() if name not in plain
    ]
    print_table(
        ["Micro-F1, %", "Tags", "MEP", "With the best cut", "Logistic regression", "LinearSVC"],
        [*lines, ["made up", *tags(many_tags(), (30,))]],
    )
    print_table(["Accuracy, %", "Chosen", "Best"], ([n, *penalties(d)] for n, d in plain.items()))


if __name__ == "__main__":
    main()
