"""Qrels, TREC runs, and class matrices that are taken a tile at a time."""

import gzip
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from support.files import WRITERS
from support.jobs import load, save
from support.processes import shell

from mep_cli import MepError, project_batch
from mep_cli.products import shortlist

ROWS, CLASSES, WIDTH = 30, 20_000, 8
RUN = "q1 Q0 7 0 3.5 x\nq1 Q0 8 1 3.25 x\nq1 Q0 d9 2 0.0 x\nq2 Q0 7 0 1.0 x\nq2 Q0 8 1 0.5 x\n"


@pytest.fixture
def corpus(mep):
    """In sixty-fourths, so that the scores are exact in any order. Many of them tie."""
    rng = np.random.default_rng(0)
    h, w = (np.float32(rng.integers(-64, 65, (n, WIDTH)) / 64) for n in (ROWS, CLASSES))
    h[3] = 0  # All of its scores tie.
    y = np.stack([rng.integers(-1, CLASSES, ROWS), (h @ w.T).argmax(axis=1)], axis=1)
    y[::2, 0] = -1
    b, groups = np.float32(rng.integers(-8, 9, CLASSES) / 64), rng.integers(-1, 4000, CLASSES)
    arrays = {"h": h, "w": w, "b": b, "y": y, "s": h @ w.T + b, "m": rng.random(ROWS) * 9}
    arrays |= {"g": groups[:ROWS], "cg": groups, "live": rng.random((1, CLASSES)) < 0.8}
    for name, array in arrays.items():
        np.save(name, array)
    return arrays


@pytest.fixture
def on_disk(monkeypatch):
    for module in ("plan.stacking", "products.matrix"):
        monkeypatch.setattr(f"mep_cli.{module}.MOST_HELD", 0)


@pytest.fixture
def settled(monkeypatch):
    """For each shortlist that is made, whether it sufficed."""
    flags, suffices = [], shortlist.Shortlist.suffices

    def noting(*arguments):
        flags.extend(found := suffices(*arguments))
        return found

    monkeypatch.setattr(shortlist.Shortlist, "suffices", noting)
    return flags


@pytest.fixture(params=["in NumPy", "on a device"])
def device(request, pytestconfig, monkeypatch):
    """Where shortlists are made. Without an accelerator, JAX's CPU stands in for one."""
    if request.param == "in NumPy":
        monkeypatch.setattr(shortlist, "_LEAST_ROWS", 1)  # Each core gets some of the rows.
        return "--device cpu"
    monkeypatch.setattr("mep_cli.engine.choice.Products.is_cpu", False)
    monkeypatch.setattr("mep_cli.products.on_device._SEARCHED_BYTES", 13 * 4 * CLASSES)
    return f"--device {pytestconfig.getoption('--device')}"


def contents(path):
    return {name: array.tobytes() for name, array in np.load(path).items()}


@pytest.mark.parametrize(
    ("marks", "how"),
    [
        ("--labels y.npy", "--margin 0.3 --sparse 8"),
        ("--labels y.npy", "--margin 300 --levels"),
        ("--labels y.npy --row-margins m.npy --where live.npy", "--sparse 8"),
        ("--labels y.npy --lower-is-better", "--margin 1 --sparse 8 --dtype bfloat16"),
        ("--labels y.npy --bounds -3 2", "--margin 1 --sparse 8 --move negatives"),
        ("--top 3", "--margin 1 --sparse 8 --norm l1"),
        ("--groups g.npy --column-groups cg.npy", "--margin 1 --sparse 30"),
    ],
)
def test_shortlists_give_what_whole_rows_give(marks, how, device, mep, corpus, on_disk, settled):
    given = "h.npy --dot w.npy --bias b.npy"
    ours = mep(f"project {given} {marks} {how} {device} -o a.npz --json").json
    theirs = mep(f"project s.npy {marks} {how} --device cpu -o b.npz --json").json
    assert any(settled) and contents("a.npz") == contents("b.npz")
    assert all(ours[key] == theirs[key] for key in ours if key.startswith(("rows", "classes")))
    mep(f"verify a.npz --scores {given} {marks} {how}")
    assert mep(f"stats {given} {marks} --json").json == mep(f"stats s.npy {marks} --json").json


