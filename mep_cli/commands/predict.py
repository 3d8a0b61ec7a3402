"""`predict`: each row's best classes under a linear head."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mep_cli.commands.reports import Report, gather_notes
from mep_cli.commands.stages import overlapped
from mep_cli.commands.writing import Writing
from mep_cli.engine.choice import products_on
from mep_cli.files import lists
from mep_cli.job.job import Job
from mep_cli.job.options import OutputOptions
from mep_cli.plan.destination import Destination
from mep_cli.plan.output import OutputPlan, new_result, table_output
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.products.shortlist import Needs
from mep_cli.rows.chunk import Batch, Chunk, Cut
from mep_cli.rows.top import own_top
from mep_cli.rules.errors import MepError
from mep_cli.rules.heads import check_finite
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.shards.outlet import Outlet
from mep_cli.shards.pairing import locate
from mep_cli.shards.task import RowCommand, Summary


def _temperature(plan: Plan) -> float:
    return (plan.head and plan.head.temperature) or 1


@np.errstate(all="ignore")
def _answers(plan: Plan, batch: Batch, chunk: Chunk, top: int) -> list[np.ndarray]:
    """The rows, the best classes, their probabilities and the gaps. A tie goes to the first."""
    scores, name, numbers = chunk.scores, plan.first.name, batch.rows.first_row + chunk.rows
    if not np.isfinite(highest := scores.max(axis=1, keepdims=True)).all():
        assert chunk.embeddings is not None
        check_finite(chunk.embeddings, name, numbers)
        row = numbers[np.isfinite(highest).argmin()]
        raise MepError(f"{name}: the scores of row {row} overflow. Mend or remove that row.")
    count = max(top, 2)
    best = np.nonzero(own_top(scores, None, count))[1].reshape(-1, count)
    order = np.argsort(-np.take_along_axis(scores, best, 1), kind="stable")
    best = np.take_along_axis(best, order, 1)
    leading = np.take_along_axis(scores, best, 1)
    softmax = chunk.probabilities
    if softmax is None:
        softmax = np.exp((scores - highest) / _temperature(plan))
        softmax /= softmax.sum(axis=1, keepdims=True)
    probabilities = np.take_along_axis(softmax, best[:, :top], 1)
    return [
        chunk.rows,
        chunk.classes_at(best[:, :top]),
        probabilities,
        leading[:, 0] - leading[:, 1],
    ]


def _predicted(
    plan: Plan, output: OutputPlan, top: int | None, batch: Batch
) -> tuple[list[pa.RecordBatch], int]:
    dtype = plan.inputs.dtype
    parts = [_answers(plan, batch, chunk, top or 1) for chunk in batch.chunks]
    nothing = [np.empty((0, top or 1), int), np.empty((0, top or 1), dtype), np.empty(0, dtype)]
    rows, *answers = map(np.concatenate, zip([np.empty(0, int), *nothing], *parts, strict=True))
    order = np.argsort(rows, kind="stable")  # A row that a shortlist did not settle came later.
    best, probabilities, gaps = (each[order] for each in answers)
    best = plan.classes.ids.at(best) if plan.classes.ids else best
    answers = [best, probabilities, gaps] if top else [best[:, 0], probabilities[:, 0], gaps]
    columns = [batch.nested(lists.from_dense(each)) for each in answers]
    return output.unfolded(batch, columns), len(batch.rows)


def _answers_output(plan: Plan, destination: Destination, top: int | None) -> OutputPlan:
    matrix, ids, dtype, first = plan.classes.matrix, plan.classes.ids, plan.inputs.dtype, plan.first
    assert matrix
    if (classes := len(matrix.vectors)) < (top or 0):
        raise MepError(f"{matrix.name}: has only {classes:,} classes. Lower --top.")
    rows = plan.shapes.scores[:-1] or (1,)
    shape = (*rows, top) if top else rows
    prediction = new_result(
        first, "prediction", ids.at(slice(0)).dtype if ids else np.dtype(np.int64), shape
    )
    results = [
        replace(prediction, drops_origin=True),
        new_result(first, "probability", dtype, shape),
        new_result(first, "gap", dtype, rows),
    ]
    return table_output(plan, destination, "answers", results)


def predict_file(
    top: int | None, device: str, outlet: Outlet, sources: Sources, progress: Progress
) -> Summary:
    with open_plan(sources) as plan:
        output = _answers_output(plan, outlet.destination, top)
        summary = Summary(plan.first.name, output.path)
        with outlet.writing(plan, output) as write:
            products = products_on(device)
            needs = Needs(negatives=max(top or 1, 2), temperature=_temperature(plan))
            batches = plan.batches(
                Cut(dtype=plan.inputs.dtype, needs=needs), output.reading, products
            )
            with overlapped(plan, batches, partial(_predicted, plan, output, top)) as answered:
                for lines, rows in answered:
                    write(lines)
                    summary.counts[0] += rows
                    progress(summary.rows, plan.shapes.rows)
    summary.notes = [*plan.notes, *output.placing.notes]
    summary.facts = {"classes": batches.classes, "device": products.name}
    return summary


def predict(
    job: Job,
    top: int | None,
    output: OutputOptions,
    device: str,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Report:
    started = time.perf_counter()
    command = RowCommand(
        write=partial(predict_file, top, device),
        output_of=partial(_answers_output, top=top),
        check_engine=partial(products_on, device),
        options={"content": "answers", "top": top},
        needs_table=True,
        adds_columns=True,
    )
    writing = Writing.of(command, locate(job), output)
    if dry_run:
        return writing.dry_run()
    summary, of_dataset = writing.write(progress)
    return {
        "input": job.first.typed,
        "output": summary.output,
        "rows": summary.rows,
        **{name: summary.facts.get(name) for name in ("classes", "device")},
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(summary.notes, 0, 0, 0),
    } | of_dataset
