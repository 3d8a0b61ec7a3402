"""The record of which shards an output folder should hold, and which are finished.

Version 1, under the output folder:

    _mep/v1/SHARD.record/                                   the dataset has this shard
    _mep/v1/SHARD.record/DIGEST-MEETS-MOVED-SKIPPED-INVALID  it was finished, with these row counts
    _mep/v1/listed-DIGEST                                   all records of one listing exist

Every file is empty. Creating one is atomic, so processes need no lock, and polars would refuse a
folder that held any other file beside its Parquet. DIGEST covers the options and the identity of
the inputs and of the output, so a record that is stale or half-done simply never matches.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mep_cli.jobs.output import writing

_SUFFIX = ".record"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def identity(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ino]


class Ledger:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._root = os.path.join(folder, "_mep", "v1")

    def record_of(self, shard: str) -> str:
        return os.path.join(self._root, shard + _SUFFIX)

    def expect(self, shards: Sequence[str]) -> None:
        listed = Path(self._root, f"listed-{digest(list(shards))}")
        with writing(self.folder):
            if not listed.exists():
                for shard in shards:
                    os.makedirs(self.record_of(shard), exist_ok=True)
                listed.touch()

    def expected(self) -> list[str]:
        return sorted(
            os.path.relpath(os.path.join(parent, name), self._root).removesuffix(_SUFFIX)
            for parent, folders, _ in os.walk(self._root)
            for name in folders
            if name.endswith(_SUFFIX)
        )

    def finished(self, shard: str, recipe: str) -> list[int] | None:
        """The row counts, if the output that is there now was made by `recipe`."""
        with suppress(OSError, ValueError):
            wanted = digest(recipe, identity(os.stat(os.path.join(self.folder, shard))))
            for name in os.listdir(self.record_of(shard)):
                found, *counts = name.split("-")
                if found == wanted and len(counts) == 4:
                    return [int(count) for count in counts]
        return None

    def record(
        self, shard: str, recipe: str, written: os.stat_result, counts: Sequence[int]
    ) -> None:
        """`written` is the file as we wrote it, so one that replaces it will not match."""
        folder = self.record_of(shard)
        name = "-".join([digest(recipe, identity(written)), *map(str, counts)])
        with writing(folder):
            os.makedirs(folder, exist_ok=True)
            for older in os.listdir(folder):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, older))
            os.close(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, 0o666))
