"""Lists a dataset's shards, and pairs up the files of several datasets."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.storage import paths
from mep_cli.storage.listing import list_files, root_of


@dataclass(frozen=True)
class Shard:
    name: str  # Its path below the dataset's root.
    sources: Sources


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _numbers(name: str) -> str:
    return str([int(digits) for digits in re.findall(r"[0-9]+", _stem(name))])


def _check_pairs(first: str, ours: Sequence[str], other: str, theirs: Sequence[str]) -> None:
    """Files pair up by position, so a gap in either list would shift all that follow."""
    key = _stem if set(map(_stem, ours)) & set(map(_stem, theirs)) else _numbers
    our_keys, their_keys = list(map(key, ours)), list(map(key, theirs))
    in_both = set(our_keys) & set(their_keys)
    if len(ours) == len(theirs) and (not in_both or our_keys == their_keys):
        return
    lonely = [
        f": {name} of {dataset} has no partner"
        for dataset, names in ((other, theirs), (first, ours))
        for name in names
        if key(name) not in in_both
    ]
    raise MepError(
        f"{first} has {len(ours)} files and {other} has {len(theirs)}, and they do not pair up"
        f"{lonely[0] if lonely else ''}. A shard is missing; add it, or narrow both with globs."
    )


def list_shards(sources: Sources) -> list[Shard]:
    first = sources.first.path
    names = list_files(first)
    listed, common = {first: names}, []
    for side, source in sources.sides.items():
        if source.is_dataset:
            if source.path not in listed:
                listed[source.path] = list_files(source.path)
                _check_pairs(first, names, source.path, listed[source.path])
            continue
        # With `by` a mask has a value for each line, so none is one row for all.
        may_be_common = SIDE_INPUTS[side].may_be_common and "by" not in sources.sides
        serves_all = len(names) == 1 or may_be_common
        if not (serves_all and paths.is_file(source.path)):
            raise MepError(
                f"{source.path}: is one file or stream, but {first} is a dataset. Give "
                "a folder with a file for each shard, or a column of the shards as :NAME."
            )
        if len(names) > 1:
            common.append(side)
    roots = {dataset: root_of(dataset) for dataset in listed}
    sources = replace(sources, common=tuple(common))

    def sources_of(index: int) -> Sources:
        files = {d: os.path.join(roots[d], found[index]) for d, found in listed.items()}
        return sources.moved(lambda path: files.get(path, path))

    each = [sources_of(index) for index in range(len(names))]
    next_keys = [*(later.sides.get("by") for later in each[1:]), None]
    return [
        Shard(name, replace(own, next_keys=keys))
        for name, own, keys in zip(names, each, next_keys, strict=True)
    ]
