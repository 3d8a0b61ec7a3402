"""`mep fit`, against a general solver and on the data that users bring."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.heads import Objective, clusters, leads, load_head, scores_of, with_column
from support.processes import start, wait_until

from mep_cli.heads import fit as fitting
from mep_cli.heads.ascent import Tools
from mep_cli.heads.examples import Labelled
from mep_cli.heads.state import ClassLists
from mep_cli.kernels.native import loader
from mep_cli.rules.errors import MepError

FIT = "fit x.npy --labels y.npy -o h.safetensors --json"


@pytest.fixture
def fit(mep):
    """Gives the summary and the head."""

    def call(x, y, options=""):
        np.save("x.npy", x)
        np.save("y.npy", y)
        return mep(f"{FIT} {options}").json, load_head("h.safetensors")

    return call


def accuracy(head, x, y):
    return np.mean(np.array(head[2]["classes"])[scores_of(x, *head).argmax(1)] == y)


def fitted(x, y, weights=None, penalty=None, tolerance=0.01, is_native=True):
    """The `Fit` itself. `y` may be a matrix that is padded with -1."""
    y = np.reshape(y, (len(x), -1))
    return fitting.fit(
        Labelled(
            np.ascontiguousarray(x, "f4"),
            ClassLists.of((y >= 0).sum(1), y[y >= 0]),
            np.ones(len(x)) if weights is None else weights,
            np.ones(y.max() + 1),
        ),
        penalty=penalty,
        margin=1.0,
        tolerance=tolerance,
        seed=0,
        tools=Tools() if is_native else Tools(is_native=False),
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_duality_gap_bounds_the_distance_from_the_optimum(seed, fit, kernel):
    random = np.random.default_rng(seed)
    classes, width = [2, 3, 5, 20, 40, 70][seed], [1, 17, 3, 16, 2, 9][seed]
    x, y = clusters(90, classes, width, seed=seed)
    x = x * 10.0 ** random.integers(-3, 3) + random.normal()
    several = np.column_stack([y, np.where(random.random(90) < 0.3, (y + 1) % classes, -1)])
    y = several if seed % 2 else y[:, None]
    mask, penalty, margin = (y[..., None] == np.arange(classes)).any(1), [0.3, 2][seed % 2], 0.5
    costs = (mask * mask.sum(0).mean() / mask.sum(0)).sum(1) / mask.sum(1) if seed > 2 else 1
    objective = Objective(x.astype("f4"), mask, penalty, margin, costs)
    least, best = objective.optimum()
    for tolerance in (0.3, 0.01, 1e-4):
        options = f"--penalty {penalty} --margin {margin} --tolerance {tolerance} --kernel {kernel}"
        report, (weight, bias, _) = fit(x, y, options + " --balanced" * (seed > 2))
        ours, gap = objective.inner(weight, bias), report["duality_gap"]
        value = objective.with_gradient(ours)[0]
        assert report["objective"] == pytest.approx(value, rel=2e-4)
        assert report["converged"] and 0 <= gap <= tolerance * report["objective"]
        assert value - least <= gap + 1e-5 * least
        assert penalty / 2 * ((ours - best) ** 2).sum() <= gap
        meeting = np.mean(leads(scores_of(x, weight, bias), mask) >= margin)
        assert report["share_meeting_margin"] == pytest.approx(meeting, abs=0.025)


@pytest.mark.parametrize("is_native", [True, False])
def test_the_duality_gap_is_a_proof_with_a_scale_for_each(is_native):
    x, y = clusters(90, 3, 20)
    x[:, :5] *= x[:, :5] > 1
    x = with_column(x * np.geomspace(1e-9, 1e9, 20), 1e4, 100)
    objective = Objective(x, np.eye(3, dtype=bool)[y], 0.3, scaling="each")
    least, best = objective.optimum()
    for tolerance in (0.3, 1e-3):
        found = fitted(x, y, penalty=0.3, tolerance=tolerance, is_native=is_native)
        ours = objective.inner(found.weight, found.bias)
        value = objective.with_gradient(ours)[0]
        assert found.scaling == "each" and found.objective == pytest.approx(value, rel=2e-4)
        assert found.converged and value - least <= found.duality_gap + 1e-5 * least
        assert 0.3 / 2 * ((ours - best) ** 2).sum() <= found.duality_gap


def test_lists_grow_where_every_class_moves(fit, kernel):
    x, y = np.ones((200, 3)), np.arange(200) % 100
    x[:, 0] += 1e-3 * np.random.default_rng(0).normal(size=200)
    report, _ = fit(x, y, f"--penalty 1 --kernel {kernel}")
    least, _ = Objective(x.astype("f4"), np.eye(100, dtype=bool)[y], 1).optimum()
    assert report["converged"] and least <= report["objective"] * 1.001 <= least * 1.012


@pytest.mark.parametrize("trap", ["none", "unlike rows", "wrong labels"])
def test_the_duality_gap_is_a_proof_on_shortlists(trap, fit):
    """The reviews of so many classes see only each row's highest scores."""
    rng, y = np.random.default_rng(0), np.arange(2600) % 1300
    x = rng.normal(size=(1300, 12))[y] + rng.normal(size=(2600, 12)) / 4
    if trap == "unlike rows":  # Nearly all classes move in these, so they get whole rows.
        x[::200] *= 1e-3
    y = rng.permutation(y) if trap == "wrong labels" else y
    objective, values = Objective(x.astype("f4"), np.eye(1300, dtype=bool)[y], 1), []
    for tolerance in (0.3, 1e-4):
        report, (weight, bias, _) = fit(x, y, f"--penalty 1 --tolerance {tolerance}")
        value = objective.with_gradient(objective.inner(weight, bias))[0]
        assert report["converged"] and value <= report["objective"] * (1 + 2e-4)
        values.append((value, report["objective"] - report["duality_gap"]))
    (_, loose_bound), (least, tight_bound) = values
    assert loose_bound <= least and tight_bound == pytest.approx(least, rel=3e-4)


