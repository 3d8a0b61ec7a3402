"""Times rivals in turn, since a machine's speed drifts and only ratios within one run hold."""

import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mep_cli import __version__
from mep_cli.engine.devices import place
from mep_cli.environment import keep_freed_memory
from mep_cli.kernels.native.c_call import usable_cores
from mep_cli.kernels.signature import KernelName
from mep_cli.rules.errors import MepError
from mep_cli.rules.rows import Norm

# A call that takes longer gets fewer turns and no warming up, which would not change its time.
_SLOW_SECONDS = 0.2

# A child's peak memory starts from its parent's, so a small process stands between.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
sys.exit(status != 0)
"""


class Setup:
    def __init__(self, device: str, kernel: KernelName, norm: Norm | None, repeats: int | None):
        self.device, self.kernel, self.repeats = device, kernel, repeats
        self.norms: tuple[Norm, ...] = (norm,) if norm else ("l2", "l1")
        self.placement = place(device, kernel)
        # An accelerator is done with 4M entries sooner than it can be asked for more. So there,
        # rows are repeated up to this many entries, and a turn is several calls with one wait.
        self.least_entries, self.calls = 0, 1
        if self.placement.device.platform != "cpu":
            memory = (self.placement.device.memory_stats() or {}).get("bytes_limit", 0)
            self.least_entries, self.calls = min(2**27, memory // 256), 8

    def copies_of(self, entries: int) -> int:
        return max(1, self.least_entries // entries)

    def hardware(self) -> dict[str, str | int | None]:
        about = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.+)", about.read_text()) if about.exists() else None
        return {
            "processor": model[1] if model else platform.processor() or platform.machine(),
            "cores": usable_cores(),
            "device": self.placement.device.device_kind,
            "vector_path": self.placement.vector_path or None,
            "mep": __version__,
            "jax": jax.__version__,
            "numpy": np.__version__,
            "python": platform.python_version(),
        }


@dataclass(kw_only=True)
class Timed:
    section: str = ""
    work: str = ""
    name: str
    seconds: float | None = None  # None if it did not run; the note says why.
    entries: int | None = None
    ratios: dict[str, float] = field(default_factory=dict)  # Its time over each rival's.
    peak_megabytes: float | None = None
    note: str = ""

    @property
    def time(self) -> float:
        """For one entry, if it has entries."""
        return (self.seconds or 0) / (self.entries or 1)


@dataclass
class Call:
    """A rival in this process. `wait` takes the result of a function that returns early."""

    function: Callable[[], Any]
    entries: int | None = None
    wait: Callable[[Any], object] | None = None
    note: str = ""


# A rival in a process of its own. It may write "out", in the current folder.
Command = list[str]


class Cost(NamedTuple):
    seconds: float
    megabytes: float = 0


def run(command: Command) -> Cost:
    launcher = [sys.executable, "-Sc", _LAUNCHER]
    done = subprocess.run([*launcher, *command], capture_output=True, text=True)
    if done.returncode:
        raise MepError(f"a timed command failed: {(done.stderr + done.stdout).strip()[-400:]}")
    return Cost(*map(float, done.stdout.split()[-2:]))


def _take_turn(setup: Setup, rival: Call | Command) -> Cost:
    if not isinstance(rival, Call):
        shutil.rmtree("out", ignore_errors=True)
        Path("out").unlink(missing_ok=True)
        os.sync()
        return run(rival)
    calls = setup.calls if rival.wait else 1
    start = time.perf_counter()
    for _ in range(calls):
        result = rival.function()
    if rival.wait:
        rival.wait(result)
    del result  # Freeing it is part of the cost.
    return Cost((time.perf_counter() - start) / calls)


def race(
    setup: Setup,
    rivals: Mapping[str, Call | Command],
    turns: int | None = None,
    warms_up: bool = True,
) -> dict[str, Timed]:
    """The median of each rival's turns: by default 21, or 3 for a slow call."""
    keep_freed_memory()  # Or chance would decide which rivals pay for page faults.
    turns = setup.repeats or turns
    costs: dict[str, list[Cost]] = {name: [] for name in rivals}
    for turn in range(turns or 21):
        for name, rival in rivals.items():
            is_slow = bool(costs[name]) and min(costs[name]).seconds > _SLOW_SECONDS
            if is_slow and not turns and turn % 7:
                continue
            if isinstance(rival, Call) and warms_up and not is_slow:
                _take_turn(setup, rival)  # So that it inherits no other rival's cache and heap.
            costs[name].append(_take_turn(setup, rival))
    results = {}
    for name, rival in rivals.items():
        seconds, megabytes = zip(*costs[name], strict=True)
        result = results[name] = Timed(name=name, seconds=statistics.median(seconds))
        if isinstance(rival, Call):
            result.entries, result.note = rival.entries, rival.note
        else:
            result.peak_megabytes = max(megabytes)
    return results


def compare(results: Iterable[Timed], rival: Timed, shown_as: str | None = None) -> None:
    for result in results:
        result.ratios[shown_as or rival.name] = result.time / rival.time
