"""The products of embeddings and a class matrix, on a JAX device."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np

from mep_cli.jobs.inputs.class_matrix import ClassMatrix
from mep_cli.rules.errors import MepError


@jax.jit
def _products(embeddings: jax.Array, vectors: jax.Array, bias: jax.Array | None) -> jax.Array:
    # By default, accelerators multiply float32 in fewer bits.
    scores = jax.lax.dot_general(embeddings, vectors, (((1,), (1,)), ((), ())), "highest")
    return scores if bias is None else scores + bias


class Multiplier:
    def __init__(self, classes: ClassMatrix, device: Any) -> None:
        self._rows = 0  # Smaller tiles are padded to this, so that a run seldom compiles.
        try:
            with jax.enable_x64(True):
                held = jax.device_put((classes.vectors, classes.bias), device, may_alias=True)
                self._held = jax.block_until_ready(held)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MepError(
                f"{classes.name}: its {classes.vectors.nbytes / 1e9:,.1f} GB do not fit on the "
                "device. Use --device cpu, or fewer classes."
            ) from None

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        count = len(embeddings)
        self._rows = max(self._rows, count)
        rows = self._rows if 2 * count > self._rows else 1 << (count - 1).bit_length()
        with jax.enable_x64(True):
            scores = _products(np.pad(embeddings, ((0, rows - count), (0, 0))), *self._held)
        return np.asarray(scores)[:count]


@lru_cache(1)
def multiplier_for(classes: ClassMatrix, device: Any) -> Multiplier:
    """One for all the shards that a process does, so that the device holds the matrix once."""
    return Multiplier(classes, device)