def test_every_vector_path_finds_the_same_head(fit, monkeypatch):
    x, y = clusters(400, 70, 21)
    wanted = fit(x, y, "--penalty 1 --tolerance 1e-4 --kernel portable")[1][0]
    for path in loader.require().vector_paths:
        monkeypatch.setenv("MEP_VECTOR_PATH", path)
        report, (weight, *_) = fit(x, y, "--penalty 1 --tolerance 1e-4")
        assert report["vector_path"] == path
        np.testing.assert_allclose(weight, wanted, atol=0.01)


def test_products_on_a_device_of_jax(fit, pytestconfig):
    x, y = clusters(300, 20)
    device = pytestconfig.getoption("--device").partition(":")[0]
    wanted = fit(x, y, "--penalty 1 --device cpu")[1][0]
    report, (weight, *_) = fit(x, y, f"--penalty 1 --device {device}:0")
    assert report["device"].startswith(device)
    np.testing.assert_allclose(weight, wanted, atol=0.01)


def test_the_seed_decides_the_head_and_the_order_of_the_rows_does_not(fit):
    x, y = clusters(200)
    heads = []
    for rows, seed in ((slice(None), 1), (slice(None, None, -1), 1), (slice(None), 2)):
        fit(x[rows], y[rows], f"--seed {seed}")
        heads.append(Path("h.safetensors").read_bytes())
    assert heads[0] == heads[1] != heads[2]


def test_a_large_column_hides_neither_the_order_of_the_rows_nor_their_copies():
    x, y = clusters(100)
    x = np.column_stack([1e12 * (np.arange(100) % 3), x])
    order = np.random.default_rng(0).permutation(200) % 100
    one, other = fitted(x, y, np.full(100, 2.0)), fitted(x[order], y[order])
    assert other.held_out.rows == 100
    np.testing.assert_array_equal(one.weight, other.weight)


def test_the_margin_only_scales_the_head(fit):
    x, y = clusters()
    (_, one), (_, four) = fit(x, y), fit(x, y, "--margin 4")
    np.testing.assert_array_equal(4 * one[0], four[0])
    assert 4 * one[2]["temperature"] == four[2]["temperature"] and four[2]["margin"] == 4


