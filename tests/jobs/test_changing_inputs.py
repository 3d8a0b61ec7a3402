"""An input that changes during a run is an error, and nothing is committed."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.files import WRITERS

from mep_cli.formats.arrow import ipc_messages
from mep_cli.jobs.inputs.chunks import Chunks


@pytest.fixture
def after_a_chunk(monkeypatch):
    """Has a function called once, when the first chunk has been read."""
    pending, make_chunk = [], Chunks._chunk

    def interrupted(self, step):
        while pending:
            pending.pop()()
        return make_chunk(self, step)

    monkeypatch.setattr(Chunks, "_chunk", interrupted)
    return pending.append


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("change", ["cut", "saved again"])
def test_the_scores(suffix, change, after_a_chunk, refused, sample, monkeypatch):
    # Where a map of the file would be fatal.
    monkeypatch.setattr(ipc_messages, "LARGEST_HELD_BATCH", 100)
    path = f"in.{suffix}"
    WRITERS[suffix](path, sample.scores)
    os.utime(path, (0, 0))
    after_a_chunk(
        lambda: (
            os.truncate(path, 0)
            if change == "cut"
            else WRITERS[suffix](path, sample.scores[::-1].copy())
        )
    )
    refused(f"project {path} --labels y.npy --margin 1 --chunk-rows 3", f"{path}: changed")


@pytest.mark.parametrize("command", ["project", "verify", "stats"])
def test_a_side_input_in_any_command(command, after_a_chunk, refused, sample):
    os.utime("y.npy", (0, 0))
    after_a_chunk(lambda: np.save("y.npy", sample.labels[::-1]))
    refused(f"{command} s.npy --labels y.npy --margin 1", "y.npy: changed")


def test_one_that_is_deleted_is_still_read_whole(after_a_chunk, mep, sample):
    after_a_chunk(Path("s.npy").unlink)
    mep("project s.npy --labels y.npy --margin 0.3 --chunk-rows 3")
    assert np.load("s.mep.npy").tolist() == sample.targets.tolist()
