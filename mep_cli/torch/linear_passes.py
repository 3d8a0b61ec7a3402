"""The forward and the backward pass of a linear head, whose logits exist a tile at a time.

The forward pass lists the entries of each row that have a gradient. So the backward pass gathers
and scatters rows of the weight, and multiplies matrices only for rows whose lists were too short.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mep_cli.kernels.candidates import LISTED, threshold, tile_rows
from mep_cli.kernels.signature import Rows, Solution
from mep_cli.rules.rows import Norm
from mep_cli.torch import kernels
from mep_cli.torch.rows import label_places

_SEGMENT = 32
# Numbers of the weight at a time: to multiply, and to gather.
_BLOCK, _GATHERED = 2**19, 2**20


class Operands(NamedTuple):
    hidden: Tensor  # (rows, width)
    weight: Tensor
    bias: Tensor | None
    labels: Tensor  # (rows, labels)
    margin: Tensor  # (rows, 1)


class ShortGradients(NamedTuple):
    """Each row's gradient, unless it is crowded."""

    columns: Tensor
    slopes: Tensor  # In the logits of those columns; 0 in the places that are left over.
    is_crowded: Tensor


def empty_lists(inputs: Operands) -> ShortGradients:
    rows, margin = inputs.hidden.shape[0], inputs.margin
    return ShortGradients(
        margin.new_zeros((rows, LISTED), dtype=torch.int32),
        margin.new_zeros((rows, LISTED)),
        margin.new_zeros(rows, dtype=torch.bool),
    )


def _products(hidden: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """On a CPU a block of classes at a time, which stays in the cache and is much faster."""
    step = max(_SEGMENT, _BLOCK // max(1, weight.shape[1])) if hidden.is_cpu else len(weight)
    for classes, columns in zip(weight.split(step), out.split(step, dim=1), strict=True):
        torch.mm(hidden, classes.T, out=columns)
    return out


def _tiles(inputs: Operands, wanted: Tensor | None = None) -> Iterator[tuple[slice, Rows]]:
    """Those that have a `wanted` row. Each tile's logits overwrite the last one's."""
    hidden, weight, bias, labels, margin = inputs
    if not len(hidden):
        return
    step = tile_rows(len(hidden), len(weight), margin.element_size(), hidden.is_cpu)
    room = hidden.new_empty((step, len(weight)))
    for start in range(0, len(hidden), step):
        part = slice(start, start + step)
        if wanted is None or wanted[part].any():
            logits = _products(hidden[part], weight, room[: len(hidden[part])])
            if bias is not None:
                logits = logits.add_(bias) if bias.dtype == logits.dtype else logits + bias
            yield part, Rows(logits, labels[part], None, margin[part])


def _at_least(values: Tensor, least: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and the columns of those entries, by row; and the rows that have too many.

    Only the segments whose maxima reach that far are looked into.
    """
    n = values.shape[1]
    width = n // _SEGMENT  # Segment s has the columns s, s + width and so on. A few are left over.
    strips, rest = values[:, : width * _SEGMENT].unflatten(1, (_SEGMENT, width)), width * _SEGMENT
    reach = strips.amax(dim=1) >= least
    is_crowded = reach.sum(dim=1) > LISTED
    rows, segments = (reach & ~is_crowded[:, None]).nonzero(as_tuple=True)
    which, strip = (strips[rows, :, segments] >= least[rows]).nonzero(as_tuple=True)
    last_rows, last_columns = (values[:, rest:] >= least).nonzero(as_tuple=True)
    rows, order = torch.cat([rows[which], last_rows]).sort(stable=True)
    columns = torch.cat([strip * width + segments[which], rest + last_columns])[order]
    is_crowded |= torch.bincount(rows, minlength=len(values)) > LISTED
    kept = ~is_crowded[rows]
    return rows[kept], columns[kept], is_crowded


def _listed(rows: Rows, solution: Solution) -> tuple[Tensor, Rows, Tensor]:
    """The columns of the entries that may have a gradient; those entries; and the crowded rows."""
    logits, (labelled, _) = rows.scores, label_places(rows)
    least = threshold(solution, rows.margin)
    own = logits.gather(1, labelled)
    logits.scatter_(1, labelled, torch.inf)  # So that the positives are listed too.
    row, column, is_crowded = _at_least(logits, least.masked_fill(least == torch.inf, torch.nan))
    logits.scatter_(1, labelled, own)

    place = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    columns = column.new_zeros((len(logits), LISTED)).index_put_((row, place), column)
    is_listed = torch.zeros_like(columns, dtype=torch.bool)
    is_listed[row, place] = True
    is_positive = (columns[:, :, None] == rows.marks[:, None, :]).any(dim=-1)
    listed = Rows(logits.gather(1, columns), is_positive, is_listed, rows.margin)
    return columns, listed, is_crowded | solution.floor[:, 0].isnan()


def forward(inputs: Operands, norm: Norm, kernel: str) -> tuple[Tensor, ShortGradients]:
    found, lists = inputs.margin.new_empty(len(inputs.hidden)), empty_lists(inputs)
    for part, rows in _tiles(inputs):
        levels, losses = kernels.levels_and_losses(rows, norm, kernel)
        found[part] = losses[:, 0]
        solution = Solution.unpack(None, None, levels, losses)
        lists.columns[part], listed, lists.is_crowded[part] = _listed(rows, solution)
        ones = rows.margin.new_ones((1, 1))
        lists.slopes[part] = kernels.loss_gradient(listed, levels, losses, ones, norm, kernel)
    return found, lists


def backward(
    inputs: Operands,
    lists: ShortGradients,
    weights: Tensor,
    norm: Norm,
    kernel: str,
    wants_weight: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients in the hidden states, the weight, the bias and the margins, of each row's loss
    times its weight. That in the weight has no rows unless it is wanted."""
    hidden, weight, _, _, margin = inputs
    in_hidden, in_bias = margin.new_zeros(hidden.shape), margin.new_zeros(len(weight))
    in_weight = margin.new_zeros(weight.shape if wants_weight else (0, weight.shape[1]))
    in_margin = lists.slopes.clamp(min=0).sum(dim=1, keepdim=True) * weights

    listed = lists.slopes.nonzero()
    for entries in listed.split(max(1, _GATHERED // max(1, hidden.shape[1]))):
        row, place = entries.unbind(dim=1)
        column, slope = lists.columns[row, place].long(), lists.slopes[row, place] * weights[row, 0]
        in_hidden.index_add_(0, row, slope[:, None] * weight.index_select(0, column))
        in_bias.index_add_(0, column, slope)
        if wants_weight:
            in_weight.index_add_(0, column, slope[:, None] * hidden.index_select(0, row))

    for part, rows in _tiles(inputs, lists.is_crowded):
        rows = rows._replace(marks=rows.marks.masked_fill(~lists.is_crowded[part, None], -1))
        state = kernels.levels_and_losses(rows, norm, kernel)
        dense = kernels.loss_gradient(rows, *state, margin.new_ones((1, 1)), norm, kernel)
        # The slopes sum to 0, and the negatives' are those above it.
        in_margin[part] += dense.norm(1, dim=1, keepdim=True) / 2 * weights[part]
        in_bias += dense.mul_(weights[part]).sum(dim=0)
        dense = dense.to(weight.dtype)
        in_hidden[part] += dense @ weight
        if wants_weight and in_weight.dtype == dense.dtype:
            in_weight.addmm_(dense.T, hidden[part])
        elif wants_weight:
            in_weight += dense.T @ hidden[part]
    return in_hidden, in_weight, in_bias, in_margin
