"""The side inputs: the arrays that a command reads beside its first argument.

A line here gives an input its option, and has it opened, paired with shards, checked against the
scores, read in step with them and cut into matrices. `--help` reads this, so it imports no NumPy.
"""

from dataclasses import dataclass
from typing import Literal

from mep_cli.formats.contents import Content

# What an input has a value for. "label" is one a row, or several along one more axis.
Extent = Literal["entry", "row", "label", "column"]


@dataclass(frozen=True)
class SideInput:
    name: str
    content: Content  # Its dtype, and how text is parsed.
    extent: Extent  # Its shape.
    help: str
    names_positives: bool = False
    needs: str | None = None  # The input without which it means nothing.
    only_for: str | None = None  # The one command that takes it, unless all do.

    @property
    def may_be_common(self) -> bool:
        """Whether it may be one row of values that serves all rows, and all shards."""
        return self.content == "mask" or self.extent == "column"


_ALL = (
    SideInput(
        "mask",
        content="mask",
        extent="entry",
        names_positives=True,
        help="1 for the positives, 0 for the negatives. A SRC is written like SCORES; :NAME is in "
        "the same file.",
    ),
    SideInput(
        "labels",
        content="labels",
        extent="label",
        names_positives=True,
        help="Class ids of the positives, from 0. An id below 0 is no label.",
    ),
    SideInput(
        "groups",
        content="groups",
        extent="row",
        names_positives=True,
        help="An id for each row of a square similarity matrix. Equal ids are positives; the "
        "diagonal is ignored.",
    ),
    SideInput(
        "column_groups",
        content="groups",
        extent="column",
        needs="groups",
        help="With --groups: an id for each column, of queries by gallery.",
    ),
    SideInput(
        "where",
        content="mask",
        extent="entry",
        help="1 where an entry takes part, 0 where it is ignored.",
    ),
    SideInput(
        "scores",
        content="scores",
        extent="entry",
        only_for="verify",
        help="Also prove that each row is the nearest to these scores.",
    ),
)
SIDE_INPUTS = {side.name: side for side in _ALL}
