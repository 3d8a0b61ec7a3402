"""Entries that need not move keep their bits, whatever compilers do to half precision."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.libraries import to_numpy, to_tensor
from support.oracles import assert_same_bits

from mep_cli import project
from mep_cli.kernels.choice import choose
from mep_cli.kernels.signature import Request, Rows
from mep_cli.rules.movement import Movement

# Subnormals, -0, and NaNs with payloads, of which one signals.
FRAGILE = {
    "bfloat16": [0x8003, 0x0033, 0x8000, 0x7FA1, 0xFFC5],
    "float16": [0x8003, 0x0033, 0x8000, 0x7D01, 0xFE05],
}
SHAPE = (51, 9)  # Vectorised loops have a remainder, which is compiled in another way.


def fragile_rows(dtype="bfloat16"):
    """Scores, labels, `where`, ids and label scores. Only the first two columns move."""
    scores = np.random.default_rng(0).choice(np.uint16(FRAGILE[dtype]), SHAPE)
    where = scores & 0x7FFF < 0x100
    scores = scores.view(dtype)
    scores[:, :2], where[:, :2] = (2, 3), True
    ids = np.tile(np.arange(SHAPE[1], dtype=np.int32), (SHAPE[0], 1))
    return scores, ids[:, 0].copy(), where, ids, scores[:, 0].copy()


def assert_only_two_columns_moved(targets, scores):
    targets = np.asarray(targets)
    assert_same_bits(targets[:, 2:], scores[:, 2:])
    assert (targets[:, 0] > targets[:, 1]).all()


# Opcodes that hand on an array as it is, and those that put its entries elsewhere without a choice.
PASSING = {"parameter", "constant", "get-tuple-element", "fusion", "call", "while"}
COPYING = {"bitcast", "bitcast-convert", "copy", "transpose", "reshape", "broadcast"}


def risks_in(compiled):
    """The instructions of a CPU's program that could take bfloat16 through float32.

    Those are XLA's own conversions, and whatever leads to a bitcast to bfloat16 in one fusion,
    since LLVM may do that on floats instead.
    """
    risks = []
    for computation in compiled.as_text().split("\n\n"):
        is_fused, exposed = not computation.startswith("ENTRY"), set()
        lines = re.findall(r"(%\S+) = (\w+)\[\S* ([\w-]+)\((.*?)\)", computation)
        for name, dtype, opcode, operands in reversed(lines):
            if name in exposed or (is_fused and (dtype, opcode) == ("bf16", "bitcast-convert")):
                exposed.update(re.findall(r"%[\w.-]+", operands))
            if (name in exposed or dtype == "bf16") and opcode not in PASSING | COPYING:
                risks.append(name)
    return risks


def run_checked(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    results = compiled(*arguments)
    if all(device.platform == "cpu" for device in jax.tree.leaves(results)[0].devices()):
        assert not risks_in(compiled)
    return results


@pytest.mark.parametrize(
    "function",
    [
        lambda x, where: jnp.concatenate([x, x]),
        lambda x, where: jnp.where(where, x.view(np.int16), 0x7FC0).view(x.dtype),
    ],
    ids=["by_xla", "by_llvm"],
)
def test_a_risk_to_bfloat16_is_seen(function):
    scores, _, where, *_ = fragile_rows()
    with jax.default_device(jax.devices("cpu")[0]):
        assert risks_in(jax.jit(function).lower(scores, where).compile())


@pytest.mark.parametrize("bounds", [None, (-4, 4)])
def test_a_kernel_keeps_bfloat16(kernel, bounds):
    """This is the program that the command line compiles."""
    scores, labels, where, *_ = fragile_rows()
    request = Request("l1", targets=True, movement=Movement.of("both", bounds))
    rows = Rows(scores, labels[:, None], where, np.ones((1, 1), np.float32))
    solution = run_checked(partial(choose(kernel), request=request), rows)
    assert_only_two_columns_moved(solution.targets, scores)


def calls_of(project, **options):
    """Functions of what `fragile_rows` gives."""
    call = partial(project, margin=1.0, norm="l1", **options)
    return {
        "plain": lambda x, y, w, *_: call(x, labels=y, where=w),
        "limited": lambda x, y, w, *_: call(x, labels=y, where=w, move="positives", bounds=(-4, 4)),
        "axis": lambda x, y, w, *_: call(x.T, labels=y, where=w.T, axis=0).T,
        "ids": lambda x, y, w, ids, own: call(
            x, labels=y, where=w, ids=ids, label_scores=own, move="positives"
        )[0],
    }


@pytest.mark.slow(case="limited axis")
@pytest.mark.slow(kernel="portable", case="ids")
@pytest.mark.slow(how="vmap jvp vjp")
@pytest.mark.parametrize("how", ["jit", "vmap", "jvp", "vjp"])
@pytest.mark.parametrize("case", ["plain", "limited", "axis", "ids"])
def test_jax_keeps_bfloat16(case, how, kernel):
    call, arguments = calls_of(project, kernel=kernel)[case], fragile_rows()
    function = {
        "jit": call,
        "vmap": jax.vmap(call),
        "jvp": lambda x, *rest: jax.jvp(lambda x: call(x, *rest), (x,), (x,))[0],
        "vjp": lambda x, *rest: jax.vjp(lambda x: call(x, *rest), x)[0],
    }[how]
    assert_only_two_columns_moved(run_checked(function, *arguments), arguments[0])
    assert_only_two_columns_moved(function(*arguments), arguments[0])


@pytest.mark.slow(kernel="portable")
def test_top_keeps_bfloat16(kernel):
    scores, _, where, *_ = fragile_rows()
    targets = run_checked(lambda x: project(x, top=1, where=where, margin=2, kernel=kernel), scores)
    assert_same_bits(np.asarray(targets)[:, 2:], scores[:, 2:])


def with_an_absent_label():
    """Ids, labels, and then scores, label scores and weights whose results bfloat16 holds."""
    ids, labels = np.array([[7, 4, 7, 2]]), np.array([9])
    return ids, labels, *map(np.float32, ([[3, 1, 3, -5]], [2], [[1, 2, 4, 8]]))


def test_ids_have_the_derivatives_of_float32_in_bfloat16():
    ids, labels, *floats = with_an_absent_label()

    def total(x, own, weights):
        targets, _ = project(x, ids=ids, labels=labels, label_scores=own, margin=1.0)
        return (weights * targets**2).sum()

    def derivatives(*floats):
        return jax.grad(total, (0, 1))(*floats), jax.hessian(total, (0, 1))(*floats)

    found = jax.jit(derivatives)(*(each.astype(jnp.bfloat16) for each in floats))
    jax.tree.map(np.testing.assert_array_equal, found, jax.jit(derivatives)(*floats))


@pytest.mark.slow(how="inductor")
@pytest.mark.release(how="inductor", dtype="float16")
@pytest.mark.parametrize("how", ["eager", "inductor"])
@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("dtype", FRAGILE)
def test_pytorch_keeps_the_bits(dtype, has_gradient, how, torch_device):
    import torch

    from mep_cli.torch import project

    calls, arrays = list(calls_of(project).values()), fragile_rows(dtype)
    x, *rest = (to_tensor(array, torch_device) for array in arrays)

    def every_call(*arguments):
        return [call(*arguments) for call in calls]

    torch.compiler.reset()
    function = every_call if how == "eager" else torch.compile(every_call, fullgraph=True)
    for targets in function(x.requires_grad_(has_gradient), *rest):
        assert_only_two_columns_moved(to_numpy(targets), arrays[0])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["backward", "func", "forward"])
def test_compiled_ids_have_the_derivatives_of_float32_in_bfloat16(how, torch_device):
    import torch
    from torch.autograd import forward_ad

    from mep_cli.torch import project

    ids, labels, *floats = (to_tensor(array, torch_device) for array in with_an_absent_label())

    def total(x, own, weights):
        targets, _ = project(x, ids=ids, labels=labels, label_scores=own, margin=1.0)
        return (weights * targets**2).sum()

    def forward(x, own, weights):
        with forward_ad.dual_level():
            value = total(forward_ad.make_dual(x, weights), own, weights)
            return [forward_ad.unpack_dual(value).tangent]

    def derivatives(wrap, dtype):
        x, own, weights = (each.to(dtype, copy=True) for each in floats)
        if how == "func":
            return wrap(torch.func.grad(total, (0, 1)))(x, own, weights)
        inputs = x.requires_grad_(), own.requires_grad_()
        if how == "forward":
            return wrap(forward)(*inputs, weights)
        return torch.autograd.grad(wrap(total)(*inputs, weights), inputs)

    torch.compiler.reset()
    found = derivatives(partial(torch.compile, fullgraph=True, backend="aot_eager"), torch.bfloat16)
    torch.testing.assert_close(found, derivatives(lambda f: f, torch.float32), check_dtype=False)
