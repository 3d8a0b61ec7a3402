"""`FILE:a,b`: the numbers and lists of several columns make one row."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.columns import Columns, not_joinable
from mep_cli.files.results import Result
from mep_cli.rows.chunk import Batch
from mep_cli.rows.marks import OWNERS
from mep_cli.rows.read import Aligned
from mep_cli.views.view import Unfolding, View


def _entries(rows: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How many entries a column gives each row, which of them it stores, and which are null.

    A null list gives at least one null entry, so that its row is invalid, as a null row is.
    """
    is_list, nulls = lists.is_list(rows.type), lists.null_flags(rows)
    lengths = lists.lengths_of(rows) if is_list else np.ones(len(rows), np.int64)
    is_absent = nulls & (lengths == 0)
    lengths = lengths + is_absent
    return lengths, ~is_absent.repeat(lengths), nulls.repeat(lengths)


class _Joining:
    """Where the values of a struct's fields, which are the columns, lie in the rows."""

    def __init__(self, struct: pa.Array, name: str) -> None:
        self._parts = parts = [struct.field(at) for at in range(struct.type.num_fields)]
        self._deepest = max(parts, key=lambda part: lists.depth_of(part.type))
        self._outer = lists.depth_of(self._deepest.type) - 1
        for depth in range(self._outer):
            first, *others = (lists.lengths_of(lists.leaves_of(part, depth)) for part in parts)
            if not all(np.array_equal(first, other) for other in others):
                raise not_joinable(name)
        lengths, is_stored, is_null = zip(
            *(_entries(lists.leaves_of(part, self._outer)) for part in parts), strict=True
        )
        self._lengths = np.stack(lengths, axis=1)
        indexes = np.arange(len(parts), dtype=np.min_scalar_type(len(parts)))
        self._owners = np.tile(indexes, len(self._lengths)).repeat(self._lengths.reshape(-1))
        order = np.argsort(self._owners, kind="stable")
        self._places = order[np.concatenate(is_stored)]  # Of the parts' values, end to end.
        self._null_places = order[np.concatenate(is_null)]

    def _as_rows(self, entries: pa.Array, width: int | None) -> pa.Array:
        rows = lists.as_lists(entries, len(self._lengths), width or self._lengths.sum(axis=1))
        return lists.nested_like(self._deepest, rows, self._outer)

    def owners(self, width: int | None) -> pa.Array:
        return self._as_rows(lists.from_numpy(self._owners.astype(np.int32)), width)

    def joined(self, dtype: np.dtype, width: int | None) -> pa.Array:
        leaves = list(map(lists.leaves_of, self._parts))
        values, nulls = np.zeros(len(self._owners), dtype), np.zeros(len(self._owners), bool)
        values[self._places] = np.concatenate([lists.to_numpy(a).astype(dtype) for a in leaves])
        nulls[self._places] = np.concatenate(list(map(lists.null_flags, leaves)))
        nulls[self._null_places] = True
        return self._as_rows(lists.from_numpy(values, nulls if nulls.any() else None), width)

    def split(self, rows: pa.Array) -> Iterator[pa.Array]:
        """The parts, with the values of other joined rows."""
        values, start = lists.leaves_of(rows).take(lists.from_numpy(self._places)), 0
        for part in self._parts:
            count = len(lists.leaves_of(part))
            yield lists.nested_like(part, values.slice(start, count))
            start += count


class Joined(View):
    """A folded batch also has the `OWNERS` of the scores: the column that each entry is from."""

    def __init__(self, use: str, columns: Columns) -> None:
        self._use, self._columns = use, columns
        self.says = f"The columns of {columns.name} are joined end to end"

    def fold(self, batches: Iterator[Aligned]) -> Iterator[Aligned]:
        use, columns = self._use, self._columns
        for batch in batches:
            joining = _Joining(parts := batch.values.column(use), columns.name)
            new = {use: joining.joined(columns.dtype, columns.shape[-1]), f"parts of {use}": parts}
            yield batch.with_values(
                new | {OWNERS: joining.owners(columns.shape[-1])} if use == "first" else new
            )

    def unfold(self, batch: Batch, out: Unfolding) -> Unfolding:
        def split(result: Result, rows: pa.Array) -> pa.Array:
            if not (result.in_parts and result.origin is self._columns):
                return rows
            parts = batch.aligned.values.column(f"parts of {self._use}")
            return lists.as_struct(list(_Joining(parts, self._columns.name).split(rows)))

        return out._replace(columns=list(map(split, out.results, out.columns)))
