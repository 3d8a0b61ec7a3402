"""Describes a run's results to the writer of any format."""

from mep_cli import __version__
from mep_cli.formats.interface import Layout
from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.solving.operation import Operation
from mep_cli.rules.dtypes import FLOATS, working_dtype
from mep_cli.rules.margins import enforced_margin
from mep_cli.rules.marks import Shape


def layout_for(arrays: Arrays, operation: Operation, added_name: str | None) -> Layout:
    dtype = FLOATS[operation.dtype] if operation.dtype else arrays.dtype
    enforced_margin(operation.margin, working_dtype(dtype))
    shape: Shape = (*arrays.shape[:-1], 2) if operation.levels else arrays.shape
    metadata = {
        "mep.margin": repr(operation.margin),
        "mep.norm": operation.norm,
        "mep.dtype": dtype.name,
        "mep.content": "levels" if operation.levels else "targets",
        "mep.version": __version__,
    }
    return Layout(
        arrays.first,
        dtype,
        shape,
        added_name=added_name,
        like_scores=not operation.levels,
        metadata=metadata,
    )
