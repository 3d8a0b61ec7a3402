"""Tells JSON Lines from delimited text, and loads only the reader that is needed."""

import re

from mep_cli.files.bytes import ByteReader
from mep_cli.files.file import File
from mep_cli.files.formats import EmptyFile
from mep_cli.files.roles import Role
from mep_cli.files.text.cells import cell_kind
from mep_cli.files.text.lines import Lines
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints

# trec_eval ignores a run's second column, and whatever follows the sixth.
_RUN_LINE = re.compile(r"\S+\s+(\S+)\s+\S+\s+\d+\s+\S+\s+\S.*")
_COUNT_AND_WIDTH = re.compile(r"[0-9]+ ([0-9]{1,9})")
_BETWEEN_CELLS = re.compile(r'[\t;|]|^\d*,|,[-\d"]')  # Between words, a comma is part of a name.


def _are_word_vectors(lines: Lines, first: str) -> bool:
    if not (title := _COUNT_AND_WIDTH.fullmatch(first)):
        return False
    while len(lines.sample) < 2 and lines.extend_sample():
        pass
    return any(len(line.split()) - 1 == int(title[1]) > 1 for line in lines.sample[1:2])


def open_text(reader: ByteReader, hints: Hints, lead: File | None, role: Role) -> File:
    # Results in JSON Lines are UTF-8, whatever their scores were.
    are_results = lead and role in ("scores", "run") and reader.peek(1) in b"{["
    encoding = None if are_results else hints.encoding
    lines = Lines(reader, encoding, hints.footer or 0, has_footer=lead is None)
    while not (first := next(filter(None, map(str.strip, lines.sample)), "")):
        if not lines.extend_sample():
            raise EmptyFile(f"{reader.name}: has no rows. Check the command that wrote it.")
    if first == "[" or first.startswith("[{"):
        raise MepError(
            f"{reader.name}: is one JSON value, not JSON Lines. Write one row a line, "
            "as with: jq -c '.[]'"
        )
    # A list on a line of its own is also a CSV of one column, which it is if a line is quoted.
    starts = {line[0] for line in lines.sample}
    is_list = cell_kind(first) in ("list", "int", "empty") and not re.search(r"[\t;]", first)
    if first.startswith("{") or (is_list and "[" in {first[0], *starts} and '"' not in starts):
        from mep_cli.files.text.jsonl import JsonLinesFile

        return JsonLinesFile(lines, hints, lead, role)
    from mep_cli.files.text.csv import CsvFile
    from mep_cli.files.text.known import NamesFile, QrelsFile, RunFile, VectorsFile

    if role == "qrels":
        return QrelsFile(lines, hints, lead, role)
    if role == "list" and not all(map(_BETWEEN_CELLS.search, filter(str.strip, lines.sample))):
        return NamesFile(lines, hints, lead, "ids")
    plain = next((line for line in map(str.strip, lines.sample) if line[:1] not in "#"), "")
    if (run := _RUN_LINE.fullmatch(plain)) and (role == "run" or run[1] in ("Q0", "q0")):
        return RunFile(lines, hints, lead, role)
    role = "scores" if role == "run" else "ids" if role == "list" else role
    if _are_word_vectors(lines, first):
        return VectorsFile(lines, hints, lead, role)
    return CsvFile(lines, hints, lead, role)
