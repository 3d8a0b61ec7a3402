"""Positives by place, rank or name; margins by row; limits; and what verify and stats add."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import log_softmax
from support.cases import digits_like, expected, own_top
from support.jobs import assert_close, load, save, solved
from support.oracles import DTYPES, assert_same_bits, sparse_rows


def test_positive_columns_by_position_and_by_name(mep, refused, sample, projected):
    assert_same_bits(
        projected("s.npy", "--positive-columns 3,0"), expected(sample.scores, [1, 0, 0, 1, 0])
    )
    refused("project s.npy --positive-columns 5 --margin 1", "position 5", "from 0")
    refused("project s.npy --positive-columns cat --margin 1", "'cat' is neither")
    save("in.parquet", **{"1": [2.0], "0": [3.0]})
    mep("project in.parquet:1,0 --positive-columns 1 --margin 1")
    assert load("in.mep.parquet") == {"1": [3], "0": [2]}


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_labels_that_are_names_of_classes(kind, mep, refused):
    Path("in.csv").write_text("id,cat,none,y\na,2.0,3.0,cat\nb,3.0,2.0,none\nc,2.0,3.0,\n")
    if kind != "csv":
        save(
            f"in.{kind}", cat=[2.0, 3.0, 2.0], none=[3.0, 2.0, 3.0], y=[["cat"], ["none", None], []]
        )
    mep(f"project in.{kind}:cat,none --labels :y --margin 1 -o out.jsonl:t")
    assert load("out.jsonl")["t"] == [[3, 2], [2, 3], [2, 3]]
    np.save("y.npy", ["cat", "none", ""])
    mep(f"verify out.jsonl:t --labels y.npy --margin 1 --scores in.{kind}:cat,none")
    np.save("y.npy", ["cat", "cow", ""])
    refused(
        f"project in.{kind}:cat,none --labels y.npy --margin 1", "'cow' at row 1", "'cat', 'none'"
    )
    refused("project out.jsonl:t --labels y.npy --margin 1", "no names")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_direct_kernel_writes_the_same_bytes(dtype, mep, refused):
    Path("in").mkdir()
    for width in (5, 300):
        scores, labels, _ = digits_like(70, width, np.float64)
        np.savez(f"in/{width}", x=scores, y=labels)
    for turn, how in enumerate(
        ["--norm l1 --bounds -1 1", "--levels", "--sparse 3", "--move positives"]
    ):
        job = f"project in:x --labels :y --margin 0.3 --dtype {dtype} --to safetensors {how}"
        mep(f"{job} -o jax{turn}")
        assert mep(f"{job} -o c{turn} --kernel direct --json").json["kernel"] == "direct"
        for name in ("5.safetensors", "300.safetensors"):
            assert Path(f"c{turn}", name).read_bytes() == Path(f"jax{turn}", name).read_bytes()
    refused(f"{job} -o out --kernel direct --device gpu", "runs on the CPU")


@pytest.mark.parametrize("kernel", ["native", "portable", "direct"])
def test_top_margins_and_limits_together(kernel, mep):
    scores = np.round(digits_like(300, 9)[0], 1).reshape(3, 100, 9)
    rng = np.random.default_rng(0)
    where, margins = rng.random(scores.shape) < 0.8, rng.random((3, 100))
    np.savez("in", x=scores, w=where, m=margins)
    job = "--top 2 --where :w --row-margins :m --bounds -1 1.5"
    summary = mep(
        f"project in.npz:x {job} --move negatives --kernel {kernel} --chunk-rows 70 --json"
    ).json
    right = expected(
        scores, own_top(scores, 2, where), margins, where=where, bounds=(-1, 1.5), move="negatives"
    )
    assert_same_bits(np.load("in.mep.npz")["x"], right)
    assert (
        summary["margin"] is None and summary["rows_moved"] == (right != scores).any(axis=-1).sum()
    )
    check = f"verify in.mep.npz:x {job}"
    mep(check)
    mep(f"{check} --scores in.npz:x --move negatives")
    mep(f"{check} --scores in.npz:x", status=1)
    assert "outside the bounds" in mep(f"{check} --bounds -1 1", status=1).out
    report = mep(f"stats in.mep.npz:x {job} --json").json
    assert (report["margins"][0]["share"], report["rows_out_of_bounds"]) == (1, 0)
    assert "leave the bounds" in mep(f"stats in.npz:x {job} --plot gaps.png").out


def test_verify_takes_the_top_from_the_scores(mep):
    np.save("s.npy", [[2.0, 2.0]])
    np.save("t.npy", [[1.5, 2.5]])
    mep("verify t.npy --top 1 --margin 1")
    mep("verify t.npy --top 1 --margin 1 --scores s.npy", status=1)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_ragged_rows_with_a_top_and_margins_of_their_own(kind, mep):
    rng = np.random.default_rng(0)
    rows = [rng.standard_normal(n).tolist() for n in (5, 0, 2, 40, 3)]
    save(f"in.{kind}", x=rows, m=[1, 2, 3, 4, 0.5])
    mep(f"project in.{kind}:x --top 2 --row-margins :m")
    right = [
        solved(row, own_top(np.array(row), 2), m)
        for row, m in zip(rows, [1, 2, 3, 4, 0.5], strict=True)
    ]
    assert_close(load(f"in.mep.{kind}")["x"], right)
    mep(f"verify in.mep.{kind}:x --scores in.{kind}:x --top 2 --row-margins :m")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("project s.npy --top 1 --mask m.npy --margin 1", "exactly one"),
        ("project s.npy --top 0 --margin 1", "--top"),
        ("project s.npy --top 1 --margin 1 --row-margins y.npy", "not both"),
        ("project s.npy --top 1 --row-margins m.npy", "m.npy"),
        ("project s.npy --top 1 --row-margins bad.npy", "in row 3, the margin is -1"),
        ("project s.npy --top 1 --row-margins y.npy --bounds 0 2", "less than the margin"),
        ("project s.npy --top 1 --margin 2 --bounds 0 1", "less than the margin"),
        ("project s.npy --top 1 --margin 1 --shift 1", "--shift goes with --labels"),
        ("project s.npy --labels y.npy --label-scores y.npy --margin 1", "goes with --ids"),
        ("project s.npy --groups y.npy --ids s.npy --margin 1", "cannot go with --ids"),
        ("verify s.npy --top 1 --margin 1 --move positives", "--scores"),
        ("verify s.npy --top 1 --margin 1 --levels", "--scores"),
        ("verify s.npy --top 1", "--margin"),
        ("stats s.npy --top 1 --move negatives", "--move"),
        ("stats s.npy --top 1 --against y.npy", "does not fit"),
    ],
)
def test_refusals(command, words, sample, refused):
    np.save("bad.npy", np.where(np.arange(12) == 3, -1, 1))
    refused(command, words)


@pytest.mark.parametrize("kind", ["parquet", "feather", "safetensors"])
def test_verify_takes_its_options_from_the_file(kind, mep, sample):
    options = "--margin 0.3 --norm l1 --dtype bfloat16 --bounds -1 1 --move positives"
    for content in ("", "--levels"):
        mep(f"project s.npy --mask m.npy {options} {content} -o t.{kind}")
        report = mep(f"verify t.{kind} --mask m.npy --scores s.npy --json").json
        assert (report["margin"], report["norm"]) == (0.3, "l1")
        mep(f"verify t.{kind} --mask m.npy --scores s.npy --margin 0.5", status=1)
    assert "--scores" in mep(f"verify t.{kind} --mask m.npy", status=2).err


def test_metadata_speaks_only_of_the_last_result(mep, sample):
    save("in.parquet", x=list(sample.scores), y=sample.labels)
    mep("project in.parquet:x --labels :y --margin 1 --bounds -9 9 -o a.parquet:first")
    mep("project a.parquet:x --labels :y --margin 2 --norm l1 --levels -o b.parquet:second")
    assert b"mep.bounds" not in pq.read_schema("b.parquet").metadata
    mep("verify b.parquet:first --labels :y --scores :x --margin 1")
    mep("verify b.parquet:second --labels :y --scores :x")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_verify_rejects_wrong_levels(norm, dtype, mep):
    scores, labels, _ = digits_like(40, 5, dtype)
    np.save("s.npy", scores)
    np.save("y.npy", labels)
    job = f"--labels y.npy --margin 0.5 --norm {norm} --levels"
    mep(f"project s.npy {job}")
    mep(f"verify s.levels.npy --scores s.npy {job}")
    levels = np.load("s.levels.npy").view(dtype)
    moved = np.isfinite(levels[:, 0]).sum()
    for change in ([9, 9], [-0.25, 0], [0, -0.25], [0, 0.25], [-np.inf, np.inf], [np.nan, 0]):
        np.save("bad.npy", (levels + np.array(change)).astype(dtype))
        report = mep(f"verify bad.npy --scores s.npy {job} --json", status=1).json
        assert report["rows_violating"] + report["rows_not_optimal"] >= moved


def test_stats_against_a_lower_precision(mep):
    scores = digits_like(3000, 6, np.float64)[0] / 20 + 3
    other = scores.astype(DTYPES[1])
    other[0, 0] = np.nan
    np.save("s.npy", scores)
    np.save("o.npy", other)
    mask = own_top(scores, 1)
    ours, theirs = (
        x[mask] - np.where(mask, -np.inf, x).max(axis=1) for x in (scores, other.astype(float))
    )
    flipped = (ours > 0) & ~(theirs > 0)
    job = "stats s.npy --top 1 --against o.npy"
    report = mep(f"{job} --margin 0.001 --margin 0.01 --json").json
    assert report["rows_flipped"] == flipped.sum() > 100
    assert report["greatest_gap_flipped"] == ours[flipped].max()
    assert [m["rows_flipped"] for m in report["margins"]] == [
        (flipped & (ours >= m)).sum() for m in (0.001, 0.01)
    ]
    assert report["gap_lost"]["95%"] == pytest.approx(np.nanquantile(ours - theirs, 0.95))
    assert f"{flipped.sum():,} rows flipped" in mep(job).out


LIFTED = "logits --labels :token --ids :ids"


@pytest.mark.parametrize(
    ("command", "named", "mended"),
    [
        (
            "lists.parquet:neg --labels 0",
            "--positive-columns",
            "lists.parquet:neg --positive-columns 0",
        ),
        ("lists.parquet --top 1", "FILE:a,b,c", "lists.parquet:pos,neg --positive-columns pos"),
        ("long.csv:score --labels :label", "--by", "long.csv:score --by :query --mask :label"),
        ("long.csv:score --top 1", "'query'", "long.csv:score --by :query --positive-columns 0"),
        ("top.npz:logits --labels :token", "--ids", f"top.npz:{LIFTED} --move positives"),
        (f"top.parquet:{LIFTED}", "--move positives", f"top.parquet:{LIFTED} --move positives"),
        (f"top.npz:{LIFTED}", "--label-scores", f"top.npz:{LIFTED} --label-scores :token_logit"),
    ],
)
def test_an_error_names_what_makes_the_command_work(command, named, mended, mep, refused):
    save("lists.parquet", neg=[[3.0, 2.5]], pos=[[2.0]])
    Path("long.csv").write_text(
        "split,doc,query,score,label\nt,a,x,1.5,1\nt,b,x,2.5,0\nt,c,y,1.5,1\nt,d,y,0.5,0\n"
    )
    np.savez(
        "top",
        logits=[[3.0, 2.0]],
        ids=[[7, 8]],
        token=[9],
        token_logit=[0.0],
        total=[4.0],
        word=[9],
    )
    save("top.parquet", **{name: [array.tolist()] for name, array in np.load("top.npz").items()})
    refused(f"project {command} --margin 1", named)
    assert mep(f"project {mended} --margin 1 --json").json["rows_moved"] == 1


@pytest.mark.parametrize("seed", range(24))
def test_seeded_mixtures_of_options_give_the_oracles_targets(seed, mep):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    hidden, weight = (rng.integers(-32, 33, (n, 3)) / 8 for n in (9, 12))
    scores, grades = hidden @ weight.T, rng.choice(3, (9, 12), p=[0.7, 0.15, 0.15])
    queries, documents = [f"q{i}" for i in range(9)], [f"d{j}" for j in range(12)]
    lines = [f"q{i} 0 d{j} {grades[i, j]}\n" for i, j in np.ndindex(9, 12)]
    Path("qrels").write_text("".join(rng.permutation(lines)))
    lines = [f"q{i} Q0 d{j} {j} {scores[i, j]} tag\n" for i, j in np.ndindex(9, 12)]
    Path("run").write_text("".join(lines))
    save("rows.parquet", q=queries, x=list(scores), h=list(hidden), ids=[documents] * 9)
    save("corpus.parquet", id=documents, w=list(weight))
    by_class = "--query-ids :q --class-ids corpus.parquet:id"
    given = one_of(
        "run",
        "rows.parquet:x --query-ids :q --ids :ids",
        f"rows.parquet:x {by_class}",
        f"rows.parquet:h --dot corpus.parquet:w {by_class}",
    )
    sign, least, norm = one_of(1, -1), one_of(1, 2), one_of("l2", "l1")
    move, bounds = one_of("both", "both", "positives", "negatives"), one_of(None, (-9, 6))
    content = one_of("", "--levels", "--sparse 10" * (by_class in given))
    marks = f"--qrels qrels --min-grade {least}" + " --lower-is-better" * (sign < 0)
    how = f"--margin 0.5 --norm {norm} --move {move} {content}" + " --bounds -9 6" * bool(bounds)
    mep(f"project {given} {marks} {how} --chunk-rows {one_of(2, 99)} -o out.parquet:t")
    mep(f"verify out.parquet:t --scores {given} --qrels qrels --min-grade {least}")

    mask, bounds = grades >= least, bounds and sorted(sign * np.array(bounds))
    right = sign * expected(sign * scores, mask, 0.5, norm=norm, move=move, bounds=bounds)
    found = load("out.parquet")
    if "sparse" in content:
        ids, values, _ = sparse_rows(sign * scores, sign * right, mask, mask | True, 10)
        assert found["t_ids"] == np.array(documents)[ids].tolist()
        right = sign * values
    if content != "--levels":
        assert_close(np.reshape(found["t"], right.shape).tolist(), right.tolist())
    if norm == "l2" and move == "both" and not (bounds or content):
        exact = [solved(row, own, 0.5) for row, own in zip(sign * scores, mask, strict=True)]
        assert_close((sign * right).tolist(), exact)
    gaps = np.where(mask, sign * scores, np.inf).min(1) - np.where(
        mask, -np.inf, sign * scores
    ).max(1)
    assert mep(f"stats {given} {marks} --json").json["quantiles"]["min"] == gaps.min()


@pytest.mark.parametrize("seed", range(16))
def test_seeded_mixtures_of_axes_and_log_probabilities(seed, mep):
    rng = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    scores = log_softmax(2 * rng.normal(size=(2, 3, 4, 7)), axis=-1)
    mask, margins = rng.random(scores.shape) < 0.25, rng.random((2, 3, 4))
    axis, norm, move = one_of(0, 1, 2, -1), one_of("l2", "l1"), one_of("both", "negatives")
    has_log_probs, content = one_of(True, False), one_of("", "--sparse 7")
    turned = {"x": np.moveaxis(scores, -1, axis), "k": np.moveaxis(mask, -1, axis)}
    given = one_of("in.npz", "in.npz" if axis == 0 else "in.parquet")
    np.savez("in.npz", **turned, m=margins)
    if axis:
        save("in.parquet", **{k: v.tolist() for k, v in (turned | {"m": margins}).items()})
    marks = f"--mask :k --row-margins :m --axis {axis}"
    how = f"--norm {norm} --move {move} {content}" + " --log-probs" * has_log_probs
    mep(f"project {given}:x {marks} {how} --chunk-rows {one_of(1, 99)} -o out.npz:t")
    mep(f"verify out.npz:t --scores {given}:x {marks} {how}")

    right, found = expected(scores, mask, margins, norm=norm, move=move), np.load("out.npz")
    right = log_softmax(right, axis=-1) if has_log_probs else right
    right = (
        np.take_along_axis(right, found["t_ids"], -1) if content else np.moveaxis(right, -1, axis)
    )
    np.testing.assert_allclose(found["t"], right, atol=1e-12)
    mep(f"stats {given}:x {marks} --rows rows.parquet")
    gaps = np.where(mask, scores, np.inf).min(-1) - np.where(mask, -np.inf, scores).max(-1)
    assert load("rows.parquet")["gap"] == [g if g < np.inf else None for g in gaps.ravel()]
