"""`stats`, for a file, a stream or a dataset."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from mep_cli.checks.extremes import Extremes, Marked, out_of_bounds
from mep_cli.checks.gaps import LADDER, Gaps
from mep_cli.checks.ranks import DEPTH
from mep_cli.commands.chart import check_chart, saving_chart
from mep_cli.commands.class_table import format_of_table, write_classes
from mep_cli.commands.measures import Measures, Measuring, has_classes, has_ranks
from mep_cli.commands.reports import (
    Report,
    check_apart,
    check_distinct,
    dry_run_report,
    gather_notes,
    with_matches,
)
from mep_cli.commands.row_table import RowTable, rows_destination
from mep_cli.commands.stages import overlapped
from mep_cli.environment import keep_freed_memory
from mep_cli.job.job import Job
from mep_cli.job.options import StatsOptions
from mep_cli.job.parse import check_margins
from mep_cli.plan.describe import describe_output
from mep_cli.plan.destination import Destination
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.products.shortlist import Needs
from mep_cli.rows.chunk import Batch, Chunk, Cut
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rows.positions import LabelMarker
from mep_cli.rules.dtypes import working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.movement import Movement
from mep_cli.rules.notes import Note, warning
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.outlet import Outlet
from mep_cli.shards.pairing import locate
from mep_cli.shards.running import read_all

_WORST = 10
_NO_GAP_CHANGES = "changes no gap, but for --move positives with --ids and --labels. Leave it out."
_QUANTILES = {
    "min": 0,
    "1%": 0.01,
    "5%": 0.05,
    "25%": 0.25,
    "median": 0.5,
    "75%": 0.75,
    "95%": 0.95,
    "99%": 0.99,
    "max": 1,
}


@dataclass
class Stats:
    gaps: Gaps
    # With `against`: the gaps of the rows that flip, and what each row's gap loses.
    flipped: Gaps
    lost: Gaps
    measures: Measures = field(default_factory=Measures)
    counts: Counter[str] = field(default_factory=Counter)
    unseen: Counter[int | str] = field(default_factory=Counter)  # Labels that a head lacks.
    worst: list[Report] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    @classmethod
    def empty(cls, margins: Sequence[float]) -> "Stats":
        """Without margins, a sweep is chosen at the end."""
        ladder = tuple(margins) or LADDER
        return cls(Gaps(ladder), Gaps(ladder), Gaps(()))

    def add(self, other: "Stats") -> None:
        self.gaps.merge(other.gaps)
        self.flipped.merge(other.flipped)
        self.lost.merge(other.lost)
        self.measures.merge(other.measures)
        self.counts += other.counts
        self.unseen += other.unseen
        self.worst = sorted(self.worst + other.worst, key=lambda low: low["gap"])[:_WORST]
        self.notes += other.notes


def _plain(value: object) -> object:
    """As JSON can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _lowest_rows(
    class_ids: ClassIds | None, batch: Batch, chunk: Chunk, marked: Marked, seen: Extremes
) -> Iterator[Report]:
    """With the columns of their least positive and greatest negative, and any ids and keys."""
    gaps, keys = seen.gap()[0], batch.aligned.keys
    rows = np.flatnonzero(~seen.skipped & ~seen.invalid & (gaps < np.inf))
    if len(rows) > _WORST:
        rows = rows[gaps[rows] <= np.partition(gaps[rows], _WORST)[_WORST]]
    ids = chunk.placed.ids if chunk.placed else chunk.ids
    for index in rows[np.argsort(gaps[rows], kind="stable")[:_WORST]]:
        columns, row = marked.positives_of(index), int(chunk.rows[index])
        ends = {
            "positive": int(columns[chunk.scores[index, columns].argmin()]),
            "negative": int(seen.negatives[index].argmax()),
        }
        if chunk.columns is not None:
            ends = {end: int(chunk.columns[index, at]) for end, at in ends.items()}
        low: Report = {"row": batch.rows.first_row + row, "gap": float(gaps[index]), **ends}
        own = ids[index] if ids is not None else class_ids.ids if class_ids else None
        low |= {} if keys is None else {"key": _plain(keys[row])}
        yield low | {f"{end}_id": _plain(own[at]) for end, at in ends.items() if own is not None}


def _compare(stats: Stats, seen: Extremes, other: Extremes) -> dict[str, np.ndarray]:
    """Returns which rows flip, and what each loses. One that turns invalid flips, and has NaN."""
    (gaps, errors), counted = seen.gap(), ~seen.skipped & ~seen.invalid
    theirs = np.where(other.invalid, np.nan, other.gap()[0])
    flipped = counted & (gaps > 0) & ~(theirs > 0)
    stats.flipped.add(gaps[flipped], errors[flipped])
    # It is reported as a bound, so it is rounded up.
    above = np.where(errors > 0, np.nextafter(gaps, np.inf), gaps)
    stats.flipped.greatest = above[flipped].max(initial=stats.flipped.greatest)
    lost = (gaps - theirs)[counted]
    lost = lost[np.isfinite(lost)]
    stats.lost.add(lost, np.zeros_like(lost))
    return {"flipped": flipped, "gap_lost": gaps - theirs}


