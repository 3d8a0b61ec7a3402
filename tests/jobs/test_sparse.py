"""`--sparse` on stored scores."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cases import expected, hard_rows
from support.files import json_lines, save_table
from support.oracles import DTYPES, assert_same_bits, sparse_rows

from mep_cli import MepError, project_batch

LIMITS = {"": {}, "--norm l1": {"norm": "l1"}, "--bounds -0.5 2": {"bounds": (-0.5, 2)}}
LIMITS["--move positives"] = {"move": "positives"}


@pytest.mark.parametrize("options", LIMITS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [6, 2003])
@pytest.mark.slow(dtype="float16 bfloat16 float64")
def test_holds_the_dense_targets_of_the_right_entries(mep, n, dtype, options):
    scores, mask = hard_rows(n, dtype)
    where = np.random.default_rng(0).random(scores.shape) < 0.9
    where &= ~mask | (mask.cumsum(axis=1) < 8)
    np.savez("in.npz", x=scores, m=mask, w=where)
    job = f"--mask in.npz:m --where in.npz:w --margin 0.3 --sparse 8 {options}"
    summary = mep(f"project in.npz:x {job} --json").json
    targets = expected(scores, mask, where=where, **LIMITS[options])
    ids, values, truncated = sparse_rows(scores, targets, mask, where, 8)
    found = np.load("in.mep.npz")
    assert sorted(found) == ["m", "target", "target_ids", "w"]
    np.testing.assert_array_equal(found["target_ids"], ids)
    assert_same_bits(found["target"].view(dtype), values)
    assert summary["rows_truncated"] == sum(truncated)
    mep(f"verify in.mep.npz --scores in.npz:x {job}")


@pytest.fixture
def written(mep):
    np.save("s.npy", np.float32([[2, 3, 0, 1, 1, 1]]))
    np.save("y.npy", [0])
    mep("project s.npy --labels y.npy --margin 1 --sparse 4")
    return dict(np.load("s.mep.npz"))


def test_is_valid_input_for_ids(mep, written):
    assert written["target"].tolist() == [[3, 2, 1, 1]]
    assert written["target_ids"].tolist() == [[0, 1, 3, 4]]
    given = "s.mep.npz:target --ids :target_ids --labels y.npy --margin 1"
    mep(f"verify {given}")
    assert mep(f"project {given} -o again.npz --json").json["rows_moved"] == 0
    mep("verify s.mep.npz --sparse 4 --labels y.npy --margin 1")
    mep("verify s.mep.npz --sparse 4 --labels y.npy --margin 1.5", status=1)


@pytest.mark.parametrize(
    ("target", "ids"),
    [
        ([3, 2, 1, 1], [0, 1, 3, 5]),  # Not the earlier of equals.
        ([3, 2, 1, 1], [0, 1, 4, 3]),
        ([3, 2, 1, 0], [0, 1, 3, 2]),  # Not the highest.
        ([3, 2, 1, 1], [0, 1, 3, 3]),
        ([3, 2, 1, 1], [0, 1, 3, 6]),
        ([2, 3, 1, 1], [1, 0, 3, 4]),
        ([2, 1, 1, 1], [1, 3, 4, 5]),  # No positive.
        ([3, 2, 1, -np.inf], [0, 1, 3, -1]),
        ([3.5, 2.5, 1, 1], [0, 1, 3, 4]),
        ([3, 2, 1, 0.5], [0, 1, 3, 4]),
    ],
)
def test_verify_finds_each_kind_of_wrong_row(mep, written, target, ids):
    np.savez("t.npz", target=np.float32([target]), target_ids=[ids])
    mep("verify t.npz --scores s.npy --sparse 4 --labels y.npy --margin 1", status=1)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "safetensors"])
def test_ragged_null_and_invalid_rows(mep, suffix):
    rows = [[2, 3, 0, 1], [5, 1], None, [0, np.nan, 1, 2], [1, 3, 2, 0]]
    save_table("s.parquet", x=pa.array(rows, pa.list_(pa.float64())), y=[0, 0, 0, 0, -1])
    job = "--labels s.parquet:y --margin 1 --sparse 3 --on-invalid keep"
    mep(f"project s.parquet:x {job} -o t.{suffix}")
    mep(f"verify t.{suffix} --scores s.parquet:x {job}")
    if suffix == "parquet":
        found = pq.read_table("t.parquet").to_pydict()
        assert list(found) == ["y", "target", "target_ids"]
        assert found["target_ids"] == [[0, 1, 3], [0, 1, -1], [-1] * 3, [0, 1, 3], [1, 2, 0]]
        assert json.dumps(found["target"][1::2]) == "[[5.0, 1.0, -Infinity], [0.0, NaN, 2.0]]"


def test_a_name_keeps_the_scores(mep):
    save_table("s.parquet", x=[[2.0, 3, 0]], y=[0])
    mep("project s.parquet --labels :y --margin 1 --sparse 2 -o t.jsonl:z")
    assert json_lines("t.jsonl") == [{"x": [2, 3, 0], "y": 0, "z": [3, 2], "z_ids": [0, 1]}]
    mep("project s.parquet --labels :y --margin 1 --sparse 2 -o t.parquet:z")
    mep("verify t.parquet --labels :y --scores :x")
    mep("verify t.parquet --labels :y")


def test_one_flat_row_and_a_folder_of_npy(mep, tmp_path):
    (tmp_path / "in").mkdir()
    np.save("in/a.npy", [2.0, 3, 0])
    job = "--positive-columns 0 --margin 1 --sparse 2"
    mep(f"project in {job} -o out")
    assert np.load("out/a.npz")["target"].tolist() == [3, 2]
    mep(f"verify out --scores in {job}")


def test_refusals(sample, refused):
    job = "project s.npy --margin 1 --sparse 2"
    refused(f"{job} --top 2", "row 0 has 2 positives", "--sparse 2")
    refused(f"{job} --top 1 -o t.npy", "holds one array", ".npz")
    refused(f"{job} --top 1 --levels", "cannot go with --levels")
    refused(f"{job} --top 1 --ids m.npy", "cannot go with --ids")
    refused("verify s.npy --top 1 --margin 1 --sparse 2", "target_ids")


def test_project_batch():
    batch, options = {"x": [[2.0, 3, 0, 3]], "y": [0]}, {"labels": "y", "margin": 2}
    with pytest.warns(UserWarning, match="left out"):
        found = project_batch(batch, "x", sparse=2, **options)
    assert found == {"y": [0], "target": [[4, 2]], "target_ids": [[0, 1]]}
    with pytest.raises(MepError, match="2 or more"):
        project_batch(batch, "x", sparse=1, **options)


@pytest.mark.parametrize("options", LIMITS)
@pytest.mark.parametrize("n", [6, 2003])
def test_negatives_gives_each_row_the_sparse_targets_of_its_own_size(mep, n, options):
    scores, mask = hard_rows(n, np.dtype(np.float32))
    where = np.random.default_rng(0).random(scores.shape) < 0.9
    np.savez("in.npz", x=scores, m=mask, w=where)
    job = f"--mask in.npz:m --where in.npz:w --margin 0.3 {options}"
    summary = mep(f"project in.npz:x {job} --negatives 3 --json").json
    targets, truncated = expected(scores, mask, where=where, **LIMITS[options]), 0
    for at, line in enumerate(pq.read_table("in.mep.parquet").to_pylist()):
        own = (each[at : at + 1] for each in (scores, targets, mask, where))
        positives = (mask & where)[at].sum()
        assert line["target_positives"] == positives
        ids, values, is_truncated = sparse_rows(*own, positives + 3)
        assert line["target_ids"] == list(ids[0])
        assert_same_bits(np.float32(line["target"]), values[0])
        truncated += sum(is_truncated)
    assert summary["rows_truncated"] == truncated
    mep(f"verify in.mep.parquet --scores in.npz:x {job}")


@pytest.mark.parametrize(
    ("target", "ids", "positives"),
    [
        ([3, 2, 1], [0, 1, 3], 2),
        ([3, 2], [0, 1], 1),
        ([3, 2, 1, 1], [0, 1, 3, 4], 1),
        ([3, 2, 1, -np.inf], [0, 1, 3, -1], 1),
        ([3, 2, 1], [0, 1, 4], 1),
    ],
)
def test_verify_finds_wrong_rows_of_negatives(mep, target, ids, positives):
    save_table("s.parquet", x=[[2.0, 3, 0, 1, 1], [9, 9, 9, 0, 1]], y=[[0], [0, 1, 2]])
    job = "verify t.parquet --scores s.parquet:x --labels :y --margin 1 --negatives 2"
    for status, own in enumerate([([3, 2, 1], [0, 1, 3], 1), (target, ids, positives)]):
        rows = zip(own, ([9.0, 9, 9, 1, 0], [0, 1, 2, 4, 3], 3), strict=True)
        save_table(
            "t.parquet",
            **dict(zip(("target", "target_ids", "target_positives"), rows, strict=True)),
        )
        mep(job, status)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_negatives_of_ragged_null_and_invalid_rows(mep, suffix):
    rows = [[2, 3, 0, 1], [5, 1], None, [0, np.nan, 1, 2], [1, 3, 2, 0]]
    labels = [[0, 2], [0], [0], [0], []]
    save_table("s.parquet", x=pa.array(rows, pa.list_(pa.float64())), y=labels)
    job = "--labels s.parquet:y --margin 1 --negatives 2 --on-invalid keep"
    mep(f"project s.parquet:x {job} -o t.{suffix}")
    mep(f"verify t.{suffix} --scores s.parquet:x {job}")
    if suffix == "parquet":
        found = pq.read_table("t.parquet")["target_ids"].to_pylist()
        assert found == [[0, 2, 1, 3], [0, 1, -1], [-1, -1], [0, 1, 3], [1, 2]]
        mep("verify t.parquet --labels :y --on-invalid keep")


def test_negatives_from_embeddings_in_a_folder(mep, tmp_path):
    random = np.random.default_rng(0)
    queries, corpus = (np.float32(random.normal(size=(rows, 8))) for rows in (40, 20_000))
    labels = np.where(random.random((40, 5)) < 0.5, np.arange(200).reshape(40, 5), -1)
    for name, array in (("in/a", queries), ("y/a", labels), ("c", corpus)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(name, array)
    job = "--dot c.npy --labels y --margin 1"
    mep(f"project in {job} --negatives 4 -o out")
    mep(f"verify out --scores in {job}")
    found = pq.read_table("out/a.parquet")["target_ids"].to_pylist()
    for ids, own, scores in zip(found, labels, queries @ corpus.T, strict=True):
        negatives = np.argsort(-scores)[~np.isin(np.argsort(-scores), own)]
        assert ids == [*own[own >= 0], *negatives[:4]]


def test_negatives_of_a_flat_row_and_in_python(mep, refused):
    np.save("s.npy", [2.0, 3, 0, 1])
    job = "project s.npy --positive-columns 0 --margin 1 --negatives 1"
    mep(f"{job} -o t.jsonl")
    assert json_lines("t.jsonl") == [
        {"target": [3, 2], "target_ids": [0, 1], "target_positives": 1}
    ]
    mep("verify t.jsonl --scores s.npy --positive-columns 0 --margin 1 --negatives 1")
    refused(f"{job} -o t.npz", "differ in length", "--sparse")
    refused(f"{job} --sparse 2", "cannot go with")
    batch = {"x": [[2.0, 3, 0], [5, 4, 0]], "y": [[0], [0, 1]]}
    found = project_batch(batch, "x", labels="y", margin=1, negatives=1, output="t")
    assert (found["t"], found["t_positives"]) == ([[3, 2], [5, 4, 0]], [1, 2])
