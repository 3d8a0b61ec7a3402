"""Run in a process of its own, since the number of devices is fixed when JAX starts."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from mep_cli import gap, levels, linear_loss, loss, project

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # They do not affect sharding.
rng = np.random.default_rng(0)
SCORES = rng.standard_normal((4, 6, 300), np.float32)
LABELS = rng.integers(0, 300, (4, 6))
MARGINS = rng.random((4, 6), np.float32)
LIVE = rng.random(300) < 0.9


def everything(x, y, m):
    options = {"labels": y, "margin": m, "where": LIVE, "kernel": sys.argv[1]}
    limited = {"margin": 0.3, "bounds": (-2, 2), "move": "positives"}
    ids = (x * 99).astype(int) + 200
    return (
        project(x, **options),
        levels(x, **options | {"margin": 0.3, "norm": "l1"})[0],
        gap(x, labels=y),
        project(x, top=3, margin=m, where=y > 30, bounds=(-2, 2), kernel=sys.argv[1]),
        jax.grad(
            lambda x: loss(x, labels=y[..., None] // np.arange(1, 41), margin=1, norm="l1").sum()
        )(x),
        jax.jvp(lambda x: project(x, **options), (x,), (jax.numpy.ones_like(x),))[1],
        jax.grad(lambda x: loss(x, **options).sum())(x),
        jax.grad(lambda x: (x * project(x, **options | limited)).sum())(x),
        *project(ids / 99, ids=ids, label_scores=y / 99, **options),
    )


def check(function, mesh):
    inputs = jax.device_put((SCORES, LABELS, MARGINS), NamedSharding(mesh, P("a", "b")))
    compiled = jax.jit(function).lower(*inputs).compile()
    assert "all-gather" not in compiled.as_text()
    for index, (result, wanted) in enumerate(zip(compiled(*inputs), WANTED, strict=True)):
        assert result.addressable_shards[0].data.shape[:2] == (2, 3)
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-6 * (index > 3))  # Derivatives.


WANTED = [np.asarray(result) for result in jax.jit(everything)(SCORES, LABELS, MARGINS)]
auto, explicit = (
    jax.make_mesh((2, 2), ("a", "b"), (t, t)) for t in (AxisType.Auto, AxisType.Explicit)
)
check(everything, auto)
check(jax.vmap(everything), auto)
check(jax.shard_map(everything, mesh=auto, in_specs=P("a", "b"), out_specs=P("a", "b")), auto)
with jax.set_mesh(explicit):
    check(everything, explicit)
    check(jax.vmap(everything), explicit)

# Rows that are split along their classes have to be gathered, but must still come out right.
for mesh in (auto, explicit):
    split = jax.device_put(SCORES, NamedSharding(mesh, P("a", None, "b")))
    result = project(split, labels=LABELS, margin=MARGINS, where=LIVE, kernel=sys.argv[1])
    np.testing.assert_array_equal(result, WANTED[0])
    np.testing.assert_array_equal(gap(split, labels=LABELS), WANTED[2])
    project(split, ids=split.astype(int), labels=LABELS, margin=1, move="positives")

# Gathered bfloat16 keeps its bits: these are subnormals, and NaNs with payloads.
bits = np.tile(np.uint16([0x8003, 0x0033, 0x7FA1, 0xFFC5]), (4, 1))
split = jax.device_put(bits.view(jax.numpy.bfloat16), NamedSharding(explicit, P("a", "b")))
result = project(split, labels=np.full(4, -1), margin=1, kernel=sys.argv[1])
np.testing.assert_array_equal(np.asarray(result).view(np.uint16), bits)

# The labels alone may be sharded.
with jax.set_mesh(explicit):
    labels = jax.device_put(LABELS, NamedSharding(explicit, P("a", "b")))
    for result, wanted in zip(jax.jit(everything)(SCORES, labels, MARGINS), WANTED, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-6)


def head_step(hidden, labels, weight):
    def losses(hidden, weight):
        return linear_loss(hidden, weight, labels=labels, margin=0.3, kernel=sys.argv[1])

    value, back = jax.vjp(losses, hidden, weight)
    return value, *back(value)


# A head's rows stay sharded, and its weight gets the sum of all devices' gradients.
weight, rows = rng.standard_normal((300, 300), np.float32) / 20, P("a", "b")
wanted = jax.jit(head_step)(SCORES, LABELS, weight)
specs = {"in_specs": (rows, rows, P()), "out_specs": (rows, rows, P())}
for step, mesh in (
    (head_step, auto),
    (jax.shard_map(head_step, **specs), auto),
    (head_step, explicit),
):
    with jax.set_mesh(mesh):
        inputs = *jax.device_put((SCORES, LABELS), NamedSharding(mesh, rows)), weight
        compiled = jax.jit(step).lower(*inputs).compile()
        assert "all-gather" not in compiled.as_text()
        for result, right in zip(compiled(*inputs), wanted, strict=True):
            np.testing.assert_allclose(result, right, rtol=1e-4, atol=1e-3)
