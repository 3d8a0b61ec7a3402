"""`mep tune` beside NUDGE-N and a softmax: docs/results/tuning.md.

pip install torch nudge-ft
python docs/examples/tuning.py FOLDER
python docs/examples/tuning.py --speed

`embed_corpora.py` makes the folder's files. The speed is measured on made-up vectors.
"""

import argparse
import contextlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from nudge import NUDGEN
from reporting import print_table

DISCOUNTS = 1 / np.log2(np.arange(2, 12))
TUNE = "tune q.npy --query-ids q.txt --qrels qrels.tsv --cosine c.npy --class-ids c.txt -o t.npy -q"

# From a corpus, queries and their grades to one tuned corpus for each setting.
Method = Callable[[np.ndarray, np.ndarray, np.ndarray], Iterator[np.ndarray]]


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def ndcg(corpus: np.ndarray, queries: np.ndarray, grades: np.ndarray) -> np.ndarray:
    first = torch.from_numpy(queries @ unit(corpus).T).topk(10).indices.numpy()
    ideals = np.sort(grades)[:, :-11:-1] @ DISCOUNTS
    return 100 * np.take_along_axis(grades, first, 1) @ DISCOUNTS / ideals


def save_job(folder: Path, queries: np.ndarray, documents: int, qrels: np.ndarray) -> None:
    """But for the corpus."""
    np.save(folder / "q.npy", queries)
    (folder / "q.txt").write_text("".join(f"q{at}\n" for at in range(len(queries))))
    (folder / "c.txt").write_text("".join(f"d{at}\n" for at in range(documents)))
    np.savetxt(folder / "qrels.tsv", qrels, "q%d\td%d\t%d")


