"""Runs the .cases files beside this one. They know the command line and files, and no internals.

    case TITLE             starts a case, in an empty folder
    file NAME              a text, which is the indented lines below
    file NAME = VALUE      an array, or a dict of arrays or columns, in the format of its suffix
    encode NAME ENCODING   saves that text again
    remove NAME
    $ mep ...              a command, which must succeed unless `refused` or `status` follows
    $ again with OPTIONS   the last command, with options that its refusal has named
    $ again giving FLAG X  the same, where the refusal has named the flag and not its value
    $ again as ARGUMENT    the same, with columns named after a colon, as its refusal has asked
    refused WORDS | WORDS  it exited with 2, said these words, composed no command, changed no file
    status N               it exited with N
    says WORDS | WORDS     it printed these words
    silent                 it wrote nothing to standard output
    reports VALUE          its JSON has these keys and values
    holds NAME = VALUE     the numbers or strings in FILE, or in FILE:NAME
    classes NAME = VALUE   those of a head file
    lacks NAME             there is no such file

A VALUE is Python, with the names in `KNOWN`. A line that starts with # is a comment.
"""

import json
import re
import shlex
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from support.files import READERS, json_lines, write_stream
from support.heads import load_head


def with_class_label(columns, names):
    """As Hugging Face's `datasets` notes that the integers of `y` stand for those names."""
    feature = {"names": names, "_type": "ClassLabel"}
    is_list = isinstance(columns["y"][0], list)
    features = {"y": {"feature": feature, "_type": "List"} if is_list else feature}
    noted = json.dumps({"info": {"features": features}})
    return as_table(columns).replace_schema_metadata({"huggingface": noted})


KNOWN = {
    "SCORES": np.array([[2.5, 3.5, 0.5], [0.5, 0.25, 4.5], [1.25, 1.5, -1.5], [0.25, 0.75, -2.5]]),
    "LABELS": np.array([0, 2, 1, 0]),
    "MASK": np.eye(3, dtype=bool)[[0, 2, 1, 0]],
    # At margin 1 in L2.
    "TARGETS": np.array([[3.5, 2.5, 0.5], [0.5, 0.25, 4.5], [0.875, 1.875, -1.5], [1, 0, -2.5]]),
    # Embeddings of three classes, which lie along the axes.
    "X": np.tile(np.eye(3), (2, 1)) + np.repeat([[0.0], [0.125]], 3, axis=0),
    "with_class_label": with_class_label,
    "np": np,
    "pa": pa,
    "pd": pd,
    "bfloat16": ml_dtypes.bfloat16,
    "float8": ml_dtypes.float8_e4m3fn,
    "inf": np.inf,
    "nan": np.nan,
}


def cases():
    for path in sorted(Path(__file__).parent.glob("*.cases")):
        text = re.sub(r"^#.*\n", "", path.read_text(), flags=re.MULTILINE)
        for case in re.split(r"^case ", text, flags=re.MULTILINE)[1:]:
            title, *steps = re.split(r"\n(?=\S)", case.strip())
            yield pytest.param(steps, id=f"{path.stem}: {title.strip()}")


def value_of(text):
    return eval(f"({text})", dict(KNOWN))


def as_table(columns):
    if isinstance(columns, pd.DataFrame | pa.Table):
        return pa.table(columns)
    return pa.table({name: list(column) for name, column in columns.items()})


