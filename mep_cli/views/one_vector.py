"""Embeddings of shape (N, 1, width), as an API's batches hold them, are N rows."""

from collections.abc import Iterator

import pyarrow as pa

from mep_cli.files import lists
from mep_cli.files.columns import Columns
from mep_cli.rows.read import Aligned
from mep_cli.rules.errors import MepError
from mep_cli.rules.marks import Shape
from mep_cli.views.view import View


class OneVector(View):
    says = "Each line has one vector, in a list of its own"
    cuts = "lines"

    def __init__(self, use: str, name: str) -> None:
        self._use, self._name = use, name

    @staticmethod
    def fits(columns: Columns) -> bool:
        return len(columns.shape) == 3 and not columns.is_joined and columns.first_lengths(1) == {1}

    def shape(self, use: str, stored: Shape) -> Shape:
        return (stored[0], stored[2]) if use == self._use else stored

    def fold(self, batches: Iterator[Aligned]) -> Iterator[Aligned]:
        for batch in batches:
            yield batch.with_values({self._use: self._vectors(batch.values.column(self._use))})

    def _vectors(self, wrapped: pa.Array) -> pa.Array:
        lengths, vectors = lists.lengths_of(wrapped), lists.elements_of(wrapped)
        if (lengths > 1).any():
            raise MepError(
                f"{self._name}: its first lines have one vector each, but a later one has "
                f"{lengths.max()}. Give each vector a line of its own."
            )
        is_null = (lengths == 0) | lists.null_flags(wrapped)
        places = lists.offsets_of(lengths)[:-1]
        return lists.taken(vectors, places, is_null) if is_null.any() else vectors
