"""Times whole commands in turn, each in a process of its own."""

import os
import shutil
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

from mep_cli.bench.processes import Cost, run
from mep_cli.bench.timing import Result, Setup


def race(
    setup: Setup, folder: Path, commands: Mapping[str, list[str]], turns: int = 5
) -> dict[str, Cost]:
    """Whatever a command writes as "out" is removed, and the disk is idle, before the next."""
    costs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(setup.repeats or turns):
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


def results_of(
    section: str, work: str, costs: Mapping[str, Cost], ratios: Mapping[str, tuple[float, str]]
) -> list[Result]:
    """`ratios` has, for some commands, the figure and what it compares."""
    return [
        Result(
            section,
            work,
            name,
            cost.seconds,
            ratios={"rival": ratios[name][0]} if name in ratios else {},
            peak_megabytes=cost.megabytes,
            note=ratios[name][1] if name in ratios else "",
        )
        for name, cost in costs.items()
    ]