def test_verify_finds_what_is_wrong_in_a_shortlist(mep, corpus):
    job = "h.npy --dot w.npy --labels y.npy --margin 0.3 --sparse 8"
    mep(f"project {job} -o t.npz")
    right = dict(np.load("t.npz"))
    lowest = (corpus["h"] @ corpus["w"].T).argmin(axis=1)
    for name, wrong in [("target_ids", lowest), ("target_ids", CLASSES), ("target", -9)]:
        changed = right[name].copy()
        changed[:, -1] = wrong
        np.savez("bad", **right | {name: changed})
        report = mep(f"verify bad.npz --scores {job} --json", status=1).json
        assert report["rows_violating"] + report["rows_not_optimal"] >= ROWS - 1


def test_none_is_its_own_positive_in_a_shortlist(device, mep, corpus, monkeypatch, settled):
    np.save("w", corpus["w"][:1500])
    np.save("g", corpus["cg"][:1500] // 8)
    job = f"project w.npy --dot w.npy --groups g.npy --margin 0.1 --sparse 16 {device}"
    mep(f"{job} -o whole.npz")
    monkeypatch.setattr(shortlist, "_LEAST_SHARE", 1)
    monkeypatch.setattr(shortlist, "_MANY", 300)
    monkeypatch.setattr(shortlist, "_NARROW_TILE", 1)
    mep(f"{job} -o short.npz")
    assert any(settled) and contents("short.npz") == contents("whole.npz")


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "npz", "parquet"])
def test_a_corpus_in_shards_with_ids(suffix, mep, corpus, on_disk):
    Path("vectors").mkdir(), Path("ids").mkdir()
    names, dtype = np.char.add("d", np.arange(CLASSES).astype(str)), ml_dtypes.bfloat16
    for shard, rows in enumerate(np.split(np.arange(CLASSES), [5, 9000])):
        stored = corpus["w"][rows].astype(dtype if suffix == "safetensors" else np.float16)
        WRITERS[suffix](f"vectors/{shard}.{suffix}", stored)
        Path(f"ids/{shard}.txt").write_text("\n".join(names[rows]))
    lines = [f"q{q} 0 d{d} 1\n" for q, own in enumerate(corpus["y"]) for d in own if d >= 0]
    Path("qrels.gz").write_bytes(gzip.compress("".join([*lines[::-1], "q1 0 gone 1\n"]).encode()))
    Path("queries.txt").write_text("".join(f"q{q}\n" for q in range(ROWS)))
    corpus["h"][3] = 1
    np.save("h", corpus["h"])
    ids = "--qrels qrels.gz --query-ids queries.txt"
    job = f"h.npy --cosine vectors --class-ids ids {ids} --margin 0.1 --sparse 5"
    assert mep(f"project {job} -o t.parquet --json").json["positives_missing"] == 1
    mep(f"verify t.parquet --scores {job}")
    mep(f"verify t.parquet {ids}")
    mep("project h.npy --cosine w.npy --labels y.npy --margin 0.1 --sparse 5 -o t.npz")
    found, wanted = load("t.parquet"), np.load("t.npz")
    assert found["query_id"] == [f"q{q}" for q in range(ROWS)]
    assert found["target_ids"] == names[wanted["target_ids"]].tolist()
    np.testing.assert_allclose(found["target"], wanted["target"], atol=1e-6)


def test_other_commands_and_dense_targets_take_a_matrix_from_disk(mep, corpus, on_disk):
    np.save("y", corpus["y"][:, 1])
    safetensors.numpy.save_file(
        {"w": np.int8(corpus["w"] * 64), "w_scale": np.full(CLASSES, 1 / 64, "f4")}, "q.safetensors"
    )
    mep("project h.npy --dot q.safetensors:w --bias b.npy --labels y.npy --margin 1 -o a.npz")
    mep("project s.npy --labels y.npy --margin 1 -o b.npz")
    assert [*contents("a.npz").values()] == [*contents("b.npz").values()]
    mep("predict h.npy --dot w.npy -o p.parquet")
    assert load("p.parquet")["prediction"] == corpus["y"][:, 1].tolist()


