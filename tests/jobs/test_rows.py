"""What a row is: joined columns, fields of structs, and one candidate a line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.files import READERS, WRITERS
from support.jobs import assert_close, load, save, solved

TABLES = ["parquet", "arrows", "jsonl"]
tables = pytest.mark.parametrize("kind", TABLES)
RNG = np.random.default_rng(0)
ROWS = [RNG.standard_normal(n).tolist() for n in [3, 1, 40, 2, 5, 5, 5, 17, 4]]


def first(k, row):
    return np.arange(len(row)) < k


@tables
def test_joined_columns_get_their_own_targets_back(kind, mep):
    def columns(rows):
        return {
            "best": [r[0] for r in rows],
            "neg": [r[3:] for r in rows],
            "pos": [r[1:3] for r in rows],
        }

    save(f"in.{kind}", **columns(ROWS), text=list("abcdefghi"))
    right = [solved(row, first(3, row)) for row in ROWS]
    for output, positives in zip(TABLES, ("best,pos", "0,p*", "0,1,2"), strict=True):
        job = f"--positive-columns {positives} --margin 1"
        mep(f"project in.{kind}:best,pos,neg {job} -o out.{output} --chunk-rows 2")
        result = load(f"out.{output}")
        assert list(result) == ["best", "neg", "pos", "text"]
        assert_close([result[key] for key in columns(right)], list(columns(right).values()))
        mep(f"verify out.{output}:best,pos,neg --scores in.{kind}:best,pos,neg {job}")
    job = "--positive-columns best,pos --margin 1"
    for output in ("out.csv", f"both.{kind}:t", f"levels.{kind} --levels"):
        mep(f"project in.{kind}:best,pos,neg {job} -o {output}")
    assert_close(load(f"both.{kind}")["t"], right)
    for targets in ("out.csv:best,pos,neg", f"both.{kind}:t", f"levels.{kind}:target --levels"):
        mep(f"verify {targets} --scores in.{kind}:best,pos,neg {job}")


@tables
def test_a_null_list_among_joined_columns(kind, mep, refused):
    save(f"in.{kind}", pos=[[2.0], [2.0], []], neg=[[3.0], None, [1.0]])
    job = f"project in.{kind}:pos,neg --positive-columns pos --margin 1"
    refused(job, "row 1", "null")
    summary = mep(f"{job} --on-invalid keep --json").json
    assert (summary["rows_invalid"], summary["rows_skipped"]) == (1, 1)
    assert load(f"in.mep.{kind}") == {"pos": [[3], [2], []], "neg": [[2], None, [1]]}


def test_joining_inside_sequences(mep, refused):
    save("in.parquet", own=[[2.0, 9.0], []], top=[[[3.0], [0.0, 1.0]], []], short=[[2.0], []])
    mep("project in.parquet:own,top --positive-columns own --margin 1")
    result = load("in.mep.parquet")
    assert (result["own"], result["top"]) == ([[3, 9], []], [[[2], [0, 1]], []])
    refused("project in.parquet:short,top --positive-columns 0 --margin 1", "cannot be joined")


@pytest.mark.parametrize("output", [*TABLES, "csv"])
@tables
def test_fields_of_a_list_of_structs(kind, output, mep, refused):
    def passages(rows):
        return [
            [{"id": f"d{i}", "hit": i == 0, "rank": {"score": x}} for i, x in enumerate(r)]
            for r in rows
        ]

    save(f"in.{kind}", passages=[*passages(ROWS), []])
    job = "--mask :passages.hit --margin 1"
    scores = f"in.{kind}:passages.rank.score"
    right = [*(solved(row, first(1, row)) for row in ROWS), []]
    if output == "csv" or (
        kind == "jsonl" and output != kind
    ):  # There the structs would become text.
        refused(f"project {scores} {job} -o out.{output}", "-o FILE:NAME")
        mep(f"project {scores} {job} -o out.{output}:t")
        column = (
            map(json.loads, pd.read_csv("out.csv")["t"])
            if output == "csv"
            else load(f"out.{output}")["t"]
        )
        assert_close(list(column), right)
        return
    mep(f"project {scores} {job} -o out.{output} --chunk-rows 2")
    mep(f"verify out.{output}:passages.rank.score --scores {scores} {job}")
    result = load(f"out.{output}")["passages"]
    targets = [[passage["rank"]["score"] for passage in line] for line in result]
    assert_close(targets, right)
    assert result == passages(targets)


@tables
def test_fields_as_classes_whose_names_are_the_labels(kind, mep, refused):
    save(
        f"in.{kind}",
        p=[{"cat": 2, "dog": 3.0}, None, {"cat": 2, "dog": 3.0}],
        y=["cat", None, "p.dog"],
    )
    refused(f"project in.{kind} --labels :y --margin 1", "'p.cat', 'p.dog'")
    mep(f"project in.{kind}:p.* --labels :y --margin 1")
    assert load(f"in.mep.{kind}")["p"] == [{"cat": 3, "dog": 2}, None, {"cat": 2, "dog": 3}]


def test_an_exact_name_wins_and_a_field_keeps_its_struct(mep):
    kind = pa.struct([pa.field("b", pa.list_(pa.float32()), nullable=False), ("c", pa.string())])
    structs = pa.array([{"b": [2, 3], "c": "kept"}, None], kind)
    save("in.parquet", a=structs, y=[0, -1])
    mep("project in.parquet:a.b --labels :y --margin 1")
    assert pq.read_table("in.mep.parquet")["a"].chunk(0) == pa.array(
        [{"b": [3, 2], "c": "kept"}, None], kind
    )
    save("in.parquet", a=structs, y=[0, -1], **{"a.b": [[5.0, 6.0]] * 2})
    mep("project in.parquet:a.b --labels :y --margin 1")
    result = load("in.mep.parquet")
    assert (result["a"][0]["b"], result["a.b"][0]) == ([2, 3], [6, 5])


def test_other_members_of_json_keep_their_text(mep):
    Path("in.jsonl").write_text('{"p": [{"s": 2, "n": 1.50}, {"n": 1e3, "s": 3}], "y": 0}\n')
    mep("project in.jsonl:p.s --labels :y --margin 1")
    assert (
        Path("in.mep.jsonl").read_text()
        == '{"p": [{"s": 3.0, "n": 1.50}, {"n": 1e3, "s": 2.0}], "y": 0}\n'
    )


def lines(key=lambda i: f"q{9 - i}"):
    return {
        "q": [key(i) for i, row in enumerate(ROWS) for _ in row],
        "x": [x for row in ROWS for x in row],
        "hit": [int(i == 1) for row in ROWS for i in range(len(row))],
    }


LINE_TARGETS = [z for row in ROWS for z in solved(row, np.arange(len(row)) == 1)]
BY = "--by :q --mask :hit --margin 1"


@pytest.mark.parametrize(
    "key",
    [lambda i: f"q{9 - i}", lambda i: -(2**62) + i, lambda i: i / 2],
    ids=["string", "int", "float"],
)
@tables
def test_by_across_every_border(kind, key, mep):
    save(f"in.{kind}", **lines(key))
    for rows in (1, 2, 7, 1000):
        summary = mep(f"project in.{kind}:x {BY} --chunk-rows {rows} --json").json
        assert (summary["rows"], summary["classes"]) == (9, None)
        result = load(f"in.mep.{kind}")
        assert_close(result.pop("x"), LINE_TARGETS)
        assert result == {name: lines(key)[name] for name in ("q", "hit")}
    mep(f"verify in.mep.{kind}:x --scores in.{kind}:x {BY}")
    worst = mep(f"stats in.{kind}:x {BY} --json").json["worst"][0]
    assert str(worst["key"]) == str(key(worst["row"]))
    mep(f"project in.{kind}:x {BY} --levels -o levels.{kind}:bounds")
    assert len(load(f"levels.{kind}")["bounds"]) == len(LINE_TARGETS)
    mep(f"verify levels.{kind}:bounds --levels --scores :x {BY}")
    if kind != "jsonl":
        mep(f"verify levels.{kind} --scores in.{kind}:x --by :q --mask :hit")


@pytest.mark.parametrize("output", WRITERS)
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_by_from_arrays_to_every_format(shape, output, mep):
    for name, values in lines().items():
        np.save(name, np.reshape(values, shape))
    job = "--by q.npy --mask hit.npy --margin 1"
    mep(f"project x.npy {job} -o out.{output} --chunk-rows 6")
    mep(f"verify out.{output} --scores x.npy {job}")
    if output in ("npy", "npz", "safetensors"):
        assert_close(
            READERS[output](f"out.{output}").tolist(), np.reshape(LINE_TARGETS, shape).tolist()
        )


def test_by_with_ids_labels_and_margins_on_each_line(piped):
    text = """q;doc;x;y;own;m;live
