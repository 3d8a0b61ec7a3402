"""CSV, TSV and text with spaces, as np.savetxt writes it."""

import re
import shlex
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, repeat, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from mep_cli.files.file import WIDE, Column, File, Outline, Sink, batch_bytes
from mep_cli.files.formats import EmptyFile
from mep_cli.files.lists import (
    depth_of,
    elements_of,
    from_numpy,
    lengths_of,
    nulls_of,
    strings,
    to_numpy,
)
from mep_cli.files.roles import Kind, Role
from mep_cli.files.text import cells, header
from mep_cli.files.text.cells import any_has, are_empty, cell_kind, glue, is_value, put
from mep_cli.files.text.cells_table import TextFile, TextWriter, column_by_column
from mep_cli.files.text.dialect import (
    SPACES,
    Splitting,
    TextRecord,
    best_readings,
    ends,
    has_values,
    leaves_a_quote_open,
    plain_cells,
    records,
)
from mep_cli.files.text.lines import SAMPLE_LINES, STATISTIC, TOTAL, Lines, count_lines
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import DELIMITERS, Hints
from mep_cli.rules.limits import MAX_LINE_BYTES, check_columns, check_header_size

_IF_NOT_QUOTING = "If its quotes are part of the text, add --quote none."
_OPENS_LIST = re.compile(r"\[\s*[-+.0-9eE]+\s*$")
_CLOSES_LIST = re.compile(r"\s*[-+.0-9eE]+\s*\]")
_PLAIN_NUMBER = r'^"?[-+]?[0-9.,]*([eE][-+]?[0-9]+|inf)?"?$'
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_LAST_ROWS = 10  # So many may sum up the others, as those of describe() do.


def _flag(delimiter: str) -> str:
    names = {sign: name for name, sign in DELIMITERS.items()}
    return f"--delimiter {names.get(delimiter) or shlex.quote(delimiter)}"


def _readings(lines: list[str], hints: Hints, lead: File | None) -> list[Splitting]:
    """Those that fit. What the user said binds the scores' file, and others that are like it."""
    if header.are_classes(set(filter(None, map(str.strip, lines[1:64] or lines))), lead):
        return [Splitting(lines, "\t", None)]  # Their spaces and commas separate nothing.
    if not (lead and lead.delimiter):
        return best_readings(lines, hints.quote, hints.delimiter, is_binding=True)
    found = best_readings(lines, None, hints.delimiter, is_binding=False)
    is_alike = hints.quote and found[0].delimiter == lead.delimiter and len(found) == 1
    return [Splitting(lines, lead.delimiter, hints.quote)] if is_alike else found


def _is_settled(readings: list[Splitting]) -> bool:
    """Whether the first lines of a pipe show a row for certain, so that no more are needed."""
    found = readings[0].plain
    if len(readings) > 1 or not found or not has_values(found[-1]):
        return False
    last = found[-1].cells
    if last[0].startswith("#") or (len(last) > 1 and header.counts_from_zero(last)):
        return False
    all_values = all(is_value(last[index]) for index in ends(len(last)))
    return all_values or (len(found) > 1 and len(found[-2].cells) == len(last))


def _quotes_enclose_cells(block: bytes, delimiter: str) -> bool:
    """A doubled quote counts as one that closes and one that opens again."""
    data = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(data == ord('"'))
    neighbours = np.concatenate([data[quotes[::2] - 1], data[quotes[1::2] + 1]]).tobytes()
    return len(quotes) % 2 == 0 and not neighbours.strip(f'{delimiter}"\r\n'.encode())


def _are_rows_alike(first: list[str], second: list[str]) -> bool:
    """Whether they have as many cells, with values in the same places."""
    below = {cell_kind(b) for a, b in zip(first, second, strict=False) if is_value(a)}
    return len(first) == len(second) and "text" not in below and bool(below - {"empty"})


