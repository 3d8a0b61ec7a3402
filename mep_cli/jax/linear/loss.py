"""The public function, and the derivative that joins the two passes."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.jax.arguments import ArrayLike, as_array, as_floats, as_labels, as_margin
from mep_cli.jax.linear.passes import HiddenRows, Layer, Passes
from mep_cli.jax.linear.sharding import Pass, over_auto_axes, over_named_axes
from mep_cli.jax.stored import stored_if_half
from mep_cli.kernels.choice import choose
from mep_cli.kernels.signature import KernelName
from mep_cli.rules.dtypes import working_dtype
from mep_cli.rules.heads import check_has_negatives, check_head
from mep_cli.rules.rows import Norm, check_norm


def _run(function: Pass, by_row: Any, head: Layer) -> tuple[Any, Any]:
    """A `vmap` takes one batch after the other, so that it too holds a single tile."""
    return jax.custom_batching.sequential_vmap(partial(over_auto_axes, function))(by_row, head)


def _forward(passes: Passes, batch: HiddenRows, head: Layer) -> tuple[jax.Array, Any]:
    (losses, lists), _ = _run(passes.forward, batch, head)
    return losses, (batch, head, lists)


def _backward(passes: Passes, saved: Any, weights: jax.Array) -> tuple[HiddenRows, Layer]:
    batch, head, lists = saved
    (in_hidden, in_margin), in_head = _run(passes.backward, (batch, lists, weights), head)
    in_head = jax.tree.map(lambda found, array: found.astype(array.dtype), in_head, head)
    return batch._replace(hidden=in_hidden, labels=None, margin=in_margin), in_head


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(passes: Passes, batch: HiddenRows, head: Layer) -> jax.Array:
    return _forward(passes, batch, head)[0]


_losses.defvjp(_forward, _backward)


@partial(jax.jit, static_argnums=0)
def _linear_loss(passes: Passes, batch: HiddenRows, head: Layer) -> jax.Array:
    zeros = jnp.zeros_like(batch.labels[..., :1], batch.margin.dtype)
    if not zeros.size:
        return zeros[..., 0]
    batch, head = jax.tree.map(stored_if_half, (batch, head))
    dtype = jnp.result_type(batch.hidden, head.weight)
    batch = batch._replace(hidden=batch.hidden.astype(dtype), margin=batch.margin + zeros)
    head = head._replace(weight=head.weight.astype(dtype))
    return over_named_axes(partial(_losses, passes), batch, head)[..., 0]


def linear_loss(
    hidden: ArrayLike,
    weight: ArrayLike,
    *,
    labels: ArrayLike,
    margin: ArrayLike,
    bias: ArrayLike | None = None,
    norm: Norm = "l2",
    kernel: KernelName = "auto",
) -> jax.Array:
    """`loss(hidden @ weight.T + bias, labels=labels, ...)`, without ever holding those logits.

    It has the same value and gradients, and costs about one matrix product where cross-entropy
    costs three. It can be differentiated once, in reverse mode.

    Args:
        hidden: (..., width).
        weight: (classes, width).
        bias: One for each class.

    Example:
        >>> linear_loss([[1.0]], [[2.0], [3.0], [0.0]], labels=[0], margin=1.0).tolist()
        [1.0]
    """
    check_norm(norm)
    hidden, weight = as_floats(as_array(hidden), "hidden"), as_floats(as_array(weight), "weight")
    bias = None if bias is None else as_floats(as_array(bias), "bias")
    check_head(hidden.shape, weight.shape, None if bias is None else bias.shape)
    shape = (*hidden.shape[:-1], len(weight))
    check_has_negatives(shape)
    dtype = np.dtype(jnp.result_type(*jax.tree.leaves((hidden, weight, bias))))
    batch = HiddenRows(
        hidden, as_labels(labels, shape), as_margin(margin, shape, working_dtype(dtype))
    )
    passes = Passes(norm, replace(choose(kernel), is_local=True))
    return _linear_loss(passes, batch, Layer(weight, bias))
