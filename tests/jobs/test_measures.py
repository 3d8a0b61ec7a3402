"""The measures of `stats`, against scikit-learn and trec_eval."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file
from sklearn import metrics
from support.files import save_table

NAMES = {f"recall_at_{k}": f"recall_{k}" for k in (1, 5, 10)} | {"ndcg_at_10": "ndcg_cut_10"}


def by_trec_eval(run, qrels, least=1):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    wanted = {"recall.1,5,10", "ndcg_cut.10", "recip_rank"}
    found = pytrec_eval.RelevanceEvaluator(qrels, wanted, least).evaluate(run).values()
    means = {ours: np.mean([each[theirs] for each in found]) for ours, theirs in NAMES.items()}
    ranks = np.array([each["recip_rank"] for each in found])
    return means | {"mrr_at_10": np.mean(ranks * (ranks > 0.099))}


def check(report, wanted):
    assert {key: report[key] for key in wanted} == pytest.approx(wanted, abs=1e-9)


def save_qrels(qrels):
    lines = (f"{q} 0 {d} {grade}\n" for q, own in qrels.items() for d, grade in own.items())
    Path("qrels.txt").write_text("".join(lines))


@pytest.mark.parametrize("least", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_a_run_with_ties_grades_and_missing_positives(seed, least, mep):
    rng = np.random.default_rng(seed)

    def some(most, values):
        ids = rng.permutation(40)[: rng.integers(1, most)]
        return {f"d{id_}": int(rng.choice(values)) for id_ in ids}

    run = {f"q{q}": some(30, range(6)) for q in range(60)}
    qrels = {f"q{q}": some(16 if q % 3 else 3, [-1, 0, 0, 1, 2, 3]) for q in range(5, 70)}
    lines = (f"{q} Q0 {d} 0 {s}.5 x\n" for q, own in run.items() for d, s in own.items())
    Path("run.txt").write_text("".join(lines))
    save_qrels(qrels)
    report = mep(f"stats run.txt --qrels qrels.txt --min-grade {least} --json").json
    check(report, by_trec_eval(run, qrels, least))
    assert "macro_f1" not in report


@pytest.mark.parametrize("documents", [50, 7000])
def test_a_corpus_with_copies(documents, mep):
    """In sixty-fourths, so that the scores are exact. Copies tie, and the later id wins."""
    rng = np.random.default_rng(0)
    h, w = (np.float32(rng.integers(-64, 65, (n, 8)) / 64) for n in (40, documents // 25))
    w = w[rng.integers(len(w), size=documents)]
    scores = h @ w.T
    near = np.argsort(-scores)[:, :40]
    qrels = {
        f"q{q}": {str(d): int(rng.integers(3)) for d in rng.choice(own, 9)} | {"gone": 1}
        for q, own in enumerate(near)
    }
    save_qrels(qrels)
    np.savez("in", h=h, q=list(qrels))
    np.savez("corpus", w=w, id=np.arange(documents))
    job = "in.npz:h --query-ids :q --dot corpus.npz:w --class-ids corpus.npz:id --qrels qrels.txt"
    run = {
        f"q{q}": dict(zip(map(str, range(documents)), own, strict=True))
        for q, own in enumerate(scores.tolist())
    }
    check(mep(f"stats {job} --json").json, by_trec_eval(run, qrels))


@pytest.mark.parametrize(
    "marks", ["--labels y.npy", "--mask m.npy", "--labels y.npy --lower-is-better"]
)
def test_several_labels_a_row(marks, mep, refused):
    rng = np.random.default_rng(0)
    scores, y = np.float32(rng.integers(8, size=(200, 30))), rng.integers(-1, 30, (200, 14))
    y[::2, 1:] = -1
    np.save("s", -scores if "lower" in marks else scores)
    np.save("y", y)
    np.save("m", (y[..., None] == np.arange(30)).any(axis=1))
    ids = [f"{99 - at}" for at in range(30)]  # So that the first position wins a tie.
    run = {str(q): dict(zip(ids, own, strict=True)) for q, own in enumerate(scores.tolist())}
    qrels = {
        str(q): {ids[at]: 1 for at in own if at >= 0} for q, own in enumerate(y) if own.max() >= 0
    }
    report = mep(f"stats s.npy {marks} --json").json
    check(report, by_trec_eval(run, qrels))
    assert "macro_f1" not in report
    refused(f"stats s.npy {marks} --classes c.csv", "one label a row")


def check_table(table, truth, predicted, labels=None):
    figures = metrics.precision_recall_fscore_support(
        truth, predicted, labels=labels, average=None, zero_division=np.nan
    )
    for name, wanted in zip(("precision", "recall", "f1", "rows"), figures, strict=True):
        np.testing.assert_allclose(np.array(table[name], float), wanted)


@pytest.mark.parametrize("classes", [12, 7000])
def test_classes_with_ties_and_unseen_labels_in_shards(classes, mep):
    rng = np.random.default_rng(0)
    h, w = (np.float32(rng.integers(-2, 3, (n, 7))) for n in (300, classes))
    names = np.array([f"c{at}" for at in range(classes)])
    notes = {"mep.head": "1", "mep.classes": str(names.tolist()).replace("'", '"')}
    save_file({"weight": w, "bias": np.zeros(classes, "f4")}, "head.safetensors", notes)
    predicted = names[(h @ w.T).argmax(axis=1)]
    near = names[np.argsort(-h @ w.T)[np.arange(300), rng.integers(3, size=300)]]
    truth = np.where(rng.random(300) < 0.1, rng.choice(["new", "newer"], 300), near)
    Path("test").mkdir()
    for at in (0, 150):
        save_table(f"test/{at}.parquet", x=[*h[at:][:150], h[0]], y=[*truth[at:][:150], None])
    report = mep("stats test:x --labels :y --dot head.safetensors --classes c.parquet --json").json
    macro_f1 = metrics.f1_score(truth, predicted, average="macro")
    check(report, {"recall_at_1": np.mean(truth == predicted), "macro_f1": macro_f1})
    table = pq.read_table("c.parquet").to_pydict()
    assert sorted(table["class"]) == sorted([*names, "new", "newer"])
    check_table(table, truth, predicted, table["class"])
    for label, other in zip(table["class"], table["taken_for"], strict=True):
        wrong = predicted[(truth == label) & (predicted != label)].tolist()
        assert wrong.count(other) == max(map(wrong.count, wrong)) if wrong else other is None


@pytest.mark.parametrize("tags", [9, 7000])
def test_tags(tags, mep):
    rng = np.random.default_rng(0)
    h, w = (np.float32(rng.integers(-4, 5, (n, 8))) for n in (200, tags))
    bias = np.full(tags, -round(np.quantile(h @ w.T, 1 - 2 / tags)), "f4")
    notes = {"mep.head": "2", "mep.classes": str(list(range(tags))), "mep.tag_odds": "-1"}
    save_file({"weight": w, "bias": bias}, "head.safetensors", notes)
    scores = h @ w.T + bias
    truth = np.column_stack([scores + rng.integers(-3, 4, scores.shape) > 0, rng.random(200) < 0.1])
    predicted = np.column_stack([scores > 0, np.zeros(200, bool)])
    save_table("a.parquet", x=list(h), y=[np.flatnonzero(row) for row in truth])
    job = "a.parquet:x --dot head.safetensors"
    report = mep(f"stats {job} --labels :y --classes c.parquet --json").json
    f1 = {
        f"{how}_f1": metrics.f1_score(truth, predicted, average=how, zero_division=0)
        for how in ("micro", "macro")
    }
    check(report, f1 | {"sets_right": metrics.accuracy_score(truth, predicted)})
    check_table(pq.read_table("c.parquet").to_pydict(), truth, predicted)

    mep(f"predict {job} -o p.parquet")
    answers = pq.read_table("p.parquet").to_pylist()
    for answer, own in zip(answers, scores, strict=True):
        assert answer["prediction"] == np.argsort(-own, kind="stable")[: (own > 0).sum()].tolist()
        assert answer["probability"] == pytest.approx(
            1 / (1 + np.exp(1 - own[answer["prediction"]]))
        )
        assert (answer["gap"], answer["score"]) == (np.abs(own).min(), own.max())
