"""What delimited text and JSON Lines share: a table whose cells are text."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mep_cli.formats.arrow.types import (
    nested_type,
)
from mep_cli.formats.arrow.values import from_block, from_numpy
from mep_cli.formats.blocks import Block
from mep_cli.formats.contents import Content
from mep_cli.formats.interface import ReadPlan
from mep_cli.formats.tables.table import Batch, Kind, Table
from mep_cli.formats.text.cells import Decimal, cell_kind, list_depth, parse_lists, parse_numbers
from mep_cli.formats.text.lines import SAMPLE_LINES, Lines
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_axes
from mep_cli.rules.marks import Shape

_WHOLE = re.compile(r"\s*([-+]?(?:0|[1-9][0-9]{0,100}))(\.0*)?\s*")
_SCIENTIFIC = re.compile(r"\s*[-+]?[0-9]\.[0-9]+e[-+][0-9]+\s*")
# Numbers as accountants write them. They are refused by name rather than carried as words.
_ODD_NUMBER = re.compile(r"\s*(\([0-9.,]+\)|[0-9]+[.,][0-9]+ ?[-%])\s*")
_LEAVES = {"scores": pa.float64(), "mask": pa.bool_(), "labels": pa.int64()}


def column_kind(cells: Iterable[str]) -> Kind | None:
    """What most of the cells are; None if all are empty. One typo does not make a column text."""
    kinds: Counter[str] = Counter()
    for cell in cells:
        kinds["float" if _ODD_NUMBER.fullmatch(cell) else cell_kind(cell)] += 1
        if kinds["float"] > 8 and not kinds["text"]:
            break
    filled = kinds.total() - kinds["empty"]
    if not filled:
        return None
    if 2 * kinds["text"] > filled and 5 * kinds["float"] < filled:
        return "text"
    broadest_first: tuple[Kind, ...] = ("list", "float", "int")
    return next((kind for kind in broadest_first if kinds[kind]), "bool")


class TextTable(Table):
    decimal: Decimal = "point"

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines.reader)
        self.lines, self.notes = lines, lines.notes
        self.depths: dict[int, int] = {}  # Of the list columns that are read.
        self._sample: list[list[str]] = []
        self._sampled_lines = -1
        self._types: dict[int, pa.DataType] = {}

    @abstractmethod
    def sample_items(self) -> list[list[str]]:
        """The cells of the items in `lines.sample`."""

    @abstractmethod
    def arrivals(self, plan: ReadPlan) -> Iterator["TextBatch"]:
        """The items, as they arrive."""

    def value_of(self, cell: str) -> str:
        """The text that a cell stands for."""
        return cell

    def sample(self, column: int) -> Iterator[str]:
        if self._sampled_lines < len(self.lines.sample):
            self._sample = self.sample_items()[:SAMPLE_LINES]
            self._sampled_lines = len(self.lines.sample)
        return (item[column] for item in self._sample)

    def is_index(self, column: int) -> bool:
        return bool(re.fullmatch(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__", self.names[column]))

    def kind(self, column: int) -> Kind:
        if self.is_index(column):
            return "index"
        # Only integers leave doubt, so only they make a slow pipe wait for more lines.
        while (kind := column_kind(self.sample(column))) in ("int", None):
            if not self.lines.extend_sample():
                break
        return kind or "float"

    def _depth(self, column: int) -> int:
        while True:
            lists = [cell for cell in self.sample(column) if cell.lstrip().startswith("[")]
            telling = next((cell for cell in lists if cell.strip("[], \t")), None)
            unknown = telling is None and (lists or column_kind(self.sample(column)) is None)
            if not (unknown and self.lines.extend_sample()):
                return max(map(list_depth, [telling] if telling else lists), default=0)

    def is_scalar(self, column: int) -> bool:
        return not next(self.sample(column), "").lstrip().startswith("[")

    def describe(self, columns: Sequence[int], content: Content) -> tuple[np.dtype, Shape]:
        dtype = np.dtype(object) if content == "groups" else FLOAT64
        if len(columns) > 1:
            return dtype, (len(columns),)
        depth = self._depth(columns[0])
        if not self._sample and len(self.names) > 1 and content in ("scores", "mask"):
            depth = 1
        check_axes(1 + depth, self.name)
        self.depths[columns[0]] = depth
        return dtype, (None,) * depth

    def carried_field(self, column: int) -> pa.Field:
        """Columns that were read as numbers are numbers. Other text stays as it was."""
        leaf = _LEAVES.get(self.contents.get(column, ""))
        inner = (None,) * self.depths.get(column, 0)
        return pa.field(self.names[column], nested_type(inner, leaf) if leaf else pa.string())

    def carried_type(self, column: int) -> pa.DataType:
        if column not in self._types:
            self._types[column] = self.carried_field(column).type
        return self._types[column]

    def convert(self, batch: "TextBatch", column: int, kind: pa.DataType) -> pa.Array:
        """A column that no array reads, as `kind`."""
        return batch.text(column).cast(kind)

    def batches(self, plan: ReadPlan) -> Iterator[Batch]:
        for part in self.arrivals(plan):
            count, width = len(part.line_numbers), part.width
            for start in range(0, count, step := plan.chunk_rows or max(1, count)):
                cells = part.cells[start * width : (start + step) * width]
                yield replace(
                    part, cells=cells, line_numbers=part.line_numbers[start : start + step]
                )


@dataclass(frozen=True)
class TextBatch:
    table: TextTable
    cells: pa.Array  # Item by item.
    width: int
    line_numbers: Sequence[int]

    def text(self, *columns: int) -> pa.Array:
        """The cells of the columns as they were, item by item."""
        if columns == tuple(range(self.width)):
            return self.cells
        starts = np.arange(len(self.line_numbers))[:, None] * self.width
        return self.cells.take(from_numpy((starts + np.array(columns)).reshape(-1)))

    def complaint(self, item: int, column: int, problem: str) -> MepError:
        table = self.table
        place = f", column {table.names[column]!r}" if self.width > 1 else ""
        return MepError(
            f"{table.name}: line {self.line_numbers[item]}{place}: {problem}. Mend or remove it."
        )

    def _id(self, cell: str) -> int | float | str | None:
        if whole := _WHOLE.fullmatch(cell):
            return int(whole[1])
        if _SCIENTIFIC.fullmatch(cell):  # As np.savetxt writes integers.
            return float(cell)
        return None if cell_kind(cell) == "empty" else self.table.value_of(cell)

    def block(self, columns: Sequence[int], content: Content) -> Block:
        def complain(at: int, problem: str) -> MepError:
            return self.complaint(at // len(columns), columns[at % len(columns)], problem)

        cells = self.text(*columns)
        if content == "groups":  # As text, since ids need not be numbers, or fit in a float.
            ids = [self._id(cell) for cell in cells.to_pylist()]
            return Block(np.array(ids, object), ())
        if depth := self.table.depths.get(columns[0], 0):
            return parse_lists(cells, depth, content, complain)
        block = parse_numbers(cells, content, self.table.decimal, complain)
        if len(columns) == 1:
            return block
        shape = (len(self.line_numbers), len(columns))
        return replace(Block.dense(block.values, shape), missing=block.missing)

    def carried(self, column: int) -> pa.Array:
        content, kind = self.table.contents.get(column), self.table.carried_type(column)
        if content in _LEAVES:
            return from_block(self.block([column], content), kind)
        return self.table.convert(self, column, kind)
