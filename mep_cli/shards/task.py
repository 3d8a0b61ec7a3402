"""Writing the results of one shard, wherever that runs; and all that decides those results."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from mep_cli.files.errors import writing
from mep_cli.files.formats import FORMATS, by_suffix, in_format
from mep_cli.files.paths import Identity
from mep_cli.plan.destination import Destination
from mep_cli.plan.output import OutputPlan
from mep_cli.plan.plan import Plan
from mep_cli.plan.sources import Sources
from mep_cli.rows.matches import COUNTED
from mep_cli.rows.solve import COUNTS, TRUNCATED
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.notes import Note
from mep_cli.rules.progress import Progress
from mep_cli.shards.outlet import Outlet
from mep_cli.shards.pairing import Shard
from mep_cli.shards.record import Options, Record, digest

# Raise this with any fix that changes a result, so that --resume redoes what was made before it.
RESULTS = 3


@dataclass
class Summary:
    """Of the rows that were written."""

    input: str
    output: str
    counts: np.ndarray = field(default_factory=lambda: np.zeros(COUNTS, np.int64))
    matches: np.ndarray = field(default_factory=lambda: np.zeros(len(COUNTED), np.int64))
    notes: list[Note] = field(default_factory=list)
    # What the report says of the results and of how they were made. Of shards that differ, a word
    # is "mixed" and a number None.
    facts: dict[str, str | int | None] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return int(self.counts[:TRUNCATED].sum())

    def add(self, shard: "Summary") -> None:
        self.counts += shard.counts
        self.matches += shard.matches
        for note in shard.notes:
            self.notes.append(
                replace(note, text=note.text.replace(f"{shard.input}: ", f"{self.input}: "))
            )
        for key, value in shard.facts.items():
            if self.facts.setdefault(key, value) != value:
                self.facts[key] = None if key == "classes" else "mixed"


@frozen
class RowCommand:
    """What a command that writes rows does with one file. It goes to a cluster's workers."""

    write: Callable[[Outlet, Sources, Progress], Summary]
    output_of: Callable[[Plan, Destination], OutputPlan]
    check_engine: Callable[[], object]  # So that it fails once, and not for each shard.
    options: Mapping[str, object]  # Its own, if they change a result. None was not given.
    adds_columns: bool  # Whether its results are new columns, even without -o FILE:NAME.
    needs_names: bool = False  # Whether they are several arrays.
    needs_lists: bool = False  # Whether their rows differ in length.
    needs_table: bool = False


def result_options(sources: Sources, command: RowCommand, destination: Destination) -> Options:
    """The device, the kernel and the chunks change no bit.

    An option that was not given is left out, so a new one leaves older records as they are.
    """
    job, names = sources.job, {use: at.name and f":{at.name}" for use, at in sources.by_use.items()}
    options = {
        "results": RESULTS,
        **command.options,
        "to": destination.format,
        "output": destination.added_name and f":{destination.added_name}",
        "scores": names.pop("first"),
        **{use: name or "FILE" for use, name in names.items()},
        **job.settings,
        **asdict(job.hints),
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

    uses = (shard.sources.by_use.items() for shard in shards)
    return digest(options, [{use: s.state or identity(s.path) for use, s in each} for each in uses])


class Outcome(NamedTuple):
    shard: str
    summary: Summary
    fate: Literal["written", "resumed", "empty"]
    why_redone: str | None = None  # If --resume could not keep an earlier output.


@frozen
class Task:
    """All that a process needs to do any one shard."""

    command: RowCommand
    destination: Destination
    folder: str
    options: Options
    resume: bool

    def output_name(self, shard: str) -> str:
        wanted, named = self.destination.format, by_suffix(shard)
        if wanted is None and named and self.command.needs_names and not named.has_names:
            wanted = "npz"
        if wanted is None and named and self.command.needs_lists and not named.is_table:
            wanted = "parquet"
        if wanted is None and named and self.command.needs_table and not named.is_table:
            wanted = "csv"
        if wanted is None or (named and named.name == wanted):
            return shard
        return in_format(shard, FORMATS[wanted])

    def destination_of(self, shard: str) -> Destination:
        path = os.path.join(self.folder, self.output_name(shard))
        return replace(self.destination, path=path, is_shard=True)

    def __call__(self, shard: Shard, progress: Progress) -> Outcome:
        name, record = self.output_name(shard.name), Record(self.folder)
        path, why = os.path.join(self.folder, name), None
        states = {at.path: at.state for _, at in sorted(shard.sources.by_use.items())}
        inputs = {file: state or digest(Identity.of(file)) for file, state in states.items()}
        if self.resume:
            if counts := record.finished(name, self.options, inputs):
                summary = Summary(shard.name, path, np.array(counts[:COUNTS]))
                summary.matches += counts[COUNTS:] or 0
                return Outcome(name, summary, "resumed")
            why = record.why_unfinished(name, self.options, inputs)
        with writing(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        outlet = Outlet(self.destination_of(shard.name))

        def write() -> Summary:
            with outlet:
                return self.command.write(outlet, shard.sources, progress)

        if (done := shard.unless_empty(write)) is None:
            with writing(path), suppress(FileNotFoundError):
                os.unlink(path)  # It would be of the rows that the shard once had.
        summary = done or Summary(shard.name, path)
        if done is None or outlet.identity:
            counts = [*summary.counts, *(summary.matches if shard.sources.qrels else ())]
            record.finish(name, self.options, inputs, outlet.identity, counts)
        return Outcome(name, summary, "written" if done else "empty", why)
