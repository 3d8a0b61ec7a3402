"""`fit`: from labelled embeddings to a head's file."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from mep_cli.commands.heads import (
    Coder,
    Coding,
    Gathered,
    check_mask,
    head_output,
    named_rows,
    output_path,
    tools_for,
)
from mep_cli.commands.reports import Report, dry_run_report, gather_notes
from mep_cli.commands.row_table import WaitingTable, rows_destination
from mep_cli.files.arrays.safetensors import whole_file
from mep_cli.files.columns import Columns
from mep_cli.files.heads import HeadNotes
from mep_cli.files.output import open_output
from mep_cli.heads import fit as fitting
from mep_cli.heads.examples import Labelled
from mep_cli.heads.state import ClassLists
from mep_cli.job.job import Job
from mep_cli.job.options import FitOptions, RunOptions
from mep_cli.plan.order import names_classes
from mep_cli.plan.plan import Plan
from mep_cli.rows import values
from mep_cli.rows.doubts import Doubts
from mep_cli.rows.labels import FoundClasses, LabelReader
from mep_cli.rules.cuts import cut_for_accuracy
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import warning
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.pairing import locate
from mep_cli.shards.splits import check_one_split

_WORST, _USUAL_ACCURACIES = 10, (0.9, 0.95, 0.99)


def _balancing(labels: ClassLists, weights: np.ndarray, classes: int) -> np.ndarray:
    """A weight for each class. Their mean over the labels is 1."""
    sizes = np.bincount(labels.ids, weights[labels.owners], classes)
    return sizes[sizes > 0].mean() / np.where(sizes > 0, sizes, 1)


def _finding(found: FoundClasses) -> Coding:
    width = 0  # That of the first row of a mask.

    def of_mask(mask: values.Lists, columns: Columns) -> values.Lists:
        nonlocal width
        width = width or int(next(filter(None, mask.lengths), 0))
        check_mask(mask, width, columns.name)
        return found.of_mask(mask, columns.keys if names_classes(columns) else ())

    def coding(plan: Plan, doubts: Doubts | None) -> Coder:
        if not (meaning := plan.marking.labels):
            return Coder(partial(of_mask, columns=plan.columns["mask"]))
        reader = LabelReader(meaning.rules)
        return Coder(partial(found.of_labels, reader=reader), reader.check_end)

    return coding


def _warnings(found: fitting.Fit, rows: Gathered, penalty: float | None) -> Iterator[str]:
    if not found.converged:
        yield found.why_unfinished
    if far := named_rows(rows.origins(found.outliers.tolist())):
        yield f"far from all the other rows, and perhaps damaged: {far}."
    held = found.held_out
    if held.commonest_share and (held.accuracy or 0) <= held.commonest_share:
        yield (
            "on the held-out rows, the head is no better than always giving the commonest class. "
            "Check that the labels are not in another order than the embeddings."
        )
    if not held.rows:
        guessed = "the temperature is" if penalty else "the penalty and the temperature are"
        yield f"no class has two rows, so none was held out: {guessed} a guess."


def _worst(
    found: fitting.Fit, rows: Gathered, labels: ClassLists, classes: Sequence
) -> list[Report]:
    """The rows that a head which never saw them gets most wrong."""
    assert found.gaps is not None and found.rivals is not None
    lowest = np.argsort(found.gaps, kind="stable")[:_WORST]
    lowest = lowest[found.gaps[lowest] <= 0]
    return [
        origin
        | {
            "gap": float(found.gaps[row]),
            "labels": [classes[id_] for id_ in labels.take(np.array([row])).ids],
            "rival": classes[found.rivals[row]],
        }
        for row, origin in zip(lowest.tolist(), rows.origins(lowest.tolist()), strict=True)
    ]


def _of_held_out(held: fitting.HeldOut, classes: Sequence, are_tags: bool) -> Report:
    report = {"rows_held_out": held.rows, "held_out_accuracy": held.accuracy}
    lines = {aim: cut_for_accuracy(held.accuracy_cuts or [], aim) for aim in _USUAL_ACCURACIES}
    return report | {
        "confused": [
            {"label": classes[label], "taken_for": classes[rival], "rows": round(count)}
            for label, rival, count in held.confused
        ],
        "answered": [{"accuracy": aim, "share": line[2]} for aim, line in lines.items() if line],
        **({"held_out_micro_f1": held.micro_f1} if are_tags else {}),
    }


def _dry_run(path: str, table: WaitingTable | None, plan: Plan) -> Report:
    if table:
        table.for_file(plan)  # It refuses what the real run would.
    return head_output(path, plan)


def _check_has_rows(rows: Gathered, job: Job) -> None:
    if (weights := job.sources.get("weights")) and not len(rows.vectors):
        raise MepError(f"{weights.typed}: no row with a label has a weight above 0. Check it.")


def fit(
    job: Job,
    options: FitOptions,
    output: str | None,
    run: RunOptions,
    all_splits: bool = False,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Report:
    started, margin, penalty = time.perf_counter(), options.margin, options.penalty
    fitting.check_options(penalty=penalty, margin=margin, tolerance=options.tolerance)
    sources = locate(job)
    if options.tags:
        refuse("is not for --tags. Leave it out, or give --weights.", balanced=options.balanced)
    path = output_path(output, sources.first, "head", sources)
    check_one_split(sources.first, all_splits)
    destination = rows_destination(options.rows, sources, {"-o": path})
    table = WaitingTable(destination) if destination else None
    if dry_run:
        return dry_run_report(sources, partial(_dry_run, path, table))
    tools, ran_on, notes = tools_for(run, progress)
    names, rows = FoundClasses(job.labels_are), Gathered(options.tags, table)
    with open_output(path) as file, table.outlet if table else nullcontext():
        notes += rows.read(sources, _finding(names), progress)
        _check_has_rows(rows, job)
        classes, positions = names.sorted(rows.labels_name)
        if not len(rows.vectors):
            raise MepError(f"{rows.labels_name}: no row has a class. Check the mask.")
        labels, weights = rows.labels(positions), rows.weights
        head = HeadNotes(
            classes, list(rows.columns) or None, margin, class_label=names.are_numbered
        )
        head.metadata()  # It may be too long.
        of_classes = (
            _balancing(labels, weights, len(classes)) if options.balanced else np.ones(len(classes))
        )
        found = fitting.fit(
            Labelled(rows.vectors.whole(), labels, weights, of_classes, rows.keys, options.tags),
            penalty=penalty,
            margin=margin,
            tolerance=options.tolerance,
            seed=options.seed,
            tools=tools,
            judges_rows=bool(table),
        )
        head = replace(
            head,
            penalty=found.penalty,
            temperature=found.temperature,
            accuracy_cuts=found.held_out.accuracy_cuts,
            score_cuts=found.held_out.score_cuts,
            tag_odds=found.held_out.odds if options.tags else None,
        )
        for part in whole_file({"weight": found.weight, "bias": found.bias}, head.metadata()):
            file.write(part)
        if table and found.gaps is not None and found.rivals is not None:
            notes += table.finish(found.gaps, found.rivals, classes)
    notes += map(warning, _warnings(found, rows, penalty))
    return {
        "input": job.first.typed,
        "output": path,
        "rows": len(rows.vectors) + rows.skipped,
        "rows_skipped": rows.skipped + (0 if options.tags else int((labels.sizes == 0).sum())),
        "classes": len(classes),
        "width": rows.vectors.width,
        "margin": margin,
        "penalty": found.penalty,
        "scaling": found.scaling,
        "temperature": found.temperature,
        **_of_held_out(found.held_out, classes, options.tags),
        "objective": found.objective,
        "duality_gap": found.duality_gap,
        "converged": found.converged,
        "share_meeting_margin": found.share_meeting_margin,
        **({"worst": _worst(found, rows, labels, classes)} if table else {}),
        **ran_on,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(notes, 0, 0, 0),
    }
