"""Folders, some of which are empty and say all that they say by their names."""

import os
import shutil
from contextlib import suppress

from mep_cli.storage.errors import writing


def make_folder(path: str, name: str) -> None:
    """With the folders above it. `name` is what an error blames."""
    with writing(name):
        os.makedirs(path, exist_ok=True)


def folders_below(root: str, suffix: str) -> list[str]:
    """The paths from `root` of those with that suffix, at any depth."""
    found = []
    for parent, folders, _ in os.walk(root):
        found += [os.path.join(parent, name) for name in folders if name.endswith(suffix)]
        folders[:] = [name for name in folders if not name.endswith(suffix)]
    return [os.path.relpath(path, root) for path in found]


def names_in(folder: str) -> list[str]:
    """None, if the folder cannot be read."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def remove_tree(folder: str) -> None:
    """Other processes may be doing the same."""
    shutil.rmtree(folder, ignore_errors=True)


def remove_file(path: str) -> None:
    with writing(path), suppress(FileNotFoundError):
        os.unlink(path)
