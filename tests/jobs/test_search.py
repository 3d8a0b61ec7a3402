"""The search of embeddings' products, on vectors that are made to break its bound."""

import platform

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

from mep_cli import project_batch
from mep_cli.kernels.native import loader
from mep_cli.products.screen import Screen
from mep_cli.products.sought import Sought
from mep_cli.products.stack import Stack

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has the screen")


def one_way(vectors, rng):
    """The first dimension sets the step, and all others then round up, or all down."""
    vectors[:] = rng.choice([-1, 1], (len(vectors), 1))
    vectors[:, 0] *= rng.uniform(1.7, 1.9, len(vectors))
    return vectors


TRAPS = {
    "plain": lambda v, rng: v,
    "near ties": lambda v, rng: v[0] * (1 + 1e-6 * v),
    "many copies": lambda v, rng: v[rng.integers(min(len(v), 200), size=len(v))],
    "all equal": lambda v, rng: v[[0] * len(v)],
    "a huge vector": lambda v, rng: v * np.where(np.arange(len(v)) == 5, 1e7, 1)[:, None],
    "a huge dimension": lambda v, rng: v * np.where(np.arange(v.shape[1]), 1, 1e4),
    "far from 0": lambda v, rng: v + 100,
    "unlike lengths": lambda v, rng: v * 1000 ** rng.random((len(v), 1)),
    "rising": lambda v, rng: v + np.linspace(0, 30, len(v))[:, None],
    "subnormals": lambda v, rng: v * np.where(rng.random(v.shape) < 0.5, 1e-40, 1),
    "tiny": lambda v, rng: v * 1e-17,
    "huge": lambda v, rng: v * 1e16,
    "largest sums": lambda v, rng: np.sign(v[0]) * np.sign(v[:, :1]) * (1 + v / 999),
    "one way": one_way,
}


def made(trap, seed, rows, classes, width):
    rng = np.random.default_rng(seed)
    h, w = (np.float32(TRAPS[trap](rng.normal(size=(n, width)), rng)) for n in (rows, classes))
    bias = np.float32(np.where(rng.random(classes) < 0.3, -np.inf, 0)) if seed % 2 else None
    return h, w, bias


def in_fixed_order(h, w, bias):
    """32 running sums in float32, which are then folded in halves."""
    h, w = (np.pad(v, ((0, 0), (0, -v.shape[1] % 32))).reshape(len(v), -1, 32) for v in (h, w))
    sums = sum(h[:, None, part] * w[:, part] for part in range(h.shape[1]))
    while sums.shape[2] > 1:
        sums = np.add(*np.split(sums, 2, axis=2))
    return sums[..., 0] + (0 if bias is None else bias)


def on_disk(vectors):
    stack = Stack()
    stack.add("w", vectors.shape, lambda at, room: np.copyto(room, vectors[at : at + len(room)]))
    return stack


@pytest.mark.parametrize("trap", TRAPS)
@pytest.mark.parametrize(("seed", "width"), [*enumerate([1, 5, 33, 128, 150])])
def test_a_row_gets_its_exact_highest_or_is_given_up(trap, seed, width, monkeypatch):
    rows, classes, length = 19, 1500 + seed, 3 + 4 * seed
    h, w, bias = made(trap, seed, rows, classes, width)
    scores = in_fixed_order(h, w, bias)
    named = np.int32(np.column_stack([scores.argmax(axis=1), scores.argmax(axis=1) - 7]) % classes)
    others, at = scores.copy(), (np.arange(rows)[:, None], named)
    others[at] = -np.inf
    order = np.argsort(-others, kind="stable")
    sought = Sought(h, 2 * np.arange(rows + 1), named.ravel(), length, wants_lowest=seed > 2)
    for path in loader.require().vector_paths:
        monkeypatch.setenv("MEP_VECTOR_PATH", path)
        for vectors, threads in ((w, 1), (w, 3), (on_disk(w), 3)):
            screen = Screen(vectors, bias)
            screen.tile = 480
            found = screen.search(sought, threads)
            ok = found.bar < np.inf
            assert ok.all() or trap not in ("plain", "many copies", "unlike lengths") or width == 1
            np.testing.assert_array_equal(np.sort(found.columns[ok]), np.sort(order[ok, :length]))
            close = {"rtol": 0, "atol": 1e-35}  # The kernel takes subnormals for zero.
            wanted = np.take_along_axis(scores[ok], found.columns[ok], 1)
            np.testing.assert_allclose(found.scores[ok], wanted, **close)
            np.testing.assert_allclose(found.own.reshape(rows, 2)[ok], scores[at][ok], **close)
            assert (others[np.arange(rows), order[:, length]] <= found.bar + 1e-35).all()
            assert seed <= 2 or (found.lowest <= scores.min(axis=1) + 1e-35)[ok].all()


