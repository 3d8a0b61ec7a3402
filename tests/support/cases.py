"""Seeded rows of the kinds that break solvers."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np


def hard_rows(n, dtype, seed=0, copies=1):
    """Scores and a mask: every kind of row with one, a few and many positives. All are valid."""
    rng = np.random.default_rng([seed, n])
    limits = ml_dtypes.finfo(dtype)
    largest, tiny = float(limits.max), float(limits.smallest_normal)

    def sometimes(x, chosen, value):
        return np.where(chosen & (rng.random(n) < 0.5), value, x)

    kinds = [
        lambda x, mask: x,
        lambda x, mask: np.round(2 * x) / 2,
        lambda x, mask: np.full(n, x[0]),
        lambda x, mask: np.sort(x),
        lambda x, mask: -np.sort(x),
        lambda x, mask: x + min(1e6, largest / 64),
        lambda x, mask: 3 * x - 100,
        lambda x, mask: x / 50,
        lambda x, mask: np.clip(rng.standard_cauchy(n), -1e4, 1e4),
        lambda x, mask: x + 20 * mask,
        lambda x, mask: sometimes(x, ~mask, -np.inf),
        lambda x, mask: sometimes(x, ~mask, -largest),
        lambda x, mask: sometimes(x, mask, np.inf),
        lambda x, mask: x * (largest / 16),
        lambda x, mask: x * (tiny * 1000),
        lambda x, mask: x * tiny,
        lambda x, mask: np.where(x > 0, 0.0, -0.0),
    ]
    rows, masks = [], []
    for kind in kinds * copies:
        for k in (1, min(5, n), rng.integers(0, n + 1)):
            masks.append(rng.permutation(n) < k)
            rows.append(kind(rng.standard_normal(n), masks[-1]))
    return np.array(rows).astype(dtype), np.array(masks)


def padded_labels(mask):
    """Ids padded with -1, in one more column than any row needs, so never the mask's shape."""
    labels = np.full((len(mask), mask.shape[1] + 1), -1)
    for row, positive in zip(labels, mask, strict=True):
        row[: positive.sum()] = np.flatnonzero(positive)
    width = mask.sum(axis=1).max() + 1
    return labels[:, : width + (width == mask.shape[1])]


def own_top(scores, k, where=True):
    """By a stable sort, so that the earlier of equal entries comes first."""
    values = scores.astype(np.float64)
    tiny = np.finfo(np.float64 if scores.dtype == np.float64 else np.float32).smallest_normal
    values[np.abs(values) < tiny] = 0
    live = np.broadcast_to(where, scores.shape)
    order = np.lexsort((-values, ~live), axis=-1)
    return (np.argsort(order, axis=-1) < k) & live


def digits_like(rows=12, n=5, dtype=np.float32, seed=0):
    """Ordinary scores, their labels and the same labels as a mask."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(1, n, rows)
    return rng.standard_normal((rows, n)).astype(dtype), labels, labels[:, None] == np.arange(n)


def on_cpu():
    import jax

    return jax.default_device(jax.devices("cpu")[0])


def where_it_runs(kernel):
    import jax

    platform = getattr(jax.config.jax_default_device, "platform", "cpu")
    return on_cpu() if kernel == "native" and platform == "tpu" else nullcontext()


def expected(scores, mask, margin=0.3, **options):
    """The library's targets, which tests/kernels holds to the oracles."""
    import jax

    import mep_cli

    with jax.enable_x64(True), on_cpu():
        return np.asarray(mep_cli.project(scores, mask, margin=margin, **options))


def losses_and_gradient(losses, scores, **arrays):
    """Each row's loss, and the gradient of their sum, from one compiled function."""
    import jax

    def both(x, arrays):
        value, back = jax.vjp(lambda x: losses(x, **arrays), x)
        return value, back(jax.numpy.ones_like(value))[0]

    return [np.asarray(result) for result in jax.jit(both)(scores, arrays)]


# Four rows that were worked out by hand, at margin 1 in L2.
FOUR_ROWS = [[2.5, 3.5, 0.5], [0.5, 0.25, 4.5], [1.25, 1.5, -1.5], [0.25, 0.75, -2.5]]
FOUR_LABELS = [0, 2, 1, 0]
FOUR_TARGETS = [[3.5, 2.5, 0.5], [0.5, 0.25, 4.5], [0.875, 1.875, -1.5], [1, 0, -2.5]]
