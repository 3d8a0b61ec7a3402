"""Delimited text and JSON Lines."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from support.cases import expected
from support.files import json_lines
from support.oracles import assert_same_bits

ROWS = "2.0,3.0,0.5\n5.5,3.0,-inf\n"
TARGETS = [[3, 2, 0.5], [5.5, 3, -np.inf]]
SAME = {
    "comma": ROWS,
    "no last newline": ROWS.strip(),
    "tab": ROWS.replace(",", "\t"),
    "decimal commas": "a;b;c\n" + ROWS.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": ROWS.replace(",", " ").replace(".", ","),
    "quoted decimal commas": '"2,0","3,0","0,5"\n"5,5","3,0",-inf\n',
    "aligned": "  2.0   3.0  0.5\n  5.5   3.0 -inf\n",
    "padded": ROWS.replace(",", " , "),
    "delimiter at the end": ROWS.replace("\n", ",\n"),
    "BOM": "\ufeffa,b,c\n" + ROWS,
    "CRLF": ("a,b,c\n" + ROWS).replace("\n", "\r\n"),
    "CR": ROWS.replace("\n", "\r"),
    "UTF-16": ("a,b,c\n" + ROWS).encode("utf-16"),
    "blank lines": "\n\n" + ROWS.replace("\n", "\n  \n"),
    "title": "Logits of run 7, at 0.5\n\na,b,c\n" + ROWS,
    "padded title": "Logits,,\na,b,c\n" + ROWS,
    "comments": "# it's a 5\" disk\n# a,b,c\n" + ROWS.replace("\n", "\n# 1.0,2.0,3.0\n"),
    "comment above pandas": "# a,b,c\n0,1,2\n" + ROWS,
    "pandas": ",0,1,2\n0,2.0,3.0,0.5\n1,5.5,3.0,-inf\n",
    "pandas, no index": "0,1,2\n" + ROWS,
    "pandas, saved twice": ",Unnamed: 0,0,1,2\n0,0,2.0,3.0,0.5\n1,1,5.5,3.0,-inf\n",
    "pandas, with ids": "id,0,1,2\nx,2.0,3.0,0.5\ny,5.5,3.0,-inf\n",
    "R": '"a","b","c"\n"1",2.0,3.0,0.5\n"2",5.5,3.0,-Inf\n',
    "text over two lines": 'a,b,c,note\n2.0,3.0,0.5,"x\n""y"", 1"\n5.5,3.0,-inf,#z\n',
    "pandas, counting from 1": ",1,2,3\nx,2.0,3.0,0.5\ny,5.5,3.0,-inf\n",
    "title as wide as pandas' header": "Logits, model A, test\n0,1,2\n" + ROWS,
    "comment below the header": "a,b,c\n# units\n" + ROWS,
    "two levels": "p,p,p\na,b,c\n" + ROWS,
    "two levels of distinct names": "x,y,z\na,b,c\n" + ROWS,
    "units": "a,b,c\nnats,nats,nats\n" + ROWS,
    "a rule below the header": "a b c\n- -- ---\n" + ROWS.replace(",", " "),
    "a Series of lists": '0\n"[2.0, 3.0, 0.5]"\n"[5.5, 3, -inf]"\n',
    "list(row)": 'x\n"[np.float64(2.0), np.float32(3.0), 0.5]"\n"[5.5, 3, np.float64(-inf)]"\n',
    "typeset minus": ROWS.replace("-", "\N{MINUS SIGN}"),
    "empty row above pandas' header": "Logits,,,\n,,,\n,0,1,2\n0,2.0,3.0,0.5\n1,5.5,3.0,-inf\n",
    "comment above lists": "# scores\n[2, 3, 0.5]\n[5.5, 3, -inf]\n",
    "integers first": "2,3,5e-1\n5.5,3.0,-Infinity\n",
    "lists in cells": 'id,x\n1,"[2.0, 3.0, 0.5]"\n2,"[5.5, 3, -inf]"\n',
    "printed arrays": 'x\n"[2.  3.\n 0.5]"\n[ 5.5  3.  -inf]\n',
    "JSON arrays": "[2, 3, 0.5]\n\n[5.5,3,-Infinity]",
    "JSON objects": '{"id": 1, "x": [2, 3, 0.5]}\n{"x": [5.5, 3, -Infinity], "id": 2}\n',
    "JSON records": '{"a": 2, "b": 3.0, "c": 0.5}\n{"a": 5.5, "b": 3, "c": -Infinity}\n',
}


def save(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize("form", SAME)
def test_forms_that_mean_the_same(form, mep):
    save("in.csv", SAME[form])
    save("m.txt", "1,0,0\n1,0,0\n")
    mep("project in.csv --mask m.txt --margin 1 -o t.npy")
    assert np.load("t.npy").tolist() == TARGETS
    written = mep("project in.csv --mask m.txt --margin 1 --json").json["output"]
    mep(f"verify {written} --scores in.csv --mask m.txt --margin 1")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("0,1,2\n4,5,6\n", "--header or --no-header"),
        ("2.0,3.0,0.5\n5.5,3.0\n2.0,3.0,0.5\n", "line 2 has 2 fields"),
        ("2.0,3.0\n5.5,3.0,1.0\n2.0,3.0,0.5\n", "line 1 has 2 fields"),
        ("2.0,abc,0.5\n5.5,3.0,1.0\n", "line 1, column '1': 'abc'"),
        ("a,b,c\n2.0,3.0,0.5\n5.5,1_0,1.0\n", "line 3, column 'b'"),
        ("a,b,c\n2.0,,0.5\n5.5,,1.0\n", "row 0, column 1 is NaN or null"),
        ("id,a,b\n7,2.0,3.0\n8,5.5,1.0\n", "which of 'id', 'a', 'b'"),
        ("1.5\n2.5\n", "not a score matrix"),
        ("a,b\n2.0,3.0\n#N/A,1.0\n", "row 1, column 0 is NaN or null"),
        ("a,b\n#DIV/0!,3.0\n2.0,1.0\n", "line 2"),
        ("a,b\nERR,ERR\n2.0,1.0\n", "Line 2 of in.csv was taken for a header"),
        ('a,b\n"1,200","3,500"\n"2,100",1\n', "line 2"),
        ('[{"x": [2, 3]}, {"x": [2, 3]}]', "not JSON Lines"),
        ("a,b,c\n2.0,3.0,(1.5)\n2.0,3.0,(2.5)\n", "'(1.5)' is not a number"),
        ("# scores\n" + '{"x": [0.1, 0.2, 0.3, 0.4]}\n' * 2, "line 2 has a list"),
        ("hello\n", "not a score matrix"),
        ('x\n"[1.0, ..., 2.0]"\n"[1.0, 2.0, 3.0]"\n', "cut with '...'"),
        ('a,b,c\n2.0,3.0,x\n2.0,3.0,"y\n', "never closes"),
        ("a;b\n" + "1,5;2,5\n" * 300 + "1.234;1\n", "point among decimal commas"),
        ("[2, 3]\n[2, null]\n", "row 1, column 1 is NaN or null"),
        ("[2, 3]\n[2, true]\n", "line 2"),
        ("[2, 3]\n[2, 3\n", "line 2"),
        ("[2, 3]\n[2,, 3]\n", "line 2"),
        ("[2, 3]\n[[2, 3]]\n", "line 2"),
        ('{"x": [2, 3]}\n{"x": [2, 3]\n', "line 2"),
        ('{"x": [2, 3]}\n{"y": 1}\n', "row 1 is null"),
        ("[\n [2, 3],\n [2, 3]\n]\n", "one row a line"),
        ("[" * 40 + "1" + "]" * 40, "limit of 32"),
    ],
)
def test_refusals(content, words, refused):
    save("in.csv", content)
    save("y.txt", "0\n" * (302 if ";" in content else 2))
    refused("project in.csv --labels y.txt --margin 1 -o t.npy", words)


def test_the_flags_settle_a_first_line_of_numbers(mep, refused):
    save("in.csv", "0,1,2\n2,3,0\n")
    np.save("one.npy", [0])
    np.save("two.npy", [0, 0])
    mep("project in.csv --labels one.npy --margin 1 --header")
    assert Path("in.mep.csv").read_text() == "0,1,2\n3.0,2.0,0.0\n"
    assert mep("project in.csv --labels two.npy --margin 1 --no-header --json").json["rows"] == 2
    save("in.csv", ROWS)
    pd.Series([0, 0]).to_csv("y.csv", index=False)
    np.save("s.npy", np.array(TARGETS))
    refused("project s.npy --labels y.csv --margin 1", "2 rows", "has 3", "--header")
    mep("project s.npy --labels y.csv --margin 1 --header")
    refused("project s.npy --labels two.npy --margin 1 --header", "--header")


def test_floats_after_the_first_thousand_rows(projected, mep):
    scores = np.array([[2, 3]] * 1500 + [[2.5, 3.25]])
    np.savetxt("in.txt", scores, "%g")
    np.savetxt("y.txt", np.zeros(1501))
    assert_same_bits(projected("in.txt", "--labels y.txt"), expected(scores, [1, 0]))


def test_carried_text_stays_as_it_was(mep):
    save("in.csv", 'zip;a;note;b;y;price\n007;2,0;"x;""y""";3,0;0;1,50\n010;5,0;;3,0;0;2\n')
    mep("project in.csv:a,b --labels :y --margin 1")
    assert (
        Path("in.mep.csv").read_text()
        == 'zip;a;note;b;y;price\n007;3,0;"x;""y""";2,0;0;1,50\n010;5,0;;3,0;0;2\n'
    )
    mep("project in.csv:a,b --labels :y --margin 1 -o t.parquet:z")
    first = {"zip": "007", "a": 2, "note": 'x;"y"', "b": 3, "y": 0, "price": "1,50", "z": [3, 2]}
    assert pq.read_table("t.parquet").to_pylist()[0] == first