def _rivals(chunk: Chunk, marked: Marked, seen: Extremes) -> np.ndarray:
    """Each row's greatest negative, by its position or by the row's own ids."""
    places, ids = seen.negatives.argmax(axis=1)[:, None], chunk.ids
    if (at_bottom := (seen.highest == -np.inf) & ~seen.skipped).any():  # As are the other entries.
        negative = ~marked.mask() & (True if marked.where is None else marked.where)
        places[at_bottom, 0] = negative[at_bottom].argmax(axis=1)
    if ids is not None:
        return np.take_along_axis(chunk.placed.ids if chunk.placed else ids, places, 1)[:, 0]
    return chunk.classes_at(places)[:, 0]


@np.errstate(all="ignore")
def _measure(
    margins: Sequence[float],
    movement: Movement,
    plan: Plan,
    table: RowTable | None,
    measuring: Measuring | None,
    batch: Batch,
) -> tuple[Stats, Iterable[pa.RecordBatch]]:
    stats, measured = Stats.empty(margins), []
    for chunk in batch.chunks:
        scores, marked = chunk.scores, chunk.marked()
        seen = Extremes.of(scores, marked, working_dtype(scores.dtype))
        (gaps, errors), counted = seen.gap(), ~seen.skipped & ~seen.invalid
        stats.gaps.add(gaps[counted], errors[counted])
        if measuring:
            measuring.add(stats.measures, chunk, marked, seen)
        stats.worst += [
            {"shard": plan.shard} | low
            for low in _lowest_rows(plan.classes.ids, batch, chunk, marked, seen)
        ]
        flags = {"skipped": seen.skipped, "invalid": seen.invalid, "right": counted & (gaps > 0)}
        if chunk.placed:
            flags["lacking_a_label"] = np.asarray(chunk.placed.absent.any(axis=1))
        if movement.has_bounds:
            bounds = movement.bounds_in(scores.dtype)
            flags["out_of_bounds"] = counted & out_of_bounds(scores, marked, *bounds)
        if chunk.row_margins is not None:
            flags["meeting_own"] = counted & seen.meets(chunk.row_margins[:, 0])
        columns = {"gap": gaps}
        if (other := chunk.against) is not None:
            columns |= _compare(stats, seen, Extremes.of(other, marked, working_dtype(other.dtype)))
            flags["flipped_beyond_own"] = columns["flipped"] & flags.get("meeting_own", False)
        if table:
            columns["rival"] = _rivals(chunk, marked, seen)
            measured.append((chunk.rows[counted], {k: v[counted] for k, v in columns.items()}))
        stats.counts.update(
            {name: int(flag.sum()) for name, flag in flags.items()}, rows=len(scores)
        )
    return stats, table.lines(batch, measured) if table else ()


def _measuring(plan: Plan, sources: Sources, wants_classes: bool) -> Measuring | None:
    if not (of_classes := has_classes(plan, sources)):
        why = "needs --labels or --mask, and scores whose columns are the classes. Leave it out."
        refuse(why, classes=wants_classes)
    return (
        Measuring(plan, sources.qrels, of_classes, wants_classes)
        if has_ranks(sources.job)
        else None
    )


def stats_file(
    margins: Sequence[float],
    asked: Movement,
    outlet: Outlet | None,
    wants_classes: bool,
    sources: Sources,
    progress: Progress,
) -> Stats:
    stats = Stats.empty(margins)
    with open_plan(sources) as plan, ExitStack() as stack:
        if asked.move != "both" and "ids" not in plan.columns:
            raise MepError(f"--move {_NO_GAP_CHANGES}")
        movement, table, write = plan.views.movement(asked), None, None
        if outlet:
            table = RowTable(plan, outlet.destination)
            write = stack.enter_context(outlet.writing(plan, table.output))
        measuring = _measuring(plan, sources, wants_classes)
        has_tags = bool(plan.head and plan.head.has_tags)
        needs = Needs(
            low=movement.low, high=0 if has_tags else np.inf, ranked=DEPTH * bool(measuring)
        )
        cut = Cut(dtype=plan.inputs.dtype, move=movement.move, needs=needs)
        batches = plan.batches(cut, table.output.reading if table else None)
        work = partial(_measure, margins, movement, plan, table, measuring)
        with overlapped(plan, batches, work) as parts:
            for part, lines in parts:
                stats.add(part)
                if write:
                    write(lines)
                progress(stats.counts["rows"], plan.shapes.rows)
    stats.notes += [*(table.notes if table else ()), *plan.notes]
    stats.counts.update(batches.marker.counted)
    if isinstance(marker := batches.marker, LabelMarker):
        stats.unseen += marker.unseen.labels
        stats.counts.update(
            unseen=marker.unseen.rows, skipped=0 if has_tags else -marker.unseen.rows
        )
    return stats


def _quantiles(gaps: Gaps) -> dict[str, float]:
    found = gaps.quantiles(list(_QUANTILES.values())) if gaps.count else []
    return dict(zip(_QUANTILES, found, strict=False))


