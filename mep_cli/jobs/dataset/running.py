"""Runs some work on each shard in turn, and keeps one shard's failure from the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from mep_cli.jobs.dataset.pairing import Shard, list_shards
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.jobs.stages import Progress
from mep_cli.rules.errors import MepError

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    shard: str
    error: str


def attempt(shard: str, work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except MepError as error:
        return Failure(shard, str(error))
    except Exception as error:
        return Failure(shard, f"{shard}: {type(error).__name__}: {error}")


def each_shard(
    shards: Sequence[Shard], work: Callable[[Shard, Progress], T], progress: Progress
) -> Iterator[T | Failure]:
    for done, shard in enumerate(shards):

        def within(rows: float, total: float | None, done: int = done) -> None:
            progress(done + (rows / total if total else 0), len(shards))

        yield attempt(shard.name, partial(work, shard, within))
        progress(done + 1, len(shards))


def read_all(
    sources: Sources,
    work: Callable[[Sources, str | None, Progress], T],
    add: Callable[[T], None],
    progress: Progress,
) -> list[Failure]:
    """Pass `add` the result of `work` on one file, or on each shard of a dataset."""
    if not sources.first.is_dataset:
        add(work(sources, None, progress))
        return []
    failures = []
    for result in each_shard(
        list_shards(sources), lambda s, within: work(s.sources, s.name, within), progress
    ):
        if isinstance(result, Failure):
            failures.append(result)
        else:
            add(result)
    return failures
