"""Qrels, TREC runs, and class matrices that are taken a tile at a time."""

import gzip
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from support.cases import expected
from support.files import WRITERS, save_table
from support.jobs import load, save
from support.oracles import sparse_rows
from support.processes import shell

from mep_cli import MepError, project_batch
from mep_cli.products.shortlist import Shortlist

ROWS, CLASSES, WIDTH = 30, 20_000, 8
WIDE = 1700  # In float64, so many numbers for each class take over 256 MB, and stay on disk.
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


def widened(vectors, width=WIDE):
    return np.pad(vectors, ((0, 0), (0, width - WIDTH)))


@pytest.fixture
def on_disk(corpus):
    """The same scores in float64, from a class matrix that is too large to hold."""
    np.save("h", widened(np.float64(corpus["h"])))
    np.save("w", widened(corpus["w"]))
    np.save("s", np.float64(corpus["s"]))


@pytest.fixture
def settled(monkeypatch):
    """For each shortlist that is made, whether it sufficed.

    This only watches. Whole rows take over from a list that fails, and no output shows that.
    """
    flags, suffices = [], Shortlist.suffices

    def noting(*arguments):
        flags.extend(found := suffices(*arguments))
        return found

    monkeypatch.setattr(Shortlist, "suffices", noting)
    return flags


@pytest.fixture(params=["screened", "in NumPy", "on a device"])
def device(request, pytestconfig, monkeypatch):
    """Where shortlists are made."""
    if request.param != "on a device":
        return "--device cpu" + " --kernel portable" * (request.param == "in NumPy")
    # No option runs the accelerator's search on a CPU, where the host's is the quicker.
    monkeypatch.setattr("mep_cli.products.place.Products.is_cpu", False)
    return f"--device {pytestconfig.getoption('--device')}"


def contents(path):
    return {name: array.tobytes() for name, array in np.load(path).items()}


def check_against_whole_rows(mep, marks, how, device):
    given = "h.npy --dot w.npy --bias b.npy"
    ours = mep(f"project {given} {marks} {how} {device} -o a.npz --json").json
    theirs = mep(f"project s.npy {marks} {how} --device cpu -o b.npz --json").json
    assert contents("a.npz") == contents("b.npz")
    assert all(ours[key] == theirs[key] for key in ours if key.startswith(("rows", "classes")))
    mep(f"verify a.npz --scores {given} {marks} {how}")
    assert mep(f"stats {given} {marks} --json").json == mep(f"stats s.npy {marks} --json").json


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
def test_shortlists_give_what_whole_rows_give(marks, how, device, mep, corpus, settled):
    check_against_whole_rows(mep, marks, how, device)
    assert any(settled)


@pytest.mark.slow
def test_shortlists_of_a_matrix_on_disk(device, mep, on_disk, settled):
    check_against_whole_rows(mep, "--labels y.npy", "--margin 0.3 --sparse 8", device)
    assert any(settled)


@pytest.mark.slow
def test_shortlists_of_very_many_classes(device, mep, settled):
    """Past 2^18 classes NumPy skips the rows that have nothing new. Each core takes some of the
    rows, and a device takes them in two tiles, as their scores have over 1 GB."""
    rng = np.random.default_rng(1)
    h, w = (np.float32(rng.integers(-64, 65, (n, WIDTH)) / 64) for n in (900, 300_000))
    y, some = rng.integers(len(w), size=len(h)), np.r_[0:900:30, 892:900]
    np.savez("all", h=h, w=w, y=y)
    np.savez("some", s=h[some] @ w.T, y=y[some])
    job = "--labels :y --margin 0.3 --sparse 8"
    mep(f"project all.npz:h --dot :w {job} {device} -o a.npz")
    mep(f"project some.npz:s {job} --device cpu -o b.npz")
    assert np.mean(settled) > 0.9
    for name in ("target", "target_ids"):
        np.testing.assert_array_equal(np.load("a.npz")[name][some], np.load("b.npz")[name])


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


@pytest.mark.slow
def test_none_is_its_own_positive_in_a_shortlist(device, mep, corpus, settled):
    w, groups = corpus["w"][: 2**14], np.abs(corpus["cg"][: 2**14])  # The fewest for shortlists.
    np.save("w", w)
    np.save("g", groups)
    mep(f"project w.npy --dot w.npy --groups g.npy --margin 0.1 --sparse 16 {device} -o t.npz")
    some, found = np.arange(0, len(w), 127), np.load("t.npz")
    scores, mask = w[some] @ w.T, groups[some, None] == groups
    where = some[:, None] != np.arange(len(w))
    ids, values, _ = sparse_rows(scores, expected(scores, mask, 0.1, where=where), mask, where, 16)
    assert any(settled)
    np.testing.assert_array_equal(found["target_ids"][some], ids)
    np.testing.assert_array_equal(found["target"][some], values)


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "npz", "parquet"])
@pytest.mark.parametrize("width", [WIDTH, WIDE])
@pytest.mark.slow(width=str(WIDE))
def test_a_corpus_in_shards_with_ids(suffix, width, mep, corpus):
    Path("vectors").mkdir(), Path("ids").mkdir()
    names, dtype = np.char.add("d", np.arange(CLASSES).astype(str)), ml_dtypes.bfloat16
    for shard, rows in enumerate(np.split(np.arange(CLASSES), [5, 9000])):
        stored = corpus["w"][rows].astype(dtype if suffix == "safetensors" else np.float16)
        if suffix == "parquet":
            save_table(f"vectors/{shard}.parquet", x=list(widened(stored, width)))
        else:
            WRITERS[suffix](f"vectors/{shard}.{suffix}", widened(stored, width))
        Path(f"ids/{shard}.txt").write_text("\n".join(names[rows]))
    lines = [f"q{q} 0 d{d} 1\n" for q, own in enumerate(corpus["y"]) for d in own if d >= 0]
    Path("qrels.gz").write_bytes(gzip.compress("".join([*lines[::-1], "q1 0 gone 1\n"]).encode()))
    Path("queries.txt").write_text("".join(f"q{q}\n" for q in range(ROWS)))
    corpus["h"][3] = 1
    np.save("h", np.float64(corpus["h"]))
    np.save("queries", widened(np.load("h.npy"), width))
    ids = "--qrels qrels.gz --query-ids queries.txt"
    job = f"queries.npy --cosine vectors --class-ids ids {ids} --margin 0.1 --sparse 5"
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
    whole, scale = widened(np.int8(corpus["w"] * 64)), np.full(CLASSES, 1 / 64, "f4")
    safetensors.numpy.save_file({"w": whole, "w_scale": scale}, "q.safetensors")
    mep("project h.npy --dot q.safetensors:w --bias b.npy --labels y.npy --margin 1 -o a.npz")
    mep("project s.npy --labels y.npy --margin 1 -o b.npz")
    assert [*contents("a.npz").values()] == [*contents("b.npz").values()]
    mep("predict h.npy --dot w.npy -o p.parquet")
    assert load("p.parquet")["prediction"] == corpus["y"][:, 1].tolist()


def test_a_corpus_that_is_cut_short_meanwhile(on_disk, refused, monkeypatch):
    preadv, counts, size = os.preadv, [], os.path.getsize("w.npy")

    def cutting(*arguments):
        if sum(counts) > 1.5 * size:  # It was checked, and is now being multiplied.
            os.truncate("w.npy", 1)
        counts.append(count := preadv(*arguments))
        return count

    monkeypatch.setattr(os, "preadv", cutting)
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
