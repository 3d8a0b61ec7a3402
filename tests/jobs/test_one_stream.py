"""A dataset as one stream, or as a folder, for `project` and `predict` alike."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cases import digits_like, expected
from support.processes import shell

SCORES, LABELS, MASK = digits_like(33, 4, "f8")
TARGETS = expected(SCORES, MASK)
PARTS = np.split(np.arange(33), 11)  # So that part-10 has to come after part-9.
NAMES = [f"p_{j}" for j in range(4)]
SAVE = {
    "parquet": pd.DataFrame.to_parquet,
    "feather": pd.DataFrame.to_feather,
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: Path(path).write_text(
        "".join(f"{row}\n".replace("'", '"') for row in frame.to_dict("records"))
    ),
}
JOB = "--labels :y --margin 0.3"


def save(suffix, change=lambda number, frame: frame):
    Path("in").mkdir()
    for number, rows in enumerate(PARTS):
        frame = pd.DataFrame(SCORES[rows], columns=NAMES).assign(y=LABELS[rows])
        SAVE[suffix](change(number, frame), f"in/part-{number}.{suffix}")


@pytest.mark.parametrize("suffix", SAVE)
def test_a_stream_has_the_shards_in_order(suffix, piped):
    save(suffix)
    table = pa.ipc.open_stream(piped(f"project in {JOB} -o - --to arrow", b"")).read_all()
    np.testing.assert_array_equal(table.select(NAMES).to_pandas(), TARGETS)
    assert table["y"].to_pylist() == LABELS.tolist()
    array = np.load(io.BytesIO(piped(f"project in {JOB} -o - --to npy", b"")))
    np.testing.assert_array_equal(array, TARGETS)
    done = shell(f"mep project in {JOB} -o - --kernel direct | mep verify - {JOB}")
    assert done.returncode == 0 and "33 rows" in done.stdout


def test_arrays_and_the_columns_in_a_path(piped):
    for label in range(4):
        Path(f"in/y={label}").mkdir(parents=True)
        np.save(f"in/y={label}/x.npy", SCORES[label == LABELS])
        pq.write_table(pa.table({"x": list(SCORES[label == LABELS])}), f"in/y={label}/x.parquet")
    order = np.argsort(LABELS, kind="stable")
    array = np.load(io.BytesIO(piped(f"project in/*/*.npy {JOB} -o -", b"")))
    np.testing.assert_array_equal(array, TARGETS[order])
    table = pa.ipc.open_stream(piped(f"project in/*/*.parquet {JOB} -o -", b"")).read_all()
    assert table["y"].to_pylist() == list(map(str, LABELS[order]))


@pytest.mark.parametrize("to", ["arrow", "csv", "jsonl", "npy", "parquet"])
def test_a_late_failure_shows_in_the_next_command(to, mep):
    save("parquet", lambda number, frame: frame.assign(p_0=np.nan) if number == 9 else frame)
    second = "mep stats - " + ("--top 1" if to == "npy" else "--labels :y")
    first = f"mep project in {JOB} -o - --to {to} --kernel direct"
    done = shell(f"{first} | {second} || echo ${{PIPESTATUS[@]}}")
    assert done.stdout.split() == ["2", "2"] and "part-9" in done.stderr
    Path("in/part-9.parquet").unlink()
    assert shell(f"{first} | {second}").returncode == 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda frame: frame.astype(dict.fromkeys(NAMES, "f4")), "--dtype"),
        (lambda frame: frame.assign(z="a"), "other columns"),
    ],
)
def test_shards_that_cannot_make_one_table(change, words, mep):
    save("parquet", lambda number, frame: change(frame) if number == 5 else frame)
    error = mep(f"project in {JOB} -o /dev/null", status=2).err
    assert "part-5" in error and words in error


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_predict_writes_a_folder_that_resumes(suffix, mep, refused):
    save(suffix)
    np.save("w", np.eye(4))
    job = "predict in:p_* --dot w.npy --json -o"
    assert mep(f"{job} out --shard 0/2").json["rows"] == 18
    report = mep(f"{job} out --resume").json
    assert (report["rows"], report["shards"], report["shards_resumed"]) == (33, 11, 6)
    mep(f"{job} all.{suffix}")
    read = getattr(pd, f"read_{suffix}")
    parts = pd.concat((read(f"out/part-{n}.{suffix}") for n in range(11)), ignore_index=True)
    pd.testing.assert_frame_equal(parts, read(f"all.{suffix}"))
    assert parts["prediction"].tolist() == SCORES.argmax(axis=1).tolist()
    refused(f"{job} all.{suffix} --resume", "folder")
    refused(f"{job} out --top 2 --shard 0/2", "top unset and not 2")
    np.save("w", np.eye(4)[::-1])
    assert len(mep(f"{job} out --resume").json["redone"]) == 11


def test_predict_finishes_the_other_shards_of_arrays(mep):
    Path("in").mkdir()
    np.save("w", np.eye(4))
    np.save("in/a", SCORES * np.nan)
    np.save("in/b", SCORES)
    assert "a.npy" in mep("predict in --dot w.npy -o out", status=2).err
    assert pd.read_csv("out/b.csv")["prediction"].tolist() == SCORES.argmax(axis=1).tolist()
    assert not Path("out/a.csv").exists()


def two_shards(first, second, metadata=({}, {})):
    Path("in").mkdir()
    for number, (column, noted) in enumerate(zip((first, second), metadata, strict=True)):
        table = pa.table({"x": [[2.0, 1.0]], "z": column}).replace_schema_metadata(noted)
        pq.write_table(table, f"in/{number}.parquet")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], ["007"]),
        ([True], [2]),
        ([{"a": 1}], [{"a": 1, "b": 2}]),
        (np.float32([1]), [0.1]),
        (pa.array([0], pa.date32()), pa.array([60], pa.timestamp("s"))),
        (pa.array([0], pa.timestamp("s", "UTC")), pa.array([0], pa.timestamp("s"))),
    ],
)
def test_a_later_shard_loses_nothing_to_the_first_ones_types(first, second, refused):
    two_shards(first, second)
    refused("project in:x --top 1 --margin 1 -o /dev/null", "1.parquet", "column 'z'")


@pytest.mark.parametrize(
    ("first", "second"), [(np.int32([1]), [2]), ([0.5], np.float32([np.inf])), (["a"], [None])]
)
def test_a_later_shard_may_have_types_that_fit(first, second, piped):
    two_shards(first, second)
    table = pa.ipc.open_stream(piped("project in:x --top 1 --margin 1 -o -", b"")).read_all()
    assert table["z"].to_pylist() == [first[0], second[0]]


def test_shards_that_number_their_labels_in_two_ways(refused):
    features = ({"z": {"_type": "ClassLabel", "names": list(names)}} for names in ("ab", "ba"))
    two_shards([0], [0], [{"huggingface": json.dumps({"info": {"features": f}})} for f in features])
    refused("project in:x --top 1 --margin 1 -o /dev/null", "ClassLabel")


def test_predict_takes_any_suffix_for_one_table(mep, refused):
    save("csv")
    np.save("w", np.eye(4))
    mep("predict in:p_* --dot w.npy -o answers.out --to csv")
    assert len(pd.read_csv("answers.out")) == 33
    refused("predict in:p_* --dot w.npy -o answers.parqet", "no format has the suffix")