def test_a_corpus_that_is_cut_short_meanwhile(corpus, on_disk, refused, monkeypatch):
    monkeypatch.setattr(shortlist, "rows_at_a_time", lambda _: Path("w.npy").write_bytes(b"x"))
    refused("stats h.npy --dot w.npy --labels y.npy", "w.npy: changed while it was read")


def test_a_run_is_written_back_with_new_ranks(mep):
    Path("run.bm25").write_text(RUN)
    Path("qrels").write_text("q2\t0\t7\t1\nq1 0 d9 1\n")
    mep("project run.bm25 --qrels qrels --margin 1 -o new.trec --chunk-rows 2")
    lines = ["q1 Q0 7 2 1.9166666666666667 x", "q1 Q0 8 3 1.9166666666666667 x", "q1 Q0 d9 1 2.91"]
    written = Path("new.trec").read_text()
    assert [line[:14] for line in written.splitlines()[:3]] == [line[:14] for line in lines]
    mep("verify new.trec --scores run.bm25 --qrels qrels --margin 1")
    mep("project run.bm25 --qrels qrels --margin 1 -o new.parquet")
    assert load("new.parquet")["rank"] == [2, 3, 1, 1, 2]
    mep("verify new.parquet --scores run.bm25 --qrels qrels")
    done = shell("gzip -c run.bm25 | mep project - --qrels <(cat qrels) --margin 1")
    assert done.stdout == written


def test_a_dataset_needs_a_match_in_one_shard(mep, refused):
    Path("runs").mkdir()
    for name in "abc":
        Path(f"runs/{name}.txt").write_text(RUN.replace("q", name))
    Path("qrels").write_text("z1 0 7 1\n")
    job = "project runs --qrels qrels --margin 1 -o out --resume --json"
    refused(job, "'z1'", "'a1'")
    assert not list(Path().glob("out/*.txt"))
    Path("qrels").write_text("z1 0 7 2\nb1 0 8 2\nb2 0 gone 2\nc1 0 8 1\n")
    wanted = {"rows_without_qrels": 3, "rows_without_positive": 1, "queries_missing": 1}
    for resumed in (0, 3):
        assert (wanted | {"shards_resumed": resumed}).items() <= mep(job).json.items()
    assert wanted.items() <= mep("verify out --qrels qrels --margin 1 --json").json.items()
    for change in ("--min-grade 2", "--min-grade 2 --lower-is-better"):
        assert mep(f"{job} {change}").json["shards_resumed"] == 0
    Path("qrels").write_text("b1 0 7 2\n")
    assert mep(f"{job} {change}").json["shards_resumed"] == 0


def test_project_batch_takes_qrels_as_a_dict(mep):
    save("in.parquet", q=[1, 2], x=[[2.0, 3.0]] * 2, ids=[["a", "b"], ["b", "c"]])
    table, qrels = pq.read_table("in.parquet"), {"1": {"b": 2, "a": 1}, 2: {"c": 2}}
    options = {"query_ids": "q", "margin": 1, "min_grade": 2, "lower_is_better": True}
    found = project_batch(table, "x", ids="ids", qrels=qrels, **options)
    assert found["x"].to_pylist() == [[3, 2], [3, 2]]
    mined = project_batch(
        table, "x", dot=np.eye(2), class_ids=["c", "b"], qrels=qrels, sparse=2, **options
    )
    assert mined["target_ids"].to_pylist() == [["b", "c"], ["c", "b"]]
    assert project_batch(table, "x", ids="ids", qrels={3: {"a": 2}}, **options)["x"] == table["x"]
    with pytest.raises(MepError, match="dict of dicts"):
        project_batch(pa.table(table), "x", ids="ids", qrels="qrels.txt", **options)
