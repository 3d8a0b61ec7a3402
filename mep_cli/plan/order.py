"""The order of a table's columns: by their numbers, or by the names that another table has."""

from collections.abc import Sequence
from itertools import pairwise

from mep_cli.files.columns import Columns
from mep_cli.job.job import Job
from mep_cli.plan.sources import Location, Sources
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rules.errors import MepError
from mep_cli.rules.names import numbers_in, own_letters, own_words
from mep_cli.rules.notes import Note
from mep_cli.rules.spelling import listed


def names_classes(columns: Columns) -> bool:
    return len(columns.keys) > 1 and columns.file.has_header


def in_order(columns: Columns, use: str, sources: Sources) -> Columns:
    """Numbers from 0 name the classes, unless the columns are listed. Tools sort them as text.

    A shard's follow those of the first, so that results without names are in one order.
    """
    job, settled = sources.job, sources.settled_columns or ()
    has_partner = any(other in sources for other in ("mask", "where", "ids", "against"))
    if not names_classes(columns) or (job.hints.pair_by_position and has_partner):
        return columns
    numbers, file = numbers_in(columns.keys), columns.file
    is_free = not (use in sources and sources[use].is_listed) and job.labels_are != "positions"
    if is_free and numbers != sorted(numbers) == list(range(len(numbers))):
        columns = columns.reordered(sorted(range(len(numbers)), key=numbers.__getitem__))
        file.notes.append(Note(f"{file.name}: its columns were put in the order of their numbers."))
    if (
        use in ("first", "targets")
        and columns.keys != settled
        and sorted(columns.keys) == sorted(settled)
    ):
        places = {key: place for place, key in enumerate(columns.keys)}
        columns = columns.reordered([places[key] for key in settled])
    return columns


def _counting_numbers(names: Sequence[str]) -> list[int]:
    """Those of names such as 0_cat and 1_dog, if they count the names from 0 or from 1."""
    found = [[word for word in words if isinstance(word, int)] for words in own_words(names)]
    numbers = [own[0] for own in found if len(own) == 1]
    counts = (list(range(start, start + len(names))) for start in (0, 1))
    return numbers if sorted(numbers) in counts else []


def check_order(columns: Columns, source: Location, job: Job, overrule: str) -> None:
    """Of columns that are paired with positions. Other numbers may or may not give their order."""
    keys = columns.keys if names_classes(columns) and not source.is_listed else ()
    numbers = numbers_in(keys) or _counting_numbers(keys)
    if (
        numbers == sorted(numbers)
        or job.labels_are in ("names", "positions")
        or job.hints.pair_by_position
    ):
        return
    at = next(at for at, (a, b) in enumerate(pairwise(numbers)) if a > b)
    raise MepError(
        f"{columns.file.name}: has {columns.keys[at]!r} before {columns.keys[at + 1]!r}, so a "
        f"position may mean either. If positions follow the file, add {overrule}. If they follow "
        "the numbers, list the columns in that order, as FILE:a,b,c."
    )


def order_by_name(ours: Sequence[str], theirs: Sequence[str]) -> list[int] | None:
    """For each of our names, its place among theirs: as they are, or else without affixes."""
    for spell in (list, own_letters, own_words):
        places = {name: place for place, name in enumerate(spell(theirs))}
        if len(places) == len(ours) and places.keys() == set(spelled := spell(ours)):
            return [places[name] for name in spelled]
    return None


def matched(scores: Columns, other: Columns, use: str, sources: Sources) -> Columns:
    """The columns of `other`, which has that use, in the order of the scores."""
    source, job = sources[use], sources.job
    overrule = job.spelling.option("pair_by_position", True)
    have_names = names_classes(scores) and names_classes(other)
    if have_names and len(other.keys) != len(scores.keys):
        return other  # Their shapes will be refused.
    order = order_by_name(scores.keys, other.keys) if have_names else None
    if order and order != sorted(order):
        other = other.reordered(order)
        said = f"{other.name}: its columns were matched with those of the scores by name."
        other.file.notes.append(Note(said))
    if order or job.hints.pair_by_position:
        return other
    if have_names and not (sources.first.is_listed or numbers_in(other.keys)):
        own = set(scores.keys)
        in_file = tuple(name for name in scores.file.names if name in own)
        if numbers_in(in_file) and in_file != scores.keys:
            raise MepError(
                f"{other.name}: cannot tell whether its columns follow those of {scores.name} or "
                f"their numbers. If they follow the file, add {overrule}. If they follow the "
                "numbers, list the scores' columns in that order, as FILE:a,b,c."
            )
    if source.is_listed:
        return other
    if use != "targets":  # Those are in the order that their scores had.
        check_order(scores, sources.first, job, overrule)
        check_order(other, source, job, overrule)
    if not have_names or numbers_in(scores.keys) or numbers_in(other.keys):
        return other  # Names that are only numbered, as m0 is, say nothing against others.
    for at, (a, b) in enumerate(zip(own_words(scores.keys), own_words(other.keys), strict=True)):
        if a != b:
            raise MepError(
                f"{other.name}: has {other.keys[at]!r} where {scores.name} has "
                f"{scores.keys[at]!r}. Give both the same names, or list the columns in the order "
                f"of the scores (FILE:a,b,c). If they are in that order, add {overrule}."
            )
    return other


def like_the_head(embeddings: Columns, names: Sequence[str], job: Job) -> Columns:
    """With its columns in the order of those that a head was fitted on."""
    own = embeddings.keys if names_classes(embeddings) else ()
    if len(own) != len(names) or own == tuple(names) or job.hints.pair_by_position:
        return embeddings
    if order := order_by_name(names, own):
        return embeddings.reordered(order)
    if numbers_in(own) and numbers_in(names):
        return embeddings
    other = next(name for name in names if name not in own)
    raise MepError(
        f"{embeddings.name}: has no column {other!r}, which is one of the head's. Give the same "
        "columns or, if these stand for them in this order, add "
        f"{job.spelling.option('pair_by_position', True)}."
    )


def like_the_classes(mask: Columns, use: str, ids: ClassIds, sources: Sources) -> Columns:
    """With its columns in the order of the classes that they name."""
    if not names_classes(mask) or len(mask.keys) != len(ids.ids):
        return mask
    names, job = list(map(str, ids.at(slice(None)).tolist())), sources.job
    if order := order_by_name(names, mask.keys):
        return mask.reordered(order)
    is_said = sources[use].is_listed or job.hints.pair_by_position
    if is_said or numbers_in(mask.keys) or numbers_in(names) or not sources.has_vectors:
        return mask
    raise MepError(
        f"{mask.name}: its columns are not named like the classes of {ids.name} ({listed(names)}). "
        "Rename them or, if they are in that order, add "
        f"{job.spelling.option('pair_by_position', True)}."
    )
