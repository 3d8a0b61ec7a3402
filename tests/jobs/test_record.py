"""The record of an output folder: what --resume keeps, and why it redoes the rest."""

import os
import shutil
from pathlib import Path

import pytest
from support.cases import digits_like
from support.files import save_table

JOB = "project in:x --labels :y --margin 0.3 -o out"


@pytest.fixture
def resume(mep):
    """Resumes a finished folder of three shards. Returns the reasons for those that were redone."""
    os.mkdir("in")
    for seed in range(3):
        scores, labels, _ = digits_like(seed=seed)
        save_table(f"in/{seed}.parquet", x=list(scores), y=labels, z=labels)
    assert mep(f"{JOB} --resume --json").json["redone"] == []

    def call(options=""):
        summary = mep(f"{JOB} --resume --json {options}").json
        assert summary["rows"] == 36 and summary["shards_resumed"] + len(summary["redone"]) == 3
        assert all(any(shard["why"] in n for n in summary["notes"]) for shard in summary["redone"])
        return [shard["why"] for shard in summary["redone"]]

    return call


def test_it_holds_no_file_that_a_reader_could_take_for_data(resume):
    assert all(path.is_dir() for path in Path("out/_mep").rglob("*"))
    (options,) = Path("out/_mep/v2/options").iterdir()
    listed = {"results=3", "margin=0.3", "norm=l2", "scores=:x", "labels=:y"}
    assert set(os.listdir(options)) == listed


def test_what_changes_no_result_redoes_nothing(resume, mep):
    assert resume("--device cpu --kernel portable --chunk-rows 2") == []
    for folder in ("in", "out"):  # New inodes and change times, as on many cluster file systems.
        os.rename(folder, "old")
        shutil.copytree("old", folder)
        shutil.rmtree("old")
    assert resume() == []
    assert mep(f"{JOB} --json").json["shards_resumed"] == 0


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--margin 0.4", "margin 0.3 and not 0.4"),
        ("--norm l1", "norm l2 and not l1"),
        ("--levels", "levels"),
        ("--dtype float16", "dtype"),
        ("--labels :z", "labels :y and not :z"),
        ("--bounds -9 9", "bounds"),
        ("-o out:t", "output"),
    ],
)
def test_another_option_redoes_all(option, words, resume):
    assert [words in why for why in resume(option)] == [True] * 3
    assert resume(option) == [] and len(resume()) == 3


def test_so_does_a_fix_that_changes_results(resume):
    (run,) = Path("out/_mep/v2/options").iterdir()
    next(run.glob("results=*")).rename(run / "results=1")
    older = "0" * len(run.name)
    for path in list(Path("out/_mep").rglob(f"{run.name}*")):
        path.rename(path.with_name(path.name.replace(run.name, older)))
    assert ["another version of mep" in why for why in resume()] == [True] * 3


def test_a_changed_file_redoes_its_shard(resume):
    before = os.stat("in/0.parquet")
    data = Path("in/0.parquet").read_bytes()
    Path("in/0.parquet").write_bytes(data.replace(b"parquet-cpp", b"parquet-CPP"))
    os.utime("in/0.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime("in/1.parquet", (0, 0))
    assert [f"in/{i}.parquet has changed" in why for i, why in enumerate(resume())] == [True] * 2
    Path("out/1.parquet").write_bytes(b"replaced")
    os.remove("out/2.parquet")
    assert resume() == ["its output has been changed or replaced", "its output is missing"]
    shutil.rmtree("out/_mep")
    assert ["does not say" in why for why in resume()] == [True] * 3


def test_a_long_list_of_columns_is_the_same_option_in_every_run(mep, tmp_path):
    names = [f"the_score_of_class_{at}" for at in range(20)]
    (tmp_path / "in").mkdir()
    for shard in "ab":
        (tmp_path / "in" / f"{shard}.csv").write_text(f"{','.join(names)}\n{'1.5,' * 19}2.5\n")
    job = f"project in:{','.join(names)} --top 1 --margin 2 -o out --resume --json"
    assert [mep(job).json["shards_resumed"] for _ in range(2)] == [0, 2]
