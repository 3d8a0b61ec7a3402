"""Keeps a head's sharded rows sharded: each device takes its own, with a whole copy of the head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from mep_cli.jax.linear.passes import HiddenRows, Layer

# From arrays that have the rows' leading axes, and the head: more such arrays, and sums over rows.
Pass = Callable[[Any, Layer], tuple[Any, Any]]
Losses = Callable[[HiddenRows, Layer], jax.Array]


def _by_rows(spec: PartitionSpec, rank: int) -> PartitionSpec:
    return PartitionSpec(*(*spec, *[None] * rank)[: rank - 1], None)


def _varying_alike(losses: Losses, *arguments: Any) -> jax.Array:
    """Inside `shard_map`, a gradient must differ between devices just as its array is said to."""

    def axes_of(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(arguments)))

    def cast(array: jax.Array) -> jax.Array:
        lacking = tuple(axes - axes_of(array))
        return jax.lax.pcast(array, lacking, to="varying") if lacking else array

    return losses(*jax.tree.map(cast, arguments))


def over_named_axes(losses: Losses, batch: HiddenRows, head: Layer) -> jax.Array:
    """For the axes that types name, which are the explicit and the manual ones."""
    losses = partial(_varying_alike, losses)
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves((batch, head))]
    named = next((sharding for sharding in shardings if any(sharding.spec)), None)
    if named is None:
        return losses(batch, head)
    spec = next((each.spec for each in shardings[: len(batch)] if any(each.spec)), PartitionSpec())
    specs = _by_rows(spec, batch.hidden.ndim), PartitionSpec()
    batch, head = (
        jax.reshard(arrays, NamedSharding(named.mesh, spec))
        for arrays, spec in zip((batch, head), specs, strict=True)
    )
    with jax.sharding.use_abstract_mesh(named.mesh):
        return jax.shard_map(losses, in_specs=specs, out_specs=specs[0])(batch, head)


def over_auto_axes(function: Pass, by_row: Any, head: Layer) -> tuple[Any, Any]:
    """The compiler would gather the rows, since a loop goes over them.

    `function` must hold no NumPy array as a constant, which `custom_partitioning` cannot take.
    """
    rank = jax.tree.leaves(by_row)[0].ndim
    if jax.device_count() == 1 or rank == 1 or jax.sharding.get_abstract_mesh().manual_axes:
        return function(by_row, head)
    from jax.experimental.custom_partitioning import custom_partitioning

    arrays, structure = jax.tree.flatten((by_row, head))
    shapes = jax.eval_shape(function, by_row, head)
    results, result_structure = jax.tree.flatten(shapes)

    def have_rows(pair: tuple[Any, Any]) -> list[bool]:
        return [True] * len(jax.tree.leaves(pair[0])) + [False] * len(jax.tree.leaves(pair[1]))

    given, found = have_rows((by_row, head)), have_rows(shapes)

    def flat(*arrays: jax.Array, axes: tuple[str, ...] = ()) -> list[jax.Array]:
        rows, sums = function(*jax.tree.unflatten(structure, arrays))
        return jax.tree.leaves((rows, jax.lax.psum(sums, axes) if axes else sums))

    def partition(mesh: Any, shapes: Any, _: Any) -> tuple[Any, ...]:
        spec = _by_rows(shapes[0].sharding.spec, rank)
        outputs, inputs = (
            [NamedSharding(mesh, spec if has_rows else PartitionSpec()) for has_rows in flags]
            for flags in (found, given)
        )
        return mesh, partial(flat, axes=tuple(jax.tree.leaves(tuple(spec)))), outputs, tuple(inputs)

    def factors(index: int, array: Any, has_rows: bool) -> str:
        """A name for each axis. Those of the rows share theirs, and so are split alike."""
        shared = rank - 1 if has_rows else 0
        return " ".join(
            f"row{a}" if a < shared else f"array{index}axis{a}" for a in range(array.ndim)
        )

    def output_shardings(*arguments: Any) -> Any:
        _, _, outputs, _ = partition(*arguments)
        return outputs

    pairs = zip([*arrays, *results], given + found, strict=True)
    rules = [factors(index, *pair) for index, pair in enumerate(pairs)]
    call = custom_partitioning(lambda *arrays: flat(*arrays))
    call.def_partition(
        partition=partition,
        infer_sharding_from_operands=output_shardings,
        sharding_rule=f"{', '.join(rules[: len(arrays)])} -> {', '.join(rules[len(arrays) :])}",
    )
    return jax.tree.unflatten(result_structure, call(*arrays))
