"""Which columns of a text are classes, lists or carried along. No column vanishes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support.cases import FOUR_LABELS, FOUR_ROWS, FOUR_TARGETS
from support.files import json_lines, save_table
from support.texts import lines_of, run


@pytest.mark.parametrize("name", ["", ":x"])
@pytest.mark.parametrize("cell", ["(2.5, 3.5)", "2.5 3.5", "high"])
def test_strings_that_are_not_lists_are_shown(cell, name, refused):
    save_table("in.parquet", x=[cell], y=[0])
    refused(f"project in.parquet{name} --labels :y --margin 1", repr(cell))


def test_a_class_of_nulls_alone_is_asked_about(refused):
    save_table("in.parquet", a=[0.5], b=[None], c=[0.1])
    refused("project in.parquet --top 1 --margin 1", "column 'b' holds nulls")


@pytest.mark.parametrize(
    "header", ["sea_lion,sea_otter,fox", "N1,N2,REM", "B_PER,B_LOC,O", "win,draw,loss"]
)
@pytest.mark.parametrize("ending", ["", ","])
def test_two_classes_that_are_named_alike_are_still_classes(header, ending, mep):
    np.save("m.npy", [[1, 0, 0]])
    written = run(mep, f"{header}\n2.0,3.0,0.0{ending}\n", " --mask m.npy")
    assert written == f"{header}{ending}\n3.0,2.0,0.0{ending}\n"


def test_a_name_that_may_end_in_a_score(mep, refused):
    Path("in.txt").write_text("img1 2.0\t3.0\t0.5\n")
    np.save("y.npy", [2])
    refused("project in.txt --labels y.npy --margin 1", "--delimiter space")
    written = run(mep, "img1 2.0\t3.0\t0.5\n", " --positive-columns 0 --delimiter space")
    assert written == "img1 3.0 2.0 0.5\n"


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize(
    "names", ["prediction_0 prediction_1 prediction_2", "p_cat p_dog p_fox", "V1 V2 V3"]
)
def test_a_float_column_that_is_named_otherwise_is_asked_about(suffix, names, mep, refused):
    frame = pd.DataFrame(FOUR_ROWS, columns=names.split()).assign(y=FOUR_LABELS, confidence=0.5)
    if suffix == "jsonl":
        frame.to_json("in.jsonl", orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(f"in.{suffix}", index=False)
    refused(f"project in.{suffix} --labels :y --margin 1", "'confidence'", "FILE:a,b,c")
    first = f"in.{suffix}:{names.replace(' ', ',')}"
    mep(f"project {first} --labels :y --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == FOUR_TARGETS
    mep(f"project {first} --labels :y --margin 1")
    mep(f"verify in.mep.{suffix} --scores {first} --labels :y --margin 1")


def test_many_columns_are_named_in_part_and_can_all_be_taken(mep, refused):
    names = [f"{'class' * 9}{chr(97 + i % 26)}{chr(97 + i // 26)}" for i in range(60)]
    Path("in").mkdir()
    for columns in (names, [f"p{i}" for i in range(60)]):
        pd.DataFrame(np.full((2, 60), 0.5), columns=columns).assign(pos=7).to_parquet(
            "in/0.parquet"
        )
        refused("stats in --top 1", repr(columns[0]), "49 more, up to 'pos'", "'FILE:*'")
        assert mep("stats in:* --top 1 --json").json["worst"][0]["positive"] == 60


@pytest.mark.parametrize("template", ["{};{};;", ";{};{}", "{};;{}"])
def test_the_empty_columns_of_a_spreadsheet(template, mep):
    def table(rows):
        body = lines_of(
            rows, lambda i, row, y: template.format(";".join(map(str, map(float, row))), y)
        )
        return f"{template.format('cat;dog;fox', 'label')}\n{body}".replace(".", ",")

    assert run(mep, table(FOUR_ROWS), " --labels :label", "in.csv") == table(FOUR_TARGETS)
    mep("project in.csv --labels :label --margin 1 -o t.parquet")
    frame = pd.read_parquet("t.parquet")
    assert list(frame) == ["cat", "dog", "fox", "label"]
    assert frame.iloc[:, :3].to_numpy().tolist() == FOUR_TARGETS


def test_carried_columns_of_one_name_get_names_of_their_own(mep):
    Path("in.csv").write_text("a,b,note,note\n2.0,3.0,x,y\n")
    mep("project in.csv:a,b --positive-columns 0 --margin 1 -o t.parquet")
    assert pq.read_table("t.parquet").to_pylist() == [{"a": 3, "b": 2, "note": "x", "note.1": "y"}]


@pytest.mark.parametrize("suffix", ["parquet", "feather", "jsonl"])
def test_lists_as_strings_go_back_as_strings(suffix, mep):
    columns = {"q": [1, 2, 3, 4], "ids": ["[7, 8, 9]"] * 4, "x": list(map(str, FOUR_ROWS))}
    frame = pd.DataFrame(columns).assign(y=np.add(FOUR_LABELS, 7), z=FOUR_LABELS)
    if suffix == "jsonl":
        frame.to_json("in.jsonl", orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(f"in.{suffix}")
    assert "'ids', 'x'" in mep(f"project in.{suffix} --labels :z --margin 1", status=2).err
    for positives in ("--labels :z", "--ids :ids --labels :y"):
        mep(f"project in.{suffix}:x {positives} --margin 1 -o t.{suffix}")
        mep(f"verify t.{suffix}:x --scores in.{suffix}:x {positives} --margin 1")
        read = (
            (lambda path: pd.DataFrame(json_lines(path)))
            if suffix == "jsonl"
            else getattr(pd, f"read_{suffix}")
        )
        written = read(f"t.{suffix}")
        assert list(map(json.loads, written["x"])) == FOUR_TARGETS
        assert written["ids"].tolist() == columns["ids"]


def test_a_null_among_lists_as_strings(mep):
    save_table("in.parquet", x=[None, "[2 3]"], y=[0, 0])
    mep("project in.parquet --labels :y --margin 1 --on-invalid keep")
    assert pq.read_table("in.mep.parquet")["x"].to_pylist() == [None, "[3.0, 2.0]"]
