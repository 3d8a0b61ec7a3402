"""Runs a job from end to end, for tests of how inputs are read."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.files import json_lines, write_stream
from support.oracles import exact_level


def save(path, **columns):
    """Lists, as Parquet or an Arrow stream in small parts, or as JSON Lines."""
    if path.endswith("jsonl"):
        lines = (
            dict(zip(columns, line, strict=True)) for line in zip(*columns.values(), strict=True)
        )
        Path(path).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    elif path.endswith("parquet"):
        pq.write_table(pa.table(columns), path, row_group_size=4)
    else:
        write_stream(path, pa.table(columns), 3)


def load(path):
    if path.endswith("jsonl"):
        lines = json_lines(path)
        return {key: [line.get(key) for line in lines] for key in lines[0]}
    is_parquet = path.endswith("parquet")
    return (pq.read_table(path) if is_parquet else pa.ipc.open_stream(path).read_all()).to_pydict()


def solved(row, positive, margin=1, norm="l2"):
    """One row's targets, by the exact oracle."""
    pairs = list(zip(row, positive, strict=True))
    positives, negatives = ([x for x, flag in pairs if bool(flag) == side] for side in (1, 0))
    level = exact_level(positives, negatives, margin, norm) if positives and negatives else None
    if level is None:
        return list(row)
    return [max(x, level) if flag else min(x, level - margin) for x, flag in pairs]


def assert_close(actual, wanted):
    """For ragged lists too."""
    if isinstance(wanted, list):
        assert len(actual) == len(wanted)
        for ours, theirs in zip(actual, wanted, strict=True):
            assert_close(ours, theirs)
    else:
        assert actual == wanted or np.isclose(actual, wanted, rtol=0, atol=1e-12), (actual, wanted)
