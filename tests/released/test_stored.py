"""What users stored with a released version still opens.

`files/` holds what the first release wrote from `files/scores.parquet`, at margin 1. Never write
those files again.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors

WRITTEN_WITH = {
    "targets.parquet": "",
    "targets.arrows": "",
    "targets.safetensors": "--norm l1 --dtype bfloat16",
    "levels.parquet": "--levels",
    "levels.npy": "--levels",
}


@pytest.fixture(autouse=True)
def files(mep):
    shutil.copytree(Path(__file__).with_name("files"), ".", dirs_exist_ok=True)


def contents(name):
    """The values, and the metadata but for the version."""
    if name.endswith("npy"):
        return np.load(name).tolist(), {}
    if name.endswith("safetensors"):
        with safetensors.safe_open(name, "np") as file:
            values, metadata = file.get_tensor("target").tolist(), file.metadata()
    else:
        is_parquet = name.endswith("parquet")
        table = pq.read_table(name) if is_parquet else pa.ipc.open_stream(name).read_all()
        values = table.schema.remove_metadata(), table.to_pydict()
        metadata = {key.decode(): value.decode() for key, value in table.schema.metadata.items()}
    assert metadata.pop("mep.version")
    return values, metadata


@pytest.mark.parametrize("name", WRITTEN_WITH)
def test_the_same_command_writes_the_same(name, mep):
    mep(f"project scores.parquet:x --labels :y --margin 1 {WRITTEN_WITH[name]} -o new-{name}")
    (values, metadata), (stored_values, stored_metadata) = map(contents, (f"new-{name}", name))
    assert values == stored_values and stored_metadata.items() <= metadata.items()


@pytest.mark.parametrize("name", [name for name in WRITTEN_WITH if name.startswith("targets")])
def test_stored_targets_verify(name, mep):
    job = f"{name} --labels scores.parquet:y --margin 1 --scores scores.parquet:x"
    assert mep(f"verify {job} {WRITTEN_WITH[name]} --json").json["rows"] == 4


# Version 1 of the dataset record, written here with no code from the package.

DEFAULTS = {
    "margin": 0.3,
    "norm": "l2",
    "levels": False,
    "dtype": None,
    "keep_invalid": False,
    "device": "auto",
    "kernel": "auto",
}


def digest(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def identity(path):
    status = os.stat(path)
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def test_the_digest_is_the_first_releases():
    sources = {"first": [None, 1, 2, 3, 4], "labels": ["y", 1, 2, 3, 4]}
    recipe = digest(sources, None, DEFAULTS, [None, None])
    assert digest(recipe, [5, 6, 7]) == "14c13660bf99a3ea633ae177aba01cd4"


def finished_folder(output, sources, header=None, added=None, to=None, **options):
    """`sources` has a path and a column for each input."""
    record = Path("out/_mep/v1", f"{output}.record")
    record.mkdir(parents=True)
    Path("out/_mep/v1", f"listed-{digest([output])}").touch()
    Path("out", output).parent.mkdir(exist_ok=True)
    Path("out", output).write_bytes(b"finished")
    known = {
        use: [column, *identity(path), os.stat(path).st_ctime_ns]
        for use, (path, column) in sources.items()
    }
    recipe = digest(known, header, DEFAULTS | options, [added, to])
    (record / f"{digest(recipe, identity(f'out/{output}'))}-1-2-3-4").touch()


SHARD = "in/split=a/0.parquet"
PLAIN = {"first": (SHARD, None), "labels": (SHARD, "y")}


@pytest.mark.parametrize(
    ("arguments", "sources", "options"),
    [
        ("in --labels :y -o out", PLAIN, {}),
        (
            "in --labels :y -o out:z --to csv --no-header",
            PLAIN,
            {"added": "z", "to": "csv", "header": False},
        ),
        (
            "in --labels :y -o out --norm l1 --levels --dtype float16 --on-invalid keep",
            PLAIN,
            {"norm": "l1", "levels": True, "dtype": "float16", "keep_invalid": True},
        ),
        (
            "in --labels :y -o out --device cpu --kernel portable --chunk-rows 3",
            PLAIN,
            {"device": "cpu", "kernel": "portable"},
        ),
        (
            "in:x --mask :m --where levels.npy -o out",
            {"first": (SHARD, "x"), "mask": (SHARD, "m"), "where": ("levels.npy", None)},
            {},
        ),
        (
            "in --groups :g --column-groups :c -o out",
            {"first": (SHARD, None), "groups": (SHARD, "g"), "column_groups": (SHARD, "c")},
            {},
        ),
    ],
)
def test_a_version_1_folder_resumes(arguments, sources, options, mep):
    Path(SHARD).parent.mkdir(parents=True)
    shutil.copy("scores.parquet", SHARD)
    output = f"split=a/0.{options.get('to', 'parquet')}"
    finished_folder(output, sources, **options)
    summary = mep(f"project {arguments} --margin 0.3 --resume --json").json
    counts = [summary[key] for key in ("rows", "rows_moved", "rows_skipped", "rows_invalid")]
    assert summary["shards_resumed"] == 1 and counts == [10, 2, 3, 4]
    assert Path("out", output).read_bytes() == b"finished"


def test_a_version_1_folder_shows_a_missing_shard(mep):
    Path("out/_mep/v1/gone.parquet.record").mkdir(parents=True)
    shutil.copy("targets.parquet", "out")
    assert "gone.parquet" in mep("verify out --labels :y --margin 1", status=2).err


def test_a_version_1_folder_is_migrated(mep):
    Path(SHARD).parent.mkdir(parents=True)
    shutil.copy("scores.parquet", SHARD)
    finished_folder("split=a/0.parquet", PLAIN, device="cpu")
    job = "project in --labels :y -o out --margin 0.3 --resume --json"
    assert mep(job).json["shards_resumed"] == 1
    assert os.listdir("out/_mep") == ["v2"]
    shutil.copytree("in", "copy")  # Version 1 would not know these files.
    summary = mep(job.replace(" in ", " copy ")).json
    assert (summary["shards_resumed"], summary["rows"], summary["rows_moved"]) == (1, 10, 2)
    assert Path("out/split=a/0.parquet").read_bytes() == b"finished"


def test_a_version_1_shard_that_no_longer_matches_is_redone(mep):
    Path(SHARD).parent.mkdir(parents=True)
    shutil.copy("scores.parquet", SHARD)
    finished_folder("split=a/0.parquet", PLAIN)
    (redone,) = mep("project in:x --labels :y -o out --margin 1 --resume --json").json["redone"]
    assert "version 1" in redone["why"]
