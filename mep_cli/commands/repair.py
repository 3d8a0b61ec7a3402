"""`repair`: from a head and the rows that it gets wrong to a mended head's file."""

import time
from dataclasses import replace
from functools import partial

import numpy as np

from mep_cli.commands.heads import (
    Coder,
    Gathered,
    head_output,
    looking_up,
    named_rows,
    output_path,
    tools_for,
)
from mep_cli.commands.reports import Report, dry_run_report, gather_notes
from mep_cli.files.arrays.safetensors import whole_file
from mep_cli.files.heads import HeadNotes
from mep_cli.files.output import open_output
from mep_cli.heads import fit as fitting
from mep_cli.heads import repair as repairing
from mep_cli.job.job import Job
from mep_cli.job.options import RepairOptions, RunOptions
from mep_cli.job.parse import parse_source
from mep_cli.plan.opening import check_hints_apply
from mep_cli.plan.plan import Plan
from mep_cli.plan.sources import Sources
from mep_cli.rows.doubts import Doubts
from mep_cli.rules.dtypes import is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import warning
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.pairing import locate
from mep_cli.shards.splits import check_one_split


def _stored_head(plan: Plan) -> tuple[repairing.Head, HeadNotes]:
    matrix, dtypes, ids = plan.classes.matrix, plan.classes.stored_dtypes, plan.classes.ids
    assert matrix
    if not all(map(is_float, dtypes.values())):
        raise MepError(f"{matrix.name}: is quantised, or holds integers. Give the head as floats.")
    if plan.head and plan.head.has_tags:
        raise MepError(f"{matrix.name}: is a head of tags, which repair cannot mend. Fit it again.")
    notes = replace(plan.head or HeadNotes(), scale=plan.scale).without_cuts()
    bias = None if matrix.bias is None else matrix.bias.astype(dtypes["bias"])
    notes = replace(notes, classes=ids.at(slice(None)).tolist()) if ids else notes
    return repairing.Head(matrix.whole().astype(dtypes["dot"]), bias), notes


def _contradiction(origins: list[Report]) -> MepError:
    named = named_rows(origins)
    if len(origins) == 1:
        return MepError(f"no head of this shape gives {named} the margin. Leave that row out.")
    return MepError(
        f"these rows contradict each other in float32, so that no head serves them all: {named}. "
        "Mend their labels, or leave some of them out."
    )


def _kept(job: Job, keep: str) -> Sources:
    first = parse_source(keep, job.first)
    return locate(
        Job(command="repair", first=first, positives=None, hints=job.hints, shares_hints=True)
    )


def repair(
    job: Job,
    options: RepairOptions,
    output: str | None,
    run: RunOptions,
    all_splits: bool = False,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Report:
    started, margin = time.perf_counter(), options.margin
    fitting.check_options(margin=margin)
    if options.keep is None:
        refuse("is for the rows of --keep. Add that, or leave it out.", give_way=options.give_way)
    kept = [] if options.keep is None else [_kept(job, options.keep)]
    sources = locate(replace(job, shares_hints=bool(kept)))
    kept = [replace(each, head=sources.head) for each in kept]  # It may name their columns.
    path = output_path(output, sources["dot"], "mended", sources, *kept)
    check_one_split(sources.first, all_splits)
    if dry_run:
        report = dry_run_report(sources, partial(head_output, path))
        report["inputs"] += [dry_run_report(each)["inputs"][0] | {"use": "keep"} for each in kept]
        return report
    tools, ran_on, notes = tools_for(run, progress)
    rows, heads = Gathered(), list[tuple[repairing.Head, HeadNotes]]()

    def coding(plan: Plan, doubts: Doubts | None) -> Coder:
        if not heads:
            heads.append(_stored_head(plan))
        return looking_up(plan, doubts, len(heads[0][0].weight))

    with open_output(path) as file:
        notes += rows.read(sources, coding, progress)
        if not (mended := len(rows.vectors)):
            raise MepError(f"{job.first.typed}: no row has a label, so there is nothing to mend.")
        (old, head), *_ = heads
        for each in kept:
            notes += rows.read(each, None, progress)
            check_hints_apply(job.hints, rows.files)
        labels = rows.labels(np.arange(len(old.weight)))
        try:
            whole, cosine = rows.vectors.whole(), options.give_way
            found = repairing.repair(old, whole, labels, margin / (head.scale or 1), tools, cosine)
        except repairing.Contradiction as error:
            raise _contradiction(rows.origins(error.rows.tolist())) from None
        arrays = {key: array for key, array in found.head._asdict().items() if array is not None}
        for part in whole_file(arrays, head.metadata()):
            file.write(part)
    kept_rows = len(rows.vectors) - mended - len(found.gave_way)
    if found.rows_short and not kept_rows:
        fix = "Give rows whose answers must stay to --keep."
        notes.append(warning(f"no rows were kept, so any other answer may have changed. {fix}"))
    return {
        "input": job.first.typed,
        "output": path,
        "rows": mended + rows.skipped,
        "rows_skipped": rows.skipped,
        "rows_mended": found.rows_short,
        "rows_kept": kept_rows,
        "rows_gave_way": len(found.gave_way),
        "gave_way": [
            origin | {"changed": bool(changed)}
            for origin, changed in zip(
                rows.origins((mended + found.gave_way).tolist()),
                np.isin(found.gave_way, found.changed),
                strict=True,
            )
        ],
        "margin": margin,
        "distance": found.distance,
        "classes_moved": found.classes_moved,
        "dtype": old.weight.dtype.name,
        **ran_on,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(notes, 0, 0, 0),
    }
