"""The options as they are typed, in groups. They load nothing slow, since `--help` needs them.

The command line and `project_batch` both fill these in, and `parse.py` makes a `Job` of them.
"""

from dataclasses import fields
from typing import TYPE_CHECKING, Literal

from mep_cli.rules.frozen import frozen
from mep_cli.rules.hints import LabelsAre, OwnId
from mep_cli.rules.rows import Norm

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

DtypeName = Literal["float16", "bfloat16", "float32", "float64"]
MoveName = Literal["both", "positives", "negatives"]
OnInvalid = Literal["error", "keep"]
FormatName = Literal[
    "npy", "npz", "safetensors", "parquet", "arrow", "feather", "csv", "tsv", "txt", "jsonl"
]
# The last is the native kernel through its C entry point, on the CPU.
EngineName = Literal["auto", "native", "portable", "direct"]


def given(options: "DataclassInstance") -> set[str]:
    """The names of those that differ from their defaults."""
    return {each.name for each in fields(options) if getattr(options, each.name) != each.default}


@frozen
class NamingOptions:
    """One of the first six names the positives. The others each belong to some of those."""

    mask: str | None = None
    labels: str | None = None
    groups: str | None = None
    qrels: str | None = None
    positive_columns: str | None = None
    top: int | None = None

    labels_are: LabelsAre | None = None
    ignore_label: list[str] | None = None
    label_scores: str | None = None
    column_groups: str | None = None
    query_ids: str | None = None
    min_grade: int = 1
    own_id: OwnId | None = None


@frozen
class RowOptions:
    where: str | None = None
    ids: str | None = None
    row_margins: str | None = None
    by: str | None = None
    axis: int | None = None
    shift: int | None = None
    lower_is_better: bool = False
    log_probs: bool = False


@frozen
class HeadOptions:
    dot: str | None = None
    cosine: str | None = None
    bias: str | None = None
    no_bias: bool = False
    scale: float | None = None
    class_ids: str | None = None


@frozen
class ComparedOptions:
    """What `verify` and `stats` hold their first argument against."""

    scores: str | None = None
    against: str | None = None
    against_ids: str | None = None
    against_dot: str | None = None
    against_bias: str | None = None


@frozen
class ProjectionOptions:
    margin: float | None = None
    norm: Norm = "l2"
    move: MoveName = "both"
    bounds: tuple[float, float] | None = None
    dtype: DtypeName | None = None
    levels: bool = False
    sparse: int | None = None
    negatives: int | None = None
    on_invalid: OnInvalid = "error"


@frozen
class ClaimOptions:
    """Those of a projection, for `verify`. None leaves one to the metadata of the results."""

    margin: float | None = None
    norm: Norm | None = None
    move: MoveName | None = None
    bounds: tuple[float, float] | None = None
    dtype: DtypeName | None = None
    levels: bool | None = None
    sparse: int | None = None
    negatives: int | None = None
    on_invalid: OnInvalid = "error"


@frozen
class ExampleOptions:
    """More inputs of `fit` and `tune`, with a value for each row."""

    weights: str | None = None
    split_by: str | None = None


@frozen
class FitOptions:
    tags: bool = False
    rows: str | None = None
    penalty: float | None = None
    margin: float = 1.0
    balanced: bool = False
    tolerance: float = 0.01
    seed: int = 0


@frozen
class AnswerOptions:
    top: int | None = None
    accuracy: float | None = None
    unknown: float | None = None


@frozen
class RepairOptions:
    margin: float
    keep: str | None = None
    give_way: float | None = None


@frozen
class TuneOptions:
    strength: int | None = None
    moved_only: bool = False
    seed: int = 0


@frozen
class StatsOptions:
    margin: list[float] | None = None
    move: MoveName | None = None
    bounds: tuple[float, float] | None = None
    rows: str | None = None
    classes: str | None = None
    plot: str | None = None


@frozen
class OutputOptions:
    output: str | None = None
    to: FormatName | None = None
    resume: bool = False
    shard: str | None = None
    scheduler: str | None = None


@frozen
class RunOptions:
    """None of them changes a projection."""

    device: str = "auto"
    kernel: EngineName = "auto"
    chunk_rows: int | None = None
