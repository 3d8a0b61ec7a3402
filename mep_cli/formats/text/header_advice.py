"""What to tell the user where the header of delimited text may have been misjudged."""

from mep_cli.formats.interface import OpenOptions
from mep_cli.formats.text.dialect import Dialect
from mep_cli.formats.text.header import counts_from_zero
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note, warning

_IF_A_ROW = "If it is a row, give it numbers or remove it."


def on_doubt(name: str, dialect: Dialect, options: OpenOptions) -> MepError | Note | None:
    if dialect.doubt is None or options.hints.header is not None:
        return None
    if dialect.doubt == "row may be names":
        return MepError(
            f"{name}: cannot tell whether line {dialect.skipped + 1} is a row or column names. "
            "Add --header or --no-header."
        )
    if dialect.doubt == "header is one word":
        return warning(
            f"{name}: line {dialect.skipped} repeats one word, and was read as the header. "
            f"{_IF_A_ROW} If not, add --header."
        )
    return MepError(
        f"{name}: cannot tell whether line {dialect.skipped} is a row or part of the header. "
        f"{_IF_A_ROW} If not, add --header."
    )


def on_too_few_rows(name: str, dialect: Dialect, options: OpenOptions) -> str:
    if not dialect.header or not dialect.header.written:
        return ""
    taken = f" Line {dialect.skipped} of {name} was taken for a header."
    if not dialect.header.can_be_a_row:
        return f"{taken} {_IF_A_ROW}"
    # The flag would also speak of the scores' file.
    if options.hints.header is None and not (options.lead and options.lead.header_names):
        return f"{taken} If it is a row, add --no-header."
    return f"{taken} If it is a row, put a line of column names above it."


def on_too_many_rows(name: str, dialect: Dialect, options: OpenOptions, first: list[str]) -> str:
    """`first` has the cells of the first row."""
    if dialect.header:
        return ""
    lead_names = options.lead.header_names if options.lead else None
    follows_flag = lead_names in (None, tuple(first)) or (lead_names and counts_from_zero(first))
    fix = "add --header" if follows_flag and options.hints.header is None else "remove it"
    return f" If the first line of {name} is a header, {fix}."
