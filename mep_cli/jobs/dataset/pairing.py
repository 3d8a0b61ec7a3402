"""Lists a dataset's shards, and pairs up the files of several datasets."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mep_cli.formats.compression import split_suffixes
from mep_cli.jobs.dataset.manifests import Contents, contents_of
from mep_cli.jobs.inputs.files import is_empty
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.jobs.inputs.sources import Source, Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.names import own_words
from mep_cli.rules.notes import Note, warning
from mep_cli.storage import paths


@dataclass(frozen=True)
class Shard:
    name: str  # Its path below the dataset's root.
    sources: Sources

    def is_empty(self) -> bool:
        """Whether its own files all have no rows."""
        own = {source.path for source in self.sources.all.values() if source.dataset}
        return all(is_empty(path, self.sources.hints) for path in own)


@dataclass(frozen=True)
class Dataset:
    contents: Contents  # Of the first argument.
    shards: list[Shard]
    notes: list[Note]


def _stem(name: str) -> str:
    return split_suffixes(name)[0]


def _numbers(parts: Sequence[int | str]) -> tuple[int, ...]:
    return tuple(part for part in parts if isinstance(part, int))


def _keys(ours: Sequence[str], theirs: Sequence[str]) -> tuple[list[Any], list[Any]] | None:
    """What of their names should be equal in each pair. None if the names have nothing to tell."""
    if set(map(_stem, ours)) & set(map(_stem, theirs)):
        return list(map(_stem, ours)), list(map(_stem, theirs))
    a, b = (own_words(list(map(_stem, names))) for names in (ours, theirs))
    if a == b or all(_numbers(parts) == parts for parts in a + b):
        return a, b
    numbers = list(map(_numbers, a)), list(map(_numbers, b))
    return numbers if (set(numbers[0]) & set(numbers[1])) - {()} else None


def _check_pairs(first: str, ours: Sequence[str], other: str, theirs: Sequence[str]) -> list[Note]:
    """Files pair up by position, so a gap in either list would shift all that follow."""
    keys = _keys(ours, theirs)
    if keys is None and len(ours) == len(theirs):
        pair = f"{ours[-1]} of {first} with {theirs[-1]} of {other}"
        return [warning(f"files were paired in order, though their names differ: {pair}.")]
    our_keys, their_keys = keys or ([], [])
    if keys and our_keys == their_keys:
        return []
    in_both = set(our_keys) & set(their_keys)
    lonely = [
        f": {name} of {dataset} has no partner"
        for dataset, names, own_keys in ((other, theirs, their_keys), (first, ours, our_keys))
        for name, key in zip(names, own_keys, strict=False)
        if key not in in_both
    ]
    raise MepError(
        f"{first} has {len(ours)} files and {other} has {len(theirs)}, and they do not pair up"
        f"{lonely[0] if lonely else ''}. Add a shard that is missing, number both alike, or narrow "
        "both with globs."
    )


def _pair_up(listed: Mapping[str, Contents], sources: Sources) -> list[Note]:
    (first, ours), *others = listed.items()

    def check() -> list[Note]:
        pairs = (_check_pairs(first, ours.shards, name, theirs.shards) for name, theirs in others)
        return [note for notes in pairs for note in notes]

    with suppress(MepError):
        return check()
    for contents in listed.values():  # An empty shard needs no partner, and may have no result.
        found = {
            n for n in contents.shards if is_empty(os.path.join(contents.root, n), sources.hints)
        }
        if len(found) < len(contents.shards):
            contents.pass_over(found, "with no rows")
    return check()


def _common_sides(sources: Sources, shards: int) -> tuple[str, ...]:
    common = [side for side, source in sources.sides.items() if not source.is_dataset]
    for side in common:
        # With `by` a mask has a value for each line, so none is one row for all.
        may_be_common = SIDE_INPUTS[side].may_be_common and "by" not in sources.sides
        path = sources.sides[side].path
        if not ((shards == 1 or may_be_common) and paths.is_file(path)):
            raise MepError(
                f"{path}: is one file or stream, but {sources.first.path} is a dataset. Give "
                "a folder with a file for each shard, or a column of the shards as :NAME."
            )
    return tuple(common) if shards > 1 else ()


def list_shards(sources: Sources) -> Dataset:
    datasets = dict.fromkeys(source.path for source in sources.all.values() if source.is_dataset)
    listed = {dataset: contents_of(dataset) for dataset in datasets}
    notes = _pair_up(listed, sources) + [n for contents in listed.values() for n in contents.notes]
    contents = listed[sources.first.path]
    common = _common_sides(sources, len(contents.shards))

    def nth(source: Source, index: int) -> Source:
        if not (found := listed.get(source.path)):
            return source
        return Source(os.path.join(found.root, found.shards[index]), source.name, source.path)

    def sources_of(index: int) -> Sources:
        has_next = "by" in sources.sides and index + 1 < len(contents.shards)
        return replace(
            sources,
            first=nth(sources.first, index),
            sides={side: nth(source, index) for side, source in sources.sides.items()},
            common=common,
            next_keys=nth(sources.sides["by"], index + 1) if has_next else None,
            model=nth(sources.scores, 0) if index else None,
        )

    shards = [Shard(name, sources_of(index)) for index, name in enumerate(contents.shards)]
    return Dataset(contents, shards, notes)
