"""`project`, for a file, a stream or a dataset."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mep_cli.commands.reports import Report, gather_notes, with_matches
from mep_cli.commands.stages import overlapped
from mep_cli.commands.writing import Target
from mep_cli.engine.choice import Engine, engine_for
from mep_cli.files import paths
from mep_cli.job.job import Job
from mep_cli.job.options import OutputOptions, ProjectionOptions, RunOptions
from mep_cli.job.parse import operation_of
from mep_cli.plan.output import OutputPlan, projected_output
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.rows.batches import Batches
from mep_cli.rows.chunk import Batch
from mep_cli.rows.matches import COUNTED
from mep_cli.rows.solve import TRUNCATED, Solver, cut_for
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.operation import Operation
from mep_cli.rules.progress import Announce, Progress, no_progress
from mep_cli.shards.outlet import Outlet
from mep_cli.shards.pairing import locate
from mep_cli.shards.task import RowWriter, Summary

_FACTS = ("format", "dtype", "classes", "kernel", "vector_path", "device")


def solving(
    plan: Plan, operation: Operation, output: OutputPlan, engine: Engine
) -> tuple[Batches, Callable[[Batch], tuple[list[pa.RecordBatch], np.ndarray]]]:
    """The folded batches, and what solves one and unfolds it. That also counts its rows."""
    operation = replace(operation, movement=plan.views.movement(operation.movement))
    solver = Solver(plan.inputs, operation, engine.solve, plan.views.unfold_chunk)

    def solve(batch: Batch) -> tuple[list[pa.RecordBatch], np.ndarray]:
        columns, counts = solver(batch)
        return output.unfolded(batch, columns), counts

    return plan.batches(cut_for(operation, output.dtype), output.reading, engine.products), solve


def project_file(
    operation: Operation, run: RunOptions, sources: Sources, outlet: Outlet, progress: Progress
) -> Summary:
    with open_plan(sources) as plan:
        output = projected_output(plan, outlet.destination, operation, run.chunk_rows)
        _settle_doubts(plan, sources, output)
        summary = Summary(plan.first.name, output.path)
        with outlet.writing(plan, output) as write:
            # JAX is slow to import, so not before all that can be refused without it.
            engine = engine_for(run.device, run.kernel, _needs_float64(plan, output))
            batches, solve = solving(plan, operation, output, engine)
            with overlapped(plan, batches, solve) as solved:
                for lines, counts in solved:
                    write(lines)
                    summary.counts += counts
                    progress(int(summary.counts[:TRUNCATED].sum()), plan.shapes.rows)
    return _completed(summary, plan, output, batches, engine)


def _settle_doubts(plan: Plan, sources: Sources, output: OutputPlan) -> None:
    """A stream cannot take rows back, so labels that may refuse them all are read beforehand."""
    doubts, can_read_again = plan.doubts(), all(map(paths.is_file, sources.paths))
    if doubts and doubts.need_labels and can_read_again and paths.is_stream(output.path):
        with open_plan(sources) as again:
            again.read_labels(doubts)
        doubts.check_end()


def _needs_float64(plan: Plan, output: OutputPlan) -> bool:
    return FLOAT64 in (output.dtype, plan.classes.matrix and plan.inputs.dtype)


def _completed(
    summary: Summary, plan: Plan, output: OutputPlan, batches: Batches, engine: Engine
) -> Summary:
    summary.matches += [batches.marker.counted.get(name, 0) for name in COUNTED]
    summary.notes = [*plan.notes, *output.placing.notes, *filter(None, [engine.note])]
    summary.facts = {
        "format": output.format.name,
        "dtype": output.dtype.name,
        "classes": batches.classes,
        "kernel": engine.kernel,
        "vector_path": engine.vector_path or None,
        "device": engine.products.name,
    }
    return summary


def _writer(operation: Operation, run: RunOptions, has_vectors: bool) -> RowWriter:
    movement = operation.movement
    return RowWriter(
        write=partial(project_file, operation, run),
        output_of=partial(projected_output, operation=operation),
        check_engine=partial(engine_for, run.device, run.kernel),
        options={
            "margin": operation.margin,
            "norm": operation.norm,
            "levels": operation.levels or None,
            "sparse": operation.sparse,
            "dtype": operation.dtype,
            "on_invalid": "keep" if operation.keep_invalid else None,
            "move": None if movement.move == "both" else movement.move,
            "bounds": f"{movement.low} {movement.high}" if movement.has_bounds else None,
        },
        needs="names" if operation.sparse else "any format",
        adds_columns=has_vectors or bool(operation.sparse),
    )


def project(
    job: Job,
    projection: ProjectionOptions,
    output: OutputOptions,
    run: RunOptions,
    dry_run: bool = False,
    progress: Progress = no_progress,
    announce: Announce | None = None,
) -> Report:
    started, operation = time.perf_counter(), operation_of(projection, job)
    sources = locate(job)
    target = Target.of(sources, _writer(operation, run, sources.has_vectors), output)
    if dry_run:
        return target.dry_run()
    summary, of_dataset = target.write(progress, announce)
    meeting, moved, skipped, invalid, truncated = summary.counts.tolist()
    rows = meeting + moved + skipped + invalid
    report = {
        "input": summary.input,
        "output": summary.output,
        "content": "levels" if operation.levels else "targets",
        "sparse": operation.sparse,
        "margin": operation.margin,
        "norm": operation.norm,
        "rows": rows,
        "rows_moved": moved,
        "rows_skipped": skipped,
        "rows_invalid": invalid,
        "rows_truncated": truncated,
        **{name: summary.facts.get(name) for name in _FACTS},
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(summary.notes, rows, skipped, invalid),
    } | of_dataset
    return with_matches(report, sources, dict(zip(COUNTED, summary.matches, strict=True)))
