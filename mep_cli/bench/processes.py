"""Runs a command in a process of its own, and measures its time and its peak memory."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from mep_cli.bench.timing import Setup
from mep_cli.bench.workloads import MARGIN
from mep_cli.rules.errors import MepError

# A child's peak memory starts from its parent's, so a small process stands between.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def run(folder: Path, command: list[str]) -> Cost:
    done = subprocess.run(
        [sys.executable, "-Sc", _LAUNCHER, *command], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        raise MepError(f"a timed command failed: {(done.stderr + done.stdout).strip()[-400:]}")
    return Cost(*map(float, done.stdout.split()[-2:]))


def mep_command(setup: Setup, command: str, *arguments: str) -> list[str]:
    options = ["--margin", str(MARGIN)]
    if command != "stats":
        options += ["--norm", setup.norms[0], "-q"]
    if command == "project":
        options += ["--device", setup.device, "--kernel", setup.asked_kernel]
    return [sys.executable, "-m", "mep_cli", command, *arguments, *options]
