"""Products with a class matrix that is held on a device of JAX: whole rows, or shortlists."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.sought import Found, Sought
from mep_cli.rules.errors import MepError

_SEARCHED_BYTES = 2**30  # Of the scores that are on the device at a time.
_NAMED = 16  # Up to so many named entries a row, one compiled search serves all tiles.


@jax.jit
def _products(embeddings: jax.Array, vectors: jax.Array, bias: jax.Array | None) -> jax.Array:
    # By default, accelerators multiply float32 in fewer bits.
    scores = jax.lax.dot_general(embeddings, vectors, (((1,), (1,)), ((), ())), "highest")
    return scores if bias is None else scores + bias


def _highest(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Like `top_k`, which may sort whole rows. They lie in the segments with the highest maxima."""
    rows, n = scores.shape
    depth = math.isqrt(n // k)
    width = -(-n // depth)  # Segment s has the columns s, s + width and so on.
    padded = jnp.pad(scores, ((0, 0), (0, depth * width - n)), constant_values=-np.inf)
    _, segments = jax.lax.top_k(padded.reshape(rows, depth, width).max(axis=1), k)
    columns = segments[:, None] + width * jnp.arange(depth, dtype=np.int32)[:, None]
    columns = columns.reshape(rows, -1)
    values = jnp.take_along_axis(scores, columns, axis=1, mode="fill", fill_value=-np.inf)
    values, places = jax.lax.top_k(values, k)
    return values, jnp.take_along_axis(columns, places, axis=1)


@partial(jax.jit, static_argnums=(3, 4))
def _search(
    embeddings: jax.Array, named: jax.Array, held: Any, k: int, wants_lowest: bool
) -> tuple[jax.Array, ...]:
    """`named` has a row of rows and one of columns. Those past the end are padding."""
    scores, at = _products(embeddings, *held), tuple(named)
    lowest = scores.min(axis=1) if wants_lowest else jnp.zeros(len(scores))
    return scores[at], lowest, *_highest(scores.at[at].set(-np.inf, mode="drop"), k)


def _rounded_up(count: int) -> int:
    """To a power of two, so that a run seldom compiles."""
    return 1 << (count - 1).bit_length()


class Multiplier:
    def __init__(self, classes: ClassMatrix, device: Any) -> None:
        self._classes = classes
        self._rows = 0  # The most so far. Tiles of over half as many are padded to it.
        with self._on_the_device():
            held = jax.device_put((classes.whole(), classes.offsets), device, may_alias=True)
            self._held = jax.block_until_ready(held)

    @contextmanager
    def _on_the_device(self) -> Iterator[None]:
        try:
            with jax.enable_x64(True):
                yield
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MepError(
                f"{self._classes.name}: its {self._classes.vectors.nbytes / 1e9:,.1f} GB do not "
                "fit on the device, with room for their scores. Use --device cpu, or fewer classes."
            ) from None

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        count = len(embeddings)
        self._rows = max(self._rows, count)
        rows = self._rows if 2 * count > self._rows else _rounded_up(count)
        with self._on_the_device():
            scores = _products(np.pad(embeddings, ((0, rows - count), (0, 0))), *self._held)
            return np.asarray(scores)[:count]

    def search(self, sought: Sought) -> Found:
        """Only the lists leave the device. It starts on each tile before it waits for any."""
        embeddings, _, columns, length, wants_lowest = sought
        rows = sought.owners
        count, tiles = len(embeddings), []
        step = min(_rounded_up(count), max(1, _SEARCHED_BYTES // self._classes.row_bytes))
        embeddings = np.pad(embeddings, ((0, -count % step), (0, 0)))
        places = [np.flatnonzero(rows // step == tile) for tile in range(len(embeddings) // step)]
        with self._on_the_device():
            for tile, here in zip(np.split(embeddings, len(places)), places, strict=True):
                named = np.full((2, _rounded_up(max(len(here), _NAMED * step))), step, np.int32)
                named[:, : len(here)] = rows[here] % step, columns[here]
                tiles.append(_search(tile, named, self._held, length * 3 // 2, wants_lowest))
            owns, *by_row = zip(*jax.device_get(tiles), strict=True)
        lowest, scores, others = (np.concatenate(parts)[:count] for parts in by_row)
        own = np.concatenate([part[: len(here)] for here, part in zip(places, owns, strict=True)])
        is_above, classes = scores > scores[:, -1:], np.int32(len(self._classes.vectors))
        others, listed = np.where(is_above, others, classes), np.where(is_above, scores, -np.inf)
        return Found(own, others, listed, scores[:, -1], lowest)


@lru_cache(1)
def multiplier_for(classes: ClassMatrix, device: Any) -> Multiplier:
    """One for all the shards that a process does, so that the device holds the matrix once."""
    return Multiplier(classes, device)