def test_json_members_stay_as_they_were(mep, refused):
    line = '{"id": 123456789012345678901, "x": [2, 3], "y": 0, "price": 1.50, "tags": {"é": []}}\n'
    save("in.jsonl", line * 1200 + '{"x": [2, 3], "y": [0], "late": true}\n'.replace("[0]", "0"))
    mep("project in.jsonl --labels :y --margin 1")
    written = Path("in.mep.jsonl").read_text().splitlines(keepends=True)
    assert written[0] == line.replace("[2, 3]", "[3.0, 2.0]")
    assert written[-1] == '{"x": [3.0, 2.0], "y": 0, "late": true}\n'
    refused("project in.jsonl --labels :y --margin 1 -o t.parquet", "line 1201", "'late'")
    save("in.jsonl", '{"id": 7, "name": "a", "x": [2, 3], "y": 0}\n')
    mep("project in.jsonl --labels :y --margin 1 -o t.parquet")
    assert pq.read_table("t.parquet").to_pylist() == [{"id": 7, "name": "a", "x": [3, 2], "y": 0}]
    mep("project in.jsonl --labels :y --margin 1 -o t.csv")
    assert Path("t.csv").read_text() == 'id,name,x,y\n7,a,"[3.0, 2.0]",0\n'


def test_json_members_get_the_types_of_the_first_lines(mep, refused):
    lines = [
        {"flag": True, "loss": 1, "tags": ["é"], "spans": [[1, 2]], "odd": 1, "id": 2**64},
        {"flag": None, "loss": -np.inf, "tags": [], "spans": None, "odd": {"a": 1}, "id": 1},
    ]
    text = "".join(json.dumps({"x": [2, 3], **line}) + "\n" for line in lines)
    save("in.jsonl", text)
    job = "project in.jsonl:x --top 1 --margin 1 -o t.parquet"
    mep(job)
    as_text = [line | {key: json.dumps(line[key]) for key in ("odd", "id")} for line in lines]
    assert pq.read_table("t.parquet").drop_columns("x").to_pylist() == as_text
    save("in.jsonl", text * 600 + '{"x": [2, 3], "loss": "high"}')
    refused(job, "'loss' is not always double")


