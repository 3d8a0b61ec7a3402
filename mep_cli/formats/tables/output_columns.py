"""Which columns an output table has."""

from dataclasses import dataclass

from mep_cli.formats.interface import Layout
from mep_cli.formats.tables.table import Columns, Table
from mep_cli.rules.errors import MepError


@dataclass(frozen=True)
class Slot:
    """An output column: a carried one, one class of the results, or all of them as a list."""

    name: str
    origin: int | None = None  # The input column that it carries or replaces.
    carried: bool = False
    position: int | None = None  # The class.


def output_columns(layout: Layout) -> tuple[Table | None, list[Slot]]:
    """The table whose columns are carried, if any, and the output's columns in order."""
    scores = layout.scores
    if not isinstance(scores, Columns):
        return None, [Slot(layout.added_name or "target")]
    table = scores.file
    slots = [Slot(name, column, carried=True) for column, name in enumerate(table.names)]
    first, *others = scores.columns
    if layout.added_name is None and others and layout.like_scores:
        for position, column in enumerate(scores.columns):
            slots[column] = Slot(table.names[column], column, position=position)
        return table, slots
    if layout.added_name is None and not others:
        slots[first] = Slot(table.names[first], first)
        return table, slots
    added = Slot(layout.added_name or "target")
    if layout.added_name is None:
        replaced = set(scores.columns)
        slots = [slot for slot in slots if slot.origin not in replaced]
    if any(slot.name == added.name for slot in slots):
        raise MepError(
            f"{table.name}: already has a column {added.name!r}. Give the results a new name."
        )
    return table, [*slots, added]
