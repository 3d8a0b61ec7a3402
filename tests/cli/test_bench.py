"""That the benchmarks run and check their results. No test asserts a time."""

import itertools
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import mep_cli
from mep_cli.bench import projections, timing, training, workloads


@pytest.fixture
def bench(mep, monkeypatch):
    """Runs `mep bench` on small workloads, and gives its results."""
    small = {
        "ENTRIES": 3200,
        "WIDE": [(1000, 1)],
        "OTHERS": [],
        "LOGITS": [(8, 10)],
        "HEADS": [(4, 100, 4)],
        "SEARCHES": [(50, 100, 4)],
        "CLUSTERS": [(200, 20, 64)],
        "LARGE_FIT": (400, 20, 8),
        "SHARDS": 3,
    }
    for name, value in small.items():
        monkeypatch.setattr(workloads, name, value)

    def call(flags):
        return mep(f"bench {flags} --norm l1 --kernel native --repeats 1 --json").json["results"]

    return call


@pytest.fixture(params=["shared", pytest.param("apart", marks=pytest.mark.release)])
def processes(request, monkeypatch, capfd):
    """Starting `mep` a hundred times takes minutes, so "shared" runs it in this process."""
    from mep_cli.cli.main import run

    really_run, seconds = timing.run, itertools.count(1)

    def run_here(command):
        if command[1:3] == ["-m", "mep_cli"]:
            assert run(command[3:]) == 0, command
            capfd.readouterr()
        elif command[0] == sys.executable:
            monkeypatch.setattr(sys, "argv", command[2:])
            exec(command[2], {})
        else:
            return really_run(command)
        return timing.Cost(next(seconds), 100)

    if request.param == "shared":
        monkeypatch.setattr(timing, "run", run_here)


def test_the_default_table(mep):
    shown = mep("bench --rows 20 --classes 30 --positives 3 --repeats 1").out
    words = ("native L2", "portable L1", "post L2", "NumPy", "x clamp", "cores")
    assert all(each in shown for each in words)


def test_the_quadratic_rival_says_when_it_does_not_fit(mep):
    flags = "--rows 1 --classes 50257 --norm l2 --kernel native --dtype bfloat16 --repeats 1"
    results = mep(f"bench {flags} --json").json["results"]
    assert results[0]["ratios"]["clamp"] > 0 and "does not fit" in results[-1]["note"]
    assert " ".join(results[0]) == "section work name seconds entries ratios peak_megabytes note"


@pytest.mark.parametrize("positives", ["--labels y.npy", "--mask m.npy"])
def test_own_scores(bench, sample, positives):
    assert [r["name"] for r in bench(f"--scores s.npy {positives}")] == ["L1 normal", "L1 yours"]


@pytest.mark.slow
def test_the_suite(bench):
    names = {result["name"] for result in bench("--suite")}
    assert {"L1 all equal", "L1 label ids", "L1 120M entries", "MEP L1"} < names


@pytest.mark.slow
def test_files(bench, processes):
    results = bench("--files --megabytes 1")
    assert {"verify --scores", "shards", "polars", "pyarrow"} < {r["name"] for r in results}
    assert all(result["peak_megabytes"] > 0 for result in results)


@pytest.mark.slow
def test_options_against_the_plain_command(bench, processes):
    results = bench("--options")
    timed = {r["work"].split()[0].strip(",") for r in results if r["ratios"]["plain"] > 0}
    assert timed == {"--ids", "--top", "--bounds", "--by"}
    assert all(result["peak_megabytes"] > 10 for result in results)


@pytest.mark.slow
def test_embeddings_against_the_product_and_cross_entropy(bench, processes):
    results = bench("--embeddings")
    rivals = {"NumPy", "cross-entropy"} | ({"faiss"} if find_spec("faiss") else set())
    assert {rival for result in results for rival in result["ratios"]} == rivals
    assert next(r for r in results if r["name"] == "MEP L1")["peak_megabytes"] > 0


@pytest.mark.slow
def test_fits_against_logistic_regression(bench, processes):
    results = {result["name"]: result for result in bench("--fit")}
    assert results["repair, bfloat16"]["ratios"]["logistic"] > 0 < results["fit"]["ratios"]["NumPy"]
    x, y = np.random.default_rng(0).normal(size=(2, 60, 40)), np.array(list("abc") * 20)
    np.savez("own.npz", train=x[0], train_label=y, test=x[1], test_label=y)
    assert {result["work"] for result in bench("--fit --data own.npz")} == {"own.npz"}


@pytest.mark.parametrize(
    "wrong",
    [
        lambda scores, mask: scores,
        lambda scores, mask: scores + 9 * mask,
        lambda scores, mask: mep_cli.project(scores, mask, margin=0.3, norm="l1"),
    ],
    ids=["unmoved", "too far", "another norm"],
)
def test_wrong_targets_are_not_timed(wrong, refused, monkeypatch):
    monkeypatch.setattr(projections, "_projection", lambda *_: wrong)
    refused("bench --rows 12 --classes 5 --norm l2", "wrong result")


def test_a_wrong_loss_is_not_timed(refused, monkeypatch):
    monkeypatch.setattr(training, "loss", lambda scores, **_: scores.sum(axis=1))
    refused("bench --loss --rows 12 --classes 5", "wrong result")


@pytest.mark.parametrize(
    "flags",
    ["--classes 3 --positives 3", "--suite --rows 5", "--megabytes 1", "--mask m.npy", "--data a"],
)
def test_bad_options(flags, refused):
    refused(f"bench {flags}", "--")


def test_own_scores_must_be_valid(refused, sample):
    np.save("s.npy", sample.scores * np.nan)
    refused("bench --scores s.npy --labels y.npy", "invalid rows")
