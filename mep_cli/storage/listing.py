"""The files of a dataset, which is a folder or a glob."""

import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from mep_cli.storage.errors import reading


def is_glob(path: str) -> bool:
    return glob.escape(path) != path and not os.path.lexists(path)


def has_match(pattern: str) -> bool:
    return any(glob.iglob(pattern, recursive=True))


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


def root_of(dataset: str) -> str:
    """The folder, or the part of the glob before its first wildcard."""
    root = dataset
    while is_glob(root):
        root = os.path.dirname(root)
    return root


def would_hold(dataset: str, path: str) -> bool:
    """Whether a file at `path`, if it existed, would be one of the dataset's."""
    root = root_of(dataset)
    name = os.path.relpath(os.path.realpath(path), os.path.realpath(root or "."))

    def matches(pattern: list[str], parts: list[str]) -> bool:
        if not pattern or not parts:
            return not pattern  # A folder that matches brings all that is in it.
        if pattern[0] == "**":
            return matches(pattern[1:], parts) or matches(pattern, parts[1:])
        return fnmatchcase(parts[0], pattern[0]) and matches(pattern[1:], parts[1:])

    pattern = [part for part in dataset[len(root) :].split(os.sep) if part]
    return not _is_hidden(name) and matches(pattern, name.split(os.sep))


def list_files(dataset: str) -> list[str]:
    """The names below the root, in natural order."""
    root = root_of(dataset) or "."
    matches = glob.glob(dataset, recursive=True) if is_glob(dataset) else [dataset]
    paths = (
        path for match in matches for path in (_walk(match) if os.path.isdir(match) else [match])
    )
    names = {os.path.relpath(path, root) for path in paths}
    return sorted((name for name in names if not _is_hidden(name)), key=lambda n: (_natural(n), n))
