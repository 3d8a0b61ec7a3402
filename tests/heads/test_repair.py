"""`mep repair`: the nearest head, and its guarantee in the stored weights."""

import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.linalg
import scipy.optimize
from support.heads import clusters, leads, load_head, nearest_head, scores_of
from support.oracles import DTYPES, assert_same_bits

from mep_cli.heads.ascent import Tools
from mep_cli.heads.repair import Head, repair
from mep_cli.heads.state import ClassLists

REPAIR = "repair x.npy --labels y.npy --dot old.safetensors:w -o new.safetensors"


def save(weight, bias, x, y, kept=None):
    """Gives the command."""
    arrays = {"w": weight} | ({} if bias is None else {"b": bias})
    safetensors.numpy.save_file(arrays, "old.safetensors")
    for name, array in (("x", x), ("y", y), ("kept", kept)):
        np.save(name, np.array(0 if array is None else array))
    bias = " --bias old.safetensors:b" * (bias is not None)
    return REPAIR + bias + " --keep kept.npy" * (kept is not None)


def old_head(x, y, dtype=np.float32):
    means = np.array([x[y == label].mean(0) for label in np.unique(y)])
    return means.astype(dtype), (-(means**2).sum(1) / 2).astype(dtype)


@pytest.mark.parametrize("seed", range(3))
def test_it_is_the_nearest_head(seed, mep, kernel):
    x, y = clusters(24, 4, 10, noise=2, seed=seed)
    weight, bias = old_head(x, y)
    labels = np.column_stack([(y[:4] + 1) % 4, [-1, -1, -1, y[3]]])
    report = mep(f"{save(weight, bias, x[:4], labels, x[4:])} --margin 1 --kernel {kernel} --json")
    before = scores_of(x[4:], weight, bias)
    kept = np.eye(4, dtype=bool)[before.argmax(1)]
    mask = np.vstack([(labels[..., None] == np.arange(4)).any(1), kept])
    margins = np.append(np.ones(4), np.minimum(leads(before, kept), 1))
    old, new = np.column_stack([weight, bias]), np.column_stack(load_head("new.safetensors")[:2])
    best = nearest_head(old, x, mask, margins)
    assert report.json["distance"] == pytest.approx(np.linalg.norm(new - old), rel=1e-5)
    assert 1 <= report.json["distance"] / np.linalg.norm(best - old) < 1.005
    assert np.linalg.norm(new - best) < 0.02 * report.json["distance"]


def test_many_classes_get_the_same_head_from_shortlists(mep):
    rng = np.random.default_rng(0)
    weight, bias = np.float32(rng.normal(size=(1000, 48))), np.zeros(1000, "f4")
    bias[990:] = -np.inf
    x = np.float32(rng.normal(size=(640, 48)))
    x[50] = 0  # All of its scores tie.
    y = rng.integers(990, size=40)
    command, distances = save(weight, bias, x[:40], y, x[40:]), []
    for kernel in ("portable", "native"):
        distances.append(mep(f"{command} --margin 1 --kernel {kernel} --json").json["distance"])
        scores = scores_of(x, *load_head("new.safetensors")[:2])
        assert leads(scores[:40], np.eye(1000, dtype=bool)[y]).min() >= 1
        assert (scores[40:].argmax(1) == scores_of(x[40:], weight, bias).argmax(1)).all()
    assert distances[0] == pytest.approx(distances[1], rel=0.005)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_stored_weights_keep_the_promise(dtype, has_bias, mep):
    x, y = clusters(1500, 30, 64, noise=4)
    weight, bias = old_head(x, y, dtype)
    bias = bias if has_bias else None
    before = scores_of(x, weight, bias)
    wrong = np.flatnonzero(before.argmax(1) != y)[:20]
    kept = np.delete(x, wrong, axis=0)
    report = mep(f"{save(weight, bias, x[wrong], y[wrong], kept)} --margin 0.5 --json").json
    assert (report["rows_mended"], report["rows_kept"], report["notes"]) == (20, 1480, [])

    new = load_head("new.safetensors")
    assert new[0].dtype == dtype and (new[1].dtype == dtype if has_bias else new[1] is None)
    assert leads(scores_of(x[wrong], *new), np.eye(30, dtype=bool)[y[wrong]]).min() >= 0.5
    before = np.delete(before, wrong, axis=0)
    chosen = np.eye(30, dtype=bool)[before.argmax(1)]
    promised = np.minimum(leads(before, chosen), 0.5)
    assert (leads(scores_of(kept, *new), chosen) >= promised - 1e-9).all()
    stats = mep("stats x.npy --labels y.npy --dot new.safetensors --margin 0.5 --json").json
    assert stats["margins"][0]["rows"] == 20