def run_tune(folder: Path) -> float:
    """Returns the most memory that it took, in MB."""
    process = subprocess.Popen([sys.executable, "-m", "mep_cli", *TUNE.split()], cwd=folder)
    peak = 0
    while process.poll() is None:  # Its own count would start from that of this process.
        with contextlib.suppress(OSError, IndexError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = int(status.split("VmHWM:")[1].split()[0])
        time.sleep(0.02)
    assert not process.returncode
    return peak * 1024 / 1e6


def untuned(corpus: np.ndarray, queries: np.ndarray, grades: np.ndarray) -> Iterator[np.ndarray]:
    yield corpus


def by_mep(corpus: np.ndarray, queries: np.ndarray, grades: np.ndarray) -> Iterator[np.ndarray]:
    with tempfile.TemporaryDirectory() as name:
        folder, qrels = Path(name), np.column_stack([*np.nonzero(grades), grades[grades > 0]])
        save_job(folder, queries, len(corpus), qrels)
        np.save(folder / "c.npy", corpus)
        run_tune(folder)
        yield np.load(folder / "t.npy")


def nudged(
    corpus: np.ndarray,
    queries: np.ndarray,
    positives: list,
    gamma: float | None = None,
    **options: object,
) -> np.ndarray:
    """A fifth of the queries choose its gamma. With one that is given, it learns from all."""
    order = np.random.default_rng(0).permutation(len(queries))
    fifth = len(order) // 5
    train, held = (
        {"q_embs": queries[rows], "q_ans_indx": [positives[row] for row in rows]}
        for rows in ((order, order[:1]) if gamma else (order[fifth:], order[:fifth]))
    )
    with contextlib.redirect_stdout(io.StringIO()):
        return NUDGEN().finetune_embeddings(corpus, train, held, gamma=gamma, **options)


def nudged_apart(corpus: np.ndarray, queries: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Its quickest way: the documents that no query asks for are set apart, and searched once."""
    asked, places = np.unique(positives, return_inverse=True)
    options = {"nontrain_embeddings": np.delete(corpus, asked, 0), "val_batch_size": 2048}
    return nudged(corpus[asked], queries, places[:, None].tolist(), **options)


def by_nudge(corpus: np.ndarray, queries: np.ndarray, grades: np.ndarray) -> Iterator[np.ndarray]:
    positives = [np.flatnonzero(own).tolist() for own in grades]
    return (nudged(corpus, queries, positives, val_k=k) for k in (1, 10))


def by_any_gamma(
    corpus: np.ndarray, queries: np.ndarray, grades: np.ndarray
) -> Iterator[np.ndarray]:
    positives = [np.flatnonzero(own).tolist() for own in grades]
    gammas = 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4
    return (nudged(corpus, queries, positives, gamma) for gamma in gammas)


def by_softmax(corpus: np.ndarray, queries: np.ndarray, grades: np.ndarray) -> Iterator[np.ndarray]:
    """Gradient descent on all the documents or on the asked ones. They keep their lengths."""
    x, targets = torch.from_numpy(queries), torch.from_numpy(grades / grades.sum(1, keepdims=True))
    movable = 1, targets.any(0)[:, None]
    temperatures, rates = (0.01, 0.02, 0.05, 0.1, 0.2), (0.004, 0.015, 0.06, 0.25)
    for moves, temperature, rate in itertools.product(movable, temperatures, rates):
        weights = torch.from_numpy(corpus)
        for step in range(1, 33):
            errors = torch.softmax(x @ weights.T / temperature, 1) - targets
            weights = torch.nn.functional.normalize(weights - rate * moves * (errors.T @ x))
            if step in (4, 8, 16, 32):
                yield weights.numpy()


METHODS: dict[str, Method] = {
    "Untuned": untuned,
    "`mep tune`": by_mep,
    "NUDGE-N": by_nudge,
    "NUDGE-N, best on the test": by_any_gamma,
    "Softmax, best on the test": by_softmax,
}


def measure(path: Path) -> tuple[list[str], list[str]]:
    """A line for all the test queries, and one for those whose documents no other has asked for."""
    data = np.load(path)
    corpus, queries, (rows, columns, given) = (
        unit(data["corpus"]),
        unit(data["queries"]),
        data["qrels"].T,
    )
    grades = np.zeros((len(queries), len(corpus)), np.float32)
    grades[rows, columns] = given
    folds = np.random.default_rng(0).permutation(len(queries)) % 5
    tests = [data["is_tested"]] if data["is_tested"].any() else [folds == at for at in range(5)]
    is_new = np.concatenate([grades[test] @ grades[~test].sum(0) == 0 for test in tests])
    best = []
    for method in METHODS.values():
        by_setting = np.hstack(
            [
                [
                    ndcg(own, queries[test], grades[test])
                    for own in method(corpus, queries[~test], grades[~test])
                ]
                for test in tests
            ]
        )
        best.append(by_setting[np.nanargmax(by_setting.mean(axis=1))])
    changes = [(own - best[0])[is_new] for own in best[1:]] if is_new.any() else []
    return (
        [path.stem, *(f"{own.mean():.1f}" for own in best)],
        [
            path.stem,
            str(is_new.sum()),
            *(f"{c.mean():+.1f} ± {c.std() / len(c) ** 0.5:.1f}" for c in changes),
        ],
    )


def made_up(folder: Path, documents: int, count: int = 10_000) -> tuple[np.ndarray, np.ndarray]:
    """Documents lie around 1,000 topics. The queries of one share a slant, which can be learned."""
    random = np.random.default_rng(0)
    topics = random.standard_normal((1000, 384), np.float32)
    corpus = np.lib.format.open_memmap(folder / "c.npy", "w+", np.float32, (documents, 384))
    for part in np.array_split(corpus, documents // 10_000):
        own = random.standard_normal(part.shape, np.float32)
        part[:] = unit(topics[random.integers(len(topics), size=len(part))] + own)
    corpus.flush()
    asked = random.choice(documents, count // 2, replace=False)
    slants, which = (
        unit(random.standard_normal((len(asked), 384))),
        random.integers(len(asked), size=count),
    )
    noise = unit(random.standard_normal((count, 384)))
    queries = unit(corpus[asked[which]] + 2.5 * slants[which] + 2.5 * noise)
    save_job(folder, queries, documents, np.column_stack([range(count), asked[which], [1] * count]))
    return queries, asked[which]


def race(documents: int, repeats: int = 3) -> list[str]:
    """`mep` is a whole command. The others are calls, on arrays that are in memory."""
    with tempfile.TemporaryDirectory() as name:
        queries, positives = made_up(folder := Path(name), documents)
        corpus, peaks = np.load(folder / "c.npy"), []
        scores = np.empty((len(queries), 2000), np.float32)
        os.sync()
        rivals = [
            lambda: peaks.append(run_tune(folder)),
            lambda: [
                np.matmul(queries, part.T, out=scores)
                for part in np.split(corpus, documents // 2000)
            ],
            lambda: nudged_apart(corpus, queries, positives),
        ]
        if documents <= 100_000:  # At a million, it would hold three matrices of 8 GB.
            rivals.append(lambda: nudged(corpus, queries, positives[:, None].tolist()))
        times = np.empty((len(rivals), repeats))
        for turn, (at, rival) in itertools.product(range(repeats), enumerate(rivals)):
            start = time.perf_counter()
            rival()
            times[at, turn] = time.perf_counter() - start

    def ratio(theirs: np.ndarray) -> str:
        medians, each = np.median(times[0]) / np.median(theirs), times[0] / theirs
        return f"{medians:.2f} ({each.min():.2f} to {each.max():.2f})"

    ratios = [*map(ratio, times[1:]), "Not run"][:3]
    return [f"{documents:,}", f"{np.median(times[0]):.1f}", f"{max(peaks):.0f}", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if options.folder:
        paths = (
            options.folder / f"{name}.npz" for name in ("scifact", "nfcorpus", "cranfield", "xquad")
        )
        lines, of_new = zip(*(measure(path) for path in paths if path.exists()), strict=True)
        print_table(["Set", *METHODS], lines)
        print_table(["Set", "Queries", *list(METHODS)[1:]], (line for line in of_new if line[2:]))
    if options.speed:
        rivals = "Ratio to the product", "To NUDGE-N, set apart", "To plain NUDGE-N"
        print_table(["Documents", "Seconds", "Peak MB", *rivals], map(race, [100_000, 1_000_000]))


if __name__ == "__main__":
    main()