WRITERS = {
    ".npy": np.save,
    ".npz": lambda path, arrays: np.savez(path, **arrays),
    ".safetensors": lambda path, arrays: safetensors.numpy.save_file(
        {name: np.array(array) for name, array in arrays.items()}, path
    ),
    ".parquet": lambda path, columns: pq.write_table(as_table(columns), path),
    ".arrow": lambda path, columns: write_stream(path, as_table(columns)),
    ".csv": lambda path, columns: pd.DataFrame(columns).to_csv(path, index=False),
    ".jsonl": lambda path, columns: pd.DataFrame(columns).to_json(
        path, orient="records", lines=True
    ),
    ".json": lambda path, value: Path(path).write_text(json.dumps(value)),
}
NAMED_READERS = {
    ".npz": np.load,
    ".safetensors": safetensors.numpy.load_file,
    ".parquet": lambda path: pq.read_table(path).to_pydict(),
    ".arrow": lambda path: pa.ipc.open_stream(path).read_all().to_pydict(),
    ".csv": lambda path: pd.read_csv(path, sep=None, engine="python"),
    ".jsonl": lambda path: pd.DataFrame(json_lines(path)),
    ".json": lambda path: {k: [v] for k, v in json.loads(Path(path).read_text()).items()},
}


def read(source):
    path, _, names = source.partition(":")
    if not names:
        return READERS[Path(path).suffix[1:]](path)
    columns = [list(NAMED_READERS[Path(path).suffix](path)[name]) for name in names.split(",")]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def assert_same(actual, wanted):
    if isinstance(wanted, list | tuple | np.ndarray):
        assert len(actual) == len(wanted), (actual, wanted)
        for ours, theirs in zip(actual, wanted, strict=True):
            assert_same(ours, theirs)
    elif isinstance(wanted, dict):
        assert_same(list(actual.items()), list(wanted.items()))
    elif wanted is None or isinstance(wanted, str):
        assert actual == wanted
    else:
        assert float(actual) == pytest.approx(float(wanted), abs=1e-6, nan_ok=True)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


class Shell:
    """Each word that can start a line is a method."""

    def __init__(self, mep):
        self.mep, self.unexplained = mep, None

    def run(self, line):
        how, _, words = line.removeprefix("again ").partition(" ")
        if not line.startswith("again "):
            self.command = shlex.split(line)[1:]
        else:
            named = {"with": words, "giving": words.split()[0], "as": "FILE:"}[how]
            assert named in self.outcome.err
            typed, (name, first, *options) = shlex.split(words), self.command
            self.command = [name, *(typed if how == "as" else [first, *typed]), *options]
        self.before = snapshot()
        self.outcome = self.mep(self.command, status=None)
        self.unexplained = self.outcome if self.outcome.status else None

    def file(self, line):
        head, _, text = line.partition("\n")
        name, equals, value = head.partition(" = ")
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if equals:
            WRITERS[Path(name).suffix](name, value_of(value + text))
        else:
            Path(name).write_text(textwrap.dedent(text).strip("\n") + "\n")

    def encode(self, line):
        name, encoding = line.split()
        Path(name).write_bytes(Path(name).read_text().encode(encoding))

    def remove(self, name):
        Path(name).unlink()

    def status(self, number):
        assert self.outcome.status == int(number), self.outcome
        self.unexplained = None

    def says(self, line):
        for words in line.split(" | "):
            assert words in self.outcome.out + self.outcome.err

    def silent(self, _):
        assert not self.outcome.out

    def refused(self, line):
        self.status(2)
        self.says(line)
        assert snapshot() == self.before
        assert not re.search(
            r"mep (project|verify|stats|fit|predict|repair) \S+ -", self.outcome.err
        )

    def reports(self, line):
        wanted = value_of(line)
        assert {key: self.outcome.json[key] for key in wanted} == wanted

    def holds(self, line):
        source, _, value = line.partition(" = ")
        assert_same(read(source), value_of(value))

    def classes(self, line):
        name, _, value = line.partition(" = ")
        assert load_head(name)[2]["classes"] == value_of(value)

    def lacks(self, name):
        assert not Path(name).exists()


@pytest.mark.parametrize("steps", list(cases()))
def test_case(steps, mep):
    shell = Shell(mep)
    for step in steps:
        word, _, rest = step.strip().partition(" ")
        assert word in ("refused", "status") or not shell.unexplained, shell.unexplained
        print(step)  # So that a failure shows how far the case came.
        getattr(shell, "run" if word == "$" else word)(rest)
    assert not shell.unexplained, shell.unexplained
