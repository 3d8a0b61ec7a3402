"""Finds the columns of each input that is read in step with the scores."""

from dataclasses import replace

from mep_cli.files.columns import Columns, has, mapping_in, select
from mep_cli.files.roles import Role
from mep_cli.files.tables.typed import KEYS
from mep_cli.job.parse import check_apart_options
from mep_cli.plan.implied import find
from mep_cli.plan.opening import Files
from mep_cli.plan.order import in_order
from mep_cli.plan.sources import Sources
from mep_cli.rows.inputs import USES
from mep_cli.rules.errors import MepError

RESULT_USES = ("targets", "levels", "sparse_targets")  # Those of the first argument of `verify`.
_ID_FIELDS = ("token", "token_id", "id")


def _role_of(use: str, sources: Sources) -> Role:
    if use == "weights":  # A text may spell 1 and 0 as true and false.
        return "mask"
    if use != "labels":
        return "scores" if use in RESULT_USES else USES[use].role
    job, classes = sources.job, sources.head and sources.head.classes
    has_ids = job.has("class_ids") or classes or job.command == "fit"
    if "ids" in sources:
        return "ids"
    if job.labels_are == "lists" or (has_ids and job.labels_are == "names"):
        return "words"
    return "names" if has_ids else "labels"


def find_all(sources: Sources, files: Files) -> dict[str, Columns]:
    """Those with names are found first, so that one without is found among those that are left."""
    streamed = {use: at for use, at in sources.by_use.items() if not USES[use].is_read_whole}
    twins = {use: source.path for use, source in streamed.items() if use in ("first", *RESULT_USES)}
    found: dict[str, Columns] = {}
    for use, source in sorted(streamed.items(), key=lambda pair: pair[1].name in (None, "*")):
        # Results and their scores share their side inputs, whichever file those are read from.
        homes = {source.path, *(twins.values() if use in twins else ())}
        taken = {
            key
            for other, columns in found.items()
            if streamed[other].path in ({source.path} if other in twins else homes)
            for key in columns.keys
        }
        for other, whole in sources.by_use.items():
            is_matrix = other in sources.held and files[source.path].is_table
            if USES[other].is_read_whole and whole.path == source.path and not is_matrix:
                taken |= {whole.name} if whole.name else set()
        columns = find(files[source.path], source, _role_of(use, sources), taken)
        found[use] = in_order(columns, use, sources)
    return {use: found[use] for use in streamed}


def with_mappings(sources: Sources, files: Files) -> Sources:
    """A mapping from ids to scores is a row with its ids."""
    job = sources.job
    for use in ("scores", "first"):
        source = sources.get(use)
        if source and source.name and (names := mapping_in(files[source.path], source.name)):
            check_apart_options({"ids", *job.sources, *job.settings, *job.arrays}, job.spelling)
            ids = sources.get("ids") or replace(source, name=names[0])
            sources = sources.changed({use: replace(source, name=names[1]), "ids": ids})
    if "label_scores" in sources and "ids" not in sources:
        own, ids_ = map(job.spelling.option, ("label_scores", "ids"))
        raise MepError(f"{own} goes with {ids_}. Add that, or leave it out.")
    return sources


def with_against_ids(sources: Sources, files: Files) -> Sources:
    """Two runs list their entries in orders of their own, so the other's ids are needed too."""
    other, ids, option = sources.get("against"), sources.get("ids"), sources.job.spelling.option
    if not other:
        return sources
    file = files[other.path]
    if other.name and (names := mapping_in(file, other.name)):
        found = sources.get("against_ids") or replace(other, name=names[0])
        sources = sources.changed({"against": replace(other, name=names[1]), "against_ids": found})
    if "against_ids" in sources and not ids:
        raise MepError(f"{file.name}: has ids, so the scores need theirs. Add {option('ids')}.")
    if "against_ids" in sources or sources.job.hints.pair_by_position:
        return sources
    struct, dot, _ = (other.name or "").rpartition(".")
    if not ids:
        for name in (f"{struct}.{field}" for field in _ID_FIELDS if dot):
            if has(file, name) and len(select(file, name, "ids").shape) > 1:
                raise MepError(
                    f"{file.name}: has {name!r} for each entry, so the entries may be in another "
                    f"order. Add {option('ids')} or, if both have the same entries in the same "
                    f"order, {option('pair_by_position')}."
                )
        return sources
    own = ids.name or ""
    for name in (f"{struct}{dot}{own.rpartition('.')[2]}", own) if own else ():
        if replace(other, name=name) != ids and has(file, name):
            return sources.changed({"against_ids": replace(other, name=name)})
    unused = {*file.names} - {at.name for at in sources.by_use.values()}
    is_shared = other.path == ids.path and not any(own in name for name in unused)
    if not is_shared or KEYS in own:
        raise MepError(
            f"{file.name}: the ids of {option('against')} are not found, and its entries may be in "
            f"another order. Name them with {option('against_ids')} or, if both have the same "
            f"ids in the same order, add {option('pair_by_position')}."
        )
    return sources
