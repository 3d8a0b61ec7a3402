import doctest
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.cases import digits_like, expected, hard_rows, own_top, padded_labels
from support.oracles import DTYPES, assert_promises, assert_same_bits

import mep_cli
from mep_cli import MepError, gap, l1mep, l2mep, levels, project, project_batch

SCORES, LABELS, MASK = digits_like(6, 5)


@pytest.mark.parametrize("name", ["project", "project_batch"])
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(getattr(mep_cli, name).__module__))
    assert result.attempted and not result.failed


def test_public_names_load_and_change_no_setting():
    assert all(callable(getattr(mep_cli, name)) for name in mep_cli.__all__)
    assert not jax.config.jax_enable_x64
    assert project(SCORES.astype(np.float64), MASK, margin=1).dtype == np.float32


def test_the_posts_names():
    assert_promises(SCORES, l1mep(SCORES, MASK, 0.3), MASK, 0.3, "l1")
    assert_promises(SCORES, l2mep(SCORES, MASK, 0.3), MASK, 0.3, "l2")


@pytest.mark.slow(kernel="portable")
def test_every_way_to_name_the_positives(kernel):
    wanted = project(SCORES, MASK, margin=0.3)
    repeated = np.column_stack([LABELS, np.full(6, -100), LABELS])
    ways = [("mask", MASK.astype(t)) for t in (np.int8, np.float32)]
    ways += [
        ("labels", y)
        for y in (LABELS.astype(np.uint8), LABELS * 1.0, repeated, np.tile(repeated, 20))
    ]
    for name, value in ways:

        def call(value, name=name):
            return project(SCORES, margin=0.3, kernel=kernel, **{name: value})

        assert_same_bits(call(value), wanted)
        assert_same_bits(jax.jit(call)(value), wanted)


@pytest.mark.slow(kernel="portable")
def test_axes_vmap_and_one_mask_for_all(kernel):
    scores, margins = SCORES.reshape(2, 3, 5), np.arange(6.0).reshape(2, 3)
    mask, labels = MASK.reshape(2, 3, 5), LABELS.reshape(2, 3)
    wanted = np.stack(
        [project(x, m, margin=i) for i, (x, m) in enumerate(zip(SCORES, MASK, strict=True))]
    )
    wanted = wanted.reshape(2, 3, 5)

    def call(x, y, m, **options):
        return project(x, labels=y, margin=m, kernel=kernel, **options)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_same_bits(call(scores, labels, margins), wanted)
        assert_same_bits(jax.vmap(jax.vmap(call))(scores, labels, margins), wanted)
        assert_same_bits(
            call(scores.swapaxes(1, 2), labels, margins, axis=1), wanted.swapaxes(1, 2)
        )
        assert_same_bits(
            project(scores.T, mask.T, margin=margins.T, axis=0, kernel=kernel), wanted.T
        )
        shared = jax.vmap(lambda m: project(SCORES, m, margin=1, kernel=kernel))(MASK)
    for row, result in zip(MASK, shared, strict=True):
        assert_same_bits(result, project(SCORES, np.tile(row, (6, 1)), margin=1))


@pytest.mark.parametrize(
    ("given", "kept"), [("i1", "f4"), ("u2", "f4"), ("i4", "f8"), (">f8", "f8")]
)
def test_dtypes(given, kept, x64):
    assert_same_bits(project(np.array([2, 3], given), labels=0, margin=1), np.array([3, 2], kept))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (2, 0, 4)])
def test_empty(shape):
    assert project(np.zeros(shape), np.zeros(shape, bool), margin=1).shape == shape


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_levels_rebuild_the_targets(dtype, x64):
    x, mask = hard_rows(40, dtype)
    floor, ceiling = (np.asarray(bound)[:, None] for bound in levels(x, mask, margin=0.3))
    rebuilt = np.where(mask & (x < floor), floor, np.where(~mask & (x > ceiling), ceiling, x))
    ordinary = (np.abs(x.astype(np.float64)) > 1e-30).all(axis=1)
    assert_same_bits(
        rebuilt[ordinary], np.asarray(project(x, labels=padded_labels(mask), margin=0.3))[ordinary]
    )


