import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from support.cases import digits_like, expected, hard_rows
from support.files import save_table
from support.oracles import DTYPES, assert_same_bits
from support.processes import shell

from mep_cli import __version__
from mep_cli.kernels.native import loader

JOB = "project s.npy --mask m.npy"


def test_the_summary(mep, sample):
    said = mep(f"{JOB} --margin 0.3")
    moved = (sample.targets != sample.scores).any(axis=1).sum()
    assert said.out == ""
    assert all(
        words in said.err
        for words in ("12 rows of 5", f"Moved {moved} rows", "native", "s.mep.npy", "-o -")
    )
    wanted = {
        "rows": 12,
        "rows_moved": moved,
        "rows_skipped": 0,
        "rows_invalid": 0,
        "kernel": "portable",
        "device": "cpu",
    }
    assert (
        wanted.items()
        < mep(f"{JOB} --margin 0.3 --json --kernel portable --device cpu").json.items()
    )
    assert_same_bits(np.load("s.mep.npy"), sample.targets)
    assert mep(f"{JOB} --margin 0.3 -q").err == ""


def test_without_the_native_kernel_the_summary_says_why(mep, refused, sample, monkeypatch):
    monkeypatch.setattr(loader, "_find", lambda file: None)
    monkeypatch.setattr(loader, "_load", loader._load.__wrapped__)
    refused(f"{JOB} --margin 1 --kernel native --device cpu:0", "GCC or Clang")
    assert "portable kernel ran" in mep(f"{JOB} --margin 1 --device auto:0").err


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_any_chunk_size_gives_the_same_bits_and_compiles_once(norm, mep, caplog):
    jax.clear_caches()  # Or an earlier test may have compiled it.
    scores, mask = hard_rows(3001, np.float32, copies=2)
    np.save("s.npy", scores)
    np.save("m.npy", mask)
    wanted = expected(scores, mask, norm=norm)
    with jax.log_compiles():
        for rows in (25, 1, 7, 101, 10**12):
            mep(f"{JOB} --margin 0.3 --norm {norm} --chunk-rows {rows}")
            assert_same_bits(np.load("s.mep.npy"), wanted)
    assert caplog.text.count("Finished XLA compilation") == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_levels_rebuild_the_same_bits(dtype, mep, root):
    scores, _, mask = digits_like(300, 7, dtype)
    scores[5, 0] = np.nan
    np.save("s.npy", scores)
    np.save("m.npy", mask)
    mep(f"{JOB} --margin 0.3 --on-invalid keep")
    mep(f"{JOB} --margin 0.3 --on-invalid keep --levels")
    levels = np.load("s.levels.npy").view(dtype)
    assert levels.shape == (300, 2) and levels[5].tolist() == [-np.inf, np.inf]
    formula = next(
        line
        for line in (root / "docs/operation.md").read_text().splitlines()
        if line.startswith("targets = ")
    )
    names = {
        "np": np,
        "x": scores,
        "pos": mask,
        "neg": ~mask,
        "floor": levels[:, :1],
        "ceiling": levels[:, 1:],
    }
    with np.errstate(invalid="ignore"):
        exec(formula, names)
    assert_same_bits(names["targets"], np.load("s.mep.npy").view(dtype))


def test_levels_of_ragged_rows_in_a_table(mep):
    save_table("in.parquet", x=[[2.0, 3.0], [9.0, 0.0, 1.0]], y=[0, 0])
    mep("project in.parquet --labels :y --margin 1 --levels")
    assert pq.read_table("in.levels.parquet").to_pydict() == {
        "x": [[3, 2], [-np.inf, np.inf]],
        "y": [0, 0],
    }


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ([1, 2, np.nan], "", "row 1, column 2 is NaN"),
        ([-np.inf, 2, 3], "", "row 1, column 0 is a positive that is infinitely bad"),
        (
            [1, 1e6, 3],
            "--dtype float16",
            "row 1, column 1 is a negative that is infinitely good in float16",
        ),
        ([65504, 65504, 3], "--dtype float16", "row 1 has no finite answer"),
    ],
)
def test_invalid_rows(row, options, words, mep, refused):
    np.save("s.npy", np.float32([[2, 3, 0], row]))
    np.save("m.npy", [[1, 0, 0]])
    refused(f"{JOB} --margin 1 {options}", words, "--on-invalid keep")
    assert mep(f"{JOB} --margin 1 {options} --on-invalid keep --json").json["rows_invalid"] == 1
    verify = f"verify s.mep.npy --scores s.npy --mask m.npy --margin 1 {options}"
    mep(f"{verify} --on-invalid keep")
    assert "row 1" in mep(verify, status=1).out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "--margin"),
        ("--margin abc", "--margin"),
        ("--margin -1", "margin is -1"),
        ("--margin nan", "margin is nan"),
        ("--margin 1e-40 --dtype float32", "float32"),
        ("--margin 1 --device tpu:99", "--device tpu"),
        ("--margin 1 --device cpu:99", "Count them from 0"),
        ("--margin 1 --device abacus", "abacus"),
        ("--margin 1 --chunk-rows 0", "--chunk-rows"),
        ("--margin 1 --where gone.npy", "gone.npy: no such file"),
        ("--margin 1 --resume", "datasets"),
        ("--margin 1 -o t.h5", "--to"),
        ("--margin 1 -o t.npy --to csv", "Drop one"),
        ("--margin 1 -o t.npy:name", "no names"),
        ("--margin 1 -o .", "folder"),
    ],
)
def test_bad_options(options, words, sample, refused):
    refused(f"{JOB} {options}", words)


