"""Races of `loss` and of `linear_loss`, with their gradients, against softmax cross-entropy."""

import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.bench import timing
from mep_cli.bench.data import MARGIN, Shape, plain_losses, unit_vectors, wrong
from mep_cli.bench.timing import Call, Setup, Timed, compare, race
from mep_cli.jax.linear.loss import linear_loss
from mep_cli.jax.projection import loss
from mep_cli.rules.dtypes import cast, dtype_named
from mep_cli.rules.rows import Norm

# The logits, or else a head's hidden states and weight; and then the labels.
Batch = tuple[np.ndarray, ...]

_DISTINCT_ENTRIES = 8_000_000  # The plain solution is slow, so a larger batch repeats some rows.
_CHECKED_ROWS = 2  # Of a head.


def _in_jax(setup: Setup, batch: Batch, norm: Norm | None) -> Call:
    """A step with no norm is cross-entropy's. It gives the gradients, and then what is checked:
    the mean loss, or the losses of a head's first rows."""
    is_head, kernel = len(batch) == 3, setup.placement.kernel

    def mean(inputs: list[jax.Array], labels: jax.Array) -> tuple[jax.Array, jax.Array]:
        if norm:
            ours: Any = linear_loss if is_head else loss
            losses = ours(*inputs, labels=labels, margin=MARGIN, norm=norm, kernel=kernel)
        else:
            logits = inputs[0] @ inputs[1].T if is_head else inputs[0]
            own = jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
            losses = jax.nn.logsumexp(logits, axis=1) - own
        return losses.mean(), losses[:_CHECKED_ROWS] if is_head else losses.mean()

    *inputs, labels = jax.device_put(batch, setup.placement.device, may_alias=is_head)
    step = jax.jit(jax.grad(mean, has_aux=True))
    step.lower(inputs, labels).compile()  # For `hold`, which may take no step.
    return Call(lambda: step(inputs, labels), wait=jax.block_until_ready)


def _in_torch(setup: Setup, batch: Batch, norm: Norm | None) -> Call:
    import torch

    from mep_cli import torch as ours

    is_head, device = len(batch) == 3, setup.placement.device_name.replace("gpu", "cuda")
    *inputs, labels = (
        torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).to(device)
        for array in batch
    )
    inputs, labels = [x.requires_grad_() for x in inputs], labels.long()
    options: dict[str, Any] = {"margin": MARGIN, "norm": norm, "kernel": setup.placement.kernel}
    criterion = ours.MEPLoss(**options) if norm else torch.nn.CrossEntropyLoss()

    def step() -> tuple[Any, Any]:
        value = criterion(inputs[0], labels)
        return torch.autograd.grad(value, inputs), value.detach()

    def head_step() -> tuple[Any, Any]:
        hidden, weight = inputs
        if norm:
            losses = ours.linear_loss(hidden, weight, labels=labels, reduction="none", **options)
        else:
            losses = torch.nn.functional.cross_entropy(hidden @ weight.T, labels, reduction="none")
        return torch.autograd.grad(losses.mean(), inputs), losses.detach()[:_CHECKED_ROWS].cpu()

    module = torch.get_device_module(device)
    return Call(head_step if is_head else step, wait=lambda _: module.synchronize(device))


FRAMEWORKS = {"JAX": _in_jax, "PyTorch": _in_torch}


def _torch_runs_on(platform: str) -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return platform == "cpu" or (platform == "gpu" and torch.cuda.is_available())


def _race(
    setup: Setup, framework: str, batch: Batch, is_right: Callable[[Any, Norm], bool]
) -> list[Timed]:
    if framework == "PyTorch" and not _torch_runs_on(setup.placement.device.platform):
        return [Timed(name="", note="needs the torch extra, for this device")]
    calls = {}
    for norm in setup.norms:
        call = calls[f"MEP {norm.upper()}"] = FRAMEWORKS[framework](setup, batch, norm)
        if not is_right(call.function()[1], norm):
            raise wrong(f"the {framework} loss")
    calls["cross-entropy"] = FRAMEWORKS[framework](setup, batch, None)
    results = list(race(setup, calls, turns=5 if len(batch) == 3 else None).values())
    compare(results, results[-1])
    return results


def on_logits(setup: Setup, shape: Shape, framework: str, deviation: float) -> list[Timed]:
    distinct = replace(shape, rows=min(shape.rows, max(1, _DISTINCT_ENTRIES // shape.classes)))
    scores, labels = distinct.scores(deviation), distinct.labels().astype(np.int32)
    order = np.arange(shape.rows) % distinct.rows

    def is_right(mean: Any, norm: Norm) -> bool:
        return np.allclose(float(mean), plain_losses(scores, labels, norm)[order].mean(), rtol=1e-4)

    with jax.enable_x64(shape.dtype == np.float64):
        results = _race(setup, framework, (scores[order], labels[order]), is_right)
    return [replace(r, entries=shape.rows * shape.classes) if r.ratios else r for r in results]


def _head(rows: int, classes: int, width: int) -> Batch:
    labels = Shape(rows, classes).labels().astype(np.int32)
    return unit_vectors(rows, width, 0), unit_vectors(classes, width, 1), labels


def hold(framework: str, norm: Norm, takes_step: bool, *shape: int) -> None:
    """For a process of its own: takes a step, or only holds its inputs and two such arrays."""
    setup, make = Setup("cpu", "auto", norm, 1), FRAMEWORKS[framework]
    jax.block_until_ready(make(setup, _head(8, 8, 8), norm).function())  # Both load the same code.
    batch = _head(*shape)
    step = make(setup, batch, norm).function
    jax.block_until_ready(step() if takes_step else (batch[0].copy(), batch[1].copy()))


def _extra_megabytes(framework: str, norm: Norm, *shape: int) -> float:
    def peak(takes_step: bool) -> float:
        code = f"from {__name__} import hold; hold{(framework, norm, takes_step, *shape)}"
        return timing.run([sys.executable, "-c", code]).megabytes

    return max(1, peak(True) - peak(False))


def on_a_head(setup: Setup, shape: tuple[int, int, int], dtype: str, framework: str) -> list[Timed]:
    hidden, weight, labels = _head(*shape)
    logits = hidden[:_CHECKED_ROWS] @ weight.T

    def is_right(losses: Any, norm: Norm) -> bool:
        wanted = plain_losses(logits, labels[:_CHECKED_ROWS], norm)
        return np.allclose(np.asarray(losses), wanted, rtol=1e-4 if dtype == "float32" else 2e-2)

    batch = cast(hidden, dtype_named(dtype)), cast(weight, dtype_named(dtype)), labels
    results = _race(setup, framework, batch, is_right)
    if results[0].ratios and setup.placement.device.platform == "cpu":
        extra, tenfold = (
            _extra_megabytes(framework, setup.norms[0], rows, *shape[1:])
            for rows in (shape[0], 10 * shape[0])
        )
        results[0].peak_megabytes = extra
        results[0].note = f"beyond inputs and gradients; {tenfold:.0f} MB at ten times the rows"
    return results
