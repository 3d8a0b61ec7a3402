"""`--dot` and `--cosine`."""

import io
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
from support.oracles import assert_same_bits, sparse_rows

from mep_cli import project_batch

ROWS, CLASSES, WIDTH = 24, 40, 6


@pytest.fixture
def head(mep):
    """h.npy, w.npy, b.npy and y.npy, in eighths, so that the scores are exact in any order."""
    rng = np.random.default_rng(0)
    shapes = {"h": (ROWS, WIDTH), "w": (CLASSES, WIDTH), "b": (CLASSES,)}
    arrays = {k: np.float32(rng.integers(-8, 9, shape) / 8) for k, shape in shapes.items()}
    arrays["y"] = rng.integers(-1, CLASSES, ROWS)
    for name, array in arrays.items():
        np.save(name, array)
    arrays["scores"] = arrays["h"] @ arrays["w"].T + arrays["b"]
    np.save("s", arrays["scores"])
    return arrays


@pytest.mark.parametrize(
    "options",
    [
        "--labels y.npy",
        "--labels y.npy --levels",
        "--labels y.npy --shift 2 --where rows.npy --sparse 5",
        "--top 3 --sparse 5 --norm l1",
        "--positive-columns 0,7 --bounds -1 1 --dtype bfloat16",
        "--mask m.npy --where columns.npy --move positives",
    ],
)
def test_gives_what_the_stored_scores_give(mep, head, options):
    np.save("rows", np.arange(ROWS) % 5 > 0)
    np.save("columns", np.arange(CLASSES) % 5 > 0)
    np.save("m", head["y"][:, None] == np.arange(CLASSES))
    for name in "hw":  # A batch has 4 MB, so every command takes these 8 rows at a time.
        np.save(name, np.pad(head[name], ((0, 0), (0, 2**17 - WIDTH))))
    given, job = "h.npy --dot w.npy --bias b.npy", f"{options} --margin 0.3"
    ours = mep(f"project {given} {job} -o a.npz --json").json
    theirs = mep(f"project s.npy {job} -o b.npz --json").json
    assert all(ours[key] == theirs[key] for key in ours if key.startswith(("rows", "classes")))
    found, wanted = np.load("a.npz"), np.load("b.npz")
    assert {k: v.tobytes() for k, v in found.items()} == {k: v.tobytes() for k, v in wanted.items()}
    mep(f"verify a.npz --scores {given} {job}")
    marks = " ".join(options.split()[:2])
    assert mep(f"stats {given} {marks} --json").json == mep(f"stats s.npy {marks} --json").json


@pytest.mark.parametrize("content", ["", "--levels", "--sparse 6"])
@pytest.mark.parametrize(
    "options",
    [
        "--labels y.npy",
        "--labels y.npy --norm l1",
        "--top 2",
        "--labels y.npy --bounds -3 3",
        "--labels y.npy --move negatives",
        "--labels y.npy --move positives",
        "--labels y.npy --bias masking.npy",
        "--labels y.npy --move positives --dtype float16",
    ],
)
@pytest.mark.slow(content="--levels")
def test_verify_allows_for_the_rounding_of_products_and_no_more(mep, options, content):
    rng = np.random.default_rng(1)
    hidden, weight = (rng.standard_normal((n, 64), np.float32) for n in (200, 20))
    weight = np.vstack([weight, weight * np.float32(1 + 2e-7)]) / 4  # Many scores nearly tie.
    labels = np.where(rng.random(200) < 0.5, (hidden @ weight.T).argmax(axis=1), 3)
    order = rng.permutation(64)  # The same products, summed in another order.
    np.savez("a.npz", h=hidden, w=weight)
    np.savez("b.npz", h=hidden[:, order], w=weight[:, order])
    np.savez("c.npz", h=hidden * np.float32(1.05), w=weight)
    np.save("y", labels % 39)
    np.save("masking", np.float32([*[0.1] * 39, -1e9]))
    for margin in (0, 0.5):
        job = f"{options} {content} --margin {margin}"
        mep(f"project a.npz:h --dot :w {job} -o t.safetensors")
        mep(f"verify t.safetensors --scores b.npz:h --dot b.npz:w {job}")
    mep(f"verify t.safetensors --scores c.npz:h --dot c.npz:w {job}", status=1)


