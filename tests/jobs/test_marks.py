"""Masks, labels, `where` and groups on the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.cases import expected
from support.files import save_table
from support.oracles import assert_same_bits


def test_masks_of_any_type(sample, projected):
    for dtype in ("i1", "u2", ">i8", "f2", "bfloat16", "f8"):
        np.save("m.npy", sample.mask.astype(dtype))
        assert_same_bits(projected("s.npy", "--mask m.npy"), sample.targets)
    pd.DataFrame(sample.mask).to_csv("words.csv")
    pd.DataFrame(sample.mask * 1).to_csv("digits.csv", index=False)
    Path("cases.csv").write_text(
        Path("words.csv").read_text().replace("True", "TRUE").replace("False", "false")
    )
    for name in ("words", "digits", "cases"):
        assert_same_bits(projected("s.npy", f"--mask {name}.csv"), sample.targets)


@pytest.mark.parametrize("value", [-1, 255, 0.9, np.nan])
def test_any_other_value_in_a_mask(value, sample, refused):
    mask = sample.mask.astype(type(value))
    mask[11, 3] = value
    np.save("m.npy", mask)
    refused("project s.npy --mask m.npy --margin 1 --chunk-rows 5", f"{value} at row 11, column 3")


def test_labels_of_any_form(sample, projected):
    y = sample.labels
    for labels in (y * 1.0, y[:, None], y.astype("u1"), np.column_stack([y, y, np.full(12, -100)])):
        np.save("y.npy", labels)
        assert_same_bits(projected("s.npy"), sample.targets)
    np.savetxt("y.txt", y)
    pd.DataFrame({"label": y}).to_csv("y.csv")
    Path("y.jsonl").write_text(
        "".join(f"{[int(i)] if row % 2 else i}\n" for row, i in enumerate(y))
    )
    for name in ("y.txt", "y.csv", "y.jsonl"):
        assert_same_bits(projected("s.npy", f"--labels {name}"), sample.targets)


def test_rows_without_a_label(mep, sample):
    labels = [[-100], [-1], [], None, [None], *[[int(i)] for i in sample.labels[5:]]]
    save_table("y.parquet", lists=labels, scalars=[ids[0] if ids else None for ids in labels])
    for column in ("lists", "scalars"):
        assert (
            mep(f"project s.npy --labels y.parquet:{column} --margin 0.3 --json").json[
                "rows_skipped"
            ]
            == 5
        )
        assert_same_bits(
            np.load("s.mep.npy"), np.concatenate([sample.scores[:5], sample.targets[5:]])
        )
    np.save("y.npy", np.full(12, -1))
    assert "Warning" in mep("project s.npy --labels y.npy --margin 1 -q").err


def test_mixed_up_or_misshapen(sample, refused):
    def check(flag, array, *words):
        np.save("bad.npy", array)
        refused(f"project s.npy {flag} bad.npy --margin 1", "bad.npy", *words)

    check("--mask", sample.labels, "--labels")
    check("--labels", sample.mask * 1, "--mask")
    check("--mask", sample.mask[1:], "(11, 5)", "(12, 5)")
    check("--mask", sample.mask[:, :1], "(12, 1)")
    check("--labels", sample.labels[1:], "(11,)", "(12, 5)")
    check("--labels", np.where(np.arange(12) == 7, 5, 0), "label 5 at row 7")
    check("--labels", sample.labels + 0.5, "not a class id")
    save_table(
        "y.parquet", id=range(12), mask=list(sample.mask * 1), holes=[[0, 1, None, 0, 0]] * 12
    )
    refused("project s.npy --labels y.parquet:mask --margin 1", "--mask")
    refused("project s.npy --labels y.parquet --margin 1", "which of 'id', 'mask'")
    refused("project s.npy --mask y.parquet:holes --margin 1", "row 0, column 2 is null")
    refused("project s.npy --margin 1", "--mask, --labels")
    refused("project s.npy --mask m.npy --labels y.npy --margin 1", "exactly one")


@pytest.mark.parametrize("rows", [7, 20])
def test_counts_that_differ_only_at_the_end(rows, sample, refused):
    np.savetxt("s.txt", sample.scores)
    np.savetxt("y.txt", np.ones(rows))
    for command in ("project s.txt --chunk-rows 2", "project s.npy", "verify s.txt", "stats s.txt"):
        refused(f"{command} --labels y.txt --margin 1", "has 12 rows", f"has {rows}.")


def test_one_row_for_all_and_where(sample, projected, refused):
    row, where = np.array([0, 1, 1, 0, 0]), np.random.default_rng(0).random((12, 5)) < 0.7
    np.save("w.npy", where)
    np.savetxt("s.txt", sample.scores)
    for shared in (row, row[None]):
        np.save("row.npy", shared)
        for scores in ("s.npy", "s.txt"):
            assert_same_bits(
                projected(scores, "--mask row.npy --where w.npy"),
                expected(sample.scores, row, where=where),
            )
        assert_same_bits(
            projected("s.npy", "--labels y.npy --where row.npy"),
            expected(sample.scores, sample.mask, where=row),
        )
    np.save("row.npy", row)
    np.save("s.npy", sample.scores[:5])
    np.savetxt("s.txt", sample.scores[:5])
    for scores in ("s.npy", "s.txt"):
        refused(f"project {scores} --mask row.npy --margin 1", "(1, 5)")


def test_groups(mep, projected, refused):
    scores = np.random.default_rng(0).random((6, 6), np.float32)
    scores[np.diag_indices(6)] = np.nan
    ids = np.array([2**62, 2**62 + 1, 2**62, -1, -1, 2**62 + 1])
    mask = (ids[:, None] == ids) & (ids >= 0)
    np.save("s.npy", scores)
    np.save("g.npy", ids)
    np.savetxt("g.txt", ids, "%d")
    save_table("g.parquet", name=["1", "1.0", "1", None, None, "1.0"])
    Path("g.csv").write_text("name\na\nb\na\nNA\nNA\nb\n")
    wanted = expected(scores, mask, where=~np.eye(6, dtype=bool))
    for source in ("g.npy", "g.txt", "g.parquet", "g.csv"):
        assert_same_bits(projected("s.npy", f"--groups {source}"), wanted)
    save_table("both.parquet", x=list(scores), g=ids)
    mep("project both.parquet --groups :g --margin 0.3 -o t.npy --chunk-rows 4")
    assert_same_bits(np.load("t.npy"), wanted)

    queries = np.nan_to_num(scores[:4])
    np.save("s.npy", queries)
    np.save("q.npy", ids[:4])
    assert_same_bits(
        projected("s.npy", "--groups q.npy --column-groups g.txt"), expected(queries, mask[:4])
    )
    refused("project s.npy --groups g.npy --margin 1", "6 ids", "4 rows", "--column-groups")
    refused("project s.npy --groups g.npy --column-groups g.txt --margin 1", "4 rows", "has 6")
    refused("project s.npy --mask g.npy --column-groups g.npy --margin 1", "--groups")


@pytest.mark.parametrize("rows", [1, 9])
def test_whether_lists_of_labels_are_a_mask_does_not_depend_on_the_chunk(rows, mep, refused):
    scores = [[0.0, 1, 2], [0.0, 1], [0.0, 1, 2]]
    save_table("in.parquet", x=scores, mask=[[0, 0, 2], None, [1, 0, 0]], y=[[0], [0, 1], [1] * 50])
    refused(f"project in.parquet:x --labels :mask --margin 1 --chunk-rows {rows}", "--mask")
    mep(f"project in.parquet:x --labels :y --margin 1 --norm l1 --chunk-rows {rows}")
    assert pd.read_parquet("in.mep.parquet")["x"].map(list).tolist() == [
        [2, 1, 1],
        [0, 1],
        [0, 1, 0],
    ]
