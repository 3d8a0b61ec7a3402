"""The record of which shards an output folder should hold, and which are finished.

docs/datasets.md gives its format. It is made of empty folders. Creating one is atomic, so
processes need no lock, and no reader of datasets takes one for data, as some do with any file.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import quote, unquote

from mep_cli.files.errors import writing
from mep_cli.files.paths import Identity
from mep_cli.rules.errors import MepError
from mep_cli.shards.listing import root_of, would_hold

RECORD_FOLDER = "_mep"
_SUFFIX = ".record"
_NO_OUTPUT = "none"  # In the place of an output's digest.
_LONGEST_VALUE = 200
_OTHER_VERSION = "another version of mep, whose results differ"

Options = Mapping[str, str]  # By the names of their flags.


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def difference(before: Options, after: Options) -> str:
    """As in "margin 0.3 and not 0.4"."""
    changed = [name for name in sorted({*before, *after}) if before.get(name) != after.get(name)]
    if not before or not after or not changed:
        return "other options"
    if "results" in changed:
        return _OTHER_VERSION
    return ", ".join(
        f"{name} {before.get(name, 'unset')} and not {after.get(name, 'unset')}" for name in changed
    )


def _quoted(value: str) -> str:
    quoted = quote(value, safe=":,* ")
    is_long = len(quoted) > _LONGEST_VALUE
    return f"{quoted[:_LONGEST_VALUE]}...{digest(value)}" if is_long else quoted


def as_recorded(options: Options) -> dict[str, str]:
    """As `Record.runs` gives them back: a long value is shortened."""
    return {name: unquote(_quoted(value)) for name, value in options.items()}


def _names_in(*folder: str) -> list[str]:
    try:
        return os.listdir(os.path.join(*folder))
    except OSError:
        return []


def _remove(*folder: str) -> None:
    """Other processes may be doing the same."""
    shutil.rmtree(os.path.join(*folder), ignore_errors=True)


def _shards_below(root: str) -> Iterator[str]:
    for parent, folders, _ in os.walk(root):
        places = (os.path.join(parent, name) for name in folders if name.endswith(_SUFFIX))
        yield from (os.path.relpath(place, root).removesuffix(_SUFFIX) for place in places)
        folders[:] = [name for name in folders if not name.endswith(_SUFFIX)]


class _Entry(NamedTuple):
    """A finished shard. Its folder's name has these between dashes."""

    options: str  # A digest.
    inputs: str  # A digest of each, between dots.
    output: str  # A digest.
    counts: str  # Between dots.


_ENTRY = re.compile(r"(\w+)-([\w.]+)-(\w+)-([0-9]+(?:\.[0-9]+){4,8})")


