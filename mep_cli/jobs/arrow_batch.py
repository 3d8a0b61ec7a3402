"""The projection as a function from an Arrow batch to an Arrow batch."""

from typing import Literal, TypeVar

import pyarrow as pa

from mep_cli.formats.arrow.output_batches import OutputBatches
from mep_cli.formats.arrow.table import MemoryTable
from mep_cli.formats.interface import ReadPlan
from mep_cli.jobs.inputs.chunks import Chunks
from mep_cli.jobs.inputs.opening import select_arrays
from mep_cli.jobs.inputs.sources import Source, Sources
from mep_cli.jobs.solving.forks import fork_safe_kernel
from mep_cli.jobs.solving.layout import layout_for
from mep_cli.jobs.solving.operation import Operation
from mep_cli.jobs.solving.results import Projector
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import check_one_of
from mep_cli.rules.rows import Norm, check_choice, check_norm
from mep_cli.rules.spelling import Spelling

B = TypeVar("B", pa.RecordBatch, pa.Table)


def project_batch(
    batch: B,
    scores: str,
    *,
    margin: float,
    mask: str | None = None,
    labels: str | None = None,
    where: str | None = None,
    norm: Norm = "l2",
    output: str | None = None,
    on_invalid: Literal["error", "keep"] = "error",
) -> B:
    """Project a column of a `pyarrow.RecordBatch` or `Table`, as `mep project` does in a file.

    It pickles, and so does a `functools.partial` of it. With the native kernel it loads no JAX,
    and works in forked processes.

    Args:
        batch: The rows. The result is of the same class, and keeps the other columns.
        scores: A column of lists or tensors, or one column for each class ("a,b,c" or "p_*").
        margin: A number that is 0 or more.
        mask, labels, where: Columns, as for `project`. Give `mask` or `labels`.
        norm: The distance, "l2" or "l1".
        output: Keep the scores and add the targets under this name, instead of replacing them.
        on_invalid: Whether an invalid row raises `MepError` or is kept as it is.

    Example:
        >>> batch = pa.record_batch({"x": [[2.0, 3.0, 0.0]], "y": [0]})
        >>> project_batch(batch, "x", labels="y", margin=1.0).to_pydict()
        {'x': [[3.0, 2.0, 0.0]], 'y': [0]}
    """
    check_norm(norm)
    check_choice("on_invalid", on_invalid, ("error", "keep"))
    check_one_of(mask, labels)
    if not isinstance(batch, pa.RecordBatch | pa.Table):
        raise MepError(
            f"the batch is a {type(batch).__name__}; give a pyarrow RecordBatch or Table"
        )
    table = MemoryTable(pa.table(batch))
    names = {"mask": mask, "labels": labels, "where": where}
    sides = {side: Source("", name) for side, name in names.items() if name is not None}
    arrays = select_arrays(Sources(Source("", scores), sides), {"": table}, Spelling.KEYWORDS)
    operation = Operation(margin=float(margin), norm=norm, keep_invalid=on_invalid == "keep")
    layout = layout_for(arrays, operation, output)
    rows = OutputBatches(layout)
    project = Projector(arrays, operation, fork_safe_kernel())
    batches = [rows.batch(project(c).block) for c in Chunks(arrays, ReadPlan(), layout.dtype)]
    if isinstance(batch, pa.Table):
        return pa.Table.from_batches(batches, rows.schema)
    return pa.concat_batches(batches) if batches else pa.RecordBatch.from_pylist([], rows.schema)