def test_classes_that_are_not_in_the_way_keep_their_bits(mep):
    weight = (np.eye(5) + np.random.default_rng(0).normal(size=(5, 5)) / 99).astype("f4")
    bias = np.array([0, 0, 0, 0, -np.inf], "f4")
    kept = [[0, 0, 1, 0.99, 0], [0, 0, 0.99, 1, 0]]
    report = mep(f"{save(weight, bias, [[1, 0.9, -1, -1, 9]], [1], kept)} --margin 0.2 --json")
    new = load_head("new.safetensors")
    assert report.json["classes_moved"] == 2
    assert_same_bits(new[0][2:], weight[2:])
    assert_same_bits(new[1][2:], bias[2:])


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_class_that_its_bias_rules_out_does_not_widen_the_cushion(dtype, mep):
    command = save(np.eye(3, dtype=dtype), np.array([0, 0, -1e9], dtype), [[1, 0, 0]], [1])
    assert mep(f"{command} --margin 1 --json").json["distance"] == pytest.approx(1, abs=0.02)


def test_a_head_that_needs_nothing_is_copied(mep):
    weight = np.eye(3, dtype=ml_dtypes.bfloat16)
    report = mep(f"{save(weight, None, np.eye(3), [0, 1, -100])} --margin 1 --json").json
    assert (report["rows_mended"], report["rows_skipped"], report["distance"]) == (0, 1, 0)
    assert_same_bits(load_head("new.safetensors")[0], weight)


def test_keeping_no_rows_is_a_warning(mep):
    assert "no rows were kept" in mep(f"{save(np.eye(2), None, [[1, 0]], [1])} --margin 1 -q").err


def gave_way(report):
    return [each["row"] for each in report.json["gave_way"]]


def test_only_exact_copies_give_way(mep):
    kept = [[0, 0, 1], [1, 0.01, 0], [1, -0.0, 0], [2, 0, 0], [1, 0, 0]]
    report = mep(f"{save(np.eye(3), np.zeros(3), [[1, 0, 0]], [1], kept)} --margin 0.1 --json")
    assert report.json["gave_way"] == [
        {"input": "kept.npy", "row": row, "changed": True} for row in (2, 4)
    ]
    answers = scores_of(np.array(kept), *load_head("new.safetensors")).argmax(1)
    assert answers.tolist() == [2, 0, 1, 0, 1]


@pytest.mark.parametrize(("cosine", "rows"), [(1, [2]), (0.99, [1, 2]), (0.8, [1, 2, 3])])
def test_rows_within_a_cosine_give_way(cosine, rows, mep):
    kept = [[0, 0, 1], [3, 1.1, 0], [21, 7, 0], [3, 1, 1], [0, 0, 0]]
    command = save(np.eye(3), None, [[3, 1, 0]], [1], kept)
    assert gave_way(mep(f"{command} --margin 0.1 --give-way {cosine} --json")) == rows


