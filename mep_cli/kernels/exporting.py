"""Lets `jax.export` have the portable kernel where a program would otherwise run a native one.

It refuses a custom call that it does not know. Whether a program is being exported is known only
when it is lowered, so the choice is a primitive.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from mep_cli.kernels.signature import Rows, Solution

Solver = Callable[[Rows], Solution]

_choice = Primitive("mep_unless_exported")
_choice.multiple_results = True
_choice.def_impl(lambda *arrays, usual, **_: usual(*arrays))
_choice.def_abstract_eval(lambda *_, results, **solvers: results)


def _lower(context: Any, *arrays: Any, usual: Any, exported: Any, results: Any) -> Any:
    is_exported = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(exported if is_exported else usual)(context, *arrays)


mlir.register_lowering(_choice, _lower)


def unless_exported(usual: Solver, exported: Solver, rows: Rows) -> Solution:
    arrays, structure = jax.tree.flatten(rows)

    def flat(solver: Solver, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(solver(jax.tree.unflatten(structure, arrays)))

    traced, shapes = jax.make_jaxpr(usual, return_shape=True)(rows)
    results = _choice.bind(
        *arrays,
        usual=partial(flat, usual),
        exported=partial(flat, exported),
        results=tuple(traced.out_avals),
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
