"""Seeded damage to what we parse ourselves gives the right answer or exit status 2."""

import csv
import io
import json
import random
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.cases import expected
from support.files import READERS, WRITERS

from mep_cli import MepError
from mep_cli.jobs.destination import Destination
from mep_cli.jobs.project import project_file
from mep_cli.jobs.projecting import Operation
from mep_cli.jobs.sources import Inputs, Source

SIGNS = b"0123456789-+.,;:e \t\n\r\"'[]{}()#\\\0\xff"


def mutations(data, seed, count, within=None):
    rng = random.Random(seed)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.randrange(max(1, min(within or len(changed), len(changed))))
            new = bytes([rng.choice(SIGNS) if rng.random() < 0.7 else rng.randrange(256)])
            start, stop, new = rng.choice(
                [(at, at + 1, new)] * 4
                + [
                    (at, at, new),
                    (at, at + rng.randint(1, 4), b""),
                    (at, len(changed), b""),
                    (at, at, b"9" * 12),
                ]
            )
            changed[start:stop] = new
        yield bytes(changed)


def accepted(data):
    """The targets, or None after a clean refusal. A traceback fails the test."""
    Path("bad").write_bytes(data)
    Path("t.npy").unlink(missing_ok=True)
    inputs = Inputs({"first": Source("bad"), "labels": Source("y.npy")})
    try:
        project_file(inputs, Operation(0.3), Destination("t.npy"))
    except MepError:
        assert not Path("t.npy").exists()
        return None
    return np.load("t.npy")


def load_npz(data):
    return READERS["npz"](io.BytesIO(data))


def load_npy(data):
    with warnings.catch_warnings(action="ignore"):
        return np.load(io.BytesIO(data))


def load_csv(data):
    rows = [
        row
        for row in csv.reader(io.StringIO(data.decode(errors="replace"), newline=""))
        if len(row) > 1
    ]
    return np.array([[float(cell) for cell in row] for row in rows[-12:]])


def load_jsonl(data):
    return np.array(
        [next(iter(json.loads(line).values())) for line in data.splitlines() if line.strip()], float
    )


LOADERS = {
    "npy": load_npy,
    "npz": load_npz,
    "safetensors": lambda data: next(iter(safetensors.numpy.load(data).values())),
    "csv": load_csv,
    "jsonl": load_jsonl,
}


@pytest.mark.parametrize("kind", LOADERS)
def test_what_is_accepted_agrees_with_another_reader(kind, sample):
    WRITERS[kind](f"good.{kind}", sample.scores.round(2))
    data = Path(f"good.{kind}").read_bytes()
    assert accepted(data) is not None
    refusals = compared = 0
    tracemalloc.start()
    for changed in mutations(data, 0, 600, within={"npy": 128, "safetensors": 80}.get(kind)):
        if (targets := accepted(changed)) is None:
            refusals += 1
            continue
        try:
            scores = LOADERS[kind](changed)
        except Exception:  # We accept some text that they do not, such as 01 or .5 in JSON.
            continue
        compared += 1
        np.testing.assert_array_equal(targets, expected(scores, sample.mask), err_msg=repr(changed))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refusals > 100 and compared and peak < 50e6


@pytest.mark.parametrize("kind", ["parquet", "feather", "arrows", "txt"])
def test_other_formats_end_cleanly(kind, sample):
    WRITERS[kind](f"good.{kind}", sample.scores)
    results = [
        accepted(changed) for changed in mutations(Path(f"good.{kind}").read_bytes(), 1, 150)
    ]
    assert all(targets is None or len(targets) == 12 for targets in results)
