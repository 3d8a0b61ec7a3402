"""The plan for results that are stored already, from their metadata and what `verify` was told."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from mep_cli.checks.claim import Claim
from mep_cli.files.columns import Columns, has, select
from mep_cli.files.file import File
from mep_cli.files.tables.typed import VALUES
from mep_cli.job.job import FromLabels, FromQrels, FromTop, Layout
from mep_cli.job.options import ClaimOptions
from mep_cli.plan.finding import RESULT_USES, with_mappings
from mep_cli.plan.implied import can_find, constants_of
from mep_cli.plan.opening import Files, open_files
from mep_cli.plan.plan import Plan
from mep_cli.plan.planner import make_plan
from mep_cli.plan.sources import Location, Sources
from mep_cli.rules.dtypes import FLOAT_NAMES, dtype_named, is_float, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.movement import Movement
from mep_cli.rules.rows import check_choice, check_norm


def beside_the_scores(sources: Sources, files: Files) -> Sources:
    """Targets must not vouch for themselves, so a :NAME is beside the scores if they have it."""
    scores, moved = sources.scored, {}
    for use, source in sources.by_use.items():
        if (name := source.name) and sources.is_beside(use) and use != "first" and not source.parts:
            is_there = can_find(files[scores.path], scores, name)
            moved[use] = replace(scores, name=name) if is_there else source
    return sources.changed(moved)


def _name_of_results(sources: Sources, files: Files, is_derived: bool) -> str | None:
    """If none was typed, their file or that of the scores may say which."""
    file, theirs = files[sources.first.path], files[sources.scored.path]
    noted = file.metadata.get("mep.name", "target" if is_derived else "")
    is_one_column = is_derived or "by" in sources or not file.is_table
    if sources.first.name is None and is_one_column and noted and has(file, noted):
        return noted
    # In a file that has just the columns of the scores' own, the targets took their place.
    has_theirs = file.names in (
        theirs.names,
        [*theirs.names, *constants_of(sources.scored, theirs)],
    )
    is_like = file is not theirs and file.has_header and has_theirs
    return sources.first.name or (sources.scored.name if is_like else None)


def _is_noted(file: File, name: str | None) -> bool:
    """Whether the file's metadata is about those columns."""
    noted = file.metadata.get("mep.name", "").replace(f".{VALUES}", "")
    parts = (name or "*").split(",")
    return noted in ("", name) or any(fnmatchcase(noted, part) for part in parts)


def _as_noted(layout: Layout, file: File, name: str | None) -> Layout:
    """With the options that `project` had."""
    noted = file.metadata if _is_noted(file, name) else {}
    axis = noted.get("mep.axis", "")
    return replace(
        layout,
        lower_is_better=layout.lower_is_better or noted.get("mep.better") == "lower",
        log_probs=layout.log_probs or "mep.log_probs" in noted,
        axis=int(axis) if layout.axis is None and axis[1:].isdecimal() else layout.axis,
    )


def _holds_levels(file: File, name: str | None) -> bool:
    noted = file.metadata.get("mep.name", "")
    if file.metadata.get("mep.content") != "levels" or (name and noted not in ("", name)):
        return False
    return name is None or select(file, name, "scores").shape[-1:] == (2,)


def _with_target_ids(sources: Sources, file: File) -> Sources:
    """Those that `project` wrote beside the targets, if it did."""
    if not (given := sources.get("ids")):
        return sources
    first = sources.first
    own = first.name or file.metadata.get("mep.name")
    in_place = given.name if given.path in (sources.scored.path, first.path) else None
    names = (own and f"{own}_ids", in_place, "target_ids")
    name = next((name for name in names if name and has(file, name)), None)
    if name and Location(first.path, name) != given:
        return sources.changed(
            {"target_ids" if "scores" in sources else "ids": Location(first.path, name)}
        )
    if "scores" in sources and name == f"{first.name}_ids":
        raise MepError(
            f"--ids :{name} are the ids of the targets, which verify finds by itself. Give --ids "
            "those of the scores, as project had them."
        )
    return sources


def _with_sparse_ids(sources: Sources, file: File, is_ragged: bool) -> Sources:
    """Without their scores, sparse targets are judged like any entries that have ids."""
    if not has(file, name := f"{sources.first.name or 'target'}_ids"):
        raise MepError(f"{file.name}: has no {name!r}, so it holds no sparse targets. Name them.")
    ids, job = Location(sources.first.path, name), sources.job
    if "scores" in sources:
        for other in (other for other in ("ids", "by") if other in sources):
            raise MepError(f"sparse targets cannot go with --{other}. Leave it out.")
        counts = replace(ids, name=f"{sources.first.name or 'target'}_positives")
        has_counts = is_ragged and has(file, str(counts.name))
        return sources.changed(
            {"sparse_ids": ids, "positive_counts": counts if has_counts else None}
        )
    if not isinstance(job.positives, FromLabels | FromTop | FromQrels):
        raise MepError(
            f"{file.name}: holds sparse targets, and only --labels, --qrels and --top can name "
            "their positives without their scores. Add --scores, and any other option that "
            "project had."
        )
    # They hold the ids of their classes already, and have those on their last axis.
    sources = replace(sources, job=replace(job, layout=replace(job.layout, axis=None)))
    return sources.changed({"ids": sources.get("ids") or ids, "class_ids": None})


