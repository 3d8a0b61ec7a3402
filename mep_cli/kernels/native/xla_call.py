"""The native kernels, called through `jax.ffi`."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.kernels.masks import has_bad_label, masks_of
from mep_cli.kernels.native import loader
from mep_cli.kernels.signature import COMPARED_LABELS, LEVELS, LOSSES, Request, Rows, Solution


@cache
def _register_for_cpus() -> None:
    handler = getattr(loader.require().handle, loader.XLA_ENTRY)
    jax.ffi.register_ffi_target(loader.XLA_ENTRY, jax.ffi.pycapsule(handler), platform="cpu")


def _gpus() -> list[int]:
    """JAX's NVIDIA GPUs, as CUDA counts them."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


def why_not_on_gpus() -> str | None:
    """A program is compiled for any of them, so the CUDA kernel has to run on all."""
    if not (gpus := _gpus()):
        return "the native kernels run on CPUs and NVIDIA GPUs only"
    return next(filter(None, map(loader.why_no_cuda, gpus)), None)


@cache
def _register_for_gpus() -> None:
    handler = getattr(loader.require_cuda(_gpus()[0]), loader.CUDA_XLA_ENTRY)
    jax.ffi.register_ffi_target(loader.CUDA_XLA_ENTRY, jax.ffi.pycapsule(handler), platform="CUDA")


def solve_on_cpu(rows: Rows, request: Request, vector_path: str) -> Solution:
    _register_for_cpus()
    return _call(loader.XLA_ENTRY, rows, request, path=vector_path)


def solve_on_gpu(rows: Rows, request: Request) -> Solution:
    _register_for_gpus()
    if rows.marks.dtype != jnp.bool_ and rows.marks.shape[-1] > COMPARED_LABELS:
        margin = jnp.where(has_bad_label(rows), np.nan, rows.margin)
        rows = rows._replace(marks=masks_of(rows._replace(where=None))[0], margin=margin)
    return _call(loader.CUDA_XLA_ENTRY, rows, request)


def _call(entry: str, rows: Rows, request: Request, **attributes: str) -> Solution:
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
    arrays = jax.ffi.ffi_call(entry, results)(
        rows.scores, rows.marks, where, rows.margin, norm=request.norm, **attributes
    )
    # Inside `shard_map`, results must be marked as differing between shards if any input does.
    varying = {
        axis for a in jax.tree.leaves(rows) for axis in jax.typeof(a).manual_axis_type.varying
    }
    if varying:
        arrays = jax.lax.pcast(list(arrays), tuple(varying), to="varying")
    return Solution.unpack(*(array if array.shape[-1] else None for array in arrays))