@pytest.mark.parametrize("option", ["", "--give-way 0.9"])
def test_a_row_that_is_in_no_conflict_is_kept(option, mep):
    x, y = [[1, 0.99, 0], [0, 0.99, 1], [0, -1, -0.8]], [[0, -1], [1, 2], [0, -1]]
    kept = [*x, [-0.1, -1, -0.8], [0, 1, 0.99]]
    command = save(np.eye(3), None, x, y, kept)
    assert gave_way(mep(f"{command} --margin 0.1 {option} --json")) == []


def test_rows_that_all_point_one_way_are_kept(mep):
    x, y = clusters(60, 5, 40, noise=2)
    x += 30
    weight, bias = old_head(x, y)
    report = mep(f"{save(weight, bias, x[:2], (y[:2] + 1) % 5, x[2:])} --margin 1 --json").json
    assert (report["rows_mended"], report["rows_kept"]) == (2, 58)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_near_copies_on_both_sides_of_a_boundary_are_kept(dtype, mep):
    weight, kept = np.eye(2, 3, dtype=dtype), np.float32([[1.00001, 1, 0], [1, 1.00001, 0]])
    report = mep(f"{save(weight, None, [[1, 0, 1]], [1], kept)} --margin 0.1 --json").json
    assert report["distance"] == pytest.approx(1.1 / 2**0.5, rel=0.01)
    assert scores_of(kept, *load_head("new.safetensors")).argmax(1).tolist() == [0, 1]


def test_kept_ties_are_no_contradiction(mep):
    command = save(np.zeros((2, 2)), None, [[1, 1]], [1], [[1, 0], [-1, 0]])
    mep(f"{command} --margin 1")
    assert scores_of(np.array([[1, 0], [-1, 0]]), *load_head("new.safetensors")).tolist() == [
        [0, 0],
        [0, 0],
    ]


def test_a_row_just_outside_the_hull_of_kept_ones_is_mended(mep, kernel):
    kept = np.random.default_rng(0).normal(size=(300, 12)).astype("f4")
    kept[:, 0] = np.abs(kept[:, 0])
    kept[:100, 0] = 0
    x = -1e-3 * np.eye(1, 12)
    command = save(np.zeros((2, 12), "f4"), np.float32([1, 0]), x, [1], kept)
    report = mep(f"{command} --margin 0.1 --kernel {kernel} --json").json
    assert report["distance"] == pytest.approx(200 / 2**0.5, rel=0.005)


def test_the_cushions_of_kept_rows_do_not_take_the_head_far(mep):
    """They lead by a twentieth of the margin, on both sides of the boundary."""
    weight, bias = np.float32([[1, 0, 0], [-1, 0, 0]]), np.zeros(2, "f4")
    x = np.float32([[1, 0, 1], [0.025, 0.1, 0], [-0.025, 0.1, 0]])
    report = mep(f"{save(weight, bias, x[:1], [1], x[1:])} --margin 1 --json").json
    old, mask = np.column_stack([weight, bias]), np.eye(2, dtype=bool)[[1, 0, 1]]
    best = nearest_head(old, x, mask, [1, 0.05, 0.05])
    assert report["distance"] == pytest.approx(np.linalg.norm(best - old), rel=0.002)


@pytest.mark.parametrize("unit", [1e-30, 1e-12, 1e-6, 1e6, 1e12, 1e30])
def test_units_do_not_matter(unit, mep, refused):
    weight, bias = np.float32([[0], [0]]), np.float32([1, 0])
    x = unit * np.array([[1.0], [2], [3]])
    refused(f"{save(weight, bias, x, [0, 1, 0])} --margin 1", "contradict", "rows 0, 1, 2 of")
    mep(f"{save(weight, bias, x, [0, 1, 1])} --margin 1")
    found = leads(scores_of(x, *load_head("new.safetensors")), np.eye(2, dtype=bool)[[0, 1, 1]])
    assert found == pytest.approx([1, 1, 3], rel=0.01)


