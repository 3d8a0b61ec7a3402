"""Files written and read by other people's libraries."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy


def _frame(matrix):
    return pd.DataFrame(matrix).add_prefix("p_")


def _lists(matrix):
    return pa.table({"x": list(matrix)})


def write_stream(path, table, rows=None):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=rows)


WRITERS = {
    "npy": np.save,
    "npz": np.savez_compressed,
    "safetensors": lambda path, matrix: safetensors.numpy.save_file({"x": matrix}, path),
    "parquet": lambda path, matrix: _frame(matrix).to_parquet(path, row_group_size=5),
    "feather": lambda path, matrix: pl.DataFrame({"x": matrix}).write_ipc(path),
    "arrows": lambda path, matrix: write_stream(path, _lists(matrix), 7),
    "csv": lambda path, matrix: _frame(matrix).to_csv(path, index=False),
    "tsv": lambda path, matrix: pl.DataFrame(matrix).write_csv(path, separator="\t"),
    "txt": np.savetxt,
    "jsonl": lambda path, matrix: pl.DataFrame({"x": matrix}).write_ndjson(path),
}


def _matrix(frame):
    if frame.shape[1] > 1:
        return frame.to_numpy()
    cells = frame.iloc[:, 0]
    return np.array([json.loads(cell) if isinstance(cell, str) else list(cell) for cell in cells])


def _text(path, delimiter):
    with open(path) as file:
        has_header = file.read(1).isalpha()
    options = {"header": 0 if has_header else None, "float_precision": "round_trip"}
    return _matrix(pd.read_csv(path, sep=delimiter, **options))


def json_lines(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


def _only(arrays):
    (array,) = arrays.values()
    return array


READERS = {
    "npy": np.load,
    "npz": lambda path: _only(np.load(path)),
    "safetensors": lambda path: _only(safetensors.numpy.load_file(path)),
    "parquet": lambda path: _matrix(pd.read_parquet(path)),
    "feather": lambda path: _matrix(pl.read_ipc(path).to_pandas()),
    "arrows": lambda path: _matrix(pa.ipc.open_stream(path).read_pandas()),
    "csv": lambda path: _text(path, ","),
    "tsv": lambda path: _text(path, "\t"),
    "txt": lambda path: _text(path, " "),
    "jsonl": lambda path: _matrix(pd.DataFrame(json_lines(path))),
}


def save_table(path, **columns):
    pq.write_table(pa.table(columns), path)
