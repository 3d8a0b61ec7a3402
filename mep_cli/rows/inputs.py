"""What the rows' stages know of their inputs, all of which was decided beforehand."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from mep_cli.files.roles import Role
from mep_cli.products.matrix import ClassMatrix
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rules.frozen import frozen
from mep_cli.rules.hints import Integers
from mep_cli.rules.marks import Terms
from mep_cli.rules.spelling import Spelling

# What an input has a value for. "label" is one for each row, or several along one more axis, and
# "pair" is a row's floor and ceiling. A "key" says which row a line is of.
Extent = Literal["entry", "row", "label", "pair", "key", "column", "class"]


class Use(NamedTuple):
    role: Role
    extent: Extent

    @property
    def is_read_whole(self) -> bool:
        """Or else in step with the scores."""
        return self.extent in ("column", "class")


# An input that is read in step arrives in the field of each `Chunk` that has the name of its use.
USES = {
    "first": Use("scores", "entry"),  # The scores or the embeddings.
    "mask": Use("mask", "entry"),
    "labels": Use("labels", "label"),
    "groups": Use("keys", "row"),
    "where": Use("mask", "entry"),
    "ids": Use("ids", "entry"),
    "label_scores": Use("numbers", "label"),
    "row_margins": Use("numbers", "row"),
    "weights": Use("numbers", "row"),
    "split_by": Use("keys", "row"),
    "against": Use("scores", "entry"),
    "against_ids": Use("ids", "entry"),
    # `verify` finds these in the file that it checks, and its scores then come first.
    "targets": Use("scores", "entry"),
    "target_ids": Use("ids", "entry"),
    "levels": Use("numbers", "pair"),
    "sparse_targets": Use("numbers", "label"),
    "sparse_ids": Use("ids", "label"),
    "positive_counts": Use("numbers", "row"),
    "scores": Use("scores", "entry"),
    "by": Use("keys", "key"),
    "qrels": Use("qrels", "class"),
    "query_ids": Use("keys", "row"),
    "column_groups": Use("keys", "column"),
    "all_groups": Use("keys", "class"),  # The rows' own, if they are the classes too.
    "dot": Use("scores", "class"),
    "cosine": Use("scores", "class"),
    "bias": Use("numbers", "class"),
    "against_dot": Use("scores", "class"),
    "against_bias": Use("numbers", "class"),
    "class_ids": Use("ids", "class"),
}


class Input(NamedTuple):
    name: str  # For messages.
    stored: np.dtype
    extent: Extent
    floats: np.dtype | None  # What it is read as, if it has scores.


@frozen
class Inputs:
    by_use: Mapping[str, Input]
    common: Mapping[str, np.ndarray]  # The masks that are one row for all.
    width: int | None  # Of every row, if that is known.
    dtype: np.dtype  # Of the scores.
    matrix: ClassMatrix | None  # If the first input has embeddings.
    against: ClassMatrix | None
    class_ids: ClassIds | None
    integers: Integers | None
    ignored: tuple[int | str, ...]
    spelling: Spelling

    @property
    def name(self) -> str:
        return self.by_use["first"].name

    def terms(self, use: str) -> Terms:
        return Terms(self.by_use[use].name, self.spelling)

    @property
    def by_entry(self) -> set[str]:
        """The other inputs that have a value for each entry."""
        return {use for use, each in self.by_use.items() if each.extent == "entry"} - {"first"}
