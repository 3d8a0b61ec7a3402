import doctest
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from support.cases import digits_like, hard_rows, losses_and_gradient, padded_labels
from support.loss_cases import CASES, INVALID, wanted

import mep_cli

torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
from mep_cli.torch import MEPLoss, loss, losses  # noqa: E402

norms = pytest.mark.parametrize("norm", ["l2", "l1"])


@pytest.fixture(autouse=True)
def device(pytestconfig):
    """New tensors go on the device that --device names."""
    name = pytestconfig.getoption("--device")
    if name.startswith("tpu"):
        pytest.skip("PyTorch has no TPU device of its own")
    with torch.device(name.replace("gpu", "cuda")) as chosen:
        yield chosen


def test_docstring_examples():
    with torch.device("cpu"):  # Other tensors print their device.
        result = doctest.testmod(losses)
    assert result.attempted and not result.failed


def test_does_not_import_jax(tmp_path):
    script = "import sys, torch, mep_cli.torch as t; t.loss(torch.ones(2), labels=0, margin=1)"
    script += "; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


@norms
@pytest.mark.parametrize("name", CASES)
def test_losses_by_hand(name, norm):
    scores, options, _ = CASES[name]
    x, m = (
        torch.tensor(v, dtype=torch.float32, requires_grad=True)
        for v in (scores, options["margin"])
    )
    value = loss(x, norm=norm, **options | {"margin": m})
    value.backward()
    for actual, right in zip((value.detach(), x.grad, m.grad), wanted(name, norm), strict=True):
        np.testing.assert_allclose(actual.cpu(), right, rtol=1e-6)


@norms
@pytest.mark.parametrize("padding", [0, 20000])
def test_the_loss_of_invalid_rows_is_nan(padding, norm):
    scores = torch.nn.functional.pad(torch.tensor(INVALID), (0, padding))
    values = loss(scores.requires_grad_(), labels=[0] * 4, margin=1, norm=norm, reduction="none")
    values.sum().backward()
    assert values.isnan().all() and scores.grad.isnan().any(dim=1).all()


@norms
@pytest.mark.parametrize(("n", "most"), [(2, 2), (30, 30), (700, 700), (12000, 5)])
@pytest.mark.slow(n="700")
def test_matches_jax(n, most, norm, x64):
    scores, mask = hard_rows(n, np.float32)
    size = np.where(np.isfinite(scores), np.abs(scores), 0).max(axis=1)
    kept = (size < 1e30) & (size > 1e-9) & (mask.sum(axis=1) <= most)
    scores, mask = scores[kept].astype(np.float64), mask[kept]
    where = np.random.default_rng(0).random(scores.shape) < 0.9
    options = {"margin": 0.5, "norm": norm}
    for marks in ({"mask": mask, "where": where}, {"labels": padded_labels(mask)}):
        value, gradient = losses_and_gradient(partial(mep_cli.loss, **options), scores, **marks)
        x = torch.tensor(scores, requires_grad=True)
        ours = loss(x, reduction="none", **marks, **options)
        ours.sum().backward()
        np.testing.assert_allclose(ours.detach().cpu(), value, atol=1e-6, rtol=1e-6)
        np.testing.assert_allclose(x.grad.cpu(), gradient, atol=1e-6)


@norms
def test_gradcheck(norm):
    scores, labels, _ = digits_like(6, 7, np.float64)
    inputs = [torch.tensor(v, requires_grad=True) for v in (scores, np.linspace(0.5, 3, 6))]

    def call(x, m):
        return loss(
            x, labels=np.column_stack([labels, 0 * labels]), margin=m, norm=norm, reduction="none"
        )

    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, inputs)


def test_reductions_ignore_index_and_dim():
    scores = torch.tensor([[2.0, 3, 0], [5, 3, 0], [0, 9, 0], [0, 9, 0]])
    labels = torch.tensor([0, 0, -100, 255])
    by_reduction = {"none": [1, 0, 0, 0], "sum": 1, "mean": 0.5}
    for reduction, right in by_reduction.items():
        assert MEPLoss(1, reduction=reduction, ignore_index=255)(scores, labels).tolist() == right
        module = MEPLoss(1, reduction=reduction, ignore_index=255, dim=0)
        assert module(scores.T, labels).tolist() == right
    assert MEPLoss(1)(scores, torch.full((4,), -100)) == 0
    assert MEPLoss(1)(scores[:2], torch.tensor([[1.0, 0, 0], [1, 0, 0]])) == 0.5
    assert loss(scores[:0], labels=labels[:0], margin=1, axis=1, reduction="none").shape == (0,)


def test_autocast_and_bfloat16_near_minus_100(device):
    layer = torch.nn.Linear(1, 3)
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor([-100, -100.5, -120])
    with torch.autocast(device.type, torch.bfloat16):
        value = MEPLoss(0.75)(layer(torch.ones(1, 1)), torch.tensor([0]))
    value.backward()
    assert value.dtype == torch.float32 and value == 0.125**2
    assert layer.bias.grad.tolist() == [-0.125, 0.125, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"labels": [3]},
        {"labels": [0, 1]},
        {"labels": [0.5]},
        {"mask": [[2, 0, 0]]},
        {"labels": [0], "margin": -1},
        {"labels": [0], "reduction": "avg"},
        {},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(mep_cli.MepError):
        loss(torch.zeros(1, 3), **{"margin": 1} | options)


@norms
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_same_rows_have_no_finite_answer_as_in_jax(dtype, norm):
    top = np.finfo(dtype).max
    scores = np.array([[top, top], [-top, -top], [-top, 0]], dtype)
    ours = loss(torch.tensor(scores), labels=[0] * 3, margin=1, norm=norm, reduction="none")
    assert (
        ours.isnan().tolist()
        == np.isnan(mep_cli.loss(scores, labels=[0] * 3, margin=1, norm=norm)).tolist()
    )


def test_top_and_where_with_one_value_a_row():
    scores = torch.tensor([[1.0, 2, 2, 0], [1, 2, 2, 0], [9, 0, 0, 0]], requires_grad=True)
    losses = loss(scores, top=1, margin=1, where=torch.tensor([1, 0, 1]), reduction="none")
    losses.sum().backward()
    assert losses.tolist() == [0.25, 0, 0]
    assert scores.grad.tolist() == [[0, -0.5, 0.5, 0], [0] * 4, [0] * 4]
