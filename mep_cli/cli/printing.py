"""Messages, reports and progress. Names from files are only ever printed as plain text."""

import json
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TextIO

from mep_cli.files.cleanup import on_signal
from mep_cli.rules.errors import shortened
from mep_cli.rules.notes import Note

WRONG_ROW, TROUBLE = 1, 2
_MOST_NOTES = 8


def plain(text: str) -> str:
    """With control characters spelled out, so that none can act on the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(plain(shortened(text)).encode(encoding, "backslashreplace").decode(encoding), file=file)


def complain(message: str) -> None:
    with suppress(OSError):
        say(f"mep: {message}", sys.stderr)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def name_margin(margin: float | None) -> str:
    return "their own margins" if margin is None else f"margin {margin}"


def status_of(report: Mapping[str, Any]) -> int:
    """The exit status, after the errors of any shards. Many may have failed in the same words."""
    for error in dict.fromkeys(failure["error"] for failure in report.get("failures", ())):
        complain(error)
    return TROUBLE if report.get("failures") else 0 if report.get("ok", True) else WRONG_ROW


def _folded(notes: Iterable[Note]) -> Iterator[Note]:
    """Most notes start with a file's name and a colon. What many shards share is said once."""
    alike = defaultdict(list)
    for note in notes:
        alike[note.is_warning, note.text.partition(": ")[2] or note.text].append(note)
    for first, *others in alike.values():
        if len(others) < 2:
            yield from (first, *others)
        else:
            yield replace(first, text=first.text.replace(": ", f" and {len(others):,} more: ", 1))


def say_notes(notes: Iterable[Note], quiet: bool) -> None:
    shown = list(_folded(note for note in notes if note.is_warning or not quiet))
    if len(shown) > _MOST_NOTES:  # So that no warning is cut off for a mere note.
        shown.sort(key=lambda note: not note.is_warning)
    for note in shown[:_MOST_NOTES]:
        say(str(note), sys.stderr)
    if len(shown) > _MOST_NOTES:
        say(f"({count(len(shown) - _MOST_NOTES, 'more note')}: see --json)", sys.stderr)


def _strict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, Note | str):
        return shortened(str(value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_json(report: Mapping[str, Any], file: TextIO | None = None) -> None:
    """Strict JSON has no infinity or NaN, so those are null."""
    print(json.dumps(_strict(report), allow_nan=False), file=file or sys.stdout)


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> None:
    """`align` has < or > for each column. Cells are never cut or wrapped, whatever the width."""
    lines = [[plain(cell) for cell in row] for row in [header, *rows] if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            f"{cell:{side}{width}}" for cell, side, width in zip(line, align, widths, strict=True)
        )
        say(f"  {'  '.join(cells)}".rstrip())


def say_summary(
    report: Mapping[str, Any], as_text: Callable[[], None], json: bool, quiet: bool, piped: bool
) -> None:
    """Of a command that writes results, which are `piped` if they took standard output."""
    if json:
        say_json(report, sys.stderr if piped else sys.stdout)
        return
    if not quiet:
        as_text()
    say_notes(report["notes"], quiet)


def _restore_cursor() -> None:
    """Past Python's buffer, since a signal may have interrupted a write to it."""
    os.write(2, b"\r\x1b[2K\x1b[?25h")


@contextmanager
def progress_bar(verb: str, unit: str, hidden: bool) -> Iterator[Callable[..., None]]:
    if hidden or not sys.stderr.isatty():
        yield lambda done, total, unit=unit: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn(verb),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.completed:,.0f} {task.fields[unit]}"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(verb, total=None, unit=unit)
    with on_signal(_restore_cursor), bar:
        yield lambda done, total, unit=unit: bar.update(
            task, completed=done, total=total, unit=unit
        )