def test_verify_names_the_worst_rows_and_their_shortfall(mep, refused):
    np.save("t.npy", [[3, 2], [2.5, 2], [0, 2], [9, 2]])
    np.save("s.npy", [[2, 3], [2.5, 2], [0, 2], [8, 2]])
    np.save("m.npy", [[1, 0]])
    check = "verify t.npy --mask m.npy --margin 1"
    assert "row 2 falls short by 3\n  row 1 falls short by 0.5" in mep(check, status=1).out
    report = mep(f"{check} --scores s.npy --json", status=1).json
    assert {
        "ok": False,
        "rows": 4,
        "rows_skipped": 0,
        "rows_violating": 2,
        "rows_not_optimal": 1,
    }.items() < report.items()
    refused(f"{check} --norm l1", "--scores")
    np.save("s.npy", np.zeros((3, 2)))
    refused(f"{check} --scores s.npy", "shape")


def test_stats(mep, refused):
    scores, labels, mask = digits_like(400, 6, np.float64)
    scores += 2 * mask
    gaps = (scores[mask] - np.where(mask, -np.inf, scores).max(axis=1))[2:]
    labels[0], scores[1, 0] = -100, np.nan
    np.save("s.npy", scores)
    np.save("y.npy", labels)
    report = mep("stats s.npy --labels y.npy --margin 1 --margin 0.25 --json --plot gaps.png").json
    assert (report["rows"], report["rows_skipped"], report["rows_invalid"]) == (400, 1, 1)
    assert report["quantiles"]["median"] == pytest.approx(np.median(gaps))
    assert [(m["margin"], m["share"]) for m in report["margins"]] == [
        (m, np.mean(gaps >= m)) for m in (0.25, 1)
    ]
    assert [low["row"] for low in report["worst"]] == (np.argsort(gaps)[:10] + 2).tolist()
    worst = report["worst"][0]
    assert (worst["positive"], worst["negative"]) == (
        labels[worst["row"]],
        scores[worst["row"]].argmax(),
    )
    assert Path("gaps.png").read_bytes().startswith(b"\x89PNG")
    assert "█" in mep("stats s.npy --labels y.npy").out
    refused("stats s.npy --labels y.npy --plot gaps.txt", ".png")
    np.save("y.npy", np.full(400, -1))
    assert "Warning" in mep("stats s.npy --labels y.npy --plot none.png").err


def test_names_print_as_plain_text(mep, sample):
    name = "[red]a\x1b[2J[-]\n.npy"
    shutil.copy("s.npy", name)
    save_table("two.parquet", **{"[/b]\x1b": [[1.0]], "\u202e": [[1.0]]})
    said = mep(["project", name, "--mask", "m.npy", "--margin", "1"]).err
    said += mep("project two.parquet --mask m.npy --margin 1", status=2).err
    said += mep(["project", "--[/x]\x1b"], status=2).err
    assert r"[red]a\x1b[2J[-]\n.npy" in said and r"[/b]\x1b" in said and r"\u202e" in said
    assert "\x1b" not in said


def test_version_and_formats(mep):
    assert mep("--version").out == f"mep {__version__}\n"
    np.save("s.npy", [[2.0, 3.0]])
    offered = re.findall(r"'(\w+)'", mep("project s.npy --to ?", status=2).err)
    assert len(offered) == 10
    for name in offered:
        assert mep(f"project s.npy --top 1 --margin 1 --to {name} --json").json["format"] == name


def test_shell_completion(mep):
    done = shell(
        "mep", _MEP_COMPLETE="complete_bash", COMP_WORDS="mep project --mar", COMP_CWORD="2"
    )
    assert done.stdout.split() == ["--margin"]


@pytest.mark.parametrize(
    ("command", "absent"),
    [
        ("--help", "jax pyarrow numpy"),
        ("project --help", "jax pyarrow numpy"),
        ("verify s.npy --mask m.npy --margin 0", "jax pyarrow.compute pandas"),
        ("stats s.npy --mask m.npy", "jax pyarrow.compute pandas"),
        (f"{JOB} --margin 1", "pyarrow.compute pandas"),
        ("project s.txt --mask m.npy --margin 1 -o t.parquet", "pandas"),
    ],
)
def test_slow_imports_are_left_out(command, absent, sample):
    np.savetxt("s.txt", sample.scores)
    script = "import sys; from mep_cli.cli.main import run\n"
    script += f"assert run({command.split()}) < 2; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not set(absent.split()) & set(loaded.splitlines()[-1].split())
