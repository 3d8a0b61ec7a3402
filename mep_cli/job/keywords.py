"""The keywords of `project_batch`, whose values may be anything, as the command's options."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mep_cli.job.job import Job
from mep_cli.job.options import (
    DtypeName,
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

T = TypeVar("T")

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
        naming = NamingOptions(
            mask=self.mask,
            labels=self.labels,
            positive_columns=_if_given(self.positive_columns, _listed),
            top=_count(self.top, "top", 1),
            labels_are=self.labels_are,
            ignore_label=_if_given(self.ignore_label, _ignored),
            label_scores=self.label_scores,
            query_ids=self.query_ids,
            min_grade=self.min_grade,
            own_id=self.own_id,
        )
        rows = RowOptions(
            where=self.where,
            ids=self.ids,
            row_margins=self.row_margins,
            by=self.by,
            axis=_count(self.axis, "axis", -MAX_AXES),
            shift=_count(self.shift, "shift", 0),
            lower_is_better=bool(self.lower_is_better),
            log_probs=bool(self.log_probs),
        )
        projection = ProjectionOptions(
            margin=_if_given(self.margin, _margin),
            norm=self.norm,
            move=self.move,
            bounds=_if_given(self.bounds, _bounds),
            dtype=_if_given(self.dtype, _dtype_name),
            levels=bool(self.levels),
            sparse=_count(self.sparse, "sparse", 2),
            on_invalid=self.on_invalid,
        )
        given = {
            "dot": self.dot,
            "cosine": self.cosine,
            "bias": self.bias,
            "class_ids": self.class_ids,
        }
        arrays = {name: _as_array(each, name) for name, each in given.items() if each is not None}
        in_memory = InMemory(
            arrays, _if_given(self.qrels, partial(_qrels, min_grade=self.min_grade))
        )
        hints = Hints(integers=self.integers, pair_by_position=self.pair_by_position)
        head = HeadOptions(scale=_if_given(self.scale, _scale))
        job = job_of("project", self.scores, hints, naming, rows, head, in_memory=in_memory)
        return job, operation_of(projection, job)


def _if_given(value: object, convert: Callable[[Any], T]) -> T | None:
    return None if value is None else convert(value)


def _count(value: object, name: str, least: int) -> int | None:
    return None if value is None else check_count(value, name, least)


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


def _dtype_name(dtype: DTypeLike) -> DtypeName:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    check_choice("dtype", name, FLOAT_NAMES)
    return next(known for known in get_args(DtypeName) if known == name)


def _listed(columns: Any) -> str:
    is_several = isinstance(columns, Iterable) and not isinstance(columns, str)
    return ",".join(map(str, columns)) if is_several else str(columns)
