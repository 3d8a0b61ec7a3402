"""An input that changes during a run is an error, and nothing is committed."""

import os
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from support.files import WRITERS
from support.processes import wait_until


@contextmanager
def interrupted(path, change):
    """A pipe of that .npy, which calls `change` once its first third of the rows has been read."""
    data = Path(path).read_bytes()
    rest = np.load(path).nbytes * 2 // 3
    reader, writer = os.pipe()

    def feed():
        with open(writer, "wb", buffering=0) as pipe:
            pipe.write(data[:-rest])
            wait_until(lambda: not select.select([reader], [], [], 0)[0], 30)
            change()
            pipe.write(data[-rest:])

    with open(reader, "rb"), ThreadPoolExecutor(1) as pool:
        fed = pool.submit(feed)
        yield f"/dev/fd/{reader}"
        fed.result()


def check_a_change(refused, path, write, scores, how):
    write(path, scores)
    os.utime(path, (0, 0))
    changes = {
        "cut": lambda: os.truncate(path, 0),
        "saved again": lambda: write(path, scores[::-1].copy()),
    }
    with interrupted("y.npy", changes[how]) as labels:
        refused(f"project {path} --labels {labels} --margin 1 --chunk-rows 3", f"{path}: changed")


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("how", ["cut", "saved again"])
def test_the_scores(suffix, how, refused, sample):
    check_a_change(refused, f"in.{suffix}", WRITERS[suffix], sample.scores, how)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
@pytest.mark.parametrize("how", ["cut", "saved again"])
def test_an_arrow_batch_too_large_to_hold(new, how, refused, sample):
    """One of over 64 MB is mapped, and a map of the file itself would be fatal."""

    def write(path, scores):
        batch = pa.record_batch({"x": list(scores)})
        with new(path, batch.schema) as writer:
            writer.write(batch)

    check_a_change(refused, "in.arrow", write, np.tile(sample.scores, 150_000), how)


@pytest.mark.parametrize("command", ["project -o t.npy", "verify", "stats"])
def test_a_side_input_in_any_command(command, refused, sample):
    os.utime("y.npy", (0, 0))
    with interrupted("s.npy", lambda: np.save("y.npy", sample.labels[::-1])) as scores:
        refused(f"{command} {scores} --labels y.npy --margin 1", "y.npy: changed")


def test_one_that_is_deleted_is_still_read_whole(mep, sample):
    with interrupted("y.npy", Path("s.npy").unlink) as labels:
        mep(f"project s.npy --labels {labels} --margin 0.3 --chunk-rows 3")
    assert np.load("s.mep.npy").tolist() == sample.targets.tolist()
