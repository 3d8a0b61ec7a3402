"""A folder that appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from mep_cli.files.access import copy_access
from mep_cli.files.cleanup import on_signal
from mep_cli.files.errors import writing
from mep_cli.rules.errors import MepError


def _entries(folder: str) -> Iterator[str]:
    """All that is in it at any depth, hidden or not, by its path from there."""
    for parent, folders, files in os.walk(folder):
        yield from (os.path.relpath(os.path.join(parent, n), folder) for n in (*folders, *files))


def check_writable(path: str) -> None:
    """Of a file that will be written only after long work."""
    with writing(path), tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))):
        pass


def check_replaceable(name: str, written: Collection[str]) -> None:
    """Nothing may be lost with the folder, but for what is `written` anew."""
    path = os.path.realpath(name)
    if os.path.exists(path) and not os.path.isdir(path):
        raise MepError(f"{name}: is a file, and no folder. Give -o another name.")
    if os.path.ismount(path) or path == os.getcwd():
        raise MepError(f"{name}: cannot be replaced while it is in use. Give -o a new folder.")
    for entry in _entries(path):
        own = os.path.join(path, entry)
        if (os.path.islink(own) or not os.path.isdir(own)) and entry not in written:
            raise MepError(
                f"{name}: would be replaced whole, but holds {entry}, which is no part of the "
                "results. Move that out, or give -o another folder."
            )


def _copy_all_access(old: str, new: str) -> None:
    for entry in (".", *_entries(new)):
        if os.path.exists(older := os.path.join(old, entry)):
            descriptor = os.open(os.path.join(new, entry), os.O_RDONLY)
            copy_access(older, os.stat(older), descriptor)
            os.close(descriptor)


@contextmanager
def staged(name: str) -> Iterator[str]:
    """A hidden folder beside that one, whose place it takes if the `with` block ends well."""
    path = os.path.realpath(name)
    with writing(name):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        hidden = tempfile.mkdtemp(".mep-tmp", ".", os.path.dirname(path))
    new, old = os.path.join(hidden, "new"), os.path.join(hidden, "old")

    def clear_away() -> None:
        if os.path.exists(old) and not os.path.exists(path):
            os.rename(old, path)
        shutil.rmtree(hidden, ignore_errors=True)

    try:
        with on_signal(clear_away):
            with writing(name):
                os.mkdir(new)
            yield new
            with writing(name):
                if os.path.exists(path):
                    check_replaceable(name, set(_entries(new)))
                    _copy_all_access(path, new)
                    os.rename(path, old)
                os.rename(new, path)
    finally:
        clear_away()
