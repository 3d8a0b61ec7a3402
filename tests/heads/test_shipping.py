"""Wrong labels, held-out keys, weights, abstaining and tags."""

import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import average_precision_score, f1_score
from sklearn.metrics.pairwise import cosine_similarity
from support.files import save_table
from support.heads import clusters, load_head, scores_of

from mep_cli.sklearn import MEPClassifier

FIT = "fit a.npz:x --labels :y -o h.safetensors"


def column(path, name):
    return np.array(pq.read_table(path)[name].to_pylist(), float)


def test_rows_finds_wrong_labels_that_the_head_itself_has_learned(mep):
    x, y = clusters(300, 5, 400, noise=3)
    is_wrong = np.arange(300) % 15 == 0
    np.savez("a", x=x, y=(y + is_wrong) % 5)
    mep(f"{FIT} --penalty 0.01")
    plain = Path("h.safetensors").read_bytes()
    report = mep(f"{FIT} --penalty 0.01 --rows r.parquet --json").json
    assert Path("h.safetensors").read_bytes() == plain
    assert (scores_of(x, *load_head("h.safetensors")).argmax(1) != y)[is_wrong].all()
    gaps = column("r.parquet", "gap")
    assert average_precision_score(is_wrong, -gaps) > 0.95
    assert np.mean(column("r.parquet", "rival")[is_wrong] == y[is_wrong]) > 0.9
    assert [low["row"] for low in report["worst"]] == np.argsort(gaps)[:10].tolist()
    model = MEPClassifier(0.01, held_out_gaps=True).fit(x, (y + is_wrong) % 5)
    np.testing.assert_allclose(model.held_out_gaps_, gaps, atol=1e-5)


@pytest.mark.parametrize("scale", [1, 20])
def test_cosines_with_a_head_do_not_take_its_temperature(scale, mep):
    x, y = clusters(200, noise=2)
    np.savez("a", x=x, y=y)
    assert abs(mep(f"{FIT} --json").json["temperature"] - 1) > 0.1
    mep("predict a.npz:x --cosine h.safetensors -o p.parquet" + f" --scale {scale}" * (scale > 1))
    odds = np.exp(scale * cosine_similarity(x, load_head("h.safetensors")[0]))
    wanted = odds.max(1) / odds.sum(1)
    np.testing.assert_allclose(column("p.parquet", "probability"), wanted, rtol=1e-4)


@pytest.mark.parametrize("keys", ["", "--split-by :key"])
def test_no_row_is_judged_by_a_head_that_saw_a_copy(keys, mep):
    """The labels are noise, which a head can only learn by heart. Copies differ in a label."""
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.normal(size=(100, 300)), (3, 1)), np.tile(rng.integers(4, size=100), 3)
    np.savez(
        "a", x=x, y=np.column_stack([y, np.where(np.arange(300) < 100, 4, -1)]), key=np.arange(300)
    )
    mep(f"{FIT} {keys} --penalty 0.1 --rows r.parquet")
    assert np.mean(column("r.parquet", "gap") > 0) < 0.4


def test_rows_is_the_table_of_stats_for_files_pipes_and_datasets(mep, piped):
    x, y = clusters(60)
    names = [None if at == 3 else "abcd"[label] for at, label in enumerate(y)]
    columns = {"text": [f"t{at}" for at in range(60)], "x": list(x), "y": names}
    Path("shards").mkdir()
    for name, rows in (("a", slice(60)), ("shards/0", slice(25)), ("shards/1", slice(25, 60))):
        save_table(f"{name}.parquet", **{key: own[rows] for key, own in columns.items()})
    tables = {}
    for given in ("a.parquet", "shards"):
        mep(f"fit {given}:x --labels :y -o h.safetensors --rows r.parquet")
        mep(f"stats {given}:x --labels :y --dot h.safetensors --rows s.parquet")
        ours, theirs = tables[given], _ = pq.read_table("r.parquet"), pq.read_table("s.parquet")
        assert ours.drop(["gap", "rival"]) == theirs.drop(["gap", "rival"])
        assert ours.schema == theirs.schema and ours["gap"].null_count == 1
    stream, whole = io.BytesIO(), pq.read_table("a.parquet")
    with pa.ipc.new_stream(stream, whole.schema) as writer:
        writer.write_table(whole, max_chunksize=7)
    out = piped("fit :x --labels :y -o h.safetensors --rows - --json", stream.getvalue())
    gaps = [
        each["gap"].to_pylist() for each in (*tables.values(), pa.ipc.open_stream(out).read_all())
    ]
    assert gaps[0] == gaps[1] == gaps[2]


