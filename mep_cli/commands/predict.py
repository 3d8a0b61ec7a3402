"""`predict`: each row's best classes under a linear head."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mep_cli.commands.reports import Report, gather_notes
from mep_cli.commands.stages import overlapped
from mep_cli.commands.writing import Writing
from mep_cli.engine.choice import products_on
from mep_cli.files import lists
from mep_cli.files.heads import HeadNotes
from mep_cli.job.job import Job
from mep_cli.job.options import AnswerOptions, OutputOptions
from mep_cli.plan.destination import Destination
from mep_cli.plan.output import OutputPlan, new_result, table_output
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.products.shortlist import Needs
from mep_cli.rows.chunk import Batch, Chunk, Cut
from mep_cli.rows.top import own_top
from mep_cli.rules.cuts import least_probability, least_score
from mep_cli.rules.errors import MepError
from mep_cli.rules.heads import check_finite
from mep_cli.rules.progress import Progress, no_progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.outlet import Outlet
from mep_cli.shards.pairing import locate
from mep_cli.shards.task import RowCommand, Summary

_ANSWERED, _UNANSWERED = 0, 1  # Places among a summary's counts.


class _Answers(NamedTuple):
    """Of some of a batch's rows."""

    rows: np.ndarray
    counts: np.ndarray  # How many classes each is given.
    gaps: np.ndarray
    scores: np.ndarray
    # End to end, with each row's best first.
    classes: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["_Answers"], dtype: np.dtype) -> "_Answers":
        """In the order of the rows. One that a shortlist did not settle came later."""
        ints, floats = np.empty(0, int), np.empty(0, dtype)
        nothing = ints, ints, floats, floats, ints, floats
        rows, counts, gaps, scores, *listed = map(np.concatenate, zip(nothing, *parts, strict=True))
        order, owners = (
            np.argsort(rows, kind="stable"),
            np.argsort(rows.repeat(counts), kind="stable"),
        )
        classes, probabilities = (each[owners] for each in listed)
        return cls(rows[order], counts[order], gaps[order], scores[order], classes, probabilities)


def _highest(plan: Plan, batch: Batch, chunk: Chunk) -> np.ndarray:
    if np.isfinite(highest := chunk.scores.max(axis=1)).all():
        return highest
    assert chunk.embeddings is not None
    name, numbers = plan.first.name, batch.rows.first_row + chunk.rows
    check_finite(chunk.embeddings, name, numbers)
    row = numbers[at := np.isfinite(highest).argmin()]
    if plan.classes.matrix and plan.classes.matrix.is_cosine and not chunk.embeddings[at].any():
        raise MepError(f"{name}: row {row} is zero, and so has no cosine. Mend or remove it.")
    raise MepError(f"{name}: the scores of row {row} overflow. Mend or remove that row.")


@np.errstate(all="ignore")
def _best_classes(chunk: Chunk, highest: np.ndarray, head: HeadNotes, top: int) -> _Answers:
    """Of equal scores, the first is the better."""
    scores, count = chunk.scores, max(top, 2)
    best = np.nonzero(own_top(scores, None, count))[1].reshape(-1, count)
    order = np.argsort(-np.take_along_axis(scores, best, 1), kind="stable")
    best = np.take_along_axis(best, order, 1)
    gaps, best = highest - np.take_along_axis(scores, best, 1)[:, 1], best[:, :top]
    if chunk.probabilities is None:
        odds = np.exp((scores - highest[:, None]) / (head.temperature or 1))
        probabilities = np.take_along_axis(odds, best, 1) / odds.sum(axis=1, keepdims=True)
    else:
        probabilities = np.take_along_axis(chunk.probabilities, best, 1)
    listed = chunk.classes_at(best).ravel(), probabilities.ravel()
    return _Answers(chunk.rows, np.full(len(best), top), gaps, highest, *listed)


@np.errstate(all="ignore")
def _tags(chunk: Chunk, highest: np.ndarray, head: HeadNotes) -> _Answers:
    """The gap is how far the closest score is from 0."""
    scores = chunk.scores
    rows, places = np.nonzero(scores > 0)
    places = places[np.lexsort((-scores[rows, places], rows))]
    log_odds = scores[rows, places] / (head.temperature or 1) + (head.tag_odds or 0)
    classes = places if chunk.columns is None else chunk.columns[rows, places]
    counts, gaps = np.bincount(rows, minlength=len(scores)), np.abs(scores).min(axis=1)
    return _Answers(chunk.rows, counts, gaps, highest, classes, 1 / (1 + np.exp(-log_odds)))


class _Cuts(NamedTuple):
    """A row is answered if it reaches both."""

    probability: float = -np.inf
    score: float = -np.inf

    @classmethod
    def of(cls, head: HeadNotes, name: str, asked: AnswerOptions) -> "_Cuts":
        accuracy, unknown = asked.accuracy, asked.unknown
        if head.has_tags:
            why = "is not for a head of tags, which gives each row its own set. Leave it out."
            refuse(why, top=asked.top, accuracy=accuracy, unknown=unknown)
        if head.accuracy_cuts is None or not head.score_cuts:
            refuse(
                f"needs the cuts that fit finds on held-out rows, and {name} has none for these "
                "scores. A head loses them in repair, and with any option that changes its scores. "
                "Otherwise fit it again, with several rows a class.",
                accuracy=accuracy,
                unknown=unknown,
            )
            return cls()
        return cls(
            least_probability(head.accuracy_cuts, accuracy, name) if accuracy else -np.inf,
            least_score(head.score_cuts, unknown, name) if unknown else -np.inf,
        )

    def size(self, top: int | None) -> int | None:
        """The fixed size of a row's list of classes. It has none if it may be null, since older
        releases of pyarrow cannot read such a column from Parquet."""
        return top if self == _Cuts() else None


