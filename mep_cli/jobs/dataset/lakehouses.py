"""Delta Lake, Iceberg and Hudi keep removed files beside the live ones, and a log of both."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from mep_cli.rules.errors import MepError
from mep_cli.storage import paths
from mep_cli.storage.errors import reading
from mep_cli.storage.folders import names_in
from mep_cli.storage.reader import read_small

_DELTA_LOG = "_delta_log"


def _refusal(table: str, kind: str, how: str, why: str = "") -> MepError:
    return MepError(
        f"{table}: is {kind} table{why}, so its files may hold rows that were deleted or replaced. "
        f"Export its rows to Parquet, as with {how}, and project that."
    )


def _refuse_delta(table: str, why: str) -> MepError:
    how = "polars.scan_delta(table).sink_parquet(file)"
    return _refusal(table, "a Delta Lake", how, f" {why}, which mep does not follow")


def _live_in_delta(table: str) -> set[str]:
    """Replays the log. That is enough while it is whole and no file needs more than reading."""
    log = os.path.join(table, _DELTA_LOG)
    commits = sorted(name for name in names_in(log) if re.fullmatch(r"\d{20}\.json", name))
    if not commits or int(commits[-1][:20]) != len(commits) - 1:
        raise _refuse_delta(table, "whose log starts from a checkpoint")
    live: set[str] = set()
    for commit in (os.path.join(log, name) for name in commits):
        with reading(commit, ValueError, KeyError, TypeError, AttributeError):
            for action in map(json.loads, read_small(commit).splitlines()):
                settings = (action.get("metaData") or {}).get("configuration") or {}
                if settings.get("delta.columnMapping.mode", "none") != "none":
                    raise _refuse_delta(table, "with column mapping")
                if added := action.get("add"):
                    if added.get("deletionVector") or re.match(r"/|\w+:/", added["path"]):
                        raise _refuse_delta(table, "with deletion vectors or files elsewhere")
                    live.add(unquote(added["path"]))
                if removed := action.get("remove"):
                    live.discard(unquote(removed["path"]))
    return {os.path.join(table, name) for name in live}


def is_empty_delta(folder: str) -> bool:
    """Whether it is a Delta Lake table that has no live file, as after all rows were deleted."""
    return paths.is_folder(os.path.join(folder, _DELTA_LOG)) and not _live_in_delta(folder)


def _possible_tables(files: Iterable[str], root: str) -> Iterator[str]:
    """The folders that hold the files, up to `root`, and on up through partitions."""
    folders = {os.path.dirname(path) for path in files}
    while folders:
        yield from folders
        folders = {
            os.path.dirname(folder)
            for folder in folders
            if len(folder) > len(root) or re.fullmatch(r"data|.+=.*", os.path.basename(folder))
        }


def removed_files(root: str, names: list[str]) -> set[str]:
    """Those of a dataset's files that are in such a table and no longer part of it."""
    root = paths.absolute(root)
    files = {os.path.join(root, name): name for name in names}
    removed = set()
    for table in sorted(set(_possible_tables(files, root))):
        if any(
            name.endswith(".metadata.json") for name in names_in(os.path.join(table, "metadata"))
        ):
            raise _refusal(
                table, "an Apache Iceberg", "polars.scan_iceberg(table).sink_parquet(file)"
            )
        if paths.is_folder(os.path.join(table, ".hoodie")):
            raise _refusal(
                table,
                "an Apache Hudi",
                'spark.read.format("hudi").load(table).write.parquet(folder)',
            )
        if paths.is_folder(os.path.join(table, _DELTA_LOG)):
            live = _live_in_delta(table)
            if lost := sorted(path for path in live if not paths.exists(path)):
                raise MepError(
                    f"{lost[0]}: is in the Delta Lake log, but missing. Copy the table again."
                )
            inside = (path for path in files if path.startswith(table + os.sep))
            removed |= {files[path] for path in inside if path not in live}
    return removed
