"""Where a command's rows go: to a file, or for a dataset to one table, one stream or a folder."""

from contextlib import suppress
from dataclasses import dataclass, replace

from mep_cli.commands.reports import Report, check_apart, dry_run_report
from mep_cli.environment import keep_freed_memory
from mep_cli.files import paths
from mep_cli.files.formats import by_suffix
from mep_cli.job.options import OutputOptions
from mep_cli.plan.describe import describe_output
from mep_cli.plan.destination import Destination, parse_destination
from mep_cli.plan.output import OutputPlan
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.progress import Announce, Progress
from mep_cli.rules.spelling import refuse
from mep_cli.shards.folder import Folder
from mep_cli.shards.one_table import check_qrels
from mep_cli.shards.outlet import Outlet, announce_size, size_of
from mep_cli.shards.pairing import Dataset, Shard, list_shards
from mep_cli.shards.running import Runner, read_shards
from mep_cli.shards.task import RowWriter, Summary


@dataclass(frozen=True)
class Target:
    """All that can be refused of an output before a row is read."""

    sources: Sources
    writer: RowWriter
    destination: Destination
    dataset: Dataset | None = None
    folder: Folder | None = None
    scheduler: str | None = None

    @classmethod
    def of(cls, sources: Sources, writer: RowWriter, asked: OutputOptions) -> "Target":
        typed, is_dataset = sources.first.path, sources.first.is_dataset
        destination = parse_destination(asked.output, asked.to, is_dataset)
        of_folders = {"resume": asked.resume, "shard": asked.shard, "scheduler": asked.scheduler}
        if not is_dataset:
            refuse(
                "is for datasets. Give a folder or a glob of shards, or leave it out.", **of_folders
            )
            return cls(sources, writer, destination)
        path = destination.path or ""
        is_table = writer.needs == "a table" and by_suffix(path)
        if (is_table or paths.is_stream(path)) and not (
            paths.is_folder(path) or path.endswith("/")
        ):
            refuse(
                f"is for a folder of results, and {path} is one output. Give -o a folder.",
                **of_folders,
            )
            check_apart(path, sources)
            return cls(sources, writer, replace(destination, is_for_all=True), list_shards(sources))
        if not path or paths.is_file(path):
            table = ", one table" * (writer.needs == "a table")
            raise MepError(
                f"{typed}: is a dataset. Give -o a folder for its results{table}, "
                "or - for one stream."
            )
        dataset = list_shards(sources)
        folder = Folder.of(sources, dataset, writer, destination, asked)
        return cls(sources, writer, destination, dataset, folder, asked.scheduler)

    def _output_of(self, plan: Plan) -> OutputPlan:
        destination = self.destination
        if self.folder:
            destination = self.folder.task.destination_of(plan.shard or "")
        return self.writer.output_of(plan, destination)

    def dry_run(self) -> Report:
        folder = {"path": self.destination.path, "is_folder": True} if self.folder else {}
        return dry_run_report(
            self.sources, lambda plan: describe_output(self._output_of(plan)) | folder
        )

    def _announce_size(self, shards: list[Shard], announce: Announce) -> None:
        """By the largest shard, and the sizes of the others. A stream can be read only once."""
        sizes = [size_of(shard.sources.first.path) for shard in shards]
        largest = shards[sizes.index(max(sizes))].sources
        if any(sizes) and all(map(paths.is_file, largest.files)):
            with suppress(MepError), open_plan(largest) as plan:  # Its run will say what is wrong.
                announce_size(plan, self._output_of(plan), announce, sum(sizes) / max(sizes))

    def write(self, progress: Progress, announce: Announce | None = None) -> tuple[Summary, Report]:
        """With the summary come the keys that only a dataset's report has."""
        sources, writer, dataset = self.sources, self.writer, self.dataset
        if sources.held:
            keep_freed_memory()  # Each tile of scores is a new array.
        if not dataset:
            check_qrels([sources], open_plan)
            with Outlet(self.destination, announce) as outlet:
                return writer.write(sources, outlet, progress), {}
        if announce and sources.held and dataset.shards:
            self._announce_size(dataset.shards, announce)
        if self.folder:
            return self.folder.write(self.scheduler, progress)
        total = Summary(sources.first.path, str(self.destination.path), notes=list(dataset.notes))
        with Outlet(self.destination) as outlet:

            def write(shard: Sources, within: Progress) -> Summary:
                return writer.write(shard, outlet, within)

            for summary in read_shards(dataset, write, Runner(progress, needs_all=True), open_plan):
                total.add(summary)
            outlet.finish()
        counts = {"shards": len(dataset.shards), "shards_resumed": 0, "shards_failed": 0}
        return total, counts | {"redone": [], "failures": []}