class Record:
    """A shard is named here by the path of its output below `folder`.

    `inputs` has a digest of each of a shard's files, by its path, in the order of their uses.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._v1 = os.path.join(folder, RECORD_FOLDER, "v1")
        self._root = os.path.join(folder, RECORD_FOLDER, "v2")
        self._shards = os.path.join(self._root, "shards")
        self._options = os.path.join(self._root, "options")

    def _place(self, shard: str) -> str:
        return os.path.join(self._shards, shard + _SUFFIX)

    def _make(self, *folder: str) -> None:
        with writing(self.folder):
            os.makedirs(os.path.join(*folder), exist_ok=True)

    def begin(self, shards: list[str], options: Options) -> None:
        """Any shard but these is forgotten, so the folder must hold no output of one."""
        for shard in _shards_below(self._v1):  # There, a finished shard has an empty file.
            self._make(self._place(shard))
            for name in _names_in(self._v1, shard + _SUFFIX):
                self._make(self._place(shard), f"v1-{name}")
        _remove(self._v1)
        for name, value in options.items():
            self._make(self._options, digest(options), f"{name}={_quoted(value)}")
        if not self.has(listed := f"listed-{digest(shards)}"):
            for name in _names_in(self._root):
                if name.startswith("listed-") and name != listed:
                    _remove(self._root, name)
            for dropped in set(self.expected()) - set(shards):
                _remove(self._place(dropped))
            for shard in shards:
                self._make(self._place(shard))
            self.note(listed)

    def note(self, fact: str) -> None:
        self._make(self._root, fact)

    def has(self, fact: str) -> bool:
        return os.path.exists(os.path.join(self._root, fact))

    def expected(self) -> list[str]:
        return sorted({*_shards_below(self._v1), *_shards_below(self._shards)})

    def _entries(self, shard: str) -> list[_Entry]:
        found = map(_ENTRY.fullmatch, _names_in(self._place(shard)))
        return [_Entry(*match.groups()) for match in found if match]

    def _current(self, shard: str) -> list[_Entry]:
        """The entries that describe the output that is there now."""
        if not (entries := self._entries(shard)):
            return []
        try:
            output = digest(Identity.of(os.path.join(self.folder, shard)))
        except MepError:
            output = _NO_OUTPUT
        return [entry for entry in entries if entry.output == output]

    def _is_empty(self, shard: str) -> bool:
        """Whether it had no rows, and so got no output."""
        return any(entry.output == _NO_OUTPUT for entry in self._entries(shard))

    def expects_no_files(self) -> bool:
        """Whether the folder has a record, and no shard in it had any rows."""
        return os.path.isdir(self._root) and all(map(self._is_empty, self.expected()))

    def missing(self, shard: str) -> str | None:
        """What to say, if its output is."""
        path, older = os.path.join(self.folder, shard), os.path.join(self._v1, shard + _SUFFIX)
        if os.path.exists(path) or self._is_empty(shard):
            return None
        return (
            f"{path}: this shard is missing. Project it again or, if you dropped it, remove "
            f"{older if os.path.exists(older) else self._place(shard)}."
        )

    def runs(self) -> dict[str, dict[str, str]]:
        """The options of every run so far, by their digests."""

        def options_of(run: str) -> dict[str, str]:
            parts = (name.partition("=") for name in _names_in(self._options, run))
            return {name: unquote(value) for name, _, value in parts}

        return {run: options_of(run) for run in _names_in(self._options)}

    def made_by(self, shards: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each of those whose output is as it was written, with its run."""
        for shard in shards:
            for entry in self._current(shard)[:1]:
                if entry.output != _NO_OUTPUT:
                    yield shard, entry.options

    def finished(self, shard: str, options: Options, inputs: Mapping[str, str]) -> list[int] | None:
        """The counts of its rows, if the output that is there now was made from those."""
        for entry in self._current(shard):
            if (entry.options, entry.inputs) == (digest(options), ".".join(inputs.values())):
                return list(map(int, entry.counts.split(".")))
        return None

    def why_unfinished(self, shard: str, options: Options, inputs: Mapping[str, str]) -> str | None:
        """None if it was never begun."""
        is_there = os.path.exists(os.path.join(self.folder, shard))
        for entry in self._current(shard):
            if entry.options != digest(options):
                runs = self.runs()
                before, after = runs.get(entry.options, {}), runs.get(digest(options), {})
                return f"it was made with {difference(before, after)}"
            changed = (path for path, now in inputs.items() if now not in entry.inputs)
            return f"the size, date or content of {next(changed, 'an input')} has changed"
        if not _names_in(self._place(shard)):
            return "the record does not say how its output was made" if is_there else None
        if not is_there:
            return "its output is missing"
        if self._entries(shard):
            return "its output has been changed or replaced"
        return f"it was made with {_OTHER_VERSION}"

    def finish(
        self,
        shard: str,
        options: Options,
        inputs: Mapping[str, str],
        written: Identity | None,
        counts: Sequence[int],
    ) -> None:
        """`written` is the file as we wrote it, so one that replaces it will not match."""
        output = digest(written) if written else _NO_OUTPUT
        place, counted = self._place(shard), ".".join(map(str, counts))
        ours = _Entry(digest(options), ".".join(inputs.values()), output, counted)
        self._make(place, "-".join(ours))
        if len(names := _names_in(place)) > 1:
            # Another run may have replaced our output since. Then that run's entry stays.
            current = self._current(shard)
            for name in set(names) - set(map("-".join, [ours] if ours in current else current)):
                _remove(place, name)


def forget(folder: str) -> None:
    """Removes its record."""
    _remove(folder, RECORD_FOLDER)


def check_made_alike(dataset: str, options_by_shard: Iterable[tuple[str, Options]]) -> None:
    for (first, ours), (shard, theirs) in pairwise(options_by_shard):
        if ours != theirs:
            raise MepError(
                f"{dataset}: holds shards of differing options: unlike {first}, {shard} was made "
                f"with {difference(theirs, ours)}. Project it again, whole, with one set of "
                "options."
            )


def check_folder(dataset: str) -> list[dict[str, str]]:
    """Refuses results of differing options. Returns a failure for each shard that is missing."""
    record = Record(root_of(dataset))
    shards = [s for s in record.expected() if would_hold(dataset, os.path.join(record.folder, s))]
    if len(runs := record.runs()) > 1:
        check_made_alike(dataset, ((s, runs.get(run, {})) for s, run in record.made_by(shards)))
    return [{"shard": shard, "error": why} for shard in shards if (why := record.missing(shard))]
