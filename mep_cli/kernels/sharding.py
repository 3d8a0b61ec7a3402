"""Keeps rows that are sharded over devices sharded: each device runs the kernel on its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from mep_cli.kernels.signature import Rows, Solution

Solver = Callable[[Rows], Solution]


def _row_specs(spec: PartitionSpec, rows: Rows) -> tuple[Rows, PartitionSpec]:
    """How to split each input, and the outputs, given the scores' `spec`. A row is never split."""
    leading = (*spec, *[None] * rows.scores.ndim)[: rows.scores.ndim - 1]

    def follow(array: jax.Array) -> PartitionSpec:
        sizes = zip(leading, array.shape, rows.scores.shape, strict=False)
        return PartitionSpec(*(axis if size == full else None for axis, size, full in sizes), None)

    return jax.tree.map(follow, rows), PartitionSpec(*leading, None)


def over_explicit_axes(function: Callable[[Rows], Any], rows: Rows) -> Any:
    """Call `function` shard by shard if the scores' type says how they are sharded."""
    sharding = jax.typeof(rows.scores).sharding
    if not any(sharding.spec):
        return function(rows)
    inputs, outputs = _row_specs(sharding.spec, rows)
    mesh = sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        rows = jax.tree.map(lambda a, spec: jax.reshard(a, NamedSharding(mesh, spec)), rows, inputs)
        return jax.shard_map(function, mesh=mesh, in_specs=(inputs,), out_specs=outputs)(rows)


def _partitioned(solver: Solver, rows: Rows) -> Solution:
    from jax.experimental.custom_partitioning import custom_partitioning

    arrays, structure = jax.tree.flatten(rows)
    results, result_structure = jax.tree.flatten(jax.eval_shape(solver, rows))

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(solver(jax.tree.unflatten(structure, arrays)))

    def partition(mesh: Any, shapes: Any, _: Any) -> tuple[Any, ...]:
        inputs, outputs = _row_specs(shapes[0].sharding.spec, jax.tree.unflatten(structure, shapes))
        shardings = tuple(NamedSharding(mesh, spec) for spec in jax.tree.leaves(inputs))
        return mesh, flat, [NamedSharding(mesh, outputs)] * len(results), shardings

    def factors(index: int, shape: tuple[int, ...]) -> str:
        """Axes that share a name are split alike."""
        full = rows.scores.shape
        names = [f"r{a}" if shape[a] == full[a] else f"s{index}x{a}" for a in range(len(full) - 1)]
        return " ".join([*names, f"c{index}"])

    rules = [factors(i, array.shape) for i, array in enumerate([*arrays, *results])]
    call = custom_partitioning(flat)
    call.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=f"{', '.join(rules[: len(arrays)])} -> {', '.join(rules[len(arrays) :])}",
    )
    return jax.tree.unflatten(result_structure, call(*arrays))


def over_auto_axes(solver: Solver, rows: Rows) -> Solution:
    """Tell the compiler that an opaque `solver` works row by row; it would gather them otherwise."""
    mesh = jax.sharding.get_abstract_mesh()
    if len(jax.devices("cpu")) == 1 or rows.scores.ndim == 1 or mesh.manual_axes:
        return solver(rows)

    # A partitioned call has no rule for `vmap`, whose axis is simply one more leading axis.
    @jax.custom_batching.custom_vmap
    def call(rows: Rows) -> Solution:
        return _partitioned(solver, rows)

    @call.def_vmap
    def batched(size: int, mapped: list[Rows], rows: Rows) -> tuple[Solution, Solution]:
        def lead(array: jax.Array, is_mapped: bool) -> jax.Array:
            return array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))

        solution = over_auto_axes(solver, jax.tree.map(lead, rows, mapped[0]))
        return solution, jax.tree.map(lambda _: True, solution)

    return call(rows)