def save_members(*values):
    save("in.jsonl", "".join(json.dumps({"x": [2, 3], "m": value}) + "\n" for value in values))
    return "project in.jsonl:x --top 1 --margin 1 -o t.parquet"


@pytest.mark.parametrize(
    ("first", "late"),
    [(1, "007"), (1, 2.5), (1, 2**63), (1.5, 2**53 + 1), (True, 1), ([1], 2), (["a"], [True])],
)
def test_a_late_json_member_is_not_changed_to_fit_its_column(refused, first, late):
    refused(save_members(*[first] * 1200, late), "'m' is not always")


def test_json_numbers_change_type_only_if_they_keep_their_value(mep):
    mep(save_members(*[-(2**63)] * 1200, 2.0))
    assert pq.read_table("t.parquet")["m"].to_pylist()[-2:] == [-(2**63), 2]
    mep(save_members(1.5, 2**53 + 1))
    assert pq.read_table("t.parquet")["m"].to_pylist() == ["1.5", str(2**53 + 1)]


def test_half_of_a_character_is_carried_only_as_json(mep, refused):
    cut = "a\ud83d"
    refused(save_members(cut), "lone surrogate")
    mep("project in.jsonl:x --top 1 --margin 1")
    assert json.loads(Path("in.mep.jsonl").read_text())["m"] == cut


