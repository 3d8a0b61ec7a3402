"""`predict`: each row's best classes under a linear head."""

import time
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mep_cli.commands.reports import Report, check_apart, gather_notes, read_whole, sources_of
from mep_cli.environment import keep_freed_memory
from mep_cli.files.results import Placing
from mep_cli.rows.batches import Batches
from mep_cli.rows.chunk import Batch, Chunk
from mep_cli.rows.destination import parse_destination
from mep_cli.rows.engine import products_on
from mep_cli.rows.inputs import Inputs, open_inputs
from mep_cli.rows.marks import own_top
from mep_cli.rows.sources import Sources
from mep_cli.rows.stages import Progress, no_progress, overlapped
from mep_cli.rows.table import NewColumn, values_beside, writing_table
from mep_cli.rules.errors import MepError
from mep_cli.rules.heads import check_finite
from mep_cli.rules.notes import Note


@np.errstate(all="ignore")
def _answers(inputs: Inputs, batch: Batch, chunk: Chunk, top: int) -> list[np.ndarray]:
    """The best classes, their probabilities and the gaps. Of equal scores the first is better."""
    scores, name, numbers = chunk.scores, inputs.first.name, batch.rows.first_row + chunk.rows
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
    head = inputs.sources.head
    odds = np.exp((scores - highest) / ((head and head.temperature) or 1))
    probabilities = np.take_along_axis(odds, best[:, :top], 1) / odds.sum(axis=1, keepdims=True)
    return [best[:, :top], probabilities, leading[:, 0] - leading[:, 1]]


def _predicted(
    inputs: Inputs, placing: Placing, top: int | None, batch: Batch
) -> tuple[list[pa.RecordBatch], int]:
    parts = [_answers(inputs, batch, chunk, top or 1) for chunk in batch.chunks]
    nothing = [np.empty((0, top or 1), int), np.empty((0, top or 1), inputs.dtype)]
    columns = zip([*nothing, np.empty(0, inputs.dtype)], *parts, strict=True)
    best, probabilities, gaps = map(np.concatenate, columns)
    best = inputs.class_ids.at(best) if inputs.class_ids else best
    answers = (best, probabilities, gaps) if top else (best[:, 0], probabilities[:, 0], gaps)
    new = list(map(batch.column_of, [*answers, *values_beside(inputs, batch)]))
    return list(placing.batches(batch.aligned.carried, new)), len(batch.rows)


def predict(embeddings: str, progress: Progress = no_progress, **options: Any) -> Report:
    """`options` are those of the command line."""
    started, top = time.perf_counter(), options.pop("top", None)
    sources = sources_of("predict", embeddings, options)
    destination = parse_destination(options.get("output"), options.get("to"), is_dataset=False)
    if sources.first.is_dataset and not destination.path:
        raise MepError(f"{embeddings}: is a dataset. Name one file for its answers with -o.")
    check_apart(destination.path, sources)
    keep_freed_memory()
    report: Report = {"input": embeddings, "rows": 0, "classes": None, "device": None}

    def work(sources: Sources, shard: str | None, progress: Progress) -> list[Note]:
        with open_inputs(sources) as inputs:
            assert inputs.matrix
            if (classes := len(inputs.matrix.vectors)) < (top or 0):
                raise MepError(f"{inputs.matrix.name}: has only {classes:,} classes. Lower --top.")
            of_ids = inputs.class_ids.at(slice(0)).dtype if inputs.class_ids else np.dtype(np.int64)
            new = {
                "prediction": NewColumn(of_ids, top),
                "probability": NewColumn(inputs.dtype, top),
            }
            dropped = {column.place for column in inputs.first.columns if not column.path}
            placing = table.start(inputs, shard, new | {"gap": NewColumn(inputs.dtype)}, dropped)
            batches, rows = Batches(inputs, inputs.dtype, carried=placing.carried), 0
            device = products_on(options.get("device", "auto"))
            batches.multiply = device.multiplier_for(inputs.matrix)
            with overlapped(inputs, batches, partial(_predicted, inputs, placing, top)) as done:
                for parts, count in done:
                    table.write(parts, inputs.first.file.name)
                    progress(rows := rows + count, inputs.rows)
        report.update(rows=report["rows"] + rows, classes=classes, device=device.name)
        return [*inputs.notes, *placing.notes]

    with writing_table(destination, "answers") as table:
        notes = read_whole(sources, work, progress)
    return report | {
        "output": table.path,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(notes, 0, 0, 0),
    }
