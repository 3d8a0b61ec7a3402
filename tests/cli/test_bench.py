"""That the benchmarks run and check their results. No test asserts a time."""

import numpy as np
import pytest
from support.cases import digits_like, expected

from mep_cli import MepError
from mep_cli.bench import heads, mining, options, projections, training, workloads
from mep_cli.bench.checking import check


def test_the_default_table(mep):
    shown = mep("bench --rows 20 --classes 30 --positives 3 --repeats 1").out
    assert all(
        words in shown
        for words in ("native L2", "portable L1", "post L2", "NumPy", "x clamp", "cores")
    )


def test_the_quadratic_rival_says_when_it_does_not_fit(mep):
    results = mep(
        "bench --rows 1 --classes 50257 --norm l2 --kernel native --dtype bfloat16 --repeats 1 "
        "--json"
    ).json["results"]
    assert results[0]["ratios"]["clamp"] > 0 and "does not fit" in results[-1]["note"]


@pytest.mark.slow
def test_the_suite_own_scores_and_files(mep, sample, monkeypatch):
    for module in (workloads, projections):
        monkeypatch.setattr(module, "ENTRIES", 3000)
    monkeypatch.setattr(projections, "WIDE", [(1000, 1)])
    monkeypatch.setattr(projections, "OTHERS", [(10, 1)])
    monkeypatch.setattr(training, "SHAPES", [(8, 10)])
    command = "bench --suite --files --megabytes 1 --scores s.npy --labels y.npy"
    command += " --norm l1 --kernel native --repeats 1"
    names = {result["name"] for result in mep(f"{command} --json").json["results"]}
    assert {
        "L1 all equal",
        "L1 label ids",
        "L1 yours",
        "MEP L1",
        "verify --scores",
        "shards",
    } < names


def test_a_wrong_result_is_not_timed():
    scores, _, mask = digits_like()
    assert check("ours", expected(scores, mask), scores, mask, "l2", ours=True) == ""
    for wrong in (scores, np.float32(scores + 9 * mask), expected(scores, mask, norm="l1")):
        with pytest.raises(MepError):
            check("ours", wrong, scores, mask, "l2", ours=True)


@pytest.mark.parametrize(
    "flags", ["--classes 3 --positives 3", "--suite --rows 5", "--megabytes 1", "--mask m.npy"]
)
def test_bad_options(flags, refused):
    refused(f"bench {flags}", "--")


@pytest.mark.slow
def test_options_against_the_plain_command(mep, monkeypatch):
    monkeypatch.setattr(options, "ENTRIES", 3200)
    results = mep("bench --options --norm l1 --repeats 1 --json").json["results"]
    timed = {r["work"].split()[0].strip(",") for r in results if r["ratios"]["plain"] > 0}
    assert timed == {"--ids", "--top", "--bounds", "--by"}
    assert all(result["peak_megabytes"] > 10 for result in results)


@pytest.mark.slow
def test_embeddings_against_the_product_and_cross_entropy(mep, monkeypatch):
    monkeypatch.setattr(mining, "SHAPE", (50, 100, 4))
    monkeypatch.setattr(heads, "SHAPES", [(4, 100, 4)])
    results = mep("bench --embeddings --norm l2 --repeats 1 --json").json["results"]
    assert {rival for result in results for rival in result["ratios"]} == {"NumPy", "cross-entropy"}
    assert next(r for r in results if r["name"] == "MEP L2")["peak_megabytes"] > 0
