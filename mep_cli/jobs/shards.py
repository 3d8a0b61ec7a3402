"""`project` for a dataset: which shards to do, where each goes, and what is already done."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from mep_cli.formats.registry import FORMATS, by_suffix
from mep_cli.formats.stream import reading
from mep_cli.jobs.datasets import Failure, Shard, each_shard, list_shards, would_hold
from mep_cli.jobs.destination import Destination
from mep_cli.jobs.ledger import Ledger, digest, identity
from mep_cli.jobs.output import writing
from mep_cli.jobs.overlap import Progress, no_progress
from mep_cli.jobs.project import Summary, project_file
from mep_cli.jobs.projecting import Operation
from mep_cli.jobs.sources import Inputs
from mep_cli.rules.errors import MepError


@dataclass(frozen=True)
class Job:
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

    def _recipe(self, inputs: Inputs) -> str:
        sources = {}
        for use, source in inputs.sources.items():
            with reading(source.path):
                status = os.stat(source.path)
            # The change time moves even if a file is rewritten with its old size and date.
            sources[use] = [source.name, *identity(status), status.st_ctime_ns]
        written_as = [self.destination.added_name, self.destination.format]
        return digest(sources, inputs.header, asdict(self.operation), written_as)

    def __call__(self, shard: Shard, progress: Progress = no_progress) -> Summary:
        """A summary without a kernel is of a shard that was already finished."""
        name, ledger = self.output_name(shard), Ledger(self.folder)
        path, recipe = os.path.join(self.folder, name), self._recipe(shard.inputs)
        if self.resume and (counts := ledger.finished(name, recipe)):
            return Summary(shard.name, path, np.array(counts))
        if os.path.dirname(name):
            with writing(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
        destination = replace(self.destination, path=path, is_shard=True)
        summary = project_file(shard.inputs, self.operation, destination, progress)
        if summary.written:
            ledger.record(name, recipe, summary.written, summary.counts.tolist())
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
                note.replace(result.input, self.total.input) for note in result.notes
            ]
            if result.kernel is None:
                self.resumed += 1
                continue
            for key in ("classes", "dtype", "format", "kernel", "vector_path", "device"):
                ours, theirs = getattr(self.total, key), getattr(result, key)
                mixed = None if key == "classes" else "mixed"
                setattr(self.total, key, theirs if not ran or ours == theirs else mixed)
            ran = True


def parse_share(text: str) -> slice:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise MepError(f"--shard {text}: give I/N with I from 0 to N - 1, as in 0/8.")
    return slice(int(match[1]), None, int(match[2]))


def _check_outputs(inputs: Inputs, shards: list[Shard], names: list[str], job: Job) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise MepError(
            f"{count} shards would be written as {name}. Narrow the dataset with a glob."
        )
    folder = os.path.realpath(job.folder)
    for source in {source.path: source for source in inputs.sources.values()}.values():
        if source.is_dataset and any(would_hold(source, os.path.join(folder, n)) for n in names):
            raise MepError(
                f"{job.folder}: is in the dataset {source.path}, and an input is never overwritten "
                "or mixed with results. Give -o a folder outside it."
            )
    paths = {source.path for shard in shards for source in shard.inputs.sources.values()}
    read = {os.path.realpath(path): path for path in paths}
    for name in names:
        if path := read.get(os.path.realpath(os.path.join(folder, name))):
            raise MepError(
                f"{os.path.join(job.folder, name)}: is the input {path}, and an input is never "
                "overwritten. Give -o another folder."
            )


def project_dataset(
    inputs: Inputs, job: Job, share: slice, scheduler: str | None, progress: Progress
) -> DatasetSummary:
    if job.folder in ("", "-") or os.path.isfile(job.folder):
        raise MepError(f"{inputs.first.path}: is a dataset. Name a folder for its results with -o.")
    shards = list_shards(inputs)
    names = [job.output_name(shard) for shard in shards]
    _check_outputs(inputs, shards, names, job)
    mine = shards[share]
    summary = DatasetSummary(Summary(inputs.first.path, job.folder), len(mine))
    ledger = Ledger(job.folder)
    if scheduler is None:
        from mep_cli.core.devices import place

        place(job.operation.device, job.operation.kernel)  # Fail once, not for each shard.
        ledger.expect(names)
        summary.add_all(each_shard(mine, job, progress))
    else:
        from mep_cli.jobs.cluster import connect, run_on

        with connect(scheduler) as client:
            ledger.expect(names)
            summary.add_all(run_on(client, mine, job, progress))
    if others := sorted(set(ledger.expected()) - set(names)) if share.start == 0 else []:
        summary.total.notes.append(
            f"Warning: {job.folder} also lists {len(others):,} shard(s) that this dataset lacks, "
            f"such as {others[0]}. They were left as they are."
        )
    return summary