class CsvFile(TextFile):
    """An empty cell is null, unless it has quotes. Unless `quote` is "double", cells keep any."""

    delimiter: str
    count_line = ""  # Above word2vec's vectors: their count and their width.

    def __init__(self, lines: Lines, hints: Hints, lead: File | None, role: Role) -> None:
        super().__init__(lines, hints, lead, role)
        self._reading = reading = self._only_reading(lead)
        self.delimiter, self.quote, self.width = reading.delimiter, reading.quote, reading.width
        self.format = {"\t": "tsv", SPACES: "txt"}.get(self.delimiter, "csv")
        check_columns(self.width, self.name)
        self.top = top = self._top(lead, role)
        self.has_header = top.names is not None
        check_header_size(sum(map(len, top.names or ())) + self.width, self.name)
        self.set_names([name.strip() for name in top.names or map(str, range(self.width))])
        self._skipped = reading.records[top.first_row - 1].stop if top.first_row else 0
        self._comments = 0
        self._last_rows: deque[tuple[int, str]] = deque(maxlen=_LAST_ROWS)  # With first cells.
        if rows := reading.records[top.first_row :]:
            self._check_first_row(rows[0])
        self.decimal = self._decimal(rows)
        self.dialect, self._blank = (self.delimiter, self.quote == "none"), self._blank_places()
        # A word that comes again in the first column is one of its values, and no statistic.
        starts = Counter(row.cells[0].strip() for row in rows)
        self._usual = {word for word, count in starts.items() if count > 1}
        self._explain_top(lead, role, rows[0].cells if rows else [])
        reading.let_go()

    def _only_reading(self, lead: File | None) -> Splitting:
        lines = self.text.sample
        while not (self.reader.can_stall and _is_settled(_readings(lines, self.hints, lead))):
            if not self.text.extend_sample():
                break
        if not any(line.strip(' \t\r\n",;|') for line in lines):
            raise EmptyFile(f"{self.name}: has no rows. Check the command that wrote it.")
        reading, *others = _readings(lines, self.hints, lead)
        if others:
            flags = " or ".join(_flag(each.delimiter) for each in (reading, *others))
            raise MepError(f"{self.name}: cannot tell what separates its cells. Add {flags}.")
        if not reading.records:
            raise MepError(
                f"{self.name}: has no rows, or a quote that never closes. {_IF_NOT_QUOTING}"
            )
        return reading

    def _top(self, lead: File | None, role: Role) -> header.Top:
        return header.Search(self.name, self._reading, self.hints.header, lead, role).top()

    def _check_first_row(self, row: TextRecord) -> None:
        # The inner values of a list would pass for columns, and its first and last for words.
        if any(map(_OPENS_LIST.search, row.cells)) and any(map(_CLOSES_LIST.match, row.cells)):
            raise MepError(
                f"{self.name}: line {row.start + 1} has a list without quotes around it. "
                "Quote it or, if this is JSON Lines, remove the lines above the first row."
            )
        *words, last = row.cells[0].split() or [""]
        is_said = self.has_header or self.hints.delimiter or self.delimiter == SPACES
        if words and not is_said and cell_kind(last) == "float":
            raise MepError(
                f"{self.name}: cannot tell whether {row.cells[0][:40]!r} is one cell, or ends in "
                f"a score. Add {_flag(self.delimiter)} or --delimiter space."
            )

    def _decimal(self, rows: list[TextRecord]) -> cells.Decimal:
        if self.delimiter != ";" and not any("," in "".join(row.cells) for row in rows):
            return "point"
        whole = (row.cells for row in rows if len(row.cells) == self.width)
        numbers = (row[place].strip() for row in whole for place in self._reading.numeric)
        floats = [cell for cell in numbers if cell_kind(cell) == "float"]
        if self.delimiter != ";" and all(map(_THOUSANDS.fullmatch, floats)):
            return "point"  # 1,200 could mean either, so it is refused as no number.
        if "." in "".join(floats) or self.width == 1:
            return "point"
        return "comma" if "," in "".join(floats) else "either" if self.delimiter == ";" else "point"

    def _blank_places(self) -> list[int]:
        """Without a header, an empty column can only be told from a class if no other follows."""
        if self.has_header:
            unnamed = (place for place, name in enumerate(self.names) if not name)
            return [place for place in unnamed if not any(self.sampled(Column(place)))]
        from_the_end = range(self.width - 1, 0, -1)
        return list(takewhile(lambda p: set(self.sampled(Column(p))) == {""}, from_the_end))

    def _explain_top(self, lead: File | None, role: Role, first_row: list[str]) -> None:
        top, name, is_unsaid = self.top, self.name, self.hints.header is None
        if top.doubt and is_unsaid:
            self.doubt = MepError(f"{name}: cannot tell whether {top.doubt}")
            self.are_names_in_doubt = (
                top.names_line == len(top.written) - 1 > 0 and "part of" in top.doubt
            )
        if (titles := top.first_row - (max(1, len(top.written)) if top.names else 0)) > 0:
            self.text.note(f"{titles} title or comment line(s) were passed over.")
        if len(top.written) > 1:
            self.text.note(f"{len(top.written)} lines were read as its header.")
        elif top.names and "0" in self.names and is_unsaid:
            self.text.note("its first line was read as pandas' column names.")
        if not top.names:
            is_free = is_unsaid and header.follows_flag(first_row, lead, role)
            fix = "add --header" if is_free else "remove it"
            self.if_too_many_lines = f" If the first line of {name} is a header, {fix}."
        elif top.written:
            # The flag would also speak of the scores' file.
            is_free = is_unsaid and not (lead and lead.delimiter and lead.has_header)
            fix = "add --no-header" if is_free else "put a line of column names above it"
            fix = f"If it is a row, {fix}." if top.can_be_a_row else header.IF_A_ROW
            self.if_too_few_lines = f" Line {self._skipped} of {name} was taken for a header. {fix}"

    def _records(self, lines: Sequence[str]) -> Iterator[TextRecord]:
        return records(lines, self.delimiter, self.quote, self.width)

    def sample_rows(self) -> list[list[str]]:
        lines = self.text.sample[self._skipped :]
        found = islice(self._records(lines), SAMPLE_LINES)
        whole = (record for record in found if len(record.cells) == self.width)
        return [record.cells for record in whole if not self._reading.is_comment(record)]

    def kind(self, column: Column) -> Kind:
        return "other" if column.place in self._blank else super().kind(column)

    def is_index(self, column: Column) -> bool:
        return (column.place == 0 and not self.names[0]) or super().is_index(column)

    def values_of(self, stored: pa.Array) -> pa.Array:
        if self.quote or not any_has(stored, '"'):
            return stored
        is_quoted = to_numpy(pc.match_substring_regex(stored, r'^ *"([^"]|"")*" *$'))
        inside = pc.replace_substring_regex(stored, r'(?s)^ *"(.*)" *$', r"\1")
        return put(stored, is_quoted, pc.replace_substring(inside, '""', '"'))

    # A block whose lines are all rows is split at once. Any other goes line by line.

    def _by_arrow(self, block: bytes) -> list[pa.Array] | None:
        has_quotes = self.quote == "double" and b'"' in block
        if self.width > WIDE or self.delimiter == SPACES:  # pyarrow's reader takes 14 kB a column.
            if has_quotes or (b"\r" in block and b"\n" not in block):
                return None
            lines = cells.split_lines(block.replace(b"\r\n", b"\n") if b"\r" in block else block)
            if self.delimiter == SPACES:
                split = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
            else:
                split = pc.split_pattern(lines, self.delimiter)
            if (lengths_of(split) != self.width).any():
                return None
            flat = elements_of(split)
            return column_by_column(put(flat, are_empty(flat), None), self.width)
        if has_quotes and not _quotes_enclose_cells(block, self.delimiter):
            return None
        names = list(map(str, range(self.width)))
        try:
            table = csv.read_csv(
                pa.py_buffer(block),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=has_quotes and '"',
                    newlines_in_values=has_quotes,
                ),
                csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.large_string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        return [column.chunk(0) for column in table.combine_chunks().columns] if table else None

    def _are_all_rows(self, columns: list[pa.Array], count: int) -> bool:
        if len(columns[0]) != count or self._first_line_of(columns, [""] * self.width) is not None:
            return False
        return not (any_has(columns[0], "#") and to_numpy(pc.starts_with(columns[0], "#")).any())

    def _first_line_of(self, columns: list[pa.Array], wanted: Sequence[str]) -> int | None:
        """The index of the first line that has those cells."""
        left = np.arange(len(columns[0]))
        for column, cell in zip(reversed(columns), reversed(wanted), strict=True):
            found = column.take(from_numpy(left)) if len(left) < len(column) else column
            trimmed = put(pc.utf8_trim(found, ' \t"\ufeff'), nulls_of(found), "")
            left = left[to_numpy(pc.equal(trimmed, cells.scalar(cell)))]
            if not len(left):
                return None
        return int(left[0])

    def _check_record(self, record: TextRecord, lines: list[str], number: int) -> None:
        if record.stop > record.start + 1 and not self.hints.quote:
            first, *others = filter(str.strip, lines[record.start : record.stop])
            split = (plain_cells(line, self.delimiter) for line in (first, others[0]))
            if _are_rows_alike(*split):
                raise MepError(
                    f"{self.name}: cannot tell whether the quote on line {number} is part of the "
                    "text or takes in the next line. Add --quote none or --quote double."
                )
        if len(record.cells) == self.width or record.is_open:
            return
        fix = "Mend it; rows of unlike lengths need JSON Lines or lists in cells."
        if record.cells[0].startswith("#"):
            fix = "Mend it or, if it is a comment, remove it."
        elif not self.quote and '"' in "".join(lines[max(0, record.start - 1) : record.stop]):
            fix = "If quotes enclose its cells, add --quote double. Otherwise mend it."
        elif record.cells != record.written:
            fix = f"{_IF_NOT_QUOTING} Otherwise mend it."
        elif self.text.ended and sum(map(bool, map(str.strip, lines[record.stop :]))) < 4:
            fix = f"{fix} If it starts a footer, add --footer N, the lines to leave out."
        elif self.delimiter == SPACES and 0 not in self._reading.numeric:
            fix = "Mend it or, if some names have spaces, put those in double quotes."
        raise MepError(
            f"{self.name}: line {number} has {len(record.cells)} fields, but the others have "
            f"{self.width}. {fix}"
        )

    def _by_line(self, block: bytes, first: int) -> tuple[list[int], list[pa.Array], bytes]:
        """Also the lines of a last row whose quote is still open."""
        lines = [line.decode() for line in block.splitlines(keepends=True)]
        numbers, flat, written, rest = [], [], [], ""
        for record in self._records(lines):
            if record.is_open:
                rest = "".join(lines[record.start :])
            elif self._reading.is_comment(record):
                self._comments += 1
            else:
                self._check_record(record, lines, first + record.start)
                numbers.append(first + record.start)
                flat += record.cells if self.quote else record.written
                written += record.written
        nulls = np.fromiter(map(len, written), np.int64, len(written)) == 0
        return numbers, column_by_column(strings(flat, nulls), self.width), rest.encode()

    def _check_rows(self, numbers: Sequence[int], columns: list[pa.Array]) -> None:
        for place in self._blank:  # It was not read, so it must stay empty.
            filled = ~are_empty(columns[place])
            if filled.any() and self.roles.get(Column(place), "keys") == "keys":
                fault = "a value in a column that was empty"
                raise self.complaint(numbers[int(filled.argmax())], Column(place), fault)
        # As where files were joined with cat. Names such as 0,1,2 would pass for scores.
        is_named = self.has_header and self.width > 1
        if is_named and (at := self._first_line_of(columns, self.names)) is not None:
            raise MepError(
                f"{self.name}: line {numbers[at]} repeats the header. Remove it, or give the files "
                "that were joined as a folder. If it is a row, write its numbers with a point."
            )
        last = zip(numbers[-_LAST_ROWS:], columns[0][-_LAST_ROWS:].to_pylist(), strict=True)
        self._last_rows.extend((number, (cell or "").strip(' "')) for number, cell in last)

    def _totals(self) -> list[tuple[int, str]]:
        """The last rows, from the first after which half or more are named like statistics."""
        rows = list(self._last_rows)
        for at in range(len(rows) > 1 and rows[0][0] == self._skipped + 1, len(rows)):
            words = [word for _, word in rows[at:]]
            named = [w for w in words if re.fullmatch(f"{TOTAL}|{STATISTIC}", w)]
            if len(words) == 1 and re.fullmatch(TOTAL, words[0]):
                return rows[at:]
            named = [word for word in named if word not in self._usual]
            if named[:1] == words[:1] and 2 * len(named) >= len(words) > 1:
                return rows[at:]
        return []

    def _refuse_totals(self) -> None:
        if self.width > 1 and self.hints.footer != 0 and (totals := self._totals()):
            number, word = totals[0]
            raise MepError(
                f"{self.name}: line {number} starts with {word!r}, so it may sum up the others. "
                f"Add --footer {len(totals) + (self.hints.footer or 0)}, the lines to leave out at "
                "the end, or --footer 0 if all are rows."
            )

    def _undecided(self, block: bytes) -> bytes:
        """Its last line, if only the next one can show whether a quote in it is text."""
        if self.quote or self.text.ended:
            return b""
        end = len(block.rstrip())
        last = block[max(block.rfind(b"\n", 0, end), block.rfind(b"\r", 0, end)) + 1 :]
        own = plain_cells(last.decode(), self.delimiter) if b'"' in last else []
        return last if len(own) == self.width and leaves_a_quote_open(own) else b""

    def _decided_blocks(self) -> Iterator[tuple[range, bytes]]:
        late, first = b"", self._skipped + 1
        for lines, arrived in self.text.blocks(self._skipped, batch_bytes(self.width)):
            block = late + arrived
            late = self._undecided(block)
            if numbers := range(first, lines.stop - count_lines(late)):
                yield numbers, block.removesuffix(late)
            first = numbers.stop
        if late:
            yield range(first, first + count_lines(late)), late

    def blocks(self) -> Iterator[tuple[Sequence[int], list[pa.Array]]]:
        held, first = bytearray(), 0  # A row whose quote is still open.
        for lines, block in self._decided_blocks():
            numbers: Sequence[int] = lines
            if held:
                held += block
                if len(held) > MAX_LINE_BYTES:
                    break
                if b'"' not in block.replace(b'""', b""):
                    continue
                numbers, block, held = range(first, lines.stop), bytes(held), bytearray()
            columns = self._by_arrow(block)
            if not (columns and self._are_all_rows(columns, len(numbers))):
                numbers, columns, rest = self._by_line(block, numbers[0])
                held, first = bytearray(rest), lines.stop - len(rest.splitlines())
            self._check_rows(numbers, columns)
            if self.text.ended:  # Before the totals can be refused for some other reason.
                self._refuse_totals()
            if self.text.ended and held:
                break
            yield numbers, columns
        if held:
            raise MepError(
                f"{self.name}: a quote on line {first} never closes. The file may be cut short. "
                f"{_IF_NOT_QUOTING}"
            )
        self._refuse_totals()
        if self._comments:
            self.text.note(f"{self._comments:,} comment line(s) among the rows were passed over.")