CHANGES = {
    "large and far from 0": lambda x: 1e4 * x + 1e6,
    "tiny": lambda x: 1e-9 * x,
    "constant features": lambda x: np.column_stack([x, np.zeros(len(x)), np.full(len(x), 1e12)]),
    "float16": lambda x: x.astype(np.float16),
    "integers": lambda x: (100 * x).astype(np.int32),
    "Fortran order": np.asfortranarray,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_form_of_the_features_changes_no_answer(change, fit):
    x, y = clusters(400, 5, 12, noise=1.5)
    _, plain = fit(x[:100], y[:100], "--penalty 1")
    report, head = fit(change(x)[:100], y[:100], "--penalty 1")
    assert report["converged"]
    assert accuracy(head, change(x), scores_of(x, *plain).argmax(1)) > 0.98


def flags(rows):
    return np.random.default_rng(2).random((rows, 40)) < np.geomspace(0.001, 0.1, 40)


TABLES = {
    "an income": lambda x, y: with_column(x, 5e4, 2e4),
    "units from 1e-30 to 1e30": lambda x, y: x * np.geomspace(1e-30, 1e30, x.shape[1]),
    "a tiny column that tells": lambda x, y: with_column(x, 0, 1e-9, 3 * y),
    "times within an hour": lambda x, y: with_column(x, 1.7e9, 1e3),
    "times within minutes": lambda x, y: with_column(x, 1.7e9 + 64, 60),
    "times within a day that tell": lambda x, y: with_column(x, 1.7e9, 1e4, 2 * y),
    "a constant but for rounding": lambda x, y: with_column(with_column(x, 1, 1e-7), 0, 1e4),
    "rare flags": lambda x, y: with_column(np.column_stack([x, flags(len(x))]), 5e4, 2e4),
    "a heavy tail": lambda x, y: np.column_stack([x, 1e3 * np.exp(with_column(x, 0, 2)[:, -1])]),
}


def check_beside_logistic_regression(fit, x, y, rows, options):
    x = x.astype("f4").astype(float)
    rivals = (make_pipeline(StandardScaler(), LogisticRegression(C=C)) for C in (0.01, 0.1, 1))
    best = max(rival.fit(x[rows], y[rows]).score(x[~rows], y[~rows]) for rival in rivals)
    report, head = fit(x[rows], y[rows], options)
    assert report["converged"] and accuracy(head, x[~rows], y[~rows]) > best - 0.025


@pytest.mark.parametrize("options", ["", "--penalty 0.3"])
@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_columns_may_have_any_units(table, options, fit):
    x, y = clusters(2000, 3, 8, noise=1.5)
    check_beside_logistic_regression(fit, table(x, y), y, np.arange(2000) < 400, options)


@pytest.mark.parametrize("name", ["wine", "breast_cancer", "digits"])
def test_real_tables(name, fit):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    check_beside_logistic_regression(fit, x, y, np.arange(len(x)) % 2 == 0, "")


def test_principal_components_keep_a_common_scale():
    x, y = clusters(150, 5, 8)
    minor = np.random.default_rng(1).normal(size=(150, 200)) / 20
    assert fitted(np.column_stack([x, minor]), y).scaling == "common"


def test_the_dead_columns_of_embeddings_are_not_magnified():
    x, y = clusters(300, 10, 384, noise=5)
    x[:, :3] *= 1e-33
    for rows in (x, x / np.linalg.norm(x, axis=1, keepdims=True)):
        found = fitted(rows, y)
        assert found.scaling == "common" and np.abs(found.weight).max() < 1


@pytest.mark.parametrize("seed", range(8))
def test_chance_does_not_magnify_dead_columns_in_rows_of_any_length(seed):
    """Both scalings get a trial here, and do about equally well."""
    x, y = clusters(1000, 10, 384, noise=5, seed=seed)
    x[:, :3] *= 1e-7
    found = fitted(x, y)
    assert found.scaling == "common" and np.abs(found.weight).max() < 1


def test_one_column_in_other_units_beside_embeddings():
    x, y = clusters(600, 10, 200, noise=8)
    plain = fitted(x, y).held_out.accuracy
    assert fitted(with_column(x, 0, 1e4), y).held_out.accuracy > plain - 0.05
    assert fitted(with_column(x, 0, 1e-9, 10 * y), y).scaling == "each"


@pytest.mark.parametrize("unit", [1e3, 1e9])
def test_a_small_column_that_matters_only_beside_another(unit):
    x = np.random.default_rng(0).normal(size=(1500, 100))
    y = (x[:, 1] > 0).astype(int)
    x[:, 1] = x[:, 0] + 0.3 * x[:, 1]
    x[:, 0] /= unit
    assert fitted(x, y).held_out.accuracy > 0.9


def test_units_with_no_row_to_hold_out(fit):
    x, y = clusters(400, 10, 30, noise=0.5)
    x, rows = with_column(x, 5e4, 2e4), np.unique(y, return_index=True)[1]
    assert accuracy(fit(x[rows], y[rows])[1], x, y) > 0.95
    assert fitted(x[rows], y[rows]).held_out.commonest_share is None


@pytest.mark.parametrize("value", [-9999, 1e9])
@pytest.mark.parametrize("income", [1, 1e6])
@pytest.mark.parametrize("columns", [slice(None), 0])
def test_an_outlier_is_named_and_does_not_set_the_scale(value, income, columns, fit):
    x, y = clusters(400, 5, 12, noise=1.5)
    x = with_column(x, 0, income)
    _, plain = fit(x, y, "--penalty 1")
    wrong = x.copy()
    wrong[7, columns] = value
    report, head = fit(wrong, y, "--penalty 1")
    assert any("row 7 of x.npy" in note for note in report["notes"])
    assert accuracy(head, x, scores_of(x, *plain).argmax(1)) > 0.93


def test_a_rare_flag_in_large_units_makes_no_outlier():
    x, y = clusters(1000)
    assert not len(fitted(np.column_stack([x, 1e6 * (np.arange(1000) < 3)]), y).outliers)


REFUSED = {
    "dimension 6 of the embeddings": lambda x, y: with_column(x, 1.7e9, 100, 3 * y),
    "too large or too small": lambda x, y: 1e-40 * x,
    "too far for float32": lambda x, y: np.vstack([1e30 * x[:1], x[1:]]),
}


@pytest.mark.parametrize("why", REFUSED)
def test_what_float32_cannot_serve_is_refused(why):
    x, y = clusters(200, noise=3)
    with pytest.raises(MepError, match=why):
        fitted(REFUSED[why](x, y), y, penalty=1)


def test_the_commonest_share_counts_as_the_held_out_accuracy_does():
    x, y = clusters(100, 2)
    weights = np.where(y == 0, 3.0, 1.0)
    assert fitted(x, y, weights).held_out.commonest_share == pytest.approx(0.75)
    y[:] = [0] * 70 + [1] * 29 + [2]  # The only row of a class is not held out.
    assert fitted(x, y).held_out.commonest_share == pytest.approx(70 / 99)
    several = np.column_stack([y, np.where(np.arange(100) < 20, 1, -1)])
    assert fitted(x, several).held_out.commonest_share == pytest.approx(50 / 99)


def test_the_penalty_follows_the_data(fit):
    y, noise = np.arange(1500) % 3, np.random.default_rng(1).normal(size=(1500, 3))
    x = noise[:, :2] / 4 + 3 * noise[:, 2:]  # Only their difference tells, and the means do not.
    x[:, 0] += y
    report, head = fit(x[:500], y[:500])
    assert report["penalty"] <= 0.1 and report["penalty"] == head[2]["penalty"]
    rigid = fit(x[:500], y[:500], "--penalty 100")[1]
    assert accuracy(head, x[500:], y[500:]) > accuracy(rigid, x[500:], y[500:]) + 0.1
    assert fit(*clusters(60, 3, 200, noise=5))[0]["penalty"] >= 1


def test_the_held_out_rows_tell_the_truth_though_each_has_copies(fit, mep):
    x, y = clusters(5000, 10, 100, noise=6)
    report, head = fit(np.tile(x[:1000], (3, 1)), np.tile(y[:1000], 3))
    assert report["held_out_accuracy"] == pytest.approx(
        accuracy(head, x[1000:], y[1000:]), abs=0.06
    )
    np.save("new.npy", x[1000:])
    mep("predict new.npy --dot h.safetensors -o a.parquet")
    answers = pq.read_table("a.parquet")
    is_right = answers["prediction"].to_numpy() == y[1000:]
    assert answers["probability"].to_numpy().mean() == pytest.approx(is_right.mean(), abs=0.05)


def test_balanced_helps_the_small_classes_beside_one_with_half_the_rows(fit):
    x, y = clusters(6000, 11, 8, noise=1.5)
    rows = np.flatnonzero((y == 0) | (np.arange(6000) < 600))
    plain, balanced = (fit(x[rows], y[rows], each)[1] for each in ("", "--balanced"))
    small = y > 0
    assert accuracy(balanced, x[small], y[small]) > accuracy(plain, x[small], y[small]) + 0.02


def test_copies_with_different_labels_go_to_the_majority(fit):
    x, y = np.eye(3)[[0, 0, 0, 0, 1, 1, 2, 2]], [0, 0, 0, 1, 1, 1, 2, 2]
    report, head = fit(x, y)
    assert report["converged"] and scores_of(np.eye(3), *head).argmax(1).tolist() == [0, 1, 2]
    assert accuracy(fit(np.ones((9, 2)), [0] * 2 + [1] * 7)[1], np.ones((1, 2)), 1) == 1


def test_classes_too_rare_to_hold_out(fit):
    x, y = clusters(100, 4, 20, noise=0.3)
    x[0], y[0] = 5, 99
    report, head = fit(x, y)
    assert report["rows_held_out"] == 99 and accuracy(head, x, y) == 1
    report, head = fit(np.eye(3), [7, 8, 9])
    assert report["held_out_accuracy"] is None and "none was held out" in report["notes"][0]
    assert accuracy(head, np.eye(3), [7, 8, 9]) == 1


def test_the_classes_most_often_confused(fit):
    x, y = clusters(400, 4, 20, noise=0.3)
    x[y == 3] += x[y == 1].mean(0) - x[y == 3].mean(0)
    confused = fit(x, np.array(list("abcd"))[y])[0]["confused"]
    assert {(pair["label"], pair["taken_for"]) for pair in confused} == {("b", "d"), ("d", "b")}


@pytest.mark.slow
def test_a_fit_that_does_not_converge_says_so(mep):
    x, y = clusters(40, 2, 1, noise=3)
    np.savez("a.npz", x=x, y=y)
    done = mep("fit a.npz:x --labels :y --penalty 1e-8 -q")
    assert "Warning: the fit did not converge" in done.err


def test_a_pipe_a_dataset_and_mapped_rows_give_the_head_of_one_file(fit, mep, piped, monkeypatch):
    x, y = clusters(90)
    fit(x, y)
    wanted = Path("h.safetensors").read_bytes()
    assert piped("fit - --labels y.npy -o -", Path("x.npy").read_bytes()) == wanted
    monkeypatch.setattr("mep_cli.rows.vectors._MOST_HELD", 1000)
    pq.write_to_dataset(pa.table({"x": list(x), "y": y}), "shards", partition_cols=["y"])
    mep("fit shards --labels :y -o h.safetensors")
    assert Path("h.safetensors").read_bytes() == wanted
    fit(x.reshape(9, 10, -1), y.reshape(9, 10))
    assert Path("h.safetensors").read_bytes() == wanted


def test_pytorch_loads_the_head(fit, torch_device):
    import safetensors.torch
    import torch

    x, y = clusters(noise=0.1)
    fit(x, y)
    layer = torch.nn.Linear(6, 4)
    layer.load_state_dict(safetensors.torch.load_file("h.safetensors"))
    assert layer(torch.from_numpy(x)).argmax(1).tolist() == y.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_fit_shows_progress_and_leaves_the_older_head(number, fit):
    fit(*clusters())
    older, files = Path("h.safetensors").read_bytes(), set(Path().iterdir())
    for name, array in zip("xy", clusters(60_000, 50, 50, noise=9), strict=True):
        np.save(name, array)
    terminal, inner = pty.openpty()
    process, shown = start(f"{FIT} --penalty 1e-6", stderr=inner, stdout=subprocess.DEVNULL), []
    wait_until(lambda: shown.append(os.read(terminal, 4096)) or b"penalty" in b"".join(shown))
    process.send_signal(number)
    assert process.wait(60) and Path("h.safetensors").read_bytes() == older
    assert set(Path().iterdir()) == files
