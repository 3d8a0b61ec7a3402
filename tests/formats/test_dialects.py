"""Delimited text is read rightly or refused with a fix that works. No line or column vanishes."""

import csv
import io
import json
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support.cases import FOUR_LABELS, FOUR_ROWS, FOUR_TARGETS
from support.files import json_lines, save_table

from mep_cli.formats.text.splitting import Splitter


def run(mep, text, options, name="in.txt"):
    """Projects and verifies. Returns the text that was written."""
    Path(name).write_text(text)
    source, _, options = options.partition(" ")
    job = f"{options} --margin 1"
    written = mep(f"project {name}{source} {job} --json").json["output"]
    mep(f"verify {written}{source} --scores {name}{source} {job}")
    return Path(written).read_text()


@pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|", " | "])
@pytest.mark.parametrize("name", ["run 0.1", "2026-01-01 10:00:00", "top 5 of 9"])
@pytest.mark.parametrize("header", ["", "name,cat,dog\n"])
def test_spaces_inside_cells_separate_nothing(delimiter, name, header, mep):
    text = f"{header}{name},0.25,0.75\n{name},0.5,0.125\n".replace(",", delimiter)
    Path("in.txt").write_text(text)
    np.save("y.npy", [0, 1])
    mep("project in.txt --labels y.npy --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == [[1, 0], [-0.1875, 0.8125]]


@pytest.mark.parametrize(
    ("line", "readings"),
    [
        ("1 2\t2.0\t3.0", {"tab": ("1,2", "1 2\t3.0\t2.0"), "space": ("2,3", "1 2 3.0 2.0")}),
        ("2.0\t3.0,2.0,3.0", {"tab": None, "comma": ("1,2", "2.0\t3.0,3.0,2.0")}),
    ],
)
def test_two_readings_are_asked_about(line, readings, mep, refused):
    Path("in.txt").write_text(f"{line}\n")
    flags = [f"--delimiter {name}" for name in readings]
    refused("project in.txt --positive-columns 0 --margin 1", *flags)
    for name, (columns, wanted) in filter(lambda pair: pair[1], readings.items()):
        options = f":{columns} --positive-columns 0 --delimiter {name}"
        assert run(mep, f"{line}\n", options) == f"{wanted}\n"


def test_the_delimiter_speaks_of_the_scores_and_leaves_other_files_alone(mep, refused):
    Path("m.csv").write_text("1,0\n")
    assert run(mep, "a:b\n2.0:3.0\n", " --mask m.csv --delimiter :") == "a:b\n3.0:2.0\n"
    Path("y.txt").write_text("class 1\nclass 1\n")
    text = "class 1\tclass 2\n2.0\t3.0\n2.0\t3.0\n"
    assert run(mep, text, " --labels y.txt --delimiter tab").endswith("3.0\t2.0\n")
    refused("project in.txt --top 1 --margin 1 --delimiter ;", "--delimiter", "Leave it out")
    refused("project in.txt --top 1 --margin 1 --delimiter ab", "one of tab")
    np.save("s.npy", FOUR_ROWS)
    refused("project s.npy --top 1 --margin 1 --quote none", "--quote", "no input")


PASSAGES = [
    "good",
    '"An opening quote',
    "plain",
    'a pipe of 12"',
    '"Whole"',
    'say "a" twice',
    "end",
]


@pytest.mark.parametrize("lead", [0, 300])
@pytest.mark.parametrize("options", ["", " --quote none", " --chunk-rows 2"])
def test_stray_quotes_in_a_tsv_are_text(lead, options, mep):
    text = "".join(f"{{0}}\t{passage}\tbad\n" for passage in ["fine"] * lead + PASSAGES)
    Path("in.tsv").write_text(text.format("2.5\t3.5"))
    mep(f"project in.tsv:0,1 --positive-columns 0 --margin 1{options}")
    assert Path("in.mep.tsv").read_text() == text.format("3.5\t2.5")


def test_stray_quotes_elsewhere_are_asked_about(mep, refused):
    text = 'a,b,note\n{0},"opening\n{0},closing"\n'
    Path("in.txt").write_text(text.format("2.0,3.0"))
    refused("project in.txt --top 1 --margin 1", "line 2", "--quote none or --quote double")
    job = " --positive-columns 0 --quote"
    assert run(mep, text.format("2.0,3.0"), f"{job} none") == text.format("3.0,2.0")
    kept = 'a,b,note\n3.0,2.0,"opening\n2.0,3.0,closing"\n'
    assert run(mep, text.format("2.0,3.0"), f"{job} double") == kept

    text = 'a\tb\tp\tq\n2.0\t3.0\tx\ty\n2.0\t3.0\t"x, z\ty"\n2.0\t3.0\tx\ty\n'
    Path("in.txt").write_text(text)
    refused("project in.txt --top 1 --margin 1", "line 3", "--quote none")
    mep(f"project in.txt{job} none --margin 1 -o t.csv")
    mep(f"verify t.csv --scores in.txt{job} none --margin 1")
    assert pd.read_csv("t.csv")["p"].tolist() == ["x", '"x, z', "x"]


@pytest.mark.parametrize("delimiter", [",", "\t", ";", " "])
def test_splitting_agrees_with_the_csv_module(delimiter):
    rng = random.Random(0)
    pieces = ["a", "1", '"', delimiter, "\n", "\r\n", " b"]
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL) * 100:
        rows = [
            ["x" + "".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(3)]
            for _ in range(4)
        ]
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
        lines = text.getvalue().splitlines(keepends=True)
        items = list(Splitter(delimiter, "double").items(lines))
        assert [item.cells for item in items] == rows
        assert "".join(f"{delimiter.join(i.written)}\r\n" for i in items) == text.getvalue()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tag,a,b\nok,0.1,0.9\n#tag, with comma,0.3,0.2\nok,0.5,0.2\n", "line 3"),
        ("text,a,b\nfoo,timeout,error\nbar,0.1,0.9\nbaz,0.3,0.2\n", "line 2 is a row or part of"),
        ("text,a,b,y\nfoo,timeout,error,none\nbar,0.1,0.9,0\n", "line 2 is a row or part of"),
        ("a,b\nERR,ERR\n2.0,1.0\n", "line 2 is a row or part of"),
        ("id,0.1,0.5\nx,2.0,3.0\n", "--header or --no-header"),
        (",0.1,0.5\nx,2.0,3.0\n", "--header or --no-header"),
        (",p,p\n,0.1,0.5\nx,2.0,3.0\n", "line 2 is a row or column names"),
        ("p,p\n1,2\n2.0,3.0\n", "line 2 is a row or column names"),
        ("cat,dog,confidence\n0.1,0.9,0.9\n", "in.csv:cat,dog"),
        ("p_cat,p_dog,p_fox,max_prob\n0.1,0.9,0.0,0.9\n", "'max_prob'"),
        ("a,b,c\n0.1,50%,0.9\n0.5,20%,0.3\n", "column 'b' holds '50%'"),
        ("a,b,c\n0.1,0.9,$5\n0.5,0.3,$2\n", "column 'c' holds '$5'"),
        ('a,b,c\n"1,200.5",0.9,0.1\n', "column 'a' holds '1,200.5'"),
        ("a,b,c\ntensor(2.5),0.9,0.1\n", "column 'a' holds 'tensor(2.5)'"),
        ("a,b,c\n0.9,0.1,<0.01\n", "column 'c' holds '<0.01'"),
        ('{"a": 0.5, "b": "3.5", "c": 0.1}\n', "column 'b' holds '3.5'"),
        ("id,a,b\nimg0,timeout\nimg1,1.5,2.5\nimg2,1.5,2.5\n", "line 2"),
        ("cat_prob,dog_prob,confidence\n0.1,0.9,0.9\n", "'confidence'"),
        ("p.cat,p.dog,loss,entropy\n0.1,0.9,0.9,0.9\n", "'loss'"),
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
        ("p,p\na,b\n", "", " "),
        (",x,y\n,a,b\n", "7,", " "),
        ("x,y\na,b\n", "", " --header"),
        ("x,y\na,b\n", "", ":a,b "),
        ("a,b\n%,%\n", "", " --header"),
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
    written = run(mep, "p,p\n2,3\n2.0,3.0\n", " --positive-columns 0 --no-header")
    assert written == "p,p\n3.0,2.0\n3.0,2.0\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("img0,error,error\nimg1,2.0,3.0\n", "line 1 repeats one word"),
        ("id,a,b\nx,2.0,3.0\nTotal,2.0,3.0\n", "'Total', was read as a row"),
        ("id,a,b\nTotal,2.0,3.0\nx,2.0,3.0\n", ""),
    ],
)
def test_a_line_that_is_likely_something_else_gets_a_warning(text, words, mep):
    Path("in.csv").write_text(text)
    said = mep("stats in.csv --top 1 -q").err
    assert words in said and bool(words) == bool(said)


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
    written = run(mep, f"{header}\n2.0,3.0,0.0{ending}\n", " --positive-columns 0")
    assert written == f"{header}{ending}\n3.0,2.0,0.0{ending}\n"


