"""`linear_loss` in JAX and in PyTorch, against the loss of the whole logits."""

import jax
import ml_dtypes
import numpy as np
import pytest
from support.libraries import to_numpy, to_tensor

import mep_cli

pytestmark = pytest.mark.usefixtures("x64")
ROWS, CLASSES, WIDTH = (
    (2, 257),
    611,
    8,
)  # On a CPU, three tiles of rows. The last is short.


def in_jax(is_linear, arrays, labels, weights, **options):
    def total(hidden, weight, bias, margin):
        given = {"labels": labels, "margin": margin, **options}
        if is_linear:
            losses = mep_cli.linear_loss(hidden, weight, bias=bias, **given)
        else:
            losses = mep_cli.loss(hidden @ weight.T + bias, **given)
        return (losses * weights).sum(), losses

    with jax.default_matmul_precision("highest"):
        (_, losses), gradients = jax.jit(jax.value_and_grad(total, range(4), has_aux=True))(*arrays)
    return [np.asarray(each) for each in (losses, *gradients)]


@pytest.fixture(params=["jax", "torch"])
def results(request):
    """Gives the losses and the four gradients."""
    if request.param == "jax":
        return in_jax
    device = request.getfixturevalue("torch_device")
    from mep_cli import torch as ours

    def in_torch(is_linear, arrays, labels, weights, **options):
        hidden, weight, bias, margin = (to_tensor(a, device).requires_grad_() for a in arrays)
        given = {"labels": labels, "margin": margin, "reduction": "none", **options}
        if is_linear:
            losses = ours.linear_loss(hidden, weight, bias=bias, **given)
        else:
            losses = ours.loss(hidden @ weight.T + bias, **given)
        losses.backward(to_tensor(weights, device).to(losses.dtype))
        return to_numpy((losses, hidden.grad, weight.grad, bias.grad, margin.grad))

    return in_torch


def head(dtype):
    """In eighths, so that the logits are exact in any order and many tie. Its rows are of all
    kinds: with few entries that move, with none, with more than a list holds, and with all."""
    rng = np.random.default_rng(0)
    hidden, weight = (rng.integers(-8, 9, (*n, WIDTH)) / 8 for n in (ROWS, (CLASSES,)))
    bias, margin = np.zeros(CLASSES), np.full(ROWS, 0.5)
    labels = rng.integers(CLASSES, size=(*ROWS, 3))
    labels[:, ::2, 1:] = -100
    labels[0, 1], labels[0, 2], labels[0, 3, 1], labels[1, -1, 0] = -100, 7, CLASSES - 1, 0
    hidden[0, 7], hidden[1, -1], margin[1, 0], margin[1, 1] = 0, 0, 300, 40
    bias[9], labels[0, 4, 0], hidden[0, 4], weight[9] = -1, 9, 1, 2
    return (
        [array.astype(dtype) for array in (hidden, weight, bias, margin)],
        labels,
        rng.random(ROWS),
    )


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.slow(dtype="float64 bfloat16")
@pytest.mark.slow(kernel="portable")
@pytest.mark.slow(results="jax", norm="l1")
@pytest.mark.release(results="jax", kernel="portable", dtype="float64 bfloat16")
def test_is_the_loss_of_the_logits(results, kernel, dtype, norm, unoptimised):
    arrays, labels, weights = head(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    found = results(True, arrays, labels, weights, norm=norm, kernel=kernel)
    wanted = results(False, arrays, labels, weights, norm=norm)
    assert (wanted[0] == 0).sum() == 2
    tolerance = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 3e-2}[dtype]
    for actual, right in zip(found, wanted, strict=True):
        assert actual.dtype == right.dtype
        actual, right = actual.astype(float), right.astype(float)
        np.testing.assert_allclose(actual, right, tolerance, tolerance * np.abs(right).max() / 10)


@pytest.mark.slow(results="jax")
def test_an_invalid_row_spoils_the_gradients(results):
    arrays, labels, weights = head(np.float32)
    arrays[0][1, 3, 0] = np.nan
    losses, in_hidden, in_weight, *_ = results(True, arrays, labels, weights)
    for found in (losses, in_hidden.sum(axis=-1)):
        assert np.argwhere(np.isnan(found)).tolist() == [[1, 3]]
    assert np.isnan(in_weight).all()


@pytest.mark.parametrize("leading", [(), (0,), (3,)])
@pytest.mark.slow(library="jax", leading="() (3,)")
def test_any_number_of_rows_and_few_classes(library, leading):
    weight = np.float32([[2], [3], [0]])
    found = library.call(
        "linear_loss", np.ones((*leading, 1), "f4"), weight, labels=np.zeros(leading, int), margin=1
    )
    assert found.shape == leading and (found == 1).all()


@pytest.mark.parametrize(
    ("weight", "options", "words"),
    [
        ((4, 5), {}, "weight.T"),
        ((5,), {}, "classes, width"),
        ((0, 4), {}, "no classes"),
        ((5, 4), {"bias": np.zeros(4)}, "each of the 5"),
        ((5, 4), {"labels": [0, 5]}, "out of range"),
        ((5, 4), {"labels": [0]}, "does not fit"),
        ((5, 4), {"margin": -1}, "margin"),
    ],
)
def test_bad_arguments(library, weight, options, words):
    options = {"labels": [0, 1], "margin": 1} | options
    with pytest.raises(mep_cli.MepError, match=words):
        library.call("linear_loss", np.zeros((2, 4)), np.zeros(weight), **options)


@pytest.mark.slow
def test_jax_holds_no_logits_and_maps(unoptimised):
    def mean(hidden, weight, labels):
        return mep_cli.linear_loss(hidden, weight, labels=labels, margin=1).mean()

    shapes = ((20_000, 8), "f4"), ((100_000, 8), "f4"), ((20_000,), "i4")
    step = jax.jit(jax.grad(mean, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes))
    assert step.compile().memory_analysis().temp_size_in_bytes < 20_000 * 100_000 * 4 / 15

    (hidden, weight, _, _), labels, _ = head(np.float32)
    mapped = jax.vmap(jax.grad(mean, 1), (0, None, 0))(hidden, weight, labels)
    np.testing.assert_allclose(mapped[1], jax.grad(mean, 1)(hidden[1], weight, labels[1]), 1e-6)