def test_gap():
    scores = [[3, 1, 2], [0, 5, np.nan], [np.nan, 1, 2], [1, -np.inf, -np.inf], [-np.inf, 0, 0]]
    np.testing.assert_array_equal(
        gap(scores, labels=[0, 0, -1, 0, 0]), [1, np.nan, np.inf, np.inf, np.nan]
    )
    assert gap(scores, labels=[0] * 5, where=[1, 1, 0])[1] == -5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mask": None}, "either mask= or labels="),
        ({"labels": LABELS}, "not both"),
        ({"top": 1}, "top= alone"),
        ({"mask": None, "top": 0}, "1 or more"),
        ({"mask": None, "top": 1.5}, "whole number"),
        ({"mask": MASK.T}, "transposed"),
        ({"mask": LABELS > 0}, "labels="),
        ({"mask": 2 * MASK - 1}, r"-1 at index \[0, 0\]"),
        ({"mask": None, "labels": MASK * 1}, "mask="),
        ({"mask": None, "labels": LABELS + 5}, "out of range"),
        ({"mask": None, "labels": LABELS + 2**32}, "out of range"),
        ({"mask": None, "labels": LABELS + 0.5}, "not a class id"),
        ({"mask": None, "labels": LABELS[1:]}, r"\(5,\)"),
        ({"margin": -1}, "margin"),
        ({"margin": np.nan}, "margin"),
        ({"margin": 1e-40}, "margin"),
        ({"margin": 1e39}, "margin"),
        ({"margin": np.ones(5)}, "one for each row"),
        ({"norm": "l3"}, "norm"),
        ({"kernel": "fast"}, "kernel"),
        ({"axis": 2}, "axis"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(MepError, match=words):
        project(SCORES, **{"mask": MASK, "margin": 1} | options)


def test_bad_traced_values_make_their_rows_invalid(kernel):
    def invalid(**traced):
        call = jax.jit(lambda traced: project(SCORES, kernel=kernel, **traced))
        return np.isnan(call(traced)).all(axis=1).tolist()

    margins = np.array([0, -0.0, -1, np.inf, np.nan, 1e-40], np.float32)
    assert invalid(mask=MASK, margin=margins) == [0, 0, 1, 1, 1, 1]
    assert invalid(labels=np.array([0, 4, -100, 5, 2**31 - 1, 1]), margin=1) == [0, 0, 0, 1, 1, 0]
    assert invalid(mask=MASK * np.array([1, 1, 2, 1, -1, 1])[:, None], margin=1) == [
        0,
        0,
        1,
        0,
        1,
        0,
    ]


def test_a_traced_float64_margin_is_rounded_up(x64):
    traced = jax.jit(lambda m: project(SCORES, MASK, margin=m))(jnp.float64(0.7))
    assert_same_bits(traced, project(SCORES, MASK, margin=0.7))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.slow(dtype="float16 bfloat16 float64")
def test_top_takes_the_earlier_of_equals_among_those_that_take_part(dtype, x64):
    scores, _ = hard_rows(300, dtype)
    where = np.random.default_rng(0).random(scores.shape) < 0.8
    scores[~where] = np.nan
    for k in (7, 1000):
        mask = own_top(scores, k, where)
        assert_same_bits(
            project(scores, top=k, margin=1, where=where), expected(scores, mask, 1, where=where)
        )
        for width in (300, 9):  # `project_batch` has its own way, which depends on the width.
            x, live = scores[:, :width], where[:, :width]
            options = {"where": "live", "dtype": str(dtype), "on_invalid": "keep"}
            found = project_batch({"x": x, "live": live}, "x", top=k, margin=1, **options)["x"]
            wanted = expected(x, own_top(x, k, live), 1, where=live)
            is_invalid = np.isnan(wanted).all(axis=1, keepdims=True)  # Over k are infinite.
            found = found.astype(dtype)  # bfloat16 comes back in float32.
            assert_same_bits(found, np.where(is_invalid, x, wanted))


def test_top_in_every_function():
    row = [1.0, 2.0, 2.0, 0.0]
    assert project(row, top=1, margin=1).tolist() == [1, 2.5, 1.5, 0]
    assert np.array(levels(row, top=2, margin=2)).tolist() == pytest.approx([7 / 3, 1 / 3])
    assert mep_cli.loss(row, top=1, margin=1) == 0.25 and gap(row, top=2) == 1
    assert project(np.array([row]).T, top=1, margin=1, axis=0)[:, 0].tolist() == [1, 2.5, 1.5, 0]
    assert np.isnan(project([1.0, np.nan, 0.0], top=1, margin=1)).all()


def test_where_with_one_value_a_row():
    scores, mask = SCORES.reshape(2, 3, 5), MASK.reshape(2, 3, 5)
    rows = np.array([[1, 1, 0], [0, 1, 1]])
    wanted = np.where(rows[..., None], expected(scores, mask), scores)
    for where in (rows, rows[..., None] > 0):
        assert_same_bits(project(scores, mask, margin=0.3, where=where), wanted)
        assert_same_bits(
            jax.jit(lambda w: project(scores, mask, margin=0.3, where=w))(where), wanted
        )
    swapped = project(scores.swapaxes(1, 2), mask.swapaxes(1, 2), margin=0.3, where=rows, axis=1)
    assert_same_bits(swapped, wanted.swapaxes(1, 2))
