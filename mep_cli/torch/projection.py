"""The projection, its levels and the gap, for tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any, overload

import numpy as np
from torch import Tensor

from mep_cli.kernels.ids import project_with_ids
from mep_cli.kernels.signature import KernelName, check_kernel
from mep_cli.rules.ids import check_keywords
from mep_cli.rules.movement import Move, Movement
from mep_cli.rules.rows import Norm, check_norm
from mep_cli.torch import derivatives
from mep_cli.torch.arguments import as_ids, as_rows, class_dim, labels_and_scores
from mep_cli.torch.derivatives import Options
from mep_cli.torch.operators import carry, stored


def _options(norm: Norm, movement: Movement, kernel: KernelName) -> Options:
    check_norm(norm)
    check_kernel(kernel)
    return Options(norm, movement.move, movement.low, movement.high, kernel)


# fmt: off
@overload
def project(
    scores: Tensor, mask: Any = None, *, margin: Any, labels: Any = None, top: int | None = None,
    ids: None = None, label_scores: None = None, where: Any = None, norm: Norm = "l2",
    move: Move = "both", bounds: tuple[float, float] | None = None, dim: int | None = None,
    axis: int | None = None, kernel: KernelName = "auto",
) -> Tensor: ...
@overload
def project(
    scores: Tensor, *, margin: Any, labels: Any, ids: Tensor | np.ndarray | Sequence[Any],
    label_scores: Any = None, where: Any = None, norm: Norm = "l2", move: Move = "both",
    bounds: tuple[float, float] | None = None, dim: int | None = None, axis: int | None = None,
    kernel: KernelName = "auto",
) -> tuple[Tensor, Tensor]: ...
# fmt: on
def project(
    scores: Tensor,
    mask: Any = None,
    *,
    margin: Any,
    labels: Any = None,
    top: int | None = None,
    ids: Any = None,
    label_scores: Any = None,
    where: Any = None,
    norm: Norm = "l2",
    move: Move = "both",
    bounds: tuple[float, float] | None = None,
    dim: int | None = None,
    axis: int | None = None,
    kernel: KernelName = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Move each row to the nearest row in which the positives lead by the margin.

    The arguments, the bits and the derivatives are those of `mep_cli.project`. `dim` is the
    dimension of the classes, by default the last, and `axis` is another name for it.

    Example:
        >>> import torch
        >>> project(torch.tensor([2.0, 3.0, 0.0]), labels=0, margin=1.0)
        tensor([3., 2., 0.])
    """
    dim, movement = class_dim(dim, axis), Movement.of(move, bounds)
    options = _options(norm, movement, kernel)
    if ids is None and label_scores is None:
        rows = as_rows(
            scores, margin, dim, mask=mask, labels=labels, top=top, where=where, movement=movement
        )
        targets = derivatives.targets(rows, options)
        return targets if dim == -1 else targets.movedim(-1, dim)

    check_keywords(ids, labels, mask=mask, top=top)
    ids = as_ids(ids, scores, dim)
    rows = as_rows(
        scores, margin, dim, mask=ids >= 0, labels=None, top=None, where=where, movement=movement
    )
    labels, own = labels_and_scores(labels, label_scores, rows.scores, dim)
    solve = partial(derivatives.targets, options=options)
    ids = ids.movedim(dim, -1)
    targets, ids = project_with_ids(solve, stored, carry, rows, ids, labels, own, move)
    return targets.movedim(-1, dim), ids.movedim(-1, dim)


def levels(
    scores: Tensor,
    mask: Any = None,
    *,
    margin: Any,
    labels: Any = None,
    top: int | None = None,
    where: Any = None,
    norm: Norm = "l2",
    move: Move = "both",
    bounds: tuple[float, float] | None = None,
    dim: int | None = None,
    axis: int | None = None,
    kernel: KernelName = "auto",
) -> tuple[Tensor, Tensor]:
    """Each row's floor and ceiling, as `mep_cli.levels` gives them. See `project`.

    Example:
        >>> import torch
        >>> levels(torch.tensor([2.0, 3.0, 0.0]), labels=0, margin=1.0)
        (tensor(3.), tensor(2.))
    """
    dim, movement = class_dim(dim, axis), Movement.of(move, bounds)
    rows = as_rows(
        scores, margin, dim, mask=mask, labels=labels, top=top, where=where, movement=movement
    )
    return derivatives.floor_and_ceiling(rows, _options(norm, movement, kernel))


def gap(
    scores: Tensor,
    mask: Any = None,
    *,
    labels: Any = None,
    top: int | None = None,
    where: Any = None,
    dim: int | None = None,
    axis: int | None = None,
    kernel: KernelName = "auto",
) -> Tensor:
    """Each row's least positive minus its greatest negative, as `mep_cli.gap` gives it.

    Example:
        >>> import torch
        >>> gap(torch.tensor([2.0, 3.0, 0.0]), labels=0)
        tensor(-1.)
    """
    check_kernel(kernel)
    rows = as_rows(scores, 0, class_dim(dim, axis), mask=mask, labels=labels, top=top, where=where)
    return derivatives.gaps(rows, kernel)
