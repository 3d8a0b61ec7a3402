"""The forward and the backward pass of a linear head, on the rows of one device.

The forward pass lists the entries of each row that have a gradient. So the backward pass gathers
and scatters rows of the weight, and multiplies matrices only for rows whose lists were too short.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mep_cli.jax import derivatives
from mep_cli.jax.linear.lists import columns_of
from mep_cli.jax.stored import stored, stored_if_half
from mep_cli.kernels.candidates import LISTED, threshold, tile_rows
from mep_cli.kernels.masks import masks_of
from mep_cli.kernels.signature import Kernel, Request, Rows
from mep_cli.rules.rows import Norm, Status

T = TypeVar("T")


class HiddenRows(NamedTuple):
    """All have the same leading axes."""

    hidden: jax.Array
    labels: jax.Array
    margin: jax.Array


class Layer(NamedTuple):
    weight: jax.Array
    bias: jax.Array | None

    def logits(self, hidden: jax.Array) -> jax.Array:
        products = jax.lax.dot_general(hidden, self.weight, (((1,), (1,)), ((), ())))
        return stored(products if self.bias is None else stored_if_half(products) + self.bias)


class GradientLists(NamedTuple):
    """Each row's gradient, unless it is crowded. Then these hold nothing, and its length is 0."""

    columns: jax.Array
    slopes: jax.Array  # In the logits of those columns; 0 after the length.
    length: jax.Array
    in_margin: jax.Array
    is_crowded: jax.Array


