"""The keywords of `project_batch`, whose values may be anything, as the command's options."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from numbers import Real
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mep_cli.job.job import Job
from mep_cli.job.options import (
    HeadOptions,
    NamingOptions,
    OnInvalid,
    ProjectionOptions,
    RowOptions,
)
from mep_cli.job.parse import InMemory, job_of, operation_of
from mep_cli.rules.dtypes import FLOAT_NAMES
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints, Integers, LabelsAre, OwnId
from mep_cli.rules.limits import MAX_AXES
from mep_cli.rules.movement import Move, Movement
from mep_cli.rules.operation import Operation
from mep_cli.rules.qrels import Qrels
from mep_cli.rules.rows import Norm, check_choice, check_count, check_norm

Group = TypeVar("Group", NamingOptions, RowOptions, HeadOptions, ProjectionOptions, Hints)

_ARRAYS = ("dot", "cosine", "bias", "class_ids")
_COLUMNS = (
    "scores",
    "output",
    "mask",
    "labels",
    "query_ids",
    "where",
    "by",
    "ids",
    "label_scores",
    "row_margins",
)
_SWITCHES = ("levels", "whole", "pair_by_position", "lower_is_better", "log_probs")
_CHOICES = {"labels_are": LabelsAre, "integers": Integers, "own_id": OwnId, "on_invalid": OnInvalid}


@dataclass(frozen=True)
class Keywords:
    scores: str
    _: KW_ONLY
    margin: float | None = None
    mask: str | None = None
    labels: str | None = None
    positive_columns: int | str | Sequence[int | str] | None = None
    top: int | None = None
    qrels: Mapping[Any, Mapping[Any, float]] | None = None
    min_grade: int = 1
    query_ids: str | None = None
    own_id: OwnId | None = None
    where: str | None = None
    by: str | None = None
    ids: str | None = None
    label_scores: str | None = None
    shift: int | None = None
    whole: bool = False
    labels_are: LabelsAre | None = None
    class_ids: ArrayLike | None = None
    ignore_label: int | str | Sequence[int | str] | None = None
    integers: Integers | None = None
    pair_by_position: bool = False
    row_margins: str | None = None
    dot: ArrayLike | None = None
    bias: ArrayLike | None = None
    cosine: ArrayLike | None = None
    scale: float | None = None
    sparse: int | None = None
    negatives: int | None = None
    lower_is_better: bool = False
    log_probs: bool = False
    axis: int | None = None
    norm: Norm = "l2"
    move: Move = "both"
    bounds: tuple[float, float] | None = None
    levels: bool = False
    dtype: DTypeLike | None = None
    output: str | None = None
    on_invalid: Literal["error", "keep"] = "error"

    def _check_types(self) -> None:
        check_norm(self.norm)
        for name, value in vars(self).items():
            if name in _SWITCHES and value not in (True, False):
                raise MepError(f"{name}= must be True or False, not {value!r}")
            if name in _CHOICES and (value is not None or name == "on_invalid"):
                check_choice(name, value, get_args(_CHOICES[name]))
            if (
                name in _COLUMNS
                and not isinstance(value, str)
                and (value is not None or name == "scores")
            ):
                raise _no_column(name, value)

    def parsed(self) -> tuple[Job, Operation]:
        self._check_types()
        said: dict[str, Any] = vars(self) | {name: bool(vars(self)[name]) for name in _SWITCHES}
        said |= {
            name: convert(said[name])
            for name, convert in _CONVERSIONS.items()
            if said[name] is not None
        }

        def group(kind: type[Group], *but_for: str) -> Group:
            names = (each.name for each in fields(kind) if each.name not in but_for)
            return kind(**{name: said[name] for name in names if name in said})

        arrays = {name: _as_array(said[name], name) for name in _ARRAYS if said[name] is not None}
        qrels = None if self.qrels is None else _qrels(self.qrels, self.min_grade)
        groups = group(NamingOptions, "qrels"), group(RowOptions), group(HeadOptions, *_ARRAYS)
        job = job_of(
            "project", self.scores, group(Hints), *groups, in_memory=InMemory(arrays, qrels)
        )
        return job, operation_of(group(ProjectionOptions), job)


def _bounds(bounds: Any) -> tuple[float, float]:
    movement = Movement.of("both", bounds)
    return movement.low, movement.high


def _no_column(name: str, value: object) -> MepError:
    problem = f"{name}= must be the name of a column, not of type {type(value).__name__}."
    if name in ("mask", "labels") and isinstance(value, int):
        problem += " If the positives are in the same place in each row, use positive_columns=."
    return MepError(problem)


def _as_array(value: ArrayLike, name: str) -> np.ndarray:
    if isinstance(value, str):
        raise MepError(f"{name}= takes the array itself, and not the name of a column or a file.")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MepError(
            f"{name}= is no array that NumPy can read ({error}). For a tensor, pass "
            "tensor.detach().float().cpu()."
        ) from None


def _qrels(grades: Any, min_grade: Any) -> Qrels:
    least = check_count(min_grade, "min_grade", least=-(2**63))
    try:
        lines = [(str(q), str(d), float(g)) for q, own in grades.items() for d, g in own.items()]
    except (AttributeError, TypeError, ValueError):
        raise MepError('qrels= takes a dict of dicts of grades, as in {"q1": {"d7": 1}}.') from None
    return Qrels.of("qrels=", lines, least, "min_grade=")


def _ignored(labels: Any) -> list[str]:
    several = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    return [
        x if isinstance(x, str) else str(check_count(x, "ignore_label", -(2**63))) for x in several
    ]


def _scale(scale: object) -> float:
    if not isinstance(scale, Real):
        raise MepError(f"scale= must be a number, not {scale!r}.")
    return float(scale)


def _margin(margin: Any) -> float:
    try:
        return float(margin)
    except (TypeError, ValueError):
        raise MepError(
            f"margin= must be a number, not {margin!r}. A column of them goes to row_margins=."
        ) from None


def _dtype_name(dtype: DTypeLike) -> str:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    check_choice("dtype", name, FLOAT_NAMES)
    return name


def _listed(columns: Any) -> str:
    is_several = isinstance(columns, Iterable) and not isinstance(columns, str)
    return ",".join(map(str, columns)) if is_several else str(columns)


_CONVERSIONS: dict[str, Callable[[Any], object]] = {
    "margin": _margin,
    "positive_columns": _listed,
    "ignore_label": _ignored,
    "bounds": _bounds,
    "dtype": _dtype_name,
    "scale": _scale,
    "top": partial(check_count, name="top", least=1),
    "shift": partial(check_count, name="shift", least=0),
    "sparse": partial(check_count, name="sparse", least=2),
    "negatives": partial(check_count, name="negatives", least=1),
    "axis": partial(check_count, name="axis", least=-MAX_AXES),
}
