"""A dataset's results as a folder: which shards to do, what it may hold, and what came of it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial

from mep_cli.files.errors import writing
from mep_cli.files.output import open_output
from mep_cli.files.paths import check_not_an_input
from mep_cli.files.results import Result
from mep_cli.job.options import OutputOptions
from mep_cli.plan.destination import Destination
from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.notes import Note
from mep_cli.rules.progress import Progress
from mep_cli.shards.cards import CARD, Config, card_for_results, files_of
from mep_cli.shards.listing import list_files, would_hold
from mep_cli.shards.manifests import data_files_among, manifest_for_results, saved_states
from mep_cli.shards.one_table import check_keys, hash_keys, keys_can_clash, surveyed
from mep_cli.shards.pairing import Dataset, Shard
from mep_cli.shards.record import Record, as_recorded, difference
from mep_cli.shards.running import Runner
from mep_cli.shards.task import Outcome, RowCommand, Summary, Task, result_options, run_digest


def _parse_turn(text: str) -> slice:
    """The shards that `--shard I/N` picks."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise MepError(f"--shard {text}: give I/N with I from 0 to N - 1, as in 0/8.")
    return slice(int(match[1]), None, int(match[2]))


def _files_in(folder: str) -> list[str]:
    return list_files(folder) if os.path.isdir(folder) else []


