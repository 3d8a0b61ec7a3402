"""Writes JSON Lines."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import from_numpy, leaf_values
from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Layout, Sink
from mep_cli.formats.tables.output_columns import Slot
from mep_cli.formats.text.cells import strings
from mep_cli.formats.text.jsonl import JsonLinesFile, key_text
from mep_cli.formats.text.writer import TextWriter, digits, glue, list_cells, put


class JsonLinesWriter(TextWriter):
    carry = "late members"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        named = layout.added_name or (self.table and self.table.has_header)
        self._bare = not named and not any(slot.carried for slot in self.slots)

    def _carried(self, block: Block, slot: Slot) -> pa.Array:
        """Empty where the member is absent."""
        if isinstance(self.table, JsonLinesFile):
            return block.batch.text(slot.origin)
        cells = self.cells_of(block.batch.carried(slot.origin), slot.name, as_json=True)
        return strings([cell or "null" for cell in cells])

    def lines(self, block: Block) -> pa.Array:
        if self._bare:
            return list_cells(block)
        members, numbers = [], None
        for slot in self.slots:
            if slot.carried:
                cells = self._carried(block, slot)
            elif slot.position is None:
                cells = list_cells(block)
            else:
                numbers = digits(block, "null", as_json=True) if numbers is None else numbers
                stride = len(numbers) // block.length
                cells = numbers.take(from_numpy(np.arange(slot.position, len(numbers), stride)))
            members.append(_unless_empty(cells, glue(key_text(slot.name), cells)))
        if isinstance(self.table, JsonLinesFile):
            late = block.batch.text(len(self.table.names))
            members.append(_unless_empty(late, late))
        return glue("{", glue(*members, between=", "), "}")

    def finish(self) -> None:
        """Every line is already out."""


def _unless_empty(cells: pa.Array, members: pa.Array) -> pa.Array:
    empty = leaf_values(pc.binary_length(cells))[0] == 0
    return put(members, empty, pa.nulls(len(cells), members.type))
