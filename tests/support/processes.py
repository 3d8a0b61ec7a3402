"""Running `mep` for real."""

import os
import subprocess
import sys
import time
from pathlib import Path

MEP = [sys.executable, "-m", "mep_cli"]


def environment(**extra):
    kept = {k: v for k, v in os.environ.items() if k not in ("PYTHONUNBUFFERED", "MEP_DEBUG")}
    return kept | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{kept['PATH']}"} | extra


def shell(script, **extra):
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 300}
    return subprocess.run(command, env=environment(**extra), **options)


def start(command, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*MEP, *command.split()], env=environment(), **pipes | options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
