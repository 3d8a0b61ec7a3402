"""Benchmarks of `project` on tables, against a library that only reads and writes them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mep_cli.bench.processes import mep_command, run
from mep_cli.bench.racing import python_command, race, results_of
from mep_cli.bench.timing import Result, Setup
from mep_cli.bench.workloads import normal

_SECTION = "project on tables, against reading, writing and syncing them; both less start-up"
_WIDE = 20_000
_SYNC = "; import os; os.fsync(os.open('out', os.O_RDONLY))"


def _labels(rows: int, classes: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, classes, rows)


def _lists(rows: int, classes: int) -> pa.Table:
    logits = pa.FixedSizeListArray.from_arrays(normal(rows, classes).reshape(-1), classes)
    return pa.table({"logits": logits, "label": _labels(rows, classes)})


def _columns(rows: int, classes: int) -> pa.Table:
    columns = {f"class_{i}": scores for i, scores in enumerate(normal(classes, rows))}
    return pa.table(columns | {"label": _labels(rows, classes)})


def _columns_and_text(rows: int, classes: int) -> pa.Table:
    texts = pa.array([f'Item {row}, or "that one"' for row in range(rows)])
    return _columns(rows, classes).append_column("text", texts)


def _save_by_polars(kind: str, table: pa.Table, path: Path) -> None:
    import polars

    getattr(polars.from_arrow(table), f"write_{kind}")(path)


def _save_parquet(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, row_group_size=len(table), use_dictionary=["label"])


def _save_row_by_row(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


@dataclass(frozen=True)
class _Format:
    rival: str
    save: Callable[[pa.Table, Path], None]
    rewrite: str  # The rival's code, from the file `sys.argv[1]` to "out".


def _text(kind: str) -> _Format:
    rewrite = f"import sys, polars; polars.read_{kind}(sys.argv[1]).write_{kind}('out')"
    return _Format("polars", partial(_save_by_polars, kind), rewrite)


_CSV, _JSON_LINES = _text("csv"), _text("ndjson")
_PARQUET = _Format(
    "pyarrow",
    _save_parquet,
    "import sys, pyarrow.parquet as pq; table = pq.read_table(sys.argv[1]); "
    "pq.write_table(table, 'out', use_dictionary=['label'], write_statistics=['label'])",
)
_STREAM = _Format(
    "pyarrow",
    _save_row_by_row,
    "import sys, pyarrow as pa; table = pa.ipc.open_stream(sys.argv[1]).read_all(); "
    "writer = pa.ipc.new_stream('out', table.schema); writer.write_table(table); writer.close()",
)


@dataclass(frozen=True)
class _Race:
    work: str
    format: _Format
    make: Callable[[int, int], pa.Table]
    classes: int
    rows_per_megabyte: int  # Of --megabytes.

    def __call__(self, setup: Setup, folder: Path, megabytes: int) -> list[Result]:
        rival = self.format.rival
        if not find_spec(rival):
            return [
                Result(_SECTION, self.work, "project", None, note=f"install {rival} to time it")
            ]
        self.format.save(
            self.make(megabytes * self.rows_per_megabyte, self.classes), folder / "big"
        )
        self.format.save(self.make(8, 10), folder / "tiny")
        ours = partial(mep_command, setup, "project", "--labels", ":label", "-o", "out")
        theirs = partial(python_command, self.format.rewrite + _SYNC)
        run(folder, ours("big"))
        run(folder, mep_command(setup, "verify", "out", "--labels", ":label", "--scores", "big"))
        costs = race(
            setup,
            folder,
            {
                rival: theirs("big"),
                "project": ours("big"),
                f"{rival}, 8 rows": theirs("tiny"),
                "project, 8 rows": ours("tiny"),
            },
        )
        their_time, our_time, their_start, our_start = (cost.seconds for cost in costs.values())
        ratio = (our_time - our_start) / (their_time - their_start)
        note = f"{our_time / their_time:.2f} with start-up"
        work = f"{self.work}, {(folder / 'big').stat().st_size / 1e6:,.0f} MB"
        return results_of(_SECTION, work, costs, {"project": (ratio, note)})


RACES = (
    _Race("Parquet of lists of 1,000", _PARQUET, _lists, 1000, 100),
    _Race(f"Parquet of {_WIDE:,} columns", _PARQUET, _columns, _WIDE, 2),
    _Race("Arrow stream of one-row batches", _STREAM, _lists, 10, 100),
    _Race("CSV of 10 classes", _CSV, _columns, 10, 1000),
    _Race("CSV with a quoted cell", _CSV, _columns_and_text, 10, 1000),
    _Race("JSON Lines of lists of 10", _JSON_LINES, _lists, 10, 1000),
    _Race("JSON Lines of 10 keys", _JSON_LINES, _columns, 10, 1000),
)