def test_polars_writes_minus_infinity_as_null_which_stays_null(mep):
    pl.DataFrame({"x": [[2.0, -np.inf], [2.0, 3.0]], "y": [0, 0]}).write_ndjson("in.jsonl")
    assert (
        mep("project in.jsonl --labels :y --margin 1 --on-invalid keep --json").json["rows_invalid"]
        == 1
    )
    assert [line["x"] for line in json_lines("in.mep.jsonl")] == [[2, None], [3, 2]]


@pytest.mark.parametrize("template", ["{}\n", "[{}]\n", 'x\n"[{}]"\n', '{{"x": [{}]}}\n'])
@pytest.mark.slow
def test_lines_of_several_megabytes(template, projected):
    scores = np.random.default_rng(0).standard_normal((1, 120_000))
    save("in", template.format(",".join(map(repr, scores[0].tolist()))))
    np.save("y.npy", [7])
    assert_same_bits(projected("in"), expected(scores, np.arange(120_000) == 7))


@pytest.mark.slow
def test_a_line_over_the_limit(refused, sample):
    save("in.csv", gzip.compress(ROWS.encode()) + gzip.compress(b"1.5," * 2**20) * 65)
    refused("project in.csv --labels y.npy --margin 1", "line 3", "256 MB")


def test_integers_above_floats_need_the_flag_unless_a_count_can_tell(mep, refused):
    save("in.csv", "1,2,3\n" + ROWS)
    np.save("row.npy", [[1, 0, 0]])
    np.save("y.npy", [0, 0, 0])
    refused("project in.csv --mask row.npy --margin 1", "--header or --no-header")
    assert mep("project in.csv --mask row.npy --margin 1 --header --json").json["rows"] == 2
    assert mep("project in.csv --labels y.npy --margin 1 --json").json["rows"] == 3
    save("in.csv", "a,b,c\n0,1,2\n" + ROWS)
    refused("stats in.csv --mask row.npy", "line 2", "--header or --no-header")
    assert mep("stats in.csv --mask row.npy --no-header --json").json["rows"] == 3


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251", "shift_jis"])
def test_carried_text_keeps_its_encoding(encoding, mep):
    text = 'Имя,p0,p1,y\n#Привет,{},0\n"a, ""b""",{},0\n x,{},0\n'
    save("in.csv", text.format(*["2.0,3.0"] * 3).encode(encoding))
    mep(f"project in.csv --labels :y --margin 1 --encoding {encoding}")
    assert Path("in.mep.csv").read_bytes() == text.format(*["3.0,2.0"] * 3).encode(encoding)


def test_a_class_that_appears_late_is_not_left_out(refused):
    save(
        "in.jsonl",
        '{"p0": 0.1, "p1": 0.2, "y": 0}\n' * 1200 + '{"p0": 0.1, "p1": 0.2, "p2": 0.9, "y": 0}',
    )
    refused("project in.jsonl:p* --labels :y --margin 1", "line 1201", "'p2'")