def test_a_name_that_may_end_in_a_score(mep, refused):
    Path("in.txt").write_text("img1 2.0\t3.0\t0.5\n")
    np.save("y.npy", [2])
    refused("project in.txt --labels y.npy --margin 1", "--delimiter space")
    assert "--delimiter space" in mep("stats in.txt --top 1 -q").err
    written = run(mep, "img1 2.0\t3.0\t0.5\n", " --positive-columns 0 --delimiter space")
    assert written == "img1 3.0 2.0 0.5\n"


def test_a_title_with_a_number_above_one_column(mep):
    np.save("s.npy", FOUR_ROWS)
    Path("y.txt").write_text("Run 3 labels\nlabel\n0\n2\n1\n0\n")
    mep("project s.npy --labels y.txt --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == FOUR_TARGETS


def test_comments_among_rows_are_counted(mep):
    Path("in.csv").write_text("id,a,b\nx,2.0,3.0\n# epoch 2\ny,2.0,3.0\n")
    summary = mep("project in.csv --top 1 --margin 1 --json").json
    assert summary["rows"] == 2 and "1 comment line" in summary["notes"][0]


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
    message = refused(f"project in.{suffix} --labels :y --margin 1", "'confidence'")
    first = shlex.split(message.split("one of:")[1])[0]
    mep(f"project {first} --labels :y --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == FOUR_TARGETS
    mep(f"project {first} --labels :y --margin 1")
    mep(f"verify in.mep.{suffix} --scores {first} --labels :y --margin 1")


def test_every_argument_that_is_suggested_works(mep, refused):
    names = [f"{'class' * 9}{chr(97 + i % 26)}{chr(97 + i // 26)}" for i in range(60)]
    Path("in").mkdir()
    for columns in (names, [f"p{i}" for i in range(60)]):
        pd.DataFrame(np.full((2, 60), 0.5), columns=columns).assign(pos=7).to_parquet(
            "in/0.parquet"
        )
        message = mep("stats in --top 1", status=2).err
        suggested = shlex.split(message.split("one of:")[1])
        assert suggested and all(re.match("in:", argument) for argument in suggested)
        for argument in suggested:
            mep(["stats", argument, "--top", "1"])


def lines_of(rows, template):
    return "".join(
        template(i + 1, row, y) + "\n"
        for i, (row, y) in enumerate(zip(rows, FOUR_LABELS, strict=True))
    )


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
    mep("project in.csv --positive-columns 0 --margin 1 -o t.parquet")
    assert pq.read_table("t.parquet").to_pylist() == [{"a": 3, "b": 2, "note": "x", "note.1": "y"}]


@pytest.mark.parametrize("suffix", ["parquet", "feather", "jsonl"])
def test_lists_as_strings_go_back_as_strings(suffix, mep):
    columns = {"q": [1, 2, 3, 4], "ids": ["[7, 8, 9]"] * 4, "x": list(map(str, FOUR_ROWS))}
    frame = pd.DataFrame(columns).assign(y=np.add(FOUR_LABELS, 7), z=FOUR_LABELS)
    if suffix == "jsonl":
        frame.to_json("in.jsonl", orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(f"in.{suffix}")
    assert f"in.{suffix}:x" in mep(f"project in.{suffix} --labels :z --margin 1", status=2).err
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


def test_rows_that_look_like_something_else(mep):
    assert (
        run(mep, 'x,y\n"[2, 3]",[0]\n[],[]\n', ":x --labels :y") == 'x,y\n"[3.0, 2.0]",[0]\n[],[]\n'
    )
    assert run(mep, "a,b,y\n2,3,0\n0.5,0.5,\n", " --labels :y") == "a,b,y\n3.0,2.0,0\n0.5,0.5,\n"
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