class CsvWriter(TextWriter):
    format, delimiter = "csv", ","

    def __init__(self, sink: Sink, outline: Outline) -> None:
        super().__init__(sink, outline)
        self._origin = origin = outline.origin if isinstance(outline.origin, CsvFile) else None
        # A CSV keeps its dialect, so that it opens where its input did.
        self._kept = kept = origin if origin and origin.format == self.format else None
        self.delimiter = kept.delimiter if kept else self.delimiter
        point = "," if kept and kept.decimal == "comma" and self.delimiter != "," else "."
        self._signs = bytes.maketrans(b",.", f"{self.delimiter}{point}".encode())
        self._results = set(outline.results)
        self._are_floats = list(map(pa.types.is_floating, outline.schema.types))
        self._has_row_names = bool(kept and any(None in line for line in kept.top.written))
        self._is_alone = len(outline.schema) == 1 and not outline.is_added
        self._is_started = False
        self._bare_width = 0  # If set, each row is a line of plain numbers.

    def _send(self, text: bytes | memoryview) -> None:
        try:
            self.sink.write(self._origin.text.as_it_was_encoded(text) if self._origin else text)
        except UnicodeEncodeError as error:
            raise MepError(
                f"{self.sink.name}: keeps the --encoding of its input, which has no "
                f"{error.object[error.start]!r}. Write JSON Lines or Parquet instead."
            ) from None

    def _quoted(self, texts: pa.Array) -> pa.Array:
        signs = '"\r\n' + (" \t\v\f" if self.delimiter == SPACES else self.delimiter)
        needs = to_numpy(pc.equal(texts, cells.scalar("")))
        if any_has(texts, signs):
            needs = needs | to_numpy(pc.match_substring_regex(texts, f"[{re.escape(signs)}]"))
        if not needs.any():
            return texts
        if self._kept and self._kept.quote == "none":
            raise MepError(
                f"{self.sink.name}: with --quote none, a cell cannot hold "
                f"{texts[int(needs.argmax())].as_py()[:40]!r}. Write another format."
            )
        return put(texts, needs, glue('"', pc.replace_substring(texts, '"', '""'), '"'))

    def _guarded(self, texts: pa.Array) -> pa.Array:
        """In a report, a cell that would run as a formula gets an apostrophe, unless a number."""
        if not self.outline.is_report:
            return texts
        guarded = pc.replace_substring_regex(texts, r'^("?)([-+=@\t\r])', r"\1'\2")
        return pc.if_else(pc.match_substring_regex(texts, _PLAIN_NUMBER), texts, guarded)

    def _header(self) -> str:
        top, names = self._origin and self._origin.top, self.outline.schema.names
        empty = np.array([not name and self.delimiter != SPACES for name in names])
        if not (top and top.written and self._kept):
            is_comment = top and top.names and not top.written and not self.outline.origin.is_run
            mark = "# " if is_comment and not self.outline.is_report else ""
            quoted = self._guarded(self._quoted(strings(names, empty))).to_pylist()
            return mark + self.delimiter.join(name or "" for name in quoted)
        places, lines = self.outline.places, []
        added = [name for name, place in zip(names, places, strict=True) if place is None]
        for index, written in enumerate(top.written):
            is_blank = index > top.names_line and self.delimiter != SPACES
            new = repeat("") if is_blank else iter(self._quoted(strings(added)).to_pylist())
            line = [next(new) if place is None else written[place] for place in places]
            line = line[line[0] is None :]  # R writes no name for its row names.
            cells_ = self._guarded(strings([cell or "" for cell in line])).to_pylist()
            lines.append(self.delimiter.join(cells_))
        return "\n".join(lines)

    def _start(self, batch: pa.RecordBatch | None) -> None:
        self._is_started, origin = True, self.outline.origin
        is_corpus = (self.outline.schema.metadata or {}).get(b"mep.content") == b"tuned"
        if is_corpus and self._kept and self._kept.count_line:
            self._send(f"{self._kept.count_line}\n".encode())
        depth = depth_of(self.outline.schema.field(0).type) if self._is_alone else 0
        if batch and depth == 1 and not batch.column(0).null_count:
            shortest, longest = (extreme(lengths_of(batch.column(0))) for extreme in (min, max))
            self._bare_width = int(longest) if shortest == longest > 1 else 0
        is_named = depth or self.outline.is_added or not origin.is_table or origin.has_header
        stays_a_run = (
            origin.is_run and self._kept and self.outline.places == [*range(len(origin.names))]
        )
        if (
            is_named
            and not (self._bare_width or stays_a_run)
            and (batch or origin.is_table or self.outline.is_added)
        ):
            self._send(f"{self._header()}\n".encode())

    def _floats(self, columns: Sequence[pa.Array], width: int) -> pa.Array:
        """Each `width` values as one piece. An empty cell would be lost among spaces."""
        text = cells.float_text(columns, "nan" if self.delimiter == SPACES else "", is_json=False)
        counts = np.full(len(columns) * len(columns[0]) // width, width)
        text = text if self.delimiter == "," else text.translate(self._signs)
        return cells.split_floats(text, counts, self.delimiter)

    def _cells(self, column: pa.Array, index: int) -> pa.Array:
        if not self._origin or index in self._results:
            texts = self.cells_of(column, index, is_json=False)
            texts = texts if pa.types.is_integer(column.type) else self._quoted(texts)
        elif self._kept and self._kept.quote != "double":
            texts = column
        elif self._has_row_names and self.outline.places[index] == 0:
            # R's row names. Their quotes show why the header is one cell short.
            texts = glue('"', pc.replace_substring(column, '"', '""'), '"')
        else:
            texts = self._quoted(self._origin.values_of(column))
        texts = self._guarded(texts)
        return put(texts, nulls_of(texts), '""') if self.delimiter == SPACES else texts

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[pa.Array]:
        if self._bare_width:
            if (lengths_of(batch.column(0)) != self._bare_width).any():
                raise MepError(
                    f"{self.sink.name}: the rows differ in length, so they cannot be columns. "
                    "Write JSON Lines, or lists in cells with -o FILE:target."
                )
            if pa.types.is_floating((values := elements_of(batch.column(0))).type):
                yield self._floats([values], self._bare_width)
            else:
                yield from column_by_column(self._cells(values, 0), self._bare_width)
            return
        columns = batch.columns
        for is_float, run in groupby(range(len(columns)), self._are_floats.__getitem__):
            if is_float:
                floats = [columns[index] for index in run]
                yield self._floats(floats, len(floats))
            else:
                yield from (self._cells(columns[index], index) for index in run)

    def write(self, batch: pa.RecordBatch) -> None:
        if not len(batch):
            return
        if not self._is_started:
            self._start(batch)
        between = cells.scalar(self.delimiter)
        parts = [part for piece in self._pieces(batch) for part in (piece, between)]
        lines = glue(*parts[:-1], "\n")
        # A line of empty cells is no row, so one of nulls needs a word.
        width = self._bare_width or batch.num_columns
        is_lost = to_numpy(pc.binary_length(lines)) == width
        self._send(cells.end_to_end(put(lines, is_lost, f"nan{self.delimiter * (width - 1)}\n")))

    def finish(self) -> None:
        if not self._is_started:
            self._start(None)


class TsvWriter(CsvWriter):
    format, delimiter = "tsv", "\t"


class SpacedWriter(CsvWriter):
    format, delimiter = "txt", SPACES
