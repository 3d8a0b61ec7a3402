"""`project` for a dataset: which shards to do, where each goes, and what is already done."""

import os
import re
from collections import Counter

from mep_cli.jobs.dataset import cluster
from mep_cli.jobs.dataset.manifests import CARD, Contents, manifests_for_results
from mep_cli.jobs.dataset.pairing import Shard, list_shards
from mep_cli.jobs.dataset.recipes import digest, result_options
from mep_cli.jobs.dataset.record import Record
from mep_cli.jobs.dataset.running import each_shard
from mep_cli.jobs.dataset.shard_job import ShardJob
from mep_cli.jobs.dataset.summary import DatasetSummary
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.jobs.project import Summary
from mep_cli.jobs.stages import Progress
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import warning
from mep_cli.storage import paths
from mep_cli.storage.folders import make_folder
from mep_cli.storage.listing import would_hold
from mep_cli.storage.output import open_output


def parse_turn(text: str) -> slice:
    """The shards that `--shard I/N` picks."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise MepError(f"--shard {text}: give I/N with I from 0 to N - 1, as in 0/8.")
    return slice(int(match[1]), None, int(match[2]))


def _check_outputs(sources: Sources, shards: list[Shard], names: list[str], job: ShardJob) -> None:
    for name, count in Counter(names).items():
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


def _write_manifests(contents: Contents, sources: Sources, job: ShardJob, options: str) -> None:
    added = [job.destination.added_name] if job.destination.added_name else []
    is_derived = bool(sources.held or job.operation.sparse)
    for name, data in manifests_for_results(contents, options, None if is_derived else added):
        path = os.path.join(job.folder, name)
        if name == CARD and paths.exists(path):  # The user may have written it.
            continue
        paths.check_not_an_input(path, [os.path.join(contents.root, name)])
        make_folder(os.path.dirname(path), path)
        with open_output(path, is_binary=False, sync_folder=False) as output:
            output.write(data)


def project_dataset(
    sources: Sources, job: ShardJob, turn: slice, scheduler: str | None, progress: Progress
) -> DatasetSummary:
    if job.folder in ("", "-") or paths.is_file(job.folder):
        raise MepError(
            f"{sources.first.path}: is a dataset. Name a folder for its results with -o."
        )
    dataset = list_shards(sources)
    shards = dataset.shards
    names = [job.output_name(shard) for shard in shards]
    _check_outputs(sources, shards, names, job)
    mine = shards[turn]
    summary = DatasetSummary(
        Summary(sources.first.path, job.folder, notes=dataset.notes), len(mine)
    )
    record, options = Record(job.folder), result_options(sources, job.operation, job.destination)

    def begin() -> None:
        record.begin(names, options)
        if names == dataset.contents.shards:  # In another format, they would list the wrong files.
            _write_manifests(dataset.contents, sources, job, digest(options))

    if scheduler is None:
        from mep_cli.jobs.solving.devices import place

        place(job.operation.device, job.operation.kernel)  # Fail once, not for each shard.
        begin()
        summary.add_all(each_shard(mine, job, progress))
    else:
        with cluster.connect(scheduler) as client:
            begin()
            summary.add_all(cluster.run_on(client, mine, job.from_anywhere(), progress))
    # Of the tasks of a job array, only the first says so.
    if turn.start == 0 and (others := sorted(set(record.expected()) - set(names))):
        summary.total.notes.append(
            warning(
                f"{job.folder} also lists {len(others):,} shard(s) that this dataset lacks, "
                f"such as {others[0]}. They were left as they are."
            )
        )
    summary.total.notes += record.mixed_options()
    return summary