def results_in(plan: Plan) -> Columns:
    return next((plan.columns[use] for use in RESULT_USES if use in plan.columns), plan.first)


def _check_sparse(plan: Plan, size: int | None) -> None:
    targets, ids = results_in(plan), plan.columns.get("sparse_ids") or plan.columns["ids"]
    if ids.shape != targets.shape:
        raise MepError(f"{ids.name}: is not an id for each of the targets. Project them again.")
    if size and (width := targets.shape[-1]) not in (None, size):
        raise MepError(f"{targets.name}: has {width} entries a row. Give that number to --sparse.")


@contextmanager
def open_stored(options: ClaimOptions, sources: Sources) -> Iterator[Plan]:
    """Given scores, those come first and give the rows their shape. The results lie beside them."""
    with open_files(sources) as files:
        file, first, job = files[sources.first.path], sources.first, sources.job
        is_noted = "ids" not in sources and first.name in (None, file.metadata.get("mep.name"))
        noted = file.metadata if is_noted else {}
        is_ragged = bool(options.negatives or "mep.negatives" in noted)
        is_sparse = is_ragged or options.sparse or "mep.sparse" in noted
        name = _name_of_results(sources, files, bool(is_sparse or sources.held))
        sources = replace(sources, job=replace(job, layout=_as_noted(job.layout, file, name)))
        sources = beside_the_scores(sources.changed({"first": replace(first, name=name)}), files)
        sources, use = with_mappings(sources, files), "targets"
        first = sources.first
        if is_sparse:
            sources, use = _with_sparse_ids(sources, file, is_ragged), "sparse_targets"
        elif _holds_levels(file, first.name) if options.levels is None else options.levels:
            use = "levels"
        else:
            sources = _with_target_ids(sources, file)
        if "scores" in sources:
            sources = sources.changed({"first": sources["scores"], "scores": None, use: first})
        elif use == "levels":
            raise MepError(
                f"{file.name}: holds levels, which can only be checked against their scores. Add "
                "--scores or, if they are targets, --no-levels."
            )
        plan = make_plan(sources, files)
        if is_sparse:
            _check_sparse(plan, options.sparse)
        yield plan


def claim_of(plan: Plan, options: ClaimOptions) -> tuple[Claim, float | None]:
    """With its margin, unless each row has its own. What was not typed is what `project` noted,
    unless that was about another column."""
    results = results_in(plan)
    noted = results.file.metadata
    noted = noted if noted.get("mep.name", "") in ("", *results.keys) else {}
    said: dict[str, Any] = {
        k: noted.get(f"mep.{k}") for k in ("margin", "norm", "dtype", "move", "bounds", "negatives")
    }
    try:
        said["margin"] = said["margin"] and float(said["margin"])
        said["bounds"] = said["bounds"] and tuple(map(float, said["bounds"].split()))
        said["negatives"] = said["negatives"] and int(said["negatives"])
        check_norm(said["norm"] or "l2")
        check_choice("dtype", said["dtype"] or "float32", FLOAT_NAMES)
    except ValueError as error:
        raise MepError(
            f"{results.name}: its mep.* metadata is damaged ({error}). Project it again."
        ) from None
    margin = said["margin"] if options.margin is None else options.margin
    if "row_margins" in plan.columns:
        margin = None
    elif margin is None:
        raise MepError(
            f"{results.name}: does not say what margin it was projected to. Give --margin or "
            "--row-margins."
        )
    own = plan.inputs.by_use.get("targets")
    stored = results.dtype if is_float(results.dtype) else (own and own.floats) or plan.inputs.dtype
    dtype = dtype_named(name) if (name := options.dtype or said["dtype"]) else stored
    movement = Movement.of(options.move or said["move"] or "both", options.bounds or said["bounds"])
    movement.check_room(enforced_margin(margin or 0, working_dtype(dtype)), dtype)
    norm, keeps_invalid = options.norm or said["norm"] or "l2", options.on_invalid == "keep"
    movement, negatives = plan.views.movement(movement), options.negatives or said["negatives"]
    return Claim(margin or 0.0, norm, dtype, keeps_invalid, movement, negatives), margin