007;a;{},0;z;0;1;1
007;{};{},0;z;0;1;1
007;c;9,0;z;0;1;0
7;a;{},0;a;;3;1
7;b;{},0;a;;3;1
"""
    job = "--by :q --ids :doc --labels :y --label-scores :own --row-margins :m --where :live"
    written = piped(f"project :x {job}", text.format(3, "b", 1, 2, 3).encode())
    assert written.decode() == text.format(1, "z", 2, 4, 1)


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({"q": [1, 2, 1]}, "--mask :hit", ["comes back at entry 2", "Sort"]),
        ({"q": [1, None, 2]}, "--mask :hit", ["entry 1 has no key"]),
        ({"x": [1.0, None, 2.0]}, "--mask :hit", ["row 0 (key 1), column 1"]),
        ({"x": [[1.0, 2.0]] * 3}, "--mask :hit", ["one value"]),
        ({}, "--labels :hit", ["differs between the lines of key 1", "--mask"]),
        ({}, "--labels :hit --shift 1", ["--shift cannot go with --by"]),
        ({}, "--groups :hit", ["--groups cannot go with --by"]),
        ({}, "--positive-columns 0,5", ["position 5"]),
    ],
)
def test_refusals_of_by(columns, options, words, refused):
    save("in.parquet", **{"q": [1, 1, 2], "x": [1.0, 2.0, 3.0], "hit": [1, 0, 1]} | columns)
    refused(f"project in.parquet:x --by :q {options} --margin 1", *words)


def test_with_by_no_mask_serves_all_shards(refused):
    Path("in").mkdir()
    frame = pd.DataFrame(lines())
    for shard, (start, stop) in enumerate([(0, 4), (4, 10), (10, 99)]):
        frame[start:stop].to_csv(f"in/{shard}.csv", index=False)
    np.save("m.npy", [0, 1, 0, 0])
    refused("project in:x --by :q --mask m.npy --margin 1 -o out", "a file for each shard")
