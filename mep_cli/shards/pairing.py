"""Lists a dataset's shards, and pairs up the files of several datasets."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from mep_cli.files.formats import split_suffixes
from mep_cli.files.paths import Identity
from mep_cli.job.job import FromQrels, Job, Source
from mep_cli.plan.head import in_checkpoints, with_head
from mep_cli.plan.opening import Files, is_empty
from mep_cli.plan.qrels import read_qrels
from mep_cli.plan.sources import Location, Sources
from mep_cli.rows.inputs import USES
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
            own = {source.path for source in self.sources.by_use.values() if source.dataset}
            if all(is_empty(path, self.sources.job.hints) for path in own):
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
    (first, *others), hints = listed, sources.job.hints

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
    common = {use: at.path for use, at in sources.by_use.items() if not at.is_dataset}
    for use, path in common.items():
        # With `by` a mask has a value for each line, so none is one row for all.
        may_be_common = USES[use].role == "mask" or USES[use].is_read_whole
        may_be_common &= use == "qrels" or "by" not in sources
        if not ((shards == 1 or may_be_common) and os.path.isfile(path)):
            raise MepError(
                f"{path}: is one file or stream, but {sources.first.path} is a dataset. Give "
                "a folder with a file for each shard, or a column of the shards as :NAME."
            )
    return tuple(common) if shards > 1 else ()


def _check_only_shards(dataset: str, files: list[str], sources: Sources) -> None:
    """Another input may lie among them, as a list of ids does beside arrays."""
    if len({split_suffixes(path)[1] for path in files}) > 1:
        for path in {*map(os.path.realpath, sources.paths)} & {*map(os.path.realpath, files)}:
            raise MepError(
                f"{dataset}: holds {os.path.basename(path)}, which is an input of its own, and "
                "would be read as a shard too. Name the shards with a glob, as 'FOLDER/*.npy'."
            )


def _with_whole_datasets(sources: Sources) -> Sources:
    """Every shard reads all of a dataset of classes. Its files are found once for them all."""
    groups, found = sources.get("groups"), {}
    if sources.held and groups and groups.is_dataset and "column_groups" not in sources:
        sources = sources.changed({"all_groups": groups})
    for use, at in sources.whole.items():
        if sources.is_beside("groups" if use == "all_groups" else use):
            at = replace(at, path=sources.scored.path)  # For `verify`, that is beside the scores.
        if at.is_dataset:
            contents = Contents(at.path)
            files = list(map(contents.path, contents.shards))
            _check_only_shards(at.path, files, sources)
            if not (
                parts := tuple(path for path in files if not is_empty(path, sources.job.hints))
            ):
                raise MepError(f"{at.path}: has no rows, and so no classes. Check the path.")
            found[use] = replace(at, parts=parts, state=digest(*map(Identity.of, files)))
    return sources.changed(found)


def locate(job: Job) -> Sources:
    """Finds what all the shards share: the qrels, the head, and any dataset of classes."""
    way, qrels = job.positives, None
    if isinstance(way, FromQrels) and isinstance(named := way.qrels, Source):
        qrels = read_qrels(named.path, named.name, way.min_grade, job.hints.encoding)
    sources = Sources.of(job, qrels)
    for use, at in () if sources.first.is_dataset else sources.by_use.items():
        if use not in sources.whole and at.is_dataset:
            raise MepError(
                f"{at.path}: is a dataset, but {sources.first.path} is one file. Name one file."
            )
    sources = _with_whole_datasets(in_checkpoints(sources))
    # The record of a dataset has to know of a bias. A stream cannot be opened twice, and waits.
    is_on_disk = all(os.path.isfile(at.files[0]) for at in sources.whole.values())
    return with_head(sources, Files(sources)) if is_on_disk else sources


def list_shards(sources: Sources) -> Dataset:
    streamed = (at for use, at in sources.by_use.items() if use not in sources.whole)
    listed = {
        path: Contents(path) for path in dict.fromkeys(at.path for at in streamed if at.is_dataset)
    }
    _pair_up(listed, sources)
    leader = listed[sources.first.path]
    sources = replace(sources, common=_common_sides(sources, len(leader.shards)), is_part=True)

    def nth(at: Location, index: int) -> Location:
        if at.state or not (contents := listed.get(at.path)):
            return at
        name = contents.shards[index]
        partition = contents.partitions.get(name, {})
        return Location(contents.path(name), at.name, at.path, partition=partition)

    def shard(index: int, name: str) -> Shard:
        own = sources.changed({use: nth(at, index) for use, at in sources.by_use.items()})
        return Shard(name, replace(own, shard=name))

    shards = [shard(index, name) for index, name in enumerate(leader.shards)]
    return Dataset(leader, shards, [note for each in listed.values() for note in each.notes])