@dataclass(frozen=True)
class _Tiling:
    """Turns arrays of (*leading, width) into ones of (tiles, rows, width), and back."""

    leading: tuple[int, ...]
    rows: int

    @classmethod
    def of(cls, batch: HiddenRows, head: Layer) -> "_Tiling":
        leading, is_cpu = batch.hidden.shape[:-1], jax.default_backend() == "cpu"
        itemsize = batch.margin.dtype.itemsize
        return cls(leading, tile_rows(math.prod(leading), len(head.weight), itemsize, is_cpu))

    def cut(self, arrays: T) -> T:
        def cut(array: jax.Array) -> jax.Array:
            flat = array.reshape(math.prod(self.leading), array.shape[-1])
            # Copies of the last row fill the last tile. Nothing is kept of them.
            flat = jnp.pad(flat, ((0, -len(flat) % self.rows), (0, 0)), "edge")
            return flat.reshape(len(flat) // self.rows, self.rows, array.shape[-1])

        return jax.tree.map(cut, arrays)

    def is_real(self, tiles: int) -> jax.Array:
        return jnp.arange(tiles * self.rows).reshape(tiles, self.rows, 1) < math.prod(self.leading)

    def join(self, arrays: T) -> T:
        def join(array: jax.Array) -> jax.Array:
            tiles, rows, width = array.shape
            flat = array.reshape(tiles * rows, width)[: math.prod(self.leading)]
            return flat.reshape(*self.leading, width)

        return jax.tree.map(join, arrays)


@dataclass(frozen=True)
class Passes:
    norm: Norm
    kernel: Kernel

    def _slopes(self, rows: Rows, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The gradients of each row's loss times its weight, in its scores and in its margin."""

        def losses(scores: jax.Array, margin: jax.Array) -> jax.Array:
            changed = rows._replace(scores=scores, margin=margin)
            return derivatives.solve(changed, Request(self.norm, losses=True), self.kernel).loss

        return jax.vjp(losses, rows.scores, rows.margin)[1](weights)

    def _forward_tile(self, head: Layer, tile: HiddenRows) -> tuple[jax.Array, GradientLists]:
        rows = Rows(head.logits(tile.hidden), tile.labels, None, tile.margin)
        solution = self.kernel(rows, Request(self.norm, levels=True, losses=True))
        is_high = rows.scores >= threshold(solution, tile.margin)
        flags = (solution.status == np.uint8(Status.MOVED)) & (is_high | masks_of(rows)[0])
        room = min(LISTED, len(head.weight))
        columns, count = columns_of(flags, room)
        is_crowded = (count > room) | (solution.status == np.uint8(Status.INVALID))
        count = jnp.where(is_crowded, 0, count)

        listed = Rows(
            scores=jnp.take_along_axis(rows.scores, columns, axis=1),
            marks=(columns[:, :, None] == tile.labels[:, None, :]).any(axis=-1),
            where=jnp.arange(room) < count,
            margin=jnp.where(is_crowded, 0, tile.margin),
        )
        slopes, in_margin = self._slopes(listed, jnp.ones_like(solution.loss))
        slopes = slopes.astype(tile.margin.dtype)
        return solution.loss, GradientLists(columns, slopes, count, in_margin, is_crowded)

    def forward(
        self, batch: HiddenRows, head: Layer
    ) -> tuple[tuple[jax.Array, GradientLists], None]:
        """Each row's loss and its list. Nothing is summed over the rows."""
        tiling = _Tiling.of(batch, head)
        return tiling.join(jax.lax.map(partial(self._forward_tile, head), tiling.cut(batch))), None

    def _backward_tile(
        self,
        head: Layer,
        total: Layer,
        tile: tuple[HiddenRows, GradientLists, jax.Array, jax.Array],
    ) -> tuple[Layer, tuple[jax.Array, jax.Array]]:
        """Adds the tile's part to the `total` gradient of the head."""
        (hidden, labels, margin), lists, weights, is_real = tile
        precision, is_crowded = margin.dtype, lists.is_crowded & is_real
        slopes = jnp.where(is_real, lists.slopes * weights, 0)

        def add_listed(place: jax.Array, state: Any) -> Any:
            (in_weight, in_bias), in_hidden, in_margin = state
            is_listed = (place < lists.length) & is_real
            slope, column = slopes[:, place, None], lists.columns[:, place]
            in_hidden += jnp.where(is_listed, slope * head.weight[column], 0)
            column = jnp.where(is_listed[:, 0], column, len(in_weight))
            in_weight = in_weight.at[column].add(slope * hidden, mode="drop")
            if in_bias is not None:
                in_bias = in_bias.at[column].add(slope[:, 0], mode="drop")
            return Layer(in_weight, in_bias), in_hidden, in_margin

        def add_crowded(turn: jax.Array, state: Any) -> Any:
            (in_weight, in_bias), in_hidden, in_margin = state
            # XLA would lift out of the loop, and so always do, what does not depend on the turn.
            is_due = is_crowded & (turn == 0)
            logits = head.logits(jnp.where(turn == 0, hidden, 0))
            rows = Rows(logits, jnp.where(is_due, labels, -1), None, jnp.where(is_due, margin, 0))
            dense, of_margin = self._slopes(rows, jnp.where(is_due, weights, 0))
            in_hidden += jnp.matmul(dense, head.weight, preferred_element_type=precision)
            in_weight += jnp.matmul(dense.T, hidden, preferred_element_type=precision)
            if in_bias is not None:
                in_bias += dense.sum(axis=0, dtype=precision)
            return Layer(in_weight, in_bias), in_hidden, in_margin + of_margin

        state = total, jnp.zeros_like(hidden, precision), lists.in_margin * weights
        state = jax.lax.fori_loop(0, lists.length.max(), add_listed, state)
        # A loop that runs once or never updates its state in place, where `cond` would copy it.
        state = jax.lax.fori_loop(0, is_crowded.any().astype(np.int32), add_crowded, state)
        return state[0], (state[1].astype(hidden.dtype), state[2])

    def backward(
        self, by_row: tuple[HiddenRows, GradientLists, jax.Array], head: Layer
    ) -> tuple[tuple[jax.Array, jax.Array], Layer]:
        """`by_row` ends with the rows' weights. Gives the gradients in the hidden states and the
        margins; and that in the head, in the working precision."""
        batch = by_row[0]
        tiling, total = _Tiling.of(batch, head), partial(jnp.zeros_like, dtype=batch.margin.dtype)
        tiles = tiling.cut(by_row)
        in_head, in_rows = jax.lax.scan(
            partial(self._backward_tile, head),
            jax.tree.map(total, head),
            (*tiles, tiling.is_real(len(tiles[-1]))),
        )
        return tiling.join(in_rows), in_head
