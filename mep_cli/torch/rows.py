"""What all of this package needs to know of a kernel's `Rows`, when those are tensors."""

import torch
from torch import Tensor

from mep_cli.kernels.signature import Rows


def precision_of(scores: Tensor) -> torch.dtype:
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def new_for_rows(scores: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with `width` values for each row, by default in the working precision."""
    return scores.new_empty((*scores.shape[:-1], width), dtype=dtype or precision_of(scores))


def label_places(rows: Rows) -> tuple[Tensor, Tensor]:
    """For labels: the column of each, and whether it names an entry that takes part.

    One that does not gets the column of its row's first that does, so that all can be scattered.
    """
    n = rows.scores.shape[-1]
    labels = rows.marks.expand(*rows.scores.shape[:-1], -1)
    columns, counts = labels.clamp(0, n - 1).long(), (labels >= 0) & (labels < n)
    if rows.where is not None:
        counts = counts & rows.where.expand(rows.scores.shape).gather(-1, columns)
    first = columns.gather(-1, counts.byte().argmax(dim=-1, keepdim=True))
    return torch.where(counts, columns, first), counts


def distinct_labels(rows: Rows) -> tuple[Tensor, Tensor]:
    """As `label_places`, but a label that is repeated counts once."""
    labels = rows.marks.sort(dim=-1).values
    before = torch.nn.functional.pad(labels[..., :-1], (1, 0), value=-1)
    return label_places(
        Rows(rows.scores, labels.masked_fill(labels == before, -1), rows.where, rows.margin)
    )


def masks_of(rows: Rows) -> tuple[Tensor, Tensor]:
    """The masks of the positives and of the negatives, in the scores' shape."""
    marked, n = rows.marks, rows.scores.shape[-1]
    if marked.dtype != torch.bool:
        columns = marked.masked_fill(marked < 0, n).long()  # One more column takes the padding.
        room = columns.new_zeros((*columns.shape[:-1], n + 1), dtype=torch.bool)
        # With a plain True or 1, either torch.jit.trace or PyTorch 2.11's compiler fails.
        trues = torch.ones_like(columns, dtype=torch.bool)
        marked = room.scatter(-1, columns.clamp(max=n), trues)[..., :n]
    marked = marked.expand(rows.scores.shape)
    return (marked, ~marked) if rows.where is None else (marked & rows.where, ~marked & rows.where)
