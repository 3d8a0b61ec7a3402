"""Reads a file of qrels, from any table."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from mep_cli.files import paths
from mep_cli.files.bytes import ByteReader
from mep_cli.files.columns import select
from mep_cli.files.file import File
from mep_cli.files.formats import open_file
from mep_cli.plan.feeds import feeds_of
from mep_cli.rows import values
from mep_cli.rows.matches import words_of
from mep_cli.rows.read import read
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.qrels import Qrels, qrels_columns


def _may_start_with_an_index(file: File) -> bool:
    """In TREC's qrels, queries repeat, or else the second column has one value."""
    first, second = (file.sample(place).to_pylist() for place in (0, 1))
    are_numbers = all(str(cell).isdecimal() for cell in first)
    return are_numbers and len(set(first)) == len(first) and len(set(second)) > 1


def _column_names(file: File, listed: str | None) -> list[str]:
    names = listed.split(",") if listed else []
    if not listed and file.has_header:
        names = qrels_columns(file.names)
    elif not listed and file.is_table:
        width = len(file.names)
        while width > 3 and not any(file.sample(width - 1).to_pylist()):  # A delimiter at the end.
            width -= 1
        names = {3: ["0", "1", "2"], 4: ["0", "2", "3"]}.get(width, [])
        if width == 4 and _may_start_with_an_index(file):
            raise MepError(
                f"{file.name}: cannot tell whether its first column has the queries, or only "
                "numbers the lines. Name the query, the document and the grade by their positions, "
                "as FILE:0,2,3 or FILE:1,2,3."
            )
    if len(names) != 3 or not file.is_table:
        raise MepError(
            f"{file.name}: has the columns {', '.join(file.names[:12])}, but qrels are lines of "
            "query, iteration, document and grade, or of query, document and grade. Check the "
            "file, or name those three columns, as in FILE:query,document,grade."
        )
    return names


def _lines_in(file: File, listed: str | None) -> Iterator[tuple[str, str, float]]:
    query, document, grade = _column_names(file, listed)
    columns = {
        "query": select(file, query, "keys"),
        "document": select(file, document, "keys"),
        "grade": select(file, grade, "numbers"),
    }
    count = 0
    for batch in read(feeds_of(columns)):
        *ids, grades = (Lists.of(batch.values[k], each.dtype) for k, each in columns.items())
        if {each.width for each in (*ids, grades)} != {1}:
            raise MepError(f"{file.name}: has lists. Give one query, document and grade a line.")
        numbers = values.as_floats(grades, FLOAT64).values.tolist()
        for line in zip(*(words_of(each, file.name) for each in ids), numbers, strict=True):
            if None in line or line[2] != line[2]:
                raise MepError(
                    f"{file.name}: row {count} lacks an id or a grade. Mend or remove it."
                )
            count += 1
            yield line


def read_qrels(path: str, listed: str | None, least: float, encoding: str | None) -> Qrels:
    if paths.is_folder(path) or paths.is_glob(path):
        raise MepError(f"{path}: give --qrels one file, such as qrels/train.tsv.")
    watch = paths.Watch([path])
    try:
        with closing(ByteReader.open(path)) as reader:
            file = open_file(reader, Hints(encoding=encoding), role="qrels")
            qrels = Qrels.of(file.name, _lines_in(file, listed), least, "--min-grade")
    except MepError as error:  # It may advise options that speak only of other files.
        problem = re.sub(r" (Add|If [^.]*, add) --(footer|delimiter|quote).*", "", str(error))
        raise MepError(problem if problem == str(error) else f"{problem} Mend the file.") from None
    watch.check()
    return replace(qrels, notes=tuple(file.notes))
