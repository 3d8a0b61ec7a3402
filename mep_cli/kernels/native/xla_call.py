"""The native kernel, called through `jax.ffi`."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.kernels.native import loader
from mep_cli.kernels.signature import LEVELS, LOSSES, Request, Rows, Solution


@cache
def _register() -> None:
    handler = getattr(loader.require().handle, loader.XLA_ENTRY)
    jax.ffi.register_ffi_target(loader.XLA_ENTRY, jax.ffi.pycapsule(handler), platform="cpu")


def solve(rows: Rows, request: Request, vector_path: str) -> Solution:
    _register()
    *leading, n = rows.scores.shape
    # The handler takes an empty last axis for an input that is absent or an output not wanted.
    where = jnp.zeros((0,), jnp.bool_) if rows.where is None else rows.where

    def output(is_wanted: bool, width: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*leading, width if is_wanted else 0), dtype)

    results = (
        output(True, 1, np.dtype(np.uint8)),
        output(request.targets, n, rows.scores.dtype),
        output(request.levels, len(LEVELS), rows.margin.dtype),
        output(request.losses, len(LOSSES), rows.margin.dtype),
    )
    arrays = jax.ffi.ffi_call(loader.XLA_ENTRY, results)(
        rows.scores, rows.marks, where, rows.margin, norm=request.norm, path=vector_path
    )
    # Inside `shard_map`, results must be marked as differing between shards if any input does.
    varying = {
        axis for a in jax.tree.leaves(rows) for axis in jax.typeof(a).manual_axis_type.varying
    }
    if varying:
        arrays = jax.lax.pcast(list(arrays), tuple(varying), to="varying")
    return Solution.unpack(*(array if array.shape[-1] else None for array in arrays))
