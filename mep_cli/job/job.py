"""A job: the inputs that a command was given, and what was said of how to read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from mep_cli.rules.frozen import frozen
from mep_cli.rules.hints import Hints, LabelsAre, OwnId
from mep_cli.rules.qrels import Qrels
from mep_cli.rules.spelling import FLAGS, Spelling

Command = Literal["project", "verify", "stats", "fit", "predict", "repair", "tune"]
LEARNERS: tuple[Command, ...] = ("fit", "repair", "tune")


@dataclass(frozen=True)
class Source:
    """Where an input is said to be: FILE or FILE:NAME. "-" is standard input."""

    path: str
    name: str | None = None
    is_beside: bool = field(default=False, compare=False)  # Whether it was typed as :NAME.

    @property
    def typed(self) -> str:
        return f"{self.path}:{self.name}" if self.name else self.path


# The ways to name the positives. Their fields have the names of their options.


@frozen
class FromMask:
    mask: Source


@frozen
class FromLabels:
    labels: Source
    labels_are: LabelsAre | None = None
    label_scores: Source | None = None


@frozen
class FromGroups:
    groups: Source
    column_groups: Source | None = None


@frozen
class FromQrels:
    qrels: Source | Qrels
    query_ids: Source | None = None
    min_grade: int = 1
    own_id: OwnId | None = None


@frozen
class FromColumns:
    positive_columns: str
    labels_are: LabelsAre | None = None


@frozen
class FromTop:
    top: int


Positives = FromMask | FromLabels | FromGroups | FromQrels | FromColumns | FromTop


@frozen
class Layout:
    """How the scores differ from plain rows. Each field has its view."""

    by: Source | None = None
    axis: int | None = None
    shift: int | None = None
    lower_is_better: bool = False
    log_probs: bool = False

    @property
    def sign(self) -> int:
        """What a score is multiplied with, so that higher is better."""
        return -1 if self.lower_is_better else 1


@frozen
class Job:
    command: Command
    first: Source  # The scores or the embeddings; for `verify`, the results.
    positives: Positives | None  # Embeddings that are answered, kept or rewritten have none.
    layout: Layout = field(default_factory=Layout)
    others: Mapping[str, Source] = field(default_factory=dict)  # By their options, as `where`.
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # Those given in Python.
    no_bias: bool = False
    scale: float | None = None
    ignore_label: tuple[int | str, ...] = ()  # Beside -1 and -100.
    hints: Hints = field(default_factory=Hints)
    shares_hints: bool = False  # Whether they may be meant for the inputs of another job.
    is_run: bool = False  # Whether its columns were named as those of a TREC run.
    spelling: Spelling = FLAGS

    def _parts(self) -> dict[str, object]:
        return {**(vars(self.positives) if self.positives else {}), **vars(self.layout)}

    @cached_property
    def sources(self) -> dict[str, Source]:
        """By their uses."""
        parts = {use: part for use, part in self._parts().items() if isinstance(part, Source)}
        return {"first": self.first, **parts, **self.others}

    @cached_property
    def settings(self) -> dict[str, object]:
        """All else that was said and that may change a result, by the names of the options."""
        said = self._parts() | {"ignore_label": self.ignore_label or None, "scale": self.scale}
        said = {k: v for k, v in said.items() if (k, v) != ("min_grade", 1)}
        unsaid = (Source, Qrels, type(None))
        return {k: v for k, v in said.items() if not isinstance(v, unsaid) and v is not False}

    @property
    def labels_are(self) -> LabelsAre | None:
        positives = self.positives
        return positives.labels_are if isinstance(positives, FromLabels | FromColumns) else None

    def has(self, option: str) -> bool:
        return option in self.sources or option in self.arrays or option in self.settings
