"""`project`, for a file, a stream or a dataset."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from mep_cli.commands.reports import Report, gather_notes, with_matches
from mep_cli.commands.stages import overlapped
from mep_cli.commands.writing import Writing
from mep_cli.engine.choice import Engine, engine_for
from mep_cli.files import paths
from mep_cli.job.job import Job
from mep_cli.job.options import OutputOptions, ProjectionOptions, RunOptions
from mep_cli.job.parse import operation_of
from mep_cli.kernels.signature import Kernel
from mep_cli.plan.output import OutputPlan, projected_output
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.rows.batches import Batches
from mep_cli.rows.chunk import Batch
from mep_cli.rows.matches import COUNTED
from mep_cli.rows.solve import Solver
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.operation import Operation
from mep_cli.rules.progress import Announce, Progress, no_progress
from mep_cli.shards.outlet import Outlet
from mep_cli.shards.pairing import locate
from mep_cli.shards.task import RowCommand, Summary

_FACTS = ("format", "dtype", "classes", "kernel", "vector_path", "device")


def project_file(
    operation: Operation, run: RunOptions, outlet: Outlet, sources: Sources, progress: Progress
) -> Summary:
    with open_plan(sources) as plan:
        output = projected_output(plan, outlet.destination, operation, run.chunk_rows)
        _settle_doubts(plan, sources, output)
        summary = Summary(plan.first.name, output.path)
        with outlet.writing(plan, output) as write:
            engine = _engine(run, plan, output)
            solver = solver_for(plan, operation, engine.solve)
            folded = plan.batches(solver.cut, output.reading, engine.products)
            with overlapped(plan, folded, partial(solve_and_unfold, solver, output)) as unfolded:
                for lines, counts in unfolded:
                    write(lines)
                    summary.counts += counts
                    progress(summary.rows, plan.shapes.rows)
    return _completed(summary, plan, output, folded, engine)


def solver_for(plan: Plan, operation: Operation, kernel: Kernel) -> Solver:
    folded = replace(operation, movement=plan.views.movement(operation.movement))
    return Solver(plan.inputs, folded, kernel, plan.views.unfold_chunk)


def solve_and_unfold(
    solver: Solver, output: OutputPlan, batch: Batch
) -> tuple[list[pa.RecordBatch], np.ndarray]:
    """The lines to write, and the counts of their rows."""
    columns, counts = solver(batch)
    return output.unfolded(batch, columns), counts


def _settle_doubts(plan: Plan, sources: Sources, output: OutputPlan) -> None:
    """A stream cannot take rows back, so labels that may refuse them all are read beforehand."""
    doubts, can_read_again = plan.doubts(), all(map(paths.is_file, sources.paths))
    if doubts and doubts.need_labels and can_read_again and paths.is_stream(output.path):
        with open_plan(sources) as again:
            again.read_labels(doubts)
        doubts.check_end()


def _engine(run: RunOptions, plan: Plan, output: OutputPlan) -> Engine:
    """JAX is slow to import, so this comes after all that can be refused without it."""
    has_wide_products = bool(plan.classes.matrix) and plan.inputs.dtype == FLOAT64
    return engine_for(run.device, run.kernel, output.dtype == FLOAT64 or has_wide_products)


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


def _command(operation: Operation, run: RunOptions, has_vectors: bool) -> RowCommand:
    movement = operation.movement
    return RowCommand(
        write=partial(project_file, operation, run),
        output_of=partial(projected_output, operation=operation),
        check_engine=partial(engine_for, run.device, run.kernel),
        options={
            "margin": operation.margin,
            "norm": operation.norm,
            "levels": operation.levels or None,
            "sparse": operation.sparse,
            "negatives": operation.negatives,
            "dtype": operation.dtype,
            "on_invalid": "keep" if operation.keep_invalid else None,
            "move": None if movement.move == "both" else movement.move,
            "bounds": f"{movement.low} {movement.high}" if movement.has_bounds else None,
        },
        needs_names=bool(operation.sparse),
        needs_lists=bool(operation.negatives),
        adds_columns=has_vectors or operation.is_sparse,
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
    writing = Writing.of(_command(operation, run, sources.has_vectors), sources, output)
    if dry_run:
        return writing.dry_run()
    summary, of_dataset = writing.write(progress, announce)
    rows, (_, moved, skipped, invalid, truncated) = summary.rows, summary.counts.tolist()
    report = {
        "input": summary.input,
        "output": summary.output,
        "content": "levels" if operation.levels else "targets",
        "sparse": operation.sparse,
        "negatives": operation.negatives,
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
