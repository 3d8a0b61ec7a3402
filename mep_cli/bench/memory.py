"""The peak memory of `project` in each format, at two sizes of file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mep_cli.bench.processes import mep_command, run
from mep_cli.bench.timing import Result, Setup
from mep_cli.bench.workloads import normal

_SECTION = "Peak memory of project, on float32 rows of 1,000 classes"
_CLASSES = 1000
_BINARY = ("npy", "npz", "safetensors", "parquet", "feather", "arrows")
_TEXT = ("csv", "jsonl", "csv.gz")  # Five times as large as the same rows in binary, and slower.


def _peak(setup: Setup, folder: Path, scores: str, suffix: str) -> Result:
    """The file to read is made by `project` too, with other positives, so that rows still move."""
    given, written = folder / f"in.{suffix}", folder / f"out.{suffix}"
    for positive, (source, output) in enumerate([(scores, given.name), (given.name, written.name)]):
        options = ["--positive-columns", str(positive), "-o", output]
        cost = run(folder, mep_command(setup, "project", source, *options))
    size = f"{given.stat().st_size / 1e6:,.0f} MB"
    given.unlink()
    written.unlink()
    return Result(_SECTION, f".{suffix}", size, cost.seconds, peak_megabytes=cost.megabytes)


def peaks(setup: Setup, folder: Path, megabytes: int) -> list[Result]:
    """The smaller file has a quarter of the rows, which is still enough to fill every buffer."""
    results = []
    for suffixes, rows in ((_BINARY, megabytes * 250), (_TEXT, megabytes * 25)):
        np.save(folder / "small.npy", normal(max(1, rows // 4), _CLASSES))
        np.save(folder / "large.npy", normal(rows, _CLASSES))
        for suffix in suffixes:
            small, large = (_peak(setup, folder, f"{n}.npy", suffix) for n in ("small", "large"))
            growth = {"rival": (large.peak_megabytes or 0) / (small.peak_megabytes or 1)}
            results += [small, replace(large, ratios=growth, note="in memory, against the smaller")]
    return results
