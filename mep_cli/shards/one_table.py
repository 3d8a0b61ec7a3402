"""A dataset is one table. Its shards have the same classes, all their labels are evidence, and,
since each shard makes its own rows, no key of `by` may be in two of them."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import numpy as np

from mep_cli.files.columns import Columns
from mep_cli.plan.feeds import read_alone
from mep_cli.plan.implied import PathColumn, find
from mep_cli.plan.opening import is_empty, open_files
from mep_cli.plan.order import order_by_name
from mep_cli.plan.plan import Plan
from mep_cli.plan.sources import Sources
from mep_cli.plan.stored import beside_the_scores
from mep_cli.rows.doubts import Doubts
from mep_cli.rows.keys import key_changes, key_hashes, plain_key, show_key
from mep_cli.rows.matches import QrelsMarker, Unlike, no_match
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.spelling import listed
from mep_cli.shards.pairing import Shard

Opener = Callable[[Sources], AbstractContextManager[Plan]]

_MOST_SUSPECTS = 1000  # Far more than there are equal hashes by chance.


def check_qrels(files: Sequence[Sources], open_: Opener) -> None:
    """Before any work, that they name a positive in one of the files. Streams are not read."""
    examples: Unlike = {}
    for sources in files:
        if not (sources.qrels and all(map(os.path.isfile, sources.files))):
            return
        try:
            with open_(replace(sources, is_part=True)) as plan:
                batches = plan.batches()
                marker = batches.marker
                assert isinstance(marker, QrelsMarker)
                if any(marker.has_any for _ in batches):
                    return
                examples = marker.examples | examples
        except MepError:  # Its own run will say so. It may have the positives, unless it is empty.
            if not is_empty(sources.first.path, sources.job.hints):
                return
    if examples and (qrels := files[0].qrels):
        raise no_match(qrels, examples)


def _unlike(first: Columns, plan: Plan, hints: Hints) -> MepError | None:
    """Of a shard and the first one. The order of the columns matters only to positions."""
    ours = plan.first
    if (ours.file.is_table and not ours.file.has_header) or ours.keys == first.keys:
        return None
    if only_one := sorted(set(ours.keys) ^ set(first.keys)):
        return MepError(
            f"{ours.file.name}: has other score columns than {first.file.name}: only one of them "
            f"has {' or '.join(map(repr, only_one[:4]))}. Give them the same names, or list the "
            "classes after a colon, as FILE:a,b,c."
        )
    by_entry = (plan.columns[use] for use in plan.inputs.by_entry - {"targets"})
    has_nameless = any(not order_by_name(ours.keys, other.keys) for other in by_entry)
    goes_by_position = has_nameless and not hints.pair_by_position
    if not (plan.named.go_by_position or plan.classes.ids or goes_by_position):
        return None
    return MepError(
        f"{ours.file.name}: has its score columns in another order than {first.file.name}, so a "
        "position would mean another class. List them in the order that the positions count, as "
        f"FILE:a,b,c. The first shard has {listed(first.keys)}."
    )


def surveyed(shards: Sequence[Shard], mine: Collection[str], open_: Opener) -> list[Shard]:
    """The shards called `mine`. What a shard has wrong by itself is left for its own run.

    So are streams, which can be read only once, and embeddings, whose classes are not in them.
    """
    check_qrels([shard.sources for shard in shards], open_)
    doubts: Doubts | None = None
    first: Columns | None = None
    must_match = False
    for name, sources in shards:
        is_needed = not doubts or doubts.need_labels or (must_match and name in mine)
        if sources.has_vectors or not is_needed or not all(map(os.path.isfile, sources.paths)):
            continue
        unlike = None
        with suppress(MepError), open_(sources) as plan:
            if not (doubts and first):
                assert plan.questions
                doubts, first = Doubts(plan.questions), plan.first
                must_match = bool(plan.named.names) and not sources.scored.is_listed
            unlike = _unlike(first, plan, sources.job.hints) if must_match else None
            plan.read_labels(doubts)
        if unlike:
            raise unlike
    if doubts:
        doubts.check_end()
    settled = first.keys if first else None
    return [Shard(n, replace(s, settled_columns=settled)) for n, s in shards if n in mine]


def keys_can_clash(shards: Sequence[Shard]) -> bool:
    return len(shards) > 1 and "by" in shards[0].sources


def _keys_of(shard: Shard) -> Iterator[np.ndarray]:
    """The key of each row. Those that are null or lists are left for the run to refuse."""
    for path in (sources := shard.sources).paths:
        if os.path.exists(path) and not os.path.isfile(path):
            raise MepError(f"{path}: is a stream, but --by reads a shard twice. Save it as a file.")
    with open_files(sources) as files:
        by = beside_the_scores(sources, files)["by"]
        names = (at.name or "" for at in sources.by_use.values() if at.path == by.path)
        columns = find(files[by.path], by, "keys", ",".join(names).split(","))
        if isinstance(columns, PathColumn):
            yield from [columns.value.reshape(1)] * columns.file.has_lines()
            return
        for part in read_alone(columns):
            given = Lists.of(part, columns.dtype)
            keys = given.values if given.missing is None else given.values[~given.missing]
            if len(keys) and given.width == 1:
                keys = keys[np.append(0, key_changes(keys))]
                yield keys[keys == keys]


def hash_keys(shard: Shard, progress: object) -> np.ndarray | None:
    """Eight bytes for each distinct key."""
    if not (parts := shard.unless_empty(lambda: list(map(key_hashes, _keys_of(shard))))):
        return None
    hashes = np.concatenate(parts)
    hashes.sort()
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))


def _keys_among(shard: Shard, suspects: np.ndarray) -> Iterator[object]:
    with suppress(MepError):  # It has failed once already, and that is reported.
        for keys in _keys_of(shard):
            yield from keys[np.isin(key_hashes(keys), suspects)].tolist()


def check_keys(shards: Sequence[Shard], hashed: Iterable[np.ndarray]) -> None:
    """`hashed` has `hash_keys` of the shards. If two hashes are equal, the keys are read again."""
    gathered = bytearray()  # It grows in place.
    for part in hashed:
        gathered += part.data
    hashes = np.frombuffer(gathered, np.uint64)
    hashes.sort()
    suspects = hashes[np.flatnonzero(hashes[1:] == hashes[:-1])[:_MOST_SUSPECTS]]
    homes: dict[object, Shard] = {}
    for shard in shards if len(suspects) else ():
        for key in _keys_among(shard, suspects):
            if (home := homes.setdefault(plain_key(key), shard)) is not shard:
                first, second = (each.sources["by"].path for each in (home, shard))
                raise MepError(
                    f"the key {show_key(key)} is in both {first} and {second}, but a row cannot "
                    "span shards. Move all the lines of a key into one shard. If those are two "
                    "rows, give them different keys, or run on each shard or split by itself."
                )
