"""Lists the shards of a folder or a glob, and pairs up those of several."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeVar

from mep_cli.formats.stream import reading
from mep_cli.jobs.overlap import Progress
from mep_cli.jobs.sources import Inputs, Source, Use
from mep_cli.rules.errors import MepError

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    name: str  # Its path below the dataset's root.
    inputs: Inputs


@dataclass(frozen=True)
class Failure:
    shard: str
    error: str


def _natural(name: str) -> list[list[int | str]]:
    """Sorts part-2 before part-10."""
    parts = (re.split(r"([0-9]+)", part) for part in name.split(os.sep))
    return [[int(text) if i % 2 else text for i, text in enumerate(part)] for part in parts]


def _is_hidden(name: str) -> bool:
    return any(part.startswith(("_", ".")) for part in name.split(os.sep))


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:  # A link to a folder that holds it.
        return
    with reading(folder), os.scandir(folder) as listing:
        entries = [entry for entry in listing if not _is_hidden(entry.name)]
    for entry in entries:
        yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def root_of(source: Source) -> str:
    """The folder, or the part of the glob before its first wildcard."""
    root = source.path
    while Source(root).is_glob:
        root = os.path.dirname(root)
    return root


def would_hold(source: Source, path: str) -> bool:
    """Whether a file at `path`, if it existed, would be one of the dataset's."""
    root = root_of(source)
    name = os.path.relpath(os.path.realpath(path), os.path.realpath(root or "."))

    def matches(pattern: list[str], parts: list[str]) -> bool:
        if not pattern or not parts:
            return not pattern  # A folder that matches brings all that is in it.
        if pattern[0] == "**":
            return matches(pattern[1:], parts) or matches(pattern, parts[1:])
        return fnmatchcase(parts[0], pattern[0]) and matches(pattern[1:], parts[1:])

    pattern = [part for part in source.path[len(root) :].split(os.sep) if part]
    return not _is_hidden(name) and matches(pattern, name.split(os.sep))


def list_files(source: Source) -> list[str]:
    """The names below the root, in natural order."""
    root = root_of(source) or "."
    matches = glob.glob(source.path, recursive=True) if source.is_glob else [source.path]
    paths = (
        path for match in matches for path in (_walk(match) if os.path.isdir(match) else [match])
    )
    names = {os.path.relpath(path, root) for path in paths}
    found = sorted((name for name in names if not _is_hidden(name)), key=lambda n: (_natural(n), n))
    if not found:
        raise MepError(f"{source.path}: has no files, but for any that start with _ or a dot.")
    return found


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", os.path.splitext(name)[0])]


def _check_pairs(first: Source, ours: Sequence[str], other: Source, theirs: Sequence[str]) -> None:
    """Files pair up by position, so a gap in either list would shift all that follow."""
    lists = ours, theirs
    keys = [[os.path.splitext(name)[0] for name in names] for names in lists]
    if not set(keys[0]) & set(keys[1]):
        keys = [[str(_numbers(name)) for name in names] for names in lists]
    unrelated = not set(keys[0]) & set(keys[1])
    if len(ours) == len(theirs) and (unrelated or keys[0] == keys[1]):
        return
    lonely = [
        f"{name} of {source.path}"
        for source, names, own, others in (
            (other, theirs, keys[1], set(keys[0])),
            (first, ours, keys[0], set(keys[1])),
        )
        for name, key in zip(names, own, strict=True)
        if key not in others
    ]
    raise MepError(
        f"{first.path} has {len(ours)} files and {other.path} has {len(theirs)}, and they do not "
        "pair "
        f"up{''.join(f': {name} has no partner' for name in lonely[:1])}. A shard is missing; add "
        "it, "
        "or narrow both with globs."
    )


def list_shards(inputs: Inputs) -> list[Shard]:
    names = list_files(inputs.first)
    paths: dict[Use, list[str]] = {}
    for use, source in inputs.sources.items():
        if source.is_dataset:
            listed = names if source.path == inputs.first.path else list_files(source)
            _check_pairs(inputs.first, names, source, listed)
            paths[use] = [os.path.join(root_of(source), name) for name in listed]
        elif not os.path.isfile(source.path) or (
            use not in ("mask", "where", "column_groups") and len(names) > 1
        ):
            raise MepError(
                f"{source.path}: is one file or stream, but {inputs.first.path} is a dataset. Give "
                "a folder with a file for each shard, or a column of the shards as :NAME."
            )
    shared = tuple(use for use in inputs.sources if use not in paths and len(names) > 1)
    shards = []
    for index, name in enumerate(names):
        sources = {
            use: replace(source, path=paths[use][index]) if use in paths else source
            for use, source in inputs.sources.items()
        }
        shards.append(Shard(name, replace(inputs, sources=sources, shared=shared)))
    return shards


def attempt(shard: str, work: Callable[[], T]) -> T | Failure:
    """One bad shard must not stop the others."""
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
    inputs: Inputs,
    work: Callable[[Inputs, str | None, Progress], T],
    add: Callable[[T], None],
    progress: Progress,
) -> list[Failure]:
    """Pass `add` the result of `work` on one file, or on each shard of a dataset."""
    if not inputs.first.is_dataset:
        add(work(inputs, None, progress))
        return []
    failures = []
    for result in each_shard(
        list_shards(inputs), lambda s, within: work(s.inputs, s.name, within), progress
    ):
        if isinstance(result, Failure):
            failures.append(result)
        else:
            add(result)
    return failures
