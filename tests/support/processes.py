"""Running `mep` for real."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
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


def open_when_read(fifo):
    """The writing end of a FIFO, once someone has opened it to read."""
    opened = []

    def try_to_open():
        with suppress(OSError):
            opened.append(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
        return opened

    wait_until(try_to_open)
    return open(opened[0], "wb")


@contextmanager
def piped_in(data):
    """The descriptor of a pipe that holds `data`, which must fit its buffer."""
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(data)
    with open(reader, "rb"):
        yield reader


@contextmanager
def standing_in(descriptor, standard):
    """Makes `descriptor` this process's standard input (0) or standard output (1) for a while."""
    saved = os.dup(standard)
    os.dup2(descriptor, standard)
    try:
        yield
    finally:
        os.dup2(saved, standard)
        os.close(saved)