@pytest.mark.parametrize("trap", TRAPS)
def test_commands_agree_with_the_whole_product(trap, mep):
    h, w, bias = made(trap, 1, 70, 7000, 37)
    h[3] = 0
    y = np.random.default_rng(0).choice(np.flatnonzero(bias == 0), len(h))
    np.savez("in", h=h, w=w, b=bias, y=y)
    scores, given = np.float64(h) @ np.float64(w).T + bias, "in.npz:h --dot :w --bias :b"
    noise = (
        1e-6 * np.linalg.norm(np.float64(h), axis=1) * np.linalg.norm(np.float64(w), axis=1).max()
    )

    job = f"{given} --labels :y --margin {np.median(noise) * 1e4:g} --sparse 8"
    mep(f"project {job} --kernel direct -o t.npz")
    mep(f"verify t.npz --scores {job}")

    mep(f"predict {given} --top 3 -o p.parquet")
    answers = pq.read_table("p.parquet")
    best, shares = (np.array(answers[name].to_pylist()) for name in ("prediction", "probability"))
    assert best[3].tolist() == np.flatnonzero(bias == 0)[:3].tolist()
    errors = np.take_along_axis(scores, best, 1) - np.sort(scores)[:, :-4:-1]
    assert (np.abs(errors) <= noise[:, None]).all()
    wanted = np.take_along_axis(softmax(scores, axis=1), best, 1)
    assert (np.abs(shares - wanted) <= (1e-3 + 4 * noise[:, None]) * wanted + 1e-30)[
        noise < 0.1
    ].all()

    mep(f"stats {given} --labels :y --rows r.parquet")
    own, scores[np.arange(len(h)), y] = scores[np.arange(len(h)), y], -np.inf
    gaps = pq.read_table("r.parquet")["gap"].to_numpy()
    assert (np.abs(gaps - own + scores.max(axis=1)) <= 2 * noise).all()


@pytest.mark.parametrize("sharpness", [0.1, 3, 10, 100])
def test_probabilities_are_within_a_thousandth(sharpness, mep):
    """The classes are in clumps, so that their rounding errors do not cancel."""
    rng = np.random.default_rng(0)
    w = rng.normal(size=(30, 64))[rng.integers(30, size=5000)] + rng.normal(0, 0.05, (5000, 64))
    h, w = np.float32(rng.normal(size=(300, 64)) * sharpness / 8), np.float32(w)
    np.savez("in", h=h, w=w)
    mep("predict in.npz:h --dot :w -o p.parquet")
    wanted = softmax(np.float64(h) @ w.T, axis=1).max(axis=1)
    np.testing.assert_allclose(pq.read_table("p.parquet")["probability"], wanted, rtol=1e-3)


def test_probabilities_of_vectors_with_one_dimension(mep):
    """One mixing would make all their dimensions equal, and so all their rounding errors."""
    rng = np.random.default_rng(0)
    w = np.float32(np.tile(np.vstack([8 * np.eye(128), -8 * np.eye(128)]), (128, 1)))
    h = np.float32(np.eye(128)[rng.integers(128, size=256)] * rng.uniform(-12, 12, (256, 1)))
    np.savez("in", h=h, w=w, b=(bias := np.float32(rng.normal(0, 0.3, len(w)))))
    mep("predict in.npz:h --dot :w --bias :b -o p.parquet")
    wanted = softmax(np.float64(h) @ w.T + bias, axis=1).max(axis=1)
    np.testing.assert_allclose(pq.read_table("p.parquet")["probability"], wanted, rtol=1e-3)


def test_a_class_matrix_at_any_address():
    h, w, _ = made("plain", 0, 20, 4000, 8)
    odd = np.frombuffer(b"\0" + w.tobytes(), "f4", offset=1).reshape(w.shape)
    found = project_batch({"h": h}, "h", top=1, margin=0.1, dot=odd, sparse=4)
    np.testing.assert_array_equal(found["target_ids"], np.argsort(-h @ w.T)[:, :4])


def test_the_tail_of_a_matrix_on_disk_is_summed_over_its_threads():
    h, w, bias = made("plain", 1, 20, 3000, 24)
    screen = Screen(on_disk(w), bias, temperature=2)
    screen.tile = 96
    found = screen.search(Sought(h, np.zeros(21, int), np.empty(0, np.int32), 5), 3)
    odds = np.exp((np.float64(h) @ w.T + bias - found.bar[:, None]) / 2)
    np.testing.assert_allclose(found.tail.odds, np.sort(odds)[:, :-5].sum(axis=1), rtol=1e-3)


def test_results_depend_on_neither_batches_nor_the_vector_path(mep, monkeypatch):
    h, w, _ = made("plain", 0, 100, 4000, 70)
    np.savez("in", h=h, w=w, y=(h @ w.T).argsort()[:, -9])
    results = set()
    for rows, path in zip((100, 16, 33), loader.require().vector_paths * 3, strict=False):
        monkeypatch.setenv("MEP_VECTOR_PATH", path)
        job = f"in.npz:h --dot :w --labels :y --margin 1 --sparse 8 --chunk-rows {rows}"
        mep(f"project {job} --kernel direct -o t.npz")
        results.add(np.load("t.npz")["target"].tobytes())
    assert len(results) == 1
