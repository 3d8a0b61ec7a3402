"""Headers, titles and comments are told from the rows of a text. No line vanishes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.cases import FOUR_LABELS, FOUR_ROWS, FOUR_TARGETS
from support.texts import lines_of, run


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tag,p0,p1\nok,0.1,0.9\n#tag, with comma,0.3,0.2\nok,0.5,0.2\n", "line 3"),
        ("text,a,b\nfoo,timeout,error\nbar,0.1,0.9\nbaz,0.3,0.2\n", "line 2 is a row or part of"),
        ("text,a,b,y\nfoo,timeout,error,none\nbar,0.1,0.9,0\n", "line 2 is a row or part of"),
        ("a,b\nERR,ERR\n2.0,1.0\n", "line 2 is a row or part of"),
        ("id,0.1,0.5\nx,2.0,3.0\n", "--header or --no-header"),
        (",0.1,0.5\nx,2.0,3.0\n", "--header or --no-header"),
        (",p,p\n,0.1,0.5\nx,2.0,3.0\n", "line 2 is a row or column names"),
        ("p,p\n1,2\n2.0,3.0\n", "line 2 is a row or column names"),
        ("cat,dog,confidence\n0.1,0.9,0.9\n", "which of 'cat', 'dog', 'confidence'"),
        ("a,b,c\n0.1,50%,0.9\n0.5,20%,0.3\n", "column 'b' holds '50%'"),
        ("a,b,c\n0.1,0.9,$5\n0.5,0.3,$2\n", "column 'c' holds '$5'"),
        ('a,b,c\n"1,200.5",0.9,0.1\n', "column 'a' holds '1,200.5'"),
        ("a,b,c\ntensor(2.5),0.9,0.1\n", "column 'a' holds 'tensor(2.5)'"),
        ("a,b,c\n0.9,0.1,<0.01\n", "column 'c' holds '<0.01'"),
        ('{"a": 0.5, "b": "3.5", "c": 0.1}\n', "column 'b' holds '3.5'"),
        ("id,a,b\nimg0,timeout\nimg1,1.5,2.5\nimg2,1.5,2.5\n", "line 2"),
        ("0.1,low,0.9\n0.5,high,0.3\n", "column '1' holds 'low'"),
        ("0,1,2\n0.5,0.2,0.1\n0,1,2\n0.5,0.2,0.1\n", "--header"),
        (",0,1\n0,0.5,0.2\n,0,1\n0,0.5,0.2\n", "line 3 repeats the header"),
        ("0,1\n" + "0.5,0.2\n" * 300 + "0,1\n0.5,0.2\n", "line 302 repeats the header"),
        ('x\n"tensor([2.5000, 3.5000])"\n', "'tensor([2.5000, 3.5000])'"),
        ('x,n\n"Float32[2.5, 3.5]",1\n', "'Float32[2.5, 3.5]'"),
        ('{"x": "array([2.5, 3.5])"}\n', "'array([2.5, 3.5])'"),
    ],
)
def test_nothing_vanishes(text, words, refused):
    Path("in.csv").write_text(text)
    refused("project in.csv --top 1 --margin 1", words)


@pytest.mark.parametrize(
    ("levels", "index"),
    [
        ([["p"], ["cat", "dog", "fox"]], None),
        ([["m"], ["p"], ["cat", "dog", "fox"]], pd.Index(list("abcd"), name="id")),
        ([["cat", "dog", "fox"], ["mean"]], pd.Index([7, 8, 9, 10], name="id")),
    ],
)
def test_the_levels_of_a_multi_index_are_carried(levels, index, mep):
    def table(rows):
        return pd.DataFrame(rows, index, pd.MultiIndex.from_product(levels), float).to_csv()

    np.save("y.npy", FOUR_LABELS)
    assert run(mep, table(FOUR_ROWS), ":cat,dog,fox --labels y.npy") == table(FOUR_TARGETS)
    mep("project in.txt:cat,dog,fox --labels y.npy --margin 1 -o t.csv:z")
    added = pd.read_csv("t.csv", header=list(range(len(levels))), index_col=0).iloc[:, -1]
    assert list(map(json.loads, added)) == FOUR_TARGETS


@pytest.mark.parametrize(
    ("top", "row", "options"),
    [
        ("p,p\na0,a1\n", "", " "),
        (",x,y\n,a0,a1\n", "7,", " "),
        ("x,y\na0,a1\n", "", " --header"),
        ("x,y\na,b\n", "", ":a,b "),
        ("a0,a1\n%,%\n", "", " --header"),
        ("id,0.1,0.5\n", "x,", " --header"),
        (",0.1,0.5\n", "7,", " --header"),
        (",0.1,0.5\n", "x,", " --header"),
        (",p,p\n,0.1,0.5\n", "7,", " --header"),
        (",p,p\n,1,2\n", "7,", " "),
        ("p,p\n1,2\n", "", " --header"),
        ("", "user_id,", " "),
    ],
)
def test_what_settles_a_header_where_no_count_can(top, row, options, mep):
    text = f"{top}{row}{{0}}\n{row}{{0}}\n"
    job = f"{options} --positive-columns 0"
    assert run(mep, text.format("2.0,3.0"), job) == text.format("3.0,2.0")


def test_integers_under_one_word_can_be_a_row(mep):
    written = run(mep, "p,p\n2,3\n2.0,3.0\n", ":* --positive-columns 0 --no-header")
    assert written == "p,p\n3.0,2.0\n3.0,2.0\n"


def test_a_total_among_the_rows_is_only_a_name(mep):
    Path("in.csv").write_text("id,a,b\nTotal,2.0,3.0\nx,2.0,3.0\n")
    assert not mep("stats in.csv:* --top 1 -q").err


@pytest.mark.parametrize("header", ["", "true label\n"])
@pytest.mark.parametrize("name", ["red fox", "top 5", "tench, Tinca tinca"])
def test_a_file_of_class_names(header, name, mep):
    pd.DataFrame([[2.0, 3.0]] * 2, columns=[name, "dog"]).to_csv("s.csv", index=False)
    Path("y.txt").write_text(f"{header}{name}\ndog\n")
    mep("project s.csv --labels y.txt --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == [[3, 2], [2, 3]]


@pytest.mark.parametrize(
    ("header", "groups", "advice", "flag", "mended"),
    [
        ("", "red fox\ndog\n", "add --no-header", "--no-header", None),
        ("a,b\n", "red fox\ndog\n", "put a line of column names", "", "g\nred fox\ndog\n"),
        ("a,b\n", "0\n5\n6\n", "add --header", "--header", None),
        ("", "0\n5\n6\n", "remove it", "", "5\n6\n"),
    ],
)
def test_advice_on_a_count_works(header, groups, advice, flag, mended, mep, refused):
    Path("s.csv").write_text(f"{header}2.5,3.5\n2.5,3.5\n")
    Path("g.txt").write_text(groups)
    Path("c.txt").write_text("dog\ndog\n")
    job = "stats s.csv --groups g.txt --column-groups c.txt"
    refused(job, advice)
    Path("g.txt").write_text(mended or groups)
    mep(f"{job} {flag}")


def test_a_title_with_a_number_above_one_column(mep):
    np.save("s.npy", FOUR_ROWS)
    Path("y.txt").write_text("Run 3 labels\nlabel\n0\n2\n1\n0\n")
    mep("project s.npy --labels y.txt --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == FOUR_TARGETS


def test_comments_among_rows_are_counted(mep):
    Path("in.csv").write_text("id,a,b\nx,2.0,3.0\n# epoch 2\ny,2.0,3.0\n")
    summary = mep("project in.csv:a,b --top 1 --margin 1 --json").json
    assert summary["rows"] == 2 and "1 comment line" in summary["notes"][0]


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("step", [1, 7])
def test_a_header_one_cell_short_is_over_row_names(delimiter, step, mep):
    def table(rows):
        body = lines_of(
            rows, lambda i, row, y: f'"{i * step}" {" ".join(map(str, map(float, row)))} {y}'
        )
        return f'"cat" "dog" "fox" "label"\n{body}'.replace(" ", delimiter)

    assert run(mep, table(FOUR_ROWS), " --labels :label") == table(FOUR_TARGETS)
    assert run(mep, table(FOUR_ROWS), " --labels :label --header") == table(FOUR_TARGETS)


def test_rows_that_look_like_something_else(mep):
    assert (
        run(mep, 'x,y\n"[2, 3]",[0]\n[],[]\n', ":x --labels :y") == 'x,y\n"[3.0, 2.0]",[0]\n[],[]\n'
    )
    assert (
        run(mep, "a,b,y\n2,3,0\n0.5,0.5,\n", ":a,b --labels :y") == "a,b,y\n3.0,2.0,0\n0.5,0.5,\n"
    )
    text = "q\ts\ty\nwhat is 2 + 2\t{}\t1\nwhat is 2 + 2\t{}\t0\n"
    assert run(mep, text.format(2.0, 3.0), ":s --by :q --mask :y") == text.format(3.0, 2.0)


@pytest.mark.parametrize("output", ["t.npy", "t.csv", "t.parquet"])
def test_verify_takes_the_header_flag_as_project_did(output, mep):
    Path("in.csv").write_text("1,2,3\n2,3,0\n2,3,0\n")
    Path("y.txt").write_text("1\n0\n")
    mep(f"project in.csv --labels y.txt --margin 1 --header -o {output}")
    mep(f"verify {output} --scores in.csv --labels y.txt --margin 1 --header")
    np.save("s.npy", [[2.0, 3.0, 0.0]])
    mep(f"project s.npy --labels y.txt --margin 1 --header -o {output}")
    mep(f"verify {output} --scores s.npy --labels y.txt --margin 1 --header")