def test_mines_hard_negatives_from_one_file(mep):
    rng = np.random.default_rng(2)
    vectors, groups = rng.standard_normal((30, 5)), rng.integers(12, size=30)
    np.save("emb", vectors * 10.0 ** rng.integers(-200, 200, (30, 1)))
    np.save("ids", groups)
    save_table("both.parquet", emb=list(vectors), g=groups)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    scores, mask, where = unit @ unit.T, groups[:, None] == groups, ~np.eye(30, dtype=bool)
    targets = expected(scores, mask, 0.1, where=where)
    ids, values, _ = sparse_rows(scores, targets, mask, where, 9)
    for first, rest in (
        ("emb.npy", "--cosine emb.npy --groups ids.npy"),
        ("both.parquet:emb", "--cosine :emb --groups :g"),
        ("both.parquet", "--cosine both.parquet --groups :g"),
    ):
        mep(f"project {first} {rest} --margin 0.1 --sparse 9 -o mined.parquet --chunk-rows 8")
        found = pq.read_table("mined.parquet").to_pydict()
        assert "emb" not in found and found["target_ids"] == ids.tolist()
        np.testing.assert_allclose(found["target"], values, atol=1e-14)
        mep(f"verify mined.parquet --scores {first} {rest}")


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.slow(suffix="feather arrows tsv txt safetensors")
def test_any_format_holds_the_embeddings_or_the_classes(mep, head, suffix):
    for name in "hw":
        WRITERS[suffix](f"{name}2.{suffix}", head[name].astype(np.float64))
    job = f"--dot w2.{suffix} --bias b.npy --labels y.npy --margin 0.3"
    mep(f"project h2.{suffix} {job} -o t.npy --chunk-rows 8")
    wanted = expected(head["scores"].astype(np.float64), None, labels=head["y"])
    assert_same_bits(np.load("t.npy"), wanted)
    for content in ("", "--sparse 4"):
        output = mep(f"project h2.{suffix} {job} {content} --json").json["output"]
        mep(f"verify {output} --scores h2.{suffix} {job} {content}")


def test_half_precision_sequences_beside_their_model(mep, head):
    hidden = head["h"].astype(ml_dtypes.bfloat16).reshape(4, 6, WIDTH)
    safetensors.numpy.save_file(
        {"hidden": hidden, "next": head["y"].reshape(4, 6)}, "d.safetensors"
    )
    safetensors.numpy.save_file({"a.w": head["w"].astype("f2"), "a.b": head["b"]}, "m.safetensors")
    job = "--dot m.safetensors:a.w --bias m.safetensors:a.b --labels :next --margin 0.3"
    mep(f"project d.safetensors:hidden {job} --chunk-rows 8")
    found = safetensors.numpy.load_file("d.mep.safetensors")
    assert sorted(found) == ["next", "target"]
    wanted = expected(head["scores"], None, labels=head["y"]).reshape(4, 6, CLASSES)
    assert_same_bits(found["target"], wanted)
    mep(f"verify d.mep.safetensors --scores d.safetensors:hidden {job}")


def test_ragged_sequences_and_null_embeddings(mep, refused):
    """The classes are too few for shortlists, and the first sequence has over a tile of scores."""
    rng = np.random.default_rng(3)
    hidden, labels = rng.standard_normal((300, WIDTH)).tolist(), rng.integers(16_000, size=300)
    hidden[280], labels = None, labels.tolist()
    np.save("w", rng.standard_normal((16_000, WIDTH)))
    hidden, labels = ([each[:270], [], each[270:]] for each in (hidden, labels))
    save_table("d.parquet", h=hidden, y=labels)
    job = "--dot w.npy --labels :y --margin 1 --sparse 3"
    refused(f"project d.parquet:h {job}", "row 280 is null")
    assert mep(f"project d.parquet:h {job} --on-invalid keep --json").json["rows_invalid"] == 1
    ids = pq.read_table("d.mep.parquet")["target_ids"].to_pylist()
    assert [[row[0] for row in rows] for rows in ids] == labels
    mep(f"verify d.mep.parquet --scores d.parquet:h {job} --on-invalid keep")


