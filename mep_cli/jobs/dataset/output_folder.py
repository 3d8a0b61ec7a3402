"""`project` for a dataset: which shards to do, where each goes, and what is already done."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from mep_cli.formats.registry import FORMATS, by_suffix
from mep_cli.jobs.dataset import cluster
from mep_cli.jobs.dataset.pairing import Shard, list_shards
from mep_cli.jobs.dataset.record import Record, recipe
from mep_cli.jobs.dataset.running import Failure, each_shard
from mep_cli.jobs.destination import Destination
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.jobs.project import Summary, project_file
from mep_cli.jobs.solving.operation import Operation
from mep_cli.jobs.stages import Progress, no_progress
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import warning
from mep_cli.storage import paths
from mep_cli.storage.folders import make_folder
from mep_cli.storage.listing import would_hold


@dataclass(frozen=True)
class ShardJob:
    """All that a process needs to do any one shard."""

    operation: Operation
    destination: Destination  # Its path is the folder.
    resume: bool

    @property
    def folder(self) -> str:
        return self.destination.path or ""

    def output_name(self, shard: Shard) -> str:
        wanted, named = self.destination.format, by_suffix(shard.name)
        if wanted is None or (named and named.name == wanted):
            return shard.name
        return os.path.splitext(shard.name)[0] + FORMATS[wanted].suffixes[0]

    def from_anywhere(self) -> "ShardJob":
        folder = paths.absolute(self.folder)
        return replace(self, destination=replace(self.destination, path=folder))

    def __call__(self, shard: Shard, progress: Progress = no_progress) -> Summary:
        """A summary without a kernel is of a shard that was already finished."""
        name, record = self.output_name(shard), Record(self.folder)
        path = os.path.join(self.folder, name)
        made_by = recipe(shard.sources, self.operation, self.destination)
        if self.resume and (counts := record.finished(name, made_by)):
            return Summary(shard.name, path, np.array(counts))
        if os.path.dirname(name):
            make_folder(os.path.dirname(path), path)
        destination = replace(self.destination, path=path, is_shard=True)
        summary = project_file(shard.sources, self.operation, destination, progress)
        if summary.written:
            record.finish(name, made_by, summary.written, summary.counts.tolist())
        return summary


@dataclass
class DatasetSummary:
    total: Summary
    shards: int = 0
    resumed: int = 0
    failures: list[Failure] = field(default_factory=list)

    def add_all(self, results: Iterable[Summary | Failure]) -> None:
        ran = False
        for result in results:
            if isinstance(result, Failure):
                self.failures.append(result)
                continue
            self.total.counts += result.counts
            self.total.notes += [
                replace(note, text=note.text.replace(f"{result.input}: ", f"{self.total.input}: "))
                for note in result.notes
            ]
            if result.kernel is None:
                self.resumed += 1
                continue
            for key in ("classes", "dtype", "format", "kernel", "vector_path", "device"):
                ours, theirs = getattr(self.total, key), getattr(result, key)
                mixed = None if key == "classes" else "mixed"
                setattr(self.total, key, theirs if not ran or ours == theirs else mixed)
            ran = True


def parse_turn(text: str) -> slice:
    """The shards that `--shard I/N` picks."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise MepError(f"--shard {text}: give I/N with I from 0 to N - 1, as in 0/8.")
    return slice(int(match[1]), None, int(match[2]))


def _check_outputs(sources: Sources, shards: list[Shard], names: list[str], job: ShardJob) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise MepError(
            f"{count} shards would be written as {name}. Narrow the dataset with a glob."
        )
    folder = paths.real(job.folder)
    for source in {source.path: source for source in sources.all.values()}.values():
        if source.is_dataset and any(
            would_hold(source.path, os.path.join(folder, n)) for n in names
        ):
            raise MepError(
                f"{job.folder}: is in the dataset {source.path}, and an input is never overwritten "
                "or mixed with results. Give -o a folder outside it."
            )
    inputs = {path for shard in shards for path in shard.sources.paths}
    read = {paths.real(path): path for path in inputs}
    for name in names:
        if path := read.get(paths.real(os.path.join(folder, name))):
            raise MepError(
                f"{os.path.join(job.folder, name)}: is the input {path}, and an input is never "
                "overwritten. Give -o another folder."
            )


def project_dataset(
    sources: Sources, job: ShardJob, turn: slice, scheduler: str | None, progress: Progress
) -> DatasetSummary:
    if job.folder in ("", "-") or paths.is_file(job.folder):
        raise MepError(
            f"{sources.first.path}: is a dataset. Name a folder for its results with -o."
        )
    shards = list_shards(sources)
    names = [job.output_name(shard) for shard in shards]
    _check_outputs(sources, shards, names, job)
    mine = shards[turn]
    summary = DatasetSummary(Summary(sources.first.path, job.folder), len(mine))
    record = Record(job.folder)
    if scheduler is None:
        from mep_cli.jobs.solving.devices import place

        place(job.operation.device, job.operation.kernel)  # Fail once, not for each shard.
        record.expect(names)
        summary.add_all(each_shard(mine, job, progress))
    else:
        with cluster.connect(scheduler) as client:
            record.expect(names)
            summary.add_all(cluster.run_on(client, mine, job.from_anywhere(), progress))
    # Of the tasks of a job array, only the first says so.
    if turn.start == 0 and (others := sorted(set(record.expected()) - set(names))):
        summary.total.notes.append(
            warning(
                f"{job.folder} also lists {len(others):,} shard(s) that this dataset lacks, "
                f"such as {others[0]}. They were left as they are."
            )
        )
    return summary
