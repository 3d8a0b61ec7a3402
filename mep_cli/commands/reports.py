"""What the reports of all commands have in common."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from mep_cli.files import paths
from mep_cli.plan.describe import describe
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.rows.matches import COUNTED
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note, warning
from mep_cli.shards.listing import would_hold
from mep_cli.shards.one_table import Opener
from mep_cli.shards.pairing import list_shards

Report = dict[str, Any]  # What --json prints.


def with_matches(report: Report, sources: Sources, counts: Mapping[str, int]) -> Report:
    """What the qrels have and the rows lack, and the other way round."""
    if not sources.qrels:
        return report
    judged, without, positives, found = (int(counts[name]) for name in COUNTED)
    missing = {
        "rows_without_qrels": (report["rows"] - judged, "Queries with no positive in the qrels"),
        "rows_without_positive": (without, "Queries whose positives are all missing"),
        "positives_missing": (positives - found, "Positives missing from their query's documents"),
        "queries_missing": (
            max(0, len(sources.qrels.positives) - judged),
            "Queries that only the qrels have",
        ),
    }
    notes = [Note(f"{what}: {count:,}.") for count, what in missing.values() if count]
    report = report | {key: count for key, (count, _) in missing.items()}
    return report | {"notes": [*report["notes"], *notes]}


def dry_run_report(
    sources: Sources,
    more: Callable[[Plan], Report] = lambda plan: {},  # The keys that the command adds.
    open_: Opener = open_plan,
) -> Report:
    """The plan of a file, or of a dataset's first shard that has rows."""

    def described(own: Sources) -> Report:
        with open_(own) as plan:
            plan.check_start()
            found: Report = describe(plan, own.has_vectors) | more(plan)
            return found | {"notes": [*plan.notes, *found.get("notes", ())]}

    report: Report = {"dry_run": True, "input": sources.first.path, "shards": None}
    report |= {"projection": None, "output": None}
    if not sources.first.is_dataset:
        return report | described(sources)
    _, shards, notes = list_shards(sources)
    for shard in shards:
        if found := shard.unless_empty(partial(described, shard.sources)):
            found["unsettled"] += ["whether the other shards are like this one"] * (len(shards) > 1)
            return report | found | {"shards": len(shards), "notes": [*notes, *found["notes"]]}
    raise MepError(f"{sources.first.path}: has no rows. Check the path.")


def check_apart(output: str | None, sources: Sources) -> None:
    """Of one file that is written for all the inputs."""
    if not output:
        return
    paths.check_not_an_input(output, sources.files)
    for at in () if paths.is_stream(output) else sources.by_use.values():
        if at.is_dataset and would_hold(at.path, output):
            raise MepError(
                f"{output}: is in the dataset {at.path}, and would be read as a shard of it. "
                "Write it somewhere else."
            )


def check_distinct(outputs: Mapping[str, str | None]) -> None:
    """Of a command's outputs, by their flags."""
    taken: dict[str, str] = {}
    for flag, path in outputs.items():
        place = "-" if path and paths.is_standard_output(path) else path and paths.real(path)
        if place and (other := taken.setdefault(place, flag)) != flag:
            raise MepError(f"{other} and {flag} both write to {path}. Give one another name.")


def gather_notes(notes: Iterable[Note], rows: int, skipped: int, invalid: int) -> list[Note]:
    """Each of a run's notes once, after a warning if it could do nothing with any row."""
    if 0 < rows == skipped:
        problem = "every row lacks a positive or a negative. Check the mask or the labels."
    elif 0 < rows == skipped + invalid:
        problem = f"every row is invalid{' or skipped' if skipped else ''}. Check the scores."
    else:
        return list(dict.fromkeys(notes))
    return list(dict.fromkeys([warning(problem), *notes]))
