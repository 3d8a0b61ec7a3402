"""Where two tables of a job both name their classes, the names decide, and not the positions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from mep_cli.formats.interface import Array, OpenOptions
from mep_cli.jobs.inputs.files import glance_at
from mep_cli.jobs.inputs.side_inputs import SIDE_INPUTS
from mep_cli.jobs.inputs.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.names import numbers_in, own_letters, own_words
from mep_cli.rules.notes import Note, warning
from mep_cli.storage.identity import size_and_date


def _names_classes(array: Array) -> bool:
    return len(array.keys) > 1 and array.file.header_names != ()


def _spellings(scores: Array, other: Array) -> Iterator[tuple[Sequence[object], dict[object, int]]]:
    """The scores' names, and the places of the other's: as they are, then without affixes."""
    for spell in (list, own_letters, own_words):
        ours, theirs = spell(scores.keys), spell(other.keys)
        if len(set(ours)) == len(set(theirs)) == len(ours):
            yield ours, {name: place for place, name in enumerate(theirs)}


def _order(scores: Array, other: Array) -> list[int] | None:
    """For each of the scores' columns, its place among the other's, if they have the same names."""
    for ours, places in _spellings(scores, other):
        if places.keys() == set(ours):
            return [places[name] for name in ours]
    return None


def _check_none_is_displaced(scores: Array, other: Array) -> None:
    for ours, places in _spellings(scores, other):
        for place, name in enumerate(ours):
            is_a_word = isinstance(name, str) and any(map(str.isalpha, name))
            if is_a_word and places.get(name, place) != place:
                raise MepError(
                    f"{other.name}: has {other.keys[places[name]]!r} as class {places[name]}, but "
                    f"{scores.name} has {scores.keys[place]!r} as class {place}, and their other "
                    "names differ. Give both the same names, or list the columns in the order of "
                    "the scores (FILE:a,b,c)."
                )


def _warn_of_other_names(scores: Array, other: Array) -> None:
    if scores.is_joined or numbers_in(scores.keys) or numbers_in(other.keys):
        return
    pairs = zip(own_words(scores.keys), own_words(other.keys), strict=True)
    place = next((place for place, (a, b) in enumerate(pairs) if a != b), None)
    if place is not None:
        other.file.notes.append(
            warning(
                f"{other.name}: its columns were paired with the scores' by position, though their "
                f"names differ: {other.keys[place]!r} with {scores.keys[place]!r}. Give both the "
                "same names, or list the columns in the order of the scores (FILE:a,b,c)."
            )
        )


def match_by_name(found: Mapping[str, Array], sources: Sources) -> None:
    """Puts the columns of each input that has one for each class in the order of the scores."""
    scores = found.get("scores", found["first"])
    if not _names_classes(scores):
        return
    for name, other in found.items():
        is_by_entry = name == "first" or SIDE_INPUTS[name].extent == "entry"
        if other is scores or not is_by_entry or not _names_classes(other):
            continue
        if len(other.keys) != len(scores.keys):
            continue  # Their shapes will be refused.
        order = _order(scores, other)
        if order is None and "," not in (sources.all[name].name or ""):
            _check_none_is_displaced(scores, other)
            _warn_of_other_names(scores, other)
        elif order and order != sorted(order):
            other.reorder(order)
            matched = f"{other.name}: its columns were matched with those of the scores by name."
            other.file.notes.append(Note(matched))


@lru_cache(1)
def _column_names(path: str, hints: Hints, state: object) -> Sequence[str]:
    """`state` is there so that a file that has changed is read again."""
    with suppress(MepError), glance_at(path, OpenOptions(hints)) as file:
        return file.names
    return ()


def check_like_first_shard(found: Mapping[str, Array], sources: Sources) -> None:
    """A label that is a position has to mean one class in all shards."""
    scores, labels = found.get("scores", found["first"]), found.get("labels")
    columns = (sources.marking.positive_columns or "").split(",")
    has_positions = any(column.strip().isdecimal() for column in columns) or (
        labels and labels.dtype.kind not in "OUS" and "ids" not in found
    )
    is_listed = "," in (sources.scores.name or "")
    if not (sources.model and has_positions and _names_classes(scores)) or is_listed:
        return
    ours = set(scores.keys)
    names = _column_names(sources.model.path, sources.hints, size_and_date(sources.model.path))
    theirs = tuple(name for name in names if name in ours)
    if len(theirs) == len(ours) and theirs != scores.keys:
        raise MepError(
            f"{scores.file.name}: has its score columns in another order than "
            f"{sources.model.path}, so a position would mean another class. List them in the "
            f"order that the positions count, as in:  {scores.file.arguments([','.join(theirs)])}"
        )
