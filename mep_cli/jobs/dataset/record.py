"""The record of which shards an output folder should hold, and which are finished.

Version 1, under the output folder:

    _mep/v1/SHARD.record/                                   the dataset has this shard
    _mep/v1/SHARD.record/DIGEST-MEETS-MOVED-SKIPPED-INVALID  it was finished, with these row counts
    _mep/v1/listed-DIGEST                                   all folders of one listing exist

If any rows were truncated, their count follows the other four.

Every file is empty. Creating one is atomic, so processes need no lock, and polars would refuse a
folder that held any other file beside its Parquet. DIGEST covers the options and the identity of
the inputs and of the output, so a file that is stale or half-done simply never matches.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress

from mep_cli.jobs.destination import Destination
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.jobs.solving.operation import Operation
from mep_cli.jobs.solving.results import TRUNCATED
from mep_cli.storage import folders, paths
from mep_cli.storage.paths import Identity

_SUFFIX = ".record"


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def recipe(sources: Sources, operation: Operation, destination: Destination) -> str:
    """A digest of all that decides a shard's output. Its keys and their order are the format."""
    inputs = {}
    for name, source in sources.all.items():
        file = paths.identity(source.path)
        # The change time moves even if a file is rewritten with its old size and date.
        inputs[name] = [source.name, file.size, file.modified, file.inode, file.changed]
    options: dict[str, object] = {
        "margin": operation.margin,
        "norm": operation.norm,
        "levels": operation.levels,
        "dtype": operation.dtype,
        "keep_invalid": operation.keep_invalid,
        "device": operation.device,
        "kernel": operation.kernel,
    }
    # These count only if they were given, so that folders from before they existed still resume.
    marking, movement = sources.marking, operation.movement
    later = {
        "positive_columns": marking.positive_columns,
        "top": marking.top,
        "shift": marking.shift,
        "move": None if movement.move == "both" else movement.move,
        "bounds": [movement.low, movement.high] if movement.has_bounds else None,
    }
    options |= {name: value for name, value in later.items() if value is not None}
    return _digest(inputs, sources.header, options, [destination.added_name, destination.format])


def _finished_digest(recipe: str, output: Identity) -> str:
    return _digest(recipe, [output.size, output.modified, output.inode])


class Record:
    """A shard is named here by the path of its output below `folder`."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._root = os.path.join(folder, "_mep", "v1")

    def path_of(self, shard: str) -> str:
        return os.path.join(self._root, shard + _SUFFIX)

    def expect(self, shards: Sequence[str]) -> None:
        listed = os.path.join(self._root, f"listed-{_digest(list(shards))}")
        if not paths.exists(listed):
            for shard in shards:
                folders.make_folder(self.path_of(shard), self.folder)
            folders.touch(listed, self.folder)

    def expected(self) -> list[str]:
        found = folders.folders_below(self._root)
        return sorted(path.removesuffix(_SUFFIX) for path in found if path.endswith(_SUFFIX))

    def finished(self, shard: str, recipe: str) -> list[int] | None:
        """The row counts, if the output that is there now was made by `recipe`."""
        with suppress(ValueError):  # The output is not there, or a name is not one of ours.
            wanted = _finished_digest(recipe, paths.identity(os.path.join(self.folder, shard)))
            for name in folders.names_in(self.path_of(shard)):
                found, *counts = name.split("-")
                if found == wanted and len(counts) in (TRUNCATED, TRUNCATED + 1):
                    return [int(count) for count in [*counts, "0"][: TRUNCATED + 1]]
        return None

    def finish(self, shard: str, recipe: str, written: Identity, counts: Sequence[int]) -> None:
        """`written` is the file as we wrote it, so one that replaces it will not match."""
        counts = counts if counts[TRUNCATED] else counts[:TRUNCATED]
        name = "-".join([_finished_digest(recipe, written), *map(str, counts)])
        folders.leave_only(self.path_of(shard), name)
