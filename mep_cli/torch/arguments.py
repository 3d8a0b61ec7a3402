"""Checks the arguments of the PyTorch loss, and lays them out as matrices."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mep_cli.rules import marks
from mep_cli.rules.dtypes import FLOAT32, FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import check_margin_shape, enforced_margin
from mep_cli.rules.marks import Terms
from mep_cli.rules.rows import check_count
from mep_cli.rules.top import top_mask


@dataclass(frozen=True)
class Rows:
    leading: tuple[int, ...]
    scores: Tensor  # (rows, n)
    positives: Tensor  # (rows, at least 1): distinct columns that take part, or -1.
    where: Tensor | None  # (rows, n)
    margin: Tensor  # (rows, 1), in the dtype of the loss.


def _numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def _mask(name: str, value: Any, scores: Tensor, dim: int) -> Tensor:
    mask, terms = torch.as_tensor(value, device=scores.device), Terms(name)
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        marks.as_mask(_numpy(mask), terms, marks.place_in(mask.shape))
    if mask.ndim == scores.ndim:
        mask = mask.movedim(dim, -1)
    if name == "where" and marks.is_one_value_a_row(tuple(mask.shape), tuple(scores.shape)):
        mask = mask.reshape(*scores.shape[:-1], 1)
    elif marks.is_one_row_for_all(tuple(mask.shape), tuple(scores.shape), terms):
        mask = mask.reshape(-1)
    return mask.bool().expand(scores.shape).reshape(scores.shape[:-1].numel(), scores.shape[-1])


def _columns_of(mask: Tensor) -> Tensor:
    rows, columns = mask.nonzero(as_tuple=True)
    places = torch.arange(len(rows), device=mask.device) - torch.searchsorted(
        rows.contiguous(), rows.contiguous()
    )
    ids = columns.new_full((len(mask), int(places.max()) + 1 if len(rows) else 1), -1)
    ids[rows, places] = columns
    return ids


def _own_top(scores: Tensor, where: Tensor | None, k: int) -> Tensor:
    ranks = scores if scores.dtype == torch.float64 else scores.float()
    ranks = ranks.masked_fill(ranks.abs() < torch.finfo(ranks.dtype).tiny, 0)
    ranks = ranks.masked_fill(ranks.isnan(), torch.inf)
    if where is not None:
        ranks = ranks.masked_fill(~where, -torch.inf)
    k = min(k, ranks.shape[1])
    return top_mask(ranks, True if where is None else where, ranks.topk(k).values[:, -1:], k)


def _labels(value: Any, scores: Tensor, ignore_index: int) -> Tensor:
    labels, terms, n = (
        torch.as_tensor(value, device=scores.device),
        Terms("labels"),
        scores.shape[-1],
    )
    several = marks.has_label_axis(tuple(labels.shape), tuple(scores.shape), terms)
    is_integer = labels.dtype != torch.bool and not labels.is_floating_point()
    if labels.dtype != torch.bool:
        labels = labels.long() if is_integer else labels
        labels = labels.masked_fill(labels == ignore_index, -1)
    if not is_integer or (labels >= n).any():
        ids = marks.as_labels(_numpy(labels), n, terms, marks.place_in(labels.shape))
        labels = torch.as_tensor(ids, device=scores.device).long()
    labels = labels.reshape(scores.shape[:-1].numel(), labels.shape[-1] if several else 1)
    if labels.shape[1] == 1:
        return labels.clamp(min=-1)
    labels = torch.nn.functional.pad(labels.clamp(min=-1).sort(dim=1).values, (1, 0), value=-1)
    return labels.masked_fill(labels == labels.roll(1, dims=1), -1)


def _margin(value: Any, scores: Tensor) -> Tensor:
    precision = FLOAT64 if scores.dtype == torch.float64 else FLOAT32
    asked = _numpy(value) if isinstance(value, Tensor) else np.asarray(value)
    check_margin_shape(asked.shape, tuple(scores.shape))
    margin = torch.as_tensor(enforced_margin(asked, precision), device=scores.device)
    if isinstance(value, Tensor) and value.is_floating_point():
        margin = margin + (value - value.detach()).to(margin)
    return margin.expand(scores.shape[:-1]).reshape(-1, 1)


def as_rows(
    scores: Tensor,
    margin: Any,
    dim: int,
    *,
    mask: Any,
    labels: Any,
    top: int | None,
    where: Any,
    ignore_index: int,
) -> Rows:
    marks.check_one_of(mask=mask, labels=labels, top=top)
    if not isinstance(scores, Tensor) or scores.dtype == torch.bool or scores.is_complex():
        raise MepError("scores: give a tensor of real numbers")
    if not -scores.ndim <= dim < scores.ndim or not scores.shape[dim]:
        raise MepError(f"dim={dim} has no classes in scores of shape {tuple(scores.shape)}")
    if not scores.is_floating_point():
        scores = scores.float() if scores.element_size() <= 2 else scores.double()
    scores = scores.movedim(dim, -1)
    live = None if where is None else _mask("where", where, scores, dim)
    matrix = scores.reshape(scores.shape[:-1].numel(), scores.shape[-1])
    if top is not None:
        positives = _columns_of(_own_top(matrix.detach(), live, check_count(top, "top", least=1)))
    elif mask is None:
        positives = _labels(labels, scores, ignore_index)
    else:
        positives = _columns_of(_mask("mask", mask, scores, dim))
    if live is not None:
        positives = positives.masked_fill(~live.gather(1, positives.clamp(min=0)), -1)
    return Rows(tuple(scores.shape[:-1]), matrix, positives, live, _margin(margin, scores))
