import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support.cases import digits_like, expected

_ROOT = Path(__file__).resolve().parent.parent
os.environ.pop("FORCE_COLOR", None)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def mep(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, in an empty folder, and checks its exit status."""
    from mep_cli.cli.main import run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MEP_DEBUG", "1")

    def call(command, status=0):
        capfd.readouterr()
        outcome = Outcome(
            run(command.split() if isinstance(command, str) else command), *capfd.readouterr()
        )
        assert status is None or outcome.status == status, outcome
        return outcome

    return call


@pytest.fixture
def refused(mep, tmp_path):
    """Checks that a command exits with 2, says all of `words`, and leaves no file behind."""

    def call(command, *words):
        before = set(tmp_path.rglob("*"))
        outcome = mep(command, status=2)
        assert all(word in outcome.err for word in words), outcome.err
        assert outcome.err.startswith("mep: ") and outcome.err.count("\n") == 1
        assert set(tmp_path.rglob("*")) == before

    return call


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def root():
    return _ROOT


@dataclass
class Sample:
    scores: np.ndarray
    labels: np.ndarray
    mask: np.ndarray
    targets: np.ndarray


@pytest.fixture
def sample(mep):
    """12 float64 rows of 5 classes as s.npy, y.npy and m.npy, and their targets for margin 0.3."""
    scores, labels, mask = digits_like(dtype=np.float64)
    for name, array in (("s", scores), ("y", labels), ("m", mask)):
        np.save(name, array)
    return Sample(scores, labels, mask, expected(scores, mask))


@pytest.fixture
def projected(mep):
    """Projects to t.npy with margin 0.3, verifies that against the scores, and loads it."""

    def call(scores, positives="--labels y.npy", options=""):
        mep(f"project {scores} {positives} --margin 0.3 -o t.npy {options}")
        beside = positives.replace(" :", f" {scores.split(':')[0]}:")
        if "header" not in options:
            mep(f"verify t.npy --scores {scores} {beside} --margin 0.3 {options}")
        return np.load("t.npy")

    return call
