import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from support.cases import digits_like, expected
from support.folders import make_shards, outputs
from support.oracles import assert_same_bits
from support.processes import open_when_read, shell, start, wait_until

JOB = "project in --labels :y --margin 0.3"
NAMES = ["split=a/part-2.parquet", "split=a/part-10.parquet", "split=b/part-0.parquet"]


@pytest.fixture
def dataset(mep):
    make_shards(NAMES)
    for hidden in ("_SUCCESS", "split=a/.part-2.parquet.crc"):
        Path("in", hidden).write_text("not data")


def test_a_hive_folder(dataset, mep):
    summary = mep(f"{JOB} -o out --json").json
    assert (summary["shards"], summary["rows"], summary["kernel"]) == (3, 39, "native")
    assert sorted(outputs("out")) == sorted(NAMES)
    for seed, name in enumerate(NAMES):
        scores, _, mask = digits_like(12 + seed, seed=seed)
        assert (
            pq.ParquetFile(f"out/{name}").read()["x"].to_pylist() == expected(scores, mask).tolist()
        )
    for load in (pq.read_table, pl.read_parquet, pd.read_parquet):
        assert load("out").shape == (39, 3)
    assert mep("verify out --scores in:x --labels :y --margin 0.3 --json").json["rows"] == 39
    assert (
        mep("verify in --labels :y --margin 0.3 --json", status=1).json["worst"][0]["shard"]
        in NAMES
    )
    assert mep("stats in/*/part-?.parquet:x --labels :y --json").json["rows"] == 26


def test_job_arrays_follow_the_natural_order(dataset, mep):
    mep(f"{JOB} -o out --shard 1/2")
    assert list(outputs("out")) == [NAMES[1]]
    assert NAMES[2] in mep("verify out --labels :y --margin 0.3", status=2).err
    assert mep(f"{JOB} -o out --shard 7/8 --json").json["shards"] == 0
    mep(f"{JOB} -o out --shard 0/2")
    mep("verify out --labels :y --margin 0.3")


def test_a_bad_shard_is_named_and_the_others_finish(dataset, mep):
    Path("in", NAMES[0]).write_bytes(b"PAR1\x15broken")
    outcome = mep(f"{JOB} -o out --json", status=2)
    assert NAMES[0] in outcome.err and outcome.json["shards_failed"] == 1
    assert sorted(outputs("out")) == sorted(NAMES[1:])
    assert mep("stats in --labels :y --json", status=2).json["rows"] == 27


def test_verify_notices_a_missing_shard(dataset, mep):
    mep(f"{JOB} -o out")
    os.remove(f"out/{NAMES[1]}")
    assert NAMES[1] in mep("verify out --labels :y --margin 0.3", status=2).err
    assert NAMES[1] in mep("verify out/*/*.parquet --labels :y --margin 0.3", status=2).err
    mep("verify out/*=b/* --labels :y --margin 0.3")
    shutil.rmtree("out/_mep")
    assert NAMES[1] in mep("verify out --scores in:x --labels :y --margin 0.3", status=2).err


@pytest.mark.slow
def test_killed_and_resumed_by_two_processes_equals_unbroken(mep):
    make_shards([f"{i}.parquet" for i in range(40)], rows=100, n=1000)
    mep(f"{JOB} -o whole")
    os.rename("in/20.parquet", "aside")
    os.mkfifo("in/20.parquet")  # The run cannot get past this.
    process = start(f"{JOB} -o out")
    wait_until(lambda: Path("out/3.parquet").exists())
    process.kill()
    process.wait()
    os.replace("aside", "in/20.parquet")
    assert 4 <= len(outputs("out")) <= 20
    runs = [start(f"{JOB} -o out --resume") for _ in range(2)]
    assert [run.wait(120) for run in runs] == [0, 0]
    assert outputs("out") == outputs("whole")


def test_paired_datasets_compile_once(mep, refused):
    os.mkdir("s"), os.mkdir("m")
    cases = [digits_like(5 + 900 * i, 41, seed=i) for i in range(4)]
    for i, (scores, _, mask) in enumerate(cases):
        np.save(f"s/scores-{i}", scores)
        np.save(f"m/mask-{i}", mask)
    run = shell("mep project s --mask m --margin 0.3 -o out --to npz", JAX_LOG_COMPILES="1")
    assert run.returncode == 0 and run.stderr.count("Finished XLA compilation") == 1
    for i, (scores, _, mask) in enumerate(cases):
        assert_same_bits(np.load(f"out/scores-{i}.npz")["target"], expected(scores, mask))
    assert "one row" in mep("project s --mask m/mask-0.npy --margin 1 -o shared", status=2).err
    os.rename("m/mask-1.npy", "m/mask-7.npy")
    refused("project s --mask m --margin 1 -o other", "mask-7.npy", "no partner")
    os.rename("m/mask-0.npy", "m/mask-1.npy")
    refused("project s --mask m --margin 1 -o other", "no partner")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "-o"),
        ("-o - --resume", "folder"),
        ("-o in", "outside"),
        ("-o in/out", "outside"),
        ("-o out --shard 2/2", "I/N"),
        ("-o out --device gpu:9", "gpu"),
        ("-o out --scheduler localhost", "tcp://"),
    ],
)
def test_refusals(options, words, dataset, refused):
    refused(f"{JOB} {options}", words)


def test_a_glob_never_overwrites_its_inputs(dataset, refused):
    refused("project in/**/*.parquet --labels :y --margin 1 -o in", "never overwritten")
    refused("project in/**/*.parquet --labels :y --margin 1 -o in/out", "outside")


def test_a_run_notices_that_another_wrote_beside_it(mep):
    make_shards(["0.parquet", "1.parquet"])
    data = Path("in/1.parquet").read_bytes()
    os.remove("in/1.parquet")
    os.mkfifo("in/1.parquet")

    def write_meanwhile():
        with open_when_read("in/1.parquet") as pipe:
            Path("out/other.parquet").write_bytes(data)
            pipe.write(data)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(write_meanwhile)
        assert "other.parquet" in mep(f"{JOB} -o out", status=2).err


def test_a_warning_survives_the_cap_on_notes(mep):
    Path("in").mkdir()
    for titles in range(1, 11):  # Each count gives a note of its own.
        Path(f"in/{titles}.csv").write_text("# A title\n" * titles + "a,b,y\n2.5,3.5,-100\n")
    job = "project in:a,b --labels :y --margin 1 -o out"
    said = mep(job).err
    assert "every row lacks a positive" in said and "3 more notes: see --json" in said
    assert len(mep(f"{job} --json").json["notes"]) == 11
