"""What delimited text and JSON Lines share: a table whose cells are text."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from mep_cli.formats import arrow_values as arrow
from mep_cli.formats.base import ChunkSize, Role
from mep_cli.formats.blocks import Block
from mep_cli.formats.cells import Decimal, cell_kind, list_depth, parse_lists, parse_numbers
from mep_cli.formats.lines import SAMPLE_LINES, Lines
from mep_cli.formats.table import Batch, Kind, Table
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
    return (
        "list"
        if kinds["list"]
        else "float"
        if kinds["float"]
        else "int"
        if kinds["int"]
        else "bool"
    )


class TextTable(Table):
    decimal: Decimal = "point"

    def __init__(self, lines: Lines) -> None:
        super().__init__(lines.source)
        self.lines, self.notes = lines, lines.notes
        self.depths: dict[int, int] = {}  # Of the list columns that are read.
        self._sample: list[list[str]] = []
        self._sampled_lines = -1
        self._types: dict[int, pa.DataType] = {}

    @abstractmethod
    def sample_records(self) -> list[list[str]]:
        """The cells of the records in `lines.sample`."""

    @abstractmethod
    def pieces(self) -> Iterator["TextBatch"]:
        """The records, as they arrive."""

    def value_of(self, cell: str) -> str:
        """The text that a cell stands for."""
        return cell

    def sample(self, column: int) -> Iterator[str]:
        if self._sampled_lines < len(self.lines.sample):
            self._sample = self.sample_records()[:SAMPLE_LINES]
            self._sampled_lines = len(self.lines.sample)
        return (record[column] for record in self._sample)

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

    def describe(self, columns: Sequence[int], role: Role) -> tuple[np.dtype, Shape]:
        dtype = np.dtype(object) if role == "groups" else FLOAT64
        if len(columns) > 1:
            return dtype, (len(columns),)
        depth = self._depth(columns[0])
        if not self._sample and len(self.names) > 1 and role in ("scores", "mask"):
            depth = 1
        check_axes(1 + depth, self.name)
        self.depths[columns[0]] = depth
        return dtype, (None,) * depth

    def carried_field(self, column: int) -> pa.Field:
        """Columns that were read as numbers are numbers. Other text stays as it was."""
        leaf = _LEAVES.get(self.roles.get(column, ""))
        inner = (None,) * self.depths.get(column, 0)
        return pa.field(self.names[column], arrow.nested_type(inner, leaf) if leaf else pa.string())

    def carried_type(self, column: int) -> pa.DataType:
        if column not in self._types:
            self._types[column] = self.carried_field(column).type
        return self._types[column]

    def convert(self, batch: "TextBatch", column: int, kind: pa.DataType) -> pa.Array:
        """A column that no array reads, as `kind`."""
        return batch.text(column).cast(kind)

    def batches(self, size: ChunkSize) -> Iterator[Batch]:
        for piece in self.pieces():
            count, width = len(piece.line_numbers), piece.width
            for start in range(0, count, step := size.rows or max(1, count)):
                cells = piece.cells[start * width : (start + step) * width]
                yield replace(
                    piece, cells=cells, line_numbers=piece.line_numbers[start : start + step]
                )


@dataclass(frozen=True)
class TextBatch:
    table: TextTable
    cells: pa.Array  # Record by record.
    width: int
    line_numbers: Sequence[int]

    def text(self, *columns: int) -> pa.Array:
        """The cells of the columns as they were, record by record."""
        if columns == tuple(range(self.width)):
            return self.cells
        starts = np.arange(len(self.line_numbers))[:, None] * self.width
        return self.cells.take(arrow.from_numpy((starts + np.array(columns)).reshape(-1)))

    def complaint(self, record: int, column: int, problem: str) -> MepError:
        table = self.table
        place = f", column {table.names[column]!r}" if self.width > 1 else ""
        return MepError(
            f"{table.name}: line {self.line_numbers[record]}{place}: {problem}. Mend or remove it."
        )

    def _id(self, cell: str) -> int | float | str | None:
        if whole := _WHOLE.fullmatch(cell):
            return int(whole[1])
        if _SCIENTIFIC.fullmatch(cell):  # As np.savetxt writes integers.
            return float(cell)
        return None if cell_kind(cell) == "empty" else self.table.value_of(cell)

    def block(self, columns: Sequence[int], role: Role) -> Block:
        def complain(at: int, problem: str) -> MepError:
            return self.complaint(at // len(columns), columns[at % len(columns)], problem)

        cells = self.text(*columns)
        if role == "groups":  # As text, since ids need not be numbers, or fit in a float.
            ids = [self._id(cell) for cell in cells.to_pylist()]
            return Block(np.array(ids, object), ())
        if depth := self.table.depths.get(columns[0], 0):
            return parse_lists(cells, depth, role, complain)
        block = parse_numbers(cells, role, self.table.decimal, complain)
        if len(columns) == 1:
            return block
        shape = (len(self.line_numbers), len(columns))
        return replace(Block.dense(block.values, shape), missing=block.missing)

    def carried(self, column: int) -> pa.Array:
        role, kind = self.table.roles.get(column), self.table.carried_type(column)
        if role in _LEAVES:
            return arrow.from_block(self.block([column], role), kind)
        return self.table.convert(self, column, kind)
