"""Seeded damage to a file gives the right answer or exit status 2."""

import csv
import io
import json
import os
import re
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from support.cases import expected
from support.damage import mutations
from support.files import READERS, WRITERS

from mep_cli.cli.main import run

JOB = "project bad --labels y.npy --margin 0.3 -o t.npy -q"


def accepted(data):
    """The targets, or None after a clean refusal. A traceback fails the test."""
    Path("bad").write_bytes(data)
    Path("t.npy").unlink(missing_ok=True)
    with mock.patch.dict(os.environ, MEP_DEBUG="1"):
        status = run(JOB.split())
    if status:
        assert not Path("t.npy").exists()
        return None
    return np.load("t.npy")


def load_npz(data):
    return READERS["npz"](io.BytesIO(data))


def load_npy(data):
    with warnings.catch_warnings(action="ignore"):
        return np.load(io.BytesIO(data))


def load_csv(data):
    rows = [
        row
        for row in csv.reader(io.StringIO(data.decode(errors="replace"), newline=""))
        if len(row) > 1
    ]
    return np.array([[float(cell) for cell in row] for row in rows[-12:]])


def load_jsonl(data):
    return np.array(
        [next(iter(json.loads(line).values())) for line in data.splitlines() if line.strip()], float
    )


def load_table(table):
    columns = [np.array(column.to_pylist(), float) for column in table.columns]
    return np.column_stack(columns)


LOADERS = {
    "npy": load_npy,
    "npz": load_npz,
    "safetensors": lambda data: next(iter(safetensors.numpy.load(data).values())),
    "csv": load_csv,
    "jsonl": load_jsonl,
    "txt": lambda data: np.loadtxt(io.BytesIO(data)),
    "parquet": lambda data: load_table(pq.ParquetFile(pa.py_buffer(data)).read()),
    "feather": lambda data: load_table(pa.ipc.open_file(data).read_all()),
    "arrows": lambda data: load_table(pa.ipc.open_stream(data).read_all()),
}
NUMBER = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)


def numbers_in(text):
    """What a person would read: the five numbers on each of the last twelve lines that have any."""
    unnamed = (re.sub(rb'^[^\[]*"\s*:', b"", line) for line in text.splitlines())
    return np.array([found for line in unnamed if (found := NUMBER.findall(line))][-12:], float)


def right_scores(kind, data, undamaged):
    """Another reader's scores or, where that refuses the file, the only ones that it can mean."""
    try:
        return LOADERS[kind](data)
    except Exception:
        # We take text that others do not, such as 01 or .5 in JSON. In a binary file, the damage
        # must lie in something that we have no use for.
        return numbers_in(data) if kind in ("csv", "jsonl", "txt") else undamaged


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.slow(kind="parquet feather arrows")
def test_what_is_accepted_is_read_rightly(kind, sample):
    undamaged = sample.scores.round(2)
    WRITERS[kind](f"good.{kind}", undamaged)
    data = Path(f"good.{kind}").read_bytes()
    assert accepted(data) is not None
    count = 150 if kind in ("parquet", "feather", "arrows", "txt") else 600
    refusals = 0
    tracemalloc.start()
    try:
        for changed in mutations(data, 0, count, within={"npy": 128, "safetensors": 80}.get(kind)):
            if (targets := accepted(changed)) is None:
                refusals += 1
                continue
            wanted = expected(right_scores(kind, changed, undamaged), sample.mask)
            np.testing.assert_array_equal(targets, wanted, err_msg=repr(changed))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count / 6 < refusals < count and peak < 50e6


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_a_damaged_arrow_stream_is_refused_and_nothing_is_written(codec, mep, refused):
    rows = [[2.5, 3.5, 0.5], [0.5, 0.25, 4.5]]
    batch = pa.record_batch({"x": rows, "y": [0, 2], "note": ["one", "three"]})
    sink, ends = io.BytesIO(), []
    options = pa.ipc.IpcWriteOptions(compression=codec)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        for _ in range(3):
            writer.write_batch(batch)
            ends.append(sink.tell())
    data, last = sink.getvalue(), ends[1]

    def in_last_batch(old, new):
        assert old in data[last:]
        return data[:last] + data[last:].replace(old, new, 1)

    damaged = [data[:end] for end in (*ends, *range(9, len(data), 41), len(data) - 1)]
    damaged += [
        data[:8] + bytes(32) + data[40:],  # The schema.
        data[:last] + b"junk" + data[last:],
        data[: last + 4] + b"\xff\xff\xff\x7f" + data[last + 8 :],  # The size of a header.
        data[: last + 8] + b"\xff" * 32 + data[last + 40 :],
    ]
    if codec:
        damaged.append(in_last_batch(b"\x28\xb5\x2f\xfd", b"junk"))
    else:
        offsets = np.int32([0, 3, 6]).tobytes()
        damaged += [in_last_batch(offsets, np.int32([0, at, 6]).tobytes()) for at in (-3, 2**30)]
        damaged.append(in_last_batch(b"three", b"thr\xffe"))
    job = "project in:x --labels :y --margin 1 -o out"
    for content in damaged:
        Path("in").write_bytes(content)
        assert "MEP_DEBUG" not in refused(job, "mep: in: ")
    Path("in").write_bytes(data)
    assert mep(f"{job} --json").json["rows"] == 6