def _check_outputs(folder: str, names: list[str], sources: Sources, shards: list[Shard]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise MepError(
                f"{count} shards would be written as {name}. Narrow the dataset with a glob."
            )
    outputs = [os.path.join(folder, name) for name in names]
    for dataset in dict.fromkeys(s.path for s in sources.by_use.values() if s.is_dataset):
        if any(would_hold(dataset, output) for output in outputs):
            raise MepError(
                f"{folder}: is in the dataset {dataset}, and an input is never overwritten or "
                "mixed with results. Give -o a folder outside it."
            )
    inputs = {os.path.realpath(p): p for p in {p for shard in shards for p in shard.sources.paths}}
    for output in outputs:
        if path := inputs.get(os.path.realpath(output)):
            raise MepError(
                f"{output}: is the input {path}, and an input is never overwritten. Give -o "
                "another folder."
            )


def _check_one_dataset(task: Task, dataset: str, names: list[str], staying: list[str]) -> None:
    """Nothing else there may look like a shard, and those `staying` must have our options."""
    record, files = Record(task.folder), _files_in(task.folder)
    unwritten = set(files) - set(names)
    if unwritten and (others := sorted(unwritten & {*data_files_among(files), *record.expected()})):
        listed = ", ".join(others[:5]) + (f" and {len(others) - 5:,} more" if others[5:] else "")
        raise MepError(
            f"{task.folder}: holds {listed}, which no shard of {dataset} gives, and which would be "
            "read as part of the results. Move that out, or give -o another folder."
        )
    # An older version's shards may stay for now, so that a job array can redo them.
    runs = {run: made | {"results": task.options["results"]} for run, made in record.runs().items()}
    ours = as_recorded(task.options)
    unlike = {run: made for run, made in runs.items() if made != ours}
    for shard, run in record.made_by(staying if unlike else []):
        if run in unlike:
            raise MepError(
                f"{os.path.join(task.folder, shard)}: was made with "
                f"{difference(unlike[run], ours)}, and a folder cannot hold shards of "
                "differing options. Once no other run writes there, redo it whole, without "
                "--shard, or give -o another folder."
            )


def _widest_results(dataset: Dataset, task: Task, config: Config) -> Sequence[Result]:
    """Of the shards in one config of a card, since no other's results round in its dtype."""
    names = set(files_of(config, dataset.contents.shards))
    widest: Sequence[Result] = []
    for shard in (shard for shard in dataset.shards if shard.name in names):
        with suppress(MepError), open_plan(shard.sources) as plan:
            results = task.command.output_of(plan, task.destination_of(shard.name)).placing.results
            if not widest or results[0].dtype.itemsize > widest[0].dtype.itemsize:
                widest = results
    return widest


def _manifests(
    dataset: Dataset, names: list[str], task: Task, run: Callable[[], str]
) -> dict[str, bytes]:
    """The files to write beside the shards, by their paths."""
    contents, folder = dataset.contents, task.folder
    keeps_names = names == contents.shards  # Else the input's would list the wrong files.
    root, manifests = contents.root, contents.manifests
    if not (keeps_names and manifests):  # Those of an earlier run are brought up to date.
        root, manifests = folder, saved_states(_files_in(folder))
    added = [task.destination.added_name] if task.destination.added_name else []
    files = {
        n: manifest_for_results(root, n, run, None if task.command.adds_columns else added)
        for n in manifests
    }
    card, results = contents.card if keeps_names else None, partial(_widest_results, dataset, task)
    if text := card_for_results(card, os.path.join(folder, CARD), results):
        files[CARD] = text.encode(errors="surrogateescape")
    for name in files:
        check_not_an_input(os.path.join(folder, name), [contents.path(name)])
    return {os.path.join(folder, name): data for name, data in files.items()}


def _runner(
    task: Task, scheduler: str | None, progress: Progress
) -> AbstractContextManager[Runner]:
    if scheduler is not None:
        from mep_cli.shards.cluster import connect

        return connect(scheduler, progress)
    task.command.check_engine()
    return nullcontext(Runner(progress))


def _add_up(total: Summary, outcomes: Iterable[Outcome]) -> dict[str, object]:
    """Returns what only a folder's report has."""
    by_fate: dict[str, list[str]] = defaultdict(list)
    by_reason, redone = defaultdict(list), []
    for shard, summary, fate, why in outcomes:
        total.add(summary)
        by_fate[fate].append(shard)
        if why:
            by_reason[why].append(shard)
            redone.append({"shard": shard, "why": why})
    for why, (shard, *others) in by_reason.items():
        more = f", and {len(others):,} more for that reason" if others else ""
        total.notes.append(Note(f"Redid {shard}{more}: {why}."))
    if empty := by_fate["empty"]:
        text = f"{len(empty):,} shard(s) have no rows, and got no output, such as {empty[0]}."
        total.notes.append(Note(text))
    return {"shards_resumed": len(by_fate["resumed"]), "redone": redone}


@frozen
class Folder:
    """Making one refuses what it may not hold, and writes nothing."""

    task: Task
    dataset: Dataset
    typed: str  # The dataset's path.
    names: list[str]  # Of all the outputs.
    turn: slice  # The shards that this run does.
    scheduler: str | None

    @classmethod
    def of(
        cls,
        sources: Sources,
        dataset: Dataset,
        command: RowCommand,
        destination: Destination,
        asked: OutputOptions,
    ) -> "Folder":
        turn, typed, path = (
            _parse_turn(asked.shard or "0/1"),
            sources.first.path,
            str(destination.path),
        )
        options = result_options(sources, command, destination)
        task = Task(command, destination, path, options, asked.resume)
        names = [task.output_name(shard.name) for shard in dataset.shards]
        _check_outputs(path, names, sources, dataset.shards)
        _check_one_dataset(task, typed, names, staying=sorted(set(names) - set(names[turn])))
        return cls(task, dataset, typed, names, turn, asked.scheduler)

    @property
    def files(self) -> set[str]:
        """The names of all that it may write."""
        return {*self.names, *self.dataset.contents.manifests, CARD}

    def write(self, progress: Progress) -> tuple[Summary, dict[str, object]]:
        """With the summary come the keys that only a dataset's report has."""
        scheduler = self.scheduler
        task, shards, record = self.task, self.dataset.shards, Record(self.task.folder)
        this_run = cache(partial(run_digest, task.options, shards))
        manifests = _manifests(self.dataset, self.names, task, this_run)
        mine = surveyed(shards, {each.name for each in shards[self.turn]}, open_plan)

        total = Summary(self.typed, task.folder, notes=list(self.dataset.notes))
        with _runner(task, scheduler, progress) as runner:
            keys_checked = f"keys-{this_run()}" if keys_can_clash(shards) else None
            if keys_checked and not (task.resume and record.has(keys_checked)):
                check_keys(shards, runner.map(hash_keys, shards))
            record.begin(self.names, task.options)
            if keys_checked and not runner.errors:
                record.note(keys_checked)
            work = replace(task, folder=os.path.abspath(task.folder)) if scheduler else task
            report = {"shards": len(mine), **_add_up(total, runner.map(work, mine))}

        failures = runner.failures(mine)
        if len(failures) < max(len(mine), 1):
            for path, data in manifests.items():
                with writing(path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                with open_output(path, is_binary=False, sync_folder=False) as output:
                    output.write(data)
        if not failures:  # Another run may have written here meanwhile.
            _check_one_dataset(task, self.typed, self.names, staying=self.names)
        return total, report | {"shards_failed": len(failures), "failures": failures}
