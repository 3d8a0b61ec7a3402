"""Folders, and empty files whose names are all that they say."""

import os
from contextlib import suppress
from pathlib import Path

from mep_cli.storage.errors import writing


def make_folder(path: str, name: str) -> None:
    """With the folders above it. `name` is what an error blames."""
    with writing(name):
        os.makedirs(path, exist_ok=True)


def folders_below(root: str) -> list[str]:
    """Their paths from `root`, at any depth."""
    return [
        os.path.relpath(os.path.join(parent, name), root)
        for parent, folders, _ in os.walk(root)
        for name in folders
    ]


def names_in(folder: str) -> list[str]:
    """None, if the folder cannot be read."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def touch(path: str, name: str) -> None:
    with writing(name):
        Path(path).touch()


def leave_only(folder: str, name: str) -> None:
    """Replace the folder's files with one empty file. Other processes may be doing the same."""
    make_folder(folder, folder)
    with writing(folder):
        for older in os.listdir(folder):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(folder, older))
    touch(os.path.join(folder, name), folder)
