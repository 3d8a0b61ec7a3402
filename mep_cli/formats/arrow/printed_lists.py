"""A column of strings that are lists of numbers, as in "[0.1, 0.2]"."""

from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.encoding import Encoding
from mep_cli.formats.arrow.types import leaf_of, without_views
from mep_cli.formats.arrow.values import from_numpy
from mep_cli.formats.blocks import Block
from mep_cli.formats.contents import Content
from mep_cli.formats.text.cells import parse_lists
from mep_cli.formats.text.printing import list_cells, text
from mep_cli.rules.errors import MepError


@dataclass(frozen=True)
class PrintedLists(Encoding):
    """Results go back as strings too."""

    content: Content

    def decode(self, array: pa.Array) -> Block:
        def complain(at: int, problem: str) -> MepError:
            return MepError(f"{self.name}: {problem}. Mend or remove it.")

        cells = array.cast(without_views(array.type)).cast(pa.large_string()).fill_null(text(""))
        return parse_lists(cells, len(self.inner), self.content, complain)

    def with_leaf(self, leaf: pa.DataType) -> "PrintedLists":
        return replace(self, field=self.field.with_type(without_views(leaf_of(self.field.type))))

    def encode(self, block: Block) -> pa.Array:
        cells, null = list_cells(block), block.axes[0].null
        if null is not None:
            cells = pc.if_else(from_numpy(null), pa.nulls(len(cells), cells.type), cells)
        return cells.cast(self.field.type)