def _compares(job: Job) -> bool:
    return job.has("against") or job.has("against_dot")


def _by_margin(found: Stats, margins: Sequence[float], job: Job) -> Iterator[Report]:
    """By default, round margins of the size of the gaps, and of the size of those that flip."""
    gaps, flipped = found.gaps, found.flipped
    counted: list[tuple[float | None, int, int]] = [
        (None, found.counts["meeting_own"], found.counts["flipped_beyond_own"])
    ]
    if not job.has("row_margins"):
        sweep = margins or sorted({*gaps.sweep(), *(flipped.sweep() if flipped.count else ())})
        counted = [(m, gaps.rows_meeting(m), flipped.rows_meeting(m)) for m in sweep]
    for margin, rows, flips in counted:
        entry = {"margin": margin, "rows": rows, "share": rows / gaps.count}
        yield entry | {"rows_flipped": flips} if _compares(job) else entry


def _report(found: Stats, margins: Sequence[float], movement: Movement, job: Job) -> Report:
    gaps, counts = found.gaps, found.counts
    edges, heights = gaps.histogram(bins=20) if gaps.count else np.empty((2, 0))
    report: Report = {
        **found.measures.report(),
        "rows": counts["rows"],
        "rows_skipped": counts["skipped"],
        "rows_invalid": counts["invalid"],
        "rows_right": counts["right"],
        "quantiles": _quantiles(gaps),
        "histogram": {"edges": edges.tolist(), "counts": heights.tolist()},
        "margins": list(_by_margin(found, margins, job)) if gaps.count else [],
        "worst": found.worst,
        "notes": gather_notes(found.notes, counts["rows"], counts["skipped"], counts["invalid"]),
    }
    if found.unseen:
        report["rows_unseen"] = counts["unseen"]
        report["labels_unseen"] = [label for label, _ in found.unseen.most_common()]
        listed = ", ".join(repr(label)[:60] for label in report["labels_unseen"][:_WORST])
        more = f" and {len(found.unseen) - _WORST:,} more" * (len(found.unseen) > _WORST)
        unseen = f"the head has never seen the label(s) {listed}{more}"
        if not gaps.count:
            fix = "Check the labels or, if they count its classes, add --labels-are positions."
            raise MepError(f"{unseen}, and no row has others. {fix}")
        report["notes"].append(warning(f"{unseen}. Their rows count as wrong."))
    if job.layout.lower_is_better:
        report["lower_is_better"] = True
    if movement.has_bounds:
        report["rows_out_of_bounds"] = counts["out_of_bounds"]
    if _compares(job):
        report["rows_flipped"] = found.flipped.count
        report["greatest_gap_flipped"] = found.flipped.greatest if found.flipped.count else None
        report["gap_lost"] = _quantiles(found.lost)
    if lacking := counts["lacking_a_label"]:
        absent = f"A label is absent in {lacking:,} invalid row{'s' * (lacking > 1)}."
        report["notes"].append(Note(f"{absent} Give the labels' own scores to --label-scores."))
    return report


def _check_options(job: Job, options: StatsOptions) -> None:
    if not (options.move == "positives" and job.has("labels")):
        refuse(_NO_GAP_CHANGES, move=options.move)
    if job.has("against"):
        why = "cannot go with --against, which has no score for a label that is absent."
        refuse(f"{why} Leave one out.", move=options.move)
    check_margins(options.margin or [], job)


def _dry_run(
    destination: Destination | None, sources: Sources, wants_classes: bool, plan: Plan
) -> Report:
    _measuring(plan, sources, wants_classes)
    return describe_output(RowTable(plan, destination).output) if destination else {}


def stats(
    job: Job, options: StatsOptions, dry_run: bool = False, progress: Progress = no_progress
) -> Report:
    _check_options(job, options)
    movement, margins = (
        Movement.of(options.move or "both", options.bounds),
        sorted(set(options.margin or ())),
    )
    sources, found = locate(job), Stats.empty(margins)
    others = {"--classes": options.classes, "--plot": options.plot}
    destination = rows_destination(options.rows, sources, others)
    if options.classes is not None:
        format_of_table(options.classes)
        check_apart(options.classes, sources)
        check_distinct(others)
    check_chart(options.plot, sources)
    if dry_run:
        return dry_run_report(
            sources, partial(_dry_run, destination, sources, bool(options.classes))
        )
    keep_freed_memory()  # Each batch makes several arrays of its size.
    with (
        saving_chart(options.plot) as draw,
        Outlet(destination) if destination else nullcontext() as outlet,
    ):
        # A table that lacked a shard would pass for the whole dataset's.
        work = partial(stats_file, margins, movement, outlet, bool(options.classes))
        needs_all = bool(outlet or options.classes)
        failures, notes = read_all(sources, work, found.add, progress, needs_all)
        found.notes += notes
        report = _report(found, margins, movement, job) | {"failures": failures}
        report = with_matches(report, sources, found.counts)
        draw(found.gaps, report)
        if options.classes:
            write_classes(options.classes, found.measures.tally, found.measures.names)
        if outlet:
            outlet.finish()
    return report
