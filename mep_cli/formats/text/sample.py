"""The first lines of delimited text: how wide its rows are, and which of the lines can be rows."""

from collections import Counter

from mep_cli.formats.text.cell_kinds import cell_kind, column_kind
from mep_cli.formats.text.delimiters import ITEMS, ends, has_values
from mep_cli.formats.text.splitting import SplitLine, Splitter, is_comment


class Sample:
    """`lines` must hold at least one item."""

    def __init__(self, lines: list[str], splitter: Splitter) -> None:
        self.delimiter = splitter.delimiter
        self.items = splitter.first_items(lines, 4 * ITEMS)
        plain = [i for i in self.items if not lines[i.start].startswith("# ")] or self.items
        valued = [item for item in plain if has_values(item)]
        # Of two widths that are as common, the later one, since titles come first.
        self.width = Counter(len(i.cells) for i in reversed(valued or plain)).most_common(1)[0][0]
        rows = [item.cells for item in valued if len(item.cells) == self.width][-ITEMS:]
        later = rows[len(rows) // 2 :]
        # The columns of numbers or lists, among those at each end.
        self.numeric = [
            i for i in ends(self.width) if later and column_kind(row[i] for row in later) != "text"
        ]

    def is_comment(self, item: SplitLine) -> bool:
        return is_comment(item.cells, self.width, 0 in self.numeric)

    def is_whole(self, item: SplitLine) -> bool:
        return len(item.cells) == self.width and not self.is_comment(item)

    def numeric_cells(self, item: SplitLine) -> list[str]:
        return [item.cells[i] for i in self.numeric if i < len(item.cells)]

    def is_row(self, item: SplitLine) -> bool:
        cells = self.numeric_cells(item)
        kinds = set(map(cell_kind, cells))
        if "text" in kinds:  # A row with a typo must not pass for a header.
            sure = (cell_kind(cell) in ("float", "list") and not cell.isalpha() for cell in cells)
            return self.is_whole(item) and any(sure)
        return bool(kinds - {"empty"}) and not self.is_comment(item)

    def is_null_row(self, item: SplitLine) -> bool:
        return self.is_whole(item) and set(map(cell_kind, self.numeric_cells(item))) <= {"empty"}

    def rows_from(self, index: int) -> list[list[str]]:
        return [item.cells for item in self.items[index:] if len(item.cells) == self.width]

    def stands_out(self, index: int) -> bool:
        """Whether an item is of integers, above rows that have none in those columns."""
        cells = self.items[index].cells
        kinds = {i: cell_kind(cells[i]) for i in self.numeric if cells[i] or i}
        below = {cell_kind(row[i]) for row in self.rows_from(index + 1) for i in kinds}
        return set(kinds.values()) == {"int"} and bool(below - {"empty"}) and "int" not in below
