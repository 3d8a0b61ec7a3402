"""`--axis`: the classes are on another axis than the last."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.columns import Columns
from mep_cli.files.results import Result
from mep_cli.rows.chunk import Batch
from mep_cli.rows.read import Aligned
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape
from mep_cli.rules.spelling import Spelling
from mep_cli.views.view import Unfolding, View


def _moved(shape: Shape, source: int, destination: int) -> Shape:
    """As `np.moveaxis` changes it."""
    sizes = list(shape)
    sizes.insert(destination % len(shape), sizes.pop(source))
    return tuple(sizes)


def _turned(array: pa.Array, dtype: np.dtype, source: int, destination: int, name: str) -> pa.Array:
    """As `np.moveaxis`, for axes that count from the end."""
    shape = [len(array)]
    while lists.is_list(array.type):
        if array.null_count or np.ptp(lengths := lists.lengths_of(array)):
            raise MepError(
                f"{name}: has lists that are null or differ in length, so its classes can only be "
                "on the last axis. Pad them, or save the classes last."
            )
        shape, array = [*shape, int(lengths[0])], lists.elements_of(array)
    values, nulls = (
        flat if flat is None else np.moveaxis(flat.reshape(shape), source, destination)
        for flat in (lists.to_numpy(array, dtype), lists.nulls_of(array))
    )
    assert values is not None
    return lists.from_dense(values, None if nulls is None else nulls.reshape(-1))


class Axis(View):
    """It holds for every input that has as many axes as the scores."""

    def __init__(self, axis: int, inputs: Mapping[str, Columns], spelling: Spelling) -> None:
        first, option = inputs["first"], spelling.option("axis", axis)
        if not -(rank := len(first.shape)) <= axis < rank:
            raise MepError(
                f"{first.name}: has {rank} axes, so {option} is none of them. Count from 0."
            )
        has_table = not all(columns.is_array for columns in inputs.values())
        if first.is_joined or (axis % rank == 0 and has_table):
            raise MepError(
                f"{option} cannot run across the lines or the columns of a table. Give .npy files, "
                "or save the scores with their classes last."
            )
        self._axis = axis % rank - rank  # From the end, which is the same for a batch.
        self._inputs = {
            use: columns
            for use, columns in inputs.items()
            if len(columns.shape) == rank and use != "levels" and not use.startswith("sparse_")
        }
        self.cuts = "lines" if axis % rank else "nowhere"
        self.says = f"The classes are on axis {axis % rank}"

    @property
    def noted(self) -> dict[str, str]:
        return {"mep.axis": str(self._axis)}

    def shape(self, use: str, stored: Shape) -> Shape:
        return _moved(stored, self._axis, -1) if use in self._inputs else stored

    def fold(self, batches: Iterator[Aligned]) -> Iterator[Aligned]:
        for batch in batches:
            yield batch.with_values(
                {
                    use: _turned(batch.values.column(use), each.dtype, self._axis, -1, each.name)
                    for use, each in self._inputs.items()
                    if use in batch.values.schema.names  # A mask that serves all rows is not.
                }
            )

    def unfold(self, batch: Batch, out: Unfolding) -> Unfolding:
        def turned(result: Result, rows: pa.Array) -> pa.Array:
            if not result.is_like_origin:
                return rows
            return _turned(rows, result.dtype, -1, self._axis, result.origin.name)

        return out._replace(columns=list(map(turned, out.results, out.columns)))
