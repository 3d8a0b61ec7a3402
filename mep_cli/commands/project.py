"""`project`, for a file, a stream or a dataset."""

import time
from typing import Any

from mep_cli.commands.reports import Report, gather_notes, refuse, sources_of, with_matches
from mep_cli.environment import keep_freed_memory
from mep_cli.files import paths
from mep_cli.files.formats import writing_to
from mep_cli.files.results import Placing
from mep_cli.rows.batches import Batches, read_labels
from mep_cli.rows.destination import Destination, parse_destination, resolve
from mep_cli.rows.engine import engine_for
from mep_cli.rows.evidence import Doubts
from mep_cli.rows.inputs import Inputs, open_inputs
from mep_cli.rows.matches import COUNTED
from mep_cli.rows.size import Announce, announce_size
from mep_cli.rows.solve import TRUNCATED, Operation, Solver, Summary, query_column, results_of
from mep_cli.rows.sources import Sources
from mep_cli.rows.stages import Progress, no_progress, overlapped
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.movement import Movement
from mep_cli.shards.one_table import check_qrels

_OF_THE_OPERATION = (
    "lower_is_better",
    "norm",
    "levels",
    "sparse",
    "dtype",
    "device",
    "kernel",
    "chunk_rows",
)


def _settle_doubts(inputs: Inputs) -> None:
    """A stream cannot take rows back, so labels that may refuse them all are read beforehand."""
    doubts = Doubts(inputs)
    doubts.check_start()
    if doubts.need_labels and all(map(paths.is_file, inputs.sources.paths)):
        with open_inputs(inputs.sources) as again:
            read_labels(again, doubts)
        doubts.check_end()


def project_file(
    sources: Sources,
    operation: Operation,
    destination: Destination,
    progress: Progress = no_progress,
    announce: Announce | None = None,
) -> Summary:
    with open_inputs(sources) as inputs:
        results, metadata = results_of(inputs, operation, destination.added_name)
        path, format_ = resolve(destination, results, metadata)
        paths.check_not_an_input(path, [f for s in sources.all.values() for f in s.files])
        if announce:
            announce_size(inputs, operation, format_, announce)
        if paths.is_stream(path) and not destination.is_shard:
            _settle_doubts(inputs)
        if not format_.is_table:
            inputs.read_by_rows()
        elif inputs.axis != -1 and not inputs.axes["first"]:
            raise MepError(f"{path}: with --axis 0, the results are no table. Write .npy or .npz.")
        else:
            results += query_column(inputs, results[0])
        placing, dtype = Placing(results, metadata, format_), results[0].dtype
        summary = Summary(inputs.first.name, path, dtype=dtype.name, format=format_.name)
        with writing_to(path, format_, placing.layout, not destination.is_shard) as (
            writer,
            output,
        ):
            batches = Batches(
                inputs,
                dtype,
                move=operation.movement.move,
                projection=(operation.margin, operation.norm),
                chunk_rows=operation.chunk_rows,
                carried=placing.carried,
                keeps_entries=operation.request.targets,
                needs=operation.needs,
            )
            # JAX is slow to import, so not before all that can be refused without it.
            has_float64 = FLOAT64 in (dtype, inputs.matrix and inputs.dtype)
            engine = engine_for(operation.device, operation.kernel, has_float64)
            # On a CPU, NumPy multiplies all but the whole rows of a matrix that is held.
            products, matrix = engine.products, inputs.matrix
            if matrix and not (products.is_cpu and (batches.has_shortlists or not matrix.is_held)):
                batches.multiply = products.multiplier_for(matrix)
                batches.search = products.search_for(matrix) if batches.has_shortlists else None
            solver = Solver(inputs, operation, results, placing, engine.solve)
            with overlapped(inputs, batches, solver) as solved:
                for parts, counts in solved:
                    for part in parts:
                        writer.write(part)
                    summary.counts += counts
                    progress(int(summary.counts[:TRUNCATED].sum()), inputs.rows)
            batches.check_chunks()
            writer.finish()
            inputs.watch.check()  # Some writers copy from the input as they finish.
    summary.classes, summary.written = batches.classes, output.identity
    summary.matches += batches.matches.counts if batches.matches else 0
    summary.kernel, summary.device = engine.kernel, engine.products.name
    summary.vector_path = engine.vector_path or None
    summary.notes = [*inputs.notes, *placing.notes, *filter(None, [engine.note])]
    return summary


def project(
    scores: str,
    progress: Progress = no_progress,
    announce: Announce | None = None,
    **options: Any,
) -> Report:
    """`options` are those of the command line. `announce` gets what is to be said beforehand."""
    started = time.perf_counter()
    if "margin" not in options and "row_margins" not in options:
        raise MepError("give the margin with --margin, or one for each row with --row-margins.")
    sources = sources_of("project", scores, options)
    if not (is_dataset := sources.first.is_dataset):
        why = "is for datasets. Give a folder or a glob of shards, or leave it out."
        refuse(options, "resume shard scheduler", why)
    operation = Operation(
        margin=options.get("margin"),
        movement=Movement.of(options.get("move", "both"), options.get("bounds")),
        keep_invalid=options.get("on_invalid") == "keep",
        **{name: options[name] for name in _OF_THE_OPERATION if name in options},
    )
    destination = parse_destination(options.get("output"), options.get("to"), is_dataset)
    if sources.held:
        keep_freed_memory()  # Each tile of scores is a new array.
    of_dataset: Report = {}
    if is_dataset:
        from mep_cli.shards.folder import project_dataset

        summary, of_dataset = project_dataset(
            sources,
            operation,
            destination,
            project_file,
            resume=options.get("resume", False),
            shard=options.get("shard"),
            scheduler=options.get("scheduler"),
            progress=progress,
            announce=announce,
        )
    else:
        check_qrels([sources], open_inputs)
        summary = project_file(sources, operation, destination, progress, announce)
    meeting, moved, skipped, invalid, truncated = summary.counts.tolist()
    rows = meeting + moved + skipped + invalid
    report = {
        "input": summary.input,
        "output": summary.output,
        "format": summary.format,
        "content": "levels" if operation.levels else "targets",
        "sparse": operation.sparse,
        "margin": operation.margin,
        "norm": operation.norm,
        "dtype": summary.dtype,
        "classes": summary.classes,
        "rows": rows,
        "rows_moved": moved,
        "rows_skipped": skipped,
        "rows_invalid": invalid,
        "rows_truncated": truncated,
        "kernel": summary.kernel,
        "vector_path": summary.vector_path,
        "device": summary.device,
        "seconds": round(time.perf_counter() - started, 3),
        "notes": gather_notes(summary.notes, rows, skipped, invalid),
    } | of_dataset
    return with_matches(report, sources, dict(zip(COUNTED, summary.matches, strict=True)))
