"""Runs some work on each shard in turn, and keeps one shard's failure from the others."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from mep_cli.plan.planner import open_plan
from mep_cli.plan.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note
from mep_cli.rules.progress import Progress
from mep_cli.shards.one_table import Opener, check_keys, hash_keys, keys_can_clash, surveyed
from mep_cli.shards.pairing import Dataset, Shard, list_shards

T = TypeVar("T")

Work = Callable[[Shard, Progress], T]


class Runner:
    def __init__(self, progress: Progress, needs_all: bool = False) -> None:
        """If the work `needs_all` the shards, the first failure ends it."""
        self._needs_all = needs_all
        self.progress = partial(progress, unit="shards")
        self.errors: dict[str, str] = {}  # By the names of the shards that have failed.

    def map(self, work: Work[T | None], shards: Sequence[Shard]) -> Iterator[T]:
        """The results that are not None. A shard that has failed once is left out."""
        shards = [shard for shard in shards if shard.name not in self.errors]
        for done, (name, finish) in enumerate(self._start(work, shards), 1):
            try:
                if (result := finish()) is not None:
                    yield result
            except BrokenPipeError:  # The reader of the one output has left.
                raise
            except MepError as error:
                self.errors[name] = str(error)
            except Exception as error:
                self.errors[name] = f"{name}: {type(error).__name__}: {error}"
            if self._needs_all and self.errors:
                raise MepError(self.errors[name])
            self.progress(done, len(shards))

    def _start(self, work: Work[T], shards: list[Shard]) -> Iterator[tuple[str, Callable[[], T]]]:
        """Each shard's name, and what gives its result or raises its error."""

        def within(done: int, rows: float, total: float | None) -> None:
            self.progress(done + (rows / total if total else 0), len(shards))

        for done, shard in enumerate(shards):
            yield shard.name, partial(work, shard, partial(within, done))

    def failures(self, shards: Sequence[Shard]) -> list[dict[str, str]]:
        failed = (shard.name for shard in shards if shard.name in self.errors)
        return [{"shard": name, "error": self.errors[name]} for name in failed]


def read_shards(
    dataset: Dataset, work: Callable[[Sources, Progress], T], runner: Runner, open_: Opener
) -> Iterator[T]:
    """In their order, once they are known to make one table."""

    def read(shard: Shard, within: Progress) -> T | None:
        return shard.unless_empty(partial(work, shard.sources, within))

    if keys_can_clash(shards := dataset.shards):
        check_keys(shards, runner.map(hash_keys, shards))
    readable = {shard.name for shard in shards} - set(runner.errors)
    return runner.map(read, surveyed(shards, readable, open_))


def read_all(
    sources: Sources,
    work: Callable[[Sources, Progress], T],
    add: Callable[[T], None],
    progress: Progress,
    needs_all: bool = False,
    open_: Opener = open_plan,
) -> tuple[list[dict[str, str]], list[Note]]:
    """Passes `add` the result of `work` on one file, or on each shard of a dataset.

    Returns the shards that failed, and the dataset's notes.
    """
    if not sources.first.is_dataset:
        add(work(sources, progress))
        return [], []
    dataset, runner = list_shards(sources), Runner(progress, needs_all)
    for result in read_shards(dataset, work, runner, open_):
        add(result)
    return runner.failures(dataset.shards), dataset.notes