@pytest.mark.parametrize("unit", [1e-30, 1e-12, 1e12, 1e18, 1e30])
def test_it_is_the_nearest_head_in_any_unit(unit, mep, kernel):
    command = save(np.zeros((2, 1), "f4"), None, [[unit]], [1])
    report = mep(f"{command} --margin 1 --kernel {kernel} --json").json
    assert report["distance"] * unit == pytest.approx(0.5**0.5, rel=0.005)


@pytest.mark.parametrize(
    ("dtype", "x", "wider"),
    [
        (np.float16, [[1e-6], [2e-6]], np.float32),
        (ml_dtypes.bfloat16, [[1.2345], [1.2345003]], np.float64),
    ],
)
def test_a_head_that_its_dtype_cannot_hold_is_no_contradiction(dtype, x, wider, mep, refused):
    def command(dtype):
        return f"{save(np.ones((2, 1), dtype), np.ones(2, dtype), x, [0, 1])} --margin 1"

    message = refused(command(dtype), f"rounding it to {np.dtype(dtype).name}", "Convert")
    assert "contradict" not in message
    mep(command(wider))


def room(x, mask):
    """By a linear program: the greatest lead of all rows in a bounded head. At 0, there is none.

    That does not depend on the units or the basis, so it takes those that suit the solver.
    """
    x = scipy.linalg.orth(x / np.where(x.any(0), np.abs(x).max(0), 1), rcond=1e-12)
    rows, ups, downs = np.nonzero(mask[:, :, None] & ~mask[:, None, :])
    signs = np.eye(mask.shape[1])[ups] - np.eye(mask.shape[1])[downs]
    lines = (signs[:, :, None] * x[rows, None, :]).reshape(len(rows), -1)
    best = scipy.optimize.linprog(
        np.append(np.zeros(lines.shape[1]), -1),
        np.column_stack([-1e3 * lines, np.ones(len(lines))]),
        np.zeros(len(lines)),
        bounds=(-1, 1),
    )
    assert best.success
    return -best.fun


KINDS = ("plain", "twins", "tiny", "huge", "mixed", "offset", "grid", "lists", "ruled-out")


def problem(kind, classes, seed):
    """A head, some rows, and labels for the first few. Many have no repair."""
    random = np.random.default_rng([seed, classes, KINDS.index(kind)])
    width, given = random.integers(2, 9), random.integers(1, 5 + classes // 2)
    x = random.normal(size=(given + random.integers(width, 6 * width + 3 * classes), width))
    weight, bias = random.normal(size=(classes, width)), random.normal(size=classes)
    units = {"tiny": 1e-9, "huge": 1e9, "mixed": 10 ** random.uniform(-4, 4, width)}.get(kind, 1)
    if kind == "twins":
        x[-1] = x[0] + 10 ** random.uniform(-4, -2) * random.normal(size=width)
    if kind == "grid":
        x = np.unique(x.round()[x.round().any(1)], axis=0)
    if kind == "offset":
        x, bias = x + 100, bias - 100 * weight.sum(1)
    if kind == "ruled-out":
        weight, bias = np.vstack([weight, 9 * weight[:1]]), np.append(bias, -np.inf)
    x, weight = (x * units).astype("f4"), (weight / units).astype(dtype := f"f{4 << seed % 2}")
    bias = bias.astype(dtype) if kind == "ruled-out" or seed % 3 else None
    given, each = min(given, len(x) - 1), 2 if kind == "lists" and classes > 2 else 1
    y = np.array([random.permutation(classes)[:each] for _ in range(given)])
    return weight, bias, x, y


def check_against_a_linear_program(weight, bias, x, y, mep):
    """The rows beyond the labels are kept. Returns whether there is a head."""
    given, before = len(y), scores_of(x, weight, bias)
    mask = np.eye(len(weight), dtype=bool)[before.argmax(1)]
    needs = np.minimum(leads(before, mask), 0.5)
    mask[:given], needs[:given] = (y[..., None] == np.arange(len(weight))).any(1), 0.5
    whole = x.astype(float) if bias is None else np.column_stack([x, np.ones(len(x))])
    command = f"{save(weight, bias, x[:given], y, x[given:])} --margin 0.5"
    if room(whole, mask) > 1e-7:
        mep(command)
        assert (leads(scores_of(x, *load_head("new.safetensors")), mask) >= needs - 1e-8).all()
        return True
    message = mep(command, status=2).err
    named = [
        int(row) + given * (name == "kept")
        for rows, name in re.findall(r"rows? ([\d, ]+) of (x|kept).npy", message)
        for row in rows.split(",")
    ]
    assert named, message
    assert " more" in message or room(whole[named], mask[named]) < 1e-7
    return False


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_a_linear_program(kind, classes, mep):
    for seed in range(3):
        check_against_a_linear_program(*problem(kind, classes, seed), mep)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3, 12, 36])