@pytest.mark.parametrize("largest", [20, 800])
def test_rows_of_one_key_are_held_out_together(largest, mep):
    """Each subject has a look and a label of its own, and the two are unrelated."""
    rng = np.random.default_rng(0)
    keys = np.arange(41).repeat([largest] + [20] * 40)
    x = rng.normal(size=(41, 64))[keys] + rng.normal(size=(len(keys), 64)) / 4
    np.savez("a", x=x, y=keys % 2, key=np.char.add("s", keys.astype(str)))
    assert mep(f"{FIT} --json").json["held_out_accuracy"] > 0.99
    report = mep(f"{FIT} --split-by :key --rows r.parquet --json").json
    assert not report["answered"] and np.mean(column("r.parquet", "gap")[largest:] > 0) < 0.7
    model = MEPClassifier().fit(x, keys % 2, groups=keys)
    assert max(report["held_out_accuracy"], model.held_out_accuracy_) < 0.8


def test_a_weight_is_a_count_of_copies(mep):
    x, y = clusters(80)
    counts = np.arange(80) % 4
    x[0], y[0] = np.nan, 77  # Neither counts, since its weight is 0.
    np.savez("a", x=x, y=y, w=counts)
    assert mep(f"{FIT} --weights :w --balanced --json").json["rows_skipped"] == 20
    weighted = load_head("h.safetensors")
    np.savez("a", x=x.repeat(counts, axis=0), y=y.repeat(counts))
    mep(f"{FIT} --balanced")
    np.testing.assert_allclose(weighted[0], load_head("h.safetensors")[0], atol=1e-4)
    assert weighted[2]["classes"] == [0, 1, 2, 3]


@pytest.mark.parametrize("has_keys", [False, True])
@pytest.mark.parametrize("splits", [8, pytest.param(100, marks=pytest.mark.slow)])
def test_the_cuts_hold_on_fresh_rows(splits, has_keys, mep):
    """A cut may fail one time in 20. With keys, a subject's rows are alike and err together."""
    misses, answered, rejected = [], [], []
    for seed in range(splits):
        x, y = clusters(12_000, 5, 8, noise=1.1, seed=seed)
        keys = np.arange(300).repeat(5) if has_keys else np.arange(1500)
        blur = np.random.default_rng(seed).normal(size=(1500, 8)) / 100
        np.savez("a", x=np.float32(x[keys] + blur), y=y[keys], key=keys)
        np.save("fresh", x[2000:])
        mep(FIT + " --split-by :key" * has_keys)
        predict = "predict fresh.npy --dot h.safetensors -o p.parquet --json"
        rejected.append(1 - mep(f"{predict} --unknown 0.1").json["rows_answered"] / 10_000)
        if (outcome := mep(f"{predict} --accuracy 0.92", status=None)).status:
            assert "Lower --accuracy" in outcome.err
            continue
        given = column("p.parquet", "prediction")
        misses.append(np.mean((given == y[2000:])[given == given]) < 0.92)
        answered.append(np.mean(given == given))
        assert outcome.json["rows_answered"] == np.sum(given == given)
    assert sum(misses) <= 1 + splits // 20 and len(misses) > splits / 2 and np.mean(answered) > 0.4
    assert np.mean(rejected) == pytest.approx(0.1, abs=0.02)


def test_accuracy_allows_for_classes_that_the_head_has_never_seen(mep):
    rng = np.random.default_rng(0)
    y = rng.zipf(1.5, 11_000) % 3000
    x = np.float32(rng.normal(size=(3000, 32))[y] + rng.normal(size=(len(y), 32)) / 4)
    np.savez("a", x=x[:1000], y=y[:1000], fresh=x[1000:])
    mep(FIT)
    mep("predict a.npz:fresh --dot h.safetensors --accuracy 0.98 -o p.parquet")
    given = column("p.parquet", "prediction")
    assert np.mean(np.isin(y[1000:], y[:1000])) < 0.95
    assert np.mean((given == y[1000:])[given == given]) >= 0.98


