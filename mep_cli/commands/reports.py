"""What the reports of all commands have in common."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from mep_cli.files import paths
from mep_cli.rows.head import check_scale
from mep_cli.rows.inputs import open_inputs
from mep_cli.rows.matches import COUNTED
from mep_cli.rows.qrels import read_qrels
from mep_cli.rows.sources import Sources, parse_sources
from mep_cli.rows.stages import Progress
from mep_cli.rules.dtypes import dtype_named, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.notes import Note, warning
from mep_cli.shards.listing import would_hold
from mep_cli.shards.pairing import with_whole_datasets
from mep_cli.shards.running import read_all

Report = dict[str, Any]  # What --json prints.


def sources_of(command: str, first: str, options: Mapping[str, Any]) -> Sources:
    """Also checks the margins, of which `stats` may have several."""
    margins = options.get("margin")
    if margins is not None and "row_margins" in options:
        raise MepError("give --margin or --row-margins, and not both.")
    dtype = options.get("dtype") if command == "project" else None
    enforced_margin(
        0 if margins is None else margins, working_dtype(dtype_named(dtype or "float64"))
    )
    check_scale(options.get("scale"), "--scale")
    sources = parse_sources(first, options, command)
    if qrels := sources.qrels:
        least = options.get("min_grade", 1)
        judged = read_qrels(qrels.path, qrels.name, least, sources.hints.encoding)
        sources = replace(sources, judged=judged)
    return with_whole_datasets(sources)


def with_matches(report: Report, sources: Sources, counts: Mapping[str, int]) -> Report:
    """What the qrels have and the rows lack, and the other way round."""
    if not sources.judged:
        return report
    judged, without, positives, found = (int(counts[name]) for name in COUNTED)
    missing = {
        "rows_without_qrels": (report["rows"] - judged, "Queries with no positive in the qrels"),
        "rows_without_positive": (without, "Queries whose positives are all missing"),
        "positives_missing": (positives - found, "Positives missing from their query's documents"),
        "queries_missing": (
            max(0, len(sources.judged.positives) - judged),
            "Queries that only the qrels have",
        ),
    }
    notes = [Note(f"{what}: {count:,}.") for count, what in missing.values() if count]
    report = report | {key: count for key, (count, _) in missing.items()}
    return report | {"notes": [*report["notes"], *notes]}


def check_apart(output: str | None, sources: Sources) -> None:
    """Of one file that is written for all the inputs."""
    for source in sources.all.values() if output else ():
        paths.check_not_an_input(str(output), source.files)
        if (
            source.is_dataset
            and not paths.is_stream(str(output))
            and would_hold(source.path, str(output))
        ):
            raise MepError(
                f"{output}: is in the dataset {source.path}, and would be read as a shard of it. "
                "Write it somewhere else."
            )


def read_whole(
    sources: Sources, work: Callable[[Sources, str | None, Progress], list[Note]], bar: Progress
) -> list[Note]:
    """For a result that is of no use without all of a dataset's shards."""
    notes: list[Note] = []
    failures, of_dataset = read_all(sources, work, notes.extend, bar, open_inputs)
    for failure in failures[:1]:
        raise MepError(failure["error"])
    return of_dataset + notes


def refuse(options: Mapping[str, Any], names: str, why: str) -> None:
    """No flag is accepted and then ignored."""
    for name in names.split():
        if options.get(name) not in (None, False):
            raise MepError(f"--{name.replace('_', '-')} {why}")


def gather_notes(notes: Iterable[Note], rows: int, skipped: int, invalid: int) -> list[Note]:
    """Each of a run's notes once, after a warning if it could do nothing with any row."""
    if 0 < rows == skipped:
        problem = "every row lacks a positive or a negative. Check the mask or the labels."
    elif 0 < rows == skipped + invalid:
        problem = f"every row is invalid{' or skipped' if skipped else ''}. Check the scores."
    else:
        return list(dict.fromkeys(notes))
    return list(dict.fromkeys([warning(problem), *notes]))