def _predicted(
    plan: Plan, output: OutputPlan, top: int | None, cuts: _Cuts, batch: Batch
) -> tuple[list[pa.RecordBatch], np.ndarray]:
    """The lines, and which of their rows are not answered."""
    head, count = plan.head or HeadNotes(), len(batch.rows)
    answer = _tags if head.has_tags else partial(_best_classes, top=top or 1)
    parts = [answer(chunk, _highest(plan, batch, chunk), head) for chunk in batch.chunks]
    _, counts, gaps, scores, classes, probabilities = _Answers.joined(parts, plan.inputs.dtype)
    classes = plan.classes.ids.at(classes) if plan.classes.ids else classes
    abstains, nulls = np.zeros(count, bool), None
    if cuts != _Cuts():
        abstains = nulls = (probabilities[:: top or 1] < cuts.probability) | (scores < cuts.score)
    chances = lists.from_numpy(probabilities)
    if top or head.has_tags:
        given = lists.from_numpy(classes[~abstains.repeat(counts)])
        given = lists.as_lists(given, count, cuts.size(top) or counts * ~abstains, nulls)
        chances = lists.as_lists(chances, count, top or counts)
    else:
        given = lists.from_numpy(classes, nulls)
    columns = given, chances, lists.from_numpy(gaps), lists.from_numpy(scores)
    return output.unfolded(batch, [*map(batch.nested, columns)]), abstains


def _answers_output(
    plan: Plan, destination: Destination, top: int | None, cuts: _Cuts
) -> OutputPlan:
    matrix, ids, dtype, first = plan.classes.matrix, plan.classes.ids, plan.inputs.dtype, plan.first
    assert matrix
    if (classes := len(matrix.vectors)) < (top or 0):
        raise MepError(f"{matrix.name}: has only {classes:,} classes. Lower --top.")
    rows = plan.shapes.scores[:-1] or (1,)
    has_lists = top or (plan.head and plan.head.has_tags)
    id_dtype = ids.at(slice(0)).dtype if ids else np.dtype(np.int64)
    prediction = new_result(
        first, "prediction", id_dtype, (*rows, cuts.size(top)) if has_lists else rows
    )
    # Many tables have a score of their own.
    is_taken = "score" in {*first.file.names} - {*first.keys} and not destination.added_name
    results = [
        replace(prediction, drops_origin=True),
        new_result(first, "probability", dtype, (*rows, top) if has_lists else rows),
        new_result(first, "gap", dtype, rows),
        new_result(first, "prediction_score" if is_taken else "score", dtype, rows),
    ]
    return table_output(plan, destination, "answers", results)


def predict_file(
    top: int | None, cuts: _Cuts, device: str, outlet: Outlet, sources: Sources, progress: Progress
) -> Summary:
    with open_plan(sources) as plan:
        output = _answers_output(plan, outlet.destination, top, cuts)
        summary = Summary(plan.first.name, output.path)
        with outlet.writing(plan, output) as write:
            products, head = products_on(device), plan.head or HeadNotes()
            needs = Needs(negatives=max(top or 1, 2), temperature=head.temperature or 1)
            cut = Cut(dtype=plan.inputs.dtype, needs=Needs(high=0) if head.has_tags else needs)
            batches = plan.batches(cut, output.reading, products)
            work = partial(_predicted, plan, output, top, cuts)
            with overlapped(plan, batches, work) as answered:
                for lines, abstains in answered:
                    write(lines)
                    summary.counts[[_ANSWERED, _UNANSWERED]] += np.bincount(abstains, minlength=2)
                    progress(summary.rows, plan.shapes.rows)
    summary.notes = [*plan.notes, *output.placing.notes]
    summary.facts = {"classes": batches.classes, "device": products.name}
    return summary


def predict(
    job: Job,
    asked: AnswerOptions,
    output: OutputOptions,
    device: str,
    dry_run: bool = False,
    progress: Progress = no_progress,
) -> Report:
    started, top = time.perf_counter(), asked.top
    for name, share in (("accuracy", asked.accuracy), ("unknown", asked.unknown)):
        if share is not None and not 0 < share < 1:
            raise MepError(f"--{name} is {share:g}. Give a share between 0 and 1, such as 0.95.")
    sources = locate(job)
    (weight, *_) = sources.held.values()
    cuts = _Cuts.of(sources.head or HeadNotes(), weight.path, asked)
    command = RowCommand(
        write=partial(predict_file, top, cuts, device),
        output_of=partial(_answers_output, top=top, cuts=cuts),
        check_engine=partial(products_on, device),
        options={"content": "answers", **vars(asked)},
        needs_table=True,
        adds_columns=True,
    )
    writing = Writing.of(command, sources, output)
    if dry_run:
        return writing.dry_run()
    summary, of_dataset = writing.write(progress)
    return {
        "input": job.first.typed,
        "output": summary.output,
        "rows": summary.rows,
        "rows_answered": int(summary.counts[_ANSWERED]),
        **{name: summary.facts.get(name) for name in ("classes", "device")},
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(summary.notes, 0, 0, 0),
    } | of_dataset
