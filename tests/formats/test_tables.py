"""Parquet and Arrow."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cases import digits_like, expected
from support.files import json_lines, save_table, write_stream
from support.oracles import assert_same_bits

F8 = pa.float64()


def extension(kind, name, metadata):
    return pa.field(
        "x", kind, metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": metadata}
    )


def save_field(path, field, rows, **others):
    column = pa.array(rows, getattr(field.type, "storage_type", field.type)).cast(field.type)
    table = pa.Table.from_arrays([column], schema=pa.schema([field]))
    for name, values in others.items():
        table = table.append_column(name, pa.array(values))
    pq.write_table(table, path) if path.endswith("parquet") else write_stream(path, table)


def read(path):
    return pq.read_table(path) if path.endswith("parquet") else pa.ipc.open_stream(path).read_all()


NESTED, FLAT = (4, 3, 5), (4, 15)
FIELDS = {
    "list": (pa.field("x", pa.list_(F8)), (12, 5)),
    "large_list": (pa.field("x", pa.large_list(F8)), (12, 5)),
    "fixed_size_list": (pa.field("x", pa.list_(F8, 5)), (12, 5)),
    "nested": (pa.field("x", pa.list_(pa.list_(F8, 5))), NESTED),
    "tensor": (pa.field("x", pa.fixed_shape_tensor(F8, (3, 5))), FLAT),
    "Array2D": (
        extension(
            pa.list_(pa.list_(F8)),
            "datasets.features.features.Array2DExtensionType",
            '[[3, 5], "float64"]',
        ),
        NESTED,
    ),
    "Ray": (extension(pa.large_list(F8), "ray.data.arrow_tensor_v2", "[3, 5]"), FLAT),
}


@pytest.mark.parametrize("suffix", ["parquet", "arrows"])
@pytest.mark.parametrize("kind", FIELDS)
def test_the_output_keeps_the_type(kind, suffix, mep, sample):
    field, shape = FIELDS[kind]
    labels = sample.labels if shape[0] == 12 else sample.labels.reshape(4, 3)
    save_field(f"in.{suffix}", field, sample.scores.reshape(shape).tolist(), y=labels.tolist())
    mep(f"project in.{suffix} --labels :y --margin 0.3 --chunk-rows 3")
    before, after = read(f"in.{suffix}"), read(f"in.mep.{suffix}")
    assert after.schema.field("x").equals(before.schema.field("x"), check_metadata=True)
    assert after["x"].to_pylist() == sample.targets.reshape(shape).tolist()
    assert after["y"].equals(before["y"])
    assert (
        after.schema.metadata[b"mep.margin"] == b"0.3"
        and after.schema.metadata[b"mep.dtype"] == b"float64"
    )
    mep(f"project in.{suffix}:x --labels :y --margin 0.3 --dtype float32 -o out.{suffix}:z")
    assert (
        mep(f"verify out.{suffix}:z --scores :x --labels :y --margin 0.3 --json").json["rows"] == 12
    )


VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(F8)}
)


@pytest.mark.parametrize(
    ("field", "row", "words"),
    [
        (pa.field("x", pa.fixed_shape_tensor(F8, (2, 2), permutation=(1, 0))), [0] * 4, "permuted"),
        (
            extension(pa.list_(F8), "ray.data.arrow_tensor_v2", pickle.dumps((2, 2))),
            [0] * 4,
            "pickle",
        ),
        (extension(pa.list_(F8), "ray.data.arrow_tensor", "[5]"), [0] * 4, "type's shape"),
        (pa.field("x", VECTOR), {"type": 1, "values": [0, 1]}, "VectorUDT"),
        (pa.field("x", F8), 1, "not a score matrix"),
        (pa.field("x", pa.string()), "a", "no column of numbers"),
    ],
)
def test_refused_types(field, row, words, refused):
    save_field("in.arrows", field, [row], y=[0])
    refused("project in.arrows --labels :y --margin 1", words)


def test_ambiguous_columns_are_listed(refused, projected, sample):
    lists = list(sample.scores)
    save_table("two.parquet", a=lists, b=lists)
    refused("project two.parquet --labels y.npy --margin 1", "which of 'a', 'b'")
    refused("project two.parquet:c --labels y.npy --margin 1", "no column 'c'", "'a', 'b'")
    save_table(
        "wide.parquet",
        id=range(12),
        **{f"p_{i}": column for i, column in enumerate(sample.scores.T)},
    )
    refused("project wide.parquet --labels y.npy --margin 1", "'id'", "'FILE:p_*'")
    assert_same_bits(projected("wide.parquet:p_*"), sample.targets)
    save_table("odd.parquet", **{"p_*": lists, "p_1": [0.0] * 12, "a.b,c": lists})
    assert_same_bits(projected("odd.parquet:p_*"), sample.targets)
    assert_same_bits(projected("odd.parquet:a.b,c"), sample.targets)


def test_a_wide_table_carries_its_index_and_other_columns(mep, sample):
    frame = pd.DataFrame(
        sample.scores,
        columns=["0", "1", "10", "2", "3"],
        index=pd.Index(range(36, 0, -3)).to_numpy() ** 2,
    )
    frame["1"] = frame["1"].astype("Float32")
    frame.insert(1, "name", pd.Categorical(list("abcabcxyzxyz")))
    frame["when"] = pd.date_range("2020", periods=12, tz="UTC")
    frame.to_parquet("in.parquet", row_group_size=3, compression="zstd")
    classes = ["0", "1", "10", "2", "3"]
    for suffix, load in (("parquet", pd.read_parquet), ("feather", pd.read_feather)):
        said = mep(
            f"project in.parquet --mask m.npy --pair-by-position --margin 0.3 --chunk-rows 2 "
            f"-o out.{suffix}"
        ).err
        assert "widened to float64" in said
        result = load(f"out.{suffix}")
        assert list(result) == list(frame)
        pd.testing.assert_frame_equal(result[["name", "when"]], frame[["name", "when"]])
        assert_same_bits(
            result[classes].to_numpy(), expected(frame[classes].to_numpy(float), sample.mask)
        )
    assert pq.read_metadata("out.parquet").row_group(0).column(0).compression == "ZSTD"


def test_listed_columns_are_classes_in_that_order(mep):
    save_table("in.parquet", a=[3], b=[2], meta=[{"k": [1], "j": 2}], y=[0])
    mep("project in.parquet:b,a --labels :y --margin 1")
    assert pq.read_table("in.mep.parquet").to_pylist() == [
        {"a": 2, "b": 3, "meta": {"k": [1], "j": 2}, "y": 0}
    ]


@pytest.mark.parametrize("output", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("positives", ["--mask :m", "--labels :y"])
def test_ragged_rows_are_projected_at_their_own_lengths(positives, output, mep):
    rng = np.random.default_rng(0)
    scores = [rng.standard_normal(n) for n in [3, 1, 2, 0, *rng.integers(1, 300, 60)]]
    masks = [rng.random(len(row)) < 0.3 for row in scores]
    save_table("in.parquet", x=scores, m=masks, y=[np.flatnonzero(mask) for mask in masks])
    padded = [
        np.array([np.pad(row, (0, 300 - len(row))) for row in rows])
        for rows in (scores, masks, [row == row for row in scores])
    ]
    wanted = [
        z[: len(x)].tolist()
        for x, z in zip(scores, expected(*padded[:2], where=padded[2]), strict=True)
    ]
    for rows in (1, 3, 100):
        mep(f"project in.parquet:x {positives} --margin 0.3 -o out.{output} --chunk-rows {rows}")
        mep(f"project out.{output}:x {positives} --margin 0.3 -o again.jsonl")
        assert [line["x"] for line in json_lines("again.jsonl")] == wanted
    mep(f"verify out.{output}:x --scores in.parquet:x {positives} --margin 0.3")


def test_ragged_rows_never_become_a_matrix(refused):
    save_table(
        "in.parquet", x=[[1.0, 2, 3], [4], [5, 6]], y=[0, 0, 0], m=[[1, 0]] * 3, far=[2, 1, 0]
    )
    refused("project in.parquet:x --labels :y --margin 1 -o t.npy", "ragged", "Parquet")
    refused("project in.parquet:x --labels :y --margin 1 -o t.npy --chunk-rows 1", "ragged")
    refused("project in.parquet:x --mask :m --margin 1", "row 0 has 2 entries", "has 3")
    refused("project in.parquet:x --labels :far --margin 1", "label 1 at row 1")


def test_examples_with_unlike_numbers_of_tokens(mep, refused):
    scores = [[[2.0, 3], [5, 0]], [], [[2, 3]]]
    save_table("in.parquet", x=scores, y=[[0, 0], [], [-100]], shifted=[[0], [0], [0]])
    mep("project in.parquet:x --labels :y --margin 1")
    assert pq.read_table("in.mep.parquet")["x"].to_pylist() == [[[3, 2], [5, 0]], [], [[2, 3]]]
    refused("project in.parquet:x --labels :shifted --margin 1 -o t.parquet", "same shape")


@pytest.mark.parametrize(
    "field",
    [
        pa.field("x", pa.list_(F8)),
        pa.field("x", pa.list_(F8, 2)),
        extension(pa.list_(F8), "ray.data.arrow_tensor", "[2]"),
    ],
)
def test_nulls_are_invalid_rows_and_stay_null(field, mep, refused):
    save_field("in.arrows", field, [[2, 3], None, [None, 1], [2, 3]], y=[0] * 4)
    shared = "--labels :y --margin 1"
    refused(f"project in.arrows {shared}", "row 1", "null", "--on-invalid keep")
    for rows in (1, 9):
        assert (
            mep(f"project in.arrows {shared} --on-invalid keep --json --chunk-rows {rows}").json[
                "rows_invalid"
            ]
            == 2
        )
        assert read("in.mep.arrows")["x"].to_pylist() == [[3, 2], None, [None, 1], [3, 2]]
    assert mep(f"verify in.mep.arrows {shared} --json", status=1).json["rows_violating"] == 2
    mep(f"verify in.mep.arrows {shared} --on-invalid keep --scores in.arrows:x")
    mep(f"project in.arrows {shared} --on-invalid keep -o t.npy")
    np.testing.assert_array_equal(np.load("t.npy"), [[3, 2], [np.nan] * 2, [np.nan, 1], [3, 2]])
    mep("verify t.npy --labels in.arrows:y --margin 1 --on-invalid keep --scores in.arrows:x")


def test_row_groups_that_differ_are_aligned_by_row(projected):
    scores, _, mask = digits_like(500, 20)
    for name, matrix, rows in (("s", scores, 37), ("m", mask, 101)):
        pq.write_table(pa.table({"x": list(matrix)}), f"{name}.parquet", row_group_size=rows)
    write_stream("m.arrows", pq.read_table("m.parquet"), 13)
    for source in ("m.parquet", "m.arrows"):
        assert_same_bits(projected("s.parquet", f"--mask {source}"), expected(scores, mask))


def test_bfloat16_is_stored_as_float32_and_says_so(mep, sample):
    assert (
        "float32, exactly"
        in mep("project s.npy --mask m.npy --margin 1 --dtype bfloat16 -o t.parquet").err
    )
    assert pq.read_schema("t.parquet").field("target").type == pa.list_(pa.float32(), 5)


def test_cut_or_doubled_files(sample, refused):
    table = pa.table({"x": list(sample.scores)})
    write_stream("in.arrows", table, 4)
    pq.write_table(table, "in.parquet")
    stream, parquet = Path("in.arrows").read_bytes(), Path("in.parquet").read_bytes()
    for content in (
        stream[:-8],
        stream[:-30],
        stream[:20],
        stream * 2,
        parquet[:-5],
        parquet[:200],
    ):
        Path("bad").write_bytes(content)
        refused(
            "project bad --labels y.npy --margin 1",
            "bad: ",
            "more data" if len(content) == 2 * len(stream) else "cut short",
        )


@pytest.mark.parametrize("given", ["parquet", "ipc", "ipc_stream"])
def test_polars_types_are_carried_into_each_table(given, mep):
    names = pl.Series([f"n{i // 2}" for i in range(300)])
    frame = pl.DataFrame(
        {"x": np.eye(300), "g": names.cast(pl.Categorical), "s": [{"a": n} for n in names]}
    )
    getattr(frame, f"write_{given}")(
        "in", **({"row_group_size": 100} if given == "parquet" else {})
    )
    for name, load in (
        ("o.parquet", pl.read_parquet),
        ("o.feather", pl.read_ipc),
        ("o.jsonl", pl.read_ndjson),
    ):
        assert (
            mep(f"project in --groups :g --margin 1 --chunk-rows 70 -o {name} --json").json[
                "rows_moved"
            ]
            == 300
        )
        assert load(name).drop("x").to_dicts() == frame.drop("x").to_dicts()


def test_pandas_reads_a_column_added_beside_integer_names(mep, sample):
    pd.DataFrame(sample.scores).to_parquet("in.parquet")
    mep("project in.parquet --mask m.npy --margin 0.3 -o out.parquet:t")
    assert_same_bits(np.stack(pd.read_parquet("out.parquet")["t"]), sample.targets)


def test_thousands_of_columns_keep_their_places(mep):
    scores, labels, mask = digits_like(6, 2100)
    table = pa.table({f"p{i}": column for i, column in enumerate(scores.T)} | {"y": labels})
    table = table.add_column(1023, "doc", pa.array([{"n": n, "tags": ["a"] * n} for n in range(6)]))
    pq.write_table(table, "in.parquet", row_group_size=4)
    mep("project in.parquet:p* --labels :y --margin 0.3")
    written = pq.read_table("in.mep.parquet")
    assert written.schema == pq.read_schema("in.parquet") and written["doc"] == table["doc"]
    targets = np.stack(written.drop_columns(["doc", "y"]).columns, axis=1)
    assert_same_bits(targets, expected(scores, mask))


@pytest.mark.parametrize("kind", ["tensor", "Array2D", "Ray"])
def test_levels_do_not_take_the_tensor_type_of_their_scores(kind, mep, sample):
    field, shape = FIELDS[kind]
    save_field("in.arrows", field, sample.scores.reshape(shape).tolist())
    mep("project in.arrows --top 1 --margin 0.3 --levels -o out.arrows")
    levels = read("out.arrows")
    assert not levels.field("x").metadata and np.shape(levels["x"].to_pylist()) == (4, 3, 2)
