"""Lists a dataset's shards, and pairs up the files of several datasets."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from mep_cli.files.formats import split_suffixes
from mep_cli.files.paths import Identity
from mep_cli.rows.head import in_checkpoints, with_head
from mep_cli.rows.opening import Files, is_empty
from mep_cli.rows.sources import SIDES, Source, Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.names import Word, own_words
from mep_cli.rules.notes import Note
from mep_cli.shards.manifests import Contents
from mep_cli.shards.record import digest

T = TypeVar("T")

# A UUID or a hash, as Spark and the Hub put into the name of each file.
_RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?![0-9]+\b)\b[0-9a-f]{16,}\b")


class Shard(NamedTuple):
    name: str  # Its path below the dataset's root.
    sources: Sources

    def unless_empty(self, work: Callable[[], T]) -> T | None:
        """None if it has no rows, and so lacks the types or the columns of the others."""
        try:
            return work()
        except MepError:
            own = {source.path for source in self.sources.all.values() if source.dataset}
            if all(is_empty(path, self.sources.hints) for path in own):
                return None
            raise


class Dataset(NamedTuple):
    contents: Contents  # Of the first argument.
    shards: list[Shard]
    notes: list[Note]


def _telling_words(stems: Sequence[str]) -> list[tuple[Word, ...]]:
    """What sets each name apart: ("test", 0) of test/logits-0, beside train/logits-1."""
    found = own_words([_RANDOM.sub("", stem) for stem in stems])
    in_all = {word for words in found[:1] for word in words if isinstance(word, str)}
    in_all.intersection_update(*found)
    return [tuple(word for word in words if word not in in_all) for words in found]


def _signs(*names: Sequence[str]) -> list[list[Any]] | None:
    """For two lists of names, what should be equal in each pair. None if they tell nothing."""
    ours, theirs = stems = [[split_suffixes(name)[0] for name in each] for each in names]
    if set(ours) & set(theirs):
        return stems
    signs = list(map(_telling_words, stems))
    if signs[0] != signs[1]:
        signs = [[tuple(w for w in words if isinstance(w, int)) for words in s] for s in signs]
    return signs if all(len(set(each)) == len(each) for each in signs) else None


def _mismatch(first: str, other: str, listed: Mapping[str, Contents], by_position: bool) -> str:
    """Why two datasets do not pair up, if so. A gap in either would shift all that follow."""
    ours, theirs = listed[first].shards, listed[other].shards
    signs, are_as_many = _signs(ours, theirs), len(ours) == len(theirs)
    if are_as_many and (by_position or (signs and signs[0] == signs[1])):
        return ""
    overrule = " If they belong together in this order, add --pair-by-position."
    if are_as_many and not signs:
        return (
            f"the names of the files in {first} and {other} do not show which belong together: "
            f"{ours[-1]} would be paired with {theirs[-1]}. Name them alike.{overrule}"
        )
    our_signs, their_signs = signs or ([], [])
    in_both = set(our_signs) & set(their_signs)
    lonely = (
        f": {name} of {dataset} has no partner"
        for dataset, own_signs in ((other, their_signs), (first, our_signs))
        for name, sign in zip(listed[dataset].shards, own_signs, strict=False)
        if sign not in in_both
    )
    return (
        f"{first} has {len(ours)} files and {other} has {len(theirs)}, and they do not pair up"
        f"{next(lonely, '')}. Add a shard that is missing, number both alike, or narrow both with "
        f"globs.{overrule if are_as_many else ''}"
    )


def _pair_up(listed: Mapping[str, Contents], sources: Sources) -> None:
    (first, *others), hints = listed, sources.hints

    def mismatch() -> str:
        found = (_mismatch(first, other, listed, bool(hints.pair_by_position)) for other in others)
        return next(filter(None, found), "")

    if not mismatch():
        return
    for contents in listed.values():  # An empty shard needs no partner, and may have no result.
        empty = {name for name in contents.shards if is_empty(contents.path(name), hints)}
        if len(empty) < len(contents.shards):
            contents.pass_over(empty, "with no rows")
    if why := mismatch():
        raise MepError(why)


def _common_sides(sources: Sources, shards: int) -> tuple[str, ...]:
    """Those that are one file for all the shards."""
    common = {side: source.path for side, source in sources.sides.items() if not source.is_dataset}
    for side, path in common.items():
        # With `by` a mask has a value for each line, so none is one row for all.
        may_be_common = SIDES[side].may_be_common and (side == "qrels" or not sources.by)
        if not ((shards == 1 or may_be_common) and os.path.isfile(path)):
            raise MepError(
                f"{path}: is one file or stream, but {sources.first.path} is a dataset. Give "
                "a folder with a file for each shard, or a column of the shards as :NAME."
            )
    return tuple(common) if shards > 1 else ()


def with_whole_datasets(sources: Sources) -> Sources:
    """Every shard reads all of a dataset of classes. Its files are found once for them all."""
    if sources.held and sources.groups and sources.groups.is_dataset and not sources.column_groups:
        sources = replace(sources, all_groups=sources.groups)
    sources, sides = in_checkpoints(sources), {}
    for side, source in sources.whole.items():
        typed = sources.spelling.given.get("groups" if side == "all_groups" else side)
        if typed == f":{source.name}":  # For `verify`, that is beside the scores.
            source = replace(source, path=sources.scored.path)
        if source.is_dataset:
            contents = Contents(source.path)
            files = list(map(contents.path, contents.shards))
            if not (parts := tuple(path for path in files if not is_empty(path, sources.hints))):
                raise MepError(f"{source.path}: has no rows, and so no classes. Check the path.")
            sides[side] = replace(source, parts=parts, state=digest(*map(Identity.of, files)))
    sources = sources.with_sides(sides)
    # The record of a dataset has to know of a bias. A stream cannot be opened twice, and waits.
    is_on_disk = all(os.path.isfile(source.files[0]) for source in sources.whole.values())
    return with_head(sources, Files(sources)) if is_on_disk else sources


def list_shards(sources: Sources) -> Dataset:
    """Of sources that have been through `with_whole_datasets`."""
    datasets = dict.fromkeys(s.path for s in sources.streamed.values() if s.is_dataset)
    listed = {dataset: Contents(dataset) for dataset in datasets}
    _pair_up(listed, sources)
    leader = listed[sources.first.path]
    sources = replace(sources, common=_common_sides(sources, len(leader.shards)))

    def nth(source: Source, index: int) -> Source:
        if source.state or not (contents := listed.get(source.path)):
            return source
        name = contents.shards[index]
        partition = contents.partitions.get(name, {})
        return Source(contents.path(name), source.name, source.path, partition=partition)

    shards = [
        Shard(name, sources.with_sides({use: nth(s, index) for use, s in sources.all.items()}))
        for index, name in enumerate(leader.shards)
    ]
    return Dataset(leader, shards, [note for each in listed.values() for note in each.notes])
