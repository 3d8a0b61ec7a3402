"""Columns, lines and shards are not paired by position where their names disagree."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.cases import FOUR_LABELS, FOUR_ROWS, FOUR_TARGETS

ANIMALS = ["cat", "dog", "fox"]
SCORES = pd.DataFrame(FOUR_ROWS, columns=ANIMALS)
MASK = pd.DataFrame(np.eye(3, dtype=int)[FOUR_LABELS], columns=ANIMALS)


def save(frame, path):
    getattr(frame, f"to_{path.rpartition('.')[2]}")(path, index=False)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("names", ["{} {}", "p_{} is_{}", "{}_prob {}", "prob{} is{}"])
def test_columns_are_matched_by_name(suffix, names, mep):
    ours, theirs = names.split()
    save(SCORES.rename(columns=ours.format), f"s.{suffix}")
    save(MASK[["dog", "fox", "cat"]].rename(columns=theirs.format), f"m.{suffix}")
    assert "by name" in mep(f"project s.{suffix} --mask m.{suffix} --margin 1 -o t.npy").err
    assert np.load("t.npy").tolist() == FOUR_TARGETS


def test_so_are_those_of_any_two_tables_of_a_job(mep):
    save(SCORES.assign(y=FOUR_LABELS), "s.csv")
    save(pd.DataFrame(FOUR_TARGETS, columns=ANIMALS).iloc[:, ::-1], "t.csv")
    mep("verify t.csv --scores s.csv --labels s.csv:y --margin 1")
    save(SCORES.iloc[:, ::-1], "other.parquet")
    assert mep("stats s.csv --against other.parquet --labels :y --json").json["rows_flipped"] == 0


def test_names_that_only_partly_agree(mep, refused):
    save(SCORES, "s.csv")
    save(MASK[["dog", "cat", "fox"]].rename(columns={"fox": "vixen"}), "m.csv")
    refused("project s.csv --mask m.csv --margin 1", "has 'dog' where", "FILE:a,b,c")
    mep("project s.csv --mask m.csv:cat,dog,vixen --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == FOUR_TARGETS


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        ("p_C,p_C++,p_C#", "y_C++,y_C,y_C#", 0),
        ("p_-1,p_1,p_0", "y_1,y_-1,y_0", 0),
        ("p_cat,p_dog,p_fox", "y_dog,y_cat,y_wolf", 2),
        ("Cat,Dog,Fox", "dog,cat,wolf", 2),
    ],
)
def test_names_with_signs_and_capitals(ours, theirs, status, mep):
    Path("s.csv").write_text(f"{ours}\n2.5,3.5,0.5\n")
    Path("m.csv").write_text(f"{theirs}\n0,1,0\n")
    mep("project s.csv --mask m.csv --margin 1 -o t.npy", status)
    assert status or np.load("t.npy").tolist() == FOUR_TARGETS[:1]


@pytest.mark.parametrize(("theirs", "listed"), [("Katze,Hund", ":Katze,Hund"), ("m0,m1", "")])
def test_names_with_nothing_in_common_may_be_listed_or_numbered(theirs, listed, mep):
    Path("s.csv").write_text("cat,dog\n2.5,3.5\n")
    Path("m.csv").write_text(f"{theirs}\n1,0\n")
    assert mep(f"stats s.csv --mask m.csv{listed} --json").json["worst"][0]["gap"] == -1


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("ours", "theirs", "row"),
    [
        (list("abcd"), list("abdc"), 2),
        ([7, 3, 9, 1], [7, 5, 9, 1], 1),
        ([0, 1, 2, 3], [0, 1, 3, 2], 2),
        ([7, 3, 9, 1], [7, 3, 9, 1], None),
        ([0, 1, 2, 3], [70, 3, 9, 1], None),  # New predictions, beside a split of the labels.
        (pd.to_datetime([7, 3, 9, 1], unit="D"), pd.to_datetime([7, 3, 9, 1], unit="D"), None),
    ],
)
def test_an_index_without_a_name(suffix, ours, theirs, row, mep):
    SCORES.set_axis(ours).to_csv("s.csv")
    getattr(MASK.set_axis(theirs), f"to_{suffix}")(f"m.{suffix}")
    said = mep(f"stats s.csv --mask m.{suffix} -q", status=0 if row is None else 2).err
    assert said == "" if row is None else f"row {row} has '{ours[row]}' in the index" in said


def test_names_that_tell_nothing_leave_the_order(mep):
    Path("s.csv").write_text("score,score,score\n2.5,3.5,0.5\n")
    mep("project s.csv:* --header --positive-columns 0 --margin 1")
    mep("verify s.mep.csv --scores s.csv:* --header --positive-columns 0 --margin 1")


def test_ids_that_are_pandas_index(mep):
    SCORES.set_axis(pd.Index([7, 3, 9, 1], name="id")).to_parquet("s.parquet")
    MASK.set_axis(pd.Index([3, 7, 9, 1], name="id")).to_parquet("m.parquet")
    assert "row 0 has '7'" in mep("stats s.parquet --mask m.parquet -q", status=2).err


@pytest.mark.parametrize("ids", [["a", None, "c", "d"], [7, None, 9, 10]])
def test_null_ids_agree_across_formats(ids, mep):
    save(SCORES.assign(id=pd.array(ids)), "s.csv")
    save(MASK.assign(id=pd.array(ids)), "m.parquet")
    assert mep("stats s.csv:cat,dog,fox --mask m.parquet:cat,dog,fox -q").err == ""


def test_shards_whose_columns_differ_in_order(mep):
    os.mkdir("in")
    save(SCORES.assign(y=FOUR_LABELS), "in/0.csv")
    save(SCORES.iloc[:, ::-1].assign(y=FOUR_LABELS), "in/1.csv")
    assert "'cat', 'dog', 'fox'" in mep("project in --labels :y --margin 1 -o out", status=2).err
    mep("project in:cat,dog,fox --labels :y --margin 1 -o out")
    assert pd.read_csv("out/1.csv")[ANIMALS].to_numpy().tolist() == FOUR_TARGETS


@pytest.mark.parametrize("ids", [list("abcd"), [7, 8, 9, 10]])
@pytest.mark.parametrize("other", ["m.csv", "m.parquet"])
def test_lines_whose_ids_differ(ids, other, mep):
    save(SCORES.assign(image_id=ids), "s.csv")
    job = f"project s.csv:cat,dog,fox --mask {other}:cat,dog,fox --margin 1 -q --chunk-rows 1"
    save(MASK.assign(image_id=ids), other)
    assert mep(job).err == ""
    save(MASK.assign(image_id=ids).iloc[[0, 1, 3, 2]], other)
    said = mep(job, status=2).err
    assert f"row 2 has '{ids[2]}'" in said and f"but '{ids[3]}'" in said


def pair(mep, ours, theirs, status=0):
    for folder, names, array in (("s", ours, FOUR_ROWS), ("y", theirs, FOUR_LABELS)):
        os.mkdir(folder)
        for name in names.split():
            np.save(f"{folder}/{name}.npy", array)
    return mep("stats s --labels y -q", status).err


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("part-0 part-1", "part-2 part-3"), ("x-10 x-11", "y-20 y-21"), ("a b", "b c")],
)
def test_shards_whose_names_disagree(ours, theirs, mep):
    assert "do not pair up" in pair(mep, ours, theirs, status=2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("test train", "y_test y_train"), ("fp32-0 fp32-1", "int8_00 int8_01"), ("scores", "labels")],
)
def test_shards_whose_names_agree(ours, theirs, mep):
    assert pair(mep, ours, theirs) == ""
