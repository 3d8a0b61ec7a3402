"""What users stored with a released version still opens.

`files/` holds what released versions wrote from `files/scores.parquet`, at margin 1. Never write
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
from safetensors.numpy import load_file, save_file
from support.heads import load_head

WRITTEN_WITH = {
    "targets.parquet": "",
    "targets.arrows": "",
    "targets.safetensors": "--norm l1 --dtype bfloat16",
    "levels.parquet": "--levels",
    "levels.npy": "--levels",
    "sparse.parquet": "--sparse 2",
    "sparse.npz": "--sparse 2",
}


@pytest.fixture(autouse=True)
def files(mep):
    shutil.copytree(Path(__file__).with_name("files"), ".", dirs_exist_ok=True)


def contents(name):
    """The values, and the metadata but for the version."""
    if name.endswith("npy"):
        return np.load(name).tolist(), {}
    if name.endswith("npz"):
        return {key: (array.dtype, array.tolist()) for key, array in np.load(name).items()}, {}
    if name.endswith("safetensors"):
        with safetensors.safe_open(name, "np") as file:
            values, metadata = file.get_tensor("target").tolist(), file.metadata()
    else:
        is_parquet = name.endswith("parquet")
        table = pq.ParquetFile(name).read() if is_parquet else pa.ipc.open_stream(name).read_all()
        values = table.schema.remove_metadata(), table.to_pydict()
        metadata = {key.decode(): value.decode() for key, value in table.schema.metadata.items()}
    assert metadata.pop("mep.version")
    return values, metadata


@pytest.mark.parametrize("name", WRITTEN_WITH)
def test_the_same_command_writes_the_same(name, mep):
    mep(f"project scores.parquet:x --labels :y --margin 1 {WRITTEN_WITH[name]} -o new-{name}")
    (values, metadata), (stored_values, stored_metadata) = map(contents, (f"new-{name}", name))
    assert values == stored_values and stored_metadata.items() <= metadata.items()


@pytest.mark.parametrize("name", [name for name in WRITTEN_WITH if not name.startswith("levels")])
def test_stored_targets_verify(name, mep):
    job = f"{name} --labels scores.parquet:y --margin 1 --scores scores.parquet:x"
    assert mep(f"verify {job} {WRITTEN_WITH[name]} --json").json["rows"] == 4


def test_a_stored_head(mep):
    """`mep fit scores.parquet:x --labels :y` wrote it, in format 1."""
    mep("predict scores.parquet:x --dot head.safetensors -o answers.parquet")
    answers = pq.read_table("answers.parquet").to_pydict()
    assert answers["prediction"] == [0, 2, 0, 1]
    assert answers["probability"] == pytest.approx(
        [0.333508, 0.334466, 0.333593, 0.333671], abs=2e-6
    )
    assert (
        mep("stats scores.parquet:x --labels :y --dot head.safetensors --json").json["rows_right"]
        == 2
    )
    mep("repair scores.parquet:x --labels :y --dot head.safetensors --margin 2 -o new.safetensors")
    assert load_head("new.safetensors")[2] == load_head("head.safetensors")[2]


@pytest.mark.parametrize("option", ["--accuracy 0.5", "--unknown 0.5"])
def test_a_stored_head_has_no_cuts(option, refused):
    refused(f"predict scores.parquet:x --dot head.safetensors {option}", "fit it again")


def test_a_stored_head_of_tags(mep):
    """`mep fit tagged.parquet:x --labels :tags --tags` wrote it, in format 2."""
    mep("predict tagged.parquet:x --dot tags.safetensors -o answers.parquet")
    answers = pq.read_table("answers.parquet").to_pydict()
    assert list(map(sorted, answers["prediction"])) == answers["tags"]
    assert answers["probability"][0] == pytest.approx([0.890569], abs=2e-6)
    job = "tagged.parquet:x --labels :tags --dot tags.safetensors"
    assert mep(f"stats {job} --json").json["sets_right"] == 1


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("head", "3", "Upgrade mep"),
        ("head", "2", "damaged"),
        ("score_cuts", "[[0.5]]", "damaged"),
        ("accuracy_cuts", '[["a", 1, 1]]', "damaged"),
        ("classes", "[0, 1]", "2 entries"),
        ("temperature", "[", "damaged"),
    ],
)
def test_a_head_that_cannot_be_read(key, value, words, refused):
    with safetensors.safe_open("head.safetensors", "np") as file:
        metadata = file.metadata() | {f"mep.{key}": value}
    save_file(load_file("head.safetensors"), "other.safetensors", metadata)
    refused("predict scores.parquet:x --dot other.safetensors", words)


# Output folders. Their records are written here with no code from the package.

SHARDS = ["1.parquet", "split=a/0.parquet"]
OPTIONS = {"results": "1", "margin": "1.0", "norm": "l2", "scores": ":x", "labels": ":y"}
PROJECT = "project in:x --labels :y --margin 1 -o out --resume --json"
VERIFY = "verify out:x --labels :y --margin 1"


def digest(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def identity(path):
    data, status = Path(path).read_bytes(), os.stat(path)
    ends = hashlib.sha256(data[: 2**16] + data[-(2**16) :]).hexdigest()
    return digest([status.st_size, status.st_mtime_ns, ends])


def record_of_version_1():
    for shard in SHARDS:
        Path(f"out/_mep/v1/{shard}.record").mkdir(parents=True)
        Path(f"out/_mep/v1/{shard}.record/71cd2e828b981750df4d3687dfe1c374-1-3-0-0").touch()
    Path("out/_mep/v1/listed-8728ccd40b0d6fb3c58bfc140fce5b23").touch()


def record_of_version_2(options=OPTIONS):
    folders = [f"options/{digest(options)}/{name}={value}" for name, value in options.items()]
    for shard in SHARDS:
        entry = [digest(options), identity(f"in/{shard}"), identity(f"out/{shard}"), "1.3.0.0.0"]
        folders.append(f"shards/{shard}.record/{'-'.join(entry)}")
    for folder in [*folders, f"listed-{digest(SHARDS)}"]:
        Path("out/_mep/v2", folder).mkdir(parents=True)


def test_the_digests_are_those_that_were_released():
    assert (digest(OPTIONS), digest(SHARDS)) == ("f1817e5bcf802371", "8728ccd40b0d6fb3")


@pytest.fixture
def shards(files):
    for folder, name in (("in", "scores.parquet"), ("out", "targets.parquet")):
        Path(folder, "split=a").mkdir(parents=True)
        for shard in SHARDS:
            shutil.copy(name, f"{folder}/{shard}")


@pytest.fixture(params=[record_of_version_1, record_of_version_2])
def older_folder(request, shards):
    request.param()


def test_an_older_folder_verifies_and_shows_a_missing_shard(older_folder, mep):
    assert mep(f"{VERIFY} --scores in:x --json").json["rows"] == 8
    os.remove(f"out/{SHARDS[1]}")
    assert SHARDS[1] in mep(VERIFY, status=2).err


def test_an_older_folder_is_redone_once(older_folder, mep):
    redone = mep(PROJECT).json["redone"]
    assert [shard["shard"] for shard in redone] == SHARDS
    assert all("another version of mep" in shard["why"] for shard in redone)
    assert os.listdir("out/_mep") == ["v2"]
    assert mep(PROJECT).json["shards_resumed"] == 2
    assert all(contents(f"out/{shard}")[0] == contents("targets.parquet")[0] for shard in SHARDS)


def test_a_job_array_can_redo_an_older_folder(older_folder, mep):
    for task in range(2):
        assert len(mep(f"{PROJECT} --shard {task}/2").json["redone"]) == 1
    mep(f"{VERIFY} --scores in:x")


def test_an_older_folder_shows_a_shard_whose_input_is_gone(older_folder, refused):
    os.remove(f"in/{SHARDS[1]}")
    refused(PROJECT, SHARDS[1])


def test_version_2_resumes_while_results_stay_the_same(shards, mep):
    mep(PROJECT.replace("-o out", "-o new"))
    (results,) = Path("new/_mep/v2/options").glob("*/results=*")
    record_of_version_2(OPTIONS | {"results": results.name.partition("=")[2]})
    summary = mep(PROJECT).json
    assert (summary["shards_resumed"], summary["rows"], summary["rows_moved"]) == (2, 8, 6)