def test_a_dataset_reads_the_classes_once_and_again_if_they_change(
    mep, head, tmp_path, monkeypatch
):
    (tmp_path / "in").mkdir()
    for shard in range(6):
        save_table(f"in/{shard}.parquet", h=list(head["h"][shard::6]), y=head["y"][shard::6])
    opened = []

    class Counted(io.FileIO):
        def __init__(self, path, *how, **options):
            opened.append(path)
            super().__init__(path, *how, **options)

    monkeypatch.setattr(io, "FileIO", Counted)
    job = "--dot w.npy --labels :y --margin 1 --sparse 4"
    run = f"project in {job} -o out --resume --json"
    assert mep(run).json["rows"] == ROWS and 0 < opened.count("w.npy") < 6
    mep(f"verify out --scores in {job}")
    assert mep(run).json["shards_resumed"] == 6
    np.save("w", 2 * head["w"])
    mep(f"verify out --scores in {job}", status=1)
    assert len(mep(run).json["redone"]) == 6


def test_a_large_dense_output_is_announced(mep):
    """These would take 2.4 GB. Each run stops at its first row, which is invalid."""
    hidden = np.full((60_000, 1), np.nan, np.float32)
    np.save("h", hidden)
    np.save("w", np.ones((10_000, 1), np.float32))

    def announced(options):
        said = mep(f"project {options} --dot w.npy --top 1 --margin 1 --chunk-rows 1", status=2).err
        assert "row 0" in said
        return [line for line in said.splitlines() if "GB" in line]

    (line,) = announced("h.npy")
    assert "2 GB" in line and "--sparse" in line
    for smaller in ("--dtype float16", "--levels", "--sparse 2"):
        assert not announced(f"h.npy {smaller}")
    Path("in").mkdir()
    for shard in "ab":
        np.save(f"in/{shard}.npy", hidden)
    assert announced("in --dtype float16 -o out") == [line]


def test_refusals(head, refused, monkeypatch):
    def changed(name, index, value):
        array = head[name].copy()
        array[index] = value
        np.save("bad", array)

    def project(inputs, *words):
        refused(f"project {inputs} --top 1 --margin 1 --chunk-rows 8", *words)

    np.save("bad", head["w"].T)
    project("h.npy --dot bad.npy", "6 numbers", "have 40", "Transpose")
    save_table("bad.parquet", x=[[1.0] * 6, [1.0] * 5])
    project("bad.parquet --dot w.npy", "row 1 has 5 numbers")
    project("h.npy --dot bad.parquet", "class 1 has 5 numbers")
    changed("w", (33, 2), np.nan)
    project("h.npy --dot bad.npy", "class 33 has a NaN")
    changed("w", 9, 0)
    project("h.npy --cosine bad.npy", "class 9 is zero")
    changed("h", 17, 0)
    project("bad.npy --cosine w.npy", "row 17 is zero", "--on-invalid keep")
    changed("b", 4, np.inf)
    project("h.npy --dot w.npy --bias bad.npy", "class 4")
    project("h.npy --dot w.npy --bias y.npy", "each of the 40 classes")
    project("h.npy --dot b.npy", "a vector for each class")
    project("h.npy --cosine w.npy --bias b.npy", "--bias goes with --dot")
    project("h.npy --cosine w.npy --dot w.npy", "cannot go with")
    refused("project h.npy --dot w.npy --top 1 --margin 1 -o w.npy", "input")
    refused("verify s.npy --dot w.npy --top 1 --margin 1", "--scores")
    monkeypatch.setattr(os, "sysconf", lambda name: 10)  # Ten pages of ten bytes.
    project("h.npy --cosine w.npy", "memory")


def test_project_batch_takes_the_classes_as_an_array(head):
    table, weight = pa.table({"h": list(head["h"]), "y": head["y"]}), head["w"].copy()
    found = project_batch(table, "h", dot=weight, bias=head["b"], labels="y", margin=0.3)
    assert found.column_names == ["y", "target"]
    assert found["target"].to_pylist() == expected(head["scores"], None, labels=head["y"]).tolist()
    project_batch(table, "h", cosine=weight, labels="y", margin=0.3, levels=True)
    assert (weight == head["w"]).all()
