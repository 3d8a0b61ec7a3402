"""The C++ kernel for CPUs, called through `jax.ffi`."""

from functools import cache

import jax
import jax.numpy as jnp

from mep_cli.kernels import library
from mep_cli.kernels.signature import Request, Rows, Solution


@cache
def _register() -> None:
    handler = getattr(library.require().handle, library.SYMBOL)
    jax.ffi.register_ffi_target(library.SYMBOL, jax.ffi.pycapsule(handler), platform="cpu")


def solve(rows: Rows, request: Request, vector_path: str) -> Solution:
    _register()
    *leading, n = rows.scores.shape
    # The handler takes an empty last axis for an input that is absent or an output not wanted.
    where = jnp.zeros((0,), jnp.bool_) if rows.where is None else rows.where
    results = (
        jax.ShapeDtypeStruct((*leading, 1), jnp.uint8),
        jax.ShapeDtypeStruct((*leading, n * request.targets), rows.scores.dtype),
        jax.ShapeDtypeStruct((*leading, 3 * request.levels), rows.margin.dtype),
        jax.ShapeDtypeStruct((*leading, 2 * request.losses), rows.margin.dtype),
    )
    arrays = jax.ffi.ffi_call(library.SYMBOL, results)(
        rows.scores, rows.marks, where, rows.margin, norm=request.norm, path=vector_path
    )
    # Inside `shard_map`, results must be marked as differing between shards if any input does.
    varying = {
        axis for a in jax.tree.leaves(rows) for axis in jax.typeof(a).manual_axis_type.varying
    }
    if varying:
        arrays = jax.lax.pcast(list(arrays), tuple(varying), to="varying")
    status, targets, levels, losses = (array if array.shape[-1] else None for array in arrays)
    assert status is not None
    return Solution(status, targets, levels, losses)
