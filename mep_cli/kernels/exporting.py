"""Lets `jax.export` have the portable kernel where a program would otherwise run a native one.

It refuses a custom call that it does not know. Whether a program is being exported is known only
when it is lowered, so the choice is a primitive.
"""

from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from mep_cli.kernels.sharding import Solver
from mep_cli.kernels.signature import Rows, Solution

# Its `usual` is a jaxpr, so that JAX sees the partitioning rule inside. Its `exported` is a
# function, so that it is traced only if it is needed.
_choice = Primitive("mep_unless_exported")
_choice.multiple_results = True
_choice.def_impl(lambda *arrays, usual, exported: jaxpr_as_fun(usual)(*arrays))
_choice.def_abstract_eval(lambda *arrays, usual, exported: usual.out_avals)


def _lower(context: Any, *arrays: Any, usual: Any, exported: Any) -> Any:
    is_exported = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(exported if is_exported else jaxpr_as_fun(usual))(context, *arrays)


mlir.register_lowering(_choice, _lower)


def unless_exported(usual: Solver[Solution], exported: Solver[Solution], rows: Rows) -> Solution:
    arrays, structure = jax.tree.flatten(rows)

    def exported_flat(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(exported(jax.tree.unflatten(structure, arrays)))

    traced, shapes = jax.make_jaxpr(usual, return_shape=True)(rows)
    results = _choice.bind(*arrays, usual=traced, exported=exported_flat)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
