"""A dataset's splits, of which only one is to be learned from."""

import json
import os
import re
from contextlib import suppress

from mep_cli.files.bytes import read_small
from mep_cli.plan.sources import Location
from mep_cli.rules.errors import MepError
from mep_cli.rules.spelling import listed
from mep_cli.shards.manifests import Contents

_USUAL = re.compile(r"(train|test|val|dev|eval|h[eo]ldout)(?:ing|id|idation|uation)?(?:set|data)?")


def _usual_in(name: str) -> set[str]:
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return {word for word in map(str.lower, words) if _USUAL.fullmatch(word)}


def _splits(contents: Contents) -> list[str]:
    """By the manifest of save_to_disk, or else by the words in which the shards' paths differ."""
    with suppress(MepError, ValueError, KeyError, TypeError):
        named = json.loads(read_small(contents.path("dataset_dict.json")))["splits"]
        return [
            split for split in named if any(s.startswith(split + os.sep) for s in contents.shards)
        ]
    found = list(map(_usual_in, contents.shards))
    return sorted(set().union(*found) - set.intersection(*found or [set()]))


def check_one_split(source: Location, all_are_meant: bool) -> None:
    if not source.is_dataset:
        if all_are_meant:
            raise MepError("--all-splits is for a folder or a glob of shards. Leave it out.")
    elif not all_are_meant and len(splits := _splits(Contents(source.path))) > 1:
        raise MepError(
            f"{source.path}: has the splits {listed(splits)}, and rows that are learned from can "
            "test nothing. Name the folder or the files of one split, or add --all-splits."
        )
