"""`project` for one shard, wherever it runs; and all that decides its results."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from mep_cli.files.errors import writing
from mep_cli.files.formats import FORMATS, by_suffix, in_format
from mep_cli.files.paths import Identity
from mep_cli.rows.destination import Destination
from mep_cli.rows.solve import COUNTS, Operation, Summary
from mep_cli.rows.sources import Sources
from mep_cli.rows.stages import Progress
from mep_cli.rules.errors import MepError
from mep_cli.shards.pairing import Shard
from mep_cli.shards.record import Options, Record, digest

# Raise this with any fix that changes a result, so that --resume redoes what was made before it.
RESULTS = 3

ProjectFile = Callable[[Sources, Operation, Destination, Progress], Summary]


def result_options(sources: Sources, operation: Operation, destination: Destination) -> Options:
    """The device, the kernel and the chunks change no bit.

    An option that was not given is left out, so a new one leaves older records as they are.
    """
    movement = operation.movement
    options = {
        "results": RESULTS,
        "margin": operation.margin,
        "norm": operation.norm,
        "levels": operation.levels or None,
        "sparse": operation.sparse,
        "dtype": operation.dtype,
        "on_invalid": "keep" if operation.keep_invalid else None,
        "move": None if movement.move == "both" else movement.move,
        "bounds": f"{movement.low} {movement.high}" if movement.has_bounds else None,
        "to": destination.format,
        "output": destination.added_name and f":{destination.added_name}",
        "scores": sources.first.name and f":{sources.first.name}",
        **{side: f":{s.name}" if s.name else "FILE" for side, s in sources.sides.items()},
        **sources.marking,
        **asdict(sources.hints),
        # These only let a run go on.
        "no_end_marker": None,
        "pair_by_position": None,
    }
    return {
        name.replace("_", "-"): str(value) for name, value in options.items() if value is not None
    }


def run_digest(options: Options, shards: Iterable[Shard]) -> str:
    """Of the options, and of every input of every shard. One that cannot be read has no results."""

    @cache
    def identity(path: str) -> Identity | None:
        with suppress(MepError):
            return Identity.of(path)
        return None

    uses = (shard.sources.all.items() for shard in shards)
    return digest(options, [{use: s.state or identity(s.path) for use, s in each} for each in uses])


class Outcome(NamedTuple):
    shard: str
    summary: Summary
    fate: Literal["projected", "resumed", "empty"]
    why_redone: str | None = None  # If --resume could not keep an earlier output.


@dataclass(frozen=True)
class Job:
    """All that a process needs to do any one shard."""

    project_file: ProjectFile
    operation: Operation
    destination: Destination
    folder: str
    options: Options
    resume: bool

    def output_name(self, shard: Shard) -> str:
        wanted, named = self.destination.format, by_suffix(shard.name)
        if wanted is None and self.operation.sparse and named and not named.has_names:
            wanted = "npz"
        if wanted is None or (named and named.name == wanted):
            return shard.name
        return in_format(shard.name, FORMATS[wanted])

    def __call__(self, shard: Shard, progress: Progress) -> Outcome:
        name, record = self.output_name(shard), Record(self.folder)
        path, why = os.path.join(self.folder, name), None
        states = {source.path: source.state for _, source in sorted(shard.sources.all.items())}
        inputs = {file: state or digest(Identity.of(file)) for file, state in states.items()}
        if self.resume:
            if counts := record.finished(name, self.options, inputs):
                summary = Summary(shard.name, path, np.array(counts[:COUNTS]))
                summary.matches += counts[COUNTS:] or 0
                return Outcome(name, summary, "resumed")
            why = record.why_unfinished(name, self.options, inputs)
        with writing(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        destination = replace(self.destination, path=path, is_shard=True)
        work = partial(self.project_file, shard.sources, self.operation, destination, progress)
        if (done := shard.unless_empty(work)) is None:
            with writing(path), suppress(FileNotFoundError):
                os.unlink(path)  # It would be of the rows that the shard once had.
        summary = done or Summary(shard.name, path)
        if done is None or done.written:
            counts = [*summary.counts, *(summary.matches if shard.sources.qrels else ())]
            record.finish(name, self.options, inputs, summary.written, counts)
        return Outcome(name, summary, "projected" if done else "empty", why)
