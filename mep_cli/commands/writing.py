"""Where a command's rows go: to a file, or for a dataset to one table, one stream or a folder."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from mep_cli.commands.reports import Report, check_apart, dry_run_report
from mep_cli.environment import keep_freed_memory
from mep_cli.files import paths
from mep_cli.files.formats import split_suffixes
from mep_cli.job.options import OutputOptions
from mep_cli.plan.describe import describe_output
from mep_cli.plan.destination import Destination, parse_destination
from mep_cli.plan.output import OutputPlan
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.progress import Announce, Progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.folder import Folder
from mep_cli.shards.one_table import check_qrels
from mep_cli.shards.outlet import Outlet, announce_size, size_of
from mep_cli.shards.pairing import Dataset, Shard, list_shards
from mep_cli.shards.running import Runner, read_shards
from mep_cli.shards.task import RowCommand, Summary


def _is_one_output(path: str, command: RowCommand) -> bool:
    """For a dataset. Spark gives folders suffixes too, so `project` takes only a stream for one."""
    if paths.is_folder(path) or path.endswith("/"):
        return False
    is_named_as_a_file = paths.is_file(path) or bool(split_suffixes(path)[1])
    return paths.is_stream(path) or (command.needs_table and is_named_as_a_file)


def _destination_of(sources: Sources, command: RowCommand, asked: OutputOptions) -> Destination:
    destination = parse_destination(asked.output, asked.to, sources.first.is_dataset)
    path = destination.path
    refuse_folders = partial(
        refuse, resume=asked.resume, shard=asked.shard, scheduler=asked.scheduler
    )
    if not sources.first.is_dataset:
        refuse_folders("is for datasets. Give a folder or a glob of shards, or leave it out.")
    elif path and _is_one_output(path, command):
        refuse_folders(f"is for a folder of results, and {path} is one output. End -o with a /.")
        check_apart(path, sources)
        return replace(destination, is_for_all=True)
    elif not path or paths.is_file(path):
        raise MepError(
            f"{sources.first.path}: is a dataset. Give -o a folder for its results, "
            "or - for one stream."
        )
    return destination


@frozen
class Writing:
    """A command, its inputs and the place for its rows. Making one writes nothing."""

    command: RowCommand
    sources: Sources
    destination: Destination
    dataset: Dataset | None  # Unless the input is one file.
    folder: Folder | None  # Unless the output is one file or stream.

    @classmethod
    def of(cls, command: RowCommand, sources: Sources, asked: OutputOptions) -> "Writing":
        destination, folder = _destination_of(sources, command, asked), None
        dataset = list_shards(sources) if sources.first.is_dataset else None
        if dataset and not destination.is_for_all:
            folder = Folder.of(sources, dataset, command, destination, asked)
        return cls(command, sources, destination, dataset, folder)

    def _output_of(self, plan: Plan) -> OutputPlan:
        own = self.folder.task.destination_of(plan.shard or "") if self.folder else self.destination
        return self.command.output_of(plan, own)

    def dry_run(self) -> Report:
        report = dry_run_report(self.sources, lambda plan: describe_output(self._output_of(plan)))
        if self.folder:
            report["output"] |= {"path": self.destination.path, "is_folder": True}
            report["shards"] = len(self.folder.names[self.folder.turn])
        return report

    def _announce_size(self, shards: list[Shard], announce: Announce) -> None:
        """By the largest shard, and the sizes of the others. A stream can be read only once."""
        sizes = [size_of(shard.sources.first.path) for shard in shards]
        largest = shards[sizes.index(max(sizes))].sources
        if any(sizes) and all(map(paths.is_file, largest.files)):
            with suppress(MepError), open_plan(largest) as plan:  # Its run will say what is wrong.
                announce_size(plan, self._output_of(plan), announce, sum(sizes) / max(sizes))

    def _write_as_one(self, dataset: Dataset, progress: Progress) -> tuple[Summary, Report]:
        total = Summary(self.sources.first.path, str(self.destination.path), notes=[*dataset.notes])
        with Outlet(self.destination) as outlet:
            write, runner = partial(self.command.write, outlet), Runner(progress, needs_all=True)
            for summary in read_shards(dataset, write, runner, open_plan):
                total.add(summary)
            outlet.finish()
        counts = {"shards": len(dataset.shards), "shards_resumed": 0, "shards_failed": 0}
        return total, counts | {"redone": [], "failures": []}

    def write(self, progress: Progress, announce: Announce | None = None) -> tuple[Summary, Report]:
        """With the summary come the keys that only a dataset's report has."""
        sources, dataset = self.sources, self.dataset
        if sources.has_vectors:
            keep_freed_memory()  # Each tile of scores is a new array.
        if not dataset:
            check_qrels([sources], open_plan)
            with Outlet(self.destination, announce) as outlet:
                return self.command.write(outlet, sources, progress), {}
        if announce and sources.has_vectors and dataset.shards:
            self._announce_size(dataset.shards, announce)
        return self.folder.write(progress) if self.folder else self._write_as_one(dataset, progress)