def test_two_keys_show_no_accuracy(mep):
    x, y = clusters(900, noise=0.2)
    np.savez("a", x=x, y=y, key=np.arange(900) % 2)
    assert mep(f"{FIT} --json").json["answered"]
    assert not mep(f"{FIT} --split-by :key --json").json["answered"]


def test_unknown_catches_rows_of_no_class(mep):
    x, y = clusters(1000, 25, 64, noise=0.7)
    np.savez("a", x=x[y < 20], y=y[y < 20], other=x[y >= 20])
    mep(f"{FIT} --margin 7")
    mep("predict a.npz:other --dot h.safetensors --unknown 0.05 --top 2 -o p.parquet")
    answers = pq.read_table("p.parquet")
    assert answers["prediction"].null_count > 180 and not answers["probability"].null_count
    best = scores_of(x[y >= 20], *load_head("h.safetensors")).max(axis=1)
    assert answers.column_names[-1] == "score"
    np.testing.assert_allclose(answers["score"], best, atol=1e-4)


@pytest.mark.parametrize("shape", [(60, 64), (20, 3, 64)])
def test_the_lists_of_answered_rows_stay_beside_those_that_are_null(mep, shape):
    x, y = clusters(1000, 25, 64, noise=0.7)
    np.savez("a", x=x[y < 15], y=y[y < 15], new=x[:60].reshape(shape))
    mep(FIT)
    predict = "predict a.npz:new --dot h.safetensors --top 2"
    mep(f"{predict} -o all.parquet")
    mep(f"{predict} --unknown 0.2 -o some.parquet")
    every, some = (pq.read_table(f"{name}.parquet")["prediction"] for name in ("all", "some"))
    if len(shape) == 3:
        every, some = pc.list_flatten(every), pc.list_flatten(some)
    assert 10 < some.null_count < 50
    assert some.drop_null().to_pylist() == every.filter(some.is_valid()).to_pylist()
    assert not pa.types.is_fixed_size_list(some.type)  # pyarrow 24 could not read it.


def tagged(rows, seed=0):
    """One tag is on nearly every row, and one on a single row."""
    rng = np.random.default_rng(seed)
    tags = rng.random((rows, 6)) < [0.97, 0.3, 0.2, 0.1, 0.1, 0]
    tags[0, 5], tags[1:4] = True, False
    return np.float32(tags @ np.eye(6, 24) + rng.normal(size=(rows, 24)) / 4), tags


@pytest.mark.parametrize(("rows", "least"), [(50, 0.85), (2000, 0.95)])
def test_tags(rows, least, mep, kernel):
    (x, tags), (fresh, truth) = tagged(rows if kernel == "native" else 50), tagged(3000, 1)
    np.savez("a", x=x, m=tags, fresh=fresh)
    report = mep(
        f"fit a.npz:x --mask :m --tags --margin 3 --kernel {kernel} -o h.safetensors --json"
    ).json
    head = load_head("h.safetensors")
    f1 = f1_score(truth, scores_of(fresh, *head) > 0, average="micro")
    assert f1 > (least if kernel == "native" else 0.85) and report["rows_skipped"] == 0
    assert report["held_out_micro_f1"] == pytest.approx(f1, abs=0.08) and head[2]["head"] == 2


def test_the_estimator_has_the_same_tags_and_calibrates_them(mep):
    (x, tags), (fresh, truth) = tagged(2000), tagged(20_000, 1)
    np.savez("a", x=x, m=tags)
    mep("fit a.npz:x --mask :m --tags -o h.safetensors")
    model = MEPClassifier().fit(x, tags)
    np.testing.assert_array_equal(model.coef_, load_head("h.safetensors")[0])
    chances = model.predict_proba(fresh)
    for low in (0, 0.1, 0.4, 0.7):
        near = (chances > low) & (chances <= low + 0.3)
        assert truth[near].mean() == pytest.approx(chances[near].mean(), abs=0.07)
