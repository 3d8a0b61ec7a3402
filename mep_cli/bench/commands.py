"""Benchmarks of whole commands on files, each run in a process of its own."""

import os
import shutil
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from mep_cli.bench.memory import peaks
from mep_cli.bench.processes import Cost, mep_command, run
from mep_cli.bench.timing import Part, Result, Setup
from mep_cli.bench.workloads import Shape, labels_of, normal, random_mask
from mep_cli.storage.scratch import scratch_folder

_SECTION = "Whole commands, on float32 rows of 1,000 classes with one positive"
_CLASSES = 1000
_SHARDS = 200

_REWRITE = """
import os, sys, pyarrow.parquet as pq
table = pq.read_table(sys.argv[1])
pq.write_table(table, "out", use_dictionary=["label"], write_statistics=["label"])
os.fsync(os.open("out", os.O_RDONLY))
"""
_CREATE = """
import os, sys
os.mkdir("out")
for i in range(int(sys.argv[1])):
    with open(f"out/{i}", "wb", buffering=0) as file:
        file.write(b"0")
        os.fsync(file.fileno())
"""


def race(setup: Setup, folder: Path, commands: Mapping[str, list[str]]) -> dict[str, Cost]:
    """Whatever a command writes as "out" is removed, and the disk is idle, before the next."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(setup.repeats or 5):
        for name, command in commands.items():
            shutil.rmtree(folder / "out", ignore_errors=True)
            (folder / "out").unlink(missing_ok=True)
            os.sync()
            costs[name].append(run(folder, command))
    return {
        name: Cost(statistics.median(c.seconds for c in runs), max(c.megabytes for c in runs))
        for name, runs in costs.items()
    }


def python_command(code: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", code, *arguments]


def _data(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return normal(rows, _CLASSES), random_mask(Shape.of(rows, _CLASSES, 1))


def _save(folder: Path, name: str, scores: np.ndarray, mask: np.ndarray) -> list[str]:
    for path, array in ((folder / f"{name}.npy", scores), (folder / f"mask-{name}.npy", mask)):
        path.parent.mkdir(exist_ok=True)
        np.save(path, array)
    return [f"{name}.npy", "--mask", f"mask-{name}.npy"]


def _results(
    work: str, costs: Mapping[str, Cost], ratios: Mapping[str, tuple[float, str]]
) -> list[Result]:
    """`ratios` has, for some commands, the figure and what it compares."""
    return [
        Result(
            _SECTION,
            work,
            name,
            cost.seconds,
            ratios={"rival": ratios[name][0]} if name in ratios else {},
            peak_megabytes=cost.megabytes,
            note=ratios[name][1] if name in ratios else "",
        )
        for name, cost in costs.items()
    ]


def _npy(setup: Setup, folder: Path, megabytes: int) -> list[Result]:
    scores, mask = _data(megabytes * 250)
    sizes = {"big": len(scores), "tenth": len(scores) // 10, "tiny": 8}
    big, tenth, tiny = (
        _save(folder, name, scores[:rows], mask[:rows]) for name, rows in sizes.items()
    )
    del scores, mask
    run(folder, mep_command(setup, "project", *big, "-o", "targets.npy"))
    costs = race(
        setup,
        folder,
        {
            "cp and sync": ["sh", "-c", "cp big.npy out && sync out"],
            "project": mep_command(setup, "project", *big, "-o", "out"),
            "project, a tenth": mep_command(setup, "project", *tenth, "-o", "out"),
            "project, 8 rows": mep_command(setup, "project", *tiny, "-o", "out"),
            "import jax": python_command("import jax"),
            "verify --scores": mep_command(
                setup, "verify", "targets.npy", *big[1:], "--scores", big[0]
            ),
        },
    )
    copy, whole, part, start, jax, verify = (cost.seconds for cost in costs.values())
    return _results(
        f"{megabytes:,} MB .npy",
        costs,
        {
            "project": ((whole - start) / copy, "less start-up, against cp and sync"),
            "project, a tenth": (
                (part - start) / (whole - start),
                "against the whole, both less start-up",
            ),
            "project, 8 rows": (start / jax, "against import jax"),
            "verify --scores": (verify / whole, "against project"),
        },
    )


def _parquet(setup: Setup, folder: Path, megabytes: int) -> list[Result]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    scores, mask = _data(megabytes * 100)
    logits = pa.FixedSizeListArray.from_arrays(scores.reshape(-1), _CLASSES)
    table = pa.table({"logits": logits, "label": labels_of(mask)[:, 0]})
    for name, rows in (("big", table), ("tiny", table.slice(0, 8))):
        pq.write_table(
            rows, folder / f"{name}.parquet", row_group_size=len(rows), use_dictionary=["label"]
        )
    del scores, mask, logits, table, rows

    def project(name: str, output: str = "out") -> list[str]:
        return mep_command(
            setup, "project", f"{name}.parquet:logits", "--labels", ":label", "-o", output
        )

    run(folder, project("big", "targets.parquet"))
    run(
        folder,
        mep_command(
            setup,
            "verify",
            "targets.parquet:logits",
            "--labels",
            ":label",
            "--scores",
            "big.parquet:logits",
        ),
    )
    costs = race(
        setup,
        folder,
        {
            "pyarrow": python_command(_REWRITE, "big.parquet"),
            "project": project("big"),
            "pyarrow, 8 rows": python_command(_REWRITE, "tiny.parquet"),
            "project, 8 rows": project("tiny"),
        },
    )
    theirs, ours, their_start, our_start = (cost.seconds for cost in costs.values())
    net = (ours - our_start) / (theirs - their_start)
    note = f"against pyarrow's read, write and sync; {net:.2f} with both less start-up"
    return _results(
        f"{megabytes * 0.4:,.0f} MB row group", costs, {"project": (ours / theirs, note)}
    )


def _shards(setup: Setup, folder: Path, megabytes: int) -> list[Result]:
    rows = max(1, megabytes // 10)
    scores, mask = _data(_SHARDS * rows)
    whole = _save(folder, "whole", scores, mask)
    for i in range(_SHARDS):
        _save(folder, f"shards/{i}", scores[i * rows :][:rows], mask[i * rows :][:rows])
    costs = race(
        setup,
        folder,
        {
            "one file": mep_command(setup, "project", *whole, "-o", "out"),
            "shards": mep_command(setup, "project", "shards", "--mask", "mask-shards", "-o", "out"),
            "create and sync": python_command(_CREATE, str(_SHARDS)),
            "create none": python_command(_CREATE, "0"),
        },
    )
    one, many, creating, start = (cost.seconds for cost in costs.values())
    ratio = (many - (creating - start)) / one
    work = f"{_SHARDS} shards of {rows * _CLASSES * 4 // 1000:,} kB"
    return _results(work, costs, {"shards": (ratio, "less creating and syncing, against one file")})


def _in_scratch(
    part: Callable[[Setup, Path, int], list[Result]], setup: Setup, megabytes: int
) -> list[Result]:
    with scratch_folder("mep-bench-") as folder:
        return part(setup, folder, megabytes)


def parts(setup: Setup, megabytes: int) -> list[Part]:
    return [
        partial(_in_scratch, part, setup, megabytes) for part in (_npy, _parquet, _shards, peaks)
    ]
