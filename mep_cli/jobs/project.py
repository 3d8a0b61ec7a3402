"""`project` for one file or stream."""

import os
from dataclasses import dataclass, field

import numpy as np

from mep_cli import __version__
from mep_cli.formats.base import Layout
from mep_cli.formats.registry import Format
from mep_cli.jobs.aligning import Aligner
from mep_cli.jobs.destination import Destination, resolve
from mep_cli.jobs.opening import Opened, open_inputs
from mep_cli.jobs.output import FileOutput, Output, StreamOutput, check_not_an_input, is_stream
from mep_cli.jobs.overlap import Progress, no_progress, overlapped
from mep_cli.jobs.projecting import ChunkProjector, Operation
from mep_cli.jobs.sources import Inputs
from mep_cli.rules.dtypes import FLOATS, working_dtype
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.marks import Shape
from mep_cli.rules.rows import Status


@dataclass
class Summary:
    input: str
    output: str
    counts: np.ndarray = field(default_factory=lambda: np.zeros(len(Status), np.int64))
    # None where it varies, or where nothing ran to tell.
    classes: int | None = None
    dtype: str | None = None
    format: str | None = None
    kernel: str | None = None
    vector_path: str | None = None
    device: str | None = None
    notes: list[str] = field(default_factory=list)
    written: os.stat_result | None = None


def layout_for(opened: Opened, operation: Operation, added_name: str | None) -> Layout:
    dtype = FLOATS[operation.dtype] if operation.dtype else opened.dtype
    enforced_margin(operation.margin, working_dtype(dtype))
    shape: Shape = (*opened.shape[:-1], 2) if operation.levels else opened.shape
    metadata = {
        "mep.margin": repr(operation.margin),
        "mep.norm": operation.norm,
        "mep.dtype": dtype.name,
        "mep.content": "levels" if operation.levels else "targets",
        "mep.version": __version__,
    }
    return Layout(opened.first, dtype, shape, added_name, not operation.levels, metadata)


def _left_behind(opened: Opened, format_: Format) -> list[str]:
    file = opened.first.file
    keeps_all = format_.is_table if file.is_table else format_.name == file.format
    others = [key or "the index" for key in file.other_keys(opened.first.keys)]
    if keeps_all or not others:
        return []
    more = f" and {len(others) - 5} more" * (len(others) > 5)
    return [f"Only the results were written as {format_.name}, not {', '.join(others[:5])}{more}."]


def project_file(
    inputs: Inputs, operation: Operation, destination: Destination, progress: Progress = no_progress
) -> Summary:
    with open_inputs(inputs) as opened:
        layout = layout_for(opened, operation, destination.added_name)
        path, format_ = resolve(
            destination, opened.first.file, "levels" if operation.levels else "mep"
        )
        check_not_an_input(path, [source.path for source in inputs.sources.values()])
        if not format_.is_table:
            opened.flatten()
        output: Output
        if is_stream(path):
            output = StreamOutput(path, is_binary=not format_.is_text)
        else:
            output = FileOutput(path, sync_folder=not destination.is_shard)
        summary = Summary(opened.first.name, path, dtype=layout.dtype.name, format=format_.name)
        with output:
            writer = format_.open_writer(output, layout)
            output.failure_mark = writer.failure_mark
            chunks = Aligner(opened, layout.dtype)
            project = ChunkProjector(operation, opened.first.name)
            with overlapped(opened, chunks, project) as results:
                for block, counts in results:
                    writer.write(block)
                    summary.counts += counts
                    progress(int(summary.counts.sum()), opened.rows)
            writer.finish()
    placement = project.projector.placement
    summary.classes, summary.written = chunks.classes, output.status
    summary.kernel, summary.device = placement.kernel, placement.device_name
    summary.vector_path = placement.vector_path or None
    summary.notes = [*opened.notes, *writer.notes, *_left_behind(opened, format_)]
    summary.notes += [placement.note] if placement.note else []
    return summary