@pytest.mark.parametrize("kind", KINDS)
def test_it_agrees_with_a_linear_program_on_many_problems(kind, classes, mep):
    problems = (problem(kind, classes, seed) for seed in range(3, 23))
    found = {check_against_a_linear_program(*each, mep) for each in problems}
    assert found == {True, False}


def test_many_classes_that_nearly_coincide_are_told_apart(mep):
    x = (1 + np.random.default_rng(0).normal(size=(40, 30)) / 1000).astype("f4")
    mep(f"{save(np.zeros((40, 30)), None, x, np.arange(40))} --margin 1")
    assert leads(scores_of(x, *load_head("new.safetensors")), np.eye(40, dtype=bool)).min() >= 1


def test_the_passes_soon_leave_a_table_to_the_exact_solver():
    x, y = clusters(3000, 20, 30, noise=1.7)
    weight, bias = (each / 10 for each in old_head(x, y, np.float64))
    is_right = scores_of(x, weight, bias).argmax(1) == y
    wrong = np.flatnonzero(~is_right)[:10]
    x[:, 0], weight[:, 0] = 5e4 + 1e4 * x[:, 0], weight[:, 0] / 1e4  # An income.
    old, steps = Head(weight, bias - 5e4 * weight[:, 0]), set()
    tools = Tools(progress=lambda done, total, step: steps.add(step))
    labels = ClassLists.of(np.ones_like(wrong), y[wrong])
    repair(old, np.concatenate([x[wrong], x[is_right]]), labels, 0.1, tools)
    assert "rows, round 1" in steps and "rows, round 10" not in steps


def test_a_contradiction_among_many_rows_names_few(refused):
    x, y = clusters(3000, 12, 4, noise=0.1)
    weight, bias = old_head(x, y)
    y[::50] = (y[::50] + 1) % 12
    assert " more" not in refused(f"{save(weight, bias, x, y)} --margin 0.1", "contradict")


def test_rows_that_contradict_each_other_are_named(refused, kernel):
    x, y = clusters(12, 3, 20)
    x[9], y[9] = x[2], (y[2] + 1) % 3
    y[0] = -1
    command = save(np.zeros((3, 20)), np.zeros(3), x, y)
    refused(f"{command} --margin 1 --kernel {kernel}", "contradict", "rows 2, 9 of x.npy.")


def test_a_row_between_two_kept_ones_cannot_change(refused):
    command = save(np.eye(2), np.zeros(2), [[2, 0]], [1], [[0, 5], [2, 1], [2, -1]])
    refused(f"{command} --margin 1", "row 0 of x.npy; rows 1, 2 of kept.npy.")


def test_rows_that_no_head_can_serve(refused):
    refused(f"{save(np.eye(2), None, [[1, 0], [0, 0]], [1, 1])} --margin 1", "row 1 of x.npy")
    refused(f"{save(np.eye(2), np.array([0, -np.inf]), [[1, 0]], [1])} --margin 1", "row 0 of")
