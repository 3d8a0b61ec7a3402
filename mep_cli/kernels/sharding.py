"""Keeps rows that are sharded over devices sharded: each device runs the kernel on its own."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from mep_cli.kernels.bits import carry
from mep_cli.kernels.signature import Rows

# A `Solution`, or any arrays whose leading axes are those of the scores.
T = TypeVar("T")
Solver = Callable[[Rows], T]


def _row_specs(spec: PartitionSpec, rows: Rows) -> tuple[Rows, PartitionSpec]:
    """How to split each input, and the outputs, given the scores' `spec`. A row is never split."""
    leading = (*spec, *[None] * rows.scores.ndim)[: rows.scores.ndim - 1]

    def follow(array: jax.Array) -> PartitionSpec:
        sizes = zip(leading, array.shape, rows.scores.shape, strict=False)
        return PartitionSpec(*(axis if size == full else None for axis, size, full in sizes), None)

    return jax.tree.map(follow, rows), PartitionSpec(*leading, None)


def _explicit_sharding(rows: Rows) -> Any:
    """That of the scores or, if their type names no axis, of the first input whose type does."""
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(rows)]
    return next((sharding for sharding in shardings if any(sharding.spec)), shardings[0])


def _resharded(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    def move(array: jax.Array) -> jax.Array:
        return jax.reshard(array, sharding)

    is_gathered = any(jax.typeof(array).sharding.spec[array.ndim - 1 :])
    return carry(move, array) if is_gathered else move(array)


def by_rows(rows: Rows) -> Rows:
    """If an input's type says how it is sharded, shard the rest alike, and split no row."""
    sharding = _explicit_sharding(rows)
    if not any(sharding.spec):
        return rows
    specs, _ = _row_specs(sharding.spec, rows)
    return jax.tree.map(
        lambda a, spec: _resharded(a, NamedSharding(sharding.mesh, spec)), rows, specs
    )


def _over_explicit_axes(solver: Solver[T], rows: Rows) -> T:
    rows = by_rows(rows)
    sharding = _explicit_sharding(rows)
    if not any(sharding.spec):
        return solver(rows)
    inputs, outputs = _row_specs(sharding.spec, rows)
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.shard_map(solver, in_specs=(inputs,), out_specs=outputs)(rows)


def _partitioned(solver: Solver[T], rows: Rows) -> T:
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


def _device_count(platform: str) -> int:
    try:
        return len(jax.devices(platform))
    except RuntimeError:  # As under JAX_PLATFORMS=cuda. The CPU's branch is traced all the same.
        return 0


def over_auto_axes(solver: Solver[T], rows: Rows, platform: str) -> T:
    """Tell the compiler that an opaque `solver` works row by row; else it gathers them."""
    mesh = jax.sharding.get_abstract_mesh()
    if _device_count(platform) <= 1 or rows.scores.ndim == 1 or mesh.manual_axes:
        return solver(rows)
    return _partitioned(solver, rows)


def over_mapped_axes(solver: Solver[T], rows: Rows) -> T:
    """To a kernel, the axis of a `vmap` is simply one more leading axis."""
    call = jax.custom_batching.custom_vmap(lambda rows: _over_explicit_axes(solver, rows))

    @call.def_vmap
    def batched(size: int, mapped: list[Rows], rows: Rows) -> tuple[T, T]:
        def lead(array: jax.Array, is_mapped: bool) -> jax.Array:
            return array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))

        solution = over_mapped_axes(solver, jax.tree.map(lead, rows, mapped[0]))
        return solution, jax.tree.map(lambda _: True, solution)

    return call(rows)
