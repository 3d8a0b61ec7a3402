"""Which views a job needs. A new layout is a view, an option, and a line here."""

from collections.abc import Iterator, Mapping

from mep_cli.files.columns import Columns
from mep_cli.job.job import Job
from mep_cli.plan.shapes import Shapes
from mep_cli.plan.sources import Sources
from mep_cli.rules.errors import MepError
from mep_cli.views.axis import Axis
from mep_cli.views.by_key import ByKey
from mep_cli.views.distances import Distances
from mep_cli.views.joined import Joined
from mep_cli.views.log_probs import LogProbs
from mep_cli.views.one_vector import OneVector
from mep_cli.views.ranks import RunRanks
from mep_cli.views.shift import Shift
from mep_cli.views.view import View


def _has_one_row_a_line(inputs: Mapping[str, Columns], job: Job) -> bool:
    """Whether the other inputs say so. Results keep an axis of 1, unless those lack it."""
    ranks = {len(each.shape) for use, each in inputs.items() if use not in ("first", "where")}
    keeps_shape = job.command in ("project", "verify")
    is_free = max(ranks, default=0) < 3 and job.layout.shift is None
    return is_free and (1 in ranks or not keeps_shape) and OneVector.fits(inputs["first"])


def arranging(inputs: Mapping[str, Columns], sources: Sources) -> Iterator[View]:
    """Those that give the inputs other shapes."""
    job, first, axis = sources.job, inputs["first"], sources.job.layout.axis
    yield from (Joined(use, columns) for use, columns in inputs.items() if columns.is_joined)
    if sources.has_vectors and _has_one_row_a_line(inputs, job):
        yield OneVector("first", first.name)
    if axis is not None and axis not in (-1, len(first.shape) - 1):
        yield Axis(axis, inputs, job.spelling)
    if job.layout.by:
        yield ByKey(inputs, job.spelling)


def adjusting(inputs: Mapping[str, Columns], shapes: Shapes, sources: Sources) -> Iterator[View]:
    """Those that keep the shapes. They come after the others."""
    layout, spelling, first = sources.job.layout, sources.job.spelling, inputs["first"]
    if layout.shift is not None and len(shapes.scores) == 1:
        raise MepError(f"{first.name}: is one row, so it has no positions to shift labels along.")
    if layout.shift:
        where = inputs["where"] if shapes.extents.get("where") == "row" else None
        yield Shift(layout.shift, shapes.scores, where, spelling)
    if layout.lower_is_better:
        yield Distances(sources.has_vectors)
    if layout.log_probs:
        yield LogProbs(first.name, spelling)
    if first.file.is_run and first.keys == ("score",):
        yield RunRanks(layout.sign)
