"""Writes JSON Lines."""

from typing import TypeGuard

import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import leaf_values
from mep_cli.formats.interface import Layout, Sink
from mep_cli.formats.tables.output_columns import Filled, Slot
from mep_cli.formats.tables.table import Batch
from mep_cli.formats.text.batch import TextBatch
from mep_cli.formats.text.cells import strings
from mep_cli.formats.text.json_text import key_text
from mep_cli.formats.text.printing import glue, list_cells, put
from mep_cli.formats.text.writer import TextWriter


class JsonLinesWriter(TextWriter):
    carry = "late members"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        is_named = not layout.main.replaces or (self.table and self.table.has_header)
        self._bare = not is_named and len(layout.results) == 1 and all(s.part for s in self.slots)

    def _cells(self, filled: Filled, slot: Slot) -> pa.Array:
        """Empty where the member is absent."""
        if slot.part:
            cells = list_cells(filled.block(slot.part))
            was_string = (
                self._is_from_json(filled.batch) and slot.origin in filled.batch.table.printed_lists
            )
            return glue('"', cells, '"') if was_string and slot.part.position is not None else cells
        assert slot.origin is not None
        if self._is_from_json(filled.batch):
            return filled.batch.text(slot.origin)
        cells = self.cells_of(filled.batch.carried(slot.origin), slot.name, as_json=True)
        return strings([cell or "null" for cell in cells])

    @staticmethod
    def _is_from_json(batch: Batch) -> TypeGuard[TextBatch]:
        return isinstance(batch, TextBatch) and batch.table.is_json

    def lines(self, filled: Filled) -> pa.Array:
        if self._bare:
            return list_cells(filled.blocks[0])
        members = []
        for slot in self.slots:
            cells = self._cells(filled, slot)
            members.append(_unless_empty(cells, glue(key_text(slot.name), cells)))
        if self._is_from_json(filled.batch):
            late = filled.batch.text(len(filled.batch.table.names))
            members.append(_unless_empty(late, late))
        return glue("{", glue(*members, between=", "), "}")

    def finish(self) -> None:
        """Every line is already out."""


def _unless_empty(cells: pa.Array, members: pa.Array) -> pa.Array:
    empty = leaf_values(pc.binary_length(cells))[0] == 0
    return put(members, empty, pa.nulls(len(cells), members.type))
