"""Writes a corpus again as it came, with some of its documents turned in other directions."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mep_cli.commands.reports import Report, check_apart
from mep_cli.commands.writing import Writing
from mep_cli.files import lists, paths, staging
from mep_cli.job.job import Job, Source
from mep_cli.job.options import OutputOptions
from mep_cli.plan.classes import Classes
from mep_cli.plan.destination import Destination, parse_destination
from mep_cli.plan.output import OutputPlan, corpus_output
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.products.matrix import lengths_of
from mep_cli.rows.chunk import Batch
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import cast
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note
from mep_cli.rules.progress import Progress
from mep_cli.shards.outlet import Outlet
from mep_cli.shards.record import forget
from mep_cli.shards.task import RowCommand, Summary


def check_is_stored(sources: Sources) -> None:
    (corpus, *_) = sources.held.values()
    for path in (path for path in corpus.files if not paths.is_file(path)):
        raise MepError(f"{path}: is a stream, but tune reads its corpus twice. Save it as a file.")


class TunedCorpus:
    """Making one refuses an output that cannot be, and writes nothing."""

    def __init__(
        self, sources: Sources, classes: Classes, asked: OutputOptions, is_moved_only: bool
    ) -> None:
        (use, corpus), *_ = sources.held.items()
        self._asked, self._is_moved_only, self._ids = asked, is_moved_only, classes.ids
        # Its columns are named, so that they come in the order in which they were multiplied.
        first = Source(corpus.path, ",".join(classes.keys[use]) or None)
        job = Job(
            command="tune", first=first, positives=None, hints=sources.job.hints, shares_hints=True
        )
        self._sources, self._watch = Sources.of(job, None), paths.Watch(corpus.files)
        self._carries_ids = "class_ids" in sources and sources["class_ids"].path == corpus.path
        self._documents, self._directions = np.empty(0, np.int64), np.empty(0)
        self._read = self.moved = 0

        if parse_destination(asked.output, None, corpus.is_dataset).added_name:
            raise MepError("-o FILE:NAME would add a column, but tune replaces one. Drop :NAME.")
        self._writing = self._writing_to(asked.output)
        self.described: Report = self._writing.dry_run()["output"]
        self.path = str(self.described["path"])
        if folder := self._writing.folder:
            self._check_holds_no_input(sources)
            check_apart(os.path.join(self.path, folder.names[0]), sources)
            staging.check_replaceable(self.path, folder.files)
        else:
            check_apart(self.path, sources)

    def _check_holds_no_input(self, sources: Sources) -> None:
        inside = os.path.join(paths.real(self.path), "")
        for path in (path for path in sources.files if f"{paths.real(path)}/".startswith(inside)):
            raise MepError(
                f"{self.path}: holds the input {path}, and an input is never overwritten. Give -o "
                "another folder."
            )

    def _writing_to(self, path: str | None) -> Writing:
        moves = hashlib.sha256(self._documents.tobytes() + self._directions.tobytes())
        command = RowCommand(
            write=self._write_file,
            output_of=self._output_of,
            check_engine=lambda: None,
            options={"moves": moves.hexdigest()},  # So that caches tell two tunings apart.
            adds_columns=self._is_moved_only,
            needs_lists=self._is_moved_only,
            needs_table=self._is_moved_only,
        )
        return Writing.of(command, self._sources, replace(self._asked, output=path))

    def _needs_ids(self, plan: Plan) -> bool:
        return self._is_moved_only and not (self._carries_ids and plan.first.file.is_table)

    def _ids_of(self, documents: np.ndarray) -> np.ndarray:
        return self._ids.at(documents) if self._ids else documents

    def _output_of(self, plan: Plan, destination: Destination) -> OutputPlan:
        ids = self._ids_of(self._documents[:0]).dtype if self._needs_ids(plan) else None
        return corpus_output(plan, destination, self._is_moved_only, ids)

    def _turned(self, stored: Lists) -> tuple[np.ndarray, np.ndarray]:
        """The vectors, and the rows whose bits have changed. Each keeps its length."""
        vectors, start = stored.padded(), stored.first_row
        here = slice(*np.searchsorted(self._documents, [start, start + len(stored)]))
        if not len(rows := self._documents[here] - start):
            return vectors, rows
        old, directions = vectors[rows], self._directions[here]
        new = directions * (lengths_of(old.astype(float)) / lengths_of(directions))
        if not np.isfinite(new := cast(new, vectors.dtype)).all():
            raise MepError(
                f"{self._sources.first.path}: a document that moved is too large for "
                f"{vectors.dtype}. Scale the corpus down, or save it in a wider dtype."
            )
        differs, vectors = (new != old).any(axis=1), vectors.copy()
        vectors[rows[differs]] = new[differs]
        return vectors, rows[differs]

    def _lines(self, plan: Plan, output: OutputPlan, aligned: Aligned) -> list[pa.RecordBatch]:
        """For each batch in turn."""
        column = aligned.values.column("first")
        stored = Lists.of(column, plan.first.dtype, first_row=self._read)
        vectors, moved = self._turned(stored)
        self._read, self.moved = self._read + len(stored), self.moved + len(moved)
        columns = [lists.nested_like(column, lists.from_numpy(vectors))]
        if len(plan.first.shape) > 2:  # Each was in a list of its own.
            columns = [lists.as_lists(columns[0], len(stored), 1)]
        if self._needs_ids(plan):
            every = np.arange(stored.first_row, self._read)
            columns.append(lists.from_numpy(self._ids_of(every)))
        if self._is_moved_only and not len(moved):
            return []
        lines = output.unfolded(Batch(aligned, stored, ()), columns)
        if self._is_moved_only:
            return [pa.concat_batches(lines).take(lists.from_numpy(moved))]
        return lines

    def _write_file(self, outlet: Outlet, sources: Sources, progress: Progress) -> Summary:
        with open_plan(sources) as plan:
            output, start = self._output_of(plan, outlet.destination), self._read
            with outlet.writing(plan, output) as write:
                for aligned in plan.folded(output.reading):
                    write(self._lines(plan, output, aligned))
                    progress(self._read - start, plan.shapes.rows)
                self._watch.check()
        return Summary(plan.first.name, output.path, notes=list(output.placing.notes))

    @contextmanager
    def place(self) -> Iterator[str]:
        """Where to write. It is tried at once, and a folder appears only if the block ends well."""
        if self._writing.folder:
            with staging.staged(self.path) as folder:
                yield folder
                forget(folder)
        else:
            if not paths.is_stream(self.path):
                staging.check_writable(self.path)
            yield self.path

    def write(
        self, place: str, documents: np.ndarray, directions: np.ndarray, progress: Progress
    ) -> list[Note]:
        """Those rising `documents` get those `directions`."""
        self._documents, self._directions = documents, directions
        summary, of_dataset = self._writing_to(place).write(progress)
        for failure in of_dataset.get("failures", ()):
            raise MepError(failure["error"].replace(place, self.path.rstrip("/")))
        return summary.notes
