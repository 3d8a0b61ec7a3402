"""Writes JSON Lines."""

from itertools import accumulate
from typing import TypeGuard

import numpy as np
import pyarrow as pa

from mep_cli.formats.arrow.values import from_numpy
from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Layout, Sink
from mep_cli.formats.tables.output_columns import Filled, Slot
from mep_cli.formats.tables.table import Batch
from mep_cli.formats.text.batch import TextBatch
from mep_cli.formats.text.cells import are_filled, strings
from mep_cli.formats.text.json_text import key_text
from mep_cli.formats.text.printing import glue, list_cells, text, value_cells
from mep_cli.formats.text.writer import TextWriter


class JsonLinesWriter(TextWriter):
    carry = "late members"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        is_named = not layout.main.replaces or (self.table and self.table.has_header)
        self._bare = not is_named and len(layout.results) == 1 and all(s.part for s in self.slots)
        # The last slot stands for the members that the first lines lack, which have their keys.
        keys = [*(key_text(slot.name) for slot in self.slots), ""]
        self._first_keys, self._later_keys = strings(keys), strings([f", {key}" for key in keys])

    def values(self, block: Block) -> pa.Array:
        return value_cells(block, "null", as_json=True)

    def cells(self, filled: Filled, slot: Slot) -> pa.Array:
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

    def _late_members(self, filled: Filled) -> pa.Array:
        if self._is_from_json(filled.batch):
            return filled.batch.text(len(filled.batch.table.names))
        return pa.repeat(text(""), filled.blocks[0].length)

    def pieces(self, filled: Filled) -> pa.Array:
        if self._bare:
            return glue(list_cells(filled.blocks[0]), "\n")
        cells, late = self.all_cells(filled), self._late_members(filled)
        parts = [cells.pool, late, self._first_keys, self._later_keys, strings(["{", "}\n"])]
        pool, count, width = pa.concat_arrays(parts), len(late), len(self.slots) + 1
        late_at, first_keys_at, later_keys_at, braces_at, _ = accumulate(map(len, parts))

        # Between its braces, a line has a key and a cell for each member that is there.
        order = np.empty((count, 2 * width + 2), np.int64)
        keys, members = order[:, 1:-1:2], order[:, 2::2]
        order[:, 0], order[:, -1] = braces_at, braces_at + 1
        members[:, :-1] = cells.places.reshape(count, width - 1)
        members[:, -1] = late_at + np.arange(count)
        is_there = np.ones(order.shape, bool)
        is_there[:, 1:-1:2] = is_there[:, 2::2] = are_filled(pool).take(members)
        keys[...] = later_keys_at + np.arange(width)
        first = is_there[:, 2::2].argmax(axis=1)
        keys[np.arange(count), first] = first_keys_at + first
        return pool.take(from_numpy(order[is_there]))

    def finish(self) -> None:
        """Every line is already out."""
